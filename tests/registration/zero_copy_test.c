/* Which operations use registered buffers in place. The counters say so, since a right result does not. */
#include "tests/registration/registration.h"

#include "tests/support/reference.h"

TestSuite(zero_copy, .timeout = TEST_SECONDS);

enum { INPUT = 1 << SIDE_INPUT, OUTPUT = 1 << SIDE_OUTPUT, MIXES = 4, DRAWN_MIXES = 4 };

/* Whether any algorithm must get this rank's input to another rank. In an AlltoAllv that is up to the counts.
 */
static bool input_travels(const struct test_case *test, int rank)
{
    switch (test->collective) {
    case REDUCE:
    case GATHER:
        return rank != test->root;
    case BROADCAST:
    case BCAST:
    case SCATTER:
    case TRANSFER:
        return rank == test->root;
    default:
        return test->collective != ALL_TO_ALL_V && test->collective != ALL_TO_ALL_V_RCCL;
    }
}

/* The first mixes are the same on all ranks, and the rest are drawn by each. */
static void collective_check_mixes(struct context *context, enum collective collective,
                                   const struct buffer *buffer)
{
    struct random shared = random_open(collective),
                  own = random_open(100 * (context->index + 1) + collective);
    int *lenders = (int *)job_shared(context->rank->job) + collective;

    for (int mix = 0; mix < MIXES + DRAWN_MIXES; mix++) {
        int sides = mix < MIXES ? mix : (int)random_below(&own, MIXES);
        size_t skip = 16 * random_below(&own, 64);
        struct buffer in = buffer_view(buffer, skip, large_room(context));
        struct buffer out = buffer_view(buffer, buffer->size / 2 + skip, large_room(context));
        struct test_case test =
            case_between(collective, 0, sides & INPUT ? &in : NULL, sides & OUTPUT ? &out : NULL);

        test.type = (ncclDataType_t)random_below(&shared, ncclNumTypes);
        test.op = (unsigned)random_below(&shared, OPERATORS);
        test.count = large_bytes() / element_format(test.type)->bytes;
        test.root = (int)random_between(&shared, 1, context->count - 1);
        test.alignment = random_below(&own, ALIGNMENTS);
        bool lends = case_lends(context, &test);
        if (sides == 0 || ((sides & INPUT) && input_travels(&test, context->index)))
            CHECKF(lends == (sides != 0), "%s with sides %d registered %s zero-copy", case_name(&test).text,
                   sides, lends ? "was" : "was not");
        __atomic_add_fetch(lenders, lends, __ATOMIC_RELAXED);
    }
    rank_barrier(context->rank);
    CHECKF(*lenders > 0, "collective %d was never zero-copy", collective);
}

static void in_place_check(struct context *context, const struct buffer *buffer)
{
    for (enum collective collective = 0; collective < COLLECTIVES; collective++) {
        struct test_case test = case_between(collective, large_bytes(), buffer, NULL);
        test.in_place = true;
        test.root = 1;
        case_check(context, &test);
    }
}

/* Across the sizes at which algorithms change, on buffers that are lent whenever they can be. */
static void sizes_check(struct context *context, const struct buffer *buffer)
{
    struct random random = random_open(1000);
    struct buffer in = buffer_half(buffer, 0), out = buffer_half(buffer, 1);

    for (int round = 0; round < 100; round++) {
        struct test_case test = case_between(random_below(&random, COLLECTIVES),
                                             random_size(&random, 1, large_bytes()), &in, &out);
        test.root = (int)random_below(&random, context->count);
        test.in_place = random_below(&random, 3) == 0;
        test.alignment = RAGGED;
        case_check(context, &test);
    }
}

static void any_mix(struct context *context)
{
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, 2 * large_room(context) + 4 * KIB);
    void *handle = buffer_register(context, &buffer);

    CHECK_EQ(listing_await(buffer.base, "ready").uses, 0);
    for (enum collective collective = 0; collective < COLLECTIVES; collective++)
        collective_check_mixes(context, collective, &buffer);
    in_place_check(context, &buffer);
    sizes_check(context, &buffer);
    CHECK(listing_await(buffer.base, "ready").uses > 0);
    CHECK_NCCL(ncclCommDeregister(context->comm, handle));
    buffer_free(&buffer);
}

