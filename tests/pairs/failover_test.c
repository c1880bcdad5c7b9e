/* What failover needs of the transport: true marks wherever a cable is cut, probes, and backup NICs. */
#include "tests/pairs/ends.h"
#include "tests/support/random.h"

#include <sys/param.h>

TestSuite(failover, .timeout = TEST_SECONDS);

enum { TRANSFERS = 24, TILE_BYTES = 40000, MARK_OFFSET = 64, CUTS = 150 };

static struct mock_nic nics[] = {{.name = "a", .ethernet = true, .gids = {"::ffff:192.0.2.1"}},
                                 {.name = "b", .ethernet = true, .gids = {"::ffff:192.0.2.2"}}};

static void nics_add(void)
{
    nic_add(&nics[0], NULL);
    nic_add(&nics[1], NULL);
}

/* Each signal makes the word count the tiles so far. */
static void tiles_post(struct link_end *end, struct test_transfer *transfers, struct random *random,
                       bool by_cpu)
{
    for (uint32_t i = 0; i < TRANSFERS; i++) {
        struct net_transfer *transfer = &transfers[i].net;
        bool adds = random_below(random, 2);
        transfers[i] = write_of(end, i * TILE_BYTES, TILE_BYTES);
        transfer_signal(end, &transfers[i], adds ? SIGNAL_ADD : SIGNAL_SET, adds ? 1 : i + 1);
        transfer->adds_by_cpu = by_cpu;
        transfer->mark = transfer->signal;
        transfer->mark.offset += MARK_OFFSET;
        transfer->mark.address += MARK_OFFSET;
        transfer->mark_value = 2ul * (i + 1);
        transport_verbs.post(&end->net, transfer);
    }
}

Test(failover, a_mark_tells_what_has_landed_wherever_the_cable_is_cut, .init = nics_add)
{
    struct random random = random_open(4);
    int in_doubt = 0, midway = 0;
    for (int cut = 0; cut < CUTS; cut++) {
        struct test_transfer transfers[TRANSFERS];
        struct link_end *end =
            link_between(node_open_plain(0, "NCCL_IB_HCA=a"),
                         node_open(1, "NCCL_IB_HCA=b", (struct region_request){.relaxed = true}, cut % 2));
        const struct test_node *peer = end->peer->node;
        const uint64_t *signal = (uint64_t *)peer->signals.bytes, *ledger = signal + MARK_OFFSET / 8;
        uint64_t atomics = nics[0].atomics;
        write_check(end, 8);
        memset(peer->signals.bytes, 0, 8);
        random_fill(&random, end->node->data.bytes, (size_t)TRANSFERS * TILE_BYTES);
        tiles_post(end, transfers, &random, cut % 3 == 0);
        for (uint64_t steps = random_below(&random, 400); steps; steps--)
            fabric_step();
        nics[1].down = true;
        CHECK(!*transfer_await(end, &transfers[TRANSFERS - 1]) || end->lost);
        link_end_close(end);
        link_end_close(end->peer);
        while (mock_step(random_next(&random)))
            ;
        uint64_t mark = MAX(*ledger, ((const struct set_signal *)signal)->mark);
        CHECKF(*signal == mark / 2 || (mark % 2 && *signal == mark / 2 + 1), "signal %lu, mark %lu", *signal,
               mark);
        CHECK(mark % 2 == 0 || transfers[mark / 2].net.signal_op == SIGNAL_ADD);
        CHECK(memcmp(peer->data.bytes, end->node->data.bytes, *signal * TILE_BYTES) == 0);
        for (uint64_t i = mark / 2; i < TRANSFERS; i++)
            CHECK(!transfers[i].done);
        CHECK(cut % 3 || nics[0].atomics == atomics);
        in_doubt += mark % 2 == 1;
        midway += mark && *signal < TRANSFERS;
        nics[1].down = false;
        nodes_close();
    }
    CHECK(in_doubt && midway > in_doubt);
}

static const char *probe_run(struct test_node *own, struct test_node *other)
{
    struct link_end *end = link_between(own, other);
    static struct test_transfer probe;
    end->net.is_probe = end->peer->net.is_probe = true;
    probe = write_of(end, 0, 0);
    transfer_signal(end, &probe, SIGNAL_NONE, 0);
    transport_verbs.post(&end->net, &probe.net);
    const char *failure = transfer_await(end, &probe);
    link_end_close(end);
    link_end_close(end->peer);
    return failure;
}

Test(failover, a_probe_finds_a_port_that_is_back_with_another_gid_index, .init = nics_add)
{
    struct test_node *one = node_open_plain(0, "NCCL_IB_HCA=a"), *other = node_open_plain(1, "NCCL_IB_HCA=b");
    CHECK(!*probe_run(one, other) && !*probe_run(other, one));
    nics[1].down = true;
    CHECK_CONTAINS(probe_run(one, other), "retry counter exceeded");
    nics[1].down = false;
    nics[1].gids[2] = nics[1].gids[0];
    nics[1].gids[0] = NULL;
    CHECK(!*probe_run(one, other) && !*probe_run(other, one));
    CHECK_EQ(nics[0].bytes_written + nics[1].bytes_written, 0);
    write_check(link_between(other, one), 100000);
    nodes_close();
}

Test(failover, the_backup_is_another_nic_if_there_is_one, .init = nics_add)
{
    char reason[LIMIT_REASON_BYTES];
    for (uint32_t rank = 0; rank < 3; rank++) {
        struct nic_request request = {.bus_id = "",
                                      .local_rank = rank,
                                      .backup = true,
                                      .settings = (char *[]){"NCCL_IB_HCA=a"},
                                      .setting_count = rank == 2};
        struct net_iface *iface = transport_verbs.iface_open(&request, reason);
        CHECK_CONTAINS(iface->nic.name, rank ? "a:1" : "b:1");
        transport_verbs.iface_close(iface);
    }
}
