/* Keys, ranks and daemons that go while WQEs name them. */
#include "tests/rma/rma_rank.h"

#include <errno.h>

TestSuite(lifecycle, .timeout = TEST_SECONDS);

enum { BIG = 16 * MIB, EVENT_GONE = 0 };

/* memfd_marked() gives its files one name, which the daemon's other mappings lack. */
static int areas_mapped(pid_t daemon)
{
    char path[64];
    int count = 0;
    snprintf(path, sizeof path, "/proc/%d/maps", daemon);
    char *maps = file_read(path);
    for (const char *at = maps; (at = strstr(at, "/memfd:")); at++)
        count += strncmp(at, "/memfd:ferry-", 13) != 0;
    free(maps);
    return count;
}

static void keys_body(struct rank *rank)
{
    enum { KEYS = 1000 };
    struct rma_rank *self = rma_rank_open(rank);
    pid_t daemon = ferryctl_daemon_pid();
    struct area area;
    area_make(&area, MEMORY_HOST, 65536, 1);
    rank_barrier(rank);
    int before = areas_mapped(daemon);
    rank_barrier(rank);
    for (uint32_t i = 0; i < KEYS; i++) {
        struct net_key_params params = area_params(&area, KEY_DATA + i, 8ul * i, 8);
        CHECK_OK(net_key_add(self->member, &params));
    }
    rank_barrier(rank);
    CHECK_EQ(area.exports, 1);
    CHECK_EQ(areas_mapped(daemon) - before, job_spans_nodes(rank->job) ? 1 : 2);
    struct wqe value = {.op = WQE_PUT_VALUE, .peer = !rank->index, .size = 8};
    for (value.local_offset = 0; value.local_offset < KEYS; value.local_offset++) {
        value.remote_key = KEY_DATA + (uint32_t)value.local_offset;
        writer_post(&self->writer, value);
    }
    CHECK_EQ(writer_settle(&self->writer), 0);
    rank_barrier(rank);
    for (uint32_t i = 0; i < KEYS; i++) {
        CHECK_EQ(((uint64_t *)area.bytes)[i], i);
        net_key_remove(self->member, KEY_DATA + i);
    }
    CHECK_EVENTUALLY(areas_mapped(daemon) == before, SOON);
    rank_barrier(rank);
    writer_post(&self->writer, value);
    CHECK_EQ(writer_settle(&self->writer), ENOENT);
    rank_barrier(rank);
    rma_rank_close(self, false);
    area_free(&area);
}

TEST_EVERYWHERE(lifecycle, keys_share_a_mapping_until_the_last_goes, 2, keys_body)

/* Both sides remove their keys once the first bytes of a long put have landed. */
static void retire_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    area_make(&area, MEMORY_HOST, BIG, 1);
    area_add(self, &area, KEY_DATA);
    if (rank->index == 0)
        bytes_fill(area.bytes, BIG, 3);
    rank_barrier(rank);
    if (rank->index == 0)
        writer_post(&self->writer, signalling(put_of(1, 0, 0, BIG), 0));
    while (!job_posted(rank->job, EVENT_GONE) && rank->index == 1)
        if (((volatile uint64_t *)area.bytes)[0] != 0x0101010101010101ull * POISON)
            job_post(rank->job, EVENT_GONE);
    job_await(rank->job, EVENT_GONE, 1);
    net_key_remove(self->member, KEY_DATA);
    if (rank->index == 1) {
        word_await(&self->signals[0], 1);
        bytes_check(area.bytes, BIG, 3);
    }
    rma_rank_finish(self);
    area_free(&area);
}

TEST_EVERYWHERE(lifecycle, a_key_outlasts_what_is_in_flight, 2, retire_body)

static void last_put_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    area_make(&area, MEMORY_HOST, BIG, 1);
    area_add(self, &area, KEY_DATA);
    if (rank->index == 0)
        bytes_fill(area.bytes, BIG, 4);
    rank_barrier(rank);
    if (rank->index == 0) {
        writer_write(&self->writer, signalling(put_of(1, 0, 0, BIG), 0));
        rma_rank_close(self, false);
        job_post(rank->job, EVENT_GONE);
    } else {
        job_await(rank->job, EVENT_GONE, 1);
        CHECK_EQ(self->signals[0], 1);
        bytes_check(area.bytes, BIG, 4);
        writer_post(&self->writer, signalling(put_of(0, 0, 0, 8), 0));
        CHECK_EQ(writer_settle(&self->writer), 0);
        CHECK_EQ(rma_rank_error(self), 0);
        writer_post(&self->writer, get_of(0, 0, 0, 8));
        CHECK_EQ(writer_settle(&self->writer), ESRCH);
        CHECK_EQ(rma_rank_error(self), FAILURE_WORD(FAILURE_PEER_LEFT, 0));
        rma_rank_close(self, false);
    }
    area_free(&area);
}

TEST_EVERYWHERE(lifecycle, a_rank_that_leaves_delivers_its_last_put, 2, last_put_body)

