#include "libclient/enqueue/norm.h"

#include "kernels/cpu/norm.h"
#include "libclient/algo/algorithm.h"
#include "libclient/algo/norm.h"
#include "libclient/exec/gpu_norm.h"
#include "libclient/runtime/runtime.h"

/* The same on all ranks. */
static bool comm_can_fuse(const struct ncclComm *comm)
{
    return comm->device->is_gpu && !comm->network && comm->ranks > 1 && comm->planner->tuning.run_at_once;
}

/* A row's sum must not depend on its place in the batch, even if the user has selected a ring. */
static void order_keep(const struct planner *planner, struct work *work)
{
    if (!select_choice(planner, &work->signature).algorithm->reorders)
        return;
    work->selected = SELECTED_FIRST;
    while (select_for_call(OPERATION_ALL_REDUCE, work->selected).algorithm != &all_reduce_twoshot)
        work->selected++;
}

bool norm_fuse(const struct ncclComm *comm, struct work *work, struct norm *norm)
{
    if (comm_can_fuse(comm) && all_reduce_norm_plan(comm->planner, norm, work))
        norm->sum = NULL;
    else if (!comm->network && comm->ranks > 1)
        order_keep(comm->planner, work);
    return !norm->sum;
}

/* Executors only compare and record these two fields. Between nodes a root must be a rank. */
void norm_sign(const struct ncclComm *comm, struct work *work, const struct norm *norm)
{
    work->signature.kind = OPERATION_ALL_REDUCE_NORM;
    work->signature.root = comm->network ? 0 : (uint32_t)least(norm->hidden, STATUS_MAX_RANKS - 1);
}

ncclResult_t norms_finish(const struct group_ops *comm_ops, struct batch *batches, size_t count)
{
    size_t on_gpus = 0;

    for (size_t index = 0; index < count; index++) {
        const struct ncclComm *comm = comm_ops[index].comm;
        const struct norm *norm = batches[index].norm;
        if (!norm || !norm->sum)
            continue;
        if (comm->device->is_gpu)
            batches[on_gpus++] = batches[index];
        else if (!__atomic_load_n(&comm->status->error, __ATOMIC_ACQUIRE))
            cpu_norm(norm);
    }
    return on_gpus ? gpu_norms_run(batches, on_gpus) : ncclSuccess;
}
