/* The linker sends the registry's calls of libclient/memory here. Segments are marked with their serials. */
#include "tests/daemon/sharer.h"

#include "libclient/memory/mapping.h"
#include "libclient/rpc/session.h"
#include "libclient/runtime/error.h"

#include <sys/mman.h>

enum { SEGMENT_BYTES = 4096 };

static const struct member_handlers *_Atomic registry_handlers;

/* Where `peer` claims to have mapped a region, relative to its owner. */
static uint64_t offset_of(struct region_id id, int peer)
{
    return (uint64_t)id.generation << 29 | id.row << 14 | (uint32_t)peer << 8;
}

ncclResult_t __wrap_memory_describe(struct device *device, const void *address, size_t size,
                                    struct memory_range *range)
{
    *range = (struct memory_range){.device = device,
                                   .kind = "memfd",
                                   .base = (uintptr_t)address - 8,
                                   .segment_count = (size + 8) / SEGMENT_BYTES};
    range->segments = calloc(range->segment_count, sizeof *range->segments);
    for (size_t i = 0; i < range->segment_count; i++)
        range->segments[i] = (struct segment_info){range->base / SEGMENT_BYTES + i, SEGMENT_BYTES};
    return ncclSuccess;
}

ncclResult_t __wrap_memory_export(const struct memory_range *range, size_t index, struct segment_export *out)
{
    struct sharer *sharer = (struct sharer *)range->device;
    uint64_t serial = range->segments[index].serial;
    if (serial == SERIAL_BROKEN)
        return error_set(ncclSystemError, "this segment is broken");
    if (sharer->handles) {
        out->handle_size = LIMIT_HANDLE_BYTES;
        memcpy(out->handle, &serial, sizeof(serial));
    } else {
        out->fd = memfd_marked(SEGMENT_BYTES, serial);
    }
    sharer->exports++;
    return ncclSuccess;
}

struct mapping *__wrap_mapping_open(struct device *device, uint64_t base,
                                    const struct shared_segment *segments, size_t count, void **address,
                                    char failure[LIMIT_REASON_BYTES])
{
    struct sharer *sharer = (struct sharer *)device;
    for (size_t i = 0; i < count; i++) {
        const struct segment_export *exported = &segments[i].exported;
        uint64_t serial = base / SEGMENT_BYTES + i;
        CHECK(segments[i].segment.serial == serial && segments[i].segment.size == SEGMENT_BYTES);
        if (exported->fd >= 0)
            CHECK_EQ(memfd_mark(exported->fd), serial);
        else
            CHECK(exported->handle_size == LIMIT_HANDLE_BYTES && !memcmp(exported->handle, &serial, 8));
    }
    CHECK_EQ(count, sharer->importing_segments);
    if (sharer->failing) {
        snprintf(failure, LIMIT_REASON_BYTES, "told to fail");
        return NULL;
    }
    *address = (void *)(base + offset_of(sharer->importing, sharer->rank));
    sharer->imports++;
    return (struct mapping *)sharer;
}

bool __wrap_mapping_add_slot(struct mapping *mapping, const struct shared_segment *segment, uint64_t start,
                             const char *failure)
{
    (void)mapping, (void)segment, (void)failure;
    CHECK_EQ(start, 8);
    return true;
}

void __wrap_mapping_remove_slot(struct mapping *mapping, uint64_t start)
{
    (void)mapping, (void)start;
}

void __wrap_mapping_close(struct mapping *mapping)
{
    if (mapping)
        ((struct sharer *)mapping)->unmaps++;
}

static void request_check(struct sharer *sharer, const Ferry__Import *request)
{
    const Ferry__Extent *extent = request->extent;
    CHECK((int)request->name->owner != sharer->rank && !strcmp(extent->kind, "memfd") &&
          extent->purpose == REGION_WINDOW);
    CHECK_EQ(extent->size, extent->segment_count * SEGMENT_BYTES - 8);
    CHECK_EQ(extent->address, extent->start + 8);
    sharer->importing = (struct region_id){request->name->row, request->name->generation};
    sharer->importing_segments = extent->segment_count;
}

