/* Each limit on a daemon that knows a job's secret is reached. Past it only that job fails, with the value.
 */
#include "tests/guards/bystander.h"

#include "daemon/net/tcp/tcp.h"
#include "ipc/status_detail.h"
#include "tests/guards/impostor.h"

#include <sys/socket.h>

enum { PAGE = 4096, KEY_DATA = KEY_FIRST_FREE };

static pid_t daemon_pid;
static struct impostor impostor;
static int control, stream, line;

static void peers_open(void)
{
    guards_open();
    setting_put("NCCL_DEBUG", "WARN");
    daemon_pid = daemon_start(NULL);
}

/* The daemon still takes new jobs. */
static void peers_close(void)
{
    requests_settle(wire_joined());
    CHECK_EQ(ferryctl_daemon_pid(), daemon_pid);
}

TestSuite(peers, .timeout = TEST_SECONDS, .init = peers_open);

static bool log_has(const char *text)
{
    char *log = file_read(sandbox_path("ferryd" PROTOCOL_SUFFIX ".log").text);
    bool has = strstr(log, text);
    free(log);
    return has;
}

static void failure_await(const char *text)
{
    CHECK_EVENTUALLY(FAILURE_CAUSE(__atomic_load_n(&impostor.status->error, __ATOMIC_ACQUIRE)), SOON);
    CHECK_EVENTUALLY(log_has(text), SOON);
    peers_close();
}

static int stream_open(uint32_t tag)
{
    return impostor_call(&impostor, FERRY__PEER_HELLO__PURPOSE__DATA, tag).socket;
}

/* The stripes are never read. */
static void link_open(uint32_t stripes)
{
    uint32_t hello[] = {TCP_VERSION, stripes};
    impostor_form(&impostor, 2);
    line = line_ask(impostor.client, 1);
    control = stream_open(TAG_CONTROL);
    link_message_send(
        control, LINK_MESSAGE(TRANSPORT, transport, ((ProtobufCBinaryData){sizeof hello, (void *)hello})));
    stream = stream_open(TAG_TRANSPORT);
    for (uint32_t stripe = 1; stripe <= stripes; stripe++)
        stream_open(TAG_TRANSPORT + stripe);
}

static Ferry__KeyName name_of(uint32_t rank, uint32_t key)
{
    Ferry__KeyName name = FERRY__KEY_NAME__INIT;
    name.rank = rank;
    name.key = key;
    return name;
}

static bool ask_send(uint32_t key)
{
    Ferry__KeyName name = name_of(1, key);
    return link_message_send(control, LINK_MESSAGE(KEY_LOOKUP, key_lookup, &name));
}

/* The link is open, and all that was sent on its control socket before has been heard. */
static uint64_t key_lookup(uint32_t key)
{
    ask_send(key);
    const Ferry__LinkMessage *message;
    while ((message = link_message_receive(control))->body_case != FERRY__LINK_MESSAGE__BODY_KEY_EXPORT)
        ;
    return message->key_export->export_id;
}

static void key_add(uint32_t key, uint64_t segment_size, size_t segments)
{
    static bool cached;
    if (!cached)
        segment_send(impostor.client, 1, segment_size, memfd_marked(segment_size, 0));
    cached = true;
    Ferry__KeyAdd add = key_of(key, 1, segment_size, segments);
    CHECK(!*call_ask(impostor.client, NETWORK_CALL(KEY_ADD, key_add, &add), -1));
}

static void reads_send(uint64_t export_id, uint32_t size, size_t count)
{
    struct tcp_frame frames[LIMIT_LINK_READS];
    for (size_t i = 0; i < count; i++)
        frames[i] = (struct tcp_frame){.op = FRAME_READ, .size = size, .export_id = export_id};
    CHECK_EQ(send(stream, frames, count * sizeof *frames, MSG_NOSIGNAL), count * sizeof *frames);
}

static void answers_read(size_t bytes)
{
    static char answers[LIMIT_LINK_READS * (sizeof(struct tcp_frame) + 8)];
    CHECK_EQ(recv(stream, answers, bytes, MSG_WAITALL), bytes);
}

Test(peers, answers_do_not_pile_up_behind_a_stripe_that_is_never_read)
{
    enum { STUCK = 16, ROUNDS = 200 };
    link_open(1);
    key_add(KEY_DATA, TRANSFER_MAX_BYTES, 1);
    uint64_t export_id = key_lookup(KEY_DATA);
    reads_send(export_id, TRANSFER_MAX_BYTES, STUCK);
    answers_read(STUCK * sizeof(struct tcp_frame));
    struct process_usage before = process_usage(daemon_pid);
    for (int round = 0; round < ROUNDS; round++) {
        reads_send(export_id, 8, LIMIT_LINK_READS);
        answers_read(LIMIT_LINK_READS * (sizeof(struct tcp_frame) + 8));
    }
    growth_check(daemon_pid, before, ROUNDS * LIMIT_LINK_READS * sizeof(struct tx_frame) / 3);
    peers_close();
}

