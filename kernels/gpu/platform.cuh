/*
 * The few primitives in which HIP and CUDA differ. Nothing above them knows the width of a wavefront.
 *
 *   thread_index                  opaque, so that what follows from it takes no registers across the moves
 *   shared_pin                    the same reference, which the compiler keeps and does not work out again
 *   device_add, device_swap_if    relaxed atomics among this GPU's blocks, which return the old value
 *   word_load, word_store         relaxed, at system scope
 *   system_fence                  releases and acquires at system scope
 *   word_release                  a store that releases at system scope, which may be quicker than that fence
 *   store_load_fence              also orders earlier stores before later loads
 *   poll_load, poll_acquire       together, an acquiring load at system scope
 *   ll_load, ll_store             two such words side by side, each whole but in no order
 *   vector_load, vector_store     plain accesses of 16 aligned bytes
 *   vector_*_last                 the same, of data that this kernel is done with: caches may drop it first
 *   vectors_prefetch              may start to bring one or more whole vectors into this GPU's cache
 *   predecessor_await             in a kernel that starts early, waits until the one before it has ended
 *   successor_admit               once all blocks have called it, the next kernel may start early
 *   warp_swap                     the value of the thread whose index differs in that bit, within a warp
 *   thread_exit                   for all threads of a block together
 *   KERNEL_END_RELEASES           other GPUs see what earlier kernels of the stream wrote, without a fence
 */
#pragma once

#include "kernels/gpu/launch.h"
#include "kernels/minifloat.h"

/* A wavefront has one or two. */
constexpr uint32_t WARP_THREADS = 32;

struct Vector {
    uint32_t words[4];
};

#ifdef __HIP__
#include "kernels/gpu/platform_hip.cuh"
#else
#include "kernels/gpu/platform_cuda.cuh"
#endif

#define MEMBER PORTABLE
