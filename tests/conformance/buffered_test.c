/* Sends that finish before their receives begin, within a node and across nodes. */
#include "tests/conformance/conformance.h"

#include "tests/support/clock.h"
#include "tests/support/ferryctl.h"
#include "tests/support/gpu.h"
#include "tests/support/machine.h"
#include "tests/support/process.h"
#include "tests/support/reset.h"

#include <ferry.h>
#include <signal.h>

TestSuite(buffered, .timeout = TEST_SECONDS);

enum { EVENT_LEFT };
enum { SECONDS = 20 };

/* Emulated GPUs and machines are too slow for the real limit. */
static size_t largest(void)
{
    return gpu_is_emulated() || machine_count() > 1 ? 300 * KIB : 8 * MIB;
}

static char *message_new(int from, int number, size_t bytes)
{
    struct random random = random_open((uint64_t)from << 32 | (uint32_t)number);
    char *message = malloc(bytes + 1);

    CHECK(message);
    random_fill(&random, message, bytes);
    return message;
}

static void message_write(struct context *context, char *memory, int number, size_t bytes)
{
    char *message = message_new(context->index, number, bytes);

    context_upload(context, memory, message, bytes);
    free(message);
}

static void message_check(struct context *context, const char *memory, int from, int number, size_t bytes)
{
    char *expected = message_new(from, number, bytes), *actual = malloc(bytes + 1);

    CHECK(actual);
    context_download(context, actual, memory, bytes);
    CHECKF(memcmp(actual, expected, bytes) == 0, "message %d of %zu bytes from rank %d is wrong", number,
           bytes, from);
    free(expected);
    free(actual);
}

/* Returns once it has finished, and its buffer has been overwritten. */
static void message_send(struct context *context, char *memory, int to, int number, size_t bytes)
{
    message_write(context, memory, number, bytes);
    CHECK_NCCL(ncclSend(memory, bytes, ncclUint8, to, context->comm, context->stream));
    CHECK_DEVICE(device_memset_async(memory, 0, bytes, context->stream));
    context_wait(context);
}

static ncclResult_t message_try_receive(struct context *context, char *memory, int from, size_t bytes)
{
    return outcome_await(context, ncclRecv(memory, bytes, ncclUint8, from, context->comm, context->stream));
}

static void message_receive(struct context *context, char *memory, int from, int number, size_t bytes)
{
    CHECK_NCCL(ncclRecv(memory, bytes, ncclUint8, from, context->comm, context->stream));
    context_wait(context);
    message_check(context, memory, from, number, bytes);
}

static void crossing_check(struct rank *rank)
{
    struct context context = context_open(rank);
    const size_t sizes[] = {0, 4 * KIB, 200 * KIB + 1, largest()};
    char *buffers[] = {context_take(&context, largest() + 1), registered_buffer(&context, largest() + 1)};

    for (int index = 0; index < 2 * (int)LENGTH(sizes); index++) {
        char *memory = buffers[index % 2] + 1;
        message_send(&context, memory, !rank->index, index, sizes[index / 2]);
        message_receive(&context, memory, !rank->index, index, sizes[index / 2]);
    }
    context_close(&context);
    CHECK_NCCL(ncclMemFree(buffers[1]));
}

Test(buffered, two_ranks_may_both_send_first)
{
    processes_run(2, crossing_check);
    nodes_run(2, 2, crossing_check);
}

static size_t outstanding(const struct context *context)
{
    size_t count;

    CHECK_NCCL(ferryCommOutstandingSends(context->comm, &count));
    return count;
}

static void outstanding_check(struct rank *rank)
{
    enum { SENDS = 5, BYTES = 100 * KIB };
    struct context context = context_open(rank);
    char *memory = context_take(&context, BYTES);

    CHECK_REFUSED(ferryCommOutstandingSends(context.comm, NULL), ncclInvalidArgument, "count");
    for (int number = 0; number < SENDS && rank->index == 0; number++) {
        CHECK_EQ(outstanding(&context), (size_t)number);
        message_send(&context, memory, 1, number, BYTES);
    }
    rank_barrier(rank);
    for (int number = 0; number < SENDS && rank->index == 1; number++)
        message_receive(&context, memory, 0, number, BYTES);

    /* The reply follows the acknowledgements, and the last send sees what has been received. */
    if (rank->index == 0) {
        message_receive(&context, memory, 1, 0, 1);
        message_send(&context, memory, 1, 0, 1);
    } else {
        message_send(&context, memory, 0, 0, 1);
        message_receive(&context, memory, 0, 0, 1);
    }
    CHECK(outstanding(&context) <= 1);
    context_close(&context);
}

