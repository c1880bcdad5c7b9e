/* Versions, bad input, limits and users. A client's mistake ends its own connection and nothing else. */
#include "tests/daemon/wire.h"

#include "tests/daemon/sharer.h"
#include "tests/support/random.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/socket.h>

TestSuite(protocol, .timeout = TEST_SECONDS, .init = sandbox_open);

static struct {
    pid_t pid;
    int bystander, descriptors;
} watched;

static const Ferry__Report *report_get(int socket, Ferry__Query__Subject subject)
{
    Ferry__Query query = FERRY__QUERY__INIT;
    query.subject = subject;
    wire_send(socket, REQUEST(QUERY, query, &query), -1);
    return wire_expect(socket, FERRY__NOTIFICATION__BODY_REPORT)->report;
}

static void watch_begin(void)
{
    watched.pid = daemon_start(NULL);
    watched.bystander = wire_joined();
    watched.descriptors = process_usage(watched.pid).descriptors;
}

/* The daemon still serves the bystander, holds nothing more than before, and has not complained. */
static void watch_end(void)
{
    CHECK_EVENTUALLY(report_get(watched.bystander, FERRY__QUERY__SUBJECT__STATUS)->status->clients == 0,
                     SOON);
    CHECK_EQ(report_get(watched.bystander, FERRY__QUERY__SUBJECT__STATUS)->status->comms, 1);
    CHECK_EVENTUALLY(process_usage(watched.pid).descriptors <= watched.descriptors, SOON);
    CHECK(!close(watched.bystander));
    daemon_end(watched.pid, SIGTERM);
    char *log = file_read(sandbox_path("ferryd" PROTOCOL_SUFFIX ".log").text);
    CHECKF(log && !strstr(log, "Sanitizer"), "%s", log);
    free(log);
}

static void refusal_check(int socket, const Ferry__Request *request, int fd, const char *text)
{
    wire_send(socket, request, fd);
    wire_expect_end(socket, text);
}

Test(protocol, the_version_is_checked_first_and_a_refusal_names_both)
{
    watch_begin();
    Ferry__Hello hello = hello_of(1);
    refusal_check(wire_hello(NULL), REQUEST(HELLO, hello, &hello), -1, "come once");

    hello.version = 99;
    hello.release = "9.9";
    refusal_check(wire_open(), REQUEST(HELLO, hello, &hello), -1,
                  "(Ferry 9.9) speaks protocol version 99, and the daemon (Ferry " FERRY_VERSION ") version");
    hello.version = PROTOCOL_VERSION - 1;
    refusal_check(wire_open(), REQUEST(HELLO, hello, &hello), -1, "speaks protocol version");
    refusal_check(wire_open(), REQUEST(RELEASE_SEGMENT, release_segment, 1), -1, "hello must be the first");
    watch_end();
}

Test(protocol, frames_that_are_cut_short_too_long_or_noise_end_the_connection)
{
    static uint8_t bytes[LIMIT_FRAME_BYTES + 1];
    watch_begin();
    int silent = wire_open(), fd = memfd_marked(8, 0);
    Ferry__Join join = wire_join(0);
    size_t size = ferry__request__pack(REQUEST(JOIN, join, &join), bytes);
    for (size_t cut = 1; cut < size; cut++) {
        int socket = wire_joined();
        CHECK_EQ(frame_send_packed(socket, bytes, cut, &fd, 1), 0);
        wire_expect_end(socket, "not a request");
    }

    int socket = wire_hello(NULL);
    CHECK_EQ(send(socket, bytes, sizeof(bytes), 0), sizeof(bytes));
    wire_expect_end(socket, "more than 65536 bytes");

    struct random random = random_open(0);
    for (int round = 0; round < 200; round++) {
        random_fill(&random, bytes, size = random_size(&random, 1, LIMIT_FRAME_BYTES));
        CHECK_EQ(frame_send_packed(socket = wire_joined(), bytes, size, &fd, 1), 0);
        CHECK(!close(socket));
    }
    CHECK(!close(silent));
    watch_end();
}

