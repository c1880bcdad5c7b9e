/* What the vector ALU computes in each lane. Denormals are kept, and rounding is to nearest even. */
#include <math.h>
#include <sys/param.h>

#include "tests/emulator/gpu/instruction.h"
#include "tests/emulator/gpu/values.h"

#define S16(x) sign_extend(x, 16)
#define S24(x) sign_extend(x, 24)
#define S32(x) sign_extend(x, 32)
#define U16(x) low_bits(x, 16)
#define U24(x) low_bits(x, 24)
#define MEDIAN(x, y, z) MAX(MIN(x, y), MIN(MAX(x, y), z))

/* Each byte of `selectors` picks a byte of `bytes`, the sign of a half word, or a constant. */
static uint32_t bytes_permute(uint64_t bytes, uint64_t selectors)
{
    uint32_t result = 0;
    for (int shift = 0; shift < 32; shift += 8) {
        unsigned selector = selectors >> shift & 0xff;
        uint32_t byte = selector == 12 ? 0 : 0xff;
        if (selector < 8)
            byte = bytes >> 8 * selector & 0xff;
        else if (selector < 12)
            byte *= bytes >> (16 * (selector - 8) + 15) & 1;
        result |= byte << shift;
    }
    return result;
}

static int64_t saturate(double value, int64_t least, int64_t most)
{
    return isnan(value) ? 0 : value <= (double)least ? least : value >= (double)most ? most : (int64_t)value;
}

/* A NaN loses, and -0 is less than 0. */
static double smaller(double x, double y)
{
    return x == y && signbit(x) ? x : x == y ? y : fmin(x, y);
}

static double larger(double x, double y)
{
    return -smaller(-x, -y);
}