Test(buffered, a_sender_can_ask_how_many_are_outstanding)
{
    SKIP_ON_GPU("only the host back end can tell");
    job_run_on(1, 2, outstanding_check, NULL);
    nodes_run(2, 2, outstanding_check);
}

/* Rank 0's send may wait while its receive does, but no longer. */
static void exchange_check(struct rank *rank)
{
    struct context context = context_open(rank);
    char *sent = context_take(&context, largest()), *received = registered_buffer(&context, largest());

    if (rank->index == 0) {
        message_write(&context, sent, 0, largest());
        CHECK_NCCL(ncclGroupStart());
        CHECK_NCCL(ncclSend(sent, largest(), ncclUint8, 1, context.comm, context.stream));
        CHECK_NCCL(ncclRecv(received, largest(), ncclUint8, 1, context.comm, context.stream));
        CHECK_NCCL(ncclGroupEnd());
        context_wait(&context);
        message_check(&context, received, 1, 0, largest());
    } else {
        message_send(&context, sent, 0, 0, largest());
    }
    rank_barrier(rank);
    if (rank->index == 1)
        message_receive(&context, received, 0, 0, largest());
    context_close(&context);
    CHECK_NCCL(ncclMemFree(received));
}

Test(buffered, a_group_that_also_receives_ends_without_its_receiver)
{
    processes_run(2, exchange_check);
    nodes_run(2, 2, exchange_check);
}

static void limits_check(struct rank *rank)
{
    int small_sends = job_spans_nodes(rank->job) ? 100 : 32; /* to each peer */
    struct context context = context_open(rank);
    char *memory = context_take(&context, largest());

    for (int round = 0; round < 3; round++) {
        for (int peer = 1; peer < 3 && rank->index == 0; peer++)
            for (int index = 0; index < (round == 1 ? small_sends : 1); index++)
                message_send(&context, memory, peer, round + index,
                             round == 1 ? 100 * (size_t)index : largest());
        rank_barrier(rank);
        for (int index = 0; rank->index > 0 && index < (round == 1 ? small_sends : 1); index++)
            message_receive(&context, memory, 0, round + index, round == 1 ? 100 * (size_t)index : largest());
        rank_barrier(rank);
    }
    context_close(&context);
}

Test(buffered, a_rank_may_send_16_mib_or_many_messages_and_only_then_tell_its_peers)
{
    unsetenv("TEST_NODES");
    processes_run(3, limits_check);
    nodes_run(3, 3, limits_check);
}

static void graph_check(struct rank *rank)
{
    enum { REPLAYS = 4, BYTES = 100 * KIB };
    struct context context = context_open(rank);
    char *memory = context_take(&context, 2 * BYTES);
    struct device_graph *graph;

    CHECK_DEVICE(device_capture_begin(context.stream));
    CHECK_NCCL(ncclGroupStart());
    for (int peer = 1; peer < 3 && rank->index == 0; peer++)
        CHECK_NCCL(ncclSend(memory, BYTES, ncclUint8, peer, context.comm, context.stream));
    if (rank->index > 0)
        CHECK_NCCL(ncclRecv(memory, BYTES, ncclUint8, 0, context.comm, context.stream));
    CHECK_NCCL(ncclGroupEnd());
    CHECK_DEVICE(device_capture_end(context.stream, &graph));

    if (rank->index > 0)
        rank_barrier(rank);
    for (int replay = 0; replay < REPLAYS; replay++) {
        if (rank->index == 0)
            message_write(&context, memory, replay, BYTES);
        CHECK_DEVICE(device_graph_launch(graph, context.stream));
        context_wait(&context);
        if (rank->index > 0)
            message_check(&context, memory, 0, replay, BYTES);
    }
    if (rank->index == 0)
        rank_barrier(rank);
    device_graph_free(graph);
    context_close(&context);
}

Test(buffered, so_may_a_graph)
{
    SKIP_ON_HOST("the host back end has no graphs");
    processes_run(3, graph_check);
    nodes_run(3, 3, graph_check);
}

static void mismatch_check(struct rank *rank)
{
    struct context context = context_open(rank);
    char *memory = context_take(&context, 100 * KIB);

    if (rank->index == 0) {
        message_send(&context, memory, 1, 0, 8);
        message_send(&context, memory, 1, 1, 100 * KIB);
    }
    rank_barrier(rank);
    if (rank->index == 1) {
        message_receive(&context, memory, 0, 0, 8);
        CHECK_REFUSED(message_try_receive(&context, memory, 0, 16), ncclInvalidUsage, "sends 102400 bytes");
    } else {
        CHECK_EQ(outcome_await(&context, element_sum(&context, ncclInt32)), ncclInvalidUsage);
    }
    rank_barrier(rank);
    context_abort(&context);
}

