/* Interleaves the queues of one rank, and does their signalling through shared memory and a futex. */
#include "kernels/cpu/executor.h"

#include <linux/futex.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "kernels/cpu/move.h"
#include "kernels/failure.h"

/* Waking takes a fence, which waits for every store to a peer. It is put off past moves shorter than this. */
enum { LONG_MOVE_BYTES = 8192 };

struct queue {
    const struct work *next, *end;
    bool running; /* `task` is that of `next` */
    struct task task;
    struct cursor cursor;
    struct team_view view;
    uint64_t *mailboxes;
    uint32_t waiting_for; /* a member */
    uint64_t pair_mailboxes[2 * MAILBOX_WORDS];
};

struct cpu_executor {
    struct cpu_environment environment;
    struct channel_state *channels;
    char *scratch;
    uint64_t departed;  /* read before each look at the mailboxes */
    uint64_t have_news; /* ranks that may be asleep over something that has now been written */
    uint64_t mailboxes[MAX_LOCAL_RANKS * MAILBOX_WORDS];
    uint32_t queue_count;
    struct queue queues[];
};

struct cpu_executor *cpu_executor_new(const struct cpu_environment *environment)
{
    const struct arena_layout *layout = environment->layout;
    size_t inbox_bytes = layout->collective.inbox_bytes + layout->pair.inbox_bytes;
    struct cpu_executor *executor =
        calloc(1, sizeof(*executor) + (1 + 2 * layout->ranks) * sizeof(struct queue));

    if (!executor)
        return NULL;
    executor->environment = *environment;
    executor->channels = calloc(arena_channel_count(layout), sizeof(struct channel_state));
    executor->scratch = malloc(1 + layout->ranks * inbox_bytes / PACKET_EXPANSION);
    if (!executor->channels || !executor->scratch) {
        cpu_executor_free(executor);
        return NULL;
    }
    return executor;
}

void cpu_executor_free(struct cpu_executor *executor)
{
    if (!executor)
        return;
    free(executor->channels);
    free(executor->scratch);
    free(executor);
}

/* 1 while the arena's owner sleeps, or is about to. */
static uint32_t *doorbell_of(const struct cpu_executor *executor, uint32_t rank)
{
    return (uint32_t *)executor->environment.arenas[rank];
}

static void doorbell_ring(uint32_t *doorbell)
{
    if (__atomic_load_n(doorbell, __ATOMIC_RELAXED) && __atomic_exchange_n(doorbell, 0, __ATOMIC_RELAXED))
        syscall(SYS_futex, doorbell, FUTEX_WAKE, 1, NULL, NULL, 0);
}

/* The fence pairs with that in cpu_executor_doze(): either the sleeper sees the news, or this sees the
 * sleeper. */
static void peers_wake(struct cpu_executor *executor)
{
    if (!executor->have_news)
        return;
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    for (; executor->have_news; executor->have_news &= executor->have_news - 1)
        doorbell_ring(doorbell_of(executor, (uint32_t)__builtin_ctzll(executor->have_news)));
}

static void team_note_news(struct cpu_executor *executor, const struct task *task)
{
    uint64_t node = task->size < 64 ? (1ull << task->size) - 1 : ~0ull;
    uint64_t team = task->family == FAMILY_COLLECTIVE ? node : 1ull << task->work.signature.root;
    executor->have_news |= team & ~(1ull << task->rank);
}

static uint64_t *mailbox_at(const struct queue *queue, uint32_t member)
{
    return (uint64_t *)(queue->view.arenas[task_rank_of(&queue->task, member)] +
                        mailbox_to_peers(&queue->task));
}

static const uint64_t *mailbox_of(const struct queue *queue, uint32_t member)
{
    return (uint64_t *)(queue->view.arenas[queue->task.rank] + mailbox_from(&queue->task, member));
}

static void team_tell(struct cpu_executor *executor, const struct queue *queue, enum mailbox_word index,
                      uint64_t word)
{
    for (uint32_t member = 0; member < queue->task.size; member++)
        if (member != queue->task.me)
            __atomic_store_n(mailbox_at(queue, member) + index, word, __ATOMIC_RELEASE);
    team_note_news(executor, &queue->task);
}

