/* Links whose connections are reset under a healthy job. */
#include "tests/rma/storm.h"
#include "tests/support/brief.h"

TestSuite(reset, .timeout = TEST_SECONDS, .init = reset_require);

static void once_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    stderr_capture();
    for (uint64_t round = 1; round <= 2; round++) {
        writer_post(&self->writer, signal_of(!rank->index, 0));
        CHECK_EQ(writer_settle(&self->writer), 0);
        rank_barrier(rank);
        CHECK_EQ(self->signals[0], round);
        if (round == 1 && rank->index == 1)
            CHECK(connections_reset(ferryctl_daemon_pid(), UINT64_MAX) >= 2);
        rank_barrier(rank);
    }
    CHECK_EVENTUALLY(stderr_count("connection reset. The job goes on over a new connection"), SOON);
    clock_sleep(0.2);
    CHECK_EQ(stderr_count("WARN"), 1);
    rma_rank_finish(self);
}

TEST_ACROSS(reset, gives_one_warning_and_no_error, 2, once_body)

/* More resets than a link survives without progress, at an end that has no transfers of its own. */
static void one_way_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    pid_t daemon = ferryctl_daemon_pid();
    bool gets = rank->argument;
    struct wqe get = get_of(1, 8, 0, 8);
    get.local_key = get.remote_key = KEY_ARENA;
    stderr_capture();
    for (uint64_t round = 1; round <= 40; round++) {
        self->signals[1] = round;
        rank_barrier(rank);
        if (rank->index == 0) {
            writer_post(&self->writer, gets ? get : signal_of(1, 0));
            CHECK_EQ(writer_settle(&self->writer), 0);
        }
        rank_barrier(rank);
        CHECK(rank->index == gets || self->signals[0] == round);
        if (rank->index == 1) {
            CHECK(round == 40 || connections_reset(daemon, UINT64_MAX) > 0);
        }
        rank_barrier(rank);
    }
    rma_rank_finish(self);
}

TEST_ACROSS(reset, often_spares_an_end_that_only_receives, 2, one_way_body)

Test(reset, often_spares_an_end_that_only_serves_gets)
{
    run_tcp(2, one_way_body, "gets");
}

/* A connection that is closed in order has its link replaced. Each would leave over 1 KiB behind. */
static void replaced_body(struct rank *rank)
{
    enum { WARM_UP = 100, REPLACEMENTS = 500 };
    struct rma_rank *self = rma_rank_open(rank);
    pid_t daemon = ferryctl_daemon_pid();
    size_t before = 0;
    stderr_capture();
    for (int round = 0; rank->index == 0 && round < WARM_UP + rounds_of(REPLACEMENTS); round++) {
        writer_post(&self->writer, signal_of(1, 0));
        CHECK_EQ(writer_settle(&self->writer), 0);
        before = round > WARM_UP ? before : process_usage(daemon).resident_bytes;
        connections_shut_down(daemon);
    }
    size_t after = process_usage(daemon).resident_bytes;
    CHECKF(rank->index || rounds_of(REPLACEMENTS) < REPLACEMENTS || after < before + REPLACEMENTS * 512ul,
           "the daemon has grown by %zu KiB", (after - before) >> 10);
    rma_rank_finish(self);
}

Test(reset, leaves_no_replaced_link_behind)
{
    run_tcp(2, replaced_body, NULL);
}

/* In each round both ranks reset some of their daemon's connections, and in every fourth all. */
static void storm_body(struct rank *rank)
{
    struct storm storm = storm_open(rank);
    pid_t daemon = ferryctl_daemon_pid();
    int resets = 0;
    stderr_capture();
    while (storm.round < (unsigned)rounds_of(40)) {
        storm_post(&storm);
        for (int i = 0; i < 2; i++) {
            uint64_t chosen = random_next(&storm.random);
            resets +=
                connections_reset(daemon, storm.round % 4 ? chosen & random_next(&storm.random) : UINT64_MAX);
            clock_sleep((double)random_below(&storm.random, 3000) / 1e6);
        }
        storm_await(&storm);
        CHECK_EQ(rma_rank_error(storm.self), 0);
        rank_barrier(rank);
        storm_check(&storm);
    }
    CHECK(resets > 0);
    rma_rank_finish(storm.self);
    storm_free(&storm);
}

TEST_ACROSS(reset, again_and_again_loses_no_put_and_repeats_no_add, 2, storm_body)
