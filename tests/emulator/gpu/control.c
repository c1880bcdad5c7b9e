/* Branches, waits, fences and the clock. `variant` is a branch's condition, or what vmcnt may be. */
#include "tests/emulator/gpu/instruction.h"

/* All else is slow too, so a short sleep would only use up a kernel's spin limit. */
enum { SLEEP_NANOSECONDS = 500 * 1000 };

enum condition { ALWAYS, SCC_ZERO, SCC_ONE, VCC_ZERO, VCC_NOT_ZERO, EXEC_ZERO, EXEC_NOT_ZERO, CONDITIONS };

static void repeat(struct wave *wave, const struct instruction *instruction)
{
    wave->pc = instruction->address;
    wave->state = WAVE_YIELDING;
}

static void nothing(struct wave *wave, const struct instruction *instruction)
{
    (void)wave, (void)instruction;
}

static void branch(struct wave *wave, const struct instruction *instruction)
{
    bool vcc = pair_read(wave, VCC), exec = pair_read(wave, EXEC);
    bool met[CONDITIONS] = {true, !wave->scc, wave->scc, !vcc, vcc, !exec, exec};

    if (met[instruction->variant])
        wave->pc += (uint64_t)(4 * (int16_t)instruction->operands[0].integer);
}

static void pc_get(struct wave *wave, const struct instruction *instruction)
{
    scalar_write(wave, &instruction->operands[0], wave->pc);
}

static void pc_set(struct wave *wave, const struct instruction *instruction)
{
    wave->pc = operand_read(wave, &instruction->operands[0], 0, 'U');
}

static void pc_swap(struct wave *wave, const struct instruction *instruction)
{
    uint64_t target = operand_read(wave, &instruction->operands[1], 0, 'U');
    pc_get(wave, instruction);
    wave->pc = target;
}

static void barrier(struct wave *wave, const struct instruction *instruction)
{
    (void)instruction;
    wave->state = WAVE_AT_BARRIER;
}

static void trap(struct wave *wave, const struct instruction *instruction)
{
    (void)instruction;
    wave->state = WAVE_TRAPPED;
}

static void end(struct wave *wave, const struct instruction *instruction)
{
    if (stores_await(wave, 0))
        wave->state = WAVE_ENDED;
    else
        repeat(wave, instruction);
}

static void nap(struct wave *wave, const struct instruction *instruction)
{
    uint64_t now = nanoseconds_now();

    if (!wave->wake_time)
        wave->wake_time = now + SLEEP_NANOSECONDS;
    if (now < wave->wake_time)
        repeat(wave, instruction);
    else
        wave->wake_time = 0;
}

static void clock_read(struct wave *wave, const struct instruction *instruction)
{
    scalar_write(wave, &instruction->operands[0], nanoseconds_now() / WALL_CLOCK_NANOSECONDS);
}

/* Loads and LDS accesses complete at once, so only vmcnt matters. */
static void counter_wait(struct wave *wave, const struct instruction *instruction)
{
    if (!stores_await(wave, instruction->variant))
        repeat(wave, instruction);
}

static void write_back(struct wave *wave, const struct instruction *instruction)
{
    wave->stores.issued++;
    write_back_issue(wave, instruction->scope);
}

static void invalidate(struct wave *wave, const struct instruction *instruction)
{
    cache_invalidate(&wave->group->vector_cache, instruction->scope);
}

static void scalar_invalidate(struct wave *wave, const struct instruction *instruction)
{
    (void)instruction;
    cache_invalidate(&wave->group->scalar_cache, SCOPE_SYSTEM);
}

static const struct {
    const char *mnemonic;
    instruction_run *run;
    enum condition condition;
} controls[] = {
    {"s_branch", branch, ALWAYS},
    {"s_cbranch_scc0", branch, SCC_ZERO},
    {"s_cbranch_scc1", branch, SCC_ONE},
    {"s_cbranch_vccz", branch, VCC_ZERO},
    {"s_cbranch_vccnz", branch, VCC_NOT_ZERO},
    {"s_cbranch_execz", branch, EXEC_ZERO},
    {"s_cbranch_execnz", branch, EXEC_NOT_ZERO},
    {"s_getpc_b64", pc_get, ALWAYS},
    {"s_setpc_b64", pc_set, ALWAYS},
    {"s_swappc_b64", pc_swap, ALWAYS},
    {"s_barrier", barrier, ALWAYS},
    {"s_trap", trap, ALWAYS},
    {"s_endpgm", end, ALWAYS},
    {"s_sleep", nap, ALWAYS},
    {"s_memrealtime", clock_read, ALWAYS},
    {"s_memtime", clock_read, ALWAYS},
    {"s_waitcnt", counter_wait, ALWAYS},
    {"buffer_wbl2", write_back, ALWAYS},
    {"buffer_inv", invalidate, ALWAYS},
    {"s_dcache_inv", scalar_invalidate, ALWAYS},
    {"s_nop", nothing, ALWAYS},
    {"v_nop", nothing, ALWAYS},
    {"s_setprio", nothing, ALWAYS},
};

instruction_run *control_bind(struct instruction *instruction, struct syntax *syntax)
{
    size_t row = 0;
    while (row < LENGTH(controls) && strcmp(controls[row].mnemonic, syntax->mnemonic) != 0)
        row++;
    if (row == LENGTH(controls))
        return NULL;

    instruction_run *run = controls[row].run;
    instruction->variant = controls[row].condition;
    if (run == counter_wait) {
        run = strstr(instruction->text, "vmcnt") ? counter_wait : nothing;
        instruction->variant = (uint32_t)modifier_number(syntax, "vmcnt");
        modifier_take(syntax, "lgkmcnt");
        modifier_take(syntax, "expcnt");
    }
    instruction->scope = scope_take(syntax);
    return strcmp(syntax->mnemonic, settings_get()->dropped) == 0 ? nothing : run;
}
