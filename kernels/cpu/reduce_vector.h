/*
 * Arithmetic and conversions on vectors of VECTOR_BYTES, compiled with the attribute VECTOR_TARGET.
 *
 * A vector of 16-bit or 8-bit floats widens into 2 or 4 *parts*, each a vector of fp32. Which element goes to
 * which part is the format's own business, since its `narrow` undoes its `widen`: most take a part from the
 * same bits of every 32-bit lane, which needs no shuffle. All of this expects rounding to nearest even.
 */
#pragma once

#include "kernels/minifloat.h"

#include <string.h>

#ifndef VECTOR_BYTES
#define VECTOR_BYTES 16
#define VECTOR_TARGET
#endif

#define VECTOR_INLINE static inline VECTOR_TARGET
#define VECTOR_OF(type) type __attribute__((vector_size(VECTOR_BYTES)))

/* Vectors of any element type travel as `vector`, and are cast, keeping their bits, where they are used. */
typedef VECTOR_OF(uint32_t) vector;
typedef VECTOR_OF(int8_t) vector_i8;
typedef VECTOR_OF(uint8_t) vector_u8;
typedef VECTOR_OF(int32_t) vector_i32;
typedef VECTOR_OF(uint32_t) vector_u32;
typedef VECTOR_OF(int64_t) vector_i64;
typedef VECTOR_OF(uint64_t) vector_u64;
typedef VECTOR_OF(float) vector_f32;
typedef VECTOR_OF(double) vector_f64;

/* Repeats the low `bytes` of `bits` over a vector. */
VECTOR_INLINE vector vector_repeat(uint64_t bits, unsigned bytes)
{
    uint64_t mask = UINT64_MAX >> (64 - 8 * bytes);
    return (vector)((vector_u64){0} + (bits & mask) * (UINT64_MAX / mask));
}

VECTOR_INLINE vector vector_select(vector mask, vector set, vector clear)
{
    return (mask & set) | (~mask & clear);
}

/* Marks the lanes above `limit`. Both are below 2^31, which allows the cheaper signed comparison. */
VECTOR_INLINE vector vector_above(vector lanes, uint32_t limit)
{
    return (vector)((vector_i32)lanes > (int32_t)limit);
}

#define DEFINE_BINARY(name, type, expression)                                                                \
    VECTOR_INLINE vector name##_##type(vector earlier, vector later)                                         \
    {                                                                                                        \
        vector_##type a = (vector_##type)earlier, b = (vector_##type)later;                                  \
        return (vector)(expression);                                                                         \
    }

/* Signed integers use the unsigned forms, which wrap. */
#define DEFINE_ARITHMETIC(type)                                                                              \
    DEFINE_BINARY(add, type, (a + b))                                                                        \
    DEFINE_BINARY(multiply, type, (a * b))

