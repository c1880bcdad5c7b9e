/* Asks the planner about a call, without making it. */
#include "libclient/api/selection.h"

#include <stdio.h>

#include "kernels/reduction.h"
#include "libclient/comm/comm.h"
#include "libclient/runtime/error.h"

static ncclResult_t answer_make(const struct ncclComm *comm, struct signature signature,
                                struct selection_answer *answer)
{
    const struct planner *planner = comm->planner;
    struct work work = {.signature = signature};

    if (comm->network)
        return error_set(ncclInvalidUsage,
                         "the selection table is for ranks on one node, and these span several");
    struct plan plan = planner_cut(planner, &work, planner->tuning.channels);
    uint32_t limit = select_choice(planner, &signature).max_channels;
    *answer = (struct selection_answer){
        .key = planner->selection.key,
        .most_channels = planner->tuning.channels,
        .protocol = planner_chooses_copies(planner, &work) ? TUNING_PROTOCOL_COPY
                    : plan.ll                              ? TUNING_PROTOCOL_LL
                                                           : TUNING_PROTOCOL_SIMPLE,
        .channels = work.channels,
        .channel_limit = limit ? limit : planner->tuning.channels,
    };
    snprintf(answer->algorithm, sizeof answer->algorithm, "%s", plan.algorithm->name);
    for (const struct algorithm *const *each = algorithms; *each; each++)
        if ((*each)->kind == signature.kind && answer->rival_count < SELECTION_MAX_RIVALS)
            answer->rivals[answer->rival_count++] =
                (struct selection_rival){(*each)->name, (*each)->has_ll, (*each)->reorders};
    return ncclSuccess;
}

ncclResult_t ferrySelectionInternal(ncclComm_t comm, uint32_t kind, size_t count, ncclDataType_t type,
                                    struct selection_answer *answer)
{
    TRY(comm_acquire_initialized(comm, __func__));
    ncclResult_t result = answer_make(
        comm,
        (struct signature){.count = count, .kind = (uint8_t)kind, .type = (uint8_t)type, .op = REDUCE_SUM},
        answer);
    comm_release(comm);
    return result;
}
