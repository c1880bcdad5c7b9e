/* Sets of threads that make a call together. Each has thread_rank(), size(), num_threads() and sync(). */
#ifndef NCCL_DEVICE_COOP_H_
#define NCCL_DEVICE_COOP_H_

#include "ferry_platform.h"

#ifdef FERRY_DEVICE_CODE

/* clang-format off */

/* An aligned run of lanes. */
template <int N>
struct ncclCoopTile {
    static_assert(N > 0 && N <= 32 && (N & (N - 1)) == 0, "a tile is a power of two that fits every warp");

    NCCL_DEVICE_INLINE int thread_rank() const { return ferry_lane() & (N - 1); }
    NCCL_DEVICE_INLINE constexpr int size() const { return N; }
    NCCL_DEVICE_INLINE constexpr int num_threads() const { return N; }
    NCCL_DEVICE_INLINE ferry_lanes laneMask() const { return (ferry_lanes)((1ull << N) - 1) << (ferry_lane() & -N); }
    NCCL_DEVICE_INLINE void sync() const { if (N > 1) ferry_lanes_sync(laneMask()); }
};

typedef ncclCoopTile<1> ncclCoopThread;

/* A whole warp or wavefront, of whatever width the GPU has. */
struct ncclCoopWarp {
    NCCL_DEVICE_INLINE int thread_rank() const { return ferry_lane(); }
    NCCL_DEVICE_INLINE int size() const { return warpSize; }
    NCCL_DEVICE_INLINE int num_threads() const { return size(); }
    NCCL_DEVICE_INLINE ferry_lanes laneMask() const { return (ferry_lanes)(~0ull >> (64 - size())); }
    NCCL_DEVICE_INLINE void sync() const { ferry_lanes_sync(laneMask()); }
};

/* Any lanes of one warp. */
struct ncclCoopLanes {
    ferry_lanes lmask;

    NCCL_DEVICE_INLINE ncclCoopLanes(ferry_lanes lanes = ncclCoopWarp().laneMask()) : lmask(lanes) {}
    NCCL_DEVICE_INLINE int thread_rank() const { return (int)__popcll(lmask & ((1ull << ferry_lane()) - 1)); }
    NCCL_DEVICE_INLINE int size() const { return (int)__popcll(lmask); }
    NCCL_DEVICE_INLINE int num_threads() const { return size(); }
    NCCL_DEVICE_INLINE void sync() const { ferry_lanes_sync(lmask); }
};

/* The lanes that are running now. */
NCCL_DEVICE_INLINE ncclCoopLanes ncclCoopCoalesced() { return ncclCoopLanes(ferry_lanes_active()); }

struct ncclCoopCta {
    NCCL_DEVICE_INLINE int thread_rank() const
    {
        return (int)((threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x);
    }
    NCCL_DEVICE_INLINE int size() const { return (int)(blockDim.x * blockDim.y * blockDim.z); }
    NCCL_DEVICE_INLINE int num_threads() const { return size(); }
    NCCL_DEVICE_INLINE void sync() const { ferry_block_sync(); }
};

#ifndef __HIP__
/* Consecutive warps. Spans that run at once need different ids, below 15. AMD GPUs have no such barriers. */
struct ncclCoopWarpSpan {
    int warp0, nWarps, id;

    NCCL_DEVICE_INLINE constexpr ncclCoopWarpSpan(int first, int count, int name) : warp0(first), nWarps(count), id(name) {}
    NCCL_DEVICE_INLINE int thread_rank() const { return ncclCoopCta().thread_rank() - warp0 * warpSize; }
    NCCL_DEVICE_INLINE int size() const { return nWarps * warpSize; }
    NCCL_DEVICE_INLINE int num_threads() const { return size(); }
    NCCL_DEVICE_INLINE void sync() const { __barrier_sync_count(id + 1, size()); }
};
#endif

/* clang-format on */

#endif
#endif
