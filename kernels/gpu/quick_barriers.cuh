/*
 * A quick task with barriers. Each thread of the first group serves one word of the team's mailboxes, and
 * each of the second keeps one leg, which it moves along from iteration to iteration.
 */
#pragma once

#include "kernels/gpu/profile.cuh"
#include "kernels/gpu/quick.cuh"

constexpr uint32_t QUICK_BARRIER_PATIENCE = 16384; /* polls */
constexpr uint32_t NEWS_SHIFT = 27;                /* in a vote that also gathers the facts of legs */

static_assert(STEP_PUBLISHES << QUICK_MAX_MOVES <= 1u << NEWS_SHIFT, "the facts lie below the news");
static_assert(QUICK_MAX_MEMBERS * MAILBOX_WORDS <= GROUP_THREADS, "the first group serves the mailboxes");

/* A thread's word of a peer's mailbox here, and of this rank's there. Both are NULL if it serves none. */
struct Post {
    uint64_t *to;
    const uint64_t *from;
    uint32_t buffer; /* whose address the word carries, or BUFFER_NONE */
    uint64_t link;
};

PORTABLE Post post_open(const Quick &quick)
{
    const struct quick_task &task = quick.task;
    Post post = {};

    if (thread_member() >= task.size || thread_member() == task.me)
        return post;
    post.to = task.mailboxes[thread_member()].to;
    post.from = task.mailboxes[thread_member()].from;
    post.buffer = word_buffer(thread_word());
    if (task.lendable & BUFFER_BIT(post.buffer))
        post.link = link_find(quick.block.context, task.work.regions[post.buffer - BUFFER_IN],
                              (uint8_t)(task.first_rank + thread_member()));
    return post;
}

PORTABLE void post_send_header(const Quick &quick, Post &post)
{
    const struct work &work = quick.task.work;
    uint32_t offset = quick_box(quick) * MAILBOX_WORDS + thread_word();
    uint64_t word = quick_header_word(quick);

    if (quick.cursor.lent & BUFFER_BIT(post.buffer))
        word |= (uint64_t)(post.buffer == BUFFER_IN ? work.in : work.out) +
                (uint64_t)REGION_LINK_SHIFT(post.link);
    if (thread_word() == WORD_SCALAR_HIGH && (quick.task.published & ~quick.cursor.lent))
        word |= HEADER_STAGES;
    post.to += offset;
    post.from += offset;
    if (thread_word() < HEADER_WORDS)
        word_store(post.to, word);
}

/* The same news as header_judge(), but that any disagreement is merely NEWS_MISSING. */
PORTABLE uint32_t post_await(const Quick &quick, const Post &post)
{
    uint32_t index = thread_word(), polls = QUICK_BARRIER_PATIENCE;
    uint64_t expected = index < HEADER_WORDS ? quick_header_word(quick) : 0, word;
    uint64_t checked = index == WORD_SIGNALS                         ? 0
                       : index <= WORD_CALL || index == WORD_FAILURE ? ~0ull
                                                                     : ~0ull << HEADER_TAG_SHIFT;
    uint64_t signals = index == WORD_SIGNALS ? quick.cursor.signals : 0;

    do
        word = poll_load(post.from);
    while (((word & checked) != expected || word < signals) && --polls);
    if (!polls)
        return NEWS_MISSING;
    if (index == WORD_SIGNALS)
        poll_acquire();
    if (quick.cursor.iteration == 0)
        quick.block.shared.mailboxes[thread_index()] = HEADER_VALUE(word);
    if (post.buffer && HEADER_VALUE(word))
        return NEWS_LENDS;
    return index == WORD_SCALAR_HIGH && (word & HEADER_STAGES) ? NEWS_STAGES : 0;
}

PORTABLE bool quick_pushes(const Quick &quick)
{
    return quick.task.pushes && quick.cursor.news && !(quick.cursor.news & NEWS_STAGES);
}

/* What leg_resolve() gives in that iteration, for a lane that has `length` bytes from `begin` on. */
PORTABLE struct leg quick_leg_resolve(const Quick &quick, const struct quick_leg &own, uint32_t iteration,
                                      uint64_t begin, uint64_t length)
{
    const struct cursor &cursor = quick.cursor;
    const uint64_t *addresses = quick.block.shared.mailboxes;
    uint64_t done = (uint64_t)(iteration - own.lag) * cursor.chunk, at = begin + done;
    uint64_t end = least(begin + length, own.block_bytes);
    uint32_t slots = quick.lane * 2, turn = (uint32_t)cursor.signals & 1;
    struct leg leg = {};

    if (iteration < own.lag || own.lag > quick.task.depth - quick_pushes(quick) || at >= end)
        return leg;
    uint64_t lent = own.source_word ? addresses[own.source_word] : 0;
    leg.source = lent ? (const char *)(lent + own.block_offset + at)
                      : own.source + (own.from_slot ? (slots + (turn ^ 1)) * quick.task.box_bytes : at);
    leg.target = own.target ? own.target + at : nullptr;
    if (own.push_word && quick_pushes(quick))
        leg.published = (char *)(addresses[own.push_word] + own.block_offset + at);
    else if (own.published && !(cursor.lent & BUFFER_BIT(own.publish)))
        leg.published = own.published + (slots + turn) * quick.task.box_bytes;
    leg.bytes = leg.target || leg.published ? (uint32_t)least(cursor.chunk, end - at) : 0;
    return leg;
}

