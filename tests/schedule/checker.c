/* Plans each rank's calls, deals the tasks to thread blocks, and steps those and the daemons in random order.
 */
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "tests/schedule/choices.h"
#include "tests/schedule/model.h"
#include "tests/support/check.h"

enum { LONGEST_TURN = 8 };

struct checker *running;

/* The tasks that a thread block has of one queue. Its queues yield to each other, so they count apart. */
struct block {
    struct job *first, *last;
};

struct launch {
    struct block **by_channel; /* by rank, and the counters of their first channel */
    size_t channels;           /* for each rank */
    struct block **blocks;     /* that have work left */
    uint32_t count;
    uint32_t pace;    /* the most nanoseconds that a turn takes */
    uint32_t wake_ns; /* when a task will next stop waiting for late readers */
    bool must_fail;
};

/* A buffer that is not used is NULL, unless it is registered. */
static char *part_pointer(const struct part *part, int side)
{
    uint64_t address = part->rank->member * VIEW_BYTES + part->base + part->footprint.offsets[side];
    bool registered = side != SIDE_BIAS && (part->call->registered[side] >> part->rank->index % 64 & 1);
    return part->footprint.bytes[side] || registered ? (char *)address : NULL;
}

/* As registry_lookup_network(). */
static void work_find_keys(struct part *part)
{
    struct work *work = &part->work;

    for (int side = SIDE_IN; side <= SIDE_OUT; side++) {
        if (!part->footprint.bytes[side] || !(part->call->registered[side] >> part->rank->index % 64 & 1))
            work->direct &= ~BUFFER_BIT(BUFFER_IN + side);
        if (work->direct & BUFFER_BIT(BUFFER_IN + side))
            *(side == SIDE_IN ? &work->net_in : &work->net_out) =
                NET_ADDRESS(part_key(part, side), KEY_OFFSET);
    }
}

static void work_plan(struct part *part)
{
    struct planner *planner = &part->rank->planner;
    struct work *work = &part->work;

    if (planner->network)
        network_address(planner->network, work);
    uint32_t channels = arena_shape(&planner->layout, work_family(work))->channels;
    uint32_t first = planner->tuning.sizes_may_differ ? 0 : part->call->first_channel % channels;

    choice_force(part->call->choice);
    CHECK(!work->is_remote && planner_plan(planner, work, channels - first));
    part->reorders = planner_cut(planner, (struct work[]){*work}, channels - first).algorithm->reorders;
    choice_force((struct choice){0});
    work->first_channel = (uint8_t)first;
    work_find_keys(part);
    if (running->setup.mutate) {
        struct schedule *copy =
            memcpy(checker_allocate(SCHEDULE_MAX_BYTES), work->schedule, work->schedule->bytes);
        work->schedule = copy;
        running->setup.mutate(work, copy, part->rank->index);
    }
}

static void part_plan(struct part *part)
{
    const struct call *call = part->call;
    uint32_t rank = part->rank->index;

    part->footprint = call_footprint(call, running->setup.ranks, rank);
    part->base = running->next_address;
    running->next_address += part->footprint.total;
    CHECKF(running->next_address < BUFFERS_ADDRESS + VIEW_BYTES, "no addresses are left for %s",
           call_describe(call));
    part->memory = checker_allocate(sizeof(*part->memory));
    memory_init(part->memory, &running->pool, &running->verdict);
    part_fill(part);

    part->must_fail = call->mismatched_ranks &&
                      !(call->signature.kind == OPERATION_SEND && running->setup.tuning.sizes_may_differ);
    part->work = (struct work){
        .in = part_pointer(part, SIDE_IN),
        .out = part_pointer(part, SIDE_OUT),
        .bias = part_pointer(part, SIDE_BIAS),
        .scalar = random_next(&running->random),
        .signature = call_signature(call, rank),
    };
    for (int side = SIDE_IN; side <= SIDE_OUT; side++)
        if (call->registered[side] >> rank % 64 & 1)
            part->work.regions[side] = (struct region_id){ROW_MAPPED, GENERATION};
    work_plan(part);
}

static struct channel *channel_new(uint32_t members)
{
    struct channel *channel = checker_allocate(sizeof(*channel));
    uint32_t *clocks = checker_allocate((2 * members + running->nodes) * sizeof(*clocks));

    *channel = (struct channel){clocks, clocks + members, clocks + 2 * (size_t)members, 0};
    return channel;
}

