/* Makes the application's memory reachable by descriptors, in the fastest way that its kind allows. */
#pragma once

#include "libclient/comm/pages.h"
#include "libclient/session/network.h"

/* What the exposures of one member share. Its owner sets the first three, and the rest starts as zeros. */
struct exposer {
    struct member *member; /* whose network is open */
    struct device *device;
    bool reaches_gpu;

    struct pages bounce; /* made when memory first has to be served */
};

/* A dma-buf that the application has exported itself. The descriptor stays its own. */
struct given_dmabuf {
    int fd;
    uint64_t offset;
};

struct exposure;

/* Adds `key` to the network. `dmabuf` may be NULL. */
ncclResult_t exposure_open(struct exposer *exposer, uint32_t key, void *address, size_t size,
                           const struct given_dmabuf *dmabuf, struct exposure **exposure);

/* The same for memory of a GPU, but it fails if that has no dma-buf. */
ncclResult_t exposure_open_dmabuf(struct exposer *exposer, uint32_t key, void *address, size_t size,
                                  struct exposure **exposure);

/* Whether it was offered for the daemon or the NIC to reach, rather than for this process to serve. */
bool exposure_is_direct(const struct exposure *exposure);

/* Whether the key still reaches the pages that this part of its range has now. Takes NULL. */
bool exposure_is_current(const struct exposure *exposure, const void *address, size_t size);

/* Takes NULL. It comes before member_free(). */
void exposure_close(struct exposure *exposure);

/* Follows the closing of the member's network. */
void exposer_clear(struct exposer *exposer);
