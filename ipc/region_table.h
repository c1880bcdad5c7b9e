/*
 * The table through which a rank's executor learns which of its registered buffers local peers have mapped.
 *
 * Each rank of a communicator has one, in a memfd that the daemon may read. A row belongs to one region at a
 * time, and a region's id is its row and a generation that no earlier owner of the row had. A row is 64-bit
 * words:
 *
 *   word 0      written by the executor: REGION_USES(), how many operations used the buffer in place
 *   word 1 + i  written by the service thread: REGION_PEER_WORD(), once local rank i has mapped it. The
 *               owner's own word is set for as long as graphs may use the region's network key.
 *
 * A GPU caches each peer word that it has found set. So a word is cleared in both places, and peers keep
 * their mappings until every operation that may have seen it has ended.
 */
#pragma once

#include <stdint.h>

#define REGION_TABLE_VERSION 1
#define REGION_TABLE_MAX_ROWS 32768
#define REGION_TABLE_MAX_BYTES (4 << 20)
#define REGION_GENERATION_BITS 23
#define REGION_GENERATION_MAX ((1u << REGION_GENERATION_BITS) - 1)
#define REGION_PEER_ALIGNMENT 256

/* Generations start at 1: an id of all zeros means "not registered". */
struct region_id {
    uint32_t row;
    uint32_t generation;
};

#define REGION_ROW_WORDS(local_ranks) (1 + (uint32_t)(local_ranks))
#define REGION_TABLE_ROWS(local_ranks)                                                                       \
    (REGION_ROW_WORDS(local_ranks) * 8 * REGION_TABLE_MAX_ROWS <= REGION_TABLE_MAX_BYTES                     \
         ? REGION_TABLE_MAX_ROWS                                                                             \
         : REGION_TABLE_MAX_BYTES / (REGION_ROW_WORDS(local_ranks) * 8))
#define REGION_TABLE_BYTES(local_ranks)                                                                      \
    (((size_t)REGION_TABLE_ROWS(local_ranks) * REGION_ROW_WORDS(local_ranks) * 8 + 65535) & ~(size_t)65535)

/* Every word has its region's generation in the low bits, so one load tells whether it is current. */
#define REGION_WORD_GENERATION(word) ((uint32_t)(word) & REGION_GENERATION_MAX)

#define REGION_USES(generation, uses) ((uint64_t)(uses) << REGION_GENERATION_BITS | (generation))
#define REGION_USES_COUNT(word) ((word) >> REGION_GENERATION_BITS)

/* `offset` is the peer's address minus the owner's: a multiple of REGION_PEER_ALIGNMENT, below 2^48. */
#define REGION_PEER_WORD(generation, offset)                                                                 \
    ((uint64_t)((int64_t)(offset) / REGION_PEER_ALIGNMENT) << REGION_GENERATION_BITS | (generation))
#define REGION_PEER_OFFSET(word) (((int64_t)(word) >> REGION_GENERATION_BITS) * REGION_PEER_ALIGNMENT)