Test(buffered, a_mismatch_fails_the_receive_and_the_senders_next_collective)
{
    processes_run(2, mismatch_check);
    nodes_run(2, 2, mismatch_check);
}

/* The first send is never received until the end, and must not hold up the room of the others. */
static void reuse_check(struct rank *rank)
{
    struct context context = context_open(rank);
    char *memory = context_take(&context, largest());

    for (int index = 0; index < 3 && rank->index == 0; index++)
        message_send(&context, memory, 2, index, 100);
    for (int index = 0; index < 6; index++) {
        if (rank->index == 0)
            message_send(&context, memory, 1, index, largest());
        rank_barrier(rank);
        if (rank->index == 1)
            message_receive(&context, memory, 0, index, largest());
        rank_barrier(rank);
    }
    for (int index = 0; index < 3 && rank->index == 2; index++)
        message_receive(&context, memory, 0, index, 100);
    context_close(&context);
}

Test(buffered, room_comes_free_in_any_order)
{
    processes_run(3, reuse_check);
}

static void suspension_check(struct rank *rank)
{
    struct context context = context_open(rank);
    const size_t sizes[] = {40, 200 * KIB, largest()};
    char *memory = context_take(&context, largest());

    for (int index = 0; index < (int)LENGTH(sizes) && rank->index == 0; index++)
        message_send(&context, memory, 1, index, sizes[index]);
    CHECK_NCCL(ncclCommSuspend(context.comm, NCCL_SUSPEND_MEM));
    CHECK_NCCL(ncclCommResume(context.comm));
    for (int index = 0; index < (int)LENGTH(sizes) && rank->index == 1; index++)
        message_receive(&context, memory, 0, index, sizes[index]);
    context_exercise(&context);
    context_close(&context);
}

Test(buffered, a_send_survives_a_suspension)
{
    processes_run(2, suspension_check);
}

/* Rank 0 sends to the last rank, and leaves. */

enum leaving { BY_DESTROY, BY_ABORT, BY_DEATH };
enum sequel { RECEIVER_RECEIVES, RECEIVER_LEAVES, RECEIVER_DIES, DAEMON_DIES, DAEMON_STOPS, LINK_RESETS };

struct departure {
    enum leaving leaving;
    enum sequel sequel;
    const char *nodes;
};

static size_t departure_bytes(int index)
{
    return index == 2 ? largest() : 1000;
}

static void sender_leave(struct context *context, char *memory, enum leaving leaving)
{
    struct rank *rank = context->rank;

    for (int index = 0; index < 4; index++)
        message_send(context, memory, rank->count - 1, index, departure_bytes(index));
    if (leaving == BY_ABORT)
        context_abort(context);
    else if (leaving == BY_DESTROY)
        context_close(context);
    job_post(rank->job, EVENT_LEFT);
    if (leaving == BY_DEATH)
        job_kill(rank->job, 0);
}

/* In two guests, only the sender's can see its processes. */
static void receiver_follow(struct context *context, char *memory, enum sequel sequel, pid_t daemon)
{
    struct job *job = context->rank->job;
    int others = context->count - 2; /* on the sender's node */
    bool sees_sender = job_is_here(job, 0);

    CHECK_EVENTUALLY(!sees_sender || !process_alive(job_pid(job, 0)), SECONDS);
    clock_sleep(0.3);
    CHECK(!sees_sender || process_mapping_count(daemon, "ferry-sends") == others + 1);
    if (sequel == RECEIVER_DIES)
        job_kill(job, context->index);
    if (sequel == DAEMON_DIES) {
        CHECK(sees_sender && kill(daemon, SIGKILL) == 0);
        CHECK_EVENTUALLY(!process_alive(daemon), SECONDS);
    }
    if (sequel == DAEMON_STOPS) {
        CHECK(sees_sender);
        daemon_stop(daemon);
    }
    for (int index = 0; index < (sequel == RECEIVER_RECEIVES || sequel == LINK_RESETS ? 4 : 1); index++) {
        CHECK(sequel != LINK_RESETS || connections_reset(daemon, UINT64_MAX) || index);
        message_receive(context, memory, 0, index, departure_bytes(index));
    }
    if (sequel == RECEIVER_RECEIVES && sees_sender)
        CHECK_EVENTUALLY(process_mapping_count(daemon, "ferry-sends") == others, SECONDS);
    if (sequel != RECEIVER_LEAVES)
        CHECK_REFUSED(message_try_receive(context, memory, 0, 1000), ncclRemoteError, "rank 0");
    if (sequel == DAEMON_STOPS)
        CHECK(kill(daemon, SIGCONT) == 0);
}

