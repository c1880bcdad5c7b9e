/* The library and device.h both prefer a runtime that the process already has. */
#include "tests/support/gpu.h"

#include "tests/support/sandbox.h"

#include <criterion/criterion.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

static void *hip_shim;

void gpu_require(void)
{
    const char *backend = getenv("FERRY_BACKEND");

    sandbox_open();
    if (backend && (strcmp(backend, "hip") == 0 || strcmp(backend, "cuda") == 0))
        return;
    hip_shim = dlopen(build_path("tests/hip_shim/libamdhip64.so.7").text, RTLD_NOW);
    if (!hip_shim)
        cr_skip_test("no GPU was asked for, and the HIP shim was not built");
    setenv("FERRY_BACKEND", "hip", 1);
    unsetenv("HIP_VISIBLE_DEVICES");
}

bool gpu_is_emulated(void)
{
    return hip_shim || getenv("EMULATOR_GPUS");
}

void *gpu_hip_shim(void)
{
    return hip_shim;
}
