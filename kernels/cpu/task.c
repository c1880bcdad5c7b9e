/* Takes a task through its schedule. It meets its team through shared memory and a futex. */
#include "kernels/cpu/task.h"

#include <linux/futex.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "ipc/monotonic.h"
#include "ipc/status_departure.h"
#include "kernels/cpu/move.h"
#include "kernels/net/message.h"

enum { CACHE_LINE = 64 };

/* The functions that make and check a word of a header are cheap only where its index is a constant. */
#define INLINE_CALLS __attribute__((flatten))

#define EACH_MEMBER(member, members)                                                                         \
    for (uint64_t left = (members), (member); left && ((member) = (uint64_t)__builtin_ctzll(left), true);    \
         left &= left - 1)

void doorbell_ring(uint32_t *doorbell)
{
    if (__atomic_load_n(doorbell, __ATOMIC_RELAXED) && __atomic_exchange_n(doorbell, 0, __ATOMIC_RELAXED))
        syscall(SYS_futex, doorbell, FUTEX_WAKE, 1, NULL, NULL, 0);
}

/* The fence pairs with that in cpu_executor_doze(): either the sleeper sees the news, or this sees the
 * sleeper. */
void cpu_rank_wake_peers(struct cpu_rank *rank)
{
    if (!rank->to_wake)
        return;
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    EACH_MEMBER (peer, rank->to_wake)
        doorbell_ring(doorbell_of(rank, (uint32_t)peer));
    rank->to_wake = 0;
}

static void team_wake_later(struct cpu_rank *rank, const struct task *task)
{
    if (task->size > 1)
        rank->to_wake |=
            task->family == FAMILY_COLLECTIVE ? task_peers(task) : 1ull << task->work.signature.root;
}

static void team_send(struct cpu_rank *rank, const struct cpu_task *self, uint64_t peers,
                      enum mailbox_word index, uint64_t word)
{
    EACH_MEMBER (member, peers)
        word_store(mailbox_to(&self->view, (uint32_t)member) + index, word);
    team_wake_later(rank, &self->task);
}

static uint64_t *own_mailbox(const struct cpu_task *self)
{
    return self->mailboxes + (size_t)self->task.me * MAILBOX_WORDS;
}

static void ll_prefetch(const struct cpu_task *self, uint32_t writer)
{
    const char *buffer = ll_buffer(&self->view, writer, self->task.me);

    __builtin_prefetch(buffer);
    if (self->task.length * LL_EXPANSION > CACHE_LINE)
        __builtin_prefetch(buffer + CACHE_LINE);
}

/* Words are read backwards, so that the header before a signal, and a failure after it, are seen too. */
static INLINE_CALLS uint32_t team_poll(struct cpu_task *self, uint64_t operation, uint64_t peers)
{
    const uint64_t *own = own_mailbox(self);
    bool may_differ = self->task.work.may_differ;
    uint32_t flags = 0;

    EACH_MEMBER (member, peers) {
        const uint64_t *mailbox = mailbox_at(&self->view, (uint32_t)member, operation);
        uint64_t *copy = self->mailboxes + member * MAILBOX_WORDS;
        uint32_t found = 0;
#pragma GCC unroll 8
        for (uint32_t back = 1; back <= MAILBOX_WORDS; back++) {
            uint32_t index = back <= HEADER_WORDS ? HEADER_WORDS - back : WORD_FAILURE;
            copy[index] = poll_load(mailbox + index);
            found |= header_check(index, own[index], copy[index], may_differ);
        }
        if (found & POLL_MISSING)
            self->waiting_for = task_rank_of(&self->task, (uint32_t)member);
        else if (self->view.schedule->is_ll && (self->view.schedule->sources >> member & 1))
            ll_prefetch(self, (uint32_t)member);
        flags |= found;
    }
    return flags;
}

static enum cpu_progress task_fail(struct cpu_rank *rank, uint64_t failure)
{
    status_set_error(rank->environment.status, failure);
    return CPU_FAILED;
}

