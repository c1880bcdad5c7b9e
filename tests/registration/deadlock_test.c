/* Every rank meets new buffers of every other in one group. A library that waits for a peer to map them
 * hangs. */
#include "tests/registration/registration.h"

#include "tests/support/brief.h"
#include "tests/support/clock.h"

#include <string.h>

TestSuite(deadlock, .timeout = TEST_SECONDS, .init = packets_shrink);

enum { RANKS = 8, WORDS = 512, BYTES = WORDS * sizeof(uint64_t), SLOTS = 2 * RANKS };

enum layout { SEPARATE, CARVED, VIEWS, UNREGISTERED };

/* Slot 2p is sent to rank p, and slot 2p + 1 is received from it. */
struct round {
    uint64_t number;
    enum layout layout;
    struct buffer slots[SLOTS];
    void *handles[SLOTS];
};

static void message_make(const struct round *round, int from, int to, uint64_t words[WORDS])
{
    struct random random = random_open((round->number * RANKS + from) * RANKS + to);

    random_fill(&random, words, BYTES);
}

static void delay(struct random *random, uint64_t one_in)
{
    if (random_below(random, one_in) == 0)
        clock_sleep((double)random_size(random, 1, 2000) * 1e-6);
}

static void round_open(struct context *context, struct round *round, const struct buffer *pool,
                       struct random *random)
{
    uint64_t words[WORDS];

    for (int slot = 0; slot < SLOTS; slot++) {
        if (slot / 2 == context->index)
            continue;
        struct buffer *buffer = &round->slots[slot];
        *buffer = round->layout == SEPARATE ? buffer_new(MEMORY_LIBRARY, BYTES)
                                            : buffer_view(pool, (size_t)slot * BYTES, BYTES);
        message_make(round, context->index, slot / 2, words);
        context_upload(context, buffer->base, words, BYTES);
        if (round->layout == SEPARATE || round->layout == CARVED)
            round->handles[slot] = buffer_register(context, buffer);
        delay(random, 64);
    }
}

static void round_exchange(struct context *context, const struct round *round)
{
    CHECK_NCCL(ncclGroupStart());
    for (int peer = 0; peer < RANKS; peer++) {
        if (peer == context->index)
            continue;
        const struct buffer *pair = &round->slots[2 * (size_t)peer];
        CHECK_NCCL(ncclSend(pair[0].base, WORDS, ncclUint64, peer, context->comm, context->stream));
        CHECK_NCCL(ncclRecv(pair[1].base, WORDS, ncclUint64, peer, context->comm, context->stream));
    }
    CHECK_NCCL(ncclGroupEnd());
}

static void round_close(struct context *context, struct round *round)
{
    uint64_t got[WORDS], expected[WORDS];

    for (int slot = 0; slot < SLOTS; slot++)
        CHECK_NCCL(ncclCommDeregister(context->comm, round->handles[slot]));
    for (int peer = 0; peer < RANKS; peer++) {
        if (peer == context->index)
            continue;
        context_download(context, got, round->slots[2 * peer + 1].base, BYTES);
        message_make(round, peer, context->index, expected);
        CHECKF(!memcmp(got, expected, BYTES), "round %d has wrong data from rank %d", (int)round->number,
               peer);
    }
    for (int slot = 0; slot < SLOTS && round->layout == SEPARATE; slot++)
        if (round->slots[slot].base)
            buffer_free(&round->slots[slot]);
}

static void round_run(struct context *context, enum layout layout, struct random *random)
{
    static uint64_t rounds;
    struct round *round = calloc(1, sizeof(*round));
    struct buffer pool = layout == SEPARATE ? (struct buffer){0} : buffer_new(MEMORY_LIBRARY, SLOTS * BYTES);
    void *handle = layout == VIEWS ? buffer_register(context, &pool) : NULL;

    CHECK(round);
    round->number = rounds++;
    round->layout = layout;
    rank_note(context->rank, "round %d, in layout %d", (int)round->number, layout);
    round_open(context, round, &pool, random);
    delay(random, 4);
    round_exchange(context, round);
    round_close(context, round);
    CHECK_NCCL(ncclCommDeregister(context->comm, handle));
    if (pool.base)
        buffer_free(&pool);
    free(round);
}

/*
 * A round of separate allocations makes a GPU's driver import 784 segments, one after the other. So there,
 * unless TEST_THOROUGH is set, most rounds carve their buffers from one new allocation, and register each.
 */
static void exchanges(struct context *context)
{
    struct random random = random_open(1000000 + context->index);
    int separate_every = device_backend() == DEVICE_HOST || getenv("TEST_THOROUGH") ? 1 : 50;
    long long *lent = job_shared(context->rank->job);

    for (int round = 0; round < 20; round++)
        round_run(context, UNREGISTERED, &random);
    CHECK_EQ(counter_total("zero_copy"), 0);
    for (int round = 0; round < rounds_of(1000); round++)
        round_run(context, round % separate_every ? CARVED : SEPARATE, &random);
    __atomic_add_fetch(lent, counter_total("zero_copy"), __ATOMIC_RELAXED);
    for (int round = 0; round < 20; round++)
        round_run(context, VIEWS, &random);
    CHECKF(*lent > 0, "no send found its buffer mapped");
    listings_await(NULL, 0);
}

Test(deadlock, fresh_buffers_for_each_peer_1000_times_at_8_ranks)
{
    ranks_run(RANKS, exchanges);
}
