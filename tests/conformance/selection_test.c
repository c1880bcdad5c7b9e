/* Jobs whose settings override the choice of algorithms. */
#include "libclient/api/selection.h"
#include "tests/support/process.h"
#include "tests/support/sandbox.h"
#include "tests/support/trial.h"

#include <criterion/criterion.h>
#include <stdio.h>
#include <stdlib.h>

TestSuite(selection, .init = sandbox_open, .timeout = 120);

static void algorithm_check(struct context *context, uint32_t kind, const char *name, struct test_case test)
{
    struct selection_answer answer;

    CHECK_NCCL(ferrySelectionInternal(context->comm, kind, test.count, test.type, &answer));
    CHECK_CONTAINS(answer.algorithm, name);
    case_check(context, &test);
}

/* case_check() wants sums in rank order, bit for bit, so the ring gets only integers. */
static void overridden_check(struct rank *rank)
{
    CHECK(freopen(sandbox_path("err").text, "a", stderr));
    for (int round = 0; round < 2; round++) {
        struct context context = context_open(rank);
        algorithm_check(&context, OPERATION_ALL_REDUCE, "push",
                        (struct test_case){ALL_REDUCE, ncclFloat32, .count = 77});
        algorithm_check(&context, OPERATION_ALL_REDUCE, "ring",
                        (struct test_case){ALL_REDUCE, ncclInt32, .count = 300001});
        algorithm_check(&context, OPERATION_ALL_REDUCE, "twoshot",
                        (struct test_case){ALL_REDUCE, ncclBfloat16, .count = 600001});
        algorithm_check(&context, OPERATION_ALL_GATHER, "ring",
                        (struct test_case){ALL_GATHER, ncclUint8, .count = 1001});
        context_close(&context);
    }
    fflush(stderr);
}

Test(selection, overrides_take_effect_and_warn_once)
{
    tuning_file_set("tuning", "* * * allreduce 0-1K push * *\n* * * allreduce 1K-inf ring * *");
    setenv("NCCL_ALGO", "allgather:ring;broadcast:tree", 1);
    job_run_on(1, 3, overridden_check, NULL);
    CHECK_EQ(file_count(sandbox_path("err").text, "tuning:3 selects the ring algorithm for AllReduce"), 1);
    CHECK_EQ(file_count(sandbox_path("err").text, "asks for what Ferry lacks for Broadcast"), 1);
}

static void init_refused(struct rank *rank, ncclResult_t result, const char *text)
{
    ncclComm_t comm = NULL;
    CHECK_REFUSED(ncclCommInitRank(&comm, rank->count, context_share_id(rank), rank->index), result, text);
}

static void differing_check(struct rank *rank)
{
    char name[32];

    context_choose_device(rank->index);
    if (rank->index == 0 || rank->index == 3)
        setenv("NCCL_ALGO", "allreduce:push", 1);
    init_refused(rank, ncclInvalidUsage, "ranks 0, 3 would choose other algorithms than rank 1");

    snprintf(name, sizeof name, "tuning.%d", rank->index);
    tuning_file_set(name, rank->index == 2 ? "* * * allreduce * pusj * *" : "");
    init_refused(rank, ncclInvalidArgument, "tuning.2:2: AllReduce has no algorithm \"pusj\"");

    /* What counts is the table, and not how a rank came by it. */
    unsetenv("NCCL_ALGO");
    tuning_file_set(name, rank->index == 2 ? "* * 2 * * push * *\n* * * gather * oneshot * *" : "");
    struct context context = context_open(rank);
    case_check(&context, &(struct test_case){ALL_REDUCE, ncclFloat32, .count = 1000});
    context_close(&context);
}

Test(selection, ranks_must_end_up_with_the_same_table)
{
    job_run_on(1, 5, differing_check, NULL);
}

static void nodes_check(struct rank *rank)
{
    CHECK(freopen(sandbox_path("err").text, "a", stderr));
    if (rank->index < 2)
        setenv("NCCL_ALGO", "Ring", 1);
    struct context context = context_open(rank);
    case_check(&context, &(struct test_case){ALL_REDUCE, ncclFloat32, .count = 1000});
    context_close(&context);
    fflush(stderr);
}

Test(selection, overrides_leave_a_job_on_several_nodes_alone)
{
    job_run_on(2, 4, nodes_check, NULL);
    CHECK_EQ(file_count(sandbox_path("err").text, "no effect on a communicator that spans nodes"), 1);
}
