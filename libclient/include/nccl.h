/* Ferry's public interface: the ABI of NCCL 2.32.7, with RCCL's additional collectives. */
#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

/* Streams have the type of the toolkit in use. Programs count on this header to bring that toolkit's own
 * headers in, so it does where they exist. Ferry itself is built with FERRY_BUILD and needs none. */
#if !defined(FERRY_BUILD) && (defined(__HIP_PLATFORM_AMD__) || defined(__HIP__))
#define FERRY_HIP_STREAMS 1
#if __has_include(<hip/hip_runtime.h>)
#include <hip/hip_runtime.h>
#endif
#if defined(__cplusplus) && __has_include(<hip/hip_fp16.h>)
#include <hip/hip_fp16.h>
#endif
typedef struct ihipStream_t *hipStream_t;
typedef struct ihipEvent_t *hipEvent_t;
#define FERRY_STREAM hipStream_t
#define FERRY_EVENT hipEvent_t
#else
#if !defined(FERRY_BUILD) && __has_include(<cuda_runtime.h>)
#include <cuda_runtime.h>
#ifdef __cplusplus
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#if CUDART_VERSION >= 11080
#include <cuda_fp8.h>
#endif
#endif
#endif
typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;
#define FERRY_STREAM cudaStream_t
#define FERRY_EVENT cudaEvent_t
#endif

/* The level of NCCL's API that Ferry offers, not Ferry's own version. */
#define NCCL_MAJOR 2
#define NCCL_MINOR 32
#define NCCL_PATCH 7
#define NCCL_SUFFIX ""
#define NCCL_VERSION_CODE 23207
#define NCCL_VERSION(major, minor, patch)                                                                    \
    ((major) * ((major) <= 2 && (minor) <= 8 ? 1000 : 10000) + (minor) * 100 + (patch))

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Handles and enumerations ---- */

typedef struct ncclComm *ncclComm_t;
typedef struct ncclWindow_vidmem *ncclWindow_t;
typedef struct ncclParamHandle *ncclParamHandle_t;
#define NCCL_COMM_NULL NULL

/* Names a communicator that is about to be formed. Copy it to the other ranks as plain bytes. */
#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
    char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

typedef enum {
    ncclSuccess = 0,
    ncclUnhandledCudaError = 1, /* the GPU runtime, HIP or CUDA, failed */
    ncclSystemError = 2,
    ncclInternalError = 3,
    ncclInvalidArgument = 4,
    ncclInvalidUsage = 5,
    ncclRemoteError = 6, /* another rank, or the way to it, is gone */
    ncclInProgress = 7,  /* poll ncclCommGetAsyncError() */
    ncclTimeout = 8,
    ncclNumResults = 9,
} ncclResult_t;

typedef enum {
    ncclInt8 = 0,
    ncclUint8 = 1,
    ncclInt32 = 2,
    ncclUint32 = 3,
    ncclInt64 = 4,
    ncclUint64 = 5,
    ncclFloat16 = 6,
    ncclFloat32 = 7,
    ncclFloat64 = 8,
    ncclBfloat16 = 9,
    ncclFloat8e4m3 = 10,
    ncclFloat8e5m2 = 11,
    ncclNumTypes = 12,
    ncclChar = ncclInt8,
    ncclInt = ncclInt32,
    ncclHalf = ncclFloat16,
    ncclFloat = ncclFloat32,
    ncclDouble = ncclFloat64,
} ncclDataType_t;

/* Values from ncclNumOps to ncclMaxRedOp come from ncclRedOpCreatePreMulSum(). */
typedef enum { ncclNumOps_dummy = 5 } ncclRedOp_dummy_t;
typedef enum {
    ncclSum = 0,
    ncclProd = 1,
    ncclMax = 2,
    ncclMin = 3,
    ncclAvg = 4,
    ncclNumOps = 5,
    ncclMaxRedOp = 0x7fffffff,
} ncclRedOp_t;

typedef enum {
    ncclScalarDevice = 0,        /* read from device memory each time a collective runs */
    ncclScalarHostImmediate = 1, /* read from host memory once, when the operator is made */
} ncclScalarResidence_t;

