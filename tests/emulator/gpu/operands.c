/* Reads and writes operands, for one lane or for a whole wavefront. */
#include "tests/emulator/gpu/instruction.h"
#include "tests/emulator/gpu/values.h"

static uint64_t constant_read(const struct operand *operand, char type)
{
    if (operand->kind == OPERAND_REAL && type_is_wide(type))
        return f64_bits(operand->real);
    if (operand->kind == OPERAND_REAL)
        return type == 'h' ? f16_bits((_Float16)operand->real) : f32_bits((float)operand->real);
    uint64_t bits = (uint64_t)operand->integer;
    /* A literal is the high half of a double. */
    if (type == 'd' && operand->literal && bits <= UINT32_MAX)
        return bits << 32;
    return type_is_wide(type) ? bits : (uint32_t)bits;
}

uint64_t operand_read(const struct wave *wave, const struct operand *operand, uint64_t lane, char type)
{
    int index = operand->index;

    switch (operand->kind) {
    case OPERAND_SCALAR:
        return type_is_wide(type) ? pair_read(wave, index) : wave->s[index];
    case OPERAND_VECTOR:
        return wave->v[index][lane] | (type_is_wide(type) ? (uint64_t)wave->v[index + 1][lane] << 32 : 0);
    case OPERAND_SCC:
        return wave->scc;
    default:
        return constant_read(operand, type);
    }
}

void scalar_write(struct wave *wave, const struct operand *operand, uint64_t value)
{
    if (operand->count == 2)
        pair_write(wave, operand->index, value);
    else
        wave->s[operand->index] = (uint32_t)value;
}

static void modifiers_apply(const struct operand *operand, char type, int lanes, uint64_t values[LANES])
{
    struct field field = operand->field;
    uint64_t sign = (uint64_t)1 << (type == 'd' ? 63 : type == 'h' ? 15 : 31);
    uint64_t cleared = operand->absolute ? sign : 0, flipped = operand->negate ? sign : 0;

    for (int lane = 0; field.width && lane < lanes; lane++)
        values[lane] = (uint32_t)field_extract(values[lane], field.shift, field.width, operand->sign_extend);
    for (int lane = 0; (cleared | flipped) && lane < lanes; lane++)
        values[lane] = (values[lane] & ~cleared) ^ flipped;
}

void lanes_read(const struct wave *wave, const struct operand *operand, char type, uint64_t values[LANES])
{
    const uint32_t *low = wave->v[operand->index], *high = wave->v[operand->index + 1];
    int lanes = lanes_in_use(wave);

    if (operand->kind != OPERAND_VECTOR) {
        uint64_t value = operand_read(wave, operand, 0, type);
        for (int lane = 0; lane < lanes; lane++)
            values[lane] = value;
    } else if (type_is_wide(type)) {
        for (int lane = 0; lane < lanes; lane++)
            values[lane] = low[lane] | (uint64_t)high[lane] << 32;
    } else {
        for (int lane = 0; lane < lanes; lane++)
            values[lane] = low[lane];
    }
    modifiers_apply(operand, type, lanes, values);
}

void lanes_write(struct wave *wave, const struct operand *operand, bool preserves,
                 const uint64_t values[LANES])
{
    struct field field = operand->field;
    uint32_t written = (uint32_t)(low_bits(UINT32_MAX, field.width ? field.width : 32) << field.shift);
    uint32_t kept = preserves ? ~written : 0;

    for (int part = 0; part < operand->count; part++) {
        uint32_t *to = wave->v[operand->index + part];
        if (pair_read(wave, EXEC) == UINT64_MAX && !field.width)
            for (int lane = 0; lane < LANES; lane++)
                to[lane] = (uint32_t)(values[lane] >> 32 * part);
        else
            LANE_EACH (lane, wave)
                to[lane] =
                    ((uint32_t)(values[lane] >> 32 * part) << field.shift & written) | (to[lane] & kept);
    }
}

/* BYTE_0 to BYTE_3, WORD_0, WORD_1 or DWORD. */
static void field_take(struct syntax *syntax, const char *modifier, struct operand *operand)
{
    const char *value = modifier_take(syntax, modifier);
    if (!value || value[0] == 'D')
        return;
    uint8_t width = value[0] == 'B' ? 8 : 16;
    operand->field = (struct field){(uint8_t)(width * (value[5] - '0')), width};
}

void fields_bind(struct instruction *instruction, struct syntax *syntax, int first_source)
{
    struct operand *result = instruction->operands, *sources = instruction->operands + first_source;
    int source_count = instruction->operand_count - first_source;

    field_take(syntax, "dst_sel", result);
    field_take(syntax, "src0_sel", &sources[0]);
    field_take(syntax, "src1_sel", &sources[1]);
    const char *unused = modifier_take(syntax, "dst_unused");
    if (unused && strcmp(unused, "UNUSED_SEXT") == 0)
        fatal("UNUSED_SEXT is not emulated: %s", instruction->text);
    instruction->preserves |= unused && strcmp(unused, "UNUSED_PRESERVE") == 0;

    /* The result's bit follows those of the sources. */
    uint32_t high_halves = modifier_bits(syntax, "op_sel", 0);
    for (int index = 0; index <= source_count; index++)
        if (high_halves >> index & 1)
            (index < source_count ? &sources[index] : result)->field = (struct field){16, 16};
}
