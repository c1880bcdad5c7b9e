/* Ranks that stripe over idle NICs. A spare NIC's long latency shows whatever fails to wait for it. */
#include "tests/progress/nodes.h"

TestSuite(stripes, .timeout = TEST_SECONDS, .init = sandbox_open);

enum { KEY_RELAXED = KEY_OF_REGION + 1, SIZE = 3 * MIB + 5, AREA_BYTES = 16 * MIB };

static const char UNEVEN[] = "100@1,100@3000,100@500,100@20";

/* One area, of several segments, under a strict and a relaxed key. */
static struct rma_rank *rank_open(struct rank *rank, struct area *area)
{
    struct rma_rank *self = rma_rank_open(rank);
    area_make(area, MEMORY_HOST, AREA_BYTES / 8, 8);
    area_add(self, area, KEY_DATA);
    area_add(self, area, KEY_RELAXED);
    return self;
}

static struct wqe relaxed(struct wqe wqe)
{
    wqe.remote_key = KEY_RELAXED;
    return wqe;
}

/* A bit for each NIC of this node that has sent anything. */
static unsigned nics_used(int count)
{
    unsigned used = 0;
    for (int nic = 0; nic < count; nic++)
        used |= (unsigned)(nic_put_bytes(nic) > 0) << nic;
    return used;
}

/* Chunks of every size follow each other, each with its own signal or with the next one's. */
static void pipeline_body(struct rank *rank)
{
    enum { CHUNKS = 40 };
    struct area area;
    struct rma_rank *self = rank_open(rank, &area);
    int peer = !rank->index;
    size_t starts[CHUNKS + 1] = {0};
    for (size_t i = 0; i < CHUNKS; i++) {
        starts[i + 1] = starts[i] + (i % 10 ? 1 + i * 104729 % 190000 : 900001);
        bytes_fill(area.bytes + starts[i], starts[i + 1] - starts[i],
                   (unsigned)i + 100 * (unsigned)rank->index);
    }
    CHECK(starts[CHUNKS] <= AREA_BYTES / 2);
    rank_barrier(rank);
    for (size_t i = 0; i < CHUNKS; i++) {
        struct wqe put =
            relaxed(put_of(peer, starts[i], AREA_BYTES / 2 + starts[i], starts[i + 1] - starts[i]));
        struct wqe signalled = signalling(put, 0);
        signalled.flags = WQE_SET_SIGNAL;
        signalled.signal_add = i + 1;
        writer_post(&self->writer, i % 3 == 1 ? put : signalled);
    }
    for (size_t checked = 0; checked < CHUNKS;) {
        word_await(&self->signals[0], checked + 1);
        size_t landed = __atomic_load_n(&self->signals[0], __ATOMIC_ACQUIRE);
        for (size_t i = landed; i-- > checked;)
            bytes_check(area.bytes + AREA_BYTES / 2 + starts[i], starts[i + 1] - starts[i],
                        (unsigned)i + 100 * (unsigned)peer);
        checked = landed;
    }
    CHECK_EQ(writer_settle(&self->writer), 0);
    CHECK_EQ(self->writer.page->completed, CHUNKS);
    CHECK_EQ(nics_used(4), *(const unsigned *)rank->argument);
    rma_rank_finish(self);
    area_free(&area);
}

Test(stripes, land_before_their_signals)
{
    emulated_run(UNEVEN, 2, pipeline_body, &(unsigned){0xf});
}

Test(stripes, take_only_nics_that_both_nodes_have)
{
    CHECK(!setenv("EMULATED_NIC_COPY", "1", 1));
    emulated_node_start(0, UNEVEN);
    emulated_node_start(1, "100,100@2000");
    job_run_on(2, 2, pipeline_body, &(unsigned){0x3});
}

Test(stripes, can_be_limited)
{
    CHECK(!setenv("FERRY_NICS_PER_RANK", "1", 1));
    emulated_run(UNEVEN, 2, pipeline_body, &(unsigned){0x1});
}

