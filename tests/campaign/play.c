/* Makes a script's calls until one fails, and checks the result of each that does not. */
#include "tests/campaign/actor.h"

#include "tests/campaign/wiring.h"
#include "tests/support/clock.h"
#include "tests/support/ferryctl.h"

#include <string.h>
#include <unistd.h>

/* A store has a half for inputs and a half for outputs, with room for gaps and guards. */
enum { HALF_BYTES = MOST_RANKS * MOST_BLOCK_BYTES + 4096, STORE_BYTES = 2 * HALF_BYTES };

#define POLL_SECONDS 0.0002

ncclConfig_t actor_config(const struct actor *actor)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = actor->script->blocking;
    return config;
}

static ncclResult_t comm_poll(ncclComm_t comm)
{
    ncclResult_t state = ncclSuccess, result = ncclCommGetAsyncError(comm, &state);
    return result ? result : state;
}

ncclResult_t comm_settle(ncclComm_t comm, ncclResult_t result)
{
    while (result == ncclInProgress && (result = comm_poll(comm)) == ncclInProgress)
        clock_sleep(POLL_SECONDS);
    return result;
}

/* An idle stream means success only if the communicator has neither failed nor been revoked by then. */
static ncclResult_t stream_await(struct actor *actor, const struct context *context)
{
    for (bool idle = false;; clock_sleep(POLL_SECONDS)) {
        CHECK_DEVICE(device_stream_query(context->stream, &idle));
        ncclResult_t state = comm_poll(context->comm);
        if (state || idle)
            return !state && actor->interrupted ? ncclInvalidUsage : state;
    }
}

static ncclResult_t operation_call(struct actor *actor, struct context *context, struct trial *trial)
{
    ncclResult_t result = trial_call(trial, context->stream);
    return result || device_backend() == DEVICE_HOST ? result : stream_await(actor, context);
}

static ncclResult_t window_call(struct actor *actor, ncclComm_t comm)
{
    CHECK_NCCL(ncclGroupStart());
    ncclCommWindowRegister(comm, actor->stores[STORE_WINDOW], STORE_BYTES, &actor->window, 0);
    return comm_settle(comm, ncclGroupEnd());
}

static ncclResult_t destroy_call(struct actor *actor, enum circle circle)
{
    actor->is_open = actor->is_open && circle != WORLD;
    return ncclCommDestroy(__atomic_load_n(&actor->comms[circle], __ATOMIC_RELAXED));
}

static ncclResult_t step_call(struct actor *actor, const struct step *step, struct trial *trial)
{
    ncclComm_t *comms = actor->comms, comm = comms[step->circle];
    ncclConfig_t config = actor_config(actor);
    int me = actor->rank->index;
    ncclResult_t result;

    switch (step->kind) {
    case STEP_INIT:
        result = ncclCommInitRankConfig(&comms[WORLD], actor->rank->count, actor->board->id, me, &config);
        result = comm_settle(comms[WORLD], result);
        actor->is_open = result == ncclSuccess;
        return result;
    case STEP_SPLIT:
        result = ncclCommSplit(comms[WORLD], actor->script->colours[me], me, &comms[CHILD], NULL);
        return comm_settle(comms[WORLD], result);
    case STEP_REGISTER:
        return ncclCommRegister(comm, actor->stores[STORE_BUFFER], STORE_BYTES,
                                &actor->handles[step->circle]);
    case STEP_DEREGISTER:
        return ncclCommDeregister(comm, actor->handles[step->circle]);
    case STEP_WINDOW:
        return window_call(actor, comm);
    case STEP_UNWINDOW:
        return ncclCommWindowDeregister(comm, actor->window);
    case STEP_OPERATE:
        return operation_call(actor, &actor->contexts[step->circle], trial);
    case STEP_FINALIZE:
        actor->is_open = false;
        return comm_settle(comm, ncclCommFinalize(comm));
    default:
        return destroy_call(actor, step->circle);
    }
}

static struct trial *trial_prepare(struct actor *actor, const struct step *step)
{
    struct context *context = &actor->contexts[step->circle];
    struct test_case test = step->test;

    test.root %= context->count;
    test.peer %= context->count;
    for (enum side side = SIDE_INPUT; side <= SIDE_OUTPUT; side++) {
        enum store store = step->stores[actor->rank->index][side];
        test.allocators[side] = store == STORE_PLAIN ? NULL : &actor->allocators[store][side];
    }
    context->trials = (uint64_t)actor->step;
    return trial_open(context, &test);
}