/* Bytes of GPU memory that a communicator holds. */
typedef enum {
    ncclStatGpuMemSuspend = 0,   /* what ncclCommSuspend() can release */
    ncclStatGpuMemSuspended = 1, /* 1 while it is released, else 0 */
    ncclStatGpuMemPersist = 2,   /* what it cannot release */
    ncclStatGpuMemTotal = 3,
} ncclCommMemStat_t;

/* ---- Flags ---- */

#define NCCL_SPLIT_NOCOLOR (-1)

#define NCCL_SHRINK_DEFAULT 0x00
#define NCCL_SHRINK_ABORT 0x01
#define NCCL_REVOKE_DEFAULT 0x00
#define NCCL_SUSPEND_MEM 0x01

#define NCCL_WIN_DEFAULT 0x00
#define NCCL_WIN_COLL_SYMMETRIC 0x01
#define NCCL_WIN_STRICT_ORDERING 0x02
#define NCCL_WIN_GIN_ONLY 0x04
#define NCCL_WIN_CFT_COUNTED 0x08 /* refused */
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096

#define NCCL_CTA_POLICY_DEFAULT 0x00
#define NCCL_CTA_POLICY_EFFICIENCY 0x01
#define NCCL_CTA_POLICY_ZERO 0x02

/* ---- Structures ---- */

#define NCCL_API_MAGIC 0xcafebeef
#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_UNDEF_FLOAT (-1.0f)

/* For `hostCftMode`. Ferry has no Compute Fabric Transport, and so refuses ncclHostCftEnable. */
typedef enum {
    ncclHostCftDefault = NCCL_CONFIG_UNDEF_INT,
    ncclHostCftEnable = 1,
    ncclHostCftDisable = 2,
    ncclHostCftFallback = 3,
} ncclHostCftMode_t;

/* For `nvlsHostMode`. Ferry never uses NVLink SHARP. */
typedef enum {
    ncclNvlsHostModeDefault = NCCL_CONFIG_UNDEF_INT,
    ncclNvlsHostModeEnable = 0,
    ncclNvlsHostModeDisableTransport = 1,
    ncclNvlsHostModeDisableSymmetricMultimem = 2,
    ncclNvlsHostModeDisable = INT_MAX,
} ncclNvlsHostMode_t;

/* Options of one communicator. Start from NCCL_CONFIG_INITIALIZER and leave the first three fields alone. */
typedef struct ncclConfig_v23100 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    int blocking;
    int cgaClusterSize;
    int minCTAs;
    int maxCTAs;
    const char *netName;
    int splitShare;
    int trafficClass;
    const char *commName;
    int collnetEnable;
    int CTAPolicy;
    int shrinkShare;
    int nvlsCTAs;
    int nChannelsPerNetPeer;
    int nvlinkCentricSched;
    int graphUsageMode;
    int numRmaCtx;
    int maxP2pPeers;
    int graphStreamOrdering;
    int launchOrderImplicit;
    int numRmaSig;
    int rmaEagerInit;
    int hostCftMode;
    int nvlsHostMode;
} ncclConfig_t;

/* clang-format off */
#define NCCL_CONFIG_INITIALIZER                                                                              \
    {sizeof(ncclConfig_t),  NCCL_API_MAGIC,        NCCL_VERSION_CODE,                                        \
     NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT,             \
     NCCL_CONFIG_UNDEF_PTR, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_PTR,             \
     NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT,             \
     NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT,             \
     NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT,             \
     NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT}
/* clang-format on */

/* A list of vendors' options. Ferry defines none, and reads none. */
typedef struct ncclConfigExt {
    struct ncclConfigExt *next;
    struct {
        int vendorId;
        int optionId;
    } key;
    union {
        int i;
        const char *s;
        void *raw;
    } val;
} ncclConfigExt_t;

/* Options of one collective, equal on all ranks but for the event. Start from NCCL_COLLCONFIG_INITIALIZER. */
typedef struct ncclCollConfig_v23200 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    ncclConfigExt_t *ext;
    int minCTAs;
    int maxCTAs;
    int nvlsCTAs;
    int cgaClusterSize;
    const char *algSelection;
    int forceAlgSelection;
    int CTAPolicy;
    uint64_t userProfilerTag;
    FERRY_EVENT launchCompletionEvent; /* recorded on the call's stream, before its kernel */
} ncclCollConfig_t;

