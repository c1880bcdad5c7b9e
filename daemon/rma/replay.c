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
    queue->taken = queue->gets_end = queue->completed;
}

/* Two keys of the application may name the same memory. */
static bool remotes_may_overlap(const struct wqe *a, const struct wqe *b)
{
    if (a->remote_key != b->remote_key)
        return a->remote_key >= KEY_FIRST_FREE && b->remote_key >= KEY_FIRST_FREE;
    return a->remote_offset < b->remote_offset + b->size && b->remote_offset < a->remote_offset + a->size;
}

/* A get whose data has arrived is still repeated, unless all WQEs before it have completed too. */
bool replay_blocks_put(const struct rma_queue *queue)
{
    const struct wqe *put = &queue->wqe;
    if (put->op == WQE_GET || !put->size)
        return false;
    for (uint64_t ticket = queue->completed; ticket < queue->gets_end; ticket++) {
        const struct wqe *get = &queue->page->slots[ticket % QUEUE_SLOTS];
        if (get->op == WQE_GET && get->peer == put->peer && remotes_may_overlap(get, put))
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
