/* Sets up one-sided operations, picks each call's path, and splits calls into rounds. A *round* is the puts
 * and then waits that one kernel launch executes. */
#include <stdlib.h>

#include "libclient/comm/failure.h"
#include "libclient/memory/shared_alloc.h"
#include "libclient/rma/state.h"

static bool comm_spans_nodes(const struct ncclComm *comm)
{
    return (uint32_t)comm->ranks > comm->local_ranks;
}

/* The kernel is loaded now, since loading it later could wait for running kernels. */
ncclResult_t rma_open(struct ncclComm *comm, const struct rma_setup *setup, struct rma **opened)
{
    struct rma *rma = malloc(sizeof *rma);

    if (!rma)
        return error_from_errno("cannot allocate a communicator");
    *rma = (struct rma){
        .comm = comm,
        .setup = *setup,
        .net_context = {.member = comm->member, .device = comm->device, .reaches_gpu = setup->reaches_gpu},
        .networked = comm_spans_nodes(comm) || !setup->peer_access,
        .network_is_open = comm_spans_nodes(comm),
    };
    *opened = rma;
    if (comm->device->is_gpu)
        TRY(gpu_kernel_find(comm->device, RMA_KERNEL, 0, &rma->kernel));
    if (!comm_spans_nodes(comm) || setup->off_by >= 0)
        return ncclSuccess;
    return pages_open_key(comm->member, comm->device, KEY_SIGNALS, "ferry-signals",
                          (size_t)comm->ranks * sizeof(struct set_signal), &rma->signals);
}

ncclResult_t rma_open_network(struct rma *rma)
{
    struct network_info info;

    if (!rma->network_is_open)
        TRY(network_open(rma->comm->member, 0, &info));
    rma->network_is_open = true;
    return ncclSuccess;
}

struct net_reg_context *gin_net_reg_context(struct rma *rma)
{
    return &rma->net_context;
}

bool rma_gin_enabled(const struct rma *rma)
{
    return rma->setup.off_by < 0;
}

ncclResult_t rma_enable_device_api(struct rma *rma)
{
    if (!rma_gin_enabled(rma))
        return error_set(ncclInvalidUsage,
                         "ncclDevCommCreate: reqs needs GIN, and %s has turned that off by NCCL_GIN_ENABLE "
                         "or NCCL_GIN_TYPE",
                         rank_label(rma->comm, rma->setup.off_by).text);
    TRY(rma_open_network(rma));
    rma->device_api = true;
    return windows_net_register(rma);
}

void rma_close(struct rma *rma)
{
    if (rma)
        windows_close(rma);
}

void rma_free(struct rma *rma)
{
    if (!rma)
        return;

    struct device *device = rma->net_context.device;
    if (device->is_gpu)
        private_free(device, rma->counters, rma->counter_bytes);
    else
        free(rma->counters);
    pages_drop(device, &rma->signals);
    pages_drop(device, &rma->queue_pages);
    net_reg_context_clear(&rma->net_context);
    free(rma);
}

/* Choosing a path. */

static ncclResult_t call_place_peer(struct rma_call *call, const char *name)
{
    const struct ncclComm *comm = call->comm;
    const struct member_peer *peer = member_peer(comm->member, (int)call->op.peer);

    if (comm->rma->networked && comm->rma->setup.off_by >= 0)
        return error_set(
            ncclInvalidUsage,
            "%s: this communicator needs GIN for it, and %s has turned that off by NCCL_GIN_ENABLE or "
            "NCCL_GIN_TYPE",
            name, rank_label(comm, comm->rma->setup.off_by).text);
    call->op.local_peer =
        peer->node == member_peer(comm->member, comm->rank)->node ? (uint8_t)peer->local_rank : RMA_REMOTE;
    return ncclSuccess;
}

static uint64_t *arena_word(const struct ncclComm *comm, uint32_t owner, uint32_t writer)
{
    return (uint64_t *)(comm->rma->setup.arenas[owner] + arena_signal(writer));
}

ncclResult_t rma_resolve_put(struct rma_call *call, const struct rma_put *put)
{
    const struct ncclComm *comm = call->comm;
    struct rma_op *op = &call->op;

    TRY(call_place_peer(call, put->name));
    if (op->local_peer == RMA_REMOTE) {
        op->kind = RMA_POST;
    } else {
        op->kind = comm->rma->setup.peer_access || op->local_peer == comm->local_rank ? RMA_COPY : RMA_RELAY;
        op->signal = arena_word(comm, op->local_peer, comm->local_rank);
    }
    return put->window ? windows_resolve(call, put) : ncclSuccess;
}

