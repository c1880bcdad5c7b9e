/*
 * Fails a link on which a queue has waited FERRY_PEER_TIMEOUT without receiving anything. Heartbeats cannot
 * detect that: they go only along the tree, and never over RDMA.
 */
#include <sys/param.h>

#include "daemon/base/tcp_options.h"
#include "daemon/base/thread.h"
#include "daemon/base/timeout.h"
#include "daemon/rma/queue.h"
#include "daemon/rma/rma.h"

enum { MIN_CHECKS = 16, MAX_PERIOD_MS = 500 };

/* The path of the queue's oldest transfer, or NULL. */
static struct rma_path *path_awaited(const struct rma_queue *queue)
{
    return queue_is_drained(queue) ? NULL : queue->ops[queue->first % QUEUE_MAX_INFLIGHT].path;
}

/* NULL unless the queue waits for another node. */
static struct rma_link *link_awaited(const struct rma_queue *queue)
{
    const struct rma_path *path = path_awaited(queue);
    struct rma_link *link = path                                                     ? path->link
                            : queue_is_drained(queue) && queue->phase != QUEUE_EMPTY ? queue->link
                                                                                     : NULL;
    return link && link->state == LINK_OPEN && !link_is_local(link) ? link : NULL;
}

/* With nothing in flight, the wait may be for a stopped rank. So an empty message tests the connection. */
static uint32_t link_idle_ms(struct rma_link *link, struct rma_path *path)
{
    if (path)
        return link->transport->idle_ms ? link->transport->idle_ms(&path->net) : UINT32_MAX;
    links_lock(link->rma);
    link_send(link, &(Ferry__LinkMessage)FERRY__LINK_MESSAGE__INIT);
    uint32_t idle_ms = link->control.writer ? socket_idle_ms(link->control.writer->watch.fd) : UINT32_MAX;
    links_unlock(link->rma);
    return idle_ms;
}

static void link_time_out(struct rma_link *link)
{
    link_fail(link, "it was silent for %g s (FERRY_PEER_TIMEOUT)", link->rma->timeout_ms / 1e3);
}

void link_probe(struct rma_link *link, struct stopwatch *silence)
{
    if (link_idle_ms(link, NULL) <= MAX_PERIOD_MS)
        *silence = (struct stopwatch){0};
    else if (stopwatch_read(silence) >= link->rma->timeout_ms)
        link_time_out(link);
}

static void queue_check(struct rma_queue *queue, int period_ms, int64_t elapsed_ms)
{
    struct rma_comm *rma = queue->endpoint->rma;
    struct rma_link *link = link_awaited(queue);
    bool stalled = link && queue->silence.link == link && queue->silence.first == queue->first;
    queue->silence.link = link;
    queue->silence.first = queue->first;
    /* A rank that is gone cannot be the cause of a wait, and its node may have no heartbeats any more. */
    bool awaits_daemon = stalled && !path_awaited(queue) && rma->gone[queue->wqe.peer];
    if (!stalled || (!awaits_daemon && link_idle_ms(link, path_awaited(queue)) <= elapsed_ms + period_ms)) {
        queue->silence.ms = queue->silence.extended_ms = 0;
        return;
    }
    int64_t before = queue->silence.ms, warning_ms = silence_warning_ms(rma->timeout_ms);
    queue->silence.ms += period_ms;
    if (queue->silence.ms >= MAX(rma->timeout_ms, queue->silence.extended_ms))
        link_time_out(link);
    else if (before < warning_ms && queue->silence.ms >= warning_ms)
        rma_warn_silent(rma, link->node);
}

/* Each check counts as one period however late it is, so suspending this daemon causes no timeout. */
void link_timeouts_check(struct rma_nic *nic)
{
    const struct rma_comm *rma = nic->rma;
    int period_ms = MIN(rma->timeout_ms / MIN_CHECKS, MAX_PERIOD_MS);
    int64_t now = worker_now(nic->net.worker);
    if (rma->nodes == 1 || now - nic->checked < period_ms * NS_PER_MS)
        return;
    struct rma_queue *queue;
    TAILQ_FOREACH (queue, &nic->queues, of_nic)
        queue_check(queue, period_ms, (now - nic->checked) / NS_PER_MS);
    nic->checked = now;
}

void rma_extend_timeouts(struct comm *comm, uint32_t node_index)
{
    struct rma_comm *rma = rma_comm_find(comm);
    struct rma_queue *queue;
    if (!rma)
        return;
    rma_lock(rma);
    TAILQ_FOREACH (queue, &rma->queues, entry)
        if (queue->silence.link && queue->silence.link->node == node_index)
            queue->silence.extended_ms = queue->silence.ms * (100 + SILENCE_RECOVERY_PERCENT) / 100;
    rma_unlock(rma);
}
