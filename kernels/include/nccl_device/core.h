/* The host's side of the device API, and teams. It is C, but for the overloads that kernels use too. */
#ifndef NCCL_DEVICE_CORE_H_
#define NCCL_DEVICE_CORE_H_

#include "ferry_layout.h"

#if defined(__CUDACC__) || defined(__HIP__)
#define FERRY_DEVICE_CODE 1
#define NCCL_DEVICE_INLINE __device__ __forceinline__
#define NCCL_HOST_DEVICE_INLINE __host__ __device__ __forceinline__
#elif defined(__cplusplus)
#define NCCL_HOST_DEVICE_INLINE inline
#else
#define NCCL_HOST_DEVICE_INLINE static inline
#endif

/* Ranks `stride` apart in the communicator. `rank` is the caller's place among them. */
typedef struct ncclTeam {
    int nRanks, rank, stride;
} ncclTeam_t;

/* ---- Properties ---- */

typedef enum {
    NCCL_GIN_TYPE_NONE = 0,
    NCCL_GIN_TYPE_PROXY = 2, /* Ferry's */
    NCCL_GIN_TYPE_GDAKI = 3,
    NCCL_GIN_TYPE_GPI = 4,
    NCCL_GIN_TYPE_EFA_GDA = 5,
    NCCL_GIN_MAX_TYPES = 6,
} ncclGinType_t;

#define NCCL_GIN_MAX_ACTIVE_BACKENDS 4

/* Ferry connects every pair of ranks for any but the first. */
typedef enum {
    NCCL_GIN_CONNECTION_NONE,
    NCCL_GIN_CONNECTION_FULL,
    NCCL_GIN_CONNECTION_RAIL,
    NCCL_GIN_CONNECTION_CUSTOM_STRIDE,
    NCCL_GIN_CONNECTION_CUSTOM_ARRAY,
} ncclGinConnectionType_t;

typedef struct ncclCommProperties {
    size_t size;
    unsigned int magic, version;

    int rank, nRanks;
    int cudaDev, nvmlDev; /* both are the runtime's ordinal */
    bool deviceApiSupport;
    bool multimemSupport;
    ncclGinType_t ginType;
    int nLsaTeams;
    bool hostRmaSupport;
    ncclGinType_t railedGinType;
    uint64_t commHash; /* the id that ferryctl prints */
    int ginMinStride;
    ncclGinConnectionType_t ginConnectionType;
    bool ginSupport[64]; /* by ncclGinType_t */
    size_t devCommRuntimeVersionSize;
    bool cftSupport, cftMulticastSupport, cftCountedSupport;
} ncclCommProperties_t;

/* clang-format off */
#define NCCL_COMM_PROPERTIES_INITIALIZER                                                                     \
    {sizeof(ncclCommProperties_t), NCCL_API_MAGIC, NCCL_VERSION_CODE,                                        \
     0, 0, 0, 0, false, false, NCCL_GIN_TYPE_NONE, 0, false, NCCL_GIN_TYPE_NONE,                             \
     0, 0, NCCL_GIN_CONNECTION_NONE, {false}, 0, false, false, false}
/* clang-format on */

/* ---- Requirements. Every rank must ask for the same. ---- */

/* A buffer that peers can reach, signals and counters. ncclDevCommCreate() sets the outputs that it is given.
 */
typedef struct ncclDevResourceRequirements {
    struct ncclDevResourceRequirements *next;
    size_t bufferSize, bufferAlign;
    ncclDevResourceHandle_t *outBufferHandle;
    int ginSignalCount, ginCounterCount;
    ncclGinSignal_t *outGinSignalStart;
    ncclGinCounter_t *outGinCounterStart;
} ncclDevResourceRequirements_t;

typedef struct ncclTeamRequirements {
    struct ncclTeamRequirements *next;
    ncclTeam_t team;
    bool multimem; /* refused */
    ncclMultimemHandle_t *outMultimemHandle;
} ncclTeamRequirements_t;

#define NCCL_DEV_RESOURCE_HANDLE_INVALID UINT32_MAX

/* The Compute Fabric Transport, which Ferry lacks. */
typedef enum { NCCL_CFT_NONE = 0, NCCL_CFT = 1, NCCL_CFT_MULTIMEM = 2 } ncclCftCap_t;
typedef enum { NCCL_CFT_TEAM_FLAT, NCCL_CFT_TEAM_HIER_MULTIMEM, NCCL_CFT_TEAM_HIER_LSA } ncclCftTeamMode_t;
typedef uint32_t ncclCftLeId, ncclCftLeId_t;

