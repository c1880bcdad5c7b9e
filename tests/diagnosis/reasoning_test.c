/* The diagnosis of snapshots that are made up. Rank r has pid 100 + r, and each node has two ranks. */
#include <criterion/criterion.h>
#include <string.h>

#include "daemon/diagnosis/diagnosis.h"
#include "tests/support/check.h"
#include "tests/support/random.h"

TestSuite(reasoning, .timeout = 60);

enum { LONG = 41500, SHORT = 30 };

static struct rank_snapshot ranks[LIMIT_RANKS];
static struct comm_snapshot snapshot;
static struct diagnosis diagnosis;

static void snapshot_reset(uint32_t size)
{
    snapshot = (struct comm_snapshot){size, true, 1000, ranks, 1};
    for (uint32_t rank = 0; rank < size; rank++)
        ranks[rank] = (struct rank_snapshot){
            .presence = PRESENCE_HERE, .host = rank / 2 % 2 ? "b" : "a", .pid = 100 + (int)rank};
}

static void waits(uint32_t rank, enum wait_type type, uint32_t peer, int64_t ms)
{
    static const unsigned kinds[WAIT_TYPE_JOIN + 1] = {[WAIT_TYPE_COLLECTIVE] = OPERATION_ALL_REDUCE,
                                                       [WAIT_TYPE_SEND] = OPERATION_SEND,
                                                       [WAIT_TYPE_RECV] = OPERATION_RECV,
                                                       [WAIT_TYPE_SETUP] = SETUP_WINDOW};
    ranks[rank].wait =
        (struct rank_wait){type, kinds[type], type == WAIT_TYPE_COLLECTIVE ? 5 : 0, peer, false, ms};
    ranks[rank].backlog = type < WAIT_TYPE_SETUP;
}

static void all_wait_for(uint32_t culprit, enum wait_type type)
{
    for (uint32_t rank = 0; rank < snapshot.size; rank++)
        if (rank != culprit)
            waits(rank, type, culprit, LONG);
}

static void idles(uint32_t rank)
{
    ranks[rank].wait = (struct rank_wait){0};
    ranks[rank].backlog = 0;
}

static void ring_make(uint32_t size, enum wait_type type)
{
    snapshot_reset(size);
    for (uint32_t rank = 0; rank < size; rank++)
        waits(rank, type, (rank + 1) % size, LONG);
}

static void verdict_check(int line, const char *verdict, const char *expected)
{
    diagnosis_make(&snapshot, &diagnosis);
    struct diagnosis_text out = diagnosis_format(&snapshot, &diagnosis);
    if (strcmp(out.text, expected) != 0 || strcmp(verdict_name(diagnosis.verdict), verdict) != 0)
        check_fail(__FILE__, line, "%s: %s", verdict_name(diagnosis.verdict), out.text);
}

#define SAYS(verdict, out) verdict_check(__LINE__, verdict, out)

Test(reasoning, nobody_is_blamed_for_short_waits)
{
    snapshot_reset(4);
    SAYS("healthy", "no rank is being held up");
    ring_make(4, WAIT_TYPE_SEND);
    for (uint32_t rank = 0; rank < 4; rank++)
        ranks[rank].wait.ms = 999;
    SAYS("healthy", "no rank is being held up, and operations are under way");
    CHECK_EQ(diagnosis.culprit_count, 0);

    snapshot_reset(4);
    ranks[2].stopped = true;
    SAYS("healthy", "no rank is being held up; rank 2 on node b, pid 102, is stopped");
    ranks[2] = (struct rank_snapshot){.presence = PRESENCE_GONE};
    SAYS("healthy", "no rank is being held up");
    ranks[0].untimed = true;
    SAYS("unknown", "ranks are waiting, but their status pages do not say for how long");
}

Test(reasoning, a_job_that_is_stopped_whole_waits_for_nobody)
{
    snapshot_reset(4);
    all_wait_for(2, WAIT_TYPE_COLLECTIVE);
    for (uint32_t rank = 0; rank < 4; rank++)
        ranks[rank].stopped = true;
    SAYS("healthy", "no rank is being held up, and operations are under way; ranks 0-3 are stopped");
}

Test(reasoning, a_straggler_is_found_along_a_chain)
{
    snapshot_reset(4);
    all_wait_for(2, WAIT_TYPE_COLLECTIVE);
    SAYS("straggler", "rank 2 on node b, pid 102, has not entered AllReduce #5; 3 ranks have waited 41 s");
    waits(0, WAIT_TYPE_COLLECTIVE, 1, LONG);
    waits(1, WAIT_TYPE_COLLECTIVE, 3, SHORT);
    waits(3, WAIT_TYPE_COLLECTIVE, 2, 5000);
    SAYS("straggler",
         "rank 2 on node b, pid 102, has not entered AllReduce #5; 2 ranks have waited up to 41 s");
    ranks[2].stopped = true;
    SAYS("stopped", "rank 2 on node b, pid 102, is stopped and has not entered AllReduce #5; 2 ranks have "
                    "waited up to 41 s");
}

