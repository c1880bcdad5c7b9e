/* One real daemon as the root and as one node of the largest communicators. The other nodes are fake peers.
 */
#include "daemon/base/secret.h"
#include "daemon/cluster/tree.h"
#include "tests/cluster/fake_peer.h"
#include "tests/support/brief.h"

#include <netinet/in.h>
#include <sys/resource.h>

TestSuite(scale, .timeout = TEST_SECONDS);

enum { EACH = 8, ITEM_BYTES = 16, SPARE_DESCRIPTORS = 512 };

/* What the daemon may send, and keep, for each rank. With a star, it would send as much to every node. */
enum { MOST_SENT_BYTES = 1200, MOST_RESIDENT_BYTES = 1500 };

struct shape {
    uint32_t nodes, own; /* the daemon is node `own` */
};

static struct shape shape;
static struct unique_id id;
static uint8_t key[PROTOCOL_SECRET_BYTES];
static struct fake_peer fake_peers[LIMIT_NODES + 1];

static struct fake_peer *peer_call(uint32_t index, Ferry__PeerHello__Purpose purpose)
{
    struct fake_peer *fake_peer = &fake_peers[index];
    fake_peer_connect(fake_peer, &id, purpose);
    fake_peer->hello.node = index;
    fake_peer->hello.timeout_ms = 100000;
    CHECK(fake_peer_hello(fake_peer) == -1);
    CHECK(fake_peer_prove(fake_peer, purpose == FERRY__PEER_HELLO__PURPOSE__JOIN ? id.secret : key));
    return fake_peer;
}

/* Leaves no port in TIME_WAIT. */
static void peer_drop(uint32_t index)
{
    int socket = fake_peers[index].socket;
    CHECK(!setsockopt(socket, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)));
    CHECK(!close(socket));
}

static Ferry__PeerMsg *message_expect(uint32_t index, Ferry__PeerMsg__BodyCase body)
{
    Ferry__PeerMsg *message = fake_peer_receive(&fake_peers[index]);
    CHECK(message);
    CHECK_EQ(message->body_case, body);
    return message;
}

static void table_expect(uint32_t index)
{
    for (uint32_t count = 0; count < shape.nodes;) {
        Ferry__PeerMsg *message = message_expect(index, FERRY__PEER_MSG__BODY_RANK_TABLE);
        const Ferry__RankTable *table = message->rank_table;
        for (size_t at = 0; at < table->n_nodes; at++, count++) {
            CHECK_EQ(table->nodes[at]->n_ranks, EACH);
            CHECK_EQ(table->nodes[at]->ranks[0]->rank, count * EACH);
            CHECK_EQ(table->nodes[at]->identity, count == shape.own ? id.node : count);
        }
        CHECK_EQ(table->has_salt, count == shape.nodes);
        if (table->has_salt)
            digest_make(id.secret, LABEL_KEY, table->salt.data, PROTOCOL_SECRET_BYTES, key);
        peer_msg_free(message);
    }
}

/* When the daemon calls a node, it gets no answer. */
static struct address mute_address(void)
{
    int port;
    struct address address = id.address;
    CHECK(!listen(port_reserve(&port), 64));
    address.port = htons((uint16_t)port);
    return address;
}

static bool is_child(uint32_t index)
{
    return index != shape.own && tree_parent(shape.nodes, index) == shape.own;
}

/* The last node says that its parent has failed. */
static void nodes_join(void)
{
    struct address address = mute_address();
    for (uint32_t index = 0; index < shape.nodes; index++) {
        struct fake_peer *fake_peer =
            index == shape.own ? NULL : peer_call(index, FERRY__PEER_HELLO__PURPOSE__JOIN);
        for (uint32_t at = 0; fake_peer && at < EACH; at++)
            fake_peer_arrive(fake_peer, address, index, index * EACH + at, shape.nodes * EACH);
    }
    for (uint32_t index = 0; index < shape.nodes; index++) {
        uint32_t parent = tree_parent(shape.nodes, index);
        if (index == shape.own)
            continue;
        if (parent) {
            Ferry__PeerMsg *message = message_expect(index, FERRY__PEER_MSG__BODY_TABLE_SOURCE);
            CHECK_EQ(message->table_source->node, index);
            CHECK_EQ(message->table_source->parent->identity, parent == shape.own ? id.node : parent);
            peer_msg_free(message);
        }
        if (index == shape.nodes - 1)
            fake_peer_send(&fake_peers[index], &PEER_MSG(TABLE_WANTED, table_wanted, true)->base);
        if (!parent || index == shape.nodes - 1)
            table_expect(index);
        peer_drop(index);
        if (parent && is_child(index)) {
            peer_call(index, FERRY__PEER_HELLO__PURPOSE__TABLE);
            table_expect(index);
            peer_drop(index);
        }
    }
}

