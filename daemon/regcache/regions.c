/* Tracks each region's import by each local peer. Nothing here waits for a peer. */
#include "daemon/regcache/regions.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "daemon/regcache/segments.h"
#include "ipc/region_table.h"

/* One peer's import of a region. The notification takes the request there, then the result to the owner. */
struct peer_import {
    struct notification notification;
    struct cached_region *region;
    enum { IMPORT_IDLE, IMPORT_REQUESTED, IMPORT_MAPPED, IMPORT_FAILED } state;
    uint32_t segments_sent;
    uint64_t value;
    char *failure;
};

struct cached_region {
    struct local_rank *owner;
    struct region_id id;
    Ferry__Extent extent;
    char *staged;
    struct cached_segment **segments; /* none if it was shared under an earlier daemon */
    uint32_t segment_count;
    struct peer_import imports[]; /* by slot; none if the region is staged */
};

static uint32_t import_peer(const struct peer_import *import)
{
    return (uint32_t)(import - import->region->imports);
}

static Ferry__RegionName region_name(const struct cached_region *region, const struct local_rank *recipient)
{
    Ferry__RegionName name = FERRY__REGION_NAME__INIT;
    name.member_id = recipient->id;
    name.owner = region->owner->slot;
    name.row = region->id.row;
    name.generation = region->id.generation;
    return name;
}

static bool import_request_send_piece(struct client *client, struct peer_import *import)
{
    struct cached_region *region = import->region;
    Ferry__RegionName name = region_name(region, region->owner->comm->slots[import_peer(import)].local_rank);
    Ferry__Segment segments[LIMIT_FRAME_FDS], *list[LIMIT_FRAME_FDS];
    Ferry__Import request = FERRY__IMPORT__INIT;
    request.name = &name;
    request.extent = &region->extent;
    request.first = import->segments_sent;
    request.n_segments = MIN(region->segment_count - request.first, LIMIT_FRAME_FDS);
    request.segments = list;

    int fds[LIMIT_FRAME_FDS];
    size_t fd_count = 0;
    for (size_t i = 0; i < request.n_segments; i++) {
        struct cached_segment *segment = region->segments[request.first + i];
        ferry__segment__init(&segments[i]);
        segments[i].serial = segment->serial;
        segments[i].size = segment->size;
        segments[i].handle = (ProtobufCBinaryData){segment->handle_size, segment->handle};
        segments[i].has_descriptor = segment->fd >= 0;
        list[i] = &segments[i];
        if (segment->fd >= 0)
            fds[fd_count++] = segment->fd;
    }
    if (!client_send(client, NOTIFICATION(IMPORT_REGION, import_region, &request), fds, fd_count))
        return false;
    import->state = IMPORT_REQUESTED;
    import->segments_sent += (uint32_t)request.n_segments;
    return true;
}

static bool import_request_send(struct client *client, struct notification *notification)
{
    struct peer_import *import = CONTAINER_OF(notification, struct peer_import, notification);
    do {
        if (!import_request_send_piece(client, import))
            return false;
    } while (import->segments_sent < import->region->segment_count);
    return true;
}

static bool import_result_send(struct client *client, struct notification *notification)
{
    const struct peer_import *import = CONTAINER_OF(notification, struct peer_import, notification);
    Ferry__RegionName name = region_name(import->region, import->region->owner);
    Ferry__ImportResult message = FERRY__IMPORT_RESULT__INIT;
    message.name = &name;
    message.peer = import_peer(import);
    message.value = import->value;
    message.failure = import->failure;
    return client_send(client, NOTIFICATION(IMPORT_RESULT, import_result, &message), NULL, 0);
}

static void import_finish(struct peer_import *import, uint64_t value, const char *failure)
{
    free(import->failure);
    import->state = failure ? IMPORT_FAILED : IMPORT_MAPPED;
    import->value = value;
    import->failure = failure ? must_copy(failure, LIMIT_REASON_BYTES) : NULL;
    notification_post(&import->notification, import->region->owner->client, import_result_send);
}

/* Asks a peer to import the region if it has enabled imports, or fails the import if the peer is gone. */
static void import_start(struct cached_region *region, uint32_t peer)
{
    const struct rank_slot *slot = &region->owner->comm->slots[peer];
    if (region->staged || peer == region->owner->slot)
        return;
    if (slot->state == FERRY__RANK_REPORT__STATE__GONE)
        import_finish(&region->imports[peer], 0, "the rank has left the communicator");
    else if (slot->local_rank && slot->local_rank->imports_enabled)
        notification_post(&region->imports[peer].notification, slot->local_rank->client, import_request_send);
}

static void imports_start(struct local_rank *owner, uint32_t peer)
{
    struct cached_region *region;
    TABLE_EACH (&owner->regions, region)
        import_start(region, peer);
}

static void prune_send(const struct local_rank *local_rank, uint32_t owner, bool gone)
{
    Ferry__PruneImports prune = FERRY__PRUNE_IMPORTS__INIT;
    prune.member_id = local_rank->id;
    prune.owner = owner;
    prune.gone = gone;
    client_reply(local_rank->client, NOTIFICATION(PRUNE_IMPORTS, prune_imports, &prune));
}

