/* Tracks which of this process's segments each daemon has. */
#include "libclient/reg/export.h"

#include <stdlib.h>
#include <unistd.h>

#include "ipc/fork.h"
#include "libclient/rpc/session.h"
#include "libclient/runtime/error.h"

struct exported_segment {
    struct segment_info info;
    size_t references;
    struct segment_export *kept; /* for the next daemon */
};

static struct table by_serial;
FORK_RESET(by_serial);

static void export_free(struct segment_export *exported)
{
    if (exported && exported->fd >= 0)
        close(exported->fd);
    free(exported);
}

ncclResult_t exports_ref(const struct segment_info *segments, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        struct exported_segment *segment = table_find(&by_serial, segments[i].serial);
        if (!segment && (!(segment = calloc(1, sizeof *segment)) ||
                         !table_add(&by_serial, segments[i].serial, segment))) {
            ncclResult_t result = error_from_errno("cannot allocate a registration");
            free(segment);
            exports_unref(segments, i);
            return result;
        }
        segment->info = segments[i];
        segment->references++;
    }
    return ncclSuccess;
}

void exports_unref(const struct segment_info *segments, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        struct exported_segment *segment = table_find(&by_serial, segments[i].serial);
        if (--segment->references)
            continue;
        for (struct connection *each = &home_connection; each; each = each->next)
            if (table_remove(&each->segments, segment->info.serial))
                connection_send(each, REQUEST(RELEASE_SEGMENT, release_segment, segment->info.serial), NULL,
                                0);
        export_free(segment->kept);
        free(table_remove(&by_serial, segment->info.serial));
    }
}

static bool segment_send(struct connection *connection, struct exported_segment *segment,
                         struct segment_export *exported)
{
    if (!connection->connected || table_find(&connection->segments, segment->info.serial))
        return true;
    Ferry__Segment message = FERRY__SEGMENT__INIT;
    message.serial = segment->info.serial;
    message.size = segment->info.size;
    message.handle = (ProtobufCBinaryData){exported->handle_size, exported->handle};
    message.has_descriptor = exported->fd >= 0;
    message.has_offset = exported->offset != 0;
    message.offset = exported->offset;
    message.has_slot_size = exported->slot_size != 0;
    message.slot_size = exported->slot_size;
    if (!table_add(&connection->segments, message.serial, segment))
        return false;
    if (connection_send(connection, REQUEST(SEGMENT, segment, &message), &exported->fd,
                        message.has_descriptor))
        return true;
    table_remove(&connection->segments, message.serial);
    return false;
}

/* While the lock is released, another thread may send the segment first, or the daemon may be replaced. */
static ncclResult_t export_one(struct connection *connection, struct exported_segment *segment, size_t index,
                               segment_exporter *exporter, void *context, bool keep)
{
    struct segment_export *exported = calloc(1, sizeof *exported);
    if (!exported)
        return error_from_errno("cannot allocate a registration");
    exported->fd = -1;
    pthread_mutex_unlock(&session.lock);
    ncclResult_t result = exporter(context, index, exported);
    pthread_mutex_lock(&session.lock);
    if (result == ncclSuccess && !segment_send(connection, segment, exported))
        result = error_from_errno("cannot send the daemon a segment");
    if (result == ncclSuccess && keep && !segment->kept)
        segment->kept = exported;
    else
        export_free(exported);
    return result;
}

ncclResult_t exports_send(const struct member *member, const struct segment_info *segments, size_t count,
                          segment_exporter *exporter, void *context, bool keep)
{
    struct connection *connection = member->connection;
    uint64_t epoch = 0, mark;
    for (size_t index = 0;;) {
        TRY(session_connect(member, &mark));
        while (!connection->connected || connection_is_backlogged(connection))
            TRY(session_wait(member, mark));
        if (epoch != connection->epoch)
            index = 0;
        epoch = connection->epoch;
        if (index == count)
            return ncclSuccess;
        struct exported_segment *segment = table_find(&by_serial, segments[index].serial);
        if (table_find(&connection->segments, segment->info.serial) && (segment->kept || !keep))
            index++;
        else
            TRY(export_one(connection, segment, index, exporter, context, keep));
    }
}

bool exports_announce(const struct member *member, const struct segment_info *segments, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        struct exported_segment *segment = table_find(&by_serial, segments[i].serial);
        if (!segment_send(member->connection, segment, segment->kept))
            return false;
    }
    return true;
}