/* Reads the team's links to `buffer`, and counts the use if all are there. Returns its BUFFER_BIT if so. */
static uint32_t region_lend(const struct cpu_executor *executor, const struct task *task, uint32_t buffer,
                            uint64_t *links)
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
    __atomic_store_n(row, header_region_used(task, buffer, __atomic_load_n(row, __ATOMIC_RELAXED)),
                     __ATOMIC_RELAXED);
    return BUFFER_BIT(buffer);
}

/* Sends the header, keeps a copy, and returns the buffers that it lends. */
static uint32_t header_send(struct cpu_executor *executor, struct queue *queue)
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

static struct channel_state *queue_channel(const struct cpu_executor *executor, const struct queue *queue)
{
    return &executor->channels[work_channel(queue->next, executor->environment.layout, 0)];
}

static void task_begin(struct cpu_executor *executor, struct queue *queue)
{
    const struct cpu_environment *environment = &executor->environment;
    const struct channel_state *channel = queue_channel(executor, queue);
    struct task *task = &queue->task;

    task->work = *queue->next;
    task->plan = environment->plans[task->work.plan];
    task->layout = *environment->layout;
    task->operation = channel->operations;
    task_place(task, &task->work, task->layout.ranks, environment->rank, 0);

    queue->mailboxes = task->family == FAMILY_COLLECTIVE ? executor->mailboxes : queue->pair_mailboxes;
    queue->view = (struct team_view){environment->arenas, queue->mailboxes};
    queue->cursor = cursor_start(task, channel->signals, header_send(executor, queue));
    queue->running = true;
}

static void counter_increment(uint64_t *counter)
{
    __atomic_store_n(counter, __atomic_load_n(counter, __ATOMIC_RELAXED) + 1, __ATOMIC_RELEASE);
}

static void task_end(struct cpu_executor *executor, struct queue *queue)
{
    const struct task *task = &queue->task;

    if (packet_wipe_due(task)) {
        for (uint32_t member = 0; member < task->size; member++)
            memset(queue->view.arenas[task->rank] + packet_inbox(task, member), 0,
                   packet_wipe_bytes(task, member));
        __atomic_thread_fence(__ATOMIC_SEQ_CST);
    }
    if (queue->cursor.lent)
        counter_increment(&executor->environment.status->zero_copy);
    *queue_channel(executor, queue) = (struct channel_state){task->operation + 1, queue->cursor.signals};
    queue->running = false;
    queue->next++;
}

static enum cpu_progress executor_fail(struct cpu_executor *executor, uint64_t failure)
{
    uint64_t none = 0;

    __atomic_compare_exchange_n(&executor->environment.status->error, &none, failure, false, __ATOMIC_RELEASE,
                                __ATOMIC_RELAXED);
    for (uint32_t index = 0; index < executor->queue_count; index++)
        if (executor->queues[index].running)
            team_tell(executor, &executor->queues[index], WORD_FAILURE, failure);
    executor->queue_count = 0;
    return CPU_FAILED;
}

/* The signal is read first, so that the header before it and a failure after it are seen too. */
static uint32_t mailboxes_read(struct queue *queue)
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

static enum cpu_progress step_wait(struct cpu_executor *executor, struct queue *queue)
{
    struct status_page *status = executor->environment.status;
    uint32_t news = mailboxes_read(queue);

    if (!(news & (NEWS_MISSING | NEWS_MISMATCH | NEWS_GAVE_UP))) {
        cursor_hear(&queue->cursor, &queue->task, news);
        return CPU_MOVED;
    }
    uint64_t failure = failure_find(&queue->task, &queue->cursor, queue->mailboxes, status,
                                    executor->departed, &queue->waiting_for);
    if (!failure)
        return CPU_STUCK;
    failure_describe(&queue->task, queue->mailboxes, queue->waiting_for, status);
    return executor_fail(executor, failure);
}

