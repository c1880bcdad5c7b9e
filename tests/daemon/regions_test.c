/* The registration cache: import requests, replies and drops, and what they cost. */
#include "tests/daemon/sharer.h"

#include <sys/resource.h>

TestSuite(regions, .timeout = TEST_SECONDS, .init = sandbox_open);

static struct sharer *sharer_start(struct rank *rank)
{
    struct sharer *sharer = sharer_join(rank);
    sharer_open(sharer);
    exchange_check(sharer->member, rank->index, rank->count, 0);
    return sharer;
}

static void sharer_finish(struct rank *rank, struct sharer *sharer)
{
    rank_barrier(rank);
    sharer_free(sharer);
}

static void share_all(struct rank *rank)
{
    struct sharer *sharer = sharer_start(rank);
    uint64_t serial = 1000 * (uint64_t)(rank->index + 1);
    int peers = rank->count - 1;
    sharer->handles = rank->index == 1;
    struct region *large = sharer_add(sharer, serial, LIMIT_REGION_SEGMENTS);
    sharer_add(sharer, serial + 3, 9);
    sharer_add(sharer, serial, 1);
    CHECK_EQ(sharer->exports, LIMIT_REGION_SEGMENTS);
    CHECK_EVENTUALLY(sharer->mapped == 3 * peers && sharer->imports == 3 * peers, SOON);
    rank_barrier(rank);

    sharer_remove(sharer, large);
    CHECK_EVENTUALLY(sharer->unmaps == peers, SOON);
    CHECK_EVENTUALLY(status_number("segments") == 10 * rank->count, SOON);
    CHECK_EQ(status_number("buffers"), 2 * rank->count);
    CHECK_EQ(sharer->failures, 0);
    sharer_finish(rank, sharer);
}

Test(regions, each_segment_is_exported_once_and_reaches_every_peer)
{
    job_run(3, share_all, NULL);
    job_finish(job_start(&(struct job_options){.ranks = 2, .body = share_all, .threads = true}));
    CHECK_EVENTUALLY(status_number("segments") == 0, SOON);
}

static void two_comms(struct rank *rank)
{
    struct sharer *first = sharer_start(rank), *second = sharer_start(rank);
    sharer_add(first, 5, 2);
    sharer_add(second, 5, 2);
    CHECK_EQ(first->exports + second->exports, 2);
    sharer_free(first);
    sharer_add(second, 6, 1);
    CHECK_EQ(second->exports, 0);
    CHECK_EVENTUALLY(second->mapped == 2, SOON);
    sharer_finish(rank, second);
}

Test(regions, communicators_share_segments)
{
    job_run(2, two_comms, NULL);
}

static void failed_adds(struct rank *rank)
{
    struct sharer *sharer = sharer_start(rank);
    const struct region *broken = sharer_try(sharer, SERIAL_BROKEN - 2, 3, NULL);
    CHECK(!broken->exported);
    CHECK_CONTAINS(region_failure(broken), "is broken");
    sharer_add(sharer, 1, 1);
    CHECK_EVENTUALLY(status_number("segments") == 1 && status_number("buffers") == 2, SOON);
    sharer_free(sharer);
}

Test(regions, a_failed_export_leaves_the_daemon_no_segment)
{
    job_run(1, failed_adds, NULL);
}

static void late_and_gone(struct rank *rank)
{
    struct sharer *sharer = sharer_join(rank);
    if (rank->index == 0) {
        sharer_open(sharer);
        sharer_add(sharer, 1, 1);
    }
    exchange_check(sharer->member, rank->index, rank->count, 0);
    if (rank->index == 0) {
        CHECK_EVENTUALLY(sharer->mapped == 1 && sharer->failures == 1 && sharer->imports == 1, SOON);
        job_kill(rank->job, 1);
        CHECK_EVENTUALLY(sharer->failures == 2 && sharer->owners_left == (1 << 1 | 1 << 2), SOON);
        CHECK_EQ(sharer->unmaps, 0); /* an operation could still be reading it */
        CHECK_CONTAINS(sharer->last_reason, "has left");
        sharer_add(sharer, 1, 1);
        CHECK_EVENTUALLY(sharer->failures == 4, SOON);
    } else if (rank->index == 1) {
        sharer_open(sharer);
        sharer_add(sharer, 1, 1);
        job_await(rank->job, 0, 1);
    }
    sharer_free(sharer);
}

