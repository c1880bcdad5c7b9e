/* Where daemons listen, and what happens when a root cannot be reached. */
#include "tests/cluster/nodes.h"

TestSuite(settings, .timeout = TEST_SECONDS);

static void filter(struct rank *rank)
{
    static const char *const hits[] = {"lo", "=lo", "no-such,=x,lo:1234", "=no-such,lo"};
    static const char *const misses[] = {"no-such", "=l", "lo0"};
    (void)rank;
    ncclUniqueId id;
    for (size_t i = 0; i < sizeof(misses) / sizeof(*misses); i++) {
        setting_put("NCCL_SOCKET_IFNAME", misses[i]);
        CHECK_FAILS(unique_id_make(&id), ncclInvalidUsage, misses[i]);
        CHECK_CONTAINS(ncclGetLastError(NULL), "lo (IPv4)");
    }
    json_t *status = ferryctl_json("status");
    CHECK(json_is_null(json_object_get(status, "listening")));
    json_decref(status);
    for (size_t i = 0; i < sizeof(hits) / sizeof(*hits); i++) {
        setting_put("NCCL_SOCKET_IFNAME", hits[i]);
        CHECK_OK(unique_id_make(&id));
        CHECK(daemon_port() > 0);
    }
}

Test(settings, interfaces_are_chosen_by_prefix_or_name)
{
    job_run(1, filter, NULL);
}

static void miss_elsewhere(struct rank *rank)
{
    ncclUniqueId id = id_share(rank);
    if (rank->index)
        setting_put("NCCL_SOCKET_IFNAME", "no-such");
    CHECK_FAILS(join_try(&id, rank->index, 2, NULL), rank->index ? ncclInvalidUsage : ncclRemoteError,
                "no network interface of host node1 matches NCCL_SOCKET_IFNAME=no-such");
    rank_barrier(rank);
}

Test(settings, a_filter_that_matches_nothing_fails_every_node)
{
    job_run_on(2, 2, miss_elsewhere, NULL);
}

static void range_put(int first, int last)
{
    char range[16];
    snprintf(range, sizeof(range), "%d-%d", first, last);
    setting_put("FERRY_PORT_RANGE", range);
}

static void share_range(struct rank *rank)
{
    int first = *(const int *)rank->argument, *ports = job_shared(rank->job);
    range_put(first, first + 50);
    struct member *member = join_all(rank);
    ports[rank->index] = daemon_port();
    CHECK(ports[rank->index] >= first && ports[rank->index] <= first + 50);
    exchange_check(member, rank->index, 2, 0);
    CHECK(ports[0] != ports[1]);
    member_free(member, false);
}

Test(settings, private_daemons_share_a_port_range)
{
    job_run_on(2, 2, share_range, &(int){20000 + getpid() % 8000});
}

/* Node 0 is allowed only the port that node 1 has. */
static void full_range(struct rank *rank)
{
    ncclUniqueId id;
    int port = 0;
    if (rank->index) {
        CHECK_OK(unique_id_make(&id));
        port = daemon_port();
    }
    rank_broadcast(rank, 1, &port, sizeof(port));
    if (!rank->index) {
        range_put(port, port);
        member_free(join_alone(NULL), false);
    }
    ncclUniqueId mute = id_share(rank);
    rank_broadcast(rank, 1, &id, sizeof(id));
    if (rank->index)
        CHECK_FAILS(join_try(&mute, 1, 2, NULL), ncclInvalidUsage, "could not listen");
    else
        CHECK_FAILS(join_try(&id, 0, 2, NULL), ncclSystemError, "(FERRY_PORT_RANGE): Address already in use");
    rank_barrier(rank);
}

Test(settings, a_full_port_range_fails_only_jobs_that_cross_nodes)
{
    job_run_on(2, 2, full_range, NULL);
}

static void ignore_range(struct rank *rank)
{
    range_put(20000, 20050);
    member_free(join_alone(NULL), false);
    CHECK_EQ(daemon_port(), *(const int *)rank->argument);
}

Test(settings, the_system_daemon_listens_at_its_one_port)
{
    int port;
    char option[32];
    int reserved = port_reserve(&port);
    snprintf(option, sizeof(option), "--port=%d", port);
    struct path program = build_path("bin/ferryd");
    struct command command = command_run(
        (const char *const[]){program.text, "--detach", "--system", option, "--folder", sandbox_dir(), NULL});
    CHECKF(command.status == 0, "ferryd failed: %s", command.err);
    command_free(&command);
    job_run(1, ignore_range, &port);
    close(reserved);
}

/* The root's port is reserved first, so that nothing else answers there once its daemon has ended. */
static void unreachable(struct rank *rank)
{
    int port = *(const int *)rank->argument;
    setting_put("FERRY_CONNECT_TIMEOUT", "0.7");
    if (!rank->index)
        range_put(port, port);
    ncclUniqueId id = id_share(rank);
    if (!rank->index) {
        daemon_end(ferryctl_daemon_pid(), SIGKILL);
        job_post(rank->job, 0);
        return;
    }
    job_await(rank->job, 0, 1);
    char where[64];
    snprintf(where, sizeof(where), "127.0.0.1 port %d within 0.7 s (FERRY_CONNECT_TIMEOUT)", port);
    double start = clock_now();
    CHECK_FAILS(join_try(&id, 1, 2, NULL), ncclSystemError, where);
    CHECK(clock_now() - start > 0.6);
}

Test(settings, an_unreachable_root_is_named_after_the_timeout)
{
    int port, reserved = port_reserve(&port);
    job_run_on(2, 2, unreachable, &port);
    close(reserved);
}

static void restart_root(struct rank *rank)
{
    struct member *member = NULL;
    if (!rank->index)
        range_put(*(const int *)rank->argument, *(const int *)rank->argument);
    ncclUniqueId id = id_share(rank);
    if (!rank->index)
        daemon_end(ferryctl_daemon_pid(), SIGKILL);
    rank_barrier(rank);
    if (!rank->index) {
        setting_put("FERRY_PORT_RANGE", NULL);
        clock_sleep(0.2);
    }
    CHECK_OK(join_try(&id, rank->index, 2, &member));
    exchange_check(member, rank->index, 2, 0);
    member_free(member, false);
}

Test(settings, an_unused_id_outlives_its_daemon)
{
    int port, reserved = port_reserve(&port);
    job_run_on(2, 2, restart_root, &port);
    close(reserved);
}
