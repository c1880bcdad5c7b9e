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

FOR_ONE_TYPE float squares_add(enum element_type type, const char *from, size_t count)
{
    float sum = 0;

    for (size_t index = 0; index < count; index++)
        sum += element_load(type, from, index) * element_load(type, from, index);
    return sum;
}

FOR_ONE_TYPE float row_total(enum element_type type, const char *row, size_t hidden)
{
    size_t per_vector = NORM_VECTOR_BYTES / element_bytes(type), vectors = hidden / per_vector;
    float lanes[NORM_LANES] = {0}, total = 0;

    for (size_t first = 0; first < vectors; first += NORM_LANES)
        for (size_t lane = 0; lane < least(NORM_LANES, vectors - first); lane++)
            lanes[lane] += squares_add(type, row + (first + lane) * NORM_VECTOR_BYTES, per_vector);
    lanes[vectors % NORM_LANES] += squares_add(type, row + vectors * NORM_VECTOR_BYTES, hidden % per_vector);

    for (size_t lane = NORM_COLUMNS; lane < NORM_LANES; lane++)
        lanes[lane % NORM_COLUMNS] += lanes[lane];
    for (size_t column = 0; column < NORM_COLUMNS; column++)
        total += lanes[column];
    return total;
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
        float scale = norm_scale(&norm, row_total(type, row, norm.hidden));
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
