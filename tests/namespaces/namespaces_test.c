/* Jobs that choose their interface, and lose it for good. */
#include "nccl.h"
#include "tests/namespaces/wire.h"
#include "tests/support/ferryctl.h"

#include <criterion/criterion.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK_OK(call) CHECKF((call) == ncclSuccess, "%s: %s", #call, ncclGetLastError(NULL))

struct setup {
    const char *addresses[2];
    const char *interfaces, *family; /* the settings, or NULL */
    bool spares_hub;                 /* the cut lets heartbeats through */
};

TestSuite(namespaces, .init = wire_require, .timeout = 120);

static void variable_put(const char *name, const char *value)
{
    CHECK(!(value ? setenv(name, value, 1) : unsetenv(name)));
}

static void network_make(struct rank *rank, const struct setup *setup)
{
    wire_make(rank, setup->addresses[rank->index]);
    variable_put("NCCL_SOCKET_IFNAME", setup->interfaces);
    variable_put("NCCL_SOCKET_FAMILY", setup->family);
    variable_put("FERRY_PEER_TIMEOUT", "2");
    variable_put("FERRY_PORT_RANGE", rank->index ? "20001" : "20000");
}

static void listening_check(const char *address)
{
    char expected[64];
    snprintf(expected, sizeof(expected), "%.*s port ", (int)strcspn(address, "/"), address);
    json_t *status = ferryctl_json("status");
    CHECK_CONTAINS(json_member_string(status, "listening"), expected);
    CHECK(!strchr(json_member_string(status, "listening"), ','));
    json_decref(status);
}

static void reduce(struct rank *rank)
{
    enum { COUNT = 1 << 20 };
    static int data[COUNT];
    const struct setup *setup = rank->argument;
    ncclUniqueId id;
    ncclComm_t comm;
    network_make(rank, setup);
    if (rank->index == 0)
        CHECK_OK(ncclGetUniqueId(&id));
    rank_broadcast(rank, 0, &id, sizeof(id));
    CHECK_OK(ncclCommInitRank(&comm, 2, id, rank->index));
    listening_check(setup->addresses[rank->index]);

    for (int at = 0; at < COUNT; at++)
        data[at] = at * (rank->index + 1);
    CHECK_OK(ncclAllReduce(data, data, COUNT, ncclInt32, ncclSum, comm, NULL));
    for (int at = 0; at < COUNT; at++)
        CHECK_EQ(data[at], 3 * at);

    /* The cable is pulled, or only node 1's port is cut off, which node 0 has dialled for data. */
    rank_barrier(rank);
    if (rank->index == 0 && setup->spares_hub)
        IP("rule", "add", "dport", "20001", "blackhole");
    else if (rank->index == 0)
        IP("link", "set", "wire", "down");
    rank_barrier(rank);
    CHECK_EQ(ncclAllReduce(data, data, COUNT, ncclInt32, ncclSum, comm, NULL), ncclRemoteError);
    if (setup->spares_hub)
        CHECK_CONTAINS(ncclGetLastError(NULL), "(host node");
    else
        CHECK_CONTAINS(ncclGetLastError(NULL), rank->index ? "rank 0 (host node0" : "rank 1 (host node1");
    CHECK_OK(ncclCommAbort(comm));
}

Test(namespaces, reduce_over_the_default_interface_until_it_goes_down)
{
    job_run_on(2, 2, reduce, &(struct setup){{"192.0.2.1/24", "192.0.2.2/24"}, NULL, NULL, false});
}

Test(namespaces, and_over_link_local_ipv6_chosen_by_exclusion)
{
    job_run_on(2, 2, reduce, &(struct setup){{"fe80::1/64", "fe80::2/64"}, "^=lo", "AF_INET6", false});
}

Test(namespaces, a_cut_that_heartbeats_survive_fails_the_operation)
{
    job_run_on(2, 2, reduce, &(struct setup){{"192.0.2.1/24", "192.0.2.2/24"}, NULL, NULL, true});
}
