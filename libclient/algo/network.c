/* Lays out the network arena and the pool, and fits calls to them and to the topology. */
#include "libclient/algo/network.h"

#include <sys/param.h>

#include "kernels/task.h"
#include "libclient/algo/cost.h"
#include "libclient/algo/layout.h"
#include "libclient/algo/net/net.h"
#include "libclient/algo/p2p_layout.h"

enum {
    KIB = 1024,
    LEAST_CELL = 16,
    MOST_WIDENING = 4,
    PAIR_STAGING_BYTES = 4096 * KIB,
    BUFFERS_BYTES = 65536 * KIB,
    FORWARDING_BYTES =
        16384 * KIB, /* what the buffers may grow to for AlltoAll; twice that without staging */

    /* What the usual channels and chunks keep busy. */
    CPU_MEGABITS = 25000,
    GPU_MEGABITS = 400000,
};

const struct network_tuning network_tuning_cpu = {
    .channels = 4,
    .chunk_bytes = 256 * KIB,
    .staging_bytes = 512 * KIB,
    .oneshot_bytes = 64 * KIB,
    .rail_bytes = 32 * KIB,
    .channel_bytes = 128 * KIB,
    .direct_bytes = 1024 * KIB,
};

const struct network_tuning network_tuning_gpu = {
    .gpu = true,
    .channels = 8,
    .chunk_bytes = 512 * KIB,
    .staging_bytes = 1024 * KIB,
    .oneshot_bytes = 64 * KIB,
    .rail_bytes = 32 * KIB,
    .channel_bytes = 64 * KIB,
    .direct_bytes = 2048 * KIB,
};

static uint32_t scale_for(uint64_t megabits, uint64_t doubles_above, uint64_t quadruples_above)
{
    return megabits > quadruples_above ? 4 : megabits > doubles_above ? 2 : 1;
}

/*
 * Faster NICs need more bytes in flight: first more channels, and then larger chunks. A rank moves about as
 * much as all rails carry, so their sum counts for the channels, and for a GPU's staging.
 */
struct network_tuning network_tuning_for(bool gpu, uint32_t channels, const struct rank_map *rank_map,
                                         uint32_t megabits)
{
    struct network_tuning tuning = gpu ? network_tuning_gpu : network_tuning_cpu;
    uint32_t enough = gpu ? GPU_MEGABITS : CPU_MEGABITS, usual = MIN(tuning.channels, channels);
    uint64_t on_rails = (uint64_t)megabits * rank_map->rails;

    tuning.megabits = megabits;
    tuning.channels = MIN(on_rails > enough ? 2 * tuning.channels : tuning.channels, channels);
    tuning.chunk_bytes *= MAX(scale_for(megabits, enough, 2 * enough) * usual / tuning.channels, 1);
    if (gpu)
        tuning.staging_bytes = (uint32_t)cut_down(
            tuning.staging_bytes * usual * scale_for(on_rails, enough / 2, 4 * enough) / tuning.channels);
    return tuning;
}

static uint32_t share_count(uint64_t bytes, uint32_t each, uint32_t most)
{
    return (uint32_t)MAX(MIN(bytes / each, most), 1);
}

/* ReduceScatter stages a cell for every rank. In a job so large that this needs more room, fewer channels get
 * it. */
static void tuning_fit(struct network_tuning *tuning, const struct rank_map *rank_map, uint32_t budget)
{
    tuning->staging_bytes =
        (uint32_t)cut_into(MAX(tuning->staging_bytes, LEAST_CELL * (rank_map->ranks + rank_map->widest)), 1);
    if (rank_map->widest > 1)
        tuning->chunk_bytes = MIN(tuning->chunk_bytes, tuning->staging_bytes / rank_map->rails);
    tuning->chunk_bytes =
        MAX(tuning->chunk_bytes, LEAST_CELL * MOST_WIDENING * tree_leaves_before(&rank_map->tree, 0));
    tuning->channels = MIN(tuning->channels, budget / (2 * tuning->staging_bytes));
}

/* How many ranks' blocks a region must hold, on the node that has the most. */
static uint32_t region_blocks(const struct rank_map *rank_map, uint32_t level, enum net_region kind)
{
    const struct node_tree *tree = &rank_map->tree;

    if (kind != REGION_INCOMING || level == tree->levels)
        return rank_map->most_held[level];
    return (tree->radices[level] - 1 + (level == 0 && tree->extras)) * rank_map->most_held[level + 1];
}

