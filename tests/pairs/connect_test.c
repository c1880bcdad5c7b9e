/* How connections are addressed and agreed on, and what they cost. */
#include <errno.h>
#include <stdio.h>

#include "tests/pairs/ends.h"

TestSuite(connections, .timeout = TEST_SECONDS);

static struct mock_nic near = {.name = "near"}, far = {.name = "far"};

static struct link_end *link_with(const char *near_settings, const char *far_settings)
{
    char settings[2][256];
    static bool added;
    if (!added) {
        nic_add(&near, NULL);
        nic_add(&far, NULL);
    }
    added = true;
    snprintf(settings[0], sizeof *settings, "NCCL_IB_HCA=near %s", near_settings);
    snprintf(settings[1], sizeof *settings, "NCCL_IB_HCA=far %s", far_settings);
    return link_between(node_open_plain(0, settings[0]), node_open_plain(1, settings[1]));
}

Test(connections, serve_both_directions_whichever_end_begins)
{
    for (int starters = 1; starters <= 3; starters++) {
        struct link_end *end = link_with("", ""), *both[] = {end, end->peer};
        struct test_transfer writes[] = {write_of(end, 0, 100), write_of(end->peer, 100, 100)};
        for (int i = 0; i < 2; i++)
            if (starters >> i & 1)
                transport_verbs.post(&both[i]->net, &writes[i].net);
        for (int i = 0; i < 2; i++)
            CHECK(!(starters >> i & 1) || !*transfer_await(both[i], &writes[i]));
        write_check(end, 1000);
        write_check(end->peer, 1000);
        CHECK(near.qps == 1 && far.qps == 1);
        nodes_close();
    }
}

/* A closed link leaves completions behind, of transfers that are gone. */
Test(connections, share_a_completion_queue_that_outlives_them)
{
    struct link_end *end = link_with("", ""),
                    *other = link_between(end->node, node_open_plain(2, "NCCL_IB_HCA=far"));
    write_check(end, 1000);
    write_check(other, 1000);
    CHECK(near.qps == 2 && near.cqs == 1);
    struct test_transfer lost = write_of(end, 0, 100), kept = write_of(other, 0, 100);
    transport_verbs.post(&end->net, &lost.net);
    transport_verbs.post(&other->net, &kept.net);
    transport_verbs.progress(&end->node->comm);
    while (mock_step(1))
        ;
    link_end_close(end);
    memset(&lost, 0xff, sizeof lost);
    CHECK(!*transfer_await(other, &kept));
    write_check(other, 1000);
    nodes_close();
}

Test(connections, keep_to_their_partition)
{
    write_check(link_with("NCCL_IB_PKEY=3", "NCCL_IB_PKEY=3"), 1000);
    CHECK(near.pkey_index == 3 && far.pkey_index == 3);
    struct link_end *end = link_with("NCCL_IB_PKEY=3", "");
    struct test_transfer write = write_of(end, 0, 100);
    transfer_signal(end, &write, SIGNAL_SET, 1);
    transport_verbs.post(&end->net, &write.net);
    CHECK_CONTAINS(transfer_await(end, &write),
                   "from near:1 to its peer far:1 failed: transport retry counter");
    nodes_close();
}

Test(connections, cross_subnets_by_the_floating_lid)
{
    near = (struct mock_nic){"near", .lid = 1, .gids = {"fec0:0:0:1::1", "fec0:0:c001:1::1"}};
    far = (struct mock_nic){"far", .lid = 2, .gids = {"fec0:0:0:2::2", "fec0:0:c002:2::2"}};
    write_check(link_with("", ""), 1000);
    near.gids[3] = near.gids[1];
    near.gids[1] = NULL;
    write_check(link_with("NCCL_IB_ROUTABLE_FLID_GID_INDEX=3", ""), 1000);
    far.gids[0] = "fec0:0:0:1::2";
    far.gids[1] = "fec0:0:c002:1::2"; /* another switch of the same subnet */
    write_check(link_with("NCCL_IB_ROUTABLE_FLID_GID_INDEX=3", ""), 1000);
    nodes_close();
}

Test(connections, follow_a_lid_that_has_changed)
{
    struct link_end *end = link_with("", "");
    near.lid = 40;
    far.lid = 41;
    write_check(end, 1000);
    nodes_close();
}

static void roce_make(void)
{
    near = (struct mock_nic){"near", .ethernet = true, .gids = {"fe80::1", "::ffff:192.0.2.1"}};
    far = (struct mock_nic){"far", .ethernet = true, .gids = {"fe80::2", "::ffff:192.0.2.2"}};
}

Test(connections, follow_gids_that_have_moved_or_changed, .init = roce_make)
{
    struct link_end *end = link_with("NCCL_IB_GID_INDEX=1", "");
    near.gids[2] = near.gids[1];
    near.gids[1] = NULL;
    far.gids[1] = NULL;
    far.gids[3] = "::ffff:192.0.2.3";
    write_check(end, 1000);
    nodes_close();
}

static int route_flap(void)
{
    if (!near.gids[1])
        return 0;
    near.gids[2] = near.gids[1];
    near.gids[1] = NULL;
    return ETIMEDOUT;
}

Test(connections, follow_a_gid_that_moves_while_they_connect, .init = roce_make)
{
    near.find_route = route_flap;
    write_check(link_with("", ""), 1000);
    nodes_close();
}

static int address_return(void)
{
    if (near.gids[2])
        return 0;
    near.gids[2] = "::ffff:192.0.2.1";
    return ENODATA;
}

