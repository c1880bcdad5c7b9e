/* `ferryctl trace`, on real jobs, and on made-up files whose right timeline is known. */
#include <math.h>
#include <stdio.h>

#include "ipc/history_file.h"
#include "ipc/status_page.h"
#include "tests/history/history.h"

TestSuite(trace, .init = history_open, .timeout = TEST_SECONDS);

/* `job` may be NULL. */
static json_t *trace_get(const char *job)
{
    struct command command = ferryctl("trace", job);
    json_error_t error;
    CHECKF(command.status == 0, "%s", command.err);
    json_t *trace = json_loads(command.out, JSON_REJECT_DUPLICATES, &error);
    CHECKF(trace, "%s: %s", error.text, command.out);
    command_free(&command);
    return trace;
}

static bool event_is(const json_t *event, const char *phase)
{
    return strcmp(json_member_string(event, "ph"), phase) == 0;
}

static const json_t *name_find(const json_t *trace, const char *inner)
{
    const json_t *event;
    char name[128];
    size_t at;
    snprintf(name, sizeof name, "[%s]", inner);
    json_array_foreach(json_at(trace, "traceEvents"), at,
                       event) if (event_is(event, "M") &&
                                  strcmp(json_string_value(json_at(event, "args/name")), name) ==
                                      0) return event;
    FAIL("nothing is named %s in %.2000s", name, json_dumps(trace, 0));
}

/* The row's event of that index, or NULL. */
static const json_t *slice_find(const json_t *trace, const char *row, size_t index)
{
    const json_t *thread = json_at(name_find(trace, row), "tid"), *event;
    size_t at;
    json_array_foreach(json_at(trace, "traceEvents"), at,
                       event) if (!event_is(event, "M") &&
                                  json_equal(json_object_get(event, "tid"), thread) &&
                                  index-- == 0) return event;
    return NULL;
}

static double number_at(const json_t *event, const char *path)
{
    CHECK(event);
    return json_number_value(json_at(event, path));
}

/* Real jobs. */

enum { STEPS = 5 };

/* Rank 2 enters each AllReduce only once the test has seen the others wait in it. */
static void late_run(struct rank *rank)
{
    ncclComm_t world = comm_open(rank, NULL), pair;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.commName = HOSTILE_NAME;
    CHECK_NCCL(ncclCommSplit(world, rank->index % 2, 0, &pair, &config));
    all_reduce_repeat(pair, 1);
    all_reduce_repeat(world, STEPS);
    job_post(rank->job, EVENT_READY);
    if (rank->index == 2)
        job_await(rank->job, EVENT_PROCEED, 1);
    all_reduce_repeat(world, 1);
    CHECK_NCCL(ncclCommDestroy(pair));
    CHECK_NCCL(ncclCommDestroy(world));
}

static bool others_are_waiting(void)
{
    json_t *trace = trace_get(NULL);
    bool waiting = slice_find(trace, "rank 0", STEPS) && slice_find(trace, "rank 3", STEPS);
    if (waiting) {
        CHECK_TEXT(slice_find(trace, "rank 3", STEPS), "args/state", "unfinished");
        CHECK_TEXT(slice_find(trace, "rank 2", STEPS - 1), "args/state", "ended");
        CHECK(!slice_find(trace, "rank 2", STEPS));
    }
    json_decref(trace);
    return waiting;
}

Test(trace, shows_a_late_rank_while_the_job_runs_and_after_it)
{
    struct job *job = job_start(&(struct job_options){.ranks = 4, .body = late_run, .nodes = 2});
    job_await(job, EVENT_READY, 4);
    node_enter(0);
    CHECK_EVENTUALLY(others_are_waiting(), SOON);
    job_post(job, EVENT_PROCEED);
    job_finish(job);
    json_decref(history_await(1, 4));

    json_t *trace = trace_get(NULL);
    const json_t *early = slice_find(trace, "rank 0", STEPS), *late = slice_find(trace, "rank 2", STEPS);
    CHECK(number_at(early, "ts") < number_at(late, "ts"));
    CHECK(number_at(late, "ts") <= number_at(early, "ts") + number_at(early, "dur") + 0.01);
    CHECK_TEXT(late, "name", "AllReduce");
    CHECK_NUMBER(late, "args/number", STEPS + 1);
    CHECK(json_equal(json_at(late, "pid"), json_at(name_find(trace, "node1"), "pid")));
    CHECK_NUMBER(slice_find(trace, "rank 3, as 1 of " HOSTILE_IN_JSON, 0), "args/bytes", 4LL * VALUES);
    json_decref(trace);
}

