/* A library for the tests of ferry-bench: Ferry, with an AllReduce that goes wrong on the last rank as the
 * variable FAULT says. Calls of one element, with which ferry-bench lines its ranks up, stay right.
 * It also prints the node that it was loaded on. */
#include <nccl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool fault_is(const char *name)
{
    const char *fault = getenv("FAULT");
    return fault && !strcmp(fault, name);
}

__attribute__((constructor)) static void node_tell(void)
{
    const char *node = getenv("NCCL_HOSTID");
    if (node)
        printf("on %s\n", node);
}

ncclResult_t ncclAllReduce(const void *input, void *output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream)
{
    int rank = 0, ranks = 0;
    ncclCommUserRank(comm, &rank);
    ncclCommCount(comm, &ranks);
    if (count > 1 && fault_is("idle"))
        return ncclSuccess;
    bool faulty = count > 1 && rank == ranks - 1;
    if (faulty && fault_is("error"))
        return ncclSystemError;
    if (faulty && fault_is("crash"))
        raise(SIGKILL);
    while (faulty && fault_is("hang"))
        pause();
    ncclResult_t result = pncclAllReduce(input, output, count, type, op, comm, stream);
    if (faulty && fault_is("bit") && type == ncclFloat32)
        ((unsigned *)output)[count - 1] ^= 1;
    return result;
}
