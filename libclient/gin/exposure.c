/* The daemon maps memfds, and a NIC may reach a dma-buf. The service thread copies for all the rest. */
#include "libclient/gin/exposure.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ipc/fork.h"
#include "ipc/log.h"
#include "ipc/settings.h"
#include "libclient/error.h"
#include "libclient/memory/range.h"
#include "libclient/memory/segment.h"

struct exposure {
    struct exposer *exposer;
    uint32_t key;
    char *address;
    size_t size;
    struct memory_range range;
    enum memory_kind kind;
};

/* The service thread has a pinned word of its own, after the slots. */
static uint64_t *exposer_word(const struct exposer *exposer)
{
    return (uint64_t *)((char *)exposer->bounce.address + BOUNCE_BYTES);
}

/* A runtime need not copy across the end of an allocation. */
static size_t exposure_stretch(const struct exposure *exposure, const char *at, size_t size)
{
    uint64_t end = exposure->range.base;

    for (size_t index = 0; index < exposure->range.segment_count; index++) {
        end += exposure->range.segments[index].size;
        if (end > (uintptr_t)at)
            return end - (uintptr_t)at < size ? end - (uintptr_t)at : size;
    }
    return size;
}

static bool served_copy(void *context, void *to, const void *from, size_t size)
{
    const struct exposure *exposure = context;
    const char *own = (uintptr_t)to - (uintptr_t)exposure->address < exposure->size ? to : from;

    for (size_t done = 0, stretch; done < size; done += stretch) {
        stretch = exposure_stretch(exposure, own + done, size - done);
        if (gpu_copy(exposure->exposer->device, (char *)to + done, (const char *)from + done, stretch) !=
            ncclSuccess)
            return false;
    }
    return true;
}

/* No other agent adds to a served word. A kernel could, but it might find no room beside one that waits. */
static bool served_add(void *context, uint64_t *word, uint64_t value)
{
    const struct exposure *exposure = context;
    uint64_t *sum = exposer_word(exposure->exposer);

    if (!served_copy(context, sum, word, sizeof *sum))
        return false;
    *sum += value;
    return served_copy(context, word, sum, sizeof *sum);
}

static ncclResult_t exposer_prepare(struct exposer *exposer)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    FORK_RESET(lock);
    ncclResult_t result = ncclSuccess;

    pthread_mutex_lock(&lock);
    if (!exposer->bounce.address)
        result = pages_open_key(exposer->member, exposer->device, KEY_BOUNCE, "ferry-bounce",
                                BOUNCE_BYTES + sizeof(uint64_t), &exposer->bounce);
    pthread_mutex_unlock(&lock);
    return result;
}

void exposer_clear(struct exposer *exposer)
{
    pages_drop(exposer->device, &exposer->bounce);
    exposer->bounce = (struct pages){0};
}

static ncclResult_t descriptor_export(void *context, size_t index, struct segment_export *out)
{
    const struct given_dmabuf *given = context;

    (void)index;
    out->offset = given->offset;
    out->fd = fcntl(given->fd, F_DUPFD_CLOEXEC, 0);
    return out->fd >= 0 ? ncclSuccess : error_from_errno("cannot copy descriptor %d", given->fd);
}

/* Offers the whole pages under the range as one segment, of which `given` holds the first. */
static ncclResult_t offer_descriptor(struct member *member, struct network_offer offer,
                                     struct given_dmabuf given)
{
    uint64_t page = (uint64_t)getpagesize(), first = (uintptr_t)offer.address;
    struct region_segment segment = {serial_next(), (first % page + offer.size + page - 1) / page * page};

    given.offset -= given.offset % page;
    offer.base = first - first % page;
    offer.segments = &segment;
    offer.segment_count = 1;
    offer.export_segment = descriptor_export;
    offer.context = &given;
    return network_add(member, &offer);
}

static struct network_offer exposure_offer(struct exposure *exposure, enum memory_kind kind)
{
    return (struct network_offer){
        .key = exposure->key,
        .kind = kind,
        .address = exposure->address,
        .size = exposure->size,
        .base = exposure->range.base,
        .segments = exposure->range.segments,
        .segment_count = exposure->range.segment_count,
        .export_segment = kind == MEMORY_DMABUF ? memory_export_dmabuf : memory_export,
        .context = &exposure->range,
        .server = exposure->range.device->is_gpu ? (struct network_server){served_copy, served_add, exposure}
                                                 : network_cpu_server,
    };
}

static ncclResult_t exposure_add(struct exposure *exposure, enum memory_kind kind)
{
    struct network_offer offer = exposure_offer(exposure, kind);

    if (kind != MEMORY_HOST)
        TRY(exposer_prepare(exposure->exposer));
    TRY(network_add(exposure->exposer->member, &offer));
    exposure->kind = kind;
    log_info(LOG_REG | LOG_NET, "key %#x is %p size %zu (%s), %s", exposure->key, (void *)exposure->address,
             exposure->size, exposure->range.kind,
             kind == MEMORY_HOST     ? "mapped by the daemon"
             : kind == MEMORY_DMABUF ? "offered to the NIC as a dma-buf"
                                     : "served by this process");
    return ncclSuccess;
}

