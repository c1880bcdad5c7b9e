/* Hands a new communicator to the application before it has formed, so that it can be aborted meanwhile. */
#include "libclient/comm/birth.h"

#include <stdio.h>
#include <stdlib.h>

#include "ipc/settings.h"
#include "libclient/runtime/runtime.h"

/* After a non-blocking call the application has the handle, and is the one to abort it. */
static void birth_finish(struct setup_call *call, ncclResult_t result)
{
    struct birth *birth = (struct birth *)call;
    struct ncclComm *child = birth->child;

    if (child && result != ncclSuccess) {
        comm_note_outcome(child, result);
        if (call->comm->config.blocking) {
            *birth->handle = NULL;
            comm_disown(child);
        }
    }
    if (child)
        comm_release(child);
    free(birth);
}

ncclResult_t birth_new(struct ncclComm *parent, const struct comm_config *config, ncclComm_t *handle,
                       struct birth **made)
{
    struct birth *birth = calloc(1, sizeof *birth);
    if (!birth) {
        error_from_errno("cannot allocate a communicator");
        return ncclSystemError;
    }

    ncclResult_t result = config ? comm_new(config, &birth->child) : ncclSuccess;
    if (result != ncclSuccess) {
        free(birth);
        return result;
    }
    if (birth->child)
        comm_retain(birth->child);
    if (birth->child && parent) {
        birth->child->device = parent->device;
        birth->child->gpu_sharers = parent->gpu_sharers;
    }
    birth->call = (struct setup_call){
        .comm = parent ? parent : birth->child, .finish = birth_finish, .always_background = true};
    birth->handle = handle;
    *handle = birth->child;
    *made = birth;
    return ncclSuccess;
}

static void parent_await(struct ncclComm *parent, struct ncclComm *child)
{
    pthread_mutex_lock(&parent->lock);
    parent->forming = child;
    pthread_mutex_unlock(&parent->lock);
    if (child && parent->aborted)
        comm_cancel(child);
}

ncclResult_t birth_run(struct setup_call *call)
{
    struct birth *birth = (struct birth *)call;
    struct ncclComm *parent = call->comm == birth->child ? NULL : call->comm;

    if (birth->failure != ncclSuccess)
        error_repeat(birth->failure, birth->failure_text);
    if (parent) {
        birth->kin.parent = parent;
        member_watch(birth->child->member, kin_check, &birth->kin);
        parent_await(parent, birth->child);
    }
    ncclResult_t result = comm_form(birth->child, &birth->id, birth->failure);
    if (parent)
        parent_await(parent, NULL);
    return result;
}

ncclResult_t settings_verify(void)
{
    char message[ERROR_BYTES];
    return settings_check(message, sizeof message) < 0 ? error_set(ncclInvalidArgument, "%s", message)
                                                       : ncclSuccess;
}

ncclResult_t birth_init(ncclComm_t *handle, int ranks, const ncclUniqueId *ids, int id_count, int rank,
                        const struct comm_config *config, struct device *device)
{
    struct birth *birth;

    TRY(birth_new(NULL, config, handle, &birth));
    birth->failure = settings_verify();
    if (birth->failure == ncclSuccess && !device)
        birth->failure = runtime_current_device(&device);
    if (birth->failure != ncclSuccess)
        snprintf(birth->failure_text, sizeof birth->failure_text, "%s", error_text());

    /* Two ranks look after each further id, in case one of them is its maker. */
    birth->id = ids[0];
    for (int next = 0; next < 2 && next < id_count - 1 && rank < id_count; next++)
        member_add_spare_id(birth->child->member, &ids[1 + (rank + next) % (id_count - 1)]);
    birth->child->device = device;
    birth->child->rank = rank;
    birth->child->ranks = ranks;
    birth->call.run = birth_run;
    return group_add_setup(&birth->call);
}
