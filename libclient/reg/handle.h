/* The handles that the application gets for registered buffers and windows. No value is given out twice. */
#pragma once

#include "libclient/reg/region.h"

/* One local rank's part of a window. */
struct window_part {
    char *base; /* as this rank's device addresses it; NULL for a peer's where there is no peer access */
    uint64_t size;
    struct import *import;
};

struct reg_handle {
    void *value;
    struct region *region; /* NULL once a buffer's memory is known to have been freed */

    /* The rest is for windows. */
    struct device_window *device_window;
    uint32_t part_count;
    struct window_part parts[];
};

enum handle_kind { HANDLE_BUFFER, HANDLE_WINDOW };

/* These are called without the registry's lock. */

/* The handle takes over the caller's reference to the region. A failure drops that reference. */
ncclResult_t handle_new(struct registry *registry, struct region *region, struct reg_handle **handle);

/* Fails with ncclInvalidUsage, in the name of `call`, unless `value` is a live handle of that kind. */
ncclResult_t handle_close(struct registry *registry, const char *call, const void *value,
                          enum handle_kind kind);

/* A local rank's part of a window. Fails as handle_close() does. */
ncclResult_t handle_window_part(struct registry *registry, const char *call, const void *value, uint32_t rank,
                                struct window_part *part);

/* These need the lock. */

/* For a region whose memory was freed: operations no longer find it, and a buffer's handle drops it. */
void handle_invalidate_region(struct registry *registry, struct region *region);

/* For closing. What windows' kernels may read is left to registry_free(). */
void handles_free(struct registry *registry);
