/* Runs the seeds that CAMPAIGN_SEEDS names, CAMPAIGN_JOBS at a time. See docs/internals/testing.md. */
#include "tests/campaign/run.h"
#include "tests/campaign/summary.h"
#include "tests/campaign/wiring.h"
#include "tests/conformance/conformance.h"
#include "tests/support/machine.h"

#include <inttypes.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* Each run has a deadline of its own. */
TestSuite(campaign, .timeout = 24 * 3600);

enum { GUEST_SLOWNESS = 40 };

struct seeds {
    uint64_t first, step;
    size_t count;
};

static struct seeds seeds_read(const char *otherwise)
{
    const char *given = getenv("CAMPAIGN_SEEDS"), *text = given ? given : otherwise;
    char *end;
    uint64_t first = strtoull(text, &end, 10), last = *end == '-' ? strtoull(end + 1, &end, 10) : first;
    uint64_t step = *end == '/' ? strtoull(end + 1, &end, 10) : 1;

    CHECKF(end != text && !*end && step && first <= last && last < 1ull << 32,
           "CAMPAIGN_SEEDS is \"%s\", not a seed such as 17 or a range such as 1-1000 or 3-998/5", text);
    return (struct seeds){first, step, (last - first) / step + 1};
}

static long jobs_read(void)
{
    const char *text = getenv("CAMPAIGN_JOBS");
    long jobs = text ? strtol(text, NULL, 10) : 8;

    CHECKF(jobs > 0, "CAMPAIGN_JOBS is \"%s\", not a number of runs", text);
    return jobs;
}

static struct script current;

static void run_fail(const char *message)
{
    fprintf(stderr, "CAMPAIGN_SEEDS=%" PRIu64 " failed (%s):\n%s\n", current.seed, script_name(&current).text,
            message);
    _exit(1);
}

static void run_start(struct outcome *outcome)
{
    pid_t child = fork();

    CHECK(child >= 0);
    if (child > 0)
        return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    check_redirect(run_fail);
    run_conduct(&current, &outcome->findings);
    outcome->state = OUTCOME_CLEAN;
    _exit(0);
}

/* Runs the seeds that cut a link, or all the others. Each has a process, for its settings and namespaces. */
static void seeds_run(struct seeds seeds, struct outcome *outcomes, bool cuts)
{
    long running = 0, jobs = jobs_read();

    for (size_t index = 0; index < seeds.count; index++) {
        current = script_draw(seeds.first + index * seeds.step, 0);
        outcomes[index].seed = current.seed;
        outcomes[index].fault = current.fault;
        outcomes[index].trouble = current.trouble;
        if (current.fault == FAULT_CUT && !cuts) {
            outcomes[index].state = OUTCOME_SKIPPED;
            continue;
        }
        if (running++ >= jobs)
            CHECK(wait(NULL) > 0);
        run_start(&outcomes[index]);
    }
    while (wait(NULL) > 0)
        ;
}

Test(campaign, survives_its_seeds)
{
    SKIP_IF(machine_count() > 1, "it makes its own nodes");
    struct seeds seeds = seeds_read("1-25");
    size_t bytes = seeds.count * sizeof(struct outcome), counts[OUTCOME_CLEAN + 1] = {0};
    struct outcome *outcomes = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

    CHECK(outcomes != MAP_FAILED);
    if (seeds.count == 1) {
        current = script_draw(seeds.first, 0);
        fprintf(stderr, "Seed %" PRIu64 ": %s\n", current.seed, script_name(&current).text);
    }
    seeds_run(seeds, outcomes, wiring_is_possible());
    bool prompt = summary_print(outcomes, seeds.count);
    for (size_t index = 0; index < seeds.count; index++)
        counts[outcomes[index].state]++;
    munmap(outcomes, bytes);
    fprintf(stderr, "%zu runs were clean, %zu failed and %zu were skipped.\n", counts[OUTCOME_CLEAN],
            counts[OUTCOME_FAILED], counts[OUTCOME_SKIPPED]);
    CHECKF(!counts[OUTCOME_FAILED], "%zu runs failed", counts[OUTCOME_FAILED]);
    CHECKF(prompt, "most aborts, pauses for a daemon, or errors after a rank's fault took over 1 s");
    SKIP_IF(counts[OUTCOME_SKIPPED], "the other runs were clean, but cutting links takes root and iproute2");
}

/* Two guests go through the runs in step, as the two nodes. Their clocks differ, so nothing is timed. */
Test(campaign, and_over_rdma_between_guests)
{
    SKIP_IF(machine_count() < 2 || !nodes_use_rdma(), "it needs the NICs of two guests: see tests/vm/verbs");
    struct seeds seeds = seeds_read("90");

    for (uint64_t seed = seeds.first; seed < seeds.first + seeds.count * seeds.step; seed += seeds.step) {
        struct script script = script_draw(seed, 2);
        struct findings findings;
        script.delay *= GUEST_SLOWNESS;
        fprintf(stderr, "Seed %" PRIu64 ": %s\n", seed, script_name(&script).text);
        run_conduct(&script, &findings);
        fprintf(stderr, "Injected in: %s. Checked %d results, and the buffers of %d failed operations.\n",
                phase_names[findings.phase], findings.results, findings.poisonings);
    }
}
