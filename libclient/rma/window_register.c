/*
 * Each rank offers its range and waits for the answers, which peers' service threads give whether or not
 * those ranks have made the call yet. One exchange then tells everybody that all is mapped, and where, and
 * a second that every rank has told its kernels.
 */
#include "libclient/rma/window_register.h"

#include <time.h>

#include "ipc/log.h"
#include "ipc/monotonic.h"
#include "ipc/settings.h"
#include "libclient/comm/failure.h"
#include "libclient/reg/device_window.h"
#include "libclient/reg/handle.h"
#include "libclient/reg/import.h"
#include "libclient/rma/rma.h"
#include "libclient/runtime/error.h"

#define CALL "ncclCommWindowRegister"

enum { WINDOW_FLAGS = NCCL_WIN_COLL_SYMMETRIC | NCCL_WIN_STRICT_ORDERING, ERROR_POLL_NS = 20 * 1000 * 1000 };

/* What a rank tells the others. Later releases may append to it. */
struct window_info {
    uint64_t address, size;
    struct region_id id; /* zero if peers have not mapped it */
};

const char *windows_disabled_by(void)
{
    return setting_int(SETTING_NCCL_WIN_ENABLE) ? NULL : "NCCL_WIN_ENABLE";
}

static ncclResult_t arguments_check(const void *address, size_t size, int flags, const ncclWindow_t *window)
{
    if (!window)
        return error_set(ncclInvalidArgument, CALL ": win is NULL");
    if (!address)
        return error_set(ncclInvalidArgument, CALL ": buff is NULL");
    if (size == 0)
        return error_set(ncclInvalidArgument, CALL ": size is 0");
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

/* Nothing signals the error word, hence the timeout. */
static void answer_await(struct registry *registry)
{
    struct timespec until;

    clock_gettime(CLOCK_MONOTONIC, &until);
    until.tv_nsec += ERROR_POLL_NS;
    until.tv_sec += until.tv_nsec / 1000000000;
    until.tv_nsec %= 1000000000;
    pthread_cond_clockwait(&registry->answered, &registry->lock, CLOCK_MONOTONIC, &until);
}

/* For an operator: a peer that is stopped does not answer. */
static void answers_show_wait(struct ncclComm *comm, uint64_t missing, int64_t since)
{
    uint32_t what = WAIT_WHAT(WAIT_FOR_MAPPING, false, __builtin_ctzll(missing));
    __atomic_store_n(&comm->status->mapping, WAIT_WORD(what, monotonic_ns() - since), __ATOMIC_RELAXED);
}

static ncclResult_t answers_await(struct ncclComm *comm, const struct region *region)
{
    struct registry *registry = comm->registry;
    uint64_t peers = ~0ull >> (64 - comm->local_ranks) & ~(1ull << comm->local_rank);
    int64_t since = monotonic_ns();

    pthread_mutex_lock(&registry->lock);
    while (region->answers != peers && !region->failed && !registry_has_failed(registry) &&
           !__atomic_load_n(&comm->status->departed, __ATOMIC_ACQUIRE)) {
        answers_show_wait(comm, peers ^ region->answers, since);
        answer_await(registry);
    }
    __atomic_store_n(&comm->status->mapping, 0, __ATOMIC_RELAXED);
    bool failed = region->failed, complete = region->answers == peers;
    pthread_mutex_unlock(&registry->lock);

    if (!failed && (complete || registry_has_failed(registry)))
        return complete ? ncclSuccess : failure_report(comm);
    uint64_t departed = __atomic_load_n(&comm->status->departed, __ATOMIC_ACQUIRE);
    if (departed) {
        int gone = __builtin_ctzll(departed);
        return error_set(ncclRemoteError, CALL ": %s %s", rank_label(comm, comm->local_to_rank[gone]).text,
                         failure_cause_text(failure_cause_remote(comm->status->departures[gone])));
    }
    return error_set(ncclSystemError, CALL ": cannot share buff %p: %s", (void *)region->interval.begin,
                     region_failure(region));
}

/* Leaves a handle to be closed, if it gets that far, also after a failure. */
static ncclResult_t window_offer(struct ncclComm *comm, void *address, size_t size,
                                 struct reg_handle **handle, struct window_info *notice)
{
    struct registry *registry = comm->registry;
    struct region *region;

    TRY(region_new(registry, address, size, REGION_WINDOW, &region));
    TRY(handle_new(registry, region, handle));
    TRY(memory_check(&region->range, address));
    region_offer(registry, region, NULL);
    *notice = (struct window_info){.address = (uintptr_t)address, .size = size};
    if (registry->setup.no_peer_access)
        return ncclSuccess;
    notice->id = region->id;
    return answers_await(comm, region);
}

/* An offer that a restart of the daemon has spoilt is made again, since a window cannot be staged. */
static ncclResult_t window_share(struct ncclComm *comm, void *address, size_t size,
                                 struct reg_handle **handle, struct window_info *notice)
{
    for (;;) {
        uint64_t epoch = regions_epoch();
        ncclResult_t result = window_offer(comm, address, size, handle, notice);
        if (result != ncclSystemError || !*handle || epoch == regions_epoch())
            return result;
        TRY(handle_close(comm->registry, CALL, (*handle)->value, HANDLE_WINDOW));
        *handle = NULL;
    }
}

static void window_find_parts(struct ncclComm *comm, struct reg_handle *handle, const struct exchange *all)
{
    for (uint32_t rank = 0; rank < handle->part_count; rank++) {
        const struct window_info *notice = exchange_item(all, comm->local_to_rank[rank])->data;
        struct window_part *part = &handle->parts[rank];

        part->size = notice->size;
        if (rank == comm->local_rank)
            part->base = (char *)notice->address;
        else if ((part->import = import_claim(comm->registry, (int)rank, notice->id)))
            part->base = (char *)(notice->address + (uint64_t)part->import->shift);
    }
}

static uint64_t part_size(const void *all, int rank)
{
    return ((const struct window_info *)exchange_item(all, rank)->data)->size;
}

static ncclResult_t window_agree(struct ncclComm *comm, struct reg_handle *handle, struct rma_window *target,
                                 const struct window_info *notice)
{
    struct exchange_item own = {.data = notice, .size = sizeof(*notice)};
    struct exchange *all;

    imports_begin_claims(comm->registry);
    ncclResult_t result = comm_exchange(comm, ncclSuccess, &own, &all);
    if (result == ncclSuccess) {
        window_find_parts(comm, handle, all);
        rma_window_start(target, handle, part_size, all);
        exchange_free(all);
    }
    imports_end_claims(comm->registry);
    return result;
}

/* A block of consecutive ranks on one node has consecutive local ranks too. */
static ncclResult_t window_publish(struct ncclComm *comm, const struct reg_handle *handle, uint32_t key)
{
    struct device_window *record = handle->record;
    int lsa_rank = comm->rank % comm->lsa_size;
    const struct window_part *team = &handle->parts[comm->local_rank - (uint32_t)lsa_rank];

    record->ranks = comm->ranks;
    record->contents = (struct ncclWindow_vidmem){team[lsa_rank].base, key, lsa_rank, comm->lsa_size,
                                                  .lsaFirst = comm->rank - lsa_rank};
    for (int rank = 0; rank < comm->lsa_size; rank++) {
        record->contents.lsaBases[rank] = team[rank].base;
        record->sizes[rank] = team[rank].size;
    }
    return comm_exchange(comm, device_window_publish(record), NULL, NULL);
}

ncclResult_t window_register(struct ncclComm *comm, void *address, size_t size, int flags,
                             ncclWindow_t *window)
{
    struct window_info notice = {0};
    struct reg_handle *handle = NULL;
    struct rma_window *target = NULL;
    uint32_t key = rma_next_key(comm->rma);
    ncclResult_t result = arguments_check(address, size, flags, window);

    __atomic_store_n(&comm->status->setup, SETUP_WINDOW, __ATOMIC_RELAXED);
    if (result == ncclSuccess)
        result = window_share(comm, address, size, &handle, &notice);
    if (result == ncclSuccess)
        result = rma_window_open(comm->rma, handle, key, &target);
    if (result == ncclSuccess)
        result = window_agree(comm, handle, target, &notice);
    else
        (void)comm_exchange(comm, result, NULL, NULL);
    if (result == ncclSuccess)
        result = window_publish(comm, handle, key);
    __atomic_store_n(&comm->status->setup, SETUP_OTHER, __ATOMIC_RELAXED);
    if (result != ncclSuccess) {
        if (handle)
            (void)window_deregister(comm, CALL, handle->value);
        return result;
    }
    handle->flags = flags;
    *window = handle->value;
    log_info(LOG_REG, "rank %d has window %p at %p size %zu numSegments %zu (%s)", comm->rank, handle->value,
             address, size, handle->region->range.segment_count, handle->region->range.kind);
    return ncclSuccess;
}

/* The peers have taken a key, and all ranks must count alike. */
ncclResult_t window_reject(struct ncclComm *comm, ncclResult_t result)
{
    (void)rma_next_key(comm->rma);
    return comm_exchange(comm, result, NULL, NULL);
}

ncclResult_t window_deregister(struct ncclComm *comm, const char *call, ncclWindow_t window)
{
    TRY(handle_close(comm->registry, call, window, HANDLE_WINDOW));
    rma_window_close(comm->rma, window);
    return ncclSuccess;
}
