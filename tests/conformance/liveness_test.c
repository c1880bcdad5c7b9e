/* A rank that is gone is reported to the others of its node, also when their daemon cannot do that. */
#include "tests/conformance/conformance.h"

#include "tests/support/clock.h"
#include "tests/support/ferryctl.h"
#include "tests/support/process.h"
#include "tests/support/sandbox.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <unistd.h>

enum { SURVIVOR, VICTIM, SLOW };
enum { EVENT_READY, EVENT_REPORTED };

struct scenario {
    enum { DAEMON_STOPPED, DAEMON_CANNOT_START, DESCRIPTORS_USED_UP, DESCRIPTORS_CLOSED } trouble;
    enum { DIES, DIES_LEAVING_A_CHILD, EXECS, ABORTS, DESTROYS } ending;
    enum { IN_COLLECTIVE, IN_SPLIT, IN_WINDOW_REGISTRATION } wait;
    bool with_slow_rank; /* which makes no call until the survivor has its error */
};

static void daemon_kill(pid_t daemon)
{
    CHECK(!kill(daemon, SIGKILL));
    CHECK_EVENTUALLY(!process_alive(daemon), 20);
}

static void trouble_make(const struct scenario *scenario, pid_t daemon)
{
    struct rlimit limit;
    if (scenario->trouble == DAEMON_STOPPED) {
        daemon_stop(daemon);
    } else if (scenario->trouble == DAEMON_CANNOT_START) {
        daemon_lock_out(daemon, 0);
    } else if (scenario->trouble == DESCRIPTORS_USED_UP) {
        CHECK(!getrlimit(RLIMIT_NOFILE, &limit));
        CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, limit.rlim_max}) && !kill(daemon, SIGKILL));
    } else {
        closefrom(STDERR_FILENO + 1);
        CHECK(!kill(daemon, SIGKILL));
    }
}

static void victim_end(struct context *context, const struct scenario *scenario)
{
    struct job *job = context->rank->job;
    job_await(job, EVENT_READY, 1);
    clock_sleep(0.1);
    if (scenario->ending == DIES_LEAVING_A_CHILD && fork() == 0) {
        for (int naps = 0; naps < 100 * JOB_DEFAULT_SECONDS && !job_posted(job, EVENT_REPORTED); naps++)
            clock_sleep(0.01);
        _exit(0);
    }
    if (scenario->ending == EXECS)
        CHECK(!execlp("sleep", "sleep", "60", NULL));
    if (scenario->ending != ABORTS && scenario->ending != DESTROYS)
        job_kill(job, VICTIM);
    CHECK_NCCL((scenario->ending == ABORTS ? ncclCommAbort : ncclCommDestroy)(context->comm));
    context->comm = NULL;
}

static ncclResult_t survivor_wait(struct context *context, const struct scenario *scenario, void *buffer)
{
    ncclComm_t child;
    ncclWindow_t window;
    if (scenario->wait == IN_SPLIT)
        return ncclCommSplit(context->comm, 0, 0, &child, NULL);
    if (scenario->wait == IN_WINDOW_REGISTRATION)
        return ncclCommWindowRegister(context->comm, buffer, 4 * KIB, &window, 0);
    return outcome_await(
        context, ncclAllReduce(buffer, buffer, KIB, ncclInt8, ncclSum, context->comm, context->stream));
}

/* Once the victim has entered the collective, the survivor's wait there needs only the slow rank. */
static void victim_die_waiting(struct context *context)
{
    struct job *job = context->rank->job;
    job_await(job, EVENT_READY, 1);
    if (context->rank->index == SLOW) {
        clock_sleep(0.3);
        job_kill(job, VICTIM);
        return;
    }
    survivor_wait(context, context->rank->argument, context_take(context, KIB));
    pause();
}