static void job_init(struct part *part, uint32_t index)
{
    struct job *job = running->current = &part->jobs[index];
    struct rank *rank = part->rank;
    struct task *task = &job->cpu.task;
    uint32_t members = rank->planner.layout.ranks;

    *job = (struct job){.part = part, .rank = rank};
    task_place(task, &part->work, members, rank->member, part->work.first_channel + index);
    if (task->channel >= arena_shape(&rank->planner.layout, task->family)->channels ||
        (task->length && !part->work.chunk))
        REJECT(FAULT_BOUNDS, "the arena has no room for this channel");

    struct channel **channel =
        &rank->channels[work_counters(&part->work, &rank->planner.layout, task->channel)];
    job->channel = *channel = *channel ? *channel : channel_new(members);
    job->ordinal = job->channel->begun++;
    job->strand = task->channel;
    if (task->family != FAMILY_COLLECTIVE) {
        uint32_t peer = part->work.signature.root;
        job->strand +=
            MAX_CHANNELS * (1 + (task->me ? peer * members + rank->member : rank->member * members + peer));
    }
    job->cpu.mailboxes = checker_allocate((size_t)task->size * MAILBOX_BYTES);
    job->borrowed = checker_allocate(members * sizeof(*job->borrowed));
}

static void launch_add(struct launch *launch, struct job *job)
{
    const struct rank *rank = job->rank;
    uint32_t first =
        work_counters(&job->part->work, &rank->planner.layout, job->cpu.task.channel % rank->width);
    struct block **block = &launch->by_channel[rank->index * launch->channels + first];

    if (*block) {
        (*block)->last->next = job;
    } else {
        launch->blocks[launch->count++] = *block = checker_allocate(sizeof(**block));
        (*block)->first = job;
    }
    (*block)->last = job;
}

static struct part *launch_add_call(struct launch *launch, const struct call *call)
{
    struct part *team = checker_allocate(running->setup.ranks * sizeof(*team));
    bool runs_ahead = false;

    for (uint32_t rank = 0; rank < running->setup.ranks; rank++) {
        struct part *part = &team[rank];
        if (!call_involves(call, rank))
            continue;
        *part = (struct part){.call = call, .team = team, .rank = &running->ranks[rank]};
        part_plan(part);
        launch->must_fail |= part->must_fail;
        part->jobs = checker_allocate(part->work.channels * sizeof(struct job));
        for (uint32_t index = 0; index < part->work.channels; index++) {
            job_init(part, index);
            launch_add(launch, &part->jobs[index]);
        }
        runs_ahead |= running->setup.rank_map && work_family(&part->work) == FAMILY_COLLECTIVE &&
                      (part->work.wait_us || part->work.defers);
    }
    for (uint32_t rank = 0; rank < running->setup.ranks; rank++)
        team[rank].may_finish = runs_ahead;
    return team;
}

static void job_open(struct job *job)
{
    running->current = job;
    if (job->state != JOB_QUEUED)
        return;
    hooked_task_open(&job->rank->cpu, &job->cpu, &job->part->work, job->cpu.task.channel);
    for (int side = SIDE_IN; side <= SIDE_OUT; side++)
        if (job->part->call->flickers && random_below(&running->random, 2))
            job->cpu.task.work.regions[side].row = ROW_UNMAPPED;
    job->state = JOB_RUNNING;
    job->began = job_tick(job);
}

static enum cpu_progress job_step(struct launch *launch, struct job *job)
{
    struct cpu_rank *cpu = &job->rank->cpu;

    /* Polling in vain would take most of the time. */
    if (job->awaited && *job->awaited == job->found && job->cpu.progress.phase == TASK_WAITING &&
        !launch->must_fail)
        return CPU_STUCK;
    job_open(job);
    job->awaited = NULL;
    cpu->wake_within_ns = launch->wake_ns;
    enum cpu_progress progress =
        cpu->environment.status->error ? CPU_FAILED : hooked_task_step(cpu, &job->cpu);
    launch->wake_ns = cpu->wake_within_ns;
    if (progress == CPU_FAILED) {
        if (!launch->must_fail)
            REJECT(FAULT_UNNOTICED, "it fails with cause %u although all calls agree",
                   FAILURE_CAUSE(cpu->environment.status->error));
        hooked_task_give_up(cpu, &job->cpu);
        job->state = JOB_FAILED;
    } else if (progress == CPU_DONE) {
        job_check_end(job);
        job->state = JOB_DONE;
        running->outcome.deferred += job->part->work.defers;
        running->outcome.buffered += job->cpu.progress.buffered != 0;
        running->outcome.detached += job->cpu.progress.ahead && !job->cpu.progress.buffered;
    }
    if (progress != CPU_STUCK)
        job->awaited = NULL;
    job_take_puts(job);
    return progress;
}

static bool block_take_turn(struct launch *launch, struct block *block)
{
    uint64_t most = random_between(&running->random, 1, LONGEST_TURN), taken = 0;

    running->now += (int64_t)random_between(&running->random, 0, launch->pace);
    for (; taken < most && block->first && job_step(launch, block->first) != CPU_STUCK; taken++)
        if (block->first->state >= JOB_DONE)
            block->first = block->first->next;
    return taken > 0;
}

