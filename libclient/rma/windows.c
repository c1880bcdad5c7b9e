/*
 * Tracks windows for one-sided calls. A deregistered window is *retired*. It is freed once no call or graph
 * refers to it and the operations enqueued before then have completed, since one may wait for a put into it.
 */
#include <inttypes.h>
#include <stdlib.h>

#include "ipc/fork.h"
#include "libclient/memory/deferred_free.h"
#include "libclient/reg/handle.h"
#include "libclient/reg/import.h"
#include "libclient/rma/state.h"
#include "libclient/rpc/service.h"
#include "libclient/runtime/error.h"

enum { RETIRED_POLL_MS = 5 };

struct rma_window {
    struct interval interval; /* first, so that an interval is its window */
    struct rma *rma;          /* NULL once that has closed */
    uint32_t key;
    struct net_registration *net_reg;
    uint64_t *sizes; /* by rank */

    _Atomic uint32_t refs;
    bool retired;
    bool started;
    bool is_source;    /* it is in rma->sources, so puts may read from it */
    uint64_t last_use; /* the status page's `enqueued` when a reference was last released */
    uint64_t capture;  /* 1 + the id of the last capture that took a reference */
    struct rma_window *next;
    struct window_part parts[]; /* by local rank */
};

/* Guards all communicators' windows, and the retired list. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct rma_window *retired;
FORK_RESET(lock);
FORK_RESET(retired);

/* Releases the window's resources but not its struct, which graphs may still refer to. When the communicator
 * is `closing`, the registry frees the imports. */
static void window_clear(struct rma_window *window, bool closing)
{
    struct rma *rma = window->rma;

    if (!rma)
        return;
    if (window->net_reg)
        deferred_free_count(DEFERRED_FREE_BOUNCED_MEMORY, -1);
    net_deregister(window->net_reg);
    for (uint32_t rank = 0; rank < rma->comm->local_ranks && !closing; rank++)
        import_unref(rma->comm->registry, window->parts[rank].import);
    free(window->sizes);
    window->rma = NULL;
}

static bool window_is_in_flight(const struct rma_window *window)
{
    const struct ncclComm *comm = window->rma ? window->rma->comm : NULL;

    return comm && __atomic_load_n(&window->rma->counters, __ATOMIC_ACQUIRE) &&
           __atomic_load_n(&comm->status->completed, __ATOMIC_ACQUIRE) < window->last_use &&
           !comm->engines->idle(comm->engine);
}

/* Needs the lock. Returns whether to poll again, since a kernel's end causes no wake-up. */
static bool retired_sweep(void)
{
    bool again = false;

    for (struct rma_window **link = &retired, *window; (window = *link);) {
        bool held = window->refs > 0, in_flight = !held && window_is_in_flight(window);
        again |= in_flight;
        if (held || in_flight) {
            link = &window->next;
            continue;
        }
        *link = window->next;
        window_clear(window, false);
        free(window);
    }
    return again;
}

static int retired_poll(void)
{
    pthread_mutex_lock(&lock);
    bool again = retired_sweep();
    pthread_mutex_unlock(&lock);
    return again ? RETIRED_POLL_MS : -1;
}

static struct service_task sweeper = {.run = retired_poll};

static void window_note_use(struct rma_window *window)
{
    window->last_use = __atomic_load_n(&window->rma->comm->status->enqueued, __ATOMIC_ACQUIRE);
}

/* Needs the lock. */
static void window_hide(struct rma_window *window)
{
    if (window->is_source)
        intervals_remove(&window->rma->sources, &window->interval);
    window->is_source = false;
}

/* Needs the lock, and the window out of its table. */
static void window_retire(struct rma_window *window)
{
    window_hide(window);
    window_note_use(window);
    window->retired = true;
    window->next = retired;
    retired = window;
}

uint32_t rma_next_key(struct rma *rma)
{
    return KEY_ONE_SIDED(++rma->registrations);
}

