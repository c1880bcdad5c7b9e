/* The set-up allgather, through which ranks exchange bytes and file descriptors. */
#pragma once

#include "daemon/cluster/cluster.h"

/* By rank. `data` is NULL until the contribution arrives. */
struct contributions {
    ProtobufCBinaryData *by_rank;
    uint32_t count, ranks;
};

/* Another node may start the next round while this node's ranks are still reading the last. */
struct allgather_state {
    uint64_t round;
    bool contributed;       /* this node's ranks are in `current` */
    uint32_t subtree_count; /* of `current`, from this node's subtree */
    uint32_t source;        /* the last node to send any of the rest; at node 0, itself */
    struct contributions current, complete;

    /* What has been sent, and is sent again on a new link. */
    struct msg_batch subtree_parts; /* of this round */
    struct msg_batch result;        /* of the last round */
};

const char *allgather_serve(struct client *client, const Ferry__AllgatherInput *message,
                            struct frame_fds *fds);
const char *allgather_serve_ack(struct client *client, uint64_t member_id);

/* Completes, delivers or fails the current allgather if it can. Call it after any change of state. */
void allgather_advance(struct comm *comm);

/* Records that a rank completed `rounds` allgathers under an earlier daemon. */
void allgather_resume(struct comm *comm, uint64_t rounds);

/* Returns a slot that this rank's allgather is waiting for, or local_size if there is none. */
uint32_t allgather_awaited(const struct local_rank *local_rank);

/* Whether the rank in `slot` has yet to enter the current allgather, or to read its result. */
bool allgather_awaits_slot(const struct comm *comm, uint32_t slot);

/* Whether the rank is in an allgather across nodes that some rank has not entered. */
bool allgather_awaits_nodes(const struct local_rank *local_rank);

void allgather_forget(struct local_rank *local_rank);

/* Handles another node's message. Returns NULL, or the protocol error. */
const char *allgather_nodes_receive(struct cluster *cluster, uint32_t sender,
                                    const Ferry__AllgatherParts *parts);

static inline bool allgather_part_fits(const Ferry__AllgatherPart *part, uint32_t ranks)
{
    return part->rank < ranks && part->data.len <= limit_allgather_item_bytes(ranks);
}

/* For a new daemon that knows of fewer `rounds` across nodes than a rank has had the results of. */
void allgather_nodes_restore(struct cluster *cluster, uint64_t rounds, const Ferry__ClusterState *state);

/* Sends what the node at the other end of a new link may lack. */
void allgather_nodes_resend(const struct cluster *cluster, uint32_t other, struct peer_conn *conn);

void allgather_nodes_free(struct allgather_state *allgather);
