/* The check of kernels against shared memory: on the GPU that FERRY_BACKEND names, or else on the HIP
 * shim. */
#include <criterion/criterion.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/gpu/launch.h"
#include "libclient/memory/shared_alloc.h"
#include "libclient/runtime/gpu.h"
#include "tests/budget/kernels.h"
#include "tests/hip_shim/hip_shim.h"
#include "tests/support/command.h"
#include "tests/support/gpu.h"
#include "tests/support/job.h"
#include "tests/support/sandbox.h"

#define OK(call) CHECKF((call) == ncclSuccess, "%s: %s", #call, ncclGetLastError(NULL))
#define KIB 1024u

TestSuite(budget, .init = gpu_require, .timeout = 60);

static struct device *device_first(void)
{
    struct device *device;

    OK(runtime_device(0, &device));
    return device;
}

static struct gpu_kernel kernel_find(const char *name, unsigned dynamic_bytes)
{
    struct gpu_kernel kernel;

    OK(gpu_kernel_find(device_first(), name, dynamic_bytes, &kernel));
    return kernel;
}

static void kernel_check(const struct gpu_kernel *kernel, unsigned static_bytes, unsigned dynamic_bytes)
{
    struct device *device = device_first();
    struct budget_launch launch = {.stride = 7};
    struct budget_report report;
    struct device_scope scope;
    void *stream, *event;

    CHECK_EQ(kernel->shared_bytes, static_bytes);
    OK(private_alloc(device, sizeof report, (void **)&launch.report));
    OK(gpu_stream_new(device, &stream));
    OK(gpu_event_new(device, &event));
    OK(device_enter(device, &scope));
    OK(gpu_launch(kernel, 1, GPU_THREADS, &launch, stream, event));
    device_leave(&scope);
    while (!gpu_event_done(device, event))
        ;
    OK(gpu_copy(device, &report, launch.report, sizeof report));
    CHECK_EQ(report.dynamic_bytes, dynamic_bytes);
    CHECK_EQ(report.words_read, (static_bytes + dynamic_bytes) / 4);
    CHECK_EQ(report.words_wrong, 0);
}

static void own_sizes(struct rank *rank)
{
    struct gpu_kernel none = kernel_find("budget_small", 0), some = kernel_find("budget_middling", 16 * KIB);
    struct gpu_kernel much = kernel_find("budget_greedy", 48 * KIB),
                      large = kernel_find("budget_large", 16 * KIB);

    (void)rank;
    kernel_check(&much, SMALL_STATIC_BYTES, 48 * KIB);
    kernel_check(&none, SMALL_STATIC_BYTES, 0);
    kernel_check(&some, SMALL_STATIC_BYTES, 16 * KIB);
    kernel_check(&large, LARGE_STATIC_BYTES, 16 * KIB);
}

Test(budget, each_kernel_launches_with_its_own_dynamic_size)
{
    job_run(1, own_sizes, NULL);
}

/* Either part is more than half of what an AMD GPU has in one of these, so neither can have counted twice. */
static void exact_fit(struct rank *rank)
{
    unsigned budget = (unsigned)device_first()->shared_bytes;
    struct gpu_kernel large = kernel_find("budget_large", budget - LARGE_STATIC_BYTES);
    struct gpu_kernel greedy = kernel_find("budget_greedy", budget - SMALL_STATIC_BYTES);

    (void)rank;
    kernel_check(&large, LARGE_STATIC_BYTES, budget - LARGE_STATIC_BYTES);
    kernel_check(&greedy, SMALL_STATIC_BYTES, budget - SMALL_STATIC_BYTES);
}

Test(budget, static_and_dynamic_may_fill_the_device_exactly)
{
    job_run(1, exact_fit, NULL);
}

static void too_much(struct rank *rank)
{
    struct device *device = device_first();
    unsigned over = (unsigned)device->shared_bytes - LARGE_STATIC_BYTES + 4;
    struct gpu_kernel kernel;
    char figures[160];

    (void)rank;
    CHECK_EQ(gpu_kernel_find(device, "budget_large", over, &kernel), ncclSystemError);
    snprintf(figures, sizeof figures,
             "%d bytes of shared memory, %d static and %u dynamic, and the device has %d",
             device->shared_bytes + 4, LARGE_STATIC_BYTES, over, device->shared_bytes);
    CHECK_CONTAINS(ncclGetLastError(NULL), figures);
    CHECK_CONTAINS(ncclGetLastError(NULL), "budget_large");
    CHECK_EQ(gpu_kernel_find(device, "budget_large", ~0u, &kernel), ncclSystemError);

    kernel = kernel_find("budget_large", 0);
    kernel_check(&kernel, LARGE_STATIC_BYTES, 0);
}

