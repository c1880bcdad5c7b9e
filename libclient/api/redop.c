/* A communicator's user-defined reduction operators: pre-multiplied sums. */
#include <stdlib.h>
#include <string.h>

#include "kernels/reduction.h"
#include "libclient/api/redop.h"
#include "libclient/runtime/error.h"

struct scaled_sum {
    ncclRedOp_t op;
    ncclDataType_t type;
    uint64_t scalar;
    bool is_address;
};

/* Numbers are unique in the process, so that a stale operator, or another communicator's, is refused. */
static ncclRedOp_t operator_number(void)
{
    enum { FIRST = 0x1000 };
    static atomic_uint made;
    return (ncclRedOp_t)(FIRST + atomic_fetch_add(&made, 1) % (ncclMaxRedOp - FIRST));
}

static struct scaled_sum *operator_find(const struct ncclComm *comm, ncclRedOp_t op)
{
    for (size_t index = 0; index < comm->redop_count; index++)
        if (comm->redops[index].op == op)
            return &comm->redops[index];
    return NULL;
}

static ncclResult_t operator_unknown(const char *call, ncclRedOp_t op)
{
    return error_set(ncclInvalidArgument, "%s: op %d is not an operator that this communicator has", call,
                     (int)op);
}

ncclResult_t operator_apply(struct ncclComm *comm, ncclRedOp_t op, const char *call, struct work *work)
{
    pthread_mutex_lock(&comm->lock);
    const struct scaled_sum *row = operator_find(comm, op);
    struct scaled_sum sum = row ? *row : (struct scaled_sum){0};
    pthread_mutex_unlock(&comm->lock);

    if (!row)
        return operator_unknown(call, op);
    if (sum.type != work->signature.type)
        return error_set(ncclInvalidArgument, "%s: datatype is %d, but op was made for datatype %d", call,
                         work->signature.type, (int)sum.type);
    work->signature.op = REDUCE_PREMUL_SUM;
    work->scalar = sum.scalar;
    work->scalar_is_address = sum.is_address;
    return ncclSuccess;
}

static ncclResult_t operator_add(struct ncclComm *comm, const struct scaled_sum *sum)
{

    pthread_mutex_lock(&comm->lock);
    struct scaled_sum *rows = reallocarray(comm->redops, comm->redop_count + 1, sizeof *rows);
    if (rows) {
        comm->redops = rows;
        rows[comm->redop_count++] = *sum;
    }
    pthread_mutex_unlock(&comm->lock);
    return rows ? ncclSuccess : error_from_errno("cannot allocate an operator");
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t datatype,
                                      ncclScalarResidence_t residence, ncclComm_t comm)
{
    if (!op || !scalar)
        return error_set(ncclInvalidArgument, "%s: %s is NULL", __func__, op ? "scalar" : "op");
    if ((unsigned)datatype >= ncclNumTypes)
        return error_set(ncclInvalidArgument, "%s: datatype %d is not a type", __func__, (int)datatype);
    if (residence != ncclScalarDevice && residence != ncclScalarHostImmediate)
        return error_set(ncclInvalidArgument,
                         "%s: residence %d is neither ncclScalarDevice nor ncclScalarHostImmediate", __func__,
                         (int)residence);

    struct scaled_sum sum = {operator_number(), datatype, 0, residence == ncclScalarDevice};
    if (sum.is_address)
        sum.scalar = (uintptr_t)scalar;
    else
        memcpy(&sum.scalar, scalar, element_bytes((enum element_type)datatype));

    TRY(comm_acquire_ready(comm, __func__));
    ncclResult_t result = operator_add(comm, &sum);
    comm_release(comm);
    if (result == ncclSuccess)
        *op = sum.op;
    return result;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm)
{
    if ((unsigned)op < ncclNumOps)
        return error_set(ncclInvalidArgument, "%s: op %d is built in", __func__, (int)op);
    TRY(comm_acquire(comm, __func__));

    pthread_mutex_lock(&comm->lock);
    struct scaled_sum *row = operator_find(comm, op);
    if (row)
        *row = comm->redops[--comm->redop_count];
    pthread_mutex_unlock(&comm->lock);
    comm_release(comm);
    return row ? ncclSuccess : operator_unknown(__func__, op);
}
