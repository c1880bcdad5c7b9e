/* What the application holds: handles of registered buffers, and windows. No value is ever given out twice.
 */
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
    int flags;
    struct device_window *record;
    uint32_t part_count;
    struct window_part parts[];
};

enum handle_kind { HANDLE_BUFFER, HANDLE_WINDOW };

/* These are called without the lock. */

/* Gives a region its handle, which takes over the caller's hold, or releases it after a failure. */
ncclResult_t handle_new(struct registry *registry, struct region *region, struct reg_handle **handle);

/* Fails with ncclInvalidUsage, in the name of `call`, unless `value` is a live handle of that kind. */
ncclResult_t handle_close(struct registry *registry, const char *call, const void *value,
                          enum handle_kind kind);

/* A local rank's part of a window. Fails as handle_close() does. */
ncclResult_t handle_window_part(struct registry *registry, const char *call, const void *value, uint32_t rank,
                                struct window_part *part);

/* Registers a buffer or a graph's operand, as far as the settings allow. The caller holds the result. */
ncclResult_t buffer_register(struct registry *registry, const void *address, size_t size,
                             enum region_purpose purpose, struct region **region);

/* These need the lock. */

/* The region's memory is gone: nothing finds it any more, and a buffer's handle lets go of it. */
void region_expire(struct registry *registry, struct region *region);

/* For closing. Windows' imports and records are left to registry_free(). */
void handles_free(struct registry *registry);
