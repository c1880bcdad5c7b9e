/* The primitives of kernels/gpu/platform.cuh that kernels/net uses, on a CPU, where one thread is the device.
 */
#pragma once

#include "kernels/portable.h"

PORTABLE uint64_t device_add(uint64_t *word, uint64_t value)
{
    *word += value;
    return *word - value;
}

PORTABLE uint64_t device_swap_if(uint64_t *word, uint64_t expected, uint64_t value)
{
    __atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return expected;
}

PORTABLE uint64_t word_load(const uint64_t *from)
{
    return __atomic_load_n(from, __ATOMIC_ACQUIRE);
}

PORTABLE void word_store(uint64_t *to, uint64_t word)
{
    __atomic_store_n(to, word, __ATOMIC_RELEASE);
}

PORTABLE uint64_t poll_load(const uint64_t *from)
{
    return word_load(from);
}

/* The loads and stores above carry the order themselves. */

PORTABLE void poll_acquire(void)
{
}

PORTABLE void system_fence(void)
{
}
