/*
 * Other ranks' segments, mapped for a device of this process. Mappings are cached: segments that the device
 * already has in that order cost no import. This process's shared allocations and legacy memory are used in
 * place. No descriptor stays open.
 */
#pragma once

#include "libclient/memory/segment_export.h"
#include "libclient/runtime/runtime.h"

struct mapping;

/*
 * Maps segments that follow each other from `base` in their owner's process, and gives the device's address
 * of the first. An export names its owner's process, and its descriptor stays the caller's.
 *
 * The caller can stage instead, so a failure is not reported: the result is NULL, and `failure` says why.
 */
struct mapping *mapping_open(struct device *device, uint64_t base, const struct shared_segment *segments,
                             size_t count, void **address, char failure[LIMIT_REASON_BYTES]);

/*
 * For a slab on `host`, mapping_open() only reserves addresses. These map and unmap the slot at `offset`, and
 * count its users. For other mappings they do nothing. `segment` is as given to mapping_open().
 */
bool mapping_add_slot(struct mapping *mapping, const struct shared_segment *segment, uint64_t offset,
                      char failure[LIMIT_REASON_BYTES]);
void mapping_remove_slot(struct mapping *mapping, uint64_t offset);

/* Once per open, when nothing of this rank uses the memory any more. Takes NULL, and waits for no kernel. */
void mapping_close(struct mapping *mapping);

/*
 * For the mapping of a shared_alloc, these follow shared_alloc_release() and shared_alloc_restore(), and wait
 * as they do. `fd` is that of the allocation's new export. They take NULL, and report their failures.
 */
ncclResult_t mapping_release(struct mapping *mapping);
ncclResult_t mapping_restore(struct mapping *mapping, int fd);

/* For tests and logs. */
struct mapping_counts {
    uint64_t imports; /* segments imported, ever */
    uint64_t live;    /* mappings now, including those whose free is deferred */
};

struct mapping_counts mapping_count(void);
