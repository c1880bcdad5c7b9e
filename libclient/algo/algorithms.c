/* Each algorithm as its moves alone. The synchronisation between them is derived, for barriers and for
 * packets. */
#include "libclient/algo/algorithms.h"

#define MAX_MOVES 5

struct algorithm_moves {
    enum plan_blocks blocks;
    bool clobbers_input, pushes;
    struct step moves[MAX_MOVES]; /* by rising lag, up to the first one without a source */
};

#define FROM(buffer, owner, block)                                                                           \
    .source = BUFFER_##buffer, .source_owner = RANK_##owner, .source_block = RANK_##block
#define TO(block) .target = BUFFER_OUT, .target_block = RANK_##block
#define ON(set) .runs_on = SET_##set

/* Publishes the input, or each reader's block of it, to `readers`. */
#define OFFER(readers, block)                                                                                \
    .kind = STEP_COPY, .over = SET_##readers, FROM(IN, ME, block), .publish = BUFFER_IN
#define COPY(stage, set) .kind = STEP_COPY, .lag = (stage), .over = SET_##set
#define REDUCE(stage) .kind = STEP_REDUCE, .lag = (stage), .over = SET_ALL

/*
 * A direct algorithm takes one exchange. A sliced one takes two, but spreads its traffic so that no rank
 * sends or receives more than it must (Rabenseifner's reduction and van de Geijn's broadcast, among fully
 * connected ranks).
 */
// clang-format off
#define ALL_REDUCE_SLICES { \
    {OFFER(OTHERS, EACH)}, \
    {REDUCE(1), FROM(IN, EACH, ME), TO(ME), .publish = BUFFER_OUT}, \
    {COPY(2, OTHERS), FROM(OUT, EACH, EACH), TO(EACH)}, \
}

static const struct algorithm_moves algorithms[ALGORITHM_COUNT] = {
    [ALGORITHM_LOCAL_COPY] = {.moves = {
        {COPY(0, ME), FROM(IN, ME, NONE), TO(NONE)},
    }},
    [ALGORITHM_LOCAL_REDUCE] = {.moves = {
        {REDUCE(0), FROM(IN, ME, NONE), TO(NONE)},
    }},
    [ALGORITHM_ALL_REDUCE_DIRECT] = {.clobbers_input = true, .moves = {
        {OFFER(OTHERS, NONE)},
        {REDUCE(1), FROM(IN, EACH, NONE), TO(NONE)},
    }},
    [ALGORITHM_ALL_REDUCE_SLICED] = {.blocks = BLOCKS_SLICES, .moves = ALL_REDUCE_SLICES},
    [ALGORITHM_ALL_REDUCE_PUSHED] = {.blocks = BLOCKS_SLICES, .pushes = true, .moves = ALL_REDUCE_SLICES},
    [ALGORITHM_ALL_REDUCE_BIAS] = {.blocks = BLOCKS_SLICES, .moves = {
        {OFFER(OTHERS, EACH)},
        {REDUCE(1), FROM(IN, EACH, ME), .publish = BUFFER_TEMP},
        {.kind = STEP_ADD, .lag = 2, .over = SET_ALL, FROM(TEMP, EACH, EACH), TO(EACH)},
    }},
    [ALGORITHM_REDUCE_DIRECT] = {.moves = {
        {ON(NON_ROOTS), OFFER(ROOT, NONE)},
        {ON(ROOT), REDUCE(1), FROM(IN, EACH, NONE), TO(NONE)},
    }},
    [ALGORITHM_REDUCE_SLICED] = {.blocks = BLOCKS_NON_ROOT_SLICES, .moves = {
        {OFFER(NON_ROOTS, EACH)},
        {ON(NON_ROOTS), REDUCE(1), FROM(IN, EACH, ME), .publish = BUFFER_TEMP},
        {ON(ROOT), COPY(2, OTHERS), FROM(TEMP, EACH, EACH), TO(EACH)},
    }},
    [ALGORITHM_REDUCE_SCATTER] = {.moves = {
        {OFFER(OTHERS, EACH)},
        {REDUCE(1), FROM(IN, EACH, ME), TO(NONE)},
    }},
    [ALGORITHM_ALL_GATHER] = {.moves = {
        {OFFER(OTHERS, NONE)},
        {COPY(1, ALL), FROM(IN, EACH, NONE), TO(EACH)},
    }},
    [ALGORITHM_BROADCAST_DIRECT] = {.moves = {
        {ON(ROOT), OFFER(OTHERS, NONE)},
        {COPY(1, ME), FROM(IN, ROOT, NONE), TO(NONE)},
    }},
    [ALGORITHM_BROADCAST_SLICED] = {.blocks = BLOCKS_NON_ROOT_SLICES, .moves = {
        {ON(ROOT), OFFER(OTHERS, EACH)},
        {ON(ROOT), COPY(1, OTHERS), FROM(IN, ME, EACH), TO(EACH)},
        {ON(NON_ROOTS), COPY(1, ME), FROM(IN, ROOT, ME), TO(ME), .publish = BUFFER_OUT},
        {ON(NON_ROOTS), COPY(2, NON_ROOTS), FROM(OUT, EACH, EACH), TO(EACH)},
    }},
    [ALGORITHM_GATHER] = {.moves = {
        {ON(NON_ROOTS), OFFER(ROOT, NONE)},
        {ON(ROOT), COPY(1, ALL), FROM(IN, EACH, NONE), TO(EACH)},
    }},
    [ALGORITHM_SCATTER] = {.moves = {
        {ON(ROOT), OFFER(OTHERS, EACH)},
        {COPY(1, ME), FROM(IN, ROOT, ME), TO(NONE)},
    }},
    [ALGORITHM_ALL_TO_ALL] = {.clobbers_input = true, .moves = {
        {OFFER(OTHERS, EACH)},
        {COPY(1, ALL), FROM(IN, EACH, ME), TO(EACH)},
    }},
    [ALGORITHM_TRANSFER] = {.moves = {
        {ON(ROOT), OFFER(OTHERS, NONE)},
        {ON(NON_ROOTS), COPY(1, ME), FROM(IN, ROOT, NONE), TO(NONE)},
    }},
};
// clang-format on

