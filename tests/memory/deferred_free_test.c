/* Deferred jobs run only when nothing is in flight, and keep launches out meanwhile. */
#include <criterion/criterion.h>
#include <pthread.h>
#include <stdatomic.h>

#include "libclient/memory/deferred_free.h"
#include "tests/support/clock.h"

TestSuite(deferred_free, .timeout = 60);

static atomic_int runs, launching;
static atomic_bool in_flight, stop;
static pthread_t runner;

static void job_count(struct deferred_free_job *job)
{
    (void)job;
    runner = pthread_self();
    runs++;
}

static void deferred_until(void (*release)(void))
{
    static struct deferred_free_job job = {.run = job_count, .bytes = (size_t)5 << 30};
    deferred_free_add(&job);
    clock_sleep(0.05);
    CHECK(!deferred_free_run());
    CHECK_EQ(runs, 0);
    CHECK_EQ(deferred_free_bytes(), job.bytes);
    CHECK(deferred_free_is_full());

    release();
    CHECK_EVENTUALLY(deferred_free_bytes() == 0, 10);
    CHECK_EQ(runs, 1);
    CHECK(!pthread_equal(runner, pthread_self()) && !deferred_free_is_full());
}

Test(deferred_free, waits_for_holds)
{
    deferred_free_graph_add();
    deferred_free_graph_add();
    deferred_free_graph_remove();
    deferred_until(deferred_free_graph_remove);
}

Test(deferred_free, waits_for_launches)
{
    deferred_free_launch_begin();
    deferred_free_launch_begin();
    deferred_free_launch_end();
    deferred_until(deferred_free_launch_end);
}

static bool flight_busy(void *context)
{
    return atomic_load((atomic_bool *)context);
}

static struct deferred_free_watch watch = {.busy = flight_busy, .context = &in_flight};

static void flight_end(void)
{
    in_flight = false;
}

static void watch_remove(void)
{
    deferred_free_watch_remove(&watch);
}

Test(deferred_free, waits_for_work_in_flight)
{
    in_flight = true;
    deferred_free_watch_add(&watch);
    deferred_until(flight_end);
}

Test(deferred_free, forgets_a_removed_watch)
{
    in_flight = true;
    deferred_free_watch_add(&watch);
    deferred_until(watch_remove);
}

static void job_defer(void)
{
    static struct deferred_free_job job = {.run = job_count};
    runs = 0;
    deferred_free_add(&job);
    clock_sleep(0.05);
}

static void *launch_elsewhere(void *unused)
{
    deferred_free_run_before_launch();
    return unused;
}

Test(deferred_free, runs_beside_graphs_only_where_no_replay_can_wait_for_it)
{
    static struct deferred_free_watch second = {.busy = flight_busy, .context = &in_flight};
    pthread_t thread;
    deferred_free_watch_add(&watch);
    deferred_free_graph_add();
    job_defer();
    CHECK_EVENTUALLY(deferred_free_run() && runs == 1, 10);

    deferred_free_watch_add(&second);
    deferred_free_count(DEFERRED_FREE_SAME_PROCESS_RANKS, 1);
    job_defer();
    CHECK(pthread_create(&thread, NULL, launch_elsewhere, NULL) == 0 && pthread_join(thread, NULL) == 0);
    in_flight = true;
    deferred_free_run_before_launch();
    CHECK_EQ(runs, 0);
    in_flight = false;
    deferred_free_run_before_launch();
    CHECK_EQ(runs, 1);
}

Test(deferred_free, runs_beside_a_device_communicator_only_in_calls_that_may_wait)
{
    deferred_free_count(DEFERRED_FREE_DEVICE_COMMS, 1);
    deferred_free_count(DEFERRED_FREE_BOUNCED_MEMORY, 1);
    job_defer();
    deferred_free_run_after_sync();
    deferred_free_count(DEFERRED_FREE_BOUNCED_MEMORY, -1);
    deferred_free_run_before_launch();
    CHECK(!deferred_free_run() && runs == 0);
    deferred_free_run_after_sync();
    CHECK_EQ(runs, 1);
}

static void *launcher(void *unused)
{
    while (!stop) {
        deferred_free_launch_begin();
        launching = 1;
        in_flight = true;
        launching = 0;
        deferred_free_launch_end();
        clock_sleep(0.0001);
        in_flight = false;
        clock_sleep(0.0001);
    }
    return unused;
}

static atomic_int overlaps;

static void job_look(struct deferred_free_job *job)
{
    for (double end = clock_now() + 0.001; clock_now() < end;)
        overlaps += launching || in_flight;
    job_count(job);
}

Test(deferred_free, jobs_never_overlap_a_launch)
{
    static struct deferred_free_job jobs[50];
    pthread_t thread;
    deferred_free_watch_add(&watch);
    CHECK(pthread_create(&thread, NULL, launcher, NULL) == 0);
    for (int i = 0; i < 50; i++) {
        jobs[i].run = job_look;
        deferred_free_add(&jobs[i]);
        CHECK_EVENTUALLY(deferred_free_run(), 10);
    }
    stop = true;
    pthread_join(thread, NULL);
    CHECK_EQ(runs, 50);
    CHECK_EQ(overlaps, 0);
}
