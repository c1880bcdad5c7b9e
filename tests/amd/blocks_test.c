/* How ranks divide an emulated GPU, and that their kernels still all run at once. */
#include "tests/amd/amd.h"

TestSuite(blocks, .timeout = TEST_SECONDS);

static const char *expected;

static void channels_check(struct context *context)
{
    CHECKF(log_count(expected, NULL) > 0, "the log does not say \"%s\"", expected);
    context_exercise(context);
}

static void channels_expect(const char *least, const char *most, const char *text)
{
    setenv("NCCL_MIN_CTAS", least, 1);
    setenv("NCCL_MAX_CTAS", most, 1);
    expected = text;
    ranks_run(2, channels_check);
}

Test(blocks, are_half_of_a_ranks_room_unless_it_asks_for_more)
{
    log_keep();
    setenv("NCCL_DEBUG_SUBSYS", "INIT", 1);
    hip_shim_use("7.1");
    setenv("EMULATOR_COMPUTE_UNITS", "12", 1);
    setenv("HIP_VISIBLE_DEVICES", "0", 1);
    channels_expect("1", "32", "channels 3,");
    channels_expect("5", "32", "channels 5,");
    channels_expect("32", "32", "channels 6,");
    channels_expect("32", "4", "channels 4,");
    setenv("NCCL_MAX_NCHANNELS", "2", 1);
    channels_expect("1", "32", "channels 2,");
}
