/* What joins the GPUs of a node's ranks. It is a pure function of their probes, so all of them agree. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "ipc/limits.h"
#include "ipc/settings.h"

struct gpu_probe;

/* Of a whole node. */
enum link_kind {
    LINK_MEMORY, /* the host back end, or ranks of one GPU */
    LINK_SWITCH, /* NVSwitch: a GPU's whole bandwidth reaches any one peer */
    LINK_MESH,   /* a direct xGMI link or NVLink for each pair: full bandwidth needs all peers at once */
    LINK_PCIE,   /* PCIe, also with bridged pairs or a partial mesh */
    LINK_HOST,   /* some pair has no peer access */
    LINK_KINDS,
};

/* Between two ranks, nearest first. The comments give NCCL's names. */
enum gpu_distance {
    GPU_SAME,           /* LOC */
    GPU_NVSWITCH,       /* NVL */
    GPU_DIRECT_LINK,    /* NVL */
    GPU_INDIRECT_LINK,  /* xGMI through other GPUs */
    GPU_PCIE_SWITCH,    /* PIX */
    GPU_PCIE_SWITCHES,  /* PXB */
    GPU_SAME_SOCKET,    /* PHB */
    GPU_OTHER_SOCKET,   /* SYS, and where sysfs does not tell */
    GPU_NO_PEER_ACCESS, /* whatever joins them */
};

/* Ranks are local ranks. */
struct links {
    uint32_t ranks;
    enum link_kind kind;
    uint8_t ring[LIMIT_LOCAL_RANKS]; /* the ranks from 0 on, in rank order unless another is shorter */
    uint8_t distances[LIMIT_LOCAL_RANKS][LIMIT_LOCAL_RANKS]; /* symmetric */
};

/* As in logs and tuning files. */
extern const char *const link_kind_names[LINK_KINDS];

/* Sets the distances. `probes` has one for each rank, or is NULL if all share a GPU or have none. */
void links_init(struct links *links, uint32_t ranks, const struct gpu_probe *const *probes);

/* Whether NCCL_P2P_LEVEL lets two ranks map each other's memory. */
bool links_within_level(const struct links *links, uint32_t rank, uint32_t peer, enum p2p_level level);

void links_deny_peer_access(struct links *links, uint32_t rank, uint32_t peer);

/* A bit for each rank with which `rank` has no peer access. */
uint64_t links_without_peer_access(const struct links *links, uint32_t rank);

/* Sets the kind and the ring, once the distances are final. */
void links_classify(struct links *links);

/* The distances from `rank` to each rank, as "LOC direct PIX". */
void links_describe(const struct links *links, uint32_t rank, char *text, size_t size);
