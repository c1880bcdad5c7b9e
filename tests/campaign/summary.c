/* Prints where the faults landed, how long errors and aborts took, and what was checked. */
#include "tests/campaign/summary.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* A busy machine can hold up all the ranks of one run. */
enum { FEWEST_TIMES = MOST_RANKS + 2 };

static void landings_print(const struct outcome *outcomes, size_t count)
{
    int runs[FAULTS][PHASES] = {0};

    for (const struct outcome *each = outcomes; each < outcomes + count; each++)
        runs[each->fault][each->findings.phase] += each->state == OUTCOME_CLEAN;
    fprintf(stderr, "%-22s", "Clean runs, injected in");
    for (enum phase phase = 0; phase < PHASES; phase++)
        fprintf(stderr, "%10s", phase_names[phase]);
    for (enum fault fault = 0; fault < FAULTS; fault++) {
        fprintf(stderr, "\n  %-20s", fault_names[fault]);
        for (enum phase phase = 0; phase < PHASES; phase++)
            fprintf(stderr, "%10d", runs[fault][phase]);
    }
    fputc('\n', stderr);
}

struct sample {
    double milliseconds;
    uint64_t seed;
};

static int samples_compare(const void *one, const void *other)
{
    double a = ((const struct sample *)one)->milliseconds, b = ((const struct sample *)other)->milliseconds;
    return (a > b) - (a < b);
}

/* The rows of the table of times. The first are the errors after each fault. */
enum { ROW_STOPPED = FAULTS, ROW_EVICTED, ROW_ABORTS, ROW_PAUSES, ROW_ALL_PAUSES, ROWS };

static const char *const labels[ROWS] = {[ROW_STOPPED] = "kill, daemon stopped",
                                         [ROW_EVICTED] = "kill, daemon killed",
                                         [ROW_ABORTS] = "ncclCommAbort",
                                         [ROW_PAUSES] = "pause, one daemon",
                                         [ROW_ALL_PAUSES] = "pause, all daemons"};

/* Where a watchdog ended a wait, the errors of the other ranks time that watchdog. */
static const double *times_of(const struct outcome *outcome, int row)
{
    const struct findings *findings = &outcome->findings;
    int error_row = (int)outcome->fault;

    if (outcome->state != OUTCOME_CLEAN)
        return NULL;
    if (row == ROW_ABORTS)
        return findings->aborts;
    if (outcome->fault == FAULT_DAEMON &&
        row == (outcome->trouble == TROUBLE_KILL ? ROW_ALL_PAUSES : ROW_PAUSES))
        return findings->pauses;
    if (outcome->fault == FAULT_KILL && outcome->trouble == TROUBLE_KILL)
        error_row = ROW_EVICTED;
    /* Ranks that have not met yet can hear of each other only from the daemon. */
    if (outcome->trouble == TROUBLE_STOP)
        error_row = outcome->fault == FAULT_KILL && findings->phase != PHASE_INIT ? ROW_STOPPED : ROWS;
    return row == error_row && !findings->unheard ? findings->errors : NULL;
}

/* Returns whether most took over 1 s. */
static bool times_print(const struct outcome *outcomes, size_t count, int row)
{
    struct sample *samples = calloc(count * MOST_RANKS, sizeof(*samples));
    size_t taken = 0, slow = 0;
    const char *label = labels[row];

    CHECK(samples);
    for (const struct outcome *each = outcomes; each < outcomes + count; each++) {
        const double *times = times_of(each, row);
        for (int rank = 0; times && rank < MOST_RANKS; rank++) {
            if (times[rank] > 0)
                samples[taken++] = (struct sample){times[rank] * 1e3, each->seed};
            slow += times[rank] > 1;
        }
    }
    qsort(samples, taken, sizeof(*samples), samples_compare);
    if (taken)
        fprintf(stderr, "  %s%-*s%10zu%10zu%10.1f%10.1f%10.1f%10" PRIu64 "\n", label ? "" : "error after ",
                label ? 20 : 8, label ? label : fault_names[row], taken, slow,
                samples[taken / 2].milliseconds, samples[taken * 99 / 100].milliseconds,
                samples[taken - 1].milliseconds, samples[taken - 1].seed);
    free(samples);
    return taken >= FEWEST_TIMES && slow > taken / 2;
}

static void checks_print(const struct outcome *outcomes, size_t count)
{
    struct findings total = {0};

    for (const struct outcome *each = outcomes; each < outcomes + count; each++) {
        total.results += each->findings.results;
        total.poisonings += each->findings.poisonings;
        total.shrinks += each->findings.shrinks;
        total.grows += each->findings.grows;
        total.unheard += each->findings.unheard;
    }
    fprintf(stderr,
            "Checked %d results, the buffers of %d failed operations, %d shrinks and %d grows.\n"
            "Watchdogs aborted %d inits that a rank never joined.\n",
            total.results, total.poisonings, total.shrinks, total.grows, total.unheard);
}

bool summary_print(const struct outcome *outcomes, size_t count)
{
    bool prompt = true;

    landings_print(outcomes, count);
    fprintf(stderr, "%-22s%10s%10s%10s%10s%10s%10s\n", "Milliseconds for", "ranks", "over 1 s", "median",
            "99%", "most", "its seed");
    /* A node that may yet return is waited for. */
    for (int row = 0; row < ROWS; row++)
        if (times_print(outcomes, count, row) && row != FAULT_CUT && row != FAULT_DAEMON &&
            row != ROW_EVICTED)
            prompt = false;
    checks_print(outcomes, count);
    return prompt;
}
