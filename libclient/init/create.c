/* Gives the application a communicator's handle before init has finished, so that it can abort the init. */
#include "libclient/init/create.h"

#include <stdio.h>
#include <stdlib.h>

#include "ipc/settings.h"
#include "libclient/runtime/runtime.h"

/* After a non-blocking call fails, the application keeps the handle and must abort it. */
static void create_finish(struct setup_call *call, ncclResult_t result)
{
    struct comm_create *create = (struct comm_create *)call;
    struct ncclComm *child = create->child;

    if (child && result != ncclSuccess) {
        comm_set_async_result(child, result);
        if (call->comm->config.blocking) {
            *create->handle = NULL;
            comm_release_handle(child);
        }
    }
    if (child)
        comm_release(child);
    free(create);
}

ncclResult_t comm_create_new(struct ncclComm *parent, const struct comm_config *config, ncclComm_t *handle,
                             struct comm_create **made)
{
    struct comm_create *create = calloc(1, sizeof *create);
    if (!create) {
        error_from_errno("cannot allocate a communicator");
        return ncclSystemError;
    }

    ncclResult_t result = config ? comm_new(config, &create->child) : ncclSuccess;
    if (result != ncclSuccess) {
        free(create);
        return result;
    }
    if (create->child)
        comm_retain(create->child);
    if (create->child && parent) {
        create->child->device = parent->device;
        create->child->gpu_sharers = parent->gpu_sharers;
    }
    create->call = (struct setup_call){
        .comm = parent ? parent : create->child, .finish = create_finish, .always_background = true};
    create->handle = handle;
    *handle = create->child;
    *made = create;
    return ncclSuccess;
}

static void pending_child_set(struct ncclComm *parent, struct ncclComm *child)
{
    pthread_mutex_lock(&parent->lock);
    parent->pending_child = child;
    pthread_mutex_unlock(&parent->lock);
    if (child && parent->aborted)
        comm_cancel(child);
}

ncclResult_t comm_create_run(struct setup_call *call)
{
    struct comm_create *create = (struct comm_create *)call;
    struct ncclComm *parent = call->comm == create->child ? NULL : call->comm;

    if (create->failure != ncclSuccess)
        error_repeat(create->failure, create->failure_text);
    if (parent) {
        create->watch.parent = parent;
        member_watch(create->child->member, parent_watch_check, &create->watch);
        pending_child_set(parent, create->child);
    }
    ncclResult_t result = comm_init(create->child, &create->id, create->failure);
    if (parent)
        pending_child_set(parent, NULL);
    return result;
}

ncclResult_t settings_verify(void)
{
    char message[ERROR_BYTES];
    return settings_check(message, sizeof message) < 0 ? error_set(ncclInvalidArgument, "%s", message)
                                                       : ncclSuccess;
}

ncclResult_t comm_create_from_id(ncclComm_t *handle, int ranks, const ncclUniqueId *ids, int id_count,
                                 int rank, const struct comm_config *config, struct device *device)
{
    struct comm_create *create;

    TRY(comm_create_new(NULL, config, handle, &create));
    create->failure = settings_verify();
    if (create->failure == ncclSuccess && !device)
        create->failure = runtime_current_device(&device);
    if (create->failure != ncclSuccess)
        snprintf(create->failure_text, sizeof create->failure_text, "%s", error_text());

    /* Two ranks watch each extra id, since one of them may be the process that made it. */
    create->id = ids[0];
    for (int next = 0; next < 2 && next < id_count - 1 && rank < id_count; next++)
        member_add_spare_id(create->child->member, &ids[1 + (rank + next) % (id_count - 1)]);
    create->child->device = device;
    create->child->rank = rank;
    create->child->ranks = ranks;
    create->call.run = comm_create_run;
    return group_add_setup(&create->call);
}
