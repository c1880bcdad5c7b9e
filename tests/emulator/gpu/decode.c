/* Decodes instructions with LLVM's disassembler, once each. gfx950's include all of gfx942's that clang
 * emits. */
#include <dlfcn.h>
#include <stdlib.h>

#include "tests/emulator/gpu/instruction.h"

enum { BUCKETS = 1 << 16, MAX_INSTRUCTION_BYTES = 8 };

static struct instruction *buckets[BUCKETS];

static struct {
    void *context;
    size_t (*disassemble)(void *context, const void *code, uint64_t size, uint64_t pc, char *text,
                          size_t room);
} llvm;

static void *llvm_function(void *library, const char *name)
{
    void *function = library ? dlsym(library, name) : NULL;
    if (!function)
        fatal("cannot use LLVM's disassembler: %s", dlerror());
    return function;
}

/* HIP has loaded an older LLVM, which does not know gfx950. RTLD_DEEPBIND keeps the two apart. */
static void llvm_open(void)
{
    static const char *const starters[] = {"LLVMInitializeAMDGPUTargetInfo", "LLVMInitializeAMDGPUTargetMC",
                                           "LLVMInitializeAMDGPUDisassembler"};
    void *library = dlopen(LLVM_LIBRARY, RTLD_LAZY | RTLD_LOCAL | RTLD_DEEPBIND);

    for (size_t index = 0; index < LENGTH(starters); index++)
        ((void (*)(void))llvm_function(library, starters[index]))();
    void *(*create)(const char *triple, const char *cpu, void *, int, void *, void *) =
        llvm_function(library, "LLVMCreateDisasmCPU");
    llvm.context = create("amdgcn-amd-amdhsa", "gfx950", NULL, 0, NULL, NULL);
    llvm.disassemble = llvm_function(library, "LLVMDisasmInstruction");
}

static void instruction_bind_any(struct instruction *instruction)
{
    static instruction_bind *const families[] = {control_bind, compare_bind, scalar_bind, cross_lane_bind,
                                                 packed_bind,  vector_bind,  memory_bind};
    struct syntax syntax;

    syntax_parse(instruction, &syntax);
    for (size_t index = 0; index < LENGTH(families) && !instruction->run; index++)
        instruction->run = families[index](instruction, &syntax);
    if (!instruction->run)
        fatal("the instruction %s is not emulated: %s", syntax.mnemonic, instruction->text);
    if (syntax.modifier_count)
        fatal("the modifier or operand %s is not emulated: %s", syntax.modifiers[0].name, instruction->text);
}

static struct instruction *instruction_new(const struct wave *wave)
{
    struct instruction *instruction = allocate(sizeof *instruction);
    const uint32_t *code = memory_reach(wave->group->gpu, wave->pc, "an instruction");
    char text[TEXT_BYTES];

    if (!llvm.context)
        llvm_open();
    instruction->address = wave->pc;
    instruction->size =
        (uint32_t)llvm.disassemble(llvm.context, code, MAX_INSTRUCTION_BYTES, wave->pc, text, sizeof text);
    if (!instruction->size)
        fatal("%08x at %#lx is no instruction of gfx942 or gfx950", *code, wave->pc);
    memcpy(instruction->text, text + 1, sizeof text - 1); /* after a tab */
    instruction_bind_any(instruction);
    return instruction;
}

struct instruction *instruction_decode(const struct wave *wave)
{
    struct instruction **link = &buckets[wave->pc / 4 % BUCKETS];

    while (*link && (*link)->address != wave->pc)
        link = &(*link)->next_in_bucket;
    if (!*link)
        *link = instruction_new(wave);
    return *link;
}

void instructions_forget(void)
{
    for (struct instruction **bucket = buckets; bucket < buckets + BUCKETS; bucket++) {
        while (*bucket) {
            struct instruction *instruction = *bucket;
            *bucket = instruction->next_in_bucket;
            free(instruction);
        }
    }
}