/* Follows a poll of `peers` whose `flags` were not satisfied. */
static enum cpu_progress team_inspect(struct cpu_rank *rank, struct cpu_task *self, uint64_t peers,
                                      uint32_t flags)
{
    struct status_page *status = rank->environment.status;
    uint32_t culprit = 0;

    if ((flags & POLL_UNSATISFIED) == POLL_MISSING && !rank->departed)
        return CPU_STUCK;
    uint64_t failure = failure_find(&self->view, peers, status, rank->departed, &culprit);

    self->waiting_for = task_rank_of(&self->task, culprit);
    if (!failure)
        return CPU_STUCK;
    failure_describe_mismatch(&self->view, culprit, status);
    return task_fail(rank, failure);
}

/* Reads the team's words for a region, and counts the use if all have mapped it. */
static bool region_share(const struct cpu_rank *rank, const struct task *task, struct region_id region,
                         uint64_t *peer_words)
{
    uint64_t *row = rank->environment.regions + region_row(region, task->layout.ranks);

    EACH_MEMBER (member, task_peers(task)) {
        peer_words[member] =
            __atomic_load_n(row + 1 + task_rank_of(task, (uint32_t)member), __ATOMIC_ACQUIRE);
        if (!region_owns(region, peer_words[member]))
            return false;
    }
    if (task->channel == task->work.first_channel)
        __atomic_store_n(row, region_used(region, __atomic_load_n(row, __ATOMIC_RELAXED)), __ATOMIC_RELAXED);
    return true;
}

static INLINE_CALLS void own_header_make(struct cpu_task *self)
{
    uint64_t *restrict header = own_mailbox(self);

#pragma GCC unroll 8
    for (uint32_t index = 0; index < HEADER_WORDS; index++)
        header[index] = task_header_word(&self->view, &self->progress, index, 0);
}

/* Settles which buffers are zero-copy. */
static void header_send(struct cpu_rank *rank, struct cpu_task *self, uint32_t shareable)
{
    const struct task *task = &self->task;
    uint64_t peer_words[2][MAX_LOCAL_RANKS];

    for (uint32_t side = 0; shareable && side < 2; side++)
        if ((shareable & BUFFER_BIT(BUFFER_IN + side)) &&
            region_share(rank, task, task->work.regions[side], peer_words[side]))
            self->progress.zero_copy |= BUFFER_BIT(BUFFER_IN + side);
    uint32_t mapped = self->progress.zero_copy;
    self->offers_cma = self->offers_cma && !mapped && !self->progress.ahead;
    if (self->offers_cma)
        self->progress.zero_copy = BUFFER_BIT(BUFFER_IN);
    own_header_make(self);

    EACH_MEMBER (member, task_peers(task)) {
        uint64_t *mailbox = mailbox_to(&self->view, (uint32_t)member), header[HEADER_WORDS];
        memcpy(header, own_mailbox(self), sizeof header);
        header[WORD_IN] |= self->offers_cma ? CMA_ADDRESS : 0;
        for (uint32_t side = 0; mapped && side < 2; side++)
            if (mapped & BUFFER_BIT(BUFFER_IN + side))
                header[WORD_IN + side] =
                    task_header_word(&self->view, &self->progress, WORD_IN + side, peer_words[side][member]);
#pragma GCC unroll 8
        for (uint32_t index = 0; index < HEADER_WORDS; index++)
            word_store(mailbox + index, header[index]);
    }
    team_wake_later(rank, task);
}

void cpu_task_open(struct cpu_rank *rank, struct cpu_task *self, const struct work *work, uint32_t channel)
{
    const struct cpu_environment *environment = &rank->environment;
    struct task *task = &self->task;

    task->work = *work;
    task->layout = *environment->layout;
    self->counters = &rank->counters[work_counters(work, &task->layout, channel)];
    task->counters = *self->counters;
    task_place(task, work, task->layout.ranks, environment->rank, channel);
    task->scalar = work->scalar_is_address ? 0 : work->scalar;
    if (work->scalar_is_address)
        memcpy(&task->scalar, (const void *)work->scalar,
               element_bytes((enum element_type)work->signature.type));
    self->view = (struct task_view){task, work->schedule, environment->arenas, self->mailboxes,
                                    task->family == FAMILY_COLLECTIVE ? environment->port : NULL};
    self->progress = (struct progress){0};
    self->move = 0;
    self->cursor = (struct cma_cursor){0};
    self->offers_cma = false;
}

