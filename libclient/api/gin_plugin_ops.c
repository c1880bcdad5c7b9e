/* The data path of ncclGinPlugin_v13. Arguments are checked here, since an invalid WQE fails every rank. */
#include <inttypes.h>

#include "libclient/api/gin_plugin.h"
#include "libclient/comm/failure.h"
#include "libclient/rma/backoff.h"

static_assert(FERRY_QUEUE_COMPLETED * 8 == offsetof(struct queue_page, completed) &&
                  FERRY_QUEUE_FIRST_SLOT * 8 == offsetof(struct queue_page, slots) &&
                  FERRY_QUEUE_SLOT_WORDS * 8 == sizeof(struct wqe) && FERRY_QUEUE_SLOTS == QUEUE_SLOTS &&
                  (int)FERRY_PUT == WQE_PUT && (int)FERRY_PUT_VALUE == WQE_PUT_VALUE &&
                  (int)FERRY_GET == WQE_GET && (int)FERRY_FLUSH == WQE_FLUSH,
              "ferry_queue.h restates ipc/queue.h");

/* A request allocates nothing. It encodes a context, and how many of its WQEs must have completed. */
#define REQUEST(context, count) ((void *)(uintptr_t)((count) * LIMIT_RANK_QUEUES + (uint64_t)(context)))
#define REQUEST_CONTEXT(request) ((uintptr_t)(request) % LIMIT_RANK_QUEUES)
#define REQUEST_COUNT(request) ((uintptr_t)(request) / LIMIT_RANK_QUEUES)

/* An offset in a registration, and the name of its handle in the table's signature. */
struct gin_operand {
    const char *name;
    void *mhandle;
    uint64_t offset;
};

struct operation {
    const char *call;
    enum ferry_op op;
    int context;
    uint32_t rank;
    size_t size;
    struct gin_operand local, remote, signal; /* without a name where the call has none */
    uint64_t add;
};

/* Needs the lock. Checks that the operand has room for `size` bytes on `rank`, and gives its key. */
static ncclResult_t operand_resolve(const struct gin_comm *coll, const struct operation *operation,
                                    const struct gin_operand *operand, uint32_t rank, uint64_t size,
                                    uint32_t *key)
{
    const struct gin_region *region = table_find(&coll->regions, (uintptr_t)operand->mhandle);

    if (!region)
        return error_set(ncclInvalidArgument, "%s: %s %p is not registered with this collComm",
                         operation->call, operand->name, operand->mhandle);
    uint64_t room = region->extents[rank].size;
    if (size > room || operand->offset > room - size)
        return error_set(ncclInvalidArgument,
                         "%s: %" PRIu64 " bytes at offset %" PRIu64 " lie outside %s, which has %" PRIu64
                         " on rank %u",
                         operation->call, size, operand->offset, operand->name, room, rank);
    if (operand == &operation->signal && (operand->offset % size || !region->extents[rank].holds_signals))
        return error_set(ncclInvalidArgument,
                         "%s: signalOff is %" PRIu64 "; it and the registered address must be aligned to 8",
                         operation->call, operand->offset);
    *key = region->key;
    return ncclSuccess;
}

static ncclResult_t operation_resolve(const struct gin_comm *coll, const struct operation *operation,
                                      struct ferry_descriptor *descriptor)
{
    uint32_t own = (uint32_t)coll->comm->rank, peer = operation->rank;

    if (operation->size) {
        TRY(operand_resolve(coll, operation, &operation->local, own, operation->size,
                            &descriptor->local_key));
        TRY(operand_resolve(coll, operation, &operation->remote, peer, operation->size,
                            &descriptor->remote_key));
    }
    if (operation->signal.name)
        TRY(operand_resolve(coll, operation, &operation->signal, peer, sizeof(uint64_t),
                            &descriptor->signal_key));
    return ncclSuccess;
}

/* The queue's own failure is more specific than the communicator's error word. */
static ncclResult_t context_report(struct gin_comm *coll, const struct gin_context *context)
{
    TRY(queue_report(context->queue));
    return failure_report(coll->comm);
}

/* Returning early leaves a gap in the queue, but only after the communicator has failed. */
static ncclResult_t context_post(struct gin_comm *coll, struct gin_context *context,
                                 const struct ferry_descriptor *descriptor, void **request)
{
    TRY(context_report(coll, context));
    uint64_t ticket = ferry_queue_take(&context->writer);
    for (unsigned rounds = 0; !ferry_queue_has_room(&context->writer, ticket); backoff_pause(&rounds))
        TRY(context_report(coll, context));
    ferry_queue_write(&context->writer, ticket, descriptor);
    queue_ring(context->queue);
    *request = REQUEST(context - coll->contexts, ticket + 1);
    return ncclSuccess;
}

