/* How a block speaks with its team: headers, signals, waits and failures. A thread serves one mailbox word.
 */
#pragma once

#include "kernels/failure.h"
#include "kernels/gpu/block.cuh"

/* Polls between looks at the status page, which is in host memory. */
constexpr uint32_t WAIT_PATIENCE = 1024;

PORTABLE uint32_t thread_member()
{
    return thread_index() / MAILBOX_WORDS;
}

PORTABLE uint32_t thread_word()
{
    return thread_index() % MAILBOX_WORDS;
}

PORTABLE bool thread_serves_peer(const struct task *task)
{
    return thread_member() < task->size && thread_member() != task->me;
}

/* The buffer whose address a word of the header carries, or BUFFER_NONE. */
PORTABLE uint32_t word_buffer(uint32_t index)
{
    return index == WORD_IN ? BUFFER_IN : index == WORD_OUT ? BUFFER_OUT : BUFFER_NONE;
}

PORTABLE bool link_is_current(struct region_id region, uint64_t link)
{
    return REGION_WORD_GENERATION(link) == region.generation;
}

/* The link through which `rank` reaches a region: from the device's copy if it is there. */
PORTABLE uint64_t link_find(const struct launch_context &context, struct region_id region, uint32_t rank)
{
    uint32_t index = region.row * REGION_ROW_WORDS(context.layout.ranks) + 1 + rank;
    uint64_t link = word_load(context.links + index);

    if (!link_is_current(region, link)) {
        link = word_load(context.regions + index);
        if (link_is_current(region, link))
            word_store(context.links + index, link);
    }
    return link;
}

/* Counts in device memory and copies to the host, as not every bus has atomics. */
PORTABLE void region_count_use(const struct launch_context &context, struct region_id region)
{
    uint32_t row = region.row * REGION_ROW_WORDS(context.layout.ranks);
    uint64_t seen = word_load(context.links + row), expected, used;

    do {
        expected = seen;
        used =
            REGION_USES(region.generation, (link_is_current(region, seen) ? REGION_USES_COUNT(seen) : 0) + 1);
        seen = device_swap_if(context.links + row, expected, used);
    } while (seen != expected);
    word_store(context.regions + row, used);
}

/* For lane 0, by threads of the last groups, which have the least else to do. */
PORTABLE void lending_count(const struct launch_context &context, const struct work &work, uint32_t lent)
{
    uint32_t from_end = GPU_THREADS - 1 - thread_index(), buffer = from_end / GROUP_THREADS;

    if (!lent || from_end % GROUP_THREADS != 0)
        return;
    if (buffer == BUFFER_NONE)
        word_store(&context.status->zero_copy, device_add(&context.counters->zero_copy, 1) + 1);
    else if (lent & BUFFER_BIT(buffer))
        region_count_use(context, work.regions[buffer - BUFFER_IN]);
}

PORTABLE uint64_t task_scalar(const struct task *task)
{
    if (!task->work.scalar_is_address)
        return task->work.scalar;

    uint64_t bits = 0;
#pragma unroll 1
    for (uint32_t i = 0; i < element_bytes((enum element_type)task->work.signature.type); i++)
        bits |= (uint64_t)global<uint8_t>((const void *)task->work.scalar)[i] << 8 * i;
    return bits;
}

/* Keeps a copy of this rank's header, and sends it unless the task is resuming. Returns what it lends. */
PORTABLE uint32_t header_send(Block &block, bool resuming)
{
    const struct task *task = &block.shared.task;
    uint32_t lent = 0;
    uint64_t link = 0;

    if (!resuming && !task->plan.packets)
        lent = header_lendable(task);
    if (lent) {
        uint32_t buffer = word_buffer(thread_word());
        bool looks = thread_serves_peer(task) && (lent & BUFFER_BIT(buffer));
        if (looks)
            link = link_find(block.context, task->work.regions[buffer - BUFFER_IN],
                             task_rank_of(task, thread_member()));
        lent &= ~block_vote(block, looks && !header_region_owns(task, buffer, link) ? BUFFER_BIT(buffer) : 0);
    }
    if (thread_member() < task->size && thread_word() < HEADER_WORDS) {
        uint64_t word = header_word(task, thread_word(), lent, link, task_scalar(task));
        if (thread_member() == task->me)
            block.shared.mailboxes[thread_index()] = word;
        else if (!resuming)
            word_store(block_mailbox_to(block, thread_member()) + thread_word(), word);
    }
    if (task->lane == 0)
        lending_count(block.context, task->work, lent);
    return lent;
}

