/* Counts bytes by NIC, and describes NICs, paths and queues for ferryctl. */
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/cluster/data_sockets.h"
#include "daemon/rma/failover.h"
#include "daemon/rma/rma.h"

enum { PAGE_NICS = 64, MAX_NICS = 1024, MAX_DETOURS = 8 };

static struct nic_traffic *counted;

static struct nic_traffic *traffic_find(const char *nic)
{
    struct nic_traffic *traffic = counted;
    while (traffic && strcmp(traffic->nic, nic) != 0)
        traffic = traffic->next;
    return traffic;
}

struct nic_traffic *traffic_get(const char *nic)
{
    struct nic_traffic *traffic = traffic_find(nic);
    if (traffic)
        return traffic;
    traffic = must_alloc(sizeof *traffic);
    *traffic = (struct nic_traffic){.next = counted, .nic = must_copy(nic, LIMIT_NAME_BYTES)};
    pthread_mutex_init(&traffic->share.lock, NULL);
    return counted = traffic;
}

struct degraded {
    const struct rma_comm *rma;
    const char *only;
    char (*texts)[LIMIT_REASON_BYTES];
    uint32_t count;
};

static void degraded_add(struct degraded *degraded, const char *nic, uint32_t other, const char *way)
{
    if (degraded->only && strcmp(degraded->only, nic) != 0)
        return;
    if (degraded->texts && degraded->count < MAX_DETOURS)
        snprintf(degraded->texts[degraded->count], LIMIT_REASON_BYTES,
                 "from %s to the node of rank %u: over %s", nic, degraded->rma->first_rank[other], way);
    degraded->count++;
}

/* Counts the paths that avoid that NIC, or with NULL any. With `texts`, also describes the first of them. */
static uint32_t degraded_count(const struct comm *comm, const char *nic, char (*texts)[LIMIT_REASON_BYTES])
{
    struct rma_comm *rma = rma_comm_find(comm);
    struct degraded degraded = {rma, nic, texts, 0};
    const struct failover *failover;
    if (!rma || !rma->failover_count)
        return 0;
    for (uint32_t other = 0; other < rma->nodes; other++)
        if (data_route_is_alternate(comm, other))
            degraded_add(&degraded, comm->peer_config.interface, other, "an alternate interface");
    links_lock(rma);
    LIST_FOREACH (failover, &rma->failovers, entry)
        if (failover->detour.way != WAY_OWN)
            degraded_add(&degraded, rma->nics[failover->detour.nic]->traffic->nic, failover->node,
                         way_name(failover->detour.way));
    links_unlock(rma);
    return degraded.count;
}

Ferry__PathsReport *rma_report_paths(const struct comm *comm)
{
    static char texts[MAX_DETOURS][LIMIT_REASON_BYTES], *list[MAX_DETOURS];
    static Ferry__PathsReport report;
    const struct rma_comm *rma = rma_comm_find(comm);
    if (!rma || !rma->failover_count)
        return NULL;
    ferry__paths_report__init(&report);
    report.failovers = rma->failover_count;
    report.degraded = degraded_count(comm, NULL, texts);
    report.detours = list;
    for (; report.n_detours < MIN(report.degraded, MAX_DETOURS); report.n_detours++)
        list[report.n_detours] = texts[report.n_detours];
    return &report;
}

Ferry__NicReport nic_describe(struct nic *nic, enum transport_kind kind)
{
    const struct nic_traffic *traffic = traffic_find(nic->name);
    Ferry__NicReport report = FERRY__NIC_REPORT__INIT;
    report.name = nic->name;
    report.transport = kind;
    report.capabilities = transports[kind]->info->capabilities;
    report.provider = nic->provider;
    report.address = nic->address;
    report.megabits = nic->megabits;
    report.up = nic->up;
    report.reaches_gpu = nic->reaches_gpu;
    report.has_gpu_path = true;
    report.gpu_path = nic->gpu_path;
    report.put_bytes = traffic ? __atomic_load_n(&traffic->put_bytes, __ATOMIC_RELAXED) : 0;
    report.get_bytes = traffic ? __atomic_load_n(&traffic->get_bytes, __ATOMIC_RELAXED) : 0;
    report.has_failovers = report.has_degraded_paths = true;
    report.failovers = traffic ? traffic->failovers : 0;
    for (const struct comm *comm = TAILQ_FIRST(&comms); comm && report.failovers;
         comm = TAILQ_NEXT(comm, link))
        report.degraded_paths += degraded_count(comm, nic->name, NULL);
    return report;
}

/* The cursor advances by MAX_NICS for each transport, starting with the preferred one. */
void rma_report_nics(struct client *viewer, uint64_t cursor)
{
    static struct nic nics[MAX_NICS];
    Ferry__NicReport rows[PAGE_NICS], *list[PAGE_NICS];
    Ferry__Report report = FERRY__REPORT__INIT;
    report.nics = list;
    if (cursor / MAX_NICS < TRANSPORT_COUNT) {
        enum transport_kind kind = TRANSPORT_COUNT - 1 - cursor / MAX_NICS;
        size_t count = transports[kind]->nics ? transports[kind]->nics(nics, MAX_NICS) : 0;
        size_t at = cursor % MAX_NICS;
        for (; at < count && report.n_nics < PAGE_NICS; at++, report.n_nics++) {
            rows[report.n_nics] = nic_describe(&nics[at], kind);
            list[report.n_nics] = &rows[report.n_nics];
        }
        report.next = cursor - cursor % MAX_NICS + (at < count ? at : MAX_NICS);
    }
    client_reply(viewer, NOTIFICATION(REPORT, report, &report));
}

void rma_report_queues(struct client *viewer, const struct local_rank *local_rank)
{
    Ferry__QueueReport rows[LIMIT_RANK_QUEUES], *list[LIMIT_RANK_QUEUES];
    Ferry__Report report = FERRY__REPORT__INIT;
    report.queues = list;
    report.next = local_rank ? local_rank->serial + 1 : 0;
    struct rma_comm *rma = local_rank ? rma_comm_find(local_rank->comm) : NULL;
    if (rma) {
        const struct rma_queue *queue;
        rma_lock(rma);
        TAILQ_FOREACH (queue, &rma->queues, entry) {
            if (!queue->page || queue->endpoint->rank != global_rank(local_rank))
                continue;
            Ferry__QueueReport *row = &rows[report.n_queues];
            ferry__queue_report__init(row);
            row->pid = local_rank->client->pid;
            row->comm = local_rank->comm->id;
            row->rank = queue->endpoint->rank;
            row->number = queue->number;
            row->transport = queue->endpoint->rma->kind;
            row->nic = queue->endpoint->nic_ref->traffic->nic;
            row->polled = queue->polled;
            row->taken = queue->taken;
            row->completed = queue->completed;
            row->failure = (uint32_t)queue->failure;
            row->put_bytes = queue->put_bytes;
            row->get_bytes = queue->get_bytes;
            row->local_bytes = queue->local_bytes;
            row->signals = queue->signals;
            list[report.n_queues++] = row;
        }
        rma_unlock(rma);
    }
    client_reply(viewer, NOTIFICATION(REPORT, report, &report));
}
