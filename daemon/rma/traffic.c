/* Measures each path's bytes, rate and delay, and keeps samples of them. */
#include <sys/param.h>

#include "daemon/rma/queue.h"
#include "daemon/rma/rma.h"

enum {
    LARGE_BYTES = 4 << 10, /* a smaller transfer says little about a link's rate */
    TIMED_EVERY = 32,      /* of the smaller transfers, to keep them cheap */
};

struct path_sample {
    int64_t time;
    struct path_totals totals;
};

struct path_samples {
    int64_t checked;
    uint64_t count;
    struct path_sample ring[LINK_SAMPLES];
};

static void total_add(uint64_t *total, uint64_t amount)
{
    __atomic_store_n(total, *total + amount, __ATOMIC_RELAXED);
}

/*
 * Paths share their NIC's rate, so its time is divided equally among those with a large transfer in flight.
 * Returns the time that a path would have got so far if it had always had one.
 */
static int64_t share_advance(struct nic_traffic *nic, int64_t now, int more_paths)
{
    pthread_mutex_lock(&nic->share.lock);
    if (nic->share.paths && now > nic->share.updated)
        nic->share.ns += (now - nic->share.updated) / nic->share.paths;
    nic->share.updated = MAX(nic->share.updated, now);
    nic->share.paths += more_paths;
    int64_t ns = nic->share.ns;
    pthread_mutex_unlock(&nic->share.lock);
    return ns;
}

/* The start of its worker's round, which costs no reading of the clock. */
static int64_t path_now(const struct rma_path *path)
{
    return worker_now(path->nic->net.worker);
}

static bool op_is_large(const struct inflight_op *op)
{
    return op->transfer.size >= LARGE_BYTES && !link_is_local(op->path->link);
}

void inflight_post(const struct rma_queue *queue, struct inflight_op *op)
{
    struct path_traffic *traffic = &op->path->traffic;
    bool is_large = op_is_large(op);

    total_add(&traffic->totals.bytes, op->transfer.size);
    if (traffic->posted++ % TIMED_EVERY == 0 || is_large) {
        __atomic_store_n(&traffic->rank, queue->endpoint->rank, __ATOMIC_RELAXED);
        __atomic_store_n(&traffic->peer, op->transfer.rank, __ATOMIC_RELAXED);
        op->posted = path_now(op->path);
        if (is_large && !op->path->closed && traffic->large++ == 0)
            traffic->busy_since = share_advance(op->path->nic->traffic, op->posted, 1);
    }
    op->path->transport->post(&op->path->net, &op->transfer);
}

void traffic_note_done(const struct inflight_op *op)
{
    struct path_traffic *traffic = &op->path->traffic;
    int64_t now = path_now(op->path);

    total_add(&traffic->totals.timed, 1);
    total_add(&traffic->totals.delay, (uint64_t)(now - op->posted));
    if (!op_is_large(op) || !traffic->large)
        return;
    int64_t share = share_advance(op->path->nic->traffic, now, --traffic->large ? 0 : -1);
    total_add(&traffic->totals.busy, (uint64_t)(share - traffic->busy_since));
    total_add(&traffic->totals.busy_bytes, op->transfer.size);
    traffic->busy_since = share;
}

void traffic_note_closed(struct rma_path *path)
{
    if (path->traffic.large)
        share_advance(path->nic->traffic, path_now(path), -1);
    path->traffic.large = 0;
}

static void paths_visit(const struct comm *comm, void (*visit)(struct rma_path *path, void *context),
                        void *context)
{
    struct rma_comm *rma = rma_comm_find(comm);

    for (uint32_t other = 0; rma && rma->links && other < rma->nodes; other++) {
        struct rma_link *link = rma->links[other];
        if (!link || link_is_local(link))
            continue;
        /* Paths are added only at the head, and none is removed. */
        links_lock(rma);
        struct rma_path *path = SLIST_FIRST(&link->paths);
        links_unlock(rma);
        for (; path; path = SLIST_NEXT(path, entry))
            visit(path, context);
    }
}

/* After a pause the old totals are repeated, to show when the traffic began. */
static void path_sample(struct rma_path *path, void *context)
{
    struct path_traffic *traffic = &path->traffic;
    const struct path_totals *live = &traffic->totals;
    struct path_sample sample = {
        *(const int64_t *)context,
        {__atomic_load_n(&live->bytes, __ATOMIC_RELAXED), __atomic_load_n(&live->busy, __ATOMIC_RELAXED),
         __atomic_load_n(&live->busy_bytes, __ATOMIC_RELAXED),
         __atomic_load_n(&live->timed, __ATOMIC_RELAXED), __atomic_load_n(&live->delay, __ATOMIC_RELAXED)}};

    if (!traffic->samples)
        traffic->samples = must_alloc(sizeof *traffic->samples);
    struct path_samples *samples = traffic->samples;
    struct path_sample last = samples->ring[(samples->count - 1) % LINK_SAMPLES];
    if (sample.totals.bytes != last.totals.bytes || sample.totals.timed != last.totals.timed) {
        if (!samples->count || last.time != samples->checked)
            samples->ring[samples->count++ % LINK_SAMPLES] =
                (struct path_sample){samples->checked ? samples->checked : traffic->opened, last.totals};
        samples->ring[samples->count++ % LINK_SAMPLES] = sample;
    }
    samples->checked = sample.time;
}

void rma_sample_links(const struct comm *comm)
{
    paths_visit(comm, path_sample, &(int64_t){monotonic_ns()});
}

struct link_visitor {
    void (*visit)(void *context, Ferry__LinkReport *link);
    void *context;
};

static void path_describe(struct rma_path *path, void *context)
{
    const struct link_visitor *visitor = context;
    const struct path_samples *samples = path->traffic.samples;
    Ferry__LinkSample rows[LINK_SAMPLES], *list[LINK_SAMPLES];
    Ferry__LinkReport link = FERRY__LINK_REPORT__INIT;

    if (!samples || !samples->count)
        return;
    link.nic = path->nic->traffic->nic;
    link.rank = __atomic_load_n(&path->traffic.rank, __ATOMIC_RELAXED);
    link.peer = __atomic_load_n(&path->traffic.peer, __ATOMIC_RELAXED);
    link.from = path->link->rma->node * LIMIT_COMM_NICS + path->nic->index;
    link.to = path->link->node * LIMIT_COMM_NICS + path->remote;
    link.samples = list;
    for (uint64_t at = samples->count > LINK_SAMPLES ? samples->count - LINK_SAMPLES : 0; at < samples->count;
         at++, link.n_samples++) {
        const struct path_sample *sample = &samples->ring[at % LINK_SAMPLES];
        Ferry__LinkSample *row = list[link.n_samples] = &rows[link.n_samples];
        ferry__link_sample__init(row);
        row->time = sample->time;
        row->bytes = sample->totals.bytes;
        row->busy = sample->totals.busy;
        row->busy_bytes = sample->totals.busy_bytes;
        row->timed = sample->totals.timed;
        row->delay = sample->totals.delay;
    }
    visitor->visit(visitor->context, &link);
}

void rma_visit_links(const struct comm *comm, void (*visit)(void *context, Ferry__LinkReport *link),
                     void *context)
{
    paths_visit(comm, path_describe, &(struct link_visitor){visit, context});
}
