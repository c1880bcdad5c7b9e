/* Finds where the ranks are, and makes the memory that a rank shares with its daemon. */
#include "libclient/init/net_resources.h"

#include <stdlib.h>

#include "ipc/log.h"
#include "libclient/init/fallback.h"
#include "libclient/memory/shared_alloc.h"
#include "libclient/reg/net_registration.h"
#include "libclient/reg/pages.h"
#include "libclient/runtime/error.h"

struct net_resources {
    struct device *device;
    struct rank_map rank_map;
    struct network_planner planner;
    struct network_info info;
    struct pages arena, queue, host_pool;
    struct shared_alloc *device_pool;
    struct net_registration *net_reg; /* of that */
    struct port port;
};

static ncclResult_t rank_map_build(const struct ncclComm *comm, struct rank_map *rank_map)
{
    uint32_t *nodes = calloc((size_t)comm->ranks, sizeof(*nodes));

    for (int rank = 0; nodes && rank < comm->ranks; rank++)
        nodes[rank] = (uint32_t)member_peer(comm->member, rank)->node;
    bool made = nodes && rank_map_init(rank_map, nodes, (uint32_t)comm->ranks);
    free(nodes);
    return made ? ncclSuccess : error_from_errno("cannot allocate a table of %d ranks", comm->ranks);
}

ncclResult_t net_resources_new(struct ncclComm *comm, const struct tuning *tuning, struct planner *planner,
                               struct net_resources **made)
{
    struct network_tuning network = comm->device->is_gpu ? network_tuning_gpu : network_tuning_cpu;
    struct net_resources *net = *made = calloc(1, sizeof(*net));

    if (!net)
        return error_from_errno("cannot allocate a communicator");
    if (comm->ranks > STATUS_MAX_RANKS)
        return error_set(ncclInvalidUsage, "a communicator has at most %d ranks, not %d", STATUS_MAX_RANKS,
                         comm->ranks);
    net->device = comm->device;
    TRY(rank_map_build(comm, &net->rank_map));
    if (comm->device->is_gpu && tuning->lanes < network.lanes)
        network.lanes = tuning->lanes;
    network_planner_init(&net->planner, planner, tuning, &network, &net->rank_map, (uint32_t)comm->rank);
    comm->network = &net->planner;
    return ncclSuccess;
}

ncclResult_t net_resources_connect(struct net_resources *net, struct ncclComm *comm, uint32_t transports,
                                   struct engine_setup *engine)
{
    const struct topology *topology = &net->planner.topology;

    TRY(network_open(comm->member, transports, &net->info));
    TRY(fallback_check(comm, &net->info));
    TRY(pages_open_key(comm->member, net->device, KEY_ARENA, "ferry-network", net->planner.arena_bytes,
                       &net->arena));
    TRY(pages_open_queue(comm->member, net->device, &net->queue, &engine->queue));
    net->port = (struct port){
        .topology = *topology,
        .layout = net->planner.layout,
        .queue = net->queue.device_address,
        .arena = net->arena.device_address,
    };
    engine->port = &net->port;
    log_info(LOG_INIT | LOG_NET,
             "comm %p rank %d is on node %u of %u, with %u rails; %s on %s, arena %zu KiB", (void *)comm,
             comm->rank, topology->node, topology->nodes, topology->rails,
             net->info.transport == TRANSPORT_VERBS ? "verbs" : "TCP", net->info.nic,
             (net->arena.size + net->planner.pool_bytes) / 1024);
    return ncclSuccess;
}

static ncclResult_t pool_open_on_device(struct net_resources *net, struct net_reg_context *net_context)
{
    size_t bytes = net->planner.pool_bytes;

    TRY(shared_alloc_new(net->device, bytes, SHARED_ON_DEVICE, &net->device_pool));
    net->port.pool = shared_alloc_address(net->device_pool);
    return net_register_dmabuf(net_context, KEY_POOL, net->port.pool, bytes, &net->net_reg);
}

ncclResult_t net_resources_open_pool(struct net_resources *net, struct net_reg_context *net_context)
{
    if (net->device->is_gpu && net->info.reaches_gpu) {
        if (pool_open_on_device(net, net_context) == ncclSuccess)
            return ncclSuccess;
        TRY(fallback_check_dmabuf());
        shared_alloc_free(net->device_pool);
        net->device_pool = NULL;
    }
    TRY(pages_open_key(net_context->member, net->device, KEY_POOL, "ferry-pool", net->planner.pool_bytes,
                       &net->host_pool));
    net->port.pool = net->host_pool.device_address;
    return ncclSuccess;
}

void net_resources_close(struct net_resources *net)
{
    if (net)
        net_deregister(net->net_reg);
}

const struct network_info *span_info(const struct net_resources *net)
{
    return &net->info;
}

size_t net_device_bytes(const struct net_resources *net)
{
    if (!net)
        return 0;
    if (net->device->is_gpu)
        return net->device_pool ? shared_alloc_device_bytes(net->device_pool) : 0;
    return net->arena.size + net->queue.size + net->host_pool.size;
}

struct pages net_unpinned_pool(const struct net_resources *net)
{
    bool loose = net && !net->device->is_gpu && net->info.transport != TRANSPORT_VERBS;
    return loose ? net->host_pool : (struct pages){0};
}

void net_resources_free(struct net_resources *net)
{
    if (!net)
        return;
    pages_drop(net->device, &net->arena);
    pages_drop(net->device, &net->queue);
    pages_drop(net->device, &net->host_pool);
    shared_alloc_free(net->device_pool);
    rank_map_clear(&net->rank_map);
    free(net);
}
