/* Collectives, sends and receives. Each call is validated, becomes a `struct work`, and goes to enqueue/. */
#include "ipc/log.h"
#include "kernels/reduction.h"
#include "libclient/algo/call_selection.h"
#include "libclient/algo/network.h"
#include "libclient/api/buffers.h"
#include "libclient/api/redop.h"
#include "libclient/comm/failure.h"
#include "libclient/enqueue/group.h"
#include "libclient/runtime/error.h"
#include "libclient/runtime/gpu.h"
#include "libclient/runtime/ranges.h"

/* The arguments of any of these functions. Those that a function lacks are 0. */
struct op_args {
    const char *name;
    enum operation_kind kind;
    const void *in;
    void *out;
    size_t count;
    ncclDataType_t type;
    struct ncclComm *comm;
    void *stream;
    ncclRedOp_t op;
    int root; /* or the peer */
    const void *bias;
    const ncclCollConfig_t *config;
    bool is_part; /* of an AlltoAllv */
};

static bool call_is_transfer(const struct op_args *call)
{
    return call->kind == OPERATION_SEND || call->kind == OPERATION_RECV;
}

static ncclResult_t call_check_values(const struct op_args *call)
{
    const struct ncclComm *comm = call->comm;
    uint64_t bytes;

    if ((unsigned)call->type >= ncclNumTypes)
        return error_set(ncclInvalidArgument, "%s: datatype %d is not a type", call->name, (int)call->type);
    if (call->root < 0 || call->root >= comm->ranks)
        return error_set(ncclInvalidArgument, "%s: %s is %d, outside 0 to %d", call->name,
                         call_is_transfer(call) ? "peer" : "root", call->root, comm->ranks - 1);
    if (__builtin_mul_overflow(
            call->count, element_bytes((enum element_type)call->type) * (uint64_t)comm->ranks, &bytes) ||
        bytes >= WORK_MAX_BYTES)
        return error_set(ncclInvalidArgument, "%s: count %zu is more than any memory holds", call->name,
                         call->count);
    return ncclSuccess;
}

static ncclResult_t call_check_buffers(const struct op_args *call, const struct signature *signature)
{
    const struct ncclComm *comm = call->comm;

    if (signature_input_bytes(signature, (uint32_t)comm->ranks, (uint32_t)comm->rank))
        TRY(buffer_check(call->name, call->in, "sendbuff"));
    if (signature_output_bytes(signature, (uint32_t)comm->ranks, (uint32_t)comm->rank))
        TRY(buffer_check(call->name, call->out, "recvbuff"));
    if (call->kind == OPERATION_ALL_REDUCE_BIAS && call->count)
        TRY(buffer_check(call->name, call->bias, "acc"));
    return ncclSuccess;
}

static void call_log(const struct op_args *call, const struct work *work)
{
    log_info(call_is_transfer(call) ? LOG_COLL | LOG_P2P : LOG_COLL,
             "%s: sendbuff %p recvbuff %p count %zu datatype %s op %s root %d comm %p [nranks=%d] stream %p",
             operation_name(call->kind), call->in, call->out, call->count, type_name(call->type),
             operator_name(work->signature.op), call->root, (void *)call->comm, call->comm->ranks,
             call->stream);
}

static ncclResult_t transfer_add(const struct op_args *call, struct work work)
{
    work.signature.count = call->count * element_bytes((enum element_type)call->type);
    work.signature.type = TYPE_U8;
    work.is_part = call->is_part || !call_is_transfer(call);
    network_address(call->comm->network, &work);
    if (work.channels <= 1)
        return group_add_work(call->comm, &work, call->stream);

    ncclResult_t result = ncclGroupStart();
    for (; work.first_channel < work.channels && result == ncclSuccess; work.first_channel++)
        result = group_add_work(call->comm, &work, call->stream);
    return group_end_internal(result);
}

