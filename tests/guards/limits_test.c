/* Each limit on what a client asks is reached, and the refusal past it has its value. */
#include "tests/guards/bystander.h"

#include "ipc/region_table.h"
#include "tests/guards/requests.h"

#include <sys/resource.h>

enum { PAGE = 4096 };

static uint64_t node;
static int page;

static void limits_open(void)
{
    guards_open();
    daemon_start(NULL);
    CHECK(!close(wire_hello(&node)));
    page = memfd_marked(STATUS_PAGE_BYTES, 0);
}

TestSuite(limits, .timeout = TEST_SECONDS, .init = limits_open);

/* It lasts until the next call. */
static char *text_of(size_t length)
{
    static char text[LIMIT_FRAME_BYTES];
    text[length] = '\0';
    return memset(text, 'x', length);
}

static void member_add(int socket, uint64_t number)
{
    Ferry__Join join = wire_join(node);
    join.member_id = number;
    wire_send(socket, REQUEST(JOIN, join, &join), page);
    wire_expect(socket, FERRY__NOTIFICATION__BODY_JOINED);
}

static const char *refusal_expect(int socket)
{
    return wire_expect(socket, FERRY__NOTIFICATION__BODY_REFUSAL)->refusal->text;
}

Test(limits, a_frame_and_a_share_may_be_as_large_as_stated)
{
    Ferry__Hello hello = hello_of(1);
    hello.release = text_of(60000);
    hello.release =
        text_of(60000 + LIMIT_FRAME_BYTES - ferry__request__get_packed_size(REQUEST(HELLO, hello, &hello)));
    CHECK_EQ(ferry__request__get_packed_size(REQUEST(HELLO, hello, &hello)), LIMIT_FRAME_BYTES);
    int socket = wire_open();
    wire_send(socket, REQUEST(HELLO, hello, &hello), -1);
    wire_expect(socket, FERRY__NOTIFICATION__BODY_WELCOME);

    Ferry__AllgatherInput share = FERRY__ALLGATHER_INPUT__INIT;
    share.member_id = 1;
    share.data =
        (ProtobufCBinaryData){LIMIT_ALLGATHER_ITEM_BYTES, (uint8_t *)text_of(LIMIT_ALLGATHER_ITEM_BYTES)};
    wire_send(socket = wire_joined(), REQUEST(ALLGATHER, allgather, &share), -1);
    CHECK_EQ(wire_expect(socket, FERRY__NOTIFICATION__BODY_ALLGATHER_LOCAL)->allgather_local->data.len,
             LIMIT_ALLGATHER_ITEM_BYTES);
}

Test(limits, ranks_of_a_communicator_and_of_its_node)
{
    int socket = wire_hello(NULL);
    Ferry__Join join = wire_join(node);
    join.ranks = LIMIT_RANKS + 1;
    wire_send(socket, REQUEST(JOIN, join, &join), page);
    CHECK_CONTAINS(refusal_expect(socket), "at most 131072 ranks");
    for (join.ranks--; join.rank < LIMIT_LOCAL_RANKS; join.rank++, join.member_id++)
        wire_send(socket, REQUEST(JOIN, join, &join), page);
    requests_settle(socket);
    wire_send(socket, REQUEST(JOIN, join, &join), page);
    CHECK_CONTAINS(refusal_expect(socket), "at most 64 ranks on one node");
}

