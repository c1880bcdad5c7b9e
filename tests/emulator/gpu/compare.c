/* Scalar and vector comparisons of `type`. `variant` is the set of relations that make one true. */
#include "tests/emulator/gpu/instruction.h"
#include "tests/emulator/gpu/values.h"

enum { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8, WRITES_EXEC = 16 };

/* By their sets. Integers have other names for two of them. */
static const char *const conditions[] = {"f", "lt",  "eq",  "le",  "gt",  "lg",  "ge",  "o",
                                         "u", "nge", "nlg", "ngt", "nle", "neq", "nlt", "tru"};

#define RELATE(x, y) ((x) < (y) ? LESS : (x) == (y) ? EQUAL : (x) > (y) ? GREATER : UNORDERED)

static inline unsigned relation(char type, uint64_t a, uint64_t b)
{
    switch (type) {
    case 'w':
        return RELATE((uint16_t)a, (uint16_t)b);
    case 'x':
        return RELATE((int16_t)a, (int16_t)b);
    case 'i':
        return RELATE((int32_t)a, (int32_t)b);
    case 'I':
        return RELATE((int64_t)a, (int64_t)b);
    case 'h':
        return RELATE(f16(a), f16(b));
    case 'f':
        return RELATE(f32(a), f32(b));
    case 'd':
        return RELATE(f64(a), f64(b));
    default:
        return RELATE(a, b);
    }
}

/* The bit of v_cmp_class's mask: two kinds of NaN, then from negative to positive infinity. */
static unsigned class_of(char type, uint64_t bits)
{
    unsigned width = type == 'h'   ? 16
                     : type == 'f' ? 32
                                   : 64,
             fraction = type == 'h'   ? 10
                        : type == 'f' ? 23
                                      : 52;
    uint64_t magnitude = low_bits(bits, width - 1), infinity = low_bits(UINT64_MAX << fraction, width - 1);

    if (magnitude > infinity)
        return bits >> (fraction - 1) & 1;
    unsigned size = magnitude == infinity ? 3 : magnitude >> fraction ? 2 : magnitude != 0;
    return bits >> (width - 1) & 1 ? 5 - size : 6 + size;
}

static void scalar_compare(struct wave *wave, const struct instruction *instruction)
{
    char type = instruction->type;
    wave->scc = instruction->variant & relation(type, operand_read(wave, &instruction->operands[0], 0, type),
                                                operand_read(wave, &instruction->operands[1], 0, type));
}

/* `variant` is the value that the bit should have. */
static void bit_compare(struct wave *wave, const struct instruction *instruction)
{
    uint64_t bit =
        operand_read(wave, &instruction->operands[1], 0, 'u') % (instruction->type == 'U' ? 64 : 32);
    uint64_t value = operand_read(wave, &instruction->operands[0], 0, instruction->type);
    wave->scc = (value >> bit & 1) == instruction->variant;
}

static void mask_write(struct wave *wave, const struct instruction *instruction, uint64_t mask)
{
    mask &= pair_read(wave, EXEC);
    scalar_write(wave, &instruction->operands[0], mask);
    if (instruction->variant & WRITES_EXEC)
        pair_write(wave, EXEC, mask);
}

static void vector_compare(struct wave *wave, const struct instruction *instruction)
{
    uint64_t a[LANES], b[LANES], mask = 0, wanted = instruction->variant;
    char type = instruction->type;
    int lanes = lanes_in_use(wave);

    lanes_read(wave, &instruction->operands[1], type, a);
    lanes_read(wave, &instruction->operands[2], type, b);
    /* The commonest types have a loop that the compiler can vectorize. */
    if (type == 'u' || type == 'U')
        for (uint64_t lane = 0; lane < (uint64_t)lanes; lane++)
            mask |= (wanted >> ((uint64_t)(a[lane] >= b[lane]) + (a[lane] > b[lane])) & 1) << lane;
    else
        for (int lane = 0; lane < lanes; lane++)
            mask |= (uint64_t)((wanted & relation(type, a[lane], b[lane])) != 0) << lane;
    mask_write(wave, instruction, mask);
}

static void class_compare(struct wave *wave, const struct instruction *instruction)
{
    uint64_t values[LANES], classes[LANES], mask = 0;

    lanes_read(wave, &instruction->operands[1], instruction->type, values);
    lanes_read(wave, &instruction->operands[2], 'u', classes);
    LANE_EACH (lane, wave)
        mask |= (classes[lane] >> class_of(instruction->type, values[lane]) & 1) << lane;
    mask_write(wave, instruction, mask);
}

static uint32_t condition_parse(const struct syntax *syntax)
{
    const char *name = strchr(syntax->mnemonic + 2, '_') + 1;
    size_t length = strcspn(name, "_");

    for (uint32_t set = 0; set < LENGTH(conditions); set++)
        if (strlen(conditions[set]) == length && strncmp(conditions[set], name, length) == 0)
            return set;
    return mnemonic_is(syntax, "*_ne_*") ? LESS | GREATER : LESS | EQUAL | GREATER;
}

instruction_run *compare_bind(struct instruction *instruction, struct syntax *syntax)
{
    if (!mnemonic_is(syntax, "[sv]_?(bit)cmp*"))
        return NULL;
    instruction->type = type_of_suffix(syntax->mnemonic);
    if (mnemonic_is(syntax, "s_bitcmp*")) {
        instruction->variant = mnemonic_is(syntax, "s_bitcmp1*");
        return bit_compare;
    }
    instruction->variant = condition_parse(syntax) | (mnemonic_is(syntax, "v_cmpx*") ? WRITES_EXEC : 0);
    if (mnemonic_is(syntax, "s_cmpk_*_i32"))
        instruction->operands[1].integer = (int16_t)instruction->operands[1].integer;
    if (mnemonic_is(syntax, "s_*"))
        return scalar_compare;
    fields_bind(instruction, syntax, 1);
    return mnemonic_is(syntax, "*_class_*") ? class_compare : vector_compare;
}
