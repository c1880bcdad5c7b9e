#include "kernels/cpu/norm.h"

#include "kernels/minifloat.h"
#include "kernels/reduction.h"

/* Inlined for each type, so that the loops are vectorised. */
#define FOR_ONE_TYPE static inline __attribute__((always_inline))

FOR_ONE_TYPE float element_load(enum element_type type, const char *from, size_t index)
{
    if (type == TYPE_F32)
        return ((const float *)from)[index];
    uint16_t bits = ((const uint16_t *)from)[index];
    return type == TYPE_BF16 ? bf16_decode(bits) : f16_decode(bits);
}

FOR_ONE_TYPE void element_store(enum element_type type, float value, char *to, size_t index)
{
    if (type == TYPE_F32)
        ((float *)to)[index] = value;
    else
        ((uint16_t *)to)[index] = (uint16_t)(type == TYPE_BF16 ? bf16_encode(value) : f16_encode(value));
}

/* Overwrites `values`, which has room for one more. */
static float pairs_add(float *values, size_t count)
{
    for (; count > 1; count = (count + 1) / 2) {
        values[count] = 0;
        for (size_t index = 0; index < (count + 1) / 2; index++)
            values[index] = values[2 * index] + values[2 * index + 1];
    }
    return values[0];
}

FOR_ONE_TYPE float part_total(enum element_type type, const char *part, size_t count)
{
    enum { AT_ONCE = 512 };
    float squares[AT_ONCE + 1], sums[NORM_PART_BYTES / 2 / AT_ONCE + 1];
    size_t sum_count = 0;

    for (size_t first = 0; first < count; first += AT_ONCE) {
        size_t taken = least(count - first, AT_ONCE);
        for (size_t index = 0; index < taken; index++)
            squares[index] =
                element_load(type, part, first + index) * element_load(type, part, first + index);
        sums[sum_count++] = pairs_add(squares, taken);
    }
    return pairs_add(sums, sum_count);
}

FOR_ONE_TYPE void rows_run(enum element_type type, const struct norm norm)
{
    size_t row_bytes = norm.hidden * element_bytes(type);

    for (size_t at = 0; at < norm.rows * row_bytes; at += row_bytes) {
        char *row = norm.residual_out + at;
        for (size_t index = 0; index < norm.hidden; index++)
            element_store(type,
                          element_load(type, norm.sum + at, index) +
                              element_load(type, norm.residual + at, index),
                          row, index);
        float total = 0;
        for (size_t done = 0; done < row_bytes; done += NORM_PART_BYTES)
            total +=
                part_total(type, row + done, least(row_bytes - done, NORM_PART_BYTES) / element_bytes(type));
        float scale = norm_scale(&norm, total);
        for (size_t index = 0; index < norm.hidden; index++)
            element_store(type,
                          element_load(type, row, index) * scale * element_load(type, norm.weight, index),
                          norm.out + at, index);
    }
}

void cpu_norm(const struct norm *norm)
{
    if (norm->type == TYPE_F32)
        rows_run(TYPE_F32, *norm);
    else if (norm->type == TYPE_BF16)
        rows_run(TYPE_BF16, *norm);
    else
        rows_run(TYPE_F16, *norm);
}
