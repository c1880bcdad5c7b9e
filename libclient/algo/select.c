#include "libclient/algo/select.h"

#include "libclient/algo/planner.h"

static const struct algorithm *algorithm_choose(const struct planner *planner,
                                                const struct signature *signature)
{
    const struct tuning *tuning = &planner->tuning;
    uint32_t ranks = planner->layout.ranks;
    uint64_t bytes = signature_bytes(signature);
    bool oneshot = ranks == 2 || bytes * (ranks - 1) <= tuning->oneshot_bytes;

    switch (signature->kind) {
    case OPERATION_ALL_REDUCE:
        if (ranks == 2)
            oneshot = bytes <= tuning->pair_oneshot_bytes;
        return oneshot ? &all_reduce_oneshot : &all_reduce_twoshot;
    case OPERATION_ALL_REDUCE_BIAS:
        return &all_reduce_bias;
    case OPERATION_REDUCE:
        /* Only with one shot can the other ranks run ahead of the root. */
        return oneshot || bytes <= tuning->root_ahead_bytes ? &reduce_oneshot : &reduce_twoshot;
    case OPERATION_BROADCAST:
        return oneshot ? &broadcast_oneshot : &broadcast_twoshot;
    case OPERATION_REDUCE_SCATTER:
        return &reduce_scatter_oneshot;
    case OPERATION_ALL_GATHER:
        return &all_gather_oneshot;
    case OPERATION_GATHER:
        return &gather_oneshot;
    case OPERATION_SCATTER:
        return &scatter_oneshot;
    case OPERATION_SEND:
    case OPERATION_RECV:
        return &send_receive;
    default:
        return &all_to_all_oneshot;
    }
}

struct choice select_choice(const struct planner *planner, const struct signature *signature)
{
    const struct algorithm *algorithm = algorithm_choose(planner, signature);
    uint64_t to_each_peer = signature_bytes(signature);

    if (algorithm->cut == BLOCKS_SLICES)
        to_each_peer = planner->tuning.pushes ? UINT64_MAX : 2 * to_each_peer / planner->layout.ranks;
    return (struct choice){algorithm, .ll = to_each_peer <= planner->tuning.ll_message_bytes};
}
