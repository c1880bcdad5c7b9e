/* A GPU that Ferry cannot use is an error, and never a silent move to `host`. */
#include <dlfcn.h>
#include <stdio.h>
#include <sys/mman.h>

#include "tests/compat/compat.h"

TestSuite(backend, .init = compat_open, .timeout = TEST_SECONDS);

struct machine {
    const char *library, *devices;
    const char *refusal;
};

/* Both are loaded, so that no real runtime is found. */
static void mocks_load(const char *devices)
{
    CHECK(!setenv("MOCK_DEVICES", devices, 1));
    CHECKF(dlopen(build_path("tests/mock/libamdhip64.so.7").text, RTLD_NOW), "%s", dlerror());
    CHECKF(dlopen(build_path("tests/mock/libcuda.so.1").text, RTLD_NOW), "%s", dlerror());
}

static void refusal_check(struct rank *rank)
{
    const struct machine *machine = rank->argument;
    char name[64];
    ncclComm_t comm;
    void *memory;

    snprintf(name, sizeof name, "tests/mock/%s", machine->library);
    CHECK(!setenv("MOCK_DEVICES", machine->devices, 1) && !unsetenv("FERRY_BACKEND"));
    CHECKF(dlopen(build_path(name).text, RTLD_NOW), "%s", dlerror());
    CHECK_REFUSED(comm_init(rank, &comm, NULL), ncclSystemError, machine->refusal);
    CHECK_CONTAINS(ncclGetLastError(NULL), "FERRY_BACKEND=host");
    CHECK(strstr(ncclGetLastError(NULL), "built without") || strstr(ncclGetLastError(NULL), "too old"));
    CHECK_REFUSED(ncclMemAlloc(&memory, 1), ncclSystemError, machine->refusal);
}

Test(backend, a_gpu_without_its_back_end_fails_init_with_the_cause)
{
    static const struct machine machines[] = {
        {"libamdhip64.so.7", "8", "libamdhip64 has 8 GPU(s), but Ferry cannot use its hip back end"},
        {"libcuda.so.1", "1", "libcuda.so has 1 GPU(s), but Ferry cannot use its cuda back end"},
        {"libcuda.so.1", "-803", "libcuda.so fails with error 803"},
    };
    for (size_t i = 0; i < LENGTH(machines); i++)
        job_run(2, refusal_check, &machines[i]);
}

static void host_check(struct rank *rank)
{
    ncclComm_t comm;

    CHECK(!unsetenv("FERRY_BACKEND"));
    mocks_load(rank->argument);
    CHECK_NCCL(comm_init(rank, &comm, NULL));
    comm_check_and_destroy(rank, comm);
}

Test(backend, a_runtime_without_a_gpu_leaves_the_work_to_host)
{
    static const char *const answers[] = {"0", "-100", "-34"};
    for (size_t i = 0; i < LENGTH(answers); i++)
        job_run(2, host_check, answers[i]);
}

/* The CPU sees device memory as addresses that are reserved and cannot be read. */
static void device_memory_check(struct rank *rank)
{
    char *device = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), host[8] = "";
    ncclComm_t comm;

    mocks_load("8");
    CHECK_NCCL(comm_init(rank, &comm, NULL));
    CHECK_REFUSED(ncclAllReduce(device, host, 1, ncclInt8, ncclSum, comm, NULL), ncclInvalidArgument,
                  "sendbuff");
    CHECK_REFUSED(ncclRecv(device + 1, 1, ncclInt8, !rank->index, comm, NULL), ncclInvalidArgument,
                  "is not host memory");
    comm_check_and_destroy(rank, comm);
}

Test(backend, host_can_be_chosen_beside_a_gpu_and_refuses_device_memory)
{
    job_run(2, device_memory_check, NULL);
}
