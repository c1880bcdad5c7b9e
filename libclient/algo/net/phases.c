#include "libclient/algo/net/phases.h"

static const struct node_tree *tree_of(const struct team *team)
{
    return &team->network->rank_map->tree;
}

static uint32_t own_node(const struct phases *phases)
{
    return phases->team->network->topology.node;
}

static uint32_t root_node(const struct phases *phases)
{
    return phases->team->network->rank_map->locations[phases->team->root].node;
}

static uint32_t cells_before(const struct phases *phases, uint32_t leaf)
{
    const struct rank_map *rank_map = phases->team->network->rank_map;
    const struct node_tree *tree = &rank_map->tree;
    uint32_t cells = 0, rail = phases->team->me;

    if (!phases->by_rank)
        return leaf / tree_leaves_before(tree, phases->team->scattered);
    while (leaf-- > 0)
        cells += rank_map_leaf_blocks(rank_map, leaf, rail);
    return cells;
}

static struct cells node_holds(const struct phases *phases, uint32_t node, uint32_t level)
{
    const struct node_tree *tree = tree_of(phases->team);

    level = (uint32_t)least(level, phases->team->scattered);
    if (level > 0 && tree_is_extra(tree, node))
        return (struct cells){0, 0};
    uint32_t leaves = tree_leaves_before(tree, level),
             first = level ? tree_leaf(tree, node) / leaves * leaves : 0;
    uint32_t begin = cells_before(phases, first);
    return (struct cells){begin, cells_before(phases, first + leaves) - begin};
}

struct cells phases_held(const struct phases *phases, uint32_t level)
{
    return node_holds(phases, own_node(phases), level);
}

/* Whether the root's data is among what `node` brings to `level`. */
static bool node_covers_root(const struct phases *phases, uint32_t node, uint32_t level)
{
    uint32_t count, first = tree_covered(tree_of(phases->team), node, level, &count);
    return root_node(phases) - first < count;
}

/* Whether it needs what comes down at `level`. */
static bool node_needs(const struct phases *phases, uint32_t node, uint32_t level)
{
    if (phases->goal == GOAL_FROM_ROOT && phases->team->ahead)
        return node != root_node(phases);
    return phases->goal != GOAL_TO_ROOT || node_covers_root(phases, node, level);
}

static uint32_t node_weight(const struct phases *phases, uint32_t node, uint32_t level)
{
    const uint32_t *starts = phases->team->network->topology.starts;
    uint32_t count, first = tree_covered(tree_of(phases->team), node, level, &count);
    return starts[first + count] - starts[first];
}

/* A level's regions share the exchange of their phase. */
static struct block_ref region(const struct phases *phases, uint32_t level, enum net_region kind,
                               uint32_t cell)
{
    bool is_down = kind == REGION_GATHERED, is_hop = level == tree_of(phases->team)->levels;
    bool is_direct = phases->team->direct && level == 0 && kind != REGION_INCOMING;

    return (struct block_ref){.buffer = BUFFER_NET,
                              .block = phases->team->network->regions[level][kind] / NET_REGION_UNIT,
                              .member = phases->team->me,
                              .cell = cell,
                              .listed = is_direct && phases->by_rank,
                              .exchange = 2 * level + is_down,
                              .wide = !is_down && !is_hop,
                              .direct = !is_direct ? BUFFER_NONE
                                        : is_down  ? BUFFER_OUT
                                                   : BUFFER_IN};
}

/* Where this node keeps its piece of `level` in a region that has all it held before. */
static struct block_ref region_piece(const struct phases *phases, uint32_t level, enum net_region kind,
                                     struct cells piece)
{
    return region(phases, level, kind, piece.count ? piece.first - phases_held(phases, level).first : 0);
}

struct schedule_operand *emit_run(struct builder *builder, struct block_ref source, struct block_ref target,
                                  uint32_t cells)
{
    struct schedule_operand *operand = emit_operand(builder, source, target, NOWHERE);

    operand->is_run = true;
    operand->cells = cells;
    return operand;
}