Test(regions, peers_that_open_late_leave_or_die_are_reported)
{
    job_run(3, late_and_gone, NULL);
}

static void churn(struct sharer *sharer, int first, int count)
{
    for (int cycle = first; cycle < first + count; cycle++)
        sharer_remove(sharer, sharer_add(sharer, (uint64_t)cycle + 1, 1));
    CHECK_EVENTUALLY(status_number("segments") == 0, SOON);
}

static void usage_check(pid_t pid, struct process_usage before, int spare_descriptors)
{
    CHECK_EVENTUALLY(process_usage(pid).descriptors <= before.descriptors + spare_descriptors, SOON);
#ifndef __SANITIZE_ADDRESS__ /* which keeps freed memory */
    struct process_usage after = process_usage(pid);
    CHECKF(after.mappings <= before.mappings + 2 &&
               after.resident_bytes < before.resident_bytes + (768 << 10),
           "pid %d grew from %d to %d mappings and from %zu to %zu bytes", pid, before.mappings,
           after.mappings, before.resident_bytes, after.resident_bytes);
#endif
}

static void cycles(struct rank *rank)
{
    struct sharer *sharer = sharer_start(rank);
    pid_t daemon = ferryctl_daemon_pid();
    churn(sharer, 0, 500);
    rank_barrier(rank);
    struct process_usage own = process_usage(getpid()), theirs = process_usage(daemon);
    churn(sharer, 500, 10000);
    exchange_check(sharer->member, rank->index, rank->count, 1);
    CHECK_EQ(sharer->unmaps, sharer->imports);
    usage_check(getpid(), own, 0);
    usage_check(daemon, theirs, 0);
    sharer_finish(rank, sharer);
}

Test(regions, ten_thousand_cycles_leave_everything_flat)
{
    job_run(2, cycles, NULL);
}

static void stopped_peer(struct rank *rank)
{
    struct sharer *sharer = sharer_start(rank);
    if (rank->index == 0) {
        pid_t daemon = ferryctl_daemon_pid();
        job_stop(rank->job, 2);
        churn(sharer, 0, 500);
        struct process_usage theirs = process_usage(daemon);
        churn(sharer, 500, 10000);
        usage_check(daemon, theirs, 0);

        exchange_check(join_alone(NULL), 0, 1, 0);
        int mapped = sharer->mapped;
        sharer_add(sharer, 1, 20);
        CHECK_EVENTUALLY(sharer->mapped == mapped + 1, SOON);
        job_continue(rank->job, 2);
        CHECK_EVENTUALLY(sharer->mapped == mapped + 2, SOON);
    }
    rank_barrier(rank);
    CHECK_EQ(sharer->imports - sharer->unmaps, rank->index != 0);
    if (rank->index == 2)
        CHECKF(sharer->imports < 20, "%d import requests were kept for a stopped rank", sharer->imports);
    sharer_finish(rank, sharer);
}

Test(regions, a_stopped_peer_holds_up_nobody_and_accumulates_nothing)
{
    job_run(3, stopped_peer, NULL);
}

static void many_live(struct rank *rank)
{
    enum { LIVE = 10000 };
    descriptors_limit(1024, false);
    struct sharer *sharer = sharer_start(rank);
    for (int row = 0; rank->index == 0 && row < LIVE; row++)
        sharer_add(sharer, (uint64_t)row + 1, 1);
    CHECK_EVENTUALLY(rank->index ? sharer->imports == LIVE : sharer->mapped == 2 * LIVE, 3 * SOON);
    if (rank->index == 0) {
        json_t *rows = ferryctl_json("buffers");
        CHECK_EQ(json_array_size(rows), LIVE);
        for (size_t row = 0; row < LIVE; row++)
            CHECK_EQ(strtoull(json_member_string(json_array_get(rows, row), "address"), NULL, 0),
                     4096 * (row + 1) + 8);
        json_decref(rows);
    }
    sharer_finish(rank, sharer);
}

