/* Samples ranks and links, and merges a rank's two rings into one list of launches. */
#include "daemon/recorder/recorder.h"

#include <sys/param.h>

#include "daemon/rma/rma.h"
#include "ipc/names.h"

enum {
    SAMPLE_MS = 100,
    SAMPLE_BUDGET_MS = 10, /* since clients choose how much there is to read */
    LINK_SAMPLE_EVERY = 2,
    PIECE_RECORDS = 512,
    MOST_LINKS = 256,
};

static_assert(PIECE_RECORDS * 96 < LIMIT_FRAME_BYTES - 2048, "a piece of records fits in a frame");

/* Goes on where the last call ran out of time. */
static void ranks_sample(void)
{
    static uint64_t first;
    int64_t deadline = monotonic_ms() + SAMPLE_BUDGET_MS;
    struct local_rank *local_rank;

    TAILQ_FOREACH (local_rank, &local_ranks, link) {
        if (local_rank->serial < first)
            continue;
        if (monotonic_ms() > deadline)
            break;
        timeline_update(local_rank);
    }
    first = local_rank ? local_rank->serial : 0;
}

static void on_sample(int fd, short what, void *timer)
{
    static unsigned turns;
    (void)fd, (void)what;
    const struct comm *comm;

    ranks_sample();
    if (++turns % LINK_SAMPLE_EVERY == 0)
        TAILQ_FOREACH (comm, &comms, link)
            rma_sample_links(comm);
    if (!TAILQ_EMPTY(&local_ranks))
        event_arm(timer, SAMPLE_MS);
}

void recorder_watch(void)
{
    static struct event *timer;
    timer_ensure(&timer, on_sample, SAMPLE_MS);
}

Ferry__CommReport recorder_piece(const struct comm *comm)
{
    Ferry__CommReport piece = FERRY__COMM_REPORT__INIT;

    piece.id = comm->id;
    piece.name = comm->name ? comm->name : "";
    piece.formed = comm->formed;
    piece.size = comm->ranks;
    piece.host = node.host;
    piece.monotonic = monotonic_ns();
    piece.realtime = realtime_ns();
    piece.has_size = piece.has_partial = piece.partial = piece.has_monotonic = piece.has_realtime = true;
    return piece;
}

/* Walks a rank's two rings in the order in which their launches ran. */
struct ring_merge {
    const struct comm *comm;
    struct tick_clock clock;
    struct ring_copy copies[RING_COUNT];
    uint32_t next[RING_COUNT];
    uint64_t collectives[RING_COUNT]; /* before `next` */
};

static uint32_t merge_left(const struct ring_merge *merge, enum record_ring ring)
{
    return merge->copies[ring].count - merge->next[ring];
}

/* Launches that have yet to be entered come last. */
static enum record_ring merge_choose(const struct ring_merge *merge)
{
    if (!merge_left(merge, RING_EAGER) || !merge_left(merge, RING_REPLAYS))
        return merge_left(merge, RING_EAGER) ? RING_EAGER : RING_REPLAYS;
    uint64_t eager = merge->copies[RING_EAGER].records[merge->next[RING_EAGER]].entered;
    uint64_t replay = merge->copies[RING_REPLAYS].records[merge->next[RING_REPLAYS]].entered;
    return eager && eager <= replay ? RING_EAGER : RING_REPLAYS;
}

static bool kind_has_root(unsigned kind)
{
    return kind == OPERATION_REDUCE || kind == OPERATION_BROADCAST || kind == OPERATION_GATHER ||
           kind == OPERATION_SCATTER;
}

static Ferry__Record__Kind kind_to_store(unsigned kind)
{
    const ProtobufCEnumValue *stored = protobuf_c_enum_descriptor_get_value_by_name(
        &ferry__record__kind__descriptor, kind == RECORD_ONE_SIDED ? "OneSided" : operation_name(kind));
    return stored ? (Ferry__Record__Kind)stored->value : FERRY__RECORD__KIND__unknown;
}

