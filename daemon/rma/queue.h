/*
 * The daemon's side of a rank's work queue. queue.c takes and resolves WQEs, inflight.c posts and completes
 * their transfers, stripe.c spreads them over NICs, bounce_initiator.c runs those that need a rank's help,
 * and replay.c runs them again after a fault.
 */
#pragma once

#include "daemon/rma/exports.h"
#include "ipc/ledger.h"

enum { QUEUE_MAX_INFLIGHT = 256, STRIPE_BYTES = 256 << 10 };

/* The memory that an operation uses. Whoever stores these holds a reference to each. */
struct rma_operands {
    struct rma_memory *local;
    struct rma_import *remote, *signal;
};

/* Data that the transport can move directly, optionally followed by the WQE's signal. */
struct rma_move {
    struct rma_operands operands; /* the queue holds the references */
    uint64_t local_offset, remote_offset, left;
    bool ends_ticket;
    bool striped; /* its data may go on any NIC, and ahead of what is held */
};

/* The way that one transfer of a move takes. */
struct transfer_route {
    uint32_t spare; /* 0 for the rank's own NIC, or one more than the spare's index */
    enum way way;
    struct rma_path *path;
    const struct nic_ref *nic_ref;
    const struct rma_memory *local;
    const struct rma_import *remote, *signal;
};

/* A queue's unfinished operations, while it may have to hold some. They are counted anew in each poll. */
struct striping {
    uint64_t loads[1 + MAX_SPARES]; /* bytes, by route.spare */
    uint64_t busy_peers, blocked_peers, read_peers;
};

/* A posted transfer, or a marker that only takes a place in the order of completion. */
struct inflight_op {
    struct net_transfer transfer;
    struct rma_path *path; /* NULL in a marker */
    struct rma_operands operands;
    enum { INFLIGHT_PENDING, INFLIGHT_HELD, INFLIGHT_DONE, INFLIGHT_LOST } state;
    uint8_t spare; /* of its route */
    bool ends_ticket;
    bool droppable; /* see peer_action_for() */
    uint64_t *word; /* of a flush, which gets the transfer's signal on completion */
    int64_t posted; /* when, if it is timed; else 0 */
};

/* The initiator's view of a bounce request. It is protected by links_lock(). */
struct bounce_claim {
    struct rma_link *link;
    uint64_t id; /* 0 if there is none */
    enum { CLAIM_DONE, CLAIM_PENDING, CLAIM_FAILED } state;
    uint32_t slot;
};

struct bounce_path {
    unsigned stage;
    uint64_t moved, chunk;
    struct bounce_claim local, remote;
    struct rma_import *slots; /* the peer's bounce buffers */
};

/* The tickets that a queue takes a second time, because a link or the daemon was lost under them. */
struct replay {
    bool due;     /* the queue rewinds once nothing is in flight */
    uint64_t end; /* no ticket from here on has had any effect before */
    uint8_t known[QUEUE_SLOTS / 8], landed[QUEUE_SLOTS / 8]; /* by slot */

    /* The question to the current WQE's peer. It is protected by links_lock(). */
    struct mark_query {
        uint64_t id; /* 0 if there is none */
        const struct rma_link *link;
        uint32_t rank;
        int64_t answered; /* when, or 0 */
        Ferry__MarkReply__State state;
        uint64_t mark, signal_mark;
    } query;
};

struct rma_queue {
    TAILQ_ENTRY(rma_queue) entry, of_nic;
    struct rma_endpoint *endpoint;
    struct queue_page *page; /* NULL once closed; the queue is freed when nothing is in flight */
    uint32_t number;
    bool polled;
    uint64_t origin, taken, completed;
    uint64_t gets_end, puts_end; /* one more than the ticket of the last of each that was taken */
    bool orphaned;               /* its rank has left */
    uint64_t last;               /* if orphaned: the rank cannot have written this ticket or a later one */

    /* A failure is published once the WQEs before it have completed. */
    int failure;
    uint64_t error_cause;
    bool stopped;

    /* The current WQE, until all of it has been posted. */
    enum { QUEUE_EMPTY, QUEUE_RESOLVING, QUEUE_MOVING, QUEUE_BOUNCING } phase;
    struct wqe wqe;
    struct rma_link *link;
    struct rma_operands operands;
    struct rma_move move;
    struct striping striping;
    struct bounce_path bounce;
    struct replay replay;

    /* What the queue was waiting for at the last timeout check, and for how long nothing has arrived. */
    struct {
        const struct rma_link *link; /* only to compare with: it may have been freed */
        uint32_t node, first;
        int64_t ms, extended_ms;
    } silence;

    /* Where it last stalled, and on how many links before that one at the same WQE. */
    struct {
        bool is_known;
        uint32_t node, epoch;
        uint64_t completed;
        unsigned strikes;
    } stall;

    uint64_t put_bytes, get_bytes, local_bytes, signals;
    uint64_t byte_budget; /* for this poll */
    uint64_t inflight_bytes;
    uint32_t first, end; /* indices into `ops`, modulo its size */
    struct inflight_op ops[QUEUE_MAX_INFLIGHT];
};

static inline bool queue_is_drained(const struct rma_queue *queue)
{
    return queue->first == queue->end;
}

/* queue.c */

/* Takes over the mapping. */
void queue_new(struct rma_endpoint *endpoint, uint32_t number, struct queue_page *page, bool polled);
struct rma_queue *queue_find(const struct rma_endpoint *endpoint, uint32_t number);

/* The count includes closed queues that have not been freed. */
size_t queues_count(const struct rma_endpoint *endpoint);
bool queues_are_open(const struct rma_endpoint *endpoint);
void queue_close(struct rma_queue *queue);

