/* Puts, gets, signals and flushes through ncclGinPlugin_v13. Rank r's sources hold the data of key r. */
#include "tests/gin/gin.h"

#include <pthread.h>
#include <sched.h>

#include "tests/support/brief.h"
#include "tests/support/machine.h"
#include "tests/support/pattern.h"

TestSuite(table, .timeout = TEST_SECONDS);

enum { BLANK = 1000, GAP = 64 };

static void *put(struct gin_rank *self, int context, const struct area *source, size_t from, size_t size,
                 int peer, const struct area *target, size_t to)
{
    void *request;

    CHECK_NCCL(GIN->iput(self->gin, context, from, source->handle, size, to, target->handle, (uint32_t)peer,
                         &request));
    return request;
}

static void *get(struct gin_rank *self, int context, const struct area *source, size_t from, size_t size,
                 int peer, const struct area *target, size_t to)
{
    void *request;

    CHECK_NCCL(GIN->iget(self->gin, context, from, source->handle, size, to, target->handle, (uint32_t)peer,
                         &request));
    return request;
}

static void *signal_only(struct gin_rank *self, int context, int peer, const struct area *signals,
                         size_t offset, uint64_t value, uint32_t op)
{
    void *request;

    CHECK_NCCL(GIN->iputSignal(self->gin, context, 0, NULL, 0, 0, NULL, (uint32_t)peer, offset,
                               signals->handle, value, op, &request));
    return request;
}

/* Each rank puts a block to every rank, itself included, and gets one from each. No offset is aligned. */
static void exchange(struct gin_rank *self, enum memory_kind from_kind, enum memory_kind to_kind, size_t size)
{
    size_t stride = size + GAP, me = (size_t)self->index, room = (size_t)self->count * stride;
    struct area source = gin_rank_area(self, from_kind, stride, me);
    struct area target = gin_rank_area(self, to_kind, 2 * room, BLANK);
    void *requests[2 * JOB_MAX_RANKS];

    rank_note(self->rank, "exchanging %zu bytes from kind %d to kind %d", size, from_kind, to_kind);
    for (int peer = 0; peer < self->count; peer++) {
        size_t other = (size_t)peer, fetched = room + other * stride + 5;
        requests[peer] =
            put(self, peer % self->contexts, &source, other + 1, size, peer, &target, me * stride + 3);
        area_expect(&target, other * stride + 3, other, me + 1, size);
        requests[self->count + peer] =
            get(self, (peer + 1) % self->contexts, &source, 7 + me, size, peer, &target, fetched);
        area_expect(&target, fetched, other, 7 + me, size);
    }
    for (int index = 2 * self->count; index-- > 0;)
        gin_rank_wait(self, requests[index]);
    area_check_part(&target, room, room);
    gin_rank_retire(self, &target);
    gin_rank_retire(self, &source);
}

static void sizes(struct gin_rank *self)
{
    for (size_t index = 0; index < COUNT(test_sizes); index++) {
        exchange(self, MEMORY_LIBRARY, MEMORY_LIBRARY, test_sizes[index]);
        exchange(self, MEMORY_PLAIN, MEMORY_PLAIN, test_sizes[index]);
    }
}

TEST_PLACED(table, put_and_get_with_one_context, gin_rank_run, 1, sizes)
TEST_PLACED(table, put_and_get_with_two_contexts, gin_rank_run, 2, sizes)

/* The last round gives each rank another kind. */
static void kinds(struct gin_rank *self)
{
    for (int from = 0; from < MEMORY_KINDS; from++)
        for (int to = 0; to < MEMORY_KINDS; to++)
            exchange(self, from, to, 4 * KIB + (size_t)to % 2);
    exchange(self, self->index % MEMORY_KINDS, (self->index + 2) % MEMORY_KINDS, 700 * KIB + 1);
}

TEST_PLACED(table, every_kind_of_memory, gin_rank_run, 2, kinds)

