/* The page that each rank of a communicator shares with the daemon, for diagnosis and failure reports. */
#pragma once

#include <assert.h>
#include <stdint.h>

#define STATUS_PAGE_VERSION 2
#define STATUS_MAX_RANKS 131072
#define STATUS_RECORDS_OFFSET (4096 + STATUS_MAX_RANKS / 8 * 3) /* see records.h */
#define STATUS_PAGE_BYTES (STATUS_RECORDS_OFFSET + 384 * 1024)

enum operation_kind {
    OPERATION_NONE,
    OPERATION_ALL_REDUCE,
    OPERATION_ALL_REDUCE_BIAS,
    OPERATION_ALL_REDUCE_NORM,
    OPERATION_REDUCE,
    OPERATION_REDUCE_SCATTER,
    OPERATION_ALL_GATHER,
    OPERATION_BROADCAST,
    OPERATION_GATHER,
    OPERATION_SCATTER,
    OPERATION_ALL_TO_ALL,
    OPERATION_ALL_TO_ALL_V,
    OPERATION_SEND,
    OPERATION_RECV,
    OPERATION_KIND_COUNT,
};

/* What all ranks must agree on for one operation. */
struct signature {
    uint64_t count;  /* elements, as passed to the call */
    uint32_t root;   /* the peer, for a send or a receive; the hidden size, for an AllReduceRmsNorm */
    uint8_t kind;    /* enum operation_kind */
    uint8_t type;    /* numbered as ncclDataType_t */
    uint8_t op;      /* numbered as ncclRedOp_t; 5 is any pre-multiplied sum */
    uint8_t grouped; /* with other calls on its communicator; only for diagnosis, so ranks may differ */
};

/* The *error word* is 0 until the first failure, and then holds its cause and the rank concerned. */
enum failure_cause {
    FAILURE_NONE,
    FAILURE_ABORTED,  /* the rank called ncclCommAbort */
    FAILURE_DIED,     /* the rank's process ended without destroying the communicator */
    FAILURE_MISMATCH, /* the rank found that a peer made a different call */
    FAILURE_LEFT,     /* the rank destroyed the communicator, and this one still needed it */

    /* From the network. With these the word holds a rank of the communicator, not an index on this node. */
    FAILURE_PEER_ABORTED,
    FAILURE_PEER_DIED,
    FAILURE_PEER_LEFT,
    FAILURE_UNREACHABLE, /* the link to the rank's node failed */
    FAILURE_DAEMON_LOST, /* the rank's daemon ended, and with it the rank's queues */
    FAILURE_DESCRIPTOR,  /* the rank posted an invalid work queue entry */
    FAILURE_SKIPPED,     /* the rank left out part of a group, since another communicator had failed */
    FAILURE_UNSERVED,    /* the rank could not copy or add for a one-sided operation on its memory */
    FAILURE_DEADLOCK,    /* the rank is in a cycle of waits, which the status page's detail describes */
    FAILURE_CAUSES,
};

#define FAILURE_WORD(cause, rank) ((uint64_t)(cause) << 32 | (uint32_t)(rank))
#define FAILURE_CAUSE(word) ((enum failure_cause)((word) >> 32))
#define FAILURE_RANK(word) ((uint32_t)(word))

/* A rank in this page is a local rank, or with this bit a rank of the communicator. */
#define RANK_OF_JOB 0x80000000u

/* Describes a long wait in one word, since several blocks may write at once: the operation's kind or
 * WAIT_FOR_*, whether it is grouped, a rank that has not responded, and the elapsed ticks. */
#define WAIT_FOR_SIGNAL 0x80u
#define WAIT_FOR_MAPPING 0x81u
#define WAIT_WHAT(kind, grouped, rank)                                                                       \
    ((uint32_t)(kind) | (uint32_t)(grouped) << 8 | (uint32_t)(rank) >> 31 << 9 | (0x1ffffu & (rank)) << 10)
#define WAIT_WORD(what, ticks) ((uint64_t)(ticks) >> 16 << 27 | (what))
#define WAIT_KIND(word) ((uint8_t)(word))
#define WAIT_GROUPED(word) ((word) >> 8 & 1)
#define WAIT_RANK(word) ((uint32_t)((word) >> 9 & 1) << 31 | (uint32_t)((word) >> 10 & 0x1ffff))
#define WAIT_TICKS(word) ((word) >> 27 << 16)

enum wait_slot { WAIT_NUMBERED, WAIT_OTHER, WAIT_SLOTS };

