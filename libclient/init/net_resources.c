/* Sets up a multi-node communicator's rank map, and the memory that it shares with the daemon. */
#include "libclient/init/init.h"

#include <stdlib.h>
#include <sys/param.h>

#include "ipc/log.h"
#include "libclient/init/fallback.h"
#include "libclient/memory/shared_alloc.h"
#include "libclient/reg/net_registration.h"
#include "libclient/reg/pages.h"
#include "libclient/runtime/error.h"

static ncclResult_t net_resources_open(struct ncclComm *comm, uint32_t transports)
{
    struct net_resources *net = comm->resources->net = calloc(1, sizeof(*net));

    if (!net)
        return error_from_errno("cannot allocate a communicator");
    net->device = comm->device;
    uint32_t *nodes = calloc((size_t)comm->ranks, sizeof *nodes);
    for (int rank = 0; nodes && rank < comm->ranks; rank++)
        nodes[rank] = (uint32_t)member_peer(comm->member, rank)->node;
    bool mapped = nodes && rank_map_init(&net->rank_map, nodes, (uint32_t)comm->ranks);
    free(nodes);
    if (!mapped)
        return error_from_errno("cannot allocate a table of %d ranks", comm->ranks);
    TRY(network_open(comm->member, transports, &net->info));
    return fallback_check(comm, &net->info);
}

/* All ranks must cut calls alike, so the slowest NICs count. */
ncclResult_t net_resources_new(struct ncclComm *comm, const struct tuning *tuning, uint32_t transports)
{
    ncclResult_t result = net_resources_open(comm, transports);
    struct net_resources *net = comm->resources->net;
    uint32_t megabits = result == ncclSuccess && net->info.rdma ? net->info.megabits : 0;
    struct allgather *all;

    TRY(bootstrap_allgather(comm, result,
                            &(struct allgather_item){.data = &megabits, .size = sizeof megabits}, &all));
    for (int rank = 0; rank < comm->ranks; rank++)
        megabits = MIN(megabits, *(const uint32_t *)allgather_item(all, rank)->data);
    allgather_free(all);

    bool gpu = comm->device->is_gpu;
    struct network_tuning network =
        network_tuning_for(gpu, gpu ? tuning->channels : MAX_NETWORK_CHANNELS, &net->rank_map, megabits);
    network_planner_init(&net->planner, &comm->resources->planner, tuning, &network, &net->rank_map,
                         (uint32_t)comm->rank);
    comm->network = &net->planner;
    return ncclSuccess;
}

ncclResult_t net_resources_connect(struct ncclComm *comm, struct engine_setup *engine)
{
    struct net_resources *net = comm->resources->net;
    const struct topology *topology = &net->planner.topology;

    TRY(pages_open_key(comm->member, net->device, KEY_ARENA, "ferry-network", net->planner.arena_bytes,
                       &net->arena));
    TRY(pages_open_key(comm->member, net->device, KEY_BUFFERED, "ferry-sends", sizeof(struct buffered_sends),
                       &net->buffered));
    TRY(pages_open_queue(comm->member, net->device, &net->queue, &engine->queue));
    net->port = (struct port){
        .topology = *topology,
        .layout = net->planner.layout,
        .queue = net->queue.device_address,
        .arena = net->arena.device_address,
        .p2p.buffer = net->buffered.device_address,
    };
    engine->port = &net->port;
    log_info(LOG_INIT | LOG_NET,
             "comm %p rank %d is on node %u of %u, with %u rails; %s on %s, arena %zu KiB", (void *)comm,
             comm->rank, topology->node, topology->nodes, topology->rails,
             transport_label(net->info.transport), net->info.nic,
             (net->arena.size + net->planner.pool_bytes) / 1024);
    return ncclSuccess;
}

ncclResult_t net_resources_open_pool(struct net_resources *net, struct net_reg_context *net_context)
{
    if (net->device->is_gpu && net->info.reaches_gpu) {
        size_t bytes = net->planner.pool_bytes;
        if (shared_alloc_new(net->device, bytes, SHARED_ON_DEVICE, &net->device_pool) == ncclSuccess) {
            net->port.pool = shared_alloc_address(net->device_pool);
            if (net_register_dmabuf(net_context, KEY_POOL, net->port.pool, bytes, &net->net_reg) ==
                ncclSuccess)
                return ncclSuccess;
        }
        TRY(fallback_check_dmabuf());
        shared_alloc_free(net->device_pool);
        net->device_pool = NULL;
    }
    TRY(pages_open_key(net_context->member, net->device, KEY_POOL, "ferry-pool", net->planner.pool_bytes,
                       &net->host_pool));
    net->port.pool = net->host_pool.device_address;
    return ncclSuccess;
}

bool net_resources_have_sends(const struct net_resources *net)
{
    const struct buffered_sends *sends = net->buffered.address;
    for (uint32_t page = 0; sends && page < BUFFERED_PAGES; page++) {
        const struct buffered_extent *extent = &sends->extents[page];
        uint64_t receiver = __atomic_load_n(&extent->receiver, __ATOMIC_RELAXED);
        if (receiver && __atomic_load_n(&extent->acknowledged, __ATOMIC_RELAXED) != receiver)
            return true;
    }
    return false;
}
