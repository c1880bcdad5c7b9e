/* A device's real path in sysfs lists the bridges above it: /sys/devices/pci0000:00/0000:00:01.1/... */
#include "daemon/net/nic_distance.h"

#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ipc/pci.h"

enum { DISTANCE_SAME_SOCKET = 1000, DISTANCE_OTHER_SOCKET, DISTANCE_UNKNOWN };

static unsigned levels_count(const char *path)
{
    unsigned count = 0;
    for (; *path; path++)
        count += *path == '/';
    return count;
}

static bool device_locate(const char *sysfs, const char *device, char *path)
{
    static const char *const classes[] = {"infiniband", "cxi"};
    for (size_t i = 0; i < sizeof classes / sizeof *classes; i++) {
        char link[PATH_MAX];
        snprintf(link, sizeof link, "%s/class/%s/%s/device", sysfs, classes[i], device);
        if (realpath(link, path))
            return true;
    }
    return false;
}

/* The length of the folders that two paths share. */
static size_t shared_length(const char *one, const char *other)
{
    size_t shared = 0;
    for (size_t i = 0; one[i] && one[i] == other[i]; i++)
        if (one[i] == '/')
            shared = i;
    return shared;
}

static unsigned distance_measure(const char *sysfs, const char *gpu, const char *device)
{
    char nic[PATH_MAX];
    if (!*gpu || !device_locate(sysfs, device, nic))
        return DISTANCE_UNKNOWN;
    size_t shared = shared_length(gpu, nic);
    const char *root = strstr(gpu, "/devices/pci");
    if (root && gpu + shared > root + strlen("/devices"))
        return levels_count(gpu + shared) + levels_count(nic + shared);
    return pci_attribute(gpu, "numa_node") == pci_attribute(nic, "numa_node") ? DISTANCE_SAME_SOCKET
                                                                              : DISTANCE_OTHER_SOCKET;
}

/* Counts the earlier PCI devices of the same model. Unlike a rank, this is the same in every communicator. */
static unsigned gpu_ordinal(const char *sysfs, const char *gpu)
{
    char pattern[PATH_MAX];
    snprintf(pattern, sizeof pattern, "%s/bus/pci/devices/*", sysfs);
    long vendor = pci_attribute(gpu, "vendor"), model = pci_attribute(gpu, "device");
    unsigned ordinal = 0;
    glob_t found = {0};
    glob(pattern, 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc && strcmp(basename(found.gl_pathv[i]), basename(gpu)) < 0; i++)
        ordinal += pci_attribute(found.gl_pathv[i], "vendor") == vendor &&
                   pci_attribute(found.gl_pathv[i], "device") == model;
    globfree(&found);
    return ordinal;
}

/* Leaves `path` empty if the GPU is not found. */
static void gpu_locate(const char *sysfs, const char *bus_id, char *path, uint32_t *ordinal)
{
    struct pci_address address;

    if (pci_address_parse(bus_id, &address) && pci_device_path(sysfs, address, path))
        *ordinal = gpu_ordinal(sysfs, path);
    else
        *path = '\0';
}

/* Returns `avoided` only if there is no other. */
static size_t nearest_choose(const char *sysfs, const struct candidate *candidates, size_t count,
                             const char *gpu, uint32_t turn, size_t avoided)
{
    const struct candidate *fastest = candidates;
    for (size_t i = 0; i < count; i++)
        if (candidates[i].megabits > fastest->megabits)
            fastest = &candidates[i];

    size_t equals[MAX_CANDIDATES], equal_count = 0;
    uint64_t least = UINT64_MAX;
    for (size_t i = 0; i < count; i++) {
        uint64_t cost = (uint64_t)distance_measure(sysfs, gpu, candidates[i].device) << 32 |
                        (UINT32_MAX - candidates[i].megabits);
        if (candidates[i].ethernet != fastest->ethernet || cost > least || i == avoided)
            continue;
        if (cost < least)
            equal_count = 0;
        least = cost;
        equals[equal_count++] = i;
    }
    return equal_count ? equals[turn % equal_count] : avoided;
}

size_t candidate_choose(const char *sysfs, const struct candidate *candidates, size_t count,
                        const char *bus_id, uint32_t local_rank, uint32_t shift, bool backup)
{
    char gpu[PATH_MAX];
    uint32_t ordinal = local_rank;
    gpu_locate(sysfs, bus_id, gpu, &ordinal);
    size_t best = nearest_choose(sysfs, candidates, count, gpu, ordinal + shift, count);
    return backup ? nearest_choose(sysfs, candidates, count, gpu, ordinal, best) : best;
}

/* Returns the part of a real path from its root complex on, or NULL if no bridge leads to the function. */
static const char *pci_path(const char *path)
{
    const char *devices = strstr(path, "/devices/"), *root = devices ? strstr(devices, "/pci") : NULL;
    return root && levels_count(root) >= 3 ? root : NULL;
}

/* From the root complex on, a path has a root port, two bridges for each switch, and the function. */
enum path_level device_gpu_path(const char *sysfs, const char *device, const char *bus_id)
{
    char gpu[PATH_MAX], nic[PATH_MAX];
    gpu_locate(sysfs, bus_id, gpu, &(uint32_t){0});
    if (!*gpu || !device_locate(sysfs, device, nic))
        return PATH_LEVEL_NONE;
    const char *gpu_root = pci_path(gpu), *nic_root = pci_path(nic);
    if (!gpu_root || !nic_root)
        return PATH_LEVEL_NONE;
    size_t shared = shared_length(gpu_root, nic_root);
    unsigned gpu_levels = levels_count(gpu_root + shared), nic_levels = levels_count(nic_root + shared);
    if (levels_count(gpu_root) - gpu_levels >= 2)
        return gpu_levels <= 2 && nic_levels <= 2 ? PATH_LEVEL_PIX : PATH_LEVEL_PXB;
    return pci_attribute(gpu, "numa_node") == pci_attribute(nic, "numa_node") ? PATH_LEVEL_PHB
                                                                              : PATH_LEVEL_ANY;
}

/* A guest's root bus may hold the functions of several cards in one slot. */
void device_card(const char *sysfs, const char *device, char card[CARD_NAME_BYTES])
{
    char path[PATH_MAX];
    const char *root = device_locate(sysfs, device, path) ? pci_path(path) : NULL;
    const char *address = root ? strrchr(root, '/') + 1 : "";
    if (strchr(address, '.'))
        snprintf(card, CARD_NAME_BYTES, "%.*s", (int)strcspn(address, "."), address);
    else
        snprintf(card, CARD_NAME_BYTES, "%s", device);
}
