/* Walks the physical allocations under a range of the application's addresses. */
#include "libclient/memory/range.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "libclient/memory/segment.h"
#include "libclient/runtime/error.h"

static const struct {
    const char *kind, *why_unshareable;
} gpu_types[] = {
    [GPU_MEMORY_VMM] = {"vmm", NULL},
    [GPU_MEMORY_LEGACY] = {"ipc", NULL},
    [GPU_MEMORY_PINNED] = {"pinned", "other processes cannot map pinned host memory"},
    [GPU_MEMORY_MANAGED] = {"managed", "other processes cannot map managed memory"},
    [GPU_MEMORY_OTHER] = {"pool", "it has no IPC handle, like memory from a stream-ordered pool"},
};

static bool gpu_segment_find(const struct device *device, char *address, struct segment *segment,
                             const char **kind)
{
    struct gpu_memory memory = {0};
    uint64_t id;
    *kind = "private";
    if (!gpu_calls->buffer_id(address, &id))
        return cause_set(ncclInvalidArgument, "the GPU runtime knows no memory at %p", (void *)address);
    if (!gpu_calls->inspect(address, &memory))
        return false;
    *kind = gpu_types[memory.type].kind;
    if (gpu_types[memory.type].why_unshareable)
        return cause_set(ncclInvalidArgument, "%s", gpu_types[memory.type].why_unshareable);
    if (memory.type == GPU_MEMORY_VMM && !device->vmm)
        return cause_set(
            ncclInvalidUsage,
            "it is VMM memory, which needs NCCL_CUMEM_ENABLE=1, a device that can export it, and on AMD "
            "HIP 7.14");
    if (memory.type == GPU_MEMORY_VMM && !memory.exportable)
        return cause_set(ncclInvalidArgument,
                         "its VMM allocation was not made for export as a POSIX descriptor");
    if ((uintptr_t)address - (uintptr_t)memory.base >= memory.size)
        return cause_set(ncclInternalError, "the runtime places %p in %zu bytes at %p", (void *)address,
                         memory.size, memory.base);
    *segment = (struct segment){
        .type = memory.type == GPU_MEMORY_VMM ? SEGMENT_VMM : SEGMENT_LEGACY,
        .base = memory.base,
        .size = memory.size,
        .serial = SERIAL_OF_BUFFER(id),
        .device = device_by_ordinal(memory.ordinal),
        .fd = -1,
    };
    return true;
}

static bool segment_find(const struct device *device, char *address, struct segment *segment,
                         const char **kind)
{
    if (device->is_gpu)
        return gpu_segment_find(device, address, segment, kind);
    *kind = "memfd";
    return slab_find(address, segment) || user_memfd_find(address, segment, kind);
}

/* Fills in all but the two lists. */
static bool range_walk(struct memory_range *range, uintptr_t at, size_t size, struct segment_info *list,
                       uint64_t *identities)
{
    struct segment segment = {0};
    if (size == 0 || size > UINTPTR_MAX - at)
        return cause_set(ncclInvalidArgument, "%zu bytes at %p are no range of addresses", size, (void *)at);
    for (uintptr_t end = at + size; at < end; at = (uintptr_t)segment.base + segment.size) {
        enum segment_type previous = segment.type;
        const char *kind = NULL;
        bool found = segment_find(range->device, (char *)at, &segment, &kind);
        if (range->segment_count == 0 && kind)
            range->kind = kind;
        if (!found)
            return false;
        if (segment.slot_size &&
            (range->segment_count > 0 ||
             (at - (uintptr_t)segment.base) % segment.slot_size + size > segment.slot_size))
            return cause_set(ncclInvalidArgument, "it runs past the end of its allocation");
        if (range->segment_count == 0)
            range->base = (uintptr_t)segment.base;
        else if (segment.type != previous || segment.type == SEGMENT_LEGACY || (uintptr_t)segment.base != at)
            return cause_set(ncclInvalidArgument, "it runs past the end of its allocation, at %p",
                             (void *)at);
        if (range->segment_count == LIMIT_REGION_SEGMENTS)
            return cause_set(ncclInvalidArgument, "it spans more than %d segments", LIMIT_REGION_SEGMENTS);
        identities[range->segment_count] = segment.identity;
        list[range->segment_count++] = (struct segment_info){segment.serial, segment.size};
        range->unmap_waits = segment_free_waits(segment.type);
        range->host_segments += range->device->is_gpu && !segment.device;
    }
    if (range->host_segments > 0)
        range->kind = "elastic";
    return true;
}