/* An empty collective goes first, to detect a rank that is making a different call. */
static ncclResult_t blocks_add(const struct op_args *call, const struct work *whole)
{
    size_t bytes = call->count * element_bytes((enum element_type)call->type);
    bool gathers = call->kind == OPERATION_GATHER, scatters = call->kind == OPERATION_SCATTER;
    bool is_root = call->comm->rank == call->root;

    TRY(group_add_work(call->comm, &(struct work){.signature = whole->signature}, call->stream));
    for (uint32_t peer = 0; peer < (uint32_t)call->comm->ranks; peer++) {
        bool to_root = peer == (uint32_t)call->root;
        if (gathers ? to_root : !scatters || is_root)
            TRY(transfer_add(call, (struct work){.in = whole->in + (gathers ? 0 : peer * bytes),
                                                 .signature = {.root = peer, .kind = OPERATION_SEND}}));
        if (scatters ? to_root : !gathers || is_root)
            TRY(transfer_add(call, (struct work){.out = whole->out + (scatters ? 0 : peer * bytes),
                                                 .signature = {.root = peer, .kind = OPERATION_RECV}}));
    }
    return ncclSuccess;
}

static ncclResult_t call_add_multi_node(const struct op_args *call, struct work *work)
{
    if (call_is_transfer(call))
        return transfer_add(call, *work);
    if (call->kind > OPERATION_ALL_TO_ALL || !network_needs_transfers(call->comm->network, &work->signature))
        return group_add_work(call->comm, work, call->stream);

    ncclGroupStart();
    return group_end_internal(blocks_add(call, work));
}

static ncclResult_t call_select(const struct op_args *call, const struct call_config *config,
                                struct work *work)
{
    char failure[SELECTION_NOTE_BYTES / 2];

    if (!config->algorithms ||
        call_selection_apply(call->comm->planner, config->algorithms, work, failure, sizeof failure))
        return ncclSuccess;
    if (config->forces_algorithms)
        return error_set(
            ncclInvalidArgument,
            "%s: config.algSelection is \"%.100s\", and %s; with config.forceAlgSelection 0, Ferry chooses",
            call->name, config->algorithms, failure);
    log_info(LOG_TUNING, "%s: config.algSelection \"%.100s\" is ignored: %s", call->name, config->algorithms,
             failure);
    return ncclSuccess;
}

/* The event is recorded before the launch, as NCCL does where the driver has no launch completion events. */
static ncclResult_t call_configure(const struct op_args *call, struct work *work)
{
    struct call_config config;
    struct device_scope scope;

    TRY(call_config_read(call->config, call->name, &config));
    work->max_channels = config.max_channels;
    work->on_copy_engines = config.has_policy ? config.zero_ctas : work->on_copy_engines;
    TRY(call_select(call, &config, work));
    if (!config.launch_event || !call->comm->device->is_gpu)
        return ncclSuccess;
    TRY(device_enter(call->comm->device, &scope));
    ncclResult_t result = gpu_event_record(config.launch_event, call->stream);
    device_leave(&scope);
    return result;
}

/* The caller has a reference to the communicator. */
static ncclResult_t call_add(const struct op_args *call)
{
    TRY(call_check_values(call));
    RANGE(call->name, call->count * element_bytes((enum element_type)call->type));

    struct work work = {
        .in = call->in,
        .out = call->out,
        .bias = call->bias,
        .is_part = call->is_part,
        .on_copy_engines = call->comm->planner->tuning.zero_ctas != 0,
        .signature = {call->count, (uint32_t)call->root, call->kind, call->type, (uint8_t)call->op, 0},
    };
    if (call_is_transfer(call)) {
        work.signature.count *= element_bytes((enum element_type)call->type);
        work.signature.type = TYPE_U8;
    }
    if ((unsigned)call->op >= ncclNumOps)
        TRY(operator_apply(call->comm, call->op, call->name, &work));
    TRY(call_check_buffers(call, &work.signature));
    if (call->config)
        TRY(call_configure(call, &work));

    if (log_enabled(LOG_COLL | LOG_P2P))
        call_log(call, &work);
    /* As in NCCL, so that a rank with nothing to contribute may make the call or skip it. */
    if (call->count == 0 && call->kind < OPERATION_ALL_TO_ALL_V)
        return ncclSuccess;
    return call->comm->network ? call_add_multi_node(call, &work)
                               : group_add_work(call->comm, &work, call->stream);
}

