/* What a job of four ranks is told about its own long waits. */
#include <criterion/criterion.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/diagnosis/metric.h"
#include "tests/support/clock.h"
#include "tests/support/context.h"
#include "tests/support/ferryctl.h"
#include "tests/support/sandbox.h"

enum { RANKS = 4, SOON = 60, BUFFERED = 8 << 20, TOO_LARGE = 9 << 20 };
enum { EVENT_PROCEED };

/* In which a second warning would come, or a wrong failure. */
static const double LINGER_SECONDS = 1.5;

static void stalls_prepare(void)
{
    CHECK(!setenv("FERRY_DEADLOCK_TIMEOUT", "0.6", 1) && !setenv("FERRY_WAIT_WARNING", "1.5", 1));
    stderr_capture();
}

TestSuite(stalls, .init = stalls_prepare, .timeout = 160);

static struct job *job_open(int nodes, void (*body)(struct rank *rank), const void *argument)
{
    return job_start(&(struct job_options){RANKS, body, argument, 150, .nodes = nodes});
}

/* Waits until the ranks have printed that many diagnoses in all, of which one has `part`. */
static void line_await(int lines, const char *part)
{
    CHECK_EVENTUALLY(stderr_count(" is stalled: ") >= lines, SOON);
    clock_sleep(LINGER_SECONDS);
    CHECK_EQ(stderr_count(part), 1);
    CHECK_EQ(stderr_count(" is stalled: "), lines);
}

static ncclResult_t reduce(struct context *context, void *data)
{
    return ncclAllReduce(data, data, 4, ncclInt32, ncclSum, context->comm, context->stream);
}

static ncclResult_t transfer(struct context *context, bool sends, void *data, size_t bytes, int peer)
{
    return sends ? ncclSend(data, bytes, ncclInt8, peer, context->comm, context->stream)
                 : ncclRecv(data, bytes, ncclInt8, peer, context->comm, context->stream);
}

/* Long waits. */

static void straggle(struct rank *rank)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm;

    config.commName = "a\x1b[2J\n%s";
    context_choose_device(rank->index);
    CHECK_NCCL(ncclCommInitRankConfig(&comm, RANKS, context_share_id(rank), rank->index, &config));
    struct context context = context_adopt(rank, comm);
    void *data = context_take(&context, 16);
    rank_barrier(rank);
    for (unsigned round = 1; round <= 2; round++) {
        if (rank->index == (int)round)
            job_await(rank->job, EVENT_PROCEED, round);
        CHECK_NCCL(reduce(&context, data));
        context_wait(&context);
    }
    context_close(&context);
}

/* Rank 0 has waited in every round, so on any number of nodes the first has at least that many stalls. */
static void metrics_check(int round)
{
    node_enter(0);
    struct command metrics = ferryctl("metrics");
    CHECK(metric_read(metrics.out, "ferry_comm_stalls_total") >= round);
    CHECK(metric_read(metrics.out, "ferry_comm_waiting_seconds") >= LINGER_SECONDS);
    CHECK(metric_read(metrics.out, "ferry_comm_wait_seconds_total") >= round * LINGER_SECONDS);
    CHECK_CONTAINS(metrics.out, "name=\"a\\\\x1b[2J\\\\x0a%s\",verdict=\"straggler\",culprit=\"node");
    command_free(&metrics);
}

static void warning_check(int nodes)
{
    struct job *job = job_open(nodes, straggle, NULL);
    for (int round = 1; round <= 2; round++) {
        char expected[160];
        snprintf(expected, sizeof expected,
                 " (a?[2J?%%s) is stalled: rank %d on node node%d, pid %d, has not entered AllReduce #%d; ",
                 round, job_node(job, round), job_pid(job, round), round);
        line_await(round, expected);
        metrics_check(round);
        job_post(job, EVENT_PROCEED);
    }
    job_finish(job);
}

Test(stalls, each_long_wait_is_told_once_on_one_node)
{
    warning_check(1);
}

Test(stalls, each_long_wait_is_told_once_on_four)
{
    warning_check(RANKS);
}

/* Cycles in one communicator, between ranks 1 and 2 unless they have a collective. */

enum cycle { RECEIVES, SENDS, SIGNALS, GROUPS, COLLECTIVE, CYCLES };

static ncclResult_t cycle_enter(struct context *context, enum cycle cycle, char *data)
{
    int other = 3 - context->index;

    if (cycle == COLLECTIVE)
        return context->index == 2 ? transfer(context, false, data, 1, other) : reduce(context, data);
    if (cycle == SIGNALS)
        return ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = 1, .peer = other}, context->comm,
                              context->stream);
    if (cycle != GROUPS)
        return transfer(context, cycle == SENDS, data, TOO_LARGE, other);
    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(transfer(context, false, data, 1, other));
    CHECK_NCCL(transfer(context, false, data + 1, 1, other));
    return ncclGroupEnd();
}

