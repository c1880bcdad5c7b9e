/* Sets up and frees a communicator's resources. A rank's arena is in device memory if all local ranks can map
 * it there, and otherwise in host memory. */
#include "libclient/init/init.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ipc/log.h"
#include "kernels/flag_page.h"
#include "libclient/comm/failure.h"
#include "libclient/exec/gpu.h"
#include "libclient/memory/mapping.h"
#include "libclient/memory/shared_alloc.h"
#include "libclient/reg/pages.h"
#include "libclient/reg/registry.h"
#include "libclient/rma/rma.h"
#include "libclient/runtime/error.h"

/* What a rank sends its local peers, with a descriptor, so that they can map its arena. */
struct arena_export {
    bool exported;
    uint64_t base;
    unsigned char uuid[DEVICE_UUID_BYTES];
    struct shared_segment segment;
};

/* What a rank could not do, and why the first of those things failed. */
struct arena_outcome {
    uint64_t unmapped; /* a bit for each peer whose arena it has not mapped */
    bool unusable;     /* its own arena could not be made or exported */
    char failure[LIMIT_REASON_BYTES + 64];
};

static void arenas_drop(struct comm_resources *resources, uint64_t ranks, bool own)
{
    for (uint32_t rank = 0; rank < LIMIT_LOCAL_RANKS; rank++) {
        if (ranks >> rank & 1) {
            mapping_close(resources->arenas.mappings[rank]);
            resources->arenas.mappings[rank] = NULL;
        }
    }
    if (own) {
        shared_alloc_free(resources->arenas.own);
        resources->arenas.own = NULL;
    }
}

void resources_release(void *opaque)
{
    struct comm_resources *resources = opaque;
    if (!resources || --resources->refs > 0)
        return;

    registry_free(resources->registry);
    rma_free(resources->rma);
    planner_clear(&resources->planner);
    arenas_drop(resources, UINT64_MAX, true);
    free(resources->arenas.saved_head);
    struct net_resources *net = resources->net;
    if (net) {
        pages_drop(resources->device, &net->arena);
        pages_drop(resources->device, &net->queue);
        pages_drop(resources->device, &net->host_pool);
        pages_drop(resources->device, &net->buffered);
        shared_alloc_free(net->device_pool);
        rank_map_clear(&net->rank_map);
        free(net);
    }
    pages_drop(resources->device, &resources->status);
    pages_drop(resources->device, &resources->regions);
    pages_drop(resources->device, &resources->flags);
    if (resources->regions_fd >= 0)
        close(resources->regions_fd);
    free(resources);
}

/* A failure to export, or to get coherent memory, is left in `outcome`, as host memory may still work. */
static ncclResult_t arena_make(struct ncclComm *comm, enum shared_alloc_place place,
                               struct arena_export *export, struct arena_outcome *outcome)
{
    struct comm_resources *resources = comm->resources;

    ncclResult_t result = shared_alloc_new_partly_zeroed(comm->device, resources->planner.layout.bytes,
                                                         resources->planner.layout.collective.staging, place,
                                                         &resources->arenas.own);
    if (result != ncclSuccess && place == SHARED_ON_DEVICE && comm->device->incoherent) {
        snprintf(outcome->failure, sizeof outcome->failure, "%.256s", error_text());
        outcome->unusable = true;
        return ncclSuccess;
    }
    TRY(result);
    resources->arenas.addresses[comm->local_rank] = shared_alloc_address(resources->arenas.own);
    if (comm->local_ranks == 1)
        return ncclSuccess;

    export->base = (uintptr_t)shared_alloc_address(resources->arenas.own);
    memcpy(export->uuid, comm->device->uuid, sizeof export->uuid);
    export->exported = shared_alloc_export(resources->arenas.own, &export->segment) == ncclSuccess;
    outcome->unusable = !export->exported;
    if (!export->exported)
        snprintf(outcome->failure, sizeof outcome->failure, "cannot share its memory: %.256s", error_text());
    return ncclSuccess;
}

static void arena_map(struct ncclComm *comm, const struct access_policy *policy,
                      enum shared_alloc_place place, uint32_t peer, const struct allgather_item *item,
                      struct arena_outcome *outcome)
{
    struct comm_resources *resources = comm->resources;
    const struct arena_export *export = item->data;
    struct shared_segment segment = export->segment;
    char failure[LIMIT_REASON_BYTES] = "their GPUs have no peer access";
    void *address = NULL;

