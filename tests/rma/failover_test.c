/* Rank 1's NICs fail and return under a job: the libfabric shim's, or Soft-RoCE's in the guests. */
#include <errno.h>
#include <fcntl.h>

#include "ipc/buffered_sends.h"
#include "tests/fabric_shim/use.h"
#include "tests/rma/rma_rank.h"
#include "tests/support/machine.h"

TestSuite(failover, .timeout = TEST_SECONDS, .init = sandbox_open);

enum { PUTS = 12, SIZE = 300000, TARGET = MIB, FETCHED = 2 * MIB, KEY_RELAXED = KEY_OF_REGION + 1 };

struct fault {
    const char *provider;
    enum memory_kind kind;
    unsigned nics; /* a bit for each that fails: the rank's own, and the other */
    bool allows_tcp;
    const char *warning; /* or NULL if the job is to fail */
};

static void nics_switch(unsigned nics, bool up)
{
    for (int nic = 0; nic < 2; nic++) {
        char name[32];
        if (!(nics >> nic & 1))
            continue;
        if (machine_count() > 1) {
            struct command command = command_run(
                (const char *const[]){"ip", "link", "set", nic ? "eth2" : "eth1", up ? "up" : "down", NULL});
            CHECKF(command.status == 0, "ip failed: %s", command.err);
            command_free(&command);
            continue;
        }
        snprintf(name, sizeof name, "down1.%.3s%d", getenv("FABRIC_SHIM"), 2 * nic);
        struct path path = sandbox_path(name);
        CHECK(!(up ? unlink(path.text) : close(open(path.text, O_CREAT | O_CLOEXEC, 0600))));
    }
}

static long long nics_sum(const char *transport, const char *member)
{
    json_t *rows = ferryctl_json("nics");
    long long sum = 0;
    for (size_t at = 0; at < json_array_size(rows); at++)
        if (strstr(transport, json_member_string(json_array_get(rows, at), "transport")))
            sum += json_member_integer(json_array_get(rows, at), member);
    json_decref(rows);
    return sum;
}

/* Each put adds to a word, which its own rank adds to as well. Nothing may land once it has been poisoned. */
static void round_run(struct rma_rank *self, struct area *area, unsigned round, unsigned failing)
{
    int own = self->rank->index, peer = !own;
    bytes_fill(area->bytes, SIZE, round + 100 * (unsigned)own);
    poison_check(area->bytes + TARGET, SIZE);
    rank_barrier(self->rank);
    for (int i = 0; i < PUTS; i++) {
        struct wqe put = signalling(put_of(peer, 0, TARGET, SIZE), 0);
        put.remote_key = i % 2 ? KEY_DATA : KEY_RELAXED;
        writer_post(&self->writer, put);
        if (i == PUTS / 2 && own == 1)
            nics_switch(failing, false);
    }
    writer_post(&self->writer, get_of(peer, 0, FETCHED, SIZE));
    CHECK_EQ(writer_settle(&self->writer), 0);
    writer_post(&self->writer, signal_of(own, 0));
    word_await(&self->signals[0], round * (PUTS + 1ul));
    bytes_check(area->bytes + TARGET, SIZE, round + 100 * (unsigned)peer);
    memset(area->bytes + TARGET, POISON, SIZE);
    bytes_check(area->bytes + FETCHED, SIZE, round + 100 * (unsigned)peer);
    rank_barrier(self->rank);
    CHECK_EQ(self->signals[0], round * (PUTS + 1ul));
}

static void failure_check(struct rma_rank *self, unsigned nics)
{
    if (self->rank->index == 1)
        nics_switch(nics, false);
    rank_barrier(self->rank);
    writer_post(&self->writer, signal_of(!self->rank->index, 0));
    CHECK_EQ(writer_settle(&self->writer), EHOSTUNREACH);
    CHECK_EQ(nics_sum("tcp", "put_bytes") + nics_sum("libfabric", "failovers"), 0);
    rank_barrier(self->rank);
    rma_rank_close(self, true);
}

/* A cut in the middle of a NIC's atomics may rightly fail the job, so in the guests it comes between rounds.
 */
static void fault_body(struct rank *rank)
{
    const struct fault *fault = rank->argument;
    bool in_guests = machine_count() > 1;
    CHECK(!setenv("FABRIC_SHIM_DOWN", sandbox_path(rank->index ? "down1." : "down0.").text, 1));
    struct rma_rank *self = rma_rank_open_with(rank, (uint32_t)fault->allows_tcp << TRANSPORT_TCP);
    struct area area;
    unsigned round = 1;
    area_make(&area, fault->kind, 3ul * MIB / 2, 2);
    area_add(self, &area, KEY_DATA);
    area_add(self, &area, KEY_RELAXED);
    stderr_capture();
    round_run(self, &area, round++, 0);
    if (!fault->warning) {
        failure_check(self, fault->nics);
        area_free(&area);
        return;
    }
    nics_switch(in_guests && rank->index == 1 ? fault->nics : 0, false);
    round_run(self, &area, round++, in_guests ? 0 : fault->nics);
    round_run(self, &area, round++, 0);
    CHECK(nics_sum("verbs libfabric", "failovers") && nics_sum("verbs libfabric", "degraded_paths"));
    CHECK_EQ(nics_sum("tcp", "put_bytes") > 0, strstr(fault->warning, "TCP") != NULL);
    rank_barrier(rank);
    nics_switch(rank->index == 1 ? fault->nics : 0, true);
    CHECK_EVENTUALLY((clock_sleep(0.2), !nics_sum("verbs libfabric", "degraded_paths")), 30);
    long long over_tcp = nics_sum("tcp", "put_bytes");
    round_run(self, &area, round, 0);
    CHECK_EQ(nics_sum("tcp", "put_bytes"), over_tcp);
    CHECK_EQ(stderr_count(fault->warning), 1);
    CHECK_EQ(stderr_count("WARN"), 1);
    rma_rank_finish(self);
    area_free(&area);
}

