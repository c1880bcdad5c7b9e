/* Faults of ranks, daemons and links, at any moment of a job. See docs/internals/testing.md. */
#include "tests/campaign/run.h"
#include "tests/campaign/seeds.h"
#include "tests/campaign/summary.h"
#include "tests/campaign/wiring.h"
#include "tests/conformance/conformance.h"
#include "tests/support/machine.h"

#include <inttypes.h>
#include <sys/mman.h>

/* Each run has a deadline of its own. */
TestSuite(campaign, .timeout = 24 * 3600);

enum { GUEST_SLOWNESS = 40 };

static void seed_conduct(uint64_t seed, void *argument)
{
    struct outcome *outcome = argument;
    struct script script = script_draw(seed, 0);

    run_conduct(&script, &outcome->findings);
    outcome->state = OUTCOME_CLEAN;
}

/* Skips the seeds that cut a link, unless it `cuts`. */
static void seeds_run(struct seeds seeds, struct outcome *outcomes, bool cuts)
{
    for (size_t index = 0; index < seeds.count; index++) {
        struct script script = script_draw(seed_at(seeds, index), 0);
        outcomes[index].seed = script.seed;
        outcomes[index].fault = script.fault;
        outcomes[index].trouble = script.trouble;
        if (script.fault == FAULT_CUT && !cuts)
            outcomes[index].state = OUTCOME_SKIPPED;
        else
            seed_start(script.seed, script_name(&script).text, seed_conduct, &outcomes[index]);
    }
    seeds_await();
}

Test(campaign, survives_its_seeds)
{
    SKIP_IF(machine_count() > 1, "it makes its own nodes");
    struct seeds seeds = seeds_read("1-25");
    size_t bytes = seeds.count * sizeof(struct outcome), counts[OUTCOME_CLEAN + 1] = {0};
    struct outcome *outcomes = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

    CHECK(outcomes != MAP_FAILED);
    if (seeds.count == 1) {
        struct script script = script_draw(seeds.first, 0);
        fprintf(stderr, "Seed %" PRIu64 ": %s\n", script.seed, script_name(&script).text);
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

/* Each cuts two of three nodes apart as a split begins, so that one never reaches the child's root. */
Test(campaign, ends_a_split_that_a_node_cannot_join)
{
    SKIP_IF(machine_count() > 1, "it makes its own nodes");
    SKIP_IF(!wiring_is_possible(), "making network namespaces takes root and iproute2");
    struct outcome *outcomes =
        mmap(NULL, 2 * sizeof *outcomes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

    CHECK(outcomes != MAP_FAILED);
    seeds_run((struct seeds){.first = 8294, .step = 27254 - 8294, .count = 2}, outcomes, true);
    CHECK(outcomes[0].state == OUTCOME_CLEAN && outcomes[1].state == OUTCOME_CLEAN);
    munmap(outcomes, 2 * sizeof *outcomes);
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