/* The calls for which ranks wait for each other through the daemon. */
enum setup_kind { SETUP_OTHER, SETUP_WINDOW, SETUP_DEVICE_COMM };

/* Aligned words are read and written whole, with atomic accesses. Each writer has its own cache lines. */
struct status_page {
    /* Written by the rank's API calls. */
    uint32_t version;
    uint32_t error_seen;   /* the application has read the error or aborted, so a failed kernel may end */
    uint64_t enqueued;     /* operations, not counting those captured into graphs */
    uint64_t collectives;  /* called or captured, plus one; 0 if they are not counted */
    uint64_t copies_until; /* it may be writing to local peers' windows while `completed` is less */
    uint64_t launches;     /* eager ones: see records.h */
    uint64_t setup_failed; /* `enqueued` plus one, when a set-up call last gave ncclRemoteError; or 0 */
    uint64_t zero_copy_enqueued; /* as `zero_copy`, for operations on the copy engines */
    uint64_t reserved1;

    /* Written by the rank's executor. */
    uint64_t completed;   /* of `enqueued` */
    uint64_t replayed;    /* operations completed from graphs */
    uint64_t zero_copy;   /* operations in which peers read a buffer of this rank in place */
    uint64_t held;        /* a kernel of the application's has found a failure, and waits for `error_seen` */
    uint64_t failed_wait; /* as WAIT_OTHER, for a rank that has failed: no other wait may hide that one */
    uint64_t trapped;     /* a failed kernel has waited for FERRY_ERROR_GRACE, and is faulting its stream */
    uint64_t replays;     /* launches from graphs: see records.h */
    uint64_t late; /* the ticks of the last long wait in a large operation, until the host takes them */

    /* Written by the executor once a wait has gone on for long; `waiting.kind` is 0 again when it ends. */
    struct signature waiting;
    uint32_t waiting_for;       /* a rank that has not answered */
    uint32_t clock_khz;         /* set at init: the rate of the ticks in `waits`, or 0 if they are not kept */
    uint64_t waits[WAIT_SLOTS]; /* a WAIT_WORD, or 0 */
    uint64_t collective;        /* the number of the one in waits[WAIT_NUMBERED], from 1, including graphs */

    /* Written by a set-up call. */
    uint32_t setup; /* enum setup_kind */
    uint32_t left;  /* 0, and once the rank has left 1 plus its entry in `departures`; local ranks read it */
    uint64_t mapping; /* a WAIT_WORD in nanoseconds, while a rank has yet to map this one's window; or 0 */

    /* Written by the executor before it sets FAILURE_MISMATCH. */
    struct signature mismatch_own;
    struct signature mismatch_peer;
    uint32_t mismatch_peer_rank;
    uint32_t reserved4[7];

    /* Written by whoever learns of a failure first: the rank, its executor or the daemon. Ends every wait. */
    uint64_t error;
    /*
     * Written by the daemon or the rank's monitor thread: bit i is set once local rank i has departed, with
     * the cause in `departures[i]`. That is not yet an error, since the rank may have done its part. A wait
     * fails only if it needs such a rank.
     */
    uint64_t departed;
    uint64_t failed; /* written by the monitor thread: the same for ranks that have an error, and may stay */
    uint64_t reserved5[5];
    uint8_t departures[64]; /* enum failure_cause; FAILURE_NONE for a rank that destroyed its communicator */
};

/* The daemon marks departed ranks of other nodes after the page's fields, once all their messages have
 * been delivered. It is an array of 64-bit words, with two bits for each rank of the communicator. */
#define STATUS_REMOTE_OFFSET 2048
#define STATUS_REMOTE_DEPARTURES(status) ((uint64_t *)(status) + STATUS_REMOTE_OFFSET / 8)

/* The daemon writes these too: a bit for each rank of the communicator that has failed. */
#define STATUS_FAILED_OFFSET (STATUS_REMOTE_OFFSET + STATUS_MAX_RANKS / 4)
#define STATUS_FAILED_RANKS(status) ((uint8_t *)(status) + STATUS_FAILED_OFFSET)

enum remote_departure { REMOTE_PRESENT, REMOTE_ABORTED, REMOTE_DIED, REMOTE_LEFT };

static_assert(WAIT_RANK(WAIT_WHAT(0, 0, STATUS_MAX_RANKS - 1)) == STATUS_MAX_RANKS - 1,
              "a wait names any rank");
static_assert(sizeof(struct signature) == 16, "the layout is shared between releases");
static_assert(sizeof(struct status_page) == 384, "the layout is shared between releases");
