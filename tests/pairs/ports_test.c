/* Ports' speeds, and ranks that use the ports of one card together. */
#include "tests/pairs/ends.h"

TestSuite(ports, .timeout = TEST_SECONDS);

static struct mock_nic nics[] = {
    {.name = "a0"}, {.name = "a1"}, {.name = "b0"}, {.name = "b1"}, {.name = "xdr", .speed_ex = 256}};

static void cards_add(void)
{
    nic_add(&nics[0], "0000:00/0000:00:01.0/0000:01:00.0");
    nic_add(&nics[1], "0000:00/0000:00:01.0/0000:01:00.1");
    nic_add(&nics[2], "0000:00/0000:00:02.0/0000:02:00.0");
    nic_add(&nics[3], "0000:00/0000:00:02.0/0000:02:00.1");
    nic_add(&nics[4], "0000:00/0000:00:02.0/0000:02:00.2");
}

Test(ports, of_one_card_share_large_transfers, .init = cards_add)
{
    struct link_end *end =
        link_between(node_open_plain(0, "NCCL_IB_HCA=a"), node_open_plain(1, "NCCL_IB_HCA=b"));
    cr_expect_str_eq(end->node->iface->nic.name, "a0:1+a1:1");
    CHECK_EQ(end->node->iface->nic.megabits, 400000);
    write_check(end, MEMORY_BYTES);
    write_check(end->peer, MEMORY_BYTES);
    for (int i = 0; i < 4; i++) {
        CHECK_EQ(nics[i].qps, 1);
        CHECK_EQ(nics[i].bytes_written, MEMORY_BYTES / 2 + (i % 2 ? 0 : sizeof(struct set_signal)));
    }
    struct nic rows[16];
    CHECK_EQ(transport_verbs.nics(rows, 16), 7);
    CHECK(!strcmp(rows[5].name, "a0:1+a1:1") || !strcmp(rows[6].name, "a0:1+a1:1"));
    nodes_close();
}

Test(ports, reach_a_peer_that_does_not_merge, .init = cards_add)
{
    for (uint32_t node = 0; node < 2; node++) {
        struct link_end *end =
            link_between(node_open_plain(node, "NCCL_IB_HCA=a NCCL_IB_QPS_PER_CONNECTION=3"),
                         node_open_plain(!node, "NCCL_IB_HCA=b NCCL_IB_MERGE_NICS=0"));
        cr_expect_str_eq(end->peer->node->iface->nic.name, "b0:1");
        write_check(end, MEMORY_BYTES);
        write_check(end->peer, MEMORY_BYTES);
        nodes_close();
    }
}

Test(ports, of_xdr_have_their_speed_and_merge_with_no_slower_one, .init = cards_add)
{
    const struct nic *nic = &node_open_plain(0, "")->iface->nic;
    cr_expect_str_eq(nic->name, "xdr:1");
    CHECK_EQ(nic->megabits, 800000);
    nodes_close();
}