/* Nothing is awaited between the WQEs, which all name the same bytes. */
static void order_body(struct rank *rank)
{
    enum { TARGET = 8 * MIB, FETCHED = 12 * MIB };
    struct area area;
    struct rma_rank *self = rank_open(rank, &area);
    int peer = !rank->index;
    bytes_fill(area.bytes, SIZE, 1);
    bytes_fill(area.bytes + SIZE, SIZE, 2);
    rank_barrier(rank);
    struct wqe value = put_of(peer, 0x1122334455667788, TARGET + MIB / 4, 8);
    value.op = WQE_PUT_VALUE;
    writer_write(&self->writer, put_of(peer, 0, TARGET, SIZE));
    writer_write(&self->writer, get_of(peer, TARGET, FETCHED, SIZE));
    writer_write(&self->writer, put_of(peer, 1, TARGET + 1, SIZE - 1));
    writer_write(&self->writer, put_of(peer, SIZE, TARGET, SIZE));
    writer_write(&self->writer, value);
    writer_write(&self->writer, signal_of(peer, 0));
    writer_post(&self->writer, signalling((struct wqe){.op = WQE_FLUSH}, 1));

    word_await(&self->signals[1], 1);
    bytes_check(area.bytes + FETCHED, SIZE, 1);
    word_await(&self->signals[0], 1);
    memcpy(area.bytes, area.bytes + SIZE, SIZE);
    memcpy(area.bytes + MIB / 4, &value.local_offset, 8);
    CHECK(memcmp(area.bytes + TARGET, area.bytes, SIZE) == 0);
    CHECK_EQ(nics_used(4), 0xf);
    rma_rank_finish(self);
    area_free(&area);
}

Test(stripes, keep_the_order_of_a_strict_key)
{
    emulated_run(UNEVEN, 2, order_body, NULL);
}

/* Ranks 0 and 1 send in turn. A put that takes less than a round trip stays on a rank's own NIC. */
static void dealt_body(struct rank *rank)
{
    struct area area;
    struct rma_rank *self = rank_open(rank, &area);
    CHECK_EQ(self->info.megabits, rank->index % 2 ? 800000 : 1200000);
    for (int turn = 0; turn < 2; turn++) {
        rank_barrier(rank);
        for (int large = 0; rank->index == turn && large < 2; large++) {
            writer_post(&self->writer, relaxed(put_of(turn + 2, 0, 0, large ? SIZE : 480000)));
            CHECK_EQ(writer_settle(&self->writer), 0);
            CHECK_EQ(nics_used(5), turn ? (large ? 0x1f : 0x17) : (large ? 0x15 : 0x01));
        }
    }
    rma_rank_finish(self);
    area_free(&area);
}

Test(stripes, are_dealt_among_the_ranks_of_a_node)
{
    emulated_run("400,400,400,400,400", 4, dealt_body, NULL);
}

/* Ranks 0 and 2 make a communicator of their own, while rank 1 keeps the second NIC in use. */
static void busy_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    ncclUniqueId id = id_share(rank);
    if (rank->index % 2 == 0) {
        struct member *member;
        struct network_info info;
        CHECK_OK(join_try(&id, rank->index / 2, 2, &member));
        CHECK_OK(network_open(member, 1 << TRANSPORT_VERBS, &info));
        CHECK_EQ(info.megabits, 200000);
        member_free(member, false);
    }
    rma_rank_finish(self);
}

Test(stripes, leave_the_nics_of_other_ranks_alone)
{
    emulated_run("100,100,100", 4, busy_body, NULL);
}

/* The spare NIC would take seconds. The signal that is held behind it must never land. */
static void broken_body(struct rank *rank)
{
    struct area area;
    struct rma_rank *self = rank_open(rank, &area);
    rank_barrier(rank);
    if (rank->index == 0) {
        writer_post(&self->writer, signal_of(1, 1));
        writer_post(&self->writer, signalling(relaxed(put_of(1, 0, 0, MIB / 2)), 0));
        CHECK_EVENTUALLY(nics_used(2) == 3 && self->writer.page->completed == 1, SOON);
    }
    rank_barrier(rank);
    if (rank->index == 1)
        daemon_lock_out(ferryctl_daemon_pid(), 1);
    else
        CHECK(writer_settle(&self->writer) && self->writer.page->completed == 1);
    rank_barrier(rank);
    CHECK_EQ(self->signals[0], 0);
    rma_rank_close(self, true);
    area_free(&area);
}

Test(stripes, that_are_lost_take_their_signal_with_them)
{
    emulated_run("100,100/0.001@1000000", 2, broken_body, NULL);
}