static ncclResult_t call_make(const struct op_args *call)
{
    ncclResult_t result = comm_acquire_active(call->comm, call->name);
    if (result == ncclSuccess) {
        result = call_add(call);
        comm_release(call->comm);
    }
    return result == ncclSuccess ? result : group_record_error(result);
}

/* Takes `datatype`, `comm` and `stream` from the function that it is used in. */
#define CALL(operation, ...)                                                                                 \
    call_make(&(struct op_args){.name = __func__,                                                            \
                                .kind = OPERATION_##operation,                                               \
                                .type = datatype,                                                            \
                                .comm = comm,                                                                \
                                .stream = stream,                                                            \
                                __VA_ARGS__})

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    return CALL(ALL_REDUCE, .in = sendbuff, .out = recvbuff, .count = count, .op = op);
}

ncclResult_t ncclAllReduceWithBias(const void *sendbuff, void *recvbuff, size_t count,
                                   ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                                   cudaStream_t stream, const void *acc)
{
    return CALL(ALL_REDUCE_BIAS, .in = sendbuff, .out = recvbuff, .count = count, .op = op, .bias = acc);
}

ncclResult_t ncclReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream)
{
    return CALL(REDUCE, .in = sendbuff, .out = recvbuff, .count = count, .op = op, .root = root);
}

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    return CALL(REDUCE_SCATTER, .in = sendbuff, .out = recvbuff, .count = recvcount, .op = op);
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream)
{
    return CALL(ALL_GATHER, .in = sendbuff, .out = recvbuff, .count = sendcount);
}

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                           int root, ncclComm_t comm, cudaStream_t stream)
{
    return CALL(BROADCAST, .in = sendbuff, .out = recvbuff, .count = count, .root = root);
}

ncclResult_t ncclBcast(void *buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
                       cudaStream_t stream)
{
    return CALL(BROADCAST, .in = buff, .out = buff, .count = count, .root = root);
}

ncclResult_t ncclGather(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, int root,
                        ncclComm_t comm, cudaStream_t stream)
{
    return CALL(GATHER, .in = sendbuff, .out = recvbuff, .count = count, .root = root);
}

ncclResult_t ncclScatter(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                         int root, ncclComm_t comm, cudaStream_t stream)
{
    return CALL(SCATTER, .in = sendbuff, .out = recvbuff, .count = count, .root = root);
}

ncclResult_t ncclAlltoAll(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                          ncclComm_t comm, cudaStream_t stream)
{
    return CALL(ALL_TO_ALL, .in = sendbuff, .out = recvbuff, .count = count);
}

ncclResult_t ncclAllToAll(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                          ncclComm_t comm, cudaStream_t stream)
{
    return CALL(ALL_TO_ALL, .in = sendbuff, .out = recvbuff, .count = count);
}

ncclResult_t ncclAllReduceConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                                 ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t *config)
{
    return CALL(ALL_REDUCE, .in = sendbuff, .out = recvbuff, .count = count, .op = op, .config = config);
}

ncclResult_t ncclReduceConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                              ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream,
                              const ncclCollConfig_t *config)
{
    return CALL(REDUCE, .in = sendbuff, .out = recvbuff, .count = count, .op = op, .root = root,
                .config = config);
}

ncclResult_t ncclReduceScatterConfig(const void *sendbuff, void *recvbuff, size_t recvcount,
                                     ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                                     cudaStream_t stream, const ncclCollConfig_t *config)
{
    return CALL(REDUCE_SCATTER, .in = sendbuff, .out = recvbuff, .count = recvcount, .op = op,
                .config = config);
}

