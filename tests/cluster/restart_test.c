/* Daemons that are restarted under a communicator of several nodes. */
#include "tests/cluster/nodes.h"
#include "tests/support/brief.h"
#include "tests/support/random.h"

#include <netinet/in.h>

TestSuite(restart, .timeout = TEST_SECONDS);

enum { NODES = 11, RANKS = NODES + 2 };
enum { EVENT_DONE, EVENT_KILLED };

/* Each kill comes at any point of an all-gather, or between two. The last is of all daemons at once. */
static void daemons_kill(struct rank *rank, int kills)
{
    struct random random = random_open(0);
    pid_t daemons[NODES];
    for (int kill_count = 0; kill_count < kills; kill_count++) {
        int first = kill_count == kills - 1 ? 0 : (int)random_below(&random, kill_count % 2 ? NODES : 3);
        int end = kill_count == kills - 1 ? NODES : first + 1;
        for (int node = first; node < end; node++) {
            node_enter(node);
            daemons[node] = ferryctl_daemon_await();
        }
        job_post(rank->job, EVENT_KILLED);
        clock_sleep((double)random_below(&random, 3000) / 1e6);
        for (int node = first; node < end; node++)
            CHECK(!kill(daemons[node], SIGKILL));
        job_await(rank->job, EVENT_DONE, (unsigned)(kill_count + 1) * RANKS);
        for (int node = first; node < end; node++)
            CHECK_EVENTUALLY(!process_alive(daemons[node]), SOON);
    }
    job_post(rank->job, EVENT_KILLED);
}

static void storm(struct rank *rank)
{
    int kills = 1 + rounds_of(20);
    struct member *member = NULL;
    ncclUniqueId id = id_share(rank);
    if (rank->index < RANKS)
        CHECK_OK(join_try(&id, rank->index, RANKS, &member));
    stderr_capture();
    rank_barrier(rank);
    if (rank->index == RANKS) {
        daemons_kill(rank, kills);
        return;
    }
    for (int round = 0; round < kills; round++) {
        job_await(rank->job, EVENT_KILLED, (unsigned)round + 1);
        for (int each = 0; each < 4; each++)
            exchange_check(member, rank->index, RANKS, 4 * round + each);
        job_post(rank->job, EVENT_DONE);
    }
    job_await(rank->job, EVENT_KILLED, (unsigned)kills + 1);
    if (rank->index != 4)
        CHECK_EQ(remote_await(member, 4), REMOTE_LEFT);
    CHECK_EQ(error_word(member), 0);
    member_free(member, false);
}

Test(restart, again_and_again_loses_no_allgather_and_no_departure)
{
    int node_of[RANKS + 1] = {[NODES] = 0, [NODES + 1] = 2};
    for (int index = 0; index < NODES; index++)
        node_of[index] = index;
    job_finish(job_start(&(struct job_options){.ranks = RANKS + 1, .body = storm, .node_of = node_of}));
}

/* The new daemon could not learn from node 0, which has gone with its daemon, that it left in good order. */
static void after_departure(struct rank *rank)
{
    setting_put("FERRY_PEER_TIMEOUT", "2");
    struct member *member = join_all(rank);
    const pid_t *daemons = daemons_share(rank);
    if (rank->index == 0) {
        member_free(member, false);
        return;
    }
    CHECK_EQ(remote_await(member, 0), REMOTE_LEFT);
    stderr_capture();
    CHECK_EVENTUALLY(!process_alive(job_pid(rank->job, 0)), SOON);
    daemon_end(daemons[0], SIGKILL);
    daemon_end(daemons[1], SIGKILL);
    clock_sleep(2.5);
    CHECK_EQ(error_word(member), 0);
    member_free(member, false);
}

Test(restart, keeps_what_is_known_of_departures)
{
    job_run_on(2, 2, after_departure, NULL);
}

static void leave_meanwhile(struct rank *rank)
{
    struct member *member = join_all(rank);
    const pid_t *daemons = daemons_share(rank);
    stderr_capture();
    if (rank->index == 1) {
        daemon_end(daemons[1], SIGKILL);
    } else {
        CHECK_EQ(remote_await(member, 1), REMOTE_LEFT);
        CHECK_EQ(error_word(member), 0);
    }
    member_free(member, false);
}

Test(restart, lets_a_rank_leave_and_exit_meanwhile)
{
    job_run_on(2, 2, leave_meanwhile, NULL);
}

/* Rank 2 dies while its node has no daemon, and after rank 1 has left, so that no rank there notices. */
static void die_unnoticed(struct rank *rank)
{
    struct member *member = join_all(rank);
    const pid_t *daemons = daemons_share(rank);
    exchange_check(member, rank->index, rank->count, 0);
    stderr_capture();
    rank_barrier(rank);
    if (rank->index == 1) {
        CHECK(!kill(job_pid(rank->job, 2), SIGSTOP));
        CHECK_EVENTUALLY(process_state(job_pid(rank->job, 2)) == 'T', SOON);
        daemon_end(daemons[1], SIGKILL);
        member_free(member, false);
        job_kill(rank->job, 2);
        job_await(rank->job, EVENT_DONE, 1);
    } else if (rank->index == 2) {
        job_await(rank->job, EVENT_DONE, 1);
    } else {
        CHECK_EQ(remote_await(member, 2), REMOTE_DIED);
        CHECK_EQ(error_word(member), 0);
        member_free(member, false);
        job_post(rank->job, EVENT_DONE);
    }
}

Test(restart, reports_a_rank_that_dies_before_it_is_back)
{
    job_finish(job_start(
        &(struct job_options){.ranks = 3, .body = die_unnoticed, .node_of = (const int[]){0, 1, 1}}));
}

