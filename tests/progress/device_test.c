/* The emulated NIC, and the programs that measure with it. Only lower bounds on time are checked. */
#include "tests/emulated_nic/model.h"
#include "tests/progress/nodes.h"

#include <math.h>

TestSuite(device, .timeout = TEST_SECONDS, .init = sandbox_open);

static int64_t landing_of(struct emulated_nic *from, struct emulated_nic *to, int64_t now, uint32_t size)
{
    return model_receive(from, to, model_send(from, now, size), size);
}

Test(device, models_rates_and_latency)
{
    struct emulated_nics nics = {0};
    CHECK(model_parse("400,400,400/100@0.5,8@0", &nics) && nics.count == 4);
    struct emulated_nic *one = &nics.list[0], *other = &nics.list[1], *narrow = &nics.list[2];
    /* 50,000 bytes take a microsecond. Latency is paid once by transfers that follow each other. */
    CHECK_EQ(landing_of(one, other, 0, 50000), 4000);
    CHECK_EQ(landing_of(one, other, 0, 50000), 5000);
    CHECK_EQ(landing_of(one, other, 0, 0), 5000);
    /* The directions are independent, and idle time is not saved up. */
    CHECK_EQ(landing_of(other, one, 0, 50000), 4000);
    CHECK_EQ(landing_of(one, other, 100000, 50000), 104000);
    /* Two senders share a receiver. */
    CHECK_EQ(landing_of(one, narrow, 200000, 50000), 207000);
    CHECK_EQ(landing_of(other, narrow, 200000, 50000), 211000);
    CHECK_EQ(landing_of(narrow, one, 200000, 50000), 201500);
    CHECK_EQ(landing_of(&nics.list[3], one, 300000, 50000), 350000);
}

static void refused_body(struct rank *rank)
{
    struct member *member = join_all(rank);
    CHECK_FAILS(network_open(member, 1 << TRANSPORT_VERBS, &(struct network_info){0}), ncclSystemError,
                "EMULATED_NICS must list 1 to 16 NICs");
    member_free(member, false);
}

Test(device, refuses_a_bad_list)
{
    static const char *const lists[] = {
        "", "fast", "400,", "0", "400/", "400@-1", "nan", "400 Gb", "1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1"};
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++)
        CHECKF(!model_parse(lists[i], &(struct emulated_nics){0}), "\"%s\" was accepted", lists[i]);
    emulated_run("400 Gb", 2, refused_body, NULL);
}

/* Ranks 1 and 2 each put a megabyte, which takes rank 0's NIC 40 ms. A word takes only the latency, 20 ms. */
static void incast_body(struct rank *rank)
{
    enum { SIZE = 1000000 };
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    area_make(&area, MEMORY_HOST, MIB, 1);
    area_add(self, &area, KEY_DATA);
    if (rank->index)
        bytes_fill(area.bytes, SIZE, 1);
    double start = clock_now();
    rank_broadcast(rank, 0, &start, sizeof start);
    if (rank->index) {
        writer_post(&self->writer, signalling(put_of(0, 0, 0, SIZE), 0));
        CHECK_EQ(writer_settle(&self->writer), 0);
        CHECK(clock_now() - start >= 0.02 + 0.04 + 0.02);
    } else {
        word_await(&self->signals[0], 2);
        CHECK(clock_now() - start >= 0.02 + 2 * 0.04);
        poison_check(area.bytes, SIZE);
        start = clock_now();
        writer_post(&self->writer, get_of(1, 0, 0, 8));
        CHECK_EQ(writer_settle(&self->writer), 0);
        CHECK(clock_now() - start >= 2 * 0.02);
        bytes_check(area.bytes, 8, 1);
    }
    rma_rank_finish(self);
    area_free(&area);
}

Test(device, delivers_signals_on_time_and_no_payload)
{
    for (int node = 0; node < 3; node++)
        emulated_node_start(node, "400/0.2@20000");
    job_run_on(3, 3, incast_body, NULL);
}

Test(device, gives_the_share_of_line_rate)
{
    const char *script = SOURCE_TREE "/tests/emulated_nic/bench";
    struct path build = build_path(".");
    CHECK(!setenv("BUILD", build.text, 1));
    struct command bench = command_run(
        (const char *const[]){script, "all_reduce", "--node-ranks", "2", "--nics", "2", "--gbps", "0.2",
                              "--sizes", "256K", "-n", "2", "-w", "1", "--repeats", "1", NULL});
    CHECKF(bench.status == 0, "%s", bench.err);
    CHECK_CONTAINS(bench.out, "Share of line rate (emulated)");
    CHECK_CONTAINS(bench.out, "| all_reduce | float | plain | 262144 | ");
    double microseconds = strtod(strstr(bench.out, "262144 | ") + strlen("262144 | "), NULL);
    double share = strtod((char *)memrchr(bench.out, '|', strlen(bench.out) - 2) + 1, NULL);
    CHECKF(share <= 100 && fabs(share - 100.0 * 262144 * 8 / 400 / microseconds) < 1, "%s", bench.out);
    command_free(&bench);
}

/* Such NICs get more channels, larger chunks, and several channels for one send. */
Test(device, carries_right_results_at_the_highest_rates)
{
    struct path program = build_path("emulated/bin/ferry-bench");
    CHECK(!setenv("EMULATED_NICS", "400,400", 1) && !setenv("EMULATED_NIC_COPY", "1", 1) &&
          !setenv("NCCL_IB_DISABLE", "0", 1) && !setenv("NCCL_NET", "IB", 1));
    struct command bench = command_run(
        (const char *const[]){program.text, "all_reduce,alltoall,sendrecv", "--nodes", "2", "--sizes", "9M",
                              "-R", "0,1", "-n", "1", "-w", "0", "--repeats", "1", "--floor", "0", NULL});
    CHECKF(bench.status == 0, "%s%s", bench.out, bench.err);
    command_free(&bench);
}

Test(device, the_manual_has_the_cost_models_table)
{
    struct path program = build_path("emulated/bin/cluster-model");
    struct command model = command_run((const char *const[]){program.text, NULL});
    char *page = file_read(SOURCE_TREE "/docs/reference/network-performance.md");
    CHECKF(model.status == 0 && strstr(model.out, "| 16384 |"), "%s", model.err);
    CHECK_CONTAINS(page, model.out);
    free(page);
    command_free(&model);
}

Test(device, gives_the_rate_of_puts)
{
    struct path program = build_path("emulated/bin/put-rate");
    struct command rate = command_run((const char *const[]){program.text, "5000", "2", NULL});
    CHECKF(rate.status == 0, "%s", rate.err);
    CHECK_CONTAINS(rate.out, " million puts with signal a second");
    command_free(&rate);
}