/* The sockets' buffers take the first few answers. */
Test(peers, unanswered_reads)
{
    link_open(0);
    key_add(KEY_DATA, TRANSFER_MAX_BYTES, 1);
    uint64_t export_id = key_lookup(KEY_DATA);
    reads_send(export_id, TRANSFER_MAX_BYTES, LIMIT_LINK_READS);
    answers_read(1);
    key_lookup(KEY_DATA);
    reads_send(export_id, TRANSFER_MAX_BYTES, 32);
    failure_await("more than 1024 reads");
}

Test(peers, the_size_of_a_transfer)
{
    link_open(0);
    key_add(KEY_DATA, 2 * TRANSFER_MAX_BYTES, 1);
    reads_send(key_lookup(KEY_DATA), TRANSFER_MAX_BYTES + 1, 1);
    failure_await("at most 4 MiB");
}

Test(peers, the_size_of_a_message)
{
    /* Its length, and then one field of a kind that this release ignores. */
    static uint8_t longest[4 + LIMIT_FRAME_BYTES] = {0, 0, 1, 0, 15 << 3 | 2, 0xfc, 0xff, 0x03};
    link_open(0);
    CHECK_EQ(send(control, longest, sizeof longest, MSG_NOSIGNAL), sizeof longest);
    key_lookup(KEY_DATA);
    CHECK_EQ(send(control, &(uint32_t){LIMIT_FRAME_BYTES + 1}, 4, MSG_NOSIGNAL), 4);
    failure_await("more than 65536 bytes");
}

Test(peers, the_size_of_a_transports_message)
{
    static uint32_t hello[TRANSPORT_MESSAGE_BYTES / 4 + 1] = {TCP_VERSION};
    Ferry__LinkMessage *message =
        LINK_MESSAGE(TRANSPORT, transport, ((ProtobufCBinaryData){TRANSPORT_MESSAGE_BYTES, (void *)hello}));
    impostor_form(&impostor, 2);
    line_ask(impostor.client, 1);
    link_message_send(control = stream_open(TAG_CONTROL), message);
    key_lookup(KEY_DATA);
    message->transport.len++;
    link_message_send(control, message);
    failure_await("more than 4096 bytes");
}

static void bounce_request_send(uint64_t id)
{
    Ferry__KeyName name = name_of(1, KEY_DATA);
    Ferry__BounceRequest bounce = FERRY__BOUNCE_REQUEST__INIT;
    bounce.id = id;
    bounce.name = &name;
    link_message_send(control, LINK_MESSAGE(BOUNCE_REQUEST, bounce_request, &bounce));
}

Test(peers, bounce_requests)
{
    link_open(0);
    for (uint64_t id = 1; id <= LIMIT_LINK_BOUNCES; id++)
        bounce_request_send(id);
    key_lookup(KEY_DATA);
    bounce_request_send(0);
    failure_await("more than 32768 bounce requests");
}

Test(peers, answers_left_unread_on_a_wire)
{
    enum { EXPORT_BYTES = 9 * LIMIT_REGION_SEGMENTS + 32 };
    link_open(0);
    key_add(KEY_DATA, PAGE, LIMIT_REGION_SEGMENTS);
    int asks = LIMIT_LINK_UNREAD_BYTES / EXPORT_BYTES;
    for (int count = 0; count < asks; count++)
        ask_send(KEY_DATA);
    for (int count = 0; count < asks; count++)
        CHECK(link_message_receive(control)->key_export);
    for (int count = 0; count < 2 * asks && ask_send(KEY_DATA); count++)
        ;
    failure_await("32 MiB of messages unread");
}

/* The rank removes each key, and so pays for none, while the other end never lets go of them. */
Test(peers, exports_that_are_never_released)
{
    link_open(0);
    for (int count = 0; count < LIMIT_COMM_EXPORTS / LIMIT_REGION_SEGMENTS; count++) {
        key_add(KEY_DATA, PAGE, LIMIT_REGION_SEGMENTS);
        CHECK(key_lookup(KEY_DATA));
        CHECK(!*call_ask(impostor.client, NETWORK_CALL(KEY_REMOVE, key_remove, KEY_DATA), -1));
    }
    key_add(KEY_DATA, PAGE, 1);
    CHECK(!*status_detail(impostor.status));
    ask_send(KEY_DATA);
    failure_await("at most 2097152 segments exported");
    CHECK_CONTAINS(status_detail(impostor.status), "at most 2097152 segments exported");
}

