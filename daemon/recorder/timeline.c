/* Adds up the time that a rank spends in operations, in bins that cover the last few seconds. */
#include <string.h>
#include <sys/param.h>

#include "daemon/recorder/recorder.h"

enum {
    BIN_NS = TIMELINE_BIN_NS,
    BINS = 640,
    DRIFT_PARTS = 10000, /* a GPU's clock gains or loses less than one part in this many */
};

/* Keeps a client's numbers from overflowing: about 18 years. */
#define MOST_NS 0x1p59

struct ring_cursor {
    uint64_t next;   /* the first record that has not been counted in full */
    int64_t counted; /* the time up to which the ring has been counted */
};

struct timeline {
    struct tick_clock clock;
    bool on_gpu;
    uint64_t newest;      /* the latest ticks in any record */
    bool involves_others; /* of that record */
    int64_t updated;
    struct ring_cursor cursors[RING_COUNT];
    int64_t last_collective, last_transfer; /* when one was last counted */
    uint64_t total;
    uint32_t bins[BINS]; /* by time / BIN_NS, modulo their number, up to that of `updated` */
};

int64_t tick_clock_ns(const struct tick_clock *clock, uint64_t ticks)
{
    double since = (double)(int64_t)(ticks - clock->ticks) * clock->ns_per_tick;
    return clock->ns + (int64_t)MAX(MIN(since, MOST_NS), -MOST_NS);
}

static uint64_t ticks_newest(const struct ring_copy *copy, uint64_t newest)
{
    for (const struct record *record = copy->records; record < copy->records + copy->count; record++)
        newest = MAX(newest, record_has_ended(record) ? record->ended : record->entered);
    return newest;
}

/* A GPU's clock cannot be read from here. No time that it wrote is in the future, so the estimate is the
 * latest that this allows. It is late by the age at which the freshest time so far was read. */
static void clock_correct(struct tick_clock *clock, uint64_t newest, int64_t now)
{
    int64_t estimate = tick_clock_ns(clock, newest);

    estimate += (estimate - clock->ns) / DRIFT_PARTS;
    clock->ns = clock->ticks ? MAX(MIN(estimate, now), 0) : now;
    clock->ticks = newest;
}

/* Counts that share of the time from where the cursor is, or from `start` if later, until `end`. */
static void time_count(struct timeline *timeline, struct ring_cursor *cursor, int64_t start, int64_t end,
                       double share)
{
    int64_t oldest = (timeline->updated / BIN_NS - BINS + 1) * BIN_NS;

    start = MAX(start, cursor->counted);
    end = MIN(end, timeline->updated);
    if (end <= start)
        return;
    cursor->counted = end;
    timeline->total += (uint64_t)((double)(end - start) * share);
    for (int64_t at = MAX(start, oldest), until; at < end; at = until) {
        until = MIN(end, (at / BIN_NS + 1) * BIN_NS);
        timeline->bins[at / BIN_NS % BINS] += (uint32_t)((double)(until - at) * share);
    }
}

/* Records that were overwritten unread are taken to be like those that followed. */
static void gap_count(struct timeline *timeline, struct ring_cursor *cursor, const struct ring_copy *copy,
                      int64_t since)
{
    uint64_t inside = 0, first = copy->records[0].entered, last = first;

    for (const struct record *record = copy->records; record < copy->records + copy->count; record++) {
        if (record_has_ended(record)) {
            inside += record->ended - record->entered;
            last = record->ended;
        }
    }
    if (first && last > first)
        time_count(timeline, cursor, since, tick_clock_ns(&timeline->clock, first),
                   MIN((double)inside / (double)(last - first), 1.0));
}

/* `running` says whether the rank's newest record is in progress, if it is in this ring and has no end. */
static void ring_count(struct timeline *timeline, struct ring_cursor *cursor, const struct ring_copy *copy,
                       bool running)
{
    for (uint32_t at = 0; at < copy->count && copy->records[at].entered; at++) {
        const struct record *record = &copy->records[at];
        int64_t entered = tick_clock_ns(&timeline->clock, record->entered);
        bool is_last = at + 1 == copy->count || !record[1].entered;
        if (record->entered == timeline->newest)
            timeline->involves_others = record->summary.involves_others;
        if (record_has_ended(record))
            time_count(timeline, cursor, entered, tick_clock_ns(&timeline->clock, record->ended), 1);
        else if (is_last && running && record->entered == timeline->newest)
            time_count(timeline, cursor, entered, timeline->updated, 1);
        bool is_collective = record->summary.kind < OPERATION_SEND;
        *(is_collective ? &timeline->last_collective : &timeline->last_transfer) = cursor->counted;
        cursor->next = copy->first + at + (record_has_ended(record) || !is_last);
    }
}

