/* Several users on one daemon. One at a limit gets an error that names it, while another's job goes on. */
#include "tests/service/service.h"

#include "libclient/rpc/session.h"

TestSuite(users, .timeout = TEST_SECONDS, .init = service_open);

enum { GREEDY = 60001, MODEST = 60002, BUFFER_BYTES = 4096 };
enum { EVENT_RUNNING, EVENT_STOP, EVENT_ROUND };

static void root_require(void)
{
    if (geteuid() != 0)
        cr_skip_test("only root can run ranks as other users");
}

/* Returns the greatest `value`. */
static int greatest(struct context *context, int value)
{
    int values[2] = {value, context->index};
    CHECK_NCCL(ncclAllReduce(values, values, 2, ncclInt32, ncclMax, context->comm, NULL));
    CHECK_EQ(values[1], context->count - 1);
    return values[0];
}

/* Each round needs the daemon: it makes a window, which must be shared when the call returns. */
static void modest_run(struct rank *rank)
{
    user_become(MODEST);
    struct context context = context_open(rank);
    void *buffer;
    CHECK_NCCL(ncclMemAlloc(&buffer, BUFFER_BYTES));
    for (bool stop = false; !stop; clock_sleep(0.02)) {
        ncclWindow_t window;
        CHECK_NCCL(ncclCommWindowRegister(context.comm, buffer, BUFFER_BYTES, &window, NCCL_WIN_DEFAULT));
        stop = greatest(&context, (int)job_posted(rank->job, EVENT_STOP));
        CHECK_NCCL(ncclCommWindowDeregister(context.comm, window));
        job_post(rank->job, EVENT_ROUND);
    }
    CHECK_NCCL(ncclMemFree(buffer));
    context_close(&context);
}

static void limit_hold(struct rank *rank)
{
    job_post(rank->job, EVENT_RUNNING);
    job_await(rank->job, EVENT_STOP, 1);
}

/* Each greedy rank calls limit_hold() once it is at the limit. In the end all must have been refunded. */
static void beside_run(const char *settings, int ranks, void (*greedy)(struct rank *rank),
                       const char *resource)
{
    root_require();
    system_daemon_start(settings);
    struct job *modest = job_start(&(struct job_options){.ranks = 2, .body = modest_run, .seconds = 180});
    job_await(modest, EVENT_ROUND, 2);
    struct job *job = job_start(&(struct job_options){.ranks = ranks, .body = greedy, .seconds = 120});
    job_await(job, EVENT_RUNNING, (unsigned)ranks);
    job_await(modest, EVENT_ROUND, job_posted(modest, EVENT_ROUND) + 6);
    shell(0, "ferryctl users | grep -E '^ *%d +%s +[0-9]+ +[0-9]+ +[1-9]'", GREEDY, resource);
    shell(1, "ferryctl users | grep -E '^ *%d .* [1-9][0-9]*$'", MODEST);
    CHECK_CONTAINS(shell(0, "ferryctl doctor"), "user 60001 holds");
    job_post(job, EVENT_STOP);
    job_finish(job);
    job_post(modest, EVENT_STOP);
    job_finish(modest);
    CHECK_EVENTUALLY(!shell_succeeds("ferryctl users | grep -E '^ *6000[12] +[a-z_]+ +[1-9]'"), SOON);
}

/* The last rank is another user's. It has the whole id but for one bit of the secret, and asks for rank 1
 * first. */
static void rank_slot_contest(struct rank *rank)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclResult_t state = ncclSuccess;
    ncclComm_t comm = NULL;
    ncclUniqueId id;

    user_become(rank->index == 2 ? GREEDY : MODEST);
    if (rank->index == 0)
        CHECK_NCCL(ncclGetUniqueId(&id));
    rank_broadcast(rank, 0, &id, sizeof(id));
    if (rank->index == 2) {
        id.internal[offsetof(struct unique_id, secret)] ^= 1;
        config.blocking = 0;
        CHECK(ncclCommInitRankConfig(&comm, 2, id, 1, &config) != ncclSuccess);
        clock_sleep(0.5);
        job_post(rank->job, EVENT_RUNNING);
        job_await(rank->job, EVENT_STOP, 2);
        CHECK(ncclCommGetAsyncError(comm, &state) != ncclSuccess || state != ncclSuccess);
        CHECK_NCCL(ncclCommAbort(comm));
        return;
    }
    if (rank->index == 1)
        job_await(rank->job, EVENT_RUNNING, 1);
    int users[2] = {(int)geteuid(), (int)geteuid()};
    CHECK_NCCL(ncclCommInitRank(&comm, 2, id, rank->index));
    CHECK_NCCL(ncclAllGather(users + rank->index, users, 1, ncclInt32, comm, NULL));
    CHECK_EQ(users[1 - rank->index], MODEST);
    CHECK_NCCL(ncclCommDestroy(comm));
    job_post(rank->job, EVENT_STOP);
}

