/*
 * AlltoAll across nodes of equal size. Data changes rails within its first node, so each rank sends one
 * message to each other node, and only along its rail.
 *
 *   1. Stage each rail's blocks of the input.
 *   2. Each rank copies its rail's blocks of the node's inputs: its own to the output, and the others to its
 *      network buffer, where those for one node are adjacent.
 *   3. It sends each node its blocks.
 *   4. It copies the blocks that it has received to the output.
 *
 * A rank that is alone on its node has no step 1. In a direct call it first grants its output.
 */
#include "libclient/algo/net/net.h"
#include "libclient/algo/net/phases.h"

/* Up to this many ranks, each block has an operand of its own, which a GPU resolves sooner than a row. */
enum { MOST_RANKS_WITHOUT_ROWS = 16 };

/* Nodes go by their *place* on a rail, which is that of their ranks in the topology's `order`. */
struct exchange {
    struct builder *builder;
    const struct team *team;
    uint32_t nodes, place;
};

/* The blocks of `rail` from `place` on, in a buffer of `member`. They are staged in the same order. */
static struct block_ref blocks(const struct exchange *exchange, enum buffer buffer, uint32_t member,
                               uint32_t rail, uint32_t place)
{
    uint32_t first = rail * exchange->nodes + place;
    struct block_ref location = pulled_from(buffer, first, member, first);

    location.listed = true;
    return location;
}

/* In a region of the node at `owner`, a cell for each member of each other node. Rows go from node to node.
 */
static struct block_ref cells(const struct exchange *exchange, enum net_region kind, uint32_t owner,
                              uint32_t place, uint32_t member)
{
    const struct team *team = exchange->team;
    uint32_t region =
        kind == REGION_OUTGOING ? team->network->forwarded_from : team->network->regions[0][kind];

    return (struct block_ref){.buffer = BUFFER_NET,
                              .block = region / NET_REGION_UNIT,
                              .member = team->me,
                              .holder = team->size - 1,
                              .cell = (place - (place > owner)) * team->size + member,
                              .listed = team->direct,
                              .direct = !team->direct             ? BUFFER_NONE
                                        : kind == REGION_OUTGOING ? BUFFER_IN
                                                                  : BUFFER_OUT,
                              .skips = place > owner};
}

/* Copies one member's blocks for `count` other nodes to the network buffer, or those from them out of it. */
static void rows_copy(const struct exchange *exchange, enum net_region kind, uint32_t member, uint32_t place,
                      uint32_t count)
{
    struct block_ref net = cells(exchange, kind, exchange->place, place, member);
    uint32_t me = exchange->team->me;

    if (count && kind == REGION_OUTGOING)
        emit_operand(exchange->builder, blocks(exchange, BUFFER_IN, member, me, place), net, NOWHERE)->cells =
            count;
    else if (count)
        emit_operand(exchange->builder, net, blocks(exchange, BUFFER_OUT, me, member, place), NOWHERE)
            ->cells = count;
}

/* The nodes before this one and those after it have a move each, so that all operands have every row. */
static void region_copy(const struct exchange *exchange, enum net_region kind, uint32_t lag)
{
    const struct team *team = exchange->team;

    emit_move(exchange->builder, MOVE_COPY, lag);
    if (exchange->nodes * team->size <= MOST_RANKS_WITHOUT_ROWS) {
        for (uint32_t place = 0; place < exchange->nodes; place++)
            for (uint32_t step = 0; step < team->size; step++)
                rows_copy(exchange, kind, team_after(team, step), place, place != exchange->place);
        return;
    }
    for (uint32_t step = 0; step < team->size; step++)
        rows_copy(exchange, kind, team_after(team, step), 0, exchange->place);
    emit_move(exchange->builder, MOVE_COPY, lag);
    for (uint32_t step = 0; step < team->size; step++)
        rows_copy(exchange, kind, team_after(team, step), exchange->place + 1,
                  exchange->nodes - exchange->place - 1);
}

static uint32_t node_at(const struct network_planner *network, uint32_t place)
{
    return network->rank_map->locations[network->topology.order[place]].node;
}

/* Each node starts with another partner, so that not all send to the same one at once. */
static void messages_emit(const struct exchange *exchange, enum net_phase phase, uint32_t lag)
{
    const struct team *team = exchange->team;

    for (uint32_t step = 1; step < exchange->nodes; step++) {
        uint32_t place = (exchange->place + step) % exchange->nodes;
        struct message message = {0};
        if (phase != NET_GRANT)
            message = (struct message){cells(exchange, REGION_OUTGOING, exchange->place, place, 0),
                                       cells(exchange, REGION_INCOMING, place, exchange->place, 0),
                                       .cells = team->size};
        message.lag = (uint8_t)lag;
        message.phase = phase;
        message.partner =
            (uint8_t)rank_map_node_partner(team->network->rank_map, node_at(team->network, place));
        emit_message(exchange->builder, message);
    }
}

static void emit(struct builder *builder, const struct team *team)
{
    const struct topology *topology = &team->network->topology;
    struct exchange exchange = {builder, team, topology->nodes, 0};
    uint32_t me = team->me, lag = team->size > 1 || team->direct;

    while (node_at(team->network, exchange.place) != topology->node)
        exchange.place++;
    builder->schedule.cells = topology->ranks;
    if (team->direct)
        messages_emit(&exchange, NET_GRANT, 0);
    if (team->size > 1)
        emit_barriers(builder, 0, 1);
    emit_move(builder, MOVE_COPY, 0);
    for (uint32_t step = 1; step < team->size; step++) {
        struct block_ref input = blocks(&exchange, BUFFER_IN, me, team_after(team, step), 0);
        emit_operand(builder, input, NOWHERE, input)->cells = exchange.nodes;
    }

    emit_move(builder, MOVE_COPY, lag);
    for (uint32_t step = 0; step < team->size; step++)
        emit_operand(builder, blocks(&exchange, BUFFER_IN, team_after(team, step), me, exchange.place),
                     blocks(&exchange, BUFFER_OUT, me, team_after(team, step), exchange.place), NOWHERE);
    region_copy(&exchange, REGION_OUTGOING, lag);
    messages_emit(&exchange, NET_UP, lag);
    region_copy(&exchange, REGION_INCOMING, lag + 1);
}

static struct algorithm_cost cost(const struct team *team)
{
    const struct topology *topology = &team->network->topology;
    double remote = topology->ranks - team->size;

    return (struct algorithm_cost){.exchanges = team->size > 1,
                                   .moved = 2.0 * topology->ranks - topology->nodes + remote,
                                   .pulled = topology->ranks - topology->nodes,
                                   .spared = team->direct ? 2 * remote : topology->ranks - topology->nodes,
                                   .rounds = 1 + team->direct,
                                   .messages = topology->nodes - 1,
                                   .sent = remote};
}

const struct algorithm net_all_to_all = {
    .name = "rail",
    .kind = OPERATION_ALL_TO_ALL,
    .clobbers_input = true,
    .cost = cost,
    .emit = emit,
};