static void refusal_check(struct command command, int status, const char *text)
{
    CHECK_EQ(command.status, status);
    CHECK_CONTAINS(command.err, text);
    CHECK(!*command.out);
    command_free(&command);
}

Test(trace, says_when_it_cannot_tell_which_job_is_meant)
{
    refusal_check(ferryctl("trace"), 1, "no job is running, and the history has none");
    refusal_check(ferryctl("trace", "a", "b"), 2, "unexpected argument `b`");
    struct job *jobs[2];
    for (int at = 0; at < 2; at++) {
        jobs[at] = job_start(&(struct job_options){.ranks = 1 + at, .body = job_pausing});
        job_await(jobs[at], EVENT_READY, 1u + (unsigned)at);
    }
    refusal_check(ferryctl("trace"), 1, "several jobs are running");
    refusal_check(ferryctl("trace", "4711"), 1, "no job `4711` is running or in the history");
    json_t *comms = ferryctl_json("comms"), *trace = trace_get(json_string_value(json_at(comms, "1/comm")));
    CHECK(slice_find(trace, "rank 1", 0));
    json_decref(trace);
    json_decref(comms);
    job_free(jobs[0]);
    job_free(jobs[1]);
}

/* Made-up files. */

enum { MS = 1000000, RECORDS = 9 };

struct made_node {
    const char *host;
    uint32_t rank;
    int64_t boot, skew; /* what its CLOCK_MONOTONIC and its CLOCK_REALTIME add to the true time */
    unsigned kind;
    int64_t entry, end; /* in each step of 10 ms */
};

/* Two links of one NIC carry 1 and 3 GB/s, in the first 20 ms and from 10 to 30 ms. */
static void links_make(const struct made_node *node, ProtobufCBinaryData *field)
{
    for (int64_t at = 0; at < 2; at++) {
        Ferry__LinkSample before = FERRY__LINK_SAMPLE__INIT, after = FERRY__LINK_SAMPLE__INIT;
        Ferry__LinkReport link = FERRY__LINK_REPORT__INIT;
        before.time = node->boot + at * 10 * MS;
        after.time = before.time + 20L * MS;
        after.bytes = (uint64_t)(1 + 2 * at) * 20 * MS;
        after.timed = 10;
        after.delay = (uint64_t)(1 + at) * 10 * 4000;
        link.nic = "nic0";
        link.n_samples = 2;
        link.samples = (Ferry__LinkSample *[]){&before, &after};
        CHECK(packed_append_links(
            field, &(Ferry__CommReport){.n_links = 1, .links = (Ferry__LinkReport *[]){&link}}));
    }
}

static void records_make(const struct made_node *node, ProtobufCBinaryData *field)
{
    for (int64_t step = 0; step < RECORDS; step++) {
        Ferry__Record record = FERRY__RECORD__INIT;
        Ferry__RankRecords piece = FERRY__RANK_RECORDS__INIT;
        record.kind = node->kind;
        record.has_number = record.has_entered = record.has_ended = true;
        record.number = (uint64_t)step + 1;
        record.entered = node->boot + step * 10 * MS + node->entry;
        record.ended = node->boot + step * 10 * MS + node->end + (step == 3 && node->rank ? MS : 0);
        piece.n_records = 1;
        piece.records = (Ferry__Record *[]){&record};
        CHECK(packed_append(field, &piece.base));
    }
}

