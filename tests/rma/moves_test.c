/* What WQEs move, and in which order, over each transport and kind of memory. */
#include <errno.h>
#include <signal.h>

#include "tests/rma/rma_rank.h"

TestSuite(moves, .timeout = TEST_SECONDS);

enum { HALF = 6 * MIB, GUARD = 4096 };

/* Sources lie in the lower half and targets in the upper. The sizes straddle segments, slots and transfers.
 */
static void sizes_move(struct rma_rank *self, struct area *area, int peer, int source)
{
    static const size_t sizes[] = {1, 63, 4097, 8192 - 64, 300001, MIB + 5, 5 * MIB + 3};
    unsigned char *target = area->bytes + HALF + GUARD + 1;
    for (unsigned i = 0; i < 2 * sizeof sizes / sizeof *sizes; i++) {
        size_t size = sizes[i / 2];
        uint64_t signalled = self->signals[0];
        bytes_fill(area->bytes + 7, size, i + 100 * (unsigned)self->rank->index);
        memset(target - GUARD, POISON, size + 2ul * GUARD);
        rank_barrier(self->rank);
        if (i % 2) {
            writer_post(&self->writer, get_of(source, 7, HALF + GUARD + 1, size));
        } else {
            writer_post(&self->writer, signalling(put_of(peer, 7, HALF + GUARD + 1, size), 0));
            word_await(&self->signals[0], signalled + 1);
            bytes_check(target, size, i + 100 * (unsigned)source);
        }
        CHECK_EQ(writer_settle(&self->writer), 0);
        bytes_check(target, size, i + 100 * (unsigned)source);
        poison_check(target - GUARD, GUARD);
        poison_check(target + size, GUARD);
        rank_barrier(self->rank);
    }
}

/* Round the ring, host meets host, host meets bounced, bounced meets bounced and bounced meets host. */
static void kinds_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    area_make(&area, rank->index % 4 == 1 || rank->index % 4 == 2 ? MEMORY_BOUNCED : MEMORY_HOST,
              3ul * MIB / 2, 8);
    area_add(self, &area, KEY_DATA);
    int peer = rank->index ^ (rank->count == 4 ? 3 : 1);
    sizes_move(self, &area, peer, peer);
    rma_rank_finish(self);
    area_free(&area);
}

TEST_EVERYWHERE(moves, between_equal_kinds, 4, kinds_body)
TEST_EVERYWHERE(moves, between_unequal_kinds, 2, kinds_body)

static void self_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    area_make(&area, rank->index ? MEMORY_DMABUF : MEMORY_HOST, 3ul * MIB, 4);
    area_add(self, &area, KEY_DATA);
    CHECK_EQ(area.exports, rank->index ? 0 : 4);
    sizes_move(self, &area, rank->index, rank->index);
    rma_rank_finish(self);
    area_free(&area);
}

Test(moves, to_oneself_also_when_a_dma_buf_must_be_bounced)
{
    run_local(2, self_body, NULL);
}

/* Nothing is awaited between the WQEs. */
static void order_body(struct rank *rank)
{
    enum { SIZE = MIB };
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    area_make(&area, MEMORY_HOST, 4ul * SIZE, 1);
    area_add(self, &area, KEY_DATA);
    int peer = !rank->index;
    for (unsigned round = 0; round < 10; round++) {
        bytes_fill(area.bytes, SIZE, round);
        bytes_fill(area.bytes + SIZE, SIZE, round + 50);
        rank_barrier(rank);
        struct wqe value = put_of(peer, 0x1122334455667788 + round, 3ul * SIZE - 8, round % 2 ? 8 : 4);
        value.op = WQE_PUT_VALUE;
        writer_write(&self->writer, put_of(peer, 0, 2ul * SIZE, SIZE));
        writer_write(&self->writer, get_of(peer, 2ul * SIZE, 3ul * SIZE, SIZE));
        writer_write(&self->writer, put_of(peer, SIZE, 2ul * SIZE, SIZE));
        writer_write(&self->writer, value);
        writer_write(&self->writer, signal_of(peer, 0));
        writer_post(&self->writer, signalling((struct wqe){.op = WQE_FLUSH}, 1));

        word_await(&self->signals[0], round + 1);
        CHECK(memcmp(area.bytes + 3ul * SIZE - 8, &value.local_offset, value.size) == 0);
        CHECK(value.size == 8 || memcmp(area.bytes + 3ul * SIZE - 4, area.bytes + 2ul * SIZE - 4, 4) == 0);
        bytes_check(area.bytes + 2ul * SIZE, SIZE - 8, round + 50);
        word_await(&self->signals[1], round + 1);
        bytes_check(area.bytes + 3ul * SIZE, SIZE, round);
        rank_barrier(rank);
    }
    rma_rank_finish(self);
    area_free(&area);
}