static void reply_count(struct sharer *sharer, const Ferry__ImportResult *reply, atomic_int *failures)
{
    CHECK(reply->name->generation);
    if (reply->failure) {
        snprintf(sharer->last_reason, sizeof(sharer->last_reason), "%s", reply->failure);
        ++*failures;
    } else {
        CHECK_EQ(reply->value,
                 offset_of((struct region_id){reply->name->row, reply->name->generation}, (int)reply->peer));
        sharer->mapped++;
    }
}

static void notify_and_count(void *context, const Ferry__Notification *notification, struct frame_fds *fds)
{
    struct sharer *sharer = (struct sharer *)((struct registry *)context)->setup.device;
    if (notification->body_case == FERRY__NOTIFICATION__BODY_IMPORT_REGION)
        request_check(sharer, notification->import_region);
    registry_handlers->notify(context, notification, fds);
    if (notification->body_case == FERRY__NOTIFICATION__BODY_IMPORT_RESULT)
        reply_count(sharer, notification->import_result, &sharer->failures);
    if (notification->body_case == FERRY__NOTIFICATION__BODY_REGION_REFUSED)
        reply_count(sharer, notification->region_refused, &sharer->refusals);
    if (notification->body_case == FERRY__NOTIFICATION__BODY_PRUNE_IMPORTS &&
        notification->prune_imports->gone)
        sharer->owners_left |= 1ull << notification->prune_imports->owner;
}

void __real_member_set_handlers(struct member *member, const struct member_handlers *handlers, void *context);

void __wrap_member_set_handlers(struct member *member, const struct member_handlers *handlers, void *context)
{
    static struct member_handlers counting;
    if (!registry_handlers) {
        counting = *handlers;
        counting.notify = notify_and_count;
        registry_handlers = handlers;
    }
    __real_member_set_handlers(member, &counting, context);
}

struct sharer *sharer_new(struct member *member, int rank, int ranks)
{
    struct sharer *sharer = calloc(1, sizeof(*sharer));
    sharer->member = member;
    sharer->rank = rank;
    sharer->ranks = ranks;
    for (int peer = 0; peer < ranks; peer++)
        sharer->local_to_rank[peer] = peer;
    sharer->table_fd = memfd_marked(REGION_TABLE_BYTES(ranks), 0);
    sharer->table =
        mmap(NULL, REGION_TABLE_BYTES(ranks), PROT_READ | PROT_WRITE, MAP_SHARED, sharer->table_fd, 0);
    CHECK(sharer->table != MAP_FAILED);
    return sharer;
}

struct sharer *sharer_join(struct rank *rank)
{
    return sharer_new(join_all(rank), rank->index, rank->count);
}

void sharer_open(struct sharer *sharer)
{
    struct registry_setup setup = {.member = sharer->member,
                                   .device = &sharer->device,
                                   .rank = sharer->rank,
                                   .local_ranks = (uint32_t)sharer->ranks,
                                   .local_to_rank = sharer->local_to_rank,
                                   .table = sharer->table,
                                   .table_fd = sharer->table_fd,
                                   .status = member_status(sharer->member)};
    CHECK_OK(registry_open(&setup, &sharer->registry));
}

void sharer_free(struct sharer *sharer)
{
    registry_close(sharer->registry);
    member_free(sharer->member, false);
    registry_free(sharer->registry);
    CHECK_EQ(sharer->unmaps, sharer->imports);
    CHECK(!munmap(sharer->table, REGION_TABLE_BYTES(sharer->ranks)) && !close(sharer->table_fd));
    free(sharer);
}

struct region *sharer_try(struct sharer *sharer, uint64_t serial, size_t count, const char *staged)
{
    struct region *region;
    struct reg_handle *handle;
    CHECK_OK(region_new(sharer->registry, (void *)(serial * SEGMENT_BYTES + 8), count * SEGMENT_BYTES - 8,
                        REGION_WINDOW, &region));
    CHECK_OK(handle_new(sharer->registry, region, &handle));
    region_share(sharer->registry, region, staged);
    return region;
}

struct region *sharer_add(struct sharer *sharer, uint64_t serial, size_t count)
{
    struct region *region = sharer_try(sharer, serial, count, NULL);
    CHECKF(region->exported, "%s", region_failure(region));
    return region;
}

void sharer_remove(struct sharer *sharer, struct region *region)
{
    CHECK_OK(handle_close(sharer->registry, "the test", region->handle->value, HANDLE_WINDOW));
}
