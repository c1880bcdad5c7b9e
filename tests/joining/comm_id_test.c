/* NCCL_COMM_ID: ranks that meet at an address which all were told. */
#include "tests/joining/joining.h"

#include "tests/support/system_daemon.h"

#include <netinet/in.h>
#include <sched.h>

TestSuite(comm_id, .init = host_choose, .timeout = TEST_SECONDS);

static int address_put(const char *host)
{
    char address[64];
    int port = port_pick();
    snprintf(address, sizeof address, "%s:%d", host, port);
    setenv("NCCL_COMM_ID", address, 1);
    return port;
}

static ncclResult_t init_own(ncclComm_t *comm, int ranks, int rank)
{
    ncclUniqueId id;
    CHECK_NCCL(ncclGetUniqueId(&id));
    return ncclCommInitRank(comm, ranks, id, rank);
}

/* Rank 0 comes last, then first, and then all as fast as they can. Odd rounds pass rank 0's id round. */
static void meet(struct rank *rank)
{
    enum { ROUNDS = 8 };
    ncclComm_t comms[ROUNDS], child;
    stderr_capture();
    for (int round = 0; round < ROUNDS; round++) {
        if (round < 2 && (rank->index == 0) == (round == 0))
            clock_sleep(0.3);
        if (round % 2)
            CHECK_NCCL(ncclCommInitRank(&comms[round], rank->count, id_from(rank, 0), rank->index));
        else
            CHECK_NCCL(init_own(&comms[round], rank->count, rank->index));
    }
    CHECK(rank->index || port_is_free(*(const int *)rank->argument));
    CHECK_EQ(stderr_count("FERRY_COMM_SECRET is not"), rank->index == 0 && !getenv("FERRY_COMM_SECRET"));
    CHECK_NCCL(ncclCommSplit(comms[0], rank->index % 2, 0, &child, NULL));
    comm_finish(child);
    for (int round = 0; round < ROUNDS; round++)
        comm_finish(comms[round]);
}

Test(comm_id, on_one_node)
{
    job_run(4, meet, &(int){address_put("127.0.0.1")});
}

Test(comm_id, across_nodes_by_name_with_a_secret)
{
    setenv("FERRY_COMM_SECRET", "known to all four", 1);
    job_run_on(2, 4, meet, &(int){address_put("localhost")});
}

Test(comm_id, over_ipv6)
{
    struct sockaddr_in6 name = {.sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    int fd = socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&name, sizeof name) != 0)
        cr_skip_test("the loopback interface has no IPv6 address");
    job_run_on(2, 4, meet, &(int){address_put("[::1]")});
}

Test(comm_id, under_system_daemons)
{
    sandbox_open();
    for (int node = 0; node < 2; node++)
        system_daemon_run("bin/ferryd", node, port_pick());
    job_run_on(2, 4, meet, &(int){address_put("127.0.0.1")});
}

static void subnet_check(struct rank *rank)
{
    ncclComm_t comm, child;
    stderr_capture();
    unsetenv("NCCL_SOCKET_IFNAME");
    CHECK_NCCL(init_own(&comm, 2, rank->index));
    CHECK_NCCL(ncclCommSplit(comm, 0, 0, &child, NULL));
    json_t *status = ferryctl_json("status");
    const char *listening = json_member_string(status, "listening");
    CHECKF(strstr(listening, rank->argument) == listening, "the first address is not that one: %s",
           listening);
    CHECK(!strstr(listening + 1, rank->argument));
    json_decref(status);
    comm_finish(child);
    comm_finish(comm);
}

Test(comm_id, chooses_the_interface_on_its_subnet)
{
    static const char *const hosts[] = {"192.0.2.1", "198.51.100.1", "127.0.0.1"};
    static const char script[] = "ip link add one type veth peer name two && ip link set lo up && "
                                 "ip address add 192.0.2.1/24 dev one && ip link set one up && "
                                 "ip address add 198.51.100.1/24 dev two && ip link set two up && "
                                 "until [ $(ip link | grep -c 'state UP') = 2 ]; do sleep 0.05; done";
    if (unshare(CLONE_NEWNET) != 0)
        cr_skip_test("making a network namespace takes root");
    struct command command = command_run((const char *const[]){"sh", "-c", script, NULL});
    if (command.status != 0)
        cr_skip_test("making a veth pair takes iproute2");
    command_free(&command);
    for (size_t at = 0; at < sizeof hosts / sizeof *hosts; at++) {
        address_put(hosts[at]);
        job_run_on(2, 2, subnet_check, hosts[at]);
        for (int node = 0; node < 2; node++) {
            node_enter(node);
            CHECK_EVENTUALLY(!daemon_listens(), SOON);
        }
    }
}

