/* The daemon's side of socket activation, readiness, the watchdog and reloading, without systemd as pid 1. */
#include "tests/service/service.h"

#include <sys/socket.h>
#include <sys/un.h>

TestSuite(daemon, .timeout = TEST_SECONDS, .init = service_open);

static int listener_make(const char *name, int type)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", name);
    int fd = socket(AF_UNIX, type, 0);
    CHECK(fd >= 0 && !bind(fd, (struct sockaddr *)&address, sizeof address));
    CHECK(type == SOCK_DGRAM || !listen(fd, SOMAXCONN));
    return fd;
}

static pid_t activated_start(int listener)
{
    return shell_start("env LISTEN_PID=$$ LISTEN_FDS=1 WATCHDOG_USEC=200000 NOTIFY_SOCKET=\"$PWD/notify\" "
                       "ferryd --system --folder . --port %d 3<&%d 2>error",
                       port_own(), listener);
}

static void notice_await(const char *pattern)
{
    CHECK_EVENTUALLY(shell_succeeds("grep '%s' notices", pattern), SOON);
}

static void id_hold(struct rank *rank)
{
    ncclUniqueId id;
    CHECK_NCCL(ncclGetUniqueId(&id));
    job_post(rank->job, 0);
    job_await(rank->job, 1, 1);
}

Test(daemon, takes_a_passed_socket_feeds_the_watchdog_and_reloads_only_when_idle)
{
    int listener = listener_make("ferryd" PROTOCOL_SUFFIX ".sock", SOCK_SEQPACKET);
    shell_start("cat <&%d >notices", listener_make("notify", SOCK_DGRAM));
    struct job *job = job_start(&(struct job_options){.ranks = 1, .body = id_hold});
    pid_t daemon = activated_start(listener);
    notice_await("READY=1");
    notice_await("WATCHDOG=1WATCHDOG=1");
    job_await(job, 0, 1);

    CHECK(!kill(daemon, SIGHUP));
    notice_await("will restart once it has no client");
    CHECK_EQ(ferryctl_daemon_pid(), daemon);
    job_post(job, 1);
    job_finish(job);
    CHECK_EQ(shell_wait(daemon), 0);
    notice_await("STOPPING=1");

    daemon = activated_start(listener);
    CHECK_EQ(ferryctl_daemon_pid(), daemon);
    CHECK(!kill(daemon, SIGTERM));
    CHECK_EQ(shell_wait(daemon), 0);
}

Test(daemon, refuses_a_socket_of_the_wrong_type)
{
    CHECK_EQ(shell_wait(activated_start(listener_make("ferryd" PROTOCOL_SUFFIX ".sock", SOCK_STREAM))), 1);
    CHECK_CONTAINS(shell(0, "cat error"), "ListenSequentialPacket=");
}

Test(daemon, the_benchmark_of_its_scale_runs)
{
    const char *output = shell(0, "\"$TREE/bench/daemon-scale\" 8 300");
    CHECK_CONTAINS(output, "8 clients with 300 registrations");
    CHECK_CONTAINS(output, "99th percentile");
}