static ncclResult_t exposure_add_dmabuf(struct exposure *exposure, const struct given_dmabuf *given)
{
    if (given) {
        TRY(exposer_prepare(exposure->exposer));
        return offer_descriptor(exposure->exposer->member, exposure_offer(exposure, MEMORY_DMABUF), *given);
    }
    if (exposure->range.unshareable || exposure->range.host_segments)
        return error_set(ncclSystemError, "%s memory has no dma-buf", exposure->range.kind);
    return exposure_add(exposure, MEMORY_DMABUF);
}

static ncclResult_t exposure_add_gpu(struct exposure *exposure, const struct given_dmabuf *given)
{
    static atomic_bool warned;

    if (!exposure->exposer->reaches_gpu)
        return exposure_add(exposure, MEMORY_BOUNCED);
    ncclResult_t result = exposure_add_dmabuf(exposure, given);
    if (result == ncclSuccess || (setting_int(SETTING_FERRY_REQUIRE) & REQUIRE_GDR))
        return result;
    if (!atomic_exchange(&warned, true))
        log_always("transfers between nodes take %p through host memory: %s. For full speed, use memory from "
                   "ncclMemAlloc and a driver that exports dma-bufs.",
                   (void *)exposure->address, error_text());
    return exposure_add(exposure, MEMORY_BOUNCED);
}

/* The daemon refuses some memfds, such as those of huge pages. The service thread would crash on a hole. */
static ncclResult_t exposure_add_host(struct exposure *exposure)
{
    static struct device cpu = {.backend = "host"};
    size_t lead = (uintptr_t)exposure->address % (size_t)getpagesize();

    if (msync(exposure->address - lead, lead + exposure->size, MS_ASYNC) != 0)
        return error_set(ncclInvalidArgument, "%zu bytes at %p are not all mapped", exposure->size,
                         (void *)exposure->address);
    memory_range_clear(&exposure->range);
    TRY(memory_describe(&cpu, exposure->address, exposure->size, &exposure->range));
    bool mapped = !exposure->range.unshareable && exposure_add(exposure, MEMORY_HOST) == ncclSuccess;
    return mapped ? ncclSuccess : exposure_add(exposure, MEMORY_BOUNCED);
}

static ncclResult_t exposure_start(struct exposure *exposure, const struct given_dmabuf *given)
{
    struct device *device = exposure->exposer->device;

    if (!device->is_gpu)
        return exposure_add_host(exposure);
    TRY(memory_describe(device, exposure->address, exposure->size, &exposure->range));
    bool on_host =
        strcmp(exposure->range.kind, "private") == 0 || strcmp(exposure->range.kind, "pinned") == 0;
    return on_host ? exposure_add_host(exposure) : exposure_add_gpu(exposure, given);
}

static ncclResult_t exposure_start_dmabuf(struct exposure *exposure, const struct given_dmabuf *given)
{
    TRY(memory_describe(exposure->exposer->device, exposure->address, exposure->size, &exposure->range));
    return exposure_add_dmabuf(exposure, given);
}

static ncclResult_t exposure_make(ncclResult_t (*start)(struct exposure *, const struct given_dmabuf *),
                                  struct exposer *exposer, uint32_t key, void *address, size_t size,
                                  const struct given_dmabuf *dmabuf, struct exposure **opened)
{
    if (size > UINTPTR_MAX - (uintptr_t)address)
        return error_set(ncclInvalidArgument, "%zu bytes at %p are no range of addresses", size, address);

    struct exposure *exposure = malloc(sizeof *exposure);
    if (!exposure)
        return error_from_errno("cannot allocate a registration");
    *exposure = (struct exposure){.exposer = exposer, .key = key, .address = address, .size = size};

    ncclResult_t result = start(exposure, dmabuf);
    if (result == ncclSuccess)
        *opened = exposure;
    else
        exposure_close(exposure);
    return result;
}

ncclResult_t exposure_open(struct exposer *exposer, uint32_t key, void *address, size_t size,
                           const struct given_dmabuf *dmabuf, struct exposure **opened)
{
    return exposure_make(exposure_start, exposer, key, address, size, dmabuf, opened);
}

ncclResult_t exposure_open_dmabuf(struct exposer *exposer, uint32_t key, void *address, size_t size,
                                  struct exposure **opened)
{
    return exposure_make(exposure_start_dmabuf, exposer, key, address, size, NULL, opened);
}

bool exposure_is_direct(const struct exposure *exposure)
{
    return exposure->kind != MEMORY_BOUNCED;
}

/* What is served is copied by address. */
bool exposure_is_current(const struct exposure *exposure, const void *address, size_t size)
{
    return !exposure || !exposure_is_direct(exposure) || memory_unchanged(&exposure->range, address, size);
}

void exposure_close(struct exposure *exposure)
{
    if (!exposure)
        return;
    network_remove(exposure->exposer->member, exposure->key);
    memory_range_clear(&exposure->range);
    free(exposure);
}