static void survivor_check(struct context *context, const struct scenario *scenario)
{
    struct job *job = context->rank->job;
    pid_t daemon = ferryctl_daemon_pid();
    struct rlimit limit;
    void *buffer;
    char label[64];
    CHECK_NCCL(ncclMemAlloc(&buffer, 4 * KIB));
    CHECK(!getrlimit(RLIMIT_NOFILE, &limit));
    trouble_make(scenario, daemon);
    job_post(job, EVENT_READY);

    snprintf(label, sizeof label, "rank %d (host node0, pid %d)", VICTIM, job_pid(job, VICTIM));
    for (int call = 0; call < 2; call++) {
        CHECK_REFUSED(survivor_wait(context, scenario, buffer), ncclRemoteError, label);
        if (scenario->ending != DESTROYS)
            CHECK_CONTAINS(ncclGetLastError(NULL), scenario->ending == ABORTS ? "aborted" : "died");
    }
    CHECK(!setrlimit(RLIMIT_NOFILE, &limit));
    if (scenario->trouble == DAEMON_STOPPED)
        CHECK(!kill(daemon, SIGCONT));
    if (scenario->ending == EXECS)
        job_kill(job, VICTIM);
    job_post(job, EVENT_REPORTED);
    CHECK_NCCL(ncclMemFree(buffer));
}

static void scenario_play(struct rank *rank)
{
    const struct scenario *scenario = rank->argument;
    struct context context = context_open(rank);
    context_exercise(&context);
    rank_barrier(rank);
    if (rank->index == SURVIVOR)
        survivor_check(&context, scenario);
    else if (scenario->with_slow_rank && scenario->wait == IN_COLLECTIVE)
        victim_die_waiting(&context);
    else if (rank->index == VICTIM)
        victim_end(&context, scenario);
    job_await(rank->job, EVENT_REPORTED, 1);
    context_abort(&context);
}

static void scenario_run(struct scenario scenario)
{
    job_finish(job_start(&(struct job_options){
        .ranks = scenario.with_slow_rank ? 3 : 2, .nodes = 1, .body = scenario_play, .argument = &scenario}));
}

#define SCENARIO(name, ...)                                                                                  \
    Test(faults, name)                                                                                       \
    {                                                                                                        \
        scenario_run((struct scenario){__VA_ARGS__});                                                        \
    }

SCENARIO(a_stopped_daemon_hides_no_death, DAEMON_STOPPED, DIES, IN_COLLECTIVE, false)
SCENARIO(a_stopped_daemon_hides_no_abort, DAEMON_STOPPED, ABORTS, IN_COLLECTIVE, false)
SCENARIO(a_stopped_daemon_hides_no_destroy, DAEMON_STOPPED, DESTROYS, IN_COLLECTIVE, false)
SCENARIO(a_stopped_daemon_hides_no_exec, DAEMON_STOPPED, EXECS, IN_COLLECTIVE, false)
SCENARIO(a_stopped_daemon_and_a_slow_rank_hide_no_death, DAEMON_STOPPED, DIES, IN_COLLECTIVE, true)
SCENARIO(a_stopped_daemon_and_a_forked_child_hide_no_death, DAEMON_STOPPED, DIES_LEAVING_A_CHILD,
         IN_COLLECTIVE, false)
SCENARIO(a_stopped_daemon_hides_no_death_from_a_split, DAEMON_STOPPED, DIES, IN_SPLIT, true)
SCENARIO(a_stopped_daemon_hides_no_death_from_a_window, DAEMON_STOPPED, DIES, IN_WINDOW_REGISTRATION, true)
SCENARIO(a_daemon_that_cannot_start_hides_no_death, DAEMON_CANNOT_START, DIES, IN_COLLECTIVE, false)
SCENARIO(a_daemon_that_cannot_start_hides_no_death_from_a_split, DAEMON_CANNOT_START, DIES, IN_SPLIT, false)
SCENARIO(a_daemon_that_cannot_start_hides_no_death_from_a_window, DAEMON_CANNOT_START, DIES,
         IN_WINDOW_REGISTRATION, false)

Test(faults, a_lack_of_descriptors_hides_no_death)
{
    SKIP_IF(device_probe() != DEVICE_HOST, "a GPU's runtime cannot do without its descriptors");
    scenario_run((struct scenario){DESCRIPTORS_USED_UP, DIES, IN_COLLECTIVE, false});
}

