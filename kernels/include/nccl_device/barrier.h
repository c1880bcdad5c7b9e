/* A barrier in two steps: within an inner team by loads and stores, and then over an outer team by GIN. */
#ifndef NCCL_DEVICE_BARRIER_H_
#define NCCL_DEVICE_BARRIER_H_

#include "gin_barrier.h"
#include "lsa_barrier.h"

#ifdef FERRY_DEVICE_CODE

template <typename Coop>
struct ncclBarrierSession {
    NCCL_DEVICE_INLINE ncclBarrierSession(Coop coop, ncclTeam innerTeam, ncclTeam outerTeam, ncclGin gin,
                                          ncclLsaBarrierHandle innerHandle, ncclGinBarrierHandle outerHandle,
                                          uint32_t index, bool = false, ncclMultimemHandle = {})
        : inner_(coop, gin.comm, innerTeam, innerHandle, index),
          outer_(coop, gin, outerTeam, outerHandle, index)
    {
    }

    NCCL_DEVICE_INLINE ncclBarrierSession(Coop coop, ncclTeamTagWorld, ncclGin gin, uint32_t index,
                                          bool = false)
        : ncclBarrierSession(coop, ncclTeamLsa(gin.comm), ncclTeamRail(gin.comm), gin, index)
    {
    }

    NCCL_DEVICE_INLINE ncclBarrierSession(Coop coop, ncclTeamTagRail, ncclGin gin, uint32_t index)
        : ncclBarrierSession(coop, ncclTeam{1, 0, 1}, ncclTeamRail(gin.comm), gin, index)
    {
    }

    /* It has no context, and so no fence. */
    NCCL_DEVICE_INLINE ncclBarrierSession(Coop coop, ncclTeamTagLsa, const ncclDevComm &comm, uint32_t index,
                                          bool = false)
        : ncclBarrierSession(coop, ncclTeamLsa(comm), ncclTeam{1, 0, 1}, ncclGin(comm, 0), index)
    {
        outer_.contexts_.count = 0;
    }

    NCCL_DEVICE_INLINE ncclLsaBarrierSession<Coop> &lsaBarrier()
    {
        return inner_;
    }

    NCCL_DEVICE_INLINE ncclGinBarrierSession<Coop> &ginBarrier()
    {
        return outer_;
    }

    NCCL_DEVICE_INLINE void sync(Coop coop, cuda::memory_order order, ncclGinFenceLevel level = Put | Get)
    {
        run(coop, order, level, {});
    }

    NCCL_DEVICE_INLINE ncclResult_t sync(Coop coop, cuda::memory_order order, ncclGinFenceLevel level,
                                         uint64_t timeoutCycles)
    {
        return run(coop, order, level, ferry_deadline_in(timeoutCycles));
    }

  private:
    NCCL_DEVICE_INLINE ncclBarrierSession(Coop coop, ncclTeam innerTeam, ncclTeam outerTeam, ncclGin gin,
                                          uint32_t index)
        : ncclBarrierSession(coop, innerTeam, outerTeam, gin, gin.comm.hybridLsaBarrier,
                             gin.comm.hybridRailGinBarrier, index)
    {
    }

    /* Threads do not agree on a timeout, so all take every step. In two steps a rank needs more than its
     * peers. */
    NCCL_DEVICE_INLINE ncclResult_t run(Coop coop, cuda::memory_order order, ncclGinFenceLevel level,
                                        ferry_deadline deadline)
    {
        int inner = inner_.team_.nRanks, outer = outer_.team_.nRanks;
        bool everyone = inner > 1 && outer > 1 && inner * outer == inner_.comm_.nRanks;

        ncclResult_t fenced = outer_.fence(level, deadline);
        inner_.arrive(coop, order);
        ncclResult_t heard = inner_.hear(order, deadline, everyone);
        ncclResult_t met = outer > 1 ? outer_.meet(order, deadline, everyone) : ncclSuccess;
        return fenced ? fenced : heard ? heard : met;
    }

    ncclLsaBarrierSession<Coop> inner_;
    ncclGinBarrierSession<Coop> outer_;
};

/* A session for a single barrier, on the world or the rail team. */
template <typename Coop, typename TeamTag>
NCCL_DEVICE_INLINE void ncclBarrier(Coop coop, TeamTag tag, ncclGin gin, uint32_t index,
                                    cuda::memory_order order = cuda::memory_order_acq_rel,
                                    ncclGinFenceLevel level = Put | Get, bool = false)
{
    ncclBarrierSession<Coop>(coop, tag, gin, index).sync(coop, order, level);
}

#endif
#endif
