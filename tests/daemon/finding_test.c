/* Finding and starting a private daemon, and its exit when idle. */
#include "tests/daemon/fixture.h"

#include "ipc/location.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/stat.h>

TestSuite(finding, .timeout = TEST_SECONDS, .init = sandbox_open);

static void id_make(struct rank *rank)
{
    ncclUniqueId id;
    rank_barrier(rank);
    CHECK_OK(unique_id_make(&id));
}

static void race(struct rank *rank)
{
    id_make(rank);
    rank_barrier(rank);
    if (rank->index == 0)
        CHECK_EQ(status_number("clients"), rank->count);
    member_free(join_all(rank), false);
}

Test(finding, racing_ranks_share_one_daemon)
{
    job_run(24, race, NULL);
}

Test(finding, a_stale_socket_is_replaced)
{
    daemon_end(daemon_start(NULL), SIGKILL);
    CHECK(!access(sandbox_path("ferryd" PROTOCOL_SUFFIX ".sock").text, F_OK));
    job_run(4, race, NULL);
}

static void start_from_busy_rank(struct rank *rank)
{
    int ends[2];
    cpu_set_t before, one, theirs;
    CHECK(!pipe(ends) && dup2(ends[1], STDIN_FILENO) == STDIN_FILENO &&
          dup2(ends[1], STDOUT_FILENO) == STDOUT_FILENO);
    CHECK(!sched_getaffinity(0, sizeof(before), &before));
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    CHECK(!sched_setaffinity(0, sizeof(one), &one));
    descriptors_limit(100, false);
    signal(SIGCHLD, SIG_IGN);
    id_make(rank);
    signal(SIGCHLD, SIG_DFL);

    CHECK(!close(ends[1]) && !close(STDIN_FILENO) && dup2(STDERR_FILENO, STDOUT_FILENO) == STDOUT_FILENO);
    CHECK_EQ(open("/dev/null", O_RDONLY), STDIN_FILENO);
    struct pollfd watch = {.fd = ends[0]};
    CHECKF(poll(&watch, 1, SOON * 1000) == 1 && watch.revents == POLLHUP, "the daemon holds the job's pipe");

    pid_t daemon = ferryctl_daemon_pid();
    CHECK(!sched_getaffinity(daemon, sizeof(theirs), &theirs));
    CHECK(CPU_COUNT(&theirs) >= CPU_COUNT(&before));
    CHECK(getsid(daemon) != getsid(0));
    CHECK(status_number("descriptor_limit") > 100);
}

Test(finding, the_daemon_keeps_nothing_of_the_rank_that_started_it)
{
    job_run(1, start_from_busy_rank, NULL);
    CHECK(process_alive(ferryctl_daemon_pid()));
}

static void hold_id(struct rank *rank)
{
    id_make(rank);
    job_post(rank->job, 0);
    job_await(rank->job, 1, 1);
}

/* Two daemons, so that one wait of 10 s serves both. */
Test(finding, a_daemon_exits_10_s_after_its_last_client_and_an_unused_id_keeps_it)
{
    setenv("NCCL_HOSTID", "kept", 1);
    struct job *holder = job_start(&(struct job_options){.ranks = 1, .body = hold_id});
    job_await(holder, 0, 1);
    pid_t kept = ferryctl_daemon_pid();

    unsetenv("NCCL_HOSTID");
    setenv("FERRY_CONNECT_TIMEOUT", "1", 1); /* an id keeps the daemon for that long after its maker exits */
    job_run(1, id_make, NULL);
    double before = clock_now();
    pid_t idle = ferryctl_daemon_pid();
    CHECK_EVENTUALLY(!process_alive(idle), 10 + SOON);
    CHECK(clock_now() - before > 9.9);
    CHECK(access(sandbox_path("ferryd" PROTOCOL_SUFFIX ".sock").text, F_OK) != 0);
    CHECK(process_alive(kept));
    job_post(holder, 1);
    job_finish(holder);
}

