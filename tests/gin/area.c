/* Memory of each kind, and the check of every byte in and around it. */
#include "tests/gin/gin.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/support/pattern.h"

enum { PERIOD = 8191 };

static const char *const kind_names[] = {"ncclMemAlloc", "plain", "segmented", "malloc", "memfd"};

unsigned char data_byte(uint64_t key, size_t offset)
{
    return (unsigned char)(pattern_key(key, offset % PERIOD) >> 24);
}

static void data_fill(unsigned char *to, uint64_t key, size_t from, size_t size)
{
    for (size_t at = 0; at < size && at < PERIOD; at++)
        to[at] = data_byte(key, from + at);
    for (size_t at = PERIOD; at < size; at += PERIOD)
        memcpy(to + at, to, size - at < PERIOD ? size - at : PERIOD);
}

bool area_is_on_host(const struct area *area)
{
    return area->kind >= MEMORY_MALLOC || device_backend() == DEVICE_HOST;
}

static char *segments_allocate(struct area *area, size_t size)
{
    size_t granule;

    CHECK_DEVICE(device_segment_granularity(&granule));
    size_t each = (size + granule - 1) / granule * granule;
    CHECK_DEVICE(
        device_range_create((struct device_segment[]){{each, false}, {each, false}}, 2, &area->range));
    return (char *)area->range.base + each - size / 2 / GUARD_BYTES * GUARD_BYTES;
}

static char *area_allocate(struct area *area, size_t size)
{
    size_t page = (size_t)getpagesize();

    switch (area->kind) {
    case MEMORY_LIBRARY:
        CHECK_NCCL(ncclMemAlloc(&area->allocation, size));
        break;
    case MEMORY_PLAIN:
        CHECK_DEVICE(device_alloc(size, &area->allocation));
        break;
    case MEMORY_SEGMENTS:
        return segments_allocate(area, size);
    case MEMORY_MALLOC:
        CHECK((area->allocation = malloc(size)));
        break;
    default:
        /* The daemon maps only whole pages, so a file of an odd size is served. */
        size = size % 2 ? size : (size + page - 1) / page * page;
        area->fd = memfd_create("gin-test", MFD_CLOEXEC | MFD_ALLOW_SEALING);
        CHECK(area->fd >= 0 && ftruncate(area->fd, (off_t)size) == 0);
        area->allocation = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, area->fd, 0);
        CHECK(area->allocation != MAP_FAILED);
    }
    return area->allocation;
}

/* A GPU's copy is cut at the border between segments, which a runtime need not cross. */
static void area_copy(const struct area *area, char *own, unsigned char *host, size_t size, bool upload)
{
    char *border = (char *)area->range.base + area->range.sizes[0];

    if (area->kind == MEMORY_SEGMENTS && own < border && own + size > border) {
        size_t first = (size_t)(border - own);
        area_copy(area, own, host, first, upload);
        area_copy(area, border, host + first, size - first, upload);
    } else if (area_is_on_host(area)) {
        memcpy(upload ? own : (char *)host, upload ? (char *)host : own, size);
    } else {
        CHECK_DEVICE(upload ? device_upload(own, host, size) : device_download(host, own, size));
    }
}

struct area area_new(enum memory_kind kind, size_t size, uint64_t key)
{
    struct area area = {.kind = kind, .size = size};
    size_t whole = size + 2 * (size_t)GUARD_BYTES;
    unsigned char *model = malloc(whole);

    CHECK(model);
    memset(model, 0xa5, whole);
    area.model = model + GUARD_BYTES;
    data_fill(area.model, key, 0, size);
    area.base = area_allocate(&area, whole) + GUARD_BYTES;
    area_copy(&area, area.base - GUARD_BYTES, model, whole, true);
    return area;
}

void area_free(struct area *area)
{
    if (area->kind == MEMORY_LIBRARY)
        CHECK_NCCL(ncclMemFree(area->allocation));
    else if (area->kind == MEMORY_PLAIN)
        device_free(area->allocation);
    else if (area->kind == MEMORY_SEGMENTS)
        device_range_free(&area->range);
    else if (area->kind == MEMORY_MALLOC)
        free(area->allocation);
    else
        CHECK(munmap(area->allocation, area->size + 2 * (size_t)GUARD_BYTES) == 0 && close(area->fd) == 0);
    free(area->model - GUARD_BYTES);
}

void area_expect(struct area *area, size_t to, uint64_t key, size_t from, size_t size)
{
    CHECK(to + size <= area->size);
    data_fill(area->model + to, key, from, size);
}

void area_expect_add(struct area *area, size_t offset, uint64_t value)
{
    *(uint64_t *)(area->model + offset) += value;
}

void area_set_word(struct area *area, size_t offset, uint64_t value)
{
    *(uint64_t *)(area->model + offset) = value;
    area_copy(area, area->base + offset, area->model + offset, sizeof value, true);
}

uint64_t area_word(const struct area *area, size_t offset)
{
    uint64_t word = 0;

    if (area_is_on_host(area))
        return __atomic_load_n((uint64_t *)(area->base + offset), __ATOMIC_ACQUIRE);
    area_copy(area, area->base + offset, (unsigned char *)&word, sizeof word, false);
    return word;
}

static void area_compare(const struct area *area, ptrdiff_t offset, size_t size)
{
    const unsigned char *expected = area->model + offset;
    unsigned char *found = malloc(size);

    CHECK(found);
    area_copy(area, area->base + offset, found, size, false);
    if (memcmp(found, expected, size) != 0) {
        size_t first = 0, last = size - 1;
        while (found[first] == expected[first])
            first++;
        while (found[last] == expected[last])
            last--;
        FAIL("%zu bytes of %s memory are wrong from offset %td (%#x, not %#x) to %td", area->size,
             kind_names[area->kind], offset + (ptrdiff_t)first, found[first], expected[first],
             offset + (ptrdiff_t)last);
    }
    free(found);
}

void area_check(const struct area *area)
{
    area_compare(area, -GUARD_BYTES, area->size + 2 * (size_t)GUARD_BYTES);
}

void area_check_part(const struct area *area, size_t offset, size_t size)
{
    area_compare(area, (ptrdiff_t)offset, size);
}
