/* What a job's links take counts against its user, on the system's daemon. */
#include "tests/guards/bystander.h"

#include "tests/guards/impostor.h"
#include "tests/rma/rma_rank.h"
#include "tests/support/context.h"
#include "tests/support/system_daemon.h"

#include <dlfcn.h>

TestSuite(quotas, .timeout = TEST_SECONDS, .init = guards_open);

enum { GREEDY = 60001, PAGE = 4096 };

static bool greedy_holds_nothing(void)
{
    json_t *rows = ferryctl_json("users"), *row;
    size_t index, seen = 0, held = 0;
    json_array_foreach(rows, index, row)
    {
        seen += json_member_integer(row, "uid") == GREEDY;
        held += json_member_integer(row, "uid") == GREEDY && json_member_integer(row, "used");
    }
    json_decref(rows);
    return seen && !held;
}

static void daemon_run(const char *program, int node)
{
    int port;
    port_reserve(&port);
    system_daemon_run(program, node, port);
}

static void system_run(const char *program, void (*body)(struct rank *rank), int ranks)
{
    daemon_run(program, -1);
    job_run(ranks, body, NULL);
    CHECK_EVENTUALLY(greedy_holds_nothing(), SOON);
}

/* Init or the first collective needs the link. This program's own ncclGetLastError() is the session layer's.
 */
static void link_try(struct rank *rank)
{
    __typeof__(ncclGetLastError) *last_error = dlsym(RTLD_NEXT, "ncclGetLastError");
    ncclComm_t comm = NULL;
    int value = 1;
    if (rank->argument)
        user_become(GREEDY);
    ncclResult_t result = ncclCommInitRank(&comm, 2, context_share_id(rank), rank->index);
    if (result == ncclSuccess)
        result = ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, comm, NULL);
    CHECK_EQ(result, rank->argument ? ncclRemoteError : ncclSuccess);
    if (!rank->argument)
        CHECK_EQ(value, 2);
    else if (rank->index == *(const int *)rank->argument)
        CHECK_CONTAINS(last_error(NULL), "user 60001 may have at most 20 descriptors");
    rank_barrier(rank);
    CHECK_NCCL(ncclCommAbort(comm));
}

/* Node 0 dials the stripes. The same daemons then serve root, who has no limits. */
static void sockets_limit(int tight)
{
    setenv("FERRY_TCP_STRIPES", "16", 1);
    for (int node = 0; node < 2; node++) {
        setenv("FERRY_USER_DESCRIPTORS", node == tight ? "20" : "1000", 1);
        daemon_run("bin/ferryd", node);
    }
    job_run_on(2, 2, link_try, &tight);
    job_run_on(2, 2, link_try, NULL);
    for (int node = 0; node < 2; node++) {
        node_enter(node);
        CHECK_EVENTUALLY(greedy_holds_nothing(), SOON);
    }
}

Test(quotas, the_sockets_that_a_link_dials)
{
    sockets_limit(0);
}

Test(quotas, the_sockets_that_a_link_accepts)
{
    sockets_limit(1);
}

static void regions_take(struct rank *rank)
{
    (void)rank;
    struct impostor impostor;
    user_become(GREEDY);
    impostor_form(&impostor, 2);
    line_ask(impostor.client, 1);
    for (uint32_t count = 1; count <= 3; count++) {
        Ferry__KeyAdd add = key_of(KEY_DATA + count, count, PAGE, 1);
        segment_send(impostor.client, count, PAGE, memfd_marked(PAGE, 0));
        const char *refusal = call_ask(impostor.client, NETWORK_CALL(KEY_ADD, key_add, &add), -1);
        if (count <= 2)
            CHECKF(!*refusal, "%s", refusal);
        else
            CHECK_CONTAINS(refusal, "user 60001 may have at most 2 memory regions on NICs");
    }
}

Test(quotas, the_regions_of_a_nic)
{
    setenv("FERRY_USER_NIC_REGIONS", "2", 1);
    system_run("helpers/gated-ferryd", regions_take, 1);
}

static bool id_is_known(uint64_t node, struct address address, uint64_t comm)
{
    struct fake_peer fake_peer;
    fake_peer_connect(&fake_peer, &(struct unique_id){.node = node, .comm = comm, .address = address},
                      FERRY__PEER_HELLO__PURPOSE__JOIN);
    bool known = fake_peer_hello(&fake_peer) == -1;
    CHECK(!close(fake_peer.socket));
    return known;
}

/* Each user's ids count up from its own first. */
static void ids_make(struct rank *rank)
{
    uint64_t node, first = (uint64_t)rank->index << 32;
    user_become(GREEDY + (uid_t)rank->index);
    int socket = wire_hello(&node);
    struct address address = address_read(invite_ask(socket, first, 0)->address);
    rank_barrier(rank);
    if (rank->index == 0) {
        for (uint64_t count = 1; count < LIMIT_IDLE_COMMS; count++)
            invite_ask(socket, first + count, 0);
        CHECK(id_is_known(node, address, first));
        invite_ask(socket, first + LIMIT_IDLE_COMMS, 0);
        CHECK(id_is_known(node, address, first + 1));
    }
    rank_barrier(rank);
    CHECK_EQ(id_is_known(node, address, first), rank->index);
}

Test(quotas, unused_ids_crowd_out_only_their_users_own)
{
    system_run("bin/ferryd", ids_make, 2);
}
