/* The arithmetic of kernels/reduction.h, one element at a time. */
#include "tests/reduce/reference.h"

#include "kernels/minifloat.h"

#include <math.h>
#include <string.h>

union f64_pun {
    double value;
    uint64_t bits;
};

bool element_is_float(enum element_type type)
{
    return type >= TYPE_F16;
}

uint64_t element_read(enum element_type type, const void *buffer, size_t index)
{
    uint64_t bits = 0;
    memcpy(&bits, (const char *)buffer + index * element_bytes(type), element_bytes(type));
    return bits;
}

void element_write(enum element_type type, uint64_t bits, size_t index, void *buffer)
{
    memcpy((char *)buffer + index * element_bytes(type), &bits, element_bytes(type));
}

double element_decode(enum element_type type, uint64_t bits)
{
    switch (type) {
    case TYPE_F16:
        return f16_decode(bits);
    case TYPE_BF16:
        return bf16_decode(bits);
    case TYPE_E4M3:
        return e4m3_decode(bits);
    case TYPE_E5M2:
        return e5m2_decode(bits);
    case TYPE_F32:
        return f32_decode(bits);
    default:
        return (union f64_pun){.bits = bits}.value;
    }
}

uint64_t element_encode(enum element_type type, double value)
{
    switch (type) {
    case TYPE_F16:
        return f16_encode((float)value);
    case TYPE_BF16:
        return bf16_encode((float)value);
    case TYPE_E4M3:
        return e4m3_encode((float)value);
    case TYPE_E5M2:
        return e5m2_encode((float)value);
    case TYPE_F32:
        return f32_encode((float)value);
    default:
        return (union f64_pun){.value = value}.bits;
    }
}

bool element_same(enum element_type type, uint64_t a, uint64_t b)
{
    return a == b ||
           (element_is_float(type) && isnan(element_decode(type, a)) && isnan(element_decode(type, b)));
}

/* One operation on floats, done in a double and then rounded to float, equals that operation done in floats.
 */
static double accumulator_round(enum element_type type, double value)
{
    return type == TYPE_F64 ? value : (double)(float)value;
}

static double float_combine(enum reduce_op op, double earlier, double later)
{
    if (op == REDUCE_MAX)
        return later > earlier || isnan(earlier) ? later : earlier;
    if (op == REDUCE_MIN)
        return later < earlier || isnan(earlier) ? later : earlier;
    return op == REDUCE_PROD ? earlier * later : earlier + later;
}

static uint64_t float_reduce(const struct reduce_job *job, size_t index)
{
    double total = 0, scale = exp2(-ceil(log2(job->source_count)));
    for (unsigned source = 0; source < job->source_count; source++) {
        double term = element_decode(job->type, element_read(job->type, job->sources[source], index));
        if (job->op == REDUCE_AVG)
            term *= scale;
        if (job->op == REDUCE_PREMUL_SUM)
            term *= element_decode(job->type, job->scalars[source]);
        term = accumulator_round(job->type, term);
        total = source ? accumulator_round(job->type, float_combine(job->op, total, term)) : term;
    }
    return element_encode(job->type, job->op == REDUCE_AVG ? total / (job->source_count * scale) : total);
}

/* Wraps to the type's range. */
static __int128 integer_wrap(enum element_type type, uint64_t bits)
{
    __int128 range = (__int128)1 << 8 * element_bytes(type), value = bits & (range - 1);
    bool is_signed = type == TYPE_I8 || type == TYPE_I32 || type == TYPE_I64;
    return is_signed && value >= range / 2 ? value - range : value;
}

static uint64_t integer_combine(const struct reduce_job *job, uint64_t earlier, uint64_t later)
{
    if (job->op == REDUCE_MAX)
        return integer_wrap(job->type, later) > integer_wrap(job->type, earlier) ? later : earlier;
    if (job->op == REDUCE_MIN)
        return integer_wrap(job->type, later) < integer_wrap(job->type, earlier) ? later : earlier;
    return job->op == REDUCE_PROD ? earlier * later : earlier + later;
}

static uint64_t integer_reduce(const struct reduce_job *job, size_t index)
{
    assert(job->source_count > 0);
    uint64_t total = 0;
    for (unsigned source = 0; source < job->source_count; source++) {
        uint64_t term = element_read(job->type, job->sources[source], index);
        if (job->op == REDUCE_PREMUL_SUM)
            term *= job->scalars[source];
        total = source ? integer_combine(job, total, term) : term;
    }
    if (job->op == REDUCE_AVG)
        total = (uint64_t)(integer_wrap(job->type, total) / job->source_count);
    return element_read(job->type, &total, 0);
}

uint64_t reference_reduce(const struct reduce_job *job, size_t index)
{
    return element_is_float(job->type) ? float_reduce(job, index) : integer_reduce(job, index);
}
