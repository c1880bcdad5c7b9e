/* How a task on the CPU speaks with its team, through shared memory and a futex. */
#pragma once

#include <linux/futex.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "kernels/cpu/executor.h"
#include "kernels/dependency.h"
#include "kernels/vigil.h"

struct queue {
    const struct work *next, *end;
    bool running; /* `task` is that of `next` */
    uint32_t lane;
    struct task task;
    struct cursor cursor;
    struct team_view view;
    uint64_t *mailboxes;
    uint32_t waiting_for; /* a member */
    uint64_t pair_mailboxes[2 * MAILBOX_WORDS];
};

struct cpu_executor {
    struct cpu_environment environment;
    struct work *works;
    struct channel_state *channels;
    char *scratch;
    uint64_t departed;           /* read before each look at the mailboxes */
    uint64_t have_news;          /* ranks that may be asleep over something that has now been written */
    struct cpu_network *network; /* NULL on one node */
    struct vigil vigil;
    uint64_t mailboxes[CPU_MAX_LANES][MAX_LOCAL_RANKS * MAILBOX_WORDS];
    uint32_t queue_count;
    struct queue queues[];
};

/* 1 while the arena's owner sleeps, or is about to. */
static inline uint32_t *doorbell_of(const struct cpu_executor *executor, uint32_t rank)
{
    return (uint32_t *)executor->environment.arenas[rank];
}

static inline void doorbell_ring(uint32_t *doorbell)
{
    if (__atomic_load_n(doorbell, __ATOMIC_RELAXED) && __atomic_exchange_n(doorbell, 0, __ATOMIC_RELAXED))
        syscall(SYS_futex, doorbell, FUTEX_WAKE, 1, NULL, NULL, 0);
}

/* The fence pairs with that in cpu_executor_doze(): either the sleeper sees the news, or this sees the
 * sleeper. */
static inline void peers_wake(struct cpu_executor *executor)
{
    if (!executor->have_news)
        return;
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    for (; executor->have_news; executor->have_news &= executor->have_news - 1)
        doorbell_ring(doorbell_of(executor, (uint32_t)__builtin_ctzll(executor->have_news)));
}

static inline void team_note_news(struct cpu_executor *executor, const struct task *task)
{
    uint64_t node = task->size < 64 ? (1ull << task->size) - 1 : ~0ull;
    uint64_t team = task->family == FAMILY_COLLECTIVE ? node : 1ull << task->work.signature.root;
    executor->have_news |= team & ~(1ull << task->rank);
}

static inline uint64_t *mailbox_at(const struct queue *queue, uint32_t member)
{
    return (uint64_t *)(queue->view.arenas[task_rank_of(&queue->task, member)] +
                        mailbox_to_peers(&queue->task));
}

static inline const uint64_t *mailbox_of(const struct queue *queue, uint32_t member)
{
    return (uint64_t *)(queue->view.arenas[queue->task.rank] + mailbox_from(&queue->task, member));
}

static inline void team_tell(struct cpu_executor *executor, const struct queue *queue,
                             enum mailbox_word index, uint64_t word)
{
    for (uint32_t member = 0; member < queue->task.size; member++)
        if (member != queue->task.me)
            __atomic_store_n(mailbox_at(queue, member) + index, word, __ATOMIC_RELEASE);
    team_note_news(executor, &queue->task);
}

/* Reads the team's links to `buffer`, and counts the use if all are there. Returns its BUFFER_BIT if so. */
static inline uint32_t region_lend(const struct cpu_executor *executor, const struct task *task,
                                   uint32_t buffer, uint64_t *links)
{
    if (!header_may_lend(task, buffer))
        return 0;

    uint64_t *row = executor->environment.regions + header_region_row(task, buffer);
    for (uint32_t member = 0; member < task->size; member++) {
        if (member == task->me)
            continue;
        links[member] = __atomic_load_n(row + 1 + task_rank_of(task, member), __ATOMIC_ACQUIRE);
        if (!header_region_owns(task, buffer, links[member]))
            return 0;
    }
    if (task->lane == 0)
        __atomic_store_n(row, header_region_used(task, buffer, __atomic_load_n(row, __ATOMIC_RELAXED)),
                         __ATOMIC_RELAXED);
    return BUFFER_BIT(buffer);
}

