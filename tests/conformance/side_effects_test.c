/* The library's side effects on a process: what it prints, what it keeps open, and what fork() does. */
#include "tests/conformance/conformance.h"

#include "tests/support/clock.h"
#include "tests/support/ferryctl.h"
#include "tests/support/process.h"
#include "tests/support/sandbox.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

TestSuite(side_effects, .timeout = TEST_SECONDS);

static struct path output_path(int rank)
{
    char name[32];
    snprintf(name, sizeof(name), "output.%d", rank);
    return sandbox_path(name);
}

static void child_await(pid_t child)
{
    int status = -1;
    CHECK(child > 0 && waitpid(child, &status, 0) == child);
    CHECK_EQ(status, 0);
}

/* The child may ask what the communicator is, and let go of it. Nothing that it calls reaches the real ranks.
 */
static void inherited_check(struct context *context, struct trial *trial)
{
    ncclComm_t comm = context->comm, split;
    ncclResult_t state;
    void *handle;
    int count = 0;

    CHECK_REFUSED(ncclGroupEnd(), ncclInvalidUsage, "forked");
    CHECK_REFUSED(trial_call(trial, context->stream), ncclInvalidUsage, "forked");
    CHECK_REFUSED(ncclSignal(0, 0, 0, 0, comm, context->stream), ncclInvalidUsage, "forked");
    CHECK_REFUSED(ncclCommRegister(comm, &count, sizeof count, &handle), ncclInvalidUsage, "forked");
    CHECK_REFUSED(ncclCommSplit(comm, 0, 0, &split, NULL), ncclInvalidUsage, "forked");
    CHECK_REFUSED(ncclCommFinalize(comm), ncclInvalidUsage, "forked");
    CHECK_REFUSED(ncclCommGetAsyncError(comm, &state), ncclInvalidUsage, "forked");
    CHECK_NCCL(ncclCommCount(comm, &count));
    CHECK_EQ(count, context->count);
    CHECK_NCCL(ncclCommAbort(comm));
    _exit(0);
}

/* exit() runs the library's destructors, if it has any, in the child. A GPU runtime's own do not allow it. */
static void forks_check(struct context *context)
{
    struct trial *trial = trial_open(context, &(struct test_case){ALL_REDUCE, ncclFloat32, .count = MIB});
    CHECK_NCCL(ncclGroupStart());
    trial_enqueue(trial);
    pid_t child = fork();
    if (child == 0)
        inherited_check(context, trial);
    child_await(child);
    CHECK_NCCL(ncclGroupEnd());
    child = fork();
    if (child == 0 && on_gpu())
        _exit(0);
    if (child == 0)
        exit(0);
    child_await(child);
    child = fork();
    if (child == 0)
        _exit(execlp("true", "true", (char *)NULL));
    child_await(child);
    trial_finish(trial);
    context_exercise(context);
}