ncclResult_t ncclAllGatherConfig(const void *sendbuff, void *recvbuff, size_t sendcount,
                                 ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t *config)
{
    return CALL(ALL_GATHER, .in = sendbuff, .out = recvbuff, .count = sendcount, .config = config);
}

ncclResult_t ncclBroadcastConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                                 int root, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t *config)
{
    return CALL(BROADCAST, .in = sendbuff, .out = recvbuff, .count = count, .root = root, .config = config);
}

ncclResult_t ncclGatherConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                              int root, ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config)
{
    return CALL(GATHER, .in = sendbuff, .out = recvbuff, .count = count, .root = root, .config = config);
}

ncclResult_t ncclScatterConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                               int root, ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config)
{
    return CALL(SCATTER, .in = sendbuff, .out = recvbuff, .count = count, .root = root, .config = config);
}

ncclResult_t ncclAlltoAllConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                                ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config)
{
    return CALL(ALL_TO_ALL, .in = sendbuff, .out = recvbuff, .count = count, .config = config);
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    return CALL(SEND, .in = sendbuff, .count = count, .root = peer);
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    return CALL(RECV, .out = recvbuff, .count = count, .root = peer);
}

/* One side of an AlltoAllv. */
struct alltoallv_side {
    const char *buffer;
    const size_t *counts, *displacements;
};

static char *side_block(const struct alltoallv_side *side, ncclDataType_t type, int peer)
{
    if (!side->buffer || side->counts[peer] == 0)
        return NULL;
    return (char *)side->buffer + side->displacements[peer] * element_bytes((enum element_type)type);
}

/* An empty collective goes first, to detect a rank that is making a different call. */
static ncclResult_t alltoallv_add(const struct op_args *whole, const struct alltoallv_side *in,
                                  const struct alltoallv_side *out)
{
    if (!in->counts || !in->displacements)
        return error_set(ncclInvalidArgument, "%s: %s is NULL", whole->name,
                         in->counts ? "sdispls" : "sendcounts");
    if (!out->counts || !out->displacements)
        return error_set(ncclInvalidArgument, "%s: %s is NULL", whole->name,
                         out->counts ? "rdispls" : "recvcounts");
    TRY(call_add(whole));

    struct op_args send = *whole, receive = *whole;
    send.kind = OPERATION_SEND;
    receive.kind = OPERATION_RECV;
    send.is_part = receive.is_part = true;
    for (int peer = 0; peer < whole->comm->ranks; peer++) {
        send.root = receive.root = peer;
        send.count = in->counts[peer];
        send.in = side_block(in, whole->type, peer);
        receive.count = out->counts[peer];
        receive.out = side_block(out, whole->type, peer);
        TRY(call_add(&send));
        TRY(call_add(&receive));
    }
    return ncclSuccess;
}

ncclResult_t ncclAlltoAllv(const void *sendbuff, const size_t sendcounts[], const size_t sdispls[],
                           void *recvbuff, const size_t recvcounts[], const size_t rdispls[],
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream)
{
    RANGE(__func__, 0);
    struct op_args whole = {
        .name = __func__, .kind = OPERATION_ALL_TO_ALL_V, .type = datatype, .comm = comm, .stream = stream};

    TRY(group_record_error(comm_acquire_active(comm, __func__)));
    ncclGroupStart();
    ncclResult_t result =
        group_end_internal(alltoallv_add(&whole, &(struct alltoallv_side){sendbuff, sendcounts, sdispls},
                                         &(struct alltoallv_side){recvbuff, recvcounts, rdispls}));
    comm_release(comm);
    return result;
}

ncclResult_t ncclAllToAllv(const void *sendbuff, const size_t sendcounts[], const size_t sdispls[],
                           void *recvbuff, const size_t recvcounts[], const size_t rdispls[],
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream)
{
    return ncclAlltoAllv(sendbuff, sendcounts, sdispls, recvbuff, recvcounts, rdispls, datatype, comm,
                         stream);
}