/* clang-format off */
#define NCCL_COLLCONFIG_INITIALIZER                                                                          \
    {sizeof(ncclCollConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, NCCL_CONFIG_UNDEF_PTR,                     \
     NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT,             \
     NCCL_CONFIG_UNDEF_PTR, 1, NCCL_CONFIG_UNDEF_INT, 0, NCCL_CONFIG_UNDEF_PTR}
/* clang-format on */

typedef enum {
    NCCL_ENCRYPTION_MODE_NONE = 0,
    NCCL_ENCRYPTION_MODE_PSK = 1, /* refused */
} ncclEncryptionMode_t;

typedef struct ncclEncryptionConfig_v23200 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    int mode;
    const char *psk;
} ncclEncryptionConfig_t;

#define NCCL_ENCRYPTION_CONFIG_INITIALIZER                                                                   \
    {sizeof(ncclEncryptionConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, NCCL_ENCRYPTION_MODE_NONE,           \
     NCCL_CONFIG_UNDEF_PTR}

/* The answer of ncclGroupSimulateEnd(). Start from NCCL_SIM_INFO_INITIALIZER. */
typedef struct ncclSimInfo_v22200 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    float estimatedTime;
} ncclSimInfo_t;

#define NCCL_SIM_INFO_INITIALIZER {sizeof(ncclSimInfo_t), 0x74685283, NCCL_VERSION_CODE, NCCL_UNDEF_FLOAT}

/* One condition of ncclWaitSignal(): `opCnt` more signals from `peer`. */
typedef struct {
    int opCnt;
    int peer;
    int sigIdx;
    int ctx;
} ncclWaitSignalDesc_t;

#pragma GCC visibility push(default)

/* ---- The library ---- */

/* Gives NCCL_VERSION_CODE as the library was built. */
ncclResult_t ncclGetVersion(int *version);

/* A fixed phrase for a result. */
const char *ncclGetErrorString(ncclResult_t result);

/* The cause of the latest failure anywhere in the process, or "". `comm` is unused and may be NULL. */
const char *ncclGetLastError(ncclComm_t comm);

/* Reads NCCL_DEBUG, NCCL_DEBUG_SUBSYS and NCCL_DEBUG_FILE again. */
void ncclResetDebugInit(void);

/* Ferry does not encrypt its traffic, so only NCCL_ENCRYPTION_MODE_NONE succeeds. */
ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t *config);

/* Memory on the current device that other ranks can map. */
ncclResult_t ncclMemAlloc(void **ptr, size_t size);
ncclResult_t ncclMemFree(void *ptr);

/* ---- Making and ending communicators ---- */

/* One rank calls this and hands the id to the rest. */
ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId);

/* Joins as `rank` of `nranks`, on the current device, and waits for all to join. A thread that drives several
 * ranks makes their calls in one group. `config` may be NULL. */
ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank);
ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config);

/* The same with `nId` ids, which every rank passes in the same order. */
ncclResult_t ncclCommInitRankScalable(ncclComm_t *newcomm, int nranks, int myrank, int nId,
                                      ncclUniqueId *commIds, ncclConfig_t *config);

/* Makes all `ndev` ranks in this process: comm[i] on devlist[i], or on device i if `devlist` is NULL. */
ncclResult_t ncclCommInitAll(ncclComm_t *comm, int ndev, const int *devlist);

/* Collective. Ranks of one `color` form a communicator, ordered by `key` and then by their old rank.
 * NCCL_SPLIT_NOCOLOR gives NULL. A NULL `config` takes the parent's. */
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *newcomm, ncclConfig_t *config);

/* The ranks that are not listed call this, and get a communicator without those that are. */
ncclResult_t ncclCommShrink(ncclComm_t comm, int *excludeRanksList, int excludeRanksCount,
                            ncclComm_t *newcomm, ncclConfig_t *config, int shrinkFlags);

/* One member makes an id for the newcomers. Members then grow with their `comm` and a `rank` of -1, and
 * newcomers with a NULL `comm`, the id and their rank. */
ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *uniqueId);
ncclResult_t ncclCommGrow(ncclComm_t comm, int nRanks, const ncclUniqueId *uniqueId, int rank,
                          ncclComm_t *newcomm, ncclConfig_t *config);

/* Lets enqueued work finish. After it, only ncclCommDestroy() is left to call. */
ncclResult_t ncclCommFinalize(ncclComm_t comm);