static void own_daemon(struct rank *rank)
{
    static const char *const settings[][2] = {
        {"NCCL_HOSTID", NULL},
        {"NCCL_HOSTID", "a"},
        {"NCCL_HOSTID", "b"},
        {"NCCL_HOSTID", "../../a b"},
        {"SLURM_STEP_ID", "1"},
        {"NCCL_HOSTID", "a-name-that-is-much-too-long-to-be-part-of-the-address-of-any-socket-at-all"},
    };
    pid_t *daemons = job_shared(rank->job);
    setting_put("SLURM_JOB_ID", "77");
    setting_put("SLURM_STEP_ID", "0");
    setting_put(settings[rank->index / 2][0], settings[rank->index / 2][1]);
    id_make(rank);
    daemons[rank->index] = ferryctl_daemon_pid();
    rank_barrier(rank);
    for (int other = 0; other < rank->count; other++)
        CHECK_EQ(daemons[other] == daemons[rank->index], other / 2 == rank->index / 2);
}

Test(finding, each_host_id_and_slurm_step_has_its_own_daemon)
{
    job_run(12, own_daemon, NULL);
    struct command command = ferryctl("status");
    CHECK_EQ(command.status, 1);
    CHECK_CONTAINS(command.err, "--socket chooses another");
    command_free(&command);
    command =
        ferryctl("status", "--socket", sandbox_path("ferryd+host=a+step=77.0" PROTOCOL_SUFFIX ".sock").text);
    CHECK_CONTAINS(command.out, "host              a\n");
    command_free(&command);
    command = ferryctl("status", "--socket", sandbox_path("ferryd+host=b+step=77.0.sock").text);
    CHECK_CONTAINS(command.out, "host              b\n");
    command_free(&command);
    command = ferryctl("status", "--socket", sandbox_path("ferryd.v99.sock").text);
    CHECK_CONTAINS(command.err, "another version of the protocol");
    command_free(&command);
}

Test(finding, a_long_folder_works)
{
    char name[201] = "";
    memset(name, 'x', sizeof(name) - 1);
    setenv("FERRY_RUNTIME_DIR", sandbox_path(name).text, 1);
    job_run(2, race, NULL);
    struct stat folder;
    CHECK(!stat(sandbox_path(name).text, &folder));
    CHECK_EQ(folder.st_mode & 0777, 0700);
}

static void bad_folders(struct rank *rank)
{
    (void)rank;
    ncclUniqueId id;
    setting_put("FERRY_RUNTIME_DIR", sandbox_path("missing/folder").text);
    CHECK_FAILS(unique_id_make(&id), ncclSystemError, "missing/folder: No such file or directory");

    setting_put("FERRY_RUNTIME_DIR", sandbox_dir());
    CHECK(!mkdir(sandbox_path("ferryd" PROTOCOL_SUFFIX ".lock").text, 0700));
    CHECK_FAILS(unique_id_make(&id), ncclSystemError, "ferryd" PROTOCOL_SUFFIX ".lock: Is a directory");
    CHECK(!rmdir(sandbox_path("ferryd" PROTOCOL_SUFFIX ".lock").text));
    CHECK_OK(unique_id_make(&id));
}

Test(finding, a_folder_that_cannot_be_used_is_named)
{
    job_run(1, bad_folders, NULL);
}

Test(finding, the_default_folder_must_be_for_this_user_alone)
{
    char fault[LOCATION_ERROR_BYTES];
    struct location location = {.kind = LOCATION_DEFAULT, .name = "ferryd"};
    memcpy(location.folder, sandbox_path("open").text, sizeof(location.folder));
    CHECK(!mkdir(location.folder, 0700) && !chmod(location.folder, 0755));
    CHECK_EQ(location_connect(&location, fault), -EPERM);
    CHECK_CONTAINS(fault, "not for this user alone");
    CHECK(!chmod(location.folder, 0700));
    CHECK_EQ(location_connect(&location, fault), -ECONNREFUSED);
}

Test(finding, a_second_daemon_leaves_the_first_alone)
{
    pid_t first = daemon_start(NULL);
    CHECK_EQ(daemon_start(NULL), first);
    struct command command = command_run((const char *const[]){build_path("bin/ferryd").text, NULL});
    CHECK_EQ(command.status, 1);
    CHECK_CONTAINS(command.err, "another daemon already has");
    command_free(&command);
    daemon_end(first, SIGTERM);
    CHECK(access(sandbox_path("ferryd" PROTOCOL_SUFFIX ".sock").text, F_OK) != 0);
}
