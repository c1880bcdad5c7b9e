/* Plans each rank's calls, deals the tasks to thread blocks, and steps those in random order. */
#include <stdio.h>
#include <stdlib.h>

#include "tests/plan/model.h"
#include "tests/support/check.h"

#define obstack_chunk_alloc malloc
#define obstack_chunk_free free

enum { POOL_CHUNK_BYTES = 64 << 10, LONGEST_TURN = 12 };

static_assert(PLAN_COUNT <= 64, "an outcome has a bit for each plan");

/* The tasks that a thread block has of one queue. Its queues yield to each other, so they count apart. */
struct block {
    struct job *first, *last;
};

struct launch {
    uint32_t widths[MAX_LOCAL_RANKS]; /* thread blocks for each queue of a rank */
    struct block **by_channel;        /* by rank, and the channel of their first lane */
    struct block **blocks;            /* that have work left */
    uint32_t count;
};

static size_t channels_in_all(const struct checker *checker)
{
    return (size_t)checker->ranks * arena_channel_count(&checker->planner->layout);
}

struct checker *checker_new(const struct planner *planner, uint64_t stream)
{
    struct checker *checker = malloc(sizeof(*checker));
    uint32_t ranks = planner->layout.ranks;

    CHECK(checker);
    *checker = (struct checker){.planner = planner,
                                .ranks = ranks,
                                .random = random_open(stream),
                                .next_address = ARENA_ADDRESS(ranks)};
    obstack_begin(&checker->pool, POOL_CHUNK_BYTES);
    memory_init(&checker->memory, &checker->pool, &checker->verdict);
    checker->channels = pool_allocate(&checker->pool, channels_in_all(checker) * sizeof(void *));
    checker->mailboxes = pool_allocate(&checker->pool, 2 * channels_in_all(checker) * sizeof(void *));
    checker->arenas = pool_allocate(&checker->pool, sizeof(char *) * ranks * ranks);
    for (uint32_t index = 0; index < ranks * ranks; index++)
        checker->arenas[index] = (char *)VIEW_ADDRESS(index / ranks, ARENA_ADDRESS(index % ranks));
    return checker;
}

void checker_free(struct checker *checker)
{
    if (!checker)
        return;
    memory_destroy(&checker->memory);
    obstack_free(&checker->pool, NULL);
    free(checker);
}

void checker_skip(struct checker *checker, uint64_t operations)
{
    CHECK_EQ(operations % 256, 0);
    checker->skipped += operations;
}

/* A buffer that is not used is NULL, unless it is registered. */
static char *part_pointer(const struct part *part, uint32_t rank, int side)
{
    uint64_t address = VIEW_ADDRESS(rank, part->base + part->footprint.offsets[side]);
    bool registered = side != SIDE_BIAS && (part->call->registered[side] >> rank & 1);
    return part->footprint.bytes[side] || registered ? (char *)address : NULL;
}

static void part_plan(struct checker *checker, struct part *part, uint32_t rank)
{
    const struct call *call = part->call;

    part->footprint = call_footprint(call, checker->ranks, rank);
    part->base = checker->next_address;
    checker->next_address += part->footprint.total;
    CHECKF(checker->next_address < VIEW_ADDRESS(1, 0), "no addresses are left for %s", call_describe(call));
    part_fill(checker, part);

    part->work = (struct work){
        .in = part_pointer(part, rank, SIDE_IN),
        .out = part_pointer(part, rank, SIDE_OUT),
        .bias = part_pointer(part, rank, SIDE_BIAS),
        .scalar = random_next(&checker->random),
        .regions = {{0, call->registered[SIDE_IN] >> rank & 1}, {1, call->registered[SIDE_OUT] >> rank & 1}},
        .signature = call_signature(call, rank),
    };
    planner_plan(checker->planner, rank, &part->work);
    checker->outcome.plans |= 1ull << part->work.plan;
}

static size_t channel_index(const struct checker *checker, const struct task *task, uint32_t lane)
{
    return (size_t)task->rank * arena_channel_count(&task->layout) +
           work_channel(&task->work, &checker->planner->layout, lane);
}

static void job_init(struct checker *checker, struct part *part, uint32_t rank, uint32_t lane)
{
    const struct call *call = part->call;
    struct job *job = &part->lanes[lane];
    struct task *task = &job->task;

    job->part = part;
    task->work = part->work;
    task->plan = checker->planner->library.plans[part->work.plan];
    task->layout = checker->planner->layout;
    task_place(task, &task->work, checker->ranks, rank, lane);
    checker->current = job;
    if (lane >= arena_shape(&task->layout, task->family)->lanes || (task->length && !task->work.chunk))
        verdict_reject(&checker->verdict, FAULT_BOUNDS, "the arena has no room for this lane");

    struct channel **channel = &checker->channels[channel_index(checker, task, lane)];
    if (!*channel)
        *channel = pool_allocate(&checker->pool, sizeof(**channel));
    job->channel = *channel;
    job->strand = lane;
    if (call->signature.kind == OPERATION_SEND)
        job->strand += MAX_LANES * (1 + call->sender * checker->ranks + call->signature.root);
    job->mailboxes = pool_allocate(&checker->pool, (size_t)task->size * MAILBOX_BYTES);
    job->view = (struct team_view){checker->arenas + (size_t)rank * checker->ranks, job->mailboxes};
}

