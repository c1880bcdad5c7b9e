/* Which kernel a call takes, and the ways through one that only emulation can force. */
#include "tests/amd/amd.h"

#include <ferry.h>
#include <stdio.h>

#include "tests/support/sandbox.h"

TestSuite(kernels, .timeout = TEST_SECONDS);

/* Several chunks of one channel, the last of them short. */
#define BYTES (700 * KIB + 48)

static void calls_check(struct context *context, const struct buffer *buffer)
{
    static const enum collective collectives[] = {ALL_GATHER, ALL_REDUCE, BROADCAST, REDUCE_SCATTER,
                                                  ALL_GATHER};

    for (size_t index = 0; index < LENGTH(collectives); index++) {
        struct test_case test = case_between(collectives[index], BYTES, buffer, NULL);
        case_check(context, &test);
    }
}

static void staged_and_mixed(struct context *context)
{
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, 4 * BYTES);

    calls_check(context, NULL);
    if (context->index == 0) {
        buffer_register(context, &buffer);
        listing_await(buffer.base, "ready");
    }
    calls_check(context, &buffer);
    rank_barrier(context->rank);
    buffer_free(&buffer);
}

Test(kernels, a_wait_may_be_long_at_any_iteration)
{
    hip_shim_use("7.14");
    setenv("NCCL_MAX_CTAS", "1", 1);
    setenv("EMULATOR_STALLS", "8", 1);
    ranks_run(2, staged_and_mixed);
}

static void unmapped(struct context *context)
{
    struct buffer buffer = buffer_new(MEMORY_PLAIN, 4 * BYTES);
    void *handle = buffer_register(context, &buffer);

    calls_check(context, &buffer);
    CHECK_EQ(counter_total("zero_copy"), 0);
    CHECK_NCCL(ncclCommDeregister(context->comm, handle));
    rank_barrier(context->rank);
    buffer_free(&buffer);
}

Test(kernels, a_registered_input_that_no_peer_has_mapped_is_staged)
{
    hip_shim_use("7.14");
    setenv("HIP_SHIM_BROKEN", "hipIpcOpenMemHandle", 1);
    ranks_run(2, unmapped);
}

static const struct {
    enum collective collective;
    const char *label;
} labels[] = {{ALL_REDUCE, "AllReduce____"}, {ALL_GATHER, "AllGather____"}, {REDUCE_SCATTER, "ReduceScatter"},
              {BROADCAST, "Broadcast____"},  {REDUCE, "Reduce_______"},     {ALL_TO_ALL, "AlltoAll_____"},
              {SHIFT, "SendRecv_____"}};
enum { LABELS = sizeof labels / sizeof *labels };

static uint64_t labelled_count(const char *label, const char *kernel)
{
    char name[64];
    snprintf(name, sizeof name, "ncclKernel_%s_ferry_%s", label, kernel);
    return hip_shim.calls(name);
}

static uint64_t launches_count(const char *kernel)
{
    uint64_t count = 0;
    for (int at = 0; at < LABELS; at++)
        count += labelled_count(labels[at].label, kernel);
    return count;
}

static void names_check(struct context *context)
{
    for (int at = 0; at < LABELS; at++) {
        const char *label = labels[at].label;
        uint64_t before = labelled_count(label, "ll");
        case_check(context, &(struct test_case){labels[at].collective, ncclFloat32, .count = 64, .root = 1});
        CHECKF(labelled_count(label, "ll") == before + 1, "no kernel ran as %s", label);
    }
}

Test(kernels, are_named_after_their_collective)
{
    hip_shim_use("7.14");
    ranks_run(2, names_check);
}

struct launches {
    uint64_t small, lone, general;
};

static void launches_expect(struct context *context, struct batch batch, struct launches expected)
{
    const struct launches before = {launches_count("ll"), launches_count("lone"), launches_count("run")};

    batch_check(context, batch);
    CHECK_EQ(launches_count("ll") - before.small, expected.small);
    CHECK_EQ(launches_count("lone") - before.lone, expected.lone);
    CHECK_EQ(launches_count("run") - before.general, expected.general);
}

