/* Parses an instruction as LLVM prints it, such as "v_add_f32_e64 v1, -|v2|, 0.5 clamp". */
#include <ctype.h>
#include <fnmatch.h>
#include <stdlib.h>

#include "tests/emulator/gpu/instruction.h"

static const struct {
    const char *name;
    struct operand operand;
} named_operands[] = {
    {"off", {.kind = OPERAND_NONE}},
    {"vcc", {.kind = OPERAND_SCALAR, .index = VCC, .count = 2}},
    {"vcc_lo", {.kind = OPERAND_SCALAR, .index = VCC, .count = 1}},
    {"vcc_hi", {.kind = OPERAND_SCALAR, .index = VCC + 1, .count = 1}},
    {"exec", {.kind = OPERAND_SCALAR, .index = EXEC, .count = 2}},
    {"exec_lo", {.kind = OPERAND_SCALAR, .index = EXEC, .count = 1}},
    {"exec_hi", {.kind = OPERAND_SCALAR, .index = EXEC + 1, .count = 1}},
    {"m0", {.kind = OPERAND_SCALAR, .index = M0, .count = 1}},
    {"src_scc", {.kind = OPERAND_SCC}},
    {"src_shared_base", {.kind = OPERAND_INTEGER, .integer = APERTURE_LDS}},
    {"src_private_base", {.kind = OPERAND_INTEGER, .integer = APERTURE_SCRATCH}},
};

/* Removes an opening such as "abs(", and the character that closes it. */
static bool wrapper_strip(char **word, const char *opening)
{
    if (strncmp(*word, opening, strlen(opening)) != 0)
        return false;
    *word += strlen(opening);
    (*word)[strlen(*word) - 1] = '\0';
    return true;
}

/* As s3, v[4:7] or a0. */
static bool registers_parse(const char *word, struct operand *operand)
{
    bool range = word[1] == '[';
    char *end;

    if (!strchr("sva", word[0]) || !isdigit(word[1 + range]))
        return false;
    long first = strtol(word + 1 + range, &end, 10), last = range ? strtol(end + 1, NULL, 10) : first;
    operand->kind = word[0] == 's' ? OPERAND_SCALAR : OPERAND_VECTOR;
    operand->index = (int)first + (word[0] == 'a' ? FIRST_AGPR : 0);
    operand->count = (int)(last - first + 1);
    return true;
}

static bool number_parse(const char *word, struct operand *operand)
{
    if (!isdigit(word[word[0] == '-']))
        return false;
    operand->kind = strchr(word, '.') ? OPERAND_REAL : OPERAND_INTEGER;
    operand->literal = strchr(word, 'x');
    operand->real = strtod(word, NULL);
    operand->integer = (int64_t)strtoull(word, NULL, 0);
    return true;
}

static bool operand_parse(char *word, struct operand *operand)
{
    bool negate = word[0] == '-' && !isdigit(word[1]);
    word += negate;
    negate |= wrapper_strip(&word, "neg(");
    bool absolute = wrapper_strip(&word, "|") || wrapper_strip(&word, "abs(");
    bool sign_extend = wrapper_strip(&word, "sext(");
    wrapper_strip(&word, "lit(");

    bool found = registers_parse(word, operand) || number_parse(word, operand);
    for (size_t index = 0; index < LENGTH(named_operands) && !found; index++)
        if ((found = strcmp(word, named_operands[index].name) == 0))
            *operand = named_operands[index].operand;
    operand->negate = negate;
    operand->absolute = absolute;
    operand->sign_extend = sign_extend;
    return found;
}

/* As sc1, offset:16 or vmcnt(0). */
static struct modifier modifier_parse(char *word)
{
    char *value = word + strcspn(word, ":(");
    if (*value)
        *value++ = '\0';
    return (struct modifier){word, value};
}

void syntax_parse(struct instruction *instruction, struct syntax *syntax)
{
    char *rest, *word;

    memcpy(syntax->words, instruction->text, TEXT_BYTES);
    syntax->mnemonic = word = strtok_r(syntax->words, " ", &rest);
    syntax->modifier_count = 0;
    if (mnemonic_is(syntax, "*_@(e32|e64|sdwa)"))
        *strrchr(word, '_') = '\0';
    while ((word = strtok_r(NULL, " ", &rest))) {
        if (word[strlen(word) - 1] == ',')
            word[strlen(word) - 1] = '\0';
        if (instruction->operand_count == MAX_OPERANDS || syntax->modifier_count == MAX_MODIFIERS)
            fatal("too many operands or modifiers: %s", instruction->text);
        if (operand_parse(word, &instruction->operands[instruction->operand_count]))
            instruction->operand_count++;
        else
            syntax->modifiers[syntax->modifier_count++] = modifier_parse(word);
    }
}

const char *modifier_take(struct syntax *syntax, const char *name)
{
    for (int index = 0; index < syntax->modifier_count; index++) {
        struct modifier modifier = syntax->modifiers[index];
        if (strcmp(modifier.name, name) == 0) {
            syntax->modifiers[index] = syntax->modifiers[--syntax->modifier_count];
            return modifier.value;
        }
    }
    return NULL;
}

int64_t modifier_number(struct syntax *syntax, const char *name)
{
    const char *value = modifier_take(syntax, name);
    return value ? strtoll(value, NULL, 0) : 0;
}

uint32_t modifier_bits(struct syntax *syntax, const char *name, uint32_t fallback)
{
    const char *list = modifier_take(syntax, name);
    uint32_t bits = 0;

    for (size_t entry = 0; list && 2 * entry + 1 < strlen(list); entry++)
        bits |= (uint32_t)(list[2 * entry + 1] == '1') << entry;
    return list ? bits : fallback;
}

bool mnemonic_is(const struct syntax *syntax, const char *pattern)
{
    return fnmatch(pattern, syntax->mnemonic, FNM_EXTMATCH) == 0;
}

char type_of_suffix(const char *mnemonic)
{
    static const char suffixes[] = "u16wi16xf16hb16wu32ui32if32fb32uu64Ui64If64db64U";
    const char *suffix = strrchr(mnemonic, '_') + 1;

    for (const char *row = suffixes; *row; row += 4)
        if (strncmp(row, suffix, 3) == 0)
            return row[3];
    return '\0';
}

enum scope scope_take(struct syntax *syntax)
{
    bool sc0 = modifier_take(syntax, "sc0"), sc1 = modifier_take(syntax, "sc1");
    return !sc1 ? SCOPE_WORKGROUP : sc0 ? SCOPE_SYSTEM : SCOPE_AGENT;
}
