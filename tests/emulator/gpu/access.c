/*
 * Loads, stores and atomic operations: scalar, global, flat, scratch and LDS.
 *
 * Binding puts the operands in one order, and sets `bytes` for each lane, `offsets`, `scope`, and in
 * `variant` the address space. A load's `type` says whether it extends the sign.
 */
#include <stdlib.h>
#include <sys/param.h>

#include "tests/emulator/gpu/instruction.h"
#include "tests/emulator/gpu/values.h"

enum role { RESULT, ADDRESS, DATA, SECOND_DATA, BASE };
enum space { SPACE_GLOBAL, SPACE_FLAT, SPACE_SCRATCH, SPACE_LDS };
enum { MAX_LANE_BYTES = 16 };

/* As flat addresses. */
static void addresses_read(const struct wave *wave, const struct instruction *instruction, int64_t offset,
                           uint64_t addresses[LANES])
{
    const struct operand *address = &instruction->operands[ADDRESS], *base = &instruction->operands[BASE];
    uint64_t common = (uint64_t)offset + operand_read(wave, base, 0, base->count == 2 ? 'U' : 'u');
    uint64_t aperture = instruction->variant == SPACE_LDS       ? APERTURE_LDS
                        : instruction->variant == SPACE_SCRATCH ? APERTURE_SCRATCH
                                                                : 0;
    uint64_t kept = aperture ? UINT32_MAX : UINT64_MAX;

    lanes_read(wave, address, address->count == 2 ? 'U' : 'u', addresses);
    for (int lane = 0, lanes = lanes_in_use(wave); lane < lanes; lane++)
        addresses[lane] = aperture + ((addresses[lane] + common) & kept);
}

/* The commonest sizes take no call. */
static inline void lane_copy(char *to, const char *from, size_t bytes)
{
    if (bytes == 4)
        memcpy(to, from, 4);
    else if (bytes == 8)
        memcpy(to, from, 8);
    else
        memcpy(to, from, bytes);
}

/* NULL for global memory. */
static char *local_reach(const struct wave *wave, const struct instruction *instruction, uint64_t lane,
                         uint64_t address)
{
    const struct workgroup *group = wave->group;
    uint64_t offset = (uint32_t)address;
    bool lds = address - offset == APERTURE_LDS;

    if (instruction->variant == SPACE_GLOBAL || (!lds && address - offset != APERTURE_SCRATCH))
        return NULL;
    if (offset + instruction->bytes > (lds ? group->lds_bytes : group->scratch_bytes))
        fatal("offset %#lx is beyond the kernel's %s: %s", offset, lds ? "LDS" : "scratch",
              instruction->text);
    return (lds ? group->lds : wave->scratch + lane * group->scratch_bytes) + offset;
}

/* The first part of those bytes that lies in one buffer. */
static struct access global_reach(const struct wave *wave, const struct instruction *instruction,
                                  uint64_t address, size_t size)
{
    int gpu = wave->group->gpu;
    const struct span *span = span_find(gpu, address);

    if (!span)
        fatal("memory access fault on GPU %d at %#lx: %s", gpu, address, instruction->text);
    if (instruction->scope != SCOPE_WORKGROUP && address % MIN(instruction->bytes, 8))
        fatal("an atomic access at %#lx is misaligned: %s", address, instruction->text);
    uint64_t offset = address - span->address;
    return (struct access){gpu, span, span->host + offset, MIN(size, span->size - offset),
                           instruction->scope};
}

static void global_transfer(struct wave *wave, const struct instruction *instruction, uint64_t address,
                            char *data, size_t size, bool stores)
{
    for (size_t done = 0; done < size;) {
        struct access access = global_reach(wave, instruction, address + done, size - done);
        if (stores)
            store_issue(wave, &access, data + done);
        else
            cache_load(&wave->group->vector_cache, &access, data + done);
        done += access.size;
    }
}

