/* Control connections that are reset under a healthy job. */
#include "ipc/status_detail.h"
#include "tests/cluster/nodes.h"
#include "tests/support/random.h"

#include <sys/resource.h>

TestSuite(reset, .timeout = TEST_SECONDS);

static void reset_once(struct rank *rank)
{
    static const char warning[] = "had its control connection reset. The job goes on";
    struct member *member = join_all(rank);
    exchange_check(member, rank->index, rank->count, 0);
    const pid_t *daemons = daemons_share(rank);
    stderr_capture();
    rank_barrier(rank);
    if (rank->index == 0) {
        daemon_stop(daemons[1]); /* so that node 0 is sure to make the new link */
        CHECK(connections_reset(daemons[0], UINT64_MAX) > 0);
        CHECK_EVENTUALLY(status_number("peer_dialled") > 0, SOON);
        CHECK(!kill(daemons[1], SIGCONT));
        CHECK_EVENTUALLY(stderr_count(warning), SOON);
    }
    rank_barrier(rank);
    exchange_check(member, rank->index, rank->count, 1);
    clock_sleep(1);
    CHECK_EQ(error_word(member), 0);
    CHECK(stderr_count("WARN") <= 1);

    /* The new link watches the node as the old one did. */
    rank_barrier(rank);
    if (rank->index == 1)
        daemon_lock_out(daemons[1], 1);
    CHECK_EQ(error_await(member), FAILURE_WORD(FAILURE_DAEMON_LOST, 1));
    member_free(member, true);
}

Test(reset, gives_one_warning_and_no_error, .init = reset_require)
{
    job_run_on(2, 2, reset_once, NULL);
}

static void close_once(struct rank *rank)
{
    struct member *member = join_all(rank);
    exchange_check(member, rank->index, rank->count, 0);
    stderr_capture();
    rank_barrier(rank);
    CHECK(rank->index || connections_shut_down(ferryctl_daemon_pid()) > 0);
    rank_barrier(rank);
    exchange_check(member, rank->index, rank->count, 1);
    CHECK_EQ(error_word(member), 0);
    rank_barrier(rank);
    member_free(member, false);
}

Test(reset, that_looks_like_a_close_loses_no_node, .init = reset_require)
{
    job_run_on(3, 3, close_once, NULL);
}

/* Node 1's daemon has no descriptor for a new link, briefly or for good. */
static void run_short(struct rank *rank)
{
    bool lasts = rank->argument;
    setting_put("FERRY_PEER_TIMEOUT", lasts ? "2" : "20");
    struct member *member = join_all(rank);
    exchange_check(member, rank->index, rank->count, 0);
    const pid_t *daemons = daemons_share(rank);
    struct rlimit limit;
    stderr_capture();
    if (rank->index == 1) {
        CHECK(!prlimit(daemons[1], RLIMIT_NOFILE, NULL, &limit));
        CHECK(!prlimit(daemons[1], RLIMIT_NOFILE, &(struct rlimit){3, limit.rlim_max}, NULL));
        CHECK(connections_reset(daemons[1], UINT64_MAX) > 0);
        if (lasts) {
            CHECK_EQ(error_await(member), FAILURE_WORD(FAILURE_UNREACHABLE, 0));
            CHECK_CONTAINS(status_detail(member_status(member)), "descriptors");
            CHECK_FAILS(exchange_try(member), ncclRemoteError, "host node1 is cut off");
        } else {
            clock_sleep(0.7);
        }
        CHECK(!prlimit(daemons[1], RLIMIT_NOFILE, &limit, NULL));
    }
    rank_barrier(rank);
    if (!lasts)
        exchange_check(member, rank->index, rank->count, 1);
    member_free(member, lasts);
}

Test(reset, outlasts_a_brief_lack_of_descriptors, .init = reset_require)
{
    job_run_on(2, 2, run_short, NULL);
}

Test(reset, blames_a_lasting_one_on_this_daemon, .init = reset_require)
{
    job_run_on(2, 2, run_short, "lasts");
}

enum { NODES = 12, ROUNDS = 200, EVENT_DONE = 0 };

/* One more rank resets a node's links all the time, while the others all-gather and then leave. */
static void storm(struct rank *rank)
{
    struct member *member = NULL;
    ncclUniqueId id = id_share(rank);
    if (rank->index < NODES)
        CHECK_OK(join_try(&id, rank->index, NODES, &member));
    const pid_t *daemons = daemons_share(rank);
    stderr_capture();
    if (rank->index == NODES) {
        struct random random = random_open(0);
        while (job_posted(rank->job, EVENT_DONE) < NODES - 1) {
            for (int count = connections_reset(daemons[random_below(&random, NODES)], UINT64_MAX); count > 0;
                 count--)
                job_post(rank->job, EVENT_DONE + 1);
            clock_sleep(0.0005);
        }
        return;
    }
    for (int round = 0; round < ROUNDS; round++) {
        job_await(rank->job, EVENT_DONE + 1, (unsigned)round);
        exchange_check(member, rank->index, NODES, round);
    }
    if (rank->index == 4) {
        member_free(member, false);
        return;
    }
    CHECK_EQ(remote_await(member, 4), REMOTE_LEFT);
    CHECK_EQ(error_word(member), 0);
    job_post(rank->job, EVENT_DONE);
    job_await(rank->job, EVENT_DONE, NODES - 1);
    member_free(member, false);
}

Test(reset, again_and_again_loses_no_allgather_and_no_departure, .init = reset_require)
{
    int node_of[NODES + 1] = {0};
    for (int index = 0; index < NODES; index++)
        node_of[index] = index;
    job_finish(job_start(&(struct job_options){.ranks = NODES + 1, .body = storm, .node_of = node_of}));
}