Test(limits, peers_of_a_local_group)
{
    Ferry__Peer list[LIMIT_LOCAL_RANKS + 1], *peers[LIMIT_LOCAL_RANKS + 1];
    Ferry__LocalGroup local_group = FERRY__LOCAL_GROUP__INIT;
    Ferry__Join join = wire_join(node);
    for (uint32_t at = 0; at <= LIMIT_LOCAL_RANKS; at++) {
        ferry__peer__init(peers[at] = &list[at]);
        list[at].process = 1;
        list[at].host = "";
        list[at].rank = at;
    }
    local_group.key = join.secret;
    local_group.peers = peers;
    join.local_group = &local_group;
    local_group.n_peers = join.ranks = LIMIT_LOCAL_RANKS;
    int socket = wire_hello(NULL);
    wire_send(socket, REQUEST(JOIN, join, &join), page);
    requests_settle(socket);
    local_group.n_peers = ++join.ranks;
    join.member_id++;
    wire_send(socket, REQUEST(JOIN, join, &join), page);
    wire_expect_end(socket, "1 to 64 ranks");
}

/* The rows of a process count through its members. Each segment is serial 1. */
static void region_send(int socket, uint32_t index, size_t segments, char *text)
{
    Ferry__RegionName name = FERRY__REGION_NAME__INIT;
    Ferry__Extent extent = FERRY__EXTENT__INIT;
    Ferry__Region region = FERRY__REGION__INIT;
    name.member_id = 1 + index / REGION_TABLE_MAX_ROWS;
    name.row = index % REGION_TABLE_MAX_ROWS;
    extent.kind = text;
    region.name = &name;
    region.extent = &extent;
    region.n_serials = extent.segment_count = (uint32_t)segments;
    region.serials = key_of(0, 1, 0, segments).serials;
    region.staged = *text ? text : NULL;
    wire_send(socket, REQUEST(ADD_REGION, add_region, &region), -1);
}

static const char *region_refusal(int socket)
{
    return wire_expect(socket, FERRY__NOTIFICATION__BODY_REGION_REFUSED)->region_refused->failure;
}

Test(limits, names_and_reasons_are_cut)
{
    int socket = wire_hello(NULL);
    Ferry__Join join = wire_join(node);
    join.name = join.backend = join.bus_id = text_of(20000);
    wire_send(socket, REQUEST(JOIN, join, &join), page);
    wire_expect(socket, FERRY__NOTIFICATION__BODY_JOINED);
    region_send(socket, 0, 0, join.name);

    Ferry__Query query = FERRY__QUERY__INIT;
    query.subject = FERRY__QUERY__SUBJECT__BUFFERS;
    wire_send(socket, REQUEST(QUERY, query, &query), -1);
    const Ferry__BufferReport *buffer =
        wire_expect(socket, FERRY__NOTIFICATION__BODY_REPORT)->report->buffers[0];
    CHECK(strlen(buffer->kind) == LIMIT_NAME_BYTES - 1 && strlen(buffer->reason) == LIMIT_REASON_BYTES - 1);
    query.subject = FERRY__QUERY__SUBJECT__COMMS;
    wire_send(socket, REQUEST(QUERY, query, &query), -1);
    const Ferry__CommReport *comm = wire_expect(socket, FERRY__NOTIFICATION__BODY_REPORT)->report->comms[0];
    const char *names[] = {comm->name, comm->ranks[0]->backend, comm->ranks[0]->bus_id};
    for (size_t i = 0; i < 3; i++)
        CHECK_EQ(strlen(names[i]), LIMIT_NAME_BYTES - 1);
}

Test(limits, a_segments_handle)
{
    int socket = wire_hello(NULL);
    Ferry__Segment segment = FERRY__SEGMENT__INIT;
    segment.handle = (ProtobufCBinaryData){LIMIT_HANDLE_BYTES, (uint8_t *)text_of(LIMIT_HANDLE_BYTES)};
    wire_send(socket, REQUEST(SEGMENT, segment, &segment), -1);
    requests_settle(socket);
    segment.serial++;
    segment.handle.len++;
    wire_send(socket, REQUEST(SEGMENT, segment, &segment), -1);
    wire_expect_end(socket, "more than 256 bytes");
}

