/* What only this transport does: flushes for GPUs, ordering, closing links, and sleeping. */
#include <errno.h>
#include <signal.h>
#include <time.h>

#include "tests/fabric_shim/use.h"
#include "tests/rma/rma_rank.h"

static void transfer_open(void)
{
    setenv("NCCL_NET", "Libfabric", 1);
    shim_use("efa-direct");
}

TestSuite(transfer, .init = transfer_open, .timeout = TEST_SECONDS);

/* The shim lands data in a dma-buf only when that is read back. Rank 0's memory is the host's. */
static void dmabuf_body(struct rank *rank)
{
    static const size_t sizes[] = {1, 2048, 2049, 700001};
    enum { TARGET = MIB + 8, FETCHED = 2 * MIB + 1, WORD = MIB };
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    int next = (rank->index + 1) % 3, previous = (rank->index + 2) % 3;
    area_make(&area, rank->index ? MEMORY_DMABUF : MEMORY_HOST, 3ul * MIB / 2, 2);
    area_add(self, &area, KEY_DATA);
    CHECK_EQ(area.exports, 2);
    for (unsigned i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        bytes_fill(area.bytes, sizes[i], i + 10 * (unsigned)rank->index);
        rank_barrier(rank);
        struct wqe value = put_of(next, 0x1122334455667700 + i, WORD, i % 2 ? 8 : 4);
        value.op = WQE_PUT_VALUE;
        writer_write(&self->writer, put_of(next, 0, TARGET, sizes[i]));
        writer_post(&self->writer, signalling(value, 0));
        word_await(&self->signals[0], i + 1);
        bytes_check(area.bytes + TARGET, sizes[i], i + 10 * (unsigned)previous);
        CHECK(memcmp(area.bytes + WORD, &value.local_offset, value.size) == 0);
        writer_post(&self->writer, get_of(next, 0, FETCHED, sizes[i]));
        CHECK_EQ(writer_settle(&self->writer), 0);
        bytes_check(area.bytes + FETCHED, sizes[i], i + 10 * (unsigned)next);
        rank_barrier(rank);
    }
    rma_rank_finish(self);
    area_free(&area);
}

Test(transfer, data_has_reached_a_gpu_before_its_signal_or_completion)
{
    job_run_on(3, 3, dmabuf_body, NULL);
}

/* Writes by RMA and in messages take turns on the same bytes, and a signal's word is then written over. */
static void overlap_body(struct rank *rank)
{
    enum { ROUNDS = 100, LARGE = 8192, SMALL = 64, TARGET = 65536 };
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    area_make(&area, MEMORY_HOST, TARGET + (size_t)ROUNDS * LARGE, 1);
    area_add(self, &area, KEY_DATA);
    bytes_fill(area.bytes, LARGE, 1);
    bytes_fill(area.bytes + LARGE, LARGE, 2);
    rank_barrier(rank);
    for (uint64_t i = 0; i < ROUNDS; i++) {
        struct wqe first = put_of(!rank->index, 0, TARGET + i * LARGE,
                                  i % 4 == 0   ? LARGE
                                  : i % 4 == 1 ? 0
                                               : SMALL);
        if (!first.size) {
            first.signal_key = KEY_DATA;
            first.signal_offset = first.remote_offset;
            first.signal_add = 1;
        }
        writer_write(&self->writer, first);
        writer_write(&self->writer,
                     put_of(!rank->index, LARGE, TARGET + i * LARGE, i % 4 == 3 ? SMALL : LARGE));
    }
    writer_post(&self->writer, signal_of(!rank->index, 0));
    word_await(&self->signals[0], 1);
    for (size_t i = 0; i < ROUNDS; i++)
        bytes_check(area.bytes + TARGET + i * LARGE, i % 4 == 3 ? SMALL : LARGE, 2);
    rma_rank_finish(self);
    area_free(&area);
}

Test(transfer, the_later_of_two_writes_stays)
{
    job_run_on(2, 2, overlap_body, NULL);
}

/* Rank 2 leaves while rank 0 writes to it, which must not cost rank 0 its endpoint. */
static void departure_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    area_make(&area, MEMORY_HOST, 4ul * MIB, 1);
    area_add(self, &area, KEY_DATA);
    rank_barrier(rank);
    if (rank->index == 2) {
        writer_post(&self->writer, signal_of(0, 1));
        word_await(&self->signals[0], 1);
        rma_rank_close(self, false);
    } else {
        for (int i = 0; rank->index == 0 && i < 64; i++)
            writer_post(&self->writer, signalling(put_of(2, 0, 0, area.size), 0));
        CHECK_EQ(writer_settle(&self->writer), 0);
        writer_post(&self->writer, signalling(put_of(!rank->index, 0, MIB, MIB), 0));
        word_await(&self->signals[0], 1);
        CHECK_EQ(writer_settle(&self->writer), 0);
        CHECK_EQ(rma_rank_error(self), 0);
    }
    rank_barrier(rank);
    if (rank->index != 2)
        rma_rank_close(self, false);
    area_free(&area);
}