/* Frees this rank's resources, after its enqueued work. */
ncclResult_t ncclCommDestroy(ncclComm_t comm);

/* Ends this rank's work where it stands, and frees its resources. */
ncclResult_t ncclCommAbort(ncclComm_t comm);

/* Ends this rank's work, but keeps the communicator to be split, shrunk or destroyed. */
ncclResult_t ncclCommRevoke(ncclComm_t comm, int revokeFlags);

/* Collective. They give the communicator's staging memory up, and take it back. It runs nothing between. */
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags);
ncclResult_t ncclCommResume(ncclComm_t comm);

/* ---- Queries ---- */

ncclResult_t ncclCommCount(ncclComm_t comm, int *count);
ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank);
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device);
ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t *value);

/* How the work that calls have left running stands: ncclSuccess, ncclInProgress or its error. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError);

/* ---- Registered buffers and windows ---- */

/* Local. Lets operations use the range in place, without staging it. */
ncclResult_t ncclCommRegister(ncclComm_t comm, void *buff, size_t size, void **handle);
ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle);

/* Collective. Each rank contributes a range that its peers can address by offset. */
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buff, size_t size, ncclWindow_t *win,
                                    int winFlags);
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win);

/* The `buff` that this rank registered the window with. */
ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t win, void **outUserPtr);

/* ---- Operators ---- */

/* A sum in which this rank's input is first multiplied by *scalar. It serves one type on one communicator. */
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t datatype,
                                      ncclScalarResidence_t residence, ncclComm_t comm);
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);

/* ---- Collectives ----
 * Every rank makes the same calls in the same order. Counts are in elements. On a GPU a call returns once it
 * is enqueued on `stream`; on the host back end it ignores `stream` and returns with the result in place. */

/* Every rank gets the reduction of all inputs. In place when the two pointers are equal. */
ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                           ncclRedOp_t op, ncclComm_t comm, FERRY_STREAM stream);

/* As ncclAllReduce(), adding this rank's `count` elements at `acc` to its result. From RCCL. */
ncclResult_t ncclAllReduceWithBias(const void *sendbuff, void *recvbuff, size_t count,
                                   ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                                   FERRY_STREAM stream, const void *acc);

/* Only `root` gets the reduction. In place when the two pointers are equal. */
ncclResult_t ncclReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, FERRY_STREAM stream);

/* Rank r gets block r of the reduction. In place when `recvbuff` is block r of `sendbuff`. */
ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm, FERRY_STREAM stream);

/* Rank r's input becomes block r of every output. In place when `sendbuff` is that block. */
ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, FERRY_STREAM stream);

/* Every rank gets the input of `root`. ncclBcast() is the form that is always in place. */
ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                           int root, ncclComm_t comm, FERRY_STREAM stream);
ncclResult_t ncclBcast(void *buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
                       FERRY_STREAM stream);

/* Rank r's input becomes block r of the output of `root`. In place when the root's input is its own block. */
ncclResult_t ncclGather(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, int root,
                        ncclComm_t comm, FERRY_STREAM stream);

/* Rank r gets block r of the input of `root`. In place when the root's output is its own block. */
ncclResult_t ncclScatter(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                         int root, ncclComm_t comm, FERRY_STREAM stream);

/* Block j of rank i's input becomes block i of rank j's output. The second spelling is RCCL's. */
ncclResult_t ncclAlltoAll(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                          ncclComm_t comm, FERRY_STREAM stream);
ncclResult_t ncclAllToAll(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                          ncclComm_t comm, FERRY_STREAM stream);

/* The same with a count and a displacement, in elements, for each peer. Both spellings are RCCL's. */
ncclResult_t ncclAlltoAllv(const void *sendbuff, const size_t sendcounts[], const size_t sdispls[],
                           void *recvbuff, const size_t recvcounts[], const size_t rdispls[],
                           ncclDataType_t datatype, ncclComm_t comm, FERRY_STREAM stream);
ncclResult_t ncclAllToAllv(const void *sendbuff, const size_t sendcounts[], const size_t sdispls[],
                           void *recvbuff, const size_t recvcounts[], const size_t rdispls[],
                           ncclDataType_t datatype, ncclComm_t comm, FERRY_STREAM stream);

