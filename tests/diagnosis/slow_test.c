/* `ferryctl comms` and `ferryctl metrics` on real jobs that run until the test has seen what slows them. */
#include <criterion/criterion.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/diagnosis/metric.h"
#include "tests/namespaces/wire.h"
#include "tests/support/clock.h"
#include "tests/support/context.h"
#include "tests/support/ferryctl.h"

enum { SOON = 60, RUN_SECONDS = 150 };
enum { EVENT_RUNNING, EVENT_STOP };

TestSuite(slow, .timeout = RUN_SECONDS + 10);

/* The operator. */

static struct job *job;

static void job_open(int nodes, int ranks, void (*body)(struct rank *rank))
{
    job = job_start(&(struct job_options){ranks, body, .seconds = RUN_SECONDS, .nodes = nodes});
    job_await(job, EVENT_RUNNING, (unsigned)ranks);
}

static void job_close(void)
{
    job_post(job, EVENT_STOP);
    job_finish(job);
}

static bool diagnosis_names(const json_t *diagnosis, const char *verdict, int culprit, double least_share)
{
    const json_t *cause = json_object_get(diagnosis, "cause");
    return !strcmp(json_member_string(diagnosis, "verdict"), verdict) &&
           json_member_integer(cause, "pid") == job_pid(job, culprit) &&
           json_real_value(json_object_get(diagnosis, "share")) >= least_share;
}

/* Waits until all of the node's communicators name the culprit. Returns the first's diagnosis. */
static json_t *culprit_await(int node, const char *verdict, int culprit, double least_share)
{
    node_enter(node);
    for (double deadline = clock_now() + SOON;; clock_sleep(0.5)) {
        json_t *comms = ferryctl_json("comms"), *first = NULL;
        size_t at = 0;
        while (at < json_array_size(comms) &&
               diagnosis_names(json_object_get(json_array_get(comms, at), "diagnosis"), verdict, culprit,
                               least_share))
            at++;
        if (at && at == json_array_size(comms))
            first = json_incref(json_object_get(json_array_get(comms, 0), "diagnosis"));
        CHECKF(first || clock_now() < deadline, "node %d says %s", node,
               json_dumps(json_object_get(json_array_get(comms, at), "diagnosis"), 0));
        json_decref(comms);
        if (first)
            return first;
    }
}

/* The ranks. Each step ends in a sum, which tells all at once that one has been told to stop. */

static int sum_of(struct context *context, int *data, size_t count, int own)
{
    context_upload(context, data, &own, sizeof own);
    CHECK_NCCL(ncclAllReduce(data, data, count, ncclInt32, ncclSum, context->comm, context->stream));
    context_download(context, &own, data, sizeof own);
    return own;
}

static void steps_run(struct rank *rank, size_t count, double seconds)
{
    struct context context = context_open(rank);
    int *data = context_take(&context, count * sizeof *data);

    CHECK_DEVICE(device_memset(data, 0, count * sizeof *data));
    job_post(rank->job, EVENT_RUNNING);
    do
        clock_sleep(seconds);
    while (!sum_of(&context, data, count, (int)job_posted(rank->job, EVENT_STOP)));
    context_close(&context);
}

/* A slow rank. */

static void dawdle(struct rank *rank)
{
    steps_run(rank, 1, rank->index == 2 ? 0.3 : 0.05);
}

Test(slow, a_slow_rank_is_named_from_every_node)
{
    char expected[128];

    job_open(2, 4, dawdle);
    snprintf(expected, sizeof expected, "rank 2 on node node1, pid %d, is slow: its peers wait for it for ",
             job_pid(job, 2));
    for (int node = 0; node < 2; node++) {
        json_t *diagnosis = culprit_await(node, "slow", 2, 0.5),
               *culprits = json_object_get(diagnosis, "culprits");
        CHECK_CONTAINS(json_member_string(diagnosis, "sentence"), expected);
        CHECK(json_array_size(culprits) == 1 && json_integer_value(json_array_get(culprits, 0)) == 2);
        CHECK(json_real_value(json_object_get(diagnosis, "share")) < 1);
        json_decref(diagnosis);
    }
    node_enter(0);
    struct command metrics = ferryctl("metrics");
    CHECK_CONTAINS(metrics.out, ",verdict=\"slow\",culprit=\"node1\"} 1\n");
    CHECK(metric_read(metrics.out, "ferry_comm_lost_ratio") > 0.3);
    CHECK(metric_read(metrics.out, "ferry_comm_wait_seconds_total") > 2);
    command_free(&metrics);
    job_close();
}

/* Two replicas of two stages, each a node of two ranks. No communicator has both rank 0 and the slow rank 7.
 */
