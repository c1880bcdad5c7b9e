/*
 * A model of the daemons. They set the signals after random delays, in order only for each pair of ranks. A
 * put's data move when its signal is consumed, but with no more knowledge than its sender had.
 */
#include <string.h>

#include "tests/schedule/model.h"

struct flight {
    const struct job *job;
    struct flight *next;
    struct wqe wqe;
    uint64_t ticket;
    const uint32_t *clock; /* of the rail, when it was posted */
};

static void put_check(const struct job *job, const struct wqe *put)
{
    struct rank *from = job->rank, *to = &running->ranks[put->peer];

    if (put->op != WQE_PUT || put->signal_key != KEY_ARENA || put->peer >= running->setup.ranks ||
        to->node == from->node || to->member != from->member)
        REJECT(FAULT_BOUNDS, "it posts something other than a put along its rail");
    if (put->signal_offset - network_mailbox(job->cpu.task.channel) >= sizeof(struct channel_mailbox))
        REJECT(FAULT_BOUNDS, "it signals outside its channel's mailbox");
    if (put->local_key == KEY_POOL) {
        place_in_pool(job, from, put->local_offset, put->size);
        place_in_pool(job, to, put->remote_offset, put->size);
    }
}

void job_take_puts(const struct job *job)
{
    struct rank *rank = job->rank;
    struct flight **end = &rank->flights;
    size_t clock_bytes = running->nodes * sizeof(uint32_t);

    if (rank->tickets == rank->port_counters.tickets)
        return;
    job_tick(job);
    const uint32_t *clock = memcpy(checker_allocate(clock_bytes), job->channel->rail, clock_bytes);
    while (*end)
        end = &(*end)->next;
    for (; rank->tickets < rank->port_counters.tickets; rank->tickets++, end = &(*end)->next) {
        const struct wqe *put = &rank->port.queue->slots[rank->tickets % QUEUE_SLOTS];
        if (put->stamp != QUEUE_STAMP(rank->tickets) ||
            rank->tickets - rank->port.queue->completed >= QUEUE_SLOTS)
            REJECT(FAULT_BOUNDS, "it misuses the queue");
        put_check(job, put);
        *end = checker_allocate(sizeof(**end));
        **end = (struct flight){job, NULL, *put, rank->tickets, clock};
        rank->sent += put->size;
        rank->messages++;
    }
}

static void flight_signal(const struct flight *flight)
{
    const struct wqe *put = &flight->wqe;
    const struct rank *to = &running->ranks[put->peer];
    struct landing *landing = &to->landings[put->signal_offset / 8];
    uint64_t *word = (uint64_t *)(to->port.arena + put->signal_offset);

    running->current = (struct job *)flight->job;
    if (put->local_key == KEY_ARENA)
        memcpy(to->port.arena + put->remote_offset, flight->job->rank->port.arena + put->local_offset,
               put->size);
    else if (*word || landing->cleared > flight->clock[to->node])
        REJECT(FAULT_RACE, "it sets a signal that rank %u may not have cleared", put->peer);
    landing->flight = flight;
    *word = put->signal_add;
}

bool daemon_deliver(struct rank *rank)
{
    const struct flight *chosen = rank->flights;
    struct flight **link = &rank->flights;

    if (!chosen)
        return false;
    for (uint64_t left = random_below(&running->random, 8); left > 0 && chosen->next; left--)
        chosen = chosen->next;
    while ((*link)->wqe.peer != chosen->wqe.peer)
        link = &(*link)->next;
    flight_signal(*link);
    *link = (*link)->next;
    rank->port.queue->completed = rank->flights ? rank->flights->ticket : rank->tickets;
    return true;
}

void job_receive(const struct job *job, const uint64_t *signal)
{
    struct rank *rank = job->rank;
    size_t offset = (uintptr_t)signal - (uintptr_t)rank->port.arena;

    if (offset >= network_mailbox(rank->port.layout.channels))
        return;
    struct landing *landing = &rank->landings[offset / 8];
    const struct flight *flight = landing->flight;
    const struct wqe *put = &flight->wqe;
    uint64_t from = POOL_ADDRESS(flight->job->rank->index) + put->local_offset;

    landing->cleared = job->channel->rail[rank->node] + 1;
    struct access access = {
        {job->strand, rank->node, landing->cleared, ++running->moves}, flight->clock, flight->clock};
    if (put->size)
        memory_read(&flight->job->rank->pool, &access, from, put->size);
    for (uint64_t done = 0, run; done < put->size; done += run) {
        run = put->size - done;
        struct value value = memory_look(&flight->job->rank->pool, from + done, &run);
        memory_write(&rank->pool, &access, POOL_ADDRESS(rank->index) + put->remote_offset + done, run, value,
                     0);
    }
    clock_join(job->channel->rail, flight->clock, running->nodes);
}