    segment.exported.fd = item->fd_count ? item->fds[0] : -1;
    if (place == SHARED_ON_DEVICE &&
        !links_within_level(&resources->links, comm->local_rank, peer, policy->level))
        snprintf(failure, sizeof failure,
                 "their GPUs are farther apart than NCCL_P2P_LEVEL on rank %d allows", policy->level_set_by);
    else if (export->exported && !outcome->unusable &&
             (place == SHARED_ON_HOST || device_may_reach(comm->device, export->uuid)))
        resources->arenas.mappings[peer] =
            mapping_open(comm->device, export->base, &segment, 1, &address, failure);
    resources->arenas.addresses[peer] = address;
    if (resources->arenas.mappings[peer])
        return;
    outcome->unmapped |= 1ull << peer;
    if (export->exported && !outcome->failure[0])
        snprintf(outcome->failure, sizeof outcome->failure, "cannot map the memory of rank %d: %s",
                 comm->local_to_rank[peer], failure);
}

static ncclResult_t arenas_share(struct ncclComm *comm, const struct access_policy *policy,
                                 enum shared_alloc_place place, uint64_t ranks, struct arena_outcome *outcome)
{
    struct arena_export export;
    struct allgather *all;

    memset(&export, 0, sizeof export);
    ncclResult_t result =
        ranks >> comm->local_rank & 1 ? arena_make(comm, place, &export, outcome) : ncclSuccess;
    struct allgather_item own = {&export, sizeof export, &export.segment.exported.fd,
                                 export.exported && export.segment.exported.fd >= 0};
    result = bootstrap_allgather_local(comm, result, &own, &all);
    if (own.fd_count)
        close(export.segment.exported.fd);
    TRY(result);

    for (uint32_t peer = 0; peer < comm->local_ranks; peer++)
        if (peer != comm->local_rank && ranks >> peer & 1)
            arena_map(comm, policy, place, peer, allgather_item(all, (int)peer), outcome);
    allgather_free(all);
    return ncclSuccess;
}

/* What all ranks know after an attempt to place some arenas. */
struct arena_placement {
    uint64_t failed; /* a bit for each rank whose arena cannot be used there */
    char failure[2 * LIMIT_REASON_BYTES];
};

/* Tries to put the arenas of `ranks` in `place`. A pair in which one fails to map the other's has no peer
 * access. */
static ncclResult_t arenas_place(struct ncclComm *comm, const struct access_policy *policy,
                                 enum shared_alloc_place place, uint64_t ranks,
                                 struct arena_placement *placement)
{
    struct arena_outcome outcome;
    struct allgather *all;

    memset(&outcome, 0, sizeof outcome);
    TRY(arenas_share(comm, policy, place, ranks, &outcome));
    TRY(bootstrap_allgather_local(comm, ncclSuccess,
                                  &(struct allgather_item){.data = &outcome, .size = sizeof outcome}, &all));
    *placement = (struct arena_placement){0};
    for (uint32_t rank = 0; rank < comm->local_ranks; rank++) {
        const struct arena_outcome *theirs = allgather_item(all, (int)rank)->data;
        placement->failed |= theirs->unmapped | (uint64_t)theirs->unusable << rank;
        for (uint32_t peer = 0; peer < comm->local_ranks; peer++)
            if (theirs->unmapped >> peer & 1)
                links_deny_peer_access(&comm->resources->links, rank, peer);
        if (theirs->failure[0] && !placement->failure[0])
            snprintf(placement->failure, sizeof placement->failure, "%s %s",
                     rank_label(comm, comm->local_to_rank[rank]).text, theirs->failure);
    }
    allgather_free(all);
    return ncclSuccess;
}

static ncclResult_t arenas_place_on_host(struct ncclComm *comm, const struct access_policy *policy,
                                         uint64_t ranks)
{
    struct arena_placement placement;

    TRY(arenas_place(comm, policy, SHARED_ON_HOST, ranks, &placement));
    return placement.failed ? error_set(ncclSystemError, "%s", placement.failure) : ncclSuccess;
}

static ncclResult_t arenas_fall_back(struct ncclComm *comm, const struct access_policy *policy,
                                     const struct arena_placement *placement)
{
    static atomic_bool warned;
    const char *reason = placement->failure;
    const char *remedy = policy->forbidden_by >= 0 || strstr(reason, "NCCL_P2P_LEVEL")
                             ? "Unset it for full speed"
                             : "For full speed, let every rank see all the node's GPUs, and in containers "
                               "share the PID and IPC namespaces";

    snprintf(comm->resources->no_peer_access, sizeof comm->resources->no_peer_access, "%s", reason);
    if (policy->required)
        return error_set(ncclSystemError, "FERRY_REQUIRE asks for p2p, but %s", reason);
    if (comm->local_rank == 0 && !atomic_exchange(&warned, true))
        log_always("data between GPUs goes through host memory, because %s. %s.", reason, remedy);
    arenas_drop(comm->resources, placement->failed, placement->failed >> comm->local_rank & 1);
    return arenas_place_on_host(comm, policy, placement->failed);
}

