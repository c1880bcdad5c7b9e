/* A communicator's reference count and state. */
#include "libclient/comm/comm.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "ipc/fork.h"
#include "libclient/comm/failure.h"
#include "libclient/comm/resources.h"
#include "libclient/exec/backlog.h"

#define COMM_MAGIC 0x6d6d6f6379726566ull

enum { QUARANTINE = 256 };

/* Communicators are never freed, and are reused only after QUARANTINE others. So a stale handle, or a call
 * that races with an abort, finds one without references and is refused. */
static struct {
    pthread_mutex_t lock;
    struct ncclComm *oldest, *newest;
    size_t count;
} retired = {.lock = PTHREAD_MUTEX_INITIALIZER};
FORK_RESET(retired);

/* Set by the process's first communicator. Unlike getpid(), it costs an operation no system call. */
static _Atomic int own_pid;
FORK_RESET(own_pid);

static _Thread_local bool thread_uses_comms;

struct ncclComm *comm_alloc(const struct comm_config *config, void (*destroy)(struct ncclComm *comm))
{
    struct ncclComm *comm = NULL;
    fork_resets_install();
    pthread_mutex_lock(&retired.lock);
    if (retired.count > QUARANTINE) {
        comm = retired.oldest;
        retired.oldest = comm->next_retired;
        retired.count--;
    }
    pthread_mutex_unlock(&retired.lock);
    if (!comm && !(comm = malloc(sizeof *comm)))
        return NULL;

    own_pid = getpid();
    thread_uses_comms = true;
    *comm = (struct ncclComm){
        .magic = COMM_MAGIC,
        .destroy = destroy,
        .config = *config,
        .pid = own_pid,
        .launch_lock = PTHREAD_MUTEX_INITIALIZER,
        .lock = PTHREAD_MUTEX_INITIALIZER,
    };
    comm->refs = 1;
    return comm;
}

ncclResult_t comm_acquire_any(struct ncclComm *comm, const char *call)
{
    REQUIRE_NOT_NULL(call, comm);
    if (comm->magic != COMM_MAGIC)
        return error_set(ncclInvalidArgument, "%s: comm %p is not a communicator of Ferry's", call,
                         (void *)comm);

    uint32_t refs = atomic_load_explicit(&comm->refs, memory_order_relaxed);
    while (refs > 0)
        if (atomic_compare_exchange_weak(&comm->refs, &refs, refs + 1))
            return ncclSuccess;
    return error_set(ncclInvalidArgument, "%s: comm %p has been destroyed or aborted", call, (void *)comm);
}

bool comm_is_inherited(const struct ncclComm *comm)
{
    return comm->pid != atomic_load_explicit(&own_pid, memory_order_relaxed);
}

ncclResult_t comm_check_own(const struct ncclComm *comm, const char *call)
{
    if (!comm_is_inherited(comm))
        return ncclSuccess;
    return error_set(
        ncclInvalidUsage,
        "%s: comm belongs to process %d, which this one was forked from; make a new communicator here", call,
        comm->pid);
}

ncclResult_t comm_acquire(struct ncclComm *comm, const char *call)
{
    TRY(comm_acquire_any(comm, call));
    return comm_check_own(comm, call);
}

bool thread_is_watchdog(void)
{
    return !thread_uses_comms;
}

void comm_retain(struct ncclComm *comm)
{
    atomic_fetch_add_explicit(&comm->refs, 1, memory_order_relaxed);
}

void comm_release(struct ncclComm *comm)
{
    if (atomic_fetch_sub(&comm->refs, 1) != 1 || comm_is_inherited(comm))
        return;
    comm->destroy(comm);
    free(comm->async_text);
    free(comm->redops);
    free(comm->child_ids.shrinks);
    pthread_mutex_destroy(&comm->launch_lock);
    pthread_mutex_destroy(&comm->lock);

    pthread_mutex_lock(&retired.lock);
    *(retired.count++ ? &retired.newest->next_retired : &retired.oldest) = comm;
    retired.newest = comm;
    pthread_mutex_unlock(&retired.lock);
}

void comm_release_handle(struct ncclComm *comm)
{
    if (!atomic_exchange(&comm->handle_released, true))
        comm_release(comm);
}

void comm_set_async_result(struct ncclComm *comm, ncclResult_t result)
{
    pthread_mutex_lock(&comm->lock);
    if (result != ncclSuccess && comm->async_result == ncclSuccess) {
        free(comm->async_text);
        comm->async_text = strdup(error_text());
        comm->async_result = result;
    }
    pthread_mutex_unlock(&comm->lock);
}

/* A background call does not acknowledge its failure, so that happens here. */
static ncclResult_t async_result_report(struct ncclComm *comm)
{
    if (comm->async_result == ncclSuccess)
        return ncclSuccess;
    if (comm->state != COMM_INITIALIZING)
        failure_ack_unless_deferred(comm);
    pthread_mutex_lock(&comm->lock);
    ncclResult_t result = comm->async_result;
    if (result != ncclSuccess && comm->async_text)
        error_repeat(result, comm->async_text);
    pthread_mutex_unlock(&comm->lock);
    return result;
}