TEST_EVERYWHERE(moves, take_effect_in_order, 2, order_body)

static struct wqe setting(struct wqe wqe, int word, uint64_t value)
{
    wqe = signalling(wqe, word);
    wqe.flags = WQE_SET_SIGNAL;
    wqe.signal_add = value;
    return wqe;
}

static void set_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    area_make(&area, rank->index ? MEMORY_BOUNCED : MEMORY_HOST, 2ul * MIB, 1);
    area_add(self, &area, KEY_DATA);
    int peer = !rank->index;
    for (uint64_t round = 1; round <= 3; round++) {
        uint64_t value = round << 40 | round;
        bytes_fill(area.bytes, MIB, (unsigned)round);
        rank_barrier(rank);
        writer_write(&self->writer, signal_of(peer, 0));
        writer_write(&self->writer, put_of(peer, 0, MIB, MIB - 100));
        writer_write(&self->writer, setting(put_of(peer, MIB - 100, 2ul * MIB - 100, 100), 0, value));
        writer_post(&self->writer, setting(signal_of(rank->index, 0), 2, value));
        word_await(&self->signals[0], value);
        bytes_check(area.bytes + MIB, MIB, (unsigned)round);
        CHECK_EQ(writer_settle(&self->writer), 0);
        CHECK(self->signals[0] == value && self->signals[2] == value);
        rank_barrier(rank);
    }
    if (rank->index == 0) {
        struct wqe bounced = setting(signal_of(1, 0), 0, 1);
        bounced.signal_key = KEY_DATA;
        writer_post(&self->writer, bounced);
        CHECK_EQ(writer_settle(&self->writer), EINVAL);
    }
    rank_barrier(rank);
    rma_rank_close(self, false);
    area_free(&area);
}

TEST_EVERYWHERE(moves, set_a_signal_in_host_memory, 2, set_body)

/* Short puts follow long ones on other stripes, and may pass them. Their signals may not. */
static void relaxed_body(struct rank *rank)
{
    enum { PUTS = 120, SLOT = 64 << 10 };
    static const size_t sizes[] = {SLOT, 4096, 4097, 9000, 100, SLOT - 1, 4096};
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    area_make(&area, MEMORY_HOST, (size_t)PUTS * SLOT, 1);
    area_add(self, &area, KEY_POOL);
    for (unsigned i = 0; i < PUTS && rank->index == 0; i++)
        bytes_fill(area.bytes + (size_t)i * SLOT, SLOT, i);
    rank_barrier(rank);
    for (unsigned i = 0; i < PUTS; i++) {
        size_t at = (size_t)i * SLOT, size = sizes[i % (i < PUTS / 2 ? 4 : 7)];
        struct wqe put = signalling(put_of(1, at, at, size), 0);
        put.local_key = put.remote_key = KEY_POOL;
        put.flags = WQE_DELAY_ACK;
        if (rank->index == 0) {
            (i + 1 < PUTS ? writer_write : writer_post)(&self->writer, put);
        } else {
            word_await(&self->signals[0], i + 1);
            bytes_check(area.bytes + at, size, i);
            poison_check(area.bytes + at + size, SLOT - size);
        }
    }
    CHECK_EQ(writer_settle(&self->writer), 0);
    rma_rank_finish(self);
    area_free(&area);
}

