/* Learns from the daemon which ranks are on which node. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "libclient/session/session.h"

static struct site *sites_grow(struct member *member, size_t count)
{
    struct site *sites = reallocarray(member->sites, member->nodes + count, sizeof *sites);
    if (!sites) {
        member_refuse(member, ncclSystemError, "cannot allocate the list of nodes");
        return NULL;
    }
    member->sites = sites;
    return memset(sites + member->nodes, 0, count * sizeof *sites);
}

static void site_add(struct member *member, const Ferry__NodeInfo *told)
{
    struct site *site = &member->sites[member->nodes];
    site->identity = told->identity;
    snprintf(site->host, sizeof site->host, "%s", told->host);
    if (told->address.len == sizeof site->address)
        memcpy(&site->address, told->address.data, sizeof site->address);
    for (size_t at = 0; at < told->n_ranks; at++) {
        const Ferry__RankInfo *seat = told->ranks[at];
        if (seat->rank < member->ranks)
            member->peers[seat->rank] = (struct member_peer){.pid = seat->pid,
                                                             .process = seat->process,
                                                             .node = (int)member->nodes,
                                                             .local_rank = (int)at};
    }
    member->nodes++;
}

void directory_note(const Ferry__NodeTable *directory)
{
    struct member *member = table_find(&session.members, directory->rank_id);
    if (!member || member->state != MEMBER_JOINING || member->answered)
        return;
    member->spans = true;
    if (!directory->n_nodes || !sites_grow(member, directory->n_nodes))
        return;
    for (size_t index = 0; index < directory->n_nodes; index++)
        site_add(member, directory->nodes[index]);
}

/* A communicator of one node has no directory. Without an address, its children use no network either. */
static bool site_add_alone(struct member *member, const Ferry__LocalGroup *roster)
{
    if (roster->n_peers != member->ranks) {
        member_refuse(member, ncclRemoteError, "this node's daemon was lost while the communicator formed");
        return false;
    }
    struct site *site = sites_grow(member, 1);
    if (!site)
        return false;
    site->identity = session.node;
    snprintf(site->host, sizeof site->host, "%s", roster->peers[0]->host);
    for (uint32_t rank = 0; rank < member->ranks; rank++)
        member->peers[rank] = (struct member_peer){.pid = roster->peers[rank]->pid,
                                                   .process = roster->peers[rank]->process,
                                                   .local_rank = (int)rank};
    member->nodes = 1;
    return true;
}

bool directory_finish(struct member *member, const Ferry__LocalGroup *roster)
{
    if (!member->nodes && !site_add_alone(member, roster))
        return false;
    for (uint32_t rank = 0; rank < member->ranks; rank++)
        member->peers[rank].host = member->sites[member->peers[rank].node].host;
    for (uint32_t at = 0; at < roster->n_peers; at++) {
        const Ferry__Peer *told = roster->peers[at];
        member->neighbours[at] = (struct neighbour){.rank = told->rank, .started = told->started};
    }
    member->local_ranks = (uint32_t)roster->n_peers;
    member->local_rank = (uint32_t)member->peers[member->rank].local_rank;
    return true;
}