static void deadlock(struct rank *rank)
{
    static const char *const descriptions[CYCLES] = {
        "cycle of ungrouped receives, each from the next: 1 -> 2 -> 1",
        "cycle of ungrouped sends, each to the next: 1 -> 2 -> 1",
        "rank 1 waits for rank 2 in ncclWaitSignal", "cycle of receives, each from the next: 1 -> 2 -> 1",
        "rank 2 waits in a Recv from rank 1"};
    enum cycle cycle = *(const enum cycle *)rank->argument;
    struct context context = context_open(rank);
    char *data = context_take(&context, TOO_LARGE);
    ncclResult_t error = ncclSuccess;

    if (cycle == COLLECTIVE || rank->index == 1 || rank->index == 2)
        error = cycle_enter(&context, cycle, data);
    if (error == ncclSuccess)
        CHECK_EVENTUALLY(ncclCommGetAsyncError(context.comm, &error) == ncclSuccess && error, SOON);
    CHECK_REFUSED(error, ncclInvalidUsage, "is in a deadlock: ");
    CHECK_REFUSED(error, ncclInvalidUsage, descriptions[cycle]);
    rank_barrier(rank);
    CHECK_NCCL(ncclCommAbort(context.comm));
    context.comm = NULL;
    context_close(&context);
}

static void deadlocks_check(int nodes)
{
    stalls_prepare();
    CHECK(!setenv("FERRY_WAIT_WARNING", "0", 1));
    for (enum cycle cycle = 0; cycle < CYCLES; cycle++)
        job_finish(job_open(nodes, deadlock, &cycle));
}

Test(faults, a_cycle_fails_every_rank_on_one_node)
{
    deadlocks_check(1);
}

Test(faults, a_cycle_fails_every_rank_on_four)
{
    deadlocks_check(RANKS);
}

/* Rank 1 has left all its buffers to the late rank 3, so its send to rank 2 waits, and rank 2's to it. */
static void wait_for_buffers(struct rank *rank)
{
    struct context context = context_open(rank);
    char *data = context_take(&context, TOO_LARGE);

    job_await(rank->job, EVENT_PROCEED, rank->index == 3);
    for (int send = 0; send < 2 && rank->index % 2; send++)
        CHECK_NCCL(transfer(&context, rank->index == 1, data, BUFFERED, 4 - rank->index));
    if (rank->index == 1 || rank->index == 2) {
        CHECK_NCCL(transfer(&context, true, data, rank->index == 1 ? BUFFERED : TOO_LARGE, 3 - rank->index));
        CHECK_NCCL(transfer(&context, false, data, rank->index == 2 ? BUFFERED : TOO_LARGE, 3 - rank->index));
    }
    context_wait(&context);
    rank_barrier(rank);
    context_close(&context);
}

Test(stalls, a_cycle_that_a_third_rank_can_end_does_not_fail)
{
    struct job *job = job_open(RANKS, wait_for_buffers, NULL);
    line_await(1, "cycle of ungrouped sends");
    job_post(job, EVENT_PROCEED);
    job_finish(job);
}

/* Cycles across communicators. */

struct ring {
    struct context pairs[2];
    void *data;
};

static void *second_post(void *argument)
{
    struct ring *ring = argument;
    job_await(ring->pairs[1].rank->job, EVENT_PROCEED, 1);
    context_choose_device(ring->pairs[1].rank->index);
    CHECK_NCCL(reduce(&ring->pairs[1], (char *)ring->data + 16));
    return NULL;
}

/* Each rank shares a communicator with either neighbour, and waits for the next. A thread makes its other
 * call. */
static void ring_wait(struct rank *rank)
{
    struct context world = context_open(rank);
    struct ring ring = {.data = context_take(&world, 32)};
    pthread_t thread;

    ring.pairs[rank->index % 2] = context_split(&world, rank->index / 2, 0);
    ring.pairs[1 - rank->index % 2] = context_split(&world, (rank->index + 1) % RANKS / 2, 0);
    CHECK(!pthread_create(&thread, NULL, second_post, &ring));
    CHECK_NCCL(reduce(&ring.pairs[0], ring.data));
    CHECK(!pthread_join(thread, NULL));
    context_wait(&ring.pairs[0]);
    context_wait(&ring.pairs[1]);
    context_close(&ring.pairs[0]);
    context_close(&ring.pairs[1]);
    context_close(&world);
}

static void ring_check(int nodes)
{
    CHECK(!setenv("FERRY_WAIT_WARNING", "100", 1));
    struct job *job = job_open(nodes, ring_wait, NULL);
    line_await(1, "; possible deadlock: the straggler is itself waiting in communicator ");
    job_post(job, EVENT_PROCEED);
    job_finish(job);
}

Test(stalls, a_ring_of_communicators_is_only_told_on_one_node)
{
    ring_check(1);
}

Test(stalls, a_ring_of_communicators_is_only_told_on_four)
{
    ring_check(RANKS);
}
