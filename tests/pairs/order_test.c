/* That signals follow their data on NICs that reorder all they may, and what that costs. */
#include <stdio.h>
#include <stdlib.h>

#include "tests/pairs/ends.h"
#include "tests/support/random.h"

TestSuite(order, .timeout = TEST_SECONDS);

enum { TRANSFERS = 400, ROUNDS = 8 };

static struct mock_nic nics[] = {{.name = "a0"}, {.name = "a1"}, {.name = "b0"}, {.name = "b1"}};
static struct test_transfer transfers[TRANSFERS];

static void cards_add(void)
{
    nic_add(&nics[0], "0000:00/0000:00:01.0/0000:01:00.0");
    nic_add(&nics[1], "0000:00/0000:00:01.0/0000:01:00.1");
    nic_add(&nics[2], "0000:00/0000:00:02.0/0000:02:00.0");
    nic_add(&nics[3], "0000:00/0000:00:02.0/0000:02:00.1");
}

static struct link_end *link_with(const char *settings, struct region_request data, bool on_gpu)
{
    char texts[2][256];
    snprintf(texts[0], sizeof *texts, "NCCL_IB_HCA=a %s", settings);
    snprintf(texts[1], sizeof *texts, "NCCL_IB_HCA=b %s", settings);
    return link_between(node_open(0, texts[0], data, on_gpu), node_open(1, texts[1], data, on_gpu));
}

/* Posts transfers that tile the data. Their signals count the bytes so far. Returns how many it posted. */
static size_t tiles_post(struct link_end *end, struct random *random, unsigned ops, bool values)
{
    size_t count = 0;
    for (uint32_t at = 0, signalled = 0; at < MEMORY_BYTES; count++) {
        struct test_transfer *transfer = &transfers[count];
        uint32_t size = 8 * (uint32_t)(random_size(random, 1, count % 16 ? 64 : 16384) - 1);
        size = size > MEMORY_BYTES - at || count == TRANSFERS - 1 ? MEMORY_BYTES - at : size;
        *transfer = write_of(end, at, size);
        if (size == 8 && values) {
            transfer->net.kind = TRANSFER_VALUE;
            memcpy(&transfer->net.value, end->node->data.bytes + at, 8);
        }
        at += size;
        enum signal_op op = ops >> SIGNAL_ADD & 1 && (ops == 1 << SIGNAL_ADD || random_below(random, 2))
                                ? SIGNAL_ADD
                                : SIGNAL_SET;
        if (!size || at == MEMORY_BYTES || random_below(random, 2)) {
            transfer_signal(end, transfer, op, op == SIGNAL_ADD ? at - signalled : at);
            signalled = at;
        }
        transport_verbs.post(&end->net, &transfer->net);
    }
    return count;
}

/* `ops` has a bit for each signal_op to use. */
static void signals_check(struct link_end *end, unsigned ops, bool values)
{
    struct random random = random_open(1);
    const struct test_node *own = end->node, *peer = end->peer->node;
    uint64_t *signal = (uint64_t *)peer->signals.bytes;
    for (int round = 0; round < ROUNDS; round++) {
        random_fill(&random, own->data.bytes, MEMORY_BYTES);
        *signal = 0;
        size_t count = tiles_post(end, &random, ops, values);
        for (uint64_t seen = 0; seen < MEMORY_BYTES; seen = *signal) {
            fabric_step();
            CHECKF(!*end->failure && !*end->peer->failure, "%s%s", end->failure, end->peer->failure);
            CHECK(*signal >= seen && *signal <= MEMORY_BYTES);
            CHECKF(memcmp(peer->data.bytes + seen, own->data.bytes + seen, *signal - seen) == 0,
                   "the signal for %lu bytes has passed them", *signal);
        }
        CHECK(!*transfer_await(end, &transfers[count - 1]));
        while (mock_step(1))
            ;
        CHECK_EQ(*signal, MEMORY_BYTES);
    }
}

enum { SETS = 1 << SIGNAL_SET, ADDS = 1 << SIGNAL_ADD };

