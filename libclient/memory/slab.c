/*
 * ncclMemAlloc() on `host`. A slab is one memfd cut into equal slots, whose size is a power of two. Each new
 * slab of a size has as many slots as all before it, so descriptors and peers' mappings grow with the
 * logarithm of the number of allocations. Rounding costs only addresses, since untouched pages do not exist.
 *
 * Peers and the daemon map only the slots that are registered. They unmap them some time after the owner has
 * freed them, so such a slot is never used again.
 */
#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "libclient/memory/segment.h"

enum {
    FIRST_SLAB_BYTES = 2 << 20,
    LARGEST_SLAB_BYTES = 1 << 30,
    LARGEST_SLOT_BYTES = 16 << 20, /* anything larger is a slab by itself */
};

struct slab {
    struct segment segment; /* first, as the tree's key */
    struct slab *next;
    uint64_t process; /* a forked child shares the pages, so it must not hand out their slots */
    size_t slot_bytes;
    uint32_t live, free_count;
    bool *shared; /* by slot; stored after `free_slots` */
    uint32_t free_slots[];
};

static struct slab *slabs;
static void *tree;

/* Segments that overlap are equal. */
static int segment_compare(const void *left, const void *right)
{
    const struct segment *a = left, *b = right;
    return ((uintptr_t)a->base >= (uintptr_t)b->base + b->size) -
           ((uintptr_t)b->base >= (uintptr_t)a->base + a->size);
}

static struct slab *slab_at(const void *address)
{
    struct segment key = {.base = (char *)address, .size = 1};
    struct slab **node = (struct slab **)tfind(&key, &tree, segment_compare);
    return node ? *node : NULL;
}

static struct slab *slab_new(uint64_t process, size_t slot_bytes, size_t bytes)
{
    uint32_t slots = (uint32_t)(bytes / slot_bytes);
    struct segment segment;
    if (!segment_new_file("ferry-heap", bytes, &segment))
        return NULL;
    struct slab *slab = calloc(1, sizeof *slab + slots * (sizeof *slab->free_slots + sizeof *slab->shared));
    segment.slot_size = slots > 1 ? slot_bytes : 0;
    if (slab)
        *slab =
            (struct slab){segment, slabs, process, slot_bytes, 0, slots, (bool *)(slab->free_slots + slots)};
    if (!slab || !tsearch(slab, &tree, segment_compare)) {
        cause_from_errno("malloc");
        segment_free(&segment);
        free(slab);
        return NULL;
    }
    for (uint32_t i = 0; i < slots; i++)
        slab->free_slots[i] = slots - 1 - i;
    return slabs = slab;
}

static struct slab *slab_with_room(uint64_t process, size_t size)
{
    if (size > LARGEST_SLOT_BYTES)
        return slab_new(process, size, size);
    size_t slot_bytes = (size_t)getpagesize(), total = 0;
    while (slot_bytes < size)
        slot_bytes *= 2;
    for (struct slab *slab = slabs; slab; slab = slab->next) {
        if (slab->slot_bytes != slot_bytes || slab->process != process)
            continue;
        if (slab->free_count > 0)
            return slab;
        total += slab->segment.size;
    }
    if (total == 0)
        total = slot_bytes > FIRST_SLAB_BYTES ? slot_bytes : FIRST_SLAB_BYTES;
    return slab_new(process, slot_bytes, total < LARGEST_SLAB_BYTES ? total : LARGEST_SLAB_BYTES);
}

bool slab_alloc(size_t size, void **memory)
{
    uint64_t process = process_token();
    heap_lock();
    struct slab *slab = slab_with_room(process, size);
    if (slab) {
        *memory = slab->segment.base + slab->free_slots[--slab->free_count] * slab->slot_bytes;
        slab->live++;
    }
    heap_unlock();
    return slab != NULL;
}

static uint32_t slot_at(const struct slab *slab, const void *address)
{
    return (uint32_t)((size_t)((const char *)address - slab->segment.base) / slab->slot_bytes);
}

/* Cutting the pages out of the file frees them in every process. A forked child leaves its parent's alone. */
static void slot_discard_pages(void *memory)
{
    uint64_t process = process_token();
    heap_lock();
    const struct slab *slab = slab_at(memory);
    size_t bytes = slab && slab->process == process ? slab->slot_bytes : 0;
    heap_unlock();
    if (bytes)
        (void)madvise(memory, bytes, MADV_REMOVE);
}

void slab_free(void *memory)
{
    slot_discard_pages(memory);
    heap_lock();
    struct slab *slab = slab_at(memory), **link = &slabs;
    if (slab && !slab->shared[slot_at(slab, memory)])
        slab->free_slots[slab->free_count++] = slot_at(slab, memory);
    bool empty = slab && --slab->live == 0;
    if (empty) {
        tdelete(slab, &tree, segment_compare);
        while (*link != slab)
            link = &(*link)->next;
        *link = slab->next;
    }
    heap_unlock();
    if (empty) {
        segment_free(&slab->segment);
        free(slab);
    }
}

bool slab_find(const void *address, struct segment *segment)
{
    heap_lock();
    const struct slab *slab = slab_at(address);
    if (slab)
        *segment = slab->segment;
    heap_unlock();
    return slab != NULL;
}

void slab_mark_shared(const void *address)
{
    heap_lock();
    struct slab *slab = slab_at(address);
    if (slab && slab->segment.slot_size)
        slab->shared[slot_at(slab, address)] = true;
    heap_unlock();
}
