/*
 * The least coherent memory that "Memory Model GFX942" in LLVM's AMDGPUUsage allows.
 *
 * 1. Each workgroup has its own caches, as if it ran on an XCD of its own.
 * 2. A load without sc1 keeps its line until buffer_inv. `sc1` there drops all but lines of other GPUs'
 *    coarse-grained memory, which need `sc0 sc1`. Nothing drops the lines of scalar loads.
 * 3. A store without sc1 to coarse-grained memory stays in the workgroup's cache. `buffer_wbl2 sc1` and the
 * end of the kernel show it to the rest of its GPU. `buffer_wbl2 sc0 sc1` and a packet that releases at
 * system scope show all that the GPU has to everyone.
 * 4. Other stores and buffer_wbl2 take effect only at the s_waitcnt that covers them, or after a delay. Most
 *    stores with sc1 overtake them.
 */
#pragma once

#include "tests/emulator/gpu/gpu.h"

enum { LINE_BYTES = 128 };

/* A bit for each byte of a line. */
typedef unsigned __int128 byte_mask;

/* A hash table of lines, by their address in this process. All zeros is an empty one. */
struct cache {
    struct line *lines;
    uint32_t *buckets;
    uint32_t count, capacity;
    struct cache *next; /* among all that hold lines */
};

enum scope { SCOPE_WORKGROUP, SCOPE_AGENT, SCOPE_SYSTEM };

/* Consecutive bytes within one buffer. */
struct access {
    int gpu;
    const struct span *span;
    char *host;
    size_t size;
    enum scope scope;
};

void cache_load(struct cache *cache, const struct access *access, char *to);
void cache_store(struct cache *cache, const struct access *access, const char *from, bool writes_through);
/* Sends those bytes of a line to memory, if they are still dirty. */
void cache_flush(struct cache *cache, char *line, byte_mask bytes);
/* Before an atomic operation on memory: writes back and drops the line that holds `host`. */
void cache_evict(struct cache *cache, int gpu, char *host);
void cache_write_back(struct cache *cache, int gpu, enum scope scope);
void cache_invalidate(struct cache *cache, enum scope scope);
/* Moves the dirty bytes to another cache. */
void cache_merge(struct cache *cache, int gpu, struct cache *into);
void cache_clear(struct cache *cache);

static inline byte_mask mask_of(size_t offset, size_t size)
{
    return (size == LINE_BYTES ? ~(byte_mask)0 : ((byte_mask)1 << size) - 1) << offset;
}

/* store_queue.c: rule 4, for one wavefront. */

struct store_queue {
    struct pending *entries;
    uint32_t first, count, capacity;
    uint64_t issued;    /* vector memory instructions, which vmcnt counts in order */
    uint64_t overtaken; /* entries up to this instruction have been overtaken */
    uint64_t turn;
    uint64_t late_until; /* in nanoseconds: no store completes before then */
};

struct wave;

/* These two belong to the wavefront's latest instruction. */
void store_issue(struct wave *wave, const struct access *access, const char *from);
void write_back_issue(struct wave *wave, enum scope scope);

/* Completes all but the latest `left` instructions. False if the wavefront has to wait and try again. */
bool stores_await(struct wave *wave, unsigned left);

/* Before each turn: completes what has been delayed for long enough. */
void stores_age(struct wave *wave);
