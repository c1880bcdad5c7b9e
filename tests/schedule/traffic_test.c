/* Checks that the unrooted algorithms spread their traffic evenly over a node's links at each move. */
#include <criterion/criterion.h>
#include <stdlib.h>
#include <sys/param.h>

#include "libclient/topo/links.h"
#include "tests/schedule/runs.h"
#include "tests/support/check.h"

/* A GPU loads from this many operands of a move at once. No mesh joins more GPUs than that. */
enum { BATCH = 8 };

TestSuite(traffic, .timeout = 120);

static const uint32_t rank_counts[] = {2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 64};

/* In blocks, from one rank to another. */
struct traffic {
    uint32_t ranks;
    uint32_t blocks[MAX_LOCAL_RANKS][MAX_LOCAL_RANKS];
};

/* LL words are written to their reader. `pushes` says that results go straight to the peers' outputs. */
static void operand_count(struct traffic *traffic, const struct schedule *schedule, const struct move *move,
                          uint32_t index, uint32_t me, bool pushes)
{
    const struct schedule_operand *operand = schedule_operands(schedule) + move->first + index;
    bool to_reader = schedule->is_ll || (pushes && operand->staged.buffer == BUFFER_OUT);

    if (pushes && move->lag == schedule->depth)
        return;
    if (!schedule->is_ll && operand->source.member != me)
        traffic->blocks[operand->source.holder][me]++;
    if (operand->staged.buffer && (move->kind == MOVE_COPY || move->stages_each || to_reader || index == 0))
        traffic->blocks[me][to_reader ? operand->staged.member : operand->staged.holder]++;
}

/* Whether the same enters and leaves each group of `size` adjacent ranks. */
static bool uplinks_are_even(const struct traffic *traffic, uint32_t size)
{
    uint32_t out[MAX_LOCAL_RANKS] = {0}, in[MAX_LOCAL_RANKS] = {0};

    for (uint32_t from = 0; from < traffic->ranks; from++) {
        for (uint32_t to = 0; to < traffic->ranks; to++) {
            out[from / size] += from / size != to / size ? traffic->blocks[from][to] : 0;
            in[to / size] += from / size != to / size ? traffic->blocks[from][to] : 0;
        }
    }
    for (uint32_t group = 0; group < traffic->ranks / size; group++)
        if (out[group] != out[0] || in[group] != out[0])
            return false;
    return true;
}

/* On PCIe, a switch or a socket may have any share of the ranks, as long as all have the same. */
static bool traffic_is_even(const struct traffic *traffic, enum link_kind links)
{
    for (uint32_t size = 1; size <= (links == LINK_PCIE ? traffic->ranks : 1); size++)
        if (traffic->ranks % size == 0 && !uplinks_are_even(traffic, size))
            return false;
    for (uint32_t from = 0; links == LINK_MESH && from < traffic->ranks; from++)
        for (uint32_t to = 0; to < traffic->ranks; to++)
            if (from != to && traffic->blocks[from][to] != traffic->blocks[0][1])
                return false;
    return true;
}

static bool operands_are_even(struct schedule *const *schedules, uint32_t ranks, uint32_t number,
                              uint32_t first, uint32_t count, bool pushes, enum link_kind links)
{
    static struct traffic traffic;

    traffic = (struct traffic){.ranks = ranks};
    for (uint32_t me = 0; me < ranks; me++) {
        CHECK_EQ(schedules[me]->move_count, schedules[0]->move_count);
        const struct move *move = schedule_moves(schedules[me]) + number;
        for (uint32_t index = first; index < MIN(first + count, move->count); index++)
            operand_count(&traffic, schedules[me], move, index, me, pushes);
    }
    return traffic_is_even(&traffic, links);
}

/*
 * A copy finishes one batch before the next. A reduction takes all of them for each vector, so it counts as a
 * whole.
 */
