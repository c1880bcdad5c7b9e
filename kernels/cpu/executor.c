/* Interleaves the queues of one rank. */
#include "kernels/cpu/executor.h"

#include <linux/futex.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "ipc/monotonic.h"
#include "ipc/status_departure.h"
#include "kernels/cpu/move.h"
#include "kernels/cpu/network.h"
#include "kernels/cpu/team.h"
#include "kernels/failure.h"

/* Waking takes a fence, which waits for every store to a peer. It is put off past moves shorter than this. */
enum { LONG_MOVE_BYTES = 8192 };

struct cpu_executor *cpu_executor_new(const struct cpu_environment *environment)
{
    const struct arena_layout *layout = environment->layout;
    size_t inbox_bytes = layout->collective.inbox_bytes + layout->pair.inbox_bytes;
    struct cpu_executor *executor =
        calloc(1, sizeof(*executor) + (1 + 2 * layout->ranks) * sizeof(struct queue));

    if (!executor)
        return NULL;
    executor->environment = *environment;
    environment->status->clock_khz = 1000000;
    executor->channels = calloc(arena_channel_count(layout), sizeof(struct channel_state));
    executor->scratch = malloc(1 + layout->ranks * inbox_bytes / PACKET_EXPANSION);
    executor->network = environment->port ? cpu_network_new(environment) : NULL;
    if (!executor->channels || !executor->scratch || (environment->port && !executor->network)) {
        cpu_executor_free(executor);
        return NULL;
    }
    return executor;
}

void cpu_executor_free(struct cpu_executor *executor)
{
    if (!executor)
        return;
    cpu_network_free(executor->network);
    free(executor->channels);
    free(executor->scratch);
    free(executor);
}

static void inboxes_wipe(const struct queue *queue)
{
    const struct task *task = &queue->task;

    for (uint32_t member = 0; member < task->size; member++)
        memset(queue->view.arenas[task->rank] + packet_inbox(task, member), 0,
               packet_wipe_bytes(task, member));
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

/* A peer may be waiting for a task that has not begun, too. */
static enum cpu_progress executor_fail(struct cpu_executor *executor, uint64_t failure)
{
    status_set_error(executor->environment.status, failure);
    for (struct queue *queue = executor->queues; queue < executor->queues + executor->queue_count; queue++) {
        if (queue->next == queue->end)
            continue;
        if (!queue->running)
            task_begin(executor, queue);
        team_tell(executor, queue, WORD_FAILURE, failure);
    }
    if (executor->network)
        cpu_network_give_up(executor);
    executor->queue_count = 0;
    return CPU_FAILED;
}

static enum cpu_progress step_wait(struct cpu_executor *executor, struct queue *queue)
{
    struct status_page *status = executor->environment.status;
    uint32_t news = mailboxes_read(queue);

    if (!(news & (NEWS_MISSING | NEWS_MISMATCH | NEWS_GAVE_UP))) {
        if (queue->task.work.may_differ && !queue->cursor.news &&
            transfer_shorten(&queue->task, queue->mailboxes))
            cursor_restart(&queue->cursor);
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
            if (queue_is_blocked(executor, queue))
                break;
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
        if (packet_wipe_due(&queue->task))
            inboxes_wipe(queue);
        task_end(executor, queue);
        progress = CPU_MOVED;
    }
    return progress;
}

void cpu_executor_start(struct cpu_executor *executor, struct work *works, uint32_t count)
{
    executor->works = works;
    if (executor->network)
        count = cpu_network_start(executor, works, count);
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
    if (executor->network && progress != CPU_FAILED) {
        enum cpu_progress advanced = cpu_network_step(executor);
        if (advanced == CPU_FAILED)
            progress = executor_fail(executor, __atomic_load_n(&status->error, __ATOMIC_ACQUIRE));
        else if (advanced == CPU_MOVED)
            progress = CPU_MOVED;
        unfinished |= advanced != CPU_DONE;
    }
    peers_wake(executor);
    if (progress != CPU_STUCK || !unfinished)
        vigil_end(&executor->vigil, status);
    return unfinished || progress == CPU_FAILED ? progress : CPU_DONE;
}

static void executor_show_wait(struct cpu_executor *executor)
{
    uint64_t now = (uint64_t)monotonic_ns();

    for (const struct queue *queue = executor->queues; queue < executor->queues + executor->queue_count;
         queue++)
        if (queue->running)
            vigil_show_task(&executor->vigil, executor->environment.status, &queue->task,
                            task_rank_of(&queue->task, queue->waiting_for), now);
    if (executor->network)
        cpu_network_show_wait(executor, now);
}

enum cpu_progress cpu_executor_doze(struct cpu_executor *executor, long nanoseconds)
{
    uint32_t *doorbell = doorbell_of(executor, executor->environment.rank);

    __atomic_store_n(doorbell, 1, __ATOMIC_RELAXED);
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    enum cpu_progress progress = cpu_executor_step(executor);
    if (progress == CPU_STUCK) {
        executor_show_wait(executor);
        syscall(SYS_futex, doorbell, FUTEX_WAIT, 1, &(struct timespec){.tv_nsec = nanoseconds}, NULL, 0);
    }
    __atomic_store_n(doorbell, 0, __ATOMIC_RELAXED);
    return progress;
}

void cpu_executor_wake(struct cpu_executor *executor)
{
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    doorbell_ring(doorbell_of(executor, executor->environment.rank));
}
