/* Jobs across nodes whose daemons are stopped, alone or with everything else. */
#include "tests/conformance/conformance.h"

#include "tests/support/clock.h"
#include "tests/support/ferryctl.h"
#include "tests/support/process.h"
#include "tests/support/sandbox.h"

#include <pthread.h>
#include <signal.h>

TestSuite(stopped, .timeout = TEST_SECONDS);

enum { DATA = 1, POISON = 7 };
enum { EVENT_READY, EVENT_RESUMED, EVENT_STOPPED, EVENT_RETURNED };

/* More than a connection's buffers hold. */
#define BYTES (32 * MIB)

static pid_t *daemons_of(struct job *job)
{
    return job_shared(job);
}

static ncclResult_t transfer(const struct context *context, char *buffer)
{
    return context->index == 0 ? ncclSend(buffer, BYTES, ncclInt8, 1, context->comm, NULL)
                               : ncclRecv(buffer, BYTES, ncclInt8, 0, context->comm, NULL);
}

static void daemon_announce(struct rank *rank)
{
    daemons_of(rank->job)[rank->index] = ferryctl_daemon_pid();
    job_post(rank->job, EVENT_READY);
}

/* A suspended job. */

static void suspension_survive(struct rank *rank)
{
    struct context context = context_open(rank);
    char *buffer = registered_buffer(&context, BYTES);

    CHECK_NCCL(transfer(&context, buffer));
    daemon_announce(rank);
    if (!*(const bool *)rank->argument)
        job_await(rank->job, EVENT_RESUMED, 1);
    for (bool last = false; !last; last = buffer[0] == POISON) {
        if (rank->index == 0)
            memset(buffer, job_posted(rank->job, EVENT_RESUMED) ? POISON : DATA, BYTES);
        CHECK_NCCL(transfer(&context, buffer));
    }
    buffer_expect(buffer, BYTES, POISON);
    context_exercise(&context);
    context_close(&context);
    CHECK_NCCL(ncclMemFree(buffer));
}

/* The receiving daemon stops first, so that the sender's sockets fill up, and goes on last. */
static void suspension_check(bool busy)
{
    CHECK(!setenv("FERRY_PEER_TIMEOUT", "3", 1));
    struct job *job = job_start(&(struct job_options){
        .ranks = 2, .nodes = 2, .body = suspension_survive, .argument = &busy, .seconds = JOB_SECONDS});
    job_await(job, EVENT_READY, 2);
    const pid_t *daemons = daemons_of(job),
                all[] = {daemons[1], job_pid(job, 1), job_pid(job, 0), daemons[0]};

    for (int at = 0; at < 4; at++, clock_sleep(0.1))
        CHECK(!kill(all[at], SIGSTOP));
    clock_sleep(4);
    for (int at = 3; at >= 0; at--, clock_sleep(0.1))
        CHECK(!kill(all[at], SIGCONT));
    job_post(job, EVENT_RESUMED);
    job_finish(job);
}

Test(stopped, an_idle_job_goes_on_after_a_suspension_longer_than_the_timeout)
{
    SKIP_STOPS_ON_GPU();
    suspension_check(false);
}

Test(stopped, so_does_a_busy_one)
{
    SKIP_STOPS_ON_GPU();
    suspension_check(true);
}

/* One silent node. */

static int warnings_count(const char *path)
{
    return file_count(path, "host node1 (rank 1, at ");
}

static void silence_hear(struct rank *rank)
{
    CHECK(!setenv("FERRY_PEER_TIMEOUT", "6", 1));
    CHECK(rank->index != 0 || freopen(sandbox_path("stderr").text, "w", stderr));
    CHECK(!setvbuf(stderr, NULL, _IONBF, 0));
    struct context world = context_open(rank), child = context_split(&world, 0, 0);

    daemon_announce(rank);
    job_await(rank->job, EVENT_READY, 2);
    if (rank->index == 0) {
        daemon_stop(daemons_of(rank->job)[1]);
        CHECK_EVENTUALLY(warnings_count(sandbox_path("stderr").text), JOB_SECONDS);
        clock_sleep(1);
        CHECK(!kill(daemons_of(rank->job)[1], SIGCONT));
        CHECK_EQ(warnings_count(sandbox_path("stderr").text), 1);
    }
    rank_barrier(rank);
    context_exercise(&world);
    context_close(&child);
    context_close(&world);
}