static enum cpu_progress step_take(struct cpu_executor *executor, struct queue *queue,
                                   const struct step *step)
{
    if (step->kind == STEP_WAIT)
        return step_wait(executor, queue);
    if (step->kind == STEP_SIGNAL) {
        team_tell(executor, queue, WORD_SIGNALS, ++queue->cursor.signals);
        return CPU_MOVED;
    }
    if (queue->task.length >= LONG_MOVE_BYTES)
        peers_wake(executor);
    if (cpu_move(&queue->task, &queue->cursor, &queue->view, step, executor->scratch, &queue->waiting_for)) {
        if (queue->task.plan.packets && step->publish != BUFFER_NONE)
            team_note_news(executor, &queue->task);
        return CPU_MOVED;
    }

    /* A member that gave up after its header sends no more packets, and may be long in leaving. */
    uint32_t rank = task_rank_of(&queue->task, queue->waiting_for);
    uint64_t failure =
        __atomic_load_n(mailbox_of(queue, queue->waiting_for) + WORD_FAILURE, __ATOMIC_RELAXED);
    if (!failure && (executor->departed >> rank & 1))
        failure = failure_of_departure(executor->environment.status, rank);
    return failure ? executor_fail(executor, failure) : CPU_STUCK;
}

static enum cpu_progress queue_advance(struct cpu_executor *executor, struct queue *queue)
{
    enum cpu_progress progress = CPU_STUCK;

    while (queue->next < queue->end) {
        if (!queue->running) {
            task_begin(executor, queue);
            progress = CPU_MOVED; /* its header may free another rank that this thread drives */
        }
        for (const struct step *step; (step = cursor_seek(&queue->cursor, &queue->task));
             queue->cursor.step++) {
            enum cpu_progress taken = step_take(executor, queue, step);
            if (taken != CPU_MOVED)
                return taken == CPU_FAILED ? CPU_FAILED : progress;
            progress = CPU_MOVED;
        }
        task_end(executor, queue);
        progress = CPU_MOVED;
    }
    return progress;
}

void cpu_executor_start(struct cpu_executor *executor, const struct work *works, uint32_t count)
{
    executor->queue_count = 0;
    for (uint32_t first = 0; first < count; first = works[first].queue_end) {
        struct queue *queue = &executor->queues[executor->queue_count++];
        queue->next = works + first;
        queue->end = works + works[first].queue_end;
        queue->running = false;
    }
}

enum cpu_progress cpu_executor_step(struct cpu_executor *executor)
{
    struct status_page *status = executor->environment.status;
    uint64_t failure = __atomic_load_n(&status->error, __ATOMIC_ACQUIRE);
    enum cpu_progress progress = failure ? executor_fail(executor, failure) : CPU_STUCK;
    bool unfinished = false;

    executor->departed = __atomic_load_n(&status->departed, __ATOMIC_ACQUIRE);
    for (uint32_t index = 0; index < executor->queue_count; index++) {
        struct queue *queue = &executor->queues[index];
        enum cpu_progress advanced = queue_advance(executor, queue);
        if (advanced != CPU_STUCK)
            progress = advanced;
        unfinished |= queue->next < queue->end;
    }
    peers_wake(executor);
    return unfinished || progress == CPU_FAILED ? progress : CPU_DONE;
}

static void executor_show_wait(const struct cpu_executor *executor)
{
    for (const struct queue *queue = executor->queues; queue < executor->queues + executor->queue_count;
         queue++)
        if (queue->running)
            status_show_wait(&queue->task, queue->waiting_for, executor->environment.status);
}

enum cpu_progress cpu_executor_doze(struct cpu_executor *executor, long nanoseconds)
{
    uint32_t *doorbell = doorbell_of(executor, executor->environment.rank);
    volatile struct status_page *status = executor->environment.status;

    __atomic_store_n(doorbell, 1, __ATOMIC_RELAXED);
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    enum cpu_progress progress = cpu_executor_step(executor);
    if (progress == CPU_STUCK) {
        executor_show_wait(executor);
        syscall(SYS_futex, doorbell, FUTEX_WAIT, 1, &(struct timespec){.tv_nsec = nanoseconds}, NULL, 0);
        status->waiting.kind = OPERATION_NONE;
    }
    __atomic_store_n(doorbell, 0, __ATOMIC_RELAXED);
    return progress;
}

void cpu_executor_wake(struct cpu_executor *executor)
{
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    doorbell_ring(doorbell_of(executor, executor->environment.rank));
}
