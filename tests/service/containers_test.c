/* Ranks and daemons in namespaces of their own. */
#include "tests/service/service.h"

#define CONTAINER "\"$SOURCES/tests/service/container\""

static void containers_open(void)
{
    service_open();
    if (!shell_succeeds(CONTAINER " \"$PWD\" true"))
        cr_skip_test("only root can make these namespaces, and not in every container");
}

TestSuite(containers, .timeout = TEST_SECONDS, .init = containers_open);

static long rounds_read(const char *folder)
{
    return strtol(shell(0, "cat %s/rounds 2>/dev/null; true", folder), NULL, 10);
}

/* Enough to make a communicator too. */
static void rounds_await(const char *folder)
{
    long first = rounds_read(folder);
    for (double deadline = clock_now() + SOON; rounds_read(folder) <= first + 4; clock_sleep(0.1))
        CHECKF(clock_now() < deadline, "the job is stuck: %s", shell(0, "cat output?; true"));
}

/* Each rank is pid 1, and has no network at all. */
Test(containers, ranks_that_share_only_the_socket_take_the_local_path)
{
    pid_t ranks[3];
    system_daemon_start("");
    for (int rank = 0; rank < 3; rank++)
        ranks[rank] = shell_start(CONTAINER " \"$PWD\" rank . %d 3 >output%d 2>&1", rank, rank);
    rounds_await(".");
    shell(0, "ferryctl metrics | grep '^ferry_comm_zero_copy_operations_total{.* [1-9]'");
    shell(0, "ferryctl status | grep -E '^peer_dialled +0$'");
    CHECK_CONTAINS(shell(0, "ferryctl queues"), "No queues");
    shell(1, "ferryctl buffers | grep staged");

    pid_t daemon = ferryctl_daemon_pid();
    CHECK(!kill(daemon, SIGKILL));
    CHECK_EVENTUALLY(!process_alive(daemon), SOON);
    system_daemon_start("");
    rounds_await(".");
    shell(0, "touch stop");
    for (int rank = 0; rank < 3; rank++)
        CHECKF(shell_wait(ranks[rank]) == 0, "%s", shell(0, "cat output?"));
}

/* As with a DaemonSet: the daemon cannot see its clients' processes. */
Test(containers, a_daemon_in_its_own_pid_namespace_reports_a_death)
{
    shell_start(CONTAINER " \"$PWD\" sh -c 'ip link set lo up && exec ferryd --system'");
    CHECK_EVENTUALLY(shell_succeeds("ferryctl status"), SOON);
    pid_t survivor = shell_start(CONTAINER " \"$PWD\" rank . 0 2 2>output0");
    pid_t victim = shell_start(CONTAINER " \"$PWD\" rank . 1 2 2>output1");
    rounds_await(".");
    CHECK(!kill(victim, SIGKILL));
    CHECK_EQ(shell_wait(survivor), 1);
    CHECK_CONTAINS(shell(0, "cat output0"), "died");
}

static void container_signal(pid_t container, const char *signal)
{
    shell(0, "kill -%s $(cat /proc/%d/task/%d/children)", signal, container, container);
}

static pid_t daemon_container_start(void)
{
    pid_t container = shell_start(CONTAINER " \"$PWD\" sh -c 'ip link set lo up && exec ferryd --system'");
    CHECK_EVENTUALLY(shell_succeeds("ferryctl status"), SOON);
    return container;
}

Test(containers, ranks_in_their_own_pid_namespaces_tell_a_stopped_rank_from_a_dead_one_without_the_daemon)
{
    pid_t daemon = daemon_container_start();
    pid_t survivor = shell_start(CONTAINER " \"$PWD\" rank . 0 2 2>output0");
    pid_t victim = shell_start(CONTAINER " \"$PWD\" rank . 1 2 2>output1");
    rounds_await(".");

    /* Not in the middle of a split, whose ranks do not monitor each other yet. */
    for (container_signal(victim, "STOP"); !shell_succeeds("ferryctl status | grep -E '^comms +1$'");) {
        container_signal(victim, "CONT");
        clock_sleep(0.07);
        container_signal(victim, "STOP");
    }
    container_signal(daemon, "KILL");
    shell_wait(daemon);
    daemon = daemon_container_start();
    clock_sleep(11); /* a daemon that has only pids to go by gives up after 10 s */
    container_signal(victim, "CONT");
    rounds_await(".");

    container_signal(daemon, "STOP");
    CHECK(!kill(victim, SIGKILL));
    CHECK_EQ(shell_wait(survivor), 1);
    CHECK_CONTAINS(shell(0, "cat output0"), "died");
}

Test(containers, another_user_who_takes_the_default_folders_name_blocks_no_job)
{
    shell(0, "cp \"$SOURCES/tests/service/squatter\" . && for kind in folder file link; do " CONTAINER
             " \"$PWD\" ./squatter $kind || exit; done");
}

/* Returns the pid of the pod's first process, its daemon. */
static long pod_start(int pod, const char *settings)
{
    shell(0, "mkdir -p job/pod%d", pod);
    pid_t outside = shell_start(CONTAINER " \"$PWD/job/pod%d\" %s ferryd --system", pod, settings);
    CHECK_EVENTUALLY(shell_succeeds("ferryctl status --socket job/pod%d/ferryd.sock", pod), SOON);
    return strtol(shell(0, "cat /proc/%d/task/%d/children", outside, outside), NULL, 10);
}

/* The cable is made in one pod, once both daemons run, and an end is moved to the other, whose pid it
 * returns. */
