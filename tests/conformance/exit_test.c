/* A process that exits just after it has ended a communicator, or ends one while it exits. */
#include "tests/conformance/conformance.h"

#include "tests/support/clock.h"
#include "tests/support/gpu.h"

TestSuite(exits, .timeout = TEST_SECONDS);

static const struct test_case small = {ALL_REDUCE, ncclFloat32, .count = 7};

/* It is never closed, since the process is to exit at once. */
static struct context context;

/* Stands for the time that a large program's destructors take, after the runtime's have run. */
static void destructors_run(void)
{
    clock_sleep(0.2);
}

static void context_use(struct rank *rank, void (*at_exit)(void))
{
    atexit(at_exit);
    context = context_open(rank);
    case_check(&context, &small);
}

static void destroy_and_exit(struct rank *rank)
{
    context_use(rank, destructors_run);
    CHECK_NCCL(ncclCommDestroy(context.comm));
}

/* On a GPU, rank 0 has a kernel in flight, so its memory is freed later. */
static void abort_and_exit(struct rank *rank)
{
    context_use(rank, destructors_run);
    if (rank->index == 0 && on_gpu())
        trial_enqueue(trial_open(&context, &small));
    rank_barrier(rank);
    CHECK_NCCL(ncclCommAbort(context.comm));
}

Test(exits, cleanly_after_a_destroy_or_an_abort)
{
    for (int round = 0; round < (gpu_is_emulated() ? 1 : 3); round++) {
        job_run(2, destroy_and_exit, NULL);
        job_run(2, abort_and_exit, NULL);
    }
}

static void comm_destroy(void)
{
    CHECK_NCCL(ncclCommDestroy(context.comm));
}

/* The handler is older than the library's, so it runs later. */
static void destroy_in_handler(struct rank *rank)
{
    context_choose_device(rank->index);
    context_use(rank, comm_destroy);
}

Test(exits, with_a_handler_that_destroys_a_communicator)
{
    job_run(2, destroy_in_handler, NULL);
}
