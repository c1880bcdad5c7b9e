/* Runs a group's set-up calls. They wait for peers, which may be ranks driven by this same thread. So each
 * communicator's calls form a *chain*, and each chain runs on its own thread. */
#include "libclient/enqueue/setup.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "libclient/comm/failure.h"
#include "libclient/rpc/service.h"
#include "libclient/runtime/error.h"
#include "libclient/runtime/exit_guard.h"

/* The chains of a blocking group, and their first failure. */
struct chain_set {
    struct chain *chains;
    _Atomic ncclResult_t result;
    char text[ERROR_BYTES];
};

struct chain {
    struct ncclComm *comm; /* with a reference */
    struct setup_call *calls, **end;
    struct chain_set *set;
    pthread_t thread;
    bool has_thread;
    struct chain *next;
};

/* Peers on which the call succeeded go on, and must not wait forever for this rank. */
static ncclResult_t call_run(struct setup_call *call)
{
    struct status_page *status = call->comm->status;
    ncclResult_t result = call->run(call);

    if (result == ncclRemoteError && call->comm->state == COMM_ACTIVE)
        __atomic_store_n(&status->setup_failed, __atomic_load_n(&status->enqueued, __ATOMIC_RELAXED) + 1,
                         __ATOMIC_RELEASE);
    return result;
}

/* After a failure, the remaining calls are finished without being run. */
static ncclResult_t calls_run(struct setup_call *calls, ncclResult_t result)
{
    for (struct setup_call *call = calls, *next; call; call = next) {
        struct ncclComm *comm = call->comm;
        next = call->next;
        if (result == ncclSuccess)
            result = call_run(call);
        if (call->finish)
            call->finish(call, result);
        else
            free(call);
        comm_release(comm);
    }
    return result;
}

static void chain_free(struct chain *chain)
{
    comm_release(chain->comm);
    free(chain);
}

static struct chain *chain_for(struct chain **chains, struct ncclComm *comm)
{
    while (*chains && (*chains)->comm != comm)
        chains = &(*chains)->next;
    if (!*chains && (*chains = calloc(1, sizeof **chains))) {
        comm_retain(comm);
        (*chains)->comm = comm;
        (*chains)->end = &(*chains)->calls;
    }
    return *chains;
}

/* Sorts the calls into chains. On failure it finishes them all. */
static ncclResult_t chains_make(struct setup_call *calls, struct chain **made)
{
    struct chain *chains = NULL;

    for (struct setup_call *call = calls; call; call = call->next) {
        if (chain_for(&chains, call->comm))
            continue;
        calls_run(calls, error_from_errno("cannot allocate a group"));
        for (struct chain *next; chains; chains = next) {
            next = chains->next;
            chain_free(chains);
        }
        return ncclSystemError;
    }
    for (struct setup_call *call = calls, *next; call; call = next) {
        struct chain *chain = chain_for(&chains, call->comm);
        next = call->next;
        call->next = NULL;
        *chain->end = call;
        chain->end = &call->next;
    }
    *made = chains;
    return ncclSuccess;
}

static ncclResult_t chain_start(pthread_t *thread, void *(*run)(void *), struct chain *chain)
{
    errno = background_thread_start(thread, run, chain);
    return errno ? error_from_errno("cannot start a thread to set a communicator up") : ncclSuccess;
}

/* Records the first failure, and cancels the other inits, which may be waiting for the failed rank. */
static void chain_set_record(struct chain_set *set, ncclResult_t result)
{
    ncclResult_t none = ncclSuccess;

    if (result == ncclSuccess || !atomic_compare_exchange_strong(&set->result, &none, result))
        return;
    snprintf(set->text, sizeof set->text, "%s", error_text());
    for (struct chain *chain = set->chains; chain; chain = chain->next)
        if (chain->comm->state == COMM_INITIALIZING)
            comm_cancel(chain->comm);
}

static void *chain_run_in_set(void *opaque)
{
    struct chain *chain = opaque;
    chain_set_record(chain->set, calls_run(chain->calls, ncclSuccess));
    return NULL;
}

