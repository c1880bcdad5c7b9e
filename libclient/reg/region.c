/* The owner's side of a registration: a row of the table, sharing, the peers' replies, and removal. */
#include "libclient/reg/region.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ipc/log.h"
#include "ipc/settings.h"
#include "libclient/memory/deferred_free.h"
#include "libclient/memory/heap.h"
#include "libclient/reg/export.h"
#include "libclient/reg/net_registration.h"
#include "libclient/rpc/session.h"
#include "libclient/runtime/error.h"

/* Only staged regions take the last rows, so that ferryctl can still say that the table is full. */
enum { ROWS_FOR_STAGED = 256 };

struct region_row {
    struct region *region;
    uint32_t generation;
    uint32_t next_free; /* plus one */
};

static const char *const purposes[] = {
    [REGION_BUFFER] = "buffer", [REGION_WINDOW] = "window", [REGION_GRAPH] = "graph"};

/* Rows. Changing them needs both the registry's lock and the session's. */

static bool rows_append(struct registry *registry)
{
    if (registry->row_count == REGION_TABLE_ROWS(registry->setup.local_ranks))
        return false;
    if (registry->row_count == registry->row_capacity) {
        uint32_t capacity = 2 * registry->row_capacity + 16;
        struct region_row *rows = reallocarray(registry->rows, capacity, sizeof *rows);
        if (!rows)
            return false;
        registry->rows = rows;
        registry->row_capacity = capacity;
    }
    registry->rows[registry->row_count] = (struct region_row){0};
    registry->first_free_row = ++registry->row_count;
    return true;
}

/* Returns whether the region got a row that may be shared. */
static bool row_take(struct registry *registry, struct region *region)
{
    if (!registry->first_free_row && !rows_append(registry))
        return false;

    uint32_t index = registry->first_free_row - 1;
    struct region_row *row = &registry->rows[index];
    registry->first_free_row = row->next_free;
    row->region = region;
    region->id = (struct region_id){index, ++row->generation};
    return ++registry->rows_taken <= REGION_TABLE_ROWS(registry->setup.local_ranks) - ROWS_FOR_STAGED;
}

/* A row that has run out of generations stays taken. */
static void row_return(struct registry *registry, uint32_t index)
{
    struct region_row *row = &registry->rows[index];

    row->region = NULL;
    if (row->generation == REGION_GENERATION_MAX)
        return;
    row->next_free = registry->first_free_row;
    registry->first_free_row = index + 1;
    registry->rows_taken--;
}

/* Sharing. */

static uint64_t region_size(const struct region *region)
{
    return region->interval.end - region->interval.begin;
}

ncclResult_t region_new(struct registry *registry, const void *address, size_t size,
                        enum region_purpose purpose, struct region **region)
{
    if (size > UINTPTR_MAX - (uintptr_t)address)
        return error_set(ncclInvalidArgument, "size %zu at %p runs past the end of memory", size, address);

    struct region *made = calloc(1, sizeof *made);
    if (!made)
        return error_from_errno("cannot allocate a registration");
    ncclResult_t result = memory_describe(registry->setup.device, address, size, &made->range);
    if (result != ncclSuccess) {
        free(made);
        return result;
    }
    made->interval = (struct interval){.begin = (uintptr_t)address, .end = (uintptr_t)address + size};
    made->purpose = purpose;
    made->references = 1;
    *region = made;
    return ncclSuccess;
}

/* The line must not contain the phrase of success, "IPC register buffer", which users search for. */
static void region_fail(const struct registry *registry, struct region *region, const char *reason)
{
    if (region->failed)
        return;
    region->failed = true;
    region->failure = strdup(reason);
    log_info(LOG_REG, "rank %d failed to IPC register %#" PRIx64 " size %" PRIu64 " (%s): %s",
             registry->setup.rank, region->interval.begin, region_size(region), purposes[region->purpose],
             reason);
}

const char *region_failure(const struct region *region)
{
    return region->failure ? region->failure : "out of memory";
}