static void departure_check(struct rank *rank)
{
    const struct departure *departure = rank->argument;
    struct context context = context_open(rank);
    char *memory = context_take(&context, largest());
    pid_t *daemon = job_shared(rank->job);

    if (rank->index == 0) {
        *daemon = ferryctl_daemon_pid();
        CHECK(kill(*daemon, SIGTERM) == 0); /* so that it exits as soon as it may */
        sender_leave(&context, memory, departure->leaving);
        return;
    }
    job_await(rank->job, EVENT_LEFT, rank->index == rank->count - 1 ? 1 : 2);
    if (rank->index == rank->count - 1)
        receiver_follow(&context, memory, departure->sequel, *daemon);
    job_post(rank->job, EVENT_LEFT);
    context_abort(&context);
}

static void local_departure_check(struct rank *rank)
{
    const struct departure *departure = rank->argument;
    struct context context = context_open(rank);
    char *memory = context_take(&context, largest());

    if (rank->index == 0) {
        sender_leave(&context, memory, departure->leaving);
        return;
    }
    CHECK_EVENTUALLY(!process_alive(job_pid(rank->job, 0)), SECONDS);
    for (int index = 0; index < 4; index++)
        message_receive(&context, memory, 0, index, departure_bytes(index));
    CHECK_REFUSED(message_try_receive(&context, memory, 0, 1000), ncclRemoteError, "rank 0");
    context_abort(&context);
}

Test(buffered, a_send_within_a_node_survives_its_senders_end)
{
    for (enum leaving leaving = 0; leaving <= (device_probe() == DEVICE_HOST ? BY_DEATH : BY_ABORT);
         leaving++)
        job_run(2, local_departure_check, &(struct departure){.leaving = leaving});
}

static void departure_run(struct departure departure)
{
    int nodes[JOB_MAX_RANKS], ranks = (int)strlen(departure.nodes);

    for (int rank = 0; rank < ranks; rank++)
        nodes[rank] = departure.nodes[rank] - '0';
    struct job *job = job_start(&(struct job_options){.ranks = ranks,
                                                      .node_of = nodes,
                                                      .body = departure_check,
                                                      .argument = &departure,
                                                      .seconds = JOB_SECONDS});
    job_wait(job);
    CHECK_EVENTUALLY(!job_is_here(job, 0) || !process_alive(*(pid_t *)job_shared(job)), SECONDS);
    job_free(job);
}

Test(buffered, a_send_survives_an_abort)
{
    departure_run((struct departure){BY_ABORT, RECEIVER_RECEIVES, "01"});
}

Test(buffered, and_a_destroy_whether_or_not_the_node_has_other_ranks)
{
    departure_run((struct departure){BY_DESTROY, RECEIVER_RECEIVES, "01"});
    departure_run((struct departure){BY_DESTROY, RECEIVER_RECEIVES, "110"});
}

Test(buffered, and_resets_of_the_link_after_that)
{
    SKIP_IF(geteuid() != 0, "reaching into a daemon's sockets takes root");
    departure_run((struct departure){BY_DESTROY, LINK_RESETS, "01"});
    departure_run((struct departure){BY_DESTROY, LINK_RESETS, "10"});
}

Test(buffered, the_daemon_drops_sends_whose_receiver_has_left)
{
    departure_run((struct departure){BY_DESTROY, RECEIVER_LEAVES, "01"});
}

Test(buffered, a_receive_fails_if_the_daemon_that_held_its_data_has_died)
{
    departure_run((struct departure){BY_DESTROY, DAEMON_DIES, "01"});
}

Test(buffered, or_stays_stopped)
{
    CHECK(!setenv("FERRY_PEER_TIMEOUT", "3", 1));
    departure_run((struct departure){BY_DESTROY, DAEMON_STOPS, "01"});
}

Test(faults, buffered_sends_survive_their_senders_death_and_end_with_their_receivers, .timeout = TEST_SECONDS)
{
    departure_run((struct departure){BY_DEATH, RECEIVER_RECEIVES, "10"});
    departure_run((struct departure){BY_DEATH, RECEIVER_DIES, "01"});
}
