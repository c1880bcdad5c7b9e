/* What Ferry adds to NCCL's interface. Only libferry has these functions. */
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

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
