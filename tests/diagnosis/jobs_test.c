/*
 * `ferryctl comms` on real jobs of four ranks that are held up, and then let go. With two nodes, ranks 0 and
 * 1 are on the first. The test itself is the operator.
 */
#include <criterion/criterion.h>
#include <fnmatch.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/clock.h"
#include "tests/support/context.h"
#include "tests/support/ferryctl.h"
#include "tests/support/gpu.h"

enum { RANKS = 4, SMALL = 16, LARGE = 1 << 19, SOON = 60, RUN_SECONDS = 150 };
enum { TRANSFER_COUNT = 9 << 18 /* too many for a send to run ahead */ };

TestSuite(jobs, .timeout = RUN_SECONDS + 10);
TestSuite(faults, .timeout = RUN_SECONDS + 10);

enum { EVENT_PROCEED, EVENT_READY, EVENT_BUSY, EVENT_NEVER };

#define TEST_ON_NODES(suite, name, run)                                                                      \
    Test(suite, local_##name)                                                                                \
    {                                                                                                        \
        run(1);                                                                                              \
    }                                                                                                        \
    Test(suite, network_##name)                                                                              \
    {                                                                                                        \
        run(2);                                                                                              \
    }

/* The operator. */

static struct job *job;
static int node_count;

static void job_open(int nodes, void (*body)(struct rank *rank), const void *argument)
{
    node_count = nodes;
    CHECK(!setenv("FERRY_DEADLOCK_TIMEOUT", "0", 1));
    job = job_start(&(struct job_options){RANKS, body, argument, RUN_SECONDS, .nodes = nodes});
}

/* Such as "rank 2 on node node1, pid 4711,". It lasts until the next call. */
static const char *who(int rank)
{
    static char text[64];
    snprintf(text, sizeof text, "rank %d on node node%d, pid %d,", rank, job_node(job, rank),
             job_pid(job, rank));
    return text;
}

static const char *where(int rank)
{
    static char text[64];
    snprintf(text, sizeof text, "(rank %d is on node node%d, pid %d)", rank, job_node(job, rank),
             job_pid(job, rank));
    return text;
}

/* The first communicator, or NULL if there is none yet. */
static json_t *comm_get(const char *patience)
{
    struct command command = ferryctl("comms", "--json", "--patience", patience);
    json_t *comms = json_loads(command.out, 0, NULL), *comm = json_incref(json_array_get(comms, 0));
    json_decref(comms);
    command_free(&command);
    return comm;
}

static void node_await(const char *verdict, const char *expected)
{
    for (double deadline = clock_now() + SOON;; clock_sleep(0.02)) {
        json_t *comm = comm_get("0.05"), *diagnosis = json_object_get(comm, "diagnosis");
        const char *sentence = comm ? json_member_string(diagnosis, "sentence") : "nothing";
        bool said = fnmatch(expected, sentence, 0) == 0;
        CHECKF(said || clock_now() < deadline, "%s says \"%s\", not \"%s\"", getenv("NCCL_HOSTID"), sentence,
               expected);
        if (said)
            CHECK_CONTAINS(json_member_string(diagnosis, "verdict"), verdict);
        json_decref(comm);
        if (said)
            return;
    }
}

/* Waits until every node gives a sentence that fits the pattern. */
__attribute__((format(printf, 2, 3))) static void sentence_await(const char *verdict, const char *format, ...)
{
    char expected[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(expected, sizeof expected, format, arguments);
    va_end(arguments);
    for (int node = 0; node < node_count; node++) {
        node_enter(node);
        node_await(verdict, expected);
    }
}

static void proceed_post(void)
{
    job_post(job, EVENT_PROCEED);
}

/* The ranks. */

struct app_rank {
    struct context context;
    int *data;
    int index;
};

static struct app_rank app_open(struct rank *rank)
{
    struct app_rank app = {context_open(rank), NULL, rank->index};
    app.data = context_take(&app.context, TRANSFER_COUNT * sizeof(int));
    CHECK_DEVICE(device_memset(app.data, 0, LARGE * sizeof(int)));
    return app;
}

/* Only the rank `late` waits, until the operator has posted EVENT_PROCEED that many times. */
static void proceed_await(const struct app_rank *app, int late, unsigned posts)
{
    if (app->index == late)
        job_await(app->context.rank->job, EVENT_PROCEED, posts);
}

static ncclResult_t reduce(const struct app_rank *app, size_t count)
{
    return ncclAllReduce(app->data, app->data, count, ncclInt32, ncclSum, app->context.comm,
                         app->context.stream);
}

static ncclResult_t transfer(const struct app_rank *app, bool sends, int peer)
{
    const struct context *context = &app->context;
    return sends ? ncclSend(app->data, TRANSFER_COUNT, ncclInt32, peer, context->comm, context->stream)
                 : ncclRecv(app->data, TRANSFER_COUNT, ncclInt32, peer, context->comm, context->stream);
}

/* Lets the operator see the job at rest. */
static void app_close(struct app_rank *app, unsigned posts)
{
    context_wait(&app->context);
    job_post(app->context.rank->job, EVENT_READY);
    proceed_await(app, app->index, posts);
    context_close(&app->context);
}

/* Once all is done, not even the shortest wait is left on show. */
static void job_close(void)
{
    job_await(job, EVENT_READY, RANKS);
    json_t *comm = comm_get("0"), *diagnosis = json_object_get(comm, "diagnosis");
    CHECK(!strcmp(json_member_string(diagnosis, "sentence"), "no rank is being held up"));
    CHECK_EQ(json_array_size(json_object_get(diagnosis, "culprits")), 0);
    json_decref(comm);
    proceed_post();
    job_finish(job);
}

/* Stragglers. A GPU's ranks enqueue #6 and #7 before #5 has ended. */

static void straggle(struct rank *rank)
{
    struct app_rank app = app_open(rank);
    for (int round = 0; round < 4; round++)
        CHECK_NCCL(reduce(&app, SMALL));
    proceed_await(&app, 3, 1);
    proceed_await(&app, 2, 2);
    CHECK_NCCL(reduce(&app, SMALL));
    CHECK_NCCL(reduce(&app, SMALL));
    proceed_await(&app, 3, 3);
    CHECK_NCCL(reduce(&app, LARGE));
    app_close(&app, 4);
}

static bool wait_is_long(void)
{
    json_t *comms = ferryctl_json("comms");
    bool is = json_member_integer(json_object_get(json_array_get(comms, 0), "diagnosis"), "waiters") > 0;
    json_decref(comms);
    return is;
}

static void members_check(double started)
{
    CHECK_EVENTUALLY(wait_is_long(), SOON);
    json_t *comm = comm_get("0.05"), *diagnosis = json_object_get(comm, "diagnosis");
    json_t *ranks = json_object_get(comm, "ranks"), *culprits = json_pack("[i]", 2);
    CHECK(json_equal(json_object_get(diagnosis, "culprits"), culprits));
    CHECK_CONTAINS(json_member_string(diagnosis, "operation"), "AllReduce");
    CHECK_EQ(json_member_integer(diagnosis, "number"), 5);
    CHECK_EQ(json_member_integer(diagnosis, "waiters"), 3);
    long long seconds = json_member_integer(diagnosis, "waited_seconds");
    CHECK(seconds >= 1 && (double)seconds <= clock_now() - started);
    for (size_t rank = 0; rank < RANKS; rank++) {
        const json_t *row = json_array_get(ranks, rank);
        CHECK_CONTAINS(json_member_string(row, "state"), "active");
        CHECK_EQ(json_member_integer(row, "completed"), 4);
        CHECK_EQ(json_member_integer(row, "enqueued") > 4, rank != 2);
        CHECK_EQ(json_is_true(json_object_get(row, "stopped")), rank == 2);
        CHECK_EQ(json_is_null(json_object_get(row, "waited_seconds")), rank == 2);
    }
    json_decref(culprits);
    json_decref(comm);

    struct command table = ferryctl("comms");
    CHECK_CONTAINS(table.out, "  stopped  ");
    CHECK_CONTAINS(table.out, " is stopped and has not entered AllReduce #5; ");
    command_free(&table);
}

/* An emulated GPU is a thread of its process. */
static bool kernels_outlive_a_stop(void)
{
    return device_probe() != DEVICE_HOST && !gpu_is_emulated();
}

static void stragglers_run(int nodes)
{
    double started = clock_now();
    job_open(nodes, straggle, NULL);
    sentence_await("straggler", "ranks 2-3 have not entered AllReduce #5 %s; 2 ranks have waited *s",
                   where(2));
    proceed_post();
    sentence_await("straggler", "%s has not entered AllReduce #5; 3 ranks have waited *s", who(2));
    job_stop(job, 2);
    sentence_await("stopped", "%s is stopped and has not entered AllReduce #5; 3 ranks have waited *s",
                   who(2));
    members_check(started);
    job_continue(job, 2);
    proceed_post();

    sentence_await("straggler", "%s has not entered AllReduce #7; 3 ranks have waited *s", who(3));
    job_stop(job, 2);
    proceed_post();
    if (kernels_outlive_a_stop())
        sentence_await("healthy", "no rank is being held up; %s is stopped", who(2));
    else
        sentence_await("stopped", "%s is stopped inside AllReduce #7; 3 ranks have waited *s", who(2));
    job_continue(job, 2);
    job_close();
}

TEST_ON_NODES(jobs, stragglers, stragglers_run)

/* Each rank replays one graph thrice, and so enqueues nothing. */
static void replay(struct rank *rank)
{
    struct app_rank app = app_open(rank);
    struct device_graph *graph;
    CHECK_DEVICE(device_capture_begin(app.context.stream));
    CHECK_NCCL(reduce(&app, SMALL));
    CHECK_DEVICE(device_capture_end(app.context.stream, &graph));
    for (int round = 1; round <= 3; round++) {
        proceed_await(&app, 1, round == 3);
        CHECK_DEVICE(device_graph_launch(graph, app.context.stream));
    }
    context_wait(&app.context);
    device_graph_free(graph);
    app_close(&app, 2);
}

static void replays_run(int nodes)
{
    if (device_probe() == DEVICE_HOST)
        cr_skip_test("the host back end has no graphs");
    job_open(nodes, replay, NULL);
    sentence_await("straggler", "%s has not entered AllReduce #3; 3 ranks have waited *s", who(1));
    json_t *comm = comm_get("0");
    CHECK_EQ(json_member_integer(json_array_get(json_object_get(comm, "ranks"), 1), "replayed"), 2);
    json_decref(comm);
    proceed_post();
    job_close();
}

TEST_ON_NODES(jobs, replays, replays_run)

/* Calls that are not collectives, in turn, between ranks 0 and 3. */

static void pair_up(struct app_rank *app)
{
    const struct context *context = &app->context;
    bool first = app->index == 0;

    proceed_await(app, 3, 2);
    CHECK_NCCL(transfer(app, first, first ? 3 : 0));
    proceed_await(app, 0, 3);
    CHECK_NCCL(transfer(app, first, first ? 3 : 0));
    proceed_await(app, 3, 4);
    CHECK_NCCL(first ? ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = 1, .peer = 3}, context->comm,
                                      context->stream)
                     : ncclSignal(0, 0, 0, 0, context->comm, context->stream));
}

static void arrive_late(struct rank *rank)
{
    struct app_rank app = app_open(rank);
    ncclWindow_t window;
    void *memory;
    CHECK_NCCL(ncclMemAlloc(&memory, 4096));
    proceed_await(&app, 1, 1);
    CHECK_NCCL(ncclCommWindowRegister(app.context.comm, memory, 4096, &window, 0));
    if (rank->index == 0 || rank->index == 3)
        pair_up(&app);
    app_close(&app, 5);
    CHECK_NCCL(ncclMemFree(memory));
}

static void partners_run(int nodes)
{
    job_open(nodes, arrive_late, NULL);
    sentence_await("straggler", "%s has not entered ncclCommWindowRegister; 3 ranks have waited *s", who(1));
    job_stop(job, 2);
    proceed_post();
    sentence_await("stopped", "%s is stopped inside ncclCommWindowRegister; 3 ranks have waited *s", who(2));
    job_continue(job, 2);
    sentence_await("straggler", "%s has not entered a Recv from rank 0; 1 rank has waited *s", who(3));
    proceed_post();
    sentence_await("straggler", "%s has not entered a Send to rank 3; 1 rank has waited *s", who(0));
    proceed_post();
    sentence_await("straggler",
                   "%s has not sent the signal that rank 0 awaits in ncclWaitSignal; 1 rank has waited *s",
                   who(3));
    proceed_post();
    job_close();
}

TEST_ON_NODES(jobs, missing_partners, partners_run)

/* Deadlocks, which end when the test kills the job. Calls may fail by then. */

struct ring {
    int stride; /* between its ranks */
    bool sends, grouped;
};

static void wait_cycle(struct rank *rank)
{
    const struct ring *ring = rank->argument;
    struct app_rank app = app_open(rank);
    int next = (rank->index + ring->stride) % RANKS;

    if (ring->grouped)
        CHECK_NCCL(ncclGroupStart());
    for (int call = 0; call < 2 && rank->index % ring->stride == 0; call++)
        (void)transfer(&app, ring->sends, next);
    if (ring->grouped)
        (void)ncclGroupEnd();
    job_await(rank->job, EVENT_NEVER, 1);
}

static void sends_run(int nodes)
{
    job_open(nodes, wait_cycle, &(struct ring){1, true, false});
    sentence_await("send_cycle",
                   "4 ranks are deadlocked in a cycle of ungrouped sends, each to the next: 0 -> 1 -> 2 -> 3 "
                   "-> 0 %s; 4 ranks have waited *s",
                   where(0));
    job_kill(job, 2);
    sentence_await("failed", "the communicator has failed: %s died, *", who(2));
    job_free(job);
}

TEST_ON_NODES(faults, cycle_of_sends_and_a_death, sends_run)

static void pairs_run(int nodes)
{
    static const struct ring rings[] = {{2, true, false}, {2, false, false}, {2, true, true}};
    static const char *const names[] = {"ungrouped sends", "ungrouped receives", "sends"};
    for (size_t at = 0; at < 3; at++) {
        job_open(nodes, wait_cycle, &rings[at]);
        sentence_await(rings[at].sends ? "send_cycle" : "recv_cycle",
                       "2 ranks are deadlocked in a cycle of %s, each * the next: 0 -> 2 -> 0 %s; 2 ranks "
                       "have waited *s",
                       names[at], where(0));
        job_free(job);
    }
}

TEST_ON_NODES(jobs, cycles_of_two, pairs_run)

/* Rank 2 begins with the second communicator, and the others with the first. */
static void cross(struct rank *rank)
{
    struct app_rank first = app_open(rank), second = app_open(rank);
    second.context.stream = first.context.stream;
    if (rank->index == 2)
        (void)reduce(&second, SMALL);
    (void)reduce(&first, SMALL);
    job_await(rank->job, EVENT_NEVER, 1);
}

static void crossed_run(int nodes)
{
    job_open(nodes, cross, NULL);
    sentence_await("straggler",
                   "%s has not entered AllReduce #1%s; 3 ranks have waited *s; the process of rank 2 is "
                   "itself waiting, in AllReduce #1 of communicator *",
                   who(2),
                   device_probe() == DEVICE_HOST
                       ? ""
                       : ": its GPU is behind, with 1 operation enqueued and not completed");
    job_free(job);
}

TEST_ON_NODES(jobs, crossed_communicators, crossed_run)

/* Forming and failing. */

static void mismatch(struct rank *rank)
{
    ncclComm_t comm;
    context_choose_device(rank->index);
    ncclUniqueId id = context_share_id(rank);
    job_await(rank->job, EVENT_PROCEED, rank->index % 2);
    CHECK_NCCL(ncclCommInitRank(&comm, RANKS, id, rank->index));
    struct app_rank app = {context_adopt(rank, comm), NULL, rank->index};
    app.data = context_take(&app.context, SMALL * sizeof(int));
    rank_barrier(rank);
    (void)reduce(&app, rank->index == 3 ? 8 : 9);
    job_await(rank->job, EVENT_NEVER, 1);
}

static void forming_run(int nodes)
{
    job_open(nodes, mismatch, NULL);
    sentence_await("forming",
                   "the communicator is forming: ranks 1, 3 have not joined; 2 ranks have waited *s");
    proceed_post();
    sentence_await("failed", "the communicator has failed: rank * called AllReduce of [89] int32, but rank ? "
                             "called AllReduce of [89] int32");
    job_free(job);
}

TEST_ON_NODES(jobs, forming_and_a_mismatch, forming_run)

/* Health. */

/* Every rank stops after the same round: the first whose sum shows that one of them was told to proceed. */
static void toil(struct rank *rank)
{
    struct app_rank app = app_open(rank);
    for (int sum = 0, round = 0; !sum; round++) {
        sum = (int)job_posted(rank->job, EVENT_PROCEED);
        context_upload(&app.context, app.data, &sum, sizeof sum);
        CHECK_NCCL(reduce(&app, SMALL));
        context_download(&app.context, &sum, app.data, sizeof sum);
        if (round == 0)
            job_post(rank->job, EVENT_BUSY);
    }
    app_close(&app, 2);
}

static void busy_run(int nodes)
{
    job_open(nodes, toil, NULL);
    job_await(job, EVENT_BUSY, RANKS);
    node_enter(0);
    for (int look = 0; look < 8; look++) {
        json_t *comm = comm_get("30");
        const char *verdict = json_member_string(json_object_get(comm, "diagnosis"), "verdict");
        if (strcmp(verdict, "slow") != 0) /* as a rank may be, on a loaded machine */
            CHECK_CONTAINS(verdict, "healthy");
        json_decref(comm);
    }
    proceed_post();
    job_close();
}

TEST_ON_NODES(jobs, a_busy_job, busy_run)

static void rest(struct rank *rank)
{
    struct app_rank app = app_open(rank);
    app_close(&app, 1);
}

Test(jobs, a_hosts_name_stays_text)
{
    CHECK(!setenv("NCCL_HOSTID", "a\x1b[2J\n%s\xff", 1));
    job = job_start(&(struct job_options){.ranks = 1, .body = rest});
    job_await(job, EVENT_READY, 1);
    job_stop(job, 0);
    struct command table = ferryctl("comms");
    CHECK_CONTAINS(table.out, "no rank is being held up; rank 0 on node a\\x1b[2J\\x0a%s\xef\xbf\xbd, pid ");
    command_free(&table);
    json_decref(ferryctl_json("comms"));
    job_continue(job, 0);
    proceed_post();
    job_finish(job);
}

Test(jobs, alone_stragglers)
{
    stragglers_run(RANKS);
}

Test(jobs, alone_replays)
{
    replays_run(RANKS);
}