Test(budget, a_kernel_over_budget_is_refused_with_the_figures)
{
    job_run(1, too_much, NULL);
}

static void unknown_device(struct rank *rank)
{
    struct device unknown = *device_first();
    struct gpu_kernel kernel = kernel_find("budget_small", 0);

    (void)rank;
    snprintf(unknown.arch, sizeof unknown.arch, "future9000");
    OK(gpu_kernel_find(&unknown, "budget_large", 16 * KIB, &kernel));
    unknown.shared_bytes = 0;
    OK(gpu_kernel_find(&unknown, "budget_large", 16 * KIB, &kernel));
    kernel_check(&kernel, LARGE_STATIC_BYTES, 16 * KIB);
}

Test(budget, an_unknown_architecture_or_budget_is_no_error)
{
    job_run(1, unknown_device, NULL);
}

static void failed_query(struct rank *rank)
{
    __typeof__(hip_shim_fail) *fail = dlsym(gpu_hip_shim(), "hip_shim_fail");
    __typeof__(hip_shim_calls) *calls = dlsym(gpu_hip_shim(), "hip_shim_calls");
    struct gpu_kernel kernel = kernel_find("budget_small", 0), unneeded;

    (void)rank;
    CHECK_EQ(calls("hipModuleGetFunction"), 1);
    fail("hipFuncGetAttribute", 0);
    CHECK(gpu_kernel_find(device_first(), "budget_large", 0, &unneeded) != ncclSuccess);
    kernel_check(&kernel, SMALL_STATIC_BYTES, 0);
    kernel = kernel_find("budget_middling", 16 * KIB);
    kernel_check(&kernel, SMALL_STATIC_BYTES, 16 * KIB);
}

Test(budget, only_needed_kernels_are_queried_and_a_failed_query_spoils_no_other)
{
    if (!gpu_hip_shim())
        cr_skip_test("only the HIP shim can make a query fail");
    job_run(1, failed_query, NULL);
}

static void peaks_logged(struct rank *rank)
{
    struct gpu_kernel deep = kernel_find("budget_stack", 0);
    char expected[160];

    (void)rank;
    CHECKF(deep.local_bytes >= STACK_BYTES, "%d bytes of stack", deep.local_bytes);
    kernel_find("budget_large", 16 * KIB);
    kernel_find("budget_small", 0);
    gpu_kernels_log(device_first());
    snprintf(expected, sizeof expected,
             "at most %d bytes of stack a thread, and %u of %d bytes of shared memory", deep.local_bytes,
             LARGE_STATIC_BYTES + 16 * KIB, device_first()->shared_bytes);
    struct command log = command_run((const char *[]){"cat", sandbox_path("log").text, NULL});
    CHECK_CONTAINS(log.out, expected);
    command_free(&log);
}

Test(budget, the_largest_stack_is_logged)
{
    setenv("NCCL_DEBUG", "INFO", 1);
    setenv("NCCL_DEBUG_FILE", sandbox_path("log").text, 1);
    job_run(1, peaks_logged, NULL);
}

static void carved_out(struct rank *rank)
{
    enum { CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT = 9 };
    struct gpu_kernel kernel = kernel_find("budget_middling", 16 * KIB);
    struct device_scope scope;
    int percent = 0;

    (void)rank;
    kernel_check(&kernel, SMALL_STATIC_BYTES, 16 * KIB);
    if (strcmp(device_first()->backend, "cuda") != 0)
        return;
    int (*query)(int *, int, void *) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuFuncGetAttribute");
    OK(device_enter(device_first(), &scope));
    CHECK_EQ(query(&percent, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, kernel.function), 0);
    device_leave(&scope);
    CHECK_EQ(percent, 75);
}

Test(budget, the_carveout_is_set_on_cuda_and_harmless_on_hip)
{
    setenv("NCCL_L1_SHARED_MEMORY_CARVEOUT", "75", 1);
    job_run(1, carved_out, NULL);
}
