/* Moves between the lanes of a wavefront, and between a lane and a scalar register. */
#include "tests/emulator/gpu/instruction.h"

static uint64_t lane_named(const struct wave *wave, const struct instruction *instruction)
{
    return operand_read(wave, &instruction->operands[2], 0, 'u') % LANES;
}

static void first_lane_read(struct wave *wave, const struct instruction *instruction)
{
    uint64_t lane = (uint64_t)lowest_lane(pair_read(wave, EXEC));
    scalar_write(wave, &instruction->operands[0], operand_read(wave, &instruction->operands[1], lane, 'u'));
}

static void lane_read(struct wave *wave, const struct instruction *instruction)
{
    uint64_t lane = lane_named(wave, instruction);
    scalar_write(wave, &instruction->operands[0], operand_read(wave, &instruction->operands[1], lane, 'u'));
}

static void lane_write(struct wave *wave, const struct instruction *instruction)
{
    wave->v[instruction->operands[0].index][lane_named(wave, instruction)] =
        (uint32_t)operand_read(wave, &instruction->operands[1], 0, 'u');
}

static void registers_swap(struct wave *wave, const struct instruction *instruction)
{
    uint64_t first[LANES], second[LANES];

    lanes_read(wave, &instruction->operands[0], 'u', first);
    lanes_read(wave, &instruction->operands[1], 'u', second);
    lanes_write(wave, &instruction->operands[0], false, second);
    lanes_write(wave, &instruction->operands[1], false, first);
}

/* Each lane names another by a byte address, and pulls from it if `variant` is set, or else pushes to it. */
static void permute(struct wave *wave, const struct instruction *instruction)
{
    const uint32_t *addresses = wave->v[instruction->operands[1].index];
    const uint32_t *values = wave->v[instruction->operands[2].index];
    uint64_t results[LANES] = {0};

    LANE_EACH (lane, wave) {
        uint64_t other = (addresses[lane] + (uint64_t)instruction->offsets[0]) / 4 % LANES;
        if (!instruction->variant)
            results[other] = values[lane];
        else if (pair_read(wave, EXEC) >> other & 1)
            results[lane] = values[other];
    }
    lanes_write(wave, &instruction->operands[0], false, results);
}

instruction_run *cross_lane_bind(struct instruction *instruction, struct syntax *syntax)
{
    if (mnemonic_is(syntax, "v_readfirstlane_b32"))
        return first_lane_read;
    if (mnemonic_is(syntax, "v_readlane_b32"))
        return lane_read;
    if (mnemonic_is(syntax, "v_writelane_b32"))
        return lane_write;
    if (mnemonic_is(syntax, "v_swap_b32"))
        return registers_swap;
    if (!mnemonic_is(syntax, "ds_?(b)permute_b32"))
        return NULL;
    instruction->variant = mnemonic_is(syntax, "ds_bpermute_b32");
    instruction->offsets[0] = modifier_number(syntax, "offset");
    return permute;
}
