/* Counts which segments the daemon holds, so that each is exported once for all regions and keys. */
#include <stdlib.h>
#include <unistd.h>

#include "libclient/rpc/session.h"
#include "libclient/runtime/error.h"

struct held_segment {
    uint64_t serial, size;
    size_t uses;
    uint64_t epoch;              /* of the connection over which it was exported, or 0 */
    struct segment_export *kept; /* for the next daemon */
};

static void export_free(struct segment_export *exported)
{
    if (exported && exported->fd >= 0)
        close(exported->fd);
    free(exported);
}

void segments_release(const uint64_t *serials, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        struct held_segment *segment = table_find(&session.segments, serials[i]);
        if (--segment->uses)
            continue;
        if (segment->epoch == session.epoch)
            session_send(REQUEST(RELEASE_SEGMENT, release_segment, segment->serial), NULL, 0);
        export_free(segment->kept);
        free(table_remove(&session.segments, segment->serial));
    }
}

ncclResult_t segments_hold(const struct region_offer *offer, uint64_t *serials, size_t *held)
{
    for (; *held < offer->segment_count; ++*held) {
        uint64_t serial = serials[*held] = offer->segments[*held].serial;
        struct held_segment *segment = table_find(&session.segments, serial);
        if (!segment &&
            (!(segment = calloc(1, sizeof *segment)) || !table_add(&session.segments, serial, segment))) {
            free(segment);
            return error_from_errno("cannot allocate a registration");
        }
        segment->serial = serial;
        segment->size = offer->segments[*held].size;
        segment->uses++;
    }
    return ncclSuccess;
}

static ncclResult_t room_await(const struct member *member)
{
    uint64_t failures;
    TRY(session_connect(&failures));
    while (!session.connected || session_is_backlogged())
        TRY(session_wait(member, failures));
    return ncclSuccess;
}

static bool segment_send(struct held_segment *segment, struct segment_export *exported)
{
    if (!session.connected || segment->epoch == session.epoch)
        return true;
    Ferry__Segment message = FERRY__SEGMENT__INIT;
    message.serial = segment->serial;
    message.size = segment->size;
    message.handle = (ProtobufCBinaryData){exported->handle_size, exported->handle};
    message.has_descriptor = exported->fd >= 0;
    message.has_offset = exported->offset != 0;
    message.offset = exported->offset;
    message.has_slot_size = exported->slot_size != 0;
    message.slot_size = exported->slot_size;
    if (!session_send(REQUEST(SEGMENT, segment, &message), &exported->fd, message.has_descriptor))
        return false;
    segment->epoch = session.epoch;
    return true;
}

/* Releases the lock meanwhile, so another thread may get there first, or the daemon may be replaced. */
static ncclResult_t segment_export(struct held_segment *segment, const struct region_offer *offer,
                                   size_t index, bool keep)
{
    struct segment_export *exported = calloc(1, sizeof *exported);
    if (!exported)
        return error_from_errno("cannot allocate a registration");
    exported->fd = -1;
    pthread_mutex_unlock(&session.lock);
    ncclResult_t result = offer->export_segment(offer->context, index, exported);
    pthread_mutex_lock(&session.lock);
    if (result == ncclSuccess && !segment_send(segment, exported))
        result = error_from_errno("cannot send the daemon a segment");
    if (result == ncclSuccess && keep && !segment->kept)
        segment->kept = exported;
    else
        export_free(exported);
    return result;
}

ncclResult_t segments_export(const struct member *member, const struct region_offer *offer, bool keep)
{
    uint64_t epoch = 0;
    for (size_t index = 0;;) {
        TRY(room_await(member));
        if (epoch != session.epoch)
            index = 0;
        epoch = session.epoch;
        if (index == offer->segment_count)
            return ncclSuccess;
        struct held_segment *segment = table_find(&session.segments, offer->segments[index].serial);
        if (segment->epoch == epoch && (segment->kept || !keep))
            index++;
        else
            TRY(segment_export(segment, offer, index, keep));
    }
}

bool segments_announce(const uint64_t *serials, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        struct held_segment *segment = table_find(&session.segments, serials[i]);
        if (!segment_send(segment, segment->kept))
            return false;
    }
    return true;
}