static long pods_start(const char *settings)
{
    long pods[2] = {pod_start(0, ""), pod_start(1, settings)};
    shell(0, "nsenter -n -t %ld sh -ec 'ip link add nic0 type veth peer nic1; ip link set nic1 netns %ld'",
          pods[0], pods[1]);
    for (int pod = 0; pod < 2; pod++)
        shell(0, "nsenter -n -t %ld sh -ec 'ip address add 10.9.0.%d/24 dev nic%d; ip link set nic%d up'",
              pods[pod], pod + 1, pod, pod);
    for (int pod = 0; pod < 2; pod++)
        CHECK_EVENTUALLY(
            shell_succeeds("ferryctl nics --socket job/pod%d/ferryd.sock | grep 'nic%d .* up '", pod, pod),
            SOON);
    /* Copies, since other users may be unable to reach the build tree. */
    shell(0, "cp \"$TREE\"/{helpers/rank,lib/libferry.so.1} . && chmod 755 . job/pod? && chmod 777 job");
    return pods[1];
}

static pid_t pod_rank_start(int rank, uid_t uid)
{
    return shell_start(
        "env NCCL_SOCKET_IFNAME=nic FERRY_RUNTIME_DIR=pod%d LD_LIBRARY_PATH=\"$PWD\" setpriv --reuid %u "
        "--pdeathsig KILL ./rank job %d 2 >output%d 2>&1",
        rank, uid, rank, rank);
}

Test(containers, daemons_in_pods_use_the_nics_that_were_moved_there)
{
    pods_start("");
    pid_t ranks[2] = {pod_rank_start(0, 60001), pod_rank_start(1, 60001)};
    rounds_await("job");
    for (int pod = 0; pod < 2; pod++)
        shell(
            0,
            "ferryctl metrics --socket job/pod%d/ferryd.sock | grep 'put_bytes_total{nic=\"nic%d\".* [1-9]'",
            pod, pod);
    shell(0, "touch job/stop");
    for (int rank = 0; rank < 2; rank++)
        CHECKF(shell_wait(ranks[rank]) == 0, "%s", shell(0, "cat output?"));
}

/* A shell stands in for systemd. A split that a restart interrupts would fail. */
Test(containers, a_job_across_pods_outlives_a_system_daemon)
{
    static const char *const signals[] = {"TERM", "KILL"};
    long pod = pods_start("sh -c 'while :; do \"$@\"; done' sh");
    shell(0, "touch job/no_splits");
    pid_t ranks[2] = {pod_rank_start(0, 60001), pod_rank_start(1, 60001)};
    rounds_await("job");
    for (int each = 0; each < 2; each++) {
        container_signal((pid_t)pod, signals[each]);
        rounds_await("job");
    }
    shell(0, "touch job/stop");
    for (int rank = 0; rank < 2; rank++)
        CHECKF(shell_wait(ranks[rank]) == 0, "%s", shell(0, "cat output?"));
    CHECK_CONTAINS(shell(0, "cat output0"), "had its daemon restarted");
}

static void pod_job_run(uid_t uid, int status)
{
    shell(0, "touch job/stop && rm -f job/id");
    pid_t ranks[2] = {pod_rank_start(0, uid), pod_rank_start(1, uid)};
    for (int rank = 0; rank < 2; rank++)
        CHECKF(shell_wait(ranks[rank]) == status, "%s", shell(0, "cat output?"));
}

/* The same daemons then serve root, who has no limits. */
static void network_limit_check(const char *setting, const char *named)
{
    pods_start(setting);
    pod_job_run(60001, 1);
    CHECK_CONTAINS(shell(0, "cat output1"), named);
    pod_job_run(0, 0);
    CHECK_EVENTUALLY(!shell_succeeds("ferryctl users --socket job/pod1/ferryd.sock | "
                                     "grep -E '(60001 +[a-z_]+|queues|mappings|pinned_bytes) +[1-9]'"),
                     SOON);
}

Test(containers, queues_are_limited)
{
    network_limit_check("FERRY_USER_QUEUES=0", "user 60001 may have at most 0 network queues");
}

Test(containers, pinned_bytes_are_limited)
{
    network_limit_check("FERRY_USER_PINNED_BYTES=4K", "user 60001 may have at most 4096 bytes pinned");
}

Test(containers, mappings_are_limited)
{
    network_limit_check("FERRY_USER_MAPPINGS=0", "FERRY_USER_MAPPINGS");
}

/* Without FERRY_RUNTIME_DIR. The container's /tmp is its home, and the second job runs as another user. */
Test(containers, history_goes_to_the_usual_state_folders)
{
    shell(
        0,
        "chmod 755 . && cat >script <<'END'\n"
        "set -e; ip link set lo up\n"
        "listed() { for _ in $(seq 600); do $1 ferryctl history | grep -q \"$2\" && return; sleep 0.1; done; "
        "false; }\n"
        "rank private 0 1 && listed env 'root  *rank .*completed'\n"
        "ls /tmp/.local/state/ferry/history-0/*.history\n"
        "ferryd --system --detach\n"
        "alice='setpriv --reuid 60001 --regid 60001 --clear-groups env HOME=/nowhere'\n"
        "$alice rank system 0 1 && listed \"$alice\" '60001  *rank .*completed'\n"
        "ls /var/lib/ferry/history-60001/*.history\n"
        "test $($alice ferryctl history | wc -l) = 2 && test $(ferryctl history | wc -l) = 3\n"
        "END");
    shell(0, "mkdir -m 777 private system && touch {private,system}/stop");
    shell(0, CONTAINER " \"$PWD\" bash script");
}