static enum cpu_progress messages_inspect(struct cpu_rank *rank, struct cpu_task *self)
{
    struct notice notice;

    if (!messages_are_lost(&self->view, &self->progress, rank->departed, &notice, &self->waiting_for))
        return CPU_STUCK;
    notice_record(&notice, self->view.port);
    return CPU_FAILED;
}

/* Consumes the replies that the channel's last operation deferred, if all have come. */
static bool owed_take(struct cpu_task *self)
{
    for (uint32_t index = 0; index < OWED_WORDS; index++)
        if (owed_word(&self->view, index) &&
            poll_load(owed_word(&self->view, index)) != self->task.counters.owed)
            return false;
    for (uint32_t index = 0; index < OWED_WORDS; index++)
        if (owed_word(&self->view, index))
            port_consume(owed_word(&self->view, index));
    self->task.counters.owed = 0;
    return true;
}

/* Checks the oldest operations that ran ahead, as far as their peers have come. */
static enum cpu_progress backlog_check(struct cpu_rank *rank, struct cpu_task *self)
{
    struct task *task = &self->task;

    for (; task->counters.backlog; task->counters.backlog--, self->progress.phase = TASK_NEW) {
        uint64_t operation = admission_operation(task);
        memcpy(own_mailbox(self), mailbox_at(&self->view, task->me, operation), MAILBOX_BYTES);
        uint32_t flags = team_poll(self, operation, task_peers(task));
        if (flags & POLL_UNSATISFIED)
            return self->view.port ? messages_inspect(rank, self)
                                   : team_inspect(rank, self, task_peers(task), flags);
    }
    return CPU_DONE;
}

static bool readers_are_late(struct cpu_rank *rank, struct cpu_task *self)
{
    uint32_t now = (uint32_t)(monotonic_ns() / 1000), wait = self->task.work.wait_us;

    if (self->progress.phase == TASK_NEW)
        self->progress.since = now;
    self->progress.phase = TASK_ADMITTING;
    if (now - self->progress.since >= wait)
        return true;
    rank->wake_within_ns =
        (uint32_t)least(rank->wake_within_ns, 1000ull * (wait - (now - self->progress.since)));
    return false;
}

/* Returns whether a task that may run ahead can start, ahead or not. */
static bool sender_admit(struct cpu_rank *rank, struct cpu_task *self)
{
    const struct task *task = &self->task;
    struct send_buffer_part *part = &rank->send_buffer[send_buffer_part_of(task)];
    uint64_t failed = __atomic_load_n(&rank->environment.status->failed, __ATOMIC_RELAXED);

    if (!work_readers_are_present(&task->work, self->view.schedule, rank->departed | failed))
        return !task->counters.backlog;
    bool fits = !task->counters.backlog && task_fits_staging(&self->view);
    if (!task->counters.backlog && (!fits || self->offers_cma)) {
        own_header_make(self);
        if (!(team_poll(self, task->counters.operations, admission_peers(&self->view)) & POLL_MISSING))
            return true;
    }
    if ((!fits || self->offers_cma) && !readers_are_late(rank, self))
        return false;
    self->progress.ahead = fits;
    if (fits)
        return true;
    EACH_MEMBER (page, part->used)
        send_buffer_reclaim(&self->view, part, (uint32_t)page);
    self->progress.buffered = send_buffer_take(&self->view, part);
    self->progress.ahead = self->progress.buffered != 0;
    return self->progress.ahead || !task->counters.backlog;
}