/* `data` has `bytes` for each lane. Neighbouring lanes with consecutive addresses make one access. */
static void transfer(struct wave *wave, const struct instruction *instruction, int64_t offset, char *data,
                     bool stores)
{
    size_t bytes = instruction->bytes, run_size = 0;
    uint64_t run_address = 0, addresses[LANES];
    char *run = data;

    addresses_read(wave, instruction, offset, addresses);
    wave->stores.issued += instruction->variant != SPACE_LDS;
    LANE_EACH (lane, wave) {
        uint64_t address = addresses[lane];
        char *own = data + lane * bytes, *local = local_reach(wave, instruction, lane, address);
        if (local) {
            lane_copy(stores ? local : own, stores ? own : local, bytes);
            continue;
        }
        if (address != run_address + run_size || own != run + run_size) {
            global_transfer(wave, instruction, run_address, run, run_size, stores);
            run_address = address;
            run = own;
            run_size = 0;
        }
        run_size += bytes;
    }
    global_transfer(wave, instruction, run_address, run, run_size, stores);
}

static void registers_fill(struct wave *wave, const struct instruction *instruction, int first,
                           const char *data)
{
    size_t bytes = instruction->bytes;

    for (size_t word = 0; word < bytes / 4; word++)
        LANE_EACH (lane, wave)
            memcpy(&wave->v[first + word][lane], data + lane * bytes + 4 * word, 4);
    if (bytes >= 4)
        return;
    uint64_t values[LANES];
    LANE_EACH (lane, wave) {
        uint64_t value = bytes == 1 ? (uint8_t)data[lane] : ((const uint16_t *)data)[lane];
        values[lane] = field_extract(value, 0, 8 * (unsigned)bytes, instruction->type == 'i');
    }
    /* With SRAM ECC, a load into half of a register clears the other half. */
    lanes_write(wave, &instruction->operands[RESULT], false, values);
}

static void load(struct wave *wave, const struct instruction *instruction)
{
    _Alignas(8) char data[LANES * MAX_LANE_BYTES];

    transfer(wave, instruction, instruction->offsets[0], data, false);
    registers_fill(wave, instruction, instruction->operands[RESULT].index, data);
    if (instruction->scope != SCOPE_WORKGROUP)
        wave_poll(wave);
}

static void load_two(struct wave *wave, const struct instruction *instruction)
{
    _Alignas(8) char data[2][LANES * MAX_LANE_BYTES];
    int first = instruction->operands[RESULT].index;

    for (int part = 0; part < 2; part++)
        transfer(wave, instruction, instruction->offsets[part], data[part], false);
    for (int part = 0; part < 2; part++)
        registers_fill(wave, instruction, first + part * (int)instruction->bytes / 4, data[part]);
}

static void store(struct wave *wave, const struct instruction *instruction)
{
    _Alignas(8) char data[LANES * MAX_LANE_BYTES];
    size_t bytes = instruction->bytes;

    for (int part = 0; part < 2 && instruction->operands[DATA + part].kind != OPERAND_NONE; part++) {
        const struct operand *from = &instruction->operands[DATA + part];
        for (size_t word = 0; word < bytes / 4; word++)
            LANE_EACH (lane, wave)
                memcpy(data + lane * bytes + 4 * word, &wave->v[from->index + word][lane], 4);
        if (bytes < 4)
            LANE_EACH (lane, wave)
                memcpy(data + lane * bytes, (char *)&wave->v[from->index][lane] + from->field.shift / 8,
                       bytes);
        transfer(wave, instruction, instruction->offsets[part], data, true);
    }
}

static void scalar_load(struct wave *wave, const struct instruction *instruction)
{
    const struct operand *operands = instruction->operands;
    uint64_t offset = (uint64_t)operands[2].integer + (uint64_t)instruction->offsets[0];
    uint64_t address = pair_read(wave, operands[1].index) + offset +
                       (operands[2].kind == OPERAND_SCALAR ? wave->s[operands[2].index] : 0);

    for (int word = 0; word < operands[0].count; word++) {
        struct access access = global_reach(wave, instruction, address / 4 * 4 + 4 * (uint64_t)word, 4);
        cache_load(&wave->group->scalar_cache, &access, (char *)&wave->s[operands[0].index + word]);
    }
}

