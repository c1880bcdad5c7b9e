/* Filters NICs, ranks their addresses, and measures their distance from a GPU in sysfs. */
#include "daemon/net/verbs/select.h"

#include <glob.h>
#include <limits.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ipc/pci.h"

/* An entry is NAME[:PORT[:RAIL[:PLANE]]]. The last two are ignored, and port -1 matches any. */
static bool entry_matches(const char *entry, bool exact, const char *device, unsigned port)
{
    size_t length = strcspn(entry, ":,");
    if (strncmp(entry, device, length) != 0 || (exact && device[length]))
        return false;
    const char *number = entry + length + (entry[length] == ':');
    long wanted = strcspn(number, ":,") ? strtol(number, NULL, 10) : -1;
    return wanted == -1 || wanted == port;
}

bool hca_filter_admits(const char *filter, const char *device, unsigned port)
{
    if (!filter)
        return true;
    bool excludes = *filter == '^', exact = filter[excludes] == '=', empty = true;
    for (const char *entry = filter + excludes + exact; *entry; entry += strcspn(entry, ",")) {
        entry += strspn(entry, ",");
        if (!strcspn(entry, ":,"))
            continue;
        if (entry_matches(entry, exact, device, port))
            return !excludes;
        empty = false;
    }
    return excludes || empty;
}

/*
 * Most important first: the address range, the RoCE version, a routable address, and its family. On
 * InfiniBand the first entry is chosen, unless one can be routed between subnets.
 */
static int gid_score(const struct ibv_gid_entry *entry, const struct gid_preference *preference)
{
    struct in6_addr address;
    memcpy(&address, entry->gid.raw, sizeof address);
    if (entry->gid_type == IBV_GID_TYPE_IB)
        return entry->gid_index == preference->flid_index && gid_flid(&entry->gid);
    bool is_four = IN6_IS_ADDR_V4MAPPED(&address);
    bool routable =
        is_four ? address.s6_addr[12] != 169 || address.s6_addr[13] != 254 : !IN6_IS_ADDR_LINKLOCAL(&address);
    return 8 * subnet_contains(&preference->range, address.s6_addr) +
           4 * ((entry->gid_type == IBV_GID_TYPE_ROCE_V1) == preference->roce_v1) + 2 * routable +
           (routable && is_four != preference->ipv6);
}

/* NCCL ignores the index on InfiniBand, so scripts written for both fabrics may give a missing one. */
const struct ibv_gid_entry *gid_choose(const struct ibv_gid_entry *table, size_t count, unsigned port,
                                       const struct gid_preference *preference)
{
    const struct ibv_gid_entry *best = NULL, *named = NULL, *current = preference->current;
    for (const struct ibv_gid_entry *entry = table; entry < table + count; entry++) {
        if (entry->port_num != port)
            continue;
        if (current && entry->gid_type == current->gid_type && entry->ndev_ifindex == current->ndev_ifindex &&
            memcmp(entry->gid.raw, current->gid.raw, sizeof entry->gid.raw) == 0)
            return entry;
        if (preference->index >= 0 && entry->gid_index == (unsigned)preference->index)
            named = entry;
        if (!best || gid_score(entry, preference) > gid_score(best, preference))
            best = entry;
    }
    if (named || (best && preference->index >= 0 && best->gid_type != IBV_GID_TYPE_IB))
        best = named;
    return best && current && gid_score(best, preference) < gid_score(current, preference) ? NULL : best;
}

/* Distance. A device's real path lists the bridges above it: /sys/devices/pci0000:00/0000:00:01.1/... */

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
    char link[PATH_MAX];
    snprintf(link, sizeof link, "%s/class/infiniband/%s/device", sysfs, device);
    return realpath(link, path);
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

size_t candidate_choose(const char *sysfs, const struct candidate *candidates, size_t count,
                        const char *bus_id, uint32_t local_rank)
{
    char gpu[PATH_MAX];
    uint32_t ordinal = local_rank;
    gpu_locate(sysfs, bus_id, gpu, &ordinal);
    const struct candidate *fastest = candidates;
    for (size_t i = 0; i < count; i++)
        if (candidates[i].megabits > fastest->megabits)
            fastest = &candidates[i];

    size_t equals[MAX_CANDIDATES], equal_count = 0;
    uint64_t least = UINT64_MAX;
    for (size_t i = 0; i < count; i++) {
        uint64_t cost = (uint64_t)distance_measure(sysfs, gpu, candidates[i].device) << 32 |
                        (UINT32_MAX - candidates[i].megabits);
        if (candidates[i].ethernet != fastest->ethernet || cost > least)
            continue;
        if (cost < least)
            equal_count = 0;
        least = cost;
        equals[equal_count++] = i;
    }
    return equal_count ? equals[ordinal % equal_count] : 0;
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

/* Providers. */

static const struct provider providers[] = {
    {.name = "mlx5", .driver = "mlx5_core", .inline_bytes = 64},
    {.name = "bnxt_re", .driver = "bnxt_en", .inline_bytes = 64},
    {.name = "ionic", .driver = "ionic", .inline_bytes = 32}, /* AMD's AINIC */
    {.name = "rxe", .driver = "rdma_rxe", .inline_bytes = 64},
};

const struct provider *provider_find(const char *sysfs, const char *device)
{
    static const struct provider other = {.name = "generic", .inline_bytes = 8};
    char link[PATH_MAX], path[PATH_MAX];
    snprintf(link, sizeof link, "%s/class/infiniband/%s/device/driver", sysfs, device);
    const char *driver = realpath(link, path) ? strrchr(path, '/') + 1 : "";
    for (size_t i = 0; i < sizeof providers / sizeof *providers; i++)
        if (strcmp(driver, providers[i].driver) == 0 ||
            strncmp(device, providers[i].name, strlen(providers[i].name)) == 0)
            return &providers[i];
    return &other;
}

/* Each code has one bit set. */
uint32_t link_megabits(unsigned speed, unsigned width)
{
    static const uint32_t per_lane[] = {2500, 5000, 10000, 10000, 14000, 25000, 50000, 100000, 200000};
    static const uint32_t lanes[] = {1, 4, 8, 12, 2};
    if (!speed || speed > 256 || !width || width > 16)
        return 0;
    return per_lane[__builtin_ctz(speed)] * lanes[__builtin_ctz(width)];
}
