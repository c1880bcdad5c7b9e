/* Checks where each leg points, moves expressions along it, and says which ones the outputs must hold. */
#include <inttypes.h>

#include "tests/plan/model.h"

enum { CUT_ALIGNMENT = 16 };

/* A checked operand. An inbox is kept without its tags, in the first half of its addresses. */
struct location {
    uint64_t address;
    bool polled;
};

/* Whatever a buffer holds at first is named by its part's address. */
static struct value value_given(const struct part *part, int side, uint64_t position)
{
    return (struct value){random_mix(part->base + (uint64_t)side), position};
}

static struct value value_reduce(uint32_t op, const struct value *sources, const uint64_t *scalars,
                                 uint32_t count)
{
    uint64_t hash = op + 1;

    if (count == 1 && op != REDUCE_PREMUL_SUM)
        return sources[0];
    for (uint32_t index = 0; index < count; index++) {
        hash = random_mix(hash + sources[index].expression);
        hash = random_mix(hash + sources[index].position - sources[0].position);
        hash = random_mix(hash + (op == REDUCE_PREMUL_SUM ? scalars[index] : 0));
    }
    return (struct value){hash, sources[0].position};
}

void part_fill(struct checker *checker, const struct part *part)
{
    for (int side = 0; side < SIDE_COUNT; side++)
        if (side != SIDE_OUT && part->footprint.bytes[side])
            memory_fill(&checker->memory, part->base + part->footprint.offsets[side],
                        part->footprint.bytes[side], value_given(part, side, 0));
}

static struct value value_expected(const struct checker *checker, const struct part *part, uint32_t rank,
                                   uint32_t block)
{
    struct origin origin = call_origin(part->call, checker->ranks, rank, block);
    struct value sources[MAX_LOCAL_RANKS] = {0};
    uint64_t scalars[MAX_LOCAL_RANKS] = {0};

    for (uint32_t index = 0; index < origin.count; index++) {
        sources[index] = value_given(&part->team[origin.first + index], SIDE_IN, origin.position);
        scalars[index] = part->team[origin.first + index].work.scalar;
    }
    sources[0] = value_reduce(part->call->signature.op, sources, scalars, origin.count);
    sources[1] = value_given(part, SIDE_BIAS, 0);
    return value_reduce(REDUCE_SUM, sources, scalars, part->footprint.bytes[SIDE_BIAS] ? 2 : 1);
}

void part_check_output(struct checker *checker, const struct part *part, uint32_t rank)
{
    uint64_t size = block_bytes(&part->call->signature);

    for (uint32_t block = 0; block * size < part->footprint.bytes[SIDE_OUT]; block++) {
        struct value expected = value_expected(checker, part, rank, block);
        uint64_t address = part->base + part->footprint.offsets[SIDE_OUT] + block * size;
        for (uint64_t done = 0, run; done < size; done += run) {
            run = size - done;
            struct value value = memory_look(&checker->memory, address + done, &run);
            if (value.expression != expected.expression || value.position != expected.position + done)
                verdict_reject(&checker->verdict, FAULT_RESULT, "byte %" PRIu64 " of output block %u is %s",
                               done, block, value.expression ? "wrong" : "not written");
        }
    }
}

static bool part_holds(const struct part *part, int side, uint64_t address, uint64_t bytes)
{
    uint64_t offset = address - part->base - part->footprint.offsets[side];

    return offset < part->footprint.bytes[side] && bytes <= part->footprint.bytes[side] - offset &&
           offset % block_bytes(&part->work.signature) % CUT_ALIGNMENT == 0;
}

/* Whether the bytes lie within one of the `count` areas of `size` bytes that start at `first`. */
static bool areas_hold(uint64_t first, uint64_t count, uint64_t size, uint64_t address, uint64_t bytes)
{
    uint64_t offset = address - first;
    return offset < count * size && offset % size + bytes <= size && address % CUT_ALIGNMENT == 0;
}

static uint64_t address_of(const struct job *job, const char *pointer)
{
    return (uint64_t)pointer - VIEW_ADDRESS(job->task.rank, 0);
}

static bool slots_hold(const struct job *job, uint32_t rank, uint64_t address, uint64_t bytes)
{
    const struct channel_shape *shape = arena_shape(&job->task.layout, job->task.family);
    uint64_t readers = job->task.family == FAMILY_COLLECTIVE ? 1 : job->task.layout.ranks - 1;

    return areas_hold(ARENA_ADDRESS(rank) + shape->slots, readers * shape->lanes * 2, shape->slot_bytes,
                      address, bytes);
}

