/*
 * Memory that the library allocates or pins for itself. Every call makes its device current, is safe
 * during the application's captures, and works on `host` unless it says otherwise. Freeing never waits for a
 * kernel, so the caller must know that none of its own still uses the memory.
 */
#pragma once

#include "libclient/memory/segment_export.h"
#include "libclient/runtime/runtime.h"

enum shared_alloc_place {
    SHARED_ON_DEVICE, /* coherent between GPUs while kernels run */
    SHARED_ON_HOST,   /* pinned, on a GPU: for ranks that cannot map each other's device memory */
};

/* Zeroed memory that other ranks can map, such as an arena. On `host` both places are the same. */
struct shared_alloc;

ncclResult_t shared_alloc_new(struct device *device, size_t size, enum shared_alloc_place place,
                              struct shared_alloc **alloc);

/* The same, but only its first `zeroed` bytes need be zeros. */
ncclResult_t shared_alloc_new_partly_zeroed(struct device *device, size_t size, size_t zeroed,
                                            enum shared_alloc_place place, struct shared_alloc **alloc);

/* As its device addresses it. */
void *shared_alloc_address(const struct shared_alloc *alloc);

/*
 * What a peer passes to mapping_open(), as one segment with `base` at shared_alloc_address(). It is plain
 * data but for `exported.fd`, which the caller closes unless it is -1. Call it once, and once after each
 * shared_alloc_restore(): the allocation then holds no descriptor.
 */
ncclResult_t shared_alloc_export(struct shared_alloc *alloc, struct shared_segment *out);

/* What it takes of its device's memory: nothing, if that is a GPU and it is in host memory. */
size_t shared_alloc_device_bytes(const struct shared_alloc *alloc);

/* Only VMM can release its memory and keep its address. For other kinds, the next two do nothing. */
bool shared_alloc_can_release(const struct shared_alloc *alloc);

/* Where unmapping waits for running kernels, so does this. */
ncclResult_t shared_alloc_release(struct shared_alloc *alloc);

/* Leaves it as zeroed as it was at first. */
ncclResult_t shared_alloc_restore(struct shared_alloc *alloc);

/* Takes NULL. Peers' mappings stay valid, those of this process too. */
void shared_alloc_free(struct shared_alloc *alloc);

/* Zeroed device memory that no other rank sees. Not for `host`. Freeing takes NULL, and the same size. */
ncclResult_t private_alloc(struct device *device, size_t size, void **memory);
void private_free(struct device *device, void *memory, size_t size);

/* What such an allocation really takes. */
size_t private_bytes(const void *memory, size_t size);

/* Returns once the device's running kernels have ended, including the application's. */
void device_wait_for_kernels(struct device *device);

/* Lets the device's kernels reach a whole mmap()ed range, at `device_address`. On `host` that is `pages`. */
ncclResult_t pages_pin(struct device *device, void *pages, size_t size, void **device_address);

/* Takes over a range that was pinned: unpins it and munmap()s it, now or later. */
void pages_release(struct device *device, void *pages, size_t size);
