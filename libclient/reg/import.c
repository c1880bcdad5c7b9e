/* The peer's side of a registration: maps the region, replies with the offset, and later unmaps it. */
#include "libclient/reg/import.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "libclient/memory/mapping.h"
#include "libclient/rpc/session.h"

static uint64_t import_key(uint32_t owner, struct region_id id)
{
    return (uint64_t)owner << 56 | (uint64_t)id.row << 32 | id.generation;
}

static void import_free(struct import *import)
{
    if (import->holds_suballocation)
        mapping_remove_slot(import->mapping, import->start);
    mapping_close(import->mapping);
    free(import);
}

/* Mapping. */

void import_discard_received(struct registry *registry)
{
    for (size_t i = 0; i < registry->received_count; i++)
        if (registry->received[i].exported.fd >= 0)
            close(registry->received[i].exported.fd);
    free(registry->received);
    registry->received = NULL;
    registry->received_count = 0;
    registry->received_lost_fds = false;
}

/* Returns whether more segments are to come. Without memory for them, it keeps none. */
static bool segments_receive(struct registry *registry, const Ferry__Import *request, struct frame_fds *fds)
{
    size_t count = request->extent->segment_count;

    if (request->first == 0) {
        import_discard_received(registry);
        registry->received = calloc(count, sizeof *registry->received);
    }
    registry->received_lost_fds |= fds->lost;
    for (size_t i = 0, taken = 0;
         registry->received && i < request->n_segments && registry->received_count < count; i++) {
        const Ferry__Segment *message = request->segments[i];
        struct shared_segment *segment = &registry->received[registry->received_count++];
        segment->segment = (struct segment_info){message->serial, message->size};
        segment->exported.fd = message->has_descriptor ? frame_take(fds, taken++) : -1;
        segment->exported.handle_size = message->handle.len <= LIMIT_HANDLE_BYTES ? message->handle.len : 0;
        if (segment->exported.handle_size)
            memcpy(segment->exported.handle, message->handle.data, message->handle.len);
    }
    return request->n_segments && request->first + request->n_segments < count;
}

static bool import_map(struct registry *registry, struct import *import, const Ferry__Extent *extent,
                       char failure[LIMIT_REASON_BYTES])
{
    void *address;

    import->mapping = mapping_open(registry->setup.device, extent->start, registry->received,
                                   registry->received_count, &address, failure);
    import->start = extent->address - extent->start;
    import->holds_suballocation =
        import->mapping && mapping_add_slot(import->mapping, registry->received, import->start, failure);
    if (!import->holds_suballocation)
        return false;
    import->offset = (int64_t)((uintptr_t)address - extent->start);
    if (REGION_PEER_OFFSET(REGION_PEER_WORD(0, import->offset)) != import->offset) {
        snprintf(failure, LIMIT_REASON_BYTES, "its mapping at %p is misaligned, or too far from the original",
                 address);
        return false;
    }

    pthread_mutex_lock(&registry->lock);
    bool added = table_add(&registry->imports, import_key(import->owner, import->id), import);
    pthread_mutex_unlock(&registry->lock);
    if (!added)
        snprintf(failure, LIMIT_REASON_BYTES, "out of memory");
    return added;
}

/* Returns the mapping's offset, or sets `failure`. A new daemon asks again for regions that are mapped. */
static int64_t import_open(struct registry *registry, const Ferry__Import *request,
                           char failure[LIMIT_REASON_BYTES])
{
    const Ferry__RegionName *name = request->name;
    struct region_id id = {name->row, name->generation};
    struct rlimit limit;

    pthread_mutex_lock(&registry->lock);
    struct import *import = table_find(&registry->imports, import_key(name->owner, id));
    bool known = import, mapped = import && !import->dropped;
    pthread_mutex_unlock(&registry->lock);

    if (mapped) {
        import->epoch = registry->setup.member->connection->epoch;
        return import->offset;
    }
    if (registry->setup.without_peer_access >> name->owner & 1) {
        snprintf(failure, LIMIT_REASON_BYTES, "their GPUs have no peer access");
    } else if (known || !request->n_segments) {
        snprintf(failure, LIMIT_REASON_BYTES, "the daemon was restarted before this rank had mapped it");
    } else if (registry->received_lost_fds && getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        snprintf(failure, LIMIT_REASON_BYTES,
                 "out of descriptors (RLIMIT_NOFILE is %llu; `ulimit -n` raises it)",
                 (unsigned long long)limit.rlim_cur);
    } else if (!registry->received || !(import = malloc(sizeof *import))) {
        snprintf(failure, LIMIT_REASON_BYTES, "out of memory");
    } else {
        *import = (struct import){.owner = name->owner,
                                  .id = id,
                                  .epoch = registry->setup.member->connection->epoch,
                                  .references = 1};
        if (import_map(registry, import, request->extent, failure))
            return import->offset;
        import_free(import);
    }
    return 0;
}