static bool comm_is_busy(const struct ncclComm *comm)
{
    return (comm->pending > 0 && !comm->aborted) || comm->state == COMM_INITIALIZING;
}

/* A background call sets its result and then decrements `pending`, so read them in the opposite order. */
ncclResult_t comm_async_error(struct ncclComm *comm)
{
    bool busy = comm_is_busy(comm);

    TRY(async_result_report(comm));
    if (busy)
        return ncclInProgress;
    return comm->state == COMM_REVOKED ? ncclSuccess : failure_report(comm);
}

ncclResult_t comm_acquire_ready(struct ncclComm *comm, const char *call)
{
    TRY(comm_acquire(comm, call));
    thread_uses_comms = true;
    if (!comm_is_busy(comm))
        return ncclSuccess;

    ncclResult_t result = async_result_report(comm);
    if (result == ncclSuccess)
        result = error_set(ncclInvalidArgument,
                           "%s: comm is not ready: end the group that makes it, and wait until "
                           "ncclCommGetAsyncError no longer gives ncclInProgress",
                           call);
    comm_release(comm);
    return result;
}

ncclResult_t comm_acquire_initialized(struct ncclComm *comm, const char *call)
{
    TRY(comm_acquire(comm, call));
    if (comm->state != COMM_INITIALIZING)
        return ncclSuccess;
    comm_release(comm);
    return comm_acquire_ready(comm, call);
}

ncclResult_t comm_acquire_healthy(struct ncclComm *comm, const char *call)
{
    TRY(comm_acquire_ready(comm, call));
    enum comm_state state = comm->state;
    if (state == COMM_ACTIVE && !__atomic_load_n(&comm->status->error, __ATOMIC_RELAXED))
        return ncclSuccess;

    ncclResult_t result = state == COMM_ACTIVE
                              ? failure_report(comm)
                              : error_set(ncclInvalidUsage, "%s: comm has been %s, and takes no more work",
                                          call, state == COMM_REVOKED ? "revoked or shrunk" : "finalized");
    comm_release(comm);
    return result;
}

ncclResult_t comm_check_not_suspended(const struct ncclComm *comm, const char *call)
{
    if (!comm->suspended)
        return ncclSuccess;
    return error_set(ncclInvalidUsage, "%s: comm is suspended, and takes no work until ncclCommResume", call);
}

ncclResult_t comm_acquire_active(struct ncclComm *comm, const char *call)
{
    TRY(comm_acquire_healthy(comm, call));
    ncclResult_t result = comm_check_not_suspended(comm, call);
    if (result != ncclSuccess)
        comm_release(comm);
    return result;
}

void comm_cancel(struct ncclComm *comm)
{
    pthread_mutex_lock(&comm->lock);
    if (comm->member)
        member_cancel(comm->member);
    if (comm->pending_child)
        comm_cancel(comm->pending_child);
    pthread_mutex_unlock(&comm->lock);
}

void comm_interrupt(struct ncclComm *comm)
{
    uint64_t none = 0;

    if (comm->state == COMM_INITIALIZING)
        return;
    __atomic_compare_exchange_n(&comm->status->error, &none, FAILURE_WORD(FAILURE_ABORTED, comm->local_rank),
                                false, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED);
    comm->engines->wake(comm->engine);
    failure_acknowledge(comm);
}

void comm_revoke(struct ncclComm *comm)
{
    comm->state = COMM_REVOKED;
    comm->async_result = ncclSuccess;
    comm_interrupt(comm);
}

void comm_drain(struct ncclComm *comm)
{
    struct timespec pause = {.tv_nsec = 10000};

    while (!__atomic_load_n(&comm->status->error, __ATOMIC_RELAXED) && !comm->engines->idle(comm->engine)) {
        nanosleep(&pause, NULL);
        if (pause.tv_nsec < 1000000)
            pause.tv_nsec *= 2;
    }
}

ncclResult_t comm_check_backlog(struct ncclComm *comm, bool *pending)
{
    const struct planner *planner = comm->planner;
    const struct arenas *arenas = &comm->resources->arenas;
    const struct net_resources *net = comm->resources->net;
    struct port port = {.status = comm->status, .first_failure = &(uint64_t){0}};

    *pending = false;
    if (!comm->may_have_backlog || arenas->released ||
        __atomic_load_n(&comm->status->error, __ATOMIC_RELAXED))
        return ncclSuccess;
    if (net) {
        port.topology = net->planner.topology;
        port.arena = net->arena.address;
    }
    return backlog_check(&(struct backlog){comm->device, comm->status, &planner->layout, planner->rank,
                                           planner->tuning.sizes_may_differ, arenas->addresses[planner->rank],
                                           comm->engines->counters(comm->engine), net ? &port : NULL,
                                           comm->member, comm->resources->flags.address},
                         pending);
}