/* More than a queue holds are posted before any is tested. Each has a cell of its own, and a random part. */
static void crowd_of(struct gin_rank *self, enum memory_kind kind, size_t operations)
{
    enum { CELL = 96 };
    size_t me = (size_t)self->index, count = (size_t)self->count;
    struct area source = gin_rank_area(self, kind, 4 * KIB, me);
    struct area target = gin_rank_area(self, kind, count * operations * CELL, BLANK);
    void **requests = calloc(operations, sizeof *requests);

    for (size_t index = 0; index < count * operations; index++) {
        uint64_t bits = pattern_key(7, index);
        size_t author = index / operations, peer = (bits >> 8) % count, size = (bits >> 16) % 65;
        size_t from = (bits >> 24) % (3 * KIB), to = index * CELL + (bits >> 40) % 32;
        bool gets = bits >> 50 & 1;
        if (author == me)
            requests[index % operations] = (gets ? get : put)(self, (int)(bits >> 52) % self->contexts,
                                                              &source, from, size, (int)peer, &target, to);
        if (me == (gets ? author : peer))
            area_expect(&target, to, gets ? peer : author, from, size);
    }
    for (size_t index = 0; index < operations; index++)
        gin_rank_wait(self, requests[index]);
    free(requests);
    gin_rank_retire(self, &target);
    gin_rank_retire(self, &source);
}

static void crowd(struct gin_rank *self)
{
    crowd_of(self, MEMORY_MEMFD, 3000);
    crowd_of(self, MEMORY_PLAIN, 300);
}

TEST_PLACED(table, many_in_flight_on_one_context, gin_rank_run, 1, crowd)
TEST_PLACED(table, many_in_flight_on_two_contexts, gin_rank_run, 2, crowd)

/* Only the flush is waited for. */
static void flush_after_gets(struct gin_rank *self)
{
    enum memory_kind kind = self->index == 2 ? MEMORY_PLAIN : MEMORY_LIBRARY;
    struct area source = gin_rank_area(self, kind, MIB, (uint64_t)self->index);
    struct area target = gin_rank_area(self, kind, 2 * MIB, BLANK);
    int context = self->contexts - 1;

    for (int peer = 0; peer < self->count; peer++) {
        void *requests[COUNT(test_sizes)], *flush;
        size_t to = 1;
        for (size_t index = 0; index < COUNT(test_sizes); to += test_sizes[index++] + GAP) {
            requests[index] = get(self, context, &source, 0, test_sizes[index], peer, &target, to);
            area_expect(&target, to, (uint64_t)peer, 0, test_sizes[index]);
        }
        CHECK_NCCL(GIN->iflush(self->gin, context, target.handle, (uint32_t)peer, &flush));
        gin_rank_wait(self, flush);
        area_check(&target);
        for (size_t index = 0; index < COUNT(test_sizes); index++) {
            int done = 0;
            CHECK_NCCL(GIN->test(self->group, requests[index], &done));
            CHECK(done);
        }
    }
    gin_rank_retire(self, &target);
    gin_rank_retire(self, &source);
}

TEST_PLACED(table, flush_with_one_context, gin_rank_run, 1, flush_after_gets)
TEST_PLACED(table, flush_with_two_contexts, gin_rank_run, 2, flush_after_gets)

/* The sum wraps, and the words next to each signal hold other data. */
static void operators(struct gin_rank *self)
{
    const uint64_t large = 0xfedcba9876543210;

    for (int kind = 0; kind < MEMORY_KINDS; kind++) {
        struct area signals = gin_rank_area(self, kind, KIB, BLANK);
        const size_t offsets[] = {0, 24, KIB / 2, KIB - 8};
        for (int peer = 0; peer < self->count; peer++) {
            for (size_t index = 0; index < COUNT(offsets); index++) {
                int context = (int)index % self->contexts;
                gin_rank_wait(self, signal_only(self, context, peer, &signals, offsets[index], 77,
                                                NCCL_GIN_SIGNAL_OP_INC));
                gin_rank_wait(self, signal_only(self, context, peer, &signals, offsets[index], large * index,
                                                NCCL_GIN_SIGNAL_OP_ADD));
                area_expect_add(&signals, offsets[index], 1 + large * index);
            }
        }
        gin_rank_retire(self, &signals);
    }
}

