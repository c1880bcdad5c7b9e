/* Chooses how the network reaches a range of memory, and makes the bounce copies for GPU memory. */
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
#include "libclient/reg/gpu_direct.h"
#include "libclient/runtime/error.h"

struct net_registration {
    struct net_reg_context *context;
    uint32_t key;
    char *address;
    size_t size;
    struct memory_range range;
    enum memory_kind kind;
};

/* A GPU runtime may refuse a copy that crosses the end of an allocation. */
static size_t bytes_in_segment(const struct memory_range *range, const char *at, size_t size)
{
    uint64_t end = range->base;

    for (size_t index = 0; index < range->segment_count; index++) {
        end += range->segments[index].size;
        if (end > (uintptr_t)at)
            return end - (uintptr_t)at < size ? end - (uintptr_t)at : size;
    }
    return size;
}

static bool bounce_copy_gpu(void *opaque, void *to, const void *from, size_t size)
{
    const struct net_registration *reg = opaque;
    const char *own = (uintptr_t)to - (uintptr_t)reg->address < reg->size ? to : from;

    for (size_t done = 0, bytes; done < size; done += bytes) {
        bytes = bytes_in_segment(&reg->range, own + done, size - done);
        if (gpu_copy(reg->context->device, (char *)to + done, (const char *)from + done, bytes) !=
            ncclSuccess)
            return false;
    }
    return true;
}

/*
 * Only this thread adds to the word, so it need not be atomic. It uses the pinned word after the bounce
 * slots. A kernel would be simpler, but might find no room on the GPU beside one that is waiting.
 */
static bool bounce_add_gpu(void *opaque, uint64_t *word, uint64_t value)
{
    const struct net_registration *reg = opaque;
    uint64_t *sum = (uint64_t *)((char *)reg->context->bounce.address + BOUNCE_BYTES);

    if (!bounce_copy_gpu(opaque, sum, word, sizeof *sum))
        return false;
    *sum += value;
    return bounce_copy_gpu(opaque, word, sum, sizeof *sum);
}

static ncclResult_t bounce_buffer_prepare(struct net_reg_context *context)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    FORK_RESET(lock);
    ncclResult_t result = ncclSuccess;

    pthread_mutex_lock(&lock);
    if (!context->bounce.address)
        result = pages_open_key(context->member, context->device, KEY_BOUNCE, "ferry-bounce",
                                BOUNCE_BYTES + sizeof(uint64_t), &context->bounce);
    pthread_mutex_unlock(&lock);
    return result;
}

void net_reg_context_clear(struct net_reg_context *context)
{
    pages_drop(context->device, &context->bounce);
    context->bounce = (struct pages){0};
}

static struct gpu_direct gpu_direct_of(const struct net_registration *reg)
{
    return gpu_direct_choose(reg->context->device, network_gpu_path(reg->context->member));
}

static struct net_key_params key_params(struct net_registration *reg, enum memory_kind kind)
{
    return (struct net_key_params){
        .key = reg->key,
        .kind = kind,
        .address = reg->address,
        .size = reg->size,
        .ordered = kind == MEMORY_DMABUF && gpu_direct_of(reg).ordered,
        .base = reg->range.base,
        .segments = reg->range.segments,
        .segment_count = reg->range.segment_count,
        .export_segment = kind == MEMORY_DMABUF ? memory_export_dmabuf : memory_export,
        .context = &reg->range,
        .bounce = reg->range.device->is_gpu ? (struct bounce_ops){bounce_copy_gpu, bounce_add_gpu, reg}
                                            : bounce_ops_cpu,
    };
}

static ncclResult_t register_as(struct net_registration *reg, enum memory_kind kind)
{
    struct net_key_params params = key_params(reg, kind);

    if (kind != MEMORY_HOST)
        TRY(bounce_buffer_prepare(reg->context));
    TRY(net_key_add(reg->context->member, &params));
    reg->kind = kind;
    log_info(LOG_REG | LOG_NET, "key %#x is %p size %zu (%s), %s", reg->key, (void *)reg->address, reg->size,
             reg->range.kind,
             kind == MEMORY_HOST     ? "mapped by the daemon"
             : kind == MEMORY_DMABUF ? "given to the NIC as a dma-buf"
                                     : "bounced by this process");
    return ncclSuccess;
}

static ncclResult_t user_dmabuf_export(void *context, size_t index, struct segment_export *out)
{
    const struct user_dmabuf *dmabuf = context;

    (void)index;
    out->offset = dmabuf->offset - dmabuf->offset % (uint64_t)getpagesize();
    out->fd = fcntl(dmabuf->fd, F_DUPFD_CLOEXEC, 0);
    return out->fd >= 0 ? ncclSuccess : error_from_errno("cannot copy descriptor %d", dmabuf->fd);
}

