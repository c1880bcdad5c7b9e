/* ncclCommRegister and ncclCommDeregister. Both are local, run at once even in a group, and work on a failed
 * communicator. */
#include "libclient/api/register.h"

#include "libclient/reg/handle.h"
#include "libclient/runtime/error.h"

ncclResult_t comm_acquire_initialized(struct ncclComm *comm, const char *call)
{
    TRY(comm_acquire(comm, call));
    if (comm->state != COMM_INITIALIZING)
        return ncclSuccess;
    comm_release(comm);
    return comm_acquire_ready(comm, call);
}

static ncclResult_t buffer_open(struct registry *registry, void *buff, size_t size, void **value)
{
    struct region *region;
    struct reg_handle *handle;

    if (!value)
        return error_set(ncclInvalidArgument, "ncclCommRegister: handle is NULL");
    *value = NULL;
    if (size == 0)
        return ncclSuccess;
    if (!buff)
        return error_set(ncclInvalidArgument, "ncclCommRegister: buff is NULL");

    TRY(buffer_register(registry, buff, size, REGION_BUFFER, &region));
    TRY(handle_new(registry, region, &handle));
    *value = handle->value;
    return ncclSuccess;
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void *buff, size_t size, void **handle)
{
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
