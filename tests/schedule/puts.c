/*
 * A model of the daemons. They set the signals after random delays, in order only for each pair of ranks. A
 * put's data move when its signal is consumed, but with no more knowledge than its sender had. Those of a
 * caller's buffer are taken earlier, as the put completes.
 */
#include <string.h>

#include "tests/schedule/model.h"

struct flight {
    const struct job *job;
    struct flight *next;
    struct wqe wqe;
    uint64_t ticket;
    const uint32_t *clock; /* of the rail, when it was posted */
    struct place source;
};

/* Returns the place of its data, if that is the pool or a caller's buffer. */
static struct place put_check(const struct job *job, const struct wqe *put)
{
    struct rank *from = job->rank, *to = &running->ranks[put->peer];
    const struct channel *channel = job->channel;

    if (put->op > WQE_PUT_VALUE || put->signal_key != KEY_ARENA || put->peer >= running->setup.ranks ||
        to->node == from->node || to->member != from->member)
        REJECT(FAULT_BOUNDS, "it posts something other than a put along its rail");
    if (put->signal_offset - network_mailbox(job->cpu.task.channel) >= sizeof(struct channel_mailbox))
        REJECT(FAULT_BOUNDS, "it signals outside its channel's mailbox");
    if (put->remote_key == KEY_ARENA || !put->size)
        return (struct place){0};
    if (put->remote_key == KEY_POOL)
        place_in_pool(job, to, put->remote_offset, put->size);
    else if (!signatures_match(&job->part->work.signature, &job->part->team[put->peer].work.signature))
        REJECT(FAULT_UNNOTICED, "it puts into a buffer of a rank that makes another call");

    struct place source = place_of_key(job, put->local_key, put->local_offset, put->size);
    struct access access = {{job->strand, from->member, channel->data[from->member], ++running->moves},
                            channel->data,
                            channel->data};
    if (source.kind == PLACE_BUFFER)
        memory_read(source.memory, &access, source.address, put->size);
    return source;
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
        *end = checker_allocate(sizeof(**end));
        **end = (struct flight){job, NULL, *put, rank->tickets, clock, put_check(job, put)};
        rank->sent += put->size;
        rank->messages++;
    }
}

static void bytes_copy(struct place to, const struct access *access, struct place from, uint64_t bytes)
{
    for (uint64_t done = 0, run; done < bytes; done += run) {
        run = bytes - done;
        struct value value = memory_look(from.memory, from.address + done, &run);
        memory_write(to.memory, access, to.address + done, run, value, 0);
    }
}

static void flight_take_data(struct flight *flight)
{
    struct place copy = {checker_allocate(sizeof(struct memory)), flight->source.address, PLACE_BUFFER};

    if (flight->job->state == JOB_DONE)
        REJECT(FAULT_RACE, "it ends while the network may be reading its buffer");
    memory_init(copy.memory, &running->pool, &running->verdict);
    bytes_copy(copy, &(struct access){0}, flight->source, flight->wqe.size);
    flight->source = copy;
    running->outcome.sent_direct += flight->wqe.size;
}

static void flight_signal(struct flight *flight)
{
    const struct wqe *put = &flight->wqe;
    const struct rank *to = &running->ranks[put->peer];
    struct landing *landing = &to->landings[put->signal_offset / 8];
    uint64_t *word = (uint64_t *)(to->port.arena + put->signal_offset);

    running->current = (struct job *)flight->job;
    if (flight->source.memory && flight->source.kind == PLACE_BUFFER)
        flight_take_data(flight);
    if (put->op == WQE_PUT_VALUE)
        memcpy(to->port.arena + put->remote_offset, &put->local_offset, put->size);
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

/* A caller's buffer has the node's clocks. Of the receiver's own time, the put knows what its sender did. */
static void flight_write(const struct job *job, const struct flight *flight, struct access access)
{
    const struct wqe *put = &flight->wqe;
    const struct rank *rank = job->rank;
    struct place target = place_of_key(job, put->remote_key, put->remote_offset, put->size);
    uint32_t clock[MAX_LOCAL_RANKS];

    if (flight->source.kind == PLACE_POOL)
        memory_read(flight->source.memory, &access, flight->source.address, put->size);
    if (target.kind == PLACE_BUFFER) {
        memcpy(clock, job->channel->data, job->cpu.task.size * sizeof(*clock));
        clock[rank->member] = flight->clock[rank->node];
        if (job->began > clock[rank->member] || put->remote_key != part_key(job->part, SIDE_OUT))
            REJECT(FAULT_RACE, "a put lands in a buffer that it has not granted");
        access.stamp.actor = rank->member;
        access.writes = access.reads = clock;
        running->outcome.received_direct += put->size;
    }
    bytes_copy(target, &access, flight->source, put->size);
}

void job_receive(const struct job *job, const uint64_t *signal)
{
    struct rank *rank = job->rank;
    size_t offset = (uintptr_t)signal - (uintptr_t)rank->port.arena;

    if (offset >= network_mailbox(rank->port.layout.channels))
        return;
    struct landing *landing = &rank->landings[offset / 8];
    const struct flight *flight = landing->flight;

    landing->cleared = job->channel->rail[rank->node] + 1;
    if (flight->source.memory)
        flight_write(job, flight,
                     (struct access){{job->strand, rank->node, landing->cleared, ++running->moves},
                                     flight->clock,
                                     flight->clock});
    clock_join(job->channel->rail, flight->clock, running->nodes);
}
