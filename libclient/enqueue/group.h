/* A thread's group: the calls between ncclGroupStart() and the outermost ncclGroupEnd(). */
#pragma once

#include "libclient/comm/comm.h"

/* A collective call that goes through the daemon, such as an init or a window's registration. It corresponds
 * to NCCL's ncclAsyncJob. Callers embed it as the first field of a struct that holds their arguments. */
struct setup_call {
    /* The group takes its own reference. Calls on one communicator run in order, and others concurrently. */
    struct ncclComm *comm;

    /* Runs on any thread, with any current device, unless the group or an earlier call on `comm` failed. */
    ncclResult_t (*run)(struct setup_call *call);

    /* Called last, with the result of run() or the reason why it did not run. It must free `call`. If it is
     * NULL, the call is freed with free(). */
    void (*finish)(struct setup_call *call, ncclResult_t result);

    /* Optional. Runs in place of run() on a rank that cannot make the call, so that its peers fail instead of
     * waiting. It returns `result`. */
    ncclResult_t (*reject)(struct ncclComm *comm, ncclResult_t result);

    /* On a non-blocking communicator it goes into the background even outside a group. */
    bool always_background;

    struct setup_call *next;
};

bool group_is_open(void);

/* Outside a group, runs the call and returns its result, or ncclInProgress if it runs in the background. In a
 * group, returns ncclSuccess; the call runs in ncclGroupEnd(), before the group's operations. */
ncclResult_t group_add_setup(struct setup_call *call);

/* Launches a validated operation, or adds it to the open group. The caller has a reference to `comm`. */
ncclResult_t group_add_work(struct ncclComm *comm, struct work *work, void *stream);

/* The same for an AllReduceRmsNorm, of which `work` is the plain AllReduce. */
struct norm;
ncclResult_t group_add_norm(struct ncclComm *comm, struct work *work, const struct norm *norm, void *stream);

/* The same for a one-sided call. It takes over the call's references to windows. */
struct rma_call;
ncclResult_t group_add_one_sided(struct rma_call *call);

/* Returns `result`. If that is a failure, the open group runs nothing, and ncclGroupEnd() returns it. */
ncclResult_t group_record_error(ncclResult_t result);

/* Ends a group that the library opened around several calls. `added` is the result of adding them. */
ncclResult_t group_end_internal(ncclResult_t added);