/* Each queue has a put on its way that is never confirmed. */
Test(peers, closed_queues_with_work_in_flight)
{
    link_open(0);
    Ferry__KeyName name = name_of(0, KEY_DATA);
    Ferry__ExportExtent piece = FERRY__EXPORT_EXTENT__INIT, *extents = &piece;
    Ferry__KeyExport exported = FERRY__KEY_EXPORT__INIT;
    piece.size = 8;
    exported.name = &name;
    exported.n_extents = 1;
    exported.extents = &extents;
    for (int count = 0; count < LIMIT_RANK_BUSY_QUEUES; count++) {
        struct wqe put = {.op = WQE_PUT_VALUE, .size = 8, .remote_key = KEY_DATA, .stamp = QUEUE_STAMP(0)};
        int queue = queue_memfd();
        CHECK_EQ(pwrite(queue, &put, sizeof put, offsetof(struct queue_page, slots)), sizeof put);
        CHECK(!*queue_ask(impostor.client, 1, 0, queue) && !close(queue));
        if (count == 0)
            CHECK(link_message_receive(control)->key_lookup &&
                  link_message_send(control, LINK_MESSAGE(KEY_EXPORT, key_export, &exported)));
        answers_read(sizeof(struct tcp_frame));
        CHECK(!*call_ask(impostor.client, NETWORK_CALL(QUEUE_CLOSE, queue_close, 0), -1));
    }
    CHECK_CONTAINS(queue_ask(impostor.client, 1, 0, queue_memfd()), "at most 256 queues");
    peers_close();
}

Test(peers, connections_of_a_link)
{
    link_open(MAX_STRIPES);
    stream_open(TAG_CONTROL);
    key_lookup(KEY_DATA);
    stream_open(TAG_CONTROL);
    failure_await("at most 19 connections");
}

/* As when both nodes dial at once, and the other has lost its last rank before the slower call arrives. */
Test(peers, a_link_outlasts_a_failed_dial_that_it_does_not_need)
{
    struct wqe put = {.op = WQE_PUT_VALUE, .size = 8, .remote_key = KEY_DATA, .stamp = QUEUE_STAMP(0)};
    impostor_form(&impostor, 2);
    line_ask(impostor.client, 1);
    int queue = queue_memfd();
    CHECK_EQ(pwrite(queue, &put, sizeof put, offsetof(struct queue_page, slots)), sizeof put);
    CHECK(!*queue_ask(impostor.client, 1, 0, queue));
    int dial = impostor_accept(&impostor, FERRY__PEER_HELLO__PURPOSE__DATA);
    control = stream_open(TAG_CONTROL);
    CHECK(link_message_receive(control)->key_lookup);

    uint32_t bad_header = UINT32_MAX;
    CHECK_EQ(send(dial, &bad_header, sizeof bad_header, MSG_NOSIGNAL), sizeof bad_header);
    CHECK_EQ(recv(dial, &bad_header, 1, 0), 0);
    key_add(KEY_DATA, PAGE, 1);
    CHECK(key_lookup(KEY_DATA));
    peers_close();
}

static void share_send(size_t size, uint64_t round)
{
    static uint8_t data[LIMIT_ALLGATHER_ITEM_BYTES];
    Ferry__AllgatherInput share = FERRY__ALLGATHER_INPUT__INIT;
    share.member_id = 1;
    share.round = round;
    share.data = (ProtobufCBinaryData){size, data};
    wire_send(impostor.client, REQUEST(ALLGATHER, allgather, &share), -1);
}

/* The other node is not known to be gone, but its ranks have failed and will never bring their shares. */
Test(peers, a_failed_link_ends_an_exchange)
{
    link_open(0);
    share_send(1, 0);
    requests_settle(impostor.client);
    CHECK_EQ(send(control, &(uint32_t){UINT32_MAX}, sizeof(uint32_t), MSG_NOSIGNAL), sizeof(uint32_t));
    const char *text = wire_expect(impostor.client, FERRY__NOTIFICATION__BODY_REFUSAL)->refusal->text;
    CHECK_CONTAINS(text, "rank 0 ");
    CHECK_CONTAINS(text, "cannot be reached");
    peers_close();
}

Test(peers, all_shares_of_an_exchange)
{
    enum { RANKS = 2048, MOST = LIMIT_ALLGATHER_BYTES / RANKS };
    impostor_form(&impostor, RANKS);
    share_send(MOST, 0);
    requests_settle(impostor.client);
    impostor_form(&impostor, RANKS);
    share_send(MOST + 1, 0);
    wire_expect_end(impostor.client, "16 MiB");
    peers_close();
}

