/*
 * What the library lays out for applications' kernels. These layouts are compiled into applications, so a
 * change to one needs a new FERRY_DEVICE_MAGIC, and the library must go on serving the old.
 */
#ifndef FERRY_LAYOUT_H_
#define FERRY_LAYOUT_H_

#include <nccl.h>

#include "ferry_queue.h"

#define FERRY_DEVICE_MAGIC 0x31595246 /* "FRY1" */

enum { FERRY_NODE_RANKS = 64, FERRY_GIN_CONTEXTS = 16, FERRY_RESOURCE_UNIT = 128 };

/* A ncclWindow_t is the address of this, in device memory, below bits that tell its uses apart. */
#define FERRY_WINDOW_ADDRESS_BITS 48

typedef struct ncclWindow_vidmem {
    char *local;
    uint32_t ginKey;
    int lsaRank, lsaSize;
    int lsaFirst;                     /* the team's lowest rank in the communicator */
    char *lsaBases[FERRY_NODE_RANKS]; /* by rank of the team */
} ncclWindow_vidmem_t;

typedef uint32_t ncclDevResourceHandle, ncclDevResourceHandle_t;
typedef uint32_t ncclGinSignal_t, ncclGinCounter_t;

typedef struct ncclMultimemHandle {
    void *mcBasePtr; /* always NULL */
} ncclMultimemHandle_t;

/* Each barrier has one of these for each rank of its team. */
struct ferry_barrier_slot {
    uint64_t heard; /* written by that rank: how often it has arrived */
    uint64_t told;  /* how often this rank has */
};

typedef struct ncclLsaBarrierHandle {
    ncclDevResourceHandle_t bufHandle;
    int nBarriers;
} ncclLsaBarrierHandle_t;

/* Each barrier has a signal for each rank of its team. */
typedef struct ncclGinBarrierHandle {
    ncclGinSignal_t signal0;
    uint32_t reserved;
} ncclGinBarrierHandle_t;

/* In device memory that only this rank's kernels use. The signals' shadows follow it, context by context. */
struct ferry_device_state {
    uint64_t failed;                 /* a wait has; nothing is sent from then on */
    int nodeRanks[FERRY_NODE_RANKS]; /* the communicator's rank of each of this node's */
    struct {
        uint64_t *page;
        struct ferry_tickets tickets;
    } queues[FERRY_GIN_CONTEXTS];
};

/*
 * A context's words in pinned host memory, where the daemon reaches them: its signals, its counters, and for
 * each slot of its queue a value that is too short for a descriptor to carry.
 */
#define FERRY_CONTEXT_WORDS(signals, counters) ((size_t)(signals) + (size_t)(counters) + FERRY_QUEUE_SLOTS)

/* Places in the rank's status page, in 64-bit words, and what it says of failures. See ipc/status_page.h. */
enum {
    FERRY_STATUS_ERROR_SEEN = 0, /* the upper half */
    FERRY_STATUS_HELD = 11,
    FERRY_STATUS_ERROR = 32,
    FERRY_STATUS_DEPARTED = 33,
    FERRY_STATUS_DEPARTURES = 40,
    FERRY_STATUS_REMOTE_DEPARTURES = 256,

    FERRY_FAILURE_LEFT = 4,
    FERRY_REMOTE_LEFT = 3, /* adding any remote departure to FERRY_FAILURE_LEFT gives its cause */
};

/* Kernels take it by value. Programs may read the first part. */
typedef struct ncclDevComm {
    unsigned int magic, version;
    int rank, nRanks;
    int lsaRank, lsaSize;
    ncclWindow_t resourceWindow;
    ncclMultimemHandle_t lsaMultimem;
    ncclLsaBarrierHandle_t lsaBarrier, hybridLsaBarrier;
    ncclGinBarrierHandle_t railGinBarrier, worldGinBarrier, hybridRailGinBarrier;
    int ginSignalCount, ginCounterCount; /* with those of barriers and resources */
    uint32_t ginContextCount;            /* 0 without GIN */

    uint32_t ferryKey; /* of ferryWords, the same on all ranks */
    uint64_t *ferryWords;
    struct ferry_device_state *ferryState;
    uint64_t *ferryStatus;
    uint64_t ferryGrace; /* FERRY_ERROR_GRACE, in ticks of the wall clock */
} ncclDevComm_t;

#endif
