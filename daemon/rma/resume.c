/*
 * Replaces a link that has failed, or whose other daemon has been restarted.
 *
 * Nothing is carried over: keys are looked up again, and queues repeat what they have lost (replay.c). So all
 * that matters is that the two ends pair their links rightly. Each link has a higher *epoch* than the one
 * before, and is bound to the first daemon that it meets. A socket is dialled for one epoch, and the end that
 * is behind closes its link before it reads from that socket.
 */
#include <sys/param.h>
#include <unistd.h>

#include "daemon/rma/failover.h"

/* A node that takes sockets and drops them is given up after this many links, each as short as this. */
enum { MAX_FUTILE = 32, FUTILE_MS = 1000 };

void link_resume(struct rma_link *link, const char *why)
{
    links_lock(link->rma);
    if (link->state == LINK_OPEN && link->epoch.number >= LIMIT_LINK_EPOCHS)
        link_fail(link, "%s, and a link may be replaced at most %d times", why, LIMIT_LINK_EPOCHS);
    if (link->state == LINK_OPEN && !link_is_local(link))
        link->epoch.next = link->epoch.number + 1;
    link_fail(link, "%s", why);
    links_unlock(link->rma);
}

void link_on_epoch(struct rma_link *link, uint32_t epoch)
{
    if (epoch <= link->epoch.number)
        return;
    link_resume(link, "it has replaced the link");
    link->epoch.is_asked_for = true;
    if (link->epoch.next)
        link->epoch.next = MAX(link->epoch.next, epoch);
}

static bool node_has_rank(const struct rma_comm *rma, uint32_t node_index)
{
    uint32_t rank = rma->first_rank[node_index];
    while (rank < rma->ranks && rma->gone[rank])
        rank = rma->next_rank[rank];
    return rank < rma->ranks;
}

bool link_try_replace(struct rma_link *link, bool dial)
{
    struct rma_comm *rma = link->rma;
    bool is_futile = !link->control.received && monotonic_ms() - link->epoch.opened_ms < FUTILE_MS;
    /* A node with no rank is worth it only if it has asked or agreed, since it has sends to deliver. */
    bool is_wanted = link->draining || link->epoch.is_asked_for || node_has_rank(rma, link->node);
    if (!link->epoch.next || link->error_cause || (is_futile && link->epoch.futile == MAX_FUTILE) ||
        !is_wanted || !rma_can_dial(rma))
        return false;
    struct rma_link *fresh = link_new(rma, link->node, link->epoch.next, dial);
    fresh->epoch.futile = is_futile ? link->epoch.futile + 1 : 0;
    SLIST_INSERT_HEAD(&rma->replaced, link, epoch.entry);
    rma->links[link->node] = fresh;
    link->state = LINK_REPLACED;
    nics_notify(rma, NEWS_ANY);
    rma_failover_wake(rma);
    return true;
}

struct rma_link *link_for_socket(struct rma_comm *rma, const struct data_socket *socket)
{
    if (!rma->links[socket->node])
        rma->links[socket->node] = link_new(rma, socket->node, socket->epoch, false);
    struct rma_link *link = rma->links[socket->node];
    bool is_control = tag_is_control(socket->tag), is_obsolete = socket->started < link->epoch.started;
    if (link->epoch.started && socket->started > link->epoch.started)
        link_resume(link, "its daemon was restarted");
    if (!is_obsolete)
        link_on_epoch(link, socket->epoch);
    if (link->epoch.next && link->state < LINK_REPORTED) {
        link_break(link);
        link_try_replace(link, !is_control || is_obsolete || socket->epoch != link->epoch.next);
        link = rma->links[socket->node];
    }
    if (link->state == LINK_OPEN && !is_obsolete && socket->epoch == link->epoch.number) {
        link->epoch.started = socket->started;
        return link;
    }
    if (link->state == LINK_OPEN && is_control)
        control_tell_epoch(socket->fd, link->epoch.number);
    close(socket->fd);
    return NULL;
}

/* Freeing. */

static bool queue_uses(const struct rma_queue *queue, const struct rma_link *link)
{
    for (uint32_t at = queue->first; at != queue->end; at++) {
        const struct rma_path *path = queue->ops[at % QUEUE_MAX_INFLIGHT].path;
        if (path && path->link == link)
            return true;
    }
    return queue->phase != QUEUE_EMPTY && queue->link == link;
}

static bool link_is_used(const struct rma_link *link)
{
    const struct rma_comm *rma = link->rma;
    const struct rma_queue *queue;
    const struct failover *failover;
    bool used = link->is_pending;
    for (uint32_t i = 0; i < rma->nic_count; i++)
        used |= !STAILQ_EMPTY(&rma->nics[i]->inbox);
    TAILQ_FOREACH (queue, &rma->queues, entry)
        used |= queue_uses(queue, link);
    LIST_FOREACH (failover, &rma->failovers, entry)
        used |= failover->link == link || (failover->stalled && failover->stalled->link == link);
    return used;
}

bool links_sweep(struct rma_comm *rma)
{
    struct rma_link *link = SLIST_FIRST(&rma->replaced);
    for (uint32_t i = 0; link && i < rma->nic_count; i++)
        if (rma->nics[i]->news & NEWS_KEYS)
            key_caches_clear(rma->nics[i]);
    SLIST_INIT(&rma->replaced);
    for (struct rma_link *next; link; link = next) {
        next = SLIST_NEXT(link, epoch.entry);
        if (link_is_used(link))
            SLIST_INSERT_HEAD(&rma->replaced, link, epoch.entry);
        else
            link_free(link);
    }
    return !SLIST_EMPTY(&rma->replaced);
}
