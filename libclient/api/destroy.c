/* Finalizing, destroying, aborting and revoking. Only ncclCommFinalize waits for other ranks. */
#include <stdlib.h>
#include <unistd.h>

#include "ipc/log.h"
#include "ipc/monotonic.h"
#include "libclient/comm/failure.h"
#include "libclient/enqueue/group.h"
#include "libclient/enqueue/setup.h"
#include "libclient/memory/deferred_free.h"
#include "libclient/runtime/error.h"
#include "libclient/runtime/ranges.h"
#include "libclient/runtime/runtime.h"

enum {
    POLL_US = 100,
    FINALIZE_POLL_US = 1000,
    ABORT_POLLS = 2000,
    KERNEL_END_MS = 400,
    OWN_REFS = 2, /* the handle's, and the call's */
};

/* As in NCCL, it is collective within the node. */
static ncclResult_t finalize_run(struct setup_call *call)
{
    struct ncclComm *comm = call->comm;

    comm_drain(comm);
    TRY(failure_report(comm));
    member_finish(comm->member);
    while (!member_local_peers_finished(comm->member) && !comm->aborted)
        usleep(FINALIZE_POLL_US);
    TRY(comm_check_backlog(comm, &(bool){false}));
    return comm->aborted ? ncclSuccess : failure_report(comm);
}

static ncclResult_t finalize_add(struct ncclComm *comm)
{
    /* NCCL's shrink does not revoke, so PyTorch finalizes the parent. Its operations have been ended. */
    if (comm->state == COMM_REVOKED && comm->child_ids.shrink_count > 0)
        return ncclSuccess;
    if (comm->state != COMM_ACTIVE)
        return error_set(ncclInvalidArgument, "ncclCommFinalize: comm has already been finalized or revoked");

    struct setup_call *call = malloc(sizeof *call);
    if (!call)
        return error_from_errno("ncclCommFinalize: cannot allocate the call");
    *call = (struct setup_call){
        .comm = comm,
        .run = finalize_run,
        .always_background = !comm->engines->idle(comm->engine) || !member_local_peers_finished(comm->member),
    };
    comm->state = COMM_FINALIZED;
    return group_add_setup(call);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm)
{
    RANGE(__func__, 0);
    if (!comm)
        return ncclSuccess;
    TRY(group_record_error(comm_acquire_ready(comm, __func__)));
    ncclResult_t result = finalize_add(comm);
    comm_release(comm);
    return group_record_error(result);
}

/* Failed kernels must exit now, so return a failure that the application has not seen yet. */
static ncclResult_t destroy_drain(struct ncclComm *comm)
{
    while (comm->pending > 0 && comm->state == COMM_FINALIZED)
        usleep(POLL_US);
    if (comm->state == COMM_INITIALIZING)
        return ncclSuccess;
    comm_drain(comm);
    TRY(comm_check_backlog(comm, &(bool){false}));
    return __atomic_load_n(&comm->status->error_seen, __ATOMIC_RELAXED) ? ncclSuccess : failure_report(comm);
}

static ncclResult_t end_by_destroy(struct ncclComm *comm)
{
    if (comm->pending > 0 && comm->state != COMM_FINALIZED && comm->async_result == ncclSuccess)
        return error_set(ncclInvalidArgument,
                         "ncclCommDestroy: a call on comm is still in progress; wait for it, or abort");

    ncclResult_t result = destroy_drain(comm);
    log_info(LOG_INIT, "comm %p rank %d nranks %d - Destroy COMPLETE", (void *)comm, comm->rank, comm->ranks);
    comm_release_handle(comm);
    return result;
}

static ncclResult_t kernels_cancel(struct setup_call *call)
{
    return call->comm->engines->cancel(call->comm->engine);
}

/*
 * Waits for an aborted communicator's kernels. A running one exits once no peer is writing to its buffers. A
 * queued one may be stuck behind other work, so the wait is bounded, and that kernel is cancelled. Cancelling
 * needs a driver call that another thread's cudaFree() can block, so it runs in the background.
 */
static void kernels_await(struct ncclComm *comm)
{
    if (comm->engines->idle(comm->engine))
        return;
    struct setup_call *call = malloc(sizeof *call);
    if (call) {
        *call = (struct setup_call){.comm = comm, .run = kernels_cancel};
        comm_retain(comm);
        setups_run(call, true);
    }
    for (int64_t end = monotonic_ms() + KERNEL_END_MS;
         !comm->engines->idle(comm->engine) && monotonic_ms() < end;)
        usleep(POLL_US);
}

/* Other threads' calls fail at once. Wait briefly for them to return, so that peers are told in time. */
static ncclResult_t end_by_abort(struct ncclComm *comm)
{
    /* Graphs' buffers always count as in use. Revoking them while idle would close links for nothing. */
    comm->aborted_idle = comm->state != COMM_INITIALIZING && comm->device->is_gpu && comm->refs == OWN_REFS &&
                         !__atomic_load_n(&comm->status->error, __ATOMIC_ACQUIRE) &&
                         comm->engines->idle(comm->engine);
    comm->aborted = true;
    comm_cancel(comm);
    comm_interrupt(comm);
    if (comm->state != COMM_INITIALIZING && comm->device->is_gpu)
        kernels_await(comm);
    comm_release_handle(comm);
    for (int polls = 0; comm->refs > 1 && !group_is_open() && polls < ABORT_POLLS; polls++)
        usleep(POLL_US);
    /* On `host` another thread's call may still be writing the buffers. It now ends without any peer. */
    while (comm->state != COMM_INITIALIZING && !comm->device->is_gpu && !comm->engines->idle(comm->engine))
        usleep(POLL_US);
    if (comm->state != COMM_INITIALIZING)
        failure_acknowledge(comm);
    log_info(LOG_INIT, "comm %p rank %d nranks %d - Abort COMPLETE", (void *)comm, comm->rank, comm->ranks);
    return ncclSuccess;
}

/* A forked child shares its parent's status page and arenas, so its exit handlers must not touch them. */
static ncclResult_t comm_end(struct ncclComm *comm, const char *call, ncclResult_t (*end)(struct ncclComm *))
{
    if (!comm)
        return ncclSuccess;
    TRY(comm_acquire_any(comm, call));
    if (comm_is_inherited(comm))
        return ncclSuccess;

    ncclResult_t result = end(comm);
    comm_release(comm);
    if (end == end_by_destroy)
        deferred_free_run_after_sync();
    return result;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    RANGE(__func__, 0);
    return comm_end(comm, __func__, end_by_destroy);
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    RANGE(__func__, 0);
    return comm_end(comm, __func__, end_by_abort);
}

static ncclResult_t end_by_revoke(struct ncclComm *comm)
{
    if (comm->state != COMM_ACTIVE)
        return error_set(ncclInvalidArgument, "ncclCommRevoke: comm %s",
                         comm->state == COMM_INITIALIZING ? "has not formed"
                                                          : "has already been finalized or revoked");
    comm_revoke(comm);
    return ncclSuccess;
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int revokeFlags)
{
    if (comm && revokeFlags != NCCL_REVOKE_DEFAULT)
        return error_set(ncclInvalidArgument, "%s: revokeFlags is %#x, and must be NCCL_REVOKE_DEFAULT",
                         __func__, revokeFlags);
    return comm_end(comm, __func__, end_by_revoke);
}