Test(order, relaxed_host_memory_needs_only_writes, .init = cards_add)
{
    signals_check(link_with("NCCL_IB_MERGE_NICS=0", (struct region_request){.relaxed = true}, false), SETS,
                  false);
    CHECK_EQ(nics[2].relaxed_mrs, 1);
    CHECK(!nics[0].reads && !nics[0].atomics && !nics[0].fences);
    link_with("NCCL_IB_PCI_RELAXED_ORDERING=0", (struct region_request){.relaxed = true}, false);
    CHECK_EQ(nics[2].relaxed_mrs, 1);
    nodes_close();
}

Test(order, a_gpu_that_keeps_it_needs_only_writes, .init = cards_add)
{
    nics[2].gpu_orders = true;
    signals_check(link_with("NCCL_IB_MERGE_NICS=0 NCCL_IB_QPS_PER_CONNECTION=2",
                            (struct region_request){.relaxed = true, .ordered = true}, true),
                  SETS, false);
    CHECK(!nics[0].reads && !nics[0].atomics && !nics[0].fences);
    nodes_close();
}

Test(order, another_gpu_is_flushed_without_a_fence, .init = cards_add)
{
    signals_check(link_with("NCCL_IB_MERGE_NICS=0", (struct region_request){.relaxed = true}, true), SETS,
                  false);
    CHECK(nics[0].reads && !nics[0].atomics && !nics[0].fences);
    CHECK_EQ(nics[0].qps, 1);
    nodes_close();
}

Test(order, holds_over_two_ports_and_with_values_and_adds, .init = cards_add)
{
    for (int on_gpu = 0; on_gpu < 2; on_gpu++)
        signals_check(link_with("NCCL_IB_QPS_PER_CONNECTION=2", (struct region_request){0}, on_gpu),
                      SETS | ADDS, true);
    CHECK(nics[0].atomics && nics[1].bytes_written && !nics[1].atomics);
    nodes_close();
}

Test(order, holds_without_atomics, .init = cards_add)
{
    for (int i = 0; i < 4; i++)
        nics[i].lacks_atomics = true;
    for (int on_gpu = 0; on_gpu < 2; on_gpu++)
        signals_check(link_with("", (struct region_request){0}, on_gpu), SETS | ADDS, true);
    nodes_close();
}

Test(order, atomics_on_only_the_target_fail_adds_with_the_remedy, .init = cards_add)
{
    nics[0].lacks_atomics = true;
    struct link_end *end = link_with("", (struct region_request){0}, false);
    signals_check(end, SETS, true);
    signals_check(end->peer, ADDS, true);
    transfers[0] = write_of(end, 0, 0);
    transfer_signal(end, transfers, SIGNAL_ADD, 1);
    transport_verbs.post(&end->net, &transfers->net);
    CHECK_CONTAINS(transfer_await(end, transfers), "set FERRY_IB_ATOMICS=0");
    signals_check(link_with("FERRY_IB_ATOMICS=0", (struct region_request){0}, false), ADDS, true);
    nodes_close();
}

/* The CPU's adds would not exclude those that other nodes make through the NIC. */
Test(order, adds_within_a_node_take_the_way_of_other_nodes_adds, .init = cards_add)
{
    for (uint64_t atomics = 0; atomics < 2; atomics++) {
        struct test_node *node =
            node_open_plain(0, atomics ? "NCCL_IB_HCA=a" : "NCCL_IB_HCA=a FERRY_IB_ATOMICS=0");
        struct link_end *end = link_between(node, node);
        for (int i = 0; i < 3; i++) {
            transfers[i] = write_of(end, 0, 0);
            transfer_signal(end, &transfers[i], i == 1 ? SIGNAL_SET : SIGNAL_ADD, 5);
            transport_verbs.post(&end->net, &transfers[i].net);
        }
        CHECK(!*transfer_await(end, &transfers[2]));
        CHECK_EQ(*(uint64_t *)node->signals.bytes, 10);
        CHECK(nics[0].atomics == 2 * atomics && nics[0].qps == (int)atomics);
    }
    nodes_close();
}

