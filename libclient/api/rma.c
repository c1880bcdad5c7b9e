/* ncclPutSignal, ncclSignal and ncclWaitSignal. A call with bad arguments has no effect. */
#include "libclient/rma/rma.h"
#include "ipc/log.h"
#include "kernels/reduction.h"
#include "libclient/enqueue/group.h"
#include "libclient/runtime/error.h"
#include "libclient/runtime/ranges.h"

static ncclResult_t address_check(const char *name, const struct ncclComm *comm, int peer, int sigIdx,
                                  int ctx)
{
    if (peer < 0 || peer >= comm->ranks)
        return error_set(ncclInvalidArgument, "%s: peer is %d, outside 0 to %d", name, peer, comm->ranks - 1);
    if (sigIdx != 0)
        return error_set(ncclInvalidArgument, "%s: sigIdx is %d, and must be 0", name, sigIdx);
    if (ctx != 0)
        return error_set(ncclInvalidArgument, "%s: ctx is %d, and must be 0", name, ctx);
    return ncclSuccess;
}

static ncclResult_t put_add(const struct rma_put *put, int peer, int sigIdx, int ctx, unsigned flags,
                            struct ncclComm *comm, void *stream)
{
    struct rma_call call = {.op.peer = (uint32_t)peer, .comm = comm, .stream = stream, .source = put->source};

    TRY(address_check(put->name, comm, peer, sigIdx, ctx));
    if (flags != 0)
        return error_set(ncclInvalidArgument, "%s: flags is %#x, and must be 0", put->name, flags);
    TRY(rma_resolve_put(&call, put));
    log_info(LOG_COLL | LOG_P2P, "%s: localbuff %p bytes %zu peer %d peerWin %p offset %zu comm %p stream %p",
             put->name, put->source, (size_t)put->bytes, peer, put->window, (size_t)put->offset, (void *)comm,
             stream);
    return group_add_one_sided(&call);
}

static ncclResult_t put_check(struct rma_put *put, size_t count, ncclDataType_t datatype)
{
    if ((unsigned)datatype >= ncclNumTypes)
        return error_set(ncclInvalidArgument, "%s: datatype %d is not a type", put->name, (int)datatype);
    if (__builtin_mul_overflow(count, element_bytes((enum element_type)datatype), &put->bytes))
        return error_set(ncclInvalidArgument, "%s: count %zu is more than any memory holds", put->name,
                         count);
    if (count && !put->source)
        return error_set(ncclInvalidArgument, "%s: localbuff is NULL", put->name);
    return put->window ? ncclSuccess : error_set(ncclInvalidArgument, "%s: peerWin is NULL", put->name);
}

ncclResult_t ncclPutSignal(const void *localbuff, size_t count, ncclDataType_t datatype, int peer,
                           ncclWindow_t peerWin, size_t peerWinOffset, int sigIdx, int ctx,
                           unsigned int flags, ncclComm_t comm, cudaStream_t stream)
{
    RANGE(__func__, 0);
    struct rma_put put = {.name = __func__, .source = localbuff, .window = peerWin, .offset = peerWinOffset};

    TRY(group_record_error(comm_acquire_active(comm, __func__)));
    ncclResult_t result = put_check(&put, count, datatype);
    if (result == ncclSuccess)
        result = put_add(&put, peer, sigIdx, ctx, flags, comm, stream);
    comm_release(comm);
    return group_record_error(result);
}

ncclResult_t ncclSignal(int peer, int sigIdx, int ctx, unsigned int flags, ncclComm_t comm,
                        cudaStream_t stream)
{
    RANGE(__func__, 0);
    TRY(group_record_error(comm_acquire_active(comm, __func__)));
    ncclResult_t result =
        put_add(&(struct rma_put){.name = __func__}, peer, sigIdx, ctx, flags, comm, stream);
    comm_release(comm);
    return group_record_error(result);
}

static ncclResult_t wait_add(const ncclWaitSignalDesc_t *wanted, struct ncclComm *comm, void *stream)
{
    struct rma_call call = {.op.peer = (uint32_t)wanted->peer, .comm = comm, .stream = stream};

    TRY(address_check("ncclWaitSignal", comm, wanted->peer, wanted->sigIdx, wanted->ctx));
    if (wanted->opCnt < 1)
        return error_set(ncclInvalidArgument, "ncclWaitSignal: opCnt is %d, and must be at least 1",
                         wanted->opCnt);
    TRY(rma_resolve_wait(&call, (uint64_t)wanted->opCnt));
    log_info(LOG_COLL | LOG_P2P, "ncclWaitSignal: peer %d opCnt %d comm %p stream %p", wanted->peer,
             wanted->opCnt, (void *)comm, stream);
    return group_add_one_sided(&call);
}

/* Several conditions run as a group, so none runs if one is invalid. */
static ncclResult_t waits_add(int count, const ncclWaitSignalDesc_t *wanted, struct ncclComm *comm,
                              void *stream)
{
    ncclResult_t added = ncclSuccess;

    if (!wanted)
        return error_set(ncclInvalidArgument, "ncclWaitSignal: signalDescs is NULL");
    if (count < 1)
        return error_set(ncclInvalidArgument, "ncclWaitSignal: nDesc is %d, and must be at least 1", count);
    if (count == 1)
        return wait_add(wanted, comm, stream);

    ncclGroupStart();
    for (int index = 0; index < count && added == ncclSuccess; index++)
        added = wait_add(&wanted[index], comm, stream);
    return group_end_internal(added);
}

ncclResult_t ncclWaitSignal(int nDesc, ncclWaitSignalDesc_t *signalDescs, ncclComm_t comm,
                            cudaStream_t stream)
{
    RANGE(__func__, 0);
    TRY(group_record_error(comm_acquire_active(comm, __func__)));
    ncclResult_t result = waits_add(nDesc, signalDescs, comm, stream);
    comm_release(comm);
    return group_record_error(result);
}
