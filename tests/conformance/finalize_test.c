/* Whom ncclCommFinalize waits for. */
#include "tests/conformance/conformance.h"

#include "tests/support/clock.h"

TestSuite(finalize, .timeout = TEST_SECONDS);

enum { EVENT_FINALIZING, EVENT_LATE_CALL, EVENT_FINALIZED };

/* Rank 1 is late, rank 2 destroys without finalizing, and the other node calls only once rank 0 has returned.
 */
static void late_rank_check(struct rank *rank)
{
    struct context context = context_open(rank);

    context_exercise(&context);
    if (rank->index == 0) {
        job_post(rank->job, EVENT_FINALIZING);
        CHECK_NCCL(ncclCommFinalize(context.comm));
        CHECKF(job_posted(rank->job, EVENT_LATE_CALL), "it returned before rank 1 had called it");
        job_post(rank->job, EVENT_FINALIZED);
    } else if (rank->index == 1) {
        job_await(rank->job, EVENT_FINALIZING, 1);
        clock_sleep(0.8);
        job_post(rank->job, EVENT_LATE_CALL);
        CHECK_NCCL(ncclCommFinalize(context.comm));
    } else if (rank->index > 2) {
        job_await(rank->job, EVENT_FINALIZED, 1);
        CHECK_NCCL(ncclCommFinalize(context.comm));
    }
    context_close(&context);
}

Test(finalize, waits_for_the_ranks_of_its_node_that_have_not_left)
{
    nodes_run(2, 6, late_rank_check);
}

static void needed_rank_check(struct rank *rank)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm = NULL;
    ncclResult_t state = ncclInProgress;

    config.blocking = 0;
    context_choose_device(rank->index);
    ncclCommInitRankConfig(&comm, 2, context_share_id(rank), rank->index, &config);
    CHECK_EVENTUALLY(!ncclCommGetAsyncError(comm, &state) && state == ncclSuccess, JOB_SECONDS);
    struct context context = context_adopt(rank, comm);
    if (rank->index == 0) {
        CHECK_EQ(ncclCommFinalize(comm), ncclInProgress);
        job_post(rank->job, EVENT_FINALIZING);
        CHECK_EVENTUALLY(!ncclCommGetAsyncError(comm, &state) && state == ncclSuccess, JOB_SECONDS);
    } else {
        job_await(rank->job, EVENT_FINALIZING, 1);
        CHECK_REFUSED(outcome_await(&context, element_sum(&context, ncclInt8)), ncclRemoteError, "rank 0");
    }
    rank_barrier(rank);
    CHECK_NCCL(ncclCommAbort(comm));
    context.comm = NULL;
    context_close(&context);
}

Test(finalize, fails_an_operation_that_still_needs_the_rank)
{
    nodes_run(1, 2, needed_rank_check);
}

/* Rank 1 keeps the communicator, as if to shrink it. Rank 0 stands for one whose call had succeeded. */
static void failed_split_check(struct rank *rank)
{
    struct context context = context_open(rank);

    rank_barrier(rank);
    if (rank->index == 0) {
        job_await(rank->job, EVENT_LATE_CALL, 1);
        CHECK_NCCL(ncclCommFinalize(context.comm));
        job_post(rank->job, EVENT_FINALIZED);
    } else if (rank->index == 1) {
        CHECK_REFUSED(ncclCommSplit(context.comm, 0, 0, &(ncclComm_t){0}, NULL), ncclRemoteError, "aborted");
        job_post(rank->job, EVENT_LATE_CALL);
        job_await(rank->job, EVENT_FINALIZED, 1);
    }
    context_abort(&context);
}

Test(finalize, waits_for_no_rank_whose_split_has_failed)
{
    nodes_run(1, 3, failed_split_check);
}

static void one_thread_check(struct rank *rank)
{
    int devices[2] = {context_choose_device(0), context_choose_device(1)};
    ncclComm_t comms[2];

    (void)rank;
    CHECK_NCCL(ncclCommInitAll(comms, 2, devices));
    for (int index = 0; index < 2; index++) {
        CHECK_NCCL(ncclCommFinalize(comms[index]));
        CHECK_NCCL(ncclCommDestroy(comms[index]));
    }
}

Test(finalize, does_not_wait_for_ranks_of_the_same_process)
{
    nodes_run(1, 1, one_thread_check);
}

static void two_ranks_each_check(struct rank *rank)
{
    ncclUniqueId id = context_share_id(rank);
    ncclComm_t comms[2];

    CHECK_NCCL(ncclGroupStart());
    for (int index = 0; index < 2; index++) {
        context_choose_device(2 * rank->index + index);
        CHECK_NCCL(ncclCommInitRank(&comms[index], 4, id, 2 * rank->index + index));
    }
    CHECK_NCCL(ncclGroupEnd());
    for (int index = 0; index < 2; index++) {
        CHECK_NCCL(ncclCommFinalize(comms[index]));
        CHECK_NCCL(ncclCommDestroy(comms[index]));
    }
}

Test(finalize, lets_each_process_end_its_ranks_in_turn)
{
    nodes_run(1, 2, two_ranks_each_check);
}
