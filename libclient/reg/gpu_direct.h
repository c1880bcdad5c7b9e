/* Whether and how a NIC accesses a GPU's memory, by NCCL's rules. */
#pragma once

#include "ipc/settings.h"
#include "libclient/runtime/runtime.h"

struct gpu_direct {
    bool allowed;   /* by NCCL_NET_GDR_LEVEL */
    bool over_pcie; /* the dma-buf is mapped through the GPU's PCIe link, and not its C2C link */
    bool ordered;   /* a kernel that sees a signal also sees the data before it, with no flush */
};

/* `path` is the distance between the two, or PATH_LEVEL_NONE if that is unknown. */
struct gpu_direct gpu_direct_choose(const struct device *device, enum path_level path);
