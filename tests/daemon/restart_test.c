/* A new daemon's state is rebuilt from its clients. */
#include "tests/daemon/sharer.h"

#include "ipc/address.h"
#include "tests/daemon/wire.h"
#include "tests/support/random.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/file.h>

TestSuite(restart, .timeout = TEST_SECONDS, .init = sandbox_open);

static void carry_on(struct rank *rank)
{
    ncclUniqueId unused = id_share(rank), used = id_share(rank);
    struct member *member = NULL, *later = NULL;
    CHECK_OK(join_try(&used, rank->index, rank->count, &member));
    for (int round = 0; round < 2; round++) {
        exchange_check(member, rank->index, rank->count, round);
        if (rank->index == 0) {
            daemon_end(ferryctl_daemon_pid(), SIGKILL);
            CHECK_EVENTUALLY(status_number("ranks") == rank->count, SOON);
            CHECK_FAILS(join_try(&used, 0, rank->count, NULL), ncclInvalidUsage, "already formed");
        }
        rank_barrier(rank);
    }
    CHECK_OK(join_try(&unused, rank->index, rank->count, &later));
    CHECK_EQ(member_status(member)->departed, 0);
    exchange_check(member, rank->index, rank->count, 2);
    member_free(later, false);
    member_free(member, false);
}

Test(restart, communicators_reappear_and_ids_stay_good)
{
    job_run(3, carry_on, NULL);
}

enum { WATCHER, LEFT_BEFORE, DIES, ABORTS, STOPPED, ROLES };
enum { EVENT_OUTAGE, EVENT_ACTED, EVENT_END };

static void watch(struct rank *rank, struct member *member)
{
    CHECK_EQ(departure_await(member, LEFT_BEFORE), FAILURE_NONE);
    job_stop(rank->job, STOPPED);
    int outage = daemon_lock_out(ferryctl_daemon_pid(), -1);
    job_kill(rank->job, DIES);
    job_post(rank->job, EVENT_OUTAGE);
    job_await(rank->job, EVENT_ACTED, 1);
    CHECK(!close(outage));

    CHECK_EQ(departure_await(member, DIES), FAILURE_DIED);
    CHECK_EQ(departure_await(member, ABORTS), FAILURE_ABORTED);
    clock_sleep(0.3);
    CHECK_EQ(member_status(member)->departed, 1 << LEFT_BEFORE | 1 << DIES | 1 << ABORTS);
    job_continue(rank->job, STOPPED);
    job_post(rank->job, EVENT_END);
    CHECK_EQ(departure_await(member, STOPPED), FAILURE_NONE);
}

static void meanwhile(struct rank *rank)
{
    struct member *member = join_all(rank);
    rank_barrier(rank);
    if (rank->index == WATCHER)
        watch(rank, member);
    else if (rank->index != LEFT_BEFORE)
        job_await(rank->job, rank->index == ABORTS ? EVENT_OUTAGE : EVENT_END, 1);
    if (rank->index == STOPPED) {
        CHECK_EQ(departure_await(member, DIES), FAILURE_DIED);
        CHECK_EQ(departure_await(member, ABORTS), FAILURE_ABORTED);
    }
    member_free(member, rank->index == ABORTS);
    if (rank->index == ABORTS)
        job_post(rank->job, EVENT_ACTED);
    job_await(rank->job, EVENT_END, 1);
}

Test(restart, ranks_that_died_or_aborted_meanwhile_are_reported_and_a_stopped_one_is_not)
{
    job_run(ROLES, meanwhile, NULL);
}

