/* A thread's group: the calls between ncclGroupStart() and the outermost ncclGroupEnd(). */
#pragma once

#include "libclient/comm/comm.h"

/* A call that waits for peers through the daemon, such as an init or a window's registration. Its maker
 * embeds it in whatever the call needs. */
struct setup_call {
    /* The group takes a hold of its own. Calls with the same one run in order, and all others side by side.
     */
    struct ncclComm *comm;

    /* Runs on any thread, with any current device, unless the group or an earlier call on `comm` failed. */
    ncclResult_t (*run)(struct setup_call *call);

    /* Always called, once and last, with the result of run() or the reason why it did not run. Frees `call`.
     */
    void (*finish)(struct setup_call *call, ncclResult_t result);

    /* NULL, or how a rank that cannot make the call fails its peers' calls. It returns `result`. */
    ncclResult_t (*reject)(struct ncclComm *comm, ncclResult_t result);

    /* On a non-blocking communicator it goes into the background even outside a group. */
    bool always_background;

    struct setup_call *next;
};

bool group_is_open(void);

/*
 * Outside a group, runs the call and returns its result. Inside, returns ncclSuccess and runs it at the end,
 * before the group's operations. What goes into the background gives ncclInProgress.
 */
ncclResult_t group_add_setup(struct setup_call *call);

/* Runs a checked work on a communicator that the caller holds, or adds it to the open group. */
ncclResult_t group_add_work(struct ncclComm *comm, struct work *work, void *stream);

/* The same for a one-sided call, whose windows it lets go of. A group runs these before its works. */
struct rma_call;
ncclResult_t group_add_one_sided(struct rma_call *call);

/* Returns `result`. If that is a failure, the open group will run nothing and end with it. */
ncclResult_t group_record_error(ncclResult_t result);
