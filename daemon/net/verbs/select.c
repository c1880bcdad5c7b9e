/* Filters NICs, ranks their addresses, and names their providers. */
#include "daemon/net/verbs/select.h"

#include <limits.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

/* Providers. */

static const struct provider providers[] = {
    {.name = "mlx5", .driver = "mlx5_core", .inline_bytes = 64},
    {.name = "bnxt_re", .driver = "bnxt_en", .inline_bytes = 64},
    {.name = "ionic", .driver = "ionic", .inline_bytes = 32}, /* AMD's AINIC */
    {.name = "rxe", .driver = "rdma_rxe", .inline_bytes = 64},
};

const struct provider *provider_find(const char *sysfs, const char *device)
{
    static const struct provider other = {.name = "generic", .inline_bytes = 16};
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
