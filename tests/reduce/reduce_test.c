/* Checks the reductions of every instruction set against a scalar reference and against known answers. */
#include "kernels/cpu/reduce_isa.h"
#include "tests/support/reference.h"

#include <criterion/criterion.h>
#include <fenv.h>
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <pmmintrin.h>
#endif

#define MAX_SOURCES 64
#define MAX_BYTES 1024
#define POISON 0xa5
#define LENGTH(array) (sizeof(array) / sizeof *(array))

/* Each test runs in a process of its own. Without `kernels` it goes through reduce_run(). */
static const struct reduce_kernels *kernels;
static bool odd_mode;
static size_t page_size;
static unsigned char *pages;
static unsigned short seed[3] = {1, 2, 3};

static uint64_t random_bits(void)
{
    uint64_t high = (uint32_t)jrand48(seed);
    return high << 32 | (uint32_t)jrand48(seed);
}

static size_t random_below(size_t limit)
{
    return random_bits() % limit;
}

/* One page for each source and destination, between guard pages. */
static unsigned char *page_get(unsigned index)
{
    return pages + (2 * (size_t)index + 1) * page_size;
}

static void pages_map(void)
{
    page_size = (size_t)sysconf(_SC_PAGESIZE);
    pages =
        mmap(NULL, (2 * (MAX_SOURCES + 2) + 1) * page_size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    cr_assert_neq(pages, MAP_FAILED);
    for (unsigned i = 0; i < MAX_SOURCES + 2; i++)
        cr_assert_eq(mprotect(page_get(i), page_size, PROT_READ | PROT_WRITE), 0);
}

/* A buffer that touches the guard before it, or the one after it, or lies anywhere between. */
static void *buffer_place(unsigned index, const struct reduce_job *job)
{
    size_t bytes = element_bytes(job->type), slack = page_size / bytes - job->count;
    size_t places[] = {0, slack, random_below(slack)};
    return (char *)memset(page_get(index), POISON, page_size) + places[random_below(3)] * bytes;
}

static void poison_check(const struct reduce_job *job, const unsigned char *buffer)
{
    const unsigned char *page = buffer - (uintptr_t)buffer % page_size;
    const unsigned char *end = buffer + job->count * element_bytes(job->type);
    for (const unsigned char *at = page; job->count && at < page + page_size; at++)
        if (*at != POISON && (at < buffer || at >= end))
            cr_assert_fail("type %d, count %zu: byte %td was written", job->type, job->count, at - buffer);
}

static void job_run_plain(const struct reduce_job *job)
{
    if (kernels)
        reduce_run_with(kernels, job);
    else
        reduce_run(job);
}

static void job_run_in_odd_mode(const struct reduce_job *job)
{
    static const int roundings[] = {FE_TONEAREST, FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO};
    int rounding = roundings[random_below(LENGTH(roundings))];
    fesetround(rounding);
#if defined(__x86_64__)
    unsigned flags[] = {0, _MM_FLUSH_ZERO_ON, _MM_DENORMALS_ZERO_ON};
    unsigned mode = (_mm_getcsr() | flags[random_below(3)]) & ~(random_below(2) ? _MM_MASK_MASK : 0U);
    _mm_setcsr(mode);
    job_run_plain(job);
    bool kept = ((_mm_getcsr() ^ mode) & ~(unsigned)_MM_EXCEPT_MASK) == 0;
#else
    job_run_plain(job);
    bool kept = fegetround() == rounding;
#endif
    fesetenv(FE_DFL_ENV);
    if (!kept)
        cr_assert_fail("the floating-point mode changed");
}

static void output_check(const struct reduce_job *job, const uint64_t *want, const void *output)
{
    for (size_t i = 0; i < job->count; i++) {
        uint64_t got = element_read(job->type, output, i);
        if (!element_same(job->type, got, want[i]))
            cr_assert_fail("type %d, operator %d, %u sources: element %zu of %zu is %#lx, not %#lx",
                           job->type, job->op, job->source_count, i, job->count, got, want[i]);
    }
}

static uint64_t job_expect(const struct reduce_job *job, size_t index)
{
    uint64_t terms[MAX_SOURCES];
    for (unsigned source = 0; source < job->source_count; source++)
        terms[source] = element_read(job->type, job->sources[source], index);
    return reference_reduce(job->type, job->op, job->source_count, terms, job->scalars);
}

static void job_check(const struct reduce_job *job)
{
    uint64_t want[MAX_BYTES];
    for (size_t i = 0; i < job->count; i++)
        want[i] = job_expect(job, i);
    (odd_mode ? job_run_in_odd_mode : job_run_plain)(job);
    output_check(job, want, job->destination);
    if (job->second_destination)
        output_check(job, want, job->second_destination);
}

/* Arbitrary bits mostly overflow, so floats also come near 1, where rounding shows, subnormal, and special.
 */
enum data { DATA_ANY, DATA_NEAR_ONE, DATA_TINY, DATA_SPECIAL, DATA_COUNT };

static uint64_t element_random(enum element_type type, enum data data)
{
    static const double specials[] = {0.0, -0.0, 1, -1, INFINITY, -INFINITY, NAN, FLT_MAX, 65504, FLT_MIN};
    unsigned bits = 8 * element_bytes(type);
    if (data == DATA_ANY || !element_is_float(type))
        return random_bits() >> (64 - bits);
    if (data == DATA_NEAR_ONE)
        return element_encode(type, (0.5 + erand48(seed) * 1.1) * (random_below(2) ? 1 : -1));
    if (data == DATA_TINY)
        return random_bits() >> (64 - bits * 5 / 8) | (uint64_t)random_below(2) << (bits - 1);
    return element_encode(type, specials[random_below(LENGTH(specials))]);
}

static void trial_run(enum element_type type, enum reduce_op op, unsigned source_count, size_t count)
{
    void *sources[MAX_SOURCES];
    uint64_t scalars[MAX_SOURCES];
    struct reduce_job job = {.type = type, .op = op, .count = count, .source_count = source_count};
    enum data data = (enum data)random_below(DATA_COUNT);
    for (unsigned source = 0; source < source_count; source++) {
        sources[source] = buffer_place(source, &job);
        scalars[source] = random_bits();
        element_write(type, element_random(type, random_below(2) ? data : DATA_NEAR_ONE), 0,
                      &scalars[source]);
        for (size_t i = 0; i < count; i++)
            element_write(type, element_random(type, data), i, sources[source]);
    }
    job.sources = (const void *const *)sources;
    job.scalars = op == REDUCE_PREMUL_SUM ? scalars : NULL;
    job.destination = random_below(2) ? sources[random_below(source_count)] : buffer_place(MAX_SOURCES, &job);
    job.second_destination = random_below(2) ? buffer_place(MAX_SOURCES + 1, &job) : NULL;
    job_check(&job);
    poison_check(&job, job.destination);
    if (job.second_destination)
        poison_check(&job, job.second_destination);
}

static void random_check(void)
{
    for (enum element_type type = 0; type < TYPE_COUNT; type++)
        for (enum reduce_op op = 0; op < REDUCE_OP_COUNT; op++)
            for (unsigned trial = 0; trial < 40; trial++)
                trial_run(type, op, 1 + random_below(trial % 8 ? 8 : MAX_SOURCES),
                          random_below(MAX_BYTES / element_bytes(type)));
}

static void modes_check(void)
{
    odd_mode = true;
    random_check();
}

static void shapes_check(void)
{
    for (enum element_type type = 0; type < TYPE_COUNT; type++) {
        for (size_t count = 0; count <= 330 / element_bytes(type); count++)
            trial_run(type, REDUCE_SUM, 2, count);
        for (unsigned sources = 1; sources <= MAX_SOURCES; sources++)
            trial_run(type, REDUCE_AVG, sources, 67);
    }
}

/* Every pair of fp8 values, and every 16-bit value beside a random one: the vector conversions in full. */
static void encodings_check(void)
{
    static const enum element_type types[] = {TYPE_F16, TYPE_BF16, TYPE_E4M3, TYPE_E5M2};
    const void *sources[] = {page_get(0), page_get(1)};
    struct reduce_job job = {.count = 256, .source_count = 2, .sources = sources, .destination = page_get(2)};
    for (size_t t = 0; t < LENGTH(types); t++) {
        job.type = types[t];
        for (uint64_t high = 0; high < 256; high++) {
            for (size_t low = 0; low < 256; low++) {
                element_write(job.type, high << 8 | low, low, page_get(0));
                element_write(job.type, random_bits() << 8 | high, low, page_get(1));
            }
            for (job.op = REDUCE_SUM; job.op <= REDUCE_AVG; job.op++)
                job_check(&job);
        }
    }
}

/* The sources are fp32 or the result is. Means of fp32 have weights. */
static void conversion_trial(enum element_type type, enum reduce_op op, enum conversion conversion,
                             unsigned source_count, size_t count)
{
    enum element_type from = conversion == CONVERT_TO_F32 ? type : TYPE_F32;
    enum element_type to = conversion == CONVERT_TO_F32 ? TYPE_F32 : type;
    struct reduce_job reads = {.type = from, .count = count}, writes = {.type = to, .op = op, .count = count};
    struct reduce_job job = {
        .type = type, .op = op, .count = count, .source_count = source_count, .conversion = conversion};
    void *sources[MAX_SOURCES];
    uint64_t scalars[MAX_SOURCES], factors[MAX_SOURCES], want[MAX_BYTES];
    bool weighs = op == REDUCE_AVG && conversion == CONVERT_FROM_F32;
    enum data data = (enum data)random_below(DATA_COUNT);

    for (unsigned source = 0; source < source_count; source++) {
        sources[source] = buffer_place(source, &reads);
        scalars[source] = weighs ? 1 + random_below(100) : element_random(from, DATA_NEAR_ONE);
        job.population += weighs ? (unsigned)scalars[source] : 0;
        for (size_t i = 0; i < count; i++)
            element_write(from, element_random(from, data), i, sources[source]);
    }
    double scale = 1.0 / average_scale(job.population);
    for (unsigned source = 0; source < source_count; source++)
        factors[source] = element_encode(TYPE_F32, weighs ? (double)scalars[source] * scale
                                                          : element_decode(from, scalars[source]));
    for (size_t i = 0; i < count; i++) {
        uint64_t terms[MAX_SOURCES];
        for (unsigned source = 0; source < source_count; source++)
            terms[source] =
                element_encode(TYPE_F32, element_decode(from, element_read(from, sources[source], i)));
        double total = element_decode(TYPE_F32, reference_reduce(TYPE_F32, weighs ? REDUCE_PREMUL_SUM : op,
                                                                 source_count, terms, factors));
        want[i] = element_encode(to, weighs ? (float)(total / (job.population * scale)) : total);
    }
    job.sources = (const void *const *)sources;
    job.scalars = weighs || op == REDUCE_PREMUL_SUM ? scalars : NULL;
    job.destination = buffer_place(MAX_SOURCES, &writes);
    job.second_destination = random_below(2) ? buffer_place(MAX_SOURCES + 1, &writes) : NULL;
    (random_below(2) ? job_run_in_odd_mode : job_run_plain)(&job);
    for (int second = 0; second <= !!job.second_destination; second++) {
        output_check(&writes, want, second ? job.second_destination : job.destination);
        poison_check(&writes, second ? job.second_destination : job.destination);
    }
}

static void conversions_check(void)
{
    for (enum element_type type = 0; type < TYPE_COUNT; type++)
        for (enum reduce_op op = 0; op < REDUCE_OP_COUNT && type_accumulates_wider(type); op++)
            for (unsigned trial = 0; trial < 16; trial++)
                conversion_trial(type, op, trial % 2 ? CONVERT_TO_F32 : CONVERT_FROM_F32,
                                 trial < 2 ? MAX_SOURCES : 1 + random_below(9),
                                 random_below(trial % 8 < 4 ? 1000 : 70));
}

static void answer_check(enum element_type type, enum reduce_op op, const uint64_t terms[3], uint64_t want)
{
    const void *sources[] = {&terms[0], &terms[1], &terms[2]};
    uint64_t got = 0;
    job_run_plain(&(struct reduce_job){
        .type = type, .op = op, .count = 1, .source_count = 3, .sources = sources, .destination = &got});
    cr_expect(element_same(type, got, want), "type %d, operator %d: %#lx, not %#lx", type, op, got, want);
}

static void float_answer_check(enum element_type type, enum reduce_op op, const double values[4])
{
    uint64_t bits[4];
    for (int i = 0; i < 4; i++)
        bits[i] = element_encode(type, values[i]);
    answer_check(type, op, bits, bits[3]);
}

static void edges_check(void)
{
    static const struct {
        enum element_type type;
        enum reduce_op op;
        uint64_t terms[3], want;
    } answers[] = {
        /* Float averages do not overflow; integer ones divide the wrapped sum, towards zero. */
        {TYPE_F32, REDUCE_AVG, {0x7f7fffff, 0x7f7fffff, 0x7f7fffff}, 0x7f7fffff},
        {TYPE_BF16, REDUCE_AVG, {0x7f7f, 0x7f7f, 0x7f7f}, 0x7f7f},
        {TYPE_I8, REDUCE_AVG, {100, 100, 0}, (uint8_t)-18},
        {TYPE_U8, REDUCE_AVG, {200, 200, 100}, 81},
        {TYPE_I32, REDUCE_AVG, {INT32_MAX, 1, 0}, (uint32_t)(INT32_MIN / 3)},
        {TYPE_U32, REDUCE_AVG, {UINT32_MAX, UINT32_MAX, 1}, UINT32_MAX / 3},
        {TYPE_I64, REDUCE_AVG, {INT64_MAX, 1, 0}, (uint64_t)(INT64_MIN / 3)},
        {TYPE_U64, REDUCE_AVG, {UINT64_MAX, UINT64_MAX, 1}, UINT64_MAX / 3},
        /* fp8 saturates, but only at the end; f16 overflows. */
        {TYPE_E4M3, REDUCE_SUM, {0x7e, 0x7e, 0x7e}, 0x7e},
        {TYPE_E4M3, REDUCE_SUM, {0x7e, 0x7e, 0xfe}, 0x7e},
        {TYPE_E5M2, REDUCE_SUM, {0xfc, 0, 0}, 0xfb},
        {TYPE_E5M2, REDUCE_MAX, {0, 0x7c, 0}, 0x7b},
        {TYPE_F16, REDUCE_SUM, {0x7bff, 0x7bff, 0}, 0x7c00},
        /* 2048 + 1 + 1 is rounded once, and subnormals count. */
        {TYPE_F16, REDUCE_SUM, {0x6800, 0x3c00, 0x3c00}, 0x6801},
        {TYPE_F32, REDUCE_SUM, {1, 2, 3}, 6},
    };
    for (size_t i = 0; i < LENGTH(answers); i++)
        answer_check(answers[i].type, answers[i].op, answers[i].terms, answers[i].want);
    float_answer_check(TYPE_F64, REDUCE_AVG, (double[]){DBL_MAX, DBL_MAX, DBL_MAX, DBL_MAX});
    for (enum element_type type = TYPE_F16; type < TYPE_COUNT; type++) {
        float_answer_check(type, REDUCE_SUM, (double[]){-0.0, -0.0, -0.0, -0.0});
        float_answer_check(type, REDUCE_SUM, (double[]){1, NAN, 1, NAN});
        float_answer_check(type, REDUCE_MAX, (double[]){-0.0, 0.0, 0.0, -0.0});
        float_answer_check(type, REDUCE_MIN, (double[]){0.0, -0.0, -0.0, 0.0});
        float_answer_check(type, REDUCE_MAX, (double[]){NAN, -2, NAN, -2});
        float_answer_check(type, REDUCE_MIN, (double[]){3, NAN, 2, 2});
        float_answer_check(type, REDUCE_MIN, (double[]){NAN, NAN, NAN, NAN});
    }
}

#define ISA_TEST(suite, isa, name)                                                                           \
    Test(suite, name)                                                                                        \
    {                                                                                                        \
        kernels = reduce_kernels_find(isa);                                                                  \
        if (!kernels)                                                                                        \
            cr_skip_test("this CPU lacks " #suite);                                                          \
        name##_check();                                                                                      \
    }

#define ISA_SUITE(suite, isa)                                                                                \
    TestSuite(suite, .init = pages_map, .timeout = 60);                                                      \
    ISA_TEST(suite, isa, random)                                                                             \
    ISA_TEST(suite, isa, modes)                                                                              \
    ISA_TEST(suite, isa, shapes)                                                                             \
    ISA_TEST(suite, isa, encodings)                                                                          \
    ISA_TEST(suite, isa, conversions)                                                                        \
    ISA_TEST(suite, isa, edges)

ISA_SUITE(portable, REDUCE_PORTABLE)
ISA_SUITE(avx2, REDUCE_AVX2)
ISA_SUITE(avx512, REDUCE_AVX512)

Test(reduce, chooses_an_instruction_set, .init = pages_map, .timeout = 60)
{
    modes_check();
}
