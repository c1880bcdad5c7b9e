/* What real jobs leave in their records, as a daemon reports them for all nodes. */
#include <criterion/criterion.h>
#include <ferry.h>

#include "daemon/ctl/ctl.h"
#include "ipc/monotonic.h"
#include "ipc/records.h"
#include "tests/support/clock.h"
#include "tests/support/context.h"

enum { RANKS = 2, COUNT = 1 << 15, LATE_MS = 300, REPLAYS = 3 };
enum { EVENT_DONE, EVENT_READ };

TestSuite(records, .timeout = 160);

static struct job_records {
    Ferry__Record ranks[RANKS][RECORD_SLOTS];
    size_t counts[RANKS];
    Ferry__LinkSample sent[RANKS];
} found;

static void piece_keep(const Ferry__Report *report, void *unused)
{
    (void)unused;
    if (!report->n_comms)
        return;
    const Ferry__CommReport *piece = report->comms[0];
    for (size_t at = 0; at < piece->n_records; at++) {
        const Ferry__RankRecords *records = piece->records[at];
        CHECK(records->rank < RANKS && found.counts[records->rank] + records->n_records <= RECORD_SLOTS);
        for (size_t index = 0; index < records->n_records; index++)
            found.ranks[records->rank][found.counts[records->rank]++] = *records->records[index];
    }
    for (size_t at = 0; at < piece->n_links; at++) {
        const Ferry__LinkReport *link = piece->links[at];
        CHECK(link->rank < RANKS && link->peer == 1 - link->rank && link->from != link->to);
        found.sent[link->rank] = *link->samples[link->n_samples - 1];
    }
}

static void records_fetch(int nodes, void (*body)(struct rank *rank))
{
    struct job *job = job_start(&(struct job_options){RANKS, body, .seconds = 150, .nodes = nodes});

    job_await(job, EVENT_DONE, RANKS);
    node_enter(0);
    daemon_query(&(struct ctl_options){.filter = FERRY__QUERY__INIT}, FERRY__QUERY__SUBJECT__RECORDS,
                 piece_keep, NULL);
    job_post(job, EVENT_READ);
    job_finish(job);
}

static void reduce(const struct context *context, int *data, size_t count)
{
    CHECK_NCCL(ncclAllReduce(data, data, count, ncclInt32, ncclSum, context->comm, context->stream));
}

static void rank_finish(struct context *context)
{
    context_wait(context);
    job_post(context->rank->job, EVENT_DONE);
    job_await(context->rank->job, EVENT_READ, 1);
    context_close(context);
}

/* Where there are no graphs, the call itself is repeated. */
static void reduce_replay(struct context *context, int *data)
{
    struct device_graph *graph = NULL;

    if (device_probe() != DEVICE_HOST) {
        CHECK_DEVICE(device_capture_begin(context->stream));
        reduce(context, data, 2);
        CHECK_DEVICE(device_capture_end(context->stream, &graph));
    }
    for (int round = 0; round < REPLAYS; round++) {
        if (graph)
            CHECK_DEVICE(device_graph_launch(graph, context->stream));
        else
            reduce(context, data, 2);
    }
    context_wait(context);
    device_graph_free(graph);
}

static void calls_make(struct rank *rank)
{
    struct context context = context_open(rank);
    int *data = context_take(&context, COUNT * sizeof *data), other = 1 - rank->index;

    CHECK_DEVICE(device_memset(data, 0, COUNT * sizeof *data));
    reduce(&context, data, COUNT);
    reduce_replay(&context, data);
    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(ncclSend(data, 3, ncclInt32, other, context.comm, context.stream));
    CHECK_NCCL(ncclRecv(data + 8, 3, ncclInt32, other, context.comm, context.stream));
    CHECK_NCCL(ncclGroupEnd());
    CHECK_NCCL(ncclBroadcast(data, data, 5, ncclFloat16, 1, context.comm, context.stream));
    context_wait(&context);
    if (rank->index == 0)
        CHECK_NCCL(ncclSignal(1, 0, 0, 0, context.comm, context.stream));
    else
        CHECK_NCCL(
            ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = 1, .peer = 0}, context.comm, context.stream));
    context_wait(&context);
    rank_finish(&context);
}

static void record_check(const Ferry__Record *record, unsigned kind, uint64_t bytes, uint64_t number,
                         int peer)
{
    CHECK_EQ(record->kind, kind);
    CHECK_EQ(record->bytes, bytes);
    CHECK_EQ(record->number, number);
    CHECK_EQ(record->has_peer ? (int)record->peer : -1, peer);
}

