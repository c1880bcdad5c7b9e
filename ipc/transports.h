/* The transports' names and capabilities, as daemon/net/transports.def declares them. */
#pragma once

#include <stdint.h>

enum transport_kind {
#define TRANSPORT(id, ...) TRANSPORT_##id,
#include "daemon/net/transports.def"
    TRANSPORT_COUNT
};

/* Code outside a transport's folder tests these, and never the kind. Access to GPU memory is up to each NIC.
 */
enum transport_capability {
    /* It connects nodes. */
    TRANSPORT_CAP_REMOTE = 1 << 0,
    /* It needs a device, which accesses pinned memory without the daemon, even briefly after the daemon's
       death. */
    TRANSPORT_CAP_RDMA = 1 << 1,
    /* Its adds are not atomic with the CPU's, so it also carries the signals within a node. */
    TRANSPORT_CAP_NIC_ATOMICS = 1 << 2,
};

struct transport_info {
    const char *name; /* for ferryctl */
    uint32_t capabilities;
    const char *label;         /* for the log */
    const char *description;   /* for the list of valid networks */
    const char *nccl_names[8]; /* patterns for NCCL_NET, the usual name first; the rest are NULL */

    /* Only with TRANSPORT_CAP_RDMA. */
    const char *devices;       /* a glob, with braces, for the kernel's devices that it serves */
    const char *device_advice; /* what to do if the daemon cannot open one */
    const char
        *no_dmabufs; /* what dma-bufs need, as text that can follow the name of a NIC that takes none */
};

extern const struct transport_info transport_infos[TRANSPORT_COUNT];

/* These return "unknown" for a kind that this build lacks. */
const char *transport_name(unsigned kind);
const char *transport_label(unsigned kind);

/* A bit for each kind that has the capability. */
uint32_t transports_with(enum transport_capability capability);

/* Returns the kind that a value of NCCL_NET or netName asks for, or -1. */
int transport_find(const char *nccl_name);