/* Gives a turn to each block, in random order, and each daemon of the late or the other ranks. */
static bool launch_round(struct launch *launch, bool late)
{
    bool moved = false;

    for (uint32_t left = launch->count; left > 0; left--) {
        uint64_t pick = random_below(&running->random, left);
        struct block *block = launch->blocks[pick];
        launch->blocks[pick] = launch->blocks[left - 1];
        if (block->first->rank->is_late == late)
            moved |= block_take_turn(launch, block);
        launch->blocks[left - 1] = block->first ? block : launch->blocks[launch->count - 1];
        launch->count -= !block->first;
    }
    for (struct rank *rank = running->ranks; rank < running->ranks + running->setup.ranks; rank++)
        for (uint64_t left = rank->is_late == late ? random_between(&running->random, 1, 64) : 0;
             left > 0 && daemon_deliver(rank); left--)
            moved = true;
    return moved;
}

/* Lets time pass, if a task is waiting for that. */
static bool launch_sleep(struct launch *launch)
{
    uint32_t nanoseconds = launch->wake_ns;

    launch->wake_ns = UINT32_MAX;
    running->now += nanoseconds == UINT32_MAX ? 0 : nanoseconds;
    return nanoseconds != UINT32_MAX;
}

/* After a mismatch, a channel that not all ranks have may wait on, until the monitor thread ends that. */
static void launch_run(struct launch *launch)
{
    while (launch_round(launch, false) || launch_sleep(launch) || launch_round(launch, true) ||
           launch_sleep(launch))
        continue;
    if (launch->count && !launch->must_fail) {
        running->current = launch->blocks[0]->first;
        REJECT(FAULT_DEADLOCK, "it waits for ever");
    }
}

static struct launch launch_draw(void)
{
    static const uint32_t paces[] = {0, 300, 100000};
    struct random *random = &running->random;
    struct launch launch = {.pace = paces[random_below(random, LENGTH(paces))], .wake_ns = UINT32_MAX};
    uint64_t late = random_below(random, 2) ? random_next(random) : 0;

    for (struct rank *rank = running->ranks; rank < running->ranks + running->setup.ranks; rank++) {
        rank->width = (uint32_t)random_size(random, 1, MAX_CHANNELS);
        rank->is_late = late >> rank->index % 64 & 1;
        rank->sent = rank->messages = 0;
        launch.channels = MAX(launch.channels, arena_counter_count(&rank->planner.layout));
    }
    launch.by_channel = checker_allocate(running->setup.ranks * launch.channels * sizeof(void *));
    launch.blocks = checker_allocate(running->setup.ranks * launch.channels * sizeof(void *));
    return launch;
}

static void calls_run(const struct call *calls, uint32_t count)
{
    struct launch launch = launch_draw();
    struct part **teams = checker_allocate(count * sizeof(void *));
    struct outcome *outcome = &running->outcome;

    for (uint32_t index = 0; index < count; index++)
        teams[index] = launch_add_call(&launch, &calls[index]);
    launch_run(&launch);
    for (uint32_t index = 0; index < count; index++)
        team_check(teams[index]);
    for (const struct rank *rank = running->ranks; rank < running->ranks + running->setup.ranks; rank++) {
        outcome->most_sent = MAX(outcome->most_sent, rank->sent);
        outcome->most_messages = MAX(outcome->most_messages, rank->messages);
    }
}

static void checker_explain(struct checker *checker)
{
    const struct job *job = checker->current;
    const struct progress *progress = &job->cpu.progress;
    size_t size = 3 * sizeof(checker->verdict.reason);
    char *text = checker_allocate(size);

    snprintf(text, size, "rank %u of %u on %u nodes, channel %u of %u, %s%s, iteration %u, move %u: %s (%s)",
             job->rank->index, checker->setup.ranks, checker->nodes, job->cpu.task.channel,
             job->part->work.channels, job->part->work.schedule->is_ll ? "LL" : "Simple",
             progress->buffered ? " and buffered"
             : progress->ahead  ? " and ahead"
                                : "",
             progress->iteration, job->cpu.move, checker->verdict.reason, call_describe(job->part->call));
    checker->outcome.fault = checker->verdict.fault;
    checker->outcome.reason = text;
}

struct outcome checker_run(struct checker *checker, const struct call *calls, uint32_t count)
{
    running = checker;
    checker->outcome = (struct outcome){.reason = "no fault"};
    if (setjmp(checker->verdict.escape) == 0)
        calls_run(calls, count);
    else
        checker_explain(checker);
    return checker->outcome;
}
