/* Unregistered inputs that peers read with process_vm_readv(), which this program defines to make it fail. */
#include "tests/conformance/conformance.h"

#include <errno.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

TestSuite(cma, .timeout = TEST_SECONDS);

enum { EVENT_READING, EVENT_GONE, EVENT_FAILED };

/* What the kernel does. In another pid namespace, a peer's pid may be the reader's own. */
static enum kernel { KERNEL_READS, KERNEL_REFUSES, KERNEL_READS_OTHER, KERNEL_READS_PART } kernel;
static struct rank *delayed; /* its reads wait for EVENT_GONE */
static _Atomic unsigned reads;

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
__attribute__((visibility("default"))) ssize_t process_vm_readv(pid_t pid, const struct iovec *to,
                                                                unsigned long to_count,
                                                                const struct iovec *from,
                                                                unsigned long from_count, unsigned long flags)
{
    reads++;
    if (delayed) {
        job_post(delayed->job, EVENT_READING);
        job_await(delayed->job, EVENT_GONE, 1);
    }
    if (kernel == KERNEL_REFUSES) {
        errno = EPERM;
        return -1;
    }
    return syscall(SYS_process_vm_readv, kernel == KERNEL_READS_OTHER ? getpid() : pid, to, to_count, from,
                   from_count - (kernel == KERNEL_READS_PART), flags);
}

/* Most blocks take several bounce buffers. The send is too large to run ahead of a late peer. */
static const struct test_case cases[] = {
    {ALL_GATHER, ncclInt8, .count = 300 * KIB + 1, .alignment = RAGGED},
    {ALL_GATHER, ncclInt8, .count = 20 * KIB, .in_place = true},
    {ALL_TO_ALL, ncclInt8, .count = 300 * KIB + 1},
    {SHIFT, ncclInt8, .count = 8 * MIB + 1, .root = 1},
};

static void results_check(struct rank *rank)
{
    for (size_t index = 0; index < LENGTH(cases); index++) {
        for (enum kernel later = KERNEL_READS; later <= KERNEL_READS_PART; later++) {
            if (cases[index].count > MIB && later > KERNEL_REFUSES)
                continue;
            struct context context = context_open(rank);
            kernel = KERNEL_READS;
            reads = 0;
            if (later == KERNEL_REFUSES && index == 0)
                case_check(&context, &cases[index]);

            kernel = later;
            case_check(&context, &cases[index]);
            CHECKF(reads > 0, "nothing was read");
            reads = 0;
            case_check(&context, &cases[index]);
            CHECKF(later == KERNEL_READS || reads == 0, "a refused read was tried again");
            context_close(&context);
        }
    }
}

Test(cma, results_are_right_whatever_the_kernel_allows)
{
    SKIP_ON_GPU("only host memory is read so");
    job_run_on(1, 3, results_check, NULL);
}

static void group_check(struct rank *rank)
{
    struct context context = context_open(rank);
    const struct test_case tests[] = {cases[0], {EXCHANGE, ncclInt8, .count = 300 * KIB + 1}, cases[2]};

    kernel = KERNEL_REFUSES;
    batch_check(&context, (struct batch){tests, LENGTH(tests), .grouped = true});
    CHECK(reads > 0);
    context_close(&context);
}

Test(cma, the_operations_of_a_group_share_the_bounce_buffer)
{
    SKIP_ON_GPU("only host memory is read so");
    job_run_on(1, 4, group_check, NULL);
}

static void setting_check(struct rank *rank)
{
    if (rank->index == 0)
        setenv("FERRY_CMA", "0", 1);
    struct context context = context_open(rank);

    case_check(&context, &cases[0]);
    CHECK_EQ(reads > 0, rank->index != 0);
    context_close(&context);
}

Test(cma, one_rank_may_turn_it_off)
{
    SKIP_ON_GPU("only host memory is read so");
    job_run_on(1, 3, setting_check, NULL);
}

static void *abort_run(void *argument)
{
    const struct context *context = argument;

    job_await(context->rank->job, EVENT_READING, 1);
    CHECK_NCCL(ncclCommAbort(context->comm));
    return NULL;
}

/* Rank 1 has rank 0's header, but reads only when rank 0 has died, or has aborted and left the call. */
static void departure_check(struct rank *rank)
{
    enum { BYTES = 64 * KIB };
    const char *how = rank->argument;
    struct context context = context_open(rank);
    char *memory = mmap(NULL, 2 * BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    bool aborts = rank->index == 0 && strcmp(how, "dies") != 0;
    pthread_t thread;

    CHECK(memory != MAP_FAILED);
    delayed = rank->index == 1 ? rank : NULL;
    if (aborts)
        CHECK_EQ(pthread_create(&thread, NULL, abort_run, &context), 0);
    CHECK_EQ(ncclAllGather(memory + (size_t)rank->index * BYTES, memory, BYTES, ncclInt8, context.comm, NULL),
             ncclRemoteError);
    if (aborts) {
        pthread_join(thread, NULL);
        context.comm = NULL;
        if (strcmp(how, "unmaps") == 0)
            munmap(memory, 2 * BYTES);
        job_post(rank->job, EVENT_GONE);
        job_await(rank->job, EVENT_FAILED, 1);
        context_close(&context);
    } else {
        job_post(rank->job, EVENT_FAILED);
        context_abort(&context);
    }
}

Test(cma, a_reader_fails_if_the_owner_has_gone)
{
    SKIP_ON_GPU("only host memory is read so");
    job_run_on(1, 2, departure_check, "keeps");
    job_run_on(1, 2, departure_check, "unmaps");

    struct job *job = job_start(&(struct job_options){.ranks = 2, departure_check, "dies", .nodes = 1});
    job_await(job, EVENT_READING, 1);
    job_kill(job, 0);
    job_post(job, EVENT_GONE);
    job_finish(job);
}