/* Ends a run, which is this node's piece of level 0, where the caller's buffers do. */
static void run_clip(const struct phases *phases, struct schedule_operand *run)
{
    if (!phases->team->direct || !run->cells)
        return;
    run->slice = phases->by_rank ? 0 : phases->team->me;
    run->piece = 1 + (phases->by_rank ? 0 : phases_held(phases, 1).first / run->cells);
}

static void message_add(const struct phases *phases, enum net_phase phase, uint32_t level, uint32_t digit,
                        struct message message)
{
    message.lag = (uint8_t)phases->lag;
    message.phase = phase;
    message.partner = (uint8_t)tree_partner_index(tree_of(phases->team), level, digit);
    emit_message(phases->builder, message);
}

void phases_grant(const struct phases *phases)
{
    const struct node_tree *tree = tree_of(phases->team);
    uint32_t node = own_node(phases), width = tree_width(tree, node, 0);

    for (uint32_t step = 1; step < width && phases->team->direct && phases->team->me < phases->team->rails;
         step++)
        message_add(phases, NET_GRANT, 0, (tree_digit(tree, node, 0) + step) % width, (struct message){0});
}

struct block_ref phases_up_input(const struct phases *phases)
{
    return region(phases, 0, REGION_OUTGOING, 0);
}

/* What comes from the other nodes of a join lies in the order of their digits. */
static struct block_ref region_incoming(const struct phases *phases, uint32_t level, uint32_t from,
                                        uint32_t to, uint32_t cells)
{
    return region(phases, level, REGION_INCOMING, (from - (from > to)) * cells);
}

/* Each node starts with another partner, so that not all send to the same one at once. */
static void level_send_up(const struct phases *phases, uint32_t level, bool has_data)
{
    const struct node_tree *tree = tree_of(phases->team);
    uint32_t node = own_node(phases), width = tree_width(tree, node, level),
             own = tree_digit(tree, node, level);

    for (uint32_t step = 1; step < width; step++) {
        uint32_t digit = (own + step) % width;
        uint32_t partner = tree_partner(tree, node, level, digit);
        struct cells piece = node_holds(phases, partner, level + 1);
        bool needed = !phases->team->ahead || node_needs(phases, partner, level);
        message_add(phases, NET_UP, level, digit,
                    (struct message){region_piece(phases, level, REGION_OUTGOING, piece),
                                     region_incoming(phases, level, own, digit, piece.count),
                                     .cells = has_data && needed ? piece.count : 0});
    }
}

static void level_combine(const struct phases *phases, uint32_t level, struct destination result)
{
    const struct node_tree *tree = tree_of(phases->team);
    uint32_t node = own_node(phases), own = tree_digit(tree, node, level);
    struct cells piece = phases_held(phases, level + 1);
    bool copies = phases->goal == GOAL_FROM_ROOT;
    struct move *move = emit_move(phases->builder, copies ? MOVE_COPY : MOVE_COMBINE, phases->lag);

    if (!piece.count || (!result.target.buffer && !result.staged.buffer))
        return;
    for (uint32_t digit = 0; digit < tree_width(tree, node, level); digit++) {
        uint32_t partner = tree_partner(tree, node, level, digit);
        if (copies && !node_covers_root(phases, partner, level))
            continue;
        struct block_ref source = digit == own ? region_piece(phases, level, REGION_OUTGOING, piece)
                                               : region_incoming(phases, level, digit, own, piece.count);
        struct schedule_operand *operand =
            result.target.buffer == BUFFER_NET
                ? emit_run(phases->builder, source, result.target, piece.count)
                : emit_operand(phases->builder, source, result.target, result.staged);
        operand->weight = node_weight(phases, partner, level);
        move->population += operand->weight;
        if (operand->is_run && (level == 0 || result.target.direct))
            run_clip(phases, operand);
    }
}

