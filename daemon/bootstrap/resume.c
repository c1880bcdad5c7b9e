/* Checks a rank's ClusterState, listens where the last daemon did, and restores what other nodes may need. */
#include "daemon/bootstrap/resume.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "daemon/bootstrap/shared_node.h"
#include "daemon/bootstrap/unique_id.h"
#include "daemon/cluster/allgather.h"
#include "ipc/log.h"

static size_t state_most_bytes(uint32_t ranks)
{
    enum { FRAMING_BYTES = 32 };
    return (size_t)ranks * (LIMIT_NODE_INFO_BYTES + LIMIT_RANK_INFO_BYTES +
                            limit_allgather_item_bytes(ranks) + FRAMING_BYTES);
}

/* The rank can change the file at any time, so a copy is parsed. Returns NULL, or a message to free. */
static Ferry__ClusterState *state_read(const Ferry__Join *join, int fd)
{
    size_t size = join->state_size;
    void *mapped = fd >= 0 && size <= state_most_bytes(join->ranks) ? sealed_map(fd, size, false) : NULL;
    if (!mapped)
        return NULL;
    uint8_t *copy = memcpy(must_alloc(size), mapped, size);
    munmap(mapped, size);
    Ferry__ClusterState *state = ferry__cluster_state__unpack(NULL, size, copy);
    free(copy);
    return state;
}

static bool node_is_this(const struct comm *comm, const Ferry__NodeInfo *info)
{
    bool equal = info->n_ranks == comm->local_size;
    for (uint32_t at = 0; equal && at < comm->local_size; at++)
        equal = info->ranks[at]->rank == comm->slots[at].rank;
    return equal;
}

/* Returns this node's index, or n_nodes if the table is not valid. */
static size_t own_index(const struct comm *comm, const Ferry__ClusterState *state)
{
    size_t own = 0;
    if (state->n_nodes > LIMIT_NODES || !nodes_are_valid(state->nodes, state->n_nodes) ||
        !nodes_are_complete(state->nodes, state->n_nodes, comm->ranks))
        return state->n_nodes;
    while (own < state->n_nodes && !node_is_this(comm, state->nodes[own]))
        own++;
    return own;
}

/* Other nodes know only the old address. Returns NULL, or a message for the caller to free. */
static char *listen_again(struct comm *comm, uid_t uid, const Ferry__Join *join, const Ferry__NodeInfo *own)
{
    struct address address = address_read(own->address);
    struct peer_listener *listener = NULL;
    char *errmsg = peer_listen(join->options, uid, address, &comm->peer_config, &listener, &(bool){0});
    if (!errmsg && memcmp(&comm->peer_config.address, &address, sizeof address) != 0)
        errmsg = must_format("its new daemon cannot listen at %s", address_text(address).text);
    if (errmsg) {
        peer_listener_release(listener);
        return errmsg;
    }
    id_set_listener(comm, listener);
    comm->peer_config.alternates = alternates_read(own->alternates);
    peer_listen_alternates(&comm->peer_config, comm->id_state.alternate_listeners);
    return NULL;
}

static char *cluster_restart(struct comm *comm, uid_t uid, const Ferry__Join *join,
                             const Ferry__ClusterState *state)
{
    size_t own = state ? own_index(comm, state) : 0;
    if (!state || own == state->n_nodes || !join->options)
        return must_format("its daemon was lost for too long");
    if (state->nodes[own]->identity != node.identity)
        return must_format("its daemon was restarted in a new folder or network namespace");
    char *errmsg = listen_again(comm, uid, join, state->nodes[own]);
    if (errmsg)
        return errmsg;
    homes_keep(comm, state->nodes, state->n_nodes);
    cluster_start(comm, state->nodes, state->n_nodes, (uint32_t)own);
    cluster_restore_departures(comm->cluster, state->departures);
    return NULL;
}

static bool cluster_is_behind(const struct cluster *cluster, const Ferry__Join *join)
{
    return cluster && !cluster->isolated && join->crossings > cluster->allgather->round;
}

void cluster_resume(struct comm *comm, const struct client *client, const Ferry__Join *join, int fd)
{
    if (comm->cluster && !cluster_is_behind(comm->cluster, join))
        return;
    Ferry__ClusterState *state = state_read(join, fd);
    char *errmsg = comm->cluster ? NULL : cluster_restart(comm, client->account.uid, join, state);
    if (errmsg) {
        log_warn("communicator %016" PRIx64 " cannot be resumed: %s", comm->id, errmsg);
        cluster_start_isolated(comm, errmsg);
    } else if (state && cluster_is_behind(comm->cluster, join)) {
        allgather_nodes_restore(comm->cluster, join->crossings, state);
    }
    free(errmsg);
    peer_msg_free(state);
}