Test(transfer, a_node_that_leaves_spares_the_other_links)
{
    job_run_on(3, 3, departure_body, NULL);
}

/* The memory stays registered, and rank 0's daemon is stopped until later, so only rank 1's can shut it out.
 */
static void revoke_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    pid_t sender = ferryctl_daemon_pid();
    area_make(&area, MEMORY_HOST, 32ul * MIB, 1);
    area_add(self, &area, KEY_DATA);
    memset(area.bytes, rank->index, area.size);
    rank_broadcast(rank, 0, &sender, sizeof sender);
    for (int i = 0; rank->index == 0 && i < 100; i++)
        writer_post(&self->writer, put_of(1, 0, 0, area.size));
    if (rank->index == 1) {
        CHECK_EVENTUALLY(((volatile unsigned char *)area.bytes)[0] == 0, SOON);
        daemon_stop(sender);
        network_revoke_access(self->member, FAILURE_WORD(FAILURE_PEER_ABORTED, 1), NULL, true);
        memset(area.bytes, POISON, area.size);
        CHECK(!kill(sender, SIGCONT));
    } else {
        CHECK(writer_settle(&self->writer) != 0);
    }
    rank_barrier(rank);
    if (rank->index == 1)
        poison_check(area.bytes, area.size);
    rma_rank_close(self, true);
    area_free(&area);
}

Test(transfer, nothing_lands_once_access_is_revoked)
{
    shim_use("cxi");
    job_run_on(2, 2, revoke_body, NULL);
}

static void failure_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    area_make(&area, MEMORY_HOST, 65536, 1);
    area_add(self, &area, KEY_DATA);
    rank_barrier(rank);
    if (rank->index == 0) {
        writer_post(&self->writer, signalling(put_of(1, 0, 0, 12345), 0));
        CHECK_EQ(writer_settle(&self->writer), EHOSTUNREACH);
    }
    CHECK_EVENTUALLY(rma_rank_error(self), SOON);
    CHECK_EQ(FAILURE_CAUSE(rma_rank_error(self)), FAILURE_UNREACHABLE);
    CHECK_EQ(self->signals[0], 0);
    rank_barrier(rank);
    rma_rank_close(self, true);
    area_free(&area);
}

Test(transfer, a_write_that_fails_sends_no_signal_and_fails_both_ends)
{
    setenv("FABRIC_SHIM_BAD_SIZE", "12345", 1);
    job_run_on(2, 2, failure_body, NULL);
}

static void mixed_body(struct rank *rank)
{
    setenv("FABRIC_SHIM", rank->index ? "efa" : "cxi", 1);
    struct rma_rank *self = rma_rank_open(rank);
    writer_post(&self->writer, signal_of(!rank->index, 0));
    CHECK_EQ(writer_settle(&self->writer), EHOSTUNREACH);
    rank_barrier(rank);
    rma_rank_close(self, true);
}

Test(transfer, different_providers_do_not_connect)
{
    job_run_on(2, 2, mixed_body, NULL);
}

static double cpu_seconds(pid_t process)
{
    clockid_t clock;
    struct timespec time;
    CHECK(!clock_getcpuclockid(process, &clock) && !clock_gettime(clock, &time));
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

/* Nothing but the provider tells rank 1's daemon of the put. */
static void idle_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    pid_t daemon = ferryctl_daemon_pid();
    area_make(&area, MEMORY_HOST, MIB, 1);
    area_add(self, &area, KEY_DATA);
    for (uint64_t round = 1; round <= 2; round++) {
        rank_barrier(rank);
        double before = cpu_seconds(daemon);
        clock_sleep(0.3);
        CHECKF(cpu_seconds(daemon) - before < 0.1, "the idle daemon took %g s", cpu_seconds(daemon) - before);
        rank_barrier(rank);
        if (rank->index == 0)
            writer_post(&self->writer, signalling(put_of(1, 0, 0, MIB), 0));
        else
            word_await(&self->signals[0], round);
        CHECK_EQ(writer_settle(&self->writer), 0);
    }
    rma_rank_finish(self);
    area_free(&area);
}

static void idle_run(void)
{
    setenv("FERRY_POLL_TIME", "0.001", 1);
    job_run_on(2, 2, idle_body, NULL);
}

Test(transfer, an_idle_daemon_sleeps_until_the_provider_wakes_it)
{
    setenv("FI_PROVIDER", "tcp", 1);
    unsetenv("LD_LIBRARY_PATH");
    idle_run();
}

Test(transfer, or_polls_one_that_cannot)
{
    shim_use("efa");
    idle_run();
}
