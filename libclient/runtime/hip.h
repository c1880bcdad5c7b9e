/* The HIP functions and helpers that hip.c and hip_capture.c share. */
#pragma once

#include <hip/hip_runtime_api.h>

#include "libclient/runtime/calls.h"
#include "libclient/runtime/library.h"

/* From hip_ext.h, which only C++ can include. The grid is counted in threads. */
hipError_t hipExtModuleLaunchKernel(hipFunction_t function, uint32_t grid_x, uint32_t grid_y, uint32_t grid_z,
                                    uint32_t block_x, uint32_t block_y, uint32_t block_z, size_t shared_bytes,
                                    hipStream_t stream, void **parameters, void **extra, hipEvent_t start,
                                    hipEvent_t stop, uint32_t flags);

/* clang-format off */
#define HIP_FUNCTIONS(X) \
    X(hipInit) X(hipRuntimeGetVersion) X(hipGetErrorName) X(hipGetErrorString) X(hipGetLastError) \
    X(hipPeekAtLastError) X(hipGetDeviceCount) X(hipGetDeviceProperties) X(hipDeviceGetAttribute) \
    X(hipDeviceGetPCIBusId) X(hipGetDevice) X(hipSetDevice) X(hipDeviceCanAccessPeer) \
    X(hipDeviceEnablePeerAccess) X(hipThreadExchangeStreamCaptureMode) X(hipModuleLoadData) \
    X(hipModuleGetFunction) X(hipFuncGetAttribute) \
    X(hipExtModuleLaunchKernel) X(hipStreamCreateWithPriority) X(hipStreamDestroy) X(hipStreamSynchronize) \
    X(hipStreamWaitEvent) X(hipStreamGetCaptureInfo_v2) X(hipStreamUpdateCaptureDependencies) \
    X(hipMemsetD8Async) X(hipMemcpyAsync) X(hipEventCreateWithFlags) X(hipEventDestroy) X(hipEventQuery) \
    X(hipEventRecord) X(hipGraphAddEventRecordNode) X(hipGraphAddEventWaitNode) X(hipUserObjectCreate) \
    X(hipUserObjectRelease) X(hipGraphRetainUserObject) X(hipExtMallocWithFlags) X(hipFree) \
    X(hipIpcGetMemHandle) X(hipIpcOpenMemHandle) X(hipIpcCloseMemHandle) X(hipHostRegister) \
    X(hipHostUnregister) X(hipHostGetDevicePointer) X(hipMemGetAllocationGranularity) X(hipMemCreate) \
    X(hipMemRetainAllocationHandle) X(hipMemRelease) X(hipMemExportToShareableHandle) \
    X(hipMemImportFromShareableHandle) X(hipMemAddressReserve) X(hipMemAddressFree) X(hipMemMap) X(hipMemUnmap) \
    X(hipMemSetAccess) X(hipMemGetAccess) X(hipMemGetAllocationPropertiesFromHandle) X(hipPointerGetAttribute) \
    X(hipPointerGetAttributes) X(hipMemGetAddressRange) X(hipGraphAddDependencies) \
    X(hipGraphAddEmptyNode) X(hipGraphDestroyNode) X(hipGraphNodeGetType) \
    X(hipGraphNodeGetDependencies) X(hipGraphKernelNodeGetParams) X(hipGraphKernelNodeSetParams)
/* clang-format on */

extern struct hip_api {
    HIP_FUNCTIONS(LIBRARY_FIELD)
} hip_api;

/* Saves a failure's cause (cause.h), and clears it from hipGetLastError(). */
bool hip_settle(const char *call, hipError_t code);

#define CALL(name, ...) hip_settle(#name, hip_api.name(__VA_ARGS__))

/* In hip_capture.c, for the entries of the table with these names. */
bool hip_stream_follow(void *stream, void *leader, void *event);
bool hip_capture_query(void *stream, struct gpu_capture *capture, bool *invalidated);
bool hip_capture_wait(struct gpu_graph_order *order, void *stream);
bool hip_capture_record(struct gpu_graph_order *order, void *stream);
