/* Ranks, daemons and nodes that go away once a communicator has formed. */
#include "tests/cluster/nodes.h"

TestSuite(failures, .timeout = TEST_SECONDS);

/* Ranks 1, 3 and 5 go in three ways. Each survivor hears of one on its own node, and of two on others. */
static void depart(struct rank *rank)
{
    static const enum remote_departure remote[] = {REMOTE_LEFT, REMOTE_ABORTED, REMOTE_DIED};
    static const enum failure_cause local[] = {FAILURE_NONE, FAILURE_ABORTED, FAILURE_DIED};
    struct member *member = join_all(rank);
    exchange_check(member, rank->index, rank->count, 0);
    if (rank->index == 5)
        job_kill(rank->job, 5);
    if (rank->index % 2) {
        member_free(member, rank->index == 3);
        return;
    }
    for (int node = 0; node < 3; node++)
        if (node == rank->index / 2)
            CHECK_EQ(departure_await(member, 1), local[node]);
        else
            CHECK_EQ(remote_await(member, 2 * node + 1), remote[node]);
    CHECK_EQ(member_status(member)->departed, 2);
    CHECK_EQ(remote_departure(member, rank->index + 1), REMOTE_PRESENT);
    CHECK_EQ(remote_departure(member, (rank->index + 2) % 6), REMOTE_PRESENT);
    CHECK_EQ(error_word(member), 0);
    char blame[64];
    snprintf(blame, sizeof(blame), "rank 5 (host node2, pid %d) died", job_pid(rank->job, 5));
    CHECK_FAILS(exchange_try(member), ncclRemoteError, blame);
    job_post(rank->job, 0);
    job_await(rank->job, 0, 3);
    member_free(member, false);
}

Test(failures, departures_reach_every_node_and_are_no_error_yet)
{
    job_run_on(3, 6, depart, NULL);
}

static void die_in_exchange(struct rank *rank)
{
    struct member *member = join_all(rank);
    rank_barrier(rank);
    if (rank->index == 2) {
        clock_sleep(0.1);
        job_kill(rank->job, 2);
    }
    CHECK_FAILS(exchange_try(member), ncclRemoteError, "rank 2 (host node2");
    struct allgather *all = NULL;
    CHECK_OK(member_allgather_local(member, &(struct allgather_item){0}, &all));
    allgather_free(all);
    member_free(member, true);
}

Test(failures, a_death_ends_an_exchange_across_nodes_but_not_within)
{
    job_run_on(3, 3, die_in_exchange, NULL);
}

/* Whoever finishes an exchange leaves at once, and the news must not overtake the others' result. */
static void hurry(struct rank *rank)
{
    for (int round = 0; round < 300 / rank->count; round++) {
        struct member *member = join_all(rank);
        exchange_check(member, rank->index, rank->count, round);
        CHECK_EQ(error_word(member), 0);
        member_free(member, false);
    }
    CHECK_EVENTUALLY(status_number("peer_connections") == 0, SOON);
    CHECK_EQ(status_number("dropped_malformed") + status_number("dropped_unproven"), 0);
}

Test(failures, leaving_at_once_fails_nobody_and_leaves_no_connection)
{
    job_run_on(4, 6, hurry, NULL);
}

Test(failures, also_in_a_tree_of_nodes)
{
    job_run_on(20, 20, hurry, NULL);
}

/* One after another, each top node's ranks leave and its daemon ends, as under Slurm. */
static void succeed(struct rank *rank)
{
    struct member *member = join_all(rank);
    const pid_t *daemons = daemons_share(rank);
    for (int earlier = 0; earlier < rank->index; earlier++) {
        CHECK_EQ(remote_await(member, earlier), REMOTE_LEFT);
        CHECK_EQ(error_word(member), 0);
        job_post(rank->job, earlier);
    }
    if (rank->index > 0) {
        job_await(rank->job, rank->index - 1, (unsigned)(rank->count - rank->index));
        daemon_end(daemons[rank->index - 1], SIGKILL);
    }
    member_free(member, false);
}

Test(failures, the_next_node_takes_over_from_a_parent_that_has_left)
{
    job_run_on(5, 5, succeed, NULL);
}

/* Node 3 sleeps while top nodes 0 and 1 come and go, and then finds node 1's port closed. */
static void oversleep(struct rank *rank)
{
    struct member *member = join_all(rank);
    exchange_check(member, rank->index, rank->count, 0);
    const pid_t *daemons = daemons_share(rank);
    if (rank->index == 3)
        daemon_stop(daemons[3]);
    rank_barrier(rank);
    for (int top = 0; top < 2; top++) {
        if (rank->index == top) {
            member_free(member, false);
            member = NULL;
        } else if (rank->index == 2) {
            CHECK_EQ(remote_await(member, top), REMOTE_LEFT);
            daemon_end(daemons[top], SIGKILL);
        }
        rank_barrier(rank);
    }
    if (rank->index == 3) {
        CHECK(!kill(daemons[3], SIGCONT));
        CHECK_EQ(remote_await(member, 1), REMOTE_LEFT);
        CHECK_EQ(error_word(member), 0);
    }
    rank_barrier(rank);
    member_free(member, false);
}

Test(failures, a_node_that_missed_a_departure_hears_of_it_from_the_next_parent)
{
    job_run_on(4, 4, oversleep, NULL);
}

