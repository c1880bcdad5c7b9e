/* Finds where the ranks are, and makes the memory that a rank shares with its daemon. */
#include "libclient/comm/span.h"

#include <stdlib.h>

#include "ipc/log.h"
#include "libclient/comm/fallback.h"
#include "libclient/error.h"
#include "libclient/memory/shared_alloc.h"
#include "libclient/reg/net_registration.h"
#include "libclient/reg/pages.h"

struct span {
    struct device *device;
    struct seating seating;
    struct network_planner planner;
    struct network_info info;
    struct pages arena, queue, host_pool;
    struct shared_alloc *device_pool;
    struct net_registration *net_reg; /* of that */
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
    TRY(fallback_check(comm, &span->info));
    TRY(pages_open_key(comm->member, span->device, KEY_ARENA, "ferry-network", span->planner.arena_bytes,
                       &span->arena));
    TRY(pages_open_queue(comm->member, span->device, &span->queue, &engine->queue));
    span->port = (struct port){
        .topology = *topology,
        .layout = span->planner.layout,
        .queue = span->queue.device_address,
        .arena = span->arena.device_address,
    };
    engine->port = &span->port;
    log_info(LOG_INIT | LOG_NET,
             "comm %p rank %d is on node %u of %u, with %u rails; %s on %s, arena %zu KiB", (void *)comm,
             comm->rank, topology->node, topology->nodes, topology->rails,
             span->info.transport == TRANSPORT_VERBS ? "verbs" : "TCP", span->info.nic,
             (span->arena.size + span->planner.pool_bytes) / 1024);
    return ncclSuccess;
}

static ncclResult_t pool_open_on_device(struct span *span, struct net_reg_context *net_context)
{
    size_t bytes = span->planner.pool_bytes;

    TRY(shared_alloc_new(span->device, bytes, SHARED_ON_DEVICE, &span->device_pool));
    span->port.pool = shared_alloc_address(span->device_pool);
    return net_register_dmabuf(net_context, KEY_POOL, span->port.pool, bytes, &span->net_reg);
}

ncclResult_t span_open_pool(struct span *span, struct net_reg_context *net_context)
{
    if (span->device->is_gpu && span->info.reaches_gpu) {
        if (pool_open_on_device(span, net_context) == ncclSuccess)
            return ncclSuccess;
        TRY(fallback_check_dmabuf());
        shared_alloc_free(span->device_pool);
        span->device_pool = NULL;
    }
    TRY(pages_open_key(net_context->member, span->device, KEY_POOL, "ferry-pool", span->planner.pool_bytes,
                       &span->host_pool));
    span->port.pool = span->host_pool.device_address;
    return ncclSuccess;
}

void span_close(struct span *span)
{
    if (span)
        net_deregister(span->net_reg);
}

const struct network_info *span_info(const struct span *span)
{
    return &span->info;
}

size_t span_device_bytes(const struct span *span)
{
    if (!span)
        return 0;
    if (span->device->is_gpu)
        return span->device_pool ? shared_alloc_device_bytes(span->device_pool) : 0;
    return span->arena.size + span->queue.size + span->host_pool.size;
}

struct pages span_loose_pool(const struct span *span)
{
    bool loose = span && !span->device->is_gpu && span->info.transport != TRANSPORT_VERBS;
    return loose ? span->host_pool : (struct pages){0};
}

void span_free(struct span *span)
{
    if (!span)
        return;
    pages_drop(span->device, &span->arena);
    pages_drop(span->device, &span->queue);
    pages_drop(span->device, &span->host_pool);
    shared_alloc_free(span->device_pool);
    seating_clear(&span->seating);
    free(span);
}
