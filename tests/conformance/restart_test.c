/* Daemons that are killed under collectives, graphs, buffered sends and one-sided operations across nodes. */
#include "tests/conformance/conformance.h"

#include "tests/support/brief.h"
#include "tests/support/clock.h"
#include "tests/support/ferryctl.h"
#include "tests/support/process.h"
#include "tests/support/sandbox.h"

#include <signal.h>

TestSuite(restart, .timeout = TEST_SECONDS);

enum { RANKS = 3, TRIALS = 4, BYTES = 200 * KIB };

/* The first rank of each node kills its daemon in two rounds out of three, and both do in one of those. */
static pid_t victim_choose(const struct context *context, int round)
{
    bool is_first = context->index == 0 || job_node(context->rank->job, context->index) !=
                                               job_node(context->rank->job, context->index - 1);
    bool kills = is_first && round % 3 != job_node(context->rank->job, context->index);
    pid_t daemon = kills ? ferryctl_daemon_await() : 0;
    rank_barrier(context->rank);
    return daemon;
}

static void victim_kill(pid_t daemon)
{
    CHECK(!daemon || !kill(daemon, SIGKILL));
    CHECK_EVENTUALLY(!daemon || !process_alive(daemon), JOB_SECONDS);
}

/* The kill comes between two calls, while other ranks and the daemons are still at the earlier ones. */
static void operations_check(struct rank *rank)
{
    struct context context = context_open(rank);
    struct random random = random_open(0);
    struct trial *trials[TRIALS];
    struct device_graph *graphs[TRIALS] = {0};

    stderr_capture();
    for (int index = 0; index < TRIALS; index++) {
        struct test_case test = case_draw_any(&random, context.count, MIB);
        trials[index] = trial_open(&context, &test);
        if (!on_gpu() || index % 2)
            continue;
        CHECK_DEVICE(device_capture_begin(context.stream));
        trial_enqueue(trials[index]);
        CHECK_DEVICE(device_capture_end(context.stream, &graphs[index]));
    }
    for (int round = 0; round < 3 + rounds_of(3); round++) {
        pid_t daemon = victim_choose(&context, round);
        for (int index = 0; index < TRIALS; index++) {
            if (graphs[index])
                CHECK_DEVICE(device_graph_launch(graphs[index], context.stream));
            else
                trial_enqueue(trials[index]);
            if (index == round % TRIALS)
                victim_kill(daemon);
        }
        for (int index = 0; index < TRIALS; index++) {
            trial_verify(trials[index]);
            trial_reload(trials[index]);
        }
    }
    for (int index = 0; index < TRIALS; index++) {
        if (graphs[index])
            device_graph_free(graphs[index]);
        trial_close(trials[index]);
    }
    context_close(&context);
}

Test(restart, spares_collectives_and_graphs)
{
    nodes_run(2, RANKS, operations_check);
}

static void bytes_expect(struct context *context, const char *memory, int byte)
{
    static char copy[BYTES];
    context_download(context, copy, memory, BYTES);
    for (size_t at = 0; at < BYTES; at++)
        CHECKF(copy[at] == byte, "byte %zu is %d, not %d", at, copy[at], byte);
}

/* Each send has finished, and each put has been posted, before the kill. They are received after it. */
static void transfers_check(struct rank *rank)
{
    struct context context = context_open(rank);
    int next = (rank->index + 1) % RANKS, last = (rank->index + RANKS - 1) % RANKS;
    char *plain = context_take(&context, BYTES), *memory;
    ncclWindow_t window;

    CHECK_NCCL(ncclMemAlloc((void **)&memory, 2 * BYTES));
    CHECK_NCCL(ncclCommWindowRegister(context.comm, memory, 2 * BYTES, &window, 0));
    stderr_capture();
    for (int round = 0; round < 3; round++) {
        pid_t daemon = victim_choose(&context, round);
        CHECK_DEVICE(device_memset_async(plain, 10 * round + rank->index, BYTES, context.stream));
        CHECK_DEVICE(device_memset_async(memory, 50 + 10 * round + rank->index, BYTES, context.stream));
        CHECK_NCCL(ncclSend(plain, BYTES, ncclUint8, next, context.comm, context.stream));
        context_wait(&context);
        rank_barrier(rank);
        CHECK_NCCL(ncclPutSignal(memory, BYTES, ncclUint8, next, window, BYTES, 0, 0, 0, context.comm,
                                 context.stream));
        victim_kill(daemon);
        rank_barrier(rank);
        CHECK_NCCL(ncclRecv(plain, BYTES, ncclUint8, last, context.comm, context.stream));
        CHECK_NCCL(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = 1, .peer = last}, context.comm,
                                  context.stream));
        context_wait(&context);
        bytes_expect(&context, plain, 10 * round + last);
        bytes_expect(&context, memory + BYTES, 50 + 10 * round + last);
    }
    rank_barrier(rank);
    CHECK_NCCL(ncclCommWindowDeregister(context.comm, window));
    context_close(&context);
    CHECK_NCCL(ncclMemFree(memory));
}

Test(restart, spares_buffered_sends_and_puts)
{
    nodes_run(2, RANKS, transfers_check);
}

enum victim { SENDERS_BEFORE, SENDERS_DURING, RECEIVERS_AFTER };

/* Whose daemon dies, and when, relative to the sender's destroy. A stopped one looks like one that is dying.
 */
static void leaving_check(struct rank *rank, enum victim victim)
{
    struct context context = context_open(rank);
    char *memory = context_take(&context, BYTES);
    pid_t *daemons = job_shared(rank->job);

    stderr_capture();
    daemons[rank->index] = ferryctl_daemon_pid();
    CHECK_DEVICE(device_memset_async(memory, 7 + rank->index, BYTES, context.stream));
    if (rank->index == 0) {
        CHECK_NCCL(ncclSend(memory, BYTES, ncclUint8, 1, context.comm, context.stream));
        context_wait(&context);
        if (victim == SENDERS_BEFORE)
            victim_kill(daemons[0]);
        if (victim == SENDERS_DURING) {
            clock_sleep(0.1); /* so that the destroy has no WQE to wait for */
            daemon_stop(daemons[0]);
        }
    }
    rank_barrier(rank);
    if (rank->index == 0) {
        context_close(&context);
    } else if (victim == SENDERS_DURING) {
        clock_sleep(0.1);
        victim_kill(daemons[0]);
    }
    rank_barrier(rank);
    if (rank->index == 1) {
        if (victim == RECEIVERS_AFTER)
            victim_kill(daemons[1]);
        CHECK_NCCL(ncclRecv(memory, BYTES, ncclUint8, 0, context.comm, context.stream));
        context_wait(&context);
        bytes_expect(&context, memory, 7);
        context_close(&context);
    }
}

static void leaves_after_check(struct rank *rank)
{
    leaving_check(rank, SENDERS_BEFORE);
}

Test(restart, and_the_send_of_a_rank_that_leaves_meanwhile)
{
    nodes_run(2, 2, leaves_after_check);
}

static void leaves_during_check(struct rank *rank)
{
    leaving_check(rank, SENDERS_DURING);
}

Test(restart, or_has_yet_to_notice_the_loss)
{
    nodes_run(2, 2, leaves_during_check);
}

static void has_left_check(struct rank *rank)
{
    leaving_check(rank, RECEIVERS_AFTER);
}

Test(restart, or_has_left_another_node)
{
    nodes_run(2, 2, has_left_check);
}