/* Name in global and flat instructions, name in LDS ones, and what replaces `old`. Signed values are
 * extended. */
/* clang-format off */
#define ATOMICS(X) \
    X(swap,    "wrxchg_*",    data) \
    X(cmpswap, "cmpst_*b??",  old == expected ? data : old) \
    X(add,     "add_*u??",    old + data) \
    X(sub,     "sub_*u??",    old - data) \
    X(smin,    "min_*i??",    MIN((int64_t)old, (int64_t)data)) \
    X(umin,    "min_*u??",    MIN(old, data)) \
    X(smax,    "max_*i??",    MAX((int64_t)old, (int64_t)data)) \
    X(umax,    "max_*u??",    MAX(old, data)) \
    X(and,     "and_*",       old & data) \
    X(or,      "or_*",        old | data) \
    X(xor,     "xor_*",       old ^ data) \
    X(inc,     "inc_*",       old >= data ? 0 : old + 1) \
    X(dec,     "dec_*",       old == 0 || old > data ? data : old - 1)
/* clang-format on */

#define FUNCTION(name, lds_name, expression)                                                                 \
    static uint64_t atomic_##name(uint64_t old, uint64_t data, uint64_t expected)                            \
    {                                                                                                        \
        (void)old, (void)expected;                                                                           \
        return (uint64_t)(expression);                                                                       \
    }
ATOMICS(FUNCTION)

#define ROW(name, lds_name, expression) {"@(*_atomic_" #name "?(_x2)|ds_" lds_name ")", atomic_##name},
static const struct atomic {
    const char *pattern;
    uint64_t (*apply)(uint64_t old, uint64_t data, uint64_t expected);
} atomics[] = {ATOMICS(ROW)};

/* Extending the sign of 32 bits keeps their unsigned order too. */
static uint64_t word_update(void *word, bool wide, const struct atomic *atomic, uint64_t data,
                            uint64_t expected)
{
    for (;;) {
        if (wide) {
            uint64_t old = *(volatile uint64_t *)word;
            if (__sync_bool_compare_and_swap((uint64_t *)word, old, atomic->apply(old, data, expected)))
                return old;
        } else {
            int32_t old = *(volatile int32_t *)word;
            uint64_t next =
                atomic->apply((uint64_t)old, (uint64_t)(int32_t)data, (uint64_t)(int32_t)expected);
            if (__sync_bool_compare_and_swap((int32_t *)word, old, (int32_t)next))
                return (uint32_t)old;
        }
    }
}

static void atomic_update(struct wave *wave, const struct instruction *instruction)
{
    const struct operand *operands = instruction->operands;
    bool wide = instruction->bytes == 8, global = false;
    uint64_t addresses[LANES], data[LANES], expected[LANES], old[LANES];

    addresses_read(wave, instruction, instruction->offsets[0], addresses);
    lanes_read(wave, &operands[DATA], wide ? 'U' : 'u', data);
    lanes_read(wave, &operands[SECOND_DATA], wide ? 'U' : 'u', expected);
    LANE_EACH (lane, wave) {
        uint64_t address = addresses[lane];
        char *word = local_reach(wave, instruction, lane, address);
        if (!word) {
            word = global_reach(wave, instruction, address, instruction->bytes).host;
            cache_evict(&wave->group->vector_cache, wave->group->gpu, word);
            global = true;
        }
        old[lane] = word_update(word, wide, instruction->operation, data[lane], expected[lane]);
    }
    lanes_write(wave, &operands[RESULT], false, old);
    if (global) {
        wave->stores.overtaken = wave->stores.issued++;
        wave_poll(wave);
    }
}

/* Puts the operands, which are written in this order, into their roles. */
static void roles_bind(struct instruction *instruction, bool has_result, bool has_base)
{
    struct operand written[MAX_OPERANDS], *operands = instruction->operands;
    int count = instruction->operand_count - has_base;

    memcpy(written, operands, sizeof written);
    memset(operands, 0, sizeof written);
    memcpy(operands + !has_result, written, (size_t)count * sizeof *written);
    if (has_base)
        operands[BASE] = written[count];
}

