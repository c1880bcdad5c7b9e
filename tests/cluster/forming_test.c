/* Joining and exchanging over several nodes, and the ways in which a join fails. */
#include "tests/cluster/nodes.h"

TestSuite(forming, .timeout = TEST_SECONDS);

/* Nodes of unequal size, with ranks dealt to them in no order. */
static const int scattered[] = {2, 0, 2, 1, 0, 2};

static void places_check(struct rank *rank, const struct member *member)
{
    static const int numbers[] = {0, 1, 0, 2, 1, 0}, local_ranks[] = {0, 0, 1, 0, 1, 2};
    CHECK_EQ(member_nodes(member), 3);
    for (int peer = 0; peer < rank->count; peer++) {
        char host[16];
        snprintf(host, sizeof(host), "node%d", scattered[peer]);
        CHECK_EQ(member_peer(member, peer)->node, numbers[peer]);
        CHECK_EQ(member_peer(member, peer)->local_rank, local_ranks[peer]);
        CHECK_EQ(member_peer(member, peer)->pid, job_pid(rank->job, peer));
        CHECK(strcmp(member_peer(member, peer)->host, host) == 0);
    }
}

/* The largest shares take several frames. */
static void descriptors_check(struct rank *rank, struct member *member, bool locally)
{
    static uint8_t data[LIMIT_ALLGATHER_ITEM_BYTES];
    int fd = memfd_marked(4096, 100 + (uint64_t)rank->index);
    struct allgather_item own = {memset(data, rank->index, sizeof(data)), sizeof(data) - (size_t)rank->index,
                                 &fd, 1};
    struct allgather *all = NULL;
    CHECK_OK((locally ? member_allgather_local : member_allgather)(member, &own, &all));
    for (int peer = 0; peer < rank->count; peer++) {
        bool near = scattered[peer] == scattered[rank->index];
        if (locally && !near)
            continue;
        const struct allgather_item *share =
            allgather_item(all, locally ? member_peer(member, peer)->local_rank : peer);
        CHECK_EQ(share->size, sizeof(data) - (size_t)peer);
        CHECK(memcmp(share->data, memset(data, peer, sizeof(data)), share->size) == 0);
        CHECK_EQ(share->fd_count, near);
        CHECK(!near || memfd_mark(share->fds[0]) == 100 + (uint64_t)peer);
    }
    allgather_free(all);
    close(fd);
}

static void scatter(struct rank *rank)
{
    setting_put("NCCL_SOCKET_FAMILY", rank->argument);
    struct member *member = join_all(rank);
    places_check(rank, member);
    for (int round = 0; round < 20; round++) {
        exchange_check(member, rank->index, rank->count, round);
        descriptors_check(rank, member, round % 2);
    }
    json_t *status = ferryctl_json("status");
    CHECK_CONTAINS(json_member_string(status, "listening"), rank->argument ? "::1 port" : "127.0.0.1 port");
    json_decref(status);
    member_free(member, false);
    CHECK_EVENTUALLY(status_number("peer_connections") == 0, SOON);
}

Test(forming, scattered_ranks_exchange_over_ipv4)
{
    job_finish(job_start(&(struct job_options){.ranks = 6, .body = scatter, .node_of = scattered}));
}

Test(forming, scattered_ranks_exchange_over_ipv6)
{
    ipv6_require();
    job_finish(job_start(
        &(struct job_options){.ranks = 6, .body = scatter, .argument = "AF_INET6", .node_of = scattered}));
}

static void crowd(struct rank *rank)
{
    struct member *member = join_all(rank);
    CHECK_EQ(member_nodes(member), rank->count);
    for (int round = 0; round < 3; round++)
        exchange_check(member, rank->index, rank->count, round);
    if (rank->index == rank->count - 1) {
        /* One arrival and three shares; the shares twice if its parent called while this node did. */
        long long messages = status_number("peer_messages");
        CHECKF(messages >= 4 && messages <= 7, "%lld messages", messages);
        member_free(member, true);
        return;
    }
    CHECK_EQ(remote_await(member, rank->count - 1), REMOTE_ABORTED);
    member_free(member, false);
}

Test(forming, eighty_nodes_meet_in_a_tree_of_four_levels)
{
    job_run_on(80, 80, crowd, NULL);
}

static void alone(struct rank *rank)
{
    struct member *member = join_all(rank), *child = NULL;
    ncclUniqueId id;
    member_child_id(member, 0, 0, 0, &id);
    CHECK_OK(join_try(&id, rank->index, rank->count, &child));
    exchange_check(child, rank->index, rank->count, 0);
    CHECK_EQ(member_nodes(child), 1);
    CHECK_EQ(status_number("peer_dialled") + status_number("peer_admitted"), 0);
    member_free(child, false);
    member_free(member, false);
}

Test(forming, one_node_opens_no_connection)
{
    job_run(3, alone, NULL);
}

