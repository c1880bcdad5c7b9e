/* Repeatable random numbers (Steele, Lea and Flood's SplitMix64). TEST_SEED picks another sequence. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct random {
    uint64_t state;
};

uint64_t random_seed(void);

/* The same `stream` gives the same numbers in every process. Different streams are unrelated. */
struct random random_open(uint64_t stream);

static inline uint64_t random_mix(uint64_t x)
{
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
}

static inline uint64_t random_next(struct random *random)
{
    return random_mix(random->state += 0x9e3779b97f4a7c15);
}

/* From 0 to `bound` - 1. */
uint64_t random_below(struct random *random, uint64_t bound);
/* From `low` to `high`, both included. */
uint64_t random_between(struct random *random, uint64_t low, uint64_t high);
/* The same range, with each power of two about as likely as the next. */
uint64_t random_size(struct random *random, uint64_t low, uint64_t high);
void random_fill(struct random *random, void *bytes, size_t size);
