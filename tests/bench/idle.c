/* Reads the daemon's CPU clock around a pause. */
#include "tests/bench/idle.h"

#include "tests/bench/options.h"
#include "tests/bench/report.h"
#include "tests/bench/team.h"
#include "tests/bench/timing.h"
#include "tests/support/clock.h"

#include <fcntl.h>
#include <jansson.h>
#include <limits.h>
#include <math.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { SETTLE_SECONDS = 5, IDLE_SECONDS = 3 };

/* What the ferryctl beside this program says of this rank's daemon, or NULL. */
static json_t *daemon_status(void)
{
    char path[PATH_MAX] = "", *arguments[] = {path, "status", "--json", NULL};
    posix_spawn_file_actions_t actions;
    int ends[2];
    pid_t child;

    if (readlink("/proc/self/exe", path, sizeof(path) - sizeof("/ferryctl")) < 0 || pipe2(ends, O_CLOEXEC))
        return NULL;
    memcpy(strrchr(path, '/'), "/ferryctl", sizeof("/ferryctl"));
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    bool started = !posix_spawn(&child, path, &actions, NULL, arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    json_t *status = json_loadfd(ends[0], 0, NULL);
    close(ends[0]);
    if (started)
        waitpid(child, NULL, 0);
    return status;
}

static clockid_t daemon_clock(void)
{
    json_t *status = daemon_status();
    pid_t pid = (pid_t)json_integer_value(json_object_get(status, "pid"));
    clockid_t clock;

    json_decref(status);
    if (pid <= 0 || clock_getcpuclockid(pid, &clock))
        team_fail("idle needs ferryctl beside ferry-bench, and a daemon in this PID namespace");
    return clock;
}

static double clock_read(clockid_t clock)
{
    struct timespec now;
    if (clock_gettime(clock, &now))
        team_fail("the daemon has ended");
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void idle_time(void)
{
    struct figure figure = {.key = "daemon_percent", .label = "an idle daemon's use of one core (%)"};

    team_step("idling");
    clockid_t clock = daemon_clock();
    struct device_graph *graph = options.graph_launches ? timing_graph_make(libraries) : NULL;
    clock_sleep(SETTLE_SECONDS);
    double used = clock_read(clock), start = clock_now();
    clock_sleep(IDLE_SECONDS);
    figure.values[0] = team_combine(100 * (clock_read(clock) - used) / (clock_now() - start));
    device_graph_free(graph);
    for (int i = 1; i < MAX_LIBRARIES; i++)
        figure.values[i] = NAN;
    report_figures("idle", &figure, 1);
}
