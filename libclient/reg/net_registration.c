/* The daemon maps memfds, and a NIC may reach a dma-buf. The service thread copies for all the rest. */
#include "libclient/reg/net_registration.h"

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
#include "libclient/memory/range.h"
#include "libclient/memory/segment.h"
#include "libclient/runtime/error.h"

struct net_registration {
    struct net_reg_context *net_context;
    uint32_t key;
    char *address;
    size_t size;
    struct memory_range range;
    enum memory_kind kind;
};

/* The service thread has a pinned word of its own, after the slots. */
static uint64_t *exposer_word(const struct net_reg_context *net_context)
{
    return (uint64_t *)((char *)net_context->bounce.address + BOUNCE_BYTES);
}

/* A runtime need not copy across the end of an allocation. */
static size_t exposure_stretch(const struct net_registration *net_reg, const char *at, size_t size)
{
    uint64_t end = net_reg->range.base;

    for (size_t index = 0; index < net_reg->range.segment_count; index++) {
        end += net_reg->range.segments[index].size;
        if (end > (uintptr_t)at)
            return end - (uintptr_t)at < size ? end - (uintptr_t)at : size;
    }
    return size;
}

static bool served_copy(void *context, void *to, const void *from, size_t size)
{
    const struct net_registration *net_reg = context;
    const char *own = (uintptr_t)to - (uintptr_t)net_reg->address < net_reg->size ? to : from;

    for (size_t done = 0, stretch; done < size; done += stretch) {
        stretch = exposure_stretch(net_reg, own + done, size - done);
        if (gpu_copy(net_reg->net_context->device, (char *)to + done, (const char *)from + done, stretch) !=
            ncclSuccess)
            return false;
    }
    return true;
}

/* No other agent adds to a served word. A kernel could, but it might find no room beside one that waits. */
static bool served_add(void *context, uint64_t *word, uint64_t value)
{
    const struct net_registration *net_reg = context;
    uint64_t *sum = exposer_word(net_reg->net_context);

    if (!served_copy(context, sum, word, sizeof *sum))
        return false;
    *sum += value;
    return served_copy(context, word, sum, sizeof *sum);
}

static ncclResult_t exposer_prepare(struct net_reg_context *net_context)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    FORK_RESET(lock);
    ncclResult_t result = ncclSuccess;

    pthread_mutex_lock(&lock);
    if (!net_context->bounce.address)
        result = pages_open_key(net_context->member, net_context->device, KEY_BOUNCE, "ferry-bounce",
                                BOUNCE_BYTES + sizeof(uint64_t), &net_context->bounce);
    pthread_mutex_unlock(&lock);
    return result;
}

void net_reg_context_clear(struct net_reg_context *net_context)
{
    pages_drop(net_context->device, &net_context->bounce);
    net_context->bounce = (struct pages){0};
}

static ncclResult_t descriptor_export(void *context, size_t index, struct segment_export *out)
{
    const struct user_dmabuf *given = context;

    (void)index;
    out->offset = given->offset;
    out->fd = fcntl(given->fd, F_DUPFD_CLOEXEC, 0);
    return out->fd >= 0 ? ncclSuccess : error_from_errno("cannot copy descriptor %d", given->fd);
}

/* Offers the whole pages under the range as one segment, of which `given` holds the first. */
static ncclResult_t offer_descriptor(struct member *member, struct net_key_params offer,
                                     struct user_dmabuf given)
{
    uint64_t page = (uint64_t)getpagesize(), first = (uintptr_t)offer.address;
    struct segment_info segment = {serial_next(), (first % page + offer.size + page - 1) / page * page};

    given.offset -= given.offset % page;
    offer.base = first - first % page;
    offer.segments = &segment;
    offer.segment_count = 1;
    offer.export_segment = descriptor_export;
    offer.context = &given;
    return net_key_add(member, &offer);
}

static struct net_key_params exposure_offer(struct net_registration *net_reg, enum memory_kind kind)
{
    return (struct net_key_params){
        .key = net_reg->key,
        .kind = kind,
        .address = net_reg->address,
        .size = net_reg->size,
        .base = net_reg->range.base,
        .segments = net_reg->range.segments,
        .segment_count = net_reg->range.segment_count,
        .export_segment = kind == MEMORY_DMABUF ? memory_export_dmabuf : memory_export,
        .context = &net_reg->range,
        .server = net_reg->range.device->is_gpu ? (struct bounce_ops){served_copy, served_add, net_reg}
                                                : bounce_ops_cpu,
    };
}

static ncclResult_t exposure_add(struct net_registration *net_reg, enum memory_kind kind)
{
    struct net_key_params offer = exposure_offer(net_reg, kind);

    if (kind != MEMORY_HOST)
        TRY(exposer_prepare(net_reg->net_context));
    TRY(net_key_add(net_reg->net_context->member, &offer));
    net_reg->kind = kind;
    log_info(LOG_REG | LOG_NET, "key %#x is %p size %zu (%s), %s", net_reg->key, (void *)net_reg->address,
             net_reg->size, net_reg->range.kind,
             kind == MEMORY_HOST     ? "mapped by the daemon"
             : kind == MEMORY_DMABUF ? "offered to the NIC as a dma-buf"
                                     : "served by this process");
    return ncclSuccess;
}

