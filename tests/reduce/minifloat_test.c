/* Checks the small floats' conversions against the formats' definitions, worked out in doubles. */
#include "kernels/minifloat.h"

#include <criterion/criterion.h>
#include <fenv.h>
#include <float.h>
#include <math.h>

enum flavour { IEEE, IEEE_SATURATING, NO_INFINITY, FNUZ };

struct format {
    float (*decode)(uint32_t bits);
    uint32_t (*encode)(float value);
    int bits, mantissa, bias;
    enum flavour flavour;
    double largest;
};

static uint32_t format_sign(const struct format *format)
{
    return 1U << (format->bits - 1);
}

/* What a magnitude would be worth if none were special. */
static double format_magnitude(const struct format *format, uint32_t code)
{
    int exponent = (int)(code >> format->mantissa);
    double fraction = ldexp(code % (1U << format->mantissa), -format->mantissa);
    return exponent ? ldexp(1 + fraction, exponent - format->bias) : ldexp(fraction, 1 - format->bias);
}

static double format_value(const struct format *format, uint32_t code)
{
    uint32_t sign = format_sign(format);
    double value = format_magnitude(format, code % sign);
    if (format->flavour == FNUZ && code == sign)
        return NAN;
    if (value > format->largest)
        value = code % (1U << format->mantissa) ? NAN : INFINITY;
    return code & sign ? -value : value;
}

static void decode_check(const struct format *format)
{
    for (uint32_t code = 0; code < 1U << format->bits; code++) {
        float want = (float)format_value(format, code),
              got = format->decode(code | code * 77 << format->bits);
        if (isnan(want) ? !isnan(got) : f32_encode(got) != f32_encode(want))
            cr_assert_fail("%#x decodes as %a, not %a", code, got, want);
    }
}

/* Checks a positive value and its negation. */
static void encode_expect(const struct format *format, float value, uint32_t code)
{
    uint32_t negated = format->flavour == FNUZ && !code ? 0 : code | format_sign(format);
    if (format->encode(value) != code || format->encode(-value) != negated)
        cr_assert_fail("+-%a encodes as %#x and %#x, not %#x and %#x", value, format->encode(value),
                       format->encode(-value), code, negated);
}

static void encode_check(const struct format *format)
{
    uint32_t above = 0;
    for (uint32_t code = 0; format_magnitude(format, code) <= format->largest; code++) {
        double value = format_magnitude(format, code);
        float tie = (float)((value + format_magnitude(format, code + 1)) / 2);
        above = value < format->largest || format->flavour == IEEE ? code + 1 : code;
        encode_expect(format, (float)value, code);
        encode_expect(format, nextafterf((float)value, 0), code);
        encode_expect(format, nextafterf((float)value, INFINITY), code);
        encode_expect(format, nextafterf(tie, 0), code);
        encode_expect(format, tie, code % 2 ? above : code);
        encode_expect(format, nextafterf(tie, INFINITY), above);
    }
    for (int exponent = -149; exponent < 1 - format->bias - format->mantissa; exponent++)
        encode_expect(format, ldexpf(1, exponent), 0);
    for (int exponent = ilogb(format->largest) + 1; exponent < 128; exponent++)
        encode_expect(format, ldexpf(1, exponent), above);
    encode_expect(format, FLT_MAX, above);
    encode_expect(format, INFINITY, above);
}

static void nan_check(const struct format *format)
{
    static const uint32_t nans[] = {0x7f800001, 0x7fc00000, 0x7fffffff, 0xff800001, 0xffffffff};
    for (size_t i = 0; i < sizeof nans / sizeof *nans; i++) {
        uint32_t code = format->encode(f32_decode(nans[i]));
        cr_assert(code >> format->bits == 0 && isnan(format_value(format, code)), "%#x became %#x", nans[i],
                  code);
    }
}

static void format_check(const struct format *format)
{
    static const int modes[] = {FE_UPWARD, FE_TOWARDZERO, FE_TONEAREST};
    for (size_t i = 0; i < sizeof modes / sizeof *modes; i++) {
        cr_assert_eq(fesetround(modes[i]), 0);
        decode_check(format);
        encode_check(format);
        nan_check(format);
    }
}

TestSuite(minifloat, .timeout = 60);

#define FORMAT_TEST(name, ...)                                                                               \
    Test(minifloat, name)                                                                                    \
    {                                                                                                        \
        format_check(&(struct format){name##_decode, name##_encode, __VA_ARGS__});                           \
    }

FORMAT_TEST(f16, 16, 10, 15, IEEE, 65504)
FORMAT_TEST(bf16, 16, 7, 127, IEEE, 0x1.fep127)
FORMAT_TEST(e4m3, 8, 3, 7, NO_INFINITY, 448)
FORMAT_TEST(e5m2, 8, 2, 15, IEEE_SATURATING, 57344)
FORMAT_TEST(e4m3fnuz, 8, 3, 8, FNUZ, 240)
FORMAT_TEST(e5m2fnuz, 8, 2, 16, FNUZ, 57344)
