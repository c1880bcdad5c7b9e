/* The scalar ALU. `operation` is a row of the table below. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "tests/emulator/gpu/instruction.h"
#include "tests/emulator/gpu/values.h"

/* What becomes of SCC. CARRY takes it from bit 32 of the expression. */
enum scc { KEPT, NOT_ZERO, CARRY };

#define S32(x) sign_extend(x, 32)
#define WITH_CARRY(value, carry) ((uint32_t)(value) | (uint64_t)(carry) << 32)
#define WITH_OVERFLOW(value) WITH_CARRY(value, (value) != S32(value))
#define SHIFT_ADD(shift) WITH_CARRY((a << (shift)) + b, (a << (shift)) + b > UINT32_MAX)
#define BOTH_WIDTHS(X, name, expression)                                                                     \
    X(name##_b32, "uu", NOT_ZERO, (uint32_t)(expression)) X(name##_b64, "UU", NOT_ZERO, expression)

/* Name, types of the sources a and b, SCC and result. `old` is what the destination holds. */
/* clang-format off */
#define OPERATIONS(X) \
    X(mov_b32,         "u",  KEPT,     a) \
    X(mov_b64,         "U",  KEPT,     a) \
    X(cmov_b32,        "u",  KEPT,     scc ? a : old) \
    X(cmov_b64,        "U",  KEPT,     scc ? a : old) \
    X(cselect_b32,     "uu", KEPT,     scc ? a : b) \
    X(cselect_b64,     "UU", KEPT,     scc ? a : b) \
    X(movk_i32,        "u",  KEPT,     sign_extend(a, 16)) \
    X(cmovk_i32,       "u",  KEPT,     scc ? (uint64_t)sign_extend(a, 16) : old) \
    X(addk_i32,        "u",  CARRY,    WITH_OVERFLOW(S32(old) + sign_extend(a, 16))) \
    X(mulk_i32,        "u",  KEPT,     S32(old) * sign_extend(a, 16)) \
    X(add_u32,         "uu", CARRY,    a + b) \
    X(addc_u32,        "uu", CARRY,    a + b + scc) \
    X(sub_u32,         "uu", CARRY,    a - b) \
    X(subb_u32,        "uu", CARRY,    a - b - scc) \
    X(add_i32,         "uu", CARRY,    WITH_OVERFLOW(S32(a) + S32(b))) \
    X(sub_i32,         "uu", CARRY,    WITH_OVERFLOW(S32(a) - S32(b))) \
    X(lshl1_add_u32,   "uu", CARRY,    SHIFT_ADD(1)) \
    X(lshl2_add_u32,   "uu", CARRY,    SHIFT_ADD(2)) \
    X(lshl3_add_u32,   "uu", CARRY,    SHIFT_ADD(3)) \
    X(lshl4_add_u32,   "uu", CARRY,    SHIFT_ADD(4)) \
    X(mul_i32,         "uu", KEPT,     a * b) \
    X(mul_hi_u32,      "uu", KEPT,     a * b >> 32) \
    X(mul_hi_i32,      "uu", KEPT,     S32(a) * S32(b) >> 32) \
    X(min_u32,         "uu", CARRY,    WITH_CARRY(MIN(a, b), a < b)) \
    X(max_u32,         "uu", CARRY,    WITH_CARRY(MAX(a, b), a > b)) \
    X(min_i32,         "uu", CARRY,    WITH_CARRY(MIN(S32(a), S32(b)), S32(a) < S32(b))) \
    X(max_i32,         "uu", CARRY,    WITH_CARRY(MAX(S32(a), S32(b)), S32(a) > S32(b))) \
    X(abs_i32,         "u",  NOT_ZERO, labs(S32(a))) \
    X(absdiff_i32,     "uu", NOT_ZERO, labs(S32(a - b))) \
    BOTH_WIDTHS(X, and,   a & b) \
    BOTH_WIDTHS(X, or,    a | b) \
    BOTH_WIDTHS(X, xor,   a ^ b) \
    BOTH_WIDTHS(X, andn1, ~a & b) \
    BOTH_WIDTHS(X, andn2, a & ~b) \
    BOTH_WIDTHS(X, orn1,  ~a | b) \
    BOTH_WIDTHS(X, orn2,  a | ~b) \
    BOTH_WIDTHS(X, nand,  ~(a & b)) \
    BOTH_WIDTHS(X, nor,   ~(a | b)) \
    BOTH_WIDTHS(X, xnor,  ~(a ^ b)) \
    X(not_b32,         "u",  NOT_ZERO, (uint32_t)~a) \
    X(not_b64,         "U",  NOT_ZERO, ~a) \
    X(lshl_b32,        "uu", NOT_ZERO, (uint32_t)(a << b % 32)) \
    X(lshl_b64,        "Uu", NOT_ZERO, a << b % 64) \
    X(lshr_b32,        "uu", NOT_ZERO, a >> b % 32) \
    X(lshr_b64,        "Uu", NOT_ZERO, a >> b % 64) \
    X(ashr_i32,        "uu", NOT_ZERO, S32(a) >> b % 32) \
    X(ashr_i64,        "Uu", NOT_ZERO, (int64_t)a >> b % 64) \
    X(bfm_b32,         "uu", KEPT,     low_bits(UINT64_MAX, a % 32) << b % 32) \
    X(bfm_b64,         "uu", KEPT,     low_bits(UINT64_MAX, a % 64) << b % 64) \
    X(bfe_u32,         "uu", NOT_ZERO, field_extract(a, b % 32, b >> 16 & 127, false)) \
    X(bfe_i32,         "uu", NOT_ZERO, field_extract(S32(a), b % 32, b >> 16 & 127, true)) \
    X(bfe_u64,         "Uu", NOT_ZERO, field_extract(a, b % 64, b >> 16 & 127, false)) \
    X(bfe_i64,         "Uu", NOT_ZERO, field_extract(a, b % 64, b >> 16 & 127, true)) \
    X(brev_b32,        "u",  KEPT,     bits_reverse(a, 32)) \
    X(brev_b64,        "U",  KEPT,     bits_reverse(a, 64)) \
    X(bcnt0_i32_b32,   "u",  NOT_ZERO, 32 - __builtin_popcountll(a)) \
    X(bcnt0_i32_b64,   "U",  NOT_ZERO, 64 - __builtin_popcountll(a)) \
    X(bcnt1_i32_b32,   "u",  NOT_ZERO, __builtin_popcountll(a)) \
    X(bcnt1_i32_b64,   "U",  NOT_ZERO, __builtin_popcountll(a)) \
    X(ff0_i32_b32,     "u",  KEPT,     zeros_below((uint32_t)~a)) \
    X(ff0_i32_b64,     "U",  KEPT,     zeros_below(~a)) \
    X(ff1_i32_b32,     "u",  KEPT,     zeros_below(a)) \
    X(ff1_i32_b64,     "U",  KEPT,     zeros_below(a)) \
    X(flbit_i32_b32,   "u",  KEPT,     zeros_above(a, 32)) \
    X(flbit_i32_b64,   "U",  KEPT,     zeros_above(a, 64)) \
    X(flbit_i32,       "u",  KEPT,     zeros_above((uint32_t)(S32(a) < 0 ? ~a : a), 32)) \
    X(bitset0_b32,     "u",  KEPT,     old & ~(1ull << a % 32)) \
    X(bitset1_b32,     "u",  KEPT,     old | 1ull << a % 32) \
    X(bitset0_b64,     "u",  KEPT,     old & ~(1ull << a % 64)) \
    X(bitset1_b64,     "u",  KEPT,     old | 1ull << a % 64) \
    X(sext_i32_i8,     "u",  KEPT,     sign_extend(a, 8)) \
    X(sext_i32_i16,    "u",  KEPT,     sign_extend(a, 16)) \
    X(pack_ll_b32_b16, "uu", KEPT,     (a & 0xffff) | b << 16) \
    X(pack_lh_b32_b16, "uu", KEPT,     (a & 0xffff) | (b & 0xffff0000)) \
    X(pack_hh_b32_b16, "uu", KEPT,     a >> 16 | (b & 0xffff0000))
/* clang-format on */

#define FUNCTION(name, types, flag, expression)                                                              \
    static uint64_t s_##name(uint64_t a, uint64_t b, uint64_t old, bool scc)                                 \
    {                                                                                                        \
        (void)a, (void)b, (void)old, (void)scc;                                                              \
        return (uint64_t)(expression);                                                                       \
    }
OPERATIONS(FUNCTION)

#define ROW(name, types, flag, expression) {"s_" #name, types, flag, s_##name},
static const struct scalar_operation {
    const char *mnemonic, *types;
    enum scc scc;
    uint64_t (*apply)(uint64_t a, uint64_t b, uint64_t old, bool scc);
} operations[] = {OPERATIONS(ROW)};

static void compute(struct wave *wave, const struct instruction *instruction)
{
    const struct scalar_operation *operation = instruction->operation;
    const struct operand *operands = instruction->operands;
    uint64_t a = operand_read(wave, &operands[1], 0, operation->types[0]);
    uint64_t b = operand_read(wave, &operands[2], 0, operation->types[1]);
    uint64_t old = operand_read(wave, &operands[0], 0, operands[0].count == 2 ? 'U' : 'u');
    uint64_t result = operation->apply(a, b, old, wave->scc);

    scalar_write(wave, &operands[0], result);
    if (operation->scc != KEPT)
        wave->scc = operation->scc == CARRY ? result >> 32 & 1 : result != 0;
}

static void exec_save(struct wave *wave, const struct instruction *instruction)
{
    const struct scalar_operation *operation = instruction->operation;
    uint64_t before = pair_read(wave, EXEC);
    uint64_t after =
        operation->apply(operand_read(wave, &instruction->operands[1], 0, 'U'), before, 0, false);

    scalar_write(wave, &instruction->operands[0], before);
    pair_write(wave, EXEC, after);
    wave->scc = after != 0;
}

instruction_run *scalar_bind(struct instruction *instruction, struct syntax *syntax)
{
    const char *saves = strstr(syntax->mnemonic, "_saveexec_b64");
    char mnemonic[TEXT_BYTES];

    if (saves)
        snprintf(mnemonic, sizeof mnemonic, "%.*s_b64", (int)(saves - syntax->mnemonic), syntax->mnemonic);
    for (size_t row = 0; row < LENGTH(operations); row++) {
        if (strcmp(operations[row].mnemonic, saves ? mnemonic : syntax->mnemonic) == 0) {
            instruction->operation = &operations[row];
            return saves ? exec_save : compute;
        }
    }
    return NULL;
}
