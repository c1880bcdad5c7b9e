/* Daemons that are killed under queues with work in flight. */
#include "ipc/buffered_sends.h"
#include "ipc/ledger.h"
#include "ipc/status_detail.h"
#include "libclient/rpc/network_state.h"
#include "tests/rma/storm.h"
#include "tests/support/brief.h"

#include <errno.h>
#include <stdatomic.h>

TestSuite(restart, .timeout = TEST_SECONDS);

static const char unknown[] = "it is not known whether a signal had landed";

static void signal_check(struct rma_rank *self, uint64_t round)
{
    writer_post(&self->writer, signal_of(!self->rank->index, 0));
    CHECK_EQ(writer_settle(&self->writer), 0);
    rank_barrier(self->rank);
    CHECK_EQ(self->signals[0], round);
    rank_barrier(self->rank);
}

static void once_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    stderr_capture();
    signal_check(self, 1);
    if (rank->index == 1)
        daemon_end(ferryctl_daemon_pid(), SIGKILL);
    signal_check(self, 2);
    CHECK_EVENTUALLY(stderr_count("had its daemon restarted. The job goes on"), SOON);
    clock_sleep(0.2);
    CHECK_EQ(stderr_count("WARN"), 1);
    rma_rank_finish(self);
}

TEST_ACROSS(restart, gives_one_warning_and_no_error, 2, once_body)

enum { SIZE = 4096, VALUE_WORD = 1, SET_WORD = 2, FLUSH_WORD = 4 };

/* Four WQEs that must not be repeated, and a put after the last signal, which may be. */
static void five_post(struct rma_rank *self)
{
    struct wqe set = signalling(put_of(1, 0, 0, SIZE), SET_WORD), value = put_of(1, 7, VALUE_WORD * 8ul, 8);
    set.flags = WQE_SET_SIGNAL;
    value.op = WQE_PUT_VALUE;
    value.remote_key = KEY_ARENA;
    writer_post(&self->writer, put_of(1, 0, SIZE, SIZE));
    writer_post(&self->writer, set);
    writer_post(&self->writer, signal_of(1, 0));
    writer_post(&self->writer, value);
    writer_post(&self->writer, put_of(1, 0, 2ul * SIZE, SIZE));
    CHECK_EQ(writer_settle(&self->writer), 0);
}

/* As if the daemon had been killed before it heard that any WQE had landed. */
static void daemon_kill_early(struct rma_rank *self)
{
    pid_t daemon = ferryctl_daemon_pid();
    daemon_stop(daemon);
    self->writer.page->completed = 0;
    daemon_end(daemon, SIGKILL);
}

static void data_prepare(struct rma_rank *self, struct rank *rank, struct area *area)
{
    area_make(area, MEMORY_HOST, 65536, 1);
    area_add(self, area, KEY_DATA);
    bytes_fill(area->bytes, SIZE, 1);
    stderr_capture();
    rank_barrier(rank);
}

static void unheard_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    bool is_cut_short = rank->argument;
    struct area area;
    data_prepare(self, rank, &area);
    if (rank->index == 0)
        five_post(self);
    rank_barrier(rank);
    if (rank->index == 1) {
        memset(area.bytes, POISON, area.size);
        self->signals[SET_WORD] = self->signals[VALUE_WORD] = 0;
        self->member->network->ledger[ledger_offset(2, 0, 0) / 8] -= is_cut_short;
    }
    rank_barrier(rank);
    if (rank->index == 0) {
        daemon_kill_early(self);
        CHECK_EQ(writer_settle(&self->writer), is_cut_short ? ECONNRESET : 0);
        if (is_cut_short)
            CHECK_FAILS(queue_report(self->writer.queue), ncclRemoteError, unknown);
    }
    rank_barrier(rank);
    if (rank->index == 1) {
        poison_check(area.bytes, 2ul * SIZE);
        CHECK(self->signals[0] == 1 && !self->signals[SET_WORD] && !self->signals[VALUE_WORD]);
        if (!is_cut_short)
            bytes_check(area.bytes + 2ul * SIZE, SIZE, 1);
    }
    CHECK_EVENTUALLY(!rma_rank_error(self) == !is_cut_short, SOON);
    rank_barrier(rank);
    rma_rank_close(self, is_cut_short);
    area_free(&area);
}

