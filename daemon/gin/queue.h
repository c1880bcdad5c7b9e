/* The daemon's side of a queue. queue.c takes descriptors, flights.c moves bytes, detour.c does the rest. */
#pragma once

#include "daemon/gin/mesh.h"

enum { QUEUE_FLIGHTS = 256 };

/* What an operation names. Whoever keeps one holds a reference to each. */
struct operands {
    struct memory *near;
    struct remote *far, *signal;
};

/* Bytes that the transport can move as they are, and then perhaps the descriptor's signal. */
struct move {
    struct operands named; /* borrowed from the queue */
    uint64_t near_offset, far_offset, left;
    bool ends_ticket;
};

/* A transfer, or just a place in the order of completion. */
struct flight {
    struct transfer transfer;
    struct link *link;
    struct operands named;
    enum { FLIGHT_FLYING, FLIGHT_DONE, FLIGHT_LOST } state;
    bool ends_ticket;
    bool expendable; /* see peer_fate() */
    uint64_t *word;  /* of a flush, to which `transfer.signal_add` goes on completion */
};

/* An errand, as the queue that runs it knows it. */
struct claim {
    struct link *link;
    uint64_t id; /* 0 if there is none */
    enum { CLAIM_DONE, CLAIM_ASKED, CLAIM_FAILED } state;
    uint32_t slot;
};

struct detour {
    unsigned stage;
    uint64_t moved, chunk;
    struct claim near, far;
    struct remote *bounce;
};

struct queue {
    TAILQ_ENTRY(queue) entry;
    struct endpoint *endpoint;
    struct queue_page *page; /* NULL once closed: it then stays until its flights have ended */
    uint32_t number;
    bool polled;
    uint64_t taken, completed;
    bool orphaned; /* its rank has left */
    uint64_t last; /* then: no later ticket can have been written by that time */

    /* A failure is shown once the descriptors before it have completed. */
    int failure;
    uint64_t blame;
    bool stopped;

    /* The latest descriptor, until all of it is in flight. */
    enum { QUEUE_EMPTY, QUEUE_RESOLVING, QUEUE_MOVING, QUEUE_DETOURING } phase;
    struct descriptor descriptor;
    struct link *link;
    struct operands named;
    struct move move;
    struct detour detour;

    /* What it waited for at the last silence_check(), and for how long nothing has come. */
    struct {
        const struct link *link;
        uint32_t first;
        int64_t ms, extended_ms;
    } silence;

    uint64_t put_bytes, get_bytes, local_bytes, signals;
    uint64_t allowance; /* of bytes, for this turn */
    uint64_t flying_bytes;
    uint32_t flying_reads;
    uint32_t first, end; /* of `flights`, modulo their number */
    struct flight flights[QUEUE_FLIGHTS];
};

static inline bool queue_is_grounded(const struct queue *queue)
{
    return queue->first == queue->end;
}

/* queue.c */

/* Takes over the mapping. */
void queue_new(struct endpoint *endpoint, uint32_t number, struct queue_page *page, bool polled);
struct queue *queue_find(const struct endpoint *endpoint, uint32_t number);

/* Closed ones that are still there count too. */
size_t queues_count(const struct endpoint *endpoint);
bool queues_are_open(const struct endpoint *endpoint);
void queue_close(struct queue *queue);

/*
 * For a rank that leaves. The queue closes once it is empty, or has come to a descriptor that needs the rank.
 * If its process `lives`, that includes any on the application's memory.
 */
void queue_orphan(struct queue *queue, bool lives);

/* For the mesh's end, once its links are broken. */
void queue_free(struct queue *queue);

/* `error` is an errno value. Only the first failure counts. */
void queue_fail(struct queue *queue, int error, uint64_t blame);

enum pace queues_turn(struct mesh *mesh);
enum pace queues_doze(struct mesh *mesh, bool dozing);

enum fate { FATE_GO, FATE_WAIT, FATE_DROP, FATE_FAIL };

/* What becomes of work for a rank, given its state and its link's. A failure is the queue's. */
enum fate peer_fate(struct queue *queue, const struct link *link, uint32_t rank, bool reads, bool expendable);

/* flights.c. Those that return bool say whether they did anything, unless noted. */

void operands_hold(const struct operands *operands);
void operands_drop(struct operands *operands);

/* Adds a flight that moves nothing and ends the ticket. Returns NULL if there is no room. */
struct flight *flight_mark(struct queue *queue);

/* Posts the next transfer of `queue->move`, if there is room. */
bool move_advance(struct queue *queue);
bool move_is_posted(const struct move *move);

bool flights_retire(struct queue *queue);
void queues_note_break(struct link *link);

/* Whether the link has yet to finish a put from the buffers of the rank's application, or a get into them. */
bool queues_expose(const struct link *link, uint32_t rank);

/* detour.c */

/* Takes a step, with nothing in flight. Sets *finished after the last. */
bool detour_advance(struct queue *queue, bool *finished);

/* Whether only the signal is left. */
bool detour_has_moved(const struct detour *detour);
void detour_clear(struct detour *detour);
const char *detour_hear(struct link *link, const Ferry__Outcome *outcome);

/* The library's own messages to a rank that is gone are dropped: it finds out by waiting for that rank. */
static inline bool descriptor_is_expendable(const struct descriptor *descriptor)
{
    return (descriptor->remote_key <= KEY_ARENA || descriptor->remote_key == KEY_POOL) &&
           descriptor->signal_key <= KEY_ARENA;
}