static Ferry__RegionName region_name(const struct registry *registry, const struct region *region)
{
    Ferry__RegionName name = FERRY__REGION_NAME__INIT;
    name.member_id = registry->setup.member->number;
    name.owner = registry->setup.member->local_rank;
    name.row = region->id.row;
    name.generation = region->id.generation;
    return name;
}

/* Needs the session's lock. */
static bool region_send(const struct registry *registry, const struct region *region, bool with_segments)
{
    const struct memory_range *range = &region->range;
    Ferry__RegionName name = region_name(registry, region);
    Ferry__Extent extent = FERRY__EXTENT__INIT;
    Ferry__Region message = FERRY__REGION__INIT;
    uint64_t serials[LIMIT_REGION_SEGMENTS];

    extent.purpose = region->purpose;
    extent.address = region->interval.begin;
    extent.size = region_size(region);
    extent.start = region->exported ? range->base : 0;
    extent.segment_count = region->exported ? (uint32_t)range->segment_count : 0;
    extent.kind = (char *)range->kind;
    message.name = &name;
    message.extent = &extent;
    message.staged = region->exported ? NULL : (char *)region_failure(region);
    message.serials = serials;
    for (; with_segments && message.n_serials < range->segment_count; message.n_serials++)
        serials[message.n_serials] = range->segments[message.n_serials].serial;
    return connection_send(registry->setup.member->connection, REQUEST(ADD_REGION, add_region, &message),
                           NULL, 0);
}

/* Needs the session's lock. If the send finds the daemon gone, the next daemon must get the segments too. */
static ncclResult_t region_export(const struct registry *registry, struct region *region)
{
    struct memory_range *range = &region->range;
    ncclResult_t result;

    TRY(exports_ref(range->segments, range->segment_count));
    region->exported = true;
    do {
        result = exports_send(registry->setup.member, range->segments, range->segment_count, memory_export,
                              range, false);
        if (result == ncclSuccess && !region_send(registry, region, true))
            result = error_from_errno("cannot send the daemon a registration");
    } while (result == ncclSuccess && !registry->setup.member->connection->connected);
    region->listed = region->exported = result == ncclSuccess;
    if (!region->exported)
        exports_unref(range->segments, range->segment_count);
    return result;
}

/*
 * If the NIC cannot reach the buffer, `key` stays 0. Sends and receives then stage it in their kernel, which
 * is faster than the service thread's bounce copy.
 */
static void region_register_with_network(struct registry *registry, struct region *region,
                                         const char *why_staged)
{
    uint32_t key = KEY_OF_REGION | registry->keys_made++ % KEY_OF_REGION;
    uint64_t address = region->interval.begin, size = region_size(region);

    if (!why_staged && net_register(registry->setup.net_context, key, (void *)address, size, NULL,
                                    &region->net_reg) != ncclSuccess)
        why_staged = error_text();
    if (why_staged) {
        log_info(LOG_REG, "rank %d failed to NET register %#" PRIx64 " size %" PRIu64 " (%s): %s",
                 registry->setup.rank, address, size, purposes[region->purpose], why_staged);
        return;
    }
    region->key = net_registration_is_direct(region->net_reg) ? key : 0;
    log_info(LOG_REG,
             "rank %d NET register userbuff %#" PRIx64 " size %" PRIu64 " numSegments %zu (%s, %s, %s)",
             registry->setup.rank, address, size, region->range.segment_count, purposes[region->purpose],
             region->range.kind, region->key ? "reached in place" : "copied through host memory");
}

static void region_index(struct registry *registry, struct region *region)
{
    region->interval.serial = ++registry->regions_indexed;
    region->window_interval = region->interval;
    intervals_insert(&registry->index, &region->interval);
    if (region->purpose == REGION_WINDOW)
        intervals_insert(&registry->window_index, &region->window_interval);
    region->indexed = true;
    registry->index_count++;
}

