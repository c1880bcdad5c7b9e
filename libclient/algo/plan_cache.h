/* Remembers the last few plans of a communicator, since programs make the same calls again and again. */
#pragma once

#include <string.h>

#include "ipc/hash.h"
#include "libclient/algo/planner.h"

enum { PLAN_CACHE_SIZE = 32 };

/* Starts as zeros, which no call equals. */
struct plan_cache {
    struct cached_plan {
        struct work asked, planned;
    } plans[PLAN_CACHE_SIZE];
};

/* As planner_plan(), with all channels. The planner must be the same, and unchanged, in all calls. */
static inline bool plan_cache_plan(struct plan_cache *cache, struct planner *planner, struct work *work)
{
    uint64_t hash = hash_word(work->signature.count + work->signature.root,
                              (uintptr_t)work->in + 3 * (uintptr_t)work->out);
    struct cached_plan *plan = &cache->plans[hash % PLAN_CACHE_SIZE];

    /* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison,cert-*): padding can only cause a miss */
    if (memcmp(work, &plan->asked, sizeof *work) == 0) {
        *work = plan->planned;
        return true;
    }
    struct work asked = *work;
    if (!planner_plan(planner, work, MAX_CHANNELS))
        return false;
    *plan = (struct cached_plan){asked, *work};
    return true;
}
