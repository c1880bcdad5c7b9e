/*
 * Collective window registration:
 *
 * 1. Each rank shares its range, and waits until its local peers have mapped it. Their service threads do
 *    that whether or not those ranks have made the call yet.
 * 2. One all-gather tells every rank that all ranges are mapped, and their addresses and sizes.
 * 3. A second tells them that every rank has published the window to its kernels.
 */
#include "libclient/rma/window_register.h"

#include <time.h>

#include "ipc/log.h"
#include "ipc/monotonic.h"
#include "ipc/settings.h"
#include "ipc/status_departure.h"
#include "libclient/comm/failure.h"
#include "libclient/reg/device_window.h"
#include "libclient/reg/handle.h"
#include "libclient/reg/import.h"
#include "libclient/rma/rma.h"
#include "libclient/runtime/error.h"

#define CALL "ncclCommWindowRegister"

enum {
    WINDOW_FLAGS = NCCL_WIN_COLL_SYMMETRIC | NCCL_WIN_STRICT_ORDERING | NCCL_WIN_GIN_ONLY,
    ERROR_POLL_NS = 20 * 1000 * 1000
};

/* What a rank tells the others. */
struct window_info {
    uint64_t address, size;
    struct region_id id; /* zero if peers have not mapped it */
};

const char *windows_disabled_by(void)
{
    return setting_int(SETTING_NCCL_WIN_ENABLE) ? NULL : "NCCL_WIN_ENABLE";
}

static ncclResult_t arguments_check(const void *buff, size_t size, int flags, const ncclWindow_t *win)
{
    REQUIRE_NOT_NULL(CALL, win);
    REQUIRE_NOT_NULL(CALL, buff);
    if (size == 0)
        return error_set(ncclInvalidArgument, CALL ": size is 0");
    if (flags & NCCL_WIN_CFT_COUNTED)
        return error_set(ncclInvalidArgument, CALL
                         ": winFlags has NCCL_WIN_CFT_COUNTED, and Ferry has no Compute Fabric Transport");
    if (flags & ~WINDOW_FLAGS)
        return error_set(ncclInvalidArgument, CALL ": winFlags %#x has unknown bits", (unsigned)flags);
    return ncclSuccess;
}

static ncclResult_t memory_check(const struct memory_range *range, const void *address)
{
    if (range->unshareable)
        return error_set(ncclInvalidArgument, CALL ": peers cannot map buff %p: %s", address,
                         range->unshareable);
    if (range->host_segments && !setting_int(SETTING_NCCL_ELASTIC_BUFFER_REGISTER))
        return error_set(ncclInvalidArgument,
                         CALL ": buff %p has host-located segments, and NCCL_ELASTIC_BUFFER_REGISTER is 0",
                         address);
    return ncclSuccess;
}

/* Nothing signals the error word, hence the timeout. The status page shows ferryctl which peer is awaited. */
static ncclResult_t replies_wait(struct ncclComm *comm, const struct region *region)
{
    struct registry *registry = comm->registry;
    uint64_t peers = ~0ull >> (64 - comm->local_ranks) & ~(1ull << comm->local_rank);
    int64_t since = monotonic_ns();

    pthread_mutex_lock(&registry->lock);
    while (region->replies != peers && !region->failed && !registry_has_failed(registry) &&
           !__atomic_load_n(&comm->status->departed, __ATOMIC_ACQUIRE)) {
        int64_t now = monotonic_ns(), until = now + ERROR_POLL_NS;
        uint32_t what = WAIT_WHAT(WAIT_FOR_MAPPING, false, __builtin_ctzll(peers ^ region->replies));
        __atomic_store_n(&comm->status->mapping, WAIT_WORD(what, now - since), __ATOMIC_RELAXED);
        pthread_cond_clockwait(&registry->replied, &registry->lock, CLOCK_MONOTONIC,
                               &(struct timespec){until / 1000000000, until % 1000000000});
    }
    __atomic_store_n(&comm->status->mapping, 0, __ATOMIC_RELAXED);
    bool failed = region->failed, complete = region->replies == peers;
    pthread_mutex_unlock(&registry->lock);

    if (!failed && (complete || registry_has_failed(registry)))
        return complete ? ncclSuccess : failure_report(comm);
    uint64_t departed = __atomic_load_n(&comm->status->departed, __ATOMIC_ACQUIRE);
    if (departed) {
        int departed_rank = __builtin_ctzll(departed);
        return error_set(ncclRemoteError, CALL ": %s %s",
                         rank_label(comm, comm->local_to_rank[departed_rank]).text,
                         failure_cause_text(failure_cause_remote(comm->status->departures[departed_rank])));
    }
    return error_set(ncclSystemError, CALL ": cannot share buff %p: %s", (void *)region->interval.begin,
                     region_failure(region));
}

/* It may set *handle even if it fails, and the caller then closes that. */
static ncclResult_t window_share_once(struct ncclComm *comm, void *address, size_t size,
                                      struct reg_handle **handle, struct window_info *info)
{
    struct registry *registry = comm->registry;
    struct region *region;

