/* How a rank's RDMA NIC and its address are chosen. None of this calls libibverbs. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "daemon/net/nic_distance.h"
#include "ipc/subnet.h"

/* Whether NCCL_IB_HCA, which may be NULL, lets a job use a device's port. */
bool hca_filter_admits(const char *filter, const char *device, unsigned port);

struct gid_preference {
    int index;           /* negative for the best by the rest */
    struct subnet range; /* zeros for any */
    bool ipv6, roce_v1;
    unsigned flid_index;                 /* on InfiniBand, the entry to take if it has a floating LID */
    const struct ibv_gid_entry *current; /* or NULL; kept at any index, and never given up for a worse one */
};

/* The prefix of an InfiniBand GID ends with a floating LID (FLID), or 0, and the number of its subnet. */
static inline uint16_t gid_flid(const union ibv_gid *gid)
{
    return (uint16_t)(gid->raw[4] << 8 | gid->raw[5]);
}

static inline uint16_t gid_subnet(const union ibv_gid *gid)
{
    return (uint16_t)(gid->raw[6] << 8 | gid->raw[7]);
}

/* The port's entry that suits best, or NULL if it has none, or on RoCE none with that index. */
const struct ibv_gid_entry *gid_choose(const struct ibv_gid_entry *table, size_t count, unsigned port,
                                       const struct gid_preference *preference);

struct provider {
    const char *name;      /* which also starts its devices' names, unless udev renames them */
    const char *driver;    /* of the PCI function */
    uint32_t inline_bytes; /* at least 16: writes up to this size are sent inline */
};

const struct provider *provider_find(const char *sysfs, const char *device);

/* From a port's active_speed or active_speed_ex, and its active_width. 0 if either is unknown. */
uint32_t link_megabits(unsigned speed, unsigned width);