/* The coordinator sends its share, and reads none. Returns whether the exchange succeeded. */
static bool round_try(const struct fake_peer *control_link, uint64_t round)
{
    uint8_t frame[64];
    Ferry__AllgatherPart part = FERRY__ALLGATHER_PART__INIT, *list = &part;
    Ferry__AllgatherParts parts = FERRY__ALLGATHER_PARTS__INIT;
    parts.round = round;
    parts.n_parts = 1;
    parts.parts = &list;
    share_send(LIMIT_ALLGATHER_ITEM_BYTES, round);
    send(control_link->socket, frame, peer_msg_pack(&PEER_MSG(PARTS, parts, &parts)->base, frame),
         MSG_NOSIGNAL);
    if (wire_next(impostor.client)->body_case != FERRY__NOTIFICATION__BODY_ALLGATHER_GLOBAL)
        return false;
    wire_expect(impostor.client, FERRY__NOTIFICATION__BODY_ALLGATHER_LOCAL);
    wire_send(impostor.client, REQUEST(ALLGATHER_ACK, allgather_ack, 1), -1);
    return wire_next(impostor.client)->body_case == FERRY__NOTIFICATION__BODY_ALLGATHER_DONE;
}

Test(peers, shares_left_unread_by_the_coordinator)
{
    enum { ROUNDS = LIMIT_PEER_UNREAD_BYTES / (LIMIT_ALLGATHER_ITEM_BYTES + 32) };
    impostor_form(&impostor, 2);
    struct fake_peer control_link = impostor_call(&impostor, FERRY__PEER_HELLO__PURPOSE__CONTROL, 0);
    uint64_t round = 0;
    while (round < 2 * ROUNDS && round_try(&control_link, round))
        round++;
    CHECK(round >= ROUNDS && round < 2 * ROUNDS);
    failure_await("more than 48 MiB of messages unread");
}

/* With a field that this release does not know. */
static void padded_arrival_send(const struct fake_peer *fake_peer, size_t node_info_bytes, size_t host_bytes)
{
    static uint8_t padding[1024];
    ProtobufCMessageUnknownField unknown = {100, PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED, 0, padding};
    Ferry__RankInfo rank_info = FERRY__RANK_INFO__INIT, *rank_infos = &rank_info;
    Ferry__NodeInfo node_info = FERRY__NODE_INFO__INIT;
    Ferry__RankJoined arrival = FERRY__RANK_JOINED__INIT;
    node_info.base.n_unknown_fields = 1;
    node_info.base.unknown_fields = &unknown;
    node_info.host = memset((char[LIMIT_NAME_BYTES + 1]){0}, 'x', host_bytes);
    node_info.address = (ProtobufCBinaryData){sizeof impostor.id.address, (uint8_t *)&impostor.id.address};
    node_info.n_ranks = 1;
    node_info.ranks = &rank_infos;
    unknown.len = node_info_bytes - ferry__node_info__get_packed_size(&node_info);
    padding[0] = (uint8_t)(unknown.len - 2) | 0x80;
    padding[1] = (uint8_t)((unknown.len - 2) >> 7);
    arrival.ranks = 1;
    arrival.node = &node_info;
    fake_peer_send(fake_peer, &PEER_MSG(RANK_JOINED, rank_joined, &arrival)->base);
}

static bool arrival_is_taken(uint64_t comm, size_t node_info_bytes, size_t host_bytes)
{
    struct fake_peer fake_peer;
    impostor_meet(&impostor, &fake_peer, comm);
    padded_arrival_send(&fake_peer, node_info_bytes, host_bytes);
    Ferry__PeerMsg *answer = fake_peer_receive(&fake_peer);
    bool taken = answer && answer->body_case == FERRY__PEER_MSG__BODY_RANK_TABLE;
    peer_msg_free(answer);
    return taken;
}

Test(peers, the_description_of_a_node)
{
    enum { MOST = LIMIT_NODE_INFO_BYTES + LIMIT_RANK_INFO_BYTES };
    CHECK(arrival_is_taken(100, MOST, LIMIT_NAME_BYTES - 1));
    CHECK(!arrival_is_taken(101, MOST + 1, LIMIT_NAME_BYTES - 1));
    CHECK(!arrival_is_taken(102, MOST, LIMIT_NAME_BYTES));
    CHECK_EQ(status_number("dropped_malformed"), 2);
    peers_close();
}

Test(peers, the_text_of_a_refusal)
{
    static char text[LIMIT_REFUSAL_BYTES + 1];
    Ferry__Refusal refusal = FERRY__REFUSAL__INIT;
    for (int excess = 0; excess < 2; excess++) {
        struct fake_peer fake_peer;
        refusal.text = memset(text, 'x', LIMIT_REFUSAL_BYTES - 1 + (size_t)excess);
        impostor_meet(&impostor, &fake_peer, 100 + (uint64_t)excess);
        fake_peer_send(&fake_peer, &PEER_MSG(REFUSAL, refusal, &refusal)->base);
        peer_msg_free(fake_peer_receive(&fake_peer));
        CHECK_EQ(status_number("dropped_malformed"), excess);
    }
    peers_close();
}
