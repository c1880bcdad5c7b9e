/* Takes over the calls of libc through which ROCr reaches /dev/kfd, the render nodes and sysfs. */
#undef _FORTIFY_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/emulator/driver/driver.h"

#define ORIGINAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

/* A device's descriptor is a memfd that is known by its size, so dup() and close() need no help. */
enum { DEVICE_FILE_BYTES = 0x6b6665 };

int device_open(int device)
{
    int fd = memfd_create("emulated-device", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, DEVICE_FILE_BYTES + device) != 0)
        fatal("cannot make a device's descriptor: %s", strerror(errno));
    return fd;
}

int device_of(int fd)
{
    struct stat file;
    if (fstat(fd, &file) != 0 || file.st_nlink > 0)
        return DEVICE_NONE;
    off_t device = file.st_size - DEVICE_FILE_BYTES;
    return device >= DEVICE_KFD && device < MAX_GPUS ? (int)device : DEVICE_NONE;
}

/* What follows the prefix, or NULL. */
static const char *after(const char *prefix, const char *path)
{
    return strncmp(path, prefix, strlen(prefix)) == 0 ? path + strlen(prefix) : NULL;
}

EXPORTED int open(const char *path, int flags, ...)
{
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode = va_arg(arguments, mode_t);
    va_end(arguments);

    const char *minor = after("/dev/dri/renderD", path);
    if (minor)
        return device_open((int)strtol(minor, NULL, 10) - FIRST_RENDER_MINOR);
    if (strcmp(path, "/dev/kfd") == 0)
        return device_open(DEVICE_KFD);
    return (int)syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

EXPORTED int ioctl(int fd, unsigned long request, ...)
{
    va_list arguments;
    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);

    if (_IOC_TYPE(request) != AMDKFD_IOCTL_BASE || device_of(fd) != DEVICE_KFD)
        return (int)syscall(SYS_ioctl, fd, request, argument);
    errno = kfd_call(_IOC_NR(request), argument);
    return errno ? -1 : 0;
}

void *system_mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset)
{
    return (void *)syscall(SYS_mmap, address, size, protection, flags, fd, offset);
}

EXPORTED void *mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset)
{
    int device = flags & MAP_ANONYMOUS ? DEVICE_NONE : device_of(fd);
    if (device == DEVICE_NONE)
        return system_mmap(address, size, protection, flags, fd, offset);
    /* Doorbells and registers. Nothing reads them, since the command processor polls its queues. */
    if (device == DEVICE_KFD)
        return system_mmap(address, size, protection, (flags & MAP_FIXED) | MAP_PRIVATE | MAP_ANONYMOUS, -1,
                           0);
    return memory_mmap(address, size, protection, flags, (uint64_t)offset);
}

#define TOPOLOGY "/sys/devices/virtual/kfd/kfd/topology/"

EXPORTED FILE *fopen(const char *path, const char *mode)
{
    const char *name = after(TOPOLOGY, path);
    return name ? topology_open(name) : ORIGINAL(fopen)(path, mode);
}

/* ROCr lists one folder of the topology, to count its nodes. */
static _Thread_local struct {
    DIR *folder;
    int next;
    struct dirent entry;
} nodes;

EXPORTED DIR *opendir(const char *path)
{
    if (strcmp(path, TOPOLOGY "nodes") != 0)
        return ORIGINAL(opendir)(path);
    nodes.next = 0;
    return nodes.folder = ORIGINAL(opendir)("/");
}

EXPORTED struct dirent *readdir(DIR *folder)
{
    if (folder != nodes.folder)
        return ORIGINAL(readdir)(folder);
    if (nodes.next > settings_get()->gpus) {
        nodes.folder = NULL;
        return NULL;
    }
    snprintf(nodes.entry.d_name, sizeof nodes.entry.d_name, "%d", nodes.next++);
    return &nodes.entry;
}
