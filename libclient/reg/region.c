/* The life of a region: its row of the table, its offer, the peers' answers, and its withdrawal. */
#include "libclient/reg/region.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ipc/log.h"
#include "libclient/reg/net_registration.h"
#include "libclient/runtime/error.h"

/* Rows that only staged regions take, so that ferryctl can still say that the table is full. */
enum { ROWS_FOR_STAGED = 256 };

/* Regions have the upper half of the keys that fit in a grant. */

struct region_row {
    struct region *region;
    uint32_t generation;
    uint32_t next_free; /* plus one */
};

static const char *const purposes[] = {
    [REGION_BUFFER] = "buffer", [REGION_WINDOW] = "window", [REGION_GRAPH] = "graph"};

static bool rows_append(struct registry *registry)
{
    if (registry->row_count == REGION_TABLE_ROWS(registry->setup.ranks))
        return false;
    if (registry->row_count == registry->row_capacity) {
        uint32_t capacity = 2 * registry->row_capacity + 16;
        struct region_row *rows = reallocarray(registry->rows, capacity, sizeof(*rows));
        if (!rows)
            return false;
        registry->rows = rows;
        registry->row_capacity = capacity;
    }
    registry->rows[registry->row_count] = (struct region_row){0};
    registry->first_free_row = ++registry->row_count;
    return true;
}