Test(reasoning, what_is_enqueued_has_been_entered_on_host_but_not_on_a_gpu)
{
    snapshot_reset(2);
    all_wait_for(1, WAIT_TYPE_COLLECTIVE);
    ranks[1].backlog = 7;
    SAYS("straggler",
         "rank 1 on node a, pid 101, has not finished its part of AllReduce #5; 1 rank has waited 41 s");
    ranks[1].on_gpu = true;
    SAYS("straggler", "rank 1 on node a, pid 101, has not entered AllReduce #5: its GPU is behind, with 7 "
                      "operations enqueued and not completed; 1 rank has waited 41 s");
}

Test(reasoning, idle_ranks_are_late_only_if_nobody_can_have_finished)
{
    snapshot_reset(6);
    all_wait_for(5, WAIT_TYPE_COLLECTIVE);
    idles(2), idles(4);
    ranks[4].stopped = true;
    SAYS("straggler", "ranks 2, 4-5 have not entered AllReduce #5 (rank 2 is on node b, pid 102); rank 4 on "
                      "node a, pid 104, is stopped; 3 ranks have waited 41 s");

    ranks[4].stopped = false;
    waits(5, WAIT_TYPE_COLLECTIVE, 0, SHORT);
    ranks[5].stopped = true;
    SAYS("stopped", "rank 5 on node a, pid 105, is stopped inside AllReduce #5; 3 ranks have waited 41 s");
    CHECK_EQ(diagnosis.culprit_count, 1);
}

Test(reasoning, a_rank_that_was_seen_after_the_wait_ended_is_not_blamed)
{
    snapshot_reset(2);
    all_wait_for(1, WAIT_TYPE_COLLECTIVE);
    waits(1, WAIT_TYPE_COLLECTIVE, 0, SHORT);
    SAYS("healthy", "no rank is being held up, and operations are under way");
    ranks[1].wait.number = 6;
    SAYS("healthy", "no rank is being held up, and operations are under way");
}

Test(reasoning, a_rank_that_waits_for_another_passes_the_blame_on)
{
    snapshot_reset(4);
    all_wait_for(2, WAIT_TYPE_COLLECTIVE);
    idles(3);
    waits(2, WAIT_TYPE_RECV, 3, LONG);
    SAYS("straggler",
         "rank 3 on node b, pid 103, has not entered a Send to rank 2; 3 ranks have waited 41 s");
    waits(2, WAIT_TYPE_SIGNAL, 3, LONG);
    SAYS("straggler", "rank 3 on node b, pid 103, has not sent the signal that rank 2 awaits in "
                      "ncclWaitSignal; 3 ranks have waited 41 s");
}

Test(reasoning, the_longest_wait_comes_first_unless_there_is_a_cycle)
{
    snapshot_reset(6);
    waits(0, WAIT_TYPE_SEND, 1, 2000);
    waits(2, WAIT_TYPE_SEND, 3, LONG);
    SAYS("straggler", "rank 3 on node b, pid 103, has not entered a Recv from rank 2; 1 rank has waited 41 "
                      "s, and 1 more waits for others");
    waits(4, WAIT_TYPE_RECV, 5, 3000);
    waits(5, WAIT_TYPE_RECV, 4, 3000);
    SAYS("recv_cycle",
         "2 ranks are deadlocked in a cycle of ungrouped receives, each from the next: 4 -> 5 -> 4 (rank 4 "
         "is on node a, pid 104); 2 ranks have waited 3 s, and 2 more wait for others");
}

Test(reasoning, cycles_are_named)
{
    ring_make(5, WAIT_TYPE_SEND);
    SAYS("send_cycle", "5 ranks are deadlocked in a cycle of ungrouped sends, each to the next: 0 -> 1 -> 2 "
                       "-> 3 -> 4 -> 0 (rank 0 is on node a, pid 100); 5 ranks have waited 41 s");
    waits(4, WAIT_TYPE_SEND, 2, LONG);
    ranks[3].wait.grouped = true;
    SAYS("send_cycle", "3 ranks are deadlocked in a cycle of sends, each to the next: 2 -> 3 -> 4 -> 2 (rank "
                       "2 is on node b, pid 102); 5 ranks have waited 41 s");

    ring_make(2, WAIT_TYPE_COLLECTIVE);
    waits(1, WAIT_TYPE_RECV, 0, LONG);
    SAYS("deadlock", "2 ranks are deadlocked: rank 0 waits for rank 1 in AllReduce #5, rank 1 waits in a "
                     "Recv from rank 0 (rank 0 is on node a, pid 100); 2 ranks have waited 41 s");
    ring_make(1, WAIT_TYPE_SIGNAL);
    SAYS("deadlock", "1 rank is deadlocked: rank 0 waits for rank 0 in ncclWaitSignal (rank 0 is on node a, "
                     "pid 100); 1 rank has waited 41 s");
}