/* Returns whether it succeeded. */
static bool step_take(struct actor *actor, const struct step *step)
{
    struct context *context = &actor->contexts[step->circle];
    struct trial *trial = step->kind == STEP_OPERATE ? trial_prepare(actor, step) : NULL;

    rank_note(actor->rank, "in step %d (%s)", actor->step, step_names[step->kind]);
    if (step->lag > 0 && step->laggard == actor->rank->index)
        clock_sleep(step->lag);
    context->comm = actor->comms[step->circle];
    actor->called_at = clock_now();
    if (actor->step == actor->script->trigger)
        strike_arm(actor);
    actor->calling = true;
    ncclResult_t result = step_call(actor, step, trial);
    actor->calling = false;
    context->comm = NULL;

    if (step->kind == STEP_DESTROY)
        __atomic_store_n(&actor->comms[step->circle], NULL, __ATOMIC_RELAXED);
    if (result)
        error_judge(actor, result);
    if (trial && result) {
        actor->world_has_failed = step->circle == WORLD;
        poison_spread(actor, trial);
    } else if (trial) {
        trial_finish(trial);
        actor->board->findings.results++;
    }
    return !result;
}

/* A rank that gives up keeps only what it is going to shrink. */
static void script_play(struct actor *actor)
{
    const struct script *script = actor->script;

    watchdog_start(actor);
    while (actor->step < script->step_count && step_take(actor, &script->steps[actor->step]))
        actor->step++;
    if (actor->step < script->step_count)
        actor->seat->quit_step = actor->step + 1;
    strike_await(actor);
    watchdog_dismiss(actor);

    actor->seat->can_shrink = actor->is_open && script->recovery != RECOVERY_RESTART &&
                              !(actor->is_victim && script->fault == FAULT_ABORT);
    for (int circle = CHILD; circle >= (actor->seat->can_shrink ? CHILD : WORLD); circle--) {
        actor_abort(actor, circle);
        actor->comms[circle] = NULL;
    }
}

static void *half_take(const struct allocator *allocator, struct context *context, size_t bytes)
{
    (void)context;
    CHECK(bytes <= HALF_BYTES);
    return allocator->state;
}

static void props_open(struct actor *actor)
{
    const int *colours = actor->script->colours, me = actor->rank->index;
    struct context *world = &actor->contexts[WORLD], *child = &actor->contexts[CHILD];

    *world = (struct context){.rank = actor->rank, .device = context_choose_device(me)};
    *child = *world;
    world->index = me;
    world->count = actor->rank->count;
    for (int rank = 0; rank < world->count; rank++) {
        child->index += colours[rank] == colours[me] && rank < me;
        child->count += colours[rank] == colours[me];
    }
    CHECK_DEVICE(device_stream_create(&world->stream) && device_stream_create(&child->stream));
    for (enum store store = STORE_BUFFER; store < STORES; store++) {
        CHECK_NCCL(ncclMemAlloc((void **)&actor->stores[store], STORE_BYTES));
        for (size_t side = 0; side < 2; side++)
            actor->allocators[store][side] =
                (struct allocator){.take = half_take, .state = actor->stores[store] + side * HALF_BYTES};
    }
}

static void props_close(struct actor *actor)
{
    if (actor->failed)
        trial_close(actor->failed);
    for (enum circle circle = 0; circle < CIRCLES; circle++)
        context_close(&actor->contexts[circle]);
    for (enum store store = STORE_BUFFER; store < STORES; store++)
        CHECK_NCCL(ncclMemFree(actor->stores[store]));
}

/* Making an id starts the daemon, so that the fault finds one, and does not mostly come before the join. */
static void company_meet(struct actor *actor)
{
    ncclUniqueId id;

    CHECK_NCCL(ncclGetUniqueId(&id));
    if (actor->rank->index == (int)(actor->script->seed / FAULTS % (uint64_t)actor->rank->count))
        actor->board->id = id;
    actor->seat->pid = getpid();
    actor->seat->daemon = ferryctl_daemon_pid();
    rank_barrier(actor->rank);
}

void actor_run(struct rank *rank)
{
    const struct stage *stage = rank->argument;
    struct board *board = job_shared(rank->job);
    struct actor actor = {.rank = rank,
                          .script = stage->script,
                          .wiring = stage->wiring,
                          .board = board,
                          .seat = &board->seats[rank->index],
                          .is_victim = rank->index == stage->script->victim};

    if (actor.wiring)
        wiring_enter(actor.wiring, job_node(rank->job, rank->index));
    props_open(&actor);
    company_meet(&actor);
    script_play(&actor);

    rank_note(rank, "has settled at step %d", actor.step);
    job_post(rank->job, EVENT_SETTLED);
    job_await(rank->job, EVENT_HEALED, 1);
    poison_check(&actor);
    actor_recover(&actor);
    poison_check(&actor);
    props_close(&actor);

    rank_note(rank, "is idle");
    job_post(rank->job, EVENT_IDLE);
    job_await(rank->job, EVENT_AUDITED, 1);
}