static void arena_body(struct rank *rank)
{
    struct rma_rank self = {.rank = rank, .member = join_all(rank)};
    if (rank->index == 1) {
        job_await(rank->job, 0, 1);
        clock_sleep(0.05);
    }
    CHECK_OK(network_open(self.member, 1 << rma_rank_transport(), &self.info));
    writer_open(&self.writer, self.member, false);
    writer_post(&self.writer, signal_of(!rank->index, 0));
    job_post(rank->job, 0);
    area_make(&self.arena, MEMORY_HOST, 65536, 1);
    self.signals = memset(self.arena.bytes, 0, 8);
    area_add(&self, &self.arena, KEY_ARENA);
    word_await(self.signals, 1);
    CHECK_EQ(writer_settle(&self.writer), 0);
    member_free(self.member, false);
    area_free(&self.arena);
}

TEST_EVERYWHERE(lifecycle, a_signal_waits_for_a_late_arena, 2, arena_body)

struct loss {
    enum failure_cause cause;
    enum memory_kind kind;
};

/* Rank 0 puts without end, until the last rank goes in the way that the argument says. */
static void loss_body(struct rank *rank)
{
    const struct loss *loss = rank->argument;
    enum failure_cause cause = loss->cause;
    int victim = rank->count - 1;
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    area_make(&area, loss->kind, 4ul * MIB, 1);
    area_add(self, &area, KEY_DATA);
    if (rank->index == 0)
        bytes_fill(area.bytes, area.size, 5);
    rank_barrier(rank);
    if (rank->index == victim) {
        word_await(&self->signals[0], 2);
        if (cause == FAILURE_PEER_DIED)
            job_kill(rank->job, victim);
        rma_rank_close(self, true);
        memset(area.bytes, POISON, area.size);
        job_await(rank->job, EVENT_GONE, 1);
        poison_check(area.bytes, area.size);
    } else if (rank->index == 0) {
        do {
            for (int i = 0; i < 8; i++)
                writer_post(&self->writer, signalling(put_of(victim, 0, 0, area.size), 0));
        } while (!writer_settle(&self->writer));
        CHECK_EQ(self->writer.page->error_cause, FAILURE_WORD(cause, victim));
        CHECK_FAILS(queue_report(self->writer.queue), ncclRemoteError,
                    cause == FAILURE_PEER_DIED ? "died" : "aborted");
        CHECK(rma_rank_error(self));
        job_post(rank->job, EVENT_GONE);
    }
    job_await(rank->job, EVENT_GONE, 1);
    if (rank->index != victim)
        rma_rank_close(self, false);
    area_free(&area);
}

Test(lifecycle, nothing_is_written_after_an_abort)
{
    struct loss loss = {FAILURE_PEER_ABORTED, MEMORY_HOST};
    run_local(2, loss_body, &loss);
    run_tcp(2, loss_body, &loss);
    run_striped(4, loss_body, &loss);
}

Test(lifecycle, nor_through_the_bounce_buffers)
{
    struct loss loss = {FAILURE_PEER_ABORTED, MEMORY_BOUNCED};
    run_local(2, loss_body, &loss);
    run_tcp(2, loss_body, &loss);
}

Test(lifecycle, a_put_to_a_dead_rank_fails)
{
    struct loss loss = {FAILURE_PEER_DIED, MEMORY_HOST};
    run_local(2, loss_body, &loss);
    run_tcp(4, loss_body, &loss);
    run_striped(2, loss_body, &loss);
}

static void restart_local_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    area_make(&area, rank->index ? MEMORY_BOUNCED : MEMORY_HOST, 65536, 2);
    area_add(self, &area, KEY_DATA);
    for (unsigned round = 1; round <= 3; round++) {
        bytes_fill(area.bytes, 65536, round + 10 * (unsigned)rank->index);
        rank_barrier(rank);
        if (round > 1 && rank->index == 0)
            daemon_end(ferryctl_daemon_pid(), SIGKILL);
        rank_barrier(rank);
        writer_post(&self->writer, signalling(put_of(!rank->index, 0, 65536, 65536), 0));
        CHECK_EQ(writer_settle(&self->writer), 0);
        rank_barrier(rank);
        CHECK_EQ(self->signals[0], round);
        bytes_check(area.bytes + 65536, 65536, round + 10 * !rank->index);
    }
    rma_rank_finish(self);
    area_free(&area);
}

Test(lifecycle, queues_within_a_node_outlive_the_daemon)
{
    run_local(2, restart_local_body, NULL);
}

/* The new daemon hears of rank 1 only from rank 0, and finds out by itself about rank 2. */
static void restart_alone_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    rank_barrier(rank);
    if (rank->index == 1)
        rma_rank_close(self, false);
    if (rank->index == 2)
        job_await(rank->job, EVENT_GONE, 1);
    if (rank->index != 0)
        return;
    departure_await(self->member, 1);
    job_stop(rank->job, 2);
    daemon_end(ferryctl_daemon_pid(), SIGKILL);
    writer_post(&self->writer, signal_of(1, 0));
    CHECK_EQ(writer_settle(&self->writer), 0);
    job_kill(rank->job, 2);
    writer_post(&self->writer, (struct wqe){.op = WQE_PUT, .peer = 2, .signal_key = KEY_DATA});
    CHECK_EQ(writer_settle(&self->writer), ESRCH);
    CHECK_EQ(rma_rank_error(self), FAILURE_WORD(FAILURE_PEER_DIED, 2));
    rma_rank_close(self, false);
}

