/* AMD's own runtime, which TEST_HIP_RUNTIME names, on a machine that has no GPU. */
#include "tests/amd/amd.h"

#include <dlfcn.h>
#include <unistd.h>

static void runtime_require(void)
{
    hip_require();
    if (!getenv("TEST_HIP_RUNTIME"))
        cr_skip_test("TEST_HIP_RUNTIME does not name AMD's libamdhip64.so; .ci/tools.sh installs one");
    if (access("/dev/kfd", F_OK) == 0 || access("/dev/nvidiactl", F_OK) == 0)
        cr_skip_test("this machine has a GPU");
}

TestSuite(real_runtime, .init = runtime_require, .timeout = TEST_SECONDS);

static void runtime_load(void)
{
    CHECKF(dlopen(getenv("TEST_HIP_RUNTIME"), RTLD_NOW), "%s", dlerror());
}

/* The binding resolves all its symbols before its first call, and would name one that is missing. */
static void refusal_check(struct rank *rank)
{
    ncclComm_t comm;

    (void)rank;
    runtime_load();
    CHECK_REFUSED(ncclCommInitAll(&comm, 1, NULL), ncclSystemError, "hipGetDeviceCount: ");
    CHECK_CONTAINS(ncclGetLastError(NULL), "hipErrorNoDevice");
}

Test(real_runtime, has_every_symbol_and_no_device)
{
    setenv("FERRY_BACKEND", "hip", 1);
    job_run(1, refusal_check, NULL);
}

static void fallback_check(struct rank *rank)
{
    runtime_load();
    struct context context = context_open(rank);
    CHECK_EQ(device_backend(), DEVICE_HOST);
    context_exercise(&context);
    CHECK_EQ(log_count("not using the hip back end", "hipErrorNoDevice"), 1);
    CHECK_EQ(log_count("using the host back end", NULL), 1);
    context_close(&context);
}

Test(real_runtime, without_a_device_leaves_the_work_to_host)
{
    unsetenv("FERRY_BACKEND");
    log_keep();
    setenv("NCCL_DEBUG_SUBSYS", "INIT", 1);
    job_run(2, fallback_check, NULL);
}
