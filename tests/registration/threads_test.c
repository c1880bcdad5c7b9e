/* Other threads register, free, fork and revoke while a rank's collectives run. */
#include "tests/registration/registration.h"

#include "tests/support/clock.h"
#include "tests/support/ferryctl.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

TestSuite(threads, .timeout = TEST_SECONDS, .init = packets_shrink);

enum { ROUNDS = 24, BYTES = 16384, FORKS = 200 };

/* A thread that registers the buffer in use, and a new one that it frees while registered, until stopped. */
struct churn {
    struct context *context;
    struct buffer buffer;
    pthread_t thread;
    atomic_bool stopped;
};

static void *churn_run(void *argument)
{
    struct churn *churn = argument;
    struct context *context = churn->context;

    while (!atomic_load_explicit(&churn->stopped, memory_order_relaxed)) {
        void *used = buffer_register(context, &churn->buffer);
        struct buffer fresh = buffer_new(MEMORY_LIBRARY, BYTES);
        void *forgotten = buffer_register(context, &fresh);
        buffer_free(&fresh);
        CHECK_NCCL(ncclCommDeregister(context->comm, forgotten));
        CHECK_NCCL(ncclCommDeregister(context->comm, used));
    }
    return NULL;
}

static void churn_start(struct churn *churn, struct context *context)
{
    *churn = (struct churn){.context = context, .buffer = buffer_new(MEMORY_LIBRARY, MIB)};
    CHECK_EQ(pthread_create(&churn->thread, NULL, churn_run, churn), 0);
}

static void churn_stop(struct churn *churn)
{
    churn->stopped = true;
    CHECK_EQ(pthread_join(churn->thread, NULL), 0);
    buffer_free(&churn->buffer);
}

/* On a GPU, freeing beside a kernel that waits for a peer may wait for that peer. */
static void host_needed(void)
{
    if (device_probe() != DEVICE_HOST)
        cr_skip_test("it frees memory while operations are in flight");
}

static void collectives_beside_churn(struct context *context)
{
    struct churn churn;

    churn_start(&churn, context);
    struct buffer in = buffer_half(&churn.buffer, 0), out = buffer_half(&churn.buffer, 1);
    for (int round = 0; round < ROUNDS; round++) {
        struct test_case test = case_between(round % 2 ? ALL_REDUCE : ALL_GATHER, BYTES, &in, &out);
        case_check(context, &test);
        if (round % 16 == 8 && context->index == 0)
            json_decref(ferryctl_json("comms"));
    }
    churn_stop(&churn);
}

Test(threads, register_beside_collectives_of_ranks_that_are_threads, .init = host_needed)
{
    threads_run(2, collectives_beside_churn);
}

Test(threads, register_beside_collectives_on_two_nodes, .init = host_needed)
{
    setenv("TEST_NODES", "001", 1);
    setenv("FERRY_TCP_STRIPES", "2", 1);
    setenv("FERRY_TCP_STRIPE_BYTES", "4K", 1);
    ranks_run(3, collectives_beside_churn);
}

static void *revoke_once_waiting(void *argument)
{
    struct context *context = argument;

    CHECK_EVENTUALLY(counter_total("enqueued") > 0, SETTLE_SECONDS);
    CHECK_NCCL(ncclCommRevoke(context->comm, 0));
    return NULL;
}

static void revoked_call(struct context *context)
{
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, BYTES);
    void *handle = buffer_register(context, &buffer);
    pthread_t thread;

    if (context->index == 0) {
        CHECK_EQ(pthread_create(&thread, NULL, revoke_once_waiting, context), 0);
        CHECK(ncclAllReduce(buffer.base, buffer.base, BYTES, ncclUint8, ncclSum, context->comm, NULL) !=
              ncclSuccess);
        CHECK_EQ(pthread_join(thread, NULL), 0);
    }
    rank_barrier(context->rank);
    CHECK_NCCL(ncclCommDeregister(context->comm, handle));
    CHECK_NCCL(ncclCommAbort(context->comm));
    context->comm = NULL;
    buffer_free(&buffer);
}

Test(threads, a_revoke_ends_a_zero_copy_call, .init = host_needed)
{
    ranks_run(2, revoked_call);
}

static void forks_beside_churn(struct context *context)
{
    struct churn churn;

    churn_start(&churn, context);
    for (int round = 0; round < FORKS; round++) {
        int status;
        void *memory;
        pid_t child = fork();
        if (child == 0) {
            alarm(SETTLE_SECONDS);
            _exit(ncclMemFree(churn.buffer.base) || ncclMemAlloc(&memory, BYTES) || ncclMemFree(memory));
        }
        CHECK(child > 0 && waitpid(child, &status, 0) == child);
        CHECKF(status == 0, "child %d %s", round, WIFSIGNALED(status) ? "hung or crashed" : "got an error");
    }
    churn_stop(&churn);
}

Test(threads, a_forked_child_frees_and_allocates_whatever_they_were_doing, .init = host_needed)
{
#ifdef __SANITIZE_ADDRESS__
    cr_skip_test("AddressSanitizer's own allocator can be locked in a child");
#endif
    ranks_run(1, forks_beside_churn);
}