Test(reasoning, ranks_that_have_met_wait_for_the_network)
{
    ring_make(3, WAIT_TYPE_COLLECTIVE);
    SAYS("network", "no rank is late, but messages have yet to arrive: rank 0 on node a, pid 100, waits in "
                    "AllReduce #5; 3 ranks have waited 41 s");
    ring_make(2, WAIT_TYPE_SEND);
    waits(1, WAIT_TYPE_RECV, 0, LONG);
    SAYS("network", "no rank is late, but messages have yet to arrive: rank 0 on node a, pid 100, waits in a "
                    "Send to rank 1; 2 ranks have waited 41 s");
    CHECK_EQ(diagnosis.culprit_count, 0);
}

Test(reasoning, set_up_calls_wait_for_all)
{
    snapshot_reset(4);
    waits(0, WAIT_TYPE_SETUP, NO_RANK, LONG);
    waits(1, WAIT_TYPE_SETUP, NO_RANK, LONG);
    SAYS("straggler", "ranks 2-3 have not entered ncclCommWindowRegister (rank 2 is on node b, pid 102); 2 "
                      "ranks have waited 41 s");
    waits(2, WAIT_TYPE_SETUP, NO_RANK, LONG);
    waits(3, WAIT_TYPE_SETUP, NO_RANK, LONG);
    SAYS("network", "no rank is late, but messages have yet to arrive: rank 0 on node a, pid 100, waits in "
                    "ncclCommWindowRegister; 4 ranks have waited 41 s");
    ranks[3].stopped = true;
    SAYS("stopped",
         "rank 3 on node b, pid 103, is stopped inside ncclCommWindowRegister; 3 ranks have waited 41 s");
}

Test(reasoning, what_cannot_be_seen_is_not_called_late)
{
    snapshot_reset(4);
    ranks[2].presence = ranks[3].presence = PRESENCE_SILENT;
    SAYS("silent", "no rank that can be seen is being held up; the daemon of node b does not answer, and 2 "
                   "ranks cannot be seen");
    waits(0, WAIT_TYPE_COLLECTIVE, 3, LONG);
    SAYS("silent", "rank 3 on node b, pid 103, is needed for AllReduce #5; the daemon of node b does not "
                   "answer, and 2 ranks cannot be seen; 1 rank has waited 41 s");
    ranks[2].presence = PRESENCE_HERE;
    ranks[3].presence = PRESENCE_ABSENT;
    SAYS("straggler", "rank 3 on node b, pid 103, has not come back since its daemon restarted, and is "
                      "needed for AllReduce #5; 1 rank has waited 41 s");
}

Test(reasoning, a_forming_communicator_lacks_ranks)
{
    snapshot_reset(4);
    snapshot.formed = false;
    waits(0, WAIT_TYPE_JOIN, NO_RANK, 500);
    ranks[1].presence = ranks[2].presence = ranks[3].presence = PRESENCE_UNKNOWN;
    SAYS("forming", "the communicator is forming, and the node that made its id has not said who has yet to "
                    "join; 1 rank has waited 500 ms");
    ranks[1].presence = ranks[2].presence = ranks[3].presence = PRESENCE_ABSENT;
    SAYS("forming", "the communicator is forming: ranks 1-3 have not joined; 1 rank has waited 500 ms");
}

Test(reasoning, a_failure_is_put_down_to_its_first_cause)
{
    snapshot_reset(4);
    all_wait_for(2, WAIT_TYPE_COLLECTIVE);
    ranks[0] = (struct rank_snapshot){PRESENCE_GONE, "a", 100, .failure = {FAILURE_ABORTED, 0, NO_RANK}};
    SAYS("failed", "the communicator has failed: rank 0 on node a, pid 100, aborted the communicator");
    ranks[3] = (struct rank_snapshot){PRESENCE_GONE, "b", 103, .failure = {FAILURE_PEER_DIED, 3, NO_RANK}};
    SAYS("failed", "the communicator has failed: rank 3 on node b, pid 103, died, or exited without "
                   "destroying the communicator");
    ranks[1].failure = (struct rank_failure){FAILURE_MISMATCH, 2, NO_RANK, {0}, {0}};
    ranks[2].failure = (struct rank_failure){
        FAILURE_MISMATCH, 2, 1, {8, 0, OPERATION_BROADCAST, 7, 0, 0}, {8, 1, OPERATION_BROADCAST, 7, 0, 0}};
    SAYS("failed", "the communicator has failed: rank 2 on node b, pid 102, called Broadcast of 8 float32 "
                   "with root 0, but rank 1 called Broadcast of 8 float32 with root 1");
    ranks[2].failure.theirs = (struct signature){.kind = OPERATION_ALL_TO_ALL_V, .type = 7};
    SAYS("failed", "the communicator has failed: rank 2 on node b, pid 102, called Broadcast of 8 float32, "
                   "but rank 1 called AlltoAllv of float32");
}

