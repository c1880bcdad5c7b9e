/* A buffered send whose sender has left, on a link that then goes down for good. */
#include "tests/namespaces/wire.h"
#include "tests/support/clock.h"
#include "tests/support/context.h"
#include "tests/support/ferryctl.h"
#include "tests/support/process.h"

#include <criterion/criterion.h>
#include <stdlib.h>

TestSuite(buffered, .init = wire_require, .timeout = 120);

static void silence_play(struct rank *rank)
{
    static char data[1 << 20];

    wire_make(rank, rank->index ? "192.0.2.2/24" : "192.0.2.1/24");
    struct context context = context_open(rank);
    if (rank->index == 1) {
        rank_barrier(rank);
        CHECK_REFUSED(ncclRecv(data, sizeof data, ncclInt8, 0, context.comm, NULL), ncclRemoteError,
                      "rank 0");
        rank_barrier(rank);
        CHECK_NCCL(ncclCommAbort(context.comm));
        return;
    }

    pid_t daemon = ferryctl_daemon_pid();
    CHECK_NCCL(ncclSend(data, sizeof data, ncclInt8, 1, context.comm, NULL));
    context_close(&context);
    clock_sleep(3);
    CHECK_EQ(process_mapping_count(daemon, "ferry-sends"), 1);
    IP("link", "set", "wire", "down");
    rank_barrier(rank);
    CHECK_EVENTUALLY(!process_mapping_count(daemon, "ferry-sends"), 30);
    rank_barrier(rank);
}

Test(buffered, outlasts_the_timeout_but_not_a_silent_link)
{
    CHECK(!setenv("FERRY_PEER_TIMEOUT", "2", 1));
    job_run_on(2, 2, silence_play, NULL);
}