/* Eight of the above, with options for this call alone. `config` may be NULL. */
ncclResult_t ncclAllReduceConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                                 ncclRedOp_t op, ncclComm_t comm, FERRY_STREAM stream,
                                 const ncclCollConfig_t *config);
ncclResult_t ncclReduceConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                              ncclRedOp_t op, int root, ncclComm_t comm, FERRY_STREAM stream,
                              const ncclCollConfig_t *config);
ncclResult_t ncclReduceScatterConfig(const void *sendbuff, void *recvbuff, size_t recvcount,
                                     ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                                     FERRY_STREAM stream, const ncclCollConfig_t *config);
ncclResult_t ncclAllGatherConfig(const void *sendbuff, void *recvbuff, size_t sendcount,
                                 ncclDataType_t datatype, ncclComm_t comm, FERRY_STREAM stream,
                                 const ncclCollConfig_t *config);
ncclResult_t ncclBroadcastConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                                 int root, ncclComm_t comm, FERRY_STREAM stream,
                                 const ncclCollConfig_t *config);
ncclResult_t ncclGatherConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                              int root, ncclComm_t comm, FERRY_STREAM stream, const ncclCollConfig_t *config);
ncclResult_t ncclScatterConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                               int root, ncclComm_t comm, FERRY_STREAM stream,
                               const ncclCollConfig_t *config);
ncclResult_t ncclAlltoAllConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                                ncclComm_t comm, FERRY_STREAM stream, const ncclCollConfig_t *config);

/* ---- Between two ranks ---- */

/* Each send meets the peer's next receive, of the same size. Those that must overlap go in one group. */
ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      FERRY_STREAM stream);
ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      FERRY_STREAM stream);

/* Writes into the peer's window, `peerWinOffset` bytes in, and then signals the peer. */
ncclResult_t ncclPutSignal(const void *localbuff, size_t count, ncclDataType_t datatype, int peer,
                           ncclWindow_t peerWin, size_t peerWinOffset, int sigIdx, int ctx,
                           unsigned int flags, ncclComm_t comm, FERRY_STREAM stream);
ncclResult_t ncclSignal(int peer, int sigIdx, int ctx, unsigned int flags, ncclComm_t comm,
                        FERRY_STREAM stream);

/* Holds the stream until all `nDesc` conditions are met. */
ncclResult_t ncclWaitSignal(int nDesc, ncclWaitSignalDesc_t *signalDescs, ncclComm_t comm,
                            FERRY_STREAM stream);

/* ---- Groups ---- */

/* A thread's calls between these two start together, at the outermost end. */
ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);

/* Ends a group by estimating its time, in microseconds, instead of running it. */
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *simInfo);

/* ---- Reading settings ---- */

/* A handle for the setting named `key`, and its value as one type or another. */
ncclResult_t ncclParamBind(ncclParamHandle_t *out, const char *key);
ncclResult_t ncclParamGetI8(ncclParamHandle_t h, int8_t *out);
ncclResult_t ncclParamGetI16(ncclParamHandle_t h, int16_t *out);
ncclResult_t ncclParamGetI32(ncclParamHandle_t h, int32_t *out);
ncclResult_t ncclParamGetI64(ncclParamHandle_t h, int64_t *out);
ncclResult_t ncclParamGetU8(ncclParamHandle_t h, uint8_t *out);
ncclResult_t ncclParamGetU16(ncclParamHandle_t h, uint16_t *out);
ncclResult_t ncclParamGetU32(ncclParamHandle_t h, uint32_t *out);
ncclResult_t ncclParamGetU64(ncclParamHandle_t h, uint64_t *out);
ncclResult_t ncclParamGetStr(ncclParamHandle_t h, const char **out);
ncclResult_t ncclParamGet(ncclParamHandle_t h, void *out, int maxLen, int *len);

/* Without a handle: one value as text, all names, and all settings printed. */
ncclResult_t ncclParamGetParameter(const char *key, const char **value, int *valueLen);
ncclResult_t ncclParamGetAllParameterKeys(const char ***table, int *tableLen);
void ncclParamDumpAll(void);

/* ---- Profiling ----
 * Each function has a second name that starts with p, so that a tool can wrap the first and call the second.
 */

