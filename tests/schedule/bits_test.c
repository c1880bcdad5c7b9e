/* The CPU executor across nodes must give the bits of one fixed tree, whatever the size and the position. */
#include <criterion/criterion.h>
#include <math.h>
#include <stdlib.h>

#include "tests/schedule/call.h"
#include "tests/schedule/cluster.h"
#include "tests/schedule/layouts.h"
#include "tests/support/brief.h"
#include "tests/support/check.h"
#include "tests/support/reference.h"

/* Inputs repeat after a prime number of elements, so each sum turns up at many positions. */
enum { MOST_RANKS = 96, PERIOD = 37 };

static struct rank_map rank_map;
static struct cluster *cluster;
static struct random chance;
static enum partial_sums partial_sums;
static uint64_t terms[PERIOD][MOST_RANKS], scalars[MOST_RANKS], sums[PERIOD];

static void job_close(void)
{
    cluster_free(cluster);
    rank_map_clear(&rank_map);
    cluster = NULL;
}

TestSuite(bits, .fini = job_close, .timeout = 240);

static void job_open(uint32_t nodes, uint32_t fewest, uint32_t most, enum partial_sums setting)
{
    job_close();
    chance = random_open(nodes);
    partial_sums = setting;
    rank_map_draw(&chance, nodes, fewest, most, true, &rank_map);
    cluster = cluster_new(&rank_map, network_tuning_shrunken(&rank_map, 2, 2), setting, &chance);
}

struct partial {
    float value;
    uint32_t ranks;
};

/* As kernels/reduction.h says. An average weighs each mean by its ranks, over a power of two. */
static struct partial partials_join(const struct partial *partials, uint32_t count, unsigned op,
                                    unsigned rounding)
{
    struct partial result = {0, 0};
    float scale = 1;

    for (uint32_t index = 0; index < count; index++)
        result.ranks += partials[index].ranks;
    while ((float)result.ranks * scale > 1)
        scale /= 2;
    for (uint32_t index = 0; index < count; index++) {
        float term = partials[index].value * (op == ncclAvg ? (float)partials[index].ranks * scale : 1);
        result.value = index == 0 ? term : op == ncclProd ? result.value * term : result.value + term;
    }
    result.value /= op == ncclAvg ? (float)result.ranks * scale : 1;
    result.value = (float)element_decode(rounding, element_encode(rounding, result.value));
    return result;
}

static uint64_t tree_reduce(unsigned type, unsigned op, const uint64_t *inputs)
{
    bool travels_wide =
        partial_sums == PARTIAL_SUMS_FP32 || (partial_sums == PARTIAL_SUMS_AUTO && type != ncclBfloat16);
    unsigned between = travels_wide ? ncclFloat32 : type;
    struct partial partials[MOST_RANKS] = {0}, members[MOST_RANKS];

    for (uint32_t node = 0; node < rank_map.nodes; node++) {
        uint32_t count = 0;
        for (uint32_t rank = 0; rank < rank_map.ranks; rank++) {
            float scalar = op == REFERENCE_PREMUL_SUM ? (float)element_decode(type, scalars[rank]) : 1;
            if (rank_map.locations[rank].node == node)
                members[count++] = (struct partial){(float)element_decode(type, inputs[rank]) * scalar, 1};
        }
        partials[node] = partials_join(members, count, op, between);
    }
    for (uint32_t count = rank_map.nodes, joins; count > 1; count = joins) {
        joins = 0;
        for (uint32_t first = 0, width; first < count; first += width, joins++) {
            width = join_width(rank_map.nodes, count, joins);
            partials[joins] = partials_join(partials + first, width, op, width == count ? type : between);
        }
    }
    return element_encode(type, partials->value);
}

/* Magnitudes differ enough for the order to show. Those of a product stay near 1. */
static uint64_t term_draw(unsigned type, unsigned op)
{
    double value = (double)random_between(&chance, 3 << 22, 5 << 22) / (4 << 22);

    value = ldexp(value, op == ncclProd ? 0 : (int)random_below(&chance, 9) - 6);
    return element_encode(type, random_below(&chance, 2) ? value : -value);
}

