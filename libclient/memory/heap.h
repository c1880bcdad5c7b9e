/* The memory behind ncclMemAlloc(). On `host`, small allocations share a segment. */
#pragma once

#include "libclient/runtime/runtime.h"

/* Aligned to a page at least on `host`, and not zeroed. `size` is not 0. */
ncclResult_t heap_alloc(struct device *device, size_t size, void **memory);

/* Anything but a live allocation gives ncclInvalidArgument. */
ncclResult_t heap_free(void *memory);

/* Whether the range lies in one live allocation, so that only heap_free() can take its pages. */
bool heap_contains(const void *address, size_t size);

/* Sets the process's one hook, which heap_free() calls with no lock held, just before it frees the memory. */
void heap_on_free(void (*hook)(void *memory, size_t size));