/* Only NaN differs from itself. */
#define DEFINE_ORDER(type)                                                                                   \
    DEFINE_BINARY(max, type,                                                                                 \
                  vector_select((vector)((b > a) | (a != (vector_##type)earlier)), later, earlier))          \
    DEFINE_BINARY(min, type, vector_select((vector)((b < a) | (a != (vector_##type)earlier)), later, earlier))

DEFINE_ARITHMETIC(u8)
DEFINE_ARITHMETIC(u32)
DEFINE_ARITHMETIC(u64)
DEFINE_ARITHMETIC(f32)
DEFINE_ARITHMETIC(f64)
DEFINE_ORDER(i8)
DEFINE_ORDER(u8)
DEFINE_ORDER(i32)
DEFINE_ORDER(u32)
DEFINE_ORDER(i64)
DEFINE_ORDER(u64)
DEFINE_ORDER(f32)
DEFINE_ORDER(f64)

/*
 * The last step of an average over `n` sources. CPUs divide only floats as vectors; a float quotient
 * truncates to the integer one as long as the dividend fits the mantissa.
 */
VECTOR_INLINE vector average_bytes(vector sum, unsigned n, bool is_signed)
{
    vector result = {0};
    for (unsigned shift = 0; shift < 32; shift += 8) {
        vector top = sum << (24 - shift);
        vector_i32 byte = is_signed ? (vector_i32)top >> 24 : (vector_i32)(top >> 24);
        vector_f32 quotient = __builtin_convertvector(byte, vector_f32) / (float)n;
        result |= ((vector) __builtin_convertvector(quotient, vector_i32) & 0xff) << shift;
    }
    return result;
}

VECTOR_INLINE vector average_i8(vector sum, unsigned n)
{
    return average_bytes(sum, n, true);
}

VECTOR_INLINE vector average_u8(vector sum, unsigned n)
{
    return average_bytes(sum, n, false);
}

typedef double vector_f64_pair __attribute__((vector_size(2 * VECTOR_BYTES)));

VECTOR_INLINE vector average_i32(vector sum, unsigned n)
{
    vector_f64_pair quotient = __builtin_convertvector((vector_i32)sum, vector_f64_pair) / (double)n;
    return (vector) __builtin_convertvector(quotient, vector_i32);
}

VECTOR_INLINE vector average_u32(vector sum, unsigned n)
{
    return __builtin_convertvector(__builtin_convertvector(sum, vector_f64_pair) / (double)n, vector);
}

VECTOR_INLINE vector average_i64(vector sum, unsigned n)
{
    return (vector)((vector_i64)sum / (int64_t)n);
}

VECTOR_INLINE vector average_u64(vector sum, unsigned n)
{
    return (vector)((vector_u64)sum / (uint64_t)n);
}

/* A float average's sources were scaled down, and so was the divisor. */
VECTOR_INLINE vector average_f32(vector sum, float divisor)
{
    return (vector)((vector_f32)sum / divisor);
}

VECTOR_INLINE vector average_f64(vector sum, float divisor)
{
    return (vector)((vector_f64)sum / (double)divisor);
}

/* The shape of a format with fewer exponent bits than fp32. The last three are magnitudes. */
struct minifloat {
    unsigned bits, mantissa, bias;
    uint32_t finite;   /* the largest finite one */
    uint32_t overflow; /* what larger values round to */
    uint32_t nan;      /* what NaN encodes as */
};

VECTOR_INLINE __attribute__((always_inline)) vector minifloat_widen_part(struct minifloat format,
                                                                         vector packed, unsigned part)
{
    vector top = packed << (32 - format.bits * (part + 1));
    vector magnitude = (top & F32_MAGNITUDE) >> (32 - format.bits);
    vector normal = (magnitude << (23 - format.mantissa)) + ((127 - format.bias) << 23);
    float unit = f32_decode((128 - format.bias - format.mantissa) << 23);
    vector subnormal = (vector)(__builtin_convertvector((vector_i32)magnitude, vector_f32) * unit);
    vector finite = vector_select(vector_above(magnitude, (1U << format.mantissa) - 1), normal, subnormal);
    /* Keeping the mantissa tells infinity from NaN. */
    return (top & ~F32_MAGNITUDE) | (vector_above(magnitude, format.finite) & F32_INFINITY) | finite;
}

VECTOR_INLINE __attribute__((always_inline)) vector minifloat_narrow_part(struct minifloat format,
                                                                          vector wide, unsigned part)
{
    unsigned shift = 23 - format.mantissa;
    uint32_t least_normal = (128 - format.bias) << 23;
    vector magnitude = wide & F32_MAGNITUDE;
    vector rounding = (magnitude >> shift & 1) + ((1U << (shift - 1)) - 1);
    vector normal = (magnitude - ((127 - format.bias) << 23) + rounding) >> shift;
    /* The last bit of this float is worth the least subnormal, so adding it rounds in the right place. */
    uint32_t magic = least_normal + (shift << 23);
    vector subnormal = (vector)((vector_f32)magnitude + f32_decode(magic)) - magic;
    vector code = vector_select(vector_above(magnitude, least_normal), normal, subnormal);
    code = vector_select(vector_above(code, format.finite), (vector){0} + format.overflow, code);
    code |= vector_above(magnitude, F32_INFINITY) & format.nan;
    return (wide >> 31 << (format.bits - 1) | code) << (format.bits * part);
}

/* `narrow` returns the part's elements in their places, and zeros in the others. */
#define DEFINE_MINIFLOAT(name, ...)                                                                          \
    VECTOR_INLINE vector widen_##name(vector packed, unsigned part)                                          \
    {                                                                                                        \
        return minifloat_widen_part((struct minifloat){__VA_ARGS__}, packed, part);                          \
    }                                                                                                        \
    VECTOR_INLINE vector narrow_##name(vector wide, unsigned part)                                           \
    {                                                                                                        \
        return minifloat_narrow_part((struct minifloat){__VA_ARGS__}, wide, part);                           \
    }

DEFINE_MINIFLOAT(f16_lanes, .bits = 16, .mantissa = 10, .bias = 15, .finite = 0x7bff, .overflow = 0x7c00,
                 .nan = 0x7fff)
DEFINE_MINIFLOAT(e4m3, .bits = 8, .mantissa = 3, .bias = 7, .finite = 0x7e, .overflow = 0x7e, .nan = 0x7f)
DEFINE_MINIFLOAT(e5m2, .bits = 8, .mantissa = 2, .bias = 15, .finite = 0x7b, .overflow = 0x7b, .nan = 0x7f)

VECTOR_INLINE vector widen_bf16(vector packed, unsigned part)
{
    return part ? packed & 0xffff0000 : packed << 16;
}

VECTOR_INLINE vector narrow_bf16(vector wide, unsigned part)
{
    vector rounded = wide + 0x7fff + (wide >> 16 & 1);
    rounded = vector_select(vector_above(wide & F32_MAGNITUDE, F32_INFINITY), (vector){0} + F32_NAN, rounded);
    return part ? rounded & 0xffff0000 : rounded >> 16;
}

/* For the types that accumulate as themselves. */
VECTOR_INLINE vector widen_whole(vector packed, unsigned part)
{
    (void)part;
    return packed;
}

VECTOR_INLINE vector narrow_whole(vector wide, unsigned part)
{
    (void)part;
    return wide;
}

/* These two touch only the first `bytes` of the memory, however the instruction set achieves it. */
VECTOR_INLINE vector vector_load_some(const void *from, size_t bytes);
VECTOR_INLINE void vector_store_some(vector value, size_t bytes, void *to);

/* An instruction set that defines VECTOR_MASKED brings its own. */
#ifndef VECTOR_MASKED
static VECTOR_TARGET __attribute__((noinline)) vector vector_load_short(const void *from, size_t bytes)
{
    vector value = {0};
    memcpy(&value, from, bytes);
    return value;
}

static VECTOR_TARGET __attribute__((noinline)) void vector_store_short(vector value, size_t bytes, void *to)
{
    memcpy(to, &value, bytes);
}

typedef vector vector_unaligned __attribute__((aligned(1), may_alias));

VECTOR_INLINE vector vector_load_some(const void *from, size_t bytes)
{
    if (__builtin_expect(bytes == VECTOR_BYTES, 1))
        return *(const vector_unaligned *)from;
    return vector_load_short(from, bytes);
}

VECTOR_INLINE void vector_store_some(vector value, size_t bytes, void *to)
{
    if (__builtin_expect(bytes == VECTOR_BYTES, 1))
        *(vector_unaligned *)to = value;
    else
        vector_store_short(value, bytes, to);
}
#endif
