/*
 * Conversions between float and the 16-bit and 8-bit floats, for host and device code.
 *
 * Encoders round to nearest even, whatever the rounding and flush-to-zero modes. f16 and bf16 overflow to
 * infinity; fp8 saturates, infinity included. NaN stays NaN. Decoders ignore the bits above the element.
 *
 *   format    mantissa  bias  largest  infinity  NaN
 *   f16       10        15    65504    0x7c00    above infinity
 *   e4m3      3         7     448      none      0x7f, 0xff
 *   e5m2      2         15    57344    0x7c      above infinity
 *   e4m3fnuz  3         8     240      none      0x80, in place of negative zero
 *   e5m2fnuz  2         16    57344    none      0x80, in place of negative zero
 */
#pragma once

#include "kernels/portable.h"

#define F32_MAGNITUDE 0x7fffffffU
#define F32_INFINITY 0x7f800000U
#define F32_NAN 0x7fc00000U

union f32_pun {
    float value;
    uint32_t bits;
};

PORTABLE float f32_decode(uint32_t bits)
{
    union f32_pun pun;
    pun.bits = bits;
    return pun.value;
}

PORTABLE uint32_t f32_encode(float value)
{
    union f32_pun pun;
    pun.value = value;
    return pun.bits;
}

PORTABLE bool f32_is_nan(float value)
{
    return (f32_encode(value) & F32_MAGNITUDE) > F32_INFINITY;
}

PORTABLE uint32_t minifloat_min(uint32_t a, uint32_t b)
{
    return a < b ? a : b;
}

/* The float bits of a finite magnitude. */
PORTABLE uint32_t minifloat_widen(uint32_t magnitude, uint32_t mantissa, uint32_t bias)
{
    uint32_t subnormal = f32_encode((float)magnitude * f32_decode((128 - bias - mantissa) << 23));
    uint32_t normal = (magnitude << (23 - mantissa)) + ((127 - bias) << 23);
    return magnitude >> mantissa ? normal : subnormal;
}

/* The rounded magnitude of `value`, as if the format's exponents had no upper end. */
PORTABLE uint32_t minifloat_narrow(float value, uint32_t mantissa, uint32_t bias)
{
    uint32_t magnitude = f32_encode(value) & F32_MAGNITUDE;
    uint32_t least_normal = 128 - bias;
    uint32_t exponent = minifloat_min(magnitude >> 23, least_normal);
    /* This rebiases a normal result, and leaves a subnormal one with just its leading 1 and its mantissa. */
    uint32_t unrounded = magnitude - (exponent << 23) + (1U << 23);
    uint32_t shift = minifloat_min(23 - mantissa + least_normal - exponent, 31);
    return (unrounded + (1U << (shift - 1)) - 1 + (unrounded >> shift & 1)) >> shift;
}

PORTABLE float f16_decode(uint32_t bits)
{
    uint32_t magnitude = bits & 0x7fff;
    uint32_t special = magnitude >= 0x7c00 ? F32_INFINITY : 0;
    return f32_decode(bits >> 15 << 31 | special | minifloat_widen(magnitude, 10, 15));
}

PORTABLE uint32_t f16_encode(float value)
{
    uint32_t magnitude = minifloat_min(minifloat_narrow(value, 10, 15), 0x7c00);
    return f32_is_nan(value) ? 0x7fff : f32_encode(value) >> 31 << 15 | magnitude;
}

PORTABLE float bf16_decode(uint32_t bits)
{
    return f32_decode(bits << 16);
}

PORTABLE uint32_t bf16_encode(float value)
{
    uint32_t bits = f32_encode(value);
    return f32_is_nan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

PORTABLE float e4m3_decode(uint32_t bits)
{
    uint32_t magnitude = bits & 0x7f;
    return f32_decode(magnitude == 0x7f ? F32_NAN : bits >> 7 << 31 | minifloat_widen(magnitude, 3, 7));
}

PORTABLE uint32_t e4m3_encode(float value)
{
    uint32_t magnitude = minifloat_min(minifloat_narrow(value, 3, 7), 0x7e);
    return f32_is_nan(value) ? 0x7f : f32_encode(value) >> 31 << 7 | magnitude;
}

PORTABLE float e5m2_decode(uint32_t bits)
{
    return f16_decode(bits << 8);
}

PORTABLE uint32_t e5m2_encode(float value)
{
    uint32_t magnitude = minifloat_min(minifloat_narrow(value, 2, 15), 0x7b);
    return f32_is_nan(value) ? 0x7f : f32_encode(value) >> 31 << 7 | magnitude;
}

PORTABLE float fnuz_decode(uint32_t bits, uint32_t mantissa, uint32_t bias)
{
    uint32_t finite = bits >> 7 << 31 | minifloat_widen(bits & 0x7f, mantissa, bias);
    return f32_decode((bits & 0xff) == 0x80 ? F32_NAN : finite);
}

PORTABLE uint32_t fnuz_encode(float value, uint32_t mantissa, uint32_t bias)
{
    uint32_t magnitude = minifloat_min(minifloat_narrow(value, mantissa, bias), 0x7f);
    uint32_t sign = magnitude ? f32_encode(value) >> 31 << 7 : 0;
    return f32_is_nan(value) ? 0x80 : sign | magnitude;
}

PORTABLE float e4m3fnuz_decode(uint32_t bits)
{
    return fnuz_decode(bits, 3, 8);
}

PORTABLE uint32_t e4m3fnuz_encode(float value)
{
    return fnuz_encode(value, 3, 8);
}

PORTABLE float e5m2fnuz_decode(uint32_t bits)
{
    return fnuz_decode(bits, 2, 16);
}

PORTABLE uint32_t e5m2fnuz_encode(float value)
{
    return fnuz_encode(value, 2, 16);
}