/* Returns the size of each of an AlltoAll's two regions, which have a block of each rank of the other nodes.
 */
static uint32_t forwarding_fit(struct network_planner *network)
{
    const struct network_tuning *tuning = &network->tuning;
    const struct rank_map *rank_map = network->rank_map;
    uint32_t blocks = rank_map->ranks - rank_map->widest, room = FORWARDING_BYTES / (4 * tuning->channels);

    if (!rank_map_forwards(rank_map))
        return 0;
    if (rank_map->widest == 1)
        network->forwarded_bytes =
            MIN(2 * tuning->chunk_bytes / rank_map->nodes, MAX(tuning->chunk_bytes, 2 * room) / blocks);
    else
        network->forwarded_bytes = MIN(tuning->staging_bytes / rank_map->ranks, room / blocks);
    return network->forwarded_bytes * blocks;
}

/* What a region of level 0 needs for an AlltoAll, and for a call that runs ahead. */
static uint32_t region_least_bytes(const struct network_planner *network, enum net_region kind,
                                   uint32_t forwarded)
{
    const struct rank_map *rank_map = network->rank_map;

    if (kind == REGION_INCOMING)
        return MAX(forwarded, (rank_map->nodes - 1) * network->ahead_chunk);
    return MAX(kind == REGION_OUTGOING && rank_map->tree.levels == 1 ? forwarded : 0, network->ahead_chunk);
}

/* A leaf with an extra node's blocks is up to twice the average. Only a far wider node needs more room than
 * that. Where the buffers grow large, fewer channels get them. */
static void regions_place(struct network_planner *network, uint32_t budget)
{
    const struct node_tree *tree = &network->rank_map->tree;
    struct network_layout *layout = &network->layout;
    uint32_t leaves = tree_leaves_before(tree, 0), forwarded = forwarding_fit(network);

    network->block_bytes = UINT32_MAX;
    for (uint32_t level = 0; level < tree->levels + !rank_map_leaves_are_blocks(network->rank_map); level++) {
        uint64_t share = (uint64_t)tree_leaves_before(tree, level) * (level && tree->extras ? 2 : 1);
        uint32_t usual = (uint32_t)divide_up(network->tuning.chunk_bytes * share, leaves);
        usual = MAX(usual, level < tree->levels ? network->tuning.oneshot_bytes : 0);
        for (uint32_t kind = 0; kind < (level < tree->levels ? NET_REGIONS : REGION_GATHERED); kind++) {
            uint32_t blocks = region_blocks(network->rank_map, level, kind);
            uint32_t bytes = MAX(usual, LEAST_CELL * MOST_WIDENING * blocks);
            network->block_bytes = MIN(network->block_bytes, bytes / blocks);
            bytes = MAX(bytes, level ? 0 : region_least_bytes(network, kind, forwarded));
            network->regions[level][kind] = layout->buffer_bytes;
            layout->buffer_bytes += roundup(bytes, NET_REGION_UNIT);
        }
    }
    /* The next call may write level 0's outgoing region once that level's partners have answered. */
    if (forwarded && tree->levels > 1) {
        network->forwarded_from = layout->buffer_bytes;
        layout->buffer_bytes += roundup(forwarded, NET_REGION_UNIT);
    }
    network->tuning.channels = layout->channels =
        share_count(budget, 2 * layout->buffer_bytes, network->tuning.channels);
}

/* A CPU alternates between channels to keep the network busy, which would gain a transfer within the node
 * nothing. */
