/* Every collective, type and operator against the reference, at sizes on both sides of each protocol's
 * limits.
 */
#include "tests/conformance/conformance.h"

#include "tests/support/brief.h"
#include "tests/support/reference.h"

TestSuite(collectives, .timeout = TEST_SECONDS);

static unsigned operators_of(enum collective collective)
{
    return collective < REDUCING_COLLECTIVES ? OPERATORS : 1;
}

/* The sizes are those of a whole buffer. */
static void matrix_check(struct context *context, struct random *random, size_t low, size_t high,
                         unsigned replays)
{
    for (enum collective collective = 0; collective < COLLECTIVES; collective++) {
        size_t blocks = case_blocks(&(struct test_case){.collective = collective}, context->count);
        for (unsigned type = 0; type < ncclNumTypes; type++) {
            for (unsigned op = 0; op < operators_of(collective); op++) {
                size_t bytes = (random_size(random, low, high) + blocks - 1) / blocks;
                struct test_case test = case_draw(random, context->count, collective, type, op, bytes);
                test.replays = replays;
                if (!is_brief() || random_below(random, 4) == 0)
                    case_check(context, &test);
            }
        }
    }
}

/* Each type and operator once, in whichever collective comes up. */
static void arithmetic_check(struct context *context, struct random *random, enum data data, size_t bytes)
{
    for (unsigned type = 0; type < ncclNumTypes; type++) {
        for (unsigned op = 0; op < OPERATORS; op++) {
            enum collective collective = random_below(random, REDUCING_COLLECTIVES);
            struct test_case test = case_draw(random, context->count, collective, type, op, bytes);
            test.data = data;
            case_check(context, &test);
        }
    }
}

static void empty_check(struct context *context, struct random *random)
{
    for (unsigned round = 0; round < 4; round++) {
        for (enum collective collective = 0; collective < COLLECTIVES; collective++) {
            struct test_case test = case_draw(random, context->count, collective, 3 * round, round, 0);
            test.replays = round & 2;
            case_check(context, &test);
        }
    }
}

/* The last size that fits within `bytes`, and the first that does not. */
static void limit_check(struct context *context, struct random *random, enum collective collective,
                        size_t bytes)
{
    unsigned type = random_below(random, ncclNumTypes), op = random_below(random, OPERATORS);
    for (size_t beyond = 0; beyond <= 1; beyond++) {
        struct test_case test = case_draw(random, context->count, collective, type, op, 1);
        test.count = bytes / element_format(type)->bytes + beyond;
        case_check(context, &test);
    }
}

/* Limits are powers of two, or those divided among the ranks or the peers, or multiplied by the ranks. */
static void limits_check(struct context *context, struct random *random)
{
    size_t ranks = (size_t)context->count, most = on_gpu() && ranks == 2 ? 2 * MIB : 256 * KIB;
    for (enum collective collective = 0; collective < COLLECTIVES; collective++) {
        if (on_gpu() && ranks > 2 &&
            (collective == ALL_REDUCE || collective == REDUCE || collective == BROADCAST))
            limit_check(context, random, collective, MIB / (ranks - 1));
        for (size_t bytes = 16; bytes <= most; bytes *= 2) {
            limit_check(context, random, collective, bytes);
            if (ranks > 2 && (bytes == 16 * KIB || bytes == 256 * KIB)) {
                limit_check(context, random, collective, bytes / (ranks - 1));
                limit_check(context, random, collective, bytes / ranks);
            }
            if (collective == ALL_REDUCE && (bytes == 32 || bytes == 128 * KIB))
                limit_check(context, random, collective, bytes * ranks);
        }
    }
}

/* Enough for three chunks, so that each staging slot is used again. */
static void pipelines_check(struct context *context, struct random *random)
{
    size_t least = !on_gpu() ? 700 * KIB : is_brief() ? 3 * MIB : 20 * MIB;
    for (enum collective collective = 0; collective < COLLECTIVES; collective++) {
        bool whole_blocks = collective == ALL_GATHER || collective == GATHER;
        size_t blocks = case_blocks(&(struct test_case){.collective = collective}, context->count);
        for (int in_place = whole_blocks && blocks > 3; in_place <= (collective <= ALL_TO_ALL); in_place++) {
            size_t bytes = random_between(random, least, least + least / 4) / (whole_blocks ? 1 : blocks);
            unsigned type = random_below(random, ncclNumTypes), op = random_below(random, OPERATORS);
            struct test_case test = case_draw(random, context->count, collective, type, op, bytes);
            test.in_place = in_place;
            if (collective == SHIFT)
                test.root = context->count - 1;
            test.peer = (test.root + 1) % context->count;
            test.replays = on_gpu() && !whole_blocks && random_below(random, 3) == 0 ? 2 : 0;
            case_check(context, &test);
        }
    }
}

/* With no wait between them, a rank starts one operation while its peers still finish the last. */
static void back_to_back_check(struct context *context, struct random *random)
{
    for (unsigned round = 0; round < 4; round++) {
        struct test_case tests[50];
        for (size_t i = 0; i < LENGTH(tests); i++)
            tests[i] = case_draw_any(random, context->count, on_gpu() ? 600 * KIB : 100 * KIB);
        batch_check(context, (struct batch){tests, LENGTH(tests), .replays = on_gpu() ? round & 2 : 0});
    }
}

static void everything_check(struct rank *rank)
{
    struct context context = context_open(rank);
    struct random random = random_open((uint64_t)-rank->count);
    matrix_check(&context, &random, 1, 64, 0);
    matrix_check(&context, &random, 65, 16 * KIB, 0);
    matrix_check(&context, &random, 16 * KIB, MIB, 0);
    empty_check(&context, &random);
    for (enum data data = DATA_ANY_BITS; data < DATA_KINDS; data++)
        arithmetic_check(&context, &random, data, PATTERN_PERIOD * 4 + 3);
    limits_check(&context, &random);
    if (on_gpu()) {
        for (enum data data = 0; data < DATA_KINDS; data++)
            arithmetic_check(&context, &random, data, 270 * KIB + 1);
        matrix_check(&context, &random, 1, MIB, 2);
    }
    pipelines_check(&context, &random);
    back_to_back_check(&context, &random);
    context_close(&context);
}

Test(collectives, match_the_reference_at_1_rank)
{
    processes_run(1, everything_check);
}

Test(collectives, match_the_reference_at_2_ranks)
{
    processes_run(2, everything_check);
}

Test(collectives, match_the_reference_at_3_ranks)
{
    processes_run(3, everything_check);
}

Test(collectives, match_the_reference_at_5_ranks)
{
    processes_run(5, everything_check);
}

Test(collectives, match_the_reference_at_8_ranks)
{
    processes_run(8, everything_check);
}

static void small_sizes_check(struct rank *rank)
{
    struct context context = context_open(rank);
    struct random random = random_open(0);
    matrix_check(&context, &random, 1, 128 * KIB, 0);
    empty_check(&context, &random);
    back_to_back_check(&context, &random);
    context_close(&context);
}

Test(collectives, match_the_reference_without_packets)
{
    setenv("FERRY_PACKET_BYTES", "0", 1);
    processes_run(4, small_sizes_check);
}

Test(collectives, match_the_reference_with_packets_that_fill_an_inbox)
{
    SKIP_ON_GPU("a GPU's packets are that large by default");
    setenv("FERRY_PACKET_BYTES", "1M", 1);
    processes_run(4, small_sizes_check);
}
