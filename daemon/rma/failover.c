/* Probes pairs of NICs that have stalled or are avoided, and chooses the way that their traffic takes. */
#include "daemon/rma/failover.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/base/daemon.h"

enum {
    URGENT_TICK_MS = 10,
    TICK_MS = 250,
    RETURN_MS = 3000, /* at least this long on a detour, and for each round that looks for a better way */
    MAX_STRIKES = 6,
    MAX_NICS = 256,
};

struct failover *failover_get(struct rma_comm *rma, uint32_t node_index, uint32_t nic, uint32_t remote)
{
    struct failover *failover;
    LIST_FOREACH (failover, &rma->failovers, entry)
        if (failover->node == node_index && failover->detour.nic == nic && failover->detour.remote == remote)
            return failover;
    failover = must_alloc(sizeof *failover);
    *failover = (struct failover){.node = node_index, .detour = {nic, remote, WAY_OWN}};
    LIST_INSERT_HEAD(&rma->failovers, failover, entry);
    return failover;
}

static void round_end(struct failover *failover)
{
    for (enum way way = 0; way < WAY_TCP; way++) {
        if (failover->probes[way])
            path_close(failover->probes[way]);
        failover->probes[way] = NULL;
    }
    failover->link = NULL;
}

static void failover_free(struct failover *failover)
{
    round_end(failover);
    LIST_REMOVE(failover, entry);
    free(failover->cause);
    free(failover);
}

static void target_copy(struct probe_target *target, const struct rma_import *import, uint32_t rank)
{
    *target = (struct probe_target){.is_known = true, .rank = rank, .nic = import->nic};
    target->extent = import->extents[0];
}

/* Takes what to probe from an import, if one of its NICs is the pair's. Returns whether with a backup. */
static bool targets_take(struct failover *failover, const struct rma_import *import)
{
    const struct rma_import *own = import, *backup = import_backup(import);
    while (own && own->nic != failover->detour.remote)
        own = own->next_spare;
    if (!own || (!backup && failover->targets[1].is_known))
        return false;
    target_copy(&failover->targets[0], own, import->rank);
    if (backup)
        target_copy(&failover->targets[1], backup, import->rank);
    return backup;
}

static void stall_note(struct failover *failover, struct rma_path *path)
{
    failover->stalled = path;
    failover->completions = path->completions;
    failover->strikes = 0;
    failover->is_new = true;
    rma_failover_wake(path->link->rma);
}

/* A stripe's pair is that of its path. Any other path may be a detour for the pair of the two ranks. */
void failover_note_stall(const struct rma_queue *queue, const struct inflight_op *op, unsigned strikes)
{
    struct rma_path *path = op->path;
    struct rma_comm *rma = path->link->rma;
    const struct rma_import *target = op->operands.signal ? op->operands.signal : op->operands.remote;
    links_lock(rma);
    struct failover *failover =
        failover_get(rma, path->link->node, (op->spare ? path->nic : queue->endpoint->nic)->index,
                     op->spare ? path->remote : target->nic);
    if (!failover->stalled)
        stall_note(failover, path);
    failover->strikes = MAX(failover->strikes, strikes);
    failover->is_guess = false;
    targets_take(failover, target);
    links_unlock(rma);
}

static void path_suspect(struct rma_path *path)
{
    struct rma_link *link = path->link;
    if (path->kind != PATH_MAIN || path->closed || link->draining || link_is_local(link))
        return;
    struct failover *failover = failover_get(link->rma, link->node, path->nic->index, path->remote);
    if (!failover->stalled && failover->detour.way == WAY_OWN) {
        stall_note(failover, path);
        failover->is_guess = true;
    }
}

/* If the NIC at either end has failed, the link's other paths there need not stall one after another. */
static void neighbours_suspect(const struct rma_path *stalled)
{
    struct rma_path *path;
    SLIST_FOREACH (path, &stalled->link->paths, entry)
        if (path->nic == stalled->nic || path->remote == stalled->remote)
            path_suspect(path);
}

/* Nor need the paths of this node's NIC to other nodes. */
static void nic_suspect(struct rma_nic *nic)
{
    struct rma_path *path;
    TABLE_EACH (&nic->paths, path)
        path_suspect(path);
}

/* Probes. */

/* Returns a rank that uses the NIC, and sets which of its spares that is, or NULL for its own. */
static const struct rma_endpoint *endpoint_on(const struct rma_nic *nic, const struct spare_nic **spare)
{
    const struct rma_endpoint *endpoint;
    TABLE_EACH (&nic->rma->endpoints, endpoint) {
        *spare = endpoint_spare(endpoint, nic);
        if (*spare || endpoint->nic == nic)
            return endpoint;
    }
    return NULL;
}

