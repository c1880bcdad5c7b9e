/* One real daemon as root and hub of 512 nodes of 8 ranks. The other nodes are puppets. */
#include "daemon/peers/proof.h"
#include "tests/cluster/puppet.h"

#include <netinet/in.h>
#include <sys/resource.h>

TestSuite(scale, .timeout = TEST_SECONDS);

enum { NODES = 512, EACH = 8, RANKS = NODES * EACH, SHARE_BYTES = 64 };

static struct puppet puppets[NODES];

static void roll_take(struct puppet *puppet, const struct unique_id *id, uint8_t *key)
{
    size_t sites = 0;
    for (Ferry__Dispatch *message; (message = puppet_receive(puppet)); wire_free(message)) {
        CHECK_EQ(message->body_case, FERRY__DISPATCH__BODY_ROLL);
        sites += message->roll->n_sites;
        if (message->roll->has_salt)
            digest_make(id->secret, LABEL_KEY, message->roll->salt.data, PROTOCOL_SECRET_BYTES, key);
    }
    CHECK_EQ(sites, NODES);
    close(puppet->socket);
}

/* Having called, it sends its ranks' shares. */
static void puppet_tie(uint32_t index, const struct unique_id *id, const uint8_t *key)
{
    struct puppet *puppet = &puppets[index];
    puppet_connect(puppet, id, FERRY__GREETING__PURPOSE__TIE);
    puppet->greeting.node = index;
    CHECK(puppet_greet(puppet) == -1 && puppet_prove(puppet, key));

    uint32_t data[EACH][SHARE_BYTES / 4] = {{0}};
    Ferry__Part each[EACH], *list[EACH];
    for (uint32_t at = 0; at < EACH; at++) {
        ferry__part__init(list[at] = &each[at]);
        each[at].rank = data[at][0] = index * EACH + at;
        each[at].data = (ProtobufCBinaryData){SHARE_BYTES, (uint8_t *)data[at]};
    }
    Ferry__Parts parts = FERRY__PARTS__INIT;
    parts.n_parts = EACH;
    parts.parts = list;
    puppet_send(puppet, &DISPATCH(PARTS, parts, &parts)->base);
}

static void parts_take(const struct puppet *puppet)
{
    for (size_t count = 0; count < RANKS;) {
        Ferry__Dispatch *message = puppet_receive(puppet);
        CHECK(message && message->body_case == FERRY__DISPATCH__BODY_PARTS);
        count += message->parts->n_parts;
        wire_free(message);
    }
}

/* The last node reads for all. Should the hub call a node that is slow to call it, it gets no answer. */
static void puppets_play(struct rank *rank, const struct unique_id *id)
{
    uint8_t key[PROTOCOL_SECRET_BYTES];
    int port, mute = port_reserve(&port);
    struct address address = id->address;
    address.port = htons((uint16_t)port);
    CHECK(!listen(mute, NODES));
    for (uint32_t index = 1; index < NODES; index++) {
        puppet_connect(&puppets[index], id, FERRY__GREETING__PURPOSE__MEET);
        CHECK(puppet_greet(&puppets[index]) == -1 && puppet_prove(&puppets[index], id->secret));
        for (uint32_t at = 0; at < EACH; at++)
            puppet_arrive(&puppets[index], address, index, index * EACH + at, RANKS);
    }
    roll_take(&puppets[NODES - 1], id, key);
    for (uint32_t index = 1; index < NODES; index++) {
        if (index < NODES - 1)
            close(puppets[index].socket);
        puppet_tie(index, id, key);
    }
    parts_take(&puppets[NODES - 1]);
    rank_barrier(rank);
    close(puppets[300].socket);
    rank_barrier(rank);
}

static void attend(struct rank *rank, const ncclUniqueId *id)
{
    struct member *member = NULL;
    struct exchange *all = NULL;
    uint32_t own[SHARE_BYTES / 4] = {(uint32_t)rank->index};
    CHECK_OK(join_try(id, rank->index, RANKS, &member));
    CHECK_EQ(member_nodes(member), NODES);
    CHECK_OK(member_exchange(member, &(struct share){.data = own, .size = sizeof(own)}, &all));
    for (int peer = 0; peer < RANKS; peer++) {
        CHECK_EQ(member_peer(member, peer)->node, peer / EACH);
        CHECK_EQ(member_peer(member, peer)->local_rank, peer % EACH);
        CHECK_EQ(*(const uint32_t *)exchange_share(all, peer)->data, peer);
    }
    exchange_free(all);
    CHECK_CONTAINS(member_peer(member, RANKS - 1)->host, "puppet0511");
    CHECK(status_number("peer_messages") <= 16LL * NODES);
    rank_barrier(rank);
    CHECK_EQ(error_await(member), FAILURE_WORD(FAILURE_DAEMON_LOST, 300 * EACH));
    CHECK_EQ(remote_await(member, 300 * EACH + EACH - 1), REMOTE_DIED);
    rank_barrier(rank);
    member_free(member, true);
}

static void meet(struct rank *rank)
{
    setting_put("FERRY_PEER_TIMEOUT", "100");
    ncclUniqueId id = id_share(rank);
    struct unique_id fields = id_fields(&id);
    if (rank->index == EACH)
        puppets_play(rank, &fields);
    else
        attend(rank, &id);
}

Test(scale, a_root_serves_512_nodes_of_8)
{
    struct rlimit limit;
    CHECK(!getrlimit(RLIMIT_NOFILE, &limit));
    if (limit.rlim_max < 4096)
        cr_skip_test("the hard limit on descriptors is below 4096");
    descriptors_limit(4096, false);
    job_run(EACH + 1, meet, NULL);
}
