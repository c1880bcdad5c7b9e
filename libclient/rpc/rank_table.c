/* Builds a member's table of ranks and nodes from the daemon's replies to its join. */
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

static void home_note(struct member *member, uint32_t rank, ProtobufCBinaryData home)
{
    if (home.len != sizeof *member->homes || rank >= member->ranks)
        return;
    if (member->homes || (member->homes = calloc(member->ranks, sizeof *member->homes)))
        memcpy(&member->homes[rank], home.data, home.len);
    else
        member_fail_call(member, ncclSystemError, "cannot allocate the list of nodes");
}

static void node_add(struct member *member, const Ferry__NodeInfo *message)
{
    struct member_node *node = &member->node_table[member->nodes];
    node->identity = message->identity;
    snprintf(node->host, sizeof node->host, "%s", message->host);
    if (message->address.len == sizeof node->address)
        memcpy(&node->address, message->address.data, sizeof node->address);
    for (size_t at = 0; at < message->n_ranks; at++) {
        const Ferry__RankInfo *info = message->ranks[at];
        home_note(member, info->rank, info->home);
        if (info->rank < member->ranks)
            member->peers[info->rank] = (struct member_peer){.pid = info->pid,
                                                             .process = info->process,
                                                             .node = (int)member->nodes,
                                                             .local_rank = (int)at};
    }
    member->nodes++;
}

void rank_table_on_nodes(const Ferry__NodeTable *table)
{
    struct member *member = table_find(&session.members, table->member_id);
    if (!member || member->state != MEMBER_JOINING || member->answered)
        return;
    member->multi_node = true;
    if (!table->n_nodes || !nodes_grow(member, table->n_nodes))
        return;
    for (size_t index = 0; index < table->n_nodes; index++)
        node_add(member, table->nodes[index]);
    Ferry__ClusterState piece = FERRY__CLUSTER_STATE__INIT;
    piece.n_nodes = table->n_nodes;
    piece.nodes = table->nodes;
    state_append(&member->kept_nodes, &piece);
}

/* The daemon sends no node table for one node. The entry has no address, so children stay local too. */
static bool node_add_single(struct member *member, const Ferry__LocalGroup *group)
{
    if (group->n_peers != member->ranks) {
        member_fail_call(member, ncclRemoteError,
                         "this node's daemon was lost while the communicator formed");
        return false;
    }
    struct member_node *node = nodes_grow(member, 1);
    if (!node)
        return false;
    node->identity = member->connection->node;
    snprintf(node->host, sizeof node->host, "%s", group->peers[0]->host);
    for (uint32_t rank = 0; rank < member->ranks; rank++)
        member->peers[rank] = (struct member_peer){
            .pid = group->peers[rank]->pid, .process = group->peers[rank]->process, .local_rank = (int)rank};
    member->nodes = 1;
    return true;
}

bool rank_table_finish(struct member *member, const Ferry__LocalGroup *group)
{
    if (!member->nodes && !node_add_single(member, group))
        return false;
    for (uint32_t rank = 0; rank < member->ranks; rank++)
        member->peers[rank].host = member->node_table[member->peers[rank].node].host;
    for (uint32_t at = 0; at < group->n_peers; at++) {
        const Ferry__Peer *message = group->peers[at];
        member->local_peers[at] = (struct local_peer){.rank = message->rank, .started = message->started};
        home_note(member, message->rank, message->home);
    }
    member->local_ranks = (uint32_t)group->n_peers;
    member->local_rank = (uint32_t)member->peers[member->rank].local_rank;
    return !member->answered;
}
