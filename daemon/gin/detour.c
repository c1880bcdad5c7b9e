/*
 * Executes a descriptor that needs a rank's help, or a get that signals, one awaited step at a time. Bytes go
 * a slot's worth at a time, from the source or its bounce slot to the destination or its bounce slot.
 */
#include <errno.h>
#include <sys/param.h>

#include "daemon/gin/queue.h"

/* The local slot is taken first, and from a pool of its own, so that waits for slots form no cycle. */
enum { STAGE_NEAR, STAGE_FAR, STAGE_AIM, STAGE_MOVE, STAGE_STORE, STAGE_NEXT, STAGE_SIGNAL, STAGE_LAST };

static void errand_send(struct claim *claim, Ferry__Errand *errand)
{
    Ferry__KeyName nobody = FERRY__KEY_NAME__INIT;
    errand->id = claim->id;
    errand->name = errand->name ? errand->name : &nobody;
    claim->state = CLAIM_ASKED;
    link_send(claim->link, LINK_MESSAGE(ERRAND, errand, errand));
    errand->name = NULL;
}

static void claim_step(struct claim *claim, Ferry__Errand__Step step)
{
    Ferry__Errand errand = FERRY__ERRAND__INIT;
    errand.step = step;
    if (claim->id)
        errand_send(claim, &errand);
}

static void claim_cancel(struct claim *claim)
{
    claim_step(claim, FERRY__ERRAND__STEP__CANCEL);
    *claim = (struct claim){0};
}

static void claim_begin(struct queue *queue, bool own, Ferry__Errand__Step step, uint32_t key,
                        uint64_t offset, uint64_t amount)
{
    struct mesh *mesh = queue->endpoint->mesh;
    struct claim *claim = own ? &queue->detour.near : &queue->detour.far;
    *claim = (struct claim){.link = own ? link_get(mesh, mesh->net.node, false) : queue->link,
                            .id = ++mesh->serials};
    Ferry__KeyName name = FERRY__KEY_NAME__INIT;
    name.rank = own ? queue->endpoint->rank : queue->descriptor.peer;
    name.key = key;
    Ferry__Errand errand = FERRY__ERRAND__INIT;
    errand.step = step;
    errand.name = &name;
    errand.offset = offset;
    errand.amount = amount;
    errand.own = own;
    errand_send(claim, &errand);
}

static const char *claim_hear(struct claim *claim, const struct link *link, const Ferry__Outcome *outcome)
{
    if (claim->link != link || claim->id != outcome->id)
        return NULL;
    if (claim->state != CLAIM_ASKED || outcome->slot >= BOUNCE_SLOTS)
        return "a bad outcome of an errand";
    claim->state = outcome->done ? CLAIM_DONE : CLAIM_FAILED;
    claim->slot = outcome->slot;
    return NULL;
}

const char *detour_hear(struct link *link, const Ferry__Outcome *outcome)
{
    const char *fault = NULL;
    struct queue *queue;
    TAILQ_FOREACH (queue, &link->mesh->queues, entry)
        if ((fault = claim_hear(&queue->detour.near, link, outcome)) ||
            (fault = claim_hear(&queue->detour.far, link, outcome)))
            break;
    return fault;
}

static bool detour_fail(struct queue *queue, uint32_t rank)
{
    queue_fail(queue, EIO, FAILURE_WORD(FAILURE_UNSERVED, rank));
    return false;
}

static Ferry__Errand__Step step_for(bool is_source)
{
    return is_source ? FERRY__ERRAND__STEP__FETCH : FERRY__ERRAND__STEP__RESERVE;
}

static void near_claim(struct queue *queue)
{
    struct detour *detour = &queue->detour;
    const struct descriptor *descriptor = &queue->descriptor;
    const struct operands *named = &queue->named;
    bool served = named->near && !link_reaches(queue->link, named->near);
    detour->chunk = descriptor->size - detour->moved;
    if (served || named->far->kind == MEMORY_SERVED)
        detour->chunk = MIN(detour->chunk, BOUNCE_SLOT_BYTES);
    if (served)
        claim_begin(queue, true, step_for(descriptor->op != DESCRIPTOR_GET), descriptor->local_key,
                    descriptor->local_offset + detour->moved, detour->chunk);
}