static instruction_run *atomic_bind(struct instruction *instruction, const struct syntax *syntax)
{
    struct operand *operands = instruction->operands, first = operands[DATA];

    instruction->bytes = mnemonic_is(syntax, "*@(x2|64)") ? 8 : 4;
    instruction->scope = SCOPE_AGENT;
    if (mnemonic_is(syntax, "*_cmpswap*")) {
        operands[SECOND_DATA] = first;
        operands[SECOND_DATA].index += (int)instruction->bytes / 4;
    } else if (mnemonic_is(syntax, "ds_cmpst*")) {
        operands[DATA] = operands[SECOND_DATA];
        operands[SECOND_DATA] = first;
    }
    for (size_t row = 0; row < LENGTH(atomics); row++)
        if (mnemonic_is(syntax, atomics[row].pattern))
            instruction->operation = &atomics[row];
    return instruction->operation ? atomic_update : NULL;
}

static void halves_bind(struct instruction *instruction, const struct syntax *syntax)
{
    if (mnemonic_is(syntax, "*_d16*"))
        instruction->operands[RESULT].field = instruction->operands[DATA].field =
            (struct field){mnemonic_is(syntax, "*_hi") ? 16 : 0, 16};
}

static instruction_run *lds_bind(struct instruction *instruction, struct syntax *syntax)
{
    bool reads = mnemonic_is(syntax, "ds_read*");

    instruction->variant = SPACE_LDS;
    roles_bind(instruction, reads || mnemonic_is(syntax, "*_rtn_*"), false);
    if (!mnemonic_is(syntax, "ds_@(read|write)?(2|2st64)_[biu]+([0-9])?(_d16|_d16_hi)"))
        return atomic_bind(instruction, syntax);
    const char *type = strchr(syntax->mnemonic + strlen("ds_"), '_') + 1;
    instruction->type = type[0];
    instruction->bytes = (uint32_t)strtol(type + 1, NULL, 10) / 8;
    halves_bind(instruction, syntax);
    if (!mnemonic_is(syntax, "ds_@(read|write)2*"))
        return reads ? load : store;
    int64_t stride = instruction->bytes * (mnemonic_is(syntax, "*st64*") ? 64 : 1);
    instruction->offsets[0] = modifier_number(syntax, "offset0") * stride;
    instruction->offsets[1] = modifier_number(syntax, "offset1") * stride;
    return reads ? load_two : store;
}

instruction_run *memory_bind(struct instruction *instruction, struct syntax *syntax)
{
    instruction->offsets[0] = modifier_number(syntax, "offset");
    if (mnemonic_is(syntax, "s_load_dword*"))
        return scalar_load;
    if (mnemonic_is(syntax, "ds_*"))
        return lds_bind(instruction, syntax);
    if (!mnemonic_is(syntax, "@(global|flat|scratch)_*") || mnemonic_is(syntax, "*_lds_*"))
        return NULL;

    bool loads = mnemonic_is(syntax, "*_load_*"), atomic = mnemonic_is(syntax, "*_atomic_*");
    bool returns = atomic && modifier_take(syntax, "sc0");
    char space = syntax->mnemonic[0];
    instruction->variant = space == 'g' ? SPACE_GLOBAL : space == 'f' ? SPACE_FLAT : SPACE_SCRATCH;
    instruction->scope = scope_take(syntax);
    modifier_take(syntax, "nt");
    roles_bind(instruction, loads || returns, instruction->variant != SPACE_FLAT);
    if (atomic)
        return atomic_bind(instruction, syntax);
    instruction->type = mnemonic_is(syntax, "*_s@(byte|short)*") ? 'i' : 'u';
    instruction->bytes = 4 * (uint32_t)instruction->operands[loads ? RESULT : DATA].count;
    if (mnemonic_is(syntax, "*@(byte|short)*"))
        instruction->bytes = mnemonic_is(syntax, "*byte*") ? 1 : 2;
    halves_bind(instruction, syntax);
    return loads ? load : store;
}
