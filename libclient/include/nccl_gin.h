/*
 * The table of host calls for GIN (GPU-initiated networking): one-sided operations between a group of ranks.
 * It has the ABI of version 13 of NCCL's GIN plugins, and needs no communicator.
 */
#ifndef NCCL_GIN_H_
#define NCCL_GIN_H_

#include <stdbool.h>

#include "nccl.h"

#ifdef __cplusplus
extern "C" {
#endif

#define NCCL_GIN_HANDLE_MAXSIZE 128
#define NCCL_NET_HANDLE_MAXSIZE 128
#define NCCL_NET_MAX_DEVS_PER_NIC_V12 8

/* Where memory lies. */
#define NCCL_PTR_HOST 0x1
#define NCCL_PTR_CUDA 0x2
#define NCCL_PTR_DMABUF 0x4

#define NCCL_GIN_SIGNAL_OP_INC 0x1
#define NCCL_GIN_SIGNAL_OP_ADD 0x2
#define NCCL_NET_SIGNAL_OP_INC NCCL_GIN_SIGNAL_OP_INC
#define NCCL_NET_SIGNAL_OP_ADD NCCL_GIN_SIGNAL_OP_ADD

/* Accepted and not needed: operations are always ordered. */
#define NCCL_NET_MR_FLAG_FORCE_SO 0x1
#define NCCL_NET_MR_FLAG_SIGNAL_NEVER_RESET 0x2

typedef enum {
    NCCL_LOG_NONE,
    NCCL_LOG_VERSION,
    NCCL_LOG_WARN,
    NCCL_LOG_INFO,
    NCCL_LOG_ABORT,
    NCCL_LOG_TRACE,
} ncclDebugLogLevel;

typedef void (*ncclDebugLogger_t)(ncclDebugLogLevel level, unsigned long flags, const char *file, int line,
                                  const char *format, ...);

typedef enum {
    NCCL_NET_DEVICE_HOST,
    NCCL_NET_DEVICE_UNPACK,
    NCCL_NET_DEVICE_GIN_PROXY,
    NCCL_NET_DEVICE_GIN_GDAKI,
} ncclNetDeviceType;

typedef struct {
    ncclNetDeviceType netDeviceType;
    int netDeviceVersion;
    void *handle;
    size_t size;
    int needsProxyProgress;
} ncclNetDeviceHandle_v11_t;

typedef struct {
    int ndevs;
    int devs[NCCL_NET_MAX_DEVS_PER_NIC_V12];
} ncclNetVDeviceProps_v12_t;

typedef struct {
    char *name;
    char *pciPath;
    uint64_t guid;
    int ptrSupport; /* NCCL_PTR_* */
    int regIsGlobal;
    int forceFlush;
    int speed;
    int port;
    float latency;
    int maxComms;
    int maxRecvs;
    ncclNetDeviceType netDeviceType;
    int netDeviceVersion;
    ncclNetVDeviceProps_v12_t vProps;
    size_t maxP2pBytes;
    size_t maxCollBytes;
    int maxMultiRequestSize;
    int16_t railId;
    int16_t planeId;
} ncclNetProperties_v12_t;

/* Ferry reads only `nContexts`. */
typedef struct {
    int nSignals;
    int nCounters;
    int nContexts;
    int queueDepth;
    int trafficClass;
} ncclGinConfig_v13_t;

/* Only connect() and the two that register are collective. */
typedef struct {
    const char *name;

    ncclResult_t (*init)(void **ctx, uint64_t commId, ncclDebugLogger_t logFunction);
    ncclResult_t (*devices)(int *ndev);
    ncclResult_t (*getProperties)(int dev, ncclNetProperties_v12_t *props);

    /* Each rank fills a `handle` of NCCL_GIN_HANDLE_MAXSIZE bytes, and connects once with those of all. */
    ncclResult_t (*listen)(void *ctx, int dev, void *handle, void **listenComm);
    ncclResult_t (*connect)(void *ctx, void *handles[], int nranks, int rank, void *listenComm,
                            void **collComm);
    ncclResult_t (*createContext)(void *collComm, ncclGinConfig_v13_t *config, void **ginCtx,
                                  ncclNetDeviceHandle_v11_t **devHandle);

    /* One `mhandle` stands for the ranges that all ranks passed. */
    ncclResult_t (*regMrSym)(void *collComm, void *data, size_t size, int type, uint64_t mrFlags,
                             void **mhandle, void **ginHandle);
    ncclResult_t (*regMrSymDmaBuf)(void *collComm, void *data, size_t size, int type, uint64_t offset, int fd,
                                   uint64_t mrFlags, void **mhandle, void **ginHandle);
    ncclResult_t (*deregMrSym)(void *collComm, void *mhandle);

    ncclResult_t (*destroyContext)(void *ginCtx);
    ncclResult_t (*closeColl)(void *collComm);
    ncclResult_t (*closeListen)(void *listenComm);

    ncclResult_t (*iput)(void *ginCtx, int context, uint64_t srcOff, void *srcMhandle, size_t size,
                         uint64_t dstOff, void *dstMhandle, uint32_t rank, void **request);
    ncclResult_t (*iputSignal)(void *ginCtx, int context, uint64_t srcOff, void *srcMhandle, size_t size,
                               uint64_t dstOff, void *dstMhandle, uint32_t rank, uint64_t signalOff,
                               void *signalMhandle, uint64_t signalValue, uint32_t signalOp, void **request);
    ncclResult_t (*iget)(void *ginCtx, int context, uint64_t remoteOff, void *remoteMhandle, size_t size,
                         uint64_t localOff, void *localMhandle, uint32_t rank, void **request);
    ncclResult_t (*iflush)(void *ginCtx, int context, void *mhandle, uint32_t rank, void **request);
    ncclResult_t (*test)(void *collComm, void *request, int *done);

    ncclResult_t (*ginProgress)(void *ginCtx);
    ncclResult_t (*queryLastError)(void *ginCtx, bool *hasError);
    ncclResult_t (*finalize)(void *ctx);
} ncclGin_v13_t;

__attribute__((visibility("default"))) extern const ncclGin_v13_t ncclGinPlugin_v13;

#ifdef __cplusplus
}
#endif

#endif