/* Each takes three work requests. */
Test(order, more_marked_adds_within_a_node_than_a_queue_pair_holds, .init = cards_add)
{
    static struct test_transfer adds[SEND_DEPTH];
    struct test_node *node = node_open_plain(0, "NCCL_IB_HCA=a");
    struct link_end *end = link_between(node, node);
    for (uint64_t i = 0; i < SEND_DEPTH; i++) {
        adds[i] = write_of(end, 0, 0);
        transfer_signal(end, &adds[i], SIGNAL_ADD, 1);
        adds[i].net.mark = write_of(end, 0, 8).net.remote;
        adds[i].net.mark_value = 2 * (i + 1);
        transport_verbs.post(&end->net, &adds[i].net);
    }
    const char *failure = transfer_await(end, &adds[SEND_DEPTH - 1]);
    CHECKF(!*failure, "%s", failure);
    CHECK_EQ(*(uint64_t *)node->signals.bytes, SEND_DEPTH);
    nodes_close();
}

/* A striped write covers what a transfer before it, which may be done, has written or signalled. */
static void overwrites_check(const char *settings, enum signal_op op, uint32_t size)
{
    struct link_end *end = link_with(settings, (struct region_request){0}, false);
    const struct test_memory *own = &end->node->data, *peer = &end->peer->node->data;
    struct random random = random_open(3);
    for (int round = 0; round < 200; round++) {
        uint32_t word = 16 * (uint32_t)random_below(&random, size / 16);
        random_fill(&random, own->bytes, size + 8);
        transfers[0] = write_of(end, size, op ? 0 : 8);
        transfers[0].net.remote = transfers[0].net.signal = write_of(end, word, 8).net.remote;
        transfers[0].net.signal.export_id = EXPORT_DATA;
        transfers[0].net.signal_op = op;
        transfers[0].net.signal_value = 1;
        transfers[1] = write_of(end, 0, size);
        nics[2].congested = true;
        for (int i = 0; i < 2; i++) {
            transport_verbs.post(&end->net, &transfers[i].net);
            CHECK((i == 0 && round % 2) || !*transfer_await(end, &transfers[i]));
        }
        nics[2].congested = false;
        while (mock_step(random_next(&random)))
            ;
        CHECKF(memcmp(peer->bytes, own->bytes, size) == 0, "the earlier transfer has landed last");
    }
    nodes_close();
}

Test(order, a_stripe_on_another_port_follows_an_earlier_write, .init = cards_add)
{
    overwrites_check("", SIGNAL_NONE, 1 << 16);
    overwrites_check("NCCL_IB_QPS_PER_CONNECTION=2", SIGNAL_NONE, 1 << 17);
}

Test(order, a_write_over_a_signal_follows_it, .init = cards_add)
{
    for (enum signal_op op = SIGNAL_ADD; op <= SIGNAL_SET; op++) {
        overwrites_check("", op, 1 << 16);
        overwrites_check("NCCL_IB_MERGE_NICS=0", op, 64);
    }
    overwrites_check("FERRY_IB_ATOMICS=0", SIGNAL_ADD, 64);
}

static void gpu_reads_check(const char *settings)
{
    struct link_end *end = link_with(settings, (struct region_request){0}, true);
    struct random random = random_open(2);
    for (int round = 0; round < 50; round++) {
        uint32_t size = (uint32_t)random_size(&random, 1, 200000);
        random_fill(&random, end->peer->node->data.bytes, size);
        transfers[0] = write_of(end, 0, size);
        transfers->net.kind = TRANSFER_READ;
        transport_verbs.post(&end->net, &transfers->net);
        CHECK(!*transfer_await(end, transfers));
        CHECK(memcmp(end->node->data.bytes, end->peer->node->data.bytes, size) == 0);
    }
}

Test(order, a_read_into_a_gpu_is_visible_when_it_is_done, .init = cards_add)
{
    gpu_reads_check("NCCL_IB_MERGE_NICS=0 NCCL_IB_QPS_PER_CONNECTION=2");
    CHECK_EQ(nics[0].qps, 3);
    nodes_close();
}

Test(order, a_read_into_a_gpu_is_flushed_on_each_port, .init = cards_add)
{
    gpu_reads_check("");
    CHECK(nics[0].qps == 2 && nics[1].qps == 2);
    nodes_close();
}