/* False if memory has run out. */
static bool range_keep_lists(struct memory_range *range, const struct segment_info *list,
                             const uint64_t *identities)
{
    size_t count = range->segment_count;
    bool has_user_memfd = false;
    for (size_t i = 0; i < count; i++)
        has_user_memfd |= identities[i] != 0;
    if (!(range->segments = calloc(count, sizeof *list)) ||
        (has_user_memfd && !(range->identities = calloc(count, sizeof *identities))))
        return false;
    memcpy(range->segments, list, count * sizeof *list);
    if (has_user_memfd)
        memcpy(range->identities, identities, count * sizeof *identities);
    return true;
}

ncclResult_t memory_describe(struct device *device, const void *address, size_t size,
                             struct memory_range *range)
{
    struct segment_info list[LIMIT_REGION_SEGMENTS];
    uint64_t identities[LIMIT_REGION_SEGMENTS];
    struct memory_range found = {.device = device, .kind = "private"};
    struct device_scope scope;
    TRY(device_enter_relaxed(device, &scope));
    bool shareable = range_walk(&found, (uintptr_t)address, size, list, identities);
    device_leave(&scope);

    shareable = shareable && found.segment_count > 0;
    if (!shareable)
        found =
            (struct memory_range){.device = device, .kind = found.kind, .unshareable = strdup(cause_text())};
    if (shareable ? !range_keep_lists(&found, list, identities) : !found.unshareable) {
        free(found.segments);
        return error_from_errno("cannot describe %zu bytes at %p", size, address);
    }
    if (shareable && !device->is_gpu)
        slab_mark_shared(address);
    *range = found;
    return ncclSuccess;
}

void memory_range_clear(struct memory_range *range)
{
    free(range->unshareable);
    free(range->segments);
    free(range->identities);
    *range = (struct memory_range){0};
}

static bool segment_export_dmabuf(const struct segment *segment, bool over_pcie, struct segment_export *out)
{
    size_t page = (size_t)getpagesize(), lead = (uintptr_t)segment->base % page;
    uint64_t offset;
    int fd;
    if (!gpu_calls->dmabuf_export(segment->base - lead, size_round_up(lead + segment->size, page), over_pcie,
                                  &fd, &offset))
        return false;
    *out = (struct segment_export){.fd = fd, .offset = offset + lead};
    return true;
}

static ncclResult_t range_export(const struct memory_range *range, size_t index, bool as_dmabuf,
                                 struct segment_export *out)
{
    char *address = (char *)range->base;
    for (size_t i = 0; i < index; i++)
        address += range->segments[i].size;

    struct device_scope scope;
    struct segment segment = {0};
    const char *kind;
    TRY(device_enter_relaxed(range->device, &scope));
    bool exported = segment_find(range->device, address, &segment, &kind) &&
                    (segment.serial == range->segments[index].serial ||
                     cause_set(ncclInvalidUsage, "it has been freed")) &&
                    (as_dmabuf ? segment_export_dmabuf(&segment, range->dmabuf_over_pcie, out)
                               : segment_export(&segment, false, out));
    device_leave(&scope);
    return exported ? ncclSuccess : cause_report("export the memory at %p", (void *)address);
}

ncclResult_t memory_export(void *range, size_t index, struct segment_export *out)
{
    return range_export(range, index, false, out);
}

ncclResult_t memory_export_dmabuf(void *range, size_t index, struct segment_export *out)
{
    return range_export(range, index, true, out);
}

/* [begin, end) is the part of the segment that matters. */
static bool segment_unchanged(const struct memory_range *range, size_t index, uint64_t begin, uint64_t end)
{
    uint64_t serial = range->segments[index].serial, id;
    struct segment slab;
    if (range->device->is_gpu)
        return gpu_calls->buffer_id((void *)begin, &id) && SERIAL_OF_BUFFER(id) == serial;
    if (range->identities && range->identities[index])
        return user_memfd_unchanged(range->identities[index], begin, end);
    return slab_find((void *)begin, &slab) && slab.serial == serial;
}

/* A GPU's segment is replaced only as a whole, so checking its first byte is enough. */
static bool segments_unchanged(const struct memory_range *range, uint64_t first, uint64_t end)
{
    uint64_t at = range->base;
    for (size_t i = 0; i < range->segment_count && at < end; at += range->segments[i++].size) {
        uint64_t next = at + range->segments[i].size;
        if (next > first &&
            !segment_unchanged(range, i, range->device->is_gpu ? at : MAX(at, first), MIN(next, end)))
            return false;
    }
    return true;
}

bool memory_unchanged(const struct memory_range *range, const void *address, size_t size)
{
    struct device_scope scope;
    if (range->segment_count == 0)
        return true;
    if (device_enter(range->device, &scope) != ncclSuccess)
        return false;
    bool unchanged = segments_unchanged(range, (uintptr_t)address, (uintptr_t)address + size);
    device_leave(&scope);
    return unchanged;
}