static ncclResult_t window_net_register(struct rma_window *window)
{
    const struct interval *range = &window->interval;

    TRY(net_register(&window->rma->net_context, window->key, (void *)range->begin, range->end - range->begin,
                     NULL, &window->net_reg));
    deferred_free_count(DEFERRED_FREE_BOUNCED_MEMORY, 1); /* within the node a dma-buf is bounced too */
    return ncclSuccess;
}

ncclResult_t rma_window_open(struct rma *rma, const struct reg_handle *handle, uint32_t key,
                             struct rma_window **opened)
{
    const struct ncclComm *comm = rma->comm;
    struct rma_window *window = calloc(1, sizeof *window + comm->local_ranks * sizeof *window->parts);
    uint64_t *sizes = calloc((size_t)comm->ranks, sizeof *sizes);
    pthread_mutex_lock(&lock);
    bool listed = window && sizes && table_add(&rma->windows, (uintptr_t)handle->value, window);
    pthread_mutex_unlock(&lock);
    if (!listed) {
        free(window);
        free(sizes);
        return error_set(ncclSystemError, "cannot allocate a window: out of memory");
    }

    const struct interval *range = &handle->region->interval;
    window->interval =
        (struct interval){.begin = range->begin, .end = range->end, .serial = (uintptr_t)handle->value};
    window->rma = rma;
    window->key = key;
    window->sizes = sizes;
    *opened = window;
    if (!(rma->networked || rma->device_api) || rma->setup.off_by >= 0)
        return ncclSuccess;
    TRY(rma_open_network(rma));
    return window_net_register(window);
}

/* The lock is not held while calling the daemon, so take a reference to each window. */
ncclResult_t windows_net_register(struct rma *rma)
{
    ncclResult_t result = ncclSuccess;
    struct rma_window *window;
    size_t count = 0;

    pthread_mutex_lock(&lock);
    struct rma_window **unregistered =
        (struct rma_window **)calloc(rma->windows.count + 1, sizeof *unregistered);
    TABLE_EACH (&rma->windows, window)
        if (unregistered && !window->net_reg) {
            window->refs++;
            unregistered[count++] = window;
        }
    pthread_mutex_unlock(&lock);
    if (!unregistered)
        return error_set(ncclSystemError, "cannot list the windows: out of memory");

    for (size_t index = 0; index < count; index++) {
        if (result == ncclSuccess)
            result = window_net_register(unregistered[index]);
        unregistered[index]->refs--;
    }
    free((void *)unregistered);
    (void)service_wake(&sweeper);
    return result;
}

void rma_window_start(struct rma_window *window, const struct reg_handle *handle,
                      uint64_t (*size_of)(const void *context, int rank), const void *context)
{
    const struct ncclComm *comm = window->rma->comm;

    for (int rank = 0; rank < comm->ranks; rank++)
        window->sizes[rank] = size_of(context, rank);
    for (uint32_t rank = 0; rank < comm->local_ranks; rank++) {
        const struct import *import = handle->parts[rank].import;
        window->parts[rank] = handle->parts[rank];
        if (import)
            import_find_and_ref(comm->registry, import->owner, import->id);
    }
    pthread_mutex_lock(&lock);
    window->started = window->is_source = true;
    intervals_insert(&window->rma->sources, &window->interval);
    pthread_mutex_unlock(&lock);
}

void rma_window_close(struct rma *rma, const void *value)
{
    pthread_mutex_lock(&lock);
    struct rma_window *window = table_remove(&rma->windows, (uintptr_t)value);
    if (window)
        window_retire(window);
    bool again = retired_sweep();
    pthread_mutex_unlock(&lock);
    if (again)
        (void)service_wake(&sweeper);
}

