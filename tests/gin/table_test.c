/* Puts, gets, signals and flushes through ncclGinPlugin_v13. Rank r's sources hold the data of key r. */
#include "tests/gin/gin.h"

#include <pthread.h>
#include <sched.h>

#include "tests/support/brief.h"
#include "tests/support/machine.h"
#include "tests/support/pattern.h"

TestSuite(table, .timeout = TEST_SECONDS);

enum { BLANK = 1000, GAP = 64 };

static void *put(struct party *party, int context, const struct area *source, size_t from, size_t size,
                 int peer, const struct area *target, size_t to)
{
    void *request;

    CHECK_NCCL(GIN->iput(party->gin, context, from, source->handle, size, to, target->handle, (uint32_t)peer,
                         &request));
    return request;
}

static void *get(struct party *party, int context, const struct area *source, size_t from, size_t size,
                 int peer, const struct area *target, size_t to)
{
    void *request;

    CHECK_NCCL(GIN->iget(party->gin, context, from, source->handle, size, to, target->handle, (uint32_t)peer,
                         &request));
    return request;
}

static void *signal_only(struct party *party, int context, int peer, const struct area *signals,
                         size_t offset, uint64_t value, uint32_t op)
{
    void *request;

    CHECK_NCCL(GIN->iputSignal(party->gin, context, 0, NULL, 0, 0, NULL, (uint32_t)peer, offset,
                               signals->handle, value, op, &request));
    return request;
}

/* Each rank puts a block to every rank, itself included, and gets one from each. No offset is aligned. */
static void exchange(struct party *party, enum memory_kind from_kind, enum memory_kind to_kind, size_t size)
{
    size_t stride = size + GAP, me = (size_t)party->index, room = (size_t)party->count * stride;
    struct area source = party_area(party, from_kind, stride, me);
    struct area target = party_area(party, to_kind, 2 * room, BLANK);
    void *requests[2 * JOB_MAX_RANKS];

    rank_note(party->rank, "exchanging %zu bytes from kind %d to kind %d", size, from_kind, to_kind);
    for (int peer = 0; peer < party->count; peer++) {
        size_t other = (size_t)peer, fetched = room + other * stride + 5;
        requests[peer] =
            put(party, peer % party->contexts, &source, other + 1, size, peer, &target, me * stride + 3);
        area_expect(&target, other * stride + 3, other, me + 1, size);
        requests[party->count + peer] =
            get(party, (peer + 1) % party->contexts, &source, 7 + me, size, peer, &target, fetched);
        area_expect(&target, fetched, other, 7 + me, size);
    }
    for (int index = 2 * party->count; index-- > 0;)
        party_wait(party, requests[index]);
    area_check_part(&target, room, room);
    party_retire(party, &target);
    party_retire(party, &source);
}

static void sizes(struct party *party)
{
    for (size_t index = 0; index < COUNT(test_sizes); index++) {
        exchange(party, MEMORY_LIBRARY, MEMORY_LIBRARY, test_sizes[index]);
        exchange(party, MEMORY_PLAIN, MEMORY_PLAIN, test_sizes[index]);
    }
}

TEST_PLACED(table, put_and_get_with_one_context, party_run, 1, sizes)
TEST_PLACED(table, put_and_get_with_two_contexts, party_run, 2, sizes)

/* The last round gives each rank another kind. */
static void kinds(struct party *party)
{
    for (int from = 0; from < MEMORY_KINDS; from++)
        for (int to = 0; to < MEMORY_KINDS; to++)
            exchange(party, from, to, 4 * KIB + (size_t)to % 2);
    exchange(party, party->index % MEMORY_KINDS, (party->index + 2) % MEMORY_KINDS, 700 * KIB + 1);
}

TEST_PLACED(table, every_kind_of_memory, party_run, 2, kinds)

/* More than a queue holds are posted before any is tested. Each has a cell of its own, and a random part. */
static void crowd_of(struct party *party, enum memory_kind kind, size_t operations)
{
    enum { CELL = 96 };
    size_t me = (size_t)party->index, count = (size_t)party->count;
    struct area source = party_area(party, kind, 4 * KIB, me);
    struct area target = party_area(party, kind, count * operations * CELL, BLANK);
    void **requests = calloc(operations, sizeof *requests);

    for (size_t index = 0; index < count * operations; index++) {
        uint64_t bits = pattern_key(7, index);
        size_t author = index / operations, peer = (bits >> 8) % count, size = (bits >> 16) % 65;
        size_t from = (bits >> 24) % (3 * KIB), to = index * CELL + (bits >> 40) % 32;
        bool gets = bits >> 50 & 1;
        if (author == me)
            requests[index % operations] = (gets ? get : put)(party, (int)(bits >> 52) % party->contexts,
                                                              &source, from, size, (int)peer, &target, to);
        if (me == (gets ? author : peer))
            area_expect(&target, to, gets ? peer : author, from, size);
    }
    for (size_t index = 0; index < operations; index++)
        party_wait(party, requests[index]);
    free(requests);
    party_retire(party, &target);
    party_retire(party, &source);
}