static Ferry__Record merge_take(struct ring_merge *merge)
{
    enum record_ring ring = merge_choose(merge);
    const struct record *record = &merge->copies[ring].records[merge->next[ring]++];
    const struct launch_summary *summary = &record->summary;
    bool is_collective = summary->kind < OPERATION_SEND;
    Ferry__Record row = FERRY__RECORD__INIT;

    row.kind = kind_to_store(summary->kind);
    row.type = summary->type;
    row.bytes = summary->bytes;
    row.operations = summary->operations;
    row.has_peer = !is_collective || kind_has_root(summary->kind);
    row.peer = is_collective ? summary->peer : job_rank_of(merge->comm, summary->peer);
    row.has_number = is_collective;
    row.number = merge->collectives[RING_EAGER] + merge->collectives[RING_REPLAYS] + 1;
    row.has_replayed = row.replayed = ring == RING_REPLAYS;
    row.has_enqueued = !row.replayed;
    row.enqueued = (int64_t)record->enqueued;
    row.has_entered = record->entered != 0;
    row.entered = tick_clock_ns(&merge->clock, record->entered);
    row.has_ended = record_has_ended(record);
    row.ended = tick_clock_ns(&merge->clock, record->ended);
    if (record->entered == RECORD_UNTIMED)
        row.entered = row.ended = row.enqueued;
    merge->collectives[ring] = record->collectives;
    return row;
}

/* No kernel starts before it is enqueued, and one on an idle GPU starts within microseconds. */
static void clock_tighten(struct tick_clock *clock, const struct ring_copy *eager)
{
    int64_t least = INT64_MAX;

    for (const struct record *record = eager->records; record < eager->records + eager->count; record++)
        if (record->entered > RECORD_UNTIMED && record->enqueued <= (uint64_t)clock->ns + UINT32_MAX)
            least = MIN(least, tick_clock_ns(clock, record->entered) - (int64_t)record->enqueued);
    if (least != INT64_MAX)
        clock->ns -= least;
}

/* Numbers are known only after the first record of each ring that has lost some, so the list starts there. */
static void merge_start(struct ring_merge *merge, struct local_rank *local_rank, uint32_t most_records)
{
    merge->comm = local_rank->comm;
    merge->clock = timeline_clock(local_rank);
    for (enum record_ring ring = 0; ring < RING_COUNT; ring++) {
        ring_read(local_rank->status, ring, 0, &merge->copies[ring]);
        merge->collectives[ring] = merge->next[ring] = 0;
    }
    if (merge->clock.ticks)
        clock_tighten(&merge->clock, &merge->copies[RING_EAGER]);
    for (enum record_ring ring = 0; ring < RING_COUNT; ring++)
        while (merge->copies[ring].first && merge->copies[ring].count && !merge->next[ring])
            merge_take(merge);
    while (merge_left(merge, RING_EAGER) + merge_left(merge, RING_REPLAYS) > most_records)
        merge_take(merge);
}

void recorder_report_rank(struct local_rank *local_rank, uint32_t most_records, piece_function *emit,
                          void *context)
{
    static struct ring_merge merge;
    static Ferry__Record rows[PIECE_RECORDS], *list[PIECE_RECORDS];
    Ferry__RankRecords records = FERRY__RANK_RECORDS__INIT;

    if (!local_rank->comm->formed)
        return;
    merge_start(&merge, local_rank, most_records);
    records.rank = global_rank(local_rank);
    records.records = list;
    for (uint32_t left = merge_left(&merge, RING_EAGER) + merge_left(&merge, RING_REPLAYS); left > 0;) {
        for (records.n_records = 0; left > 0 && records.n_records < PIECE_RECORDS; left--) {
            rows[records.n_records] = merge_take(&merge);
            list[records.n_records] = &rows[records.n_records];
            records.n_records++;
        }
        Ferry__CommReport piece = recorder_piece(local_rank->comm);
        piece.n_records = 1;
        piece.records = &(Ferry__RankRecords *){&records};
        emit(context, &piece);
    }
}

struct report_sink {
    const struct comm *comm;
    piece_function *emit;
    void *context;
    uint32_t links;
};

static void link_report(void *context, Ferry__LinkReport *link)
{
    struct report_sink *sink = context;
    Ferry__CommReport piece = recorder_piece(sink->comm);

    piece.n_links = 1;
    piece.links = &link;
    if (sink->links++ < MOST_LINKS)
        sink->emit(sink->context, &piece);
}

void recorder_report_links(const struct comm *comm, piece_function *emit, void *context)
{
    rma_sample_links(comm);
    rma_visit_links(comm, link_report, &(struct report_sink){comm, emit, context, 0});
}
