/* Which calls take a quick kernel, and the ways through one that only emulation can force. */
#include "tests/amd/amd.h"

TestSuite(quick, .timeout = TEST_SECONDS);

/* Several chunks of one lane, the last of them short. */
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

Test(quick, the_interpreter_takes_over_at_any_iteration)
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

Test(quick, a_registered_input_that_no_peer_has_mapped_is_staged)
{
    hip_shim_use("7.14");
    setenv("HIP_SHIM_BROKEN", "hipIpcOpenMemHandle", 1);
    ranks_run(2, unmapped);
}

static void choices_check(struct context *context)
{
    uint64_t quick = hip_shim.calls("ferry_quick_route"), other = hip_shim.calls("ferry_network");

    case_check(context, &(struct test_case){ALL_REDUCE, ncclFloat32, .count = 256});
    case_check(context, &(struct test_case){ALL_GATHER, ncclUint8, .count = 1000});
    case_check(context, &(struct test_case){ALL_REDUCE, ncclFloat32, .count = 64 * KIB});
    CHECK_EQ(hip_shim.calls("ferry_quick_route") - quick, 2);
    CHECK_EQ(hip_shim.calls("ferry_network") - other, 1);
}

Test(quick, small_collectives_across_nodes_take_quick_routes)
{
    hip_shim_use("7.14");
    setenv("TEST_NODES", "01", 1);
    ranks_run(2, choices_check);
}