static void plan_append(struct plan *plan, struct step step)
{
    plan->steps[plan->step_count++] = step;
}

/* The stages run side by side on successive chunks, with one barrier after them all. */
static void plan_build_with_barriers(struct plan *plan, const struct step *moves)
{
    for (const struct step *move = moves; move->source != BUFFER_NONE; move++) {
        struct step step = *move;
        if (step.target == BUFFER_NONE && step.kind == STEP_COPY && step.source_block == RANK_NONE)
            step.over = SET_ME; /* one staged copy serves all readers */
        if (step.publish != BUFFER_NONE) {
            plan->published[0] |= step.runs_on != SET_ROOT ? BUFFER_BIT(step.publish) : 0;
            plan->published[1] |= step.runs_on != SET_NON_ROOTS ? BUFFER_BIT(step.publish) : 0;
            plan->stages_blocks |= step.source_block != RANK_NONE;
        }
        plan->depth = step.lag;
        plan_append(plan, step);
    }
    if (plan->depth > 0) {
        plan_append(plan, (struct step){.kind = STEP_SIGNAL, .when = WHEN_GUARDING});
        plan_append(plan, (struct step){.kind = STEP_WAIT, .when = WHEN_GUARDING});
    }
}

/* The stages run one after the other. Packets announce themselves, so only the headers are waited for. */
static void plan_build_with_packets(struct plan *plan, const struct step *moves)
{
    bool waited = false;

    plan->packets = true;
    for (const struct step *move = moves; move->source != BUFFER_NONE; move++) {
        if (move->lag > 0 && !waited) {
            plan_append(plan, (struct step){.kind = STEP_WAIT});
            waited = true;
        }
        struct step step = *move;
        step.lag = 0;
        plan_append(plan, step);
    }
}

void plan_library_build(struct plan_library *library)
{
    for (int index = 0; index < ALGORITHM_COUNT; index++) {
        const struct algorithm_moves *algorithm = &algorithms[index];
        struct plan *plans = &library->plans[PLAN_INDEX(index, false)];

        plans[0] = (struct plan){.blocks = algorithm->blocks, .clobbers_input = algorithm->clobbers_input};
        plans[1] = plans[0];
        plans[0].pushes = algorithm->pushes;
        plan_build_with_barriers(&plans[0], algorithm->moves);
        plan_build_with_packets(&plans[1], algorithm->moves);
    }
}
