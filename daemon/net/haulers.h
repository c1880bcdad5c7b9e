/*
 * Threads that carry the stripes of large TCP transfers, since one thread cannot fill a fast link. They move
 * bare bytes: a stream's n-th haul in one direction is its n-th at the other end.
 */
#pragma once

#include <stddef.h>

#include "daemon/gin/worker.h"

enum { MOST_STRIPES = 16, LANE_HAULS = 128 };

struct haul {
    char *at;
    size_t left;
};

/* One direction of one stream. A worker posts to its ring, and a hauler takes from it. */
struct lane {
    LIST_ENTRY(lane) link;
    struct hauler *hauler; /* NULL unless attached */
    struct worker *worker; /* woken when a haul ends */
    int socket;
    bool sends;
    int error; /* an errno value, after which it hauls no more */
    uint64_t posted, finished;
    struct haul hauls[LANE_HAULS];
};

/* Gives a zeroed lane to the thread for its stripe and direction. Returns false with errno. */
bool lane_attach(struct lane *lane, uint32_t stripe, bool sends, int socket, struct worker *worker);

/* After this, neither its socket nor any haul's memory is touched. */
void lane_detach(struct lane *lane);

/* Fewer than LANE_HAULS may be unfinished. */
void lane_post(struct lane *lane, char *at, size_t size);

static inline uint64_t lane_finished(const struct lane *lane)
{
    return __atomic_load_n(&lane->finished, __ATOMIC_SEQ_CST);
}

static inline int lane_error(const struct lane *lane)
{
    return __atomic_load_n(&lane->error, __ATOMIC_SEQ_CST);
}
