/*
 * HIP's kernel language for the host's C++ compiler, as far as nccl_device.h and its tests use it. A program
 * that is built with this and linked with the stand-in runs its own kernels on the CPU, in one dimension.
 */
#pragma once

#include <hip/hip_runtime_api.h>
#include <time.h>

#include "tests/standin/block.h"

#define __HIP__ 1
#undef __forceinline__
#define __forceinline__ inline

#define threadIdx dim3(emulated_block->thread, 0, 0)
#define blockIdx dim3(emulated_block->index, 0, 0)
#define blockDim dim3(emulated_block->threads)
#define gridDim dim3(emulated_block->blocks)
#define __syncthreads() block_barrier(__LINE__)
#define __popcll __builtin_popcountll
#define __lane_id() (emulated_block->thread % warpSize)
#define __ballot(predicate) (1ull << __lane_id()) /* lanes never run together */
#define __builtin_amdgcn_fence(order, scope) __atomic_thread_fence(order)
#define __builtin_amdgcn_s_sleep(cycles) block_pass()
#define __builtin_trap block_trap
#define clock64 wall_clock64

constexpr int warpSize = 64;

inline long long wall_clock64()
{
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

/* Only for whole wavefronts. */
inline void __builtin_amdgcn_wave_barrier()
{
    static __thread uint64_t arrivals[BLOCK_MAX_THREADS / warpSize];
    uint64_t &count = arrivals[emulated_block->thread / warpSize];

    emulated_block->stored = true;
    for (uint64_t all = count++ / warpSize * warpSize + warpSize; count < all;)
        block_pass();
}

/* Atomic accesses are checked against the memory that the device has. A thread that only loads is waiting. */
template <typename T>
T *emulated_access(T *word, bool stores)
{
    block_check((uintptr_t)word, sizeof(T), sizeof(T));
    emulated_block->stored |= stores;
    if (stores)
        emulated_block->loads = 0;
    else if (++emulated_block->loads == BLOCK_LOADS_PER_TURN)
        block_pass();
    return word;
}

#define __hip_atomic_load(word, order, scope) __atomic_load_n(emulated_access(word, false), order)
#define __hip_atomic_store(word, value, order, scope)                                                        \
    __atomic_store_n(emulated_access(word, true), value, order)
#define __hip_atomic_fetch_add(word, value, order, scope)                                                    \
    __atomic_fetch_add(emulated_access(word, true), value, order)

template <typename Call>
void emulated_launch(const char *name, uint32_t blocks, uint32_t threads, hipStream_t stream, Call call)
{
    static const emulated_kernel kernel = {name, [](const void *argument) { (*(const Call *)argument)(); },
                                           sizeof(Call)};

    kernel_launch(&kernel, blocks, threads, stream, &call);
}

template <typename... Parameters, typename... Arguments>
auto emulated_bind(void (*kernel)(Parameters...), Arguments... arguments)
{
    return [=] { kernel(arguments...); };
}

#define hipLaunchKernelGGL(kernel, blocks, threads, shared, stream, ...)                                     \
    emulated_launch(#kernel, blocks, threads, stream, emulated_bind(kernel, __VA_ARGS__))
