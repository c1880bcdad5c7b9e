/* How a rank's RDMA NIC and its address are chosen. None of this calls libibverbs. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Whether NCCL_IB_HCA, which may be NULL, lets a job use a device's port. */
bool hca_filter_admits(const char *filter, const char *device, unsigned port);

/* The port's entry with the index `wanted`, or if that is negative the most routable one. NULL if none. */
const struct ibv_gid_entry *gid_choose(const struct ibv_gid_entry *table, size_t count, unsigned port,
                                       int wanted);

enum { MOST_CANDIDATES = 256 };

struct candidate {
    const char *device;
    uint32_t megabits;
    bool ethernet;
};

/*
 * Returns the index of the best of one or more ports: of the fastest one's link layer, nearest to the GPU,
 * and then fastest. Equals are dealt to GPUs in PCI order, or with no GPU to ranks. `sysfs` is "/sys".
 */
size_t candidate_choose(const char *sysfs, const struct candidate *candidates, size_t count,
                        const char *bus_id, uint32_t local_rank);

struct provider {
    const char *name;      /* which also starts its devices' names, unless udev renames them */
    const char *driver;    /* of the PCI function */
    uint32_t inline_bytes; /* at least 8: writes up to this size travel in their work request */
};

const struct provider *provider_find(const char *sysfs, const char *device);

/* From a port's active_speed and active_width. 0 if either is unknown. */
uint32_t link_megabits(unsigned speed, unsigned width);