static void crowd(struct party *party)
{
    crowd_of(party, MEMORY_MEMFD, 3000);
    crowd_of(party, MEMORY_PLAIN, 300);
}

TEST_PLACED(table, many_in_flight_on_one_context, party_run, 1, crowd)
TEST_PLACED(table, many_in_flight_on_two_contexts, party_run, 2, crowd)

/* Only the flush is waited for. */
static void flush_after_gets(struct party *party)
{
    enum memory_kind kind = party->index == 2 ? MEMORY_PLAIN : MEMORY_LIBRARY;
    struct area source = party_area(party, kind, MIB, (uint64_t)party->index);
    struct area target = party_area(party, kind, 2 * MIB, BLANK);
    int context = party->contexts - 1;

    for (int peer = 0; peer < party->count; peer++) {
        void *requests[COUNT(test_sizes)], *flush;
        size_t to = 1;
        for (size_t index = 0; index < COUNT(test_sizes); to += test_sizes[index++] + GAP) {
            requests[index] = get(party, context, &source, 0, test_sizes[index], peer, &target, to);
            area_expect(&target, to, (uint64_t)peer, 0, test_sizes[index]);
        }
        CHECK_NCCL(GIN->iflush(party->gin, context, target.handle, (uint32_t)peer, &flush));
        party_wait(party, flush);
        area_check(&target);
        for (size_t index = 0; index < COUNT(test_sizes); index++) {
            int done = 0;
            CHECK_NCCL(GIN->test(party->group, requests[index], &done));
            CHECK(done);
        }
    }
    party_retire(party, &target);
    party_retire(party, &source);
}

TEST_PLACED(table, flush_with_one_context, party_run, 1, flush_after_gets)
TEST_PLACED(table, flush_with_two_contexts, party_run, 2, flush_after_gets)

/* The sum wraps, and the words next to each signal hold other data. */
static void operators(struct party *party)
{
    const uint64_t large = 0xfedcba9876543210;

    for (int kind = 0; kind < MEMORY_KINDS; kind++) {
        struct area signals = party_area(party, kind, KIB, BLANK);
        const size_t offsets[] = {0, 24, KIB / 2, KIB - 8};
        for (int peer = 0; peer < party->count; peer++) {
            for (size_t index = 0; index < COUNT(offsets); index++) {
                int context = (int)index % party->contexts;
                party_wait(party, signal_only(party, context, peer, &signals, offsets[index], 77,
                                              NCCL_GIN_SIGNAL_OP_INC));
                party_wait(party, signal_only(party, context, peer, &signals, offsets[index], large * index,
                                              NCCL_GIN_SIGNAL_OP_ADD));
                area_expect_add(&signals, offsets[index], 1 + large * index);
            }
        }
        party_retire(party, &signals);
    }
}

TEST_PLACED(table, inc_and_add, party_run, 2, operators)

/* A plain put, and then one with a signal. The receiver reads both the moment that it sees the signal. */
static void signal_after(struct party *party, enum memory_kind data_kind, enum memory_kind signal_kind,
                         size_t size)
{
    enum { WORD = 40 };
    size_t stride = size + GAP;
    struct area source = party_area(party, data_kind, stride, (uint64_t)party->index);
    struct area target = party_area(party, data_kind, 2 * stride, BLANK);
    struct area signals = party_area(party, signal_kind, 128, BLANK);

    area_set_word(&signals, WORD, 0);
    for (int step = 0; step < party->count; step++) {
        int peer = (party->index + step) % party->count, context = step % party->contexts;
        uint64_t author = (uint64_t)(party->index + party->count - step) % (uint64_t)party->count;
        void *request;
        rank_note(party->rank, "signalling rank %d after %zu bytes", peer, size);
        area_expect(&target, 8, author, 1, size);
        area_expect(&target, stride + 8, author, 2, size / 8);
        area_expect_add(&signals, WORD, 1);
        rank_barrier(party->rank);
        put(party, context, &source, 1, size, peer, &target, 8);
        CHECK_NCCL(GIN->iputSignal(party->gin, context, 2, source.handle, size / 8, stride + 8, target.handle,
                                   (uint32_t)peer, WORD, signals.handle, 0, NCCL_GIN_SIGNAL_OP_INC,
                                   &request));
        while (area_word(&signals, WORD) == (uint64_t)step)
            sched_yield();
        area_check_part(&target, size, GAP + size / 8 + 8);
        area_check(&target);
        party_wait(party, request);
    }
    party_retire(party, &signals);
    party_retire(party, &target);
    party_retire(party, &source);
}