void region_share(struct registry *registry, struct region *region, const char *why_staged)
{
    const struct registry_setup *setup = &registry->setup;
    char table_full[LIMIT_REASON_BYTES];

    pthread_mutex_lock(&registry->lock);
    pthread_mutex_lock(&session.lock);
    bool has_row = row_take(registry, region);
    pthread_mutex_unlock(&session.lock);
    pthread_mutex_unlock(&registry->lock);

    why_staged = why_staged ? why_staged : region->range.unshareable;
    if (setup->net_context)
        region_register_with_network(registry, region, why_staged);
    /* A window needs every peer, but a send is zero-copy if its receiver has the buffer mapped. */
    if (!why_staged && (region->purpose == REGION_WINDOW || !registry_setup_has_readers(setup)))
        why_staged = setup->no_peer_access;
    if (!why_staged && !has_row) {
        snprintf(table_full, sizeof table_full, "the communicator's table of %u registrations is full",
                 REGION_TABLE_ROWS(setup->local_ranks) - ROWS_FOR_STAGED);
        why_staged = table_full;
    }
    if (!why_staged) {
        pthread_mutex_lock(&session.lock);
        why_staged = region_export(registry, region) == ncclSuccess ? NULL : error_text();
        pthread_mutex_unlock(&session.lock);
    }

    pthread_mutex_lock(&registry->lock);
    if (why_staged) {
        region_fail(registry, region, why_staged);
        pthread_mutex_lock(&session.lock);
        region->listed = region->id.generation && region_send(registry, region, false);
        pthread_mutex_unlock(&session.lock);
    }
    region->shared = !why_staged && setup->local_ranks > 1;
    if (region_has_key_for_graphs(region))
        __atomic_store_n(region_peer_offsets(registry, region) + setup->member->local_rank,
                         REGION_PEER_WORD(region->id.generation, 0), __ATOMIC_RELEASE);
    if (region->shared)
        log_info(LOG_REG,
                 "rank %d IPC register buffer %#" PRIx64 " size %" PRIu64 " numSegments %zu (%s, %s)",
                 setup->rank, region->interval.begin, region_size(region), region->range.segment_count,
                 purposes[region->purpose], region->range.kind);
    if (region->shared || region->net_reg)
        region_index(registry, region);
    pthread_mutex_unlock(&registry->lock);
}

static const char *why_not_shared(const struct region *region)
{
    setting_refresh(SETTING_NCCL_LOCAL_REGISTER);
    if (!setting_int(SETTING_NCCL_LOCAL_REGISTER))
        return "NCCL_LOCAL_REGISTER is 0";
    if (region->range.segment_count > 1)
        setting_refresh(SETTING_NCCL_MULTI_SEGMENT_REGISTER);
    if (region->range.segment_count > 1 && !setting_int(SETTING_NCCL_MULTI_SEGMENT_REGISTER))
        return "it spans several segments, and NCCL_MULTI_SEGMENT_REGISTER is 0";
    /* ncclMemFree() waits for kernels in any case, and then unmaps what peers have freed. */
    if (region->range.unmap_waits && deferred_free_has_device_comms() &&
        !heap_contains((void *)region->interval.begin, region_size(region)))
        return "peers could not unmap it while a device communicator lives: allocate it with ncclMemAlloc";
    return NULL;
}

ncclResult_t region_register(struct registry *registry, const void *address, size_t size,
                             enum region_purpose purpose, struct region **region)
{
    TRY(region_new(registry, address, size, purpose, region));
    region_share(registry, *region, why_not_shared(*region));
    return ncclSuccess;
}

/* Exported descriptors were closed once sent, so a new daemon gets the regions without their segments. */
bool regions_announce(const struct registry *registry)
{
    for (uint32_t row = 0; row < registry->row_count; row++) {
        const struct region *region = registry->rows[row].region;
        if (region && region->listed && !region_send(registry, region, false))
            return false;
    }
    return true;
}

/* Replies. One can cross the region's removal, so its generation is checked. */

struct region *region_by_id(const struct registry *registry, struct region_id id)
{
    if (id.row >= registry->row_count || registry->rows[id.row].generation != id.generation)
        return NULL;
    return registry->rows[id.row].region;
}

static struct region *region_by_name(const struct registry *registry, const Ferry__RegionName *name)
{
    return region_by_id(registry, (struct region_id){name->row, name->generation});
}

uint64_t *region_peer_offsets(const struct registry *registry, const struct region *region)
{
    return registry->setup.table + (size_t)region->id.row * REGION_ROW_WORDS(registry->setup.local_ranks) + 1;
}

