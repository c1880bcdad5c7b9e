/* Healthy jobs on a link that goes down for a while, or is slow. */
#include "tests/namespaces/wire.h"
#include "tests/support/clock.h"
#include "tests/support/command.h"
#include "tests/support/context.h"

#include <criterion/criterion.h>
#include <pthread.h>
#include <stdlib.h>

TestSuite(outage, .init = wire_require, .timeout = 120);

enum { COUNT = 100000, BYTES = COUNT * sizeof(int) };
enum { EVENT_DOWN, EVENT_UP };

static ncclComm_t comm_open(struct rank *rank)
{
    ncclComm_t comm;
    CHECK_NCCL(ncclCommInitRank(&comm, 2, context_share_id(rank), rank->index));
    return comm;
}

static void nodes_join(struct rank *rank)
{
    wire_make(rank, rank->index ? "192.0.2.2/24" : "192.0.2.1/24");
}

static void data_fill(int *data, int factor)
{
    for (int at = 0; at < COUNT; at++)
        data[at] = at * factor;
}

static void data_expect(const int *data, int factor)
{
    for (int at = 0; at < COUNT; at++)
        CHECK_EQ(data[at], at * factor);
}

/* Returns whether rank 0 says `stop`. */
static bool sum_check(struct rank *rank, ncclComm_t comm, bool stop)
{
    static int data[COUNT + 1];
    data_fill(data, rank->index + 1);
    data[COUNT] = stop && rank->index == 0;
    CHECK_NCCL(ncclAllReduce(data, data, COUNT + 1, ncclInt32, ncclSum, comm, NULL));
    data_expect(data, 3);
    return data[COUNT];
}

/* Outages. */

struct outage {
    enum { IDLE, BUSY, FIRST_USE, SPLIT, NEW_ID } during;
    double seconds;
    struct job *job;
};

/* One node's interface is down, and the other's has no carrier. */
static void *outage_run(void *argument)
{
    const struct outage *outage = argument;
    IP("link", "set", "wire", "down");
    job_post(outage->job, EVENT_DOWN);
    clock_sleep(outage->seconds);
    IP("link", "set", "wire", "up");
    job_post(outage->job, EVENT_UP);
    return NULL;
}

static void outage_survive(struct rank *rank)
{
    struct outage outage = *(const struct outage *)rank->argument;
    pthread_t thread;
    ncclComm_t child = NULL;

    nodes_join(rank);
    CHECK(!setenv("FERRY_PEER_TIMEOUT", "11", 1) && !setenv("FERRY_CONNECT_TIMEOUT", "2", 1) &&
          !setenv("FERRY_TCP_STRIPES", "2", 1) && !setenv("FERRY_TCP_STRIPE_BYTES", "4096", 1));
    ncclComm_t comm = comm_open(rank);
    if (outage.during != FIRST_USE)
        sum_check(rank, comm, false);
    rank_barrier(rank);
    outage.job = rank->job;
    CHECK(rank->index != 0 || !pthread_create(&thread, NULL, outage_run, &outage));
    while (outage.during == BUSY && !sum_check(rank, comm, job_posted(rank->job, EVENT_UP)))
        ;
    job_await(rank->job, outage.during == IDLE ? EVENT_UP : EVENT_DOWN, 1);
    if (outage.during == SPLIT)
        CHECK_NCCL(ncclCommSplit(comm, 0, 0, &child, NULL));
    if (outage.during == NEW_ID)
        child = comm_open(rank);
    if (child)
        sum_check(rank, child, false);
    sum_check(rank, comm, false);
    CHECK(rank->index != 0 || !pthread_join(thread, NULL));
    CHECK_NCCL(ncclCommDestroy(child));
    CHECK_NCCL(ncclCommDestroy(comm));
}

static void outage_check(struct outage outage)
{
    job_run_on(2, 2, outage_survive, &outage);
}

Test(outage, spares_a_busy_job)
{
    outage_check((struct outage){.during = BUSY, .seconds = 4});
}

Test(outage, and_one_that_is_opening_its_link)
{
    outage_check((struct outage){.during = FIRST_USE, .seconds = 4});
}

Test(outage, and_a_split)
{
    outage_check((struct outage){.during = SPLIT, .seconds = 4});
}

Test(outage, and_a_new_communicator_among_the_same_nodes)
{
    outage_check((struct outage){.during = NEW_ID, .seconds = 4});
}