static void signal_order(struct party *party)
{
    for (size_t index = 0; index < COUNT(test_sizes); index++) {
        signal_after(party, MEMORY_LIBRARY, MEMORY_LIBRARY, test_sizes[index]);
        signal_after(party, MEMORY_PLAIN, MEMORY_MEMFD, test_sizes[index]);
    }
    signal_after(party, MEMORY_MEMFD, MEMORY_PLAIN, MIB);
}

TEST_PLACED(table, signal_lands_last_with_one_context, party_run, 1, signal_order)
TEST_PLACED(table, signal_lands_last_with_two_contexts, party_run, 2, signal_order)

/* Every rank adds to one word of rank 0, from wherever it is. */
static void count_in(struct party *party, enum memory_kind kind, int signal_count)
{
    enum { IN_FLIGHT = 16, WORD = 16 };
    struct area signals = party_area(party, kind, 64, BLANK);
    void *requests[IN_FLIGHT];

    for (int index = 0; index < signal_count + IN_FLIGHT; index++) {
        if (index >= IN_FLIGHT)
            party_wait(party, requests[index % IN_FLIGHT]);
        if (index < signal_count)
            requests[index % IN_FLIGHT] =
                signal_only(party, index % party->contexts, 0, &signals, WORD, 0, NCCL_GIN_SIGNAL_OP_INC);
    }
    if (party->index == 0)
        area_expect_add(&signals, WORD, (uint64_t)party->count * (uint64_t)signal_count);
    party_retire(party, &signals);
}

static void counting(struct party *party)
{
    count_in(party, MEMORY_MEMFD, rounds_of(10000));
    count_in(party, MEMORY_PLAIN, rounds_of(10000));
}

TEST_PLACED(table, ten_thousand_signals_on_one_context, party_run, 1, counting)
TEST_PLACED(table, ten_thousand_signals_on_two_contexts, party_run, 2, counting)

/* Rank 0's put is checked by its receiver, which hears of its completion in another way. */
static void landed(struct party *party)
{
    struct area source = party_area(party, MEMORY_LIBRARY, MIB, (uint64_t)party->index);
    struct area target = party_area(party, party->index == 1 ? MEMORY_LIBRARY : MEMORY_PLAIN, MIB, BLANK);

    for (int peer = 1; peer < party->count && party->index == 0; peer++) {
        party_wait(party, put(party, 0, &source, 0, MIB, peer, &target, 0));
        job_post(party->rank->job, peer);
    }
    if (party->index > 0) {
        area_expect(&target, 0, 0, 0, MIB);
        job_await(party->rank->job, party->index, 1);
        area_check_part(&target, MIB - 8, 8);
    }
    party_retire(party, &target);
    party_retire(party, &source);
}

TEST_PLACED(table, a_completed_put_has_landed, party_run, 1, landed)

/* With no descriptor it is regMrSym. Groups and contexts come and go beside others. */
static void lifetimes(struct party *party)
{
    for (int round = 0; round < 3; round++) {
        struct party second = party_open(party->rank, 64);
        struct area area = area_new(MEMORY_LIBRARY, KIB, BLANK);
        CHECK_NCCL(GIN->regMrSymDmaBuf(second.group, area.base, KIB, NCCL_PTR_CUDA, 0, -1,
                                       NCCL_NET_MR_FLAG_FORCE_SO, &area.handle, NULL));
        party_wait(&second, signal_only(&second, 63, (party->index + 1) % party->count, &area, 8, 5,
                                        NCCL_GIN_SIGNAL_OP_ADD));
        area_expect_add(&area, 8, 5);
        exchange(party, MEMORY_LIBRARY, MEMORY_PLAIN, 4 * KIB);
        area_check(&area);
        party_close(&second);
        area_free(&area);
    }
}

TEST_PLACED(table, groups_come_and_go, party_run, 1, lifetimes)

enum { SHARED_SIGNALS = 900 };

struct sharing {
    struct party *party;
    const struct area *signals;
};

static void *signals_send(void *argument)
{
    const struct sharing *sharing = argument;

    for (int index = 0; index < SHARED_SIGNALS; index++) {
        void *request = signal_only(sharing->party, 0, index % sharing->party->count, sharing->signals, 0, 0,
                                    NCCL_GIN_SIGNAL_OP_INC);
        if (index == SHARED_SIGNALS - 1)
            party_wait(sharing->party, request);
    }
    return NULL;
}

static void threads(struct party *party)
{
    struct area signals = party_area(party, MEMORY_MEMFD, 8, BLANK);
    struct sharing sharing = {party, &signals};
    pthread_t senders[3];

    for (size_t index = 0; index < COUNT(senders); index++)
        CHECK(pthread_create(&senders[index], NULL, signals_send, &sharing) == 0);
    for (size_t index = 0; index < COUNT(senders); index++)
        CHECK(pthread_join(senders[index], NULL) == 0);
    area_expect_add(&signals, 0, COUNT(senders) * SHARED_SIGNALS);
    party_retire(party, &signals);
}

TEST_PLACED(table, threads_share_a_context, party_run, 1, threads)
