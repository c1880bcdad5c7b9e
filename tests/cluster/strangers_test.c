/* Callers that do not belong, or that send what they should not, to a daemon that the test started. */
#include "tests/cluster/puppet.h"

#include <sys/socket.h>

TestSuite(strangers, .timeout = TEST_SECONDS);

static void end_expect(struct puppet *puppet, const char *counter, long long count)
{
    CHECK(!puppet_receive(puppet));
    close(puppet->socket);
    CHECK_EQ(status_number(counter), count);
}

static void bytes_send(struct puppet *puppet, const struct unique_id *id, const void *bytes, size_t size)
{
    puppet_connect(puppet, id, FERRY__GREETING__PURPOSE__MEET);
    CHECK_EQ(send(puppet->socket, bytes, size, MSG_NOSIGNAL), size);
}

static void greetings_spoil(const struct unique_id *id)
{
    struct puppet puppet;
    puppet_connect(&puppet, id, FERRY__GREETING__PURPOSE__MEET);
    puppet.greeting.alias++;
    CHECK_EQ(puppet_greet(&puppet), FERRY__CHALLENGE__REBUFF__UNKNOWN);
    end_expect(&puppet, "dropped_unknown", 1);

    puppet_connect(&puppet, id, FERRY__GREETING__PURPOSE__MEET);
    puppet.greeting.callee++;
    CHECK_EQ(puppet_greet(&puppet), FERRY__CHALLENGE__REBUFF__NOT_ME);
    end_expect(&puppet, "dropped_unknown", 2);

    puppet_connect(&puppet, id, FERRY__GREETING__PURPOSE__MEET);
    puppet.greeting.version = puppet.greeting.oldest = 99;
    CHECK_EQ(puppet_greet(&puppet), FERRY__CHALLENGE__REBUFF__VERSION);
    end_expect(&puppet, "dropped_unknown", 3);
}

static void strangers_call(const struct unique_id *id)
{
    static const char http[] = "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n";
    struct puppet puppet;
    bytes_send(&puppet, id, http, strlen(http));
    end_expect(&puppet, "dropped_malformed", 1);
    bytes_send(&puppet, id, "\0\0\0\3\377\377\377", 7);
    end_expect(&puppet, "dropped_malformed", 2);
    bytes_send(&puppet, id, "\0\0\0\100abc", 7);
    shutdown(puppet.socket, SHUT_WR);
    end_expect(&puppet, "dropped_cut_short", 1);

    puppet_connect(&puppet, id, FERRY__GREETING__PURPOSE__MEET);
    CHECK_EQ(puppet_greet(&puppet), -1);
    CHECK(!puppet_prove(&puppet, (uint8_t[PROTOCOL_SECRET_BYTES]){1}));
    end_expect(&puppet, "dropped_unproven", 1);

    /* A proof that was right once is not right again. */
    struct puppet first;
    puppet_connect(&first, id, FERRY__GREETING__PURPOSE__MEET);
    CHECK(puppet_greet(&first) == -1 && puppet_prove(&first, id->secret));
    close(first.socket);
    puppet_connect(&puppet, id, FERRY__GREETING__PURPOSE__MEET);
    CHECK_EQ(puppet_greet(&puppet), -1);
    first.socket = puppet.socket;
    CHECK(!puppet_prove(&first, id->secret));
    end_expect(&puppet, "dropped_unproven", 2);
    greetings_spoil(id);
}

/* Rank 1 is already waiting at the root when they come. */
static void intrude(struct rank *rank)
{
    struct member *member = NULL;
    struct puppet silent, late;
    ncclUniqueId id = id_share(rank);
    struct unique_id fields = id_fields(&id);
    if (rank->index == 0) {
        CHECK_EVENTUALLY(status_number("peer_admitted") == 1, SOON);
        puppet_connect(&silent, &fields, FERRY__GREETING__PURPOSE__MEET);
        strangers_call(&fields);
    }
    CHECK_OK(join_try(&id, rank->index, 2, &member));
    if (rank->index == 0) {
        /* Once the communicator has formed, the id's secret opens no stream. */
        puppet_connect(&late, &fields, FERRY__GREETING__PURPOSE__STREAM);
        late.greeting.node = 1;
        CHECK(puppet_greet(&late) == -1 && !puppet_prove(&late, fields.secret));
        end_expect(&late, "dropped_unproven", 3);
        end_expect(&silent, "dropped_silent", 1);
    }
    exchange_check(member, rank->index, 2, 0);
    CHECK_EQ(error_word(member), 0);
    member_free(member, false);
}

Test(strangers, are_dropped_and_counted_and_disturb_no_job)
{
    job_run_on(2, 2, intrude, NULL);
}