TEST_PLACED(table, inc_and_add, gin_rank_run, 2, operators)

/* A plain put, and then one with a signal. The receiver reads both the moment that it sees the signal. */
static void signal_after(struct gin_rank *self, enum memory_kind data_kind, enum memory_kind signal_kind,
                         size_t size)
{
    enum { WORD = 40 };
    size_t stride = size + GAP;
    struct area source = gin_rank_area(self, data_kind, stride, (uint64_t)self->index);
    struct area target = gin_rank_area(self, data_kind, 2 * stride, BLANK);
    struct area signals = gin_rank_area(self, signal_kind, 128, BLANK);

    area_set_word(&signals, WORD, 0);
    for (int step = 0; step < self->count; step++) {
        int peer = (self->index + step) % self->count, context = step % self->contexts;
        uint64_t author = (uint64_t)(self->index + self->count - step) % (uint64_t)self->count;
        void *request;
        rank_note(self->rank, "signalling rank %d after %zu bytes", peer, size);
        area_expect(&target, 8, author, 1, size);
        area_expect(&target, stride + 8, author, 2, size / 8);
        area_expect_add(&signals, WORD, 1);
        rank_barrier(self->rank);
        put(self, context, &source, 1, size, peer, &target, 8);
        CHECK_NCCL(GIN->iputSignal(self->gin, context, 2, source.handle, size / 8, stride + 8, target.handle,
                                   (uint32_t)peer, WORD, signals.handle, 0, NCCL_GIN_SIGNAL_OP_INC,
                                   &request));
        while (area_word(&signals, WORD) == (uint64_t)step)
            sched_yield();
        area_check_part(&target, size, GAP + size / 8 + 8);
        area_check(&target);
        gin_rank_wait(self, request);
    }
    gin_rank_retire(self, &signals);
    gin_rank_retire(self, &target);
    gin_rank_retire(self, &source);
}

static void signal_order(struct gin_rank *self)
{
    for (size_t index = 0; index < COUNT(test_sizes); index++) {
        signal_after(self, MEMORY_LIBRARY, MEMORY_LIBRARY, test_sizes[index]);
        signal_after(self, MEMORY_PLAIN, MEMORY_MEMFD, test_sizes[index]);
    }
    signal_after(self, MEMORY_MEMFD, MEMORY_PLAIN, MIB);
}

TEST_PLACED(table, signal_lands_last_with_one_context, gin_rank_run, 1, signal_order)
TEST_PLACED(table, signal_lands_last_with_two_contexts, gin_rank_run, 2, signal_order)

/* Every rank adds to one word of rank 0, from wherever it is. */
static void count_in(struct gin_rank *self, enum memory_kind kind, int signal_count)
{
    enum { IN_FLIGHT = 16, WORD = 16 };
    struct area signals = gin_rank_area(self, kind, 64, BLANK);
    void *requests[IN_FLIGHT];

    for (int index = 0; index < signal_count + IN_FLIGHT; index++) {
        if (index >= IN_FLIGHT)
            gin_rank_wait(self, requests[index % IN_FLIGHT]);
        if (index < signal_count)
            requests[index % IN_FLIGHT] =
                signal_only(self, index % self->contexts, 0, &signals, WORD, 0, NCCL_GIN_SIGNAL_OP_INC);
    }
    if (self->index == 0)
        area_expect_add(&signals, WORD, (uint64_t)self->count * (uint64_t)signal_count);
    gin_rank_retire(self, &signals);
}