/* Left to itself, TCP would retransmit after 6.2 s and then after 12.6 s. */
Test(outage, of_most_of_the_timeout_spares_an_idle_job)
{
    outage_check((struct outage){.during = IDLE, .seconds = 7});
}

/* Slow links. Rank 0 ends as soon as its call has. */

struct ending {
    enum { ABORT, DESTROY, EXIT } how;
    enum { PLAIN, REGISTERED, WINDOW, BROADCAST } what;
};

/* The other node has reached the buffer before, so the link could write it. */
static void buffer_lend(struct rank *rank, ncclComm_t comm, int *data, bool as_window)
{
    void *handle;
    ncclWindow_t window;

    if (as_window) {
        CHECK_NCCL(ncclCommWindowRegister(comm, data, BYTES, &window, 0));
        CHECK_NCCL(ncclPutSignal(data, 1, ncclInt32, !rank->index, window, 4, 0, 0, 0, comm, NULL));
        CHECK_NCCL(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = 1, .peer = !rank->index}, comm, NULL));
        return;
    }
    CHECK_NCCL(ncclCommRegister(comm, data, BYTES, &handle));
    CHECK_NCCL(rank->index ? ncclSend(data, COUNT, ncclInt32, 0, comm, NULL)
                           : ncclRecv(data, COUNT, ncclInt32, 1, comm, NULL));
}

static void ending_play(struct rank *rank)
{
    const struct ending *ending = rank->argument;
    static int plain[COUNT];
    int *lent;

    nodes_join(rank);
    ncclComm_t comm = comm_open(rank);
    sum_check(rank, comm, false);
    CHECK_NCCL(ncclMemAlloc((void **)&lent, BYTES));
    if (ending->what == REGISTERED || ending->what == WINDOW)
        buffer_lend(rank, comm, lent, ending->what == WINDOW);
    if (rank->index == 0)
        tool_run((const char *const[]){"tc", "qdisc", "add", "dev", "wire", "root", "tbf", "rate", "3mbit",
                                       "burst", "16k", "latency", "2s", NULL});
    int *data = rank->index == 1 && ending->what == REGISTERED ? lent : plain;
    rank_barrier(rank);
    data_fill(data, rank->index ? 0 : 5);
    CHECK_NCCL(ending->what == BROADCAST ? ncclBcast(data, COUNT, ncclInt32, 0, comm, NULL)
               : rank->index == 0        ? ncclSend(data, COUNT, ncclInt32, 1, comm, NULL)
                                         : ncclRecv(data, COUNT, ncclInt32, 0, comm, NULL));
    data_expect(data, 5);
    if (rank->index == 1) {
        CHECK_REFUSED(ncclRecv(plain, 1, ncclInt32, 0, comm, NULL), ncclRemoteError,
                      ending->how == ABORT     ? "aborted"
                      : ending->how == DESTROY ? "rank 0"
                                               : "died");
    } else if (ending->how == EXIT) {
        job_kill(rank->job, 0);
    }
    CHECK_NCCL(ending->how == DESTROY ? ncclCommDestroy(comm) : ncclCommAbort(comm));
    CHECK_NCCL(ncclMemFree(lent));
}

static void endings_check(struct ending ending)
{
    struct command probe = command_run(
        (const char *const[]){"unshare", "--net", "sh", "-c",
                              "tc qdisc add dev lo root tbf rate 3mbit burst 16k latency 2s", NULL});
    int status = probe.status;
    command_free(&probe);
    if (status != 0)
        cr_skip_test("slowing a link takes tc and the kernel's tbf");
    job_run_on(2, 2, ending_play, &ending);
}

Test(outage, a_finished_send_arrives_after_an_abort)
{
    endings_check((struct ending){ABORT, PLAIN});
}

Test(outage, also_where_the_sender_has_lent_a_registered_buffer)
{
    endings_check((struct ending){ABORT, REGISTERED});
}

Test(outage, also_where_it_has_lent_a_window)
{
    endings_check((struct ending){ABORT, WINDOW});
}

Test(outage, a_finished_broadcast_arrives_after_an_abort)
{
    endings_check((struct ending){ABORT, BROADCAST});
}

Test(outage, a_finished_send_arrives_after_a_destroy)
{
    endings_check((struct ending){DESTROY, PLAIN});
}

Test(outage, a_finished_send_arrives_after_an_exit)
{
    endings_check((struct ending){EXIT, REGISTERED});
}