static void choices_check(struct context *context)
{
    const struct test_case tests[] = {
        {ALL_REDUCE, ncclFloat32, .count = 256},
        {ALL_GATHER, ncclUint8, .count = 1000},
        {ALL_REDUCE, ncclBfloat16, PREMUL_DEVICE, .count = 256},
        {SHIFT, ncclUint8, .count = 1000, .root = 1},
        {ALL_REDUCE, ncclInt32, .count = 256},
        {ALL_REDUCE, ncclFloat32, .count = 64 * KIB},
    };

    launches_expect(context, (struct batch){tests, 4, .grouped = false}, (struct launches){.small = 4});
    launches_expect(context, (struct batch){tests + 4, 2, .grouped = false},
                    (struct launches){.lone = 1, .general = 1});
    launches_expect(context, (struct batch){tests, 2, .grouped = true}, (struct launches){.small = 1});
    launches_expect(context, (struct batch){tests + 4, 2, .grouped = true}, (struct launches){.general = 1});
}

Test(kernels, calls_and_groups_take_the_kernels_that_suit_them)
{
    hip_shim_use("7.14");
    ranks_run(2, choices_check);
}

static void copies_check(struct context *context)
{
    const struct test_case tests[] = {
        {ALL_GATHER, ncclUint8, .count = 1000},  {ALL_TO_ALL, ncclUint8, .count = 1000},
        {BROADCAST, ncclUint8, .count = 1000},   {GATHER, ncclUint8, .count = 1000},
        {SCATTER, ncclUint8, .count = 1000},     {SHIFT, ncclUint8, .count = 1000, .root = 1},
        {ALL_REDUCE, ncclFloat32, .count = 256},
    };

    launches_expect(context, (struct batch){tests, 6, .grouped = false}, (struct launches){0});
    launches_expect(context, (struct batch){tests, 7, .grouped = true}, (struct launches){.small = 1});
}

Test(kernels, with_the_zero_policy_only_reductions_take_one)
{
    hip_shim_use("7.14");
    setenv("NCCL_CTA_POLICY", "ZERO", 1);
    ranks_run(2, copies_check);
}

static void tuned_check(struct context *context)
{
    const struct test_case tests[] = {{ALL_GATHER, ncclUint8, .count = 1000},
                                      {GATHER, ncclUint8, .count = 1000}};

    launches_expect(context, (struct batch){tests, 2, .grouped = false}, (struct launches){.small = 1});
}

Test(kernels, a_tuning_file_may_choose_the_copy_engines)
{
    hip_shim_use("7.14");
    tuning_file_set("tuning", "* * * allgather * * copy *");
    ranks_run(2, tuned_check);
}

static void norm_expect(struct context *context, size_t rows, size_t hidden, const char *kernel)
{
    float *data = context_take(context, 3 * rows * hidden * sizeof *data), *residual = data + rows * hidden;
    uint64_t before = hip_shim.calls(kernel);

    CHECK_NCCL(ferryAllReduceRmsNorm(data, residual, residual + rows * hidden, residual, data, rows, hidden,
                                     1, ncclFloat32, context->comm, context->stream));
    context_wait(context);
    CHECK_EQ(hip_shim.calls(kernel) - before, 1);
    context_give(context, data);
}

static void norms_check(struct context *context)
{
    norm_expect(context, 1, 1024, "ncclKernel_AllReduceRmsNorm_ferry_ll");
    norm_expect(context, 5, 1023, "ncclKernel_AllReduceRmsNorm_ferry_staged");
    CHECK_EQ(hip_shim.calls("ncclKernel_AllReduceRmsNorm_ferry_local"), 0);
    norm_expect(context, 1, 9000, "ncclKernel_AllReduceRmsNorm_ferry_local");
}

Test(kernels, a_norm_takes_one_kernel_unless_its_rows_are_long)
{
    hip_shim_use("7.14");
    setenv("NCCL_MAX_CTAS", "2", 1);
    ranks_run(2, norms_check);
}