void network_planner_init(struct network_planner *network, struct planner *planner,
                          const struct tuning *tuning, const struct network_tuning *network_tuning,
                          const struct rank_map *rank_map, uint32_t rank)
{
    uint32_t staging_bytes =
        MAX(COLLECTIVE_STAGING_BYTES, 2 * network_tuning->channels * network_tuning->staging_bytes);

    *network = (struct network_planner){*network_tuning, (enum partial_sums)tuning->partial_sums,
                                        tuning->sizes_may_differ, .rank_map = rank_map};
    tuning_fit(&network->tuning, rank_map, staging_bytes);
    topology_init(&network->topology, rank_map, rank);
    if (rank_map->tree.levels == 1) {
        network->ahead_bytes = tuning->root_ahead_bytes;
        network->ahead_chunk = (uint32_t)(cut_into(network->ahead_bytes, network->tuning.channels) +
                                          rank_map->nodes * cut_mask(network->ahead_bytes));
    }
    regions_place(network, MAX(BUFFERS_BYTES, 8 * network_tuning->channels * network_tuning->chunk_bytes));
    network->arena_bytes = network_mailbox(network->layout.channels);
    network->pool_bytes = network_buffer(&network->layout, network->layout.channels, 0);
    p2p_layout_init(&network->layout.p2p, rank_map->ranks, network_tuning->megabits, &network->arena_bytes,
                    &network->pool_bytes);

    uint32_t members = topology_node_size(&network->topology, network->topology.node);
    struct tuning local = *tuning;
    local.channels = network->tuning.channels;
    local.staging_bytes = network->tuning.staging_bytes;
    local.pair_staging_bytes =
        MIN(tuning->pair_staging_bytes, PAIR_STAGING_BYTES / (members * local.channels));
    local.group_ll_bytes = 0;
    planner_init(planner, &local, members, rank_map->locations[rank].member);
    planner->layout = arena_layout_make(&local, members, tuning->channels, staging_bytes);
    planner->network = network;
}

void network_address(const struct network_planner *network, struct work *work)
{
    if (work_family(work) == FAMILY_COLLECTIVE)
        return;

    struct rank_location seat = network->rank_map->locations[work->signature.root];
    work->is_remote = seat.node != network->topology.node;
    if (!work->is_remote)
        work->signature.root = seat.member;
    else if (!network->sizes_may_differ)
        p2p_cut(&network->layout.p2p, work);
}

bool network_needs_transfers(const struct network_planner *network, const struct signature *signature)
{
    return signature->kind == OPERATION_ALL_TO_ALL ? !rank_map_forwards(network->rank_map)
                                                   : signature->kind >= OPERATION_GATHER;
}

static const struct algorithm *algorithm_of(enum operation_kind kind)
{
    static const struct algorithm *const by_kind[OPERATION_KIND_COUNT] = {
        [OPERATION_ALL_REDUCE] = &net_all_reduce, [OPERATION_ALL_REDUCE_BIAS] = &net_all_reduce_bias,
        [OPERATION_REDUCE] = &net_reduce,         [OPERATION_REDUCE_SCATTER] = &net_reduce_scatter,
        [OPERATION_ALL_GATHER] = &net_all_gather, [OPERATION_BROADCAST] = &net_broadcast,
        [OPERATION_ALL_TO_ALL] = &net_all_to_all,
    };
    return by_kind[kind];
}

/* bf16 has the range of fp32, so its partial sums cannot overflow. Nodes of one rank in one join have none.
 */
static uint32_t widening_of(const struct network_planner *network, const struct signature *signature)
{
    const struct rank_map *rank_map = network->rank_map;
    bool has_partials =
        rank_map->widest > 1 || rank_map->tree.levels > 1 || signature->op == REDUCE_PREMUL_SUM;

    if (!signature_reduces(signature) || !type_accumulates_wider(signature->type) || !has_partials ||
        signature->op == REDUCE_MAX || signature->op == REDUCE_MIN ||
        network->partial_sums > (signature->type == TYPE_BF16 ? PARTIAL_SUMS_FP32 : PARTIAL_SUMS_AUTO))
        return 1;
    return sizeof(float) / element_bytes((enum element_type)signature->type);
}

/* A last level of two nodes exchanges as much in one round as in two. Extra nodes get their result going
 * down. */
static uint32_t levels_to_scatter(const struct network_planner *network, uint64_t bytes, uint32_t widening)
{
    const struct node_tree *tree = &network->rank_map->tree;
    uint32_t level = 0;

    for (; level < tree->levels; bytes = divide_up(bytes, tree->radices[level++])) {
        uint32_t radix = MAX(tree->radices[level], level + 1 < tree->levels ? tree->radices[level + 1] : 0);
        bool is_small =
            radix == 2 || cut_into(bytes, 1) * widening * (radix - 1) <= network->tuning.oneshot_bytes;
        if (is_small && (level > 0 || !tree->extras))
            break;
    }
    return level;
}

