/*
 * A decoded instruction. LLVM's disassembler turns machine code into text, syntax.c parses that, and the file
 * of the instruction's family binds it to a function.
 *
 * A letter gives the type of an operand. Integers are w and x (unsigned and signed, of 16 bits), u and i (32
 * bits) or U and I (64 bits). Floating point is h, f or d. A value is held in the low bits of a uint64_t.
 */
#pragma once

#include <string.h>

#include "tests/emulator/gpu/wave.h"

enum { MAX_OPERANDS = 6, MAX_MODIFIERS = 8, TEXT_BYTES = 192 };

enum operand_kind {
    OPERAND_NONE,
    OPERAND_SCALAR,
    OPERAND_VECTOR,
    OPERAND_SCC,
    OPERAND_INTEGER,
    OPERAND_REAL
};

/* A part of a register, as SDWA and op_sel choose it. A width of 0 is the whole. */
struct field {
    uint8_t shift, width;
};

struct operand {
    enum operand_kind kind; /* "off" is OPERAND_NONE */
    int index, count;       /* of registers */
    bool negate, absolute, sign_extend;
    bool literal; /* 32 bits that follow the instruction, as opposed to an inline constant */
    struct field field;
    int64_t integer;
    double real;
};

struct instruction;
typedef void instruction_run(struct wave *wave, const struct instruction *instruction);

struct instruction {
    instruction_run *run;
    uint64_t address;
    uint32_t size;
    struct instruction *successor;      /* the one that last ran after it */
    struct instruction *next_in_bucket; /* of decode.c */
    int operand_count;
    struct operand operands[MAX_OPERANDS];

    /* What binding has worked out. Each family says which of these it uses. */
    const void *operation;
    char type;
    uint32_t variant;
    bool clamp, preserves;
    uint32_t bytes;
    int64_t offsets[2];
    enum scope scope;

    char text[TEXT_BYTES];
};

/* An instruction's text, cut up. Binding takes the modifiers that it knows, and any other is an error. */
struct syntax {
    char words[TEXT_BYTES];
    const char *mnemonic; /* without the suffix of its encoding */
    int modifier_count;
    struct modifier {
        const char *name, *value;
    } modifiers[MAX_MODIFIERS];
};

/* decode.c */
struct instruction *instruction_decode(const struct wave *wave);

/* `previous` may be NULL. */
static inline struct instruction *instruction_next(const struct wave *wave, struct instruction *previous)
{
    if (!previous)
        return instruction_decode(wave);
    if (!previous->successor || previous->successor->address != wave->pc)
        previous->successor = instruction_decode(wave);
    return previous->successor;
}

/* syntax.c */
void syntax_parse(struct instruction *instruction, struct syntax *syntax);
/* These remove it. An absent one gives NULL, 0 or `fallback`. A list such as [0,1] gives a bit for each
 * entry. */
const char *modifier_take(struct syntax *syntax, const char *name);
int64_t modifier_number(struct syntax *syntax, const char *name);
uint32_t modifier_bits(struct syntax *syntax, const char *name, uint32_t fallback);
enum scope scope_take(struct syntax *syntax);
/* Whether the mnemonic matches a pattern of fnmatch(), with ksh's extensions. */
bool mnemonic_is(const struct syntax *syntax, const char *pattern);
/* The letter for the suffix of a mnemonic, such as _u32. */
char type_of_suffix(const char *mnemonic);

/* Each returns NULL for an instruction that is not of its family. */
typedef instruction_run *instruction_bind(struct instruction *instruction, struct syntax *syntax);
instruction_bind control_bind, scalar_bind, compare_bind, vector_bind, packed_bind, cross_lane_bind,
    memory_bind;

/* operands.c */

static inline bool type_is_wide(char type)
{
    return type == 'U' || type == 'I' || type == 'd';
}

/* Without modifiers. */
uint64_t operand_read(const struct wave *wave, const struct operand *operand, uint64_t lane, char type);
void scalar_write(struct wave *wave, const struct operand *operand, uint64_t value);

/* Whole wavefronts are computed up to the highest active lane, rounded up to this. */
enum { LANE_BATCH = 8 };

static inline int lanes_in_use(const struct wave *wave)
{
    int highest = LANES - 1 - __builtin_clzll(pair_read(wave, EXEC) | 1);
    return (highest / LANE_BATCH + 1) * LANE_BATCH;
}

/* With modifiers. Writing changes only active lanes. `preserves` keeps the bits outside the operand's field.
 */
void lanes_read(const struct wave *wave, const struct operand *operand, char type, uint64_t values[LANES]);
void lanes_write(struct wave *wave, const struct operand *operand, bool preserves,
                 const uint64_t values[LANES]);
/* Takes the modifiers of SDWA and op_sel, for the sources that start at that operand. */
void fields_bind(struct instruction *instruction, struct syntax *syntax, int first_source);

/* vector_operations.c */

struct vector_operation {
    const char *name, *types; /* the result's type, then those of the sources */
    void (*apply)(int lanes, uint64_t *restrict results, const uint64_t *restrict a,
                  const uint64_t *restrict b, const uint64_t *restrict c);
};

/* By its mnemonic without "v_", or NULL. */
const struct vector_operation *vector_operation_find(const char *name);