/*
 * For a rank that leaves. The queue closes once it is empty, or reaches a WQE that needs the rank. If the
 * process is still `alive`, that includes any WQE on the application's memory.
 */
void queue_orphan(struct rma_queue *queue, bool alive);

/* For the end of the rma_comm, once its links are broken. */
void queue_free(struct rma_queue *queue);

/* `error` is an errno value. Only the first failure counts. */
void queue_fail(struct rma_queue *queue, int error, uint64_t error_cause);

enum poll_result queues_poll(struct rma_nic *nic);
enum poll_result queues_arm(struct rma_nic *nic, bool armed);

enum peer_action { ACTION_SEND, ACTION_WAIT, ACTION_DROP, ACTION_FAIL, ACTION_REPLAY };

/*
 * Decides what to do with work for a rank, from its state and its link's. ACTION_FAIL fails the queue, and
 * ACTION_REPLAY has it rewind.
 */
enum peer_action peer_action_for(struct rma_queue *queue, const struct rma_link *link, uint32_t rank,
                                 bool reads, bool droppable);

/* inflight.c. Functions that return bool say whether they did work, unless noted. */

void operands_hold(const struct rma_operands *operands);
void operands_drop(struct rma_operands *operands);

/* Adds a marker that completes the current ticket. Returns NULL if there is no room. */
struct inflight_op *inflight_add_marker(struct rma_queue *queue);

/* Posts the next transfer of `queue->move`, if there is room. */
bool move_advance(struct rma_queue *queue);
bool move_is_posted(const struct rma_move *move);

void transfer_done(struct net_transfer *transfer);
bool inflight_retire(struct rma_queue *queue);
void queues_note_break(const struct rma_path *path);

/* For the control thread. Whether an operation on the link that passes the test has yet to complete. */
bool queues_have_unfinished(const struct rma_link *link, bool (*test)(const struct inflight_op *op));

/* Whether the link has yet to finish a put from the buffers of the rank's application, or a get into them. */
bool queues_expose(const struct rma_link *link, uint32_t rank);

/* traffic.c */

/* Hands the operation's transfer to its path's transport. */
void inflight_post(const struct rma_queue *queue, struct inflight_op *op);
void traffic_note_done(const struct inflight_op *op);
void traffic_note_closed(struct rma_path *path);

/* replay.c */

/* Takes the tickets from `completed` on again. Those before `end` may have had an effect. */
void replay_start(struct rma_queue *queue, uint64_t end);

/* For the current WQE, if it is before replay.end. ACTION_DROP means that it has landed. */
enum peer_action replay_action(struct rma_queue *queue);

bool replay_overwrites_source(const struct rma_queue *queue);

/* Whether the current WQE must wait, since it may overwrite the source of one that could be repeated. */
static inline bool replay_blocks(const struct rma_queue *queue)
{
    uint64_t sources_end = queue->wqe.op == WQE_GET ? queue->puts_end : queue->gets_end;
    return (sources_end > queue->completed || queue->wqe.peer == queue->endpoint->rank) &&
           replay_overwrites_source(queue);
}

/* Fails the queue, since it is not known whether a signal to the rank has landed. */
void replay_fail(struct rma_queue *queue, uint32_t rank);

/* These need links_lock(). */
const char *replay_on_query(struct rma_link *link, const Ferry__MarkQuery *query);
void replay_on_reply(const struct rma_link *link, const Ferry__MarkReply *reply);

/* The current WQE's mark, and its place in the ledger of `target`'s rank. 0 if that has no ledger. */
static inline uint64_t wqe_mark(const struct rma_queue *queue, const struct rma_import *target,
                                struct remote_ref *ref)
{
    uint64_t offset = ledger_offset(queue->endpoint->rma->ranks, queue->endpoint->rank, queue->number);
    *ref = (struct remote_ref){target->export_id, offset, target->ledger.address + offset,
                               target->ledger.packed_rkey};
    return target->ledger.size ? mark_of(queue->origin, queue->taken - 1) : 0;
}

/* stripe.c */

static inline bool queue_may_hold(const struct rma_queue *queue)
{
    return queue->endpoint->spare_count || queue->striping.blocked_peers || queue->striping.read_peers;
}

/* Call at the start of a poll. Posts what need be held no longer, and returns whether there was any. */
bool stripes_release(struct rma_queue *queue);

/* May replace the route on the rank's own NIC, and set move.striped. Returns false if the move must wait. */
bool stripe_choose(struct rma_queue *queue, struct transfer_route *route);

/* Whether a transfer to the rank must be held, if it is to follow all earlier ones. */
bool stripes_block(const struct rma_queue *queue, uint32_t rank, bool reads);

/* Counts a new operation, unless it has finished. */
void stripes_note(struct rma_queue *queue, const struct inflight_op *op);

/* bounce_initiator.c. All but bounce_has_moved() need links_lock(). */

/* Runs the next stage once nothing is in flight. Sets *finished after the last. */
bool bounce_advance(struct rma_queue *queue, bool *finished);

/* Whether only the signal is left. */
bool bounce_has_moved(const struct bounce_path *bounce);
void bounce_clear(struct bounce_path *bounce);
const char *bounce_on_result(struct rma_link *link, const Ferry__BounceResult *result);

static inline enum signal_op wqe_signal_op(const struct wqe *wqe)
{
    return wqe->flags & WQE_SET_SIGNAL ? SIGNAL_SET : SIGNAL_ADD;
}

/* The library's own messages to a departed rank are dropped. The sender fails when it waits for that rank. */
static inline bool wqe_is_droppable(const struct wqe *wqe)
{
    return (wqe->remote_key <= KEY_ARENA || wqe->remote_key == KEY_POOL) &&
           (wqe->signal_key <= KEY_ARENA || wqe->signal_key == KEY_BUFFERED);
}