void windows_close(struct rma *rma)
{
    struct rma_window *window;

    pthread_mutex_lock(&lock);
    TABLE_EACH (&rma->windows, window)
        window_retire(window);
    table_free(&rma->windows);
    for (window = retired; window; window = window->next)
        if (window->rma == rma)
            window_clear(window, true);
    retired_sweep();
    pthread_mutex_unlock(&lock);
}

/* Needs the lock. */
static ncclResult_t windows_find(struct rma_call *call, const struct rma_put *put)
{
    struct rma *rma = call->comm->rma;
    struct rma_op *op = &call->op;
    uint64_t first = (uintptr_t)put->source;
    struct rma_window *target = table_find(&rma->windows, (uintptr_t)put->window), *source = NULL;

    if (!target || !target->started)
        return error_set(ncclInvalidUsage,
                         "%s: peerWin %p is no window of this communicator, or has been deregistered",
                         put->name, put->window);
    uint64_t room = target->sizes[op->peer];
    if (put->bytes > room || put->offset > room - put->bytes)
        return error_set(ncclInvalidArgument,
                         "%s: %" PRIu64 " bytes at peerWinOffset %" PRIu64
                         " lie outside peerWin, which has %" PRIu64 " on rank %u",
                         put->name, put->bytes, put->offset, room, op->peer);
    if (put->bytes == 0)
        return ncclSuccess;
    if (put->bytes <= UINT64_MAX - first)
        source = (struct rma_window *)intervals_cover(rma->sources, first, first + put->bytes);
    if (!source)
        return error_set(ncclInvalidArgument,
                         "%s: the %" PRIu64 " bytes at localbuff %p do not lie in one window, or their "
                         "memory has been replaced since it was registered",
                         put->name, put->bytes, put->source);

    op->amount = put->bytes;
    op->from_key = source->key;
    op->to_key = target->key;
    op->from = op->kind == RMA_COPY ? first : first - source->interval.begin;
    op->to = put->offset + (op->kind == RMA_COPY ? (uintptr_t)target->parts[op->local_peer].base : 0);
    source->refs++;
    target->refs++;
    call->windows[0] = source;
    call->windows[1] = target;
    return ncclSuccess;
}

/* If a window's memory has been remapped, the daemon would send the old pages. Stop using it as a source. */
ncclResult_t windows_resolve(struct rma_call *call, const struct rma_put *put)
{
    for (;;) {
        pthread_mutex_lock(&lock);
        ncclResult_t result = windows_find(call, put);
        pthread_mutex_unlock(&lock);
        if (result != ncclSuccess || !call->windows[0] || call->op.kind == RMA_COPY ||
            net_registration_is_current(call->windows[0]->net_reg, put->source, put->bytes))
            return result;

        pthread_mutex_lock(&lock);
        window_hide(call->windows[0]);
        pthread_mutex_unlock(&lock);
        rma_call_release(call);
        call->windows[0] = call->windows[1] = NULL;
    }
}

void rma_call_release(const struct rma_call *call)
{
    bool is_retired = false;

    if (!call->windows[0])
        return;
    pthread_mutex_lock(&lock);
    for (int side = 0; side < 2; side++) {
        window_note_use(call->windows[side]);
        is_retired |= call->windows[side]->retired;
        call->windows[side]->refs--;
    }
    pthread_mutex_unlock(&lock);
    if (is_retired)
        (void)service_wake(&sweeper);
}

/* Runs on a thread of the GPU runtime, which must not wait for the lock. */
static void window_on_graph_gone(void *context)
{
    struct rma_window *window = context;

    window->refs--;
    (void)service_wake(&sweeper);
}

ncclResult_t window_capture(struct rma_window *window, const struct gpu_capture *capture)
{
    if (!window || window->capture == capture->id + 1)
        return ncclSuccess;
    window->refs++;
    ncclResult_t result = gpu_graph_watch(capture->graph, window_on_graph_gone, window);
    if (result == ncclSuccess)
        window->capture = capture->id + 1;
    else
        window->refs--;
    return result;
}
