/* Moves expressions as the executors move data. */
#include "tests/schedule/model.h"

/* One row of a move, with where each operand reads. */
struct row {
    const struct move *move;
    const struct schedule_operand *entries;
    struct operand operands[MAX_LOCAL_RANKS];
    struct place sources[MAX_LOCAL_RANKS];
};

/* What a call that is bound to fail writes is of no use to anybody, but it must not harm earlier calls. */
static struct access job_access(const struct job *job, struct place place)
{
    const struct channel *channel = job->channel;
    uint32_t time = job->part->must_fail ? 0 : channel->data[job->rank->member] + 1;

    if (place.kind == PLACE_POOL)
        return (struct access){
            {job->strand, job->rank->node, time, running->moves}, channel->rail, channel->rail};
    return (struct access){{job->strand, job->rank->member, time, running->moves},
                           place.kind == PLACE_LL ? channel->polled : channel->data,
                           channel->polled};
}

static void place_write(const struct job *job, struct place place, uint64_t offset, uint64_t bytes,
                        struct value value)
{
    struct access access = job_access(job, place);
    memory_write(place.memory, &access, place.address + offset, bytes, value,
                 place.kind == PLACE_LL ? ll_flag(job->cpu.task.counters.operations) : 0);
}

/* The places that `count` operands write together. */
static uint32_t destinations_find(const struct job *job, const struct row *row, uint32_t first,
                                  uint32_t count, uint64_t bytes, struct place *places)
{
    const struct operand *operands = row->operands + first;
    bool stages_each =
        count > 1 && move_stages_each(row->move, progress_pushes(&job->cpu.progress, job->cpu.view.schedule));
    uint32_t found = 0;

    if (operands->target)
        places[found++] = place_of_target(job, row->entries + first, operands, bytes);
    else if (!operands->staged || (stages_each && (operands->flags & OPERAND_TO_LL)))
        REJECT(FAULT_BOUNDS, "a result has no place from which to copy it");
    for (uint32_t index = 0; index < count; index++) {
        const struct operand *operand = operands + index;
        if (operand->bytes != operands->bytes || operand->target != operands->target ||
            (!stages_each && operand->staged != operands->staged))
            REJECT(FAULT_BOUNDS, "the operands of a reduction disagree");
        if (operand->staged && !row->move->stages)
            REJECT(FAULT_RACE, "a GPU would not release what this move stages");
        if (operand->staged && (stages_each || index == 0))
            places[found++] = place_of_staged(job, row->entries + first + index, operand, bytes);
    }
    return found;
}

static void sources_read(const struct job *job, const struct operand *operands, const struct place *sources,
                         struct reduction reduction)
{
    for (uint32_t index = 0; index < reduction.sources; index++) {
        struct access access = job_access(job, sources[index]);
        uint64_t distance = (uint64_t)operands->target - (uint64_t)operands[index].source;
        memory_read(sources[index].memory, &access, sources[index].address, operands->bytes);
        if ((distance || reduction.conversion) && least(distance, -distance) < operands->bytes)
            REJECT(FAULT_RACE, "a target overlaps its source in part");
    }
}

/* Reduces operands from `first` on. A copy is a sum of one. */
static void operands_run(const struct job *job, const struct row *row, uint32_t first,
                         struct reduction reduction)
{
    const struct operand *operands = row->operands + first;
    const struct place *sources = row->sources + first;
    uint64_t widening =
        sizeof(float) / least(element_bytes((enum element_type)reduction.type), sizeof(float));
    uint64_t grows = reduction.conversion == CONVERT_TO_F32 ? widening : 1;
    uint64_t shrinks = reduction.conversion == CONVERT_FROM_F32 ? widening : 1;
    struct place destinations[1 + MAX_LOCAL_RANKS];
    struct value values[MAX_LOCAL_RANKS];
    uint64_t scalars[MAX_LOCAL_RANKS];

    if (operands->bytes == 0)
        return;
    running->moves++;
    uint32_t count = destinations_find(job, row, first, reduction.sources, operands->bytes * grows / shrinks,
                                       destinations);
    sources_read(job, operands, sources, reduction);
    for (uint64_t done = 0, run; done < operands->bytes; done += run) {
        run = operands->bytes - done;
        for (uint32_t index = 0; index < reduction.sources; index++) {
            values[index] = memory_look(sources[index].memory, sources[index].address + done, &run);
            scalars[index] = operands[index].scalar;
        }
        /* Padding may change within an element. */
        struct value result = run < shrinks ? (struct value){0} : value_reduce(reduction, values, scalars);
        run = run < shrinks ? shrinks : run - run % shrinks;
        for (uint32_t index = 0; index < count; index++)
            place_write(job, destinations[index], done * grows / shrinks, run * grows / shrinks, result);
    }
}

/* False if LL words from *missing have yet to come. */
static bool row_resolve(const struct job *job, uint32_t number, struct row *row, uint32_t *missing)
{
    const struct progress *progress = &job->cpu.progress;

    for (uint32_t index = 0; index < row->move->count; index++) {
        struct operand *operand = &row->operands[index];
        *operand =
            operand_resolve(&job->cpu.view, progress, row->entries + index, progress->iteration, number);
        if (operand->bytes == 0)
            continue;
        /* An input that is buffered in place of LL words is copied once for each reader, to the same place.
         */
        if (progress->buffered && index > 0 && operand->source == operand[-1].source && !operand->target &&
            operand->staged == row->operands->staged)
            operand->bytes = 0;
        else
            row->sources[index] = place_of_source(job, row->entries + index, operand);
        *missing = operand->member;
        if ((operand->flags & OPERAND_FROM_LL) &&
            !memory_has_flag(row->sources[index].memory, row->sources[index].address, operand->bytes,
                             ll_flag(job->cpu.task.counters.operations)))
            return false;
    }
    return true;
}

bool hook_move(const struct task_view *view, const struct progress *progress, const struct move *move,
               char *scratch, uint32_t *missing)
{
    static const struct reduction copy = {TYPE_U8, REDUCE_SUM, .sources = 1};
    const struct reduction reduction = move_reduction(view, move);
    struct job *job = running->current;
    struct row row;

    (void)scratch;
    if (move->count > MAX_LOCAL_RANKS)
        REJECT(FAULT_BOUNDS, "a move has %u operands", move->count);
    if (job->iterations <= progress->iteration)
        job_tick(job);
    job->iterations = progress->iteration + 1;

    row.move = move;
    row.entries = schedule_operands(view->schedule) + move->first;
    for (uint32_t number = 0; number < move->rows; number++) {
        if (!row_resolve(job, number, &row, missing))
            return false;
        for (uint32_t index = 0; !reduction.sources && index < move->count; index++)
            operands_run(job, &row, index, copy);
        if (reduction.sources)
            operands_run(job, &row, 0, reduction);
    }
    return true;
}

void hook_wipe(char *buffer, uint32_t bytes)
{
    const struct job *job = running->current;

    if (bytes == 0)
        return;
    job_tick(job);
    struct place place = place_in_ll(job, job->rank, buffer, bytes / LL_EXPANSION);
    struct access access = job_access(job, place);
    memory_write(place.memory, &access, place.address, bytes / LL_EXPANSION, (struct value){0}, 0);
}