Test(lifecycle, a_new_daemon_knows_who_is_gone)
{
    run_local(3, restart_alone_body, NULL);
}

/* Rank 0 has nothing in flight when rank 1's daemon is gone for good, and must still be told. */
static void restart_across_body(struct rank *rank)
{
    setting_put("FERRY_PEER_TIMEOUT", "2");
    struct rma_rank *self = rma_rank_open(rank);
    writer_post(&self->writer, signal_of(!rank->index, 0));
    CHECK_EQ(writer_settle(&self->writer), 0);
    rank_barrier(rank);
    if (rank->index == 1)
        daemon_lock_out(ferryctl_daemon_pid(), 1);
    CHECK_EVENTUALLY(rma_rank_error(self), SOON);
    CHECK_EQ(FAILURE_RANK(rma_rank_error(self)), 1);
    writer_post(&self->writer, get_of(!rank->index, 0, 0, 8));
    CHECK(writer_settle(&self->writer));
    CHECK_FAILS(queue_report(self->writer.queue), ncclRemoteError, "rank 1 (");
    rank_barrier(rank);
    CHECK_EQ(self->signals[0], 1);
    rma_rank_close(self, true);
}

TEST_ACROSS(lifecycle, a_lost_daemon_fails_both_ends, 2, restart_across_body)

static void churn_round(struct rank *rank, bool aborted)
{
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    area_make(&area, rank->index % 2 ? MEMORY_BOUNCED : MEMORY_HOST, MIB, 1);
    area_add(self, &area, KEY_DATA);
    rank_barrier(rank);
    for (int peer = 0; peer < rank->count; peer++)
        writer_post(&self->writer,
                    signalling(put_of(peer, 0, (1 + (uint64_t)rank->index) * MIB / 8, MIB / 8), 0));
    rma_rank_close(self, aborted);
    area_free(&area);
    rank_barrier(rank);
}

static void churn_body(struct rank *rank)
{
    churn_round(rank, false);
    pid_t daemon = ferryctl_daemon_pid();
    CHECK_EVENTUALLY(areas_mapped(daemon) == 0, SOON);
    /* Threads that a daemon has not needed yet each bring a descriptor or two. */
    int descriptors = process_usage(daemon).descriptors + 8;
    rank_barrier(rank);
    for (int round = 0; round < 12; round++)
        churn_round(rank, round % 2 && rank->index % 2 == round / 2 % 2);
    CHECK_EVENTUALLY(areas_mapped(daemon) == 0 && process_usage(daemon).descriptors <= descriptors, SOON);
    rank_barrier(rank);
}

TEST_EVERYWHERE(lifecycle, closing_at_any_moment_leaves_nothing, 4, churn_body)

static void listing_check(const json_t *queue, bool across)
{
    CHECK_EQ(json_member_integer(queue, "completed"), 2);
    CHECK_EQ(json_member_integer(queue, "in_flight"), 0);
    CHECK_EQ(json_member_integer(queue, "put_bytes"), across ? 1000 : 0);
    CHECK_EQ(json_member_integer(queue, "get_bytes"), across ? 24 : 0);
    CHECK_EQ(json_member_integer(queue, "local_bytes"), across ? 0 : 1024);
    CHECK_EQ(json_member_integer(queue, "signals"), 1);
    CHECK_CONTAINS(json_member_string(queue, "transport"), across ? "tcp" : "local");

    json_t *nics = ferryctl_json("nics"), *nic, *loopback = NULL;
    size_t index;
    json_array_foreach(nics, index, nic) if (strcmp(json_member_string(nic, "name"), "lo") == 0) loopback =
        nic;
    CHECK_EQ(json_member_integer(loopback, "put_bytes"), across ? 1000 : 0);
    CHECK_CONTAINS(json_member_string(loopback, "provider"), "tcp");
    json_decref(nics);
}

static void listing_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    char pid[16];
    area_make(&area, MEMORY_HOST, 65536, 1);
    area_add(self, &area, KEY_DATA);
    rank_barrier(rank);
    writer_post(&self->writer, signalling(put_of(!rank->index, 0, 4096, 1000), 0));
    writer_post(&self->writer, get_of(!rank->index, 0, 8192, 24));
    CHECK_EQ(writer_settle(&self->writer), 0);
    snprintf(pid, sizeof pid, "%d", getpid());
    json_t *queues = ferryctl_json("queues", "--pid", pid);
    CHECK_EQ(json_array_size(queues), 1);
    CHECK_EQ(json_member_integer(json_array_get(queues, 0), "rank"), rank->index);
    listing_check(json_array_get(queues, 0), job_spans_nodes(rank->job));
    json_decref(queues);
    rma_rank_finish(self);
    area_free(&area);
}

TEST_EVERYWHERE(lifecycle, ferryctl_counts_the_traffic, 2, listing_body)
