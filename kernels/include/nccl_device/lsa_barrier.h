/*
 * A barrier among ranks that can store to each other's memory. Each rank counts its arrivals into a slot of
 * every peer. One thread of the group attends to each peer, and a session itself keeps no count.
 */
#ifndef NCCL_DEVICE_LSA_BARRIER_H_
#define NCCL_DEVICE_LSA_BARRIER_H_

#include "ferry_wait.h"

#ifdef FERRY_DEVICE_CODE

template <typename Coop>
struct ncclBarrierSession;

/* Groups that run at once need different indices. */
template <typename Coop>
struct ncclLsaBarrierSession {
    NCCL_DEVICE_INLINE ncclLsaBarrierSession(Coop coop, const ncclDevComm &comm, ncclTeam team,
                                             ncclLsaBarrierHandle handle, uint32_t index, bool = false,
                                             ncclMultimemHandle = {})
        : coop_(coop), comm_(comm), team_(team),
          slots_(ncclSymPtr<ferry_barrier_slot>(ncclGetResourceBuffer(comm, handle.bufHandle)) +
                 (ptrdiff_t)index * team.nRanks)
    {
    }

    NCCL_DEVICE_INLINE ncclLsaBarrierSession(Coop coop, const ncclDevComm &comm, ncclTeamTagLsa,
                                             uint32_t index, bool = false)
        : ncclLsaBarrierSession(coop, comm, ncclTeamLsa(comm), comm.lsaBarrier, index)
    {
    }

    ncclLsaBarrierSession(const ncclLsaBarrierSession &) = delete;

    NCCL_DEVICE_INLINE void arrive(Coop, cuda::memory_order order)
    {
        coop_.sync();
        for (int peer = coop_.thread_rank(); peer < team_.nRanks; peer += coop_.size()) {
            if (peer == team_.rank)
                continue;
            ferry_barrier_slot *theirs = slots_.lsaPtr(ncclTeamRankToLsa(comm_, team_, peer)) + team_.rank;
            bool failed = ferry_has_failed(comm_);
            uint64_t count = ++slots_.localPtr()[peer].told;
            if (ferry_releases(order))
                FERRY_FENCE();
            if (!failed)
                FERRY_STORE(&theirs->heard, count);
        }
    }

    NCCL_DEVICE_INLINE void wait(Coop, cuda::memory_order order)
    {
        hear(order, {}, false);
    }

    NCCL_DEVICE_INLINE void sync(Coop coop, cuda::memory_order order)
    {
        arrive(coop, order);
        wait(coop, order);
    }

    /* Only a thread whose own peer is late gets ncclTimeout. wait() may then be called again. */
    NCCL_DEVICE_INLINE ncclResult_t wait(Coop, cuda::memory_order order, uint64_t timeoutCycles)
    {
        return hear(order, ferry_deadline_in(timeoutCycles), false);
    }

    NCCL_DEVICE_INLINE ncclResult_t sync(Coop coop, cuda::memory_order order, uint64_t timeoutCycles)
    {
        arrive(coop, order);
        return wait(coop, order, timeoutCycles);
    }

  private:
    friend struct ncclBarrierSession<Coop>;

    NCCL_DEVICE_INLINE ncclResult_t hear(cuda::memory_order order, ferry_deadline deadline, bool everyone)
    {
        ncclResult_t result = ncclSuccess;

        for (int peer = coop_.thread_rank(); peer < team_.nRanks && !result; peer += coop_.size()) {
            const ferry_barrier_slot *slot = slots_.localPtr() + peer;
            if (peer != team_.rank)
                result = ferry_await_count(comm_, {ncclTeamRankToWorld(comm_, team_, peer), everyone},
                                           deadline, &slot->heard, slot->told, 64, order);
        }
        coop_.sync();
        return result;
    }

    Coop coop_;
    const ncclDevComm &comm_;
    ncclTeam team_;
    ncclSymPtr<ferry_barrier_slot> slots_;
};

#endif
#endif
