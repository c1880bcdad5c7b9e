/* ncclMemAlloc and ncclMemFree. Neither needs a daemon. */
#include "libclient/memory/heap.h"
#include "libclient/runtime/error.h"

ncclResult_t ncclMemAlloc(void **ptr, size_t size)
{
    struct device *device;
    REQUIRE_NOT_NULL("ncclMemAlloc", ptr);
    if (size == 0) {
        *ptr = NULL;
        return ncclSuccess;
    }
    TRY(runtime_current_device(&device));
    return heap_alloc(device, size, ptr);
}

ncclResult_t ncclMemFree(void *ptr)
{
    return ptr ? heap_free(ptr) : ncclSuccess;
}
