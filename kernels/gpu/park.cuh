/*
 * Lets a launch give up its multiprocessors while it waits.
 *
 * The host launches the kernel several times, and between two *rounds* the stream waits for the rank's
 * doorbells in the flag page. A block that makes no progress *parks*: it saves its queues and exits, and goes
 * on in the next round. The last block to exit rings the doorbells that the launch does not need. Nothing
 * parks in the last round, so a doorbell that rings too early costs only time.
 *
 * Where ranks run at once, a launch sleeps only until the first header of a large operation, whose sender
 * rings. Where they take turns on one GPU, it sleeps in any wait, and every round rings its peers.
 *
 * Across nodes nobody rings. The first block stays for the late peer, and parks last, once that has come.
 */
#pragma once

#include "kernels/gpu/lifetime.cuh"

/* How long a block waits before it parks. The longest is for one that cannot sleep, and parks only so that
 * the launch's parked blocks get their next round. */
constexpr uint32_t TURN_PATIENCE_US = 4, LATE_PATIENCE_US = 40, NETWORK_PATIENCE_US = 200,
                   RESTLESS_PATIENCE_US = 1000;

/* What a round adds to `exits` for each block. */
constexpr uint64_t EXIT_ANY = 1, EXIT_RESTLESS = 1 << 8, EXIT_MOVED = 1 << 16, EXIT_NEEDS_ANY = 1 << 24;

constexpr uint16_t QUEUE_ENDED = UINT16_MAX;

static_assert(sizeof(ResumeState) == PARKED_QUEUE_BYTES, "the host allocates them");

PORTABLE struct parked_block *parked_block_of(const Block &block)
{
    return (struct parked_block *)(block.context.parked +
                                   block_index() * parked_block_bytes(block.context.layout.ranks));
}

PORTABLE void mask_add(uint64_t *mask, uint64_t bits)
{
    for (uint64_t seen = 0, expected = 1; bits && seen != expected;) {
        expected = seen;
        seen = device_swap_if(mask, expected, expected | bits);
    }
}

/* For one thread of the last block. One blocked queue needs all of its missing peers, and several need any.
 */
PORTABLE void round_end(const Block &block, uint64_t exits)
{
    const struct launch_context &context = block.context;
    struct park_counters *counters = &context.counters->parking;
    struct rank_flags *own = context.flags + context.rank;
    uint64_t blocked[FAMILY_SENT], awaited[FAMILY_SENT];
    uint32_t queues = 0;
    bool sleeps = !(uint8_t)(exits / EXIT_RESTLESS);

    system_fence();
    for (uint32_t family = 0; family < FAMILY_SENT; family++) {
        blocked[family] = word_load(&counters->blocked[family]);
        awaited[family] = word_load(&counters->awaited[family]);
        queues += (blocked[family] != 0) + ((blocked[family] & (blocked[family] - 1)) != 0);
        sleeps &= family == FAMILY_COLLECTIVE ? !blocked[family] || awaited[family]
                                              : blocked[family] == awaited[family];
        counters->blocked[family] = counters->awaited[family] = 0;
    }
    counters->exits = 0;
    if (!block.port && context.takes_turns)
        doorbells_ring_all(context, (uint8_t)(exits / EXIT_MOVED));
    if (block.port || !(block.launch.round & ROUND_PARKS))
        return;

    sleeps &= queues != 0;
    bool needs_any = sleeps && (queues > 1 || exits / EXIT_NEEDS_ANY);
    for (uint32_t family = 0; family < FAMILY_SENT; family++)
#pragma unroll 1
        for (uint32_t peer = 0; peer < context.layout.ranks; peer++)
            if (!sleeps || needs_any || !(awaited[family] >> peer & 1))
                word_store(&own->doorbells[family][peer], 1);
    if (!needs_any)
        word_store(&own->any_doorbell, 1);
    if (sleeps)
        word_store(&own->parked, 1);
}

/* For one thread, as its block's last act in a round. */
PORTABLE void round_leave(const Block &block, bool is_parked, uint64_t exits)
{
    parked_block_of(block)->is_parked = is_parked;
    system_fence();
    exits += EXIT_ANY;
    exits += device_add(&block.context.counters->parking.exits, exits);
    if ((uint8_t)exits == block.launch.blocks)
        round_end(block, exits);
}

