/* The window functions. Registering is collective, and the others are local. */
#include "libclient/rma/window_register.h"

#include <stdlib.h>

#include "ipc/log.h"
#include "ipc/settings.h"
#include "libclient/comm/comm.h"
#include "libclient/enqueue/group.h"
#include "libclient/reg/handle.h"
#include "libclient/runtime/error.h"
#include "libclient/runtime/ranges.h"

struct window_call {
    struct setup_call call;
    void *buff;
    size_t size;
    int flags;
    ncclWindow_t *win;
};

static ncclResult_t window_call_run(struct setup_call *call)
{
    const struct window_call *window = (struct window_call *)call;

    return window_register(call->comm, window->buff, window->size, window->flags, window->win);
}

/* The arguments are checked when the call runs, so that a bad one fails the peers too. */
static ncclResult_t window_call_add(ncclComm_t comm, void *buff, size_t size, ncclWindow_t *win, int flags)
{
    if (comm->windows_off[0] && !win)
        return group_record_error(error_set(ncclInvalidArgument, "ncclCommWindowRegister: win is NULL"));
    if (comm->windows_off[0]) {
        log_info(LOG_REG | LOG_INIT, "rank %d makes no window of %p, since %s", comm->rank, buff,
                 comm->windows_off);
        return ncclSuccess;
    }

    setting_refresh(SETTING_NCCL_ELASTIC_BUFFER_REGISTER);
    struct window_call *window = malloc(sizeof(*window));
    if (!window)
        return group_record_error(error_from_errno("cannot allocate a window"));
    *window = (struct window_call){
        {.comm = comm, .run = window_call_run, .reject = window_reject}, buff, size, flags, win};
    return group_add_setup(&window->call);
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buff, size_t size, ncclWindow_t *win, int winFlags)
{
    RANGE(__func__, size);
    if (win)
        *win = NULL;
    TRY(group_record_error(comm_acquire_active(comm, __func__)));
    ncclResult_t result = window_call_add(comm, buff, size, win, winFlags);
    comm_release(comm);
    return result;
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win)
{
    TRY(comm_acquire_initialized(comm, __func__));
    ncclResult_t result = win ? window_deregister(comm, __func__, win) : ncclSuccess;
    comm_release(comm);
    return result;
}

static ncclResult_t window_own_base(ncclComm_t comm, ncclWindow_t win, void **base)
{
    struct window_part part = {0};

    if (!base)
        return error_set(ncclInvalidArgument, "ncclWinGetUserPtr: outUserPtr is NULL");
    if (!win && !comm->windows_off[0])
        return error_set(ncclInvalidArgument, "ncclWinGetUserPtr: win is NULL");
    if (win)
        TRY(handle_window_part(comm->registry, "ncclWinGetUserPtr", win, comm->local_rank, &part));
    *base = part.base;
    return ncclSuccess;
}

ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t win, void **outUserPtr)
{
    TRY(comm_acquire_initialized(comm, __func__));
    ncclResult_t result = window_own_base(comm, win, outUserPtr);
    comm_release(comm);
    return result;
}