Test(restart, repeats_only_what_follows_the_last_signal_tcp)
{
    run_tcp(2, unheard_body, NULL);
}

Test(restart, repeats_only_what_follows_the_last_signal_local)
{
    run_local(2, unheard_body, NULL);
}

Test(restart, within_a_value_or_an_add_fails_with_the_cause)
{
    run_tcp(2, unheard_body, "cut short");
}

/* A set_signal leaves the ledger alone, so no moment leaves it in doubt. The second is taken not to land. */
static void sets_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    struct set_signal *signals = (struct set_signal *)self->signals;
    struct area area;
    data_prepare(self, rank, &area);
    for (int i = 0; i < 2 && rank->index == 0; i++) {
        struct wqe set = signalling(put_of(1, 0, (uint64_t)i * SIZE, SIZE), 2 * i);
        set.flags = WQE_SET_SIGNAL;
        writer_post(&self->writer, set);
    }
    CHECK_EQ(writer_settle(&self->writer), 0);
    rank_barrier(rank);
    if (rank->index == 1) {
        CHECK_EQ(self->member->network->ledger[ledger_offset(2, 0, 0) / 8], 0);
        memset(area.bytes, POISON, area.size);
        signals[0].value = 0;
        signals[1] = (struct set_signal){0};
    }
    rank_barrier(rank);
    if (rank->index == 0)
        daemon_kill_early(self);
    CHECK_EQ(writer_settle(&self->writer), 0);
    rank_barrier(rank);
    if (rank->index == 1) {
        CHECK(signals[0].value == 0 && signals[1].value == 1);
        poison_check(area.bytes, SIZE);
        bytes_check(area.bytes + SIZE, SIZE, 1);
    }
    rma_rank_finish(self);
    area_free(&area);
}

TEST_EVERYWHERE(restart, always_knows_whether_a_signal_was_set, 2, sets_body)

/* The first extent has since gone to another receiver, and then to this one again. */
static void acks_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    struct area area;
    area_make(&area, MEMORY_HOST, sizeof(struct buffered_sends), 1);
    struct buffered_extent *extents = memset(area.bytes, 0, BUFFERED_PAGES * sizeof *extents);
    area_add(self, &area, KEY_BUFFERED);
    stderr_capture();
    rank_barrier(rank);
    for (uint64_t i = 0; i < 2 && rank->index == 0; i++)
        writer_post(&self->writer, (struct wqe){.op = WQE_PUT,
                                                .flags = WQE_SET_SIGNAL,
                                                .peer = 1,
                                                .signal_key = KEY_BUFFERED,
                                                .signal_offset = (uint64_t)((char *)&extents[i].acknowledged -
                                                                            (char *)extents),
                                                .signal_add = BUFFERED_RECEIVER(0, i + 1)});
    CHECK_EQ(writer_settle(&self->writer), 0);
    rank_barrier(rank);
    if (rank->index == 1) {
        extents[0] = (struct buffered_extent){.receiver = BUFFERED_RECEIVER(0, 3)};
        extents[1] = (struct buffered_extent){.receiver = BUFFERED_RECEIVER(0, 2)};
    }
    rank_barrier(rank);
    if (rank->index == 0)
        daemon_kill_early(self);
    CHECK_EQ(writer_settle(&self->writer), 0);
    rank_barrier(rank);
    CHECK(!extents[0].acknowledged && extents[1].acknowledged == extents[1].receiver);
    rma_rank_finish(self);
    area_free(&area);
}

Test(restart, repeats_only_an_acknowledgement_that_is_awaited)
{
    run_tcp(2, acks_body, NULL);
}

static void flush_body(struct rank *rank)
{
    struct rma_rank *self = rma_rank_open(rank);
    struct wqe flush = signal_of(0, FLUSH_WORD);
    flush.op = WQE_FLUSH;
    writer_post(&self->writer, signal_of(0, 0));
    writer_post(&self->writer, flush);
    CHECK_EQ(writer_settle(&self->writer), 0);
    daemon_kill_early(self);
    writer_post(&self->writer, flush);
    CHECK_EQ(writer_settle(&self->writer), 0);
    CHECK(self->signals[0] == 1 && self->signals[FLUSH_WORD] == 2);
    rma_rank_finish(self);
}