void phases_up(struct phases *phases, struct destination last)
{
    uint32_t levels = tree_of(phases->team)->levels;

    for (uint32_t level = 0; level < levels; level++) {
        level_send_up(phases, level,
                      phases->goal != GOAL_FROM_ROOT || node_covers_root(phases, own_node(phases), level));
        phases->lag++;
        level_combine(phases, level,
                      level + 1 == levels
                          ? last
                          : (struct destination){region(phases, level + 1, REGION_OUTGOING, 0), NOWHERE});
    }
}

static struct block_ref gathered_piece(const struct phases *phases, uint32_t level)
{
    return region_piece(phases, level, REGION_GATHERED, phases_held(phases, level + 1));
}

struct block_ref phases_down_input(const struct phases *phases)
{
    return gathered_piece(phases, phases->team->scattered - 1);
}

struct block_ref phases_down_output(const struct phases *phases)
{
    return region(phases, 0, REGION_GATHERED, 0);
}

static void level_send_down(const struct phases *phases, uint32_t level, struct block_ref from)
{
    const struct node_tree *tree = tree_of(phases->team);
    uint32_t node = own_node(phases), width = tree_width(tree, node, level);

    for (uint32_t step = 1; step < width; step++) {
        uint32_t digit = (tree_digit(tree, node, level) + step) % width;
        bool needed = node_needs(phases, tree_partner(tree, node, level, digit), level);
        message_add(phases, NET_DOWN, level, digit,
                    (struct message){from, gathered_piece(phases, level),
                                     .cells = needed ? phases_held(phases, level + 1).count : 0});
    }
}

void phases_down(struct phases *phases)
{
    const struct node_tree *tree = tree_of(phases->team);
    uint32_t node = own_node(phases);

    for (uint32_t level = phases->team->scattered; level-- > 0;) {
        level_send_down(phases, level, gathered_piece(phases, level));
        emit_move(phases->builder, MOVE_COPY, ++phases->lag);
        if (level == 0 || !tree_width(tree, node, level) || !node_needs(phases, node, level))
            continue;
        struct schedule_operand *run =
            emit_run(phases->builder, region(phases, level, REGION_GATHERED, 0),
                     gathered_piece(phases, level - 1), phases_held(phases, level).count);
        if (level == 1)
            run_clip(phases, run);
    }
}

void phases_give(const struct phases *phases)
{
    level_send_up(phases, 0, true);
    if (phases->team->scattered)
        level_send_down(phases, 0, region_piece(phases, 0, REGION_OUTGOING, phases_held(phases, 1)));
}

void phases_contribute(const struct phases *phases, bool has_data)
{
    level_send_up(phases, 0, has_data);
}

struct block_ref phases_hop_region(const struct phases *phases, bool incoming, uint32_t cell)
{
    return region(phases, tree_of(phases->team)->levels, incoming ? REGION_INCOMING : REGION_OUTGOING, cell);
}

void phases_hop(struct phases *phases, uint32_t first, uint32_t count)
{
    const struct node_tree *tree = tree_of(phases->team);
    uint32_t partner = tree_hop_partner(tree, own_node(phases));

    if (partner != own_node(phases))
        message_add(phases, NET_HOP, 0, tree_digit(tree, partner, 0),
                    (struct message){phases_hop_region(phases, false, first),
                                     phases_hop_region(phases, true, 0), .cells = count});
    phases->lag++;
}

void phases_add_cost(const struct team *team, enum net_phase phase, double blocks,
                     struct algorithm_cost *cost)
{
    const struct node_tree *tree = tree_of(team);

    for (uint32_t level = 0; level < (phase == NET_UP ? tree->levels : team->scattered); level++) {
        uint32_t partners = tree->radices[level] - 1 + (level == 0 && tree->extras);
        double piece = blocks / (level < team->scattered ? tree->radices[level] : 1);
        cost->rounds++;
        cost->messages += partners;
        cost->sent += piece * partners;
        if (phase == NET_UP) {
            cost->sent_partials += piece * partners;
            cost->combined += reduction_cost(piece, partners + 1);
        }
        cost->moved += phase == NET_UP ? reduction_cost(piece, partners + 1) : level ? blocks : 0;
        blocks = piece;
    }
}
