/* The application's memory, described as segments for registration. Safe during its captures. */
#pragma once

#include "libclient/memory/segment_export.h"
#include "libclient/runtime/runtime.h"

/* It may be moved. It holds no descriptor and no reference to the memory. */
struct memory_range {
    struct device *device;
    /* A static word for ferryctl: "vmm", "elastic", "ipc", "memfd", "pinned", "managed", "private", ... */
    const char *kind;
    char *unshareable; /* NULL, or why peers cannot map it: then the rest is zero */

    /* Whole segments, which cover the range and may reach beyond it. A serial is never 0. */
    uint64_t base;
    struct segment_info *segments;
    size_t segment_count;
    size_t host_segments;  /* how many of a GPU's segments are located in host memory */
    bool unmap_waits;      /* a peer that unmaps it waits for all its kernels */
    bool dmabuf_over_pcie; /* for memory_export_dmabuf(): bypass the C2C link */
    uint64_t *identities;  /* on `host`, by segment; NULL if all are ncclMemAlloc()'s */
};

/*
 * Memory that cannot be shared, or is not mapped at all, is no failure. `size` is not 0. It seals a memfd of
 * the application against shrinking. It does not check the settings that disable registration.
 */
ncclResult_t memory_describe(struct device *device, const void *address, size_t size,
                             struct memory_range *range);

/* Takes a zeroed range, and leaves one. */
void memory_range_clear(struct memory_range *range);

/*
 * Exports one segment of a shareable range. A failure is reported through error.h, so ncclGetLastError()
 * gives the reason for staging.
 */
ncclResult_t memory_export(void *range, size_t index, struct segment_export *out);

/* The same as a dma-buf, for a range that lies wholly on a GPU. */
ncclResult_t memory_export_dmabuf(void *range, size_t index, struct segment_export *out);

/*
 * For the enqueue path: whether the segments under this part of the range are still the allocations that were
 * described. About 100 ns a segment on a GPU, and a look at /proc/self/maps for the application's own memfd.
 * Always true for a range that cannot be shared.
 */
bool memory_unchanged(const struct memory_range *range, const void *address, size_t size);
