/* The set-up call that makes a communicator: an init, or a split, shrink or grow of a parent. */
#pragma once

#include "libclient/enqueue/group.h"
#include "libclient/init/parent_watch.h"
#include "libclient/runtime/error.h"

struct comm_create {
    struct setup_call call; /* on the parent if there is one, and else on the child */
    struct ncclComm *child; /* held; NULL for a rank that a split leaves out */
    ncclComm_t *handle;
    ncclUniqueId id;
    int colour, key;
    struct parent_watch watch;

    /* What went wrong on the calling thread, for the peers to hear. */
    ncclResult_t failure;
    char failure_text[ERROR_BYTES];
};

/*
 * Makes the call, and unless `config` is NULL its child, to which it sets *handle. The caller holds `parent`,
 * or passes NULL. It then sets `call.run`, and passes `call` to group_add_setup().
 */
ncclResult_t comm_create_new(struct ncclComm *parent, const struct comm_config *config, ncclComm_t *handle,
                             struct comm_create **create);

/* A `run` for a birth whose id is set, as are its `watch` and its child's `rank` and `ranks`. */
ncclResult_t comm_create_run(struct setup_call *call);

/* An init on `device`, or on the thread's current one if that is NULL. The arguments have been checked. */
ncclResult_t comm_create_from_id(ncclComm_t *handle, int ranks, const ncclUniqueId *ids, int id_count,
                                 int rank, const struct comm_config *config, struct device *device);

/* Fails, naming it, if a setting has a bad value. */
ncclResult_t settings_verify(void);
