/* Queries of the library's version, and of a communicator's rank, size, device and error. */
#include <stdlib.h>
#include <string.h>

#include "libclient/comm/failure.h"
#include "libclient/runtime/error.h"
#include "libclient/runtime/runtime.h"

ncclResult_t ncclGetVersion(int *version)
{
    REQUIRE_NOT_NULL(__func__, version);
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

/* Unlike comm_acquire_initialized(), this works in a forked child too. */
static ncclResult_t query_acquire(struct ncclComm *comm, const char *call)
{
    TRY(comm_acquire_any(comm, call));
    if (comm->state != COMM_INITIALIZING)
        return ncclSuccess;
    ncclResult_t result = comm_acquire_ready(comm, call);
    comm_release(comm);
    return result;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *count)
{
    REQUIRE_NOT_NULL(__func__, count);
    TRY(query_acquire(comm, __func__));
    *count = comm->ranks;
    comm_release(comm);
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank)
{
    REQUIRE_NOT_NULL(__func__, rank);
    TRY(query_acquire(comm, __func__));
    *rank = comm->rank;
    comm_release(comm);
    return ncclSuccess;
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device)
{
    REQUIRE_NOT_NULL(__func__, device);
    TRY(query_acquire(comm, __func__));
    *device = comm->device->ordinal;
    comm_release(comm);
    return ncclSuccess;
}

static bool variable_is_zero(const char *name)
{
    const char *value = getenv(name);
    return value && strcmp(value, "0") == 0;
}

/*
 * A watchdog thread that reads the error does not stop the work queued behind the failed operation, so it
 * does not acknowledge the failure. The exception is a PyTorch program with these two settings, which handles
 * errors itself. It sees them only at its next collective, which it may not reach until its streams have
 * drained.
 */
static bool watchdog_releases(const struct ncclComm *comm)
{
    return !comm->device->is_gpu || (variable_is_zero("TORCH_NCCL_ASYNC_ERROR_HANDLING") &&
                                     variable_is_zero("TORCH_NCCL_DUMP_ON_TIMEOUT"));
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError)
{
    REQUIRE_NOT_NULL(__func__, asyncError);
    TRY(comm_acquire(comm, __func__));
    failure_defer_ack(thread_is_watchdog());
    *asyncError = comm_async_error(comm);
    failure_defer_ack(false);
    if (*asyncError != ncclSuccess && *asyncError != ncclInProgress && comm->state != COMM_INITIALIZING &&
        thread_is_watchdog() && watchdog_releases(comm))
        failure_acknowledge(comm);
    comm_release(comm);
    return ncclSuccess;
}
