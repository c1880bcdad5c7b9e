/* The headers and signals of a quick task with barriers. A thread of the first group serves each word. */
#pragma once

#include "kernels/gpu/quick.cuh"

constexpr uint32_t QUICK_BARRIER_PATIENCE = 16384; /* polls */

static_assert(QUICK_MAX_MEMBERS * MAILBOX_WORDS <= GROUP_THREADS, "the first group serves the mailboxes");

/* A word of a peer's mailbox here, and of this rank's there. Both are NULL for this rank itself. */
struct Post {
    uint64_t *to;
    const uint64_t *from;
    uint64_t checked, expected; /* the bits of a header word that both ranks must agree on, and their value */
};

/* What a thread needs until its word of the header has gone. */
struct Letter {
    Post post;
    uint32_t buffer; /* whose address the word carries if it is lent, or BUFFER_NONE */
    struct region_id region;
    uint64_t address;
};

PORTABLE Letter letter_begin(const Quick &quick)
{
    const struct quick_task &task = quick.task;
    uint32_t index = thread_word();
    Letter letter = {};

    if (thread_member() >= task.size || thread_member() == task.me)
        return letter;
    letter.post.to = task.mailboxes[thread_member()].to;
    letter.post.from = task.mailboxes[thread_member()].from;
    if (index != WORD_SIGNALS)
        letter.post.checked = index <= WORD_CALL || index == WORD_FAILURE ? ~0ull : ~0ull << HEADER_TAG_SHIFT;
    if (word_buffer(index) && (task.lendable & BUFFER_BIT(word_buffer(index)))) {
        letter.buffer = word_buffer(index);
        letter.region = task.work.regions[letter.buffer - BUFFER_IN];
        letter.address = (uint64_t)(letter.buffer == BUFFER_IN ? task.work.in : task.work.out);
    }
    return letter;
}

/* Makes the address the peer's. Returns the buffer's BUFFER_BIT if the peer has not mapped it. */
PORTABLE uint32_t letter_address(const Quick &quick, Letter &letter)
{
    if (!letter.buffer)
        return 0;
    uint64_t link =
        link_find(quick.block.context, letter.region, (uint8_t)(quick.task.first_rank + thread_member()));
    letter.address += (uint64_t)REGION_PEER_OFFSET(link);
    return link_is_current(letter.region, link) ? 0 : BUFFER_BIT(letter.buffer);
}

PORTABLE Post letter_send(const Quick &quick, const Letter &letter)
{
    uint32_t offset = quick_box(quick) * MAILBOX_WORDS + thread_word();
    Post post = letter.post;

    if (!post.to)
        return post;
    post.to += offset;
    post.from += offset;
    if (thread_word() >= HEADER_WORDS)
        return post;
    uint64_t word = post.expected = quick_header_word(quick);
    if (quick.cursor.lent & BUFFER_BIT(letter.buffer))
        word |= letter.address;
    if (thread_word() == WORD_SCALAR_HIGH && (quick.task.published & ~quick.cursor.lent))
        word |= HEADER_STAGES;
    word_store(post.to, word);
    return post;
}

/* For the first group. The same news as header_judge(), but that any disagreement is merely NEWS_MISSING. */
PORTABLE uint32_t post_await(const Quick &quick, const Post post)
{
    uint32_t index = thread_word(), polls = QUICK_BARRIER_PATIENCE;
    uint64_t signals = index == WORD_SIGNALS ? quick.cursor.signals : 0, word;

    if (!post.from)
        return 0;
    do
        word = poll_load(post.from);
    while (((word & post.checked) != post.expected || word < signals) && --polls);
    if (!polls)
        return NEWS_MISSING;
    if (index == WORD_SIGNALS)
        poll_acquire();
    if (quick.cursor.iteration != 0)
        return 0;
    quick.block.shared.mailboxes[thread_index()] = HEADER_VALUE(word);
    if (word_buffer(index) && HEADER_VALUE(word))
        return NEWS_LENDS;
    return index == WORD_SCALAR_HIGH && (word & HEADER_STAGES) ? NEWS_STAGES : 0;
}

/* The first threads signal a peer each. They are neighbours, so that the hardware fences once for all. */
PORTABLE bool thread_signals(const Quick &quick)
{
    return thread_index() < quick.task.size && thread_index() != quick.task.me;
}
