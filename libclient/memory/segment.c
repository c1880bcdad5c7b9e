/* Makes, frees and exports physical allocations. */
#include "libclient/memory/segment.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include "ipc/log.h"

/* The runtimes carve smaller allocations out of shared pages, all of which an IPC handle would expose. */
enum { LEGACY_GRANULARITY = 2 << 20 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void fork_handlers_install(void)
{
    pthread_atfork(heap_lock, heap_unlock, heap_unlock);
}

void heap_lock(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fork_handlers_install);
    pthread_mutex_lock(&lock);
}

void heap_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

uint64_t process_token(void)
{
    static pid_t owner;
    static uint64_t token;
    pid_t self = getpid();
    heap_lock();
    while (owner != self)
        if (getrandom(&token, sizeof token, 0) == sizeof token)
            owner = self;
    uint64_t result = token;
    heap_unlock();
    return result;
}

uint64_t serial_next(void)
{
    static _Atomic uint64_t count;
    return SERIAL_OF_OWN(atomic_fetch_add(&count, 1));
}

static bool file_map(int fd, size_t size, char **base)
{
    if (ftruncate(fd, (off_t)size) != 0)
        return cause_from_errno("ftruncate");
    if (fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0)
        return cause_from_errno("sealing a memfd");
    *base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    return *base != MAP_FAILED || cause_from_errno("mmap");
}

bool segment_new_file(const char *name, size_t size, struct segment *segment)
{
    char *base = NULL;
    log_reserve_streams();
    int fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0)
        return cause_from_errno("memfd_create");
    size = size_round_up(size, (size_t)getpagesize());
    if (!file_map(fd, size, &base)) {
        close(fd);
        return false;
    }
    *segment =
        (struct segment){.type = SEGMENT_FILE, .base = base, .size = size, .serial = serial_next(), .fd = fd};
    return true;
}

/* The mapping keeps the allocation alive. */
bool segment_map_vmm(const struct device *device, void *address, size_t size, gpu_handle handle)
{
    bool mapped = gpu_calls->vmm_map(address, size, handle);
    bool granted = mapped && gpu_calls->vmm_grant(address, size, device->ordinal);
    if (mapped && !granted)
        gpu_calls->vmm_unmap(address, size);
    gpu_calls->vmm_release(handle);
    return granted;
}

static bool vmm_fill(const struct device *device, void *base, size_t size, bool coherent)
{
    gpu_handle handle;
    return gpu_calls->vmm_create(device->ordinal, size, coherent, &handle) &&
           segment_map_vmm(device, base, size, handle);
}

static bool vmm_alloc(const struct device *device, size_t size, bool coherent, void **base)
{
    if (!gpu_calls->vmm_reserve(size, base))
        return false;
    if (vmm_fill(device, *base, size, coherent))
        return true;
    gpu_calls->vmm_unreserve(*base, size);
    return false;
}

bool segment_new_device(const struct device *device, size_t size, bool coherent, struct segment *segment)
{
    size_t granularity = LEGACY_GRANULARITY;
    void *base;
    if (device->vmm && !gpu_calls->vmm_granularity(device->ordinal, &granularity))
        return false;
    size = size_round_up(size, granularity);
    if (!(device->vmm ? vmm_alloc(device, size, coherent, &base)
                      : gpu_calls->legacy_alloc(size, coherent, &base)))
        return false;
    *segment = (struct segment){.type = device->vmm ? SEGMENT_VMM : SEGMENT_LEGACY,
                                .base = base,
                                .size = size,
                                .device = device,
                                .fd = -1};
    return true;
}

bool segment_free(const struct segment *segment)
{
    if (segment->type == SEGMENT_LEGACY)
        return gpu_calls->legacy_free(segment->base);
    if (segment->type == SEGMENT_VMM)
        return (segment->released || gpu_calls->vmm_unmap(segment->base, segment->size)) &&
               gpu_calls->vmm_unreserve(segment->base, segment->size);
    if (segment->fd >= 0)
        close(segment->fd);
    return munmap(segment->base, segment->size) == 0 || cause_from_errno("munmap");
}

bool segment_release(struct segment *segment)
{
    segment->released = segment->released || gpu_calls->vmm_unmap(segment->base, segment->size);
    return segment->released;
}

bool segment_restore(struct segment *segment, bool coherent)
{
    segment->released =
        segment->released && !vmm_fill(segment->device, segment->base, segment->size, coherent);
    return !segment->released;
}

static bool export_vmm(void *base, int *fd)
{
    gpu_handle handle;
    if (!gpu_calls->vmm_retain(base, &handle))
        return false;
    bool exported = gpu_calls->vmm_export(handle, fd);
    gpu_calls->vmm_release(handle);
    return exported;
}

bool segment_export(const struct segment *segment, bool is_shared_alloc, struct segment_export *out)
{
    int fd = -1;
    struct segment_handle handle = {
        .version = SEGMENT_HANDLE_VERSION,
        .type = (uint16_t)segment->type,
        .on_device = segment->device != NULL,
        .is_shared_alloc = is_shared_alloc,
        .process = process_token(),
        .offset = segment->offset,
        .slot_size = segment->slot_size,
    };
    if (segment->device)
        memcpy(handle.uuid, segment->device->uuid, sizeof handle.uuid);
    if (segment->type == SEGMENT_FILE && (fd = fcntl(segment->fd, F_DUPFD_CLOEXEC, 0)) < 0)
        return cause_from_errno("duplicating a descriptor");
    if (segment->type == SEGMENT_VMM && !export_vmm(segment->base, &fd))
        return false;
    if (segment->type == SEGMENT_LEGACY && !gpu_calls->legacy_export(segment->base, handle.legacy))
        return false;
    *out = (struct segment_export){
        .fd = fd, .offset = segment->offset, .slot_size = segment->slot_size, .handle_size = sizeof handle};
    memcpy(out->handle, &handle, sizeof handle);
    return true;
}

bool segment_grant(const struct device *device, enum segment_type type, void *base, size_t size,
                   const struct device *owner)
{
    if (type == SEGMENT_FILE || owner == device)
        return true;
    if (type == SEGMENT_VMM)
        return gpu_calls->vmm_granted(base, device->ordinal) ||
               gpu_calls->vmm_grant(base, size, device->ordinal);
    return !owner || gpu_calls->peer_enable(owner->ordinal);
}
