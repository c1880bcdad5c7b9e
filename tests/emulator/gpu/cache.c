/* The caches of workgroups, and behind them one for each GPU, which holds only dirty bytes. */
#include "tests/emulator/gpu/cache.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* As much as an XCD's L2. A full cache is written back and emptied. */
enum { MAX_LINES = (4 << 20) / LINE_BYTES };

struct line {
    char data[LINE_BYTES];
    byte_mask dirty;
    char *host;
    uint32_t next; /* in its bucket. Here and there, 1 is the first line and 0 is none. */
    bool valid;    /* whether the bytes that are not dirty have been loaded */
    bool cached, local;
};

static struct cache gpu_caches[MAX_GPUS], *caches;

#define LINE_EACH(line, cache)                                                                               \
    for (struct line * (line) = (cache)->lines; (line) < (cache)->lines + (cache)->count; (line)++)

static uint32_t *bucket_of(const struct cache *cache, const char *host)
{
    uintptr_t number = (uintptr_t)host / LINE_BYTES;
    return &cache->buckets[(number + (number >> 12) * 0x9e3779b1) & (cache->capacity - 1)];
}

static struct line *line_find(const struct cache *cache, const char *host)
{
    for (uint32_t at = cache->count ? *bucket_of(cache, host) : 0; at; at = cache->lines[at - 1].next)
        if (cache->lines[at - 1].host == host)
            return &cache->lines[at - 1];
    return NULL;
}

static void line_link(struct cache *cache, struct line *line)
{
    uint32_t *bucket = bucket_of(cache, line->host);
    line->next = *bucket;
    *bucket = (uint32_t)(line - cache->lines) + 1;
}

/* Drops the lines that hold nothing. */
static void cache_compact(struct cache *cache)
{
    uint32_t kept = 0;
    LINE_EACH (line, cache) {
        *bucket_of(cache, line->host) = 0;
        if (line->valid || line->dirty)
            cache->lines[kept++] = *line;
    }
    cache->count = kept;
    LINE_EACH (line, cache)
        line_link(cache, line);
}

static void cache_grow(struct cache *cache)
{
    if (!cache->capacity) {
        cache->next = caches;
        caches = cache;
    }
    cache->capacity = cache->capacity ? 4 * cache->capacity : 32;
    cache->lines = reallocate(cache->lines, cache->capacity, sizeof *cache->lines);
    free(cache->buckets);
    cache->buckets = allocate(cache->capacity * sizeof *cache->buckets);
    LINE_EACH (line, cache)
        line_link(cache, line);
}

void cache_clear(struct cache *cache)
{
    for (struct cache **link = &caches; *link; link = &(*link)->next) {
        if (*link == cache) {
            *link = cache->next;
            break;
        }
    }
    free(cache->lines);
    free(cache->buckets);
    *cache = (struct cache){0};
}

/* Aligned words of 4 and 8 bytes are copied whole, since other processes may be polling them. */
static void words_copy(char *to, const char *from, size_t size, const char *host)
{
    if (((uintptr_t)host | size) % 8 == 0)
        for (size_t at = 0; at < size; at += 8)
            *(volatile uint64_t *)(to + at) = *(const volatile uint64_t *)(from + at);
    else if (((uintptr_t)host | size) % 4 == 0)
        for (size_t at = 0; at < size; at += 4)
            *(volatile uint32_t *)(to + at) = *(const volatile uint32_t *)(from + at);
    else
        memcpy(to, from, size);
}

static void masked_copy(char *to, const char *from, byte_mask bytes)
{
    if (bytes == ~(byte_mask)0) {
        words_copy(to, from, LINE_BYTES, NULL);
        return;
    }
    for (size_t word = 0; bytes; word += 8, bytes >>= 8) {
        uint8_t part = (uint8_t)bytes;
        if (part == 0xff || part == 0x0f || part == 0xf0) {
            size_t at = word + (part == 0xf0 ? 4 : 0);
            words_copy(to + at, from + at, part == 0xff ? 8 : 4, NULL);
            continue;
        }
        for (size_t at = word; part; at++, part >>= 1)
            if (part & 1)
                to[at] = from[at];
    }
}

/* The GPU's cache must not hide these bytes, nor write older ones over them later. */
static void gpu_cache_supersede(int gpu, const char *host, byte_mask bytes)
{
    struct line *line = line_find(&gpu_caches[gpu], host);
    if (line)
        line->dirty &= ~bytes;
}

static void line_flush(struct line *line, byte_mask bytes)
{
    masked_copy(line->host, line->data, line->dirty & bytes);
    line->dirty &= ~bytes;
}

static void cache_empty(struct cache *cache, int gpu)
{
    if (cache != &gpu_caches[gpu])
        gpu_write_back(gpu);
    LINE_EACH (line, cache) {
        line_flush(line, line->dirty);
        line->valid = false;
    }
    cache_compact(cache);
}

