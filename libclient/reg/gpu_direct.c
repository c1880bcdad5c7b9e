/* Applies the settings of GPUDirect RDMA to a GPU and its NIC. */
#include "libclient/reg/gpu_direct.h"

/*
 * With a C2C link, a NIC on the GPU's own CPU reaches it through that link. A nearer NIC writes over PCIe,
 * which does not order the data with a signal that the GPU reads over C2C.
 */
struct gpu_direct gpu_direct_choose(const struct device *device, enum path_level path)
{
    long long level = setting_int(SETTING_NCCL_NET_GDR_LEVEL);
    if (level == PATH_LEVEL_P2C)
        level = device->has_c2c ? PATH_LEVEL_PHB : PATH_LEVEL_PXB;
    return (struct gpu_direct){
        .allowed = level != PATH_LEVEL_NONE && path <= level,
        .over_pcie = device->has_c2c && path != PATH_LEVEL_NONE && path != PATH_LEVEL_PHB,
        .ordered = device->orders_rdma && !(device->has_c2c && path <= PATH_LEVEL_PXB) &&
                   !setting_int(SETTING_NCCL_NET_FORCE_FLUSH),
    };
}