/* The last chain runs on the calling thread. */
static ncclResult_t chains_run(struct chain *chains)
{
    struct chain_set set = {.chains = chains};

    for (struct chain *chain = chains; chain; chain = chain->next) {
        chain->set = &set;
        if (!chain->next) {
            chain_run_in_set(chain);
            break;
        }
        ncclResult_t result = chain_start(&chain->thread, chain_run_in_set, chain);
        chain->has_thread = result == ncclSuccess;
        if (!chain->has_thread)
            chain_set_record(&set, calls_run(chain->calls, result));
    }
    for (struct chain *chain = chains; chain; chain = chain->next)
        if (chain->has_thread)
            pthread_join(chain->thread, NULL);
    for (struct chain *next; chains; chains = next) {
        next = chains->next;
        chain_free(chains);
    }
    return set.result == ncclSuccess ? ncclSuccess : error_repeat(set.result, set.text);
}

static void chain_complete(struct chain *chain, ncclResult_t result)
{
    comm_set_async_result(chain->comm, calls_run(chain->calls, result));
    chain->comm->pending--;
    chain_free(chain);
}

static void *chain_run_detached(void *chain)
{
    exit_guard_adopt_thread();
    failure_defer_ack(true);
    chain_complete(chain, ncclSuccess);
    return NULL;
}

static ncclResult_t chains_detach(struct chain *chains)
{
    for (struct chain *chain = chains, *next; chain; chain = next) {
        pthread_t thread;
        next = chain->next;
        chain->comm->pending++;
        ncclResult_t result = chain_start(&thread, chain_run_detached, chain);
        if (result == ncclSuccess)
            pthread_detach(thread);
        else
            chain_complete(chain, result);
    }
    return ncclInProgress;
}

ncclResult_t setups_run(struct setup_call *calls, bool background)
{
    struct chain *chains;

    TRY(chains_make(calls, &chains));
    return background ? chains_detach(chains) : chains_run(chains);
}

struct rejection {
    struct setup_call call;
    ncclResult_t result;
    char text[ERROR_BYTES];
};

static ncclResult_t rejection_run(struct setup_call *call)
{
    const struct rejection *rejection = (struct rejection *)call;

    return call->reject(call->comm, error_repeat(rejection->result, rejection->text));
}

/* `result` has been reported on this thread. NULL if memory has run out. */
static struct setup_call *rejection_new(const struct setup_call *model, ncclResult_t result)
{
    struct rejection *rejection = malloc(sizeof *rejection);

    if (!rejection)
        return NULL;
    *rejection = (struct rejection){.call = *model, .result = result};
    rejection->call.run = rejection_run;
    rejection->call.finish = NULL;
    snprintf(rejection->text, sizeof rejection->text, "%s", error_text());
    return &rejection->call;
}

ncclResult_t setup_add_rejection(const struct setup_call *model, ncclResult_t result)
{
    struct setup_call *rejection = rejection_new(model, result);

    return rejection ? group_add_setup(rejection) : group_record_error(result);
}

/* Only a communicator's first call needs a rejection, since peers skip the rest once that fails. Send none if
 * a peer is in this process: it may belong to this thread's failed group, and would then never answer. */
static bool call_needs_rejection(const struct setup_call *calls, const struct setup_call *call)
{
    const struct ncclComm *comm = call->comm;

    while (calls->comm != comm)
        calls = calls->next;
    if (calls != call || !call->reject)
        return false;
    for (int rank = 0; rank < comm->ranks; rank++)
        if (rank != comm->rank &&
            member_peer(comm->member, rank)->process == member_peer(comm->member, comm->rank)->process)
            return false;
    return true;
}

void setups_discard(struct setup_call *calls, ncclResult_t reason)
{
    struct setup_call *rejections = NULL, *rejection;
    bool blocking = false;

    for (struct setup_call *call = calls; call; call = call->next) {
        if (!call_needs_rejection(calls, call) || !(rejection = rejection_new(call, reason)))
            continue;
        comm_retain(call->comm);
        blocking |= call->comm->config.blocking;
        rejection->next = rejections;
        rejections = rejection;
    }
    calls_run(calls, reason);
    if (rejections)
        (void)setups_run(rejections, !blocking);
}