/* Every output must hold `sums` of `terms`. */
static void call_check(uint8_t kind, unsigned type, unsigned op, uint64_t count)
{
    uint32_t root = kind == OPERATION_REDUCE ? (uint32_t)random_below(&chance, rank_map.ranks) : 0;
    uint64_t inputs = count * (kind == OPERATION_REDUCE_SCATTER ? rank_map.ranks : 1);
    size_t bytes = element_format(type)->bytes, each = (inputs + count) * bytes;
    char *memory = calloc(rank_map.ranks, each);

    CHECK(memory);
    for (uint32_t rank = 0; rank < rank_map.ranks; rank++) {
        char *in = memory + rank * each;
        for (uint64_t index = 0; index < inputs; index++)
            element_write(type, terms[index % PERIOD][rank], index, in);
        cluster_add(cluster, rank,
                    (struct work){.in = in,
                                  .out = in + inputs * bytes,
                                  .scalar = scalars[rank],
                                  .signature = {count, root, kind, (uint8_t)type, (uint8_t)op, 0}},
                    random_below(&chance, 2));
    }
    cluster_run(cluster);
    for (uint32_t rank = 0; rank < rank_map.ranks; rank++) {
        CHECK_EQ(cluster_progress(cluster, rank), CPU_DONE);
        for (uint64_t index = 0; index < count && (kind != OPERATION_REDUCE || rank == root); index++) {
            uint64_t got = element_read(type, memory + rank * each, inputs + index);
            uint64_t wanted = sums[(index + (kind == OPERATION_REDUCE_SCATTER ? rank * count : 0)) % PERIOD];
            CHECKF(element_same(type, got, wanted),
                   "rank %u of %u on %u nodes, kind %u, %s, operator %u, setting %u: element %lu of %lu is "
                   "%#lx, not %#lx",
                   rank, rank_map.ranks, rank_map.nodes, kind, element_format(type)->name, op, partial_sums,
                   index, count, got, wanted);
        }
    }
    free(memory);
}

static void sizes_check(unsigned type, unsigned op)
{
    for (uint32_t rank = 0; rank < rank_map.ranks; rank++)
        scalars[rank] = term_draw(type, ncclProd);
    for (uint32_t index = 0; index < PERIOD; index++) {
        for (uint32_t rank = 0; rank < rank_map.ranks; rank++)
            terms[index][rank] = term_draw(type, op);
        sums[index] = tree_reduce(type, op, terms[index]);
    }
    call_check(OPERATION_ALL_REDUCE, type, op, random_between(&chance, 1, 8));
    call_check(OPERATION_ALL_REDUCE, type, op, random_between(&chance, PERIOD, 8 * PERIOD));
    call_check(OPERATION_ALL_REDUCE, type, op, random_between(&chance, 30, 90) * rank_map.ranks);
    call_check(OPERATION_REDUCE, type, op, random_size(&chance, PERIOD, 90 * rank_map.ranks));
    call_check(OPERATION_REDUCE_SCATTER, type, op, random_size(&chance, 1, 50));
}

Test(bits, every_size_and_position_gives_those_of_the_tree)
{
    static const uint32_t layouts[][3] = {{2, 3, 3}, {11, 1, 3}, {3, 1, 1},
                                          {5, 2, 4}, {18, 1, 1}, {73, 1, 1}};
    static const unsigned types[] = {ncclFloat32, ncclBfloat16, ncclFloat16, ncclFloat8e4m3, ncclFloat8e5m2};
    static const unsigned operators[] = {ncclSum, ncclAvg, REFERENCE_PREMUL_SUM, ncclProd};

    for (size_t layout = 0; layout < (is_brief() ? 2 : LENGTH(layouts)); layout++) {
        for (enum partial_sums setting = PARTIAL_SUMS_FP32; setting <= PARTIAL_SUMS_NATIVE; setting++) {
            job_open(layouts[layout][0], layouts[layout][1], layouts[layout][2], setting);
            for (size_t index = 0; index < LENGTH(types) * LENGTH(operators); index++)
                if (rank_map.ranks < 16 || (index + setting) % 3 == 0)
                    sizes_check(types[index / LENGTH(operators)], operators[index % LENGTH(operators)]);
        }
    }
}

/* Node 0 sums to more than the type holds, or to something that it must round, and node 1 takes that back. */
Test(bits, the_setting_says_which_partial_sums_survive)
{
    static const struct {
        unsigned type;
        double inputs[4], results[3]; /* by node and member, and by setting */
    } answers[] = {
        {ncclFloat16, {60000, 60000, -60000, -30000}, {30000, 30000, NAN}},
        {ncclFloat8e4m3, {448, 448, -448, -224}, {224, 224, 0}},
        {ncclFloat8e5m2, {8, 1, -8, 0}, {1, 1, 0}},
        {ncclBfloat16, {256, 1, -256, 0}, {1, 0, 0}},
    };

    for (enum partial_sums setting = PARTIAL_SUMS_FP32; setting <= PARTIAL_SUMS_NATIVE; setting++) {
        job_open(2, 2, 2, setting);
        for (size_t row = 0; row < LENGTH(answers); row++) {
            for (uint32_t rank = 0; rank < rank_map.ranks; rank++) {
                struct rank_location at = rank_map.locations[rank];
                terms[0][rank] =
                    element_encode(answers[row].type, answers[row].inputs[2 * at.node + at.member]);
            }
            sums[0] = element_encode(answers[row].type, answers[row].results[setting]);
            call_check(OPERATION_ALL_REDUCE, answers[row].type, ncclSum, 1);
        }
    }
}
