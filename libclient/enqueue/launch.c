/*
 * The path from an API call to the engine. For each communicator:
 *
 * 1. pair sends to self with their receives;
 * 2. sort the operations into queues: one for collectives, and one for each peer and direction;
 * 3. look up each operation's registered buffers, and plan it;
 * 4. hand the batch to the engine.
 */
#include "libclient/enqueue/launch.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "libclient/algo/network.h"
#include "libclient/comm/failure.h"
#include "libclient/comm/resources.h"
#include "libclient/enqueue/dependencies.h"
#include "libclient/enqueue/norm.h"
#include "libclient/reg/registry.h"
#include "libclient/runtime/error.h"
#include "libclient/runtime/runtime.h"

static bool is_to_self(const struct ncclComm *comm, const struct work *work, enum operation_kind kind)
{
    return work->signature.kind == kind && work->signature.root == comm->local_rank && !work->is_remote;
}

static ncclResult_t refuse_unpaired(const struct ncclComm *comm, const struct work *work)
{
    bool sends = work->signature.kind == OPERATION_SEND;
    return error_set(ncclInvalidUsage, "rank %d has a %s itself, and no %s for it in the same group",
                     comm->rank, sends ? "send to" : "recv from", sends ? "recv" : "send");
}

/* Counts collectives, so that if this rank dies the daemon knows which ones it never started. */
static void work_count(struct status_page *status, const struct work *work)
{
    uint64_t count = __atomic_load_n(&status->collectives, __ATOMIC_RELAXED);
    bool is_transfer = work->signature.kind == OPERATION_SEND || work->signature.kind == OPERATION_RECV;

    __atomic_store_n(&status->collectives, count + !count + !is_transfer, __ATOMIC_RELAXED);
}

static ncclResult_t work_prepare(struct ncclComm *comm, struct work *work, void *stream)
{
    uint32_t ranks = (uint32_t)comm->ranks, rank = (uint32_t)comm->rank;
    uint64_t in_bytes = work->in ? signature_input_bytes(&work->signature, ranks, rank) : 0;
    uint64_t out_bytes = work->out ? signature_output_bytes(&work->signature, ranks, rank) : 0;

    registry_lookup(comm->registry, work, in_bytes, out_bytes, stream);
    if (!plan_cache_plan(&comm->resources->plans, comm->planner, work))
        return error_from_errno("cannot allocate a schedule");
    if (work->direct)
        registry_lookup_network(comm->registry, work, in_bytes, out_bytes, stream);
    work_count(comm->status, work);
    comm->may_have_backlog |= work->wait_us || work->defers;
    return ncclSuccess;
}

static ncclResult_t norm_prepare(struct ncclComm *comm, struct work *work, struct norm *norm, void *stream)
{
    if (norm_fuse(comm, work, norm))
        work_count(comm->status, work);
    else
        TRY(work_prepare(comm, work, stream));
    norm_sign(comm, work, norm);
    return ncclSuccess;
}

/* On a GPU the operations have only been enqueued, so a later call reports their failure. */
static ncclResult_t launch_result(struct ncclComm *comm)
{
    return comm->device->is_gpu ? ncclSuccess : failure_report(comm);
}

ncclResult_t launch_one(struct ncclComm *comm, struct work *work, void *stream)
{
    struct batch batch = {comm->engine, work, 1, &stream, 1, NULL, NULL};
    struct device_scope scope;

    if (is_to_self(comm, work, OPERATION_SEND) || is_to_self(comm, work, OPERATION_RECV))
        return refuse_unpaired(comm, work);
    TRY(device_enter(comm->device, &scope));
    work->queue_end = 1;

    pthread_mutex_lock(&comm->launch_lock);
    ncclResult_t result = comm_check_not_suspended(comm, operation_name(work->signature.kind));
    if (result == ncclSuccess)
        result = work_prepare(comm, work, stream);
    if (result == ncclSuccess)
        result = comm->engines->run(&batch, 1);
    registry_launched(comm->registry);
    pthread_mutex_unlock(&comm->launch_lock);

    device_leave(&scope);
    return result == ncclSuccess ? launch_result(comm) : result;
}