/* Sends the header, keeps a copy, and returns the buffers that it lends. */
static inline uint32_t header_send(struct cpu_executor *executor, struct queue *queue)
{
    const struct task *task = &queue->task;
    uint64_t in_links[MAX_LOCAL_RANKS], out_links[MAX_LOCAL_RANKS];
    uint32_t lent =
        region_lend(executor, task, BUFFER_IN, in_links) | region_lend(executor, task, BUFFER_OUT, out_links);
    uint64_t scalar = task->work.scalar;
    uint64_t *own = queue->mailboxes + (size_t)task->me * MAILBOX_WORDS;

    if (task->work.scalar_is_address) {
        scalar = 0;
        memcpy(&scalar, (const void *)task->work.scalar,
               element_bytes((enum element_type)task->work.signature.type));
    }
    for (uint32_t index = 0; index < HEADER_WORDS; index++)
        own[index] = header_word(task, index, lent, 0, scalar);

    for (uint32_t member = 0; member < task->size; member++) {
        if (member == task->me)
            continue;
        uint64_t *mailbox = mailbox_at(queue, member);
        for (uint32_t index = 0; index < HEADER_WORDS; index++) {
            uint64_t word = own[index];
            if (index == WORD_IN && (lent & BUFFER_BIT(BUFFER_IN)))
                word = header_word(task, index, lent, in_links[member], 0);
            if (index == WORD_OUT && (lent & BUFFER_BIT(BUFFER_OUT)))
                word = header_word(task, index, lent, out_links[member], 0);
            __atomic_store_n(mailbox + index, word, __ATOMIC_RELAXED);
        }
    }
    team_note_news(executor, task);
    return lent;
}

static inline struct channel_state *queue_channel(const struct cpu_executor *executor,
                                                  const struct queue *queue)
{
    return &executor->channels[work_channel(queue->next, executor->environment.layout, queue->lane)];
}

static inline bool queue_is_blocked(const struct cpu_executor *executor, const struct queue *queue)
{
    return queue->next->is_ordered &&
           !work_may_start(executor->works, (uint32_t)(queue->next - executor->works));
}

static inline void task_begin(struct cpu_executor *executor, struct queue *queue)
{
    const struct cpu_environment *environment = &executor->environment;
    const struct channel_state *channel = queue_channel(executor, queue);
    struct task *task = &queue->task;

    task->work = *queue->next;
    task->plan = environment->plans[task->work.plan];
    task->layout = *environment->layout;
    task->operation = channel->operations;
    task_place(task, &task->work, task->layout.ranks, environment->rank, queue->lane);

    queue->mailboxes =
        task->family == FAMILY_COLLECTIVE ? executor->mailboxes[queue->lane] : queue->pair_mailboxes;
    queue->view = (struct team_view){environment->arenas, queue->mailboxes};
    queue->cursor = cursor_start(task, channel->signals, header_send(executor, queue));
    queue->running = true;
}

static inline void counter_increment(uint64_t *counter)
{
    __atomic_store_n(counter, __atomic_load_n(counter, __ATOMIC_RELAXED) + 1, __ATOMIC_RELEASE);
}

static inline void task_end(struct cpu_executor *executor, struct queue *queue)
{
    const struct task *task = &queue->task;

    if (queue->cursor.lent && queue->lane == 0)
        counter_increment(&executor->environment.status->zero_copy);
    *queue_channel(executor, queue) = (struct channel_state){task->operation + 1, queue->cursor.signals};
    if (task->work.is_ordered)
        work_task_finish(executor->works, (uint32_t)(queue->next - executor->works));
    queue->running = false;
    queue->next++;
}

/* The signal is read first, so that the header before it and a failure after it are seen too. */
static inline uint32_t mailboxes_read(struct queue *queue)
{
    const struct task *task = &queue->task;
    uint32_t news = cursor_own_news(&queue->cursor, task);

    for (uint32_t member = 0; member < task->size; member++) {
        if (member == task->me)
            continue;
        const uint64_t *mailbox = mailbox_of(queue, member);
        uint64_t *copy = queue->mailboxes + (size_t)member * MAILBOX_WORDS;
        if (task->plan.packets)
            __builtin_prefetch(queue->view.arenas[task->rank] + packet_inbox(task, member));
        for (uint32_t index = MAILBOX_WORDS; index-- > 0;)
            copy[index] = __atomic_load_n(mailbox + index, __ATOMIC_ACQUIRE);
        news |= header_judge_all(task, queue->cursor.signals, copy);
    }
    return news;
}
