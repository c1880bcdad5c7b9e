/* Real daemons in a tree of several levels. With 20 nodes, 1, 4, 7 and so on have the next two as children.
 */
#include "daemon/cluster/tree.h"
#include "tests/cluster/nodes.h"

TestSuite(tree, .timeout = TEST_SECONDS);

enum { NODES = 20, LAST = NODES - 1 };

Test(tree, every_node_has_a_lower_parent_and_few_children)
{
    static uint32_t children[LIMIT_NODES];
    for (uint32_t nodes = 2; nodes <= LIMIT_NODES; nodes += nodes < 600 ? 1 : (LIMIT_NODES - 600) / 8) {
        memset(children, 0, sizeof(children));
        for (uint32_t index = 1; index < nodes; index++) {
            struct tree_path path = tree_path(nodes, index),
                             above = tree_path(nodes, tree_parent(nodes, index));
            struct subtree own = path.levels[path.depth], parent = above.levels[above.depth];
            CHECK(parent.first < index && own.end > index && own.end <= parent.end && path.depth <= 5);
            CHECK(++children[parent.first] <= TREE_FANOUT);
        }
    }
}

struct loss {
    uint32_t victims; /* a bit for each node */
    bool silent;
};

/* Every survivor hears of every victim, blames nobody else, and is still connected to the others. */
static void lose_daemons(struct rank *rank)
{
    const struct loss *loss = rank->argument;
    setting_put("FERRY_PEER_TIMEOUT", "3");
    struct member *member = join_all(rank);
    exchange_check(member, rank->index, rank->count, 0);
    const pid_t *daemons = daemons_share(rank);
    bool is_victim = loss->victims >> rank->index & 1;
    if (is_victim)
        daemon_stop(daemons[rank->index]);
    rank_barrier(rank);
    if (is_victim && !loss->silent)
        daemon_lock_out(daemons[rank->index], rank->index);
    for (int other = 0; !is_victim && other < NODES; other++)
        if (loss->victims >> other & 1)
            CHECK_EQ(remote_await(member, other), REMOTE_DIED);
    if (!is_victim) {
        uint64_t word = error_word(member);
        CHECK_EQ(FAILURE_CAUSE(word), loss->silent ? FAILURE_UNREACHABLE : FAILURE_DAEMON_LOST);
        CHECK(loss->victims >> FAILURE_RANK(word) & 1);
    }
    rank_barrier(rank);
    if (rank->index == LAST) {
        member_free(member, true);
        member = NULL;
    } else if (!is_victim) {
        CHECK_EQ(remote_await(member, LAST), REMOTE_ABORTED);
        for (int other = 0; other < LAST; other++)
            CHECK_EQ(remote_departure(member, other),
                     loss->victims >> other & 1 ? REMOTE_DIED : REMOTE_PRESENT);
    }
    rank_barrier(rank);
    if (is_victim && loss->silent)
        CHECK(!kill(daemons[rank->index], SIGCONT));
    member_free(member, true);
}

Test(tree, a_lost_inner_node_is_named_everywhere)
{
    job_run_on(NODES, NODES, lose_daemons, &(struct loss){.victims = 1 << 4});
}

Test(tree, so_is_a_whole_subtree_that_only_its_own_nodes_watched)
{
    job_run_on(NODES, NODES, lose_daemons, &(struct loss){.victims = 7 << 7});
}

Test(tree, so_are_the_top_and_its_heirs)
{
    job_run_on(NODES, NODES, lose_daemons, &(struct loss){.victims = 0x1f | 1 << 11});
}

Test(tree, so_is_a_silent_subtree)
{
    job_run_on(NODES, NODES, lose_daemons, &(struct loss){.victims = 7 << 4 | 1 << 10, .silent = true});
}

/* While their parent's daemon is stopped, rank 6 aborts, and rank 5 leaves and takes its daemon with it. */
static void bypass(struct rank *rank)
{
    setting_put("FERRY_PEER_TIMEOUT", "12");
    struct member *member = join_all(rank);
    exchange_check(member, rank->index, rank->count, 0);
    const pid_t *daemons = daemons_share(rank);
    if (rank->index == 4)
        daemon_stop(daemons[4]);
    rank_barrier(rank);
    if (rank->index == 5 || rank->index == 6) {
        member_free(member, rank->index == 6);
        if (rank->index == 5) {
            CHECK_EVENTUALLY(status_number("ranks") == 0, SOON);
            daemon_end(daemons[5], SIGKILL);
        }
        return;
    }
    if (rank->index == 4) {
        job_await(rank->job, 0, NODES - 3);
        clock_sleep(1);
        CHECK(!kill(daemons[4], SIGCONT));
    }
    CHECK_EQ(remote_await(member, 6), REMOTE_ABORTED);
    job_post(rank->job, 0);
    CHECK_EQ(remote_await(member, 5), REMOTE_LEFT);
    CHECK_EQ(error_word(member), 0);
    member_free(member, false);
}

Test(tree, updates_bypass_a_silent_node_before_it_times_out)
{
    job_run_on(NODES, NODES, bypass, NULL);
}

/* Nodes leave in a scattered order, and each one's daemon is killed as soon as all have heard. */
static void dwindle(struct rank *rank)
{
    struct member *member = join_all(rank);
    const pid_t *daemons = daemons_share(rank);
    int turn = 0;
    for (; turn * 7 % NODES != rank->index; turn++) {
        CHECK_EQ(remote_await(member, turn * 7 % NODES), REMOTE_LEFT);
        CHECK_EQ(error_word(member), 0);
        job_post(rank->job, turn);
    }
    if (turn > 0) {
        job_await(rank->job, turn - 1, (unsigned)(NODES - turn));
        daemon_end(daemons[(turn - 1) * 7 % NODES], SIGKILL);
    }
    member_free(member, false);
}

Test(tree, nodes_that_leave_one_by_one_fail_nobody)
{
    job_run_on(NODES, NODES, dwindle, NULL);
}

/* Node 4's daemon stops once it has reported its rank. Rank 20 is on that node too, and does not join. */
static void stall_parent(struct rank *rank)
{
    setting_put("FERRY_PEER_TIMEOUT", "10");
    ncclUniqueId id = id_share(rank);
    struct member *member = NULL;
    if (rank->index == NODES) {
        CHECK_EVENTUALLY(status_number("peer_dialled") > 0 && ranks_joining() == NODES - 1, SOON);
        pid_t daemon = ferryctl_daemon_pid();
        daemon_stop(daemon);
        job_post(rank->job, 0);
        job_await(rank->job, 1, NODES - 1);
        CHECK(!kill(daemon, SIGCONT));
        return;
    }
    if (rank->index == LAST)
        job_await(rank->job, 0, 1);
    CHECK_OK(join_try(&id, rank->index, NODES, &member));
    job_post(rank->job, 1);
    exchange_check(member, rank->index, NODES, 0);
    member_free(member, false);
}

Test(tree, the_root_sends_the_rank_table_if_a_parent_does_not)
{
    int node_of[NODES + 1] = {[NODES] = 4};
    for (int index = 0; index < NODES; index++)
        node_of[index] = index;
    job_finish(
        job_start(&(struct job_options){.ranks = NODES + 1, .body = stall_parent, .node_of = node_of}));
}