typedef struct ncclDevCommRequirements {
    size_t size;
    unsigned int magic, version;

    ncclDevResourceRequirements_t *resourceRequirementsList;
    ncclTeamRequirements_t *teamRequirementsList;
    bool lsaMultimem;                          /* refused */
    int barrierCount;                          /* for ncclBarrierSession */
    int lsaBarrierCount;                       /* for ncclLsaBarrierSession */
    int railGinBarrierCount;                   /* for ncclGinBarrierSession on the rail team */
    int lsaLLA2ABlockCount, lsaLLA2ASlotCount; /* refused */
    bool ginForceEnable;
    int ginContextCount;                 /* a wish: see the same field of ncclDevComm */
    int ginSignalCount, ginCounterCount; /* of each context, numbered from 0 */
    ncclGinConnectionType_t ginConnectionType;
    bool ginExclusiveContexts;                           /* they always are */
    int ginQueueDepth, ginTrafficClass;                  /* ignored */
    int worldGinBarrierCount;                            /* for ncclGinBarrierSession on the world team */
    bool ginStrongSignalsRequired, ginVaSignalsRequired; /* they are always there */
    int ginCustomStride;
    ncclGinType_t ginType;        /* NCCL_GIN_TYPE_NONE for any */
    bool useRuntimeVersion;       /* ignored, since ncclDevComm has one layout */
    int cftCaps, cftBarrierCount; /* refused */
    int *ginCustomArray;
    int ginCustomArrayCount;
} ncclDevCommRequirements_t;

/* clang-format off */
#define NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER                                                               \
    {sizeof(ncclDevCommRequirements_t), FERRY_DEVICE_MAGIC, NCCL_VERSION_CODE,                               \
     NULL, NULL, false, 0, 0, 0, 0, 0, false, 4, 0, 0, NCCL_GIN_CONNECTION_NONE, false, 0,                   \
     NCCL_CONFIG_UNDEF_INT, 0, true, true, 1, NCCL_GIN_TYPE_NONE, false, NCCL_CFT_NONE, 0, NULL, 0}
/* clang-format on */

/* ---- Calls of the host ---- */

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t *props);

/* Collective. In a group, `outDevComm` and the requirements' outputs are set when the group ends. */
ncclResult_t ncclDevCommCreate(ncclComm_t comm, const ncclDevCommRequirements_t *reqs,
                               ncclDevComm_t *outDevComm);

/* Local. The kernels that use it must have ended. */
ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const ncclDevComm_t *devComm);

/* These fill in a requirement for barriers on a team. The handle is ready after ncclDevCommCreate(). */
ncclResult_t ncclLsaBarrierCreateRequirement(ncclTeam_t team, int nBarriers,
                                             ncclLsaBarrierHandle_t *outHandle,
                                             ncclDevResourceRequirements_t *outReq);
ncclResult_t ncclGinBarrierCreateRequirement(ncclComm_t comm, ncclTeam_t team, int nBarriers,
                                             ncclGinBarrierHandle_t *outHandle,
                                             ncclDevResourceRequirements_t *outReq);

/* A peer's part of a window, as this rank's device addresses it. Outside the LSA team that is NULL. */
ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t window, size_t offset, int lsaRank, void **outPtr);
ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t window, size_t offset, int peer, void **outPtr);

/* There is no multimem: the first gives NULL, and the second has no valid handle. */
ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t window, size_t offset, void **outPtr);
ncclResult_t ncclGetMultimemDevicePointer(ncclWindow_t window, size_t offset, ncclMultimemHandle_t multimem,
                                          void **outPtr);

/* A bad communicator gives a team of no ranks, or -1. A rail has the same place in every LSA team. */
ncclTeam_t ncclTeamWorld(ncclComm_t comm);
ncclTeam_t ncclTeamLsa(ncclComm_t comm);
ncclTeam_t ncclTeamRail(ncclComm_t comm);
int ncclTeamRankToWorld(ncclComm_t comm, ncclTeam_t team, int rank);
int ncclTeamRankToLsa(ncclComm_t comm, ncclTeam_t team, int rank);

/* These fail, for lack of the Compute Fabric Transport. */
ncclResult_t ncclGetCftDeviceLeInfo(ncclWindow_t window, size_t offset, int peerCft, ncclTeam_t cftTeam,
                                    ncclCftLeId *leId, size_t *leOffset);
