/* What the files of libclient/memory share: physical allocations, and their form between processes. */
#pragma once

#include <sys/types.h>

#include "libclient/memory/segment_export.h"
#include "libclient/runtime/calls.h"

#define SEGMENT_HANDLE_VERSION 1

/* Serials have three sources, told apart by their top bits. */
#define SERIAL_OF_BUFFER(id) ((uint64_t)(id) + 1)
#define SERIAL_OF_FILE(hash) ((uint64_t)(hash) >> 2 | 1ull << 62)
#define SERIAL_OF_OWN(count) ((uint64_t)(count) | 1ull << 63)

enum segment_type {
    SEGMENT_NONE,
    SEGMENT_FILE,   /* part of a memfd, by descriptor */
    SEGMENT_VMM,    /* by descriptor */
    SEGMENT_LEGACY, /* by IPC handle */
};

struct segment {
    enum segment_type type;
    char *base;
    size_t size;
    uint64_t serial;
    const struct device *device; /* where it is located, or NULL for host memory */
    int fd;                      /* of a file; not always the holder's to close */
    uint64_t offset;             /* in the file */
    size_t slot_size;            /* 0, or a slab's: each slot is an allocation, and is mapped by itself */
    uint64_t identity; /* of the application's own mapping on `host`, or 0: see user_memfd_unchanged() */
    bool released;     /* VMM addresses that have no memory behind them */
};

/* The handle of a segment_export, all written by the segment's owner. */
struct segment_handle {
    uint16_t version;
    uint16_t type; /* enum segment_type */
    uint16_t on_device;
    uint16_t is_shared_alloc; /* so ranks of the owner's process can keep it alive */
    uint64_t process;
    uint64_t offset;
    unsigned char uuid[DEVICE_UUID_BYTES];
    unsigned char legacy[GPU_IPC_HANDLE_BYTES];
    uint64_t slot_size;
};

_Static_assert(sizeof(struct segment_handle) == 112, "the layout of a segment's handle");

/* These fail with a cause in cause.h. The caller has made a device current, in relaxed capture mode. */

/*
 * Guards the heap, its slabs and the token. A fork waits for it, so that the child finds them whole and can
 * allocate and free. No other lock is taken under it.
 */
void heap_lock(void);
void heap_unlock(void);

/* Random, and new in a forked child. */
uint64_t process_token(void);

uint64_t serial_next(void);

/* Zeroed, sealed and mapped. The size is rounded up to pages. */
bool segment_new_file(const char *name, size_t size, struct segment *segment);

/* By VMM if the device has it. The size is rounded up, and the serial is left 0. */
bool segment_new_device(const struct device *device, size_t size, bool coherent, struct segment *segment);

/* Whether freeing or unmapping such a segment waits for running kernels. */
static inline bool segment_free_waits(enum segment_type type)
{
    return type == SEGMENT_LEGACY || (type == SEGMENT_VMM && gpu_calls->unmap_waits);
}

bool segment_free(const struct segment *segment);

/* For VMM: the first frees its memory and keeps its addresses, and the second puts new memory there. */
bool segment_release(struct segment *segment);
bool segment_restore(struct segment *segment, bool coherent);

/* Maps a physical allocation into a reserved range, for a device. Consumes the handle, even on failure. */
bool segment_map_vmm(const struct device *device, void *address, size_t size, gpu_handle handle);

bool segment_export(const struct segment *segment, bool is_shared_alloc, struct segment_export *out);

/* Lets `device` use a segment of this process on the GPU `owner`, which is NULL for host memory. */
bool segment_grant(const struct device *device, enum segment_type type, void *base, size_t size,
                   const struct device *owner);

/* In shared_alloc.c: takes a reference to an allocation of this process, until shared_alloc_free(). */
struct shared_alloc *shared_alloc_ref(const struct device *device, uint64_t serial, void **address);

/* Gives `device` access to an allocation again, after shared_alloc_restore(). */
bool shared_alloc_regrant(const struct shared_alloc *alloc, const struct device *device);

/* In slab.c: ncclMemAlloc() on `host`. The rest take any address within a slab. */
bool slab_alloc(size_t size, void **memory);
void slab_free(void *memory);
/* The descriptor stays the slab's. */
bool slab_find(const void *address, struct segment *segment);
/* Notes that other processes may map the slot, which is then never handed out again. */
void slab_mark_shared(const void *address);

/* In user_memfd.c: the application's own mapping at an address on `host`. `kind` is set even on failure. */
bool user_memfd_find(const void *address, struct segment *segment, const char **kind);
/* Whether all of [begin, end) still shows the pages of the segment that had this identity. */
bool user_memfd_unchanged(uint64_t identity, uint64_t begin, uint64_t end);

static inline size_t size_round_up(size_t size, size_t unit)
{
    return (size + unit - 1) / unit * unit;
}
