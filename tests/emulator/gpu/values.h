/* Views of a register's bits, and the bit operations that scalar and vector instructions share. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define VIEW(name, type)                                                                                     \
    static inline type name(uint64_t bits)                                                                   \
    {                                                                                                        \
        type value;                                                                                          \
        memcpy(&value, &bits, sizeof value);                                                                 \
        return value;                                                                                        \
    }                                                                                                        \
    static inline uint64_t name##_bits(type value)                                                           \
    {                                                                                                        \
        uint64_t bits = 0;                                                                                   \
        memcpy(&bits, &value, sizeof value);                                                                 \
        return bits;                                                                                         \
    }

VIEW(f16, _Float16)
VIEW(f32, float)
VIEW(f64, double)

static inline int64_t sign_extend(uint64_t bits, unsigned width)
{
    return (int64_t)(bits << (64 - width)) >> (64 - width);
}

static inline uint64_t low_bits(uint64_t bits, unsigned width)
{
    return width >= 64 ? bits : bits & (((uint64_t)1 << width) - 1);
}

/* For a signed field, `bits` is already extended to 64 bits. */
static inline uint64_t field_extract(uint64_t bits, unsigned offset, unsigned width, bool is_signed)
{
    if (!is_signed || width == 0)
        return low_bits(bits >> offset, width);
    return (uint64_t)sign_extend((uint64_t)((int64_t)bits >> offset), width < 64 ? width : 64);
}

static inline uint64_t bits_reverse(uint64_t bits, unsigned width)
{
    uint64_t reversed = 0;
    for (unsigned bit = 0; bit < width; bit++)
        reversed |= (bits >> bit & 1) << (width - 1 - bit);
    return reversed;
}

/* These two give -1 if no bit is set. */
static inline int64_t zeros_below(uint64_t bits)
{
    return bits ? __builtin_ctzll(bits) : -1;
}

static inline int64_t zeros_above(uint64_t bits, int width)
{
    return bits ? __builtin_clzll(bits) - (64 - width) : -1;
}