static void two_jobs(struct rank *rank)
{
    char address[32];
    ncclComm_t comm;
    int value = rank->index;
    snprintf(address, sizeof address, "127.0.0.1:%d", ((const int *)rank->argument)[rank->index % 2]);
    setenv("NCCL_COMM_ID", address, 1);
    CHECK_NCCL(init_own(&comm, 2, rank->index / 2));
    CHECK_NCCL(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, comm, NULL));
    CHECK_EQ(value, rank->index % 2 ? 4 : 2);
    comm_finish(comm);
}

Test(comm_id, two_jobs_share_a_daemon)
{
    setenv("FERRY_COMM_SECRET", "the same in both", 1);
    job_run(4, two_jobs, (int[]){port_pick(), port_pick()});
}

struct outsider {
    const char *name, *own, *theirs; /* a variable, or NULL for another user */
    const char *told;
};

/* Ranks 0 and 1 are a job. Ranks 2 and 3, one on each node, come to its address in rank 1's place. */
static void intrude(struct rank *rank)
{
    const struct outsider *outsider = rank->argument;
    const char *value = rank->index < 2 ? outsider->own : outsider->theirs;
    ncclComm_t comm;
    stderr_capture();
    if (value)
        setenv(outsider->name, value, 1);
    if (rank->index < 2) {
        job_await(rank->job, 0, rank->index ? 2 : 0);
        CHECK_NCCL(init_own(&comm, 2, rank->index));
        comm_finish(comm);
        return;
    }
    if (!outsider->name)
        user_become(54321);
    CHECK_REFUSED(init_own(&comm, 2, 1), ncclInvalidUsage, outsider->told);
    CHECK_REFUSED(init_own(&comm, 2, 0), ncclSystemError, "Address already in use");
    job_post(rank->job, 0);
}

static void intrusion_run(struct outsider outsider)
{
    address_put("127.0.0.1");
    job_finish(job_start(&(struct job_options){
        .ranks = 4, .body = intrude, .argument = &outsider, .node_of = (const int[]){0, 1, 0, 1}}));
}

Test(comm_id, a_wrong_secret_is_refused_and_harms_nobody)
{
    intrusion_run((struct outsider){"FERRY_COMM_SECRET", "one", "another", "the same FERRY_COMM_SECRET"});
}

Test(comm_id, so_is_a_missing_secret)
{
    intrusion_run((struct outsider){"FERRY_COMM_SECRET", "one", NULL, "has FERRY_COMM_SECRET set"});
}

Test(comm_id, so_is_another_slurm_job)
{
    intrusion_run((struct outsider){"SLURM_JOB_ID", "1", "2", "another Slurm job"});
}

Test(comm_id, so_is_another_user)
{
    sandbox_open();
    for (int node = 0; node < 2; node++)
        system_daemon_run("bin/ferryd", node, port_pick());
    intrusion_run((struct outsider){.told = "another user"});
}

static void mistakes(struct rank *rank)
{
    static const char *const bad[] = {"127.0.0.1", "127.0.0.1:", ":1234",     "127.0.0.1:0",
                                      "::1:1234",  "[::1]",      "[::1:1234", "127.0.0.1:65536"};
    ncclUniqueId id;
    ncclComm_t comm, all[2];
    (void)rank;
    setenv("FERRY_CONNECT_TIMEOUT", "0.3", 1);
    for (size_t at = 0; at < sizeof bad / sizeof *bad; at++) {
        setenv("NCCL_COMM_ID", bad[at], 1);
        CHECK_REFUSED(ncclGetUniqueId(&id), ncclInvalidArgument, "expected IPV4:PORT");
    }
    CHECK_NCCL(ncclCommInitAll(all, 2, NULL));
    CHECK_NCCL(ncclCommDestroy(all[0]));
    CHECK_NCCL(ncclCommDestroy(all[1]));
    address_put("127.0.0.1");
    CHECK_NCCL(init_own(&comm, 1, 0));
    comm_finish(comm);
    CHECK_REFUSED(init_own(&comm, 2, 1), ncclSystemError, "rank 0 did not answer at 127.0.0.1:");
}

Test(comm_id, bad_addresses_and_an_absent_rank_0_are_named)
{
    job_run(1, mistakes, NULL);
}
