/* Reads the daemon's CPU clock around a pause. */
#include "tests/bench/idle.h"

#include "tests/bench/report.h"
#include "tests/bench/team.h"
#include "tests/support/clock.h"

#include <math.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>

enum { SETTLE_SECONDS = 2, IDLE_SECONDS = 4, MOST_DESCRIPTORS = 4096 };

/* The daemon is at the other end of one of this process's sockets. */
static clockid_t daemon_clock(void)
{
    for (int fd = 0; fd < MOST_DESCRIPTORS; fd++) {
        struct sockaddr_un address = {0};
        struct ucred peer;
        socklen_t address_size = sizeof(address) - 1, peer_size = sizeof(peer);
        clockid_t clock;
        if (!getpeername(fd, (struct sockaddr *)&address, &address_size) && address.sun_family == AF_UNIX &&
            strstr(address.sun_path, "ferryd") &&
            !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &peer_size) && peer.pid > 1 &&
            !clock_getcpuclockid(peer.pid, &clock))
            return clock;
    }
    team_fail("idle needs a private daemon in this PID namespace");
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
    clock_sleep(SETTLE_SECONDS);
    double used = clock_read(clock), start = clock_now();
    clock_sleep(IDLE_SECONDS);
    figure.values[0] = team_combine(100 * (clock_read(clock) - used) / (clock_now() - start));
    for (int i = 1; i < MAX_LIBRARIES; i++)
        figure.values[i] = NAN;
    report_figures("idle", &figure, 1);
}
