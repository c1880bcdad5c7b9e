/* ferryAllReduceRmsNorm. */
#include <float.h>

#include "ferry.h"
#include "ipc/log.h"
#include "kernels/norm.h"
#include "kernels/reduction.h"
#include "libclient/api/buffers.h"
#include "libclient/comm/failure.h"
#include "libclient/enqueue/group.h"
#include "libclient/runtime/error.h"
#include "libclient/runtime/ranges.h"

static const char NAME[] = "ferryAllReduceRmsNorm";

static ncclResult_t values_check(const struct ncclComm *comm, const struct norm *norm)
{
    uint64_t count, bytes;

    if (norm->type >= ncclNumTypes || !reduction_sums_common_floats(norm->type, REDUCE_SUM))
        return error_set(ncclInvalidArgument,
                         "%s: datatype %d is not ncclFloat16, ncclBfloat16 or ncclFloat32", NAME,
                         (int)norm->type);
    if (!(norm->epsilon >= 0 && norm->epsilon <= FLT_MAX))
        return error_set(ncclInvalidArgument, "%s: epsilon is %g, and must be finite and not negative", NAME,
                         (double)norm->epsilon);
    if (__builtin_mul_overflow(norm->rows, norm->hidden, &count) ||
        __builtin_mul_overflow(count, element_bytes((enum element_type)norm->type) * (uint64_t)comm->ranks,
                               &bytes) ||
        bytes >= WORK_MAX_BYTES)
        return error_set(ncclInvalidArgument, "%s: %zu rows of %zu are more than any memory holds", NAME,
                         (size_t)norm->rows, (size_t)norm->hidden);
    return ncclSuccess;
}

/* An output may be the very same memory as the input or the residual, and may overlap nothing else. */
static ncclResult_t buffers_check(const void *in, const struct norm *norm)
{
    enum { OUTPUTS = 2, WEIGHT = 4, BUFFERS = 5 };
    static const char *const names[BUFFERS] = {"residualOut", "normOut", "sendbuff", "residual", "weight"};
    const char *buffers[BUFFERS] = {norm->residual_out, norm->out, in, norm->residual, norm->weight};
    unsigned element = element_bytes((enum element_type)norm->type);
    uint64_t row_bytes = norm_row_bytes(norm), bytes = norm->rows * row_bytes;

    for (int at = 0; at < BUFFERS; at++) {
        uintptr_t begin = (uintptr_t)buffers[at], end = begin + (at == WEIGHT ? row_bytes : bytes);
        TRY(buffer_check(NAME, buffers[at], names[at]));
        if (begin % element)
            return error_set(ncclInvalidArgument, "%s: %s %p is not aligned to its %u-byte elements", NAME,
                             names[at], (void *)buffers[at], element);
        for (int output = 0; output < OUTPUTS && output < at; output++) {
            uintptr_t other = (uintptr_t)buffers[output];
            bool may_coincide = at >= OUTPUTS && at != WEIGHT;
            if (other < end && begin < other + bytes && !(may_coincide && other == begin))
                return error_set(ncclInvalidArgument, "%s: %s overlaps %s%s", NAME, names[output], names[at],
                                 may_coincide ? ", and is not the same buffer" : "");
        }
    }
    return ncclSuccess;
}

/* The caller has a reference to the communicator. */
static ncclResult_t call_add(struct ncclComm *comm, const void *in, struct norm *norm, void *stream)
{
    TRY(values_check(comm, norm));
    char *sum = norm->out == norm->residual ? norm->residual_out : norm->out;
    struct work work = {
        .in = in,
        .out = sum,
        .signature = {.count = norm->rows * norm->hidden,
                      .kind = OPERATION_ALL_REDUCE,
                      .type = (uint8_t)norm->type,
                      .op = REDUCE_SUM},
    };
    RANGE(NAME, signature_bytes(&work.signature));

    log_info(LOG_COLL,
             "%s: sendbuff %p normOut %p rows %zu hidden %zu datatype %s comm %p [nranks=%d] stream %p",
             operation_name(OPERATION_ALL_REDUCE_NORM), in, (void *)norm->out, (size_t)norm->rows,
             (size_t)norm->hidden, type_name(norm->type), (void *)comm, comm->ranks, stream);
    if (work.signature.count == 0)
        return ncclSuccess;
    TRY(buffers_check(in, norm));
    norm->sum = sum;
    return group_add_norm(comm, &work, norm, stream);
}

ncclResult_t ferryAllReduceRmsNorm(const void *sendbuff, const void *residual, const void *weight,
                                   void *residualOut, void *normOut, size_t rows, size_t hidden,
                                   float epsilon, ncclDataType_t datatype, ncclComm_t comm,
                                   cudaStream_t stream)
{
    struct norm norm = {NULL, residual, weight, residualOut, normOut, rows, hidden, epsilon, datatype};
    ncclResult_t result = comm_acquire_active(comm, NAME);

    if (result == ncclSuccess) {
        result = call_add(comm, sendbuff, &norm, stream);
        comm_release(comm);
    }
    return group_record_error(result);
}