/* A failure after a success clears no offset, since a peer keeps its mapping for as long as it lives. */
void region_on_reply(struct registry *registry, const Ferry__ImportResult *reply)
{
    pthread_mutex_lock(&registry->lock);
    struct region *region = region_by_name(registry, reply->name);
    if (region && !region->revoked) {
        if (!reply->failure) {
            __atomic_store_n(region_peer_offsets(registry, region) + reply->peer,
                             REGION_PEER_WORD(region->id.generation, reply->value), __ATOMIC_RELEASE);
        } else if (!(region->replies >> reply->peer & 1)) {
            char reason[LIMIT_REASON_BYTES + 32];
            snprintf(reason, sizeof reason, "rank %d cannot map it: %s",
                     registry->setup.local_to_rank[reply->peer], reply->failure);
            region_fail(registry, region, reason);
        }
        region->replies |= 1ull << reply->peer;
    }
    pthread_mutex_unlock(&registry->lock);
    pthread_cond_broadcast(&registry->replied);
}

void region_on_refusal(struct registry *registry, const Ferry__ImportResult *refusal)
{
    pthread_mutex_lock(&registry->lock);
    struct region *region = region_by_name(registry, refusal->name);
    if (region) {
        region_fail(registry, region, refusal->failure ? refusal->failure : "");
        region_unindex(registry, region);
    }
    pthread_mutex_unlock(&registry->lock);
    pthread_cond_broadcast(&registry->replied);
}

/* Finding. */

struct region *region_find(const struct registry *registry, uint64_t begin, uint64_t end)
{
    static_assert(offsetof(struct region, interval) == 0, "an interval is its region");
    return (struct region *)intervals_cover(registry->index, begin, end);
}

struct region *region_find_window(const struct registry *registry, uint64_t begin, uint64_t end)
{
    struct interval *found = intervals_cover(registry->window_index, begin, end);

    return found ? (struct region *)((char *)found - offsetof(struct region, window_interval)) : NULL;
}

void region_unindex(struct registry *registry, struct region *region)
{
    if (!region->indexed)
        return;
    intervals_remove(&registry->index, &region->interval);
    if (region->purpose == REGION_WINDOW)
        intervals_remove(&registry->window_index, &region->window_interval);
    region->indexed = false;
    registry->index_count--;
}

/* Removal. */

/* An operation ends on its owner only after the peers have finished reading, unless it fails. */
static bool region_is_idle(const struct registry *registry, const struct region *region)
{
    return !region->used ||
           (__atomic_load_n(&registry->setup.status->completed, __ATOMIC_ACQUIRE) >= region->last_use &&
            !registry_has_failed(registry));
}

/* Needs no daemon. When the registry is closing, the daemon keeps the region until the rank has left. */
static void region_remove(struct registry *registry, struct region *region)
{
    Ferry__RegionName name = region_name(registry, region);

    net_deregister(region->net_reg);
    pthread_mutex_lock(&session.lock);
    if (region->listed && !registry->closing)
        connection_send(registry->setup.member->connection, REQUEST(REMOVE_REGION, remove_region, &name),
                        NULL, 0);
    if (region->exported)
        exports_unref(region->range.segments, region->range.segment_count);
    if (region->id.generation)
        row_return(registry, region->id.row);
    pthread_mutex_unlock(&session.lock);
    memory_range_clear(&region->range);
    free(region->failure);
    free(region);
}

void region_unref(struct registry *registry, struct region *region)
{
    if (--region->references)
        return;
    region_unindex(registry, region);
    if (registry->closing || region_is_idle(registry, region)) {
        region_remove(registry, region);
        return;
    }
    if (!registry->retired)
        registries_wake_sweep();
    region->next = registry->retired;
    registry->retired = region;
}

bool regions_remove_retired(struct registry *registry)
{
    for (struct region **link = &registry->retired, *region; (region = *link);) {
        if (registry->closing || region_is_idle(registry, region)) {
            *link = region->next;
            region_remove(registry, region);
        } else {
            link = &region->next;
        }
    }
    return registry->retired && !registry_has_failed(registry);
}