/* Resolves this thread's leg, if it has one, and returns its facts. */
PORTABLE uint32_t quick_resolve(const Quick &quick, const struct quick_leg *kept, uint32_t iteration,
                                uint64_t begin, uint64_t length)
{
    uint32_t index = thread_index() - GROUP_THREADS;

    if (index >= quick.task.move_count * QUICK_MAX_MEMBERS)
        return 0;
    const struct leg leg = quick.block.shared.legs[index] =
        quick_leg_resolve(quick, kept[index], iteration, begin, length);
    return (leg.bytes ? STEP_TAKEN | leg_facts(leg) : 0) << index / QUICK_MAX_MEMBERS;
}

PORTABLE bool thread_signals(const Post &post)
{
    return post.to && thread_word() == WORD_SIGNALS;
}

/* Makes the iteration's moves. Returns whether they wrote something for peers that is yet to be released. */
PORTABLE bool quick_carry(Quick &quick, const Post &post, uint32_t facts, uint64_t length)
{
    const struct quick_task &task = quick.task;
    struct leg *legs = quick.block.shared.legs;
    uint32_t longest = (uint32_t)least(quick.cursor.chunk, length);
    bool pushes = quick_pushes(quick), publishing = false;

#pragma unroll 1
    for (uint32_t index = 0; index < task.move_count; index++, facts >>= 1, legs += QUICK_MAX_MEMBERS) {
        const struct quick_move move = task.moves[index];
        if (!(facts & STEP_TAKEN))
            continue;
        /* Here the fence overlaps with the rest of the block's move, and does not wait for its stores. */
        if (publishing && !move.publishes) {
            block_sync();
            if (thread_signals(post))
                system_fence();
            profile_note(PHASE_FENCE);
        }
        const Reduction reduction = {task.work.signature.type, task.work.signature.op, move.legs};
        legs_move<true>(quick.block, !move.reduces, {nullptr, legs, move.legs, longest, false, pushes},
                        reduction, facts);
        publishing = move.publishes;
        profile_note(PHASE_MOVE + index);
    }
    return publishing;
}

/* Returns whether the task is done. If not, it is at a wait, or it is not to start. */
PORTABLE bool quick_barriers_run(Quick &quick, struct quick_leg *kept)
{
    const struct quick_task &task = quick.task;
    struct cursor &cursor = quick.cursor;
    Block &block = quick.block;
    profile_start();
    bool failed = quick_open(quick);
    Post post = post_open(quick);

    uint32_t index = thread_index() - GROUP_THREADS;
    if (index < task.move_count * QUICK_MAX_MEMBERS)
        kept[index] = task.legs[index];
    if (thread_index() == 0) {
        block.shared.task.plan.packets = false;
        block.shared.task.operation = 0;
    }
    block_sync();

    constexpr uint32_t FAILED = BUFFER_BIT(BUFFER_TEMP);
    bool unlinked = post.buffer && !link_is_current(task.work.regions[post.buffer - BUFFER_IN], post.link);
    uint32_t lacking = block_vote(block, (unlinked ? BUFFER_BIT(post.buffer) : 0) | (failed ? FAILED : 0));
    if (lacking & FAILED)
        return false;
    cursor.lent = task.lendable & ~lacking;
    cursor.chunk = task.work.chunk;
    if (post.to)
        post_send_header(quick, post);
    replay_count(quick.launch);
    if (quick.lane == 0)
        lending_count(block.context, task.work, cursor.lent);

    uint64_t begin = least(quick.lane * task.work.span, task.work.stride);
    uint64_t length = least(task.work.span, task.work.stride - begin);
    uint32_t own_news = (cursor.lent ? NEWS_LENDS : 0) | (task.published & ~cursor.lent ? NEWS_STAGES : 0);
    profile_note(PHASE_ENTRY);
    for (uint32_t facts = 0;; cursor.iteration++) {
        bool first = cursor.iteration == 0, moving = !first || (own_news & NEWS_STAGES);
        /* Once the headers have been heard, legs are resolved during the wait before their iteration. */
        if (moving && cursor.iteration < 2)
            facts = block_vote(block, quick_resolve(quick, kept, cursor.iteration, begin, length));
        profile_note(PHASE_RESOLVE);
        bool releasing =
            (moving && quick_carry(quick, post, facts, length)) || (first && !KERNEL_END_RELEASES);
        uint32_t next = cursor.iteration + 1, depth = task.depth - quick_pushes(quick);
        bool last = next > depth && (uint64_t)(next - depth) * cursor.chunk >= length;
        if (last && !(cursor.news & NEWS_LENDS))
            break;

        if (moving)
            block_sync();
        profile_note(PHASE_MOVE + task.move_count - 1);
        cursor.signals++;
        if (thread_signals(post)) {
            if (releasing)
                system_fence();
            word_store(post.to, cursor.signals);
        }
        profile_note(PHASE_FENCE);
        if (first && task.pushes)
            block_sync(); /* WORD_FAILURE is read after the signal: see team_await_pushes() */
        uint32_t ahead = first || last ? 0 : quick_resolve(quick, kept, next, begin, length);
        uint32_t votes = block_vote(block, post.from ? post_await(quick, post) << NEWS_SHIFT : ahead);
        uint32_t news = votes >> NEWS_SHIFT | own_news;
        facts = votes & ((1u << NEWS_SHIFT) - 1);
        profile_note(PHASE_WAIT);
        if (news & NEWS_MISSING)
            return false;
        if (last)
            break;
        cursor.news = news | NEWS_HEARD;
        if (!(news & NEWS_STAGES))
            cursor.chunk = task.work.direct_chunk;
    }
    quick_close(quick);
    profile_print(quick);
    return true;
}
