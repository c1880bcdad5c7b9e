/* VOP3P: one operation on both halves of its operands, and fused multiply-add on mixed types. */
#include "tests/emulator/gpu/instruction.h"
#include "tests/emulator/gpu/values.h"

/* `variant` holds these four lists, each with a bit for every source. */
enum list { SELECT_LOW, SELECT_HIGH, NEGATE_LOW, NEGATE_HIGH };

static bool list_has(const struct instruction *instruction, enum list list, int source)
{
    return instruction->variant >> (4 * list + source) & 1;
}

/* A constant is in the low half. */
static void halves_read(const struct wave *wave, const struct instruction *instruction, int source, bool high,
                        uint64_t values[LANES])
{
    const struct operand *operand = &instruction->operands[1 + source];
    unsigned width = 8 * instruction->bytes;
    bool in_register = operand->kind == OPERAND_SCALAR || operand->kind == OPERAND_VECTOR;
    unsigned shift = list_has(instruction, high ? SELECT_HIGH : SELECT_LOW, source) ? width : 0;
    uint64_t sign = (uint64_t)list_has(instruction, high ? NEGATE_HIGH : NEGATE_LOW, source) << (width - 1);

    lanes_read(wave, operand, in_register && width == 32 ? 'U' : instruction->type, values);
    for (int lane = 0, lanes = lanes_in_use(wave); lane < lanes; lane++)
        values[lane] = low_bits(values[lane] >> shift, width) ^ sign;
}

/* Without an operation it is v_pk_mov_b32, which takes one half from each source. */
static void pair_compute(struct wave *wave, const struct instruction *instruction)
{
    const struct vector_operation *operation = instruction->operation;
    uint64_t sources[3][LANES], halves[2][LANES];
    unsigned width = 8 * instruction->bytes;
    int lanes = lanes_in_use(wave);

    for (int half = 0; half < 2 && !operation; half++)
        halves_read(wave, instruction, half, false, halves[half]);
    for (int half = 0; half < 2 && operation; half++) {
        for (int source = 0; source < instruction->operand_count - 1; source++)
            halves_read(wave, instruction, source, half, sources[source]);
        operation->apply(lanes, halves[half], sources[0], sources[1], sources[2]);
    }
    for (int lane = 0; lane < lanes; lane++)
        halves[0][lane] = low_bits(halves[0][lane], width) | halves[1][lane] << width;
    lanes_write(wave, &instruction->operands[0], false, halves[0]);
}

/* Here SELECT_HIGH says that a source has 16 bits, and SELECT_LOW which half they are. */
static void mixed_compute(struct wave *wave, const struct instruction *instruction)
{
    const struct vector_operation *operation = instruction->operation;
    uint64_t sources[3][LANES], results[LANES];

    for (int source = 0; source < 3; source++) {
        struct operand operand = instruction->operands[1 + source];
        bool narrow = list_has(instruction, SELECT_HIGH, source);
        if (narrow && list_has(instruction, SELECT_LOW, source))
            operand.field = (struct field){16, 16};
        lanes_read(wave, &operand, narrow ? 'h' : 'f', sources[source]);
        if (narrow)
            LANE_EACH (lane, wave)
                sources[source][lane] = f32_bits(f16(sources[source][lane]));
    }
    operation->apply(lanes_in_use(wave), results, sources[0], sources[1], sources[2]);
    if (instruction->type == 'h')
        LANE_EACH (lane, wave)
            results[lane] = f16_bits((_Float16)f32(results[lane]));
    lanes_write(wave, &instruction->operands[0], true, results);
}

instruction_run *packed_bind(struct instruction *instruction, struct syntax *syntax)
{
    bool mixed = mnemonic_is(syntax, "v_fma_mix*");
    if (!mixed && !mnemonic_is(syntax, "v_pk_*"))
        return NULL;

    instruction->type = type_of_suffix(syntax->mnemonic);
    instruction->bytes = mnemonic_is(syntax, "*32") ? 4 : 2;
    instruction->variant = modifier_bits(syntax, "op_sel", 0) << 4 * SELECT_LOW |
                           modifier_bits(syntax, "op_sel_hi", mixed ? 0 : 7) << 4 * SELECT_HIGH |
                           modifier_bits(syntax, "neg_lo", 0) << 4 * NEGATE_LOW |
                           modifier_bits(syntax, "neg_hi", 0) << 4 * NEGATE_HIGH;
    if (mnemonic_is(syntax, "v_pk_mov_b32"))
        return pair_compute;
    if (mixed && instruction->type == 'h')
        instruction->operands[0].field = (struct field){mnemonic_is(syntax, "*mixhi*") ? 16 : 0, 16};
    instruction->operation = vector_operation_find(mixed ? "fma_f32" : syntax->mnemonic + strlen("v_pk_"));
    return !instruction->operation ? NULL : mixed ? mixed_compute : pair_compute;
}