/* Tells whether the region got a row, and one that may be shared. */
static bool row_take(struct registry *registry, struct region *region)
{
    if (!registry->first_free_row && !rows_append(registry))
        return false;

    uint32_t index = registry->first_free_row - 1;
    struct region_row *row = &registry->rows[index];
    registry->first_free_row = row->next_free;
    row->region = region;
    region->id = (struct region_id){index, ++row->generation};
    return ++registry->rows_taken <= REGION_TABLE_ROWS(registry->setup.ranks) - ROWS_FOR_STAGED;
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

static struct region *region_by_id(const struct registry *registry, struct region_id id)
{
    if (id.row >= registry->row_count || registry->rows[id.row].generation != id.generation)
        return NULL;
    return registry->rows[id.row].region;
}

static uint64_t region_size(const struct region *region)
{
    return region->interval.end - region->interval.begin;
}

static void region_free(struct region *region)
{
    memory_range_clear(&region->range);
    free(region->failure);
    free(region);
}

ncclResult_t region_new(struct registry *registry, const void *address, size_t size,
                        enum region_purpose purpose, struct region **region)
{
    if (size > UINTPTR_MAX - (uintptr_t)address)
        return error_set(ncclInvalidArgument, "size %zu at %p runs past the end of memory", size, address);

    struct region *made = calloc(1, sizeof(*made));
    if (!made)
        return error_from_errno("cannot allocate a registration");
    ncclResult_t result = memory_describe(registry->setup.device, address, size, &made->range);
    if (result != ncclSuccess) {
        free(made);
        return result;
    }
    made->interval = (struct interval){.begin = (uintptr_t)address, .end = (uintptr_t)address + size};
    made->purpose = purpose;
    made->holds = 1;
    *region = made;
    return ncclSuccess;
}

/* The line must not hold the phrase of success, "IPC register buffer", which users search for. */
static void region_fail(struct registry *registry, struct region *region, const char *reason)
{
    if (region->failed)
        return;
    region->failed = true;
    region->failure = strdup(reason);
    log_info(LOG_REG, "rank %d failed to IPC register %#" PRIx64 " size %" PRIu64 " (%s): %s",
             registry->setup.job_rank, region->interval.begin, region_size(region), purposes[region->purpose],
             reason);
}

const char *region_failure(const struct region *region)
{
    return region->failure ? region->failure : "out of memory";
}

static ncclResult_t region_announce(const struct registry *registry, struct region *region,
                                    const char *staged)
{
    struct region_offer offer = {
        .id = region->id,
        .purpose = region->purpose,
        .address = region->interval.begin,
        .size = region_size(region),
        .kind = region->range.kind,
        .staged = staged,
        .base = region->range.base,
        .segments = region->range.segments,
        .segment_count = region->range.segment_count,
        .export_segment = memory_export,
        .context = &region->range,
    };
    return regions_add(registry->setup.member, &offer);
}

/* Returns why the region must be staged, perhaps in `text`, or NULL once it has been offered. */
static const char *region_share(struct registry *registry, struct region *region, bool has_row,
                                char text[LIMIT_REASON_BYTES])
{
    if (region->range.unshareable)
        return region->range.unshareable;
    if (registry->setup.no_peer_access)
        return registry->setup.no_peer_access;

    if (!has_row)
        snprintf(text, LIMIT_REASON_BYTES, "the communicator's table of %u registrations is full",
                 REGION_TABLE_ROWS(registry->setup.ranks) - ROWS_FOR_STAGED);
    else if (region_announce(registry, region, NULL) != ncclSuccess)
        snprintf(text, LIMIT_REASON_BYTES, "%s", error_text());
    else
        return NULL;
    return text;
}

/* A GPU's kernels copy through the pool faster than the service thread would, so they name no served key. */
static void region_expose(struct registry *registry, struct region *region, const char *staged)
{
    uint32_t key = KEY_OF_REGION | registry->keys_made++ % KEY_OF_REGION;
    uint64_t address = region->interval.begin, size = region_size(region);

    staged = staged ? staged : region->range.unshareable;
    if (!staged && net_register(registry->setup.net_context, key, (void *)address, size, NULL,
                                &region->net_reg) != ncclSuccess)
        staged = error_text();
    if (staged) {
        log_info(LOG_REG, "rank %d failed to NET register %#" PRIx64 " size %" PRIu64 " (%s): %s",
                 registry->setup.job_rank, address, size, purposes[region->purpose], staged);
        return;
    }
    region->key = net_registration_is_direct(region->net_reg) ? key : 0;
    log_info(LOG_REG,
             "rank %d NET register userbuff %#" PRIx64 " size %" PRIu64 " numSegments %zu (%s, %s, %s)",
             registry->setup.job_rank, address, size, region->range.segment_count, purposes[region->purpose],
             region->range.kind, region->key ? "reached in place" : "copied through host memory");
}

static void region_show(struct registry *registry, struct region *region)
{
    region->interval.serial = ++registry->regions_made;
    intervals_insert(&registry->findable, &region->interval);
    region->window_interval = (struct interval){
        .begin = region->interval.begin, .end = region->interval.end, .serial = region->interval.serial};
    if (region->purpose == REGION_WINDOW)
        intervals_insert(&registry->findable_windows, &region->window_interval);
    region->findable = true;
    registry->findable_count++;
}

void region_offer(struct registry *registry, struct region *region, const char *staged)
{
    char text[LIMIT_REASON_BYTES];

    pthread_mutex_lock(&registry->lock);
    bool has_row = row_take(registry, region);
    pthread_mutex_unlock(&registry->lock);

    if (registry->setup.net_context)
        region_expose(registry, region, staged);
    if (!staged)
        staged = region_share(registry, region, has_row, text);
    if (staged && region->id.generation)
        (void)region_announce(registry, region, staged);

    pthread_mutex_lock(&registry->lock);
    region->offered = !staged && registry->setup.ranks > 1;
    if (staged)
        region_fail(registry, region, staged);
    if (region->offered)
        log_info(LOG_REG,
                 "rank %d IPC register buffer %#" PRIx64 " size %" PRIu64 " numSegments %zu (%s, %s)",
                 registry->setup.job_rank, region->interval.begin, region_size(region),
                 region->range.segment_count, purposes[region->purpose], region->range.kind);
    if (region->offered || region->net_reg)
        region_show(registry, region);
    pthread_mutex_unlock(&registry->lock);
}

uint64_t *region_row(const struct registry *registry, const struct region *region)
{
    return registry->setup.table + (size_t)region->id.row * REGION_ROW_WORDS(registry->setup.ranks);
}

/* A peer's failure clears no link: it keeps its mapping for as long as it lives. */
static void region_note_answer(struct registry *registry, struct region *region, int peer, uint64_t value,
                               const char *failure)
{
    uint64_t *row = region_row(registry, region);

    if (!failure) {
        __atomic_store_n(row + 1 + peer, REGION_PEER_WORD(region->id.generation, value), __ATOMIC_RELEASE);
    } else if (!(region->answers >> peer & 1)) {
        char reason[LIMIT_REASON_BYTES + 32];
        snprintf(reason, sizeof(reason), "rank %d cannot map it: %s", registry->setup.local_to_rank[peer],
                 failure);
        region_fail(registry, region, reason);
    }
    region->answers |= 1ull << peer;
}

void region_linked(void *context, struct region_id id, int peer, uint64_t value, const char *failure)
{
    struct registry *registry = context;

    pthread_mutex_lock(&registry->lock);
    struct region *region = region_by_id(registry, id);
    if (region && !region->revoked)
        region_note_answer(registry, region, peer, value, failure);
    pthread_mutex_unlock(&registry->lock);
    pthread_cond_broadcast(&registry->answered);
}

void region_refused(void *context, struct region_id id, const char *reason)
{
    struct registry *registry = context;

    pthread_mutex_lock(&registry->lock);
    struct region *region = region_by_id(registry, id);
    if (region) {
        region_fail(registry, region, reason);
        region_hide(registry, region);
    }
    pthread_mutex_unlock(&registry->lock);
    pthread_cond_broadcast(&registry->answered);
}

struct region *region_find(const struct registry *registry, uint64_t begin, uint64_t end)
{
    static_assert(offsetof(struct region, interval) == 0, "an interval is its region");
    return (struct region *)intervals_cover(registry->findable, begin, end);
}

struct region *region_find_window(const struct registry *registry, uint64_t begin, uint64_t end)
{
    struct interval *found = intervals_cover(registry->findable_windows, begin, end);

    return found ? (struct region *)((char *)found - offsetof(struct region, window_interval)) : NULL;
}

void region_hide(struct registry *registry, struct region *region)
{
    if (!region->findable)
        return;
    intervals_remove(&registry->findable, &region->interval);
    if (region->purpose == REGION_WINDOW)
        intervals_remove(&registry->findable_windows, &region->window_interval);
    region->findable = false;
    registry->findable_count--;
}

/* An operation ends on its owner only after the peers have finished reading, unless it fails. */
static bool region_is_idle(const struct registry *registry, const struct region *region)
{
    if (!region->named)
        return true;
    return __atomic_load_n(&registry->setup.status->completed, __ATOMIC_ACQUIRE) >= region->last_use &&
           !registry_has_failed(registry);
}

static void region_withdraw(struct registry *registry, struct region *region)
{
    net_deregister(region->net_reg);
    if (region->id.generation) {
        regions_remove(registry->setup.member, region->id);
        row_return(registry, region->id.row);
    }
    region_free(region);
}

void region_release(struct registry *registry, struct region *region)
{
    if (--region->holds)
        return;
    region_hide(registry, region);
    if (!registry->closing && region_is_idle(registry, region)) {
        region_withdraw(registry, region);
        return;
    }
    if (!registry->closing && !registry->retired)
        registries_tend();
    region->next = registry->retired;
    registry->retired = region;
}

bool region_withdraw_retired(struct registry *registry)
{
    for (struct region **link = &registry->retired; *link;) {
        struct region *region = *link;
        if (region_is_idle(registry, region)) {
            *link = region->next;
            region_withdraw(registry, region);
        } else {
            link = &region->next;
        }
    }
    return registry->retired && !registry_has_failed(registry);
}

void region_free_all(struct registry *registry)
{
    for (struct region *region; (region = registry->retired);) {
        registry->retired = region->next;
        net_deregister(region->net_reg);
        region_free(region);
    }
    free(registry->rows);
}
