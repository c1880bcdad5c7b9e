/* The `host` engine: runs batches on the calling thread. When stuck it spins, then yields, then sleeps. */
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "ipc/monotonic.h"
#include "kernels/cpu/executor.h"
#include "libclient/exec/engine.h"
#include "libclient/exec/record.h"
#include "libclient/rpc/network.h"
#include "libclient/runtime/error.h"

enum {
    SPINS = 256,
    SWITCH_NS = 1500,        /* a yield that takes longer has let another thread run */
    YIELD_NS = 300000,       /* how long to go on yielding */
    SLEEP_NS = 20000000,     /* the daemon writes the status page without waking this thread */
    SHORT_SLEEP_NS = 200000, /* for events with no wake-up: the network, and a thread's other engines */
    /* An operation of so few elements reads the clock only after its first step, while its peers answer. */
    QUICK_COUNT = 1024,
};

/* What a `struct engine *` points to for this back end. */
struct host_engine {
    struct cpu_executor *executor;
    struct status_page *status;
    struct net_queue *queue; /* NULL on one node */
    atomic_bool running;
    bool is_recorded; /* the running batch */
    bool contended;   /* the last yield ran another thread, so spinning would only delay a peer */
};

/* The time since the last progress. */
struct backoff {
    uint32_t rounds;
    int64_t since, now;
};

static struct host_engine *host_of(struct engine *engine)
{
    return (struct host_engine *)engine;
}

static ncclResult_t host_open(const struct engine_setup *setup, struct engine **opened)
{
    struct host_engine *engine = calloc(1, sizeof *engine);
    struct cpu_executor *executor = cpu_executor_new(&(struct cpu_environment){
        .layout = &setup->planner->layout,
        .arenas = setup->arenas,
        .status = setup->status,
        .regions = setup->regions,
        .rank = setup->planner->rank,
        .port = setup->port,
    });
    if (!engine || !executor) {
        cpu_executor_free(executor);
        free(engine);
        return error_from_errno("cannot allocate an executor");
    }
    if (setting_int(SETTING_FERRY_CMA))
        cpu_executor_enable_cma(executor);
    engine->executor = executor;
    engine->status = setup->status;
    engine->queue = setup->queue;
    *opened = (struct engine *)engine;
    return ncclSuccess;
}

static void spin_once(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* Spins or yields once. Returns false when it is time to sleep instead. */
static bool backoff_spin(struct backoff *backoff, struct host_engine *engine)
{
    if (!engine->contended && !backoff->since && backoff->rounds++ < SPINS) {
        spin_once();
        return true;
    }
    if (backoff->now - backoff->since > YIELD_NS)
        return false;

    int64_t before = monotonic_ns();
    sched_yield();
    backoff->now = monotonic_ns();
    backoff->since = backoff->since ? backoff->since : before;
    engine->contended = backoff->now - before > SWITCH_NS;
    return true;
}

static void counter_add(uint64_t *counter, uint64_t amount)
{
    __atomic_store_n(counter, __atomic_load_n(counter, __ATOMIC_RELAXED) + amount, __ATOMIC_RELEASE);
}

static void batch_record(const struct batch *batch)
{
    struct launch_record record = works_summarise(batch->works, batch->work_count);

    record_begin(host_of(batch->engine)->status, &record, true);
    host_of(batch->engine)->is_recorded = true;
}

static void batch_start(const struct batch *batch)
{
    host_of(batch->engine)->is_recorded = false;
    if (batch->work_count > 1 || batch->works->signature.count > QUICK_COUNT)
        batch_record(batch);
    atomic_store_explicit(&host_of(batch->engine)->running, true, memory_order_relaxed);
    counter_add(&host_of(batch->engine)->status->enqueued, batch->work_count);
    cpu_executor_start(host_of(batch->engine)->executor, batch->works, batch->work_count);
}

/* Returns whether the batch has ended. */
static bool batch_note(const struct batch *batch, enum cpu_progress progress)
{
    bool is_first_step = !host_of(batch->engine)->is_recorded;

    if (is_first_step)
        batch_record(batch);
    if (progress == CPU_DONE) {
        record_end(host_of(batch->engine)->status, is_first_step);
        counter_add(&host_of(batch->engine)->status->completed, batch->work_count);
    } else if (progress != CPU_FAILED) {
        return false;
    }
    atomic_store_explicit(&host_of(batch->engine)->running, false, memory_order_release);
    return true;
}

static ncclResult_t host_run(struct batch *batches, size_t count)
{
    struct backoff backoff = {0};
    size_t left = count;
    bool should_sleep = false;

    for (size_t index = 0; index < count; index++)
        batch_start(&batches[index]);
    while (left > 0) {
        bool moved = false;
        for (struct batch *batch = batches; batch < batches + count; batch++) {
            struct host_engine *engine = host_of(batch->engine);
            if (!atomic_load_explicit(&engine->running, memory_order_relaxed))
                continue;
            enum cpu_progress progress =
                should_sleep && !moved
                    ? cpu_executor_doze(engine->executor,
                                        left > 1 || engine->queue ? SHORT_SLEEP_NS : SLEEP_NS)
                    : cpu_executor_step(engine->executor);
            if (engine->queue && progress != CPU_STUCK)
                queue_ring(engine->queue);
            moved |= progress != CPU_STUCK;
            left -= batch_note(batch, progress);
        }
        if (moved)
            backoff = (struct backoff){0};
        should_sleep = !moved && !backoff_spin(&backoff, host_of(batches->engine));
    }
    return ncclSuccess;
}

static bool host_idle(struct engine *engine)
{
    return !atomic_load_explicit(&host_of(engine)->running, memory_order_acquire);
}

static const struct channel_counters *host_counters(const struct engine *engine)
{
    return cpu_executor_counters(((const struct host_engine *)engine)->executor);
}

static size_t host_outstanding_sends(const struct engine *engine)
{
    return cpu_executor_outstanding_sends(((const struct host_engine *)engine)->executor);
}

static void host_wake(struct engine *engine)
{
    cpu_executor_wake(host_of(engine)->executor);
}

static void host_close(struct engine *engine, void (*released)(void *context), void *context)
{
    cpu_executor_free(host_of(engine)->executor);
    free(engine);
    released(context);
}

const struct engine_table engine_host = {
    .open = host_open,
    .run = host_run,
    .idle = host_idle,
    .counters = host_counters,
    .outstanding_sends = host_outstanding_sends,
    .wake = host_wake,
    .close = host_close,
};