Test(restart, repeats_no_flush)
{
    run_local(1, flush_body, NULL);
}

static struct wqe in_arenas(struct wqe wqe)
{
    wqe.local_key = wqe.remote_key = KEY_ARENA;
    return wqe;
}

enum { OLD = 5, NEW = 6 };

/* The first copies word 1 to word 2 of a rank, and the second overwrites its source with word 3. */
struct overwrite {
    bool first_gets, second_gets;
    int peer;
};

static struct wqe word_move(int peer, bool gets, uint64_t from, uint64_t to)
{
    return in_arenas((gets ? get_of : put_of)(peer, 8 * from, 8 * to, 8));
}

/* The first has landed, but cannot complete before the put to rank 2, whose daemon is stopped. */
static void overwritten_body(struct rank *rank)
{
    const struct overwrite *pair = rank->argument;
    struct rma_rank *self = rma_rank_open(rank);
    pid_t daemon = ferryctl_daemon_pid();
    int source = pair->first_gets ? pair->peer : 0, destination = pair->first_gets ? 0 : pair->peer;
    self->signals[1] = OLD;
    self->signals[3] = NEW;
    stderr_capture();
    if (rank->index == 0)
        writer_post(&self->writer, word_move(2, false, 1, 2));
    CHECK_EQ(writer_settle(&self->writer), 0);
    rank_barrier(rank);
    if (rank->index == 2)
        daemon_stop(daemon);
    rank_barrier(rank);
    if (rank->index == 0) {
        writer_post(&self->writer, word_move(2, false, 3, 2));
        writer_post(&self->writer, word_move(pair->peer, pair->first_gets, 1, 2));
        writer_post(&self->writer, word_move(pair->peer, pair->second_gets, 3, 1));
    }
    if (rank->index == destination)
        word_await(&self->signals[2], OLD);
    rank_barrier(rank);
    if (rank->index == 0) {
        clock_sleep(0.1);
        daemon_end(daemon, SIGKILL);
    }
    rank_barrier(rank);
    CHECK(rank->index != 2 || !kill(daemon, SIGCONT));
    CHECK_EQ(writer_settle(&self->writer), 0);
    rank_barrier(rank);
    CHECK(rank->index != destination || self->signals[2] == OLD);
    CHECK(rank->index != source || self->signals[1] == NEW);
    rma_rank_finish(self);
}

Test(restart, lets_no_get_see_a_later_put)
{
    job_run_on(3, 3, overwritten_body, &(struct overwrite){.first_gets = true, .peer = 1});
}

Test(restart, lets_no_put_see_a_later_get)
{
    job_run_on(3, 3, overwritten_body, &(struct overwrite){.second_gets = true, .peer = 1});
}

Test(restart, lets_no_put_to_the_own_rank_see_a_later_one)
{
    job_run_on(3, 3, overwritten_body, &(struct overwrite){0});
}

/* A kill that comes within an add, which is rare, ends the job with that cause. */
static bool job_has_failed(struct rma_rank *self)
{
    atomic_bool *is_explained = job_shared(self->rank->job), *has_failed = is_explained + 1;
    if (strstr(status_detail(member_status(self->member)), unknown))
        *is_explained = true;
    if (rma_rank_error(self))
        *has_failed = true;
    rank_barrier(self->rank);
    CHECKF(*is_explained || !*has_failed, "the error word is %#lx", rma_rank_error(self));
    return *has_failed;
}

/* In each round some daemons are killed, and in every fourth all. */
static void storm_body(struct rank *rank)
{
    struct storm storm = storm_open(rank);
    stderr_capture();
    for (int round = 1; round <= rounds_of(12); round++) {
        bool kills = round % 4 == rank->index + 1 || (round % 4 == 0 && job_spans_nodes(rank->job));
        pid_t daemon = kills ? ferryctl_daemon_pid() : 0;
        storm_post(&storm);
        if (kills)
            daemon_end(daemon, SIGKILL);
        storm_await(&storm);
        if (job_has_failed(storm.self))
            break;
        storm_check(&storm);
        ferryctl_daemon_await();
        rank_barrier(rank);
    }
    rma_rank_close(storm.self, rma_rank_error(storm.self));
    storm_free(&storm);
}

TEST_EVERYWHERE(restart, again_and_again_loses_no_put_and_repeats_nothing, 3, storm_body)
