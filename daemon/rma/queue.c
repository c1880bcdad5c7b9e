/* Takes WQEs from the ranks' queues in order, and resolves their keys. */
#include "daemon/rma/queue.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "daemon/rma/rma.h"

/* One queue's share of a poll. */
enum { STEPS_PER_POLL = 256, BYTES_PER_POLL = 1 << 20 };

/* A queue from an earlier daemon resumes where that one stopped, which may be just after a flush. */
void queue_new(struct rma_endpoint *endpoint, uint32_t number, struct queue_page *page, bool polled)
{
    struct rma_queue *queue = must_alloc(sizeof *queue);
    queue->endpoint = endpoint;
    queue->page = page;
    queue->number = number;
    queue->polled = polled;
    queue->origin = __atomic_load_n(&page->origin, __ATOMIC_RELAXED);
    uint64_t flushed = __atomic_load_n(&page->flushed, __ATOMIC_RELAXED);
    queue->completed = __atomic_load_n(&page->completed, __ATOMIC_RELAXED);
    queue->completed = MAX(queue->completed, flushed / 2);
    __atomic_store_n(&page->completed, queue->completed, __ATOMIC_RELEASE);
    queue->failure = (int)__atomic_load_n(&page->failure, __ATOMIC_RELAXED);
    queue->stopped = queue->failure;
    replay_start(queue, __atomic_load_n(&page->taken, __ATOMIC_RELAXED));
    if (flushed % 2)
        replay_fail(queue, endpoint->rank);
    TAILQ_INSERT_TAIL(&endpoint->rma->queues, queue, entry);
    TAILQ_INSERT_TAIL(&endpoint->nic->queues, queue, of_nic);
}

struct rma_queue *queue_find(const struct rma_endpoint *endpoint, uint32_t number)
{
    struct rma_queue *queue;
    TAILQ_FOREACH (queue, &endpoint->rma->queues, entry)
        if (queue->endpoint == endpoint && queue->page && queue->number == number)
            break;
    return queue;
}

size_t queues_count(const struct rma_endpoint *endpoint)
{
    size_t count = 0;
    const struct rma_queue *queue;
    TAILQ_FOREACH (queue, &endpoint->rma->queues, entry)
        count += queue->endpoint == endpoint;
    return count;
}

void queue_close(struct rma_queue *queue)
{
    struct rma_comm *rma = queue->endpoint->rma;
    links_lock(rma);
    if (queue->page && queue->orphaned)
        account_refund(&rma->account, RESOURCE_QUEUES, 1);
    links_unlock(rma);
    if (queue->page)
        munmap(queue->page, QUEUE_BYTES);
    queue->page = NULL;
    queue->stopped = true;
    queue_fail(queue, ECANCELED, 0);
}

static void wqe_release(struct rma_queue *queue)
{
    if (queue->phase == QUEUE_BOUNCING) {
        links_lock(queue->endpoint->rma);
        bounce_clear(&queue->bounce);
        links_unlock(queue->endpoint->rma);
    }
    operands_drop(&queue->operands);
    queue->phase = QUEUE_EMPTY;
}

void queue_free(struct rma_queue *queue)
{
    queue_close(queue);
    inflight_retire(queue);
    wqe_release(queue);
    TAILQ_REMOVE(&queue->endpoint->nic->queues, queue, of_nic);
    links_lock(queue->endpoint->rma);
    TAILQ_REMOVE(&queue->endpoint->rma->queues, queue, entry);
    links_unlock(queue->endpoint->rma);
    free(queue);
}

void queue_fail(struct rma_queue *queue, int error, uint64_t error_cause)
{
    if (queue->failure)
        return;
    queue->failure = error;
    queue->error_cause = error_cause;
}

static bool wqe_refuse(struct rma_queue *queue, int error)
{
    queue_fail(queue, error, FAILURE_WORD(FAILURE_DESCRIPTOR, queue->endpoint->rank));
    return false;
}

static bool link_is_resuming(const struct rma_link *link)
{
    links_lock(link->rma);
    bool resuming = link->epoch.next && link->state != LINK_REPORTED;
    links_unlock(link->rma);
    return resuming;
}

