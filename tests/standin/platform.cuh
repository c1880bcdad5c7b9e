/*
 * The kernels' primitives on a CPU. kernels/gpu/platform.cuh says what each must do. Every access through
 * them is checked for alignment, and against the memory that the block's device has been given.
 */
#pragma once

#include <time.h>

#include "kernels/minifloat.h"
#include "tests/standin/block.h"

#define KERNEL(name, type)                                                                                   \
    static void name(const type &passed);                                                                    \
    __attribute__((constructor)) static void name##_register()                                               \
    {                                                                                                        \
        static const emulated_kernel kernel = {                                                              \
            #name, [](const void *argument) { name(*(const type *)argument); }, sizeof(type)};               \
        kernel_register(&kernel);                                                                            \
    }                                                                                                        \
    static void name(const type &passed)
#define KERNEL_ARGUMENT(type) passed
#define SHARED static __thread

constexpr bool FP8_IS_FNUZ = false;
constexpr bool KERNEL_END_RELEASES = false;

template <typename T>
PORTABLE T *checked(const void *pointer, size_t size = sizeof(T))
{
    const address_range &range = emulated_block->known[0];
    uintptr_t address = (uintptr_t)pointer;

    if (address < range.base || address + size > range.base + range.size || address % size)
        block_check(address, size, size);
    return (T *)pointer;
}

/* A thread that loads flags again and again, and stores nothing, is waiting. */
PORTABLE void load_count()
{
    if (++emulated_block->loads == BLOCK_LOADS_PER_TURN)
        block_pass();
}

PORTABLE void store_count()
{
    emulated_block->loads = 0;
    emulated_block->stored = true;
}

template <typename T>
PORTABLE T *global(const void *pointer)
{
    store_count();
    return checked<T>(pointer);
}

PORTABLE uint32_t thread_index()
{
    return emulated_block->thread;
}

PORTABLE uint32_t block_index()
{
    return emulated_block->index;
}

PORTABLE void block_sync(int line = __builtin_LINE())
{
    block_barrier(line);
}

PORTABLE void predecessor_await()
{
}

PORTABLE void successor_admit()
{
}

PORTABLE void shared_or(uint32_t *word, uint32_t bits)
{
    *word |= bits;
}

PORTABLE uint64_t device_add(uint64_t *word, uint64_t value)
{
    return __atomic_fetch_add(global<uint64_t>(word), value, __ATOMIC_RELAXED);
}

PORTABLE uint64_t device_swap_if(uint64_t *word, uint64_t expected, uint64_t value)
{
    __atomic_compare_exchange_n(global<uint64_t>(word), &expected, value, false, __ATOMIC_RELAXED,
                                __ATOMIC_RELAXED);
    return expected;
}

PORTABLE uint64_t word_load(const uint64_t *from)
{
    load_count();
    return __atomic_load_n(checked<uint64_t>(from), __ATOMIC_RELAXED);
}

PORTABLE void word_store(uint64_t *to, uint64_t word)
{
    __atomic_store_n(global<uint64_t>(to), word, __ATOMIC_RELAXED);
}

PORTABLE void system_fence()
{
    __atomic_thread_fence(__ATOMIC_ACQ_REL);
}

/* Of the words that are polled within a node, only counts of signals are small. */
PORTABLE uint64_t poll_load(const uint64_t *from)
{
    uint64_t word = word_load(from);
    uint32_t late = emulated_block->late_signals;

    if (!late || !word || word >> 32 || word % late || emulated_block->late_polls == BLOCK_LATE_POLLS)
        return word;
    emulated_block->late_polls++;
    return word - 1;
}

PORTABLE void poll_acquire()
{
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
}

PORTABLE Vector packets_load(const char *from)
{
    load_count();
    const uint64_t *words = checked<uint64_t>(from, sizeof(Vector));
    uint64_t low = __atomic_load_n(words, __ATOMIC_RELAXED);
    uint64_t high = __atomic_load_n(words + 1, __ATOMIC_RELAXED);
    return {{(uint32_t)low, (uint32_t)(low >> 32), (uint32_t)high, (uint32_t)(high >> 32)}};
}

PORTABLE void packets_store(char *to, uint64_t low, uint64_t high)
{
    uint64_t *words = (uint64_t *)global<Vector>(to);
    __atomic_store_n(words + 1, high, __ATOMIC_RELAXED);
    __atomic_store_n(words, low, __ATOMIC_RELAXED);
}

PORTABLE Vector vector_load(const char *from)
{
    return *checked<Vector>(from);
}

PORTABLE void vector_store(char *to, const Vector &v)
{
    *global<Vector>(to) = v;
}

PORTABLE Vector vector_load_last(const char *from)
{
    return vector_load(from);
}

PORTABLE void vector_store_last(char *to, const Vector &v)
{
    vector_store(to, v);
}

PORTABLE void vectors_prefetch(const char *from, uint32_t bytes)
{
    checked<Vector>(from);
    checked<Vector>(from + bytes - sizeof(Vector));
}

PORTABLE float half_decode(uint32_t bits)
{
    return f16_decode(bits);
}

PORTABLE uint32_t half_encode(float value)
{
    return f16_encode(value);
}

PORTABLE uint32_t bf16_pair_encode(float low, float high)
{
    return bf16_encode(low) | bf16_encode(high) << 16;
}

PORTABLE uint64_t wall_clock()
{
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

PORTABLE void nap()
{
    block_pass();
}

PORTABLE void stream_fault()
{
    block_trap();
}