Test(regions, ten_thousand_live_under_a_soft_limit_of_1024)
{
    struct rlimit limit;
    CHECK(!getrlimit(RLIMIT_NOFILE, &limit));
    if (limit.rlim_max < 12000)
        cr_skip_test("the daemon needs a hard limit of 12,000 descriptors");
    job_run(3, many_live, NULL);
}

static void unprivileged(struct rank *rank)
{
    enum { LIVE = 1000 };
    user_become(60001);
    descriptors_limit(100, false);
    struct sharer *sharer = sharer_start(rank);
    if (rank->index == 0)
        job_stop(rank->job, 2);
    for (int row = 0; rank->index < 2 && row < LIVE; row++)
        sharer_add(sharer, (uint64_t)row + 1, 1);
    CHECK_EVENTUALLY(rank->index == 2 || sharer->mapped >= LIVE, SOON);
    if (rank->index == 0)
        job_continue(rank->job, 2);
    CHECK_EVENTUALLY(rank->index == 2 || sharer->mapped == 2 * LIVE, SOON);
    sharer_finish(rank, sharer);
}

/* The kernel limits the descriptors that a user has in flight, unless that is root. */
Test(regions, a_user_stays_within_the_limit_on_descriptors_in_flight)
{
    users_prepare();
    job_run(3, unprivileged, NULL);
}

static void over_limit(struct rank *rank)
{
    descriptors_limit(128, true);
    struct sharer *sharer = sharer_start(rank);
    for (int row = 0; rank->index == 0 && row < 200; row++)
        sharer_add(sharer, (uint64_t)row + 1, 1);
    if (rank->index == 0) {
        CHECK_EVENTUALLY(sharer->mapped + sharer->refusals == 200, SOON);
        CHECK(sharer->mapped > 50 && sharer->refusals > 50);
        CHECK_CONTAINS(sharer->last_reason, "RLIMIT_NOFILE is 128");
        struct command table = ferryctl("buffers");
        CHECK_CONTAINS(table.out, "RLIMIT_NOFILE is 128");
        command_free(&table);
    }
    member_free(join_all(rank), false);
    sharer_finish(rank, sharer);
}

Test(regions, a_full_daemon_names_its_limit_and_goes_on_serving)
{
    job_run(2, over_limit, NULL);
}

static void importer_short(struct rank *rank)
{
    struct sharer *sharer = sharer_start(rank);
    if (rank->index == 1)
        descriptors_limit(64, false);
    rank_barrier(rank);
    if (rank->index == 0) {
        sharer_add(sharer, 1, 100);
        sharer_add(sharer, 1, 20);
        CHECK_EVENTUALLY(sharer->failures == 1 && sharer->mapped == 1, SOON);
        CHECK_CONTAINS(sharer->last_reason, "RLIMIT_NOFILE is 64");
    }
    sharer_finish(rank, sharer);
}

Test(regions, an_importer_out_of_descriptors_says_so_and_goes_on)
{
    job_run(2, importer_short, NULL);
}

static void stopped_daemon(struct rank *rank)
{
    struct sharer *sharer = sharer_start(rank);
    pid_t daemon = ferryctl_daemon_pid();
    struct region *regions[2000] = {sharer_add(sharer, 1, 1)};
    CHECK(!kill(daemon, SIGSTOP));
    for (int row = 1; row < 2000; row++)
        regions[row] = sharer_add(sharer, 1, 1);
    for (int row = 0; row < 2000; row++)
        sharer_remove(sharer, regions[row]);
    sharer_free(sharer);
    CHECK(!kill(daemon, SIGCONT));
    CHECK_EVENTUALLY(status_number("ranks") == 0, SOON);
}

Test(regions, adding_removing_and_leaving_await_no_reply)
{
    job_run(1, stopped_daemon, NULL);
}