static void local_rank_note_departure(struct local_rank *local_rank, uint32_t index)
{
    imports_start(local_rank, index);
    prune_send(local_rank, index, true);
}

void regions_note_departure(struct comm *comm, uint32_t index)
{
    struct local_rank *local_rank;
    COMM_EACH_LOCAL_RANK (comm, local_rank)
        if (local_rank->imports_enabled)
            local_rank_note_departure(local_rank, index);
}

static void regions_share(struct local_rank *owner, const struct local_rank *peer)
{
    imports_start(owner, peer->slot);
    if (owner->comm->resumed)
        prune_send(peer, owner->slot, false);
}

/* After a daemon restart, ranks add their regions first, so each prune follows all import requests. */
const char *regions_serve_enable(struct client *client, uint64_t member_id, struct frame_fds *fds)
{
    struct local_rank *local_rank = table_find(&client->local_ranks, member_id);
    if (!local_rank)
        return NULL;
    struct comm *comm = local_rank->comm;
    if (!comm->formed || local_rank->imports_enabled)
        return "imports enabled twice or too early";
    /* The table only supplies ferryctl's use counts, so running out of memory to map it is not an error. */
    if (fds->count &&
        !(local_rank->region_table = sealed_map(fds->list[0], REGION_TABLE_BYTES(comm->local_size), false)) &&
        errno == EINVAL)
        return "a region table that is not a memfd of the right size sealed against shrinking";

    local_rank->imports_enabled = true;
    for (uint32_t index = 0; index < comm->local_size; index++) {
        struct local_rank *peer = comm->slots[index].local_rank;
        if (comm->slots[index].state == FERRY__RANK_REPORT__STATE__GONE) {
            local_rank_note_departure(local_rank, index);
        } else if (peer && peer != local_rank && peer->imports_enabled) {
            regions_share(local_rank, peer);
            regions_share(peer, local_rank);
        }
    }
    return NULL;
}

static void region_put_segments(struct cached_region *region)
{
    for (uint32_t i = 0; i < region->segment_count; i++)
        if (region->segments[i])
            segment_put(region->segments[i]);
    account_refund(&region->owner->client->account, RESOURCE_SEGMENT_USES, region->segment_count);
    free(region->segments);
    region->segments = NULL;
    region->segment_count = 0;
}

/* Returns NULL, or why the region cannot be shared. */
static const char *region_get_segments(struct cached_region *region, const Ferry__Region *message)
{
    struct client *client = region->owner->client;
    const char *refusal = account_charge(&client->account, RESOURCE_SEGMENT_USES, message->n_serials);
    if (refusal)
        return refusal;
    region->segment_count = (uint32_t)message->n_serials;
    region->segments = must_alloc(region->segment_count * sizeof(struct cached_segment *));
    for (uint32_t i = 0; i < region->segment_count; i++) {
        if (!(region->segments[i] = segment_get(client, message->serials[i]))) {
            region_put_segments(region);
            return client->segment_refusal ? client->segment_refusal : "the daemon lacks one of its segments";
        }
    }
    return NULL;
}

static struct cached_region *region_new(struct local_rank *local_rank, const Ferry__Region *message)
{
    uint32_t import_count = message->staged ? 0 : local_rank->comm->local_size;
    struct cached_region *region = must_alloc(sizeof *region + import_count * sizeof *region->imports);
    region->owner = local_rank;
    region->id = (struct region_id){message->name->row, message->name->generation};
    region->extent = *message->extent;
    region->extent.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&ferry__extent__descriptor);
    region->extent.kind = must_copy(message->extent->kind, LIMIT_NAME_BYTES);
    for (uint32_t index = 0; index < import_count; index++)
        region->imports[index].region = region;
    must(table_add(&local_rank->regions, region->id.row, region));
    local_rank->row_end = MAX(local_rank->row_end, region->id.row + 1);
    return region;
}

const char *regions_serve_add(struct client *client, const Ferry__Region *message)
{
    struct local_rank *local_rank = table_find(&client->local_ranks, message->name->member_id);
    if (!local_rank)
        return NULL;
    uint32_t row = message->name->row, count = message->extent->segment_count;
    if (!local_rank->comm->formed || row >= REGION_TABLE_ROWS(local_rank->comm->local_size) ||
        table_find(&local_rank->regions, row))
        return "a region in a row that is not free, or beyond its table of at most 32768";
    if (!message->staged &&
        (!count || count > LIMIT_REGION_SEGMENTS || (message->n_serials && message->n_serials != count)))
        return "a region with a bad number of segments (1 to 512, with a serial for each)";

    const char *refusal = account_charge(&client->account, RESOURCE_REGIONS, 1);
    if (!refusal) {
        struct cached_region *region = region_new(local_rank, message);
        if (message->staged || (refusal = region_get_segments(region, message)))
            region->staged = must_copy(refusal ? refusal : message->staged, LIMIT_REASON_BYTES);
        for (uint32_t index = 0; local_rank->imports_enabled && index < local_rank->comm->local_size; index++)
            import_start(region, index);
    }
    if (refusal && !message->staged) {
        Ferry__RegionName echo = *message->name;
        echo.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&ferry__region_name__descriptor);
        Ferry__ImportResult refused = FERRY__IMPORT_RESULT__INIT;
        refused.name = &echo;
        refused.failure = (char *)refusal;
        client_reply(client, NOTIFICATION(REGION_REFUSED, region_refused, &refused));
    }
    return NULL;
}

