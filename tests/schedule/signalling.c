/* Follows the headers and signals in the mailboxes, with the vector clocks that they carry. */
#include <string.h>

#include "tests/schedule/model.h"

/* A task's header, or one of its signals. */
struct event {
    const struct job *job;
    const struct event *earlier; /* of the same task */
    uint32_t barrier;            /* 0 for a header that comes without a fence */
    uint64_t readers;            /* a bit for each rank of the node to which it went */
    uint64_t checked;
    uint32_t clocks[]; /* `data`, and then `polled` */
};

struct mailbox_place {
    struct rank *owner;
    uint32_t index, word;
};

/* False for any other word. */
static bool mailbox_locate(const uint64_t *pointer, struct mailbox_place *place)
{
    size_t offset = (uintptr_t)pointer - (uintptr_t)running->shared;

    if (offset >= running->setup.ranks * running->spacing)
        return false;
    place->owner = &running->ranks[offset / running->spacing];
    offset = offset % running->spacing - ARENA_MAILBOXES;
    place->index = (uint32_t)(offset / MAILBOX_BYTES);
    place->word = offset % MAILBOX_BYTES / 8;

    const struct arena_layout *layout = &place->owner->planner.layout;
    return offset < (size_t)arena_channel_index(layout, FAMILY_COUNT, 0, 0) * layout->ring * MAILBOX_BYTES;
}

const struct hearing *job_hearing(const struct job *job, uint32_t member)
{
    const struct task *task = &job->cpu.task;
    return &job->rank->hearings[arena_channel_index(&task->layout, task->family, task->channel,
                                                    task_rank_of(task, member))];
}

static struct event *event_for(struct job *job, uint32_t barrier)
{
    size_t ranks = job->cpu.task.layout.ranks, bytes = ranks * sizeof(uint32_t);

    if (job->event && job->event->barrier == barrier)
        return (struct event *)job->event;
    struct event *event = checker_allocate(sizeof(*event) + 2 * bytes);
    *event =
        (struct event){job, job->event, barrier, .checked = job->ordinal - job->cpu.task.counters.backlog};
    job_tick(job);
    memcpy(event->clocks, job->channel->data, bytes);
    memcpy(event->clocks + ranks, job->channel->polled, bytes);
    job->has_finished_reading = barrier == BARRIER_DONE;
    job->event = event;
    return event;
}

static void header_check_room(const struct job *job, struct mailbox_place place, uint64_t old, uint64_t word)
{
    const struct task *task = &job->cpu.task;
    const struct event *last = place.owner->events[place.index];
    uint32_t member = task->family == FAMILY_COLLECTIVE ? place.owner->member : 1 - task->me;

    if (last && (last->job->strand != job->strand || last->job->rank != job->rank))
        REJECT(FAULT_RACE, "two channels share mailbox %u", place.index);
    if (last && last->job->ordinal >= job_hearing(job, member)->checked)
        REJECT(FAULT_RACE, "rank %u may yet read the last header", place.owner->index);
    if (!((old ^ word) >> HEADER_TAG_SHIFT))
        REJECT(FAULT_STALE_FLAG, "the mailbox has this header's tag already");
}

void hook_store(uint64_t *to, uint64_t word)
{
    struct job *job = running->current;
    struct mailbox_place place;

    if (!mailbox_locate(to, &place)) {
        if (!word)
            job_receive(job, to);
    } else if (place.word == WORD_COUNT) {
        header_check_room(job, place, *to, word);
    } else if (place.word == WORD_SIGNAL) {
        struct event *event = event_for(job, (uint32_t)word);
        event->readers |= 1ull << place.owner->member;
        place.owner->events[place.index] = event;
    }
    *to = word;
}

/* The last event in the mailbox whose signal word this is, or NULL. */
static const struct event *event_at(const uint64_t *from, struct hearing **hearing)
{
    struct mailbox_place place;

    if (!mailbox_locate(from, &place))
        return NULL;
    if (place.owner != running->current->rank)
        REJECT(FAULT_BOUNDS, "it polls a mailbox of rank %u", place.owner->index);
    *hearing = &place.owner->hearings[place.index / place.owner->planner.layout.ring];
    return place.owner->events[place.index];
}

static uint64_t greater(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

uint64_t hook_poll_to_reclaim(const uint64_t *from)
{
    struct hearing *hearing;
    const struct event *event = event_at(from, &hearing);

    if (event)
        hearing->finished =
            greater(hearing->finished, event->job->ordinal + (event->barrier == BARRIER_DONE));
    return *from;
}

uint64_t hook_poll(const uint64_t *from)
{
    struct job *job = running->current;
    uint64_t wanted = job->cpu.mailboxes[job->cpu.task.me * MAILBOX_WORDS + WORD_SIGNAL];
    bool is_reply =
        (uintptr_t)from - (uintptr_t)job->rank->port.arena < network_mailbox(job->rank->port.layout.channels);
    struct hearing *hearing;

    if (!is_reply && (uintptr_t)from % MAILBOX_BYTES != WORD_SIGNAL * 8)
        return *from;
    if (is_reply ? !*from : (*from ^ wanted) >> 32 || *from < wanted) {
        job->awaited = from;
        return job->found = *from;
    }
    const struct event *event = event_at(from, &hearing);
    if (!event)
        return *from;
    for (const struct event *other = event; other && other->barrier >= (uint32_t)wanted;
         other = other->earlier)
        event = other->readers >> job->rank->member & 1 ? other : event;
    if (hearing->latest == event)
        return *from;

    uint32_t ranks = job->cpu.task.layout.ranks;
    if (event->barrier)
        clock_join(job->channel->data, event->clocks, ranks);
    clock_join(job->channel->polled, event->clocks + ranks, ranks);
    hearing->latest = event;
    hearing->headers = greater(hearing->headers, event->job->ordinal + 1);
    hearing->checked = greater(hearing->checked, event->checked);
    return *from;
}

void job_check_end(const struct job *job)
{
    const struct task *task = &job->cpu.task;
    uint32_t backlog =
        job->rank->cpu.counters[work_counters(&task->work, &task->layout, task->channel)].backlog;

    if (job->part->must_fail && !job->cpu.progress.ahead && !job->part->may_finish)
        REJECT(FAULT_UNNOTICED, "it ends although the calls differ");
    if (job->is_spoilt)
        REJECT(FAULT_UNNOTICED, "it ends although a peer gave up while it used that peer's buffers");
    for (uint32_t member = 0; member < task->size; member++)
        if (member != task->me && job_hearing(job, member)->headers + backlog <= job->ordinal)
            REJECT(FAULT_UNNOTICED, "it will never read a header of member %u", member);
    for (uint32_t member = 0; member < task->layout.ranks; member++)
        if (job->borrowed[member] > job->channel->data[member])
            REJECT(FAULT_RACE, "it ends while local rank %u may be using its buffers", member);
    running->outcome.longest_backlog = (uint32_t)greater(running->outcome.longest_backlog, backlog);
}
