/*
 * Releases and restores a communicator's large buffers. Between operations only the *head* of an arena, with
 * its signals and mailboxes, holds state. The rest of it, and the network pool, may be zeroed.
 *
 * On `host`, that memory is punched out of its memfd, which frees it in every process. On a GPU the head is
 * saved in host memory, and every rank unmaps all arenas but keeps their addresses, which graphs contain.
 */
#include "libclient/init/suspend.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <time.h>
#include <unistd.h>

#include "ipc/log.h"
#include "libclient/comm/failure.h"
#include "libclient/devcomm/devcomm.h"
#include "libclient/init/init.h"
#include "libclient/memory/deferred_free.h"
#include "libclient/memory/mapping.h"
#include "libclient/memory/segment.h"
#include "libclient/memory/shared_alloc.h"
#include "libclient/rma/rma.h"

enum { QUIET_POLL_NS = 200000, CALL_NAME_BYTES = 24 };

static size_t head_bytes(const struct ncclComm *comm)
{
    return size_round_up(comm->planner->layout.collective.ll, (size_t)getpagesize());
}

/* The part of the arena after the head. Only for `host`. */
static struct pages arena_body(const struct ncclComm *comm)
{
    const struct shared_alloc *block = comm->resources->arenas.own;
    size_t head = head_bytes(comm);

    return (struct pages){.address = (char *)shared_alloc_address(block) + head,
                          .size = shared_alloc_device_bytes(block) - head};
}

/* The network pool, unless a GPU or a NIC has pinned it. Takes NULL. */
static struct pages net_unpinned_pool(const struct net_resources *net)
{
    bool unpinned = net && !net->device->is_gpu && !net->info.rdma;
    return unpinned ? net->host_pool : (struct pages){0};
}

static ncclResult_t pages_empty(struct pages pages)
{
    if (pages.size && madvise(pages.address, pages.size, MADV_REMOVE) != 0)
        return error_from_errno("cannot give %zu bytes of shared memory back", pages.size);
    return ncclSuccess;
}

static ncclResult_t head_save(struct ncclComm *comm, struct arenas *arenas)
{
    if (arenas->saved_head || !shared_alloc_can_release(arenas->own))
        return ncclSuccess;

    void *head = malloc(head_bytes(comm));
    if (!head)
        return error_from_errno("cannot allocate a copy of the mailboxes");
    ncclResult_t result = gpu_copy(comm->device, head, shared_alloc_address(arenas->own), head_bytes(comm));
    if (result == ncclSuccess)
        arenas->saved_head = head;
    else
        free(head);
    return result;
}

static ncclResult_t arenas_unmap(struct ncclComm *comm, struct arenas *arenas)
{
    for (uint32_t peer = 0; peer < comm->local_ranks; peer++)
        TRY(mapping_release(arenas->mappings[peer]));
    return shared_alloc_release(arenas->own);
}

/* If the driver's unmap waits for running kernels, first wait until none of the library's is in flight. */
static ncclResult_t arenas_vacate(struct ncclComm *comm)
{
    struct arenas *arenas = &comm->resources->arenas;

    TRY(head_save(comm, arenas));
    if (!comm->device->vmm || !segment_free_waits(SEGMENT_VMM))
        return arenas_unmap(comm, arenas);
    while (!deferred_free_try_block_launches()) {
        TRY(failure_report(comm));
        nanosleep(&(struct timespec){.tv_nsec = QUIET_POLL_NS}, NULL);
    }
    ncclResult_t result = arenas_unmap(comm, arenas);
    deferred_free_unblock_launches();
    return result;
}

/* After a failure, calling it again continues where it stopped. */
static ncclResult_t memory_release(struct ncclComm *comm)
{
    struct arenas *arenas = &comm->resources->arenas;

    if (arenas->released || arenas->kept)
        return ncclSuccess;
    if (comm->device->is_gpu) {
        TRY(arenas_vacate(comm));
    } else {
        TRY(pages_empty(arena_body(comm)));
        TRY(pages_empty(net_unpinned_pool(comm->resources->net)));
    }
    arenas->released = true;
    return ncclSuccess;
}

