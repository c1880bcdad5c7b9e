/* The arithmetic of kernels/reduction.h on packed elements. */
#pragma once

#include "kernels/gpu/placement.h"
#include "kernels/gpu/platform.cuh"

/* Each format's decode() ignores the bits above the element. */
#define FLOAT_FORMAT(name, width, decoder, encoder)                                                          \
    struct name {                                                                                            \
        static constexpr unsigned BITS = width;                                                              \
        MEMBER float decode(uint32_t bits)                                                                   \
        {                                                                                                    \
            return decoder(bits);                                                                            \
        }                                                                                                    \
        MEMBER uint32_t encode(float value)                                                                  \
        {                                                                                                    \
            return encoder(value);                                                                           \
        }                                                                                                    \
    }

FLOAT_FORMAT(F32, 32, f32_decode, f32_encode);
FLOAT_FORMAT(F16, 16, half_decode, half_encode);
FLOAT_FORMAT(BF16, 16, bf16_decode, bf16_encode);
FLOAT_FORMAT(E4M3, 8, (FP8_IS_FNUZ ? e4m3fnuz_decode : e4m3_decode),
             (FP8_IS_FNUZ ? e4m3fnuz_encode : e4m3_encode));
FLOAT_FORMAT(E5M2, 8, (FP8_IS_FNUZ ? e5m2fnuz_decode : e5m2_decode),
             (FP8_IS_FNUZ ? e5m2fnuz_encode : e5m2_encode));

PORTABLE float reduction_weigh(const struct reduction &reduction, float scale, uint64_t scalar)
{
    return reduction.population ? scale * (float)(uint32_t)scalar : scale;
}

template <typename Real>
PORTABLE Real real_combine(uint32_t op, Real total, Real value)
{
    if (op == REDUCE_MAX || op == REDUCE_MIN)
        return (op == REDUCE_MAX ? value > total : value < total) || total != total ? value : total;
    return op == REDUCE_PROD ? total * value : total + value;
}

/* Flipping `sign`, which is 0 for an unsigned type, orders signed values as unsigned ones. */
template <typename Word>
PORTABLE Word integer_combine(uint32_t op, Word total, Word value, Word sign)
{
    if (op == REDUCE_MAX || op == REDUCE_MIN)
        return ((value ^ sign) > (total ^ sign)) == (op == REDUCE_MAX) ? value : total;
    return op == REDUCE_PROD ? total * value : total + value;
}

PORTABLE double f64_decode(uint64_t bits)
{
    double value;
    __builtin_memcpy(&value, &bits, sizeof(value));
    return value;
}

PORTABLE uint64_t f64_encode(double value)
{
    uint64_t bits;
    __builtin_memcpy(&bits, &value, sizeof(bits));
    return bits;
}

/* The running totals of the elements in 8 bytes: those of 64-bit types in `wide`, others in `narrow`. */
struct Totals {
    uint32_t narrow[8];
    uint64_t wide;
};

/* One source's 8 bytes. */
struct Term {
    uint64_t bits, scalar;
    bool first;
};

template <typename Format>
PORTABLE void floats_add(Totals &totals, const struct reduction &reduction, Term term)
{
    float scale = reduction.op == REDUCE_PREMUL_SUM
                      ? Format::decode((uint32_t)term.scalar)
                      : reduction_weigh(reduction, reduction_scale(reduction), term.scalar);
#pragma unroll
    for (unsigned i = 0; i < 64 / Format::BITS; i++) {
        float value = Format::decode((uint32_t)(term.bits >> i * Format::BITS)) * scale;
        totals.narrow[i] =
            f32_encode(term.first ? value : real_combine(reduction.op, f32_decode(totals.narrow[i]), value));
    }
}

template <typename Format>
PORTABLE uint64_t floats_pack(const Totals &totals)
{
    uint64_t bits = 0;
#pragma unroll
    for (unsigned i = 0; i < 64 / Format::BITS; i++)
        bits |= (uint64_t)Format::encode(f32_decode(totals.narrow[i])) << i * Format::BITS;
    return bits;
}

PORTABLE bool type_is_signed(uint32_t type)
{
    return type == TYPE_I8 || type == TYPE_I32 || type == TYPE_I64;
}

