/* Checks the buffers that calls are given. */
#pragma once

#include "libclient/runtime/error.h"
#include "libclient/runtime/runtime.h"

static inline ncclResult_t buffer_check(const char *call, const void *buffer, const char *name)
{
    if (!buffer)
        return error_set(ncclInvalidArgument, "%s: %s is NULL", call, name);
    if (runtime_cannot_reach(buffer))
        return error_set(
            ncclInvalidArgument,
            "%s: %s %p is not host memory, and Ferry runs on its host back end; for device memory, "
            "set FERRY_BACKEND to hip or cuda",
            call, name, buffer);
    return ncclSuccess;
}
