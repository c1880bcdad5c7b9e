/* A daemon on a machine whose libibverbs is missing or broken. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/process.h"
#include "tests/support/sandbox.h"
#include "tests/verbs/fabric.h"

TestSuite(library, .timeout = TEST_SECONDS, .init = sandbox_open);

static void without_check(struct rank *rank)
{
    struct context context = context_open(rank);
    context_reduce(&context);
    json_decref(nic_row(queues_check("tcp").text));
    context_close(&context);
    ncclComm_t comm;
    setenv("NCCL_NET", "IB", 1);
    CHECK_REFUSED(ncclCommInitRank(&comm, rank->count, context_share_id(rank), rank->index), ncclInvalidUsage,
                  "cannot load libibverbs");
}

/* The loader stops at the empty file, so no RDMA device of this machine is opened. */
Test(library, a_job_runs_over_tcp_without_it)
{
    FILE *file = fopen(sandbox_path("libibverbs.so.1").text, "w");
    CHECK(file && !fclose(file));
    setenv("LD_LIBRARY_PATH", sandbox_dir(), 1);
    setenv("NCCL_IB_DISABLE", "0", 1);
    unsetenv("FERRY_REQUIRE");
    nodes_run(2, without_check, NULL);
}

static void unloaded_check(struct rank *rank)
{
    char path[64];
    struct context context = context_open(rank);
    context_reduce(&context);
    snprintf(path, sizeof path, "/proc/%d/maps", ferryctl_daemon_pid());
    char *maps = file_read(path);
    CHECK_CONTAINS(maps, "ferryd");
    CHECK(!strstr(maps, "libibverbs"));
    free(maps);
    context_close(&context);
}

Test(library, is_not_loaded_for_a_job_that_wants_no_rdma)
{
    setenv("NCCL_IB_DISABLE", "1", 1);
    unsetenv("FERRY_REQUIRE");
    nodes_run(2, unloaded_check, NULL);
}
