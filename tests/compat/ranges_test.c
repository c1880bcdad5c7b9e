/* A profiler sees each call as a range, which ends however the call does. */
#include <dlfcn.h>

#include "tests/compat/compat.h"

TestSuite(ranges, .init = compat_open, .timeout = TEST_SECONDS);

static void calls_make(struct rank *rank)
{
    float values[6] = {0};
    ncclComm_t comm;

    output_keep(rank);
    CHECK_NCCL(comm_init(rank, &comm, NULL));
    CHECK_NCCL(ncclAllReduce(values, values, 6, ncclFloat, ncclSum, comm, NULL));
    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(ncclSend(values, 3, ncclFloat, 0, comm, NULL));
    CHECK_NCCL(ncclRecv(values + 3, 3, ncclFloat, 0, comm, NULL));
    CHECK_NCCL(ncclGroupEnd());
    CHECK_REFUSED(ncclBroadcast(NULL, values, 1, ncclFloat, 0, comm, NULL), ncclInvalidArgument, "sendbuff");
    CHECK_NCCL(ncclCommDestroy(comm));
}

static void roctx_check(struct rank *rank)
{
    CHECKF(dlopen(build_path("tests/mock/libprofiler.so").text, RTLD_NOW | RTLD_GLOBAL), "%s", dlerror());
    calls_make(rank);
    CHECK_EQ(
        output_count("roctx ncclCommInitRankConfig()roctx ncclAllReduce()roctx ncclSend()roctx ncclRecv()"
                     "roctx ncclGroupEnd()roctx ncclBroadcast()roctx ncclCommDestroy()"),
        1);
}

Test(ranges, go_to_a_preloaded_roctx_library)
{
    job_run(1, roctx_check, NULL);
}

static void nvtx_check(struct rank *rank)
{
    CHECK(!setenv("NVTX_INJECTION64_PATH", build_path("tests/mock/libprofiler.so").text, 1));
    calls_make(rank);
    CHECK_EQ(output_count("nvtx NCCL ncclCommInitRankConfig 0()nvtx NCCL ncclAllReduce 24()"
                          "nvtx NCCL ncclSend 12()nvtx NCCL ncclRecv 12()nvtx NCCL ncclGroupEnd 0()"
                          "nvtx NCCL ncclBroadcast 4()nvtx NCCL ncclCommDestroy 0()"),
             1);
}

Test(ranges, go_to_the_profiler_that_nvtx_injects)
{
#ifndef HAVE_NVTX
    cr_skip_test("this build has no NVTX headers");
#endif
    job_run(1, nvtx_check, NULL);
}