Test(protocol, bad_joins_and_shares_are_refused)
{
    static uint8_t data[LIMIT_ALLGATHER_ITEM_BYTES + 1];
    watch_begin();
    int page = memfd_marked(STATUS_PAGE_BYTES, 0);
    Ferry__Join join = wire_join(0);
    refusal_check(wire_hello(NULL), REQUEST(JOIN, join, &join), -1, "without a status page");
    refusal_check(wire_joined(), REQUEST(JOIN, join, &join), page, "in use");
    Ferry__LocalGroup local_group = FERRY__LOCAL_GROUP__INIT;
    join.local_group = &local_group;
    refusal_check(wire_hello(NULL), REQUEST(JOIN, join, &join), page, "bad local group");
    join.rank = 1;
    refusal_check(wire_hello(NULL), REQUEST(JOIN, join, &join), page, "bad rank");

    Ferry__AllgatherInput share = FERRY__ALLGATHER_INPUT__INIT;
    share.member_id = 1;
    share.data = (ProtobufCBinaryData){sizeof(data), data};
    refusal_check(wire_joined(), REQUEST(ALLGATHER, allgather, &share), page, "more than 16384 bytes");
    refusal_check(wire_joined(), REQUEST(FD_ACK, fd_ack, 1), page, "not sent");
    watch_end();
}

/* Cut to a byte, the cause would be FAILURE_NONE. */
Test(protocol, an_unknown_cause_of_departure_counts_as_a_death)
{
    static const uint32_t causes[] = {FAILURE_CAUSES, 256};
    static uint8_t key[PROTOCOL_SECRET_BYTES];
    Ferry__Peer peers[3], *list[3];
    uint64_t node;
    watch_begin();
    int socket = wire_hello(&node), page = memfd_marked(STATUS_PAGE_BYTES, 0);
    const struct status_page *status = mmap(NULL, STATUS_PAGE_BYTES, PROT_READ, MAP_SHARED, page, 0);
    for (uint32_t rank = 0; rank < 3; rank++) {
        ferry__peer__init(list[rank] = &peers[rank]);
        peers[rank].process = 1; /* as in wire_hello() */
        peers[rank].host = "here";
        peers[rank].rank = rank;
        peers[rank].has_departure = rank > 0;
        peers[rank].departure = rank ? causes[rank - 1] : 0;
    }
    Ferry__LocalGroup group = FERRY__LOCAL_GROUP__INIT;
    group.key = (ProtobufCBinaryData){sizeof(key), key};
    group.n_peers = 3;
    group.peers = list;
    Ferry__Join join = wire_join(node);
    join.ranks = 3;
    join.local_group = &group;
    wire_send(socket, REQUEST(JOIN, join, &join), page);
    CHECK_EVENTUALLY(__atomic_load_n(&status->departed, __ATOMIC_ACQUIRE) == 6, SOON);
    CHECK_EQ(status->departures[1], FAILURE_DIED);
    CHECK_EQ(status->departures[2], FAILURE_DIED);
    CHECK(!close(socket));
    watch_end();
}

Test(protocol, memory_that_could_shrink_is_not_mapped)
{
    watch_begin();
    int unsealed = memfd_create("unsealed", MFD_CLOEXEC), ends[2];
    CHECK(!ftruncate(unsealed, REGION_TABLE_MAX_BYTES) && !pipe(ends));
    const int bad[] = {unsealed, memfd_marked(8, 0), ends[0]};
    for (size_t i = 0; i < sizeof(bad) / sizeof(*bad); i++) {
        uint64_t node;
        int socket = wire_hello(&node);
        Ferry__Join join = wire_join(node);
        wire_send(socket, REQUEST(JOIN, join, &join), bad[i]);
        CHECK_CONTAINS(wire_expect(socket, FERRY__NOTIFICATION__BODY_REFUSAL)->refusal->text, "sealed");
        CHECK(!close(socket));
        refusal_check(wire_joined(), REQUEST(ENABLE_IMPORTS, enable_imports, 1), bad[i], "sealed");
    }
    watch_end();
}

