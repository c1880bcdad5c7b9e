/* What Ferry adds to NCCL's interface. Only libferry has these functions, but for the last. */
#ifndef FERRY_H_
#define FERRY_H_

#include "nccl.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Puts this copy of the library on the host back end, whatever FERRY_BACKEND says. It must come before calls
 * that choose a GPU. Another copy in the process, such as a preloaded libnccl.so.2, is not affected. */
ncclResult_t ferryUseHost(void);

/* On the host back end, gives an upper bound on this rank's finished sends that count as outstanding, since
 * they ran ahead of their receivers. It waits for no peer, and so tells whether a further send could. */
ncclResult_t ferryCommOutstandingSends(ncclComm_t comm, size_t *count);

/*
 * On `rows` rows of `hidden` elements, in ncclFloat16, ncclBfloat16 or ncclFloat32:
 *
 *   residualOut = the sum of all ranks' sendbuff + residual
 *   normOut = residualOut / sqrt(the mean square of its row + epsilon) * weight
 *
 * `weight` is one row. Either output may be `sendbuff` or `residual`. libnccl and librccl export this too.
 */
ncclResult_t ferryAllReduceRmsNorm(const void *sendbuff, const void *residual, const void *weight,
                                   void *residualOut, void *normOut, size_t rows, size_t hidden,
                                   float epsilon, ncclDataType_t datatype, ncclComm_t comm,
                                   cudaStream_t stream);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
