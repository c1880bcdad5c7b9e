/* A rank whose region handlers check and count what they are given. */
#pragma once

#include "libclient/rpc/regions.h"
#include "tests/daemon/fixture.h"

#include <stdatomic.h>

struct sharer {
    struct member *member;
    int rank, ranks, table_fd;
    bool handles;        /* exports bytes in place of descriptors */
    atomic_bool failing; /* refuses imports */
    atomic_int exports, imports, drops, links, failures, refusals;
    char last_reason[LIMIT_REASON_BYTES]; /* of a failure or refusal; written before its counter */
};

/* Collective. The regions are not open yet. */
struct sharer *sharer_join(struct rank *rank);
void sharer_open(struct sharer *sharer);

/* Also checks that each import was dropped once. */
void sharer_free(struct sharer *sharer);

/* Offers a region of `count` segments with serials from `serial` up. Its address and size follow from them.
 */
ncclResult_t sharer_add(struct sharer *sharer, struct region_id id, uint64_t serial, size_t count);

/* A segment with this serial cannot be exported. */
enum { SERIAL_BROKEN = 999999 };
