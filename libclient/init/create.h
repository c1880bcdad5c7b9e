/* The set-up call that makes a communicator: an init, or a split, shrink or grow of a parent. */
#pragma once

#include "libclient/enqueue/group.h"
#include "libclient/init/init.h"
#include "libclient/init/parent_watch.h"
#include "libclient/runtime/error.h"

struct comm_create {
    struct setup_call call; /* on the parent if there is one, and else on the child */
    struct ncclComm *child; /* with a reference; NULL with NCCL_SPLIT_NOCOLOR */
    ncclComm_t *handle;
    ncclUniqueId id;
    int colour, key;
    struct parent_watch watch;

    /* A failure on the calling thread, to be reported to the peers. */
    ncclResult_t failure;
    char failure_text[ERROR_BYTES];
};

/* Allocates the call and, unless `config` is NULL, the new communicator, which it stores in *handle. `parent`
 * is NULL, or has a reference. The caller then sets `call.run`, and passes `call` to group_add_setup(). */
ncclResult_t comm_create_new(struct ncclComm *parent, const struct comm_config *config, ncclComm_t *handle,
                             struct comm_create **create);

/* The `run` that initializes the child. Set `id`, `watch` and the child's `rank` and `ranks` first. */
ncclResult_t comm_create_run(struct setup_call *call);

/* ncclCommInitRank() on `device`, or on the thread's current device if NULL. The arguments must be valid. */
ncclResult_t comm_create_from_id(ncclComm_t *handle, int ranks, const ncclUniqueId *ids, int id_count,
                                 int rank, const struct comm_config *config, struct device *device);

/* Fails if a setting has a bad value, and names the setting. */
ncclResult_t settings_verify(void);
