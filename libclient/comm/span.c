/* Finds where the ranks are, and makes the memory that a rank shares with its daemon. */
#include "libclient/comm/span.h"

#include <stdlib.h>

#include "ipc/log.h"
#include "libclient/comm/fallback.h"
#include "libclient/comm/pages.h"
#include "libclient/error.h"

struct span {
    struct device *device;
    struct seating seating;
    struct network_planner planner;
    struct network_info info;
    struct pages arena, queue;
    struct port port;
};

static ncclResult_t seating_find(const struct ncclComm *comm, struct seating *seating)
{
    uint32_t *nodes = calloc((size_t)comm->ranks, sizeof(*nodes));

    for (int rank = 0; nodes && rank < comm->ranks; rank++)
        nodes[rank] = (uint32_t)member_peer(comm->member, rank)->node;
    bool made = nodes && seating_init(seating, nodes, (uint32_t)comm->ranks);
    free(nodes);
    return made ? ncclSuccess : error_from_errno("cannot allocate a table of %d ranks", comm->ranks);
}

ncclResult_t span_new(struct ncclComm *comm, const struct tuning *tuning, struct planner *planner,
                      struct span **made)
{
    struct network_tuning network = comm->device->is_gpu ? network_tuning_gpu : network_tuning_cpu;
    struct span *span = *made = calloc(1, sizeof(*span));

    if (!span)
        return error_from_errno("cannot allocate a communicator");
    if (comm->ranks > STATUS_MAX_RANKS)
        return error_set(ncclInvalidUsage, "a communicator has at most %d ranks, not %d", STATUS_MAX_RANKS,
                         comm->ranks);
    span->device = comm->device;
    TRY(seating_find(comm, &span->seating));
    if (comm->device->is_gpu && tuning->lanes < network.lanes)
        network.lanes = tuning->lanes;
    network_planner_init(&span->planner, planner, tuning, &network, &span->seating, (uint32_t)comm->rank);
    comm->network = &span->planner;
    return ncclSuccess;
}

ncclResult_t span_connect(struct span *span, struct ncclComm *comm, uint32_t transports,
                          struct engine_setup *engine)
{
    const struct topology *topology = &span->planner.topology;

    TRY(network_open(comm->member, transports, &span->info));
    TRY(fallback_check(comm->member, &span->info, comm->device->is_gpu));
    TRY(pages_open_key(comm->member, span->device, KEY_ARENA, "ferry-network", span->planner.arena_bytes,
                       &span->arena));
    TRY(pages_open_queue(comm->member, span->device, &span->queue, &engine->queue));
    span->port = (struct port){
        .topology = *topology,
        .layout = span->planner.layout,
        .queue = span->queue.device_address,
        .arena = span->arena.device_address,
        .pool = (char *)span->arena.device_address + span->planner.layout.pool,
    };
    engine->port = &span->port;
    log_info(
        LOG_INIT | LOG_NET, "comm %p rank %d is on node %u of %u, with %u rails; %s on %s, arena %zu KiB",
        (void *)comm, comm->rank, topology->node, topology->nodes, topology->rails,
        span->info.transport == TRANSPORT_VERBS ? "verbs" : "TCP", span->info.nic, span->arena.size / 1024);
    return ncclSuccess;
}

const struct network_info *span_info(const struct span *span)
{
    return &span->info;
}

void span_free(struct span *span)
{
    if (!span)
        return;
    pages_drop(span->device, &span->arena);
    pages_drop(span->device, &span->queue);
    seating_clear(&span->seating);
    free(span);
}
