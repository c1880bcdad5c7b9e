/*
 * The *flag page*: the words that streams wait for, in host memory that all ranks of a one-node communicator
 * map. It is an array with one row for each rank. Because it is host memory, a thread can end any such wait
 * without a driver call, which another thread's cudaFree() would block.
 *
 * A captured stream operation has constant operands, so no word counts. Its reader resets it after use.
 */
#pragma once

#include "kernels/arena.h"

/* Collectives on the copy engines alternate between two barriers, and end with a third. */
enum { COPY_BARRIERS = 3, COPY_LAST_BARRIER = 2 };

/* A sender has two rings of staging slots for each receiver. */
enum { COPY_SMALL_SLOTS = 32, COPY_LARGE_SLOTS = 4, COPY_SLOTS = COPY_SMALL_SLOTS + COPY_LARGE_SLOTS };

/* The transfers of a group run on up to this many streams. */
enum { COPY_BRANCHES = 4 };

enum { COPY_LOGGED_CALLS = 256 };

/* See libclient/exec/copy_vote.h. */
struct copy_ballot {
    uint64_t state, agreed;
};

struct rank_flags {
    /*
     * For parked launches: see gpu/park.cuh. This rank's stream clears the doorbells and `parked`. A peer
     * rings its own doorbell for the family as this rank sees it, and `any_doorbell`.
     */
    uint64_t doorbells[FAMILY_SENT][MAX_LOCAL_RANKS], any_doorbell;
    uint64_t parked; /* written by its kernel */

    /* For the copy engines. A peer writes its COPY_TAG() in these two, and this rank's stream clears it. */
    uint64_t barriers[COPY_BARRIERS][MAX_LOCAL_RANKS];
    uint64_t slots[MAX_LOCAL_RANKS][COPY_SLOTS];
    uint64_t positions[COPY_BRANCHES]; /* a COPY_POSITION() while that stream of this rank waits, or 0 */
    uint64_t failure;                  /* a copy of this rank's error word */
    uint64_t spoiled; /* the error word of a peer whose waits were released, so that its data may be wrong */

    /* Used by the ranks' enqueueing threads. */
    uint64_t calls[COPY_LOGGED_CALLS];    /* under the ZERO policy: a LOGGED_CALL() for each of its last
                                             collectives */
    struct copy_ballot collective_ballot; /* only the first rank's is used */
    struct copy_ballot send_ballots[MAX_LOCAL_RANKS]; /* by receiver */
    uint64_t offers[FAMILY_RECV][2][MAX_LOCAL_RANKS]
                   [2]; /* by parity and reader: its addresses of both buffers */
};

/* Describes a call, so that a wait for a different one cannot end. It is never 0. */
#define COPY_TAG(kind, root, number, bytes)                                                                  \
    ((uint64_t)(kind) << 53 | (uint64_t)(root) << 47 | ((uint64_t)(number) & 127) << 40 |                    \
     ((bytes) & ((1ull << 40) - 1)))
#define COPY_KIND(word) ((uint8_t)((word) >> 53 & 15))
#define COPY_ROOT(word) ((uint32_t)((word) >> 47 & 63))
#define COPY_NUMBER(word) ((uint32_t)((word) >> 40 & 127))
#define COPY_BYTES(word) ((word) & ((1ull << 40) - 1))

/* Both ends of a transfer use this in its slots, while their own tags name the direction and the peer. */
#define COPY_SLOT_TAG(tag) COPY_TAG(OPERATION_SEND, 0, COPY_NUMBER(tag), COPY_BYTES(tag))

/* `index` is a barrier or a slot, or COPY_SLOTS in a wait for `spoiled` alone. */
#define COPY_POSITION(tag, index) ((uint64_t)(index) << 57 | (tag))
#define COPY_POSITION_TAG(word) ((word) & ((1ull << 57) - 1))
#define COPY_POSITION_INDEX(word) ((uint32_t)((word) >> 57 & 63))

/* The host sets this bit, to tell one long wait from a series of equal ones. */
#define COPY_POSITION_SEEN (1ull << 63)

/* A kernel and the copy engines never see each other's calls, so the host compares those. */
#define LOGGED_CALL(number, on_copy_engines, kind) ((number) << 8 | (uint64_t)(on_copy_engines) << 7 | (kind))
#define LOGGED_NUMBER(word) ((word) >> 8)
#define LOGGED_ON_COPY_ENGINES(word) ((word) >> 7 & 1)
#define LOGGED_KIND(word) ((uint8_t)((word) & 127))
