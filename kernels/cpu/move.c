/* Copies and reduces the operands of a move, packing and unpacking them where they travel as LL words. */
#include "kernels/cpu/move.h"

#include <string.h>

#include "kernels/cpu/cma.h"
#include "kernels/cpu/reduce.h"

static void ll_write(char *buffer, const char *data, uint32_t bytes, uint32_t flag)
{
    uint64_t *words = (uint64_t *)buffer;
    uint64_t flagged = (uint64_t)flag << 32;
    const char *tail = data + bytes - bytes % sizeof(uint32_t);

#pragma GCC unroll 4
    for (uint32_t word; data < tail; data += sizeof(word)) {
        memcpy(&word, data, sizeof(word));
        __atomic_store_n(words++, flagged | word, __ATOMIC_RELAXED);
    }
    if (bytes % sizeof(uint32_t)) {
        uint32_t last = 0;
        memcpy(&last, tail, bytes % sizeof(last));
        __atomic_store_n(words, flagged | last, __ATOMIC_RELAXED);
    }
}

/* Writes whole words, so `data` needs room for the last one. */
static bool ll_read(const char *buffer, uint32_t bytes, uint32_t flag, char *data)
{
    const uint64_t *words = (const uint64_t *)buffer;

#pragma GCC unroll 4
    for (size_t done = 0; done < bytes; done += sizeof(uint32_t)) {
        uint64_t flagged = __atomic_load_n(words++, __ATOMIC_RELAXED);
        uint32_t word = (uint32_t)flagged;
        if (flagged >> 32 != flag)
            return false;
        memcpy(data + done, &word, sizeof(word));
    }
    return true;
}

void cpu_wipe(char *buffer, uint32_t bytes)
{
    memset(buffer, 0, bytes);
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

void cpu_copy(const struct operand *operand)
{
    if (operand->staged)
        memcpy(operand->staged, operand->source, operand->bytes);
    if (operand->target && operand->target != operand->source)
        memmove(operand->target, operand->source, operand->bytes);
}

/* Stages `data` as the operand says. */
static void operand_stage(const struct operand *operand, const char *data, uint32_t flag)
{
    if (operand->flags & OPERAND_TO_LL)
        ll_write(operand->staged, data, operand->bytes, flag);
    else
        memcpy(operand->staged, data, operand->bytes);
}

static void operands_copy(struct operand *operands, uint32_t count, uint32_t flag)
{
    for (struct operand *operand = operands; operand < operands + count; operand++) {
        if ((uintptr_t)operand->source & CMA_ADDRESS)
            operand->source = operand->target;
        if (operand->staged)
            operand_stage(operand, operand->source, flag);
        operand->staged = NULL;
        cpu_copy(operand);
    }
}

/* A result that has no target goes to the first reader, and from there to any others. */
static void operands_reduce(const struct operand *operands, struct reduction reduction, bool stages_each,
                            uint32_t flag)
{
    const void *sources[MAX_LOCAL_RANKS];
    uint64_t scalars[MAX_LOCAL_RANKS];
    char *result = operands->target ? operands->target : operands->staged;
    bool from_f32 = reduction.conversion == CONVERT_FROM_F32;

    assert(result);
    for (uint32_t index = 0; index < reduction.sources; index++) {
        sources[index] = operands[index].source;
        scalars[index] = operands[index].scalar;
    }
    reduce_run(&(struct reduce_job){
        .type = (enum element_type)reduction.type,
        .op = (enum reduce_op)reduction.op,
        .count = operands->bytes / element_bytes(from_f32 ? TYPE_F32 : (enum element_type)reduction.type),
        .source_count = reduction.sources,
        .sources = sources,
        .scalars = scalars,
        .population = reduction.population,
        .conversion = (enum conversion)reduction.conversion,
        .destination = result,
        .second_destination = operands->target && !stages_each ? operands->staged : NULL,
    });
    for (uint32_t index = 0; stages_each && index < reduction.sources; index++)
        if (operands[index].staged && operands[index].staged != result)
            operand_stage(&operands[index], result, flag);
}

bool cpu_move(const struct task_view *view, const struct progress *progress, const struct move *move,
              char *scratch, uint32_t *missing)
{
    const struct schedule_operand *entries = schedule_operands(view->schedule) + move->first;
    const struct reduction reduction = move_reduction(view, move);
    uint32_t flag = ll_flag(view->task->counters.operations);
    struct operand operands[MAX_LOCAL_RANKS];

    for (uint32_t row = 0; row < move->rows; row++) {
        for (uint32_t index = 0; index < move->count; index++) {
            struct operand *operand = &operands[index];
            *operand = operand_resolve(view, progress, entries + index, progress->iteration, row);
            if (!(operand->flags & OPERAND_FROM_LL))
                continue;
            char *unpacked = scratch + (size_t)index * progress->chunk;
            if (!ll_read(operand->source, operand->bytes, flag, unpacked)) {
                *missing = operand->member;
                return false;
            }
            operand->source = unpacked;
        }
        if (!reduction.sources)
            operands_copy(operands, move->count, flag);
        else if (operands->bytes)
            operands_reduce(operands, reduction,
                            move_stages_each(move, progress_pushes(progress, view->schedule)), flag);
    }
    return true;
}