enum peer_action peer_action_for(struct rma_queue *queue, const struct rma_link *link, uint32_t rank,
                                 bool reads, bool droppable)
{
    /* In this order, since a link is reported after the departures that explain it. */
    enum link_state state = link->state;
    enum failure_cause gone = link->rma->gone[rank];
    if (state == LINK_REPLACED) {
        queue->replay.due = true;
        return ACTION_REPLAY;
    }
    /* The next link may still reach the buffered sends of a rank that is gone. */
    if (gone && state != LINK_OPEN && link_is_resuming(link))
        return ACTION_WAIT;
    if (gone && !reads && (gone == FAILURE_PEER_LEFT || droppable))
        return ACTION_DROP;
    if (!gone && state != LINK_REPORTED)
        return state == LINK_OPEN ? ACTION_SEND : ACTION_WAIT;
    links_lock(link->rma);
    queue_fail(queue, gone ? ESRCH : EHOSTUNREACH, gone ? FAILURE_WORD(gone, rank) : link->error_cause);
    links_unlock(link->rma);
    return ACTION_FAIL;
}

static bool wqe_is_written(const struct rma_queue *queue)
{
    return __atomic_load_n(&queue->page->slots[queue->taken % QUEUE_SLOTS].stamp, __ATOMIC_ACQUIRE) ==
           QUEUE_STAMP(queue->taken);
}

bool rma_rank_is_idle(const struct local_rank *local_rank, uint64_t *completed)
{
    struct rma_comm *rma = rma_comm_find(local_rank->comm);
    const struct rma_queue *queue;

    *completed = 0;
    if (!rma)
        return !local_rank->comm->cluster;
    rma_lock(rma);
    const struct rma_endpoint *endpoint = endpoint_find(rma, global_rank(local_rank));
    bool idle = endpoint ? !endpoint->resuming : !local_rank->comm->cluster;
    TAILQ_FOREACH (queue, &rma->queues, entry) {
        if (queue->endpoint->rank == global_rank(local_rank)) {
            *completed += queue->completed;
            idle &= queue->taken == queue->completed && !(queue->page && wqe_is_written(queue));
        }
    }
    rma_unlock(rma);
    return idle;
}

static bool key_may_be_named(uint32_t key)
{
    return key != KEY_BOUNCE && key != KEY_LEDGER;
}

/* Returns whether a WQE is well formed, and zeroes the fields that its op does not use. */
static bool wqe_normalize(struct wqe *wqe, uint32_t own_rank, uint32_t ranks)
{
    bool is_value = wqe->op == WQE_PUT_VALUE;
    if (wqe->op < WQE_PUT || wqe->op > WQE_FLUSH ||
        wqe->flags > (wqe->op == WQE_FLUSH ? 0 : WQE_SET_SIGNAL | WQE_DELAY_ACK) ||
        (is_value && wqe->size != 4 && wqe->size != 8))
        return false;
    if (wqe->op == WQE_FLUSH) {
        wqe->peer = own_rank;
        wqe->size = 0;
    }
    if (!wqe->size || is_value)
        wqe->local_key = 0;
    if (!wqe->size)
        wqe->remote_key = 0;
    else if (!wqe->remote_key || (!is_value && !wqe->local_key))
        return false;
    return wqe->peer < ranks && key_may_be_named(wqe->local_key) && key_may_be_named(wqe->remote_key) &&
           key_may_be_named(wqe->signal_key);
}

/* The rank can change the slot at any time, so each word is read once, into the copy that is checked. */
static bool wqe_take(struct rma_queue *queue)
{
    if (!wqe_is_written(queue))
        return false;
    if (queue->orphaned && queue->taken >= queue->last)
        return wqe_refuse(queue, ECANCELED);
    struct rma_comm *rma = queue->endpoint->rma;
    queue->wqe = *(const volatile struct wqe *)&queue->page->slots[queue->taken % QUEUE_SLOTS];
    if (!wqe_normalize(&queue->wqe, queue->endpoint->rank, rma->ranks))
        return wqe_refuse(queue, EINVAL);
    if (++queue->taken > queue->replay.end)
        __atomic_store_n(&queue->page->taken, queue->taken, __ATOMIC_RELAXED);
    *(queue->wqe.op == WQE_GET ? &queue->gets_end : &queue->puts_end) = queue->taken;
    queue->link = link_get(rma, rma->node_of[queue->wqe.peer], true);
    queue->phase = QUEUE_RESOLVING;
    return true;
}

