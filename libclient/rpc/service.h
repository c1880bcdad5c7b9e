/* Deferred work on the process's service thread. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

#include "nccl.h"

/* A task is a static object of which its owner sets only `run`. */
struct service_task {
    /*
     * Runs on the service thread, with signals blocked and no lock held. Returns the milliseconds until its
     * next run, or -1 to sleep until service_wake(). Messages from the daemon wait meanwhile, so it must not
     * wait for a peer, or for a lock that an API call holds while waiting. It may remove regions.
     */
    int (*run)(void);

    struct service_task *next;
    int64_t due;
    bool listed;
};

/* Schedules the task. If it is running now, it runs again. Any thread may call this, also from a handler or a
 * GPU runtime's callback. It needs no daemon, and fails only if the service thread cannot be started. */
ncclResult_t service_wake(struct service_task *task);

/* Starts a thread with all signals blocked, so that they go to the application's threads. Returns 0 or an
 * errno. */
int background_thread_start(pthread_t *thread, void *(*run)(void *argument), void *argument);