/* The ranks and their daemon are killed together, as by a scheduler. */
static void evict(struct rank *rank)
{
    struct member *member = join_all(rank);
    const pid_t *daemons = daemons_share(rank);
    if (rank->index == 1) {
        daemon_lock_out(daemons[1], 1);
        job_kill(rank->job, 1);
    }
    double start = clock_now();
    CHECK_EQ(error_await(member), FAILURE_WORD(FAILURE_DAEMON_LOST, 1));
    CHECK(clock_now() - start < 10); /* not FERRY_PEER_TIMEOUT */
    CHECK_FAILS(exchange_try(member), ncclRemoteError, "lost its daemon");
    member_free(member, true);
}

Test(restart, is_told_from_an_eviction)
{
    job_run_on(3, 3, evict, NULL);
}

static void return_late(struct rank *rank)
{
    setting_put("FERRY_RESTART_TIMEOUT", "60");
    struct member *member = join_all(rank);
    const pid_t *daemons = daemons_share(rank);
    stderr_capture();
    if (rank->index == 1) {
        int lock = daemon_lock_out(daemons[1], 1);
        clock_sleep(4.5);
        CHECK(!close(lock));
    }
    exchange_check(member, rank->index, rank->count, 0);
    CHECK_EQ(error_word(member), 0);
    member_free(member, false);
}

Test(restart, may_take_as_long_as_the_setting_says)
{
    job_run_on(2, 2, return_late, NULL);
}

static void lose_port(struct rank *rank)
{
    setting_put("FERRY_PEER_TIMEOUT", "3");
    struct member *member = join_all(rank);
    int squatter = -1;
    exchange_check(member, rank->index, rank->count, 0);
    rank_barrier(rank);
    if (rank->index == 1) {
        struct sockaddr_in address = {AF_INET, htons((uint16_t)daemon_port()), {htonl(INADDR_LOOPBACK)}, {0}};
        int lock = daemon_lock_out(ferryctl_daemon_pid(), 1);
        squatter = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        CHECK(squatter >= 0 && !setsockopt(squatter, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
        CHECK_EVENTUALLY(!bind(squatter, (struct sockaddr *)&address, sizeof address), SOON);
        CHECK(!listen(squatter, 1));
        close(lock);
    }
    CHECK_EQ(error_await(member), FAILURE_WORD(FAILURE_DAEMON_LOST, 1));
    CHECK_FAILS(exchange_try(member), ncclRemoteError, rank->index ? "cannot listen at" : "lost its daemon");
    rank_barrier(rank);
    CHECK(squatter < 0 || !close(squatter));
    member_free(member, true);
}

Test(restart, fails_with_the_cause_if_the_port_is_taken)
{
    job_run_on(2, 2, lose_port, NULL);
}

/* Ranks 0 to 3 wait on three nodes for rank 4, which is on the root's. It kills the daemons in `argument`. */
static void join_meanwhile(struct rank *rank)
{
    struct member *member;
    ncclUniqueId id = id_share(rank), unused;
    CHECK_OK(unique_id_make(&unused));
    const pid_t *daemons = daemons_share(rank);
    if (rank->index == 4) {
        CHECK_EVENTUALLY(ranks_joining() == 4, SOON);
        for (int node = 0; node < 3; node++)
            if (*(const int *)rank->argument >> node & 1)
                daemon_end(daemons[node], SIGKILL);
        ferryctl_daemon_await();
        CHECK_EVENTUALLY(ranks_joining() == 4, SOON);
    }
    CHECK_OK(join_try(&id, rank->index, 5, &member));
    exchange_check(member, rank->index, 5, 0);
    member_free(member, false);
}

static void join_run(void (*body)(struct rank *rank), int victims)
{
    job_finish(job_start(&(struct job_options){
        .ranks = 5, .body = body, .argument = &victims, .node_of = (const int[]){0, 1, 2, 1, 0}}));
}

Test(restart, spares_a_join_that_waits)
{
    join_run(join_meanwhile, 1 << 1);
}

Test(restart, so_does_that_of_its_root)
{
    join_run(join_meanwhile, 1 << 0);
}

Test(restart, and_of_all_its_daemons)
{
    join_run(join_meanwhile, 7);
}

/* Node 1's daemon has reported its ranks, and is stopped before the table comes. Rank 3 is slow to return. */
static void join_ends_meanwhile(struct rank *rank)
{
    struct member *member;
    ncclUniqueId id = id_share(rank), unused;
    CHECK_OK(unique_id_make(&unused));
    const pid_t *daemons = daemons_share(rank);
    stderr_capture();
    if (rank->index == 4) {
        CHECK_EVENTUALLY(ranks_joining() == 4, SOON);
        daemon_stop(daemons[1]);
    }
    CHECK_OK(join_try(&id, rank->index, 5, &member));
    if (rank->index == 4) {
        CHECK(!kill(job_pid(rank->job, 3), SIGSTOP));
        if (*(const int *)rank->argument & 1)
            daemon_end(daemons[0], SIGKILL);
        daemon_end(daemons[1], SIGKILL);
        job_await(rank->job, EVENT_DONE, 3);
        CHECK(!kill(job_pid(rank->job, 3), SIGCONT));
    } else {
        job_post(rank->job, EVENT_DONE);
    }
    exchange_check(member, rank->index, 5, 0);
    member_free(member, false);
}

Test(restart, spares_a_join_that_has_just_ended)
{
    join_run(join_ends_meanwhile, 1 << 1);
}

Test(restart, even_with_that_of_its_root)
{
    join_run(join_ends_meanwhile, 1 << 0 | 1 << 1);
}
