/* NCCL_NET and netName, on nodes that have only TCP. tests/verbs has the cases with RDMA. */
#include "tests/compat/compat.h"

TestSuite(network, .init = compat_open, .timeout = TEST_SECONDS);

/* Only the last rank asks, and each communicator reads the setting anew. */
static void refusals_check(struct rank *rank)
{
    static const char *const cases[][2] = {
        {"UCX", "NCCL_NET asks for the network \"UCX\", but Ferry loads no plugin"},
        {"ib", "NCCL_NET asks for the network \"ib\", but NCCL_IB_DISABLE is set"},
        {"ROCM-IB", "NCCL_IB_DISABLE"},
        {"IB-CAST", "NCCL_IB_DISABLE"},
    };
    ncclComm_t comm;

    for (size_t i = 0; i < LENGTH(cases); i++) {
        if (rank->index == rank->count - 1)
            setenv("NCCL_NET", cases[i][0], 1);
        CHECK_REFUSED(comm_init(rank, &comm, NULL), ncclInvalidUsage, cases[i][1]);
    }
    setenv("NCCL_NET", "socket", 1);
    output_keep(rank);
    CHECK_NCCL(comm_init(rank, &comm, NULL));
    comm_check_and_destroy(rank, comm);
    CHECK_EQ(output_count("TCP"), 0);
}

Test(network, one_that_is_not_there_fails_every_rank)
{
    job_run_on(1, 2, refusals_check, NULL);
    job_run_on(2, 3, refusals_check, NULL);
}

static void config_check(struct rank *rank)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t parent, child;

    config.netName = "IB";
    CHECK_REFUSED(comm_init(rank, &parent, &config), ncclInvalidUsage, "config.netName asks for the network");
    setenv("NCCL_NET", "Socket", 1);
    CHECK_NCCL(comm_init(rank, &parent, &config));

    setenv("NCCL_NET", "gIB", 1);
    CHECK_REFUSED(ncclCommSplit(parent, 0, 0, &child, NULL), ncclInvalidUsage, "gIB");
    unsetenv("NCCL_NET");
    CHECK_REFUSED(ncclCommSplit(parent, 0, 0, &child, &config), ncclInvalidUsage, "config.netName");
    CHECK_NCCL(ncclCommSplit(parent, 0, 0, &child, NULL));
    comm_check_and_destroy(rank, child);
    comm_check_and_destroy(rank, parent);
}

Test(network, the_setting_overrides_the_config_also_for_children)
{
    job_run_on(2, 2, config_check, NULL);
}

static void contradiction_check(struct rank *rank)
{
    ncclComm_t comm;
    CHECK_REFUSED(comm_init(rank, &comm, NULL), ncclInvalidUsage, "rdma, but NCCL_NET is Socket");
}

Test(network, socket_contradicts_a_requirement_of_rdma)
{
    setenv("NCCL_NET", "Socket", 1);
    setenv("FERRY_REQUIRE", "rdma", 1);
    job_run_on(2, 2, contradiction_check, NULL);
}
