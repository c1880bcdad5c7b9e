/* A communicator's part in one-sided calls: its life, the route of each call, and their sorting into rounds.
 */
#include <stdlib.h>

#include "libclient/comm/report.h"
#include "libclient/gin/state.h"
#include "libclient/memory/shared_alloc.h"

static bool comm_spans_nodes(const struct ncclComm *comm)
{
    return (uint32_t)comm->ranks > comm->local_ranks;
}

/* The kernel is loaded now, since that may wait for others that are running. */
ncclResult_t gin_open(struct ncclComm *comm, const struct gin_setup *setup, struct gin **opened)
{
    struct gin *gin = malloc(sizeof *gin);

    if (!gin)
        return error_from_errno("cannot allocate a communicator");
    *gin = (struct gin){
        .comm = comm,
        .setup = *setup,
        .net_context = {.member = comm->member, .device = comm->device, .reaches_gpu = setup->reaches_gpu},
        .networked = comm_spans_nodes(comm) || !setup->peer_access,
        .network_is_open = comm_spans_nodes(comm),
    };
    *opened = gin;
    if (comm->device->is_gpu)
        TRY(gpu_kernel_find(comm->device, RMA_KERNEL, 0, &gin->kernel));
    if (!comm_spans_nodes(comm) || setup->off_by >= 0)
        return ncclSuccess;
    return pages_open_key(comm->member, comm->device, KEY_SIGNALS, "ferry-signals",
                          (size_t)comm->ranks * sizeof(uint64_t), &gin->signals);
}

ncclResult_t gin_open_network(struct gin *gin)
{
    struct network_info info;

    if (!gin->network_is_open)
        TRY(network_open(gin->comm->member, 0, &info));
    gin->network_is_open = true;
    return ncclSuccess;
}

struct net_reg_context *gin_net_reg_context(struct gin *gin)
{
    return &gin->net_context;
}

bool gin_is_on(const struct gin *gin)
{
    return gin->setup.off_by < 0;
}

ncclResult_t gin_serve_kernels(struct gin *gin)
{
    if (!gin_is_on(gin))
        return error_set(ncclInvalidUsage,
                         "ncclDevCommCreate: reqs needs GIN, and %s has turned that off by NCCL_GIN_ENABLE "
                         "or NCCL_GIN_TYPE",
                         rank_label(gin->comm, gin->setup.off_by).text);
    TRY(gin_open_network(gin));
    gin->serves_kernels = true;
    return windows_expose(gin);
}

void gin_close(struct gin *gin)
{
    if (gin)
        windows_close(gin);
}

void gin_free(struct gin *gin)
{
    if (!gin)
        return;

    struct device *device = gin->net_context.device;
    if (device->is_gpu)
        private_free(device, gin->counters, gin->counter_bytes);
    else
        free(gin->counters);
    pages_drop(device, &gin->signals);
    pages_drop(device, &gin->queue_pages);
    net_reg_context_clear(&gin->net_context);
    free(gin);
}

/* Routes. */

static ncclResult_t call_place_peer(struct rma_call *call, const char *name)
{
    const struct ncclComm *comm = call->comm;
    const struct member_peer *peer = member_peer(comm->member, (int)call->op.peer);

    if (comm->gin->networked && comm->gin->setup.off_by >= 0)
        return error_set(
            ncclInvalidUsage,
            "%s: this communicator needs GIN for it, and %s has turned that off by NCCL_GIN_ENABLE or "
            "NCCL_GIN_TYPE",
            name, rank_label(comm, comm->gin->setup.off_by).text);
    call->op.local_peer =
        peer->node == member_peer(comm->member, comm->rank)->node ? (uint8_t)peer->local_rank : RMA_REMOTE;
    return ncclSuccess;
}

static uint64_t *arena_word(const struct ncclComm *comm, uint32_t owner, uint32_t writer)
{
    return (uint64_t *)(comm->gin->setup.arenas[owner] + arena_signal(writer));
}

ncclResult_t gin_resolve_put(struct rma_call *call, const struct rma_put *put)
{
    const struct ncclComm *comm = call->comm;
    struct rma_op *op = &call->op;

    TRY(call_place_peer(call, put->name));
    if (op->local_peer == RMA_REMOTE) {
        op->kind = RMA_POST;
    } else {
        op->kind = comm->gin->setup.peer_access || op->local_peer == comm->local_rank ? RMA_COPY : RMA_RELAY;
        op->signal = arena_word(comm, op->local_peer, comm->local_rank);
    }
    return put->window ? windows_resolve(call, put) : ncclSuccess;
}