static void keep_mappings(struct rank *rank)
{
    struct sharer *sharer = sharer_join(rank);
    if (rank->index < 2)
        sharer_open(sharer);
    if (rank->index == 0) {
        sharer_add(sharer, 1, 1);
        struct region *removed = sharer_add(sharer, 2, 1);
        CHECK_EVENTUALLY(sharer->mapped == 2, SOON);
        int outage = daemon_lock_out(ferryctl_daemon_pid(), -1);
        sharer_remove(sharer, removed);
        sharer_try(sharer, 3, 1, "private");
        CHECK(!close(outage));
        sharer_add(sharer, 1, 1);
        CHECK_EVENTUALLY(sharer->mapped == 4, SOON);
    }
    rank_barrier(rank);
    if (rank->index == 0) {
        CHECK_EVENTUALLY(sharer->mapped == 5 && sharer->failures == 1, SOON);
        CHECK_CONTAINS(sharer->last_reason, "restarted");
        CHECK_EQ(status_number("buffers"), 3);
    } else if (rank->index == 1) {
        CHECK_EVENTUALLY(sharer->imports == 3 && sharer->unmaps == 1, SOON);
    } else {
        sharer_open(sharer);
    }
    rank_barrier(rank);
    sharer_free(sharer);
}

Test(restart, mappings_survive_and_those_of_removed_regions_are_dropped)
{
    job_run(3, keep_mappings, NULL);
}

static void work_until_told(struct rank *rank)
{
    for (uint32_t round = 1, done = 0; !done; round++) {
        struct sharer *sharer = sharer_join(rank);
        sharer_open(sharer);
        for (uint32_t row = 0; row < 3; row++) {
            sharer_add(sharer, 10 * round + row, 10);
            exchange_check(sharer->member, rank->index, rank->count, (int)row);
        }
        CHECK_EVENTUALLY(sharer->mapped + sharer->failures >= 3 * (rank->count - 1), SOON);
        sharer_free(sharer);
        done = job_posted(rank->job, EVENT_END);
        rank_broadcast(rank, 0, &done, sizeof(done));
    }
}

Test(restart, no_join_exchange_or_registration_fails_when_the_daemon_is_killed_at_random)
{
    struct job *job = job_start(&(struct job_options){.ranks = 3, .body = work_until_told, .seconds = 100});
    struct random random = random_open(0);
    for (int kills = 0; kills < 40; kills++) {
        long long daemon = -1;
        CHECK_EVENTUALLY((daemon = status_number("pid")) > 0, SOON);
        clock_sleep((double)random_below(&random, 20000) / 1e6);
        daemon_end((pid_t)daemon, SIGKILL);
    }
    job_post(job, EVENT_END);
    job_finish(job);
}

/* Rank 0 of two rejoins only to leave, so that its one descriptor is the state. */
static void rejoin_with_state(const void *bytes, size_t size, uint64_t claimed)
{
    static uint8_t key[PROTOCOL_SECRET_BYTES];
    uint64_t node;
    int socket = wire_hello(&node), file = memfd_marked(4096, 0);
    Ferry__Peer peer = FERRY__PEER__INIT, *peers = &peer;
    Ferry__LocalGroup group = FERRY__LOCAL_GROUP__INIT;
    Ferry__Leave leave = FERRY__LEAVE__INIT;
    Ferry__NetOptions options = FERRY__NET_OPTIONS__INIT;
    Ferry__Join join = wire_join(node);
    options.interfaces = "lo";
    join.options = &options;
    peer.process = 1;
    peer.host = "";
    group.key = (ProtobufCBinaryData){sizeof key, key};
    group.n_peers = 1;
    group.peers = &peers;
    join.ranks = 2;
    join.local_group = &group;
    join.leave = &leave;
    join.has_state_size = join.has_crossings = true;
    join.state_size = claimed;
    join.crossings = 1;
    CHECK_EQ(pwrite(file, bytes, size, 0), size);
    wire_send(socket, REQUEST(JOIN, join, &join), file);
    CHECK_EQ(wire_expect(socket, FERRY__NOTIFICATION__BODY_LEFT)->left, join.member_id);
    CHECK(!close(file) && !close(socket));
}