/* Follows program_fetch(). A block that finished in an earlier round does not return. */
PORTABLE void round_begin(Block &block)
{
    const struct parked_block *parked = parked_block_of(block);
    bool resumes = block.launch.round & ROUND_RESUMES;
    Shared &shared = block.shared;

    predecessor_await();
    if (resumes && !block_vote(block, thread_index() == 0 && parked->is_parked)) {
        if (thread_index() == 0)
            round_leave(block, false, 0);
        thread_exit();
    }
    if (resumes && thread_index() < block.launch.queue_count)
        shared.queues[thread_index()] = ((const ResumeState *)(parked + 1))[thread_index()];
    if (thread_index() == GPU_THREADS - 1) {
        shared.stall = {resumes ? parked->state : 0, wall_clock(), false};
        if (resumes) {
            shared.wait = {parked->wait_since, parked->wait_shown};
            shared.ticket = parked->ticket;
            shared.has_entered = true;
        }
    }
    block_sync();
}

/* Why a block's queues have not ended. */
struct Blockage {
    uint64_t state; /* changes whenever one of them moves */
    uint64_t blocked[FAMILY_SENT], awaited[FAMILY_SENT];
    uint64_t exits;
};

/* The peers whose words the task that last ran is waiting for. */
PORTABLE uint64_t peers_missing(const Block &block)
{
    const struct task_view view = block_view(block);
    uint64_t missing = 0;

#pragma unroll 1
    for (uint32_t member = 0; member < view.task->size; member++)
        if (mailbox_check(&view, member, MAILBOX_WORDS) & POLL_MISSING)
            missing |= 1ull << member;
    return missing & block.shared.iteration.peers;
}

/* Those of `peers` that have not begun a work's first channel. Any other has rung already, perhaps before the
 * doorbell was cleared, though its data may still be on the way. */
PORTABLE uint64_t peers_absent(const Block &block, const struct work *work, uint64_t peers)
{
    const struct launch_context &context = block.context;
    uint64_t operation =
        context.channels[work_counters(work, &context.layout, work->first_channel)].operations;
    uint64_t absent = 0;

#pragma unroll 1
    for (uint32_t peer = 0; peer < context.layout.ranks; peer++) {
        const char *mailbox =
            block.shared.arenas[context.rank] +
            arena_mailbox(&context.layout, work_family(work), work->first_channel, peer, operation);
        if ((peers >> peer & 1) && header_is_missing(WORD_SIGNAL, signal_word(operation, 0),
                                                     word_load((const uint64_t *)mailbox + WORD_SIGNAL)))
            absent |= 1ull << peer;
    }
    return absent;
}

/* Only the first channel's header rings, and it surely comes only if no earlier work of the queue is open. */
PORTABLE void blockage_add(const Block &block, struct launch_queue queue, const ResumeState &saved,
                           Blockage &blockage)
{
    const struct work *work = (const struct work *)block_program(block) + saved.work;
    const struct progress &progress = saved.progress;
    uint32_t family = work_family(work);
    bool is_waiting = progress.phase == TASK_WAITING, takes_turns = block.context.takes_turns;
    bool may_sleep = takes_turns
                         ? progress.phase != TASK_NEW || !work->is_ordered
                         : is_waiting && !progress.flags && saved.work == queue.first && work_is_large(work);
    uint64_t peer = family == FAMILY_COLLECTIVE ? 1 : 1ull << work->signature.root, awaited = peer;

    if (block.port || !may_sleep || (!takes_turns && saved.channel != work->first_channel))
        awaited = 0;
    else if (!takes_turns)
        awaited =
            peers_absent(block, work, family == FAMILY_COLLECTIVE ? ~(1ull << block.context.rank) : peer);
    /* If another queue ran last, several are blocked, and then any doorbell will do. */
    else if (family == FAMILY_COLLECTIVE && is_waiting && block.shared.task.family == FAMILY_COLLECTIVE)
        awaited = peers_missing(block);
    for (uint32_t each = 0; each < FAMILY_SENT; each++) {
        blockage.blocked[each] |= each == family ? peer : 0;
        blockage.awaited[each] |= each == family ? awaited : 0;
    }
    blockage.exits |= !may_sleep ? EXIT_RESTLESS : is_waiting ? 0 : EXIT_NEEDS_ANY;
    blockage.state += (((uint64_t)saved.work * MAX_CHANNELS + saved.channel) << 32) +
                      progress.iteration * 8ull + progress.phase + 1;
}

PORTABLE Blockage blockage_find(const Block &block)
{
    Blockage blockage = {};

#pragma unroll 1
    for (uint32_t index = 0; index < block.launch.queue_count; index++) {
        const struct launch_queue queue = launch_queue_at(block.launch, block_program(block), index);
        const ResumeState &saved = block.shared.queues[index];
        if (block_first_channel(block.launch, queue) >= queue.blocks)
            continue;
        if (saved.work == QUEUE_ENDED)
            blockage.state += 1ull << 55;
        else
            blockage_add(block, queue, saved, blockage);
    }
    return blockage;
}