/* Rank 0 only makes the id, and its daemon is gone before the others exchange. */
static void launcher(struct rank *rank)
{
    ncclUniqueId id = id_share(rank);
    struct member *member = NULL;
    if (rank->index)
        CHECK_OK(join_try(&id, rank->index - 1, 2, &member));
    rank_barrier(rank);
    CHECK_FAILS(join_try(&id, 0, 2, NULL), ncclInvalidUsage, "already formed");
    rank_barrier(rank);
    if (!rank->index)
        daemon_end(ferryctl_daemon_pid(), SIGKILL);
    rank_barrier(rank);
    if (rank->index) {
        exchange_check(member, rank->index - 1, 2, 0);
        CHECK_EQ(error_word(member), 0);
    }
    member_free(member, false);
}

Test(forming, the_root_needs_no_rank)
{
    job_run_on(3, 3, launcher, NULL);
}

static void latecomer(struct rank *rank)
{
    ncclUniqueId id = id_share(rank);
    struct member *member = NULL;
    if (rank->index < 2)
        CHECK_OK(join_try(&id, rank->index, 2, &member));
    rank_barrier(rank);
    if (rank->index == 2)
        CHECK_FAILS(join_try(&id, 1, 2, NULL), ncclInvalidUsage, "already formed");
    rank_barrier(rank);
    member_free(member, false);
}

Test(forming, a_spent_id_admits_no_other_node)
{
    job_run_on(3, 3, latecomer, NULL);
}

static void disagree(struct rank *rank)
{
    ncclUniqueId twice = id_share(rank), sizes = id_share(rank);
    if (rank->index < 2) {
        CHECK_FAILS(join_try(&twice, 0, 3, NULL), ncclInvalidUsage, "rank 0 was taken twice");
        CHECK_CONTAINS(ncclGetLastError(NULL), "on host node1");
        CHECK_FAILS(join_try(&sizes, rank->index, 3 + rank->index, NULL), ncclInvalidUsage, "on nranks");
    }
    rank_barrier(rank);
    if (rank->index == 2) {
        CHECK_FAILS(join_try(&twice, 2, 3, NULL), ncclInvalidUsage, "rank 0 was taken twice");
        CHECK_FAILS(join_try(&sizes, 2, 3, NULL), ncclInvalidUsage, "on nranks");
    }
    rank_barrier(rank);
}

Test(forming, a_bad_join_fails_every_node_however_late)
{
    job_run_on(3, 3, disagree, NULL);
}

struct mishap {
    int victim;
    bool of_daemon;
    const char *told[3];
};

/* Ranks 0 to 2 wait on their own nodes for rank 3, which is on the root's and does the damage. */
static void interrupt(struct rank *rank)
{
    const struct mishap *mishap = rank->argument;
    setting_put("FERRY_PEER_TIMEOUT", "2");
    ncclUniqueId id = id_share(rank), unused;
    CHECK_OK(unique_id_make(&unused));
    const pid_t *daemons = daemons_share(rank);
    if (rank->index < 3) {
        CHECK_FAILS(join_try(&id, rank->index, 4, NULL), ncclRemoteError, mishap->told[rank->index]);
        job_post(rank->job, 0);
        return;
    }
    CHECK_EVENTUALLY(ranks_joining() == 3, SOON);
    if (mishap->of_daemon) {
        daemon_lock_out(daemons[mishap->victim], mishap->victim);
        job_await(rank->job, 0, 3);
    } else {
        job_kill(rank->job, mishap->victim);
    }
}

static void mishap_run(struct mishap mishap)
{
    job_finish(job_start(&(struct job_options){
        .ranks = 4, .body = interrupt, .argument = &mishap, .node_of = (const int[]){0, 1, 2, 0}}));
}

Test(forming, a_rank_that_dies_fails_the_join_everywhere)
{
    mishap_run(
        (struct mishap){1, false, {"rank 1 (host node1, pid ", "", "died before all ranks had joined"}});
}

Test(forming, a_lost_daemon_fails_the_join_everywhere)
{
    mishap_run(
        (struct mishap){1, true, {"rank 1 (host node1, pid ", "this node's daemon", "lost its daemon"}});
}

Test(forming, a_lost_root_fails_the_join_everywhere)
{
    mishap_run((struct mishap){0, true, {"this node's daemon", "root daemon at 127.0.0.1 port", "was lost"}});
}

/* Even ranks are on nodes 0 to 2, and odd ranks only on nodes 1 and 2. Their leaders come late. */
static void split(struct rank *rank)
{
    static const int colours[] = {0, 1, 0, 1, 0};
    setting_put("FERRY_CONNECT_TIMEOUT", "0.5");
    struct member *parent = join_all(rank), *child = NULL, *grandchild = NULL;
    int colour = colours[rank->index], own = rank->index / 2, size = 3 - colour;
    ncclUniqueId id;
    member_child_id(parent, 0, colour, colour, &id);
    if (own == 0)
        clock_sleep(1.5);
    CHECK_OK(join_try(&id, own, size, &child));
    member_free(parent, false);
    CHECK_EQ(member_nodes(child), size);
    exchange_check(child, own, size, colour);
    member_child_id(child, 0, 0, size - 1, &id);
    CHECK_OK(join_try(&id, size - 1 - own, size, &grandchild));
    exchange_check(grandchild, size - 1 - own, size, 2);
    member_free(child, false);
    member_free(grandchild, false);
}

Test(forming, children_meet_at_their_leaders_node)
{
    job_finish(
        job_start(&(struct job_options){.ranks = 5, .body = split, .node_of = (const int[]){0, 1, 1, 2, 2}}));
}