/*
 * Returns NULL while the lookup is pending, and fails the queue if the key does not exist. Another thread may
 * just have learnt that the link or the rank is gone, which the next poll then finds.
 */
__attribute__((cold)) static struct rma_import *wqe_look_up(struct rma_queue *queue, uint32_t key)
{
    struct rma_link *link = queue->link;
    struct rma_import *ready = NULL;
    links_lock(link->rma);
    bool gone = link->rma->gone[queue->wqe.peer];
    if (!queue->failure && link->state == LINK_OPEN && (!gone || key == KEY_BUFFERED)) {
        struct rma_import *import = import_get(queue->endpoint->nic, link, queue->wqe.peer, key);
        bool missing = import->state == IMPORT_MISSING && !gone;
        ready = import->state == IMPORT_READY ? import : NULL;
        if (missing || (import->state == IMPORT_EARLY && queue->orphaned))
            wqe_refuse(queue, ENOENT);
        if (missing)
            import_forget(import);
    }
    links_unlock(link->rma);
    return ready;
}

static struct rma_import *wqe_import(struct rma_queue *queue, uint32_t key)
{
    struct rma_import *import = import_find(queue->endpoint->nic, queue->wqe.peer, key);
    return import && import->link == queue->link ? import : wqe_look_up(queue, key);
}

static bool range_fits(uint64_t offset, uint64_t size, uint64_t whole)
{
    return size <= whole && offset <= whole - size;
}

static bool word_fits(uint64_t offset, uint64_t size, const struct rma_import *import)
{
    return range_fits(offset, size, import->size) && (offset + import->misalignment) % size == 0;
}

static bool operands_fit(const struct rma_operands *operands, const struct wqe *wqe)
{
    const struct rma_import *remote = operands->remote, *signal = operands->signal;
    return (!operands->local || range_fits(wqe->local_offset, wqe->size, operands->local->size)) &&
           (!remote || range_fits(wqe->remote_offset, wqe->size, remote->size)) &&
           (!remote || wqe->op != WQE_PUT_VALUE || word_fits(wqe->remote_offset, wqe->size, remote)) &&
           (!signal || word_fits(wqe->signal_offset, signal_bytes(wqe_signal_op(wqe)), signal));
}

static bool operands_are_direct(const struct rma_queue *queue)
{
    const struct rma_operands *operands = &queue->operands;
    return (!operands->local || link_reaches(queue->link, operands->local)) &&
           (!operands->remote || operands->remote->kind != MEMORY_BOUNCED) &&
           (!operands->signal || (operands->signal->kind == MEMORY_HOST && queue->wqe.op != WQE_GET));
}

static bool wqe_resolve(struct rma_queue *queue)
{
    const struct wqe *wqe = &queue->wqe;
    struct rma_operands operands = {0};
    if (wqe->local_key && !(operands.local = table_find(&queue->endpoint->keys, wqe->local_key)))
        return wqe_refuse(queue, ENOENT);
    if (operands.local && revoke_fails_link(queue->link, queue->endpoint, operands.local))
        return false;
    if (wqe->remote_key)
        operands.remote = wqe_import(queue, wqe->remote_key);
    if (wqe->signal_key)
        operands.signal = wqe_import(queue, wqe->signal_key);
    if ((wqe->remote_key && !operands.remote) || (wqe->signal_key && !operands.signal))
        return false;
    if (!operands_fit(&operands, wqe))
        return wqe_refuse(queue, ERANGE);
    if (operands.signal && operands.signal->kind != MEMORY_HOST && wqe_signal_op(wqe) == SIGNAL_SET)
        return wqe_refuse(queue, EINVAL);
    operands_hold(&operands);
    queue->operands = operands;
    queue->move =
        (struct rma_move){operands, wqe->local_offset, wqe->remote_offset, wqe->size, .ends_ticket = true};
    queue->phase = operands_are_direct(queue) ? QUEUE_MOVING : QUEUE_BOUNCING;
    return true;
}