/* The whole pages under the range become one segment. */
static ncclResult_t register_user_dmabuf(struct net_registration *reg, struct user_dmabuf dmabuf)
{
    size_t page = (size_t)getpagesize(), lead = (uintptr_t)reg->address % page;
    struct segment_info segment = {serial_next(), size_round_up(lead + reg->size, page)};
    struct net_key_params params = key_params(reg, MEMORY_DMABUF);

    params.base = (uintptr_t)reg->address - lead;
    params.segments = &segment;
    params.segment_count = 1;
    params.export_segment = user_dmabuf_export;
    params.context = &dmabuf;
    reg->kind = MEMORY_DMABUF;
    TRY(bounce_buffer_prepare(reg->context));
    return net_key_add(reg->context->member, &params);
}

static ncclResult_t register_dmabuf(struct net_registration *reg)
{
    if (reg->range.unshareable || reg->range.host_segments)
        return error_set(ncclSystemError, "%s memory has no dma-buf", reg->range.kind);
    reg->range.dmabuf_over_pcie = gpu_direct_of(reg).over_pcie;
    return register_as(reg, MEMORY_DMABUF);
}

static ncclResult_t register_gpu_memory(struct net_registration *reg, const struct user_dmabuf *dmabuf)
{
    static atomic_bool warned;

    if (!reg->context->reaches_gpu)
        return register_as(reg, MEMORY_BOUNCED);
    ncclResult_t result = dmabuf ? register_user_dmabuf(reg, *dmabuf) : register_dmabuf(reg);
    if (result == ncclSuccess || (setting_int(SETTING_FERRY_REQUIRE) & REQUIRE_GDR))
        return result;
    if (!atomic_exchange(&warned, true))
        log_always("transfers between nodes take %p through host memory: %s. For full speed, use memory from "
                   "ncclMemAlloc and a driver that exports dma-bufs.",
                   (void *)reg->address, error_text());
    return register_as(reg, MEMORY_BOUNCED);
}

/* The daemon refuses some memfds, such as huge pages. A bounce copy would crash on an unmapped page. */
static ncclResult_t register_host_memory(struct net_registration *reg)
{
    static struct device cpu = {.backend = "host"};
    size_t lead = (uintptr_t)reg->address % (size_t)getpagesize();

    if (msync(reg->address - lead, lead + reg->size, MS_ASYNC) != 0)
        return error_set(ncclInvalidArgument, "%zu bytes at %p are not all mapped", reg->size,
                         (void *)reg->address);
    memory_range_clear(&reg->range);
    TRY(memory_describe(&cpu, reg->address, reg->size, &reg->range));
    bool mapped = !reg->range.unshareable && register_as(reg, MEMORY_HOST) == ncclSuccess;
    return mapped ? ncclSuccess : register_as(reg, MEMORY_BOUNCED);
}

static ncclResult_t register_any(struct net_registration *reg, const struct user_dmabuf *dmabuf,
                                 bool dmabuf_only)
{
    if (!reg->context->device->is_gpu)
        return register_host_memory(reg);
    TRY(memory_describe(reg->context->device, reg->address, reg->size, &reg->range));
    if (dmabuf_only)
        return register_dmabuf(reg);
    bool on_host = strcmp(reg->range.kind, "private") == 0 || strcmp(reg->range.kind, "pinned") == 0;
    return on_host ? register_host_memory(reg) : register_gpu_memory(reg, dmabuf);
}

static ncclResult_t registration_new(struct net_reg_context *context, uint32_t key, void *address,
                                     size_t size, const struct user_dmabuf *dmabuf, bool dmabuf_only,
                                     struct net_registration **made)
{
    if (size > UINTPTR_MAX - (uintptr_t)address)
        return error_set(ncclInvalidArgument, "%zu bytes at %p are no range of addresses", size, address);

    struct net_registration *reg = malloc(sizeof *reg);
    if (!reg)
        return error_from_errno("cannot allocate a registration");
    *reg = (struct net_registration){.context = context, .key = key, .address = address, .size = size};

    ncclResult_t result = register_any(reg, dmabuf, dmabuf_only);
    if (result == ncclSuccess)
        *made = reg;
    else
        net_deregister(reg);
    return result;
}

ncclResult_t net_register(struct net_reg_context *context, uint32_t key, void *address, size_t size,
                          const struct user_dmabuf *dmabuf, struct net_registration **reg)
{
    return registration_new(context, key, address, size, dmabuf, false, reg);
}

ncclResult_t net_register_dmabuf(struct net_reg_context *context, uint32_t key, void *address, size_t size,
                                 struct net_registration **reg)
{
    return registration_new(context, key, address, size, NULL, true, reg);
}

bool net_registration_is_direct(const struct net_registration *reg)
{
    return reg->kind != MEMORY_BOUNCED;
}

/* Bounce copies go by address, so they always reach the current pages. */
bool net_registration_is_current(const struct net_registration *reg, const void *address, size_t size)
{
    return !reg || !net_registration_is_direct(reg) || memory_unchanged(&reg->range, address, size);
}

void net_deregister(struct net_registration *reg)
{
    if (!reg)
        return;
    net_key_remove(reg->context->member, reg->key);
    memory_range_clear(&reg->range);
    free(reg);
}
