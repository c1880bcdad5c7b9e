/* Describes the last few seconds of a node's devices and links, for finding what is slow. */
#include <sys/param.h>

#include "daemon/recorder/recorder.h"
#include "daemon/rma/rma.h"
#include "ipc/hash.h"

enum {
    DEVICE_COMMS = 12,
    PIECE_DEVICES = 32,
    NODE_RATES = 64,
    MOST_AGE_MS = 4000, /* older slices have left the timeline */
};

struct device_row {
    Ferry__DeviceTimes times;
    Ferry__CommTimes comms[DEVICE_COMMS], *list[DEVICE_COMMS];
    uint32_t inside[DEVICE_COMMS][TIMING_SLICES];
};

struct rate_row {
    Ferry__LinkRate rate;
    uint32_t busy[TIMING_SLICES];
    uint64_t bytes[TIMING_SLICES], total_busy;
};

struct node_timings {
    int64_t start;      /* of the first slice */
    struct table comms; /* those that the devices have used */
    const struct comm *visited;
    struct rate_row rates[NODE_RATES];
    size_t rate_count;
};

/* Returns whether the rank's device has run any operation. */
static bool device_describe(struct node_timings *timings, struct local_rank *local_rank,
                            struct device_row *row)
{
    struct local_rank *other;
    uint64_t first = local_rank->serial;

    ferry__device_times__init(&row->times);
    row->times.comms = row->list;
    TABLE_EACH (&local_rank->client->local_ranks, other) {
        size_t at = row->times.n_comms;
        if (other != local_rank && !ranks_share_device(local_rank, other))
            continue;
        first = MIN(first, other->serial);
        if (at == DEVICE_COMMS || other->comm->ranks < 2)
            continue;
        Ferry__CommTimes *times = row->list[at] = &row->comms[at];
        ferry__comm_times__init(times);
        times->inside = row->inside[at];
        if (!timeline_slice(other, timings->start, times))
            continue;
        times->comm = other->comm->id;
        times->rank = global_rank(other);
        times->size = other->comm->ranks;
        row->times.n_comms++;
        if (!table_find(&timings->comms, other->comm->serial))
            must(table_add(&timings->comms, other->comm->serial, other->comm));
    }
    row->times.id = hash_word(node.identity, first);
    row->times.pid = local_rank->client->pid;
    row->times.rank = global_rank(local_rank);
    return row->times.n_comms != 0;
}

/* The totals at the last sample that is not after `time`, or else at the first. */
static const Ferry__LinkSample *sample_at(const Ferry__LinkReport *link, int64_t time)
{
    size_t at = 0;
    while (at + 1 < link->n_samples && link->samples[at + 1]->time <= time)
        at++;
    return link->samples[at];
}

/* Keeps the busiest, which include any that are slow. */
static void rate_add(void *context, Ferry__LinkReport *link)
{
    struct node_timings *timings = context;
    struct rate_row row = {FERRY__LINK_RATE__INIT, {0}, {0}, 0}, *least = timings->rates;

    for (int slice = 0; slice < TIMING_SLICES; slice++) {
        const Ferry__LinkSample *from = sample_at(link, timings->start + slice * TIMING_SLICE_NS),
                                *to = sample_at(link, timings->start + (slice + 1) * TIMING_SLICE_NS);
        row.bytes[slice] = to->busy_bytes - from->busy_bytes;
        row.total_busy += row.busy[slice] = (uint32_t)((to->busy - from->busy) / 1000);
    }
    row.rate.comm = timings->visited->id;
    row.rate.nic = link->nic;
    row.rate.rank = link->rank;
    row.rate.peer = link->peer;
    row.rate.from = link->from;
    row.rate.to = link->to;
    if (row.total_busy && timings->rate_count < NODE_RATES) {
        timings->rates[timings->rate_count++] = row;
        return;
    }
    for (struct rate_row *kept = timings->rates; kept < timings->rates + timings->rate_count; kept++)
        least = kept->total_busy < least->total_busy ? kept : least;
    if (row.total_busy > least->total_busy)
        *least = row;
}

static void rates_emit(struct node_timings *timings, Ferry__CommReport piece, piece_function *emit,
                       void *context)
{
    Ferry__LinkRate *list[NODE_RATES];
    const struct comm *comm;

    TABLE_EACH (&timings->comms, comm) {
        timings->visited = comm;
        rma_visit_links(comm, rate_add, timings);
    }
    for (piece.rates = list; piece.n_rates < timings->rate_count; piece.n_rates++) {
        struct rate_row *row = &timings->rates[piece.n_rates];
        row->rate.n_busy = row->rate.n_bytes = TIMING_SLICES;
        row->rate.busy = row->busy;
        row->rate.bytes = row->bytes;
        list[piece.n_rates] = &row->rate;
    }
    if (piece.n_rates)
        emit(context, &piece);
}

void recorder_report_timings(const struct comm *comm, uint32_t age_ms, piece_function *emit, void *context)
{
    static struct device_row rows[PIECE_DEVICES];
    Ferry__DeviceTimes *list[PIECE_DEVICES];
    Ferry__CommReport piece = recorder_piece(comm);
    struct node_timings timings = {.start = piece.monotonic - (int64_t)age_ms * 1000000 - TIMELINE_BIN_NS -
                                            TIMING_SLICES * TIMING_SLICE_NS};

    if (!comm->formed || age_ms > MOST_AGE_MS)
        return;
    piece.devices = list;
    for (uint32_t slot = 0; slot < comm->local_size; slot++) {
        struct local_rank *local_rank = comm->slots[slot].local_rank;
        list[piece.n_devices] = &rows[piece.n_devices].times;
        piece.n_devices += local_rank && device_describe(&timings, local_rank, &rows[piece.n_devices]);
        if (piece.n_devices == PIECE_DEVICES || (piece.n_devices && slot + 1 == comm->local_size)) {
            emit(context, &piece);
            piece.n_devices = 0;
        }
    }
    rates_emit(&timings, piece, emit, context);
    table_free(&timings.comms);
}