Test(protocol, bad_regions_and_answers_are_refused)
{
    watch_begin();
    Ferry__RegionName name = FERRY__REGION_NAME__INIT;
    Ferry__Extent extent = FERRY__EXTENT__INIT;
    Ferry__Region region = FERRY__REGION__INIT;
    name.member_id = extent.segment_count = 1;
    extent.kind = "";
    region.name = &name;
    region.extent = &extent;
    region.n_serials = 1;
    region.serials = &(uint64_t){7};
    int socket = wire_joined();
    wire_send(socket, REQUEST(ADD_REGION, add_region, &region), -1);
    CHECK_CONTAINS(wire_expect(socket, FERRY__NOTIFICATION__BODY_REGION_REFUSED)->region_refused->failure,
                   "lacks");
    refusal_check(socket, REQUEST(ADD_REGION, add_region, &region), -1, "not free");
    extent.segment_count = 2;
    refusal_check(wire_joined(), REQUEST(ADD_REGION, add_region, &region), -1, "number of segments");
    name.row = UINT32_MAX;
    refusal_check(wire_joined(), REQUEST(ADD_REGION, add_region, &region), -1, "not free");

    Ferry__ImportResult answer = FERRY__IMPORT_RESULT__INIT;
    answer.name = &name;
    name.owner = 1;
    refusal_check(wire_joined(), REQUEST(IMPORT_RESULT, import_result, &answer), -1, "does not exist");
    Ferry__Segment segment = FERRY__SEGMENT__INIT;
    segment.has_descriptor = true;
    refusal_check(wire_joined(), REQUEST(SEGMENT, segment, &segment), -1, "bad export");
    watch_end();
}

Test(protocol, a_client_that_never_reads_is_disconnected)
{
    watch_begin();
    Ferry__Query query = FERRY__QUERY__INIT;
    query.subject = FERRY__QUERY__SUBJECT__COMMS;
    int socket = wire_hello(NULL), result = 0;
    for (int sent = 0; !result; sent++) {
        CHECK((size_t)sent < LIMIT_CLIENT_UNREAD_BYTES / sizeof(struct status_page));
        result = frame_send(socket, &REQUEST(QUERY, query, &query)->base, NULL, 0);
    }
    CHECK(result == -EPIPE || result == -ECONNRESET);
    watch_end();
}

Test(protocol, the_limit_on_ranks_is_named)
{
    watch_begin();
    uint64_t node;
    int socket = wire_hello(&node), page = memfd_marked(STATUS_PAGE_BYTES, 0);
    for (uint64_t number = 1; number <= LIMIT_CLIENT_RANKS + 1; number++) {
        Ferry__Join join = wire_join(node);
        join.member_id = number;
        wire_send(socket, REQUEST(JOIN, join, &join), page);
        if (number <= LIMIT_CLIENT_RANKS)
            wire_expect(socket, FERRY__NOTIFICATION__BODY_JOINED);
    }
    CHECK_CONTAINS(wire_expect(socket, FERRY__NOTIFICATION__BODY_REFUSAL)->refusal->text,
                   "at most 4096 ranks");
    CHECK(!close(socket));
    watch_end();
}

static void own_jobs(struct rank *rank)
{
    if (rank->index)
        user_become(60000 + (uid_t)rank->index);
    struct sharer *sharer = sharer_new(join_alone(NULL), 0, 1);
    sharer_open(sharer);
    sharer_try(sharer, 1, 1, "for the test");
    exchange_check(sharer->member, 0, 1, 0);
    rank_barrier(rank);

    int socket = wire_hello(NULL), visible = rank->index ? 1 : rank->count;
    CHECK_EQ(report_get(socket, FERRY__QUERY__SUBJECT__STATUS)->status->comms, visible);
    CHECK_EQ(report_get(socket, FERRY__QUERY__SUBJECT__STATUS)->status->regions, visible);
    CHECK_EQ(report_get(socket, FERRY__QUERY__SUBJECT__BUFFERS)->n_buffers, visible);
    if (rank->index) {
        CHECK_EQ(report_get(socket, FERRY__QUERY__SUBJECT__BUFFERS)->buffers[0]->pid, getpid());
        CHECK_EQ(report_get(socket, FERRY__QUERY__SUBJECT__COMMS)->comms[0]->ranks[0]->pid, getpid());
    }
    rank_barrier(rank);
    sharer_free(sharer);
}

Test(protocol, users_see_their_own_jobs_and_root_sees_all)
{
    users_prepare();
    job_run(3, own_jobs, NULL);
}

static void kept_out(struct rank *rank)
{
    (void)rank;
    ncclUniqueId id;
    user_become(60001);
    CHECK_FAILS(unique_id_make(&id), ncclSystemError, "Permission denied");
}

Test(protocol, a_private_daemon_admits_no_other_user)
{
    users_prepare();
    daemon_end(ferryctl_daemon_pid(), SIGTERM);
    daemon_start(NULL);
    job_run(1, kept_out, NULL);
}