Test(faults, closed_descriptors_hide_no_death)
{
    SKIP_IF(device_probe() != DEVICE_HOST, "a GPU's runtime cannot do without its descriptors");
    scenario_run((struct scenario){DESCRIPTORS_CLOSED, DIES, IN_COLLECTIVE, false});
}

/* The survivor's call fails and it makes no other. The slow rank, which never needs the victim, waits for it.
 */
static void failed_setup_check(struct rank *rank)
{
    const struct scenario *scenario = rank->argument;
    struct context context = context_open(rank);
    pid_t daemon = rank->index == SLOW && scenario->ending == DIES ? ferryctl_daemon_pid() : 0;
    char label[64];
    void *buffer;
    CHECK_NCCL(ncclMemAlloc(&buffer, 4 * KIB));
    rank_barrier(rank);
    snprintf(label, sizeof label, "rank %d (host node%d, pid %d)", VICTIM, job_node(rank->job, VICTIM),
             job_pid(rank->job, VICTIM));
    if (rank->index == VICTIM) {
        victim_end(&context, scenario);
    } else if (rank->index == SURVIVOR) {
        CHECK_REFUSED(survivor_wait(&context, scenario, buffer), ncclRemoteError, label);
    } else {
        if (daemon)
            daemon_stop(daemon);
        job_post(rank->job, EVENT_READY);
        ncclResult_t result = ncclRecv(buffer, KIB, ncclInt8, SURVIVOR, context.comm, context.stream);
        CHECK_REFUSED(outcome_await(&context, result), ncclRemoteError, label);
        CHECK(!daemon || !kill(daemon, SIGCONT));
        job_post(rank->job, EVENT_REPORTED);
    }
    job_await(rank->job, EVENT_REPORTED, 1);
    CHECK_NCCL(ncclMemFree(buffer));
    context_abort(&context);
}

Test(faults, a_failed_split_ends_a_receive_on_another_node)
{
    job_run_on(3, 3, failed_setup_check, &(struct scenario){.ending = ABORTS, .wait = IN_SPLIT});
}

Test(faults, a_failed_window_ends_a_receive_beside_a_stopped_daemon)
{
    job_run_on(1, 3, failed_setup_check,
               &(struct scenario){DAEMON_STOPPED, DIES, IN_WINDOW_REGISTRATION, true});
}

/* The rank's forked child ends meanwhile, which is not the rank's death either. */
static void stopped_rank_check(struct rank *rank)
{
    struct context context = context_open(rank);
    pid_t daemon = rank->index == SLOW ? ferryctl_daemon_pid() : 0;
    if (rank->index == VICTIM && fork() == 0)
        _exit(0);
    rank_barrier(rank);
    if (rank->index == SLOW) {
        daemon_stop(daemon);
        job_stop(rank->job, VICTIM);
        clock_sleep(1.5);
        job_continue(rank->job, VICTIM);
    }
    context_exercise(&context);
    CHECK(!daemon || !kill(daemon, SIGCONT));
    context_close(&context);
}

Test(faults, a_stopped_rank_beside_a_stopped_daemon_is_not_dead)
{
    job_run_on(1, 3, stopped_rank_check, NULL);
}

/* The new daemon has a new folder, and so another identity than the one in the parent's id. */
static void split_after_clean_up_check(struct rank *rank)
{
    struct context context = context_open(rank);
    if (rank->index == 0) {
        pid_t daemon = ferryctl_daemon_pid();
        CHECK(!kill(daemon, SIGSTOP) && !rename(sandbox_path("run").text, sandbox_path("old").text));
        daemon_kill(daemon);
    }
    rank_barrier(rank);
    struct context child = context_split(&context, 0, 0);
    context_exercise(&child);
    context_close(&child);
    context_close(&context);
}

Test(faults, a_job_outlives_the_loss_of_both_its_daemon_and_the_folder)
{
    CHECK(!setenv("FERRY_RUNTIME_DIR", sandbox_path("run").text, 1));
    job_run_on(1, 2, split_after_clean_up_check, NULL);
}
