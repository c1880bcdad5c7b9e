/* Lets one header serve C11 on the host and C++ in CUDA and HIP device code. */
#pragma once

#include <assert.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* RELAXED_LOAD and RELAXED_STORE take a volatile word that another thread uses. On a GPU that is enough. */
#if defined(__CUDACC__) || defined(__HIP__)
#define PORTABLE static inline __attribute__((device, always_inline))
#define RELAXED_LOAD(word) (*(word))
#define RELAXED_STORE(word, value) (*(word) = (value))
#else
#define PORTABLE static inline
#define RELAXED_LOAD(word) __atomic_load_n(word, __ATOMIC_RELAXED)
#define RELAXED_STORE(word, value) __atomic_store_n(word, value, __ATOMIC_RELAXED)
#endif

#define RARELY(condition) __builtin_expect(!!(condition), 0)

/* `bits` is not 0. */
PORTABLE uint32_t highest_bit(uint64_t bits)
{
#ifdef __CUDACC__
    return 63 - (uint32_t)__clzll((long long)bits);
#else
    return 63 - (uint32_t)__builtin_clzll(bits);
#endif
}