static ncclResult_t operation_post(struct gin_contexts *ginCtx, const struct operation *operation,
                                   void **request)
{
    struct ferry_descriptor descriptor = {
        .local_offset = operation->local.offset,
        .remote_offset = operation->remote.offset,
        .size = operation->size,
        .signal_offset = operation->signal.offset,
        .signal_add = operation->add,
        .peer = operation->rank,
        .op = operation->op,
    };

    REQUIRE_NOT_NULL(operation->call, ginCtx);
    REQUIRE_NOT_NULL(operation->call, request);
    struct gin_comm *coll = ginCtx->coll;
    TRY(comm_check_own(coll->comm, operation->call));
    if (operation->context < 0 || operation->context >= ginCtx->count)
        return error_set(ncclInvalidArgument, "%s: context is %d, outside 0 to %d", operation->call,
                         operation->context, ginCtx->count - 1);
    if (operation->rank >= (uint32_t)coll->comm->ranks)
        return error_set(ncclInvalidArgument, "%s: rank is %u, outside 0 to %d", operation->call,
                         operation->rank, coll->comm->ranks - 1);

    pthread_mutex_lock(&coll->lock);
    ncclResult_t result = operation_resolve(coll, operation, &descriptor);
    pthread_mutex_unlock(&coll->lock);
    TRY(result);
    return context_post(coll, ginCtx->contexts[operation->context], &descriptor, request);
}

/* These take the arguments of the function that they are used in. */
#define OPERAND(side) {#side "Mhandle", side##Mhandle, side##Off}
#define POST(name, kind, ...)                                                                                \
    operation_post(ginCtx, &(struct operation){name, kind, context, rank, __VA_ARGS__}, request)

ncclResult_t gin_put(void *ginCtx, int context, uint64_t srcOff, void *srcMhandle, size_t size,
                     uint64_t dstOff, void *dstMhandle, uint32_t rank, void **request)
{
    return POST("iput", FERRY_PUT, .size = size, .local = OPERAND(src), .remote = OPERAND(dst));
}

ncclResult_t gin_put_signal(void *ginCtx, int context, uint64_t srcOff, void *srcMhandle, size_t size,
                            uint64_t dstOff, void *dstMhandle, uint32_t rank, uint64_t signalOff,
                            void *signalMhandle, uint64_t signalValue, uint32_t signalOp, void **request)
{
    if (signalOp != NCCL_GIN_SIGNAL_OP_INC && signalOp != NCCL_GIN_SIGNAL_OP_ADD)
        return error_set(ncclInvalidArgument, "iputSignal: signalOp is %u, neither INC (1) nor ADD (2)",
                         signalOp);
    return POST("iputSignal", FERRY_PUT, .size = size, .local = OPERAND(src), .remote = OPERAND(dst),
                .signal = OPERAND(signal), .add = signalOp == NCCL_GIN_SIGNAL_OP_INC ? 1 : signalValue);
}

ncclResult_t gin_get(void *ginCtx, int context, uint64_t remoteOff, void *remoteMhandle, size_t size,
                     uint64_t localOff, void *localMhandle, uint32_t rank, void **request)
{
    return POST("iget", FERRY_GET, .size = size, .local = OPERAND(local), .remote = OPERAND(remote));
}

/* It covers all of the context's memory and peers. */
ncclResult_t gin_flush(void *ginCtx, int context, void *mhandle, uint32_t rank, void **request)
{
    (void)mhandle;
    return POST("iflush", FERRY_FLUSH, .size = 0);
}

ncclResult_t gin_test(void *collComm, void *request, int *done)
{
    struct gin_comm *coll = collComm;

    REQUIRE_NOT_NULL("test", collComm);
    REQUIRE_NOT_NULL("test", request);
    REQUIRE_NOT_NULL("test", done);
    const struct gin_context *context = &coll->contexts[REQUEST_CONTEXT(request)];
    if (!context->queue || REQUEST_COUNT(request) > ferry_queue_taken(&context->writer))
        return error_set(ncclInvalidArgument, "test: %p is no request of this collComm", request);
    *done = ferry_queue_has_completed(&context->writer, REQUEST_COUNT(request));
    return *done ? ncclSuccess : context_report(coll, context);
}

ncclResult_t gin_query_error(void *ginCtx, bool *hasError)
{
    const struct gin_contexts *set = ginCtx;

    REQUIRE_NOT_NULL("queryLastError", ginCtx);
    REQUIRE_NOT_NULL("queryLastError", hasError);
    *hasError = failure_report(set->coll->comm) != ncclSuccess;
    return ncclSuccess;
}
