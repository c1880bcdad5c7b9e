/* ncclCommSuspend and ncclCommResume, which are collective, and ncclCommMemStats. */
#include <stdlib.h>

#include "libclient/enqueue/setup.h"
#include "libclient/init/suspend.h"
#include "libclient/runtime/error.h"

static ncclResult_t suspend_run(struct setup_call *call)
{
    return comm_suspend(call->comm);
}

static ncclResult_t suspend_nothing_run(struct setup_call *call)
{
    return comm_suspend_nothing(call->comm);
}

static ncclResult_t resume_run(struct setup_call *call)
{
    return comm_resume(call->comm);
}

static ncclResult_t call_reject(struct ncclComm *comm, ncclResult_t result)
{
    return bootstrap_allgather(comm, result, NULL, NULL);
}

static ncclResult_t call_add(struct ncclComm *comm, const char *name,
                             ncclResult_t (*run)(struct setup_call *), ncclResult_t checked)
{
    struct setup_call made = {.comm = comm, .run = run, .reject = call_reject, .always_background = true};

    if (checked != ncclSuccess)
        return setup_add_rejection(&made, checked);
    struct setup_call *call = malloc(sizeof *call);
    if (!call)
        return group_record_error(error_from_errno("%s: cannot allocate the call", name));
    *call = made;
    return group_add_setup(call);
}

ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags)
{
    ncclResult_t result = ncclSuccess;

    TRY(group_record_error(comm_acquire_healthy(comm, __func__)));
    if (flags & ~NCCL_SUSPEND_MEM)
        result = error_set(ncclInvalidArgument, "%s: flags is %#x, and the only flag is NCCL_SUSPEND_MEM",
                           __func__, flags);
    result = call_add(comm, __func__, flags ? suspend_run : suspend_nothing_run, result);
    comm_release(comm);
    return result;
}

ncclResult_t ncclCommResume(ncclComm_t comm)
{
    TRY(group_record_error(comm_acquire_healthy(comm, __func__)));
    ncclResult_t result = call_add(comm, __func__, resume_run, ncclSuccess);
    comm_release(comm);
    return result;
}

static uint64_t stat_read(struct ncclComm *comm, ncclCommMemStat_t stat)
{
    struct memory_stats stats = comm_memory_stats(comm);

    switch (stat) {
    case ncclStatGpuMemSuspend:
        return stats.suspendable;
    case ncclStatGpuMemSuspended:
        return comm->suspended;
    case ncclStatGpuMemPersist:
        return stats.total - stats.suspendable;
    default:
        return stats.total;
    }
}

ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t *value)
{
    REQUIRE_NOT_NULL(__func__, value);
    if ((unsigned)stat > ncclStatGpuMemTotal)
        return error_set(ncclInvalidArgument, "%s: stat %d is no ncclCommMemStat_t", __func__, (int)stat);
    TRY(comm_acquire_ready(comm, __func__));
    *value = stat_read(comm, stat);
    comm_release(comm);
    return ncclSuccess;
}