    TRY(region_new(registry, address, size, REGION_WINDOW, &region));
    TRY(handle_new(registry, region, handle));
    TRY(memory_check(&region->range, address));
    region_share(registry, region, NULL);
    *info = (struct window_info){.address = (uintptr_t)address, .size = size};
    if (registry->setup.no_peer_access)
        return ncclSuccess;
    info->id = region->id;
    return replies_wait(comm, region);
}

/* A window cannot be staged, so if the daemon restarted meanwhile, this tries again. */
static ncclResult_t window_share(struct ncclComm *comm, void *address, size_t size,
                                 struct reg_handle **handle, struct window_info *info)
{
    for (;;) {
        uint64_t epoch = registry_daemon_epoch(comm->registry);
        ncclResult_t result = window_share_once(comm, address, size, handle, info);
        if (result != ncclSystemError || !*handle || epoch == registry_daemon_epoch(comm->registry))
            return result;
        TRY(handle_close(comm->registry, CALL, (*handle)->value, HANDLE_WINDOW));
        *handle = NULL;
    }
}

static void window_find_parts(struct ncclComm *comm, struct reg_handle *handle, const struct allgather *all)
{
    for (uint32_t rank = 0; rank < handle->part_count; rank++) {
        const struct window_info *info = allgather_item(all, comm->local_to_rank[rank])->data;
        struct window_part *part = &handle->parts[rank];

        part->size = info->size;
        if (rank == comm->local_rank)
            part->base = (char *)info->address;
        else if ((part->import = import_find_and_ref(comm->registry, rank, info->id)))
            part->base = (char *)(info->address + (uint64_t)part->import->offset);
    }
}

static uint64_t part_size(const void *all, int rank)
{
    return ((const struct window_info *)allgather_item(all, rank)->data)->size;
}

static ncclResult_t window_allgather(struct ncclComm *comm, struct reg_handle *handle,
                                     struct rma_window *target, const struct window_info *info)
{
    struct allgather_item own = {.data = info, .size = sizeof(*info)};
    struct allgather *all;

    imports_pause_drops(comm->registry);
    ncclResult_t result = bootstrap_allgather(comm, ncclSuccess, &own, &all);
    if (result == ncclSuccess) {
        window_find_parts(comm, handle, all);
        rma_window_start(target, handle, part_size, all);
        allgather_free(all);
    }
    imports_resume_drops(comm->registry);
    return result;
}

/* A block of consecutive ranks on one node has consecutive local ranks too. */
static ncclResult_t window_publish(struct ncclComm *comm, const struct reg_handle *handle, uint32_t key)
{
    struct device_window *device_window = handle->device_window;
    int lsa_rank = comm->rank % comm->lsa_size;
    const struct window_part *team = &handle->parts[comm->local_rank - (uint32_t)lsa_rank];

    device_window->ranks = comm->ranks;
    device_window->contents = (struct ncclWindow_vidmem){team[lsa_rank].base, key, lsa_rank, comm->lsa_size,
                                                         .lsaFirst = comm->rank - lsa_rank};
    for (int rank = 0; rank < comm->lsa_size; rank++) {
        device_window->contents.lsaBases[rank] = team[rank].base;
        device_window->sizes[rank] = team[rank].size;
    }
    return bootstrap_allgather(comm, device_window_publish(device_window), NULL, NULL);
}

ncclResult_t window_register(struct ncclComm *comm, void *address, size_t size, int flags,
                             ncclWindow_t *window)
{
    struct window_info info = {0};
    struct reg_handle *handle = NULL;
    struct rma_window *target = NULL;
    uint32_t key = rma_next_key(comm->rma);
    ncclResult_t result = arguments_check(address, size, flags, window);

    __atomic_store_n(&comm->status->setup, SETUP_WINDOW, __ATOMIC_RELAXED);
    if (result == ncclSuccess)
        result = window_share(comm, address, size, &handle, &info);
    if (result == ncclSuccess)
        result = rma_window_open(comm->rma, handle, key, &target);
    if (result == ncclSuccess)
        result = window_allgather(comm, handle, target, &info);
    else
        (void)bootstrap_allgather(comm, result, NULL, NULL);
    if (result == ncclSuccess)
        result = window_publish(comm, handle, key);
    __atomic_store_n(&comm->status->setup, SETUP_OTHER, __ATOMIC_RELAXED);
    if (result != ncclSuccess) {
        if (handle)
            (void)window_deregister(comm, CALL, handle->value);
        return result;
    }
    *window = handle->value;
    log_info(LOG_REG, "rank %d has window %p at %p size %zu numSegments %zu (%s)", comm->rank, handle->value,
             address, size, handle->region->range.segment_count, handle->region->range.kind);
    return ncclSuccess;
}

/* The peers have used up a key, and all ranks must number their keys alike. */
ncclResult_t window_reject(struct ncclComm *comm, ncclResult_t result)
{
    (void)rma_next_key(comm->rma);
    return bootstrap_allgather(comm, result, NULL, NULL);
}

ncclResult_t window_deregister(struct ncclComm *comm, const char *call, ncclWindow_t window)
{
    TRY(handle_close(comm->registry, call, window, HANDLE_WINDOW));
    rma_window_close(comm->rma, window);
    return ncclSuccess;
}
