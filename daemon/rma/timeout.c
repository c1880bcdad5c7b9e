/*
 * Fails a link on which a queue has waited FERRY_PEER_TIMEOUT without receiving anything. Heartbeats cannot
 * detect that: they go only along the tree, and never over RDMA.
 *
 * Long before that, sockets that have stalled are replaced, over another interface if need be. They are kept
 * until a new connection has shown that this can work.
 */
#include <sys/param.h>

#include "daemon/base/tcp_options.h"
#include "daemon/base/thread.h"
#include "daemon/base/timeout.h"
#include "daemon/rma/failover.h"
#include "daemon/rma/rma.h"

enum { MIN_CHECKS = 16, MAX_PERIOD_MS = 100, PROBE_IDLE_MS = 500 };

enum {
    /* A path's first transfer also waits for its connection, which on a new link may be one of a crowd. */
    CONNECT_FACTOR = 2,
    CROWD_FACTOR = 6,
    /* Without failover: a link that has closed a libfabric endpoint reports first, then its other links. */
    FAULT_GRACE_MS = 500,
};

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

/* With NULL, also asks the paths of all workers. */
static bool link_is_stalled(struct rma_link *link, const struct worker *worker)
{
    bool stalled = link->control.writer && socket_is_stalled(link->control.writer->watch.fd);
    struct rma_path *path;
    SLIST_FOREACH (path, &link->paths, entry)
        if (!stalled && !path->closed && path->transport->is_stalled &&
            (!worker || path->nic->net.worker == worker))
            stalled = path->transport->is_stalled(&path->net);
    return stalled;
}

void link_check_sockets(struct rma_link *link, const struct worker *worker)
{
    if (link_is_stalled(link, worker))
        rma_reroute(link->rma, link->node);
}

bool rma_rerouted(struct comm *comm, uint32_t node_index, enum route_action action, bool fails_over)
{
    struct rma_comm *rma = rma_comm_get(comm);
    rma->failover_count += fails_over;
    traffic_get(cluster_layout(comm).interface)->failovers += fails_over;
    rma_lock(rma);
    struct rma_link *link = rma->links[node_index];
    bool redials = link && link->state == LINK_OPEN && action != ROUTE_NOTE &&
                   (action == ROUTE_RECONNECT || link_is_stalled(link, NULL));
    if (redials) {
        struct rma_path *path;
        rma_dial(link, TAG_CONTROL_AGAIN);
        SLIST_FOREACH (path, &link->paths, entry)
            if (!path->closed && path->transport->redial)
                path->transport->redial(&path->net);
    }
    rma_unlock(rma);
    return redials;
}

/*
 * Whether the path, or with NULL the control socket, has received anything within that time. With nothing in
 * flight, the wait may be for a stopped rank. So an empty message tests the connection.
 */
static bool link_was_heard(struct rma_link *link, struct rma_path *path, const struct worker *worker,
                           int64_t within_ms)
{
    if (path && path->transport->idle_ms && path->transport->idle_ms(&path->net) <= within_ms)
        return true;
    links_lock(link->rma);
    link_send(link, &(Ferry__LinkMessage)FERRY__LINK_MESSAGE__INIT);
    link_check_sockets(link, worker);
    bool heard = !path && link->control.writer && socket_idle_ms(link->control.writer->watch.fd) <= within_ms;
    links_unlock(link->rma);
    return heard;
}

static void link_time_out(struct rma_link *link, const struct rma_path *path)
{
    const char *fault = path ? path->fault : NULL;
    link_fail(link, "it was silent for %g s (FERRY_PEER_TIMEOUT)%s%s", link->rma->timeout_ms / 1e3,
              fault ? ": " : "", fault ? fault : "");
}

void link_probe(struct rma_link *link, struct stopwatch *silence)
{
    if (link_was_heard(link, NULL, NULL, PROBE_IDLE_MS))
        *silence = (struct stopwatch){0};
    else if (stopwatch_read(silence) >= link->rma->timeout_ms)
        link_time_out(link, NULL);
}