Test(limits, segments_of_a_process)
{
    int socket = wire_joined();
    for (uint64_t serial = LIMIT_CLIENT_SEGMENTS; serial >= 1; serial--)
        segment_send(socket, serial, PAGE, -1);
    region_send(socket, 0, 1, "");
    requests_settle(socket);
    member_add(socket, 2);
    segment_send(socket, 0, PAGE, -1);
    line_ask(socket, 1);
    Ferry__KeyAdd add = key_of(KEY_FIRST_FREE, 0, PAGE, 1);
    CHECK_CONTAINS(call_ask(socket, NETWORK_CALL(KEY_ADD, key_add, &add), -1),
                   "at most 131072 registered segments");
}

Test(limits, segments_of_a_registration_and_of_all_of_them)
{
    enum { REGIONS = LIMIT_CLIENT_SEGMENT_USES / LIMIT_REGION_SEGMENTS };
    int socket = wire_joined();
    segment_send(socket, 1, PAGE, -1);
    for (uint32_t index = 0; index < REGIONS; index++)
        region_send(socket, index, LIMIT_REGION_SEGMENTS, "");
    requests_settle(socket);
    region_send(socket, REGIONS, 1, "");
    CHECK_CONTAINS(region_refusal(socket), "at most 4194304 segments over all");
    region_send(socket, REGIONS + 1, LIMIT_REGION_SEGMENTS + 1, "");
    wire_expect_end(socket, "1 to 512");
}

Test(limits, registrations_of_a_process_and_of_a_rank)
{
    int socket = wire_hello(NULL);
    for (uint64_t number = 1; number <= LIMIT_CLIENT_REGIONS / REGION_TABLE_MAX_ROWS + 1; number++)
        member_add(socket, number);
    segment_send(socket, 1, PAGE, -1);
    for (uint32_t index = 0; index < LIMIT_CLIENT_REGIONS; index++)
        region_send(socket, index, 1, "");
    requests_settle(socket);
    region_send(socket, LIMIT_CLIENT_REGIONS, 1, "");
    CHECK_CONTAINS(region_refusal(socket), "at most 262144 registrations");

    Ferry__RegionName name = FERRY__REGION_NAME__INIT;
    Ferry__Extent extent = FERRY__EXTENT__INIT;
    Ferry__Region region = FERRY__REGION__INIT;
    name.member_id = 1;
    name.row = REGION_TABLE_MAX_ROWS;
    extent.kind = region.staged = "";
    region.name = &name;
    region.extent = &extent;
    wire_send(socket, REQUEST(ADD_REGION, add_region, &region), -1);
    wire_expect_end(socket, "at most 32768");
}

Test(limits, queues_of_a_rank_and_of_a_process)
{
    enum { MEMBERS = LIMIT_CLIENT_QUEUES / LIMIT_RANK_QUEUES };
    int socket = wire_hello(NULL), queue = queue_memfd();
    for (uint64_t number = 1; number <= MEMBERS + 1; number++) {
        member_add(socket, number);
        line_ask(socket, number);
    }
    for (uint32_t index = 0; index < LIMIT_CLIENT_QUEUES; index++)
        CHECK(!*queue_ask(socket, 1 + index / LIMIT_RANK_QUEUES, index % LIMIT_RANK_QUEUES, queue));
    CHECK_CONTAINS(queue_ask(socket, 1, LIMIT_RANK_QUEUES, queue), "at most 128 queues");
    CHECK_CONTAINS(queue_ask(socket, MEMBERS + 1, 0, queue), "at most 4096 network queues");
}

