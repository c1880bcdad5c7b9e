/*
 * Executes a WQE on memory that only its rank can access, or a get with a signal, one stage at a time. Data
 * moves in chunks of one bounce slot: from the source or its slot, to the destination or its slot.
 */
#include <errno.h>
#include <sys/param.h>

#include "daemon/rma/queue.h"

/* The local slot is taken first, and from a pool of its own, so that waits for slots form no cycle. */
enum {
    STAGE_LOCAL,   /* claim a local slot, and fill it for a put */
    STAGE_REMOTE,  /* claim a remote slot, and fill it for a get */
    STAGE_PREPARE, /* choose the two ends of the chunk's move */
    STAGE_MOVE,
    STAGE_STORE, /* copy out of the destination's slot */
    STAGE_NEXT,  /* loop until all chunks have moved */
    STAGE_SIGNAL,
    STAGE_LAST
};

static void request_send(struct bounce_claim *claim, Ferry__BounceRequest *request)
{
    request->id = claim->id;
    claim->state = CLAIM_PENDING;
    link_send(claim->link, LINK_MESSAGE(BOUNCE_REQUEST, bounce_request, request));
}

static void claim_step(struct bounce_claim *claim, Ferry__BounceRequest__Step step)
{
    Ferry__KeyName no_name = FERRY__KEY_NAME__INIT;
    Ferry__BounceRequest request = FERRY__BOUNCE_REQUEST__INIT;
    request.step = step;
    request.name = &no_name;
    if (claim->id)
        request_send(claim, &request);
}

static void claim_cancel(struct bounce_claim *claim)
{
    claim_step(claim, FERRY__BOUNCE_REQUEST__STEP__CANCEL);
    *claim = (struct bounce_claim){0};
}

static void claim_begin(struct rma_queue *queue, bool own, Ferry__BounceRequest__Step step, uint32_t key,
                        uint64_t offset, uint64_t amount)
{
    struct rma_comm *rma = queue->endpoint->rma;
    struct bounce_claim *claim = own ? &queue->bounce.local : &queue->bounce.remote;
    *claim = (struct bounce_claim){.link = own ? link_get(rma, rma->node, false) : queue->link,
                                   .id = ++rma->serials};
    Ferry__KeyName name = FERRY__KEY_NAME__INIT;
    name.rank = own ? queue->endpoint->rank : queue->wqe.peer;
    name.key = key;
    Ferry__BounceRequest request = FERRY__BOUNCE_REQUEST__INIT;
    request.step = step;
    request.name = &name;
    request.offset = offset;
    request.amount = amount;
    request.own = own;
    if (step == FERRY__BOUNCE_REQUEST__STEP__ADD) {
        struct remote_ref mark;
        request.has_mark_offset = request.has_mark_value = true;
        request.mark_value = wqe_mark(queue, queue->operands.signal, &mark);
        request.mark_offset = mark.offset;
    }
    request_send(claim, &request);
}

const char *bounce_on_result(struct rma_link *link, const Ferry__BounceResult *result)
{
    struct rma_queue *queue;
    TAILQ_FOREACH (queue, &link->rma->queues, entry) {
        struct bounce_claim *claim =
            queue->bounce.local.id == result->id ? &queue->bounce.local : &queue->bounce.remote;
        if (claim->link != link || claim->id != result->id)
            continue;
        if (claim->state != CLAIM_PENDING || result->slot >= BOUNCE_SLOTS)
            return "a bad result of a bounce request";
        claim->state = result->done ? CLAIM_DONE : CLAIM_FAILED;
        claim->slot = result->slot;
        nic_notify(queue->endpoint->nic, NEWS_ANY);
    }
    return NULL;
}

static bool bounce_fail(struct rma_queue *queue, uint32_t rank)
{
    queue_fail(queue, EIO, FAILURE_WORD(FAILURE_UNSERVED, rank));
    return false;
}

static Ferry__BounceRequest__Step step_for(bool is_source)
{
    return is_source ? FERRY__BOUNCE_REQUEST__STEP__FETCH : FERRY__BOUNCE_REQUEST__STEP__RESERVE;
}

