/* Says which expressions the outputs must hold, or else what each rank must report. */
#include <inttypes.h>

#include "tests/schedule/layouts.h"
#include "tests/schedule/model.h"

/* Whatever a buffer holds at first is named by its part's address. */
static struct value value_given(const struct part *part, int side, uint64_t position)
{
    uint64_t name = random_mix(part->base + (uint64_t)side);
    return (struct value){name, name, position};
}

/* Positions count the bytes of fp32 values while they are such. Garbage stays garbage. */
struct value value_reduce(struct reduction reduction, const struct value *sources, const uint64_t *scalars)
{
    bool scales = reduction.op == REDUCE_PREMUL_SUM || (reduction.population && reduction.type >= TYPE_F16);
    uint64_t how = random_mix((uint64_t)reduction.population << 32 | reduction.conversion << 16 |
                              reduction.type << 8 | (reduction.op + 1));
    struct value result = {how, (reduction.sources - 1) * how, sources->position};

    if (reduction.sources == 1 && reduction.op != REDUCE_PREMUL_SUM && !reduction.conversion)
        return *sources;
    for (uint32_t index = 0; index < reduction.sources; index++) {
        if (!sources[index].expression || sources[index].position != sources->position)
            return (struct value){0};
        result.expression = random_mix(result.expression + sources[index].expression);
        result.expression = random_mix(result.expression + (scales ? scalars[index] : 0));
        result.terms += sources[index].terms;
    }
    if (reduction.conversion == CONVERT_TO_F32)
        result.position = result.position * sizeof(float) / element_bytes((enum element_type)reduction.type);
    if (reduction.conversion == CONVERT_FROM_F32)
        result.position = result.position * element_bytes((enum element_type)reduction.type) / sizeof(float);
    return result;
}

void part_fill(const struct part *part)
{
    for (int side = 0; side < SIDE_COUNT; side++)
        if (side != SIDE_OUT && part->footprint.bytes[side])
            memory_fill(part->memory, part->base + part->footprint.offsets[side], part->footprint.bytes[side],
                        value_given(part, side, 0));
}

/* The inputs of one node, in the order of their ranks. */
static struct value node_result(const struct part *team, const struct rank *first, uint32_t op, bool widens)
{
    struct reduction reduction = {team->call->signature.type, op, first->planner.layout.ranks, 0,
                                  widens ? CONVERT_TO_F32 : CONVERT_NOTHING};
    struct value sources[MAX_LOCAL_RANKS] = {0};
    uint64_t scalars[MAX_LOCAL_RANKS] = {0};

    for (uint32_t member = 0; member < reduction.sources; member++) {
        const struct part *part = &team[rank_beside(first, member)->index];
        sources[member] = value_given(part, SIDE_IN, 0);
        scalars[member] = part->work.scalar;
    }
    return value_reduce(reduction, sources, scalars);
}

/* Floats pass means on, with their weights. Integers pass sums on, and only the last join divides. */
static struct value nodes_result(const struct part *team)
{
    const struct signature *signature = &team->call->signature;
    const struct topology *topology = &team->rank->network.topology;
    bool widens = team->work.widening > 1, averages = signature->op == REDUCE_AVG;
    uint32_t early_op = averages && signature->type < TYPE_F16 ? REDUCE_SUM : signature->op;
    struct value *values = checker_allocate(running->nodes * sizeof(*values));
    uint64_t *weights = checker_allocate(running->nodes * sizeof(*weights));

    for (uint32_t node = 0; node < running->nodes; node++) {
        values[node] =
            node_result(team, &running->ranks[topology_member(topology, node, 0)], early_op, widens);
        weights[node] = topology_node_size(topology, node);
    }
    for (uint32_t count = running->nodes, joins; count > 1; count = joins) {
        joins = 0;
        for (uint32_t first = 0, width; first < count; first += width, joins++) {
            width = join_width(running->nodes, count, joins);
            uint32_t op = width == count ? signature->op : early_op, population = 0;
            for (uint32_t index = first; index < first + width; index++)
                population += (uint32_t)weights[index];
            struct reduction reduction = {widens && width < count ? TYPE_F32 : signature->type,
                                          op == REDUCE_PREMUL_SUM ? REDUCE_SUM : op, width,
                                          op == REDUCE_AVG ? population : 0,
                                          widens && width == count ? CONVERT_FROM_F32 : CONVERT_NOTHING};
            values[joins] = value_reduce(reduction, values + first, weights + first);
            weights[joins] = population;
        }
    }
    return *values;
}

/* `reduced` is all inputs combined. */
static struct value value_expected(const struct part *part, uint32_t block, struct value reduced)
{
    const struct call *call = part->call;
    struct origin origin = call_origin(call, running->setup.ranks, part->rank->index, block);

