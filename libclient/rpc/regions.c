/* The owner's side of the registration cache: which regions a rank has. */
#include "libclient/rpc/regions.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ipc/log.h"
#include "libclient/rpc/session.h"
#include "libclient/runtime/error.h"

/* Followed in memory by its texts. */
struct held_region {
    struct region_id id;
    Ferry__Extent extent;
    char *staged;
    size_t held; /* how many of `serials` it counts in */
    uint64_t serials[];
};

static struct held_region *held_region_new(const struct region_offer *offer)
{
    const char *kind = offer->kind ? offer->kind : "";
    size_t count = offer->staged ? 0 : offer->segment_count,
           kind_length = strnlen(kind, LIMIT_NAME_BYTES - 1);
    size_t reason_length = offer->staged ? strnlen(offer->staged, LIMIT_REASON_BYTES - 1) : 0;
    struct held_region *region =
        calloc(1, sizeof *region + count * sizeof(uint64_t) + kind_length + reason_length + 2);
    if (!region)
        return NULL;
    region->id = offer->id;
    ferry__extent__init(&region->extent);
    region->extent.purpose = offer->purpose;
    region->extent.address = offer->address;
    region->extent.size = offer->size;
    region->extent.start = offer->staged ? 0 : offer->base;
    region->extent.segment_count = (uint32_t)count;
    region->extent.kind = memcpy(region->serials + count, kind, kind_length);
    if (offer->staged)
        region->staged = memcpy(region->extent.kind + kind_length + 1, offer->staged, reason_length);
    return region;
}

static void held_region_free(struct held_region *region)
{
    segments_release(region->serials, region->held);
    free(region);
}

static Ferry__RegionName name_of(const struct member *member, struct region_id id)
{
    Ferry__RegionName name = FERRY__REGION_NAME__INIT;
    name.rank_id = member->number;
    name.owner = member->local_rank;
    name.row = id.row;
    name.generation = id.generation;
    return name;
}

static bool region_send(const struct member *member, struct held_region *region, bool with_segments)
{
    Ferry__RegionName name = name_of(member, region->id);
    Ferry__Region message = FERRY__REGION__INIT;
    message.name = &name;
    message.extent = &region->extent;
    message.staged = region->staged;
    message.n_serials = with_segments ? region->held : 0;
    message.serials = region->serials;
    return session_send(REQUEST(ADD_REGION, add_region, &message), NULL, 0);
}

static void removal_send(const struct member *member, struct region_id id)
{
    Ferry__RegionName name = name_of(member, id);
    session_send(REQUEST(REMOVE_REGION, remove_region, &name), NULL, 0);
}

static bool open_send(const struct member *member)
{
    return session_send(REQUEST(ENABLE_IMPORTS, enable_imports, member->number), &member->table_fd, 1);
}

/* Exports were closed once sent, so a new daemon gets the regions without them. */
void regions_announce(const struct member *member)
{
    struct held_region *region;
    bool sent = true;
    if (!member->handlers)
        return;
    TABLE_EACH (&member->regions, region)
        sent = sent && region_send(member, region, false);
    if (!sent || !open_send(member))
        log_warn("cannot announce the buffers of rank %u to the daemon: %m", member->rank);
}

ncclResult_t regions_open(struct member *member, int table_fd, const struct region_handlers *handlers,
                          void *context)
{
    TRY(member_check_own(member));
    if (member->opened)
        return error_set(ncclInternalError, "the regions of rank %u were opened twice", member->rank);
    int fd = fcntl(table_fd, F_DUPFD_CLOEXEC, 0);
    if (fd < 0)
        return error_from_errno("cannot keep the table of registered buffers");
    pthread_mutex_lock(&session.lock);
    member->table_fd = fd;
    ncclResult_t result = ncclSuccess;
    if ((member->opened = open_send(member))) {
        member->handlers = handlers;
        member->context = context;
    } else {
        result = error_from_errno("cannot send the daemon the table of registered buffers");
        close(fd);
    }
    pthread_mutex_unlock(&session.lock);
    return result;
}

/* If the send shows that the daemon is gone, a shared region starts again: the next must get its segments. */
static ncclResult_t region_publish(struct member *member, struct held_region *region,
                                   const struct region_offer *offer)
{
    if (!offer->staged)
        TRY(segments_hold(offer, region->serials, &region->held));
    do {
        if (!offer->staged)
            TRY(segments_export(member, offer, false));
        if (!member->handlers || table_find(&member->regions, region->id.row))
            return error_set(ncclInternalError, "row %u of rank %u's regions is closed or taken",
                             region->id.row, member->rank);
        if (!region_send(member, region, true))
            return error_from_errno("cannot send the daemon a registration");
    } while (!offer->staged && !session.connected);
    if (table_add(&member->regions, region->id.row, region))
        return ncclSuccess;
    ncclResult_t result = error_from_errno("cannot allocate a registration");
    removal_send(member, region->id);
    return result;
}

ncclResult_t regions_add(struct member *member, const struct region_offer *offer)
{
    TRY(member_check_own(member));
    if (offer->id.row >= REGION_TABLE_ROWS(member->local_ranks))
        return error_set(ncclInternalError, "row %u is outside the table of registered buffers",
                         offer->id.row);
    if (!offer->staged && (!offer->segment_count || offer->segment_count > LIMIT_REGION_SEGMENTS))
        return error_set(ncclInvalidArgument,
                         "the range spans %zu segments, and a shared one may span 1 to %d",
                         offer->segment_count, LIMIT_REGION_SEGMENTS);
    struct held_region *region = held_region_new(offer);
    if (!region)
        return error_from_errno("cannot allocate a registration");
    pthread_mutex_lock(&session.lock);
    ncclResult_t result = region_publish(member, region, offer);
    if (result != ncclSuccess)
        held_region_free(region);
    pthread_mutex_unlock(&session.lock);
    return result;
}

uint64_t regions_epoch(void)
{
    pthread_mutex_lock(&session.lock);
    uint64_t epoch = session.epoch;
    pthread_mutex_unlock(&session.lock);
    return epoch;
}

void regions_remove(struct member *member, struct region_id id)
{
    if (member->forks != session.forks)
        return;
    pthread_mutex_lock(&session.lock);
    const struct held_region *region = table_find(&member->regions, id.row);
    if (region && region->id.generation == id.generation) {
        removal_send(member, id);
        held_region_free(table_remove(&member->regions, id.row));
    }
    pthread_mutex_unlock(&session.lock);
}

/* The daemon's regions keep their segments, so those can be released here. */
void regions_close(struct member *member)
{
    if (member->forks != session.forks)
        return;
    pthread_mutex_lock(&session.lock);
    const struct region_handlers *handlers = member->handlers;
    member->handlers = NULL;
    while (member->handling)
        pthread_cond_wait(&session.changed, &session.lock);
    struct held_region *region;
    TABLE_EACH (&member->regions, region)
        held_region_free(region);
    table_free(&member->regions);
    pthread_mutex_unlock(&session.lock);
    if (handlers) {
        close(member->table_fd);
        imports_drop_all(member, handlers);
    }
}
