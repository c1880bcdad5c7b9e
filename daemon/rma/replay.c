/*
 * Decides which WQEs a queue repeats after it has lost a link or its daemon, from the marks at its peers
 * (ipc/ledger.h). tests/model/resume.pml models this.
 *
 * A peer is asked over a link that has replaced the old one at both ends, or over one on which this queue has
 * nothing in flight. So nothing from before can land after the answer.
 */
#include <errno.h>
#include <stdlib.h>
#include <sys/param.h>

#include "daemon/rma/queue.h"
#include "ipc/buffered_sends.h"
#include "ipc/status_detail.h"

enum { RETRY_MS = 1 };

void replay_start(struct rma_queue *queue, uint64_t end)
{
    links_lock(queue->endpoint->rma);
    queue->replay = (struct replay){.end = MIN(MAX(end, queue->replay.end), queue->completed + QUEUE_SLOTS)};
    links_unlock(queue->endpoint->rma);
    queue->taken = queue->gets_end = queue->puts_end = queue->completed;
}

/* The source or the destination of a WQE. */
struct wqe_side {
    bool is_own; /* it is this rank's memory */
    uint32_t key;
    uint64_t offset, size;
};

static struct wqe_side side_of(const struct rma_queue *queue, const struct wqe *wqe, bool is_source)
{
    if (is_source != (wqe->op == WQE_GET))
        return (struct wqe_side){true, wqe->local_key, wqe->local_offset, wqe->size};
    return (struct wqe_side){wqe->peer == queue->endpoint->rank, wqe->remote_key, wqe->remote_offset,
                             wqe->size};
}

/* Two keys of the application may name the same memory. Only this rank's addresses are known. */
static bool sides_may_overlap(const struct rma_queue *queue, struct wqe_side a, struct wqe_side b)
{
    if (a.is_own != b.is_own || (a.key != b.key && MIN(a.key, b.key) < KEY_FIRST_FREE))
        return false;
    if (a.key != b.key) {
        const struct rma_memory *one = table_find(&queue->endpoint->keys, a.key),
                                *other = table_find(&queue->endpoint->keys, b.key);
        if (!a.is_own || !one || !other)
            return true;
        a.offset += one->address;
        b.offset += other->address;
    }
    return a.offset < b.offset + b.size && b.offset < a.offset + a.size;
}

/* A WQE whose data has arrived is still repeated, unless all before it have completed too. */
bool replay_overwrites_source(const struct rma_queue *queue)
{
    struct wqe_side destination = side_of(queue, &queue->wqe, false);
    for (uint64_t ticket = queue->completed; destination.size && ticket < queue->taken - 1; ticket++) {
        const struct wqe *earlier = &queue->page->slots[ticket % QUEUE_SLOTS];
        if ((earlier->op == WQE_PUT || earlier->op == WQE_GET) && earlier->peer == queue->wqe.peer &&
            earlier->size && sides_may_overlap(queue, side_of(queue, earlier, true), destination))
            return true;
    }
    return false;
}

/* The target's side. */

/* A rank that has left still has one while its buffered sends are held. */
static const struct rma_memory *ledger_find(const struct rma_endpoint *endpoint)
{
    const struct rma_memory *buffered = table_find(&endpoint->keys, KEY_BUFFERED);
    return buffered ? buffered->ledger : table_find(&endpoint->keys, KEY_LEDGER);
}

/* An extent serves one receiver after another, so its mark may be gone. It is freed only after this ack. */
static bool ack_has_landed(const struct rma_memory *memory, const Ferry__MarkQuery__Signal *ack)
{
    const struct buffered_extent *extent =
        memory_address(memory, ack->offset - offsetof(struct buffered_extent, acknowledged), sizeof *extent);
    return extent && (__atomic_load_n(&extent->acknowledged, __ATOMIC_ACQUIRE) == ack->value ||
                      __atomic_load_n(&extent->receiver, __ATOMIC_ACQUIRE) != ack->value);
}

static bool signal_has_landed(const struct rma_endpoint *endpoint, const Ferry__MarkQuery__Signal *asked)
{
    const struct rma_memory *memory = table_find(&endpoint->keys, asked->key);
    const struct set_signal *signal = memory ? memory_address(memory, asked->offset, sizeof *signal) : NULL;
    if (!signal || (uintptr_t)signal % sizeof *signal)
        return false;
    return asked->key == KEY_BUFFERED ? ack_has_landed(memory, asked)
                                      : __atomic_load_n(&signal->mark, __ATOMIC_ACQUIRE) == asked->mark;
}

const char *replay_on_query(struct rma_link *link, const Ferry__MarkQuery *query)
{
    const struct rma_comm *rma = link->rma;
    if (query->rank >= rma->ranks || rma->node_of[query->rank] != rma->node)
        return "a query for a rank of another node";
    const struct rma_endpoint *endpoint = table_find(&rma->endpoints, query->rank);
    const uint64_t *mark = endpoint ? ledger_word(ledger_find(endpoint), query->offset) : NULL;
    Ferry__MarkReply reply = FERRY__MARK_REPLY__INIT;
    reply.id = query->id;
    if (!endpoint || (endpoint->status ? endpoint->resuming : !mark) || bounce_has_cancelled(endpoint))
        reply.state = FERRY__MARK_REPLY__STATE__EARLY;
    else if (mark)
        reply.mark = __atomic_load_n(mark, __ATOMIC_ACQUIRE);
    else if (endpoint->keys.count)
        reply.state = FERRY__MARK_REPLY__STATE__UNKNOWN;
    for (size_t at = query->n_signals; mark && at-- && !reply.signal_mark;)
        if (signal_has_landed(endpoint, query->signals[at]))
            reply.signal_mark = query->signals[at]->mark;
    link_send(link, LINK_MESSAGE(MARK_REPLY, mark_reply, &reply));
    return NULL;
}