TEST_ACROSS(moves, relaxed_puts_precede_their_signals, 2, relaxed_body)

/* Stripes send the pool's pages through a pipe, and must take back what a full socket refuses. */
static void full_body(struct rank *rank)
{
    enum { SIZE = 24 * MIB };
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    area_make(&area, MEMORY_HOST, SIZE, 1);
    area_add(self, &area, KEY_POOL);
    pid_t daemon = ferryctl_daemon_pid();
    if (rank->index == 0)
        bytes_fill(area.bytes, SIZE, 1);
    for (uint64_t round = 1; round <= 2; round++) {
        struct wqe put = signalling(put_of(1, 0, 0, round == 1 ? 8 : SIZE), 0);
        put.local_key = put.remote_key = KEY_POOL;
        CHECK(rank->index == 0 || round == 1 || !kill(daemon, SIGSTOP));
        rank_barrier(rank);
        if (rank->index == 0) {
            writer_post(&self->writer, put);
            CHECK_EQ(writer_settle(&self->writer), 0);
        } else {
            clock_sleep(0.1);
            CHECK(!kill(daemon, SIGCONT));
            word_await(&self->signals[0], round);
        }
        rank_barrier(rank);
    }
    bytes_check(area.bytes, SIZE, 1);
    rma_rank_finish(self);
    area_free(&area);
}

Test(moves, fill_the_sockets_of_a_stopped_daemon)
{
    run_striped(2, full_body, NULL);
}

Test(moves, cross_ipv6)
{
    char *addresses = file_read("/proc/net/if_inet6");
    bool there = addresses && strstr(addresses, " lo\n");
    free(addresses);
    if (!there)
        cr_skip_test("the loopback interface has no IPv6 address");
    setenv("NCCL_SOCKET_FAMILY", "AF_INET6", 1);
    run_striped(2, order_body, NULL);
}

/* More than a ring holds, and on one link more gets than it takes at once. */
static void flood_body(struct rank *rank)
{
    enum { QUEUES = 6, EACH = 3000 };
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    struct writer writers[QUEUES];
    area_make(&area, MEMORY_HOST, 131072, 1);
    bytes_fill(area.bytes, (size_t)QUEUES * EACH, (unsigned)rank->index);
    area_add(self, &area, KEY_DATA);
    for (int i = 0; i < QUEUES; i++)
        writer_open(&writers[i], self->member, false);
    rank_barrier(rank);
    int peer = (rank->index + rank->count / 2) % rank->count;
    for (int i = 0; i < QUEUES * EACH; i++)
        writer_post(&writers[i % QUEUES], get_of(peer, (uint64_t)i, 65536 + (uint64_t)i, 1));
    for (int i = 0; i < QUEUES * EACH; i++)
        writer_post(&writers[i % QUEUES], signal_of(i / QUEUES % rank->count, 0));
    for (int i = 0; i < QUEUES; i++)
        CHECK_EQ(writer_settle(&writers[i]), 0);
    bytes_check(area.bytes + 65536, (size_t)QUEUES * EACH, (unsigned)peer);
    rank_barrier(rank);
    CHECK_EQ(self->signals[0], QUEUES * EACH);
    rma_rank_finish(self);
    area_free(&area);
}

TEST_EVERYWHERE(moves, from_many_queues_at_once, 4, flood_body)

