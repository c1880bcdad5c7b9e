/*
 * What one-sided calls know of a window. It outlasts the application's handle until the calls and graphs that
 * name it have let go, and until the operations that were enqueued by then have ended: a wait among them may
 * be for a put into it.
 */
#include <inttypes.h>
#include <stdlib.h>

#include "ipc/fork.h"
#include "libclient/error.h"
#include "libclient/gin/state.h"
#include "libclient/memory/deferred_free.h"
#include "libclient/reg/handle.h"
#include "libclient/reg/import.h"
#include "libclient/session/service.h"

enum { RETIRED_POLL_MS = 5 };

struct gin_window {
    struct interval interval; /* first, so that an interval is its window */
    struct gin *gin;          /* NULL once that has closed */
    uint32_t key;
    struct net_registration *net_reg;
    uint64_t *sizes; /* by rank */

    _Atomic uint32_t holds;
    bool retired;
    bool started;
    bool is_source;    /* it is among the gin's sources */
    uint64_t last_use; /* the status page's `enqueued` when a call or the handle last let go */
    uint64_t capture;  /* the id, plus one, of the last to hold it */
    struct gin_window *next;
    struct window_part parts[]; /* by local rank */
};

/* Guards every gin's windows, and the retired. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct gin_window *retired;
FORK_RESET(lock);
FORK_RESET(retired);

/* Leaves a shell, for graphs that still hold it. The registry frees the imports of one that has closed. */
static void window_empty(struct gin_window *window, bool closing)
{
    struct gin *gin = window->gin;

    if (!gin)
        return;
    if (window->net_reg)
        deferred_free_count(DEFERRED_FREE_BOUNCED_MEMORY, -1);
    net_deregister(window->net_reg);
    for (uint32_t rank = 0; rank < gin->comm->local_ranks && !closing; rank++)
        import_release(gin->comm->registry, window->parts[rank].import);
    free(window->sizes);
    window->gin = NULL;
}

static bool window_is_in_flight(const struct gin_window *window)
{
    const struct ncclComm *comm = window->gin ? window->gin->comm : NULL;

    return comm && __atomic_load_n(&window->gin->counters, __ATOMIC_ACQUIRE) &&
           __atomic_load_n(&comm->status->completed, __ATOMIC_ACQUIRE) < window->last_use &&
           !comm->engines->idle(comm->engine);
}

/* Needs the lock. Returns whether it is worth calling again, as nothing announces the end of a kernel. */
static bool retired_sweep(void)
{
    bool again = false;

    for (struct gin_window **link = &retired, *window; (window = *link);) {
        bool held = window->holds > 0, in_flight = !held && window_is_in_flight(window);
        again |= in_flight;
        if (held || in_flight) {
            link = &window->next;
            continue;
        }
        *link = window->next;
        window_empty(window, false);
        free(window);
    }
    return again;
}

static int retired_tend(void)
{
    pthread_mutex_lock(&lock);
    bool again = retired_sweep();
    pthread_mutex_unlock(&lock);
    return again ? RETIRED_POLL_MS : -1;
}

static struct service_task sweeper = {.run = retired_tend};

static void window_note_use(struct gin_window *window)
{
    window->last_use = __atomic_load_n(&window->gin->comm->status->enqueued, __ATOMIC_ACQUIRE);
}

/* Needs the lock. */
static void window_hide(struct gin_window *window)
{
    if (window->is_source)
        intervals_remove(&window->gin->sources, &window->interval);
    window->is_source = false;
}

/* Needs the lock, and the window out of its table. */
static void window_retire(struct gin_window *window)
{
    window_hide(window);
    window_note_use(window);
    window->retired = true;
    window->next = retired;
    retired = window;
}

uint32_t gin_next_key(struct gin *gin)
{
    return KEY_ONE_SIDED(++gin->registrations);
}

static ncclResult_t window_expose(struct gin_window *window)
{
    const struct interval *range = &window->interval;

    TRY(net_register(&window->gin->net_context, window->key, (void *)range->begin, range->end - range->begin,
                     NULL, &window->net_reg));
    deferred_free_count(DEFERRED_FREE_BOUNCED_MEMORY, 1); /* a dma-buf is served too, within the node */
    return ncclSuccess;
}

ncclResult_t gin_window_open(struct gin *gin, const struct reg_handle *handle, uint32_t key,
                             struct gin_window **opened)
{
    const struct ncclComm *comm = gin->comm;
    struct gin_window *window = calloc(1, sizeof *window + comm->local_ranks * sizeof *window->parts);
    uint64_t *sizes = calloc((size_t)comm->ranks, sizeof *sizes);
    pthread_mutex_lock(&lock);
    bool listed = window && sizes && table_add(&gin->windows, (uintptr_t)handle->value, window);
    pthread_mutex_unlock(&lock);
    if (!listed) {
        free(window);
        free(sizes);
        return error_set(ncclSystemError, "cannot allocate a window: out of memory");
    }

