/* The vector ALU: the operations of vector_operations.c, and those that also read or write a mask of lanes.
 */
#include <stdio.h>
#include <sys/param.h>

#include "tests/emulator/gpu/instruction.h"
#include "tests/emulator/gpu/values.h"

/* Integers saturate, and floating point is kept between 0 and 1. */
static uint64_t clamped(char type, uint64_t value)
{
    switch (type) {
    case 'w':
    case 'u':
        return (uint64_t)MIN(MAX((int64_t)value, 0), type == 'w' ? UINT16_MAX : UINT32_MAX);
    case 'x':
        return (uint64_t)MIN(MAX((int64_t)value, INT16_MIN), INT16_MAX);
    case 'i':
        return (uint64_t)MIN(MAX((int64_t)value, INT32_MIN), INT32_MAX);
    case 'h':
        return f16(value) > 0 ? MIN(value, f16_bits(1)) : 0;
    case 'f':
        return f32(value) > 0 ? MIN(value, f32_bits(1)) : 0;
    default:
        return f64(value) > 0 ? MIN(value, f64_bits(1)) : 0;
    }
}

static void compute(struct wave *wave, const struct instruction *instruction)
{
    const struct vector_operation *operation = instruction->operation;
    uint64_t sources[3][LANES], results[LANES];

    for (int index = 1; operation->types[index]; index++)
        lanes_read(wave, &instruction->operands[index], operation->types[index], sources[index - 1]);
    operation->apply(lanes_in_use(wave), results, sources[0], sources[1], sources[2]);
    if (instruction->clamp)
        LANE_EACH (lane, wave)
            results[lane] = clamped(operation->types[0], results[lane]);
    lanes_write(wave, &instruction->operands[0], instruction->preserves, results);
}

static void choose(struct wave *wave, const struct instruction *instruction)
{
    uint64_t a[LANES], b[LANES], mask = operand_read(wave, &instruction->operands[3], 0, 'U');

    lanes_read(wave, &instruction->operands[1], 'f', a);
    lanes_read(wave, &instruction->operands[2], 'f', b);
    for (uint64_t lane = 0, lanes = (uint64_t)lanes_in_use(wave); lane < lanes; lane++)
        a[lane] ^= (a[lane] ^ b[lane]) & -(mask >> lane & 1);
    lanes_write(wave, &instruction->operands[0], instruction->preserves, a);
}

/* `variant` is the truth table, for a, b and c as the bits of its index. */
static void truth_table(struct wave *wave, const struct instruction *instruction)
{
    uint64_t sources[3][LANES], results[LANES] = {0};

    for (int index = 0; index < 3; index++)
        lanes_read(wave, &instruction->operands[1 + index], 'u', sources[index]);
    for (uint64_t row = 0; row < 8; row++)
        for (int lane = 0, lanes = lanes_in_use(wave); instruction->variant >> row & 1 && lane < lanes;
             lane++)
            results[lane] |= (sources[0][lane] ^ ((row >> 2 & 1) - 1)) &
                             (sources[1][lane] ^ ((row >> 1 & 1) - 1)) & (sources[2][lane] ^ ((row & 1) - 1));
    lanes_write(wave, &instruction->operands[0], instruction->preserves, results);
}

/* The operands are the result, the carries out, two sources and perhaps the carries in. */
enum { ADDS, SUBTRACTS, SUBTRACTS_REVERSED };

static void carry(struct wave *wave, const struct instruction *instruction)
{
    const struct operand *operands = instruction->operands;
    bool reversed = instruction->variant == SUBTRACTS_REVERSED, adds = instruction->variant == ADDS;
    uint64_t a[LANES], b[LANES], in = operand_read(wave, &operands[4], 0, 'U'), out = 0;

    lanes_read(wave, &operands[2 + reversed], 'u', a);
    lanes_read(wave, &operands[3 - reversed], 'u', b);
    for (uint64_t lane = 0, lanes = (uint64_t)lanes_in_use(wave); lane < lanes; lane++) {
        uint64_t term = b[lane] + (in >> lane & 1);
        a[lane] += adds ? term : -term;
        out |= (a[lane] >> 32 & 1) << lane;
    }
    lanes_write(wave, &operands[0], instruction->preserves, a);
    scalar_write(wave, &operands[1], out & pair_read(wave, EXEC));
}

