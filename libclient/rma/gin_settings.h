/* Reads NCCL_GIN_ENABLE and NCCL_GIN_TYPE. */
#pragma once

#include "ipc/settings.h"

enum { GIN_TYPE_ANY = -1, GIN_TYPE_PROXY = 2 };

/* Returns why GIN is disabled in this process, or NULL if it is enabled. */
static inline const char *gin_disabled_reason(void)
{
    long long type = setting_int(SETTING_NCCL_GIN_TYPE);

    if (!setting_int(SETTING_NCCL_GIN_ENABLE))
        return "NCCL_GIN_ENABLE is 0";
    return type == GIN_TYPE_ANY || type == GIN_TYPE_PROXY
               ? NULL
               : "NCCL_GIN_TYPE is not 2 (proxy), Ferry's only type";
}