/* Its link-local GID is there all the while, and could not reach the peer's IPv4 address. */
Test(connections, wait_for_an_address_that_has_gone, .init = roce_make)
{
    struct link_end *end = link_with("", "");
    near.gids[1] = NULL;
    near.find_route = address_return;
    write_check(end, 1000);
    nodes_close();
}

Test(connections, agree_on_the_ece_options_that_both_ends_have)
{
    static const struct {
        uint32_t near, far, agreed;
        const char *near_settings, *far_settings;
    } cases[] = {{0x7, 0xe, 0x6, "", ""},
                 {0x7, 0, 0, "", ""},
                 {0, 0xe, 0, "", ""},
                 {0x7, 0xe, 0, "NCCL_IB_ECE_ENABLE=0", ""},
                 {0x7, 0xe, 0, "", "NCCL_IB_ECE_ENABLE=0"},
                 {~0u, ~0u, ~0u, "NCCL_IB_QPS_PER_CONNECTION=128", ""}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        near.ece_options = cases[i].near;
        far.ece_options = cases[i].far;
        write_check(link_with(cases[i].near_settings, cases[i].far_settings), 1000);
        CHECK_EQ(near.ece_agreed, cases[i].agreed);
        CHECK_EQ(far.ece_agreed, cases[i].agreed);
        nodes_close();
    }
}

Test(connections, are_charged_for_before_they_are_made)
{
    qp_quota = 5;
    write_check(link_with("NCCL_IB_QPS_PER_CONNECTION=5", ""), 1000);
    struct link_end *end = link_with("NCCL_IB_QPS_PER_CONNECTION=6", "");
    struct test_transfer write = write_of(end->peer, 0, 100);
    transport_verbs.post(&end->peer->net, &write.net);
    CHECK_CONTAINS(transfer_await(end->peer, &write), "its daemon says: over the quota");
    CHECK(end->refused && near.qps == 5);
    nodes_close();
}

/* Offers by hand. Without ports, their queue pairs are made and never connected. */
static void offer_receive(struct link_end *end, size_t qp_count, size_t port_count)
{
    static uint32_t domain_id = 100;
    uint8_t gid[sizeof(union ibv_gid)] = {0}, packed[TRANSPORT_MESSAGE_BYTES];
    Ferry__VerbsPort port = FERRY__VERBS_PORT__INIT, *ports = &port;
    Ferry__VerbsEnd offer = FERRY__VERBS_END__INIT;
    Ferry__VerbsMessage message = FERRY__VERBS_MESSAGE__INIT;

    port.gid = (ProtobufCBinaryData){sizeof gid, gid};
    port.mtu = IBV_MTU_1024;
    port.max_rd_atomic = 1;
    offer.n_ports = port_count;
    offer.ports = &ports;
    offer.n_qp_numbers = qp_count;
    offer.qp_numbers = (uint32_t[LIMIT_CONNECTION_PAIRS + 1]){7};
    offer.nic = "near";
    message.from_domain = domain_id++;
    message.to_domain = ((const struct verbs_domain *)end->node->iface->domain)->id;
    message.has_rank = true;
    message.rank = end->node->comm.node;
    message.body_case = FERRY__VERBS_MESSAGE__BODY_OFFER;
    message.offer = &offer;
    *end->failure = '\0';
    transport_verbs.on_message(&end->net, packed, ferry__verbs_message__pack(&message, packed));
}

Test(connections, have_a_limited_number_of_queue_pairs)
{
    struct link_end *end = link_with("", "")->peer;
    offer_receive(end, LIMIT_CONNECTION_PAIRS, 0);
    CHECK_CONTAINS(end->failure, "description of its queue pairs is bad");
    offer_receive(end, LIMIT_CONNECTION_PAIRS + 1, 0);
    CHECK_EQ(far.qps, LIMIT_CONNECTION_PAIRS);
    CHECK_CONTAINS(end->failure, "more than 128 queue pairs");
    nodes_close();
}

Test(connections, of_a_link_are_limited)
{
    struct link_end *end = link_with("", "")->peer;
    for (int count = 0; count <= LIMIT_LINK_CONNECTIONS; count++)
        offer_receive(end, 1, 0);
    CHECK_EQ(far.qps, LIMIT_LINK_CONNECTIONS);
    CHECK_CONTAINS(end->failure, "more than 1024 offers");
    nodes_close();
}

static sem_t searching, search_ends;
static int searches;

static int route_search(void)
{
    searches++;
    sem_post(&searching);
    sem_wait(&search_ends);
    return ETIMEDOUT;
}

/* Receives an offer, and returns once the search for its route has begun. */
static struct link_end *search_begin(void)
{
    struct link_end *end = link_with("", "")->peer;
    CHECK(!sem_init(&searching, 0, 0) && !sem_init(&search_ends, 0, 0));
    far.find_route = route_search;
    offer_receive(end, 1, 1);
    sem_wait(&searching);
    return end;
}

Test(connections, close_without_waiting_for_a_route)
{
    link_end_close(search_begin());
    CHECK_EQ(far.qps, 1);
    sem_post(&search_ends);
    deferred_run();
    CHECK(far.qps == 0 && searches == 1);
    nodes_close();
}

Test(connections, close_at_once_after_the_search)
{
    struct link_end *end = search_begin();
    for (int tries = 0; tries < 100; tries++)
        sem_post(&search_ends);
    sem_wait(&woken);
    link_end_close(end);
    CHECK_EQ(far.qps, 0);
    nodes_close();
}
