/* What follows from Slurm's killing a step's private daemon as soon as the step's tasks on that node end. */
#include "tests/joining/joining.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <time.h>

TestSuite(steps, .init = host_choose, .timeout = TEST_SECONDS);

static void step_enter(const char *job, const char *step)
{
    CHECK(!setenv("SLURM_JOB_ID", job, 1) && !setenv("SLURM_STEP_ID", step, 1));
}

/* The daemon stays for 10 s, unless it is killed. */
static pid_t step_start(const char *job, const char *step)
{
    step_enter(job, step);
    struct command command = command_run((const char *[]){build_path("bin/ferryd").text, "--detach", NULL});
    CHECK_EQ(command.status, 0);
    command_free(&command);
    return ferryctl_daemon_pid();
}

static void daemon_kill(pid_t daemon)
{
    CHECK(!kill(daemon, SIGKILL));
    CHECK_EVENTUALLY(!process_alive(daemon), SOON);
}

static void status_refused_check(const char *text)
{
    struct command command = ferryctl("status");
    CHECK_EQ(command.status, 1);
    CHECK_CONTAINS(command.err, text);
    command_free(&command);
}

Test(steps, ferryctl_asks_the_one_step_that_is_running)
{
    sandbox_open();
    daemon_kill(step_start("7", "0"));
    pid_t running = step_start("7", "1");
    step_enter("7", "2");
    CHECK_EQ(ferryctl_daemon_pid(), running);
    step_enter("", "");
    CHECK_EQ(ferryctl_daemon_pid(), running);
    step_enter("77", "0");
    status_refused_check("ferryd+step=7.1" PROTOCOL_SUFFIX ".sock");

    pid_t other = step_start("77", "0");
    step_enter("7", "2");
    CHECK_EQ(ferryctl_daemon_pid(), running);
    step_enter("", "");
    status_refused_check("--socket chooses another");
    daemon_kill(running);
    daemon_kill(other);
    status_refused_check("the library starts one");
}

static struct path step_file(const char *step, const char *suffix)
{
    char name[64];
    snprintf(name, sizeof name, "ferryd+step=7.%s" PROTOCOL_SUFFIX ".%s", step, suffix);
    return sandbox_path(name);
}

static int step_files(const char *step)
{
    return !access(step_file(step, "sock").text, F_OK) + !access(step_file(step, "lock").text, F_OK) +
           !access(step_file(step, "log").text, F_OK);
}

static void log_age(const char *step, time_t hours)
{
    struct timespec then = {.tv_sec = time(NULL) - hours * 3600};
    CHECK(!utimensat(AT_FDCWD, step_file(step, "log").text, (struct timespec[]){then, then}, 0));
}

Test(steps, a_daemon_removes_the_files_of_steps_that_ended_a_day_ago)
{
    sandbox_open();
    daemon_kill(step_start("7", "0"));
    daemon_kill(step_start("7", "1"));
    step_start("7", "2");
    log_age("0", 25);
    log_age("1", 23);
    log_age("2", 25);
    step_start("7", "3");
    CHECK_EQ(step_files("0"), 0);
    CHECK_EQ(step_files("1"), 3);
    CHECK_EQ(step_files("2"), 3);
}

enum { COUNT = 1 << 16, EVENT_SENT = 0 };

struct ending {
    bool destroys, is_received;
};

/* Each rank is a node. The receiver is late, and kills the sender's daemon as Slurm would. */
static void last_send(struct rank *rank)
{
    static int data[COUNT];
    const struct ending *ending = rank->argument;
    pid_t *daemons = job_shared(rank->job);
    ncclComm_t comm;
    step_enter("7", "0");
    CHECK_NCCL(ncclCommInitRank(&comm, 2, id_from(rank, 0), rank->index));
    daemons[rank->index] = ferryctl_daemon_pid();
    rank_barrier(rank);
    if (rank->index == 0 || !ending->is_received) {
        for (int at = 0; at < COUNT; at++)
            data[at] = at;
        CHECK_NCCL(ncclSend(data, COUNT, ncclInt32, 1 - rank->index, comm, NULL));
        job_post(rank->job, EVENT_SENT);
        job_await(rank->job, EVENT_SENT, ending->is_received ? 1 : 2);
    } else {
        job_await(rank->job, EVENT_SENT, 1);
        clock_sleep(0.5);
        if (!process_alive(job_pid(rank->job, 0)))
            daemon_kill(daemons[0]);
        CHECK_NCCL(ncclRecv(data, COUNT, ncclInt32, 0, comm, NULL));
        for (int at = 0; at < COUNT; at++)
            CHECK_EQ(data[at], at);
        CHECK_EVENTUALLY(!process_alive(job_pid(rank->job, 0)), SOON);
    }
    if (ending->destroys)
        CHECK_NCCL(ncclCommDestroy(comm));
}

Test(steps, a_process_exits_only_when_its_last_send_has_been_received)
{
    job_run_on(2, 2, last_send, &(struct ending){.destroys = true, .is_received = true});
    job_run_on(2, 2, last_send, &(struct ending){.destroys = false, .is_received = true});
}

Test(steps, or_its_receiver_exits_too)
{
    job_run_on(2, 2, last_send, &(struct ending){.destroys = false, .is_received = false});
}

/* The second ends too soon after the first to be written at once. */
static void two_comms(struct rank *rank)
{
    ncclComm_t comm;
    step_enter("7", "0");
    for (int turn = 0; turn < 2; turn++) {
        CHECK_NCCL(ncclCommInitAll(&comm, 1, NULL));
        if (turn == 0)
            *(pid_t *)job_shared(rank->job) = ferryctl_daemon_pid();
        comm_finish(comm);
    }
}

Test(steps, and_when_its_history_has_been_written)
{
    struct job *job = job_start(&(struct job_options){.ranks = 1, .body = two_comms});
    job_wait(job);
    daemon_kill(*(pid_t *)job_shared(job));
    job_free(job);
    json_t *jobs = ferryctl_json("history");
    size_t comms = 0;
    for (size_t at = 0; at < json_array_size(jobs); at++) {
        CHECK_CONTAINS(json_member_string(json_array_get(jobs, at), "ending"), "completed");
        comms += json_array_size(json_object_get(json_array_get(jobs, at), "comms"));
    }
    CHECK_EQ(comms, 2);
    json_decref(jobs);
}
