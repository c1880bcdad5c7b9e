/* Windows: registrations that all ranks make together, and that every local peer has mapped on return. */
#pragma once

#include "libclient/comm/comm.h"

/* Collective. Fails on every rank if it does on one, also over a bad argument such as a NULL `window`. */
ncclResult_t window_register(struct ncclComm *comm, void *address, size_t size, int flags,
                             ncclWindow_t *window);

/* Local. Fails as handle_close() does. */
ncclResult_t window_deregister(struct ncclComm *comm, const char *call, ncclWindow_t window);
