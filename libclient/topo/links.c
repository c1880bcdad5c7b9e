/* Derives the distance of each pair of GPUs, and from those the node's kind of link and a short ring. */
#include "libclient/topo/links.h"

#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "libclient/topo/gpu_probe.h"

const char *const link_kind_names[LINK_KINDS] = {"memory", "switch", "mesh", "pcie", "host"};

/* A ring runs at the speed of its worst step, so each cost outweighs several of the one before it. */
static const struct {
    const char *name;
    enum p2p_level level;
    uint32_t cost;
} distances[] = {
    [GPU_SAME] = {"LOC", P2P_LEVEL_LOC, 0},
    [GPU_NVSWITCH] = {"NVSwitch", P2P_LEVEL_NVL, 1},
    [GPU_DIRECT_LINK] = {"direct", P2P_LEVEL_NVL, 1},
    [GPU_INDIRECT_LINK] = {"indirect", P2P_LEVEL_NVL, 8},
    [GPU_PCIE_SWITCH] = {"PIX", P2P_LEVEL_PIX, 64},
    [GPU_PCIE_SWITCHES] = {"PXB", P2P_LEVEL_PXB, 128},
    [GPU_SAME_SOCKET] = {"PHB", P2P_LEVEL_PHB, 512},
    [GPU_OTHER_SOCKET] = {"SYS", P2P_LEVEL_SYS, 4096},
    [GPU_NO_PEER_ACCESS] = {"host", P2P_LEVEL_SYS, 32768},
};

static unsigned slashes_count(const char *text)
{
    unsigned count = 0;
    for (; *text; text++)
        count += *text == '/';
    return count;
}

/* GPUs below one root port are joined by switches. Below a single one, each has only its port left. */
static enum gpu_distance pci_distance(const struct gpu_probe *one, const struct gpu_probe *other)
{
    const char *ours = one->pci_path, *theirs = other->pci_path;
    size_t shared = 0, levels = 0;

    if (!*ours || !*theirs)
        return GPU_OTHER_SOCKET;
    if (strcmp(ours, theirs) == 0)
        return GPU_SAME; /* partitions of one card */
    for (size_t at = 0; ours[at] && ours[at] == theirs[at]; at++) {
        if (ours[at] == '/') {
            shared = at + 1;
            levels++;
        }
    }
    if (levels >= 2)
        return MAX(slashes_count(ours + shared), slashes_count(theirs + shared)) <= 1 ? GPU_PCIE_SWITCH
                                                                                      : GPU_PCIE_SWITCHES;
    return one->numa_node == other->numa_node ? GPU_SAME_SOCKET : GPU_OTHER_SOCKET;
}

static enum gpu_distance distance_from(const struct gpu_probe *one, const struct gpu_probe *other)
{
    enum gpu_distance by_pci = pci_distance(one, other);

    if (by_pci == GPU_SAME || memcmp(one->uuid, other->uuid, sizeof one->uuid) == 0)
        return GPU_SAME;
    if (one->switch_links && other->switch_links)
        return GPU_NVSWITCH;
    for (uint32_t index = 0; index < one->neighbour_count; index++)
        if (one->neighbours[index].id == other->id)
            return one->neighbours[index].direct ? GPU_DIRECT_LINK : GPU_INDIRECT_LINK;
    return by_pci;
}

/* One end's word for a link is enough, since the other may lack NVML. */
void links_init(struct links *links, uint32_t ranks, const struct gpu_probe *const *probes)
{
    *links = (struct links){.ranks = ranks};
    for (uint32_t rank = 0; probes && rank < ranks; rank++)
        for (uint32_t peer = 0; peer < rank; peer++)
            links->distances[rank][peer] = links->distances[peer][rank] = (uint8_t)MIN(
                distance_from(probes[rank], probes[peer]), distance_from(probes[peer], probes[rank]));
}

bool links_within_level(const struct links *links, uint32_t rank, uint32_t peer, enum p2p_level level)
{
    return distances[links->distances[rank][peer]].level <= level;
}

void links_deny_peer_access(struct links *links, uint32_t rank, uint32_t peer)
{
    links->distances[rank][peer] = links->distances[peer][rank] = GPU_NO_PEER_ACCESS;
}

uint64_t links_without_peer_access(const struct links *links, uint32_t rank)
{
    uint64_t peers = 0;
    for (uint32_t peer = 0; peer < links->ranks; peer++)
        if (links->distances[rank][peer] == GPU_NO_PEER_ACCESS)
            peers |= 1ull << peer;
    return peers;
}

/*
 * The ring: a depth-first search that tries the nearest rank first, and drops paths that cannot beat the best
 * ring so far. Its first ring is already the shortest on a tree such as PCIe. It is exhaustive up to 8 ranks.
 */

enum { RING_SEARCH_STEPS = 14000 };

struct ring_search {
    struct links *links;
    uint8_t path[LIMIT_LOCAL_RANKS];
    uint32_t best_cost, least_step_cost, steps;
};

static uint32_t step_cost(const struct links *links, uint32_t from, uint32_t to)
{
    return distances[links->distances[from][to]].cost;
}

static void ring_extend(struct ring_search *search, uint32_t length, uint64_t used, uint32_t cost)
{
    struct links *links = search->links;
    uint32_t last = search->path[length - 1];

    if (search->steps++ > RING_SEARCH_STEPS ||
        cost + (links->ranks - length + 1) * search->least_step_cost >= search->best_cost)
        return;
    if (length == links->ranks && cost + step_cost(links, last, 0) < search->best_cost) {
        search->best_cost = cost + step_cost(links, last, 0);
        memcpy(links->ring, search->path, length);
    }
    for (uint32_t distance = GPU_SAME; distance <= GPU_NO_PEER_ACCESS; distance++) {
        for (uint32_t next = 1; next < links->ranks; next++) {
            if (used >> next & 1 || links->distances[last][next] != distance)
                continue;
            search->path[length] = (uint8_t)next;
            ring_extend(search, length + 1, used | 1ull << next, cost + step_cost(links, last, next));
        }
    }
}

void links_classify(struct links *links)
{
    struct ring_search search = {.links = links, .least_step_cost = UINT16_MAX};
    uint32_t farthest = GPU_SAME;

    for (uint32_t rank = 0; rank < links->ranks; rank++) {
        links->ring[rank] = (uint8_t)rank;
        search.best_cost += step_cost(links, rank, (rank + 1) % links->ranks);
        for (uint32_t peer = 0; peer < rank; peer++) {
            farthest = MAX(farthest, links->distances[rank][peer]);
            search.least_step_cost = MIN(search.least_step_cost, step_cost(links, rank, peer));
        }
    }
    ring_extend(&search, 1, 1, 0);
    links->kind = farthest == GPU_SAME             ? LINK_MEMORY
                  : farthest == GPU_NVSWITCH       ? LINK_SWITCH
                  : farthest == GPU_DIRECT_LINK    ? LINK_MESH
                  : farthest == GPU_NO_PEER_ACCESS ? LINK_HOST
                                                   : LINK_PCIE;
}

void links_describe(const struct links *links, uint32_t rank, char *text, size_t size)
{
    size_t used = 0;
    for (uint32_t peer = 0; peer < links->ranks && used < size; peer++)
        used += (size_t)snprintf(text + used, size - used, "%s%s", peer ? " " : "",
                                 distances[links->distances[rank][peer]].name);
}
