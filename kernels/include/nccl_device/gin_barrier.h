/* A barrier over the network: each rank signals every other of the team, and counts in the signals' shadows.
 */
#ifndef NCCL_DEVICE_GIN_BARRIER_H_
#define NCCL_DEVICE_GIN_BARRIER_H_

#include "gin.h"

#ifdef FERRY_DEVICE_CODE

/*
 * After a barrier with Put, what the team put before it has landed. With Get, so has what this rank got. The
 * names are also in the global scope, as NCCL's are.
 */
enum ncclGinFenceLevel : uint32_t { None = 0, Put = 1, Get = 2, Relaxed = None };

NCCL_HOST_DEVICE_INLINE constexpr ncclGinFenceLevel operator|(ncclGinFenceLevel a, ncclGinFenceLevel b)
{
    return ncclGinFenceLevel((uint32_t)a | (uint32_t)b);
}

NCCL_HOST_DEVICE_INLINE constexpr ncclGinFenceLevel operator&(ncclGinFenceLevel a, ncclGinFenceLevel b)
{
    return ncclGinFenceLevel((uint32_t)a & (uint32_t)b);
}

/* In place of a ncclGin, it has a barrier's fence cover every context. */
struct ncclGinAllContexts {
    const ncclDevComm &comm;

    NCCL_HOST_DEVICE_INLINE constexpr ncclGinAllContexts(const ncclDevComm &devComm) : comm(devComm)
    {
    }
};

/* The context in which a barrier signals, and how many from there on its fence covers. */
struct ferry_contexts {
    ncclGin first;
    uint32_t count;

    NCCL_DEVICE_INLINE ferry_contexts(ncclGin gin) : first(gin), count(1)
    {
    }

    NCCL_DEVICE_INLINE ferry_contexts(ncclGinAllContexts all)
        : first(all.comm, 0), count(all.comm.ginContextCount)
    {
    }
};

template <typename Coop>
struct ncclBarrierSession;

template <typename Coop>
struct ncclGinBarrierSession {
    NCCL_DEVICE_INLINE ncclGinBarrierSession(Coop coop, ferry_contexts gin, ncclTeam team,
                                             ncclGinBarrierHandle handle, uint32_t index)
        : coop_(coop), contexts_(gin), team_(team), signal0_(handle.signal0 + index * (uint32_t)team.nRanks)
    {
    }

    NCCL_DEVICE_INLINE ncclGinBarrierSession(Coop coop, ferry_contexts gin, ncclTeamTagRail, uint32_t index)
        : ncclGinBarrierSession(coop, gin, ncclTeamRail(gin.first.comm), gin.first.comm.railGinBarrier, index)
    {
    }

    NCCL_DEVICE_INLINE ncclGinBarrierSession(Coop coop, ferry_contexts gin, ncclTeamTagWorld, uint32_t index)
        : ncclGinBarrierSession(coop, gin, ncclTeamWorld(gin.first.comm), gin.first.comm.worldGinBarrier,
                                index)
    {
    }

    ncclGinBarrierSession(const ncclGinBarrierSession &) = delete;

    NCCL_DEVICE_INLINE void sync(Coop, cuda::memory_order order, ncclGinFenceLevel level = Put | Get)
    {
        fence(level, {});
        meet(order, {}, false);
    }

    /* Only a thread whose own peer or context is late gets ncclTimeout. */
    NCCL_DEVICE_INLINE ncclResult_t sync(Coop, cuda::memory_order order, ncclGinFenceLevel level,
                                         uint64_t timeoutCycles)
    {
        ferry_deadline deadline = ferry_deadline_in(timeoutCycles);
        ncclResult_t fenced = fence(level, deadline), met = meet(order, deadline, false);
        return fenced ? fenced : met;
    }

  private:
    friend struct ncclBarrierSession<Coop>;

    /* What has completed has landed, so every level is one wait before this rank arrives. */
    NCCL_DEVICE_INLINE ncclResult_t fence(ncclGinFenceLevel level, ferry_deadline deadline)
    {
        ncclResult_t result = ncclSuccess;

        if (level == None)
            return ncclSuccess;
        coop_.sync();
        for (int step = coop_.thread_rank(); step < (int)contexts_.count && !result; step += coop_.size())
            result = ncclGin(contexts_.first.comm, (int)contexts_.first.contextId + step).drain(deadline);
        return result;
    }

    NCCL_DEVICE_INLINE ncclResult_t meet(cuda::memory_order order, ferry_deadline deadline, bool everyone)
    {
        const ncclGin &gin = contexts_.first;
        ncclResult_t result = ncclSuccess;

        coop_.sync();
        for (int peer = coop_.thread_rank(); peer < team_.nRanks; peer += coop_.size())
            if (peer != team_.rank)
                gin.signal(team_, peer, ncclGin_SignalInc{signal0_ + (uint32_t)team_.rank});
        for (int peer = coop_.thread_rank(); peer < team_.nRanks; peer += coop_.size()) {
            if (peer == team_.rank)
                continue;
            ncclGinSignal_t signal = signal0_ + (uint32_t)peer;
            ncclResult_t heard =
                ferry_await_count(gin.comm, {ncclTeamRankToWorld(gin.comm, team_, peer), everyone}, deadline,
                                  gin.word(signal), ++*gin.getSignalShadowPtr(signal), 64, order);
            result = result ? result : heard;
        }
        coop_.sync();
        return result;
    }

    Coop coop_;
    ferry_contexts contexts_;
    ncclTeam team_;
    ncclGinSignal_t signal0_;
};

/* A session for a single barrier. */

template <typename Coop>
NCCL_DEVICE_INLINE void
ncclGinBarrier(Coop coop, ferry_contexts gin, ncclTeam team, ncclGinBarrierHandle handle, uint32_t index,
               cuda::memory_order order = cuda::memory_order_acq_rel, ncclGinFenceLevel level = Put | Get)
{
    ncclGinBarrierSession<Coop>(coop, gin, team, handle, index).sync(coop, order, level);
}

template <typename Coop, typename TeamTag>
NCCL_DEVICE_INLINE void ncclGinBarrier(Coop coop, ferry_contexts gin, TeamTag tag, uint32_t index,
                                       cuda::memory_order order = cuda::memory_order_acq_rel,
                                       ncclGinFenceLevel level = Put | Get)
{
    ncclGinBarrierSession<Coop>(coop, gin, tag, index).sync(coop, order, level);
}

#endif
#endif