static void counting(struct gin_rank *self)
{
    count_in(self, MEMORY_MEMFD, rounds_of(10000));
    count_in(self, MEMORY_PLAIN, rounds_of(10000));
}

TEST_PLACED(table, ten_thousand_signals_on_one_context, gin_rank_run, 1, counting)
TEST_PLACED(table, ten_thousand_signals_on_two_contexts, gin_rank_run, 2, counting)

/* Rank 0's put is checked by its receiver, which hears of its completion in another way. */
static void landed(struct gin_rank *self)
{
    struct area source = gin_rank_area(self, MEMORY_LIBRARY, MIB, (uint64_t)self->index);
    struct area target = gin_rank_area(self, self->index == 1 ? MEMORY_LIBRARY : MEMORY_PLAIN, MIB, BLANK);

    for (int peer = 1; peer < self->count && self->index == 0; peer++) {
        gin_rank_wait(self, put(self, 0, &source, 0, MIB, peer, &target, 0));
        job_post(self->rank->job, peer);
    }
    if (self->index > 0) {
        area_expect(&target, 0, 0, 0, MIB);
        job_await(self->rank->job, self->index, 1);
        area_check_part(&target, MIB - 8, 8);
    }
    gin_rank_retire(self, &target);
    gin_rank_retire(self, &source);
}

TEST_PLACED(table, a_completed_put_has_landed, gin_rank_run, 1, landed)

/* With no descriptor it is regMrSym. Groups and contexts come and go beside others. */
static void lifetimes(struct gin_rank *self)
{
    for (int round = 0; round < 3; round++) {
        struct gin_rank second = gin_rank_open(self->rank, 64);
        struct area area = area_new(MEMORY_LIBRARY, KIB, BLANK);
        CHECK_NCCL(GIN->regMrSymDmaBuf(second.group, area.base, KIB, NCCL_PTR_CUDA, 0, -1,
                                       NCCL_NET_MR_FLAG_FORCE_SO, &area.handle, NULL));
        gin_rank_wait(&second, signal_only(&second, 63, (self->index + 1) % self->count, &area, 8, 5,
                                           NCCL_GIN_SIGNAL_OP_ADD));
        area_expect_add(&area, 8, 5);
        exchange(self, MEMORY_LIBRARY, MEMORY_PLAIN, 4 * KIB);
        area_check(&area);
        gin_rank_close(&second);
        area_free(&area);
    }
}

TEST_PLACED(table, groups_come_and_go, gin_rank_run, 1, lifetimes)

enum { SHARED_SIGNALS = 900 };

struct sharing {
    struct gin_rank *self;
    const struct area *signals;
};

static void *signals_send(void *argument)
{
    const struct sharing *sharing = argument;

    for (int index = 0; index < SHARED_SIGNALS; index++) {
        void *request = signal_only(sharing->self, 0, index % sharing->self->count, sharing->signals, 0, 0,
                                    NCCL_GIN_SIGNAL_OP_INC);
        if (index == SHARED_SIGNALS - 1)
            gin_rank_wait(sharing->self, request);
    }
    return NULL;
}

static void threads(struct gin_rank *self)
{
    struct area signals = gin_rank_area(self, MEMORY_MEMFD, 8, BLANK);
    struct sharing sharing = {self, &signals};
    pthread_t senders[3];

    for (size_t index = 0; index < COUNT(senders); index++)
        CHECK(pthread_create(&senders[index], NULL, signals_send, &sharing) == 0);
    for (size_t index = 0; index < COUNT(senders); index++)
        CHECK(pthread_join(senders[index], NULL) == 0);
    area_expect_add(&signals, 0, COUNT(senders) * SHARED_SIGNALS);
    gin_rank_retire(self, &signals);
}

TEST_PLACED(table, threads_share_a_context, gin_rank_run, 1, threads)
