/* Lets a program choose the host back end without touching its environment. */
#include "ferry.h"
#include "libclient/runtime/error.h"
#include "libclient/runtime/runtime.h"

ncclResult_t ferryUseHost(void)
{
    TRY(runtime_open_host());
    if (runtime_is_gpu())
        return error_set(ncclInvalidUsage, "%s: this copy of the library already uses a GPU back end",
                         __func__);
    return ncclSuccess;
}