static struct subtree subtree_of(uint32_t index)
{
    struct tree_path path = tree_path(shape.nodes, index);
    return path.levels[path.depth];
}

static void parts_send(uint32_t index, struct subtree tree)
{
    enum { PIECE = 1024 };
    static uint32_t data[PIECE][ITEM_BYTES / 4];
    static Ferry__AllgatherPart each[PIECE], *list[PIECE];
    Ferry__AllgatherParts parts = FERRY__ALLGATHER_PARTS__INIT;
    parts.parts = list;
    for (uint32_t rank = tree.first * EACH; rank < tree.end * EACH;) {
        for (parts.n_parts = 0; parts.n_parts < PIECE && rank < tree.end * EACH; parts.n_parts++) {
            Ferry__AllgatherPart *part = list[parts.n_parts] = &each[parts.n_parts];
            ferry__allgather_part__init(part);
            part->rank = data[parts.n_parts][0] = rank++;
            part->data = (ProtobufCBinaryData){ITEM_BYTES, (uint8_t *)data[parts.n_parts]};
        }
        fake_peer_send(&fake_peers[index], &PEER_MSG(PARTS, parts, &parts)->base);
    }
}

static void parts_expect(uint32_t index, struct subtree tree)
{
    for (uint32_t rank = tree.first * EACH; rank < tree.end * EACH;) {
        Ferry__PeerMsg *message = message_expect(index, FERRY__PEER_MSG__BODY_PARTS);
        for (size_t at = 0; at < message->parts->n_parts; at++)
            CHECK_EQ(message->parts->parts[at]->rank, rank++);
        peer_msg_free(message);
    }
}

static void nodes_gather(void)
{
    for (uint32_t index = 0; index < shape.nodes; index++) {
        if (is_child(index)) {
            peer_call(index, FERRY__PEER_HELLO__PURPOSE__CONTROL);
            parts_send(index, subtree_of(index));
        }
    }
    if (shape.own) {
        peer_call(0, FERRY__PEER_HELLO__PURPOSE__CONTROL);
        parts_expect(0, subtree_of(shape.own));
        parts_send(0, subtree_of(0));
    }
    parts_expect(shape.own + 1, subtree_of(0));
}

/* One child reports that all other fake ranks have failed and aborted, and a new link gets that in pieces. */
static void nodes_abort(void)
{
    enum { PIECE = 4096 };
    uint32_t child = shape.own + 1, ranks[PIECE], causes[PIECE], count = 0;
    Ferry__FailureUpdate update = FERRY__FAILURE_UPDATE__INIT;
    update.ranks = update.failed = ranks;
    update.causes = causes;
    for (uint32_t rank = (child + 1) * EACH; rank < shape.nodes * EACH; count += update.n_ranks) {
        for (update.n_ranks = 0; update.n_ranks < PIECE && rank < shape.nodes * EACH; update.n_ranks++) {
            ranks[update.n_ranks] = rank++;
            causes[update.n_ranks] = FAILURE_PEER_ABORTED;
        }
        update.n_causes = update.n_failed = update.n_ranks;
        fake_peer_send(&fake_peers[child], &PEER_MSG(FAILURE_UPDATE, failure_update, &update)->base);
    }
    peer_call(child, FERRY__PEER_HELLO__PURPOSE__CONTROL);
    parts_expect(child, subtree_of(0));
    for (uint32_t departed = 0, failed = 0; departed < count || failed < count;) {
        Ferry__PeerMsg *message = message_expect(child, FERRY__PEER_MSG__BODY_FAILURE_UPDATE);
        departed += message->failure_update->n_ranks;
        failed += message->failure_update->n_failed;
        peer_msg_free(message);
    }
}

static void fake_peers_play(struct rank *rank)
{
    pid_t daemon = ferryctl_daemon_pid();
    long long ranks = (long long)shape.nodes * EACH;
    nodes_join();
    nodes_gather();
    rank_barrier(rank);
    CHECK_EVENTUALLY(status_number("peer_connections") <= 2 * (TREE_FANOUT + 1), SOON);
    long long sent = status_number("peer_bytes"), resident = (long long)process_usage(daemon).resident_bytes;
    CHECKF(sent <= MOST_SENT_BYTES * ranks, "the daemon sent %lld bytes", sent);
    CHECKF(is_brief() || resident <= MOST_RESIDENT_BYTES * ranks + (16 << 20), "the daemon holds %lld bytes",
           resident);
    nodes_abort();
    rank_barrier(rank);
}