__attribute__((noreturn)) static void place_reject(struct checker *checker, const char *what,
                                                   uint64_t address, uint64_t bytes)
{
    verdict_reject(&checker->verdict, FAULT_BOUNDS,
                   "%" PRIu64 " bytes at %#" PRIx64 " are no aligned part of %s", bytes, address, what);
}

static struct location place_in_inbox(struct checker *checker, const struct job *job, uint32_t rank,
                                      uint64_t address, uint64_t bytes)
{
    const struct channel_shape *shape = arena_shape(&job->task.layout, job->task.family);
    uint64_t first = ARENA_ADDRESS(rank) + shape->inboxes;

    if (!areas_hold(first, (uint64_t)shape->lanes * checker->ranks * 2, shape->inbox_bytes, address,
                    (bytes + 3) / 4 * 4 * PACKET_EXPANSION))
        place_reject(checker, "an inbox", address, bytes);
    return (struct location){address - (address - first) % shape->inbox_bytes / PACKET_EXPANSION, true};
}

/* A peer's buffer can be read from when its task is known to have begun. job_end() checks the other end. */
static bool job_borrow(struct checker *checker, const struct job *job, uint32_t rank, uint64_t address,
                       uint64_t bytes)
{
    const struct part *part = &job->part->team[rank];
    const uint32_t *clock = job->channel->clocks.data;

    if (job->task.lane >= part->work.lanes)
        return false;
    struct job *lender = &part->lanes[job->task.lane];
    if (!((lender->cursor.lent & BUFFER_BIT(BUFFER_IN)) && part_holds(part, SIDE_IN, address, bytes)) &&
        !((lender->cursor.lent & BUFFER_BIT(BUFFER_OUT)) && part_holds(part, SIDE_OUT, address, bytes)))
        return false;
    if (lender->state != JOB_RUNNING || lender->began > clock[rank])
        verdict_reject(&checker->verdict, FAULT_RACE,
                       "it reads a buffer that rank %u's caller may be writing", rank);
    lender->borrowed[job->task.rank] = clock[job->task.rank];
    return true;
}

static struct location place_of_source(struct checker *checker, const struct job *job, const struct leg *leg,
                                       uint32_t owner)
{
    uint64_t address = address_of(job, leg->source);

    if (leg->from_packets)
        return place_in_inbox(checker, job, job->task.rank, address, leg->bytes);
    for (int side = 0; side < SIDE_COUNT; side++)
        if (part_holds(job->part, side, address, leg->bytes))
            return (struct location){address, false};
    if (!slots_hold(job, owner, address, leg->bytes) && !job_borrow(checker, job, owner, address, leg->bytes))
        place_reject(checker, "a buffer or slot that it may read", address, leg->bytes);
    return (struct location){address, false};
}

static struct access job_access(const struct checker *checker, const struct job *job,
                                struct location location)
{
    const struct clocks *clocks = &job->channel->clocks;
    return (struct access){{job->strand, job->task.rank, clocks->data[job->task.rank], checker->moves},
                           location.polled ? clocks->polled : clocks->data};
}

static void place_write(struct checker *checker, const struct job *job, struct location location,
                        uint64_t offset, uint64_t bytes, struct value value)
{
    struct access access = job_access(checker, job, location);
    memory_write(&checker->memory, &access, location.address + offset, bytes, value,
                 location.polled ? packet_tag(&job->task) : 0);
}

/* The places that the legs write. Those of a reduction agree on them, but for inboxes and pushes. */
static uint32_t legs_destinations(struct checker *checker, const struct job *job, const struct leg *legs,
                                  const uint32_t *readers, uint32_t count, struct location *places)
{
    uint64_t target = address_of(job, legs->target), slot = address_of(job, legs->published);
    bool packets = job->task.plan.packets, pushes = cursor_pushes(&job->cursor, &job->task);
    uint32_t found = 0;

    if (legs->target) {
        if (!part_holds(job->part, SIDE_OUT, target, legs->bytes))
            place_reject(checker, "the output", target, legs->bytes);
        places[found++] = (struct location){target, false};
    }
    if (legs->published && !packets && !pushes) {
        if (!slots_hold(job, job->task.rank, slot, legs->bytes))
            place_reject(checker, "a slot of its own", slot, legs->bytes);
        places[found++] = (struct location){slot, false};
        checker->outcome.staged_bytes += legs->bytes;
    }
    for (const struct leg *leg = legs; leg < legs + count; leg++) {
        if (leg->bytes != legs->bytes || leg->target != legs->target ||
            (!packets && !pushes && leg->published != legs->published))
            verdict_reject(&checker->verdict, FAULT_BOUNDS, "the legs of a reduction disagree");
        if (pushes && leg->published) {
            uint32_t reader = readers[leg - legs];
            uint64_t address = address_of(job, leg->published);
            if (!part_holds(&job->part->team[reader], SIDE_OUT, address, leg->bytes) ||
                !job_borrow(checker, job, reader, address, leg->bytes))
                place_reject(checker, "an output that it may write", address, leg->bytes);
            places[found++] = (struct location){address, false};
        }
        if (packets && leg->published)
            places[found++] = place_in_inbox(checker, job, readers[leg - legs],
                                             address_of(job, leg->published), leg->bytes);
    }
    return found;
}

