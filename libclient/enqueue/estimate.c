/* Applies the planner's cost model to a group's calls. */
#include "libclient/enqueue/estimate.h"

#include <sys/param.h>

#include "kernels/reduction.h"
#include "libclient/algo/cost.h"
#include "libclient/comm/resources.h"
#include "libclient/enqueue/footprint.h"
#include "libclient/reg/registry.h"

static struct cost cost_start(const struct ncclComm *comm)
{
    const struct net_resources *net = comm->resources->net;
    const struct network_info *link = net ? &net->info : &(struct network_info){0};
    struct cost cost = {.planner = comm->planner,
                        .rates = cost_rates_for(comm->device->is_gpu, link->megabits, link->rdma)};

    if (comm->device->is_gpu)
        cost.rates.sharers = MAX(comm->gpu_sharers, 1);
    return cost;
}

/* A call that crosses nodes counts as registered on all ranks if it is on this one. */
static bool work_is_registered(const struct ncclComm *comm, const struct work *work)
{
    struct footprint footprint = footprint_of_work(comm, work);

    for (int at = FOOTPRINT_OUTPUT; at <= FOOTPRINT_INPUT; at++)
        if (footprint.ranges[at].end &&
            !registry_has_net_key(comm->registry, footprint.ranges[at].begin, footprint.ranges[at].end))
            return false;
    return true;
}

double estimate_ops(const struct group_ops *comm_ops, size_t count)
{
    double longest = 0;

    for (const struct group_ops *ops = comm_ops; ops < comm_ops + count; ops++) {
        struct cost cost = cost_start(ops->comm);
        for (uint32_t index = 0; index < ops->count; index++)
            cost_add(&cost, &ops->entries[index].work,
                     work_is_registered(ops->comm, &ops->entries[index].work));
        longest = MAX(longest, cost_microseconds(&cost));
    }
    return longest;
}

/* A put counts as a send, and a wait as an empty receive. */
static struct work transfer_like(const struct rma_op *op)
{
    bool waits = op->kind == RMA_WAIT, remote = op->local_peer == RMA_REMOTE;

    return (struct work){.signature = {.count = waits ? 0 : op->amount,
                                       .root = remote ? op->peer : op->local_peer,
                                       .kind = waits ? OPERATION_RECV : OPERATION_SEND,
                                       .type = TYPE_U8},
                         .is_remote = remote};
}

static bool is_first_on_its_comm(const struct rma_call *calls, size_t index)
{
    for (size_t earlier = index; earlier-- > 0;)
        if (calls[earlier].comm == calls[index].comm)
            return false;
    return true;
}

double estimate_one_sided(const struct rma_call *calls, size_t count)
{
    double longest = 0;

    for (size_t first = 0; first < count; first++) {
        if (!is_first_on_its_comm(calls, first))
            continue;
        struct cost cost = cost_start(calls[first].comm);
        for (size_t index = first; index < count; index++) {
            struct work work = transfer_like(&calls[index].op);
            if (calls[index].comm == calls[first].comm)
                cost_add(&cost, &work, true);
        }
        longest = MAX(longest, cost_microseconds(&cost));
    }
    return longest;
}