/* While its traffic flows, only better ways are probed. The targets change if the peer restarts. */
static void round_start(struct failover *failover, struct rma_link *link)
{
    struct rma_nic *nic = link->rma->nics[failover->detour.nic];
    const struct spare_nic *spare;
    const struct rma_endpoint *endpoint = endpoint_on(nic, &spare);
    const struct rma_import *import;
    round_end(failover);
    TABLE_EACH (&link->imports, import)
        if (import->state == IMPORT_READY && import->kind == MEMORY_HOST && targets_take(failover, import))
            break;
    if (!endpoint || !failover->targets[0].is_known) {
        failover->stalled = NULL;
        return;
    }
    struct spare_nic locals[] = {spare ? *spare : (struct spare_nic){endpoint->nic_ref, nic, 0},
                                 endpoint->spares[BACKUP]};
    enum way end = spare || failover->lacks_backup ? WAY_BACKUPS
                   : failover->stalled             ? WAY_TCP
                                                   : MIN(failover->detour.way, WAY_TCP);
    for (enum way way = 0; way < end; way++) {
        const struct spare_nic *local = &locals[way_leaves_own_nic(way)];
        const struct probe_target *target = &failover->targets[way_leaves_peers_nic(way)];
        if (local->nic && target->is_known)
            failover->probes[way] = path_probe(local, link, target);
    }
    if (failover->stalled && failover->is_new && !failover->is_guess && !link->detour_count)
        neighbours_suspect(failover->stalled);
    failover->link = link;
    failover->is_new = false;
    failover->round_ms = failover->proven_ms = 0;
    failover->ping = ++link->rma->serials;
    link_send(link, LINK_MESSAGE(PING, ping, failover->ping));
}

/* Returns the best way whose probe has succeeded, or WAY_TCP, and whether a better one still may. */
static enum way round_best(const struct failover *failover, bool *may_improve)
{
    enum way way = 0;
    *may_improve = false;
    for (; way < WAY_TCP && !(failover->probes[way] && failover->probes[way]->completions); way++)
        *may_improve |= failover->probes[way] && !failover->probes[way]->fault;
    return way;
}

/* Decisions. */

static char *stall_describe(const struct rma_path *path)
{
    return path->fault
               ? must_format("%s", path->fault)
               : must_format("no transfer has completed for %g s", path->link->rma->failover_ms / 1e3);
}

static void outage_warn(const struct failover *failover, const struct rma_link *link)
{
    char *cause = stall_describe(failover->stalled);
    failover_warn(
        link->rma->comm, link->node,
        must_format("cannot be reached from %s: %s. The job may use no other way, and waits for up to "
                    "%g s (FERRY_PEER_TIMEOUT).",
                    link->rma->nics[failover->detour.nic]->traffic->nic, cause, link->rma->timeout_ms / 1e3));
    free(cause);
}

/* A path that is only slow gets twice as long on each new link. */
static void stall_decide(struct failover *failover, struct rma_link *link, int elapsed_ms)
{
    const struct rma_comm *rma = link->rma;
    const struct rma_path *path = failover->stalled;
    struct rma_nic *nic = rma->nics[failover->detour.nic];
    bool may_improve, is_spare = nic->is_spare;
    enum way best = round_best(failover, &may_improve), way = best;
    int patience_ms = best == WAY_TCP ? rma->failover_ms : rma->failover_ms / 2;
    bool may_take_tcp = best == WAY_TCP && rma->fallback && !is_spare;
    int before_ms = failover->round_ms - elapsed_ms, doubt_ms = rma->failover_ms / 4;
    if (may_take_tcp && !failover->is_guess && before_ms < doubt_ms && failover->round_ms >= doubt_ms) {
        nic->is_cut_off = true;
        nic_suspect(nic);
    }
    /* Probes to many nodes may only be slow. So a guess takes TCP only if none of them has got through. */
    nic->is_cut_off &= best == WAY_TCP;
    bool finds_none = best == WAY_TCP && (!may_improve || failover->round_ms >= patience_ms);
    if (failover->is_guess && (best == WAY_OWN || (finds_none && !(may_take_tcp && nic->is_cut_off)))) {
        failover->stalled = NULL;
        return;
    }
    if (best == failover->detour.way && !path->fault &&
        (failover->proven_ms += elapsed_ms) < rma->failover_ms / 2 << failover->strikes)
        return;
    if (may_improve && failover->round_ms < patience_ms)
        return;
    if (best == WAY_TCP && is_spare)
        way = WAY_NONE;
    bool has_way = way != WAY_TCP || rma->fallback;
    bool never_worked = path->fault && !path->completions && !link->epoch.number;
    if (failover->strikes >= MAX_STRIKES || (!has_way && never_worked)) {
        char *cause = stall_describe(path);
        link_fail(link, "%s", cause);
        free(cause);
    } else if (has_way) {
        detour_switch(failover, link, way, stall_describe(path));
    } else if (failover->round_ms >= 2 * rma->failover_ms) {
        outage_warn(failover, link);
        round_start(failover, link);
    }
}