static void calls_check(int nodes)
{
    int64_t started = monotonic_ns();
    bool has_graphs = device_probe() != DEVICE_HOST;

    records_fetch(nodes, calls_make);
    for (int rank = 0; rank < RANKS; rank++) {
        const Ferry__Record *records = found.ranks[rank], *group = &records[1 + REPLAYS];
        CHECK_EQ(found.counts[rank], REPLAYS + 4);
        record_check(&records[0], FERRY__RECORD__KIND__AllReduce, COUNT * sizeof(int), 1, -1);
        for (int round = 1; round <= REPLAYS; round++)
            record_check(&records[round], FERRY__RECORD__KIND__AllReduce, 8, 1 + (uint64_t)round, -1);
        CHECK(group->operations == 2 &&
              (group->kind == FERRY__RECORD__KIND__Send || group->kind == FERRY__RECORD__KIND__Recv));
        record_check(group, group->kind, 24, 0, 1 - rank);
        record_check(group + 1, FERRY__RECORD__KIND__Broadcast, 10, 2 + REPLAYS, 1);
        CHECK_EQ(group[1].type, ncclFloat16);
        record_check(group + 2, RECORD_ONE_SIDED, 0, 0, 1 - rank);

        int64_t time = started;
        for (int at = 0; at < REPLAYS + 4; at++) {
            const Ferry__Record *record = &records[at];
            CHECK_EQ(record->replayed, has_graphs && at >= 1 && at <= REPLAYS);
            CHECK_EQ(record->has_enqueued, !record->replayed);
            CHECK_EQ(record->has_ended, !record->replayed || at < REPLAYS);
            CHECK(record->has_entered && record->entered >= time && record->entered >= record->enqueued - 1);
            time = record->has_ended ? record->ended : record->entered;
        }
        CHECK(time <= monotonic_ns());
        const Ferry__LinkSample *sent = &found.sent[rank];
        CHECK(nodes == 1 ? !sent->bytes
                         : sent->bytes >= COUNT * sizeof(int) && sent->busy && sent->delay >= sent->busy);
    }
}

Test(records, local_calls_are_listed)
{
    calls_check(1);
}

Test(records, network_calls_are_listed)
{
    calls_check(2);
}

/* On a GPU, the first takes one kernel and the second two. */
static void norms_make(struct rank *rank)
{
    struct context context = context_open(rank);
    float *data = context_take(&context, sizeof *data * 3 * COUNT), *residual = data + COUNT;

    for (size_t hidden = 8; hidden <= COUNT; hidden *= COUNT / 8)
        CHECK_NCCL(ferryAllReduceRmsNorm(data, residual, residual + COUNT, residual, data, 1, hidden, 1,
                                         ncclFloat32, context.comm, context.stream));
    rank_finish(&context);
}

Test(records, fused_norms_are_listed)
{
    records_fetch(1, norms_make);
    for (int rank = 0; rank < RANKS; rank++) {
        CHECK_EQ(found.counts[rank], 2);
        record_check(&found.ranks[rank][0], FERRY__RECORD__KIND__AllReduceRmsNorm, 8 * sizeof(float), 1, -1);
        record_check(&found.ranks[rank][1], FERRY__RECORD__KIND__AllReduceRmsNorm, COUNT * sizeof(float), 2,
                     -1);
    }
}

enum { MANY = RECORD_SLOTS + 100 };

/* Rank 1 is late for the last. */
static void many_make(struct rank *rank)
{
    struct context context = context_open(rank);
    int *data = context_take(&context, sizeof *data);

    for (int call = 1; call < MANY; call++)
        reduce(&context, data, 1);
    context_wait(&context);
    rank_barrier(rank);
    clock_sleep(rank->index * LATE_MS / 1000.0);
    reduce(&context, data, 1);
    rank_finish(&context);
}

Test(records, the_latest_are_kept)
{
    records_fetch(1, many_make);
    size_t count = found.counts[0];
    CHECK(count >= RECORD_SLOTS - 2);
    for (size_t at = 0; at < count; at++)
        CHECK_EQ(found.ranks[0][at].number, MANY - count + at + 1);
    const Ferry__Record *early = &found.ranks[0][count - 1], *late = &found.ranks[1][count - 1];
    CHECK(late->entered - late[-1].ended > (LATE_MS - 50) * 1000000L);
    CHECK(early->ended > late->entered - 1000000);
}