Test(stopped, a_silent_node_is_named_once_before_it_fails_the_job)
{
    job_run_on(2, 2, silence_hear, NULL);
}

/* Taking a buffer back from a daemon that is stopped with a receive under way. */

struct stop_scenario {
    bool revokes;
    int signal; /* with which the daemon goes on */
    const char *stripes;
};

struct receive {
    const struct context *context;
    char *buffer;
};

static void *receive_run(void *argument)
{
    const struct receive *receive = argument;
    CHECK_EQ(transfer(receive->context, receive->buffer), ncclRemoteError);
    return NULL;
}

static void receiver_play(struct context *context, char *buffer)
{
    const struct stop_scenario *scenario = context->rank->argument;
    struct job *job = context->rank->job;
    struct context copy = *context;
    pthread_t thread;

    CHECK(!pthread_create(&thread, NULL, receive_run, &(struct receive){&copy, buffer}));
    job_await(job, EVENT_STOPPED, 2);
    CHECK_NCCL(scenario->revokes ? ncclCommRevoke(context->comm, NCCL_REVOKE_DEFAULT)
                                 : ncclCommAbort(context->comm));
    memset(buffer, POISON, BYTES);
    job_post(job, EVENT_RETURNED);
    CHECK(!pthread_join(thread, NULL));
    if (!scenario->revokes)
        context->comm = NULL;
}

static void scenario_play(struct rank *rank)
{
    struct context context = context_open(rank);
    char *buffer = registered_buffer(&context, BYTES);

    memset(buffer, DATA, BYTES);
    CHECK_NCCL(transfer(&context, buffer));
    daemon_announce(rank);
    if (rank->index == 1) {
        job_await(rank->job, EVENT_STOPPED, 1);
        receiver_play(&context, buffer);
    } else {
        transfer(&context,
                 buffer); /* it may finish, if the daemon takes it all before it hears of the abort */
    }
    rank_barrier(rank);
    if (rank->index == 1)
        buffer_expect(buffer, BYTES, POISON);
    context_abort(&context);
    CHECK_NCCL(ncclMemFree(buffer));
}

/* The sender is stopped while its grant comes, and so sends to a daemon that is stopped by then. */
static void scenario_check(struct stop_scenario scenario)
{
    SKIP_STOPS_ON_GPU();
    CHECK(!setenv("FERRY_TCP_STRIPES", scenario.stripes, 1));
    struct job *job = job_start(&(struct job_options){
        .ranks = 2, .nodes = 2, .body = scenario_play, .argument = &scenario, .seconds = JOB_SECONDS});
    job_await(job, EVENT_READY, 2);
    clock_sleep(0.3);
    job_stop(job, 0);
    job_post(job, EVENT_STOPPED);
    clock_sleep(0.3);
    daemon_stop(daemons_of(job)[1]);
    job_continue(job, 0);
    job_post(job, EVENT_STOPPED);
    clock_sleep(1.5);
    unsigned returned = job_posted(job, EVENT_RETURNED);
    CHECK(!kill(daemons_of(job)[1], scenario.signal));
    CHECKF(!returned, "the call returned while the daemon could still write the buffer");
    job_finish(job);
}

Test(stopped, an_abort_waits_for_a_daemon_that_may_write_its_buffer)
{
    scenario_check((struct stop_scenario){.signal = SIGCONT, .stripes = "0"});
}

Test(stopped, so_does_a_revoke_with_stripes)
{
    scenario_check((struct stop_scenario){.revokes = true, .signal = SIGCONT, .stripes = "2"});
}

Test(stopped, the_daemons_death_ends_that_wait)
{
    scenario_check((struct stop_scenario){.signal = SIGKILL, .stripes = "2"});
}
