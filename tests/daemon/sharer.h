/* A rank with a real registry over fake memory, which checks and counts what the daemon sends it. */
#pragma once

#include "libclient/reg/handle.h"
#include "tests/daemon/fixture.h"

#include <stdatomic.h>

struct sharer {
    struct device device; /* first, so that the fakes find the sharer */
    struct member *member;
    struct registry *registry;
    int rank, ranks, local_to_rank[LIMIT_LOCAL_RANKS], table_fd;
    uint64_t *table;
    struct region_id importing; /* the region of the latest import request */
    size_t importing_segments;
    bool handles;        /* exports bytes in place of descriptors */
    atomic_bool failing; /* refuses imports */
    atomic_int exports, imports, unmaps, mapped, failures, refusals;
    _Atomic uint64_t owners_left;         /* a bit for each rank whose imports the daemon has dropped */
    char last_reason[LIMIT_REASON_BYTES]; /* of a failure or refusal; written before its counter */
};

/* Its registry is not open yet. The second is collective. */
struct sharer *sharer_new(struct member *member, int rank, int ranks);
struct sharer *sharer_join(struct rank *rank);
void sharer_open(struct sharer *sharer);

/* Also checks that each import was unmapped once. */
void sharer_free(struct sharer *sharer);

/*
 * Registers `count` segments with serials from `serial` up, from which the region's address and size follow.
 * sharer_add() checks that they reached the daemon. `staged` may be NULL.
 */
struct region *sharer_try(struct sharer *sharer, uint64_t serial, size_t count, const char *staged);
struct region *sharer_add(struct sharer *sharer, uint64_t serial, size_t count);
void sharer_remove(struct sharer *sharer, struct region *region);

/* A segment with this serial cannot be exported. */
enum { SERIAL_BROKEN = 999999 };
