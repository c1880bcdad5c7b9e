/* Offers regions to the daemon's network side. */
#include "libclient/registry/reach.h"

#include <inttypes.h>

#include "ipc/log.h"
#include "libclient/error.h"
#include "libclient/session/network.h"

/* Regions have the upper half of the keys that fit in a grant. */
#define KEY_OF_REGION 0x40000000u

static ncclResult_t reach_add(struct registry *registry, struct region *region, uint32_t key)
{
    if (registry->setup.device->is_gpu)
        return error_set(ncclSystemError, "the network does not reach a GPU's memory");
    return network_add(registry->setup.member, &(struct network_offer){
                                                   .key = key,
                                                   .kind = MEMORY_HOST,
                                                   .address = (void *)region->interval.begin,
                                                   .size = region->interval.end - region->interval.begin,
                                                   .base = region->range.base,
                                                   .segments = region->range.segments,
                                                   .segment_count = region->range.segment_count,
                                                   .export_segment = memory_export,
                                                   .context = &region->range,
                                               });
}

void reach_open(struct registry *registry, struct region *region, const char *staged)
{
    uint32_t key = KEY_OF_REGION | registry->keys_made++ % KEY_OF_REGION;
    uint64_t address = region->interval.begin, size = region->interval.end - address;

    staged = staged ? staged : region->range.unshareable;
    if (!staged && reach_add(registry, region, key) != ncclSuccess)
        staged = error_text();
    if (staged) {
        log_info(LOG_REG, "rank %u failed to NET register %#" PRIx64 " size %" PRIu64 ": %s",
                 registry->setup.rank, address, size, staged);
        return;
    }
    region->key = key;
    log_info(LOG_REG, "rank %u NET register userbuff %#" PRIx64 " size %" PRIu64 " numSegments %zu (%s)",
             registry->setup.rank, address, size, region->range.segment_count, region->range.kind);
}

void reach_close(struct registry *registry, struct region *region)
{
    if (region->key)
        network_remove(registry->setup.member, region->key);
}

bool reach_is_direct(const struct registry *registry)
{
    return !registry->setup.device->is_gpu || registry->setup.network->reaches_gpu;
}
