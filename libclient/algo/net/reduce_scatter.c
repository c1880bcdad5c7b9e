/*
 * ReduceScatter across nodes. Each rail carries the blocks of the ranks that it serves, a cell for each.
 *
 *   1. Stage each rail's blocks of the input.
 *   2. Each rail reduces its blocks of the node's inputs into its network buffer.
 *   3. It goes up the tree, scattering at every level (phases.h).
 *   4. An owner passes the blocks of its group's extra node on to it.
 *   5. Each rail copies its own block to the output, and stages those of the other ranks that it serves.
 *   6. Those copy theirs to the output.
 *
 * A rank that is alone on its node has no steps 1 and 6. If there is no extra node and every rank is on a
 * rail, step 3 writes the output, and is the last.
 */
#include "libclient/algo/net/net.h"
#include "libclient/algo/net/phases.h"

/* More blocks than this are short, so a rail reduces them as one run. That needs them all staged. */
enum { MOST_LOOSE_BLOCKS = 16 };

/* A rail's blocks of the input of `member`. Unless they are zero-copy, they are staged in the rails' order.
 */
static struct block_ref rail_input(const struct rank_map *rank_map, uint32_t rail, uint32_t member,
                                   bool packs)
{
    uint32_t first = rank_map->rail_starts[rail];
    struct block_ref location = pulled_from(packs ? BUFFER_TEMP : BUFFER_IN, first, member, first);

    location.listed = !packs;
    return location;
}

static void enter(struct phases *phases)
{
    struct builder *builder = phases->builder;
    const struct team *team = phases->team;
    const struct rank_map *rank_map = team->network->rank_map;
    const uint32_t *starts = rank_map->rail_starts;
    bool packs = team->size > 1 && starts[1] > MOST_LOOSE_BLOCKS;
    uint32_t me = team->me;

    if (team->size > 1) {
        emit_barriers(builder, 0, 1);
        emit_move(builder, MOVE_COPY, phases->lag++);
    }
    for (uint32_t rail = 0; rail < team->rails; rail++)
        if (rail != me || packs)
            emit_operand(builder, rail_input(rank_map, rail, me, false), NOWHERE,
                         rail_input(rank_map, rail, me, packs))
                ->cells = starts[rail + 1] - starts[rail];

    emit_move(builder, MOVE_REDUCE, phases->lag);
    for (uint32_t member = 0; member < team->size && me < team->rails; member++) {
        struct schedule_operand *operand = emit_run(builder, rail_input(rank_map, me, member, packs),
                                                    phases_up_input(phases), starts[me + 1] - starts[me]);
        operand->is_run = packs;
        operand->is_copy = team->size == 1;
    }
}

/* The results lie in a leaf: first the owner's, and then those of its extra node. */
static void cross(struct phases *phases)
{
    struct builder *builder = phases->builder;
    const struct team *team = phases->team;
    const struct rank_map *rank_map = team->network->rank_map;
    uint32_t node = team->network->topology.node, served = rank_map_served(rank_map, node, team->me);
    bool is_extra = tree_is_extra(&rank_map->tree, node);

    phases_up(phases, (struct destination){phases_hop_region(phases, false, 0), NOWHERE});
    phases_hop(phases, is_extra ? 0 : served,
               is_extra ? 0 : phases_held(phases, team->scattered).count - served);

    emit_move(builder, MOVE_COPY, phases->lag);
    emit_operand(builder, phases_hop_region(phases, is_extra, 0), own(builder, BUFFER_OUT, 0), NOWHERE);
    for (uint32_t index = 1; index < served; index++)
        emit_operand(
            builder, phases_hop_region(phases, is_extra, index), NOWHERE,
            pulled_by(builder, BUFFER_TEMP, 0, team->me + index * team->rails, rank_map->ranks + index));
}

static void emit(struct builder *builder, const struct team *team)
{
    const struct rank_map *rank_map = team->network->rank_map;
    struct phases phases = {builder, team, .goal = GOAL_COMBINE, .by_rank = true};

    builder->schedule.cells = rank_map->ranks;
    enter(&phases);
    if (rank_map_leaves_are_blocks(rank_map)) {
        phases_up(&phases, (struct destination){own(builder, BUFFER_OUT, 0), NOWHERE});
        return;
    }
    builder->schedule.cells += rank_map->widest;
    if (team->me < team->rails)
        cross(&phases);
    else
        phases.lag += team->scattered + 1;
    if (team->size == 1)
        return;

    emit_barriers(builder, phases.lag, phases.lag + 1);
    emit_move(builder, MOVE_COPY, phases.lag + 1);
    if (team->me >= team->rails)
        emit_operand(
            builder,
            pulled_from(BUFFER_TEMP, 0, team->me % team->rails, rank_map->ranks + team->me / team->rails),
            own(builder, BUFFER_OUT, 0), NOWHERE);
}

static struct algorithm_cost cost(const struct team *team)
{
    const struct rank_map *rank_map = team->network->rank_map;
    uint32_t blocks = rank_map->rail_starts[1];
    bool packs = rank_map->widest > 1 && blocks > MOST_LOOSE_BLOCKS;
    uint32_t staged = rank_map->ranks - (packs ? 0 : blocks);
    struct algorithm_cost cost = {.exchanges = (rank_map->widest > 1) + (rank_map->widest > rank_map->rails),
                                  .moved = staged + reduction_cost(blocks, rank_map->widest),
                                  .pulled = blocks * (rank_map->widest - 1),
                                  .spared = packs                                   ? 0
                                            : rank_map->widest == 1 && team->direct ? blocks
                                                                                    : staged,
                                  .rounds = !!rank_map->tree.extras};

    phases_add_cost(team, NET_UP, blocks, &cost);
    return cost;
}

const struct algorithm net_reduce_scatter = {
    .name = "tree",
    .kind = OPERATION_REDUCE_SCATTER,
    .cost = cost,
    .emit = emit,
};
