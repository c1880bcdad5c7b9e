/* Many communicators across nodes, under limits on descriptors that are scaled down with their number. */
#include "tests/conformance/conformance.h"

#include <sys/resource.h>

TestSuite(descriptors, .timeout = TEST_SECONDS);

enum { COMMS = 25 };

/* An eighth of 200 communicators, and of a hard limit of 4,096, which the daemon inherits. */
static void comms_make(struct rank *rank)
{
    ncclComm_t children[COMMS];
    int one = 1, sum;

    CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 512}));
    struct context world = context_open(rank);
    for (int at = 0; at < COMMS; at++) {
        CHECK_NCCL(ncclCommSplit(world.comm, 0, 0, &children[at], NULL));
        CHECK_NCCL(ncclAllReduce(&one, &sum, 1, ncclInt32, ncclSum, children[at], NULL));
        CHECK_EQ(sum, rank->count);
    }
    for (int at = 0; at < COMMS; at++)
        CHECK_NCCL(ncclCommDestroy(children[at]));
    context_close(&world);
}

Test(descriptors, suffice_for_many_communicators_of_eight_ranks_a_node)
{
    SKIP_ON_GPU("its runtime needs descriptors of its own");
    CHECK(!setenv("FERRY_TCP_STRIPES", "4", 1));
    job_run_on(2, 16, comms_make, NULL);
}
