/* Gives each of a communicator's NICs a worker, and polls its queues and its transport there. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "daemon/rma/queue.h"

void nic_notify(struct rma_nic *nic, enum nic_news news)
{
    nic->news |= news;
    worker_wake(nic->net.worker);
}

void nics_notify(struct rma_comm *rma, enum nic_news news)
{
    for (uint32_t i = 0; i < rma->nic_count; i++)
        nic_notify(rma->nics[i], news);
}

static unsigned news_take(struct rma_nic *nic, unsigned wanted)
{
    return nic->news & wanted ? atomic_fetch_and(&nic->news, ~wanted) & wanted : 0;
}

static void failed_paths_close(struct rma_nic *nic)
{
    struct rma_path *path;
    links_lock(nic->rma);
    TABLE_EACH (&nic->paths, path)
        if (!path->closed && path->link->state != LINK_OPEN && paths_close(path->link, nic->net.worker))
            link_schedule(path->link);
    links_unlock(nic->rma);
}

static void traffic_add(uint64_t *total, uint64_t *recent)
{
    if (*recent)
        __atomic_fetch_add(total, *recent, __ATOMIC_RELAXED);
    *recent = 0;
}

/* Queues run first, so that what they post is sent in the same poll. */
static enum poll_result nic_poll(struct rma_nic *nic)
{
    struct rma_comm *rma = nic->rma;
    unsigned news = news_take(nic, NEWS_ANY | NEWS_MESSAGE | NEWS_KEYS);
    if (news & NEWS_KEYS)
        key_caches_clear(nic);
    if (news & NEWS_MESSAGE)
        paths_take_messages(nic);
    enum poll_result queues = queues_poll(nic);
    traffic_add(&nic->traffic->put_bytes, &nic->put_bytes);
    traffic_add(&nic->traffic->get_bytes, &nic->get_bytes);
    bool moved = rma->transport->progress && rma->transport->progress(&nic->net);
    moved |= nic->fallback.state && rma->fallback->transport->progress(&nic->fallback);
    link_timeouts_check(nic);
    enum poll_result links = nic->index == 0 && rma->pending_count ? links_poll(rma) : POLLER_IDLE;
    if (news_take(nic, NEWS_FAILURE)) {
        failed_paths_close(nic);
        moved = true;
    }
    return moved || news & NEWS_MESSAGE ? POLLER_BUSY : MAX(queues, links);
}

/* Either this sees the news, or nic_notify() sees that the worker sleeps. */
static enum poll_result nic_arm(struct rma_nic *nic, bool armed)
{
    const struct rma_comm *rma = nic->rma;
    enum poll_result result = queues_arm(nic, armed);
    if (armed && ((rma->transport->arm && !rma->transport->arm(&nic->net)) ||
                  (nic->fallback.state && !rma->fallback->transport->arm(&nic->fallback)) || nic->news))
        return POLLER_BUSY;
    bool waits = nic->net.needs_polling || (nic->index == 0 && rma->pending_count);
    return waits ? MAX(result, POLLER_WAITING) : result;
}

static enum poll_result on_poll(struct poller *poller)
{
    enum poll_result result = POLLER_IDLE;
    for (struct rma_nic *nic = CONTAINER_OF(poller, struct rma_nic, poller); nic; nic = nic->next_spare) {
        enum poll_result own = nic_poll(nic);
        result = MAX(result, own);
    }
    return result;
}

static enum poll_result on_arm(struct poller *poller, bool armed)
{
    enum poll_result result = POLLER_IDLE;
    for (struct rma_nic *nic = CONTAINER_OF(poller, struct rma_nic, poller); nic; nic = nic->next_spare) {
        enum poll_result own = nic_arm(nic, armed);
        result = MAX(result, own);
    }
    return result;
}

static struct rma_nic *nic_new(struct rma_comm *rma, struct nic_ref *nic_ref, struct worker *worker,
                               char *reason)
{
    struct rma_nic *nic = must_alloc(sizeof *nic);
    *nic = (struct rma_nic){.net = {.worker = worker,
                                    .node = rma->node,
                                    .nodes = rma->nodes,
                                    .account = {.uid = rma->account.uid, .user = rma->account.user}},
                            .rma = rma,
                            .index = rma->nic_count,
                            .traffic = nic_ref->traffic};
    STAILQ_INIT(&nic->inbox);
    TAILQ_INIT(&nic->queues);
    if (nic_ref->transport->comm_open && !nic_ref->transport->comm_open(&nic->net, nic_ref->iface, reason)) {
        account_close(&nic->net.account);
        free(nic);
        return NULL;
    }
    if (!rma->nic_count) {
        rma->transport = nic_ref->transport;
        rma->worker = worker;
    }
    rma->nics[rma->nic_count++] = nic;
    rma->workers |= worker_bit(worker);
    return nic;
}

struct rma_nic *nic_get(struct rma_comm *rma, struct nic_ref *nic_ref, unsigned user, char *reason)
{
    bool has_paths = transport_has_paths(nic_ref->transport);
    for (uint32_t i = 0; i < rma->nic_count; i++)
        if (!has_paths || (rma->nics[i]->traffic == nic_ref->traffic && !rma->nics[i]->is_spare))
            return rma->nics[i];
    struct worker *worker = worker_choose(nic_ref->iface->nic.name, nic_ref->iface->device, !has_paths);
    if (!worker) {
        snprintf(reason, LIMIT_REASON_BYTES, "the daemon cannot start a progress thread: %m");
        return NULL;
    }
    uint64_t locked = rma->workers | worker_bit(worker);
    workers_lock(locked);
    struct rma_nic *nic = nic_new(rma, nic_ref, worker, reason);
    if (nic) {
        nic->poller = (struct poller){.user = user, .poll = on_poll, .arm = on_arm};
        worker_add(worker, &nic->poller);
    }
    workers_unlock(locked);
    return nic;
}

struct rma_nic *nic_add_spare(struct rma_nic *owner, struct nic_ref *nic_ref, char *reason)
{
    struct rma_nic *nic = nic_new(owner->rma, nic_ref, owner->net.worker, reason);
    if (nic) {
        nic->is_spare = true;
        nic->next_spare = owner->next_spare;
        owner->next_spare = nic;
    }
    return nic;
}

void nic_free(struct rma_nic *nic)
{
    if (nic->rma->transport->comm_close)
        nic->rma->transport->comm_close(&nic->net);
    if (nic->fallback.state)
        nic->rma->fallback->transport->comm_close(&nic->fallback);
    if (!nic->is_spare)
        worker_remove(nic->net.worker, &nic->poller);
    account_close(&nic->net.account);
    table_free(&nic->paths);
    free(nic);
}