Test(zero_copy, every_call_in_any_mix_at_2_ranks)
{
    ranks_run(2, any_mix);
}

Test(zero_copy, every_call_in_any_mix_at_5_ranks)
{
    neighbours_run(5, any_mix);
}

static void output_alone(struct context *context)
{
    struct buffer out = buffer_new(MEMORY_LIBRARY, large_room(context));
    struct test_case test = case_between(ALL_REDUCE, large_bytes(), NULL, &out);

    buffer_register(context, &out);
    listing_await(out.base, "ready");
    CHECK(case_lends(context, &test));
    CHECK_EQ(listing_await(out.base, "ready").uses, 1);
    buffer_free(&out);
}

static void overlaps(struct context *context)
{
    size_t room = large_room(context);
    struct buffer whole = buffer_new(MEMORY_LIBRARY, 4 * room);
    struct buffer low = buffer_view(&whole, 0, 3 * room), high = buffer_view(&whole, room, 3 * room);
    struct buffer middle = buffer_view(&whole, room, 2 * room);
    void *first = buffer_register(context, &low), *again = buffer_register(context, &low);
    void *other = buffer_register(context, &high);

    CHECK(first != again);
    listings_await("ready", 3);
    CHECK(halves_lend(context, &middle));
    CHECK_NCCL(ncclCommDeregister(context->comm, other));
    CHECK(halves_lend(context, &middle));
    CHECK_NCCL(ncclCommDeregister(context->comm, first));
    CHECK(halves_lend(context, &middle));
    CHECK_NCCL(ncclCommDeregister(context->comm, again));
    CHECK(!halves_lend(context, &middle));
    listings_await(NULL, 0);

    /* A buffer that a registration holds all but the last element of. */
    struct buffer short_one = buffer_view(&whole, 0, large_bytes() - sizeof(float));
    struct test_case test = case_between(ALL_GATHER, large_bytes(), &whole, NULL);
    whole.allocator.exact = true;
    buffer_register(context, &short_one);
    listings_await("ready", 1);
    CHECK(!case_lends(context, &test));
    test.count--;
    CHECK(case_lends(context, &test));
    buffer_free(&whole);
}

static void views(struct context *context)
{
    overlaps(context);
    output_alone(context);
}

Test(zero_copy, views_overlaps_and_repeats)
{
    neighbours_run(3, views);
}

/* The sender overwrites its buffer before the receive is called. */
static void late_receiver(struct context *context)
{
    size_t bytes = large_bytes();
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, bytes);
    char *sent = malloc(bytes), *other = calloc(bytes, 1);

    CHECK(sent && other);
    memset(sent, 7, bytes);
    buffer_register(context, &buffer);
    listing_await(buffer.base, "ready");
    if (context->index == 0) {
        context_upload(context, buffer.base, sent, bytes);
        CHECK_NCCL(ncclSend(buffer.base, bytes, ncclInt8, 1, context->comm, context->stream));
        context_wait(context);
        context_upload(context, buffer.base, other, bytes);
    }
    rank_barrier(context->rank);
    if (context->index == 1) {
        CHECK_NCCL(ncclRecv(buffer.base, bytes, ncclInt8, 0, context->comm, context->stream));
        context_download(context, other, buffer.base, bytes);
        CHECK(memcmp(other, sent, bytes) == 0);
    }
    rank_barrier(context->rank);
    free(sent);
    free(other);
    buffer_free(&buffer);
}

Test(zero_copy, gives_way_to_a_copy_if_the_receiver_is_late)
{
    unsetenv("FERRY_ZERO_COPY_WAIT");
    neighbours_run(2, late_receiver);
}

static void as_thread(struct context *context)
{
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, 2 * large_room(context));
    void *handle = buffer_register(context, &buffer);

    listing_await(buffer.base, "ready");
    halves_lend(context, &buffer);
    CHECK(listing_await(buffer.base, "ready").uses > 0);
    CHECK_NCCL(ncclCommDeregister(context->comm, handle));
    listings_await(NULL, 0);
    rank_barrier(context->rank);
    buffer_free(&buffer);
}

Test(zero_copy, ranks_that_are_threads)
{
    threads_run(3, as_thread);
}