static bool move_prepare(struct rma_queue *queue)
{
    struct bounce_path *bounce = &queue->bounce;
    if (bounce->remote.id && !bounce->slots) {
        struct rma_import *slots = import_get(queue->endpoint->nic, queue->link, queue->wqe.peer, KEY_BOUNCE);
        if (slots->state == IMPORT_REQUESTED || slots->state == IMPORT_EARLY)
            return false;
        if (slots->state != IMPORT_READY || slots->kind != MEMORY_HOST || slots->size < BOUNCE_BYTES)
            return bounce_fail(queue, queue->wqe.peer);
        slots->references++;
        bounce->slots = slots;
    }
    struct rma_move *move = &queue->move;
    *move = (struct rma_move){.operands = {.local = queue->operands.local, .remote = queue->operands.remote},
                              .local_offset = queue->wqe.local_offset + bounce->moved,
                              .remote_offset = queue->wqe.remote_offset + bounce->moved,
                              .left = bounce->chunk};
    if (bounce->local.id) {
        move->operands.local = table_find(&queue->endpoint->keys, KEY_BOUNCE);
        move->local_offset = (uint64_t)bounce->local.slot * BOUNCE_SLOT_BYTES;
    }
    if (bounce->remote.id) {
        move->operands.remote = bounce->slots;
        move->remote_offset = (uint64_t)bounce->remote.slot * BOUNCE_SLOT_BYTES;
    }
    return true;
}

static bool signal_send(struct rma_queue *queue)
{
    const struct wqe *wqe = &queue->wqe;
    struct rma_import *signal = queue->operands.signal;
    if (signal && signal->kind == MEMORY_HOST) {
        queue->move = (struct rma_move){.operands.signal = signal};
        return move_advance(queue);
    }
    if (signal) {
        queue->signals++;
        claim_begin(queue, false, FERRY__BOUNCE_REQUEST__STEP__ADD, wqe->signal_key, wqe->signal_offset,
                    wqe->signal_add);
    }
    return true;
}

/* Returns whether the stage has finished. */
static bool stage_run(struct rma_queue *queue)
{
    struct bounce_path *bounce = &queue->bounce;
    const struct wqe *wqe = &queue->wqe;
    bool reads = wqe->op == WQE_GET;
    switch (bounce->stage) {
    case STAGE_LOCAL: {
        bool bounced = queue->operands.local && !link_reaches(queue->link, queue->operands.local);
        bounce->chunk = wqe->size - bounce->moved;
        if (bounced || queue->operands.remote->kind == MEMORY_BOUNCED)
            bounce->chunk = MIN(bounce->chunk, BOUNCE_SLOT_BYTES);
        if (bounced)
            claim_begin(queue, true, step_for(!reads), wqe->local_key, wqe->local_offset + bounce->moved,
                        bounce->chunk);
        return true;
    }
    case STAGE_REMOTE:
        if (queue->operands.remote->kind == MEMORY_BOUNCED)
            claim_begin(queue, false, step_for(reads), wqe->remote_key, wqe->remote_offset + bounce->moved,
                        bounce->chunk);
        return true;
    case STAGE_PREPARE:
        return move_prepare(queue);
    case STAGE_MOVE:
        return true;
    case STAGE_STORE:
        claim_cancel(reads ? &bounce->remote : &bounce->local);
        claim_step(reads ? &bounce->local : &bounce->remote, FERRY__BOUNCE_REQUEST__STEP__STORE);
        bounce->moved += bounce->chunk;
        return true;
    case STAGE_NEXT:
        bounce->local = bounce->remote = (struct bounce_claim){0};
        return true;
    default:
        return signal_send(queue);
    }
}

bool bounce_advance(struct rma_queue *queue, bool *finished)
{
    struct bounce_path *bounce = &queue->bounce;
    if (bounce->stage == STAGE_MOVE && !move_is_posted(&queue->move))
        return move_advance(queue);
    if (!queue_is_drained(queue) || bounce->local.state == CLAIM_PENDING ||
        bounce->remote.state == CLAIM_PENDING)
        return false;
    if (bounce->local.state == CLAIM_FAILED || bounce->remote.state == CLAIM_FAILED)
        return bounce_fail(queue,
                           bounce->local.state == CLAIM_FAILED ? queue->endpoint->rank : queue->wqe.peer);
    if (bounce->stage == STAGE_LOCAL && !queue->wqe.size)
        bounce->stage = STAGE_SIGNAL;
    if ((*finished = bounce->stage == STAGE_LAST)) {
        bounce->remote = (struct bounce_claim){0};
        return true;
    }
    if (!stage_run(queue))
        return false;
    bool again = bounce->stage == STAGE_NEXT && bounce->moved < queue->wqe.size;
    bounce->stage = again ? STAGE_LOCAL : bounce->stage + 1;
    return true;
}

bool bounce_has_moved(const struct bounce_path *bounce)
{
    return bounce->stage >= STAGE_SIGNAL;
}

void bounce_clear(struct bounce_path *bounce)
{
    claim_cancel(&bounce->local);
    claim_cancel(&bounce->remote);
    import_put(bounce->slots);
    *bounce = (struct bounce_path){0};
}
