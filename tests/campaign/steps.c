/* Makes a script's calls until one fails, and checks the result of each that does not. */
#include "tests/campaign/campaign_rank.h"

#include "tests/campaign/wiring.h"
#include "tests/support/clock.h"
#include "tests/support/ferryctl.h"

#include <string.h>
#include <unistd.h>

/* A store has a half for inputs and a half for outputs, with room for gaps and guards. */
enum { HALF_BYTES = MOST_RANKS * MOST_BLOCK_BYTES + 4096, STORE_BYTES = 2 * HALF_BYTES };

#define POLL_SECONDS 0.0002

ncclConfig_t campaign_rank_config(const struct campaign_rank *self)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = self->script->blocking;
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
static ncclResult_t stream_await(struct campaign_rank *self, const struct context *context)
{
    for (bool idle = false;; clock_sleep(POLL_SECONDS)) {
        CHECK_DEVICE(device_stream_query(context->stream, &idle));
        ncclResult_t state = comm_poll(context->comm);
        if (state || idle)
            return !state && self->interrupted ? ncclInvalidUsage : state;
    }
}

static ncclResult_t operation_call(struct campaign_rank *self, struct context *context, struct trial *trial)
{
    ncclResult_t result = trial_call(trial, context->stream);
    return result || device_backend() == DEVICE_HOST ? result : stream_await(self, context);
}

static ncclResult_t window_call(struct campaign_rank *self, ncclComm_t comm)
{
    CHECK_NCCL(ncclGroupStart());
    ncclCommWindowRegister(comm, self->stores[STORE_WINDOW], STORE_BYTES, &self->window, 0);
    return comm_settle(comm, ncclGroupEnd());
}

static ncclResult_t destroy_call(struct campaign_rank *self, enum comm_role role)
{
    self->rank_state->destroys = true;
    self->is_open = self->is_open && role != WORLD;
    return ncclCommDestroy(__atomic_load_n(&self->comms[role], __ATOMIC_RELAXED));
}

static ncclResult_t step_call(struct campaign_rank *self, const struct step *step, struct trial *trial)
{
    ncclComm_t *comms = self->comms, comm = comms[step->role];
    ncclConfig_t config = campaign_rank_config(self);
    int me = self->rank->index;
    ncclResult_t result;

    switch (step->kind) {
    case STEP_INIT:
        result = ncclCommInitRankConfig(&comms[WORLD], self->rank->count, self->shared->id, me, &config);
        result = comm_settle(comms[WORLD], result);
        self->is_open = result == ncclSuccess;
        return result;
    case STEP_SPLIT:
        result = ncclCommSplit(comms[WORLD], self->script->colours[me], me, &comms[CHILD], NULL);
        return comm_settle(comms[WORLD], result);
    case STEP_REGISTER:
        return ncclCommRegister(comm, self->stores[STORE_BUFFER], STORE_BYTES, &self->handles[step->role]);
    case STEP_DEREGISTER:
        return ncclCommDeregister(comm, self->handles[step->role]);
    case STEP_WINDOW:
        return window_call(self, comm);
    case STEP_UNWINDOW:
        return ncclCommWindowDeregister(comm, self->window);
    case STEP_OPERATE:
        return operation_call(self, &self->contexts[step->role], trial);
    case STEP_FINALIZE:
        self->is_open = false;
        return comm_settle(comm, ncclCommFinalize(comm));
    default:
        return destroy_call(self, step->role);
    }
}

static struct trial *trial_prepare(struct campaign_rank *self, const struct step *step)
{
    struct context *context = &self->contexts[step->role];
    struct test_case test = step->test;

    test.root %= context->count;
    test.peer %= context->count;
    for (enum side side = SIDE_INPUT; side <= SIDE_OUTPUT; side++) {
        enum store store = step->stores[self->rank->index][side];
        test.allocators[side] = store == STORE_PLAIN ? NULL : &self->allocators[store][side];
    }
    context->trials = (uint64_t)self->step;
    return trial_open(context, &test);
}