/* A move's legs, with the rank that each serves and where it reads. */
struct move {
    uint32_t count;
    struct leg legs[MAX_LOCAL_RANKS];
    uint32_t served[MAX_LOCAL_RANKS];
    struct location sources[MAX_LOCAL_RANKS];
};

/* Reduces `count` legs from `first` on. A copy is a sum of one. */
static void legs_run(struct checker *checker, const struct job *job, const struct move *move, uint32_t first,
                     uint32_t count, uint32_t op)
{
    const struct leg *legs = move->legs + first;
    const struct location *sources = move->sources + first;
    struct location targets[1 + MAX_LOCAL_RANKS];
    struct value values[MAX_LOCAL_RANKS];
    uint64_t scalars[MAX_LOCAL_RANKS];

    if (legs->bytes == 0)
        return;
    checker->moves++;
    uint32_t target_count = legs_destinations(checker, job, legs, move->served + first, count, targets);
    for (uint32_t index = 0; index < count; index++) {
        struct access access = job_access(checker, job, sources[index]);
        memory_read(&checker->memory, &access, sources[index].address, legs->bytes);
        scalars[index] = legs[index].scalar;
        uint64_t distance = (uint64_t)legs->target - (uint64_t)legs[index].source;
        if (legs->target && distance && least(distance, -distance) < legs->bytes)
            verdict_reject(&checker->verdict, FAULT_RACE, "a target overlaps its source in part");
    }
    for (uint64_t done = 0, run; done < legs->bytes; done += run) {
        run = legs->bytes - done;
        for (uint32_t index = 0; index < count; index++)
            values[index] = memory_look(&checker->memory, sources[index].address + done, &run);
        struct value result = value_reduce(op, values, scalars, count);
        for (uint32_t index = 0; index < target_count; index++)
            place_write(checker, job, targets[index], done, run, result);
    }
}

/* False if a packet has yet to come. */
static bool move_resolve(struct checker *checker, const struct job *job, const struct step *step,
                         uint32_t number, struct move *move)
{
    const struct task *task = &job->task;

    move->count = step_legs(task, step);
    for (uint32_t index = 0; index < move->count; index++) {
        uint32_t member = step->kind == STEP_ADD ? number : index;
        struct leg *leg = &move->legs[index];
        *leg = leg_resolve(task, &job->cursor, &job->view, step, number, index);
        move->served[index] = task_rank_of(task, set_member(task, step->over, member));
        move->sources[index] = (struct location){0};
        if (leg->bytes == 0)
            continue;
        move->sources[index] =
            place_of_source(checker, job, leg, task_rank_of(task, leg_owner(task, step, member)));
        if (leg->from_packets &&
            !memory_has_tag(&checker->memory, move->sources[index].address, leg->bytes, packet_tag(task)))
            return false;
    }
    return true;
}

bool job_move(struct checker *checker, struct job *job, const struct step *step)
{
    struct move move;

    for (uint32_t number = 0; number < step_moves(&job->task, step); number++) {
        if (!move_resolve(checker, job, step, number, &move))
            return false;
        for (uint32_t index = 0; step->kind == STEP_COPY && index < move.count; index++)
            legs_run(checker, job, &move, index, 1, REDUCE_SUM);
        if (step->kind != STEP_COPY && move.count > 0)
            legs_run(checker, job, &move, 0, move.count, step_op(&job->task, step));
    }
    return true;
}

void job_wipe(struct checker *checker, struct job *job)
{
    const struct task *task = &job->task;

    for (uint32_t member = 0; member < task->size; member++) {
        uint64_t bytes = packet_wipe_bytes(task, member) / PACKET_EXPANSION;
        if (bytes == 0)
            continue;
        struct location inbox = place_in_inbox(checker, job, task->rank,
                                               ARENA_ADDRESS(task->rank) + packet_inbox(task, member), bytes);
        struct access access = job_access(checker, job, inbox);
        memory_write(&checker->memory, &access, inbox.address, bytes, (struct value){0}, 0);
    }
}
