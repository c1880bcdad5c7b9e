/* Opens the GIN engine's connections. */
#include "daemon/peers/streams.h"

#include <stdlib.h>
#include <unistd.h>

#include "daemon/peers/cluster.h"
#include "daemon/peers/ties.h"
#include "daemon/rma/rma.h"

/* No engine takes it, so the other end hangs up after the handshake. */
#define TAG_PROBE UINT32_MAX

struct dial {
    LIST_ENTRY(dial) link;
    struct comm *comm;
    struct handshake *handshake;
    uint32_t node, tag;
};

struct layout peers_layout(const struct comm *comm)
{
    const struct cluster *cluster = comm->cluster;
    return (struct layout){.ranks = comm->ranks,
                           .nodes = cluster ? cluster->nodes : 1,
                           .node = cluster ? cluster->node : 0,
                           .node_of = cluster ? cluster->node_of : NULL,
                           .job = comm->job,
                           .timeout_ms = comm->reach.peer_ms,
                           .interface = cluster ? comm->reach.interface : ""};
}

uint32_t peers_rank(const struct member *member)
{
    return member->comm->seats[member->rank].rank;
}

static void on_dialled(void *context, const struct outcome *outcome)
{
    struct dial dial = *(struct dial *)context;
    LIST_REMOVE((struct dial *)context, link);
    free(context);
    if (dial.tag == TAG_PROBE && outcome->socket >= 0) {
        close(outcome->socket);
        ties_extend_timeouts(dial.comm->cluster->ties, dial.node);
        rma_extend_timeouts(dial.comm, dial.node);
    }
    if (dial.tag == TAG_PROBE)
        return;
    if (outcome->socket >= 0) {
        rma_connected(dial.comm, dial.node, dial.tag, outcome->socket);
        return;
    }
    if (outcome->refused) {
        rma_refused(dial.comm, dial.node, outcome->why);
        return;
    }
    const struct site *site = &dial.comm->cluster->sites[dial.node];
    char *why = must_format("cannot connect to %s: %s", address_text(site->address).text, outcome->why);
    rma_unreachable(dial.comm, dial.node, why);
    free(why);
}

void peers_dial(struct comm *comm, uint32_t callee, uint32_t tag)
{
    if (!rma_serves(comm))
        return;
    struct summons summons = cluster_summons(comm->cluster, callee, FERRY__GREETING__PURPOSE__STREAM);
    summons.tag = tag;
    struct dial *dial = must_alloc(sizeof *dial);
    *dial = (struct dial){.comm = comm, .node = callee, .tag = tag};
    dial->handshake = handshake_dial(&summons, on_dialled, dial);
    LIST_INSERT_HEAD(&comm->dials, dial, link);
}

void peers_probe(struct comm *comm, uint32_t callee)
{
    const struct dial *dial;
    LIST_FOREACH (dial, &comm->dials, link)
        if (dial->node == callee && dial->tag == TAG_PROBE)
            return;
    peers_dial(comm, callee, TAG_PROBE);
}

void peers_hang_up(struct comm *comm)
{
    if (rma_serves(comm))
        return;
    for (struct dial *dial = LIST_FIRST(&comm->dials), *next; dial; dial = next) {
        next = LIST_NEXT(dial, link);
        handshake_cancel(dial->handshake);
        free(dial);
    }
    LIST_INIT(&comm->dials);
}

void peers_note_delivered(struct comm *comm, uint32_t rank)
{
    for (const struct seat *seat = comm->seats; seat < comm->seats + comm->size; seat++)
        if (seat->rank == rank && seat->state == FERRY__RANK_REPORT__STATE__GONE)
            cluster_note_departure(comm->cluster, rank, seat->departure);
    peers_hang_up(comm);
}

void peers_note_breach(struct comm *comm, uint64_t word)
{
    if (comm->cluster)
        cluster_note_breach(comm->cluster, word);
}
