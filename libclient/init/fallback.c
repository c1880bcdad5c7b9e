/* Warns when data between nodes takes a slower path. A node that has no RDMA NIC gives no warning. */
#include "libclient/init/fallback.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>

#include "ipc/log.h"
#include "ipc/settings.h"
#include "libclient/reg/gpu_direct.h"
#include "libclient/runtime/error.h"
#include "libclient/runtime/runtime.h"

static ncclResult_t tcp_explain(const struct ncclComm *comm)
{
    static atomic_bool warned;
    int lack;
    const char *remark = network_probe_reason(comm->member, &lack);
    const char *reason =
        lack ? remark
             : "another rank can use no RDMA NIC: run `ferryctl nics` on each node, and give all "
               "ranks the same NCCL_NET, FI_PROVIDER and NCCL_IB_ settings";
    bool required = setting_int(SETTING_FERRY_REQUIRE) & REQUIRE_RDMA;

    if (*comm->config.network)
        return required ? error_set(ncclInvalidUsage, "FERRY_REQUIRE asks for rdma, but %s is %s",
                                    comm->config.network_source, comm->config.network)
                        : ncclSuccess;
    if (required)
        return error_set(ncclSystemError, "FERRY_REQUIRE asks for rdma, but %s", reason);
    if (lack != ENODEV && !atomic_exchange(&warned, true))
        log_always("data between nodes goes over TCP, because %s.", reason);
    return ncclSuccess;
}

/* Returns why GPU data must pass through host memory, as text that can follow the NIC's name, or NULL. */
static const char *staging_reason(const struct device *device, const struct network_info *info)
{
    if (!info->rdma)
        return "carries TCP";
    if (!info->reaches_gpu)
        return info->transport < TRANSPORT_COUNT ? transport_infos[info->transport].no_dmabufs
                                                 : "takes no dma-bufs";
    if (!setting_int(SETTING_NCCL_DMABUF_ENABLE))
        return "needs dma-bufs, and NCCL_DMABUF_ENABLE is off: unset it, since Ferry cannot use peermem";
    if (gpu_direct_choose(device, info->gpu_path).allowed)
        return NULL;
    return info->gpu_path == PATH_LEVEL_ANY ? "is too far from the GPU: NCCL_NET_GDR_LEVEL=SYS would allow it"
           : info->gpu_path == PATH_LEVEL_PHB
               ? "is too far from the GPU: NCCL_NET_GDR_LEVEL=PHB would allow it"
               : "is too far from the GPU: NCCL_NET_GDR_LEVEL=PXB would allow it";
}

ncclResult_t fallback_check(const struct ncclComm *comm, struct network_info *info)
{
    static atomic_bool warned;
    bool required = setting_int(SETTING_FERRY_REQUIRE) & REQUIRE_GDR;

    if (info->between_nodes && !info->rdma)
        TRY(tcp_explain(comm));
    if (!comm->device->is_gpu)
        return ncclSuccess;
    if (setting_int(SETTING_NCCL_NET_GDR_LEVEL) == PATH_LEVEL_NONE) {
        info->reaches_gpu = false;
        return required ? error_set(ncclInvalidUsage,
                                    "FERRY_REQUIRE asks for gdr, but NCCL_NET_GDR_LEVEL forbids it")
                        : ncclSuccess;
    }
    const char *reason = staging_reason(comm->device, info);
    info->reaches_gpu = !reason;
    if (reason && required)
        return error_set(ncclSystemError, "FERRY_REQUIRE asks for gdr, but %s %s", info->nic, reason);
    if (reason && info->rdma && !atomic_exchange(&warned, true))
        log_always("data between nodes goes through host memory, because %s %s.", info->nic, reason);
    return ncclSuccess;
}

ncclResult_t fallback_check_dmabuf(void)
{
    static atomic_bool warned;
    char reason[ERROR_BYTES];

    snprintf(reason, sizeof reason, "%s", error_text());
    if (setting_int(SETTING_FERRY_REQUIRE) & REQUIRE_GDR)
        return error_set(ncclSystemError, "FERRY_REQUIRE asks for gdr, but: %s", reason);
    if (!atomic_exchange(&warned, true))
        log_always("data between nodes goes through host memory: %s. For full speed, use a GPU driver that "
                   "exports dma-bufs.",
                   reason);
    return ncclSuccess;
}