static uint64_t bf16_round(uint64_t bits)
{
    return isnan(f32(bits)) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* clang-format off */

/* For the 16-bit and 32-bit integer type with that suffix and letter. V gives a source's value. */
#define INTEGER_OPERATIONS(X, suffix, t, V) \
    X(min_##suffix,  t t t,   MIN(V(a), V(b))) \
    X(max_##suffix,  t t t,   MAX(V(a), V(b))) \
    X(min3_##suffix, t t t t, MIN(MIN(V(a), V(b)), V(c))) \
    X(max3_##suffix, t t t t, MAX(MAX(V(a), V(b)), V(c))) \
    X(med3_##suffix, t t t t, MEDIAN(V(a), V(b), V(c))) \
    X(add_##suffix,  t t t,   V(a) + V(b)) \
    X(sub_##suffix,  t t t,   V(a) - V(b))

/*
 * For the floating-point type F. A double holds a product or a sum of narrower types closely enough that
 * rounding twice does no harm. A division is done whole in v_div_fixup, which has both of its operands.
 */
#define FLOAT_OPERATIONS(X, F, t, fused) \
    X(add_##F,       t t t,   F##_bits((double)F(a) + F(b))) \
    X(sub_##F,       t t t,   F##_bits((double)F(a) - F(b))) \
    X(subrev_##F,    t t t,   F##_bits((double)F(b) - F(a))) \
    X(mul_##F,       t t t,   F##_bits((double)F(a) * F(b))) \
    X(fma_##F,       t t t t, F##_bits(fused(F(a), F(b), F(c)))) \
    X(fmaak_##F,     t t t t, F##_bits(fused(F(a), F(b), F(c)))) \
    X(fmamk_##F,     t t t t, F##_bits(fused(F(a), F(b), F(c)))) \
    X(div_fmas_##F,  t t t t, F##_bits(fused(F(a), F(b), F(c)))) \
    X(div_fixup_##F, t t t t, F##_bits((double)F(c) / F(b))) \
    X(min_##F,       t t t,   F##_bits(smaller(F(a), F(b)))) \
    X(max_##F,       t t t,   F##_bits(larger(F(a), F(b)))) \
    X(min3_##F,      t t t t, F##_bits(smaller(smaller(F(a), F(b)), F(c)))) \
    X(max3_##F,      t t t t, F##_bits(larger(larger(F(a), F(b)), F(c)))) \
    X(med3_##F,      t t t t, F##_bits(larger(smaller(F(a), F(b)), smaller(larger(F(a), F(b)), F(c))))) \
    X(rcp_##F,       t t,     F##_bits(1.0 / F(a))) \
    X(sqrt_##F,      t t,     F##_bits(sqrt(F(a)))) \
    X(rsq_##F,       t t,     F##_bits(1 / sqrt(F(a)))) \
    X(exp_##F,       t t,     F##_bits(exp2(F(a)))) \
    X(log_##F,       t t,     F##_bits(log2(F(a)))) \
    X(trunc_##F,     t t,     F##_bits(trunc(F(a)))) \
    X(floor_##F,     t t,     F##_bits(floor(F(a)))) \
    X(ceil_##F,      t t,     F##_bits(ceil(F(a)))) \
    X(rndne_##F,     t t,     F##_bits(nearbyint(F(a)))) \
    X(ldexp_##F,     t t "i", F##_bits(ldexp(F(a), (int)(sizeof F(a) == 2 ? S16(b) : S32(b)))))

/* Name, types and result, from the sources a, b and c. An integer result is cut to its type later. */
#define OPERATIONS(X) \
    X(mov_b32,           "uu",   a) \
    X(mov_b64,           "UU",   a) \
    X(accvgpr_read_b32,  "uu",   a) \
    X(accvgpr_write_b32, "uu",   a) \
    X(accvgpr_mov_b32,   "uu",   a) \
    INTEGER_OPERATIONS(X, u16, "w", U16) \
    INTEGER_OPERATIONS(X, i16, "x", S16) \
    INTEGER_OPERATIONS(X, u32, "u", ) \
    INTEGER_OPERATIONS(X, i32, "i", S32) \
    X(subrev_u16,        "www",  U16(b) - U16(a)) \
    X(subrev_u32,        "uuu",  b - a) \
    X(add3_u32,          "uuuu", a + b + c) \
    X(xad_u32,           "uuuu", (a ^ b) + c) \
    X(sad_u32,           "uuuu", MAX(a, b) - MIN(a, b) + c) \
    X(mul_lo_u16,        "www",  a * b) \
    X(mul_lo_u32,        "uuu",  a * b) \
    X(mul_hi_u32,        "uuu",  a * b >> 32) \
    X(mul_hi_i32,        "iii",  S32(a) * S32(b) >> 32) \
    X(mul_u32_u24,       "uuu",  U24(a) * U24(b)) \
    X(mul_i32_i24,       "iii",  S24(a) * S24(b)) \
    X(mul_hi_u32_u24,    "uuu",  U24(a) * U24(b) >> 32) \
    X(mul_hi_i32_i24,    "iii",  S24(a) * S24(b) >> 32) \
    X(mad_u32_u24,       "uuuu", U24(a) * U24(b) + c) \
    X(mad_i32_i24,       "iiii", S24(a) * S24(b) + S32(c)) \
    X(mad_u32_u16,       "uwwu", U16(a) * U16(b) + c) \
    X(mad_i32_i16,       "ixxi", S16(a) * S16(b) + S32(c)) \
    X(mad_u16,           "wwww", U16(a) * U16(b) + U16(c)) \
    X(mad_i16,           "xxxx", S16(a) * S16(b) + S16(c)) \
    X(mad_legacy_u16,    "wwww", U16(a) * U16(b) + U16(c)) \
    X(not_b32,           "uu",   ~a) \
    X(and_b32,           "uuu",  a & b) \
    X(or_b32,            "uuu",  a | b) \
    X(xor_b32,           "uuu",  a ^ b) \
    X(xnor_b32,          "uuu",  ~(a ^ b)) \
    X(or3_b32,           "uuuu", a | b | c) \
    X(and_or_b32,        "uuuu", (a & b) | c) \
    X(lshlrev_b16,       "www",  b << a % 16) \
    X(lshlrev_b32,       "uuu",  b << a % 32) \
    X(lshlrev_b64,       "UuU",  b << a % 64) \
    X(lshrrev_b16,       "www",  U16(b) >> a % 16) \
    X(lshrrev_b32,       "uuu",  b >> a % 32) \
    X(lshrrev_b64,       "UuU",  b >> a % 64) \
    X(ashrrev_i16,       "xwx",  S16(b) >> a % 16) \
    X(ashrrev_i32,       "iui",  S32(b) >> a % 32) \
    X(ashrrev_i64,       "IuI",  (int64_t)b >> a % 64) \
    X(lshl_add_u32,      "uuuu", (a << b % 32) + c) \
    X(lshl_add_u64,      "UUuU", (a << b % 8) + c) \
    X(add_lshl_u32,      "uuuu", (a + b) << c % 32) \
    X(lshl_or_b32,       "uuuu", a << b % 32 | c) \
    X(alignbit_b32,      "uuuu", (a << 32 | b) >> c % 32) \
    X(alignbyte_b32,     "uuuu", (a << 32 | b) >> c % 4 * 8) \
    X(perm_b32,          "uuuu", bytes_permute(a << 32 | b, c)) \
    X(bfi_b32,           "uuuu", (a & b) | (~a & c)) \
    X(bfm_b32,           "uuu",  low_bits(UINT64_MAX, a % 32) << b % 32) \
    X(bfe_u32,           "uuuu", field_extract(a, b % 32, c % 32, false)) \
    X(bfe_i32,           "iiuu", field_extract(S32(a), b % 32, c % 32, true)) \
    X(bfrev_b32,         "uu",   bits_reverse(a, 32)) \
    X(bcnt_u32_b32,      "uuu",  __builtin_popcountll(a) + b) \
    X(ffbl_b32,          "uu",   zeros_below(a)) \
    X(ffbh_u32,          "uu",   zeros_above(a, 32)) \
    X(ffbh_i32,          "ui",   zeros_above((uint32_t)(S32(a) < 0 ? ~a : a), 32)) \
    X(mbcnt_lo_u32_b32,  "uuu",  __builtin_popcountll(low_bits(a, lane)) + b) \
    X(mbcnt_hi_u32_b32,  "uuu",  __builtin_popcountll(low_bits(a << 32, lane)) + b) \
    FLOAT_OPERATIONS(X, f16, "h", fma) \
    FLOAT_OPERATIONS(X, f32, "f", fmaf) \
    FLOAT_OPERATIONS(X, f64, "d", fma) \
    X(rcp_iflag_f32,     "ff",   f32_bits(1 / f32(a))) \
    X(pack_b32_f16,      "uhh",  U16(a) | b << 16) \
    X(cvt_f16_f32,       "hf",   f16_bits(f32(a))) \
    X(cvt_f16_u16,       "hw",   f16_bits(U16(a))) \
    X(cvt_f16_i16,       "hx",   f16_bits(S16(a))) \
    X(cvt_f32_f16,       "fh",   f32_bits(f16(a))) \
    X(cvt_f32_bf16,      "fh",   U16(a) << 16) \
    X(cvt_f32_f64,       "fd",   f32_bits(f64(a))) \
    X(cvt_f32_u32,       "fu",   f32_bits((uint32_t)a)) \
    X(cvt_f32_i32,       "fi",   f32_bits((int32_t)a)) \
    X(cvt_f32_ubyte0,    "fu",   f32_bits((uint8_t)a)) \
    X(cvt_f32_ubyte1,    "fu",   f32_bits((uint8_t)(a >> 8))) \
    X(cvt_f32_ubyte2,    "fu",   f32_bits((uint8_t)(a >> 16))) \
    X(cvt_f32_ubyte3,    "fu",   f32_bits((uint8_t)(a >> 24))) \
    X(cvt_f64_f32,       "df",   f64_bits(f32(a))) \
    X(cvt_f64_u32,       "du",   f64_bits((uint32_t)a)) \
    X(cvt_f64_i32,       "di",   f64_bits((int32_t)a)) \
    X(cvt_u16_f16,       "wh",   saturate(f16(a), 0, UINT16_MAX)) \
    X(cvt_i16_f16,       "xh",   saturate(f16(a), INT16_MIN, INT16_MAX)) \
    X(cvt_u32_f32,       "uf",   saturate(f32(a), 0, UINT32_MAX)) \
    X(cvt_i32_f32,       "if",   saturate(f32(a), INT32_MIN, INT32_MAX)) \
    X(cvt_u32_f64,       "ud",   saturate(f64(a), 0, UINT32_MAX)) \
    X(cvt_i32_f64,       "id",   saturate(f64(a), INT32_MIN, INT32_MAX)) \
    X(cvt_pk_u16_u32,    "uuu",  MIN(a, UINT16_MAX) | MIN(b, UINT16_MAX) << 16) \
    X(cvt_pk_f16_f32,    "uff",  f16_bits(f32(a)) | f16_bits(f32(b)) << 16) \
    X(cvt_pk_bf16_f32,   "uff",  bf16_round(a) | bf16_round(b) << 16)
/* clang-format on */

#define FUNCTION(name, types, expression)                                                                    \
    static void v_##name(int lanes, uint64_t *restrict results, const uint64_t *restrict first,              \
                         const uint64_t *restrict second, const uint64_t *restrict third)                    \
    {                                                                                                        \
        for (int lane = 0; lane < lanes; lane++) {                                                           \
            uint64_t a = first[lane], b = second[lane], c = third[lane];                                     \
            (void)a, (void)b, (void)c;                                                                       \
            results[lane] = (uint64_t)(expression);                                                          \
        }                                                                                                    \
    }
OPERATIONS(FUNCTION) /* NOLINT(bugprone-narrowing-conversions, performance-type-promotion-in-math-fn) */

#define ROW(name, types, expression) {#name, types, v_##name},
static const struct vector_operation operations[] = {OPERATIONS(ROW)};

const struct vector_operation *vector_operation_find(const char *name)
{
    for (size_t row = 0; row < LENGTH(operations); row++)
        if (strcmp(operations[row].name, name) == 0)
            return &operations[row];
    return NULL;
}
