/* ncclCommRegister and ncclCommDeregister. Both are local, run at once even in a group, and work on a failed
 * communicator. */
#include "libclient/comm/comm.h"

#include "libclient/reg/handle.h"
#include "libclient/runtime/error.h"
#include "libclient/runtime/ranges.h"

static ncclResult_t buffer_open(struct registry *registry, void *buff, size_t size, void **value)
{
    struct region *region;
    struct reg_handle *handle;

    if (!value)
        return error_set(ncclInvalidArgument, "ncclCommRegister: handle is NULL");
    *value = NULL;
    if (size == 0)
        return ncclSuccess;
    REQUIRE_NOT_NULL("ncclCommRegister", buff);

    TRY(region_register(registry, buff, size, REGION_BUFFER, &region));
    TRY(handle_new(registry, region, &handle));
    *value = handle->value;
    return ncclSuccess;
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void *buff, size_t size, void **handle)
{
    RANGE(__func__, size);
    TRY(comm_acquire_initialized(comm, __func__));
    ncclResult_t result = buffer_open(comm->registry, buff, size, handle);
    comm_release(comm);
    return result;
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle)
{
    TRY(comm_acquire_initialized(comm, __func__));
    ncclResult_t result =
        handle ? handle_close(comm->registry, __func__, handle, HANDLE_BUFFER) : ncclSuccess;
    comm_release(comm);
    return result;
}
