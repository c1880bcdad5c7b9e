/* Ferry's interface under RCCL's name: nccl.h, and the macros by which programs detect RCCL's additions. */
#ifndef FERRY_RCCL_H_
#define FERRY_RCCL_H_

#include "../nccl.h"

#define RCCL_BFLOAT16 1
#define RCCL_FLOAT8 1
#define RCCL_GATHER_SCATTER 1
#define RCCL_ALLTOALLV 1
#define RCCL_ALLREDUCE_WITH_BIAS 1
#define RCCL_SUSPEND_RESUME 1

/* Away from AMD's platform a HIP stream is a CUDA stream, as in HIP's own headers. */
#if !defined(FERRY_BUILD) && !defined(FERRY_HIP_STREAMS)
typedef cudaStream_t hipStream_t;
#endif

#ifdef __cplusplus
extern "C++" {
#include <string>
#include <unordered_map>

/* Adds the communicator's state to `map`, each value as JSON. Only librccl.so.1 has this function. */
#define NCCL_COMM_DUMP
__attribute__((visibility("default")))
ncclResult_t ncclCommDump(ncclComm_t comm, std::unordered_map<std::string, std::string> &map);
}
#endif

#endif
