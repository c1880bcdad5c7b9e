/* Reductions with AVX2 and F16C. */
#if defined(__x86_64__)
#define VECTOR_BYTES 32
#define VECTOR_TARGET __attribute__((target("avx2,f16c,prfchw")))

#include "kernels/cpu/reduce_kernels.h"

#include <immintrin.h>

VECTOR_INLINE vector widen_f16(vector packed, unsigned part)
{
    __m256i both = (__m256i)packed;
    return (vector)_mm256_cvtph_ps(part ? _mm256_extracti128_si256(both, 1) : _mm256_castsi256_si128(both));
}

VECTOR_INLINE vector narrow_f16(vector wide, unsigned part)
{
    __m128i half = _mm256_cvtps_ph((__m256)wide, _MM_FROUND_TO_NEAREST_INT);
    return (vector)(part ? _mm256_inserti128_si256(_mm256_setzero_si256(), half, 1)
                         : _mm256_zextsi128_si256(half));
}

const struct reduce_kernels reduce_avx2 = REDUCE_KERNELS;
#endif
