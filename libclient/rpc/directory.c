/* Learns from the daemon which ranks are on which node. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "libclient/rpc/session.h"

static struct member_node *nodes_grow(struct member *member, size_t count)
{
    struct member_node *nodes = reallocarray(member->node_table, member->nodes + count, sizeof *nodes);
    if (!nodes) {
        member_fail_call(member, ncclSystemError, "cannot allocate the list of nodes");
        return NULL;
    }
    member->node_table = nodes;
    return memset(nodes + member->nodes, 0, count * sizeof *nodes);
}

static void node_add(struct member *member, const Ferry__NodeInfo *message)
{
    struct member_node *node = &member->node_table[member->nodes];
    node->identity = message->identity;
    snprintf(node->host, sizeof node->host, "%s", message->host);
    if (message->address.len == sizeof node->address)
        memcpy(&node->address, message->address.data, sizeof node->address);
    for (size_t at = 0; at < message->n_ranks; at++) {
        const Ferry__RankInfo *seat = message->ranks[at];
        if (seat->rank < member->ranks)
            member->peers[seat->rank] = (struct member_peer){.pid = seat->pid,
                                                             .process = seat->process,
                                                             .node = (int)member->nodes,
                                                             .local_rank = (int)at};
    }
    member->nodes++;
}

void directory_on_nodes(const Ferry__NodeTable *directory)
{
    struct member *member = table_find(&session.members, directory->rank_id);
    if (!member || member->state != MEMBER_JOINING || member->answered)
        return;
    member->multi_node = true;
    if (!directory->n_nodes || !nodes_grow(member, directory->n_nodes))
        return;
    for (size_t index = 0; index < directory->n_nodes; index++)
        node_add(member, directory->nodes[index]);
}

/* A communicator of one node has no directory. Without an address, its children use no network either. */
static bool node_add_single(struct member *member, const Ferry__LocalGroup *roster)
{
    if (roster->n_peers != member->ranks) {
        member_fail_call(member, ncclRemoteError,
                         "this node's daemon was lost while the communicator formed");
        return false;
    }
    struct member_node *node = nodes_grow(member, 1);
    if (!node)
        return false;
    node->identity = session.node;
    snprintf(node->host, sizeof node->host, "%s", roster->peers[0]->host);
    for (uint32_t rank = 0; rank < member->ranks; rank++)
        member->peers[rank] = (struct member_peer){.pid = roster->peers[rank]->pid,
                                                   .process = roster->peers[rank]->process,
                                                   .local_rank = (int)rank};
    member->nodes = 1;
    return true;
}

bool directory_finish(struct member *member, const Ferry__LocalGroup *roster)
{
    if (!member->nodes && !node_add_single(member, roster))
        return false;
    for (uint32_t rank = 0; rank < member->ranks; rank++)
        member->peers[rank].host = member->node_table[member->peers[rank].node].host;
    for (uint32_t at = 0; at < roster->n_peers; at++) {
        const Ferry__Peer *message = roster->peers[at];
        member->local_peers[at] = (struct local_peer){.rank = message->rank, .started = message->started};
    }
    member->local_ranks = (uint32_t)roster->n_peers;
    member->local_rank = (uint32_t)member->peers[member->rank].local_rank;
    return true;
}
