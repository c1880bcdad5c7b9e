/*
 * Other ranks' segments, mapped for a device of this process. Mappings are counted and shared: segments that
 * the device already has in that order cost no import. This process's blocks and legacy memory are used
 * where they are. No descriptor stays open.
 */
#pragma once

#include "libclient/rpc/regions.h"
#include "libclient/runtime/runtime.h"

struct mapping;

/*
 * Maps segments that follow each other from `base` in their owner's process, and gives the device's address
 * of the first. An export names its owner's process, and its descriptor stays the caller's.
 *
 * A failure here has a way round, so it is not reported: the result is NULL, and `failure` says why.
 */
struct mapping *mapping_open(struct device *device, uint64_t base, const struct shared_segment *segments,
                             size_t count, void **address, char failure[LIMIT_REASON_BYTES]);

/*
 * Of a slab on `host`, mapping_open() maps no pages. These map and unmap the allocation at `offset` in it,
 * count its uses, and ignore other mappings. `segment` is as given to mapping_open().
 */
bool mapping_add_slot(struct mapping *mapping, const struct shared_segment *segment, uint64_t offset,
                      char failure[LIMIT_REASON_BYTES]);
void mapping_remove_slot(struct mapping *mapping, uint64_t offset);

/* Once per open, when nothing of this rank uses the memory any more. Takes NULL, and waits for no kernel. */
void mapping_close(struct mapping *mapping);

/*
 * For the mapping of a block, these follow shared_alloc_release() and shared_alloc_restore(), and wait as
 * they do. `fd` is that of the block's new export. They take NULL, and report their failures.
 */
ncclResult_t mapping_release(struct mapping *mapping);
ncclResult_t mapping_restore(struct mapping *mapping, int fd);

/* For tests and logs. */
struct mapping_counts {
    uint64_t imports; /* segments imported, ever */
    uint64_t live;    /* mappings now, with those that await the reaper */
};

struct mapping_counts mapping_count(void);