ncclResult_t gin_resolve_wait(struct rma_call *call, uint64_t signals)
{
    const struct ncclComm *comm = call->comm;
    struct rma_op *op = &call->op;

    TRY(call_place_peer(call, "ncclWaitSignal"));
    op->kind = RMA_WAIT;
    op->amount = signals;
    op->signal = op->local_peer == RMA_REMOTE ? (uint64_t *)comm->gin->signals.device_address + op->peer
                                              : arena_word(comm, comm->local_rank, op->local_peer);
    return ncclSuccess;
}

/* Running. */

static ncclResult_t counters_make(struct gin *gin)
{
    struct device *device = gin->comm->device;
    void *counters = NULL;

    gin->counter_bytes = sizeof(struct rma_counters) + (size_t)gin->comm->ranks * sizeof(struct rma_tally);
    if (device->is_gpu)
        TRY(private_alloc(device, gin->counter_bytes, &counters));
    else if (!(counters = calloc(1, gin->counter_bytes)))
        return error_from_errno("cannot allocate the counters of one-sided operations");
    __atomic_store_n(&gin->counters, counters, __ATOMIC_RELEASE);
    return ncclSuccess;
}

size_t gin_device_bytes(const struct gin *gin)
{
    const void *counters = __atomic_load_n(&gin->counters, __ATOMIC_ACQUIRE);
    return counters ? private_bytes(counters, gin->counter_bytes) : 0;
}

static ncclResult_t batch_prepare(const struct rma_batch *batch)
{
    struct gin *gin = batch->gin;

    TRY(comm_check_awake(gin->comm, "a one-sided call"));
    if (!gin->counters)
        TRY(counters_make(gin));
    for (const struct rma_call *call = batch->next; call < batch->end && !gin->queue; call++)
        if (call->op.kind == RMA_POST || (call->op.kind == RMA_RELAY && call->op.amount))
            TRY(pages_open_queue(gin->comm->member, gin->comm->device, &gin->queue_pages, &gin->queue));
    return ncclSuccess;
}

/* A put that follows a wait may depend on it, and so starts a round. */
void round_take(struct rma_round *round, struct rma_batch *batch)
{
    struct gin *gin = batch->gin;
    struct status_page *status = gin->setup.device_status;
    bool waits = false;

    round->writer =
        (struct ferry_writer){gin->queue_pages.device_address, &gin->counters->tickets, &status->error};
    round->tallies = gin->counters->tallies;
    round->rank = (uint32_t)gin->comm->rank;
    for (round->count = 0; round->count < RMA_ROUND_OPS && batch->next < batch->end; batch->next++) {
        if (waits && batch->next->op.kind != RMA_WAIT)
            break;
        waits = batch->next->op.kind == RMA_WAIT;
        round->ops[round->count++] = batch->next->op;
    }
}

static ncclResult_t batches_run(struct rma_batch *batches, size_t count)
{
    ncclResult_t result = ncclSuccess;

    for (size_t index = 0; index < count; index++)
        pthread_mutex_lock(&batches[index].gin->comm->turn);
    for (size_t index = 0; index < count && result == ncclSuccess; index++)
        result = batch_prepare(&batches[index]);
    if (result == ncclSuccess)
        result =
            (batches->gin->comm->device->is_gpu ? batches_run_on_gpu : batches_run_on_host)(batches, count);
    for (size_t index = 0; index < count; index++)
        pthread_mutex_unlock(&batches[index].gin->comm->turn);
    for (size_t index = 0; index < count && result == ncclSuccess; index++)
        if (batches[index].failed)
            result = failure_report(batches[index].gin->comm);
    return result;
}

/* By rising address, which is the order in which every thread takes turns. */
static int call_compare(const void *left, const void *right)
{
    const struct rma_call *a = left, *b = right;

    if (a->comm != b->comm)
        return (uintptr_t)a->comm < (uintptr_t)b->comm ? -1 : 1;
    return (a->serial > b->serial) - (a->serial < b->serial);
}

ncclResult_t gin_run(struct rma_call *calls, size_t count)
{
    struct rma_batch only = {.gin = calls->comm->gin, .next = calls, .end = calls + 1};
    size_t batch_count = 0;

    if (count == 1)
        return batches_run(&only, 1);
    struct rma_batch *batches = calloc(count, sizeof *batches);
    if (!batches)
        return error_from_errno("cannot allocate a group of %zu one-sided operations", count);

    for (size_t index = 0; index < count; index++)
        calls[index].serial = index;
    qsort(calls, count, sizeof *calls, call_compare);
    for (const struct rma_call *call = calls; call < calls + count; call++) {
        if (call == calls || call->comm != call[-1].comm)
            batches[batch_count++] = (struct rma_batch){.gin = call->comm->gin, .next = call};
        batches[batch_count - 1].end = call + 1;
    }
    ncclResult_t result = batches_run(batches, batch_count);
    free(batches);
    return result;
}