ncclResult_t rma_resolve_wait(struct rma_call *call, uint64_t signals)
{
    const struct ncclComm *comm = call->comm;
    struct rma_op *op = &call->op;

    TRY(call_place_peer(call, "ncclWaitSignal"));
    op->kind = RMA_WAIT;
    op->amount = signals;
    op->signal = op->local_peer == RMA_REMOTE
                     ? &((struct set_signal *)comm->rma->signals.device_address)[op->peer].value
                     : arena_word(comm, comm->local_rank, op->local_peer);
    return ncclSuccess;
}

/* Running. */

static ncclResult_t counters_make(struct rma *rma)
{
    struct device *device = rma->comm->device;
    void *counters = NULL;

    rma->counter_bytes = sizeof(struct rma_counters) + (size_t)rma->comm->ranks * sizeof(struct rma_tally);
    if (device->is_gpu)
        TRY(private_alloc(device, rma->counter_bytes, &counters));
    else if (!(counters = calloc(1, rma->counter_bytes)))
        return error_from_errno("cannot allocate the counters of one-sided operations");
    __atomic_store_n(&rma->counters, counters, __ATOMIC_RELEASE);
    return ncclSuccess;
}

size_t rma_device_bytes(const struct rma *rma)
{
    const void *counters = __atomic_load_n(&rma->counters, __ATOMIC_ACQUIRE);
    return counters ? private_bytes(counters, rma->counter_bytes) : 0;
}

static ncclResult_t batch_prepare(const struct rma_batch *batch)
{
    struct rma *rma = batch->rma;

    TRY(comm_check_not_suspended(rma->comm, "a one-sided call"));
    if (!rma->counters)
        TRY(counters_make(rma));
    for (const struct rma_call *call = batch->next; call < batch->end && !rma->queue; call++)
        if (call->op.kind == RMA_POST || (call->op.kind == RMA_RELAY && call->op.amount))
            TRY(pages_open_queue(rma->comm->member, rma->comm->device, &rma->queue_pages, &rma->queue));
    return ncclSuccess;
}

/* A put that follows a wait may depend on it, and so starts a round. */
void round_take(struct rma_round *round, struct rma_batch *batch)
{
    struct rma *rma = batch->rma;
    struct status_page *status = rma->setup.device_status;
    bool waits = false;

    round->writer =
        (struct ferry_writer){rma->queue_pages.device_address, &rma->counters->tickets, &status->error};
    round->tallies = rma->counters->tallies;
    round->rank = (uint32_t)rma->comm->rank;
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
        pthread_mutex_lock(&batches[index].rma->comm->launch_lock);
    for (size_t index = 0; index < count && result == ncclSuccess; index++)
        result = batch_prepare(&batches[index]);
    if (result == ncclSuccess)
        result =
            (batches->rma->comm->device->is_gpu ? batches_run_on_gpu : batches_run_on_host)(batches, count);
    for (size_t index = 0; index < count; index++)
        pthread_mutex_unlock(&batches[index].rma->comm->launch_lock);
    for (size_t index = 0; index < count && result == ncclSuccess; index++)
        if (batches[index].failed)
            result = failure_report(batches[index].rma->comm);
    return result;
}

/* Sorts by communicator address, which is the order in which all threads take launch locks. */
static int call_compare(const void *left, const void *right)
{
    const struct rma_call *a = left, *b = right;

    if (a->comm != b->comm)
        return (uintptr_t)a->comm < (uintptr_t)b->comm ? -1 : 1;
    return (a->serial > b->serial) - (a->serial < b->serial);
}

ncclResult_t rma_run(struct rma_call *calls, size_t count)
{
    struct rma_batch only = {.rma = calls->comm->rma, .next = calls, .end = calls + 1};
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
            batches[batch_count++] = (struct rma_batch){.rma = call->comm->rma, .next = call};
        batches[batch_count - 1].end = call + 1;
    }
    ncclResult_t result = batches_run(batches, batch_count);
    free(batches);
    return result;
}
