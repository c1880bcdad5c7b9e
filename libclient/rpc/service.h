/* Deferred work on the process's service thread. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "nccl.h"

/* A task is a static object of which its owner sets only `run`. */
struct service_task {
    /*
     * Runs on the service thread, with signals blocked and no lock held. Returns the milliseconds after which
     * to run again, or -1 to sleep until the next service_wake(). Notices wait meanwhile, so it must wait for
     * no peer and for no lock that an API call holds while waiting. It may remove regions.
     */
    int (*run)(void);

    struct service_task *next;
    int64_t due;
    bool listed;
};

/*
 * Has the task run soon, and once more if it is running now. Any thread may call it, a handler or a GPU
 * runtime's callback too. It needs no daemon, and fails only if there is no service thread yet (no member has
 * joined) and none can be started.
 */
ncclResult_t service_wake(struct service_task *task);
