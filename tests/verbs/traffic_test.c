/* Traffic on real RDMA NICs: which carries it, with what resources, and in which class. */
#include <linux/if_packet.h>
#include <net/ethernet.h>
#include <net/if.h>
#include <netinet/ip.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/support/clock.h"
#include "tests/verbs/fabric.h"

TestSuite(traffic, .timeout = TEST_SECONDS, .init = fabric_require);

static void carriers_check(struct rank *rank)
{
    struct context context = context_open(rank);
    context_reduce(&context);
    case_check(&context, &(struct test_case){ALL_TO_ALL, ncclUint8, .count = 70001, .alignment = RAGGED});
    struct nic_name nic = queues_check("verbs");
    json_t *row = nic_row(nic.text);
    CHECK_CONTAINS(json_member_string(row, "transport"), "verbs");
    CHECK_CONTAINS(json_member_string(row, "state"), "up");
    CHECK(json_member_integer(row, "put_bytes") >= 2 * 70001LL);
    if (machine_count() > 1) {
        static const char *const addresses[] = {"10.0.1.1", "10.0.1.11", "10.0.1.2", "10.0.1.12"};
        CHECK_CONTAINS(nic.text, rank->index % 2 ? "rxe1:1" : "rxe0:1");
        CHECK_CONTAINS(json_member_string(row, "provider"), "rxe");
        CHECK(strcmp(json_member_string(row, "address"), addresses[rank->index]) == 0);
    }
    json_decref(row);
    context_close(&context);
}

Test(traffic, each_rank_sends_on_its_own_nic)
{
    nodes_run(4, carriers_check, NULL);
}

static void stripes_check(struct rank *rank)
{
    struct context context = context_open(rank);
    case_check(&context, &(struct test_case){ALL_TO_ALL, ncclUint8, .count = 1 << 20});
    for (int nic = 0; nic < 2; nic++) {
        json_t *row = nic_row(nic ? "rxe1:1" : "rxe0:1");
        CHECK(json_member_integer(row, "put_bytes") > 0);
        json_decref(row);
    }
    context_close(&context);
}

Test(traffic, a_lone_rank_stripes_over_both_nics)
{
    SKIP_UNLESS_IN_GUESTS();
    nodes_run(2, stripes_check, NULL);
}

static void resources_check(struct rank *rank)
{
    struct context job = context_open(rank);
    context_reduce(&job);
    CHECK_EQ(resources_count("qp"), 3);
    CHECK_EQ(resources_count("cq"), 1);
    int nics = resources_count("pd"); /* its own, and any backup */
    CHECK(nics == 2 || (nics == 1 && machine_count() == 1));
    struct context split = context_split(&job, 0, -rank->index);
    context_reduce(&split);
    CHECK_EQ(resources_count("pd"), nics);
    struct context other = context_open(rank);
    CHECK_EQ(resources_count("pd"), 2 * nics);
    rank_barrier(rank);
    context_close(&other);
    context_close(&split);
    context_close(&job);
    /* The kernel keeps a domain until all that is in it has gone. */
    CHECK_EVENTUALLY(resources_count("pd") == 0, 30);
    CHECK_EQ(resources_count("cq"), 0);
}

Test(traffic, a_job_and_its_splits_share_a_domain_and_leave_nothing)
{
    setenv("NCCL_IB_QPS_PER_CONNECTION", "3", 1);
    setenv("FERRY_IB_FLUSH_HOST", "1", 1);
    setenv("FERRY_NICS_PER_RANK", "1", 1);
    nodes_run(2, resources_check, NULL);
}

static int tap_open(const char *interface)
{
    int tap = socket(AF_PACKET, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    struct sockaddr_ll place = {.sll_family = AF_PACKET,
                                .sll_protocol = htons(ETH_P_IP),
                                .sll_ifindex = (int)if_nametoindex(interface)};
    CHECK(tap >= 0 && place.sll_ifindex && !bind(tap, (struct sockaddr *)&place, sizeof place));
    return tap;
}

/* RoCE v2 is all the UDP that a guest has. The low bits of a class tell of congestion. */
static void tap_check(int tap, int class)
{
    int packets = 0;
    for (struct iphdr header; recv(tap, &header, sizeof header, 0) == sizeof header;) {
        if (header.protocol == IPPROTO_UDP)
            CHECK_EQ(IPTOS_DSCP(header.tos), class);
        packets += header.protocol == IPPROTO_UDP;
    }
    CHECK(packets > 0);
    close(tap);
}

static void class_check(struct rank *rank)
{
    int tap = tap_open("eth2");
    ncclComm_t comm;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.trafficClass = 104;
    CHECK_NCCL(ncclCommInitRankConfig(&comm, rank->count, context_share_id(rank), rank->index, &config));
    struct context context = context_adopt(rank, comm);
    context_reduce(&context);
    CHECK_CONTAINS(queues_check("verbs").text, "rxe1:1");
    tap_check(tap, *(const int *)rank->argument);
    context_close(&context);
}

/* The second job meets the daemons that the first one started, with other settings. */
Test(traffic, packets_take_the_jobs_nic_and_class)
{
    SKIP_UNLESS_IN_GUESTS();
    setenv("NCCL_IB_HCA", "^=rxe0", 1);
    nodes_run(2, class_check, &(int){104});
    setenv("NCCL_IB_HCA", "mlx5,rxe1:1", 1);
    setenv("NCCL_IB_TC", "160", 1);
    nodes_run(2, class_check, &(int){160});
}