static bool algorithm_is_even(struct choice choice, uint32_t ranks, enum link_kind links)
{
    static struct builder builder;
    struct schedule *schedules[MAX_LOCAL_RANKS] = {0};
    uint8_t ring[MAX_LOCAL_RANKS];
    bool is_even = true;

    for (uint32_t me = 0; me < ranks; me++)
        ring[me] = (uint8_t)me;
    for (uint32_t me = 0; me < ranks; me++) {
        builder_start(&builder, ranks, me, choice.ll);
        choice.algorithm->emit(&builder,
                               &(struct team){.size = ranks, .me = me, .ring = ring, .may_push = true});
        schedules[me] = builder_finish(&builder, choice.algorithm->cut != BLOCKS_OF_COUNT);
        CHECK(schedules[me]);
    }
    for (uint32_t number = 0; number < schedules[0]->move_count; number++) {
        const struct move *move = schedule_moves(schedules[0]) + number;
        uint32_t step = move->kind == MOVE_COPY ? BATCH : move->count;
        for (uint32_t first = 0; first < move->count; first += step)
            for (int pushes = 0; pushes <= schedules[0]->pushes; pushes++)
                is_even &= operands_are_even(schedules, ranks, number, first, step, pushes, links);
    }
    for (uint32_t me = 0; me < ranks; me++)
        free(schedules[me]);
    return is_even;
}

static void defaults_check(uint32_t ranks, enum link_kind links)
{
    static struct planner planner;

    planner_init(&planner, &tuning_gpu, ranks, 0);
    planner_select_for(&planner, links);
    for (int kind = 0; kind < CALL_KINDS; kind++) {
        struct plan last = {0};
        for (uint64_t bytes = 1; !kind_has_root(call_kinds[kind]) && bytes < 1ull << 34;
             bytes += bytes / 4 + 1) {
            struct work work = {.signature = call_plain(call_kinds[kind], bytes, 0).signature};
            struct plan plan = planner_cut(&planner, &work, MAX_CHANNELS);
            CHECK(plan.algorithm);
            if (plan.algorithm != last.algorithm || plan.ll != last.ll)
                CHECKF(algorithm_is_even((struct choice){plan.algorithm, .ll = plan.ll}, ranks, links),
                       "%s of kind %u%s is uneven for %u ranks on links of kind %u", plan.algorithm->name,
                       call_kinds[kind], plan.ll ? " with LL" : "", ranks, links);
            last = plan;
        }
    }
}

Test(traffic, the_defaults_load_all_links_evenly_at_each_move)
{
    for (const uint32_t *ranks = rank_counts; ranks < rank_counts + LENGTH(rank_counts); ranks++) {
        defaults_check(*ranks, LINK_SWITCH);
        defaults_check(*ranks, LINK_PCIE);
        if (*ranks <= BATCH)
            defaults_check(*ranks, LINK_MESH);
    }
}

/* An AllGather in which all ranks read their peers in the same order, `each` of them in a move. */
static void unrotated_emit(struct builder *builder, const struct team *team, uint32_t each)
{
    for (uint32_t member = 0; member < team->size; member++) {
        if (member % each == 0)
            emit_move(builder, MOVE_COPY, 1);
        emit_operand(builder, pulled_from(BUFFER_IN, 0, member, 0), own(builder, BUFFER_OUT, member),
                     NOWHERE);
    }
}

static void in_pairs_emit(struct builder *builder, const struct team *team)
{
    unrotated_emit(builder, team, 2);
}

static void at_once_emit(struct builder *builder, const struct team *team)
{
    unrotated_emit(builder, team, team->size);
}

/* Each rank reads one peer, so that its port is as busy as any, but only half of them cross a switch. */
static void lopsided_emit(struct builder *builder, const struct team *team)
{
    emit_move(builder, MOVE_COPY, 1);
    emit_operand(builder, pulled_from(BUFFER_IN, 0, team->me ^ (team->me < 4 ? 1 : 2), 0),
                 own(builder, BUFFER_OUT, 0), NOWHERE);
}

static bool mutant_is_even(void (*emit)(struct builder *, const struct team *), uint32_t ranks,
                           enum link_kind links)
{
    return algorithm_is_even((struct choice){.algorithm = &(struct algorithm){.emit = emit}}, ranks, links);
}

Test(traffic, uneven_algorithms_are_noticed)
{
    for (enum link_kind links = LINK_SWITCH; links <= LINK_PCIE; links++) {
        CHECK(!mutant_is_even(in_pairs_emit, 8, links));
        CHECK(mutant_is_even(at_once_emit, 8, links));
        CHECK(!mutant_is_even(at_once_emit, 16, links));
        CHECK_EQ(mutant_is_even(lopsided_emit, 8, links), links == LINK_SWITCH);
        CHECK_EQ(mutant_is_even(all_gather_ring.emit, 8, links), links != LINK_MESH);
    }
}
