/*
 * The one wait of the device API. Once it has gone on for long, it looks at the rank's status page for the
 * error word, and for the departure of a rank that it needs.
 */
#ifndef FERRY_WAIT_H_
#define FERRY_WAIT_H_

#include "ptr.h"

#ifdef FERRY_DEVICE_CODE

enum { FERRY_NO_PEER = -1, FERRY_POLLS_PER_LOOK = 1024, FERRY_POLLS_BEFORE_GLANCE = 16 };

/* Whose departure fails a wait. */
struct ferry_needs {
    int peer;      /* a rank of the communicator, however it went; or FERRY_NO_PEER */
    bool everyone; /* any rank that died or aborted */
};

/* In cycles of clock64(). All zeros is none. */
struct ferry_deadline {
    bool set;
    uint64_t start, cycles;
};

NCCL_DEVICE_INLINE ferry_deadline ferry_deadline_in(uint64_t cycles)
{
    return {true, (uint64_t)clock64(), cycles};
}

NCCL_DEVICE_INLINE bool ferry_has_failed(const ncclDevComm &comm)
{
    return FERRY_LOAD(&comm.ferryState->failed) != 0;
}

/* These three give an error word, or 0. */

NCCL_DEVICE_INLINE uint64_t ferry_find_local_failure(const ncclDevComm &comm, ferry_needs needs)
{
    uint64_t departed = ferry_poll(comm.ferryStatus + FERRY_STATUS_DEPARTED);

    if (departed)
        ferry_acquire();
    for (uint32_t local = 0; departed; local++, departed >>= 1) {
        if (!(departed & 1))
            continue;
        uint64_t cause =
            FERRY_LOAD(comm.ferryStatus + FERRY_STATUS_DEPARTURES + local / 8) >> local % 8 * 8 & 0xff;
        if ((cause && needs.everyone) || comm.ferryState->nodeRanks[local] == needs.peer)
            return (cause ? cause : (uint64_t)FERRY_FAILURE_LEFT) << 32 | local;
    }
    return 0;
}

NCCL_DEVICE_INLINE uint64_t ferry_find_remote_failure(const ncclDevComm &comm, ferry_needs needs)
{
    int end = needs.everyone ? comm.nRanks : needs.peer + 1;

    for (int first = needs.everyone ? 0 : needs.peer & -32; first >= 0 && first < end; first += 32) {
        uint64_t pairs = FERRY_LOAD(comm.ferryStatus + FERRY_STATUS_REMOTE_DEPARTURES + first / 32);
        for (int rank = first; pairs; rank++, pairs >>= 2) {
            uint64_t how = pairs & 3;
            if (how && (rank == needs.peer || (needs.everyone && how != FERRY_REMOTE_LEFT)))
                return (FERRY_FAILURE_LEFT + how) << 32 | (uint32_t)rank;
        }
    }
    return 0;
}

NCCL_DEVICE_INLINE uint64_t ferry_find_failure(const ncclDevComm &comm, ferry_needs needs)
{
    uint64_t failure = FERRY_LOAD(comm.ferryStatus + FERRY_STATUS_ERROR);

    if (!failure)
        failure = ferry_find_local_failure(comm, needs);
    return failure ? failure : ferry_find_remote_failure(comm, needs);
}

/* A failed kernel must not look complete, so this returns only once the application knows. */
NCCL_DEVICE_INLINE void ferry_fail(const ncclDevComm &comm, uint64_t failure)
{
    uint64_t *status = comm.ferryStatus;

    FERRY_STORE(&comm.ferryState->failed, (uint64_t)1);
    if (!FERRY_LOAD(status + FERRY_STATUS_ERROR))
        FERRY_STORE(status + FERRY_STATUS_ERROR, failure);
    FERRY_STORE(status + FERRY_STATUS_HELD, (uint64_t)1);
    for (uint64_t start = ferry_wall_clock(); !(FERRY_LOAD(status + FERRY_STATUS_ERROR_SEEN) >> 32);
         ferry_nap())
        if (ferry_wall_clock() - start > comm.ferryGrace)
            ferry_fault();
}

/* Polls `ready`. A rank may have done its part just before it went, so that is asked once more. */
template <typename Ready>
NCCL_DEVICE_INLINE ncclResult_t ferry_await(const ncclDevComm &comm, ferry_needs needs,
                                            ferry_deadline deadline, Ready ready)
{
    for (uint32_t polls = 1; !ready(); polls++) {
        if (deadline.set && (uint64_t)clock64() - deadline.start >= deadline.cycles)
            return ncclTimeout;
        if (polls == FERRY_POLLS_BEFORE_GLANCE && ferry_has_failed(comm))
            return ncclRemoteError;
        uint64_t failure = polls % FERRY_POLLS_PER_LOOK ? 0 : ferry_find_failure(comm, needs);
        if (!failure)
            continue;
        FERRY_FENCE();
        if (ready())
            break;
        ferry_fail(comm, failure);
        return ncclRemoteError;
    }
    return ncclSuccess;
}

NCCL_DEVICE_INLINE uint64_t ferry_low_bits(uint64_t value, int bits)
{
    return value & ~0ull >> (64 - bits);
}

/* Waits until a count of `bits` bits, which may wrap, has reached `least`. */
NCCL_DEVICE_INLINE ncclResult_t ferry_await_count(const ncclDevComm &comm, ferry_needs needs,
                                                  ferry_deadline deadline, const uint64_t *count,
                                                  uint64_t least, int bits, cuda::memory_order order)
{
    ncclResult_t result = ferry_await(comm, needs, deadline, [=] {
        return ferry_low_bits(ferry_poll(count) - least, bits) >> (bits - 1) == 0;
    });

    if (ferry_acquires(order))
        ferry_acquire();
    return result;
}

#endif
#endif
