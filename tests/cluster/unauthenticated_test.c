/* Callers that do not belong, or that send what they should not, to a daemon that the test started. */
#include "tests/cluster/fake_peer.h"

#include <sys/socket.h>

TestSuite(unauthenticated, .timeout = TEST_SECONDS);

static void end_expect(struct fake_peer *fake_peer, const char *counter, long long count)
{
    CHECK(!fake_peer_receive(fake_peer));
    close(fake_peer->socket);
    CHECK_EQ(status_number(counter), count);
}

static void bytes_send(struct fake_peer *fake_peer, const struct unique_id *id, const void *bytes,
                       size_t size)
{
    fake_peer_connect(fake_peer, id, FERRY__PEER_HELLO__PURPOSE__JOIN);
    CHECK_EQ(send(fake_peer->socket, bytes, size, MSG_NOSIGNAL), size);
}

static void hellos_spoil(const struct unique_id *id)
{
    struct fake_peer fake_peer;
    fake_peer_connect(&fake_peer, id, FERRY__PEER_HELLO__PURPOSE__JOIN);
    fake_peer.hello.alias++;
    CHECK_EQ(fake_peer_hello(&fake_peer), FERRY__CHALLENGE__REJECT__UNKNOWN);
    end_expect(&fake_peer, "dropped_unknown", 1);

    fake_peer_connect(&fake_peer, id, FERRY__PEER_HELLO__PURPOSE__JOIN);
    fake_peer.hello.target++;
    CHECK_EQ(fake_peer_hello(&fake_peer), FERRY__CHALLENGE__REJECT__NOT_ME);
    end_expect(&fake_peer, "dropped_unknown", 2);

    fake_peer_connect(&fake_peer, id, FERRY__PEER_HELLO__PURPOSE__JOIN);
    fake_peer.hello.version = fake_peer.hello.oldest = 99;
    CHECK_EQ(fake_peer_hello(&fake_peer), FERRY__CHALLENGE__REJECT__VERSION);
    end_expect(&fake_peer, "dropped_unknown", 3);
}

static void unauthenticated_call(const struct unique_id *id)
{
    static const char http[] = "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n";
    struct fake_peer fake_peer;
    bytes_send(&fake_peer, id, http, strlen(http));
    end_expect(&fake_peer, "dropped_malformed", 1);
    bytes_send(&fake_peer, id, "\0\0\0\3\377\377\377", 7);
    end_expect(&fake_peer, "dropped_malformed", 2);
    bytes_send(&fake_peer, id, "\0\0\0\100abc", 7);
    shutdown(fake_peer.socket, SHUT_WR);
    end_expect(&fake_peer, "dropped_cut_short", 1);

    fake_peer_connect(&fake_peer, id, FERRY__PEER_HELLO__PURPOSE__JOIN);
    CHECK_EQ(fake_peer_hello(&fake_peer), -1);
    CHECK(!fake_peer_prove(&fake_peer, (uint8_t[PROTOCOL_SECRET_BYTES]){1}));
    end_expect(&fake_peer, "dropped_unproven", 1);

    /* A proof that was right once is not right again. */
    struct fake_peer first;
    fake_peer_connect(&first, id, FERRY__PEER_HELLO__PURPOSE__JOIN);
    CHECK(fake_peer_hello(&first) == -1 && fake_peer_prove(&first, id->secret));
    close(first.socket);
    fake_peer_connect(&fake_peer, id, FERRY__PEER_HELLO__PURPOSE__JOIN);
    CHECK_EQ(fake_peer_hello(&fake_peer), -1);
    first.socket = fake_peer.socket;
    CHECK(!fake_peer_prove(&first, id->secret));
    end_expect(&fake_peer, "dropped_unproven", 2);
    hellos_spoil(id);
}

/* Rank 1 is already waiting at the root when they come. */
static void intrude(struct rank *rank)
{
    struct member *member = NULL;
    struct fake_peer silent, late;
    ncclUniqueId id = id_share(rank);
    struct unique_id fields = id_fields(&id);
    if (rank->index == 0) {
        CHECK_EVENTUALLY(status_number("peer_admitted") == 1, SOON);
        fake_peer_connect(&silent, &fields, FERRY__PEER_HELLO__PURPOSE__JOIN);
        unauthenticated_call(&fields);
    }
    CHECK_OK(join_try(&id, rank->index, 2, &member));
    if (rank->index == 0) {
        /* Once the communicator has formed, the id's secret opens no stream. */
        fake_peer_connect(&late, &fields, FERRY__PEER_HELLO__PURPOSE__DATA);
        late.hello.node = 1;
        CHECK(fake_peer_hello(&late) == -1 && !fake_peer_prove(&late, fields.secret));
        end_expect(&late, "dropped_unproven", 3);
        end_expect(&silent, "dropped_silent", 1);
    }
    exchange_check(member, rank->index, 2, 0);
    CHECK_EQ(error_word(member), 0);
    member_free(member, false);
}

Test(unauthenticated, are_dropped_and_counted_and_disturb_no_job)
{
    job_run_on(2, 2, intrude, NULL);
}

static void call_with_other_version(struct rank *rank)
{
    struct member *member = NULL;
    struct fake_peer fake_peer;
    setenv("FERRY_CONNECT_TIMEOUT", "0.5", 1);
    ncclUniqueId id = id_share(rank);
    struct unique_id fields = id_fields(&id);
    fake_peer_connect(&fake_peer, &fields, FERRY__PEER_HELLO__PURPOSE__JOIN);
    fake_peer.hello.version = fake_peer.hello.oldest = 99;
    CHECK_EQ(fake_peer_hello(&fake_peer), FERRY__CHALLENGE__REJECT__VERSION);
    close(fake_peer.socket);
    CHECK_FAILS(join_try(&id, 0, 2, &member), ncclInvalidUsage, "version 99 of the network protocol");
    member_free(member, false);
}