static ncclResult_t arenas_open(struct ncclComm *comm, const struct access_policy *policy)
{
    struct arena_placement placement = {.failed = UINT64_MAX};

    if (!comm->device->is_gpu)
        return arenas_place_on_host(comm, policy, UINT64_MAX);
    if (policy->forbidden_by >= 0 && comm->local_ranks > 1) {
        snprintf(placement.failure, sizeof placement.failure,
                 "NCCL_P2P_DISABLE is set on rank %d, or NCCL_P2P_LEVEL is LOC", policy->forbidden_by);
        for (uint32_t rank = 0; rank < comm->local_ranks; rank++)
            for (uint32_t peer = 0; peer < rank; peer++)
                links_deny_peer_access(&comm->resources->links, rank, peer);
    } else {
        TRY(arenas_place(comm, policy, SHARED_ON_DEVICE, UINT64_MAX, &placement));
    }
    return placement.failed ? arenas_fall_back(comm, policy, &placement) : ncclSuccess;
}

static ncclResult_t flag_page_share(struct ncclComm *comm)
{
    struct pages *pages = &comm->resources->flags;
    size_t bytes = comm->local_ranks * sizeof(struct rank_flags);
    struct allgather *all;
    int fd = -1;

    ncclResult_t result = comm->local_rank == 0 ? pages_make(pages, "ferry-flags", bytes, &fd) : ncclSuccess;
    result = bootstrap_allgather_local(comm, result,
                                       &(struct allgather_item){.fds = &fd, .fd_count = fd >= 0}, &all);
    if (fd >= 0)
        close(fd);
    TRY(result);

    const struct allgather_item *first = allgather_item(all, 0);
    if (comm->local_rank != 0)
        result = pages_map(pages, first->fd_count ? first->fds[0] : -1, bytes);
    allgather_free(all);
    return result == ncclSuccess ? pages_share(comm->device, pages) : result;
}

ncclResult_t resources_connect(struct ncclComm *comm, const struct tuning *tuning,
                               const struct access_policy *policy)
{
    struct comm_resources *resources = comm->resources;

    resources->device = comm->device;
    if (member_nodes(comm->member) == 1)
        planner_init(&resources->planner, tuning, comm->local_ranks, comm->local_rank);
    else
        TRY(net_resources_new(comm, tuning, policy->transports));
    comm->planner = &resources->planner;
    TRY(links_discover(comm, policy));
    TRY(arenas_open(comm, policy));
    links_classify(&resources->links);
    memcpy(resources->planner.ring, resources->links.ring, comm->local_ranks);
    return comm->device->is_gpu && !resources->net ? flag_page_share(comm) : ncclSuccess;
}

ncclResult_t resources_start(struct ncclComm *comm, const struct access_policy *policy)
{
    struct comm_resources *resources = comm->resources;

    TRY(pages_make(&resources->regions, "ferry-regions", REGION_TABLE_BYTES(comm->local_ranks),
                   &resources->regions_fd));
    TRY(pages_share(comm->device, &resources->status));
    TRY(pages_share(comm->device, &resources->regions));

    struct engine_setup engine = {
        .device = comm->device,
        .planner = &resources->planner,
        .arenas = resources->arenas.addresses,
        .status = comm->status,
        .regions = resources->regions.address,
        .device_status = resources->status.device_address,
        .device_regions = resources->regions.device_address,
        .flags = resources->flags.address,
        .device_flags = resources->flags.device_address,
    };
    if (resources->net)
        TRY(net_resources_connect(comm, &engine));

    struct rma_setup rma = {
        .arenas = resources->arenas.addresses,
        .device_status = resources->status.device_address,
        .peer_access = !resources->no_peer_access[0],
        .reaches_gpu = resources->net && resources->net->info.reaches_gpu,
        .off_by = policy->gin_off_by,
    };
    TRY(rma_open(comm, &rma, &resources->rma));
    comm->rma = resources->rma;
    if (resources->net)
        TRY(net_resources_open_pool(resources->net, gin_net_reg_context(resources->rma)));

    struct registry_setup registry = {
        .member = comm->member,
        .device = comm->device,
        .rank = comm->rank,
        .local_ranks = comm->local_ranks,
        .local_to_rank = comm->local_to_rank,
        .table = resources->regions.address,
        .table_fd = resources->regions_fd,
        .status = comm->status,
        .spoiled = engine.flags ? &engine.flags[comm->local_rank].spoiled : NULL,
        .no_peer_access = resources->no_peer_access[0] ? resources->no_peer_access : NULL,
        .without_peer_access = links_without_peer_access(&resources->links, comm->local_rank),
        .net_context = resources->net ? gin_net_reg_context(resources->rma) : NULL,
        .engine = &comm->engine,
        .copy_peer_offsets = gpu_engine_copy_peer_offsets,
        .engine_is_idle = engine_gpu.idle,
    };
    TRY(registry_open(&registry, &resources->registry));
    comm->registry = resources->registry;

    comm->engines = comm->device->is_gpu ? &engine_gpu : &engine_host;
    return comm->engines->open(&engine, &comm->engine);
}
