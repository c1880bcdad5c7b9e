/* Registers windows. All ranks do so together, and every local peer has mapped a window on return. */
#pragma once

#include "libclient/comm/comm.h"

/* NULL, or this process's setting that is 0. Init makes the ranks agree, in `comm->windows_off`. */
const char *windows_disabled_by(void);

/* Collective. Fails on every rank if it does on one, also over a bad argument such as a NULL `window`. */
ncclResult_t window_register(struct ncclComm *comm, void *address, size_t size, int flags,
                             ncclWindow_t *window);

/* The `reject` of a set-up call that makes a window or a device communicator. */
ncclResult_t window_reject(struct ncclComm *comm, ncclResult_t result);

/* Local. Fails as handle_close() does. */
ncclResult_t window_deregister(struct ncclComm *comm, const char *call, ncclWindow_t window);
