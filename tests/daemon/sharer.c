/* Exports segments that are marked with their serial, and checks the marks on import. */
#include "tests/daemon/sharer.h"

#include "libclient/runtime/error.h"

enum { SEGMENT_BYTES = 4096 };

struct export_job {
    struct sharer *sharer;
    uint64_t serial;
};

static uint64_t value_of(struct region_id id, int peer)
{
    return (uint64_t)id.generation << 32 | id.row << 8 | (uint32_t)peer;
}

static void segments_check(const struct region_import *region)
{
    CHECK_EQ(region->size, region->segment_count * SEGMENT_BYTES - 8);
    CHECK_EQ(region->address, region->base + 8);
    for (size_t i = 0; i < region->segment_count; i++) {
        const struct shared_segment *segment = &region->segments[i];
        uint64_t serial = region->base / SEGMENT_BYTES + i;
        CHECK(segment->segment.serial == serial && segment->segment.size == SEGMENT_BYTES);
        if (segment->exported.fd >= 0)
            CHECK_EQ(memfd_mark(segment->exported.fd), serial);
        else
            CHECK(segment->exported.handle_size == LIMIT_HANDLE_BYTES &&
                  !memcmp(segment->exported.handle, &serial, 8));
    }
}

static void on_import(void *context, const struct region_import *region, struct import_answer *answer)
{
    struct sharer *sharer = context;
    CHECK(region->owner != sharer->rank && !strcmp(region->kind, "memfd") &&
          region->purpose == REGION_WINDOW);
    CHECK_EQ(region->same_process, member_peer(sharer->member, region->owner)->pid == getpid());
    segments_check(region);
    if (sharer->failing) {
        snprintf(answer->failure, sizeof(answer->failure), "told to fail");
        return;
    }
    uint64_t *mapping = answer->mapping = malloc(sizeof(*mapping));
    *mapping = value_of(region->id, region->owner);
    answer->value = value_of(region->id, sharer->rank);
    sharer->imports++;
}

static void on_drop(void *context, int owner, struct region_id id, void *mapping)
{
    CHECK_EQ(*(uint64_t *)mapping, value_of(id, owner));
    free(mapping);
    ((struct sharer *)context)->drops++;
}

static void on_linked(void *context, struct region_id id, int peer, uint64_t value, const char *failure)
{
    struct sharer *sharer = context;
    if (failure) {
        snprintf(sharer->last_reason, sizeof(sharer->last_reason), "%s", failure);
        sharer->failures++;
    } else {
        CHECK_EQ(value, value_of(id, peer));
        sharer->links++;
    }
}

static void on_refused(void *context, struct region_id id, const char *reason)
{
    struct sharer *sharer = context;
    CHECK(id.generation);
    snprintf(sharer->last_reason, sizeof(sharer->last_reason), "%s", reason);
    sharer->refusals++;
}

struct sharer *sharer_join(struct rank *rank)
{
    struct sharer *sharer = calloc(1, sizeof(*sharer));
    sharer->member = join_all(rank);
    sharer->rank = rank->index;
    sharer->ranks = rank->count;
    sharer->table_fd = memfd_marked(REGION_TABLE_BYTES(rank->count), 0);
    return sharer;
}

void sharer_open(struct sharer *sharer)
{
    static const struct region_handlers handlers = {on_import, on_drop, on_linked, on_refused};
    CHECK_OK(regions_open(sharer->member, sharer->table_fd, &handlers, sharer));
}

void sharer_free(struct sharer *sharer)
{
    member_free(sharer->member, false);
    CHECK_EQ(sharer->drops, sharer->imports);
    CHECK(!close(sharer->table_fd));
    free(sharer);
}

static ncclResult_t on_export(void *context, size_t index, struct segment_export *out)
{
    const struct export_job *job = context;
    uint64_t serial = job->serial + index;
    if (serial == SERIAL_BROKEN)
        return error_set(ncclSystemError, "this segment is broken");
    if (job->sharer->handles) {
        out->handle_size = LIMIT_HANDLE_BYTES;
        memcpy(out->handle, &serial, sizeof(serial));
    } else {
        out->fd = memfd_marked(SEGMENT_BYTES, serial);
    }
    job->sharer->exports++;
    return ncclSuccess;
}

ncclResult_t sharer_add(struct sharer *sharer, struct region_id id, uint64_t serial, size_t count)
{
    struct segment_info segments[LIMIT_REGION_SEGMENTS + 1];
    for (size_t i = 0; i < count; i++)
        segments[i] = (struct segment_info){serial + i, SEGMENT_BYTES};
    return regions_add(sharer->member,
                       &(struct region_offer){.id = id,
                                              .purpose = REGION_WINDOW,
                                              .address = serial * SEGMENT_BYTES + 8,
                                              .size = count * SEGMENT_BYTES - 8,
                                              .kind = "memfd",
                                              .base = serial * SEGMENT_BYTES,
                                              .segments = segments,
                                              .segment_count = count,
                                              .export_segment = on_export,
                                              .context = &(struct export_job){sharer, serial}});
}