/* Completes a WQE that has nothing more to move. */
static bool wqe_finish(struct rma_queue *queue)
{
    if ((queue->phase == QUEUE_BOUNCING && !queue_is_drained(queue)) || !inflight_add_marker(queue))
        return false;
    wqe_release(queue);
    return true;
}

/* A flush does not block later WQEs: its signal is added when it completes in order. */
static bool flush_mark(struct rma_queue *queue)
{
    const struct wqe *wqe = &queue->wqe;
    struct rma_memory *memory = table_find(&queue->endpoint->keys, wqe->signal_key);
    uint64_t *word = memory ? memory_address(memory, wqe->signal_offset, 8) : NULL;
    if (!word || (uintptr_t)word % 8)
        return wqe_refuse(queue, ENOENT);
    struct inflight_op *op = inflight_add_marker(queue);
    if (!op)
        return false;
    op->word = word;
    op->transfer.signal_value = wqe->signal_add;
    op->operands.local = memory;
    operands_hold(&op->operands);
    wqe_release(queue);
    return true;
}

/* Whether it fetches or acknowledges a buffered send, which the peer's daemon holds even if the peer has
 * left. */
static bool wqe_outlives_peer(const struct rma_queue *queue)
{
    const struct wqe *wqe = &queue->wqe;
    bool fetches = wqe->op == WQE_GET && wqe->remote_key == KEY_BUFFERED && !wqe->signal_key;
    bool acknowledges = !wqe->size && wqe->signal_key == KEY_BUFFERED;
    if ((!fetches && !acknowledges) || queue->link->state != LINK_OPEN)
        return false;
    struct rma_link *link = queue->link;
    struct rma_nic *nic = queue->endpoint->nic;
    if (queue->phase != QUEUE_RESOLVING || import_find(nic, wqe->peer, KEY_BUFFERED))
        return true;
    links_lock(link->rma);
    bool held =
        link->state == LINK_OPEN && import_get(nic, link, wqe->peer, KEY_BUFFERED)->state != IMPORT_MISSING;
    links_unlock(link->rma);
    return held;
}

/* A flush is never replayed once it has signalled. */
static bool wqe_may_have_landed(const struct rma_queue *queue)
{
    return queue->taken <= queue->replay.end && queue->phase == QUEUE_RESOLVING && queue->wqe.op != WQE_FLUSH;
}

static enum peer_action wqe_action(struct rma_queue *queue)
{
    const struct wqe *wqe = &queue->wqe;
    const struct rma_link *link = queue->link;
    if ((link->state == LINK_OPEN && !link->rma->gone[wqe->peer]) || wqe_outlives_peer(queue))
        return ACTION_SEND;
    bool reads = wqe->op == WQE_GET && !bounce_has_moved(&queue->bounce);
    return peer_action_for(queue, link, wqe->peer, reads, wqe_is_droppable(wqe));
}

static bool wqe_advance(struct rma_queue *queue)
{
    const struct wqe *wqe = &queue->wqe;
    if (!wqe->size && !wqe->signal_key)
        return wqe_finish(queue);
    bool finished = false;
    enum peer_action action = wqe_action(queue);
    if (action == ACTION_SEND && wqe_may_have_landed(queue))
        action = replay_action(queue);
    if (action != ACTION_SEND)
        return action == ACTION_DROP && wqe_finish(queue);
    if (queue->phase == QUEUE_RESOLVING)
        return !replay_blocks(queue) && wqe_resolve(queue);
    if (queue->phase == QUEUE_BOUNCING && queue->orphaned)
        return wqe_refuse(queue, ECANCELED);
    if (queue->phase == QUEUE_BOUNCING)
        return bounce_advance(queue, &finished) && (!finished || wqe_finish(queue));
    if (wqe->op == WQE_FLUSH)
        return flush_mark(queue);
    if (!move_advance(queue))
        return false;
    if (move_is_posted(&queue->move))
        wqe_release(queue);
    return true;
}

static bool queue_step(struct rma_queue *queue)
{
    if (queue->phase != QUEUE_BOUNCING)
        return queue->phase == QUEUE_EMPTY ? wqe_take(queue) : wqe_advance(queue);
    links_lock(queue->endpoint->rma);
    bool worked = wqe_advance(queue);
    links_unlock(queue->endpoint->rma);
    return worked;
}