ncclResult_t ncclGetMultimemDeviceLeInfo(ncclWindow_t window, size_t offset, ncclCftLeId *leId,
                                         size_t *leOffset);
ncclResult_t ncclGetPeerDeviceLeInfo(ncclWindow_t window, size_t offset, int peerWorld, ncclCftLeId *leId,
                                     size_t *leOffset);
ncclTeam_t ncclTeamCft(ncclComm_t comm, ncclCftTeamMode_t mode);
ncclTeam_t ncclTeamCftMultimem(ncclComm_t comm);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

/* ---- For the host and for kernels ---- */

/* How far a rank of the team is from the caller, in ranks of the communicator. */
NCCL_HOST_DEVICE_INLINE int ferry_team_distance(ncclTeam_t team, int rank)
{
    return (rank - team.rank) * team.stride;
}

/* The rank in `a` of rank `bPeer` of `b`, if it is a member. */
NCCL_HOST_DEVICE_INLINE int ncclTeamRankToTeam(ncclTeam_t a, ncclTeam_t b, int bPeer)
{
    return a.rank + ferry_team_distance(b, bPeer) / a.stride;
}

NCCL_HOST_DEVICE_INLINE bool ncclTeamRankIsMember(ncclTeam_t a, ncclTeam_t b, int bPeer)
{
    return ferry_team_distance(b, bPeer) % a.stride == 0 &&
           (unsigned)ncclTeamRankToTeam(a, b, bPeer) < (unsigned)a.nRanks;
}

/* With `parent` laid out in rows of `innerSize`: the caller's row, and its column. */
NCCL_HOST_DEVICE_INLINE ncclTeam_t ncclTeamInnerFactor(ncclTeam_t parent, int innerSize)
{
    ncclTeam_t row = {innerSize, parent.rank % innerSize, parent.stride};
    return row;
}

NCCL_HOST_DEVICE_INLINE ncclTeam_t ncclTeamOuterFactor(ncclTeam_t parent, int innerSize)
{
    ncclTeam_t column = {parent.nRanks / innerSize, parent.rank / innerSize, parent.stride * innerSize};
    return column;
}

/* Counting only the ranks of `parent` that are not in `subset`, the one at `index`. */
NCCL_HOST_DEVICE_INLINE int ncclTeamRankInDifference(ncclTeam_t parent, ncclTeam_t subset, int index)
{
    int lowest =
        ncclTeamRankToTeam(parent, subset, subset.stride / parent.stride < 0 ? subset.nRanks - 1 : 0);
    int step = subset.stride / parent.stride, gap = (step < 0 ? -step : step) - 1;

    if (index < lowest)
        return index;
    int skipped = gap ? (index - lowest) / gap + 1 : subset.nRanks;
    return index + (skipped < subset.nRanks ? skipped : subset.nRanks);
}

/* Where a resource's buffer lies in the device communicator's `resourceWindow`. */
NCCL_HOST_DEVICE_INLINE size_t ncclGetResourceBufferOffset(ncclDevResourceHandle_t handle)
{
    return (size_t)handle * FERRY_RESOURCE_UNIT;
}

#ifdef __cplusplus

struct ncclTeamTagWorld {
};
struct ncclTeamTagLsa {
};
struct ncclTeamTagRail {
};

NCCL_HOST_DEVICE_INLINE ncclTeam ncclTeamWorld(const ncclDevComm &comm)
{
    return {comm.nRanks, comm.rank, 1};
}

NCCL_HOST_DEVICE_INLINE ncclTeam ncclTeamLsa(const ncclDevComm &comm)
{
    return {comm.lsaSize, comm.lsaRank, 1};
}

NCCL_HOST_DEVICE_INLINE ncclTeam ncclTeamRail(const ncclDevComm &comm)
{
    return ncclTeamOuterFactor(ncclTeamWorld(comm), comm.lsaSize);
}

NCCL_HOST_DEVICE_INLINE int ncclTeamRankToWorld(const ncclDevComm &comm, ncclTeam team, int rank)
{
    return comm.rank + ferry_team_distance(team, rank);
}

NCCL_HOST_DEVICE_INLINE int ncclTeamRankToLsa(const ncclDevComm &comm, ncclTeam team, int rank)
{
    return comm.lsaRank + ferry_team_distance(team, rank);
}

#endif
#endif