static void attend(struct rank *rank, const ncclUniqueId *unique_id)
{
    struct member *member = NULL;
    struct allgather *all = NULL;
    int ranks = (int)shape.nodes * EACH, last = ranks - 1;
    uint32_t own[ITEM_BYTES / 4] = {shape.own * EACH + (uint32_t)rank->index};
    char host[32];
    CHECK_OK(join_try(unique_id, (int)own[0], ranks, &member));
    CHECK_EQ(member_nodes(member), shape.nodes);
    CHECK_OK(member_allgather(member, &(struct allgather_item){.data = own, .size = sizeof(own)}, &all));
    for (int peer = 0; peer < ranks; peer++) {
        CHECK_EQ(member_peer(member, peer)->node, peer / EACH);
        CHECK_EQ(member_peer(member, peer)->local_rank, peer % EACH);
        CHECK_EQ(*(const uint32_t *)allgather_item(all, peer)->data, peer);
    }
    allgather_free(all);
    snprintf(host, sizeof(host), "remote%04d", last / EACH);
    CHECK_CONTAINS(member_peer(member, last)->host, host);
    CHECK_EQ(member_peer(member, last)->pid, 100000 + last);
    rank_barrier(rank);

    CHECK_EQ(remote_await(member, last), REMOTE_ABORTED);
    CHECK_EVENTUALLY(isset(STATUS_FAILED_RANKS(member_status(member)), last), SOON);
    CHECK_EQ(error_word(member), 0);
    if (rank->index == 0 && shape.own == 0) {
        json_t *comms = ferryctl_json("comms");
        const json_t *row = json_array_get(json_object_get(json_array_get(comms, 0), "ranks"), (size_t)last);
        CHECK_CONTAINS(json_member_string(row, "host"), host);
        json_decref(comms);
    }
    rank_barrier(rank);
    member_free(member, true);
}

static void meet(struct rank *rank)
{
    setting_put("FERRY_PEER_TIMEOUT", "100");
    ncclUniqueId unique_id = id_share(rank);
    id = id_fields(&unique_id);
    if (rank->index == EACH)
        fake_peers_play(rank);
    else
        attend(rank, &unique_id);
}

static void descriptors_require(uint32_t nodes)
{
    struct rlimit limit;
    CHECK(!getrlimit(RLIMIT_NOFILE, &limit));
    if (limit.rlim_max < nodes + SPARE_DESCRIPTORS)
        cr_skip_test("the hard limit on descriptors is below %u", nodes + SPARE_DESCRIPTORS);
    descriptors_limit(nodes + SPARE_DESCRIPTORS, false);
}

static void shape_run(uint32_t nodes, uint32_t own)
{
    shape = (struct shape){nodes, own};
    descriptors_require(nodes);
    job_run(EACH + 1, meet, NULL);
}

Test(scale, the_top_of_1200_nodes_of_8)
{
    shape_run(1200, 0);
}

Test(scale, an_inner_node_of_131072_ranks)
{
    shape_run(is_brief() ? 1200 : LIMIT_NODES, 1);
}

static void overflow(struct rank *rank)
{
    setting_put("FERRY_PEER_TIMEOUT", "100");
    ncclUniqueId unique_id = id_share(rank);
    id = id_fields(&unique_id);
    for (uint32_t index = 0; index <= LIMIT_NODES; index++)
        fake_peer_arrive(peer_call(index, FERRY__PEER_HELLO__PURPOSE__JOIN), id.address, index, index,
                         LIMIT_RANKS);
    Ferry__PeerMsg *message = message_expect(0, FERRY__PEER_MSG__BODY_REFUSAL);
    CHECK_CONTAINS(message->refusal->text, "at most 16384 nodes");
    peer_msg_free(message);
    for (uint32_t index = 0; index <= LIMIT_NODES; index++)
        peer_drop(index);
}

Test(scale, one_node_too_many_is_refused)
{
    if (is_brief())
        cr_skip_test("TEST_BRIEF is set");
    descriptors_require(LIMIT_NODES);
    job_run(1, overflow, NULL);
}
