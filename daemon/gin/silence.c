/*
 * Fails a link over which a queue has waited FERRY_PEER_TIMEOUT without hearing anything. Heartbeats do not
 * show that: they go only to the hub, and never over RDMA.
 */
#include "daemon/peers/silence.h"

#include <sys/param.h>

#include "daemon/gin/engine.h"
#include "daemon/gin/patience.h"
#include "daemon/gin/queue.h"
#include "daemon/net/sockets.h"

enum { LEAST_CHECKS = 16, LONGEST_PERIOD_MS = 500 };

/* NULL unless the queue waits for another node. */
static struct link *link_awaited(const struct queue *queue)
{
    struct link *link = !queue_is_grounded(queue)     ? queue->flights[queue->first % QUEUE_FLIGHTS].link
                        : queue->phase != QUEUE_EMPTY ? queue->link
                                                      : NULL;
    return link && link->state == LINK_OPEN && !link_is_local(link) ? link : NULL;
}

/* With nothing in flight, the wait may be for a stopped rank. So an empty message tests the connection. */
static uint32_t link_idle_ms(struct link *link, bool in_flight)
{
    if (in_flight)
        return link->transport->idle_ms ? link->transport->idle_ms(&link->net) : UINT32_MAX;
    link_send(link, &(Ferry__LinkMessage)FERRY__LINK_MESSAGE__INIT);
    return link->wires[0].link ? socket_idle_ms(link->wires[0].watch.fd) : UINT32_MAX;
}

static void queue_check(struct queue *queue, int period_ms, int64_t elapsed_ms)
{
    struct mesh *mesh = queue->endpoint->mesh;
    struct link *link = link_awaited(queue);
    bool stalled = link && queue->silence.link == link && queue->silence.first == queue->first;
    queue->silence.link = link;
    queue->silence.first = queue->first;
    if (!stalled || link_idle_ms(link, !queue_is_grounded(queue)) <= elapsed_ms + period_ms) {
        queue->silence.ms = queue->silence.extended_ms = 0;
        return;
    }
    int64_t before = queue->silence.ms, warning_ms = silence_warning_ms(mesh->timeout_ms);
    queue->silence.ms += period_ms;
    if (queue->silence.ms >= MAX(mesh->timeout_ms, queue->silence.extended_ms))
        link_fail(&link->net, "it was silent for %g s (FERRY_PEER_TIMEOUT)", mesh->timeout_ms / 1e3);
    else if (before < warning_ms && queue->silence.ms >= warning_ms)
        mesh_warn(mesh, link->net.node);
}

/* Each check counts as one period, however late it comes, so a suspension of this daemon is no silence. */
void silence_check(struct mesh *mesh)
{
    int period_ms = MIN(mesh->timeout_ms / LEAST_CHECKS, LONGEST_PERIOD_MS);
    int64_t now = worker_now(mesh->net.worker);
    if (mesh->net.nodes == 1 || now - mesh->checked < period_ms * NS_PER_MS)
        return;
    struct queue *queue;
    TAILQ_FOREACH (queue, &mesh->queues, entry)
        queue_check(queue, period_ms, (now - mesh->checked) / NS_PER_MS);
    mesh->checked = now;
}

void engine_extend_timeouts(struct comm *comm, uint32_t node_index)
{
    struct mesh *mesh = mesh_find(comm);
    struct queue *queue;
    if (!mesh)
        return;
    mesh_lock(mesh);
    TAILQ_FOREACH (queue, &mesh->queues, entry)
        if (queue->silence.link && queue->silence.link->net.node == node_index)
            queue->silence.extended_ms = queue->silence.ms * (100 + SILENCE_RECOVERY_PERCENT) / 100;
    mesh_unlock(mesh);
}