Test(reasoning, the_sentence_stays_short_at_4096_ranks)
{
    ring_make(4096, WAIT_TYPE_SEND);
    SAYS("send_cycle",
         "4096 ranks are deadlocked in a cycle of ungrouped sends, each to the next: 0 -> 1 -> 2 -> 3 -> ... "
         "-> 4095 -> 0 (rank 0 is on node a, pid 100); 4096 ranks have waited 41 s");
    CHECK_EQ(diagnosis.culprit_count, 4096);

    ring_make(4096, WAIT_TYPE_COLLECTIVE);
    for (uint32_t rank = 1; rank < 4096; rank += 2)
        idles(rank);
    SAYS("straggler", "ranks 1, 3, 5, 7 and 2044 more have not entered AllReduce #5 (rank 1 is on node a, "
                      "pid 101); 2048 ranks have waited 41 s");
    CHECK_EQ(diagnosis.culprit_count, 2048);
}

/* Ranks write their own status pages. */
Test(reasoning, any_snapshot_gets_a_whole_sentence)
{
    struct random random = random_open(0);
    char host[2 * DIAGNOSIS_TEXT_BYTES] = "";
    memset(host, 'h', sizeof host - 1);
    for (int round = 0; round < 20000; round++) {
        snapshot_reset((uint32_t)random_between(&random, 0, 7));
        for (struct rank_snapshot *rank = ranks; rank < ranks + snapshot.size; rank++) {
            uint32_t peer = (uint32_t)random_below(&random, snapshot.size + 2) - 1;
            waits((uint32_t)(rank - ranks), random_below(&random, WAIT_TYPE_JOIN + 1), peer,
                  random_below(&random, 4) ? LONG : SHORT);
            rank->host = random_below(&random, 4) ? host : NULL;
            rank->stopped = random_below(&random, 8) == 0;
            rank->presence =
                random_below(&random, 8) ? PRESENCE_HERE : random_below(&random, PRESENCE_GONE + 1);
            if (random_below(&random, 64) == 0)
                random_fill(&random, &rank->failure, sizeof rank->failure);
        }
        diagnosis_make(&snapshot, &diagnosis);
        size_t length = diagnosis_format(&snapshot, &diagnosis).length;
        CHECK(length > 0 && length < DIAGNOSIS_TEXT_BYTES - 1);
        CHECK(diagnosis.culprit_count <= snapshot.size &&
              diagnosis.waiters + diagnosis.others <= snapshot.size);
        for (uint32_t at = 0; at < diagnosis.culprit_count; at++)
            CHECK(diagnosis.culprits[at] < snapshot.size);
    }
}

/* Takes `count` more snapshots, in which each wait is a little longer. */
static bool is_proven_after(int count)
{
    struct rank_snapshot earlier[4];
    for (; count > 0; count--) {
        memcpy(earlier, ranks, sizeof earlier);
        for (uint32_t rank = 0; rank < snapshot.size; rank++) {
            ranks[rank].wait.ms += ranks[rank].pid != 0;
            ranks[rank].rests = 0;
        }
        snapshot_compare(&snapshot, earlier);
    }
    diagnosis_make(&snapshot, &diagnosis);
    return deadlock_is_proven(&snapshot, &diagnosis, 6000);
}

static void pair_make(void)
{
    snapshot_reset(3);
    waits(0, WAIT_TYPE_RECV, 1, LONG);
    waits(1, WAIT_TYPE_RECV, 0, LONG);
    ranks[0].progress = ranks[1].progress = ranks[2].progress = 7;
}

Test(reasoning, a_deadlock_is_proven_only_of_ranks_at_rest)
{
    pair_make();
    CHECK(!is_proven_after(2) && is_proven_after(1));

    pair_make();
    ranks[1].progress = 0; /* its send is still on the network */
    CHECK(!is_proven_after(9));

    pair_make();
    ranks[1].pid = 0; /* it is not polling */
    CHECK(!is_proven_after(9));

    pair_make();
    ranks[1].wait.ms = 5000;
    CHECK(!is_proven_after(9));

    pair_make();
    waits(1, WAIT_TYPE_SETUP, 0, LONG); /* another thread may send */
    CHECK(!is_proven_after(9));

    pair_make();
    ranks[1].involves_others = true;
    CHECK(!is_proven_after(9));
    waits(2, WAIT_TYPE_RECV, 0, LONG);
    CHECK(is_proven_after(3));
}