/* Follows all that the block has done. `releasing` also makes what it wrote visible to the team. */
PORTABLE void team_tell(Block &block, enum mailbox_word index, uint64_t word, bool releasing)
{
    const struct task *task = &block.shared.task;

    block_sync();
    if (thread_index() < task->size && thread_index() != task->me) {
        uint64_t *mailbox = block_mailbox_to(block, thread_index());
        if (releasing)
            system_fence();
        word_store(mailbox + index, word);
    }
}

/*
 * After this rank has told of its failure, waits until no peer can write its output any more. A peer sends
 * its first signal, reads WORD_FAILURE, pushes, and signals again: either it sees the failure, or its first
 * signal is on its way. Allowing that a millisecond to arrive spares every operation a fence of up to 2.5 us.
 * The longer bound is for a peer whose process ends meanwhile.
 */
PORTABLE void team_await_pushes(Block &block)
{
    constexpr uint32_t LEAST_NAPS = 500, MOST_NAPS = 100000;
    const volatile struct status_page *status = block.context.status;
    uint32_t peer = thread_index();

    if (peer < block.shared.task.size && peer != block.shared.task.me) {
        const uint64_t *mailbox = block_mailbox_from(block, peer);
        system_fence();
        for (uint32_t naps = 0; naps < MOST_NAPS; naps++, nap()) {
            uint64_t signals = word_load(mailbox + WORD_SIGNALS), before = block.shared.signals;
            if (signals > before + 1 || (signals <= before && naps >= LEAST_NAPS) ||
                word_load(mailbox + WORD_FAILURE) || status->departures[peer] == FAILURE_DIED)
                break;
        }
    }
    block_sync();
}

/* Reads the team's mailboxes, each word up to `polls` times, and returns their news. */
PORTABLE uint32_t team_poll(Block &block, const struct cursor &cursor, uint32_t polls)
{
    const struct task *task = &block.shared.task;
    uint32_t news = 0;

    if (thread_serves_peer(task)) {
        const uint64_t *from = block_mailbox_from(block, thread_member()) + thread_word();
        uint64_t word;
        do {
            word = poll_load(from);
            news = header_judge(task, cursor.signals, thread_word(), word);
        } while (news == NEWS_MISSING && --polls);
        if (thread_word() == WORD_SIGNALS && !task->plan.packets && !news)
            poll_acquire();
        block.shared.mailboxes[thread_index()] = word;
    }
    return block_vote(block, news) | cursor_own_news(&cursor, task);
}

/* The first block of a communicator to fail sets the error word, unless the host has. For one thread. */
PORTABLE void failure_record(const Block &block, uint64_t failure, const uint32_t *culprit)
{
    struct status_page *status = block.context.status;

    if (device_swap_if(&block.context.counters->failure, 0, failure) || word_load(&status->error))
        return;
    if (culprit)
        failure_describe(&block.shared.task, block.shared.mailboxes, *culprit, status);
    system_fence();
    word_store(&status->error, failure);
}

/* After polls in vain: finds out whether the wait can still end well, and shows an operator what it is for.
 */
PORTABLE bool team_is_lost(Block &block, const struct cursor &cursor)
{
    Shared &shared = block.shared;
    struct status_page *status = block.context.status;
    uint64_t failure = 0;

    if (thread_index() == 0) {
        uint32_t culprit = 0;
        failure = failure_find(&shared.task, &cursor, shared.mailboxes, status, shared.departed, &culprit);
        if (failure)
            failure_record(block, failure, &culprit);
        else
            failure = word_load(&status->error);
        vigil_show_task(&shared.vigil, status, &shared.task, task_rank_of(&shared.task, culprit),
                        wall_clock());
        shared.failure = failure;
        shared.departed = word_load(&status->departed);
        system_fence();
    }
    return block_vote(block, failure != 0);
}

enum Outcome { OUTCOME_DONE, OUTCOME_YIELDED, OUTCOME_FAILED };

/* Unless the block is `alone` with this queue, it yields rather than spin. `misses` counts for the caller. */
PORTABLE Outcome team_wait(Block &block, struct cursor &cursor, bool alone, uint32_t &misses)
{
    for (;;) {
        uint32_t news = team_poll(block, cursor, alone ? WAIT_PATIENCE : 1);
        if (!(news & (NEWS_MISSING | NEWS_MISMATCH | NEWS_GAVE_UP))) {
            cursor_hear(&cursor, &block.shared.task, news);
            break;
        }
        misses = misses % (WAIT_PATIENCE / 4) + 1;
        if ((alone || misses == WAIT_PATIENCE / 4 || (news & NEWS_MISMATCH)) && team_is_lost(block, cursor))
            return OUTCOME_FAILED;
        if (!alone)
            return OUTCOME_YIELDED;
    }
    misses = 0;
    if (thread_index() == 0)
        vigil_end(&block.shared.vigil, block.context.status);
    return OUTCOME_DONE;
}