/* A barrier that fails if another rank is making a different call. */
static ncclResult_t ranks_barrier(struct ncclComm *comm, ncclResult_t result, const char *call)
{
    char name[CALL_NAME_BYTES] = "";
    struct allgather *all;

    strncpy(name, call, sizeof name - 1);
    TRY(bootstrap_allgather(comm, result, &(struct allgather_item){.data = name, .size = sizeof name}, &all));
    for (int rank = 0; rank < comm->ranks && result == ncclSuccess; rank++) {
        const struct allgather_item *theirs = allgather_item(all, rank);
        if (theirs->size != sizeof name || memcmp(theirs->data, name, sizeof name) != 0)
            result =
                error_set(ncclInvalidUsage, "%s: %s is making another collective call, or passes other flags",
                          call, rank_label(comm, rank).text);
    }
    allgather_free(all);
    return result;
}

/* Taking the launch lock waits for any launch that began before the flag was set. */
static ncclResult_t work_stop(struct ncclComm *comm)
{
    pthread_mutex_lock(&comm->launch_lock);
    comm->suspended = true;
    pthread_mutex_unlock(&comm->launch_lock);
    comm_drain(comm);

    ncclResult_t result = ranks_barrier(comm, failure_report(comm), "ncclCommSuspend");
    comm->suspended = result == ncclSuccess;
    return result;
}

/* What a rank has sent ahead lies in its own arena or its receiver's, so the node then keeps them all. */
static ncclResult_t arenas_find_unreceived(struct ncclComm *comm)
{
    struct allgather *all;
    bool pending;

    ncclResult_t result = comm_check_backlog(comm, &pending);
    TRY(bootstrap_allgather_local(comm, result,
                                  &(struct allgather_item){.data = &pending, .size = sizeof pending}, &all));
    for (uint32_t peer = 0; peer < comm->local_ranks; peer++)
        pending |= *(const bool *)allgather_item(all, (int)peer)->data;
    allgather_free(all);
    comm->resources->arenas.kept = pending;
    return ncclSuccess;
}

/* A collective that ran ahead across nodes has its data in the pools of ranks that have yet to call it. */
static ncclResult_t pools_find_unreceived(struct ncclComm *comm, ncclResult_t result)
{
    uint64_t calls = MAX(__atomic_load_n(&comm->status->collectives, __ATOMIC_RELAXED), 1);
    struct allgather *all;

    if (!comm->resources->net || comm->device->is_gpu)
        return result;
    TRY(bootstrap_allgather(comm, result, &(struct allgather_item){.data = &calls, .size = sizeof calls},
                            &all));
    for (int rank = 0; rank < comm->ranks; rank++)
        comm->resources->arenas.kept |= *(const uint64_t *)allgather_item(all, rank)->data != calls;
    allgather_free(all);
    return ncclSuccess;
}

/* A GPU frees an arena only when every rank has unmapped it, so end with a barrier. */
ncclResult_t comm_suspend(struct ncclComm *comm)
{
    if (comm->suspended)
        return error_set(ncclInvalidUsage, "ncclCommSuspend: comm is suspended already");
    TRY(work_stop(comm));
    ncclResult_t result = pools_find_unreceived(comm, arenas_find_unreceived(comm));
    TRY(bootstrap_allgather(comm, result == ncclSuccess ? memory_release(comm) : result, NULL, NULL));
    log_info(LOG_INIT | LOG_ALLOC, "comm %p rank %d is suspended, and has given back %zu KiB", (void *)comm,
             comm->rank,
             comm->resources->arenas.kept ? 0 : (size_t)comm_memory_stats(comm).suspendable / 1024);
    return ncclSuccess;
}