/* Chunks are as equal as they can be, since messages carry whole cells. Each has `cells` of at most `most`
 * bytes. */
static void chunks_cut(struct work *work, uint32_t cells, uint64_t most)
{
    uint64_t chunk = cut_down(most) * cells;

    assert(chunk > 0);
    uint64_t chunks = MAX(divide_up(work->span, chunk), 1);
    work->net_cell = (uint32_t)cut_into(work->span, chunks * cells);
    work->chunk = work->direct_chunk = work->net_cell * cells;
}

/* A slice's chunk has a cell for each node that the scattered levels reach. */
static uint32_t slice_cells(const struct team *team)
{
    const struct node_tree *tree = &team->network->rank_map->tree;
    return tree_leaves_before(tree, 0) / tree_leaves_before(tree, team->scattered);
}

/* Over many chunks, sparing a round can cost more in bytes. The NICs' rate says when. */
static void levels_scatter_more(struct plan *plan, struct work *work, uint64_t most)
{
    const struct network_planner *network = plan->team.network;
    const struct cost_rates rates = cost_rates_for(network->tuning.gpu, network->tuning.megabits, true);
    double fastest = cost_across_nodes(&rates, plan, work, false);
    struct plan other = *plan;
    struct work cut = *work;

    while (other.team.scattered++ < network->rank_map->tree.levels &&
           most / slice_cells(&other.team) >= LEAST_CELL) {
        chunks_cut(&cut, slice_cells(&other.team), most / slice_cells(&other.team));
        double time = cost_across_nodes(&rates, &other, &cut, false);
        if (time < fastest) {
            fastest = time;
            *plan = other;
            *work = cut;
        }
    }
}

static void slices_place(struct team *team, struct work *work, uint32_t rails, uint32_t channels)
{
    const struct network_tuning *tuning = &team->network->tuning;

    team->rails = share_count(work->total, tuning->rail_bytes, rails);
    work->stride = cut_into(work->total, team->rails);
    work->channels = (uint8_t)share_count(work->stride, tuning->channel_bytes, channels);
    work->span = cut_into(work->stride, work->channels);
}

static void slices_cut(struct plan *plan, struct work *work, uint32_t channels)
{
    struct team *team = &plan->team;
    const struct network_planner *network = team->network;
    const struct network_tuning *tuning = &network->tuning;
    uint64_t most = tuning->chunk_bytes / work->widening;

    slices_place(team, work, network->topology.rails, channels);
    if (network->topology.widest > 1)
        most = MIN(most, tuning->staging_bytes / team->rails);
    if (work->signature.kind == OPERATION_ALL_REDUCE_BIAS && network->topology.rails == 1)
        most = MIN(most, MIN(tuning->staging_bytes, LONE_STAGING_BYTES / (2 * tuning->channels)));
    team->direct = work->stride >= tuning->direct_bytes && work->signature.kind != OPERATION_ALL_REDUCE_BIAS;
    team->scattered = levels_to_scatter(network, MIN(work->span, most), work->widening);
    chunks_cut(work, slice_cells(team), most / slice_cells(team));
    if (tuning->megabits)
        levels_scatter_more(plan, work, most);
}

/* A message can be direct only if it is one block: its chunks of different blocks are not adjacent. */
static void blocks_cut(struct plan *plan, struct work *work, uint32_t channels)
{
    struct team *team = &plan->team;
    const struct network_planner *network = team->network;
    const struct rank_map *rank_map = network->rank_map;
    const struct network_tuning *tuning = &network->tuning;
    bool forwards = work->signature.kind == OPERATION_ALL_TO_ALL;
    uint32_t on_rail = forwards ? rank_map->ranks : rank_map->rail_starts[1];
    uint32_t results = rank_map_leaves_are_blocks(rank_map) ? 0 : rank_map->widest;
    uint32_t staged = signature_reduces(&work->signature) ? rank_map->ranks + results : 1 + on_rail;
    uint64_t most = network->block_bytes / work->widening;

    team->rails = rank_map->rails;
    team->scattered = rank_map->tree.levels;
    work->stride = work->total;
    work->channels = (uint8_t)share_count(work->stride * on_rail, tuning->channel_bytes,
                                          share_count(work->stride, LEAST_CELL, channels));
    work->span = cut_into(work->stride, work->channels);
    if (rank_map->widest > 1)
        most = MIN(most, tuning->staging_bytes / staged);
    chunks_cut(work, 1, forwards ? network->forwarded_bytes : most);
    team->direct = work->stride * on_rail >= tuning->direct_bytes &&
                   (forwards ? rank_map->widest : rank_map->most_held[1]) == 1;
}

