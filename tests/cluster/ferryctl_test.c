/* `ferryctl comms` on one node of a job that has several. */
#include "tests/cluster/nodes.h"

TestSuite(ferryctl, .timeout = TEST_SECONDS);

static const json_t *row_of(const json_t *comms, size_t comm, int rank)
{
    const json_t *row = json_array_get(json_object_get(json_array_get(comms, comm), "ranks"), (size_t)rank);
    CHECK_EQ(json_member_integer(row, "rank"), rank);
    return row;
}

static void row_check(struct rank *rank, const json_t *row, int nodes, const char *state)
{
    int shown = (int)json_member_integer(row, "rank");
    char host[16];
    snprintf(host, sizeof(host), "node%d", shown * nodes / rank->count);
    CHECK_CONTAINS(json_member_string(row, "host"), host);
    CHECK_EQ(json_member_integer(row, "pid"), job_pid(rank->job, shown));
    CHECK_CONTAINS(json_member_string(row, "state"), state);
}

/* Rank 0 is stopped, and rank 1 has aborted. Rank 2 waits for a neighbour, and rank 3 for another node. */
static void progress(struct rank *rank)
{
    struct member *member = join_all(rank);
    struct status_page *page = member_status(member);
    page->enqueued = 10 + (uint64_t)rank->index;
    page->completed = (uint64_t)rank->index;
    page->waiting.kind = OPERATION_ALL_REDUCE;
    page->waiting_for = rank->index == 2 ? 1 : RANK_OF_JOB | 0;
    rank_barrier(rank);
    if (rank->index == 1) {
        member_free(member, true);
        member = NULL;
    } else if (rank->index == 5) {
        job_stop(rank->job, 0);
        remote_await(member, 1);
        json_t *comms = ferryctl_json("comms");
        CHECK_EQ(json_array_size(comms), 1);
        CHECK_EQ(json_member_integer(json_array_get(comms, 0), "nranks"), 6);
        for (int peer = 0; peer < 6; peer++) {
            const json_t *row = row_of(comms, 0, peer);
            row_check(rank, row, 3, peer == 1 ? "aborted" : "active");
            if (peer == 1)
                continue;
            CHECK_EQ(json_member_integer(row, "enqueued"), 10 + peer);
            CHECK_EQ(json_member_integer(row, "completed"), peer);
            CHECK_EQ(json_member_integer(row, "waiting_for"), peer == 2 ? 3 : 0);
        }
        json_decref(comms);
        struct command table = ferryctl("comms");
        CHECK_CONTAINS(table.out, "6 ranks");
        CHECK_CONTAINS(table.out, "node1");
        command_free(&table);
        job_continue(rank->job, 0);
    }
    rank_barrier(rank);
    member_free(member, false);
}

Test(ferryctl, shows_every_nodes_ranks_also_when_one_is_stopped)
{
    job_run_on(3, 6, progress, NULL);
}

/* The silent node is the top of the tree. Were each communicator to wait for it, ferryctl would outlast its
 * minute. */
static void silent(struct rank *rank)
{
    enum { COMMS = 32 };
    struct member *members[COMMS];
    setting_put("FERRY_PEER_TIMEOUT", "100");
    for (int comm = 0; comm < COMMS; comm++)
        member_status(members[comm] = join_all(rank))->enqueued = (uint64_t)comm;
    const pid_t *daemons = daemons_share(rank);
    if (rank->index == 2) {
        daemon_stop(daemons[0]);
        json_t *comms = ferryctl_json("comms");
        CHECK(!kill(daemons[0], SIGCONT));
        CHECK_EQ(json_array_size(comms), COMMS);
        for (size_t comm = 0; comm < COMMS; comm++) {
            row_check(rank, row_of(comms, comm, 0), 3, "silent");
            CHECK(json_is_null(json_object_get(row_of(comms, comm, 0), "enqueued")));
            CHECK_CONTAINS(
                json_member_string(json_object_get(json_array_get(comms, comm), "diagnosis"), "sentence"),
                "the daemon of node node0 does not answer, and 1 rank cannot be seen");
            row_check(rank, row_of(comms, comm, 1), 3, "active");
            CHECK_EQ(json_member_integer(row_of(comms, comm, 1), "enqueued"), comm);
        }
        json_decref(comms);
    }
    rank_barrier(rank);
    for (int comm = 0; comm < COMMS; comm++) {
        exchange_check(members[comm], rank->index, 3, comm);
        member_free(members[comm], false);
    }
}

Test(ferryctl, waits_once_for_a_silent_node)
{
    job_run_on(3, 3, silent, NULL);
}

static bool state_is(int rank, const char *state)
{
    json_t *comms = ferryctl_json("comms");
    bool is =
        json_array_size(comms) && strcmp(json_member_string(row_of(comms, 0, rank), "state"), state) == 0;
    json_decref(comms);
    return is;
}

static void missing(struct rank *rank)
{
    struct member *member = NULL;
    ncclUniqueId unused, id = id_share(rank);
    CHECK_OK(unique_id_make(&unused));
    if (rank->index % 2) {
        CHECK_EVENTUALLY(state_is(2, "joining") && state_is(0, "joining") && state_is(3, "absent"), SOON);
        job_post(rank->job, 0);
        job_await(rank->job, 0, 2);
    }
    CHECK_OK(join_try(&id, rank->index, 4, &member));
    member_free(member, false);
}

Test(ferryctl, every_node_knows_who_has_yet_to_join)
{
    job_run_on(2, 4, missing, NULL);
}