ncclResult_t comm_suspend_nothing(struct ncclComm *comm)
{
    return ranks_barrier(comm, ncclSuccess, "ncclCommSuspend(0)");
}

/* Leaves *fd alone unless peers have something to import. */
static ncclResult_t arena_restore(struct ncclComm *comm, struct arenas *arenas, int *fd)
{
    struct shared_segment segment;

    if (!arenas->saved_head)
        return ncclSuccess;
    TRY(shared_alloc_restore(arenas->own));
    TRY(gpu_copy(comm->device, shared_alloc_address(arenas->own), arenas->saved_head, head_bytes(comm)));
    if (comm->local_ranks == 1)
        return ncclSuccess;
    TRY(shared_alloc_export(arenas->own, &segment));
    *fd = segment.exported.fd;
    return ncclSuccess;
}

static ncclResult_t arenas_refill(struct ncclComm *comm)
{
    struct arenas *arenas = &comm->resources->arenas;
    struct allgather *all;
    int fd = -1;

    if (arenas->kept)
        return ncclSuccess;
    ncclResult_t result = arena_restore(comm, arenas, &fd);
    result = bootstrap_allgather_local(comm, result,
                                       &(struct allgather_item){.fds = &fd, .fd_count = fd >= 0}, &all);
    if (fd >= 0)
        close(fd);
    TRY(result);
    for (uint32_t peer = 0; peer < comm->local_ranks && result == ncclSuccess; peer++) {
        const struct allgather_item *theirs = allgather_item(all, (int)peer);
        result = mapping_restore(arenas->mappings[peer], theirs->fd_count ? theirs->fds[0] : -1);
    }
    allgather_free(all);
    return result;
}

/* After an abort, other ranks of this process may have resumed, and be using this rank's arena. */
static ncclResult_t resume_undo(struct ncclComm *comm, ncclResult_t result)
{
    char text[ERROR_BYTES] = "";

    strncpy(text, error_text(), sizeof text - 1);
    if (!comm->aborted)
        (void)memory_release(comm);
    return error_repeat(result, text);
}

/* First finish any release that failed, since no rank may still map an old arena. On `host`, pages come back
 * when they are touched. */
ncclResult_t comm_resume(struct ncclComm *comm)
{
    struct arenas *arenas = &comm->resources->arenas;

    if (!comm->suspended)
        return error_set(ncclInvalidUsage, "ncclCommResume: comm is not suspended");
    TRY(ranks_barrier(comm, memory_release(comm), "ncclCommResume"));
    arenas->released = false;
    ncclResult_t result = bootstrap_allgather(comm, arenas_refill(comm), NULL, NULL);
    if (result != ncclSuccess)
        return resume_undo(comm, result);

    free(arenas->saved_head);
    arenas->saved_head = NULL;
    comm->suspended = false;
    log_info(LOG_INIT | LOG_ALLOC, "comm %p rank %d has resumed", (void *)comm, comm->rank);
    return ncclSuccess;
}

struct memory_stats comm_memory_stats(struct ncclComm *comm)
{
    const struct shared_alloc *arena = comm->resources->arenas.own;
    const struct net_resources *net = comm->resources->net;
    struct memory_stats stats = {.total = shared_alloc_device_bytes(arena)};

    if (comm->device->is_gpu) {
        stats.total += comm->engines->device_bytes(comm->engine) + rma_device_bytes(comm->rma) +
                       devcomms_device_bytes(comm);
        if (net && net->device_pool)
            stats.total += shared_alloc_device_bytes(net->device_pool);
        stats.suspendable = shared_alloc_can_release(arena) ? shared_alloc_device_bytes(arena) : 0;
    } else {
        if (net)
            stats.total += net->arena.size + net->queue.size + net->host_pool.size + net->buffered.size;
        stats.suspendable = arena_body(comm).size + net_unpinned_pool(net).size;
    }
    return stats;
}