static void bad_states(struct rank *rank)
{
    (void)rank;
    static const struct {
        uint8_t bytes[24];
        uint64_t claimed;
    } states[] = {
        {{0}, 0},
        {{0}, 3},                                                     /* ends within a size */
        {{0}, 4096},                                                  /* empty pieces */
        {{0}, 8192},                                                  /* past the file */
        {{0}, UINT64_MAX},                                            /* past the limit */
        {{0xff, 0xff, 0xff, 0xff}, 8},                                /* a piece past the file */
        {{2, 0, 0, 0, 0x0a, 0}, 6},                                   /* a node without its fields */
        {{6, 0, 0, 0, 0x12, 4, 0x08, 2, 0x12, 0}, 10},                /* the result of a third rank */
        {{3, 0, 0, 0, 0x1a, 1, 0xff, 3, 0, 0, 0, 0x1a, 1, 0xff}, 14}, /* departures twice */
        {{3, 0, 0, 0, 0x1a, 1, 0xff}, 7},                             /* and no nodes */
    };
    pid_t daemon = daemon_start(NULL);
    for (size_t at = 0; at < sizeof states / sizeof *states; at++)
        rejoin_with_state(states[at].bytes, sizeof states[at].bytes, states[at].claimed);
    CHECK_EQ(ferryctl_daemon_pid(), daemon);
    CHECK_EQ(status_number("peer_dialled"), 0);
}

Test(restart, a_damaged_state_resumes_nothing)
{
    job_run(1, bad_states, NULL);
}

/* Both nodes of the state are at the port of the test's own daemon. Returns where that listens afterwards. */
static char *rejoin_with_alternate(uint16_t port)
{
    struct address first = {.family = 4, .port = htons(port), .ip = {127, 0, 0, 1}};
    struct address alternate = {.family = 4, .port = htons(port), .ip = {127, 0, 0, 2}};
    Ferry__RankInfo ranks[2], *rank_list[] = {&ranks[0], &ranks[1]};
    Ferry__NodeInfo nodes[2], *node_list[] = {&nodes[0], &nodes[1]};
    uint64_t identity;
    CHECK(!close(wire_hello(&identity)));
    for (uint32_t at = 0; at < 2; at++) {
        ferry__rank_info__init(&ranks[at]);
        ferry__node_info__init(&nodes[at]);
        ranks[at].rank = at;
        nodes[at].identity = identity + at;
        nodes[at].host = "";
        nodes[at].address = (ProtobufCBinaryData){sizeof first, (uint8_t *)&first};
        nodes[at].n_ranks = 1;
        nodes[at].ranks = &rank_list[at];
    }
    nodes[0].has_alternates = true;
    nodes[0].alternates = (ProtobufCBinaryData){sizeof alternate, (uint8_t *)&alternate};
    Ferry__ClusterState piece = FERRY__CLUSTER_STATE__INIT;
    piece.n_nodes = 2;
    piece.nodes = node_list;
    uint32_t state[64];
    state[0] = (uint32_t)ferry__cluster_state__pack(&piece, (uint8_t *)&state[1]);
    rejoin_with_state(state, sizeof *state + state[0], sizeof *state + state[0]);
    json_t *status = ferryctl_json("status");
    char *listening = strdup(json_member_string(status, "listening"));
    json_decref(status);
    return listening;
}

/* A system daemon never closes a listener, and all users share its limit on them. */
static void foreign_alternate(struct rank *rank)
{
    (void)rank;
    daemon_start("--system");
    char *before = rejoin_with_alternate(0);
    char *after = rejoin_with_alternate((uint16_t)strtoul(strrchr(before, ' '), NULL, 10));
    CHECKF(strcmp(before, after) == 0, "it listens at %s", after);
    free(before);
    free(after);
}

Test(restart, a_state_opens_no_port_at_an_address_that_no_interface_has)
{
    job_run(1, foreign_alternate, NULL);
}
