/* Shared mappings that a rank, its executor and its daemon all use. */
#pragma once

#include "libclient/runtime/runtime.h"

struct pages {
    void *address;
    size_t size;
    void *device_address; /* once pinned */
};

/* Maps a new memfd of zeros, sealed against shrinking. The caller closes *fd, which only success sets. */
ncclResult_t pages_make(struct pages *pages, const char *name, size_t size, int *fd);

/* Lets the device's executor reach them. */
ncclResult_t pages_share(struct device *device, struct pages *pages);

/* Takes zeroed pages too. */
void pages_drop(struct device *device, const struct pages *pages);
