/*
 * How often `ferryctl comms` names a slow rank or link among 64 real ranks, and how often a healthy one. A
 * run picks a culprit, and asks a random node every second. Runs of a layout share its job.
 */
#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#include "tests/culprits/training.h"
#include "tests/support/clock.h"
#include "tests/support/ferryctl.h"
#include "tests/support/random.h"

enum { LIMIT_SECONDS = 10, MOST_RUNS = 200 };
enum fault { NO_FAULT, SLOW_RANK, SLOW_LINK, FAULTS };

static const struct layout layouts[] = {{8, 2, 4, 1}, {4, 4, 4, 4}, {1, 1, 64, 1},
                                        {8, 1, 8, 2}, {2, 4, 8, 1}, {1, 8, 8, 1}};
enum { LAYOUTS = sizeof layouts / sizeof *layouts };

static const char *const verdicts[FAULTS] = {"healthy", "slow", "slow_link"};

struct run {
    enum fault fault;
    int culprit;
};

static const struct layout *layout;
static struct job *job;
static struct random choices;

static void fault_set(struct run run, bool is_on)
{
    if (run.fault == SLOW_RANK)
        rank_slow_down(job, run.culprit, is_on ? 1.05 : 1);
    else if (run.fault == SLOW_LINK)
        nic_slow_down(layout, run.culprit, is_on ? 2 : 1);
}

/* The caller frees it. NULL if all of the node's communicators are healthy. */
static json_t *alarm_get(void)
{
    json_t *alarm = NULL;

    node_enter((int)random_below(&choices, NODES));
    json_t *comms = ferryctl_json("comms", "--patience", "5");
    for (size_t at = 0; at < json_array_size(comms) && !alarm; at++) {
        json_t *diagnosis = json_object_get(json_array_get(comms, at), "diagnosis");
        if (strcmp(json_member_string(diagnosis, "verdict"), "healthy") != 0)
            alarm = json_incref(diagnosis);
    }
    json_decref(comms);
    return alarm;
}

/* Any rank that uses a slow NIC may stand for it. */
static bool place_is_culprit(const json_t *place, struct run run)
{
    int count = run.fault == SLOW_LINK ? layout->nic_ranks : 1, first = run.culprit / count * count;

    for (int rank = first; rank < first + count; rank++)
        if (json_integer_value(json_object_get(place, "pid")) == job_pid(job, rank))
            return true;
    return false;
}

/* A link is named by both its ends, unless the NIC at one has other slow links. */
static bool alarm_names(const json_t *alarm, struct run run)
{
    const json_t *cause = json_object_get(alarm, "cause");

    return !strcmp(json_member_string(alarm, "verdict"), verdicts[run.fault]) &&
           (place_is_culprit(cause, run) || place_is_culprit(json_object_get(cause, "peer"), run));
}

/* Returns whether the first alarm was right, or rightly did not come. The run before may still be named. */
static bool run_passes(struct run run, struct run before)
{
    json_t *alarm = NULL;
    int second = 0;

    fault_set(run, true);
    for (double start = clock_now(); !alarm && second < LIMIT_SECONDS;) {
        double left = start + ++second - clock_now();
        clock_sleep(left > 0 ? left : 0);
        if ((alarm = alarm_get()) && alarm_names(alarm, before)) {
            json_decref(alarm);
            alarm = NULL;
        }
    }
    fault_set(run, false);
    bool passes = alarm ? alarm_names(alarm, run) : run.fault == NO_FAULT;
    fprintf(stderr, "%s: %s, rank %d, %d s: %s\n", passes ? "right" : "WRONG", verdicts[run.fault],
            run.culprit, second, alarm ? json_member_string(alarm, "sentence") : "no alarm");
    json_decref(alarm);
    return passes;
}

/* The healthy runs come first, and begin with the job. */
static void layout_run(int runs, int *passed)
{
    struct run before = {NO_FAULT, 0};

    fprintf(stderr, "tensor %d, pipeline %d, data %d\n", layout->tensor, layout->pipeline, layout->data);
    job = training_start(layout);
    for (int index = 0; index < FAULTS * runs; index++) {
        struct run run = {index < runs ? NO_FAULT : SLOW_RANK + index % 2,
                          (int)random_below(&choices, RANKS)};
        passed[run.fault] += run_passes(run, before);
        before = run;
    }
    training_finish(job);
}

Test(culprits, are_named_among_64_ranks, .timeout = MOST_RUNS * FAULTS * LIMIT_SECONDS + 600)
{
    const char *wanted = getenv("TEST_RUNS");
    int runs = wanted ? (int)strtol(wanted, NULL, 10) : 0, passed[FAULTS] = {0};

    if (!wanted)
        cr_skip_test("it needs TEST_RUNS, and 25 s for each");
    cr_assert(runs >= 1 && runs <= MOST_RUNS, "TEST_RUNS must be from 1 to %d", MOST_RUNS);
    choices = random_open(2 * RANKS);
    cluster_start();
    for (int index = 0; index < LAYOUTS && index < runs; index++) {
        layout = &layouts[index];
        layout_run((runs - index + LAYOUTS - 1) / LAYOUTS, passed);
    }
    fprintf(stderr, "Of %d runs each: %d slow ranks named, %d slow links named, %d false alarms\n", runs,
            passed[SLOW_RANK], passed[SLOW_LINK], runs - passed[NO_FAULT]);
    cr_expect_geq(passed[SLOW_RANK], runs * 95 / 100);
    cr_expect_geq(passed[SLOW_LINK], runs * 95 / 100);
    cr_expect_eq(passed[NO_FAULT], runs);
}