/* The initiator's side. */

void replay_on_reply(const struct rma_link *link, const Ferry__MarkReply *reply)
{
    struct rma_queue *queue;
    TAILQ_FOREACH (queue, &link->rma->queues, entry) {
        struct mark_query *query = &queue->replay.query;
        if (query->link != link || query->id != reply->id)
            continue;
        query->answered = monotonic_ms();
        query->state = reply->state;
        query->mark = reply->mark;
        query->signal_mark = reply->signal_mark;
        nic_notify(queue->endpoint->nic, NEWS_ANY);
    }
}

static void query_send(struct rma_queue *queue)
{
    struct rma_comm *rma = queue->endpoint->rma;
    Ferry__MarkQuery query = FERRY__MARK_QUERY__INIT;
    query.id = ++rma->serials;
    query.rank = queue->wqe.peer;
    query.offset = ledger_offset(rma->ranks, queue->endpoint->rank, queue->number);
    uint64_t first = queue->taken - 1, count = queue->replay.end - first;
    Ferry__MarkQuery__Signal *signals = must_alloc(count * sizeof *signals);
    query.signals = must_alloc(count * sizeof(Ferry__MarkQuery__Signal *));
    for (uint64_t ticket = first; ticket < queue->replay.end; ticket++) {
        const struct wqe *wqe = &queue->page->slots[ticket % QUEUE_SLOTS];
        if (wqe->peer != query.rank || !wqe->signal_key || wqe_signal_op(wqe) != SIGNAL_SET)
            continue;
        Ferry__MarkQuery__Signal *signal = query.signals[query.n_signals++] = &signals[ticket - first];
        ferry__mark_query__signal__init(signal);
        signal->key = wqe->signal_key;
        signal->offset = wqe->signal_offset;
        signal->value = wqe->signal_add;
        signal->mark = mark_of(queue->origin, ticket);
    }
    queue->replay.query = (struct mark_query){.id = query.id, .link = queue->link, .rank = query.rank};
    link_send(queue->link, LINK_MESSAGE(MARK_QUERY, mark_query, &query));
    free(query.signals);
    free(signals);
}

/* Returns false until the peer has answered. A question whose peer has left since is never answered. */
static bool answer_take(struct rma_queue *queue, struct mark_query *answer)
{
    struct mark_query *query = &queue->replay.query;
    links_lock(queue->endpoint->rma);
    bool is_asked = query->id && query->rank == queue->wqe.peer;
    bool is_early = query->state == FERRY__MARK_REPLY__STATE__EARLY;
    bool has_answer = is_asked && query->answered && !is_early;
    *answer = *query;
    if (has_answer)
        *query = (struct mark_query){0};
    else if (!is_asked || (is_early && monotonic_ms() - query->answered >= RETRY_MS))
        query_send(queue);
    links_unlock(queue->endpoint->rma);
    return has_answer;
}

/* Twice the number of tickets, from the current one on, that a mark covers. 0 if it is an older one. */
static uint64_t mark_steps(const struct rma_queue *queue, uint64_t mark)
{
    uint64_t first = queue->taken - 1, steps = mark - (mark_of(queue->origin, first) - 2);
    return steps <= 2 * (queue->replay.end - first) ? steps : 0;
}

/* Settles the rest of the replay for the current WQE's peer. Returns false if an add was interrupted. */
static bool marks_apply(struct rma_queue *queue, const struct mark_query *answer)
{
    struct replay *replay = &queue->replay;
    uint64_t first = queue->taken - 1, steps = mark_steps(queue, answer->mark);
    steps = MAX(steps, mark_steps(queue, answer->signal_mark));
    if (steps % 2)
        return false;
    for (uint64_t ticket = first; ticket < replay->end; ticket++) {
        uint32_t slot = ticket % QUEUE_SLOTS;
        if (__atomic_load_n(&queue->page->slots[slot].peer, __ATOMIC_RELAXED) != queue->wqe.peer)
            continue;
        setbit(replay->known, slot);
        if (ticket - first < steps / 2)
            setbit(replay->landed, slot);
    }
    return true;
}

void replay_fail(struct rma_queue *queue, uint32_t rank)
{
    if (queue->endpoint->status)
        status_detail_write(queue->endpoint->status,
                            "a daemon or a link was lost, and it is not known whether a signal had landed");
    queue_fail(queue, ECONNRESET, FAILURE_WORD(FAILURE_UNREACHABLE, rank));
}

enum peer_action replay_action(struct rma_queue *queue)
{
    uint32_t slot = (queue->taken - 1) % QUEUE_SLOTS;
    struct mark_query answer;
    if (!isset(queue->replay.known, slot)) {
        if (!answer_take(queue, &answer))
            return ACTION_WAIT;
        if (!queue->link->transport->marks || answer.state != FERRY__MARK_REPLY__STATE__KNOWN ||
            !marks_apply(queue, &answer)) {
            replay_fail(queue, queue->wqe.peer);
            return ACTION_FAIL;
        }
    }
    return isset(queue->replay.landed, slot) ? ACTION_DROP : ACTION_SEND;
}
