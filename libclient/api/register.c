/* Registered buffers. Both calls are local, run at once even inside a group, and work on a failed
 * communicator. */
#include "libclient/api/register.h"

#include "libclient/error.h"
#include "libclient/reg/handle.h"

ncclResult_t comm_hold_registry(struct ncclComm *comm, const char *call)
{
    TRY(comm_hold(comm, call));
    if (comm->phase != PHASE_FORMING)
        return ncclSuccess;
    comm_release(comm);
    return comm_hold_formed(comm, call);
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
    TRY(comm_hold_registry(comm, __func__));
    ncclResult_t result = buffer_open(comm->registry, buff, size, handle);
    comm_release(comm);
    return result;
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle)
{
    TRY(comm_hold_registry(comm, __func__));
    ncclResult_t result =
        handle ? handle_close(comm->registry, __func__, handle, HANDLE_BUFFER) : ncclSuccess;
    comm_release(comm);
    return result;
}