static void call_with_other_version(struct rank *rank)
{
    struct member *member = NULL;
    struct puppet puppet;
    setenv("FERRY_CONNECT_TIMEOUT", "0.5", 1);
    ncclUniqueId id = id_share(rank);
    struct unique_id fields = id_fields(&id);
    puppet_connect(&puppet, &fields, FERRY__GREETING__PURPOSE__MEET);
    puppet.greeting.version = puppet.greeting.oldest = 99;
    CHECK_EQ(puppet_greet(&puppet), FERRY__CHALLENGE__REBUFF__VERSION);
    close(puppet.socket);
    CHECK_FAILS(join_try(&id, 0, 2, &member), ncclInvalidUsage, "version 99 of the network protocol");
    member_free(member, false);
}

Test(strangers, of_another_version_limit_the_wait_of_the_ranks_at_the_root)
{
    job_run_on(1, 1, call_with_other_version, NULL);
}

/* Node 0's daemon has room for 32 strangers. */
static void crowd(struct rank *rank)
{
    enum { CALLERS = 60 };
    static struct puppet callers[CALLERS];
    struct member *member = NULL;
    if (rank->index == 0)
        descriptors_limit(128, true);
    ncclUniqueId id = id_share(rank);
    struct unique_id fields = id_fields(&id);
    for (int caller = 0; rank->index == 1 && caller < 3 * CALLERS; caller++)
        puppet_connect(&callers[caller % CALLERS], &fields, FERRY__GREETING__PURPOSE__MEET);
    CHECK_OK(join_try(&id, rank->index, 2, &member));
    exchange_check(member, rank->index, 2, 0);
    if (rank->index == 0)
        CHECK(status_number("dropped_silent") >= 3 * CALLERS - 32);
    rank_barrier(rank);
    member_free(member, false);
}

Test(strangers, silent_ones_keep_nobody_out)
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

Test(strangers, a_daemon_does_not_call_itself_for_a_damaged_id)
{
    job_run(2, misdirect, NULL);
}

static void misbehave(struct rank *rank)
{
    (void)rank;
    struct puppet puppet;
    ncclUniqueId id;
    CHECK_OK(unique_id_make(&id));
    struct unique_id fields = id_fields(&id);
    for (int round = 1; round <= 3; round++) {
        puppet_connect(&puppet, &fields, FERRY__GREETING__PURPOSE__MEET);
        CHECK(puppet_greet(&puppet) == -1 && puppet_prove(&puppet, fields.secret));
        if (round == 1)
            CHECK_EQ(send(puppet.socket, "\0\1\0\1", 4, MSG_NOSIGNAL), 4);
        else if (round == 2)
            puppet_arrive(&puppet, fields.address, 1, 2, 2);
        else
            puppet_send(&puppet, &DISPATCH(PARTS, parts, &(Ferry__Parts)FERRY__PARTS__INIT)->base);
        end_expect(&puppet, "dropped_malformed", round);
    }
    struct member *member = NULL;
    CHECK_OK(join_try(&id, 0, 1, &member));
    member_free(member, false);
}

Test(strangers, knowing_the_secret_lifts_no_bound)
{
    job_run(1, misbehave, NULL);
}

Test(strangers, a_damaged_roll_parses_within_bounds_or_not_at_all)
{
    Ferry__Seat seats[2] = {FERRY__SEAT__INIT, FERRY__SEAT__INIT}, *list[] = {&seats[0], &seats[1]};
    Ferry__Site site = FERRY__SITE__INIT, *sites = &site;
    Ferry__Roll roll = FERRY__ROLL__INIT;
    seats[1].rank = 1;
    site.host = "a";
    site.address = (ProtobufCBinaryData){sizeof(struct address), (uint8_t[sizeof(struct address)]){4}};
    site.n_seats = 2;
    site.seats = list;
    roll.n_sites = 1;
    roll.sites = &sites;
    CHECK(sites_are_whole(&sites, 1, 2) && !sites_are_whole(&sites, 1, 3) && !sites_are_whole(&sites, 1, 1));

    uint8_t data[256];
    size_t size = ferry__dispatch__pack(DISPATCH(ROLL, roll, &roll), data), whole = 0, refused = 0;
    for (size_t change = 0; change < 256 * size; change++) {
        data[change / 256] ^= (uint8_t)change;
        Ferry__Dispatch *parsed = wire_parse(&ferry__dispatch__descriptor, data, size);
        data[change / 256] ^= (uint8_t)change;
        refused += !parsed;
        if (parsed && parsed->body_case == FERRY__DISPATCH__BODY_ROLL &&
            sites_are_whole(parsed->roll->sites, parsed->roll->n_sites, 2)) {
            CHECK(parsed->roll->sites[0]->seats[0]->rank == 0 && parsed->roll->sites[0]->seats[1]->rank == 1);
            whole++;
        }
        wire_free(parsed);
    }
    CHECK(whole > size && refused > size);
}
