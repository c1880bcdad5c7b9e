/* Reads the campaign's settings, and gives each seed a process. */
#include "tests/campaign/seeds.h"

#include "tests/support/check.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PROGRESS_SEEDS = 50 };

static uint64_t current_seed;
static const char *current_name;
static long started;

struct seeds seeds_read(const char *otherwise)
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

static void run_fail(const char *message)
{
    fprintf(stderr, "CAMPAIGN_SEEDS=%" PRIu64 " failed (%s):\n%s\n", current_seed, current_name, message);
    _exit(1);
}

void seed_start(uint64_t seed, const char *name, void (*run)(uint64_t seed, void *argument), void *argument)
{
    if (started++ >= jobs_read())
        CHECK(wait(NULL) > 0);
    if (started % PROGRESS_SEEDS == 0)
        fprintf(stderr, "Starting seed %" PRIu64 "\n", seed);
    pid_t child = fork();
    CHECK(child >= 0);
    if (child > 0)
        return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    current_seed = seed;
    current_name = name;
    check_redirect(run_fail);
    run(seed, argument);
    _exit(0);
}

void seeds_await(void)
{
    while (wait(NULL) > 0)
        ;
    started = 0;
}