static void multiply_add_wide(struct wave *wave, const struct instruction *instruction)
{
    const struct operand *operands = instruction->operands;
    uint64_t a[LANES], b[LANES], c[LANES], out = 0;

    lanes_read(wave, &operands[2], 'u', a);
    lanes_read(wave, &operands[3], 'u', b);
    lanes_read(wave, &operands[4], 'U', c);
    LANE_EACH (lane, wave) {
        __int128 sum = instruction->type == 'i'
                           ? (__int128)sign_extend(a[lane], 32) * (int32_t)b[lane] + (int64_t)c[lane]
                           : (__int128)a[lane] * b[lane] + c[lane];
        c[lane] = (uint64_t)sum;
        out |= (uint64_t)(sum >> 64 & 1) << lane;
    }
    lanes_write(wave, &operands[0], false, c);
    scalar_write(wave, &operands[1], out);
}

/* It scales nothing, since v_div_fixup does the whole division. */
static void division_scale(struct wave *wave, const struct instruction *instruction)
{
    uint64_t values[LANES];

    lanes_read(wave, &instruction->operands[2], instruction->type, values);
    lanes_write(wave, &instruction->operands[0], false, values);
    scalar_write(wave, &instruction->operands[1], 0);
}

static instruction_run *two_results_bind(struct instruction *instruction, struct syntax *syntax)
{
    fields_bind(instruction, syntax, 2);
    instruction->type = type_of_suffix(syntax->mnemonic);
    instruction->variant = mnemonic_is(syntax, "v_add*")  ? ADDS
                           : mnemonic_is(syntax, "*rev*") ? SUBTRACTS_REVERSED
                                                          : SUBTRACTS;
    return mnemonic_is(syntax, "v_mad*")   ? multiply_add_wide
           : mnemonic_is(syntax, "v_div*") ? division_scale
                                           : carry;
}

/* A result of 16 bits clears the other half of its register, except in the instructions that have op_sel. */
static void half_result_bind(struct instruction *instruction, const struct syntax *syntax)
{
    if (!instruction->operands[0].field.width)
        instruction->operands[0].field.width = 16;
    instruction->preserves |= mnemonic_is(syntax, "v_@(@(mad|fma|m??3|div_fixup)_?16|@(add|sub)_i16)");
}

instruction_run *vector_bind(struct instruction *instruction, struct syntax *syntax)
{
    char name[TEXT_BYTES];

    if (!mnemonic_is(syntax, "v_*"))
        return NULL;
    if (mnemonic_is(syntax, "v_@(*_co_u32|mad_?64_?32|div_scale_*)"))
        return two_results_bind(instruction, syntax);
    fields_bind(instruction, syntax, 1);
    if (mnemonic_is(syntax, "v_cndmask_b32"))
        return choose;
    if (mnemonic_is(syntax, "v_bitop3_b*")) {
        instruction->variant = (uint32_t)modifier_number(syntax, "bitop3");
        if (mnemonic_is(syntax, "*16"))
            half_result_bind(instruction, syntax);
        return truth_table;
    }
    snprintf(name, sizeof name, "%s", syntax->mnemonic + 2);
    if (mnemonic_is(syntax, "v_fmac_*")) {
        snprintf(name, sizeof name, "fma%s", strrchr(syntax->mnemonic, '_'));
        instruction->operands[3] = instruction->operands[0];
    }
    const struct vector_operation *operation = instruction->operation = vector_operation_find(name);
    if (operation && strchr("wxh", operation->types[0]))
        half_result_bind(instruction, syntax);
    instruction->clamp = modifier_take(syntax, "clamp");
    return operation ? compute : NULL;
}