static void queue_check(struct rma_queue *queue, int period_ms, int64_t elapsed_ms)
{
    struct rma_comm *rma = queue->endpoint->rma;
    struct rma_link *link = link_awaited(queue);
    bool stalled = link && queue->silence.link == link && queue->silence.first == queue->first;
    queue->silence.link = link;
    queue->silence.node = link ? link->node : 0;
    queue->silence.first = queue->first;
    /* A rank that is gone cannot be the cause of a wait, and its node may have no heartbeats any more. */
    bool awaits_daemon = stalled && !path_awaited(queue) && rma->gone[queue->wqe.peer];
    if (!stalled || (link_was_heard(link, path_awaited(queue), queue->endpoint->nic->net.worker,
                                    elapsed_ms + period_ms) &&
                     !awaits_daemon)) {
        queue->silence.ms = queue->silence.extended_ms = 0;
        return;
    }
    int64_t before = queue->silence.ms, warning_ms = silence_warning_ms(rma->timeout_ms);
    queue->silence.ms += period_ms;
    if (queue->silence.ms >= MAX(rma->timeout_ms, queue->silence.extended_ms))
        link_time_out(link, path_awaited(queue));
    else if (before < warning_ms && queue->silence.ms >= warning_ms)
        rma_warn_silent(rma, link->node);
}

/* Call for an operation in flight on the path, in every check. */
static bool path_is_stalled(struct rma_path *path, int64_t last_check, int64_t now, int period_ms)
{
    const struct rma_comm *rma = path->link->rma;
    if (path->stall.checked != now) {
        bool is_stuck = path->stall.checked == last_check && path->stall.completions == path->completions;
        path->stall.ms = is_stuck ? path->stall.ms + period_ms : 0;
        path->stall.checked = now;
        path->stall.completions = path->completions;
    }
    if (!rma->failover_ms)
        return path->fault && path->stall.ms >= FAULT_GRACE_MS;
    const struct link_epoch *epoch = &path->link->epoch;
    int64_t limit_ms = rma->failover_ms;
    if (!path->completions && !epoch->number)
        limit_ms *=
            monotonic_ms() - epoch->opened_ms < CROWD_FACTOR * limit_ms ? CROWD_FACTOR : CONNECT_FACTOR;
    return path->fault || path->stall.ms >= limit_ms;
}

/* For the queue's oldest stalled operation. Returns on how many links before it has stalled there. */
static unsigned strikes_count(struct rma_queue *queue, const struct rma_link *link)
{
    if (queue->stall.completed != queue->completed || !queue->stall.is_known)
        queue->stall.strikes = 0;
    else if (queue->stall.epoch != link->epoch.number && queue->stall.node == link->node)
        queue->stall.strikes++;
    queue->stall.is_known = true;
    queue->stall.node = link->node;
    queue->stall.epoch = link->epoch.number;
    queue->stall.completed = queue->completed;
    return queue->stall.strikes;
}

static void rdma_paths_check(struct rma_queue *queue, int64_t last_check, int64_t now, int period_ms)
{
    for (uint32_t at = queue->first; at != queue->end; at++) {
        const struct inflight_op *op = &queue->ops[at % QUEUE_MAX_INFLIGHT];
        struct rma_path *path = op->path;
        if (op->state != INFLIGHT_PENDING || path->kind != PATH_MAIN || link_is_local(path->link) ||
            !path_is_stalled(path, last_check, now, period_ms))
            continue;
        if (path->link->rma->failover_ms)
            failover_note_stall(queue, op, at == queue->first ? strikes_count(queue, path->link) : 0);
        else
            link_fail(path->link, "%s", path->fault);
    }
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
    TAILQ_FOREACH (queue, &nic->queues, of_nic) {
        queue_check(queue, period_ms, (now - nic->checked) / NS_PER_MS);
        if (transport_has_paths(rma->transport))
            rdma_paths_check(queue, nic->checked, now, period_ms);
    }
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
        if (queue->silence.link && queue->silence.node == node_index)
            queue->silence.extended_ms = queue->silence.ms * (100 + SILENCE_RECOVERY_PERCENT) / 100;
    rma_unlock(rma);
}