static ncclResult_t exposure_add_dmabuf(struct net_registration *net_reg, const struct user_dmabuf *given)
{
    if (given) {
        TRY(exposer_prepare(net_reg->net_context));
        return offer_descriptor(net_reg->net_context->member, exposure_offer(net_reg, MEMORY_DMABUF), *given);
    }
    if (net_reg->range.unshareable || net_reg->range.host_segments)
        return error_set(ncclSystemError, "%s memory has no dma-buf", net_reg->range.kind);
    return exposure_add(net_reg, MEMORY_DMABUF);
}

static ncclResult_t exposure_add_gpu(struct net_registration *net_reg, const struct user_dmabuf *given)
{
    static atomic_bool warned;

    if (!net_reg->net_context->reaches_gpu)
        return exposure_add(net_reg, MEMORY_BOUNCED);
    ncclResult_t result = exposure_add_dmabuf(net_reg, given);
    if (result == ncclSuccess || (setting_int(SETTING_FERRY_REQUIRE) & REQUIRE_GDR))
        return result;
    if (!atomic_exchange(&warned, true))
        log_always("transfers between nodes take %p through host memory: %s. For full speed, use memory from "
                   "ncclMemAlloc and a driver that exports dma-bufs.",
                   (void *)net_reg->address, error_text());
    return exposure_add(net_reg, MEMORY_BOUNCED);
}

/* The daemon refuses some memfds, such as those of huge pages. The service thread would crash on a hole. */
static ncclResult_t exposure_add_host(struct net_registration *net_reg)
{
    static struct device cpu = {.backend = "host"};
    size_t lead = (uintptr_t)net_reg->address % (size_t)getpagesize();

    if (msync(net_reg->address - lead, lead + net_reg->size, MS_ASYNC) != 0)
        return error_set(ncclInvalidArgument, "%zu bytes at %p are not all mapped", net_reg->size,
                         (void *)net_reg->address);
    memory_range_clear(&net_reg->range);
    TRY(memory_describe(&cpu, net_reg->address, net_reg->size, &net_reg->range));
    bool mapped = !net_reg->range.unshareable && exposure_add(net_reg, MEMORY_HOST) == ncclSuccess;
    return mapped ? ncclSuccess : exposure_add(net_reg, MEMORY_BOUNCED);
}

static ncclResult_t exposure_start(struct net_registration *net_reg, const struct user_dmabuf *given)
{
    struct device *device = net_reg->net_context->device;

    if (!device->is_gpu)
        return exposure_add_host(net_reg);
    TRY(memory_describe(device, net_reg->address, net_reg->size, &net_reg->range));
    bool on_host = strcmp(net_reg->range.kind, "private") == 0 || strcmp(net_reg->range.kind, "pinned") == 0;
    return on_host ? exposure_add_host(net_reg) : exposure_add_gpu(net_reg, given);
}

static ncclResult_t exposure_start_dmabuf(struct net_registration *net_reg, const struct user_dmabuf *given)
{
    TRY(memory_describe(net_reg->net_context->device, net_reg->address, net_reg->size, &net_reg->range));
    return exposure_add_dmabuf(net_reg, given);
}

static ncclResult_t
exposure_make(ncclResult_t (*start)(struct net_registration *, const struct user_dmabuf *),
              struct net_reg_context *net_context, uint32_t key, void *address, size_t size,
              const struct user_dmabuf *dmabuf, struct net_registration **opened)
{
    if (size > UINTPTR_MAX - (uintptr_t)address)
        return error_set(ncclInvalidArgument, "%zu bytes at %p are no range of addresses", size, address);

    struct net_registration *net_reg = malloc(sizeof *net_reg);
    if (!net_reg)
        return error_from_errno("cannot allocate a registration");
    *net_reg =
        (struct net_registration){.net_context = net_context, .key = key, .address = address, .size = size};

    ncclResult_t result = start(net_reg, dmabuf);
    if (result == ncclSuccess)
        *opened = net_reg;
    else
        net_deregister(net_reg);
    return result;
}

ncclResult_t net_register(struct net_reg_context *net_context, uint32_t key, void *address, size_t size,
                          const struct user_dmabuf *dmabuf, struct net_registration **opened)
{
    return exposure_make(exposure_start, net_context, key, address, size, dmabuf, opened);
}

ncclResult_t net_register_dmabuf(struct net_reg_context *net_context, uint32_t key, void *address,
                                 size_t size, struct net_registration **opened)
{
    return exposure_make(exposure_start_dmabuf, net_context, key, address, size, NULL, opened);
}

bool net_registration_is_direct(const struct net_registration *net_reg)
{
    return net_reg->kind != MEMORY_BOUNCED;
}

/* What is served is copied by address. */
bool net_registration_is_current(const struct net_registration *net_reg, const void *address, size_t size)
{
    return !net_reg || !net_registration_is_direct(net_reg) ||
           memory_unchanged(&net_reg->range, address, size);
}

void net_deregister(struct net_registration *net_reg)
{
    if (!net_reg)
        return;
    net_key_remove(net_reg->net_context->member, net_reg->key);
    memory_range_clear(&net_reg->range);
    free(net_reg);
}