/* Returns whether it succeeded. */
static bool step_take(struct campaign_rank *self, const struct step *step)
{
    struct context *context = &self->contexts[step->role];
    struct trial *trial = step->kind == STEP_OPERATE ? trial_prepare(self, step) : NULL;

    rank_note(self->rank, "in step %d (%s)", self->step, step_names[step->kind]);
    if (step->lag > 0 && step->laggard == self->rank->index)
        clock_sleep(step->lag);
    context->comm = self->comms[step->role];
    self->called_at = clock_now();
    if (self->step == self->script->trigger)
        inject_arm(self);
    self->calling = true;
    ncclResult_t result = step_call(self, step, trial);
    self->calling = false;
    context->comm = NULL;

    if (step->kind == STEP_DESTROY)
        __atomic_store_n(&self->comms[step->role], NULL, __ATOMIC_RELAXED);
    if (result)
        error_judge(self, result);
    else
        pause_note(self);
    if (trial && result) {
        self->world_has_failed = step->role == WORLD;
        poison_spread(self, trial);
    } else if (trial) {
        trial_finish(trial);
        self->shared->findings.results++;
    }
    return !result;
}

/* A rank that gives up keeps only what it is going to shrink. */
static void script_play(struct campaign_rank *self)
{
    const struct script *script = self->script;

    watchdog_start(self);
    while (self->step < script->step_count && step_take(self, &script->steps[self->step]))
        self->step++;
    if (self->step < script->step_count)
        self->rank_state->quit_step = self->step + 1;
    inject_await(self);
    watchdog_dismiss(self);

    self->rank_state->can_shrink = self->is_open && script->recovery != RECOVERY_RESTART &&
                                   !(self->is_victim && script->fault == FAULT_ABORT);
    for (int role = CHILD; role >= (self->rank_state->can_shrink ? CHILD : WORLD); role--) {
        campaign_rank_abort(self, role);
        self->comms[role] = NULL;
    }
}

static void *half_take(const struct allocator *allocator, struct context *context, size_t bytes)
{
    (void)context;
    CHECK(bytes <= HALF_BYTES);
    return allocator->state;
}

static void props_open(struct campaign_rank *self)
{
    const int *colours = self->script->colours, me = self->rank->index;
    struct context *world = &self->contexts[WORLD], *child = &self->contexts[CHILD];

    *world = (struct context){.rank = self->rank, .device = context_choose_device(me)};
    *child = *world;
    world->index = me;
    world->count = self->rank->count;
    for (int rank = 0; rank < world->count; rank++) {
        child->index += colours[rank] == colours[me] && rank < me;
        child->count += colours[rank] == colours[me];
    }
    CHECK_DEVICE(device_stream_create(&world->stream) && device_stream_create(&child->stream));
    for (enum store store = STORE_BUFFER; store < STORES; store++) {
        CHECK_NCCL(ncclMemAlloc((void **)&self->stores[store], STORE_BYTES));
        for (size_t side = 0; side < 2; side++)
            self->allocators[store][side] =
                (struct allocator){.take = half_take, .state = self->stores[store] + side * HALF_BYTES};
    }
}

static void props_close(struct campaign_rank *self)
{
    if (self->failed)
        trial_close(self->failed);
    for (enum comm_role role = 0; role < COMM_ROLES; role++)
        context_close(&self->contexts[role]);
    for (enum store store = STORE_BUFFER; store < STORES; store++)
        CHECK_NCCL(ncclMemFree(self->stores[store]));
}

/* Making an id starts the daemon, so that the fault finds one, and does not mostly come before the join. */
static void company_meet(struct campaign_rank *self)
{
    ncclUniqueId id;

    CHECK_NCCL(ncclGetUniqueId(&id));
    if (self->rank->index == (int)(self->script->seed / FAULTS % (uint64_t)self->rank->count))
        self->shared->id = id;
    self->rank_state->pid = getpid();
    self->rank_state->daemon = ferryctl_daemon_pid();
    rank_barrier(self->rank);
}

void campaign_rank_run(struct rank *rank)
{
    const struct rank_arguments *arguments = rank->argument;
    struct shared_state *shared = job_shared(rank->job);
    struct campaign_rank self = {.rank = rank,
                                 .script = arguments->script,
                                 .wiring = arguments->wiring,
                                 .shared = shared,
                                 .rank_state = &shared->rank_states[rank->index],
                                 .is_victim = rank->index == arguments->script->victim};

    if (self.wiring)
        wiring_enter(self.wiring, job_node(rank->job, rank->index));
    props_open(&self);
    company_meet(&self);
    script_play(&self);

    rank_note(rank, "has settled at step %d", self.step);
    job_post(rank->job, EVENT_SETTLED);
    job_await(rank->job, EVENT_HEALED, 1);
    poison_check(&self);
    campaign_rank_recover(&self);
    poison_check(&self);
    props_close(&self);

    rank_note(rank, "is idle");
    job_post(rank->job, EVENT_IDLE);
    job_await(rank->job, EVENT_AUDITED, 1);
}