Test(limits, settings_of_a_port)
{
    char *settings[LIMIT_NIC_SETTINGS + 1];
    Ferry__NicOptions requested = FERRY__NIC_OPTIONS__INIT;
    Ferry__NetworkCall *probe = NETWORK_CALL(PROBE, probe, &requested);
    int socket = wire_joined();
    for (size_t i = 0; i <= LIMIT_NIC_SETTINGS; i++)
        settings[i] = i ? text_of(LIMIT_SETTING_BYTES - 1) : "NCCL_IB_DISABLE=1";
    requested.settings = settings;
    requested.n_settings = LIMIT_NIC_SETTINGS;
    CHECK(!*call_ask(socket, probe, -1));
    requested.n_settings++;
    CHECK_CONTAINS(call_ask(socket, probe, -1), "at most 64 settings");
    requested.n_settings--;
    text_of(LIMIT_SETTING_BYTES);
    CHECK_CONTAINS(call_ask(socket, probe, -1), "999 bytes");
}

/* The key's number is also its segment's, which the daemon keeps only as a mapping. */
static const char *mapping_ask(int socket, uint32_t key, int fd, uint64_t size, bool awaited)
{
    Ferry__KeyAdd add = key_of(key, key, size, 1);
    Ferry__NetworkCall *call = NETWORK_CALL(KEY_ADD, key_add, &add);
    call->member_id = 1;
    segment_send(socket, key, size, fd);
    if (awaited)
        return call_ask(socket, call, -1);
    wire_send(socket, REQUEST(NETWORK, network, call), -1);
    wire_send(socket, REQUEST(RELEASE_SEGMENT, release_segment, key), -1);
    return "";
}

Test(limits, segments_of_a_key_and_mappings_of_a_process)
{
    int socket = wire_joined();
    line_ask(socket, 1);
    segment_send(socket, 1, PAGE, page);
    Ferry__KeyAdd add = key_of(KEY_ARENA, 1, PAGE, LIMIT_REGION_SEGMENTS + 1);
    CHECK_CONTAINS(call_ask(socket, NETWORK_CALL(KEY_ADD, key_add, &add), -1), "more than 512 segments");
    add = key_of(KEY_ARENA, 1, PAGE, LIMIT_REGION_SEGMENTS);
    CHECK(!*call_ask(socket, NETWORK_CALL(KEY_ADD, key_add, &add), -1));
#ifdef __SANITIZE_THREAD__
    cr_skip_test("ThreadSanitizer needs several mappings for each of the daemon's");
#endif
    for (uint32_t count = 1; count < LIMIT_CLIENT_MAPPINGS; count++)
        mapping_ask(socket, KEY_FIRST_FREE + count, page, PAGE, false);
    requests_settle(socket);
    CHECK_CONTAINS(mapping_ask(socket, KEY_FIRST_FREE, page, PAGE, true), "at most 32768 segments mapped");
}

Test(limits, mapped_bytes_of_a_process)
{
#ifdef __SANITIZE_THREAD__
    cr_skip_test("ThreadSanitizer leaves too little address space");
#endif
    int socket = wire_joined(), sparse = memfd_marked(LIMIT_CLIENT_MAPPED_BYTES, 0);
    line_ask(socket, 1);
    CHECK(!*mapping_ask(socket, KEY_FIRST_FREE, sparse, LIMIT_CLIENT_MAPPED_BYTES, true));
    CHECK_CONTAINS(mapping_ask(socket, KEY_FIRST_FREE + 1, page, PAGE, true), "at most 17592186044416 bytes");
    CHECK_CONTAINS(mapping_ask(socket, KEY_FIRST_FREE + 2, page, -(uint64_t)PAGE, true),
                   "at most 17592186044416");
}

/* Each socket keeps its port from others until the daemon has it too. */
Test(limits, addresses_of_the_daemon)
{
    int socket = wire_hello(NULL), port;
    for (int count = 0; count < LIMIT_ADDRESSES; count++) {
        port_reserve(&port);
        const char *failure = invite_ask(socket, 2 + (uint64_t)count, (unsigned)port)->failure;
        CHECKF(!failure, "%s", failure);
    }
    port_reserve(&port);
    CHECK_CONTAINS(invite_ask(socket, 1, (unsigned)port)->failure, "no more than 64 addresses");
    CHECK(!invite_ask(socket, 1, 0)->failure);
}
