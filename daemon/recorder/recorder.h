/* Reads the ranks' records (ipc/records.h), and describes them. A client may write anything there. */
#pragma once

#include "daemon/core/comm.h"
#include "ipc/records.h"

/* Takes one piece of a node's report, which lasts only for the call. */
typedef void piece_function(void *context, Ferry__CommReport *piece);

/* recorder.c */

/* Samples ranks and links from now on, for as long as the node has ranks. */
void recorder_watch(void);

/* Describes at most that many of the rank's latest launches. */
void recorder_report_rank(struct local_rank *local_rank, uint32_t most_records, piece_function *emit,
                          void *context);

/* Describes the latest traffic from this node's NICs. */
void recorder_report_links(const struct comm *comm, piece_function *emit, void *context);

/* A piece without contents. */
Ferry__CommReport recorder_piece(const struct comm *comm);

/* timings.c */

/* Describes the devices of this node's ranks and their links, in slices that ended `age_ms` ago. */
void recorder_report_timings(const struct comm *comm, uint32_t age_ms, piece_function *emit, void *context);

/* timeline.c */

enum { TIMELINE_BIN_NS = 20000000 };

/* Converts the ticks of a rank's executor to CLOCK_MONOTONIC. */
struct tick_clock {
    uint64_t ticks;
    int64_t ns; /* at `ticks` */
    double ns_per_tick;
};

int64_t tick_clock_ns(const struct tick_clock *clock, uint64_t ticks);

/* Adds the records that are new since the last call to the rank's timeline, which free() releases, and to
 * its communicator's `inside_ns`. */
void timeline_update(struct local_rank *local_rank);

/* These update the timeline first. */

struct tick_clock timeline_clock(struct local_rank *local_rank);

/* Sets the kinds of operation and the time in them, for slices from `start` on. `times->inside` must have
 * room. Returns false if there were none. */
bool timeline_slice(struct local_rank *local_rank, int64_t start, Ferry__CommTimes *times);

/* As in the summary of the launch that is running. */
bool timeline_involves_others(struct local_rank *local_rank);

/* ring.c */

/* The latest records of one ring. */
struct ring_copy {
    uint64_t first; /* the number of records[0] */
    uint32_t count;
    struct record records[RECORD_SLOTS];
};

/* Copies the records from number `from` on, or those of them that have not been overwritten. */
void ring_read(const struct status_page *status, enum record_ring ring, uint64_t from,
               struct ring_copy *copy);

static inline bool record_has_ended(const struct record *record)
{
    return record->entered && record->ended >= record->entered;
}
