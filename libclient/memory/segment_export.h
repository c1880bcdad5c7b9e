/* How a segment, which is one physical allocation, is described to other processes. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "ipc/limits.h"

struct segment_info {
    uint64_t serial; /* never 0, and the owner's process never uses it for other memory */
    uint64_t size;
};

/* What another process needs to map a segment: a descriptor, a handle, or both. */
struct segment_export {
    int fd;             /* or -1 */
    uint64_t offset;    /* of the segment in its memfd or dma-buf */
    uint64_t slot_size; /* of a slab, of which the daemon maps only the slots in use; otherwise 0 */
    size_t handle_size;
    _Alignas(8) unsigned char handle[LIMIT_HANDLE_BYTES]; /* opaque to the daemon */
};

struct shared_segment {
    struct segment_info segment;
    struct segment_export exported;
};