Test(unauthenticated, of_another_version_limit_the_wait_of_the_ranks_at_the_root)
{
    job_run_on(1, 1, call_with_other_version, NULL);
}

/* Node 0's daemon has room for 32 unauthenticated connections. */
static void crowd(struct rank *rank)
{
    enum { CALLERS = 60 };
    static struct fake_peer callers[CALLERS];
    struct member *member = NULL;
    if (rank->index == 0)
        descriptors_limit(128, true);
    ncclUniqueId id = id_share(rank);
    struct unique_id fields = id_fields(&id);
    for (int caller = 0; rank->index == 1 && caller < 3 * CALLERS; caller++)
        fake_peer_connect(&callers[caller % CALLERS], &fields, FERRY__PEER_HELLO__PURPOSE__JOIN);
    CHECK_OK(join_try(&id, rank->index, 2, &member));
    exchange_check(member, rank->index, 2, 0);
    if (rank->index == 0)
        CHECK(status_number("dropped_silent") >= 3 * CALLERS - 32);
    rank_barrier(rank);
    member_free(member, false);
}

Test(unauthenticated, silent_ones_keep_nobody_out)
{
    job_run_on(2, 2, crowd, NULL);
}

static void misdirect(struct rank *rank)
{
    ncclUniqueId id = id_share(rank);
    struct unique_id fields = id_fields(&id);
    fields.node += (uint64_t)rank->index;
    memcpy(&id, &fields, sizeof(id));
    CHECK_FAILS(join_try(&id, rank->index, 2, NULL), rank->index ? ncclInvalidUsage : ncclRemoteError,
                "disagree on its root");
}

Test(unauthenticated, a_daemon_does_not_call_itself_for_a_damaged_id)
{
    job_run(2, misdirect, NULL);
}

static void misbehave(struct rank *rank)
{
    (void)rank;
    struct fake_peer fake_peer;
    ncclUniqueId id;
    CHECK_OK(unique_id_make(&id));
    struct unique_id fields = id_fields(&id);
    for (int round = 1; round <= 3; round++) {
        fake_peer_connect(&fake_peer, &fields, FERRY__PEER_HELLO__PURPOSE__JOIN);
        CHECK(fake_peer_hello(&fake_peer) == -1 && fake_peer_prove(&fake_peer, fields.secret));
        if (round == 1)
            CHECK_EQ(send(fake_peer.socket, "\0\1\0\1", 4, MSG_NOSIGNAL), 4);
        else if (round == 2)
            fake_peer_arrive(&fake_peer, fields.address, 1, 2, 2);
        else
            fake_peer_send(
                &fake_peer,
                &PEER_MSG(PARTS, parts, &(Ferry__AllgatherParts)FERRY__ALLGATHER_PARTS__INIT)->base);
        end_expect(&fake_peer, "dropped_malformed", round);
    }
    struct member *member = NULL;
    CHECK_OK(join_try(&id, 0, 1, &member));
    member_free(member, false);
}

Test(unauthenticated, knowing_the_secret_lifts_no_bound)
{
    job_run(1, misbehave, NULL);
}

Test(unauthenticated, a_damaged_rank_table_parses_within_bounds_or_not_at_all)
{
    Ferry__RankInfo rank_infos[2] = {FERRY__RANK_INFO__INIT, FERRY__RANK_INFO__INIT},
                    *list[] = {&rank_infos[0], &rank_infos[1]};
    Ferry__NodeInfo node_info = FERRY__NODE_INFO__INIT, *node_infos = &node_info;
    Ferry__RankTable rank_table = FERRY__RANK_TABLE__INIT;
    rank_infos[1].rank = 1;
    node_info.host = "a";
    node_info.address = (ProtobufCBinaryData){sizeof(struct address), (uint8_t[sizeof(struct address)]){4}};
    node_info.n_ranks = 2;
    node_info.ranks = list;
    rank_table.n_nodes = 1;
    rank_table.nodes = &node_infos;
    CHECK(nodes_are_complete(&node_infos, 1, 2) && !nodes_are_complete(&node_infos, 1, 3) &&
          !nodes_are_complete(&node_infos, 1, 1));

    uint8_t data[256];
    size_t size = ferry__peer_msg__pack(PEER_MSG(RANK_TABLE, rank_table, &rank_table), data), whole = 0,
           refused = 0;
    for (size_t change = 0; change < 256 * size; change++) {
        data[change / 256] ^= (uint8_t)change;
        Ferry__PeerMsg *parsed = peer_msg_parse(&ferry__peer_msg__descriptor, data, size);
        data[change / 256] ^= (uint8_t)change;
        refused += !parsed;
        if (parsed && parsed->body_case == FERRY__PEER_MSG__BODY_RANK_TABLE &&
            nodes_are_complete(parsed->rank_table->nodes, parsed->rank_table->n_nodes, 2)) {
            CHECK(parsed->rank_table->nodes[0]->ranks[0]->rank == 0 &&
                  parsed->rank_table->nodes[0]->ranks[1]->rank == 1);
            whole++;
        }
        peer_msg_free(parsed);
    }
    CHECK(whole > size && refused > size);
}
