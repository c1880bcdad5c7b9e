/* Makes the application's memory reachable by descriptors, in the fastest way that its kind allows. */
#pragma once

#include "libclient/reg/pages.h"
#include "libclient/rpc/network.h"

/* What the exposures of one member share. Its owner sets the first three, and the rest starts as zeros. */
struct net_reg_context {
    struct member *member; /* whose network is open */
    struct device *device;
    bool reaches_gpu;

    struct pages bounce; /* made when memory first has to be served */
};

/* A dma-buf that the application has exported itself. The descriptor stays its own. */
struct user_dmabuf {
    int fd;
    uint64_t offset;
};

struct net_registration;

/* Adds `key` to the network. `dmabuf` may be NULL. */
ncclResult_t net_register(struct net_reg_context *net_context, uint32_t key, void *address, size_t size,
                          const struct user_dmabuf *dmabuf, struct net_registration **net_reg);

/* The same for memory of a GPU, but it fails if that has no dma-buf. */
ncclResult_t net_register_dmabuf(struct net_reg_context *net_context, uint32_t key, void *address,
                                 size_t size, struct net_registration **net_reg);

/* Whether it was offered for the daemon or the NIC to reach, rather than for this process to serve. */
bool net_registration_is_direct(const struct net_registration *net_reg);

/* Whether the key still reaches the pages that this part of its range has now. Takes NULL. */
bool net_registration_is_current(const struct net_registration *net_reg, const void *address, size_t size);

/* Takes NULL. It comes before member_free(). */
void net_deregister(struct net_registration *net_reg);

/* Follows the closing of the member's network. */
void net_reg_context_clear(struct net_reg_context *net_context);