static void file_make(const struct made_node *node)
{
    static struct {
        struct history_header header;
        uint8_t body[4096];
    } file = {{HISTORY_MAGIC, HISTORY_VERSION, 0, 0}, {0}};
    Ferry__HistoryRank rank = FERRY__HISTORY_RANK__INIT;
    Ferry__HistoryComm comm = FERRY__HISTORY_COMM__INIT;
    Ferry__History history = FERRY__HISTORY__INIT;
    char name[64];
    rank.rank = node->rank;
    rank.process = 1 + node->rank;
    rank.state = FERRY__HISTORY_RANK__STATE__DESTROYED;
    rank.backend = "host";
    records_make(node, &rank.records);
    comm.name = "";
    comm.size = 3;
    comm.n_ranks = 1;
    comm.ranks = (Ferry__HistoryRank *[]){&rank};
    links_make(node, &comm.links);
    history.host = (char *)node->host;
    history.monotonic = node->boot + 100L * MS;
    history.written = 1700000000000000000 + node->skew + 100L * MS;
    history.n_comms = 1;
    history.comms = (Ferry__HistoryComm *[]){&comm};
    file.header.size = (uint32_t)ferry__history__pack(&history, file.body);
    file.header.checksum = hash_bytes(0, file.body, file.header.size);
    snprintf(name, sizeof name, "%s.history", node->host);
    history_file_put(name, &file, sizeof file.header + file.header.size);
    free(rank.records.data);
    free(comm.links.data);
}

#define CHECK_NEAR(actual, expected) CHECKF(fabs((actual) - (expected)) < 0.01, "%s is %f", #actual, actual)

Test(trace, aligns_clocks_that_are_seconds_apart)
{
    file_make(&(struct made_node){"a", 0, 5000L * MS, 0, FERRY__RECORD__KIND__AllReduce, 0, 7L * MS});
    file_make(&(struct made_node){"b", 1, 77777L * MS, -3210L * MS, FERRY__RECORD__KIND__AllReduce, 6L * MS,
                                  7L * MS});
    json_t *trace = trace_get(NULL);
    CHECK_NEAR(number_at(slice_find(trace, "rank 0", 5), "ts"), 50000);
    CHECK_NEAR(number_at(slice_find(trace, "rank 1", 5), "ts"), 56000);
    CHECK_NEAR(number_at(slice_find(trace, "rank 1", 5), "dur"), 1000);
    json_decref(trace);
}

Test(trace, marks_a_node_that_shares_no_synchronising_collective)
{
    file_make(&(struct made_node){"a", 0, 0, 0, FERRY__RECORD__KIND__Broadcast, 0, MS});
    file_make(
        &(struct made_node){"b", 1, 900L * MS, 2L * MS, FERRY__RECORD__KIND__Broadcast, 4L * MS, 5L * MS});
    json_t *trace = trace_get(NULL);
    name_find(trace, "b (by its own clock)");
    CHECK_NEAR(number_at(slice_find(trace, "rank 1", 0), "ts"), 6000);
    json_decref(trace);
}

Test(trace, adds_up_the_links_of_a_nic)
{
    static const double expected[][3] = {{0, 8, 4}, {10000, 32, 6}, {20000, 24, 8}, {30000, 0, 0}};
    file_make(&(struct made_node){"a", 0, 5000L * MS, 0, FERRY__RECORD__KIND__AllReduce, 0, MS});
    json_t *trace = trace_get(NULL), *event;
    size_t at, count = 0;
    json_array_foreach(json_at(trace, "traceEvents"), at, event)
    {
        if (!event_is(event, "C"))
            continue;
        CHECK(count < 4);
        CHECK_TEXT(event, "name", "NIC nic0");
        CHECK_NEAR(number_at(event, "ts"), expected[count][0]);
        CHECK_NEAR(json_number_value(json_object_get(json_at(event, "args"), "Gb/s")), expected[count][1]);
        CHECK_NEAR(number_at(event, "args/delay in us"), expected[count][2]);
        count++;
    }
    CHECK_EQ(count, 4);
    json_decref(trace);
}