Test(users, nobody_joins_a_job_without_its_secret)
{
    root_require();
    system_daemon_start("");
    job_run(3, rank_slot_contest, NULL);
}

static void connections_take(struct rank *rank)
{
    ncclUniqueId id;
    user_become(GREEDY);
    if (rank->index < 2)
        CHECK_NCCL(ncclGetUniqueId(&id));
    rank_barrier(rank);
    if (rank->index == 2) {
        CHECK_REFUSED(ncclGetUniqueId(&id), ncclSystemError, "user 60001 may have at most 2 connections");
        CHECK_CONTAINS(ncclGetLastError(NULL), "FERRY_USER_CONNECTIONS");
    }
    limit_hold(rank);
}

Test(users, connections_are_limited)
{
    beside_run("FERRY_USER_CONNECTIONS=2", 3, connections_take, "connections");
}

static void ranks_take(struct rank *rank)
{
    ncclComm_t comms[2], third;
    user_become(GREEDY);
    CHECK_NCCL(ncclCommInitAll(comms, 2, (int[]){0, 0}));
    CHECK_REFUSED(ncclCommInitAll(&third, 1, NULL), ncclSystemError, "at most 2 ranks on host");
    limit_hold(rank);
    for (int i = 0; i < 2; i++)
        CHECK_NCCL(ncclCommDestroy(comms[i]));
    CHECK_NCCL(ncclCommInitAll(&third, 1, NULL));
    CHECK_NCCL(ncclCommDestroy(third));
}

Test(users, ranks_are_limited_and_refunded)
{
    beside_run("FERRY_USER_RANKS=2", 1, ranks_take, "ranks");
}

/* Makes windows, each on a segment of its own, until one fails. That fails on every rank. */
static void windows_take(struct rank *rank, const char *setting)
{
    enum { MOST = 64, SEGMENT_BYTES = 64 << 20 };
    void *buffers[MOST];
    ncclWindow_t windows[MOST];
    ncclResult_t result = ncclSuccess;
    int count = 0;
    user_become(GREEDY);
    struct context context = context_open(rank);
    for (; count < MOST && result == ncclSuccess; count++) {
        CHECK_NCCL(ncclMemAlloc(&buffers[count], SEGMENT_BYTES));
        result = ncclCommWindowRegister(context.comm, buffers[count], BUFFER_BYTES, &windows[count],
                                        NCCL_WIN_DEFAULT);
    }
    CHECK(count > 1);
    CHECK_REFUSED(result, ncclSystemError, setting);
    CHECK_EQ(greatest(&context, 7), 7);
    limit_hold(rank);
    context_close(&context);
    while (count--)
        CHECK_NCCL(ncclMemFree(buffers[count]));
}

static void registrations_take(struct rank *rank)
{
    windows_take(rank, "FERRY_USER_REGISTRATIONS");
}

Test(users, registrations_are_limited)
{
    beside_run("FERRY_USER_REGISTRATIONS=16", 2, registrations_take, "registrations");
}

static void descriptors_take(struct rank *rank)
{
    windows_take(rank, "FERRY_USER_DESCRIPTORS");
}

Test(users, descriptors_are_limited)
{
    beside_run("FERRY_USER_DESCRIPTORS=32", 2, descriptors_take, "descriptors");
}

/* They run a copy, since other users may be unable to reach the build tree. */
Test(users, see_only_their_own_and_cannot_drain)
{
    static const char *const commands[] = {"users", "metrics", "top --count 1 --interval 0.01",
                                           "comms --json"};
    root_require();
    system_daemon_start("");
    struct job *job = job_start(&(struct job_options){.ranks = 2, .body = modest_run});
    job_await(job, EVENT_ROUND, 2);
    shell(0, "cp \"$TREE/bin/ferryctl\" .");
    for (size_t i = 0; i < sizeof commands / sizeof *commands; i++) {
        CHECK_CONTAINS(shell(0, "setpriv --reuid %d ./ferryctl %s", MODEST, commands[i]), "60002");
        CHECK_CONTAINS(shell(0, "ferryctl %s", commands[i]), "60002");
        CHECK(!strstr(shell(0, "setpriv --reuid %d ./ferryctl %s", GREEDY, commands[i]), "60002"));
    }
    CHECK_CONTAINS(shell(1, "setpriv --reuid %d ./ferryctl drain", MODEST), "only root");
    job_post(job, EVENT_STOP);
    job_finish(job);
}

Test(users, a_bad_limit_stops_the_daemon_from_starting)
{
    CHECK_CONTAINS(shell(1, "FERRY_USER_PINNED_BYTES=lots ferryd --system --folder ."),
                   "FERRY_USER_PINNED_BYTES=lots in the environment is not valid");
}