static struct work *ops_next_to_self(const struct group_ops *ops, enum operation_kind kind, uint32_t *index)
{
    while (*index < ops->count) {
        struct work *work = &ops->entries[(*index)++].work;
        if (is_to_self(ops->comm, work, kind))
            return work;
    }
    return NULL;
}

/* Merges each receive from this rank into the matching send to it, which then runs as a local copy. */
static ncclResult_t ops_pair_self(const struct group_ops *ops)
{
    for (uint32_t sends = 0, receives = 0, after = 0;;) {
        struct work *send = ops_next_to_self(ops, OPERATION_SEND, &sends);
        struct work *receive = ops_next_to_self(ops, OPERATION_RECV, &receives);
        if (!send && !receive)
            return ncclSuccess;
        if (!send || !receive)
            return refuse_unpaired(ops->comm, send ? send : receive);
        if (send->signature.count != receive->signature.count && !ops->comm->planner->tuning.sizes_may_differ)
            return error_set(ncclInvalidUsage,
                             "a send and its receive differ in size (count times datatype): rank %d sends "
                             "itself %" PRIu64 " bytes, and receives %" PRIu64 SIZE_MISMATCH_ADVICE,
                             ops->comm->rank, send->signature.count, receive->signature.count);
        send->out = receive->out;
        send->signature.count = MIN(send->signature.count, receive->signature.count);
        send->after = after = MAX(after, MAX(send->after, receive->after));
        if (!send->before || (receive->before && receive->before < send->before))
            send->before = receive->before;
        if (send->before && send->before <= after)
            return error_set(ncclInvalidUsage,
                             "a collective of the group must run between a send of rank %d to itself and its "
                             "receive, since they share memory; call the two side by side",
                             ops->comm->rank);
    }
}

/*
 * Orders peers by ring distance, so that ranks do not all start with the same one. Across nodes the order is
 * that of kernels/net/work_partition.h, with receives first: their grants must not queue behind sent data.
 */
static uint32_t queue_of(const struct ncclComm *comm, const struct work *work)
{
    uint32_t ranks = work->is_remote ? (uint32_t)comm->ranks : comm->local_ranks;
    uint32_t me = work->is_remote ? (uint32_t)comm->rank : comm->local_rank, peer = work->signature.root;
    bool receives = work->signature.kind == OPERATION_RECV;

    if (!receives && work->signature.kind != OPERATION_SEND)
        return comm->network ? 2 * ranks : 0;

    uint32_t from = receives ? peer : me, to = receives ? me : peer;
    uint32_t distance = to > from ? to - from : to + ranks - from;
    return work->is_remote
               ? 2 * comm->local_ranks + (distance + !receives * ranks) * P2P_MAX_CHANNELS(ranks) +
                     work->first_channel
               : distance + receives * ranks;
}

struct sort_key {
    uint32_t queue, index;
};

static int sort_key_compare(const void *left, const void *right)
{
    const struct sort_key *a = left, *b = right;
    return a->queue != b->queue ? (int)(a->queue - b->queue) : (int)(a->index - b->index);
}

/* Most groups are in order already. */
static void keys_sort(struct sort_key *keys, uint32_t count)
{
    for (uint32_t at = 1; at < count; at++)
        if (keys[at].queue < keys[at - 1].queue)
            return qsort(keys, count, sizeof *keys, sort_key_compare);
}

/* Keeps each queue in call order. `works`, `streams` and `keys` need room for all of `ops`. */
static ncclResult_t ops_sort(const struct group_ops *ops, struct work *works, void **streams,
                             struct sort_key *keys, struct batch *batch)
{
    struct ncclComm *comm = ops->comm;
    struct device_scope scope;