    const struct interval *range = &handle->region->interval;
    window->interval =
        (struct interval){.begin = range->begin, .end = range->end, .serial = (uintptr_t)handle->value};
    window->gin = gin;
    window->key = key;
    window->sizes = sizes;
    *opened = window;
    if (!(gin->networked || gin->serves_kernels) || gin->setup.off_by >= 0)
        return ncclSuccess;
    TRY(gin_open_network(gin));
    return window_expose(window);
}

/* The daemon is asked without the lock, so each is held meanwhile. */
ncclResult_t windows_expose(struct gin *gin)
{
    ncclResult_t result = ncclSuccess;
    struct gin_window *window;
    size_t count = 0;

    pthread_mutex_lock(&lock);
    struct gin_window **hidden = (struct gin_window **)calloc(gin->windows.count + 1, sizeof *hidden);
    TABLE_EACH (&gin->windows, window)
        if (hidden && !window->net_reg) {
            window->holds++;
            hidden[count++] = window;
        }
    pthread_mutex_unlock(&lock);
    if (!hidden)
        return error_set(ncclSystemError, "cannot list the windows: out of memory");

    for (size_t index = 0; index < count; index++) {
        if (result == ncclSuccess)
            result = window_expose(hidden[index]);
        hidden[index]->holds--;
    }
    free((void *)hidden);
    (void)service_wake(&sweeper);
    return result;
}

void gin_window_start(struct gin_window *window, const struct reg_handle *handle,
                      uint64_t (*size_of)(const void *context, int rank), const void *context)
{
    const struct ncclComm *comm = window->gin->comm;

    for (int rank = 0; rank < comm->ranks; rank++)
        window->sizes[rank] = size_of(context, rank);
    for (uint32_t rank = 0; rank < comm->local_ranks; rank++) {
        const struct import *import = handle->parts[rank].import;
        window->parts[rank] = handle->parts[rank];
        if (import)
            import_claim(comm->registry, import->owner, import->id);
    }
    pthread_mutex_lock(&lock);
    window->started = window->is_source = true;
    intervals_insert(&window->gin->sources, &window->interval);
    pthread_mutex_unlock(&lock);
}

void gin_window_close(struct gin *gin, const void *value)
{
    pthread_mutex_lock(&lock);
    struct gin_window *window = table_remove(&gin->windows, (uintptr_t)value);
    if (window)
        window_retire(window);
    bool again = retired_sweep();
    pthread_mutex_unlock(&lock);
    if (again)
        (void)service_wake(&sweeper);
}

void windows_close(struct gin *gin)
{
    struct gin_window *window;

    pthread_mutex_lock(&lock);
    TABLE_EACH (&gin->windows, window)
        window_retire(window);
    table_free(&gin->windows);
    for (window = retired; window; window = window->next)
        if (window->gin == gin)
            window_empty(window, true);
    retired_sweep();
    pthread_mutex_unlock(&lock);
}

/* Needs the lock. */
static ncclResult_t windows_find(struct rma_call *call, const struct rma_put *put)
{
    struct gin *gin = call->comm->gin;
    struct rma_op *op = &call->op;
    uint64_t first = (uintptr_t)put->source;
    struct gin_window *target = table_find(&gin->windows, (uintptr_t)put->window), *source = NULL;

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
        source = (struct gin_window *)intervals_cover(gin->sources, first, first + put->bytes);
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
    source->holds++;
    target->holds++;
    call->windows[0] = source;
    call->windows[1] = target;
    return ncclSuccess;
}

/* The daemon would send a window's old pages, so one whose memory has been replaced is no source any more. */
ncclResult_t windows_resolve(struct rma_call *call, const struct rma_put *put)
{
    for (struct gin_window *stale = NULL;; stale = call->windows[0]) {
        if (stale) {
            pthread_mutex_lock(&lock);
            window_hide(stale);
            pthread_mutex_unlock(&lock);
            gin_release(call);
            call->windows[0] = call->windows[1] = NULL;
        }
        pthread_mutex_lock(&lock);
        ncclResult_t result = windows_find(call, put);
        pthread_mutex_unlock(&lock);
        if (result != ncclSuccess || !call->windows[0] || call->op.kind == RMA_COPY ||
            net_registration_is_current(call->windows[0]->net_reg, put->source, put->bytes))
            return result;
    }
}

void gin_release(const struct rma_call *call)
{
    bool is_retired = false;

    if (!call->windows[0])
        return;
    pthread_mutex_lock(&lock);
    for (int side = 0; side < 2; side++) {
        window_note_use(call->windows[side]);
        is_retired |= call->windows[side]->retired;
        call->windows[side]->holds--;
    }
    pthread_mutex_unlock(&lock);
    if (is_retired)
        (void)service_wake(&sweeper);
}

/* On a thread of the runtime, which must not wait for the lock. */
static void window_on_graph_gone(void *context)
{
    struct gin_window *window = context;

    window->holds--;
    (void)service_wake(&sweeper);
}

ncclResult_t window_capture(struct gin_window *window, const struct gpu_capture *capture)
{
    if (!window || window->capture == capture->id + 1)
        return ncclSuccess;
    window->holds++;
    ncclResult_t result = gpu_graph_watch(capture->graph, window_on_graph_gone, window);
    if (result == ncclSuccess)
        window->capture = capture->id + 1;
    else
        window->holds--;
    return result;
}
