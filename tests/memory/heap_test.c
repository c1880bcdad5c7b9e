/* ncclMemAlloc and ncclMemFree. */
#include <criterion/criterion.h>
#include <fcntl.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "libclient/memory/heap.h"
#include "tests/memory/pair.h"
#include "tests/support/process.h"

TestSuite(heap, .timeout = 90);

static void descriptors_limit(rlim_t count)
{
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    limit.rlim_cur = count;
    CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
}

static void arguments(struct rank *rank, struct device *device)
{
    char *memory = (char *)rank;
    (void)device;
    CHECK_EQ(ncclMemAlloc(NULL, 8), ncclInvalidArgument);
    CHECK_CONTAINS(ncclGetLastError(NULL), "ptr");
    CHECK_EQ(ncclMemAlloc((void **)&memory, SIZE_MAX), ncclInvalidArgument);
    OK(ncclMemAlloc((void **)&memory, 0));
    CHECK(!memory);
    OK(ncclMemFree(NULL));

    OK(ncclMemAlloc((void **)&memory, 8));
    CHECK_EQ(ncclMemFree(memory + 4), ncclInvalidArgument);
    OK(ncclMemFree(memory));
    CHECK_EQ(ncclMemFree(memory), ncclInvalidArgument);
    CHECK_CONTAINS(ncclGetLastError(NULL), "has been freed");
}

Test(heap, bad_arguments_are_named)
{
    solo_run(arguments);
}

static size_t size_of(int index)
{
    return index % 50 ? 4 + (size_t)index * 7919 % 70000 : MIB;
}

/* On a GPU each allocation takes 2 MiB, so there are only enough to pass the limit. */
static void many(struct rank *rank, struct device *device)
{
    static void *memory[10000];
    int count = device->is_gpu ? 1500 : 10000;
    (void)rank;
    descriptors_limit(1024);
    OK(ncclMemAlloc(memory, 1));
    pattern_write(memory[0], 1, 1);
    OK(ncclMemFree(memory[0]));
    int descriptors = process_usage(getpid()).descriptors;

    for (int step = 1; step <= 2; step++) {
        for (int i = 0; i < count; i += step) {
            OK(ncclMemAlloc(&memory[i], size_of(i)));
            CHECK_EQ((uintptr_t)memory[i] % 4096, 0);
            pattern_write((char *)memory[i] + size_of(i) - 4, 4, 1 + (unsigned)i);
        }
        for (int i = 0; i < count; i++) {
            CHECK(serial_at(device, memory[i]) != 0);
            pattern_check((char *)memory[i] + size_of(i) - 4, 4, 1 + (unsigned)i);
        }
        for (int i = 0; i < count; i += 3 - step)
            OK(ncclMemFree(memory[i]));
    }
    CHECK_EQ(process_usage(getpid()).descriptors, descriptors);
}

Test(heap, thousands_live_under_the_usual_descriptor_limit)
{
    solo_run(many);
}

static size_t resident_mib(void)
{
    return process_usage(getpid()).resident_bytes / MIB;
}

/* What stays keeps every slab alive. */
static void sparse(struct rank *rank, struct device *device)
{
    static const size_t sizes[] = {4096, 100000, 4 * (size_t)MIB};
    static void *memory[16384];
    (void)rank, (void)device;
    for (size_t which = 0; which < 3; which++) {
        size_t count = 64 * (size_t)MIB / sizes[which], before = resident_mib();
        for (size_t i = 0; i < count; i++) {
            OK(ncclMemAlloc(&memory[i], sizes[which]));
            memset(memory[i], 1, sizes[which]);
        }
        CHECK(resident_mib() >= before + 60);
        for (size_t i = 0; i < count; i++)
            if (i & (i + 1))
                OK(ncclMemFree(memory[i]));
        CHECK(resident_mib() <= before + 30);
        for (size_t i = 1; i <= count; i *= 2)
            CHECK_EQ(((char *)memory[i - 1])[sizes[which] - 1], 1);
    }
}

Test(heap, freed_memory_goes_back_to_the_system)
{
    needs_host();
    solo_run(sparse);
}

static void exhausted(struct rank *rank, struct device *device)
{
    void *memory;
    int lowest = open("/dev/null", O_RDONLY);
    (void)rank, (void)device;
    CHECK(lowest >= 0 && close(lowest) == 0);
    descriptors_limit((rlim_t)lowest);
    ncclResult_t result = ncclMemAlloc(&memory, 8);
    descriptors_limit(1024);
    CHECK_EQ(result, ncclSystemError);
    CHECK_CONTAINS(ncclGetLastError(NULL), "RLIMIT_NOFILE");
}

Test(heap, running_out_of_descriptors_names_the_limit)
{
    needs_host();
    solo_run(exhausted);
}

static void forked(struct rank *rank, struct device *device)
{
    char *first, *second;
    int status;
    (void)rank, (void)device;
    OK(ncclMemAlloc((void **)&first, 8));
    *first = 7;
    pid_t child = fork();
    OK(ncclMemAlloc((void **)&second, 8));
    if (child == 0) {
        *second = 1;
        _exit(ncclMemFree(first));
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    CHECK_EQ(*second, 0);
    CHECK_EQ(*first, 7);
}

Test(heap, a_forked_child_allocates_apart_from_its_parent)
{
    needs_host();
    solo_run(forked);
}

static void *freed;

static void free_note(void *memory, size_t size)
{
    CHECK(size >= 5000);
    pattern_check(memory, 5000, 9);
    freed = memory;
}

static void hook(struct rank *rank, struct device *device)
{
    void *memory;
    (void)rank, (void)device;
    heap_on_free(free_note);
    OK(ncclMemAlloc(&memory, 5000));
    pattern_write(memory, 5000, 9);
    OK(ncclMemFree(memory));
    CHECK(freed == memory);
}

Test(heap, the_hook_runs_before_the_memory_goes)
{
    solo_run(hook);
}
