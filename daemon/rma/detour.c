/* Routes a link's transfers over its detours, and drains a link whose detours are to change. */
#include <stdlib.h>
#include <sys/param.h>

#include "daemon/base/daemon.h"
#include "daemon/rma/failover.h"
#include "ipc/log.h"

/* An add that is cut off may be neither known to have landed nor not, so a return waits for all. */
enum { FAILOVER_DRAIN_MS = 150, RETURN_DRAIN_MS = 5000 };

const char *way_name(enum way way)
{
    static const char *const names[] = {
        [WAY_OWN] = "a new connection",
        [WAY_BACKUPS] = "the backup NIC",
        [WAY_OWN_BACKUP] = "the backup NIC",
        [WAY_PEERS_BACKUP] = "the backup NIC there",
        [WAY_TCP] = "TCP",
        [WAY_NONE] = "the rank's other NICs",
    };
    return names[way];
}

void detours_copy(struct rma_link *link)
{
    const struct failover *failover;
    LIST_FOREACH (failover, &link->rma->failovers, entry) {
        if (failover->node != link->node || failover->detour.way == WAY_OWN)
            continue;
        must((link->detours = reallocarray(link->detours, link->detour_count + 1, sizeof *link->detours)));
        link->detours[link->detour_count++] = failover->detour;
        link->over_tcp |= failover->detour.way == WAY_TCP;
    }
}

enum way link_way(const struct rma_link *link, uint32_t nic, uint32_t remote)
{
    for (uint32_t i = 0; i < link->detour_count && !link->over_tcp; i++)
        if (link->detours[i].nic == nic && link->detours[i].remote == remote)
            return link->detours[i].way;
    return link->over_tcp ? WAY_TCP : WAY_OWN;
}

/* Routing. */

static void backups_give_up(struct rma_link *link, uint32_t nic, uint32_t remote)
{
    links_lock(link->rma);
    struct failover *failover = failover_get(link->rma, link->node, nic, remote);
    failover->lacks_backup = true;
    if (!link->draining)
        detour_switch(failover, link, link->rma->fallback ? WAY_TCP : WAY_OWN,
                      must_format("it has failed, and some memory is not pinned on a backup NIC"));
    links_unlock(link->rma);
}

bool detour_choose(struct rma_queue *queue, const struct rma_import *target, struct transfer_route *route)
{
    const struct rma_endpoint *endpoint = queue->endpoint;
    struct rma_nic *nic = endpoint->nic;
    uint32_t remote = target->nic;
    bool is_pinned = true;
    if (way_leaves_own_nic(route->way)) {
        nic = endpoint->spares[BACKUP].nic;
        is_pinned = nic && (!route->local || (route->local = route->local->spares[BACKUP]));
        route->nic_ref = endpoint->spares[BACKUP].nic_ref;
    }
    if (way_leaves_peers_nic(route->way))
        is_pinned = is_pinned && (!route->remote || (route->remote = import_backup(route->remote))) &&
                    (!route->signal || (route->signal = import_backup(route->signal))) &&
                    (target = import_backup(target));
    if (!is_pinned) {
        backups_give_up(queue->link, endpoint->nic->index, remote);
        return false;
    }
    if (route->way == WAY_TCP)
        route->nic_ref = endpoint->rma->fallback;
    route->path = path_open(nic, queue->link, target->nic, route->way == WAY_TCP ? PATH_FALLBACK : PATH_MAIN);
    return route->path;
}

/* Switching. */

static void switch_begin(struct failover *failover, struct rma_link *link, enum way way, char *cause)
{
    struct rma_comm *rma = link->rma;
    struct nic_traffic *traffic = rma->nics[failover->detour.nic]->traffic;
    if (cause && way != failover->detour.way && way != WAY_OWN) {
        rma->failover_count++;
        traffic->failovers++;
    }
    log_info(LOG_NET, "traffic from %s to node %u moves to %s: %s", traffic->nic, link->node, way_name(way),
             cause ? cause : "that works again");
    free(failover->cause);
    failover->cause = cause;
    failover->detour.way = way;
    failover->is_new = true;
    failover->rest_ms = 0;
    int limit_ms = cause ? FAILOVER_DRAIN_MS : RETURN_DRAIN_MS;
    link->drain.left_ms = link->draining ? MIN(link->drain.left_ms, limit_ms) : limit_ms;
    link->draining = true;
    rma_failover_wake(rma);
}

void detour_switch(struct failover *failover, struct rma_link *link, enum way way, char *cause)
{
    Ferry__Reroute reroute = FERRY__REROUTE__INIT;
    reroute.from_nic = failover->detour.nic;
    reroute.to_nic = failover->detour.remote;
    reroute.way = way;
    reroute.lacks_backup = failover->lacks_backup;
    reroute.cause = cause;
    link_send(link, LINK_MESSAGE(REROUTE, reroute, &reroute));
    switch_begin(failover, link, way, cause);
}

const char *detour_on_message(struct rma_link *link, const Ferry__Reroute *message)
{
    struct rma_comm *rma = link->rma;
    if (!transport_has_paths(rma->transport) || message->to_nic >= rma->nic_count ||
        message->from_nic >= LIMIT_COMM_NICS || message->way > WAY_NONE)
        return "a detour for a NIC that is not there";
    if (message->way == WAY_TCP && !rma->fallback)
        return "a detour over TCP, which this node's ranks forbid";
    enum way way = message->way == WAY_OWN_BACKUP     ? WAY_PEERS_BACKUP
                   : message->way == WAY_PEERS_BACKUP ? WAY_OWN_BACKUP
                                                      : message->way;
    struct failover *failover = failover_get(rma, link->node, message->to_nic, message->from_nic);
    failover->lacks_backup |= message->lacks_backup;
    switch_begin(failover, link, way, message->cause ? must_copy(message->cause, LIMIT_REASON_BYTES) : NULL);
    return NULL;
}

/* Draining. */

static bool op_must_finish(const struct inflight_op *op)
{
    return !op->path->transport->acks_are_sent;
}

/* A transport that can finish a link by itself must be asked about each of its paths. */
static bool link_is_drained(struct rma_link *link)
{
    bool drained = !queues_have_unfinished(link, op_must_finish);
    struct rma_path *path;
    SLIST_FOREACH (path, &link->paths, entry)
        if (path->kind == PATH_MAIN && path->transport->acks_are_sent)
            drained &= path->transport->acks_are_sent(&path->net);
    return drained;
}

void link_drain(struct rma_link *link, int elapsed_ms)
{
    struct link_drain *drain = &link->drain;
    if (!drain->sent && (link_is_drained(link) || (drain->left_ms -= elapsed_ms) <= 0)) {
        drain->sent = true;
        link_send(link, LINK_MESSAGE(DRAINED, drained, true));
    }
    if (drain->sent && drain->received)
        link_resume(link, "its RDMA path has failed");
}
