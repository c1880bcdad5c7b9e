/*
 * The driver's buffers, and the GPUs' page tables. A buffer is a memfd whose name holds its GPU and its
 * flags, so that any process that gets the descriptor can import it. Pinned memory is used where it lies.
 */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/emulator/driver/driver.h"
#include "tests/emulator/gpu/gpu.h"

#define FILE_NAME "emulated-memory-"
#define FLAG(name) KFD_IOC_ALLOC_MEM_FLAGS_##name
enum { MAX_BUFFERS = 1 << 16, MMAP_HANDLE_SHIFT = 36, FLAG_EXT_COHERENT = 1 << 24 };

struct buffer {
    uint64_t address, size; /* the size is 0 in a free slot */
    char *host;             /* the same for all buffers of one file, so that caches see one memory */
    int fd;                 /* or -1 */
    ino_t inode;
    int gpu;
    uint32_t flags;
    uint32_t mapped; /* a bit for each GPU */
    bool imported;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* A handle is an index, and never 0. Slots from `end` on have not been used. */
static struct buffer buffers[MAX_BUFFERS], *end = buffers + 1;

#define BUFFER_EACH(buffer) for (struct buffer * (buffer) = buffers + 1; (buffer) < end; (buffer)++)

/* HIP 6.3 pins the addresses that it reserves for VMM. What is mapped there later takes their place. */
bool memory_translate(int gpu, uint64_t address, struct span *span)
{
    const struct buffer *found = NULL;
    pthread_mutex_lock(&lock);
    BUFFER_EACH (buffer)
        if (address - buffer->address < buffer->size && buffer->mapped >> gpu & 1 &&
            (!found || buffer->imported))
            found = buffer;
    if (found) {
        bool on_gpu = found->flags & FLAG(VRAM);
        bool coherent = found->flags & (FLAG(COHERENT) | FLAG(UNCACHED) | FLAG_EXT_COHERENT);
        *span = (struct span){found->address, found->size, found->host, .cached = on_gpu && !coherent,
                              .local = on_gpu && found->gpu == gpu};
    }
    pthread_mutex_unlock(&lock);
    return found;
}

static char *file_host(ino_t inode)
{
    BUFFER_EACH (buffer)
        if (buffer->size && buffer->fd >= 0 && buffer->inode == inode)
            return buffer->host;
    return NULL;
}

/* Takes over the descriptor. */
static uint64_t buffer_add(struct buffer buffer)
{
    struct stat file;
    pthread_mutex_lock(&lock);
    if (buffer.fd >= 0 && fstat(buffer.fd, &file) == 0) {
        buffer.inode = file.st_ino;
        if (!(buffer.host = file_host(buffer.inode)))
            buffer.host = system_mmap(NULL, buffer.size, PROT_READ | PROT_WRITE, MAP_SHARED, buffer.fd, 0);
    }
    struct buffer *slot = buffers + 1;
    while (slot < end && slot->size)
        slot++;
    if (buffer.host == MAP_FAILED || slot == buffers + MAX_BUFFERS)
        fatal("cannot add a buffer of %lu bytes", buffer.size);
    end += slot == end;
    *slot = buffer;
    pthread_mutex_unlock(&lock);
    return (uint64_t)(slot - buffers);
}

int memory_alloc(struct kfd_ioctl_alloc_memory_of_gpu_args *args)
{
    struct buffer buffer = {args->va_addr, args->size, .fd = -1, .gpu = (int)args->gpu_id - FIRST_GPU_ID,
                            .flags = args->flags};

    if (args->flags & (FLAG(VRAM) | FLAG(GTT))) {
        char name[64];
        snprintf(name, sizeof name, FILE_NAME "%d-%x", buffer.gpu, buffer.flags);
        if (args->size > memory_available(buffer.gpu) || (buffer.fd = memfd_create(name, MFD_CLOEXEC)) < 0)
            return ENOMEM;
        if (ftruncate(buffer.fd, (off_t)args->size) != 0)
            fatal("cannot size a buffer: %s", strerror(errno));
    } else {
        buffer.host = (char *)(args->flags & FLAG(USERPTR) ? args->mmap_offset : args->va_addr);
    }
    args->handle = buffer_add(buffer);
    args->mmap_offset = memory_mmap_offset(args->handle);
    return 0;
}

int memory_free(uint64_t handle)
{
    processor_pause();
    pthread_mutex_lock(&lock);
    struct buffer buffer = buffers[handle];
    buffers[handle] = (struct buffer){0};
    bool last = buffer.fd >= 0 && !file_host(buffer.inode);
    pthread_mutex_unlock(&lock);
    translations_forget();
    if (last) {
        caches_forget(buffer.host, buffer.size);
        munmap(buffer.host, buffer.size);
    }
    if (buffer.fd >= 0)
        close(buffer.fd);
    processor_resume();
    return 0;
}

/* Returns the GPUs that map it now. */
static uint32_t buffer_map(uint64_t handle, int gpu, bool mapped)
{
    pthread_mutex_lock(&lock);
    uint32_t gpus = (buffers[handle].mapped & ~(1u << gpu)) | (uint32_t)mapped << gpu;
    buffers[handle].mapped = gpus;
    pthread_mutex_unlock(&lock);
    translations_forget();
    return gpus;
}

static bool buffer_in_reach(uint64_t handle, int gpu)
{
    return !(buffers[handle].flags & FLAG(VRAM)) || buffers[handle].gpu == gpu ||
           gpus_are_linked(buffers[handle].gpu, gpu);
}

int memory_map(struct kfd_ioctl_map_memory_to_gpu_args *args, bool mapped)
{
    const uint32_t *ids = (const uint32_t *)args->device_ids_array_ptr;

    for (; args->n_success < args->n_devices; args->n_success++) {
        int gpu = (int)ids[args->n_success] - FIRST_GPU_ID;
        if (mapped && !buffer_in_reach(args->handle, gpu))
            return EINVAL;
        buffer_map(args->handle, gpu, mapped);
    }
    return 0;
}

int memory_alias(uint64_t handle, uint64_t address, int gpu, bool mapped)
{
    uint64_t alias = 0;
    pthread_mutex_lock(&lock);
    BUFFER_EACH (buffer)
        if (buffer->imported && buffer->address == address)
            alias = (uint64_t)(buffer - buffers);
    pthread_mutex_unlock(&lock);

    if (!buffer_in_reach(handle, gpu) ||
        (!alias && (!mapped || memory_import(buffers[handle].fd, address, &alias) != 0)))
        return EINVAL;
    return buffer_map(alias, gpu, mapped) ? 0 : memory_free(alias);
}

static bool file_describe(int fd, struct buffer *buffer)
{
    static const char prefix[] = "/memfd:" FILE_NAME;
    char link[32], name[128] = "", *rest;
    struct stat file;

    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, name, sizeof name - 1) < 0 || strncmp(name, prefix, strlen(prefix)) != 0 ||
        fstat(fd, &file) != 0)
        return false;
    *buffer = (struct buffer){.size = (uint64_t)file.st_size, .inode = file.st_ino, .imported = true};
    buffer->gpu = (int)strtol(name + strlen(prefix), &rest, 10);
    buffer->flags = (uint32_t)strtoul(rest + 1, NULL, 16);
    return true;
}