/* A block that is not its work's first parks soon only after that one, or it would hold up a peer that is
 * merely slow to get all its multiprocessors. */
PORTABLE uint32_t patience_us(const Block &block, const Blockage &blockage)
{
    uint64_t awaited = 0;

    if (block.context.takes_turns)
        return TURN_PATIENCE_US;
    for (uint32_t family = 0; family < FAMILY_SENT; family++)
        awaited |= blockage.awaited[family] | word_load(&block.context.counters->parking.awaited[family]);
    return awaited && !(blockage.exits & EXIT_RESTLESS) ? LATE_PATIENCE_US : RESTLESS_PATIENCE_US;
}

enum Verdict { BLOCK_MOVES, BLOCK_STALLS, BLOCK_PARKS };

/* Only a running kernel finds a failure, so none parks once a rank has failed or left. */
PORTABLE Verdict node_verdict(Block &block, const Blockage &blockage, uint32_t stalled_us)
{
    struct status_page *status = block.context.status;
    const struct task *task = &block.shared.task;

    if (stalled_us < patience_us(block, blockage) ||
        (word_load(&status->error) | word_load(&status->departed) | word_load(&status->failed)))
        return block.context.takes_turns ? BLOCK_STALLS : BLOCK_MOVES;

    uint64_t missing = peers_missing(block) & task_peers(task);
    wait_status_show_task(&block.shared.wait, status, task,
                          task_rank_of(task, missing ? highest_bit(missing) : !task->me), wall_clock());
    return BLOCK_PARKS;
}

/* The others park only while the first block stalls too, or once one has. One slow channel is no reason. */
PORTABLE Verdict network_verdict(const Block &block, uint32_t stalled_us)
{
    struct park_counters *counters = &block.context.counters->parking;
    bool is_stalled = stalled_us >= NETWORK_PATIENCE_US, some_parked = word_load(counters->blocked);

    if (block_index() != 0)
        return is_stalled && (some_parked || word_load(counters->awaited)) ? BLOCK_PARKS : BLOCK_MOVES;
    word_store(counters->awaited, is_stalled);
    return is_stalled ? BLOCK_STALLS : some_parked ? BLOCK_PARKS : BLOCK_MOVES;
}

/* For the first thread. */
PORTABLE Verdict block_try_parking(Block &block)
{
    struct park_counters *counters = &block.context.counters->parking;
    const Blockage blockage = blockage_find(block);
    Shared &shared = block.shared;
    struct parked_block *parked = parked_block_of(block);
    uint64_t now = wall_clock();

    if (blockage.state != shared.stall.state)
        shared.stall = {blockage.state, now, true};
    uint32_t stalled_us = (uint32_t)least(now - shared.stall.since, UINT32_MAX) / block.context.ticks_per_us;
    Verdict verdict =
        block.port ? network_verdict(block, stalled_us) : node_verdict(block, blockage, stalled_us);
    if (verdict != BLOCK_PARKS)
        return verdict;

    *parked = {blockage.state, shared.ticket, shared.wait.since, shared.wait.shown, true};
#pragma unroll 1
    for (uint32_t index = 0; index < block.launch.queue_count; index++)
        ((ResumeState *)(parked + 1))[index] = shared.queues[index];
    for (uint32_t family = 0; family < FAMILY_SENT; family++) {
        mask_add(&counters->blocked[family], blockage.blocked[family]);
        mask_add(&counters->awaited[family], blockage.awaited[family]);
    }
    round_leave(block, true, blockage.exits | (shared.stall.has_moved ? EXIT_MOVED : 0));
    return BLOCK_PARKS;
}

/* After a turn of all its queues that left some unfinished, and a barrier. Unless the block parks, returns
 * whether it should yield at every wait. */
PORTABLE bool block_may_park(Block &block)
{
    if (!block_may_yield(block))
        return false;
    uint32_t verdict = block_vote(block, thread_index() == 0 ? block_try_parking(block) : BLOCK_MOVES);
    if (verdict == BLOCK_PARKS)
        thread_exit();
    return verdict == BLOCK_STALLS;
}

/* Follows block_close(). */
PORTABLE void round_finish(const Block &block)
{
    if (RARELY(block.launch.round) && thread_index() == COUNTING_THREAD)
        round_leave(block, false, EXIT_MOVED);
}
