/* ferry-bench: times and checks collectives, beside other libraries. docs/reference/ferry-bench.md is its
 * manual. */
#include "tests/bench/idle.h"
#include "tests/bench/launch.h"
#include "tests/bench/report.h"
#include "tests/bench/setup.h"
#include "tests/bench/sweep.h"
#include "tests/bench/team.h"
#include "tests/bench/tune.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

static bool times_mpi(void)
{
    for (int i = 0; i < options.library_count; i++)
        if (options_name_mpi(&options.libraries[i]))
            return true;
    return false;
}

/* Takes the first back end of this build that has a device, and leaves its name in FERRY_BACKEND, so that
 * the library expects the kind of memory that it will get. */
static void backend_open(void)
{
    const char *named = getenv("FERRY_BACKEND");
    char built[] = BUILT_BACKENDS, *candidates = times_mpi() ? (char[]){"host"} : built;
    if (named && *named && strcasecmp(named, "auto") != 0)
        candidates = NULL;
    for (const char *name; (name = strsep(&candidates, ","));) {
        setenv("FERRY_BACKEND", name, 1);
        if (device_open())
            break;
    }
    device_require(device_open() && device_set(team.local_rank % device_count()));
    if (times_mpi() && device_backend() != DEVICE_HOST)
        team_fail("--lib mpi takes host buffers; set FERRY_BACKEND=host");
    if (options.graph_launches && device_backend() == DEVICE_HOST)
        team_fail("-G needs a GPU: the host back end has no graphs");
}

/* A GPU rank does not exit while its kernels still wait for a peer. */
static void failure_handle(void)
{
    report_close();
    if (device_backend() != DEVICE_HOST)
        libraries_abort();
}

/* Returns the number of wrong elements. */
static size_t benchmarks_run(void *stream)
{
    report_title();
    setup_connect();
    size_t wrong = 0;
    for (int cycle = 0; cycle < options.cycles; cycle++) {
        if (options.init)
            setup_time_init();
        wrong += sweep_run(stream);
        if (options.registration)
            setup_time_registration();
        if (options.idle)
            idle_time();
    }
    report_summary(wrong);
    report_close();
    setup_disconnect();
    return wrong;
}

int main(int argc, char **argv)
{
    options_parse(argc, argv);
    if (options.tune)
        tune_prepare();
    launch();
    team_step("starting");
    team_on_failure(failure_handle);
    report_open();
    backend_open();
    void *stream = timing_open();
    libraries_open();
    size_t wrong = 0;
    if (options.tune)
        tune_run(stream);
    else
        wrong = benchmarks_run(stream);
    timing_close();
    team_finish();
    return wrong > 0;
}