static void launch_add(struct checker *checker, struct launch *launch, struct job *job)
{
    const struct task *task = &job->task;
    struct block **block =
        &launch->by_channel[channel_index(checker, task, task->lane % launch->widths[task->rank])];

    if (*block) {
        (*block)->last->next = job;
    } else {
        launch->blocks[launch->count++] = *block = pool_allocate(&checker->pool, sizeof(**block));
        (*block)->first = job;
    }
    (*block)->last = job;
}

static struct part *launch_add_call(struct checker *checker, struct launch *launch, const struct call *call)
{
    struct part *team = pool_allocate(&checker->pool, checker->ranks * sizeof(*team));

    for (uint32_t rank = 0; rank < checker->ranks; rank++) {
        struct part *part = &team[rank];
        if (!call_involves(call, rank))
            continue;
        *part = (struct part){.call = call, .team = team};
        part_plan(checker, part, rank);
        part->lanes = pool_allocate(&checker->pool, part->work.lanes * sizeof(struct job));
        for (uint32_t lane = 0; lane < part->work.lanes; lane++) {
            job_init(checker, part, rank, lane);
            launch_add(checker, launch, &part->lanes[lane]);
        }
    }
    return team;
}

/* False if it has to wait. */
static bool job_step(struct checker *checker, struct job *job)
{
    checker->current = job;
    if (job->state == JOB_QUEUED) {
        job_begin(checker, job);
        return true;
    }

    const struct step *step = cursor_seek(&job->cursor, &job->task);
    bool taken = true;
    if (!step)
        job_end(checker, job);
    else if (step->kind == STEP_SIGNAL)
        job_signal(checker, job);
    else
        taken = step->kind == STEP_WAIT ? job_wait(checker, job) : job_move(checker, job, step);
    job->cursor.step += taken;
    return taken;
}

/* A block stops at a task that fails. */
static bool block_take_turn(struct checker *checker, struct block *block)
{
    uint64_t most = random_size(&checker->random, 1, LONGEST_TURN), taken = 0;

    for (; taken < most && block->first && job_step(checker, block->first); taken++)
        if (block->first->state >= JOB_DONE)
            block->first = block->first->state == JOB_DONE ? block->first->next : NULL;
    return taken > 0;
}

/* Gives each block a turn, in random order. Returns whether any moved. */
static bool launch_round(struct checker *checker, struct launch *launch)
{
    bool moved = false;

    for (uint32_t left = launch->count; left > 0; left--) {
        uint64_t pick = random_below(&checker->random, left);
        struct block *block = launch->blocks[pick];
        launch->blocks[pick] = launch->blocks[left - 1];
        moved |= block_take_turn(checker, block);
        launch->blocks[left - 1] = block->first ? block : launch->blocks[launch->count - 1];
        launch->count -= !block->first;
    }
    return moved;
}

/* After a mismatch, a lane that not all ranks have waits on until the error word ends it. */
static void launch_run(struct checker *checker, struct launch *launch)
{
    while (launch_round(checker, launch))
        continue;
    for (uint32_t index = 0; index < launch->count; index++) {
        checker->current = launch->blocks[index]->first;
        if (!checker->current->part->call->mismatched_ranks)
            verdict_reject(&checker->verdict, FAULT_DEADLOCK, "it waits for ever");
    }
}

static void part_check(struct checker *checker, const struct part *part, uint32_t rank)
{
    checker->current = part->lanes;
    if (!part->call->mismatched_ranks)
        part_check_output(checker, part, rank);
    else if (part->lanes->state != JOB_FAILED)
        verdict_reject(&checker->verdict, FAULT_UNNOTICED, "it does not find that the calls differ");
}

static void calls_run(struct checker *checker, const struct call *calls, uint32_t count)
{
    size_t table_bytes = channels_in_all(checker) * sizeof(void *);
    struct launch launch = {.by_channel = pool_allocate(&checker->pool, table_bytes),
                            .blocks = pool_allocate(&checker->pool, table_bytes)};
    struct part **teams = pool_allocate(&checker->pool, count * sizeof(void *));

    for (uint32_t rank = 0; rank < checker->ranks; rank++)
        launch.widths[rank] = (uint32_t)random_size(&checker->random, 1, MAX_LANES);
    for (uint32_t index = 0; index < count; index++)
        teams[index] = launch_add_call(checker, &launch, &calls[index]);
    launch_run(checker, &launch);
    for (uint32_t index = 0; index < count; index++)
        for (uint32_t rank = 0; rank < checker->ranks; rank++)
            if (teams[index][rank].call)
                part_check(checker, &teams[index][rank], rank);
}

static void checker_explain(struct checker *checker)
{
    const struct job *job = checker->current;
    const struct task *task = &job->task;
    size_t size = 2 * sizeof(checker->verdict.reason);
    char *text = pool_allocate(&checker->pool, size);

    snprintf(text, size, "rank %u of %u, lane %u of %u, plan %u, iteration %u, step %u: %s (%s)", task->rank,
             checker->ranks, task->lane, task->work.lanes, task->work.plan, job->cursor.iteration,
             job->cursor.step, checker->verdict.reason, call_describe(job->part->call));
    checker->outcome.fault = checker->verdict.fault;
    checker->outcome.reason = text;
}

struct outcome checker_run(struct checker *checker, const struct call *calls, uint32_t count)
{
    checker->outcome = (struct outcome){.reason = "no fault"};
    if (setjmp(checker->verdict.escape) == 0)
        calls_run(checker, calls, count);
    else
        checker_explain(checker);
    return checker->outcome;
}
