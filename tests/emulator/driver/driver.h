/* What the files of the emulated amdkfd driver share. A handler of an ioctl returns 0 or an errno value. */
#pragma once

#include <linux/kfd_ioctl.h>
#include <stdio.h>
#include <sys/types.h>

#include "tests/emulator/emulator.h"

enum { FIRST_GPU_ID = 1000, FIRST_RENDER_MINOR = 128 };
#define GPU_MEMORY_BYTES ((uint64_t)16 << 30)

/* Calls that Debian 12's header lacks. The two for IPC exist only in AMD's own build of the driver. */
struct export_dmabuf_args {
    uint64_t handle;
    uint32_t flags, dmabuf_fd;
};

struct ipc_export_args {
    uint64_t handle;
    uint32_t share_handle[4], gpu_id, flags;
};

struct ipc_import_args {
    uint64_t handle, va_addr, mmap_offset;
    uint32_t share_handle[4], gpu_id, flags;
};

/* intercept.c: descriptors of /dev/kfd, which is DEVICE_KFD, and of each GPU's render node. */
enum { DEVICE_NONE = -2, DEVICE_KFD = -1 };
int device_open(int device);
int device_of(int fd);
void *system_mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset);

/* topology.c: opens a file below the topology's folder in sysfs. */
FILE *topology_open(const char *path);

/* kfd.c */
int kfd_call(unsigned number, void *argument);

/* memory.c */
int memory_alloc(struct kfd_ioctl_alloc_memory_of_gpu_args *args);
int memory_free(uint64_t handle);
int memory_map(struct kfd_ioctl_map_memory_to_gpu_args *args, bool mapped);
int memory_describe(struct kfd_ioctl_get_dmabuf_info_args *args);
/* `address` may be 0, for a buffer that is only exported or mapped elsewhere. */
int memory_import(int fd, uint64_t address, uint64_t *handle);
int memory_export(uint64_t handle, uint32_t *fd);
int memory_ipc_export(struct ipc_export_args *args);
int memory_ipc_import(struct ipc_import_args *args);
/* Maps a buffer at another address for one GPU, or removes that mapping. */
int memory_alias(uint64_t handle, uint64_t address, int gpu, bool mapped);
uint64_t memory_available(int gpu);
/* A buffer is mapped for the CPU through a render node, at this offset. */
uint64_t memory_mmap_offset(uint64_t handle);
/* A size of 0 maps the whole buffer. */
void *memory_mmap(void *address, size_t size, int protection, int flags, uint64_t offset);

/* events.c */
int event_create(struct kfd_ioctl_create_event_args *args);
int event_destroy(uint32_t id);
int event_set(uint32_t id, bool set);
int events_wait(struct kfd_ioctl_wait_events_args *args);

/* queues.c */
int queue_create(struct kfd_ioctl_create_queue_args *args);
int queue_update(struct kfd_ioctl_update_queue_args *args);
int queue_destroy(uint32_t id);
/* No instruction runs between these two. Take this before the lock of memory.c. */
void processor_pause(void);
void processor_resume(void);