static bool bounce_borrow(struct queue *queue)
{
    struct remote *bounce = remote_find(queue->link, queue->descriptor.peer, KEY_BOUNCE);
    if (bounce->state == REMOTE_ASKED || bounce->state == REMOTE_EARLY)
        return false;
    if (bounce->state != REMOTE_LENT || bounce->kind != MEMORY_HOST || bounce->size < BOUNCE_BYTES)
        return detour_fail(queue, queue->descriptor.peer);
    bounce->references++;
    queue->detour.bounce = bounce;
    return true;
}

static bool move_aim(struct queue *queue)
{
    const struct detour *detour = &queue->detour;
    if (detour->far.id && !detour->bounce && !bounce_borrow(queue))
        return false;
    struct move *move = &queue->move;
    *move = (struct move){.named = {.near = queue->named.near, .far = queue->named.far},
                          .near_offset = queue->descriptor.local_offset + detour->moved,
                          .far_offset = queue->descriptor.remote_offset + detour->moved,
                          .left = detour->chunk};
    if (detour->near.id) {
        move->named.near = table_find(&queue->endpoint->keys, KEY_BOUNCE);
        move->near_offset = (uint64_t)detour->near.slot * BOUNCE_SLOT_BYTES;
    }
    if (detour->far.id) {
        move->named.far = detour->bounce;
        move->far_offset = (uint64_t)detour->far.slot * BOUNCE_SLOT_BYTES;
    }
    return true;
}

static bool signal_give(struct queue *queue)
{
    const struct descriptor *descriptor = &queue->descriptor;
    struct remote *signal = queue->named.signal;
    if (signal && signal->kind == MEMORY_HOST) {
        queue->move = (struct move){.named.signal = signal};
        return move_advance(queue);
    }
    if (signal) {
        queue->signals++;
        claim_begin(queue, false, FERRY__ERRAND__STEP__ADD, descriptor->signal_key, descriptor->signal_offset,
                    descriptor->signal_add);
    }
    return true;
}

/* Returns whether the stage is over. */
static bool stage_run(struct queue *queue)
{
    struct detour *detour = &queue->detour;
    const struct descriptor *descriptor = &queue->descriptor;
    bool reads = descriptor->op == DESCRIPTOR_GET;
    switch (detour->stage) {
    case STAGE_NEAR:
        near_claim(queue);
        return true;
    case STAGE_FAR:
        if (queue->named.far->kind == MEMORY_SERVED)
            claim_begin(queue, false, step_for(reads), descriptor->remote_key,
                        descriptor->remote_offset + detour->moved, detour->chunk);
        return true;
    case STAGE_AIM:
        return move_aim(queue);
    case STAGE_MOVE:
        return true;
    case STAGE_STORE:
        claim_cancel(reads ? &detour->far : &detour->near);
        claim_step(reads ? &detour->near : &detour->far, FERRY__ERRAND__STEP__STORE);
        detour->moved += detour->chunk;
        return true;
    case STAGE_NEXT:
        detour->near = detour->far = (struct claim){0};
        return true;
    default:
        return signal_give(queue);
    }
}

bool detour_advance(struct queue *queue, bool *finished)
{
    struct detour *detour = &queue->detour;
    if (detour->stage == STAGE_MOVE && !move_is_posted(&queue->move))
        return move_advance(queue);
    if (!queue_is_grounded(queue) || detour->near.state == CLAIM_ASKED || detour->far.state == CLAIM_ASKED)
        return false;
    if (detour->near.state == CLAIM_FAILED || detour->far.state == CLAIM_FAILED)
        return detour_fail(queue, detour->near.state == CLAIM_FAILED ? queue->endpoint->rank
                                                                     : queue->descriptor.peer);
    if (detour->stage == STAGE_NEAR && !queue->descriptor.size)
        detour->stage = STAGE_SIGNAL;
    if ((*finished = detour->stage == STAGE_LAST)) {
        detour->far = (struct claim){0};
        return true;
    }
    if (!stage_run(queue))
        return false;
    bool again = detour->stage == STAGE_NEXT && detour->moved < queue->descriptor.size;
    detour->stage = again ? STAGE_NEAR : detour->stage + 1;
    return true;
}

bool detour_has_moved(const struct detour *detour)
{
    return detour->stage >= STAGE_SIGNAL;
}

void detour_clear(struct detour *detour)
{
    claim_cancel(&detour->near);
    claim_cancel(&detour->far);
    remote_put(detour->bounce);
    *detour = (struct detour){0};
}