static struct timeline *timeline_get(struct local_rank *local_rank, int64_t now)
{
    if (!local_rank->timeline) {
        local_rank->timeline = must_alloc(sizeof *local_rank->timeline);
        local_rank->timeline->on_gpu = strcmp(local_rank->backend, "host") != 0;
        local_rank->timeline->updated = local_rank->since * 1000000;
    }
    struct timeline *timeline = local_rank->timeline;
    for (int64_t bin = MAX(timeline->updated / BIN_NS, now / BIN_NS - BINS) + 1; bin <= now / BIN_NS; bin++)
        timeline->bins[bin % BINS] = 0;
    return timeline;
}

void timeline_update(struct local_rank *local_rank)
{
    static struct ring_copy copies[RING_COUNT];
    const struct status_page *status = local_rank->status;
    uint32_t khz = __atomic_load_n(&status->clock_khz, __ATOMIC_RELAXED);

    for (enum record_ring ring = 0; ring < RING_COUNT; ring++)
        ring_read(status, ring, local_rank->timeline ? local_rank->timeline->cursors[ring].next : 0,
                  &copies[ring]);
    int64_t now = monotonic_ns();
    struct timeline *timeline = timeline_get(local_rank, now);
    int64_t before = timeline->updated;
    uint64_t total = timeline->total;
    timeline->updated = now;
    timeline->clock.ns_per_tick = khz ? 1e6 / khz : 1;
    timeline->newest =
        ticks_newest(&copies[RING_EAGER], ticks_newest(&copies[RING_REPLAYS], timeline->newest));
    if (timeline->on_gpu)
        clock_correct(&timeline->clock, timeline->newest, now);

    /* The last replay never shows its end, so it counts as running only while it shows a wait. */
    bool failed = __atomic_load_n(&status->error, __ATOMIC_RELAXED);
    bool waits = __atomic_load_n(&status->waits[WAIT_NUMBERED], __ATOMIC_RELAXED) ||
                 __atomic_load_n(&status->waits[WAIT_OTHER], __ATOMIC_RELAXED);
    for (enum record_ring ring = 0; ring < RING_COUNT; ring++) {
        struct ring_cursor *cursor = &timeline->cursors[ring];
        if (copies[ring].count && copies[ring].first > cursor->next)
            gap_count(timeline, cursor, &copies[ring], before);
        ring_count(timeline, cursor, &copies[ring], !failed && (ring == RING_EAGER || waits));
    }
    local_rank->comm->inside_ns += timeline->total - total;
}

struct tick_clock timeline_clock(struct local_rank *local_rank)
{
    timeline_update(local_rank);
    return local_rank->timeline->clock;
}

/* A bin at either end counts in proportion. */
static double time_between(const struct timeline *timeline, int64_t start, int64_t end)
{
    double sum = 0;

    start = MAX(start, MAX(timeline->updated / BIN_NS - BINS + 1, 0) * BIN_NS);
    for (int64_t at = start, until; at < end; at = until) {
        until = MIN(end, (at / BIN_NS + 1) * BIN_NS);
        sum += (double)timeline->bins[at / BIN_NS % BINS] * (double)(until - at) / BIN_NS;
    }
    return sum;
}

bool timeline_slice(struct local_rank *local_rank, int64_t start, Ferry__CommTimes *times)
{
    const struct timeline *timeline = local_rank->timeline;

    if (!timeline || !timeline->total || MAX(timeline->last_collective, timeline->last_transfer) <= start)
        return false;
    timeline_update(local_rank);
    times->has_collectives = timeline->last_collective > MAX(start, 0);
    times->has_transfers = timeline->last_transfer > MAX(start, 0);
    for (; times->n_inside < TIMING_SLICES; start += TIMING_SLICE_NS)
        times->inside[times->n_inside++] =
            (uint32_t)((time_between(timeline, start, start + TIMING_SLICE_NS) + 999) / 1000);
    return true;
}

bool timeline_involves_others(struct local_rank *local_rank)
{
    timeline_update(local_rank);
    return local_rank->timeline->involves_others;
}
