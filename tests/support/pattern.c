/* Shapes random bits into elements of each kind. */
#include "tests/support/pattern.h"

#include "tests/support/random.h"
#include "tests/support/reference.h"

#include <string.h>

uint64_t pattern_key(uint64_t key, uint64_t number)
{
    return random_mix(key + (number + 1) * 0x9e3779b97f4a7c15);
}

static uint64_t integer_shape(unsigned type, enum data data, uint64_t bits)
{
    uint64_t largest = element_format(type)->largest, sign = element_sign(type);
    const uint64_t specials[] = {0, 1, 2, UINT64_MAX, sign, sign - 1, sign + 1, largest - 1};
    switch (data) {
    case DATA_SPECIAL:
        return specials[bits % 8];
    case DATA_HUGE:
        return largest - bits % 32;
    case DATA_TINY:
        return bits % 15 - 7;
    default:
        return bits;
    }
}

static uint64_t float_shape(unsigned type, enum data data, uint64_t bits)
{
    const struct element_format *format = element_format(type);
    uint64_t binade = (uint64_t)1 << format->mantissa, one = (uint64_t)format->bias * binade;
    uint64_t sign = bits >> 63 ? element_sign(type) : 0;
    const uint64_t specials[] = {0,          1, binade, one, one + 1, format->largest, format->largest + 1,
                                 format->nan};
    switch (data) {
    case DATA_ORDINARY:
        return sign | (one - 3 * binade + bits % (6 * binade));
    case DATA_SPECIAL:
        return sign | specials[bits % 8];
    case DATA_HUGE:
        return (bits >> 61 ? 0 : element_sign(type)) | (format->largest - bits % binade);
    case DATA_TINY:
        return sign | bits % (3 * binade);
    default:
        return bits;
    }
}

uint64_t pattern_element(unsigned type, enum data data, uint64_t key, size_t index)
{
    uint64_t bits = pattern_key(key, index % PATTERN_PERIOD);
    bits = element_is_float(type) ? float_shape(type, data, bits) : integer_shape(type, data, bits);
    return bits & (2 * element_sign(type) - 1);
}

void pattern_repeat(unsigned type, size_t count, void *elements)
{
    size_t bytes = element_format(type)->bytes;
    for (size_t done = PATTERN_PERIOD; done < count; done *= 2)
        memcpy((char *)elements + done * bytes, elements,
               (count - done < done ? count - done : done) * bytes);
}
