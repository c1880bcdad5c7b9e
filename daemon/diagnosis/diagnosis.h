/* Finds which ranks stall a communicator. These are pure functions of a snapshot of its ranks. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "ipc/limits.h"
#include "ipc/protocol.h"
#include "ipc/status_page.h"

#define NO_RANK UINT32_MAX

enum presence {
    PRESENCE_UNKNOWN, /* it may have joined on another node */
    PRESENCE_ABSENT,  /* it has not joined, or not reconnected to a new daemon */
    PRESENCE_SILENT,  /* its daemon did not answer */
    PRESENCE_HERE,
    PRESENCE_GONE,
};

enum wait_type {
    WAIT_TYPE_NONE,
    WAIT_TYPE_COLLECTIVE,
    WAIT_TYPE_SEND,
    WAIT_TYPE_RECV,
    WAIT_TYPE_SIGNAL,
    WAIT_TYPE_SETUP,
    WAIT_TYPE_JOIN
};

struct rank_wait {
    enum wait_type type;
    unsigned kind;   /* enum operation_kind; for WAIT_TYPE_SETUP, enum setup_kind */
    uint64_t number; /* of a collective, from 1; or 0 if that is not known */
    uint32_t peer;   /* a rank that has not answered, or NO_RANK */
    bool grouped;
    int64_t ms; /* without progress */
};

struct rank_failure {
    enum failure_cause cause;
    uint32_t rank;
    uint32_t peer; /* the rank that it disagrees with; if NO_RANK, `own` and `theirs` are unset */
    struct signature own, theirs;
};

/* Rank numbers here are the communicator's, and may be out of range. */
struct rank_snapshot {
    enum presence presence;
    const char *host; /* NULL if it is not known */
    int pid;
    bool stopped, on_gpu;
    bool untimed;     /* it is waiting, but its status page has no clock rate */
    uint64_t backlog; /* operations enqueued and not completed */
    struct rank_wait wait;
    struct rank_failure failure; /* its own departure, or else its error word */

    /* As in its RankReport. `progress` is 0 if that has none. */
    uint64_t progress;
    bool involves_others;
    uint32_t chain_length;
    uint64_t chain[LIMIT_STALL_CHAIN];

    uint32_t rests; /* see deadlock.c */
};

struct comm_snapshot {
    uint32_t size; /* at most LIMIT_RANKS */
    bool formed;
    int64_t stall_ms; /* a shorter wait is part of normal work */
    struct rank_snapshot *ranks;
    uint64_t id;
};

enum verdict {
    VERDICT_HEALTHY,
    VERDICT_STRAGGLER,
    VERDICT_STOPPED,
    VERDICT_SEND_CYCLE,
    VERDICT_RECV_CYCLE,
    VERDICT_DEADLOCK,
    VERDICT_NETWORK,
    VERDICT_FORMING,
    VERDICT_FAILED,
    VERDICT_SILENT,
    VERDICT_UNKNOWN,
    VERDICT_SLOW, /* this and the next need timings: see daemon/ctl/slow.h */
    VERDICT_SLOW_LINK,
    VERDICT_COUNT,
};

struct diagnosis {
    enum verdict verdict;
    struct rank_wait wait;       /* the stalled wait, or WAIT_TYPE_NONE */
    uint32_t waiter;             /* whose wait that is */
    struct rank_failure failure; /* for VERDICT_FAILED */

    uint32_t waiters; /* ranks that wait for the culprits, directly or not */
    uint32_t others;  /* ranks that wait for something else */
    int64_t shortest_ms, longest_ms;

    /* This communicator, the one in which a straggler is waiting, the one in which that one's is, and so on.
     */
    uint64_t chain[LIMIT_STALL_CHAIN];
    uint32_t chain_length;
    bool closes_cycle; /* the last one's straggler is waiting in this one */

    /* Ascending, but in a cycle each waits for the next. */
    uint32_t culprit_count;
    uint32_t culprits[LIMIT_RANKS];
};

/* diagnosis.c. Takes time linear in the number of ranks. */

void diagnosis_make(const struct comm_snapshot *snapshot, struct diagnosis *diagnosis);

/* Whether the rank is running, and has waited for at least stall_ms. */
bool rank_is_stalled(const struct comm_snapshot *snapshot, uint32_t rank);

/* Whether nothing suggests that the rank has begun the operation of `wait`. */
bool rank_is_outside(const struct rank_snapshot *state, const struct rank_wait *wait);

/* deadlock.c */

/* Notes which ranks are as they were in the snapshot before, of the same size. That may be NULL. */
void snapshot_compare(struct comm_snapshot *snapshot, const struct rank_snapshot *earlier);

bool verdict_is_cycle(enum verdict verdict);

/* Whether the diagnosis is of a cycle that has lasted `ms`, and that the snapshots so far show cannot end. */
bool deadlock_is_proven(const struct comm_snapshot *snapshot, const struct diagnosis *diagnosis, int64_t ms);

/* format.c. Host names are copied unescaped, so the caller must escape the text. */

enum { DIAGNOSIS_TEXT_BYTES = 1536 };

struct diagnosis_text {
    char text[DIAGNOSIS_TEXT_BYTES];
    size_t length;
};

struct diagnosis_text diagnosis_format(const struct comm_snapshot *snapshot,
                                       const struct diagnosis *diagnosis);

/* Adds the other communicators that the wait leads through, if any. */
void diagnosis_append_chain(struct diagnosis_text *out, const struct diagnosis *diagnosis);

/* Adds that `rank` waits in another communicator. */
void diagnosis_append_other_comm(struct diagnosis_text *out, uint32_t rank, const struct rank_wait *wait,
                                 uint64_t comm);

const char *verdict_name(enum verdict verdict);

/* Such as "AllReduce" or "ncclWaitSignal". NULL for WAIT_TYPE_NONE. */
const char *wait_name(const struct rank_wait *wait);

/* snapshot.c: reads a rank's report. Its status page is written by the client, and may hold anything. */

/* Returns false, and zeroes *page, if the report has no status page. */
bool page_read(const Ferry__RankReport *rank, struct status_page *page);

/* Converts a rank from a status page, which is an index within its node unless it has RANK_OF_JOB. */
uint32_t rank_resolve(const Ferry__CommReport *comm, uint32_t rank);

/* The rank of the communicator that an error word names. */
uint32_t error_rank(const Ferry__CommReport *comm, uint64_t word);

/* `host` is comm->host, copied to memory that outlives the snapshot. */
struct rank_snapshot rank_snapshot_read(const Ferry__CommReport *comm, const Ferry__RankReport *rank,
                                        const char *host);
