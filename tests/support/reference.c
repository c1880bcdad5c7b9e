/* Describes each type by a row of numbers, and reduces in doubles and wide integers. */
#include "tests/support/reference.h"

#include <assert.h>
#include <math.h>
#include <string.h>

union f64_pun {
    double value;
    uint64_t bits;
};

static struct element_format formats[ncclNumTypes] = {
    [ncclInt8] = {"int8", 1, .largest = INT8_MAX},
    [ncclUint8] = {"uint8", 1, .largest = UINT8_MAX},
    [ncclInt32] = {"int32", 4, .largest = INT32_MAX},
    [ncclUint32] = {"uint32", 4, .largest = UINT32_MAX},
    [ncclInt64] = {"int64", 8, .largest = INT64_MAX},
    [ncclUint64] = {"uint64", 8, .largest = UINT64_MAX},
    [ncclFloat16] = {"float16", 2, 10, 15, 0x7bff, 0x7e00, true},
    [ncclFloat32] = {"float32", 4, 23, 127, 0x7f7fffff, 0x7fc00000, true},
    [ncclFloat64] = {"float64", 8, 52, 1023, 0x7fefffffffffffff, 0x7ff8000000000000, true},
    [ncclBfloat16] = {"bfloat16", 2, 7, 127, 0x7f7f, 0x7fc0, true},
    [ncclFloat8e4m3] = {"e4m3", 1, 3, 7, 0x7e, 0x7f, false},
    [ncclFloat8e5m2] = {"e5m2", 1, 2, 15, 0x7b, 0x7e, true},
};

const struct element_format *element_format(unsigned type)
{
    return &formats[type];
}

void element_use_fnuz(void)
{
    formats[ncclFloat8e4m3] = (struct element_format){"e4m3fnuz", 1, 3, 8, 0x7f, 0x80, false};
    formats[ncclFloat8e5m2] = (struct element_format){"e5m2fnuz", 1, 2, 16, 0x7f, 0x80, false};
}

bool element_is_float(unsigned type)
{
    return formats[type].mantissa > 0;
}

uint64_t element_sign(unsigned type)
{
    return (uint64_t)1 << (8 * formats[type].bytes - 1);
}

uint64_t element_read(unsigned type, const void *buffer, size_t index)
{
    uint64_t bits = 0;
    memcpy(&bits, (const char *)buffer + index * formats[type].bytes, formats[type].bytes);
    return bits;
}

void element_write(unsigned type, uint64_t bits, size_t index, void *buffer)
{
    memcpy((char *)buffer + index * formats[type].bytes, &bits, formats[type].bytes);
}

static double power_of_two(int exponent)
{
    return (union f64_pun){.bits = (uint64_t)(exponent + 1023) << 52}.value;
}

double element_decode(unsigned type, uint64_t bits)
{
    if (type == ncclFloat64)
        return (union f64_pun){.bits = bits}.value;
    const struct element_format *format = &formats[type];
    uint64_t magnitude = bits & (element_sign(type) - 1), one = (uint64_t)1 << format->mantissa;
    double sign = bits & element_sign(type) ? -1 : 1;
    if (format->has_infinity && magnitude == format->largest + 1)
        return sign * INFINITY;
    if (magnitude > format->largest || bits == format->nan)
        return NAN;
    int exponent = magnitude < one ? 1 : (int)(magnitude >> format->mantissa);
    uint64_t steps = magnitude < one ? magnitude : one | (magnitude & (one - 1));
    return sign * (double)steps * power_of_two(exponent - format->bias - (int)format->mantissa);
}

/* Counts steps of the spacing that the format has around `magnitude`. A carry lands in the exponent. */
static uint64_t magnitude_encode(const struct element_format *format, double magnitude)
{
    int exponent = (int)((union f64_pun){.value = magnitude}.bits >> 52) - 1023;
    if (exponent > format->bias + 1)
        return UINT64_MAX;
    if (exponent < 1 - format->bias)
        exponent = 1 - format->bias;
    uint64_t steps = (uint64_t)llrint(magnitude * power_of_two((int)format->mantissa - exponent));
    return ((uint64_t)(exponent + format->bias - 1) << format->mantissa) + steps;
}

uint64_t element_encode(unsigned type, double value)
{
    const struct element_format *format = &formats[type];
    if (type == ncclFloat64)
        return (union f64_pun){.value = value}.bits;
    if (isnan(value))
        return format->nan;
    uint64_t bits = magnitude_encode(format, fabs(value));
    if (bits > format->largest)
        bits = format->bytes == 1 ? format->largest : format->largest + 1;
    uint64_t negative = bits | element_sign(type);
    return signbit(value) && negative != format->nan ? negative : bits;
}

bool element_same(unsigned type, uint64_t a, uint64_t b)
{
    return a == b ||
           (element_is_float(type) && isnan(element_decode(type, a)) && isnan(element_decode(type, b)));
}

/* An operation on floats, done in a double and then rounded to float, equals that operation in floats. */
static double accumulator_round(unsigned type, double value)
{
    return type == ncclFloat64 ? value : (double)(float)value;
}

static double float_combine(unsigned op, double earlier, double later)
{
    if (op == ncclMax)
        return later > earlier || isnan(earlier) ? later : earlier;
    if (op == ncclMin)
        return later < earlier || isnan(earlier) ? later : earlier;
    return op == ncclProd ? earlier * later : earlier + later;
}