static struct line *line_take(struct cache *cache, int gpu, char *host)
{
    struct line *line = line_find(cache, host);
    if (line)
        return line;
    if (cache->count == MAX_LINES)
        cache_empty(cache, gpu);
    if (cache->count == cache->capacity)
        cache_grow(cache);
    line = &cache->lines[cache->count++];
    line->host = host;
    line->dirty = 0;
    line->valid = false;
    line_link(cache, line);
    return line;
}

static void line_overlay(const struct line *line, char data[LINE_BYTES])
{
    if (line)
        masked_copy(data, line->data, line->dirty);
}

static struct line *line_load(struct cache *cache, const struct access *access, char *host)
{
    struct line *line = line_take(cache, access->gpu, host);
    if (!line->valid) {
        char data[LINE_BYTES];
        memcpy(data, host, LINE_BYTES);
        line_overlay(line_find(&gpu_caches[access->gpu], host), data);
        line_overlay(line, data);
        memcpy(line->data, data, LINE_BYTES);
        line->valid = true;
        line->cached = access->span->cached;
        line->local = access->span->local;
    }
    return line;
}

void cache_load(struct cache *cache, const struct access *access, char *to)
{
    for (size_t done = 0, part; done < access->size; done += part) {
        size_t offset = (uintptr_t)(access->host + done) % LINE_BYTES;
        char *host = access->host + done - offset, data[LINE_BYTES];
        part = MIN(access->size - done, LINE_BYTES - offset);
        if (access->scope == SCOPE_WORKGROUP) {
            memcpy(to + done, line_load(cache, access, host)->data + offset, part);
            continue;
        }
        words_copy(data + offset, host + offset, part, host + offset);
        line_overlay(line_find(&gpu_caches[access->gpu], host), data);
        struct line *own = line_find(cache, host);
        line_overlay(own, data);
        memcpy(to + done, data + offset, part);
        /* A later plain load of the same bytes must not go back in time. */
        if (own)
            memcpy(own->data + offset, data + offset, part);
    }
}

void cache_store(struct cache *cache, const struct access *access, const char *from, bool writes_through)
{
    for (size_t done = 0, part; done < access->size; done += part) {
        size_t offset = (uintptr_t)(access->host + done) % LINE_BYTES;
        char *host = access->host + done - offset;
        part = MIN(access->size - done, LINE_BYTES - offset);
        byte_mask bytes = mask_of(offset, part);
        struct line *line = line_take(cache, access->gpu, host);
        memcpy(line->data + offset, from + done, part);
        line->dirty |= bytes;
        line->cached = access->span->cached;
        line->local = access->span->local;
        if (access->scope != SCOPE_WORKGROUP)
            gpu_cache_supersede(access->gpu, host, bytes);
        if (writes_through)
            line_flush(line, bytes);
    }
}

void cache_flush(struct cache *cache, char *host, byte_mask bytes)
{
    struct line *line = line_find(cache, host);
    if (line)
        line_flush(line, bytes);
}

void cache_evict(struct cache *cache, int gpu, char *host)
{
    host -= (uintptr_t)host % LINE_BYTES;
    cache_flush(&gpu_caches[gpu], host, ~(byte_mask)0);
    struct line *line = line_find(cache, host);
    if (line) {
        line_flush(line, line->dirty);
        line->valid = false;
    }
}

void cache_merge(struct cache *cache, int gpu, struct cache *into)
{
    LINE_EACH (line, cache) {
        if (line->dirty && line->cached) {
            struct line *copy = line_take(into, gpu, line->host);
            line_overlay(line, copy->data);
            copy->dirty |= line->dirty;
            copy->cached = true;
            line->dirty = 0;
        }
        line_flush(line, line->dirty);
    }
}

void gpu_write_back(int gpu)
{
    cache_empty(&gpu_caches[gpu], gpu);
}

void cache_write_back(struct cache *cache, int gpu, enum scope scope)
{
    if (scope == SCOPE_AGENT)
        cache_merge(cache, gpu, &gpu_caches[gpu]);
    if (scope != SCOPE_SYSTEM)
        return;
    gpu_write_back(gpu);
    LINE_EACH (line, cache)
        line_flush(line, line->dirty);
}

void cache_invalidate(struct cache *cache, enum scope scope)
{
    LINE_EACH (line, cache)
        if (scope == SCOPE_SYSTEM || !line->cached || (scope == SCOPE_AGENT && line->local))
            line->valid = false;
    cache_compact(cache);
}

void caches_forget(const char *host, size_t size)
{
    for (struct cache *cache = caches; cache; cache = cache->next) {
        LINE_EACH (line, cache) {
            if ((uintptr_t)line->host - (uintptr_t)host < size) {
                line->dirty = 0;
                line->valid = false;
            }
        }
    }
}