/* Takes further channels until each has one chunk. Returns false if that is never so. */
static bool ahead_cut(struct team *team, struct work *work, uint32_t channels)
{
    const struct network_planner *network = team->network;
    bool reduces = work->signature.kind == OPERATION_REDUCE;

    slices_place(team, work, reduces ? 1 : network->topology.rails, channels);
    for (uint32_t count = work->channels; count <= channels; count++) {
        work->channels = (uint8_t)count;
        work->span = cut_into(work->stride, work->channels);
        team->scattered = reduces ? 0 : levels_to_scatter(network, work->span, 1);
        chunks_cut(work, slice_cells(team), UINT32_MAX);
        if (work->chunk * work->widening <= network->ahead_chunk &&
            (network->topology.widest == 1 || work->chunk * team->rails <= network->tuning.staging_bytes))
            return true;
    }
    return false;
}

/*
 * Plans a rooted call so that its givers run ahead, if it can. A Reduce needs its root on a rail, which then
 * waits for the other ranks of its node. Transfers run ahead by themselves.
 */
static bool ahead_plan(struct plan *plan, struct work *work, uint32_t channels)
{
    struct team *team = &plan->team;
    const struct network_planner *network = team->network;
    enum operation_kind kind = (enum operation_kind)work->signature.kind;
    bool from_root = kind == OPERATION_BROADCAST || kind == OPERATION_SCATTER,
         reduces = kind == OPERATION_REDUCE;
    uint32_t root_member = network->rank_map->locations[work->signature.root].member;

    if (!(from_root || reduces || kind == OPERATION_GATHER) || !network->ahead_bytes ||
        signature_bytes(&work->signature) > network->ahead_bytes ||
        (reduces && root_member >= network->topology.rails) || !ahead_cut(team, work, channels))
        return false;
    team->ahead = true;
    if (reduces || kind == OPERATION_BROADCAST)
        plan->algorithm = reduces ? &net_reduce_ahead : &net_broadcast_ahead;

    bool gives = (network->topology.rank == work->signature.root) == from_root;
    bool collects = reduces && team->me == root_member;
    work->defers = gives && (collects || team->me < team->rails);
    work->wait_us = gives && !collects && team->size > 1;
    if (work->wait_us)
        work->regions[0] = work->regions[1] = (struct region_id){0};
    return true;
}

/* An input can be sent as it is if nothing is done to it first, and an output put into if it is gathered. */
static uint8_t direct_buffers(const struct team *team, const struct work *work)
{
    enum operation_kind kind = (enum operation_kind)work->signature.kind;
    bool sends = team->size == 1 && work->widening == 1 && work->signature.op != REDUCE_PREMUL_SUM &&
                 kind != OPERATION_ALL_GATHER;
    bool gathers = team->scattered && kind != OPERATION_REDUCE_SCATTER;

    if (!team->direct || team->me >= team->rails)
        return 0;
    return (sends ? BUFFER_BIT(BUFFER_IN) : 0) | (gathers ? BUFFER_BIT(BUFFER_OUT) : 0);
}

struct plan network_cut(const struct network_planner *network, struct team team, struct work *work,
                        uint32_t channels)
{
    bool has_data = !network_needs_transfers(network, &work->signature);
    struct plan plan = {
        algorithm_of(has_data ? (enum operation_kind)work->signature.kind : OPERATION_ALL_REDUCE), team,
        .ll = false};

    plan.team.network = network;
    plan.team.root = has_data ? work->signature.root : 0;
    work->total = has_data ? signature_bytes(&work->signature) : 0;
    work->widening = (uint8_t)widening_of(network, &work->signature);
    channels = MIN(channels, network->tuning.channels);
    if (!ahead_plan(&plan, work, channels))
        (plan.algorithm->cut == BLOCKS_SLICES ? slices_cut : blocks_cut)(&plan, work, channels);
    work->direct = direct_buffers(&plan.team, work);
    return plan;
}
