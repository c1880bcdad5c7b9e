/*
 * Has a node's CPU take over the adds to its ranks' words. A NIC's adds are atomic neither with another NIC's
 * nor with the CPU's, so this must come before the first add that a detour brings. It lasts as long as the
 * communicator.
 *
 *   WANTED   a sender with such an add asks for it, and waits
 *   PAUSE    the node tells every link's other end, itself included, to post no more adds
 *   PAUSED   each answers once its adds have completed
 *   BY_CPU   after the last answer, all go on
 */
#include "daemon/rma/failover.h"

static void step_send(struct rma_link *link, Ferry__AddsStep step)
{
    link_send(link, LINK_MESSAGE(ADDS, adds, step));
}

bool adds_may_post(struct rma_link *link, bool off_nic)
{
    enum adds_mode mode = link->adds.mode;
    if (mode != ADDS_BY_NIC || !off_nic)
        return mode != ADDS_PAUSED;
    if (!link->adds.asked) {
        link->adds.asked = true;
        step_send(link, FERRY__ADDS_STEP__WANTED);
    }
    return false;
}

void adds_announce(struct rma_link *link)
{
    enum adds_mode mode = link->rma->adds;
    if (mode != ADDS_BY_NIC)
        step_send(link, mode == ADDS_PAUSED ? FERRY__ADDS_STEP__PAUSE : FERRY__ADDS_STEP__BY_CPU);
}

static void mode_enter(struct rma_comm *rma, enum adds_mode mode)
{
    rma->adds = mode;
    for (uint32_t i = 0; i < rma->nodes; i++)
        if (rma->links[i])
            adds_announce(rma->links[i]);
}

void adds_on_message(struct rma_link *link, Ferry__AddsStep step)
{
    if (step == FERRY__ADDS_STEP__WANTED && link->rma->adds == ADDS_BY_NIC)
        mode_enter(link->rma, ADDS_PAUSED);
    else if (step == FERRY__ADDS_STEP__PAUSED)
        link->adds.peer_has_paused = true;
    else if (step != FERRY__ADDS_STEP__WANTED)
        link->adds.mode = step == FERRY__ADDS_STEP__PAUSE ? ADDS_PAUSED : ADDS_BY_CPU;
    nics_notify(link->rma, NEWS_ANY);
    rma_failover_wake(link->rma);
}

static bool op_adds(const struct inflight_op *op)
{
    return op->transfer.signal_op == SIGNAL_ADD;
}

/* A link that has closed has no queue pairs left. */
bool adds_advance(struct rma_comm *rma)
{
    bool awaits_own = false, awaits_peers = false;
    for (uint32_t i = 0; i < rma->nodes; i++) {
        struct rma_link *link = rma->links[i];
        if (!link || link->state >= LINK_BROKEN)
            continue;
        if (link->adds.mode == ADDS_PAUSED && !link->adds.has_paused) {
            link->adds.has_paused = !queues_have_unfinished(link, op_adds);
            awaits_own |= !link->adds.has_paused;
            if (link->adds.has_paused)
                step_send(link, FERRY__ADDS_STEP__PAUSED);
        }
        awaits_peers |= !link->adds.peer_has_paused;
    }
    if (rma->adds == ADDS_PAUSED && !awaits_peers)
        mode_enter(rma, ADDS_BY_CPU);
    return awaits_own || rma->adds == ADDS_PAUSED;
}