static void fault_run(struct fault fault)
{
    if (machine_count() == 1) {
        CHECK(!setenv("NCCL_NET", "Libfabric", 1) && !setenv("FERRY_POLL_TIME", "0", 1));
        shim_use(fault.provider);
    }
    CHECK(!setenv("FERRY_NICS_PER_RANK", "1", 0));
    job_run_on(2, 2, fault_body, &fault);
}

Test(failover, takes_the_backup_nic_and_returns)
{
    fault_run((struct fault){"efa-direct", machine_count() > 1 ? MEMORY_HOST : MEMORY_DMABUF, 1, false,
                             "over the backup NIC"});
}

Test(failover, takes_tcp_and_returns)
{
    fault_run(
        (struct fault){"efa-direct", machine_count() > 1 ? MEMORY_HOST : MEMORY_DMABUF, 3, true, "over TCP"});
}

Test(failover, does_without_a_nic_that_it_striped_over)
{
    CHECK(!setenv("FERRY_NICS_PER_RANK", "2", 1));
    fault_run((struct fault){"efa", MEMORY_HOST, 2, true, "over the rank's other NICs"});
}

Test(failover, returns_even_if_regions_were_bound_to_the_endpoint)
{
    fault_run((struct fault){"cxi", MEMORY_HOST, 1, true, "over the backup NIC"});
}

Test(failover, fails_at_the_timeout_if_tcp_is_forbidden)
{
    CHECK(!setenv("FERRY_PEER_TIMEOUT", "3", 1));
    fault_run((struct fault){"efa", MEMORY_HOST, 3, false, NULL});
}

Test(failover, or_if_it_is_turned_off)
{
    CHECK(!setenv("FERRY_PEER_TIMEOUT", "3", 1) && !setenv("FERRY_FAILOVER_TIME", "0", 1));
    fault_run((struct fault){"efa", MEMORY_HOST, 1, true, NULL});
}

static void departure_body(struct rank *rank)
{
    CHECK(!setenv("FABRIC_SHIM_DOWN", sandbox_path(rank->index ? "down1." : "down0.").text, 1));
    struct rma_rank *self = rma_rank_open(rank);
    stderr_capture();
    if (rank->index == 1) {
        writer_post(&self->writer, signal_of(0, 0));
        CHECK_EQ(writer_settle(&self->writer), 0);
        nics_switch(1, false);
        writer_post(&self->writer, signal_of(0, 0));
    } else {
        word_await(&self->signals[0], 2);
    }
    rma_rank_close(self, false);
}

Test(failover, delivers_the_last_signal_of_a_rank_that_has_left)
{
    CHECK(!setenv("NCCL_NET", "Libfabric", 1));
    shim_use("efa");
    job_run_on(2, 2, departure_body, NULL);
}

/* Keeps a get waiting at almost any time. */
static void buffered_fetch(struct rma_rank *self, int times)
{
    struct wqe get = get_of(1, offsetof(struct buffered_sends, pages), 0, 64);
    get.local_key = KEY_ARENA;
    get.remote_key = KEY_BUFFERED;
    while (times--) {
        memset(self->arena.bytes, 0, 64);
        writer_post(&self->writer, get);
        CHECK_EQ(writer_settle(&self->writer), 0);
        bytes_check(self->arena.bytes, 64, 1);
        clock_sleep(0.002);
    }
}

static void buffered_body(struct rank *rank)
{
    CHECK(!setenv("FABRIC_SHIM_DOWN", sandbox_path(rank->index ? "down1." : "down0.").text, 1));
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    area_make(&area, MEMORY_HOST, sizeof(struct buffered_sends), 1);
    struct buffered_sends *sends = memset(area.bytes, 0, sizeof sends->extents);
    sends->extents[0].receiver = rank->index == 1;
    bytes_fill((unsigned char *)sends->pages[0], 64, 1);
    area_add(self, &area, KEY_BUFFERED);
    stderr_capture();
    rank_barrier(rank);
    if (rank->index == 1)
        rma_rank_close(self, false);
    rank_barrier(rank);
    if (rank->index == 0) {
        buffered_fetch(self, 1);
        nics_switch(1, false);
        buffered_fetch(self, 1);
        CHECK(nics_sum("libfabric", "degraded_paths"));
        nics_switch(1, true);
        CHECK_EVENTUALLY((buffered_fetch(self, 200), !nics_sum("libfabric", "degraded_paths")), 30);
        buffered_fetch(self, 1);
        rma_rank_close(self, false);
    }
    area_free(&area);
}

Test(failover, fetches_the_buffered_send_of_a_rank_that_has_left_while_traffic_returns)
{
    CHECK(!setenv("NCCL_NET", "Libfabric", 1) && !setenv("FERRY_POLL_TIME", "0", 1));
    CHECK(!setenv("FERRY_NICS_PER_RANK", "1", 1));
    shim_use("efa");
    job_run_on(2, 2, buffered_body, NULL);
}
