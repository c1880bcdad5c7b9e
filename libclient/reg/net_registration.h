/*
 * Registers memory for the network, in the fastest way that its kind allows: the daemon maps a memfd, the NIC
 * reaches GPU memory as a dma-buf, and the service thread copies all the rest through a bounce buffer.
 */
#pragma once

#include "libclient/reg/net_key.h"
#include "libclient/reg/pages.h"

/* What one member's registrations share. Its owner sets the first three fields, and zeroes the rest. */
struct net_reg_context {
    struct member *member; /* whose network is open */
    struct device *device;
    bool reaches_gpu;

    struct pages bounce; /* made on first use */
};

/* A dma-buf that the application has exported itself. The descriptor stays the application's. */
struct user_dmabuf {
    int fd;
    uint64_t offset;
};

struct net_registration;

/* Adds `key` to the network. `dmabuf` may be NULL. */
ncclResult_t net_register(struct net_reg_context *context, uint32_t key, void *address, size_t size,
                          const struct user_dmabuf *dmabuf, struct net_registration **reg);

/* The same for GPU memory, but it fails if that cannot be exported as a dma-buf. */
ncclResult_t net_register_dmabuf(struct net_reg_context *context, uint32_t key, void *address, size_t size,
                                 struct net_registration **reg);

/* Whether it was given to the daemon or the NIC to reach in place, rather than bounced. */
bool net_registration_is_direct(const struct net_registration *reg);

/* Whether the key still reaches the pages that this part of its range has now. Takes NULL. */
bool net_registration_is_current(const struct net_registration *reg, const void *address, size_t size);

/* Takes NULL. Call it before member_free(). */
void net_deregister(struct net_registration *reg);

/* Call it after network_close(). */
void net_reg_context_clear(struct net_reg_context *context);
