/* One real daemon as root and coordinator of 512 nodes of 8 ranks. The other nodes are fake peers. */
#include "daemon/base/secret.h"
#include "tests/cluster/fake_peer.h"

#include <netinet/in.h>
#include <sys/resource.h>

TestSuite(scale, .timeout = TEST_SECONDS);

enum { NODES = 512, EACH = 8, RANKS = NODES * EACH, SHARE_BYTES = 64 };

static struct fake_peer fake_peers[NODES];

static void rank_table_take(struct fake_peer *fake_peer, const struct unique_id *id, uint8_t *key)
{
    size_t node_infos = 0;
    for (Ferry__PeerMsg *message; (message = fake_peer_receive(fake_peer)); peer_msg_free(message)) {
        CHECK_EQ(message->body_case, FERRY__PEER_MSG__BODY_RANK_TABLE);
        node_infos += message->rank_table->n_nodes;
        if (message->rank_table->has_salt)
            digest_make(id->secret, LABEL_KEY, message->rank_table->salt.data, PROTOCOL_SECRET_BYTES, key);
    }
    CHECK_EQ(node_infos, NODES);
    close(fake_peer->socket);
}

/* Having called, it sends its ranks' shares. */
static void fake_peer_control_link(uint32_t index, const struct unique_id *id, const uint8_t *key)
{
    struct fake_peer *fake_peer = &fake_peers[index];
    fake_peer_connect(fake_peer, id, FERRY__PEER_HELLO__PURPOSE__CONTROL);
    fake_peer->hello.node = index;
    CHECK(fake_peer_hello(fake_peer) == -1 && fake_peer_prove(fake_peer, key));

    uint32_t data[EACH][SHARE_BYTES / 4] = {{0}};
    Ferry__AllgatherPart each[EACH], *list[EACH];
    for (uint32_t at = 0; at < EACH; at++) {
        ferry__allgather_part__init(list[at] = &each[at]);
        each[at].rank = data[at][0] = index * EACH + at;
        each[at].data = (ProtobufCBinaryData){SHARE_BYTES, (uint8_t *)data[at]};
    }
    Ferry__AllgatherParts parts = FERRY__ALLGATHER_PARTS__INIT;
    parts.n_parts = EACH;
    parts.parts = list;
    fake_peer_send(fake_peer, &PEER_MSG(PARTS, parts, &parts)->base);
}

static void parts_take(const struct fake_peer *fake_peer)
{
    for (size_t count = 0; count < RANKS;) {
        Ferry__PeerMsg *message = fake_peer_receive(fake_peer);
        CHECK(message && message->body_case == FERRY__PEER_MSG__BODY_PARTS);
        count += message->parts->n_parts;
        peer_msg_free(message);
    }
}

/* The last node reads for all. Should the coordinator call a node that is slow to call it, it gets no answer.
 */
static void fake_peers_play(struct rank *rank, const struct unique_id *id)
{
    uint8_t key[PROTOCOL_SECRET_BYTES];
    int port, mute = port_reserve(&port);
    struct address address = id->address;
    address.port = htons((uint16_t)port);
    CHECK(!listen(mute, NODES));
    for (uint32_t index = 1; index < NODES; index++) {
        fake_peer_connect(&fake_peers[index], id, FERRY__PEER_HELLO__PURPOSE__JOIN);
        CHECK(fake_peer_hello(&fake_peers[index]) == -1 && fake_peer_prove(&fake_peers[index], id->secret));
        for (uint32_t at = 0; at < EACH; at++)
            fake_peer_arrive(&fake_peers[index], address, index, index * EACH + at, RANKS);
    }
    rank_table_take(&fake_peers[NODES - 1], id, key);
    for (uint32_t index = 1; index < NODES; index++) {
        if (index < NODES - 1)
            close(fake_peers[index].socket);
        fake_peer_control_link(index, id, key);
    }
    parts_take(&fake_peers[NODES - 1]);
    rank_barrier(rank);
    close(fake_peers[300].socket);
    rank_barrier(rank);
}

static void attend(struct rank *rank, const ncclUniqueId *id)
{
    struct member *member = NULL;
    struct allgather *all = NULL;
    uint32_t own[SHARE_BYTES / 4] = {(uint32_t)rank->index};
    CHECK_OK(join_try(id, rank->index, RANKS, &member));
    CHECK_EQ(member_nodes(member), NODES);
    CHECK_OK(member_allgather(member, &(struct allgather_item){.data = own, .size = sizeof(own)}, &all));
    for (int peer = 0; peer < RANKS; peer++) {
        CHECK_EQ(member_peer(member, peer)->node, peer / EACH);
        CHECK_EQ(member_peer(member, peer)->local_rank, peer % EACH);
        CHECK_EQ(*(const uint32_t *)allgather_item(all, peer)->data, peer);
    }
    allgather_free(all);
    CHECK_CONTAINS(member_peer(member, RANKS - 1)->host, "remote0511");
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
        fake_peers_play(rank, &fields);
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