/* A later WQE that has failed the queue will do so again. */
static void queue_rewind(struct rma_queue *queue)
{
    uint64_t end = queue->taken - (queue->phase == QUEUE_RESOLVING);
    wqe_release(queue);
    replay_start(queue, end);
    queue->failure = 0;
}

static bool queue_poll(struct rma_queue *queue)
{
    int steps = inflight_retire(queue);
    steps += queue_may_hold(queue) && stripes_release(queue);
    queue->byte_budget = BYTES_PER_POLL * (1ul + queue->endpoint->spare_count);
    while (!queue->failure && !queue->replay.due && steps < STEPS_PER_POLL && queue_step(queue))
        steps++;
    steps += inflight_retire(queue);
    if (queue->replay.due && queue_is_drained(queue) && !queue->stopped) {
        queue_rewind(queue);
        return true;
    }
    if (queue->failure && queue_is_drained(queue)) {
        wqe_release(queue);
        if (!queue->stopped) {
            /* Sets the error word first, so that whoever sees the failure also sees that. */
            endpoint_set_error(queue->endpoint, queue->error_cause);
            __atomic_store_n(&queue->page->error_cause, queue->error_cause, __ATOMIC_RELAXED);
            __atomic_store_n(&queue->page->failure, (uint32_t)queue->failure, __ATOMIC_RELEASE);
            queue->stopped = true;
        }
    }
    return steps;
}

static enum poll_result queue_poll_result(const struct rma_queue *queue)
{
    if (queue->phase != QUEUE_EMPTY || !queue_is_drained(queue))
        return POLLER_WAITING;
    return queue->polled && !queue->failure ? POLLER_SPINNING : POLLER_IDLE;
}

static bool queue_has_work(const struct rma_queue *queue)
{
    return !queue_is_drained(queue) ||
           (!queue->failure && (queue->phase != QUEUE_EMPTY || wqe_is_written(queue)));
}

void queue_orphan(struct rma_queue *queue, bool alive)
{
    struct rma_comm *rma = queue->endpoint->rma;
    if (alive && queue->operands.local && queue->operands.local->key >= KEY_FIRST_FREE)
        queue_fail(queue, ECANCELED, 0);
    if (rma->nodes == 1 || !queue_has_work(queue)) {
        queue_close(queue);
        return;
    }
    queue->orphaned = true;
    queue->last = queue->completed + QUEUE_SLOTS;
    account_force_charge(&rma->account, RESOURCE_QUEUES, 1);
}

bool queues_are_open(const struct rma_endpoint *endpoint)
{
    const struct rma_queue *queue;
    TAILQ_FOREACH (queue, &endpoint->rma->queues, entry)
        if (queue->endpoint == endpoint && queue->page)
            return true;
    return false;
}

enum poll_result queues_poll(struct rma_nic *nic)
{
    enum poll_result result = POLLER_IDLE;
    for (struct rma_queue *queue = TAILQ_FIRST(&nic->queues), *next; queue; queue = next) {
        next = TAILQ_NEXT(queue, of_nic);
        enum poll_result own = queue_poll(queue) ? POLLER_BUSY : queue_poll_result(queue);
        result = MAX(result, own);
        if (queue->orphaned && !queue_has_work(queue))
            queue_close(queue);
        if (!queue->page && queue_is_drained(queue))
            queue_free(queue);
    }
    return result;
}

/* The exchange pairs with the rank's doorbell check: either it sees `armed`, or this sees its WQE. */
enum poll_result queues_arm(struct rma_nic *nic, bool armed)
{
    enum poll_result result = POLLER_IDLE;
    struct rma_queue *queue;
    TAILQ_FOREACH (queue, &nic->queues, of_nic) {
        enum poll_result own = queue_poll_result(queue);
        if (!queue->failure) {
            __atomic_exchange_n(&queue->page->armed, armed, __ATOMIC_SEQ_CST);
            if (queue->phase == QUEUE_EMPTY && wqe_is_written(queue))
                own = POLLER_BUSY;
        }
        result = MAX(result, own);
    }
    return result;
}
