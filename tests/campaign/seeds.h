/* Runs the seeds that CAMPAIGN_SEEDS names, CAMPAIGN_JOBS at a time. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct seeds {
    uint64_t first, step;
    size_t count;
};

struct seeds seeds_read(const char *otherwise);

static inline uint64_t seed_at(struct seeds seeds, size_t index)
{
    return seeds.first + index * seeds.step;
}

/* Calls `run` in a process of its own, for its settings and namespaces. A failed check ends only that. */
void seed_start(uint64_t seed, const char *name, void (*run)(uint64_t seed, void *argument), void *argument);
void seeds_await(void);