static void round_advance(struct failover *failover, struct rma_link *link, int elapsed_ms)
{
    int longest_ms = MAX(RETURN_MS, 4 * link->rma->failover_ms);
    bool may_improve;
    if (!failover->stalled && failover->rest_ms < RETURN_MS) {
        failover->rest_ms += elapsed_ms;
    } else if (failover->link != link || failover->is_new) {
        round_start(failover, link);
    } else if (link->pong >= failover->ping) {
        failover->round_ms += elapsed_ms;
        enum way best = round_best(failover, &may_improve);
        if (failover->stalled)
            stall_decide(failover, link, elapsed_ms);
        else if (best < MIN(failover->detour.way, WAY_TCP) &&
                 (!may_improve || failover->round_ms >= link->rma->failover_ms))
            detour_switch(failover, link, best, NULL);
        else if (failover->round_ms >= longest_ms)
            round_start(failover, link);
    }
}

/* Warnings. */

static bool nic_is_down(const struct rma_nic *nic)
{
    static struct nic listed[MAX_NICS];
    size_t count = nic->rma->transport->nics ? nic->rma->transport->nics(listed, MAX_NICS) : 0;
    for (size_t i = 0; i < count; i++)
        if (strcmp(listed[i].name, nic->traffic->nic) == 0)
            return !listed[i].up;
    return false;
}

static void ranks_warn(const struct failover *failover, struct rma_comm *rma)
{
    struct rma_nic *nic = rma->nics[failover->detour.nic];
    enum way way = failover->detour.way;
    const struct spare_nic *spare;
    const struct rma_endpoint *endpoint = endpoint_on(nic, &spare);
    const struct nic_ref *backup =
        endpoint && way_leaves_own_nic(way) ? endpoint->spares[BACKUP].nic_ref : NULL;
    bool is_down = way != WAY_OWN && nic_is_down(nic);
    failover_warn(rma->comm, failover->node,
                  must_format("cannot be reached from %s: %s. The job goes on over %s%s%s.",
                              nic->traffic->nic, is_down ? "its port is down" : failover->cause,
                              way_name(way), backup ? " " : "", backup ? backup->traffic->nic : ""));
    if (way_leaves_own_nic(way))
        nic_suspect(nic);
}

/* The timer. */

/* Returns the time until it needs another call, or INT_MAX once it has been freed. */
static int failover_advance(struct failover *failover, struct rma_comm *rma, int elapsed_ms)
{
    struct rma_link *link = rma->links[failover->node];
    const struct rma_path *path = failover->stalled;
    if (failover->cause)
        ranks_warn(failover, rma);
    free(failover->cause);
    failover->cause = NULL;
    if (path && (path->closed || path->completions != failover->completions))
        failover->stalled = NULL;
    if (link->state == LINK_REPORTED || (!failover->stalled && failover->detour.way == WAY_OWN &&
                                         !failover->lacks_backup && !link->draining)) {
        failover_free(failover);
        return INT_MAX;
    }
    /* A round that is under way may add its detour to those for which the link drains. */
    bool may_join = failover->stalled && failover->link == link && !failover->is_new && !link->drain.sent;
    if (link->state != LINK_OPEN || (link->draining && !may_join) ||
        (!failover->stalled && failover->detour.way == WAY_OWN))
        round_end(failover);
    else
        round_advance(failover, link, elapsed_ms);
    return failover->stalled ? URGENT_TICK_MS : TICK_MS;
}

static void on_tick(int fd, short what, void *rma)
{
    (void)fd, (void)what;
    failover_run(rma);
}

/* A tick counts as no longer than it was meant to be, so suspending this daemon decides nothing. */
void failover_run(struct rma_comm *rma)
{
    int64_t now = monotonic_ms();
    int elapsed_ms = (int)MIN(now - rma->failover_ticked, rma->failover_tick_ms), next_ms = INT_MAX;
    rma_lock(rma);
    for (struct failover *failover = LIST_FIRST(&rma->failovers), *next; failover; failover = next) {
        next = LIST_NEXT(failover, entry);
        int own_ms = failover_advance(failover, rma, elapsed_ms);
        next_ms = MIN(next_ms, own_ms);
    }
    for (uint32_t i = 0; i < rma->nodes; i++) {
        if (rma->links[i] && rma->links[i]->draining && rma->links[i]->state == LINK_OPEN) {
            link_drain(rma->links[i], elapsed_ms);
            next_ms = URGENT_TICK_MS;
        }
    }
    if (links_sweep(rma))
        next_ms = MIN(next_ms, TICK_MS);
    if (adds_advance(rma))
        next_ms = URGENT_TICK_MS;
    rma_unlock(rma);
    rma->failover_ticked = now;
    rma->failover_tick_ms = next_ms == INT_MAX ? 0 : next_ms;
    if (!rma->failover_timer)
        rma->failover_timer = must_event(-1, 0, on_tick, rma);
    if (rma->failover_tick_ms)
        event_arm(rma->failover_timer, next_ms);
}

void failover_stop(struct rma_comm *rma)
{
    if (rma->failover_timer)
        event_free(rma->failover_timer);
    rma->failover_timer = NULL;
}

void failover_end(struct rma_comm *rma)
{
    for (struct failover *failover = LIST_FIRST(&rma->failovers), *next; failover; failover = next) {
        next = LIST_NEXT(failover, entry);
        failover_free(failover);
    }
}
