/* Counts bytes by NIC, and describes NICs and queues for ferryctl. */
#include <string.h>

#include "daemon/gin/engine.h"
#include "daemon/gin/queue.h"
#include "daemon/peers/streams.h"

enum { PAGE_NICS = 64, MOST_NICS = 1024 };

static struct traffic *counted;

static struct traffic *traffic_find(const char *nic)
{
    struct traffic *traffic = counted;
    while (traffic && strcmp(traffic->nic, nic) != 0)
        traffic = traffic->next;
    return traffic;
}

struct traffic *traffic_get(const char *nic)
{
    struct traffic *traffic = traffic_find(nic);
    if (traffic)
        return traffic;
    traffic = must_alloc(sizeof *traffic);
    *traffic = (struct traffic){.next = counted, .nic = must_copy(nic, LIMIT_NAME_BYTES)};
    return counted = traffic;
}

Ferry__NicReport nic_describe(struct nic *nic, enum transport_kind kind)
{
    const struct traffic *traffic = traffic_find(nic->name);
    Ferry__NicReport report = FERRY__NIC_REPORT__INIT;
    report.name = nic->name;
    report.transport = kind;
    report.provider = nic->provider;
    report.address = nic->address;
    report.megabits = nic->megabits;
    report.up = nic->up;
    report.reaches_gpu = nic->reaches_gpu;
    report.put_bytes = traffic ? __atomic_load_n(&traffic->put_bytes, __ATOMIC_RELAXED) : 0;
    report.get_bytes = traffic ? __atomic_load_n(&traffic->get_bytes, __ATOMIC_RELAXED) : 0;
    return report;
}

/* The cursor counts MOST_NICS for each transport, the fastest first. */
void engine_report_nics(struct client *viewer, uint64_t cursor)
{
    static struct nic nics[MOST_NICS];
    Ferry__NicReport rows[PAGE_NICS], *list[PAGE_NICS];
    Ferry__Report report = FERRY__REPORT__INIT;
    report.nics = list;
    if (cursor / MOST_NICS < TRANSPORT_COUNT) {
        enum transport_kind kind = TRANSPORT_COUNT - 1 - cursor / MOST_NICS;
        size_t count =
            transports[kind] && transports[kind]->nics ? transports[kind]->nics(nics, MOST_NICS) : 0;
        size_t at = cursor % MOST_NICS;
        for (; at < count && report.n_nics < PAGE_NICS; at++, report.n_nics++) {
            rows[report.n_nics] = nic_describe(&nics[at], kind);
            list[report.n_nics] = &rows[report.n_nics];
        }
        report.next = cursor - cursor % MOST_NICS + (at < count ? at : MOST_NICS);
    }
    client_reply(viewer, NOTICE(REPORT, report, &report));
}

static Ferry__QueueReport queue_describe(const struct queue *queue, const struct member *member)
{
    Ferry__QueueReport row = FERRY__QUEUE_REPORT__INIT;
    row.pid = member->client->pid;
    row.comm = member->comm->id;
    row.rank = queue->endpoint->rank;
    row.number = queue->number;
    row.transport = queue->endpoint->mesh->kind;
    row.nic = queue->endpoint->berth->traffic->nic;
    row.polled = queue->polled;
    row.taken = queue->taken;
    row.completed = queue->completed;
    row.failure = (uint32_t)queue->failure;
    row.put_bytes = queue->put_bytes;
    row.get_bytes = queue->get_bytes;
    row.local_bytes = queue->local_bytes;
    row.signals = queue->signals;
    return row;
}

void engine_report_queues(struct client *viewer, const struct member *member)
{
    Ferry__QueueReport rows[LIMIT_RANK_QUEUES], *list[LIMIT_RANK_QUEUES];
    Ferry__Report report = FERRY__REPORT__INIT;
    report.queues = list;
    report.next = member ? member->serial + 1 : 0;
    struct mesh *mesh = member ? mesh_find(member->comm) : NULL;
    if (mesh) {
        const struct queue *queue;
        mesh_lock(mesh);
        TAILQ_FOREACH (queue, &mesh->queues, entry) {
            if (queue->page && queue->endpoint->rank == peers_rank(member)) {
                rows[report.n_queues] = queue_describe(queue, member);
                list[report.n_queues] = &rows[report.n_queues];
                report.n_queues++;
            }
        }
        mesh_unlock(mesh);
    }
    client_reply(viewer, NOTICE(REPORT, report, &report));
}
