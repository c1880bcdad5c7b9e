/* Loads the HIP shim, and asks it what a process holds. */
#include "tests/amd/amd.h"

#include "tests/support/clock.h"
#include "tests/support/sandbox.h"

#include <dlfcn.h>
#include <string.h>
#include <unistd.h>

struct hip_shim hip_shim;

void hip_require(void)
{
    if (!HAVE_HIP)
        cr_skip_test("the hip back end was not built");
}

/* The library and device.h both prefer a runtime that the process already has. */
void hip_shim_use(const char *version)
{
    hip_require();
    if (access(build_path("tests/hip_shim/libamdhip64.so.7").text, F_OK) != 0)
        cr_skip_test("the emulator was not built, for want of TEST_HIP_RUNTIME; .ci/tools.sh sets it");
    void *library = dlopen(build_path("tests/hip_shim/libamdhip64.so.7").text, RTLD_NOW);
    CHECKF(library, "%s", dlerror());
    hip_shim = (struct hip_shim){dlsym(library, "hip_shim_count"), dlsym(library, "hip_shim_calls"),
                                 dlsym(library, "hip_shim_fail"), dlsym(library, "hip_shim_fail_end")};
    setenv("FERRY_BACKEND", "hip", 1);
    setenv("HIP_SHIM_VERSION", version, 1);
    unsetenv("HIP_VISIBLE_DEVICES");
    unsetenv("NCCL_CUMEM_ENABLE");
}

void hip_shim_use_vmm(void)
{
    hip_shim_use("7.14");
    setenv("NCCL_CUMEM_ENABLE", "1", 1);
}

void counts_await(struct hip_shim_counts expected, const char *after)
{
    for (double deadline = clock_now() + SETTLE_SECONDS;; clock_sleep(0.002)) {
        struct hip_shim_counts now = hip_shim.count();
        if (memcmp(&now, &expected, sizeof(now)) == 0)
            return;
        CHECKF(
            clock_now() < deadline,
            "after %s: %+d allocations, %+d mappings, %+d reservations, %+d streams, %+d events, %+d graphs, "
            "%+d user objects",
            after, now.allocations - expected.allocations, now.mappings - expected.mappings,
            now.reservations - expected.reservations, now.streams - expected.streams,
            now.events - expected.events, now.graphs - expected.graphs,
            now.user_objects - expected.user_objects);
    }
}

void context_exercise(struct context *context)
{
    for (unsigned replays = 0; replays <= 2; replays += 2) {
        case_check(context, &(struct test_case){ALL_REDUCE, ncclFloat32, .count = 7, .replays = replays});
        case_check(context, &(struct test_case){ALL_REDUCE, ncclFloat32,
                                                .count = large_bytes() / sizeof(float), .replays = replays});
    }
    case_check(context, &(struct test_case){SHIFT, ncclUint8, .count = 1001, .root = 1});
}