#define FERRY_PROFILED(name) extern __typeof__(name) p##name
FERRY_PROFILED(ncclAllGather);
FERRY_PROFILED(ncclAllGatherConfig);
FERRY_PROFILED(ncclAllReduce);
FERRY_PROFILED(ncclAllReduceConfig);
FERRY_PROFILED(ncclAllReduceWithBias);
FERRY_PROFILED(ncclAllToAll);
FERRY_PROFILED(ncclAllToAllv);
FERRY_PROFILED(ncclAlltoAll);
FERRY_PROFILED(ncclAlltoAllConfig);
FERRY_PROFILED(ncclAlltoAllv);
FERRY_PROFILED(ncclBcast);
FERRY_PROFILED(ncclBroadcast);
FERRY_PROFILED(ncclBroadcastConfig);
FERRY_PROFILED(ncclCommAbort);
FERRY_PROFILED(ncclCommCount);
FERRY_PROFILED(ncclCommCuDevice);
FERRY_PROFILED(ncclCommDeregister);
FERRY_PROFILED(ncclCommDestroy);
FERRY_PROFILED(ncclCommFinalize);
FERRY_PROFILED(ncclCommGetAsyncError);
FERRY_PROFILED(ncclCommGetUniqueId);
FERRY_PROFILED(ncclCommGrow);
FERRY_PROFILED(ncclCommInitAll);
FERRY_PROFILED(ncclCommInitRank);
FERRY_PROFILED(ncclCommInitRankConfig);
FERRY_PROFILED(ncclCommInitRankScalable);
FERRY_PROFILED(ncclCommMemStats);
FERRY_PROFILED(ncclCommRegister);
FERRY_PROFILED(ncclCommResume);
FERRY_PROFILED(ncclCommRevoke);
FERRY_PROFILED(ncclCommShrink);
FERRY_PROFILED(ncclCommSplit);
FERRY_PROFILED(ncclCommSuspend);
FERRY_PROFILED(ncclCommUserRank);
FERRY_PROFILED(ncclCommWindowDeregister);
FERRY_PROFILED(ncclCommWindowRegister);
FERRY_PROFILED(ncclGather);
FERRY_PROFILED(ncclGatherConfig);
FERRY_PROFILED(ncclGetErrorString);
FERRY_PROFILED(ncclGetLastError);
FERRY_PROFILED(ncclGetUniqueId);
FERRY_PROFILED(ncclGetVersion);
FERRY_PROFILED(ncclGroupEnd);
FERRY_PROFILED(ncclGroupSimulateEnd);
FERRY_PROFILED(ncclGroupStart);
FERRY_PROFILED(ncclMemAlloc);
FERRY_PROFILED(ncclMemFree);
FERRY_PROFILED(ncclParamBind);
FERRY_PROFILED(ncclParamDumpAll);
FERRY_PROFILED(ncclParamGet);
FERRY_PROFILED(ncclParamGetAllParameterKeys);
FERRY_PROFILED(ncclParamGetI16);
FERRY_PROFILED(ncclParamGetI32);
FERRY_PROFILED(ncclParamGetI64);
FERRY_PROFILED(ncclParamGetI8);
FERRY_PROFILED(ncclParamGetParameter);
FERRY_PROFILED(ncclParamGetStr);
FERRY_PROFILED(ncclParamGetU16);
FERRY_PROFILED(ncclParamGetU32);
FERRY_PROFILED(ncclParamGetU64);
FERRY_PROFILED(ncclParamGetU8);
FERRY_PROFILED(ncclPutSignal);
FERRY_PROFILED(ncclRecv);
FERRY_PROFILED(ncclRedOpCreatePreMulSum);
FERRY_PROFILED(ncclRedOpDestroy);
FERRY_PROFILED(ncclReduce);
FERRY_PROFILED(ncclReduceConfig);
FERRY_PROFILED(ncclReduceScatter);
FERRY_PROFILED(ncclReduceScatterConfig);
FERRY_PROFILED(ncclResetDebugInit);
FERRY_PROFILED(ncclScatter);
FERRY_PROFILED(ncclScatterConfig);
FERRY_PROFILED(ncclSend);
FERRY_PROFILED(ncclSetEncryption);
FERRY_PROFILED(ncclSignal);
FERRY_PROFILED(ncclWaitSignal);
FERRY_PROFILED(ncclWinGetUserPtr);
#undef FERRY_PROFILED

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
