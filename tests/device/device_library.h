/* The few functions of ROCm's device library that HIP's headers call, for a build without ROCm. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define DEVICE_LIBRARY extern "C" __attribute__((device, always_inline, used)) inline
#define BY_AXIS(builtin) (axis == 0 ? builtin##_x() : axis == 1 ? builtin##_y() : builtin##_z())

DEVICE_LIBRARY size_t __ockl_get_local_id(uint32_t axis)
{
    return BY_AXIS(__builtin_amdgcn_workitem_id);
}

DEVICE_LIBRARY size_t __ockl_get_group_id(uint32_t axis)
{
    return BY_AXIS(__builtin_amdgcn_workgroup_id);
}

DEVICE_LIBRARY size_t __ockl_get_local_size(uint32_t axis)
{
    return BY_AXIS(__builtin_amdgcn_workgroup_size);
}

DEVICE_LIBRARY size_t __ockl_get_num_groups(uint32_t axis)
{
    return BY_AXIS(__builtin_amdgcn_grid_size) / __ockl_get_local_size(axis);
}

DEVICE_LIBRARY unsigned long long __ockl_steadyctr_u64()
{
    return __builtin_readsteadycounter();
}