int memory_describe(struct kfd_ioctl_get_dmabuf_info_args *args)
{
    struct buffer buffer;
    if (!file_describe((int)args->dmabuf_fd, &buffer))
        return EINVAL;
    args->size = buffer.size;
    args->gpu_id = (uint32_t)(FIRST_GPU_ID + buffer.gpu);
    args->flags = buffer.flags;
    args->metadata_size = 0;
    return 0;
}

int memory_import(int fd, uint64_t address, uint64_t *handle)
{
    struct buffer buffer;
    if (!file_describe(fd, &buffer) || (buffer.fd = fcntl(fd, F_DUPFD_CLOEXEC, 0)) < 0)
        return EINVAL;
    buffer.address = address;
    *handle = buffer_add(buffer);
    return 0;
}

int memory_export(uint64_t handle, uint32_t *fd)
{
    int copy = fcntl(buffers[handle].fd, F_DUPFD_CLOEXEC, 0);
    *fd = (uint32_t)copy;
    return copy < 0 ? EPERM : 0;
}

/* The importer opens the owner's descriptor in /proc, whose pids need not be those of the owner's namespace.
 */
enum { SHARE_PID, SHARE_FD, SHARE_INODE, SHARE_FLAGS };

int memory_ipc_export(struct ipc_export_args *args)
{
    const struct buffer *buffer = &buffers[args->handle];
    char pid[16] = "";

    if (buffer->fd < 0 || readlink("/proc/self", pid, sizeof pid - 1) < 0)
        return EPERM;
    args->share_handle[SHARE_PID] = (uint32_t)strtoul(pid, NULL, 10);
    args->share_handle[SHARE_FD] = (uint32_t)buffer->fd;
    args->share_handle[SHARE_INODE] = (uint32_t)buffer->inode;
    args->share_handle[SHARE_FLAGS] = args->flags;
    return 0;
}

int memory_ipc_import(struct ipc_import_args *args)
{
    char path[64];
    struct buffer buffer;

    snprintf(path, sizeof path, "/proc/%u/fd/%u", args->share_handle[SHARE_PID],
             args->share_handle[SHARE_FD]);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return EINVAL;
    bool same = file_describe(fd, &buffer) && (uint32_t)buffer.inode == args->share_handle[SHARE_INODE];
    int error = same ? memory_import(fd, args->va_addr, &args->handle) : EINVAL;
    close(fd);
    args->mmap_offset = memory_mmap_offset(args->handle);
    args->flags = args->share_handle[SHARE_FLAGS];
    return error;
}

/* Other processes' buffers do not count. */
uint64_t memory_available(int gpu)
{
    uint64_t available = GPU_MEMORY_BYTES;
    pthread_mutex_lock(&lock);
    BUFFER_EACH (buffer)
        if (buffer->gpu == gpu && buffer->flags & FLAG(VRAM) && !buffer->imported)
            available -= buffer->size;
    pthread_mutex_unlock(&lock);
    return available;
}

uint64_t memory_mmap_offset(uint64_t handle)
{
    return handle << MMAP_HANDLE_SHIFT;
}

void *memory_mmap(void *address, size_t size, int protection, int flags, uint64_t offset)
{
    uint64_t handle = offset >> MMAP_HANDLE_SHIFT;
    return system_mmap(address, size ? size : buffers[handle].size, protection, flags, buffers[handle].fd,
                       (off_t)(offset - memory_mmap_offset(handle)));
}
