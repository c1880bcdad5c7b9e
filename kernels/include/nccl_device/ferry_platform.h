/* All that differs between CUDA and HIP, beyond the loads and stores of ferry_queue.h. */
#ifndef FERRY_PLATFORM_H_
#define FERRY_PLATFORM_H_

#include "core.h"

#ifdef FERRY_DEVICE_CODE

/* On AMD, libhipcxx has this header. */
#if !defined(__HIP__) || __has_include(<cuda/atomic>)
#include <cuda/atomic>
#else
namespace cuda
{
enum memory_order {
    memory_order_relaxed = __ATOMIC_RELAXED,
    memory_order_consume = __ATOMIC_CONSUME,
    memory_order_acquire = __ATOMIC_ACQUIRE,
    memory_order_release = __ATOMIC_RELEASE,
    memory_order_acq_rel = __ATOMIC_ACQ_REL,
    memory_order_seq_cst = __ATOMIC_SEQ_CST,
};
enum thread_scope { thread_scope_system, thread_scope_device, thread_scope_block, thread_scope_thread };
} // namespace cuda
#endif

/*
 *   ferry_constant    loads what no kernel writes, so that the compiler may take it out of a loop
 *   ferry_poll        loads a flag; followed by ferry_acquire(), it acquires at system scope
 *   ferry_block_sync  joins the block, after which one thread may release to the system what all have written
 *   ferry_lanes_sync  joins those lanes of the caller's warp, and orders their memory accesses
 */
#ifdef __HIP__

typedef uint64_t ferry_lanes;

template <typename T>
NCCL_DEVICE_INLINE T ferry_constant(const T *from)
{
    return *(const __attribute__((address_space(4))) T *)(uintptr_t)from;
}

NCCL_DEVICE_INLINE uint64_t ferry_poll(const uint64_t *word)
{
    return FERRY_LOAD(word);
}

/* This invalidates caches that other kernels share, so it is not part of every poll. */
NCCL_DEVICE_INLINE void ferry_acquire()
{
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
}

NCCL_DEVICE_INLINE int ferry_lane()
{
    return (int)__lane_id();
}

NCCL_DEVICE_INLINE ferry_lanes ferry_lanes_active()
{
    return __ballot(1);
}

/* On gfx9 a barrier does not wait for the wavefront's stores. */
NCCL_DEVICE_INLINE void ferry_block_sync()
{
#ifdef __GFX9__
    asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
#endif
    __syncthreads();
}

/* The lanes of a wavefront run in step. */
NCCL_DEVICE_INLINE void ferry_lanes_sync(ferry_lanes)
{
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

NCCL_DEVICE_INLINE uint64_t ferry_wall_clock()
{
    return (uint64_t)wall_clock64();
}

NCCL_DEVICE_INLINE void ferry_nap()
{
    __builtin_amdgcn_s_sleep(127);
}

NCCL_DEVICE_INLINE void ferry_fault()
{
    __builtin_trap();
}

#else

typedef uint32_t ferry_lanes;

template <typename T>
NCCL_DEVICE_INLINE T ferry_constant(const T *from)
{
    return __ldg(from);
}

/* An acquiring load costs no more than a relaxed one here, while a fence costs a microsecond. */
NCCL_DEVICE_INLINE uint64_t ferry_poll(const uint64_t *word)
{
    uint64_t value;
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

NCCL_DEVICE_INLINE void ferry_acquire()
{
}

NCCL_DEVICE_INLINE int ferry_lane()
{
    int lane;
    asm("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane;
}

NCCL_DEVICE_INLINE ferry_lanes ferry_lanes_active()
{
    return __activemask();
}

NCCL_DEVICE_INLINE void ferry_block_sync()
{
    __syncthreads();
}

NCCL_DEVICE_INLINE void ferry_lanes_sync(ferry_lanes lanes)
{
    __syncwarp(lanes);
}

NCCL_DEVICE_INLINE uint64_t ferry_wall_clock()
{
    uint64_t nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

NCCL_DEVICE_INLINE void ferry_nap()
{
    __nanosleep(10000);
}

NCCL_DEVICE_INLINE void ferry_fault()
{
    __trap();
}

#endif

NCCL_DEVICE_INLINE bool ferry_releases(cuda::memory_order order)
{
    return order == cuda::memory_order_release || order == cuda::memory_order_acq_rel ||
           order == cuda::memory_order_seq_cst;
}

NCCL_DEVICE_INLINE bool ferry_acquires(cuda::memory_order order)
{
    return order != cuda::memory_order_relaxed && order != cuda::memory_order_release;
}

#endif
#endif