static enum cpu_progress task_admit(struct cpu_rank *rank, struct cpu_task *self)
{
    if (self->task.counters.owed && !owed_take(self))
        return messages_inspect(rank, self);
    if (backlog_check(rank, self) == CPU_FAILED)
        return CPU_FAILED;
    if (self->task.work.wait_us && !self->view.port ? !sender_admit(rank, self)
                                                    : self->task.counters.backlog != 0)
        return CPU_STUCK;
    if (self->task.work.wait_us && self->view.port) {
        self->progress.ahead = true;
        own_header_make(self);
    }
    progress_start(&self->progress, &self->task);
    if (!self->progress.ahead)
        header_send(rank, self, header_shareable(&self->view));
    return CPU_MOVED;
}

static void task_release_ahead(struct cpu_rank *rank, struct cpu_task *self)
{
    const struct task *task = &self->task;
    uint64_t *copy = mailbox_at(&self->view, task->me, task->counters.operations);

    header_send(rank, self, 0);
    memcpy(copy, own_mailbox(self), MAILBOX_BYTES);
    copy[WORD_SIGNAL] =
        backlog_signal(self->view.schedule, task->counters.operations, self->progress.buffered);
}

static enum cpu_progress task_end(struct cpu_rank *rank, struct cpu_task *self)
{
    const struct task *task = &self->task;
    uint64_t *zero_copy = &rank->environment.status->zero_copy;

    if (ll_wipe_due(task->counters.operations)) {
        EACH_MEMBER (member, task_peers(task))
            cpu_wipe(ll_buffer(&self->view, (uint32_t)member, task->me),
                     ll_wipe_bytes(task, (uint32_t)member));
    }
    if (self->progress.ahead)
        task_release_ahead(rank, self);
    if (self->progress.zero_copy && !self->offers_cma && task->channel == task->work.first_channel)
        __atomic_store_n(zero_copy, __atomic_load_n(zero_copy, __ATOMIC_RELAXED) + 1, __ATOMIC_RELEASE);
    *self->counters = progress_counters(&self->view, &self->progress);
    if (self->view.port && task->work.defers)
        replies_defer(&self->view, self->counters);
    return CPU_DONE;
}

/* A member that gave up after its header sends no more data, and may be long in leaving. */
static enum cpu_progress source_inspect(struct cpu_rank *rank, struct cpu_task *self, uint32_t member)
{
    uint64_t failure =
        word_load(mailbox_at(&self->view, member, self->task.counters.operations) + WORD_FAILURE);

    self->waiting_for = task_rank_of(&self->task, member);
    if (!failure && (rank->departed >> self->waiting_for & 1))
        failure = failure_of_departure(rank->environment.status, self->waiting_for);
    return failure ? task_fail(rank, failure) : CPU_STUCK;
}

static enum cpu_progress task_move(struct cpu_rank *rank, struct cpu_task *self)
{
    const struct task_view *view = &self->view;
    struct progress *progress = &self->progress;

    for (uint32_t missing; self->move < view->schedule->move_count; self->move++) {
        const struct move *move = schedule_moves(view->schedule) + self->move;
        if (!lag_is_active(view, progress, progress->iteration, move->lag))
            continue;
        if (self->task.length >= LONG_MOVE_BYTES)
            cpu_rank_wake_peers(rank);
        if ((progress->flags & POLL_IN_PLACE) &&
            !cma_read(&rank->cma, view, progress, move, &self->cursor, &missing)) {
            rank->to_wake |= 1ull << task_rank_of(&self->task, missing);
            return source_inspect(rank, self, missing);
        }
        if (!cpu_move(view, progress, move, rank->scratch, &missing))
            return source_inspect(rank, self, missing);
        if (view->schedule->is_ll && move->stages)
            team_wake_later(rank, &self->task);
    }
    self->move = 0;

    bool signals = !progress->ahead && progress_reach_barrier(view, progress);
    if (!signals && progress_is_last(view, progress))
        return task_end(rank, self);
    if (signals) {
        uint64_t *signal = own_mailbox(self) + WORD_SIGNAL;
        *signal = signal_word(self->task.counters.operations, progress_barrier(view, progress));
        team_send(rank, self, progress_peers(view, progress), WORD_SIGNAL, *signal);
    }
    if (view->port)
        progress->phase = TASK_POSTING;
    else if (signals || (!progress->flags && !progress->ahead))
        progress->phase = TASK_WAITING;
    else
        progress_advance(view, progress, 0);
    return CPU_MOVED;
}