    if (!kind_reduces(call->signature.kind))
        return value_given(&part->team[origin.first], SIDE_IN, origin.position);
    reduced.position = origin.position;
    return value_reduce((struct reduction){call->signature.type, REDUCE_SUM,
                                           .sources = part->footprint.bytes[SIDE_BIAS] ? 2 : 1},
                        (struct value[]){reduced, value_given(part, SIDE_BIAS, 0)}, NULL);
}

static uint64_t output_address(const struct part *part)
{
    return part->base + part->footprint.offsets[SIDE_OUT];
}

/* An algorithm that reorders must have the same terms, and give all ranks the same expression. */
static void run_check(const struct part *part, uint64_t offset, uint64_t bytes, struct value expected)
{
    for (uint64_t done = 0, run; done < bytes; done += run) {
        run = bytes - done;
        struct value value = memory_look(part->memory, output_address(part) + offset + done, &run);
        if (part->reorders)
            expected.expression =
                memory_look(part->team->memory, output_address(part->team) + offset + done, &run).expression;
        if (value.expression != expected.expression ||
            (value.expression &&
             (value.terms != expected.terms || value.position != expected.position + done)) ||
            (part->reorders && !value.expression))
            REJECT(FAULT_RESULT, "byte %" PRIu64 " of the output is %s", offset + done,
                   value.expression ? "wrong" : "garbage, or not written");
    }
}

/* Data that go as transfers are not the schedule's. */
static void output_check(const struct part *part, struct value reduced)
{
    const struct call *call = part->call;
    uint64_t size = block_bytes(&part->work.signature), total = part->footprint.bytes[SIDE_OUT];

    if (call->signature.kind == OPERATION_SEND && total) {
        uint64_t sent = least(part->team[call->sender].work.signature.count, total);
        run_check(part, 0, sent, value_expected(part, 0, reduced));
        run_check(part, sent, total - sent, (struct value){0});
    } else if (!running->setup.rank_map || !network_needs_transfers(&part->rank->network, &call->signature)) {
        for (uint32_t block = 0; block * size < total; block++)
            run_check(part, block * size, size, value_expected(part, block, reduced));
    }
}

static bool signatures_agree(const struct signature *a, const struct signature *b)
{
    return a->kind >= OPERATION_SEND ? a->count == b->count : signatures_match(a, b);
}

static uint32_t job_rank_of(const struct rank *rank, uint32_t named)
{
    return named & RANK_OF_JOB ? named ^ RANK_OF_JOB : rank_beside(rank, named)->index;
}

static bool part_is_done(const struct part *part)
{
    for (uint32_t index = 0; index < part->work.channels; index++)
        if (part->jobs[index].state != JOB_DONE)
            return false;
    return true;
}

/*
 * A sender that ran ahead has yet to look. It is for the monitor thread to end a wait on a channel that the
 * peer does not have, or for a peer that gave up an earlier call.
 */
static bool part_may_not_know(const struct part *part)
{
    if (running->cut_short || part->may_finish)
        return true;
    return part->jobs->cpu.progress.ahead &&
           (!part_is_done(part) || part->call->signature.kind == OPERATION_SEND);
}

/* The report must name two ranks that do disagree, with the calls that they made. */
static void failure_check(const struct part *part)
{
    const struct status_page *status = part->rank->cpu.environment.status;

    if (!status->error && part_may_not_know(part))
        return;
    if (FAILURE_CAUSE(status->error) != FAILURE_MISMATCH)
        REJECT(FAULT_UNNOTICED, "it does not find that the calls differ");
    const struct part *finder = &part->team[job_rank_of(part->rank, FAILURE_RANK(status->error))];
    if (finder != part && !running->setup.rank_map)
        return;

    const struct signature *own = &finder->work.signature;
    const struct signature *theirs =
        &part->team[job_rank_of(part->rank, status->mismatch_peer_rank)].work.signature;
    if (signatures_agree(own, theirs) || !signatures_agree(own, &status->mismatch_own) ||
        !signatures_agree(theirs, &status->mismatch_peer))
        REJECT(FAULT_UNNOTICED, "its report on rank %u is wrong", status->mismatch_peer_rank & ~RANK_OF_JOB);
}

void team_check(const struct part *team)
{
    struct value reduced = {0};
    bool failed = false;

    for (const struct part *part = team; part < team + running->setup.ranks; part++)
        failed |= part->rank && part->rank->cpu.environment.status->error;
    running->current = team->jobs;
    if (team->must_fail && team->may_finish && !failed)
        REJECT(FAULT_UNNOTICED, "no rank finds that the calls differ, even in the next");
    if (team->call && kind_reduces(team->call->signature.kind))
        reduced = running->setup.rank_map ? nodes_result(team)
                                          : node_result(team, team->rank, team->call->signature.op, false);
    for (const struct part *part = team; part < team + running->setup.ranks; part++) {
        if (!part->call)
            continue;
        running->current = part->jobs;
        if (part->must_fail)
            failure_check(part);
        else if (part_is_done(part))
            output_check(part, reduced);
        else
            running->cut_short = true;
    }
}