static uint64_t float_reduce(unsigned type, unsigned op, unsigned count, const uint64_t *terms,
                             const uint64_t *scalars)
{
    double total = 0, scale = 1;
    while (op == ncclAvg && count * scale > 1)
        scale /= 2;
    for (unsigned i = 0; i < count; i++) {
        double factor = op == REFERENCE_PREMUL_SUM ? element_decode(type, scalars[i]) : scale;
        double term = accumulator_round(type, element_decode(type, terms[i]) * factor);
        total = i ? accumulator_round(type, float_combine(op, total, term)) : term;
    }
    return element_encode(type, op == ncclAvg ? accumulator_round(type, total / (count * scale)) : total);
}

/* Wraps to the type's range. */
static __int128 integer_wrap(unsigned type, uint64_t bits)
{
    __int128 range = (__int128)1 << 8 * formats[type].bytes, value = bits & (range - 1);
    return value > formats[type].largest ? value - range : value;
}

static uint64_t integer_combine(unsigned type, unsigned op, uint64_t earlier, uint64_t later)
{
    if (op == ncclMax)
        return integer_wrap(type, later) > integer_wrap(type, earlier) ? later : earlier;
    if (op == ncclMin)
        return integer_wrap(type, later) < integer_wrap(type, earlier) ? later : earlier;
    return op == ncclProd ? earlier * later : earlier + later;
}

static uint64_t integer_reduce(unsigned type, unsigned op, unsigned count, const uint64_t *terms,
                               const uint64_t *scalars)
{
    uint64_t total = 0;
    for (unsigned i = 0; i < count; i++) {
        uint64_t term = op == REFERENCE_PREMUL_SUM ? terms[i] * scalars[i] : terms[i];
        total = i ? integer_combine(type, op, total, term) : term;
    }
    if (op == ncclAvg)
        total = (uint64_t)(integer_wrap(type, total) / count);
    return element_read(type, &total, 0);
}

uint64_t reference_reduce(unsigned type, unsigned op, unsigned count, const uint64_t *terms,
                          const uint64_t *scalars)
{
    assert(count > 0);
    return (element_is_float(type) ? float_reduce : integer_reduce)(type, op, count, terms, scalars);
}

/* The greatest relative error of this many roundings. */
static long double rounding_error(unsigned type, unsigned roundings)
{
    return powl(1 + ldexpl(1, -1 - (int)formats[type].mantissa), roundings) - 1;
}

static long double type_largest(unsigned type)
{
    return element_decode(type, formats[type].largest);
}

/* A narrow type accumulates in fp32, so it is rounded only once for each level of the tree. */
static struct bounds sum_bound(unsigned type, unsigned op, unsigned count, const uint64_t *terms,
                               const uint64_t *scalars)
{
    unsigned roundings = formats[type].bytes < 4 ? 34 - (unsigned)__builtin_clz(count) : 3 * count;
    long double sum = 0, size = 0, tiny = element_decode(type, 1);

    for (unsigned i = 0; i < count; i++) {
        long double term = element_decode(type, terms[i]);
        term *= op == REFERENCE_PREMUL_SUM ? element_decode(type, scalars[i]) : 1;
        sum += term;
        size += fabsl(term);
    }
    long double error = size * rounding_error(type, roundings);
    if (op != ncclAvg)
        return (struct bounds){sum - error - count * tiny, sum + error + count * tiny,
                               !(size + error <= type_largest(type))};
    error = error / count + roundings * tiny / (formats[type].bytes < 4 ? 2 : 1);
    return (struct bounds){sum / count - error, sum / count + error, !isfinite(size)};
}

static struct bounds product_bound(unsigned type, unsigned count, const uint64_t *terms)
{
    long double product = 1, most = 1, error = rounding_error(type, count);

    for (unsigned i = 0; i < count; i++) {
        product *= element_decode(type, terms[i]);
        most *= fmaxl(1, fabs(element_decode(type, terms[i])));
    }
    most *= 1 + error;
    error = fabsl(product) * error + most * count * element_decode(type, 1);
    return (struct bounds){product - error, product + error, !(most <= type_largest(type)) || isnan(product)};
}

struct bounds reference_bound(unsigned type, unsigned op, unsigned count, const uint64_t *terms,
                              const uint64_t *scalars)
{
    if (op == ncclProd)
        return product_bound(type, count, terms);
    if (op != ncclMax && op != ncclMin)
        return sum_bound(type, op, count, terms, scalars);
    double value = element_decode(type, float_reduce(type, op, count, terms, scalars));
    return (struct bounds){value, value, false};
}

struct bounds bounds_add(unsigned type, struct bounds bounds, uint64_t addend)
{
    long double low = bounds.low + element_decode(type, addend),
                high = bounds.high + element_decode(type, addend);
    long double size = fmaxl(fabsl(low), fabsl(high)), error = size * rounding_error(type, 1);

    return (struct bounds){low - error, high + error, bounds.any || !(size + error <= type_largest(type))};
}

bool bounds_hold(unsigned type, struct bounds bounds, uint64_t bits)
{
    double value = element_decode(type, bits);
    return bounds.any || (value >= bounds.low && value <= bounds.high);
}
