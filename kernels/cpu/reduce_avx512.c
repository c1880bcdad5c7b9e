/* Reductions with AVX-512 F, BW and DQ. */
#if defined(__x86_64__)
#define VECTOR_BYTES 64
#define VECTOR_TARGET __attribute__((target("avx512f,avx512bw,avx512dq,prfchw")))
#define VECTOR_MASKED

#include "kernels/cpu/reduce_kernels.h"

#include <immintrin.h>

VECTOR_INLINE vector vector_load_some(const void *from, size_t bytes)
{
    if (bytes == VECTOR_BYTES)
        return (vector)_mm512_loadu_si512(from);
    return (vector)_mm512_maskz_loadu_epi8((UINT64_C(1) << bytes) - 1, from);
}

VECTOR_INLINE void vector_store_some(vector value, size_t bytes, void *to)
{
    if (bytes == VECTOR_BYTES)
        _mm512_storeu_si512(to, (__m512i)value);
    else
        _mm512_mask_storeu_epi8(to, (UINT64_C(1) << bytes) - 1, (__m512i)value);
}

VECTOR_INLINE vector widen_f16(vector packed, unsigned part)
{
    __m512i both = (__m512i)packed;
    return (vector)_mm512_cvtph_ps(part ? _mm512_extracti64x4_epi64(both, 1) : _mm512_castsi512_si256(both));
}

VECTOR_INLINE vector narrow_f16(vector wide, unsigned part)
{
    __m256i half = _mm512_maskz_cvtps_ph(0xffff, (__m512)wide, _MM_FROUND_TO_NEAREST_INT);
    return (vector)(part ? _mm512_inserti64x4(_mm512_setzero_si512(), half, 1)
                         : _mm512_zextsi256_si512(half));
}

const struct reduce_kernels reduce_avx512 = REDUCE_KERNELS;
#endif
