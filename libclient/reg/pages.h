/* Host memory that a rank shares with its kernels and its daemon. */
#pragma once

#include "libclient/reg/net_key.h"
#include "libclient/runtime/runtime.h"

struct pages {
    void *address;
    size_t size;
    void *device_address; /* once pinned */
};

/* Maps a new memfd of zeros, sealed against shrinking. The caller closes *fd, which only success sets. */
ncclResult_t pages_make(struct pages *pages, const char *name, size_t size, int *fd);

/* Maps the `size` bytes that another rank made. */
ncclResult_t pages_map(struct pages *pages, int fd, size_t size);

/* Pins them, so that the device's kernels can reach them. */
ncclResult_t pages_share(struct device *device, struct pages *pages);

/* These two make and pin pages, and give them to a member's network. Only success sets *pages. */
ncclResult_t pages_open_key(struct member *member, struct device *device, uint32_t key, const char *name,
                            size_t size, struct pages *pages);
ncclResult_t pages_open_queue(struct member *member, struct device *device, struct pages *pages,
                              struct net_queue **queue);

/* Takes zeroed pages too. */
void pages_drop(struct device *device, const struct pages *pages);