static void survivors_go_on(struct rank *rank, struct member *parent, int excluded)
{
    struct member *child = NULL;
    ncclUniqueId id;
    int own = rank->index - (rank->index > excluded);
    member_child_id(parent, 1, 0, excluded == 0, &id);
    CHECK_OK(join_try(&id, own, rank->count - 1, &child));
    exchange_check(child, own, rank->count - 1, 0);
    CHECK_EQ(error_word(child), 0);
    member_free(child, false);
}

static void lose_daemon(struct rank *rank)
{
    int victim = *(const int *)rank->argument;
    setting_put("FERRY_RESTART_TIMEOUT", "1");
    struct member *member = join_all(rank);
    const pid_t *daemons = daemons_share(rank);
    int lock = rank->index == victim ? daemon_lock_out(daemons[victim], victim) : -1;
    double start = clock_now();
    CHECK_EQ(error_await(member), FAILURE_WORD(FAILURE_DAEMON_LOST, victim));
    CHECK(clock_now() - start < 10); /* not FERRY_PEER_TIMEOUT */
    CHECK(lock < 0 || !close(lock));
    CHECK_FAILS(exchange_try(member), ncclRemoteError,
                rank->index == victim ? "its daemon was lost for too long" : "lost its daemon");
    if (rank->index != victim) {
        CHECK_EQ(remote_await(member, victim), REMOTE_DIED);
        survivors_go_on(rank, member, victim);
    }

    /* The restarted node can lead a child of the failed parent, and make a new communicator. */
    struct member *child = NULL, *fresh = join_all(rank);
    ncclUniqueId id;
    member_child_id(member, 2, 0, victim, &id);
    CHECK_OK(join_try(&id, rank->index, rank->count, &child));
    exchange_check(child, rank->index, rank->count, 1);
    exchange_check(fresh, rank->index, rank->count, 2);
    member_free(child, false);
    member_free(fresh, false);
    member_free(member, true);
}

Test(failures, a_daemon_that_returns_too_late_fails_old_communicators_and_serves_new)
{
    job_run_on(4, 4, lose_daemon, &(int){2});
}

Test(failures, so_does_the_roots)
{
    job_run_on(4, 4, lose_daemon, &(int){0});
}

static void neighbours(struct rank *rank)
{
    struct member *member = join_all(rank);
    const pid_t *daemons = daemons_share(rank);
    int lock = rank->index == 3 ? daemon_lock_out(daemons[3], 1) : -1;
    CHECK_EQ(FAILURE_CAUSE(error_await(member)), FAILURE_DAEMON_LOST);
    rank_barrier(rank);
    CHECK(lock < 0 || !close(lock));
    if (rank->index == 2)
        CHECK_EQ(departure_await(member, 1), FAILURE_ABORTED);
    member_free(member, true);
    rank_barrier(rank);
}

Test(failures, and_still_reports_its_own_ranks)
{
    job_run_on(2, 4, neighbours, NULL);
}

struct silence {
    int first, count;
};

static void fall_silent(struct rank *rank)
{
    const struct silence *silence = rank->argument;
    bool silenced = rank->index >= silence->first && rank->index < silence->first + silence->count;
    setting_put("FERRY_PEER_TIMEOUT", "2");
    struct member *member = join_all(rank);
    exchange_check(member, rank->index, rank->count, 0);
    const pid_t *daemons = daemons_share(rank);
    if (silenced) {
        daemon_stop(daemons[rank->index]);
        job_await(rank->job, 0, (unsigned)(rank->count - silence->count));
        CHECK(!kill(daemons[rank->index], SIGCONT));
        CHECK(FAILURE_CAUSE(error_await(member)) >= FAILURE_UNREACHABLE);
    } else {
        CHECK_EQ(error_await(member), FAILURE_WORD(FAILURE_UNREACHABLE, silence->first));
        for (int lost = 0; lost < silence->count; lost++)
            CHECK_EQ(remote_await(member, silence->first + lost), REMOTE_DIED);
        CHECK_FAILS(exchange_try(member), ncclRemoteError, "cannot be reached");
        job_post(rank->job, 0);
    }

    /* The others still hear of each other, and believe nothing that the woken nodes say. */
    rank_barrier(rank);
    if (rank->index == rank->count - 2)
        CHECK_EQ(remote_await(member, rank->count - 1), REMOTE_ABORTED);
    member_free(member, true);
}

Test(failures, a_silent_node_is_reported)
{
    job_run_on(4, 4, fall_silent, &(struct silence){1, 1});
}

Test(failures, so_are_a_silent_parent_and_its_heirs)
{
    job_run_on(5, 5, fall_silent, &(struct silence){0, 3});
}

/* Each end beats as often as the other needs. */
static void arrive_late(struct rank *rank)
{
    setting_put("FERRY_PEER_TIMEOUT", rank->index ? "1.5" : "1000");
    struct member *member = join_all(rank);
    rank_barrier(rank);
    if (rank->index == 1) {
        job_stop(rank->job, 0);
        clock_sleep(3);
        job_continue(rank->job, 0);
    }
    exchange_check(member, rank->index, rank->count, 0);
    CHECK_EQ(error_word(member), 0);
    member_free(member, false);
}

Test(failures, a_stopped_rank_is_no_silent_node)
{
    job_run_on(2, 2, arrive_late, NULL);
}
