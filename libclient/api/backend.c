/* The functions of ferry.h, which are all for the host back end. */
#include "ferry.h"
#include "libclient/comm/comm.h"
#include "libclient/runtime/error.h"
#include "libclient/runtime/runtime.h"

ncclResult_t ferryUseHost(void)
{
    TRY(runtime_open_host());
    if (runtime_is_gpu())
        return error_set(ncclInvalidUsage, "%s: this copy of the library already uses a GPU back end",
                         __func__);
    return ncclSuccess;
}

ncclResult_t ferryCommOutstandingSends(ncclComm_t comm, size_t *count)
{
    REQUIRE_NOT_NULL(__func__, count);
    if (runtime_is_gpu())
        return error_set(ncclInvalidUsage, "%s: it is only for the host back end", __func__);
    TRY(comm_acquire_active(comm, __func__));
    pthread_mutex_lock(&comm->launch_lock);
    *count = comm->engines->outstanding_sends(comm->engine);
    pthread_mutex_unlock(&comm->launch_lock);
    comm_release(comm);
    return ncclSuccess;
}
