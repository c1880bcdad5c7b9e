/*
 * AllGather across nodes. Each rail carries the blocks of the ranks that it serves, a cell for each.
 *
 *   1. A rank that is on no rail stages its input.
 *   2. Each rail copies the inputs of the ranks that it serves to its network buffer.
 *   3. An extra node passes its blocks to an owner of its group.
 *   4. Each rail goes down the tree, gathering at every level (phases.h).
 *   5. It copies its blocks to the output, and stages them.
 *   6. Copy the other blocks from the other rails.
 *
 * A rank that is alone on its node has no steps 1 and 6.
 */
#include "libclient/algo/net/net.h"
#include "libclient/algo/net/phases.h"

/* A rail's blocks of the output of `member`. The staging buffer has the input before them. */
static struct block_ref rail_output(const struct rank_map *rank_map, uint32_t rail, uint32_t member)
{
    struct block_ref location = pulled_from(BUFFER_OUT, rank_map->rail_starts[rail], member, 1);

    location.listed = true;
    return location;
}

static uint32_t rail_blocks(const struct rank_map *rank_map, uint32_t rail)
{
    return rank_map->rail_starts[rail + 1] - rank_map->rail_starts[rail];
}

static struct block_ref cells_after(struct block_ref location, uint32_t cells)
{
    location.cell += cells;
    return location;
}

static void enter(struct phases *phases)
{
    struct builder *builder = phases->builder;
    const struct team *team = phases->team;
    const struct rank_map *rank_map = team->network->rank_map;
    uint32_t node = team->network->topology.node, served = rank_map_served(rank_map, node, team->me);
    uint32_t leaf_cells = phases_held(phases, team->scattered).count;
    struct block_ref leaf = phases_down_input(phases);

    emit_move(builder, MOVE_COPY, phases->lag);
    for (uint32_t index = 0; index < served; index++)
        emit_operand(builder, pulled_from(BUFFER_IN, 0, team->me + index * team->rails, 0),
                     rank_map->tree.extras ? phases_hop_region(phases, false, index)
                                           : cells_after(leaf, index),
                     NOWHERE);
    if (!rank_map->tree.extras)
        return;

    phases_hop(phases, 0, leaf_cells ? 0 : served);
    emit_move(builder, MOVE_COPY, phases->lag);
    if (leaf_cells)
        emit_run(builder, phases_hop_region(phases, false, 0), leaf, served);
    if (leaf_cells > served)
        emit_run(builder, phases_hop_region(phases, true, 0), cells_after(leaf, served), leaf_cells - served);
}

static void emit(struct builder *builder, const struct team *team)
{
    const struct rank_map *rank_map = team->network->rank_map;
    struct phases phases = {builder, team, .goal = GOAL_COMBINE, .by_rank = true};
    uint32_t me = team->me;

    builder->schedule.cells = 1 + rail_blocks(rank_map, 0);
    phases_grant(&phases);
    if (team->size > 1) {
        emit_barriers(builder, 0, 1);
        emit_move(builder, MOVE_COPY, 0);
        emit_input(builder, 0, me % team->rails, 0);
    }
    phases.lag = team->size > 1 || team->direct;
    if (me < team->rails) {
        struct block_ref output = rail_output(rank_map, me, me);
        enter(&phases);
        phases_down(&phases);
        emit_operand(builder, phases_down_output(&phases), output, team->size > 1 ? output : NOWHERE)->cells =
            rail_blocks(rank_map, me);
    } else {
        phases.lag += team->scattered + !!rank_map->tree.extras;
    }
    if (team->size == 1)
        return;

    emit_barriers(builder, phases.lag, phases.lag + 1);
    emit_move(builder, MOVE_COPY, phases.lag + 1);
    for (uint32_t step = 1; step <= team->rails; step++) {
        uint32_t rail = (me + step) % team->rails;
        if (rail != me)
            emit_operand(builder, rail_output(rank_map, rail, rail), rail_output(rank_map, rail, me), NOWHERE)
                ->cells = rail_blocks(rank_map, rail);
    }
}

static struct algorithm_cost cost(const struct team *team)
{
    const struct rank_map *rank_map = team->network->rank_map;
    struct algorithm_cost cost = {.exchanges = rank_map->widest > 1 ? 2 : 0,
                                  .moved = rank_map->ranks + 1,
                                  .pulled = rank_map->ranks - rail_blocks(rank_map, 0),
                                  .spared = team->direct ? rail_blocks(rank_map, 0) : 0,
                                  .rounds =
                                      !!rank_map->tree.extras + (team->direct && rank_map->widest == 1)};

    phases_add_cost(team, NET_DOWN, rail_blocks(rank_map, 0), &cost);
    return cost;
}

const struct algorithm net_all_gather = {
    .name = "tree",
    .kind = OPERATION_ALL_GATHER,
    .cost = cost,
    .emit = emit,
};
