/* The devices, their properties, and peer access between them. */
#include <stdio.h>

#include "tests/standin/state.h"

static bool enabled[MAX_DEVICES][MAX_DEVICES];

bool device_exists(int ordinal)
{
    return ordinal >= 0 && ordinal < machine.device_count;
}

bool device_can_reach(int ordinal, int physical)
{
    return machine.peers || machine.physical[ordinal] == physical;
}

bool device_has_enabled(int ordinal, int peer)
{
    return enabled[ordinal][peer];
}

hipError_t hipInit(unsigned flags)
{
    BEGIN();
    return call_end(flags ? hipErrorInvalidValue : hipSuccess);
}

hipError_t hipRuntimeGetVersion(int *runtimeVersion)
{
    BEGIN();
    *runtimeVersion = machine.version;
    return call_end(hipSuccess);
}

hipError_t hipGetDeviceCount(int *count)
{
    BEGIN();
    *count = machine.device_count;
    return call_end(hipSuccess);
}

hipError_t hipGetDevice(int *deviceId)
{
    BEGIN();
    *deviceId = self.device;
    return call_end(hipSuccess);
}

hipError_t hipSetDevice(int deviceId)
{
    BEGIN();
    REQUIRE(device_exists(deviceId), hipErrorInvalidDevice);
    self.device = deviceId;
    return call_end(hipSuccess);
}

hipError_t hipDeviceGetName(char *name, int len, hipDevice_t device)
{
    BEGIN();
    REQUIRE(device_exists(device), hipErrorInvalidDevice);
    snprintf(name, (size_t)len, "Emulated %s", machine.arch);
    return call_end(hipSuccess);
}

hipError_t hipDeviceGetPCIBusId(char *pciBusId, int len, int device)
{
    BEGIN();
    REQUIRE(device_exists(device), hipErrorInvalidDevice);
    snprintf(pciBusId, (size_t)len, "0000:%02x:00.0", 0xe0 + machine.physical[device]);
    return call_end(hipSuccess);
}

/* Like consumer cards, the devices have no UUID. */
hipError_t hipGetDeviceProperties(hipDeviceProp_t *prop, int deviceId)
{
    BEGIN();
    REQUIRE(device_exists(deviceId), hipErrorInvalidDevice);
    *prop = (hipDeviceProp_t){.multiProcessorCount = machine.multiprocessors,
                              .warpSize = 64,
                              .maxThreadsPerBlock = BLOCK_MAX_THREADS,
                              .sharedMemPerBlock = SHARED_BYTES};
    snprintf(prop->gcnArchName, sizeof(prop->gcnArchName), "%s:sramecc+:xnack-", machine.arch);
    return call_end(hipSuccess);
}

/* Every version claims VMM, as the real ones do. */
hipError_t hipDeviceGetAttribute(int *pi, hipDeviceAttribute_t attr, int deviceId)
{
    BEGIN();
    REQUIRE(device_exists(deviceId), hipErrorInvalidDevice);
    if (attr == hipDeviceAttributeWallClockRate)
        *pi = WALL_CLOCK_KHZ;
    else if (attr == hipDeviceAttributeVirtualMemoryManagementSupported)
        *pi = 1;
    else
        standin_abort("device attribute %d is not emulated", attr);
    return call_end(hipSuccess);
}

hipError_t hipDeviceCanAccessPeer(int *canAccessPeer, int deviceId, int peerDeviceId)
{
    BEGIN();
    REQUIRE(device_exists(deviceId) && device_exists(peerDeviceId), hipErrorInvalidDevice);
    *canAccessPeer = deviceId != peerDeviceId && machine.peers;
    return call_end(hipSuccess);
}

hipError_t hipDeviceEnablePeerAccess(int peerDeviceId, unsigned flags)
{
    BEGIN();
    REQUIRE(!flags, hipErrorInvalidValue);
    REQUIRE(device_exists(peerDeviceId) && peerDeviceId != self.device && machine.peers,
            hipErrorInvalidDevice);
    REQUIRE(!enabled[self.device][peerDeviceId], hipErrorPeerAccessAlreadyEnabled);
    enabled[self.device][peerDeviceId] = true;
    return call_end(hipSuccess);
}