    *batch = (struct batch){.engine = comm->engine, .works = works, .streams = streams};
    for (uint32_t index = 0; index < ops->count; index++) {
        const struct group_op *entry = &ops->entries[index];
        batch_add_stream(batch, streams, entry->stream);
        if (!is_to_self(comm, &entry->work, OPERATION_RECV)) /* its send does the copy */
            keys[batch->work_count++] = (struct sort_key){queue_of(comm, &entry->work), index};
    }
    keys_sort(keys, batch->work_count);

    TRY(device_enter(comm->device, &scope));
    ncclResult_t result = ncclSuccess;
    for (uint32_t at = 0, end = 0; at < batch->work_count && result == ncclSuccess; at++) {
        struct group_op *entry = &ops->entries[keys[at].index];
        while (end < batch->work_count && keys[end].queue <= keys[at].queue)
            end++;
        works[at] = entry->work;
        works[at].queue_end = end;
        works[at].signature.grouped = ops->count > MAX(entry->work.channels, 1);
        batch->norm = entry->norm.rows ? &entry->norm : NULL;
        result = batch->norm ? norm_prepare(comm, &works[at], &entry->norm, entry->stream)
                             : work_prepare(comm, &works[at], entry->stream);
    }
    device_leave(&scope);
    TRY(result);
    for (uint32_t index = 0; index < ops->other_stream_count; index++)
        batch_add_stream(batch, streams, ops->other_streams[index]);
    dependencies_count(works, batch->work_count);
    return ncclSuccess;
}

/* Locks in address order, since another thread's group may need the same communicators. */
static void launch_locks_take(const struct group_ops *comm_ops, size_t count)
{
    for (uintptr_t last = 0;;) {
        struct ncclComm *next = NULL;
        for (const struct group_ops *ops = comm_ops; ops < comm_ops + count; ops++)
            if ((uintptr_t)ops->comm > last && (!next || (uintptr_t)ops->comm < (uintptr_t)next))
                next = ops->comm;
        if (!next)
            return;
        pthread_mutex_lock(&next->launch_lock);
        last = (uintptr_t)next;
    }
}

static size_t ops_size(const struct group_ops *ops)
{
    return (size_t)ops->count + ops->other_stream_count;
}

/* `batches` is followed in memory by room for `total` works, streams and sort keys. */
static ncclResult_t batches_run(const struct group_ops *comm_ops, size_t count, struct batch *batches,
                                size_t total)
{
    struct work *works = (struct work *)(batches + count);
    void **streams = (void **)(works + total);
    struct sort_key *keys = (struct sort_key *)(streams + total);

    for (size_t index = 0; index < count; index++) {
        TRY(comm_check_not_suspended(comm_ops[index].comm, "ncclGroupEnd"));
        TRY(ops_sort(&comm_ops[index], works, streams, keys, &batches[index]));
        works += ops_size(&comm_ops[index]);
        streams += ops_size(&comm_ops[index]);
    }
    TRY(comm_ops->comm->engines->run(batches, count));
    return norms_finish(comm_ops, batches, count);
}

ncclResult_t launch_group(struct group_ops *comm_ops, size_t count)
{
    size_t total = 0;

    for (size_t index = 0; index < count; index++) {
        TRY(dependencies_find(&comm_ops[index]));
        TRY(ops_pair_self(&comm_ops[index]));
        total += ops_size(&comm_ops[index]);
    }
    struct batch *batches = malloc(count * sizeof *batches +
                                   total * (sizeof(struct work) + sizeof(void *) + sizeof(struct sort_key)));
    if (!batches)
        return error_from_errno("cannot allocate a group of %zu operations", total);

    launch_locks_take(comm_ops, count);
    ncclResult_t result = batches_run(comm_ops, count, batches, total);
    for (size_t index = 0; index < count; index++) {
        registry_launched(comm_ops[index].comm->registry);
        pthread_mutex_unlock(&comm_ops[index].comm->launch_lock);
    }
    free(batches);

    for (size_t index = 0; index < count && result == ncclSuccess; index++)
        result = launch_result(comm_ops[index].comm);
    return result;
}