static void train(struct rank *rank)
{
    struct context world = context_open(rank);
    int stage = rank->index / 2 % 2;
    struct context tensor = context_split(&world, rank->index / 2, 0),
                   pipeline = context_split(&world, rank->index & 5, 0),
                   replicas = context_split(&world, rank->index % 4, 0);
    int *data = context_take(&tensor, sizeof *data);

    context_close(&world);
    job_post(rank->job, EVENT_RUNNING);
    for (int stops = 0; !stops;) {
        stops = rank->index == 0 && job_posted(rank->job, EVENT_STOP);
        if (stage == 1) {
            CHECK_NCCL(ncclRecv(data, 1, ncclInt32, 0, pipeline.comm, pipeline.stream));
            context_download(&pipeline, &stops, data, sizeof stops);
        }
        clock_sleep(rank->index == 7 ? 0.3 : 0.05);
        stops = sum_of(&replicas, data, 1, sum_of(&tensor, data, 1, stops));
        if (stage == 0) {
            CHECK_NCCL(ncclSend(data, 1, ncclInt32, 1, pipeline.comm, pipeline.stream));
            CHECK_NCCL(ncclRecv(data, 1, ncclInt32, 1, pipeline.comm, pipeline.stream));
        } else {
            CHECK_NCCL(ncclSend(data, 1, ncclInt32, 0, pipeline.comm, pipeline.stream));
        }
        context_wait(&pipeline);
    }
    context_close(&replicas);
    context_close(&pipeline);
    context_close(&tensor);
}

Test(slow, blame_follows_waits_across_communicators)
{
    job_open(4, 8, train);
    for (int node = 0; node < 4; node++)
        json_decref(culprit_await(node, "slow", 7, 0.3));
    job_close();
}

/* Slow links. */

/* Gives each rank a namespace, whose `wire` leads to a bridge in rank 0's and sends at that rate. */
static void bridge_make(struct rank *rank, const char *rate)
{
    char name[16], text[32];

    CHECKF(!unshare(CLONE_NEWNET), "cannot make a network namespace: %m");
    CHECK(!setenv("NCCL_SOCKET_IFNAME", "wire", 1) && !setenv("FERRY_BACKEND", "host", 1));
    rank_barrier(rank);
    if (rank->index == 0)
        IP("link", "add", "switch", "up", "type", "bridge");
    for (int other = 0; rank->index == 0 && other < rank->count; other++) {
        snprintf(name, sizeof name, "port%d", other);
        snprintf(text, sizeof text, "%d", job_pid(rank->job, other));
        IP("link", "add", name, "up", "master", "switch", "type", "veth", "peer", "name", "wire", "netns",
           text);
    }
    rank_barrier(rank);
    snprintf(text, sizeof text, "10.0.0.%d/24", rank->index + 1);
    IP("address", "add", text, "dev", "wire");
    IP("link", "set", "lo", "up");
    wire_raise("wire");
    tool_run((const char *const[]){"tc", "qdisc", "add", "dev", "wire", "root", "tbf", "rate", rate, "burst",
                                   "16k", "latency", "200ms", NULL});
    rank_barrier(rank);
}

static void reduce_slowly(struct rank *rank)
{
    bridge_make(rank, rank->index == 2 ? "20mbit" : "40mbit");
    steps_run(rank, 1 << 17, 0.1);
}

Test(slow, a_link_at_half_its_rate_is_named)
{
    wire_require();
    job_open(4, 4, reduce_slowly);
    for (int node = 0; node < 4; node++) {
        json_t *diagnosis = culprit_await(node, "slow_link", 2, 0.1);
        CHECK_CONTAINS(json_member_string(diagnosis, "sentence"),
                       "the links of NIC wire of rank 2 on node node2, ");
        json_decref(diagnosis);
    }
    job_close();
}

/* Rank 0's send ends before its data has left, so for seconds each rank waits in a receive from the other. */
static void ping_pong(struct rank *rank)
{
    enum { BYTES = 1 << 19 };
    bridge_make(rank, "2mbit");
    struct context context = context_open(rank);
    char *data = context_take(&context, BYTES);

    if (rank->index == 0)
        CHECK_NCCL(ncclSend(data, BYTES, ncclInt8, 1, context.comm, NULL));
    rank_barrier(rank);
    CHECK_NCCL(ncclRecv(data, rank->index ? BYTES : 1, ncclInt8, 1 - rank->index, context.comm, NULL));
    if (rank->index == 1)
        CHECK_NCCL(ncclSend(data, 1, ncclInt8, 0, context.comm, NULL));
    context_close(&context);
}

Test(slow, a_message_on_its_way_is_no_deadlock)
{
    wire_require();
    CHECK(!setenv("FERRY_DEADLOCK_TIMEOUT", "0.2", 1));
    job_run_on(2, 2, ping_pong, NULL);
}