template <unsigned BITS>
PORTABLE void integers_add(Totals &totals, const struct reduction &reduction, Term term)
{
    constexpr uint32_t MASK = ~0u >> (32 - BITS);
    uint32_t scale = reduction.op == REDUCE_PREMUL_SUM ? (uint32_t)term.scalar : 1;
    uint32_t sign = (uint32_t)type_is_signed(reduction.type) << (BITS - 1);
#pragma unroll
    for (unsigned i = 0; i < 64 / BITS; i++) {
        uint32_t value = (uint32_t)(term.bits >> i * BITS) * scale & MASK;
        totals.narrow[i] =
            term.first ? value : integer_combine(reduction.op, totals.narrow[i], value, sign) & MASK;
    }
}

template <unsigned BITS, typename Word>
PORTABLE Word integer_finish(Word total, const struct reduction &reduction)
{
    constexpr Word MASK = ~(Word)0 >> (8 * sizeof(Word) - BITS);
    if (reduction.op != REDUCE_AVG)
        return total;
    bool negative = type_is_signed(reduction.type) && total >> (BITS - 1);
    Word quotient = ((negative ? -total : total) & MASK) / reduction_terms(reduction);
    return (negative ? -quotient : quotient) & MASK;
}

template <unsigned BITS>
PORTABLE uint64_t integers_pack(const Totals &totals, const struct reduction &reduction)
{
    uint64_t bits = 0;
#pragma unroll
    for (unsigned i = 0; i < 64 / BITS; i++)
        bits |= (uint64_t)integer_finish<BITS>(totals.narrow[i], reduction) << i * BITS;
    return bits;
}

PORTABLE void double_add(Totals &totals, const struct reduction &reduction, Term term)
{
    double scale = reduction.op == REDUCE_PREMUL_SUM
                       ? f64_decode(term.scalar)
                       : reduction_weigh(reduction, reduction_scale(reduction), term.scalar);
    double value = f64_decode(term.bits) * scale;
    totals.wide = f64_encode(term.first ? value : real_combine(reduction.op, f64_decode(totals.wide), value));
}

PORTABLE void long_add(Totals &totals, const struct reduction &reduction, Term term)
{
    uint64_t value = reduction.op == REDUCE_PREMUL_SUM ? term.bits * term.scalar : term.bits;
    uint64_t sign = (uint64_t)type_is_signed(reduction.type) << 63;
    totals.wide = term.first ? value : integer_combine(reduction.op, totals.wide, value, sign);
}

PORTABLE void totals_add(Totals &totals, const struct reduction &reduction, Term term)
{
    switch (reduction.type) {
    case TYPE_F32:
        return floats_add<F32>(totals, reduction, term);
    case TYPE_BF16:
        return floats_add<BF16>(totals, reduction, term);
    case TYPE_F16:
        return floats_add<F16>(totals, reduction, term);
    case TYPE_E4M3:
        return floats_add<E4M3>(totals, reduction, term);
    case TYPE_E5M2:
        return floats_add<E5M2>(totals, reduction, term);
    case TYPE_F64:
        return double_add(totals, reduction, term);
    case TYPE_I8:
    case TYPE_U8:
        return integers_add<8>(totals, reduction, term);
    case TYPE_I32:
    case TYPE_U32:
        return integers_add<32>(totals, reduction, term);
    default:
        return long_add(totals, reduction, term);
    }
}

/* Leaves the finished values of narrow floats in `totals`, as fp32. */
PORTABLE uint64_t totals_pack(Totals &totals, const struct reduction &reduction)
{
    float divisor = reduction_divisor(reduction);

    switch (reduction.type) {
    case TYPE_I8:
    case TYPE_U8:
        return integers_pack<8>(totals, reduction);
    case TYPE_I32:
    case TYPE_U32:
        return integers_pack<32>(totals, reduction);
    case TYPE_I64:
    case TYPE_U64:
        return integer_finish<64>(totals.wide, reduction);
    case TYPE_F64:
        return divisor == 1 ? totals.wide : f64_encode(f64_decode(totals.wide) / divisor);
    }
    if (divisor != 1) {
#pragma unroll
        for (uint32_t &total : totals.narrow)
            total = f32_encode(f32_decode(total) / divisor);
    }
    switch (reduction.type) {
    case TYPE_F32:
        return floats_pack<F32>(totals);
    case TYPE_BF16:
        return floats_pack<BF16>(totals);
    case TYPE_F16:
        return floats_pack<F16>(totals);
    case TYPE_E4M3:
        return floats_pack<E4M3>(totals);
    default:
        return floats_pack<E5M2>(totals);
    }
}