static void region_free(struct cached_region *region)
{
    for (uint32_t index = 0; !region->staged && index < region->owner->comm->local_size; index++) {
        notification_cancel(&region->imports[index].notification);
        free(region->imports[index].failure);
    }
    region_put_segments(region);
    account_refund(&region->owner->client->account, RESOURCE_REGIONS, 1);
    free(region->extent.kind);
    free(region->staged);
    free(region);
}

static struct cached_region *region_find(const struct local_rank *owner, const Ferry__RegionName *name)
{
    struct cached_region *region = owner ? table_find(&owner->regions, name->row) : NULL;
    return region && region->id.generation == name->generation ? region : NULL;
}

/* Only peers that were sent the import request are told, so nothing accumulates for a stopped peer. */
const char *regions_serve_remove(struct client *client, const Ferry__RegionName *name)
{
    struct cached_region *region = region_find(table_find(&client->local_ranks, name->member_id), name);
    if (!region)
        return NULL;
    const struct local_rank *peer;
    COMM_EACH_LOCAL_RANK (region->owner->comm, peer) {
        const struct peer_import *import = region->staged ? NULL : &region->imports[peer->slot];
        if (import && (import->state == IMPORT_REQUESTED || import->state == IMPORT_MAPPED)) {
            Ferry__RegionName dropped = region_name(region, peer);
            client_notify(peer->client, NOTIFICATION(UNIMPORT, unimport, &dropped));
        }
    }
    table_remove(&region->owner->regions, region->id.row);
    region_free(region);
    return NULL;
}

const char *regions_serve_import_result(struct client *client, const Ferry__ImportResult *result)
{
    const struct local_rank *peer = table_find(&client->local_ranks, result->name->member_id);
    if (!peer)
        return NULL;
    if (result->name->owner >= peer->comm->local_size)
        return "an answer for a rank that does not exist";
    struct cached_region *region =
        region_find(peer->comm->slots[result->name->owner].local_rank, result->name);
    if (region && !region->staged && region->imports[peer->slot].state == IMPORT_REQUESTED)
        import_finish(&region->imports[peer->slot], result->value, result->failure);
    return NULL;
}

void regions_forget(struct local_rank *local_rank)
{
    struct cached_region *region;
    const struct local_rank *owner;
    COMM_EACH_LOCAL_RANK (local_rank->comm, owner)
        TABLE_EACH (&owner->regions, region)
            if (!region->staged)
                notification_cancel(&region->imports[local_rank->slot].notification);
    TABLE_EACH (&local_rank->regions, region)
        region_free(region);
    table_free(&local_rank->regions);
    if (local_rank->region_table)
        munmap((void *)local_rank->region_table, REGION_TABLE_BYTES(local_rank->comm->local_size));
}

static uint64_t region_uses(const struct cached_region *region)
{
    const struct local_rank *owner = region->owner;
    if (!owner->region_table)
        return 0;
    size_t word = (size_t)region->id.row * REGION_ROW_WORDS(owner->comm->local_size);
    uint64_t uses = __atomic_load_n(&owner->region_table[word], __ATOMIC_RELAXED);
    return REGION_WORD_GENERATION(uses) == region->id.generation ? REGION_USES_COUNT(uses) : 0;
}

bool region_describe(const struct local_rank *local_rank, uint32_t row, Ferry__BufferReport *report,
                     char reason[LIMIT_REASON_BYTES])
{
    const struct cached_region *region = table_find(&local_rank->regions, row);
    if (!region)
        return false;
    ferry__buffer_report__init(report);
    report->pid = local_rank->client->pid;
    report->rank = global_rank(local_rank);
    report->comm = local_rank->comm->id;
    report->purpose = region->extent.purpose;
    report->address = region->extent.address;
    report->size = region->extent.size;
    report->kind = region->extent.kind;
    report->segments = region->extent.segment_count;
    report->uses = region_uses(region);
    report->reason = region->staged;
    for (uint32_t index = 0; !region->staged && index < local_rank->comm->local_size; index++) {
        const struct peer_import *import = &region->imports[index];
        if (import->state == IMPORT_MAPPED) {
            report->mapped |= (uint64_t)1 << index;
        } else if (import->state != IMPORT_FAILED) {
            report->pending |= (uint64_t)(index != local_rank->slot) << index;
        } else if (!report->reason) {
            snprintf(reason, LIMIT_REASON_BYTES, "rank %u: %.230s", local_rank->comm->slots[index].rank,
                     import->failure);
            report->reason = reason;
        }
    }
    return true;
}