static void quiet_check(struct rank *rank)
{
    int file = open(output_path(rank->index).text, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    CHECK(file >= 0 && dup2(file, STDOUT_FILENO) >= 0 && dup2(file, STDERR_FILENO) >= 0);
    close(file);
    struct context context = context_open(rank);
    forks_check(&context);
    struct context child = context_split(&context, 0, 0);
    context_exercise(&child);
    CHECK_REFUSED(ncclBcast(NULL, 0, ncclInt8, -1, child.comm, child.stream), ncclInvalidArgument, "root");
    *(int *)job_shared(rank->job) = on_gpu() ? device_count() : rank->count;
    context_close(&child);
    context_close(&context);
}

/* Returns how often the rank was warned of sharing a GPU. */
static int output_verify(int rank)
{
    char *text = file_read(output_path(rank).text), *rest = NULL;
    int sharing = 0, staging = 0;
    CHECK(text);
    for (const char *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        if (strstr(line, "was not suspended")) /* LeakSanitizer, in any forked process */
            continue;
        if (strstr(line, "share the GPU"))
            CHECKF(sharing++ == 0, "rank %d was warned again: %s", rank, line);
        else
            CHECKF(strstr(line, "through host memory") && staging++ == 0, "rank %d printed: %s", rank, line);
    }
    free(text);
    return sharing;
}

Test(side_effects, only_promised_warnings_are_printed_and_children_do_no_harm)
{
    unsetenv("NCCL_DEBUG");
    struct job *job =
        job_start(&(struct job_options){.ranks = 2, .body = quiet_check, .seconds = JOB_SECONDS});
    job_wait(job);
    bool shared = *(int *)job_shared(job) == 1;
    CHECK_EQ(output_verify(0) + output_verify(1) > 0, shared);
    job_free(job);
}

static long long free_memory(void)
{
    size_t bytes = 0;
    CHECK_DEVICE(device_free_memory(&bytes));
    return (long long)bytes;
}

/* While all ranks stand still. */
static long long free_memory_measure(struct rank *rank)
{
    rank_barrier(rank);
    long long bytes = free_memory();
    rank_barrier(rank);
    return bytes;
}

/* Borrows the buffers of a context with the same ranks, so that the test itself allocates none.
 * They are small, as AddressSanitizer keeps a mapping for each large block that was freed. */
static void comm_exercise(ncclComm_t comm, struct context *lender)
{
    ncclComm_t own = lender->comm;
    lender->comm = comm;
    case_check(lender, &(struct test_case){ALL_REDUCE, ncclFloat32, .count = 7});
    case_check(lender, &(struct test_case){EXCHANGE, ncclUint8, .count = 20000});
    lender->comm = own;
}

/* Other programs may be using the GPU too, so the cost that counts is the median. */
static void costs_check(struct context *first)
{
    struct context contexts[7];
    struct rank *rank = first->rank;
    int threads = process_usage(getpid()).threads, excessive = 0;
    int sharers = (rank->count - 1 - first->device) / device_count() + 1;
    long long cost = 0;
    for (size_t i = 0; i < LENGTH(contexts); i++) {
        long long before = free_memory_measure(rank);
        contexts[i] = i % 2 ? context_open(rank) : context_split(first, 0, 0);
        comm_exercise(contexts[i].comm, first);
        long long taken = (before - free_memory_measure(rank)) / sharers;
        if (on_gpu() && taken > 64 * (long long)MIB) {
            excessive++;
            cost = taken;
        }
    }
    CHECKF(excessive <= (int)LENGTH(contexts) / 2, "a communicator took %lld bytes of GPU memory a rank",
           cost);
    CHECK_EVENTUALLY(process_usage(getpid()).threads <= threads, 5);
    for (size_t i = 0; i < LENGTH(contexts); i++)
        context_close(&contexts[i]);
}

static void cycles_run(struct context *first, int cycles)
{
    for (int cycle = 0; cycle < cycles; cycle++) {
        struct context context = cycle % 2 ? context_open(first->rank) : context_split(first, 0, 0);
        comm_exercise(context.comm, first);
        rank_barrier(first->rank);
        if (cycle % 3 == 0) {
            CHECK_NCCL(ncclCommAbort(context.comm));
            context.comm = NULL;
        }
        context_close(&context);
    }
}

/* Freeing may be put off for a while. Allocators add a few mappings; a leak adds one a cycle at least. */
static void usage_await(pid_t pid, const char *who, struct process_usage before, int slack)
{
    for (double deadline = clock_now() + 10;; clock_sleep(0.01)) {
        struct process_usage now = process_usage(pid);
        if (now.descriptors <= before.descriptors && now.threads <= before.threads &&
            now.mappings <= before.mappings + slack)
            return;
        CHECKF(clock_now() < deadline,
               "%s went from %d to %d descriptors, %d to %d threads, %d to %d mappings", who,
               before.descriptors, now.descriptors, before.threads, now.threads, before.mappings,
               now.mappings);
    }
}

static void cycles_check(struct context *first)
{
    int cycles = on_gpu() ? 24 : 120;
    pid_t daemon = ferryctl_daemon_pid();
    cycles_run(first, 6);
    long long free_before = free_memory_measure(first->rank);
    struct process_usage own = process_usage(getpid()), daemons = process_usage(daemon);
    rank_barrier(first->rank);
    cycles_run(first, cycles);
    rank_barrier(first->rank);
    usage_await(getpid(), "this rank", own, cycles / 2);
    usage_await(daemon, "the daemon", daemons, cycles / 2);
    if (on_gpu())
        CHECK_EVENTUALLY(free_before - free_memory() <= first->count * 64 * (long long)MIB, 10);
    rank_barrier(first->rank);
}

static void resources_check(struct rank *rank)
{
    struct context first = context_open(rank);
    context_exercise(&first);
    comm_exercise(first.comm, &first);
    costs_check(&first);
    cycles_check(&first);
    context_close(&first);
}

Test(side_effects, a_communicator_costs_little_and_gives_it_all_back)
{
    processes_run(3, resources_check);
}
