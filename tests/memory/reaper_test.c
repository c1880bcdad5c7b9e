/* Deferred jobs run only when nothing is in flight, and keep launches out meanwhile. */
#include <criterion/criterion.h>
#include <pthread.h>
#include <stdatomic.h>

#include "libclient/memory/reaper.h"
#include "tests/support/clock.h"

TestSuite(reaper, .timeout = 60);

static atomic_int runs, launching;
static atomic_bool in_flight, stop;
static pthread_t runner;

static void job_count(struct reaper_job *job)
{
    (void)job;
    runner = pthread_self();
    runs++;
}

static void deferred_until(void (*release)(void))
{
    static struct reaper_job job = {.run = job_count, .bytes = (size_t)5 << 30};
    reaper_defer(&job);
    clock_sleep(0.05);
    CHECK(!reaper_drain());
    CHECK_EQ(runs, 0);
    CHECK_EQ(reaper_deferred_bytes(), job.bytes);
    CHECK(reaper_full());

    release();
    CHECK_EVENTUALLY(reaper_deferred_bytes() == 0, 10);
    CHECK_EQ(runs, 1);
    CHECK(!pthread_equal(runner, pthread_self()) && !reaper_full());
}

Test(reaper, waits_for_holds)
{
    reaper_hold();
    reaper_hold();
    reaper_unhold();
    deferred_until(reaper_unhold);
}

Test(reaper, waits_for_launches)
{
    reaper_launch_begin();
    reaper_launch_begin();
    reaper_launch_end();
    deferred_until(reaper_launch_end);
}

static bool flight_busy(void *context)
{
    return atomic_load((atomic_bool *)context);
}

static struct reaper_watch watch = {.busy = flight_busy, .context = &in_flight};

static void flight_end(void)
{
    in_flight = false;
}

static void watch_remove(void)
{
    reaper_watch_remove(&watch);
}

Test(reaper, waits_for_work_in_flight)
{
    in_flight = true;
    reaper_watch_add(&watch);
    deferred_until(flight_end);
}

Test(reaper, forgets_a_removed_watch)
{
    in_flight = true;
    reaper_watch_add(&watch);
    deferred_until(watch_remove);
}

static void job_defer(void)
{
    static struct reaper_job job = {.run = job_count};
    runs = 0;
    reaper_defer(&job);
    clock_sleep(0.05);
}

static void *launch_elsewhere(void *unused)
{
    reaper_drain_before_launch();
    return unused;
}

Test(reaper, runs_beside_graphs_only_where_no_replay_can_wait_for_it)
{
    static struct reaper_watch second = {.busy = flight_busy, .context = &in_flight};
    pthread_t thread;
    reaper_watch_add(&watch);
    reaper_hold();
    job_defer();
    CHECK_EVENTUALLY(reaper_drain() && runs == 1, 10);

    reaper_watch_add(&second);
    reaper_count(REAPER_CO_RANKS, 1);
    job_defer();
    CHECK(pthread_create(&thread, NULL, launch_elsewhere, NULL) == 0 && pthread_join(thread, NULL) == 0);
    in_flight = true;
    reaper_drain_before_launch();
    CHECK_EQ(runs, 0);
    in_flight = false;
    reaper_drain_before_launch();
    CHECK_EQ(runs, 1);
}

Test(reaper, runs_beside_a_device_communicator_only_in_calls_that_may_wait)
{
    reaper_count(REAPER_DEVICE_COMMS, 1);
    reaper_count(REAPER_SERVED, 1);
    job_defer();
    reaper_drain_with_device();
    reaper_count(REAPER_SERVED, -1);
    reaper_drain_before_launch();
    CHECK(!reaper_drain() && runs == 0);
    reaper_drain_with_device();
    CHECK_EQ(runs, 1);
}

static void *launcher(void *unused)
{
    while (!stop) {
        reaper_launch_begin();
        launching = 1;
        in_flight = true;
        launching = 0;
        reaper_launch_end();
        clock_sleep(0.0001);
        in_flight = false;
        clock_sleep(0.0001);
    }
    return unused;
}

static atomic_int overlaps;

static void job_look(struct reaper_job *job)
{
    for (double end = clock_now() + 0.001; clock_now() < end;)
        overlaps += launching || in_flight;
    job_count(job);
}

Test(reaper, jobs_never_overlap_a_launch)
{
    static struct reaper_job jobs[50];
    pthread_t thread;
    reaper_watch_add(&watch);
    CHECK(pthread_create(&thread, NULL, launcher, NULL) == 0);
    for (int i = 0; i < 50; i++) {
        jobs[i].run = job_look;
        reaper_defer(&jobs[i]);
        CHECK_EVENTUALLY(reaper_drain(), 10);
    }
    stop = true;
    pthread_join(thread, NULL);
    CHECK_EQ(runs, 50);
    CHECK_EQ(overlaps, 0);
}