static bool sources_are_intact(const struct cpu_task *self)
{
    uint64_t failures = 0;

    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    EACH_MEMBER (member, self->progress.flags & POLL_IN_PLACE ? task_peers(&self->task) : 0)
        failures |= word_load(mailbox_at(&self->view, (uint32_t)member, self->task.counters.operations) +
                              WORD_FAILURE);
    return !failures;
}

static enum cpu_progress task_post(struct cpu_rank *rank, struct cpu_task *self)
{
    const struct task_view *view = &self->view;
    struct message_range range = messages_active(view, &self->progress);
    uint64_t ticket = 0;

    if (range.count && (!sources_are_intact(self) || !port_reserve(view->port, range.count, &ticket))) {
        team_poll(self, self->task.counters.operations, task_peers(&self->task));
        return messages_inspect(rank, self);
    }
    for (uint32_t index = 0; index < range.count; index++)
        message_post(view, &self->progress, schedule_messages(view->schedule) + range.first + index,
                     ticket + index);
    self->until = messages_until(view, ticket, range);
    self->progress.phase = TASK_WAITING;
    return CPU_MOVED;
}

/* Consumes the iteration's replies, if all have come. */
static bool replies_take(const struct task_view *view, const struct progress *progress)
{
    struct message_range range = messages_active(view, progress);
    const struct message *messages = schedule_messages(view->schedule) + range.first;

    for (uint32_t index = 0; index < range.count; index++)
        if (poll_load(message_reply(view, progress, messages + index)) != message_signal(view))
            return false;
    for (uint32_t index = 0; index < range.count; index++)
        port_consume(message_reply(view, progress, messages + index));
    return true;
}

static enum cpu_progress task_wait(struct cpu_rank *rank, struct cpu_task *self)
{
    const struct task_view *view = &self->view;
    struct progress *progress = &self->progress;
    uint64_t peers = progress->ahead ? 0 : progress_peers(view, progress);
    uint32_t flags = team_poll(self, self->task.counters.operations, peers);

    if (view->port &&
        ((flags & POLL_UNSATISFIED) || (self->until && !port_has_completed(view->port, self->until)) ||
         (!self->task.work.defers && !replies_take(view, progress))))
        return messages_inspect(rank, self);
    if (flags & POLL_UNSATISFIED)
        return team_inspect(rank, self, peers, flags);
    if (progress_barrier(view, progress) == BARRIER_DONE)
        return task_end(rank, self);
    if (self->task.work.may_differ)
        transfer_shorten(&self->task, self->mailboxes);
    progress_advance(view, progress, flags);
    return CPU_MOVED;
}

enum cpu_progress cpu_task_step(struct cpu_rank *rank, struct cpu_task *self)
{
    if (self->offers_cma && self->progress.zero_copy && cma_serve(&self->view)) {
        team_wake_later(rank, &self->task);
        return CPU_MOVED;
    }
    switch (self->progress.phase) {
    case TASK_MOVING:
        return task_move(rank, self);
    case TASK_POSTING:
        return task_post(rank, self);
    case TASK_WAITING:
        return task_wait(rank, self);
    default:
        return task_admit(rank, self);
    }
}

/* With a backlog, the mailbox of this operation is free all the same, and a peer may have come to it. */
void cpu_task_give_up(struct cpu_rank *rank, struct cpu_task *self)
{
    uint64_t failure = word_load(&rank->environment.status->error);
    struct notice notice = {0};

    if (self->view.port) {
        notice_of_status(&notice, self->view.port, failure);
        messages_give_up(&self->view, &notice);
    }
    team_send(rank, self, self->view.port ? 0 : task_peers(&self->task), WORD_FAILURE, failure);
}