void import_receive(struct registry *registry, const Ferry__Import *request, struct frame_fds *fds)
{
    char failure[LIMIT_REASON_BYTES] = "";
    Ferry__ImportResult reply = FERRY__IMPORT_RESULT__INIT;

    if (request->name->owner >= registry->setup.local_ranks || segments_receive(registry, request, fds))
        return;
    reply.name = request->name;
    reply.value = (uint64_t)import_open(registry, request, failure);
    reply.failure = *failure ? failure : NULL;
    import_discard_received(registry);
    pthread_mutex_lock(&session.lock);
    connection_send(registry->setup.member->connection, REQUEST(IMPORT_RESULT, import_result, &reply), NULL,
                    0);
    pthread_mutex_unlock(&session.lock);
}

/* Unmapping. */

/*
 * Needs the lock. Only a live owner can tell that no operation reads the region any more, so the import of an
 * owner that has left stays mapped until imports_free(). So does any once a copy may have been left behind by
 * an owner that failed.
 */
static void mark_dropped(struct registry *registry, struct import *import)
{
    const struct registry_setup *setup = &registry->setup;

    if (!import || import->dropped)
        return;
    import->dropped = true;
    if (__atomic_load_n(&setup->status->departed, __ATOMIC_ACQUIRE) >> import->owner & 1)
        return;
    if (setup->spoiled && (__atomic_load_n(setup->spoiled, __ATOMIC_ACQUIRE) ||
                           __atomic_load_n(&setup->status->error, __ATOMIC_ACQUIRE)))
        return;
    import->next = registry->dropped;
    registry->dropped = import;
}

/* Releases the lock, and then the daemon's references to the dropped imports, unless those must wait. */
static void unlock_and_unref_dropped(struct registry *registry)
{
    struct import *import = registry->closing || registry->drops_paused ? NULL : registry->dropped;

    if (import)
        registry->dropped = NULL;
    pthread_mutex_unlock(&registry->lock);
    for (struct import *next; import; import = next) {
        next = import->next;
        import_unref(registry, import);
    }
}

void import_drop(struct registry *registry, const Ferry__RegionName *name)
{
    struct region_id id = {name->row, name->generation};

    pthread_mutex_lock(&registry->lock);
    mark_dropped(registry, table_find(&registry->imports, import_key(name->owner, id)));
    unlock_and_unref_dropped(registry);
}

/* If the owner has not left, the stale imports are those that a new daemon has not asked for again. */
void imports_drop_stale(struct registry *registry, const Ferry__PruneImports *prune)
{
    struct import *import;

    pthread_mutex_lock(&registry->lock);
    TABLE_EACH (&registry->imports, import)
        if (import->owner == prune->owner &&
            (prune->gone || import->epoch != registry->setup.member->connection->epoch))
            mark_dropped(registry, import);
    unlock_and_unref_dropped(registry);
}

void imports_pause_drops(struct registry *registry)
{
    pthread_mutex_lock(&registry->lock);
    registry->drops_paused = true;
    pthread_mutex_unlock(&registry->lock);
}

void imports_resume_drops(struct registry *registry)
{
    pthread_mutex_lock(&registry->lock);
    registry->drops_paused = false;
    unlock_and_unref_dropped(registry);
}

struct import *import_find_and_ref(struct registry *registry, uint32_t owner, struct region_id id)
{
    pthread_mutex_lock(&registry->lock);
    struct import *import = table_find(&registry->imports, import_key(owner, id));
    if (import)
        import->references++;
    pthread_mutex_unlock(&registry->lock);
    return import;
}

void import_unref(struct registry *registry, struct import *import)
{
    pthread_mutex_lock(&registry->lock);
    bool last = import && --import->references == 0;
    if (last)
        table_remove(&registry->imports, import_key(import->owner, import->id));
    pthread_mutex_unlock(&registry->lock);
    if (last)
        import_free(import);
}

void imports_free(struct registry *registry)
{
    struct import *import;

    TABLE_EACH (&registry->imports, import)
        import_free(import);
    table_free(&registry->imports);
}