/* Eight queues of each rank want the other's four slots, and their own four. */
static void crowd_body(struct rank *rank)
{
    enum { QUEUES = 8, SIZE = 600000, WORD = 2 * QUEUES * SIZE };
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    struct writer writers[QUEUES];
    area_make(&area, MEMORY_BOUNCED, WORD + 8, 1);
    uint64_t *word = memset(area.bytes + WORD, 0, 8);
    bytes_fill(area.bytes, WORD / 2, (unsigned)rank->index);
    area_add(self, &area, KEY_DATA);
    rank_barrier(rank);
    for (uint64_t i = 0; i < QUEUES; i++) {
        struct wqe move = (i % 2 ? get_of : put_of)(!rank->index, i * SIZE, (QUEUES + i) * SIZE, SIZE);
        move.signal_key = KEY_DATA;
        move.signal_offset = WORD;
        move.signal_add = 5;
        writer_open(&writers[i], self->member, false);
        writer_post(&writers[i], move);
    }
    for (int i = 0; i < QUEUES; i++)
        CHECK_EQ(writer_settle(&writers[i]), 0);
    word_await(word, 5ul * QUEUES);
    bytes_check(area.bytes + WORD / 2, WORD / 2, !rank->index);
    CHECK_EQ(*word, 5 * QUEUES);
    rma_rank_finish(self);
    area_free(&area);
}

TEST_EVERYWHERE(moves, share_the_bounce_slots, 2, crowd_body)

static void unrung_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    struct writer polled;
    writer_open(&polled, self->member, true);
    for (int round = 1; round <= 3; round++) {
        CHECK_EVENTUALLY(__atomic_load_n(&polled.page->armed, __ATOMIC_RELAXED), SOON);
        writer_write(&polled, signal_of(!rank->index, 0));
        word_await(&self->signals[0], (uint64_t)round);
    }
    rma_rank_finish(self);
}

TEST_EVERYWHERE(moves, need_no_doorbell_in_a_polled_queue, 2, unrung_body)

/* Rank 1 is stopped, and only what its service thread must do waits for it. */
static void stopped_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    struct area host, bounced;
    area_make(&host, MEMORY_HOST, MIB, 1);
    area_make(&bounced, MEMORY_BOUNCED, MIB, 1);
    area_add(self, &host, KEY_DATA);
    area_add(self, &bounced, KEY_OTHER);
    rank_barrier(rank);
    if (rank->index == 0) {
        struct writer held;
        struct wqe put = put_of(1, 0, 0, MIB);
        put.remote_key = KEY_OTHER;
        bytes_fill(host.bytes, MIB, 1);
        writer_open(&held, self->member, false);
        job_stop(rank->job, 1);
        writer_post(&held, put);
        writer_post(&self->writer, put_of(1, 0, 0, MIB));
        CHECK_EQ(writer_settle(&self->writer), 0);
        CHECK_EQ(held.page->completed, 0);
        job_continue(rank->job, 1);
        CHECK_EQ(writer_settle(&held), 0);
    }
    rank_barrier(rank);
    bytes_check(host.bytes, MIB, 1);
    if (rank->index == 1)
        bytes_check(bounced.bytes, MIB, 1);
    rma_rank_finish(self);
    area_free(&host);
    area_free(&bounced);
}

TEST_EVERYWHERE(moves, do_not_wait_for_a_stopped_rank, 2, stopped_body)

/* The get stays in flight while rank 1's daemon is stopped. */
static void past_get_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    pid_t daemon = ferryctl_daemon_pid();
    struct wqe get = get_of(1, 0, 8, 8);
    get.local_key = get.remote_key = KEY_ARENA;
    for (uint64_t round = 1; round <= 2; round++) {
        if (round == 2 && rank->index == 1)
            daemon_stop(daemon);
        rank_barrier(rank);
        for (int peer = 0; rank->index == 0 && peer < 3; peer++)
            writer_post(&self->writer, peer ? signal_of(peer, 0) : get);
        if (rank->index == 2)
            word_await(&self->signals[0], round);
        rank_barrier(rank);
        CHECK(round == 1 || rank->index != 1 || !kill(daemon, SIGCONT));
        CHECK_EQ(writer_settle(&self->writer), 0);
        rank_barrier(rank);
    }
    CHECK_EQ(self->signals[1], rank->index == 0); /* read before the second signal */
    rma_rank_finish(self);
}

Test(moves, to_other_ranks_pass_a_get)
{
    job_run_on(3, 3, past_get_body, NULL);
}
