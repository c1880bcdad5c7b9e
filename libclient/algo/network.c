/* Lays out the network arena, and fits calls to it and to the topology. */
#include "libclient/algo/network.h"

#include "kernels/net/route.h"
#include "libclient/algo/p2p_layout.h"

enum {
    KIB = 1024,
    AREA_BYTES = 512 * KIB,
    LEAST_BLOCK = 16,
};

const struct network_tuning network_tuning_cpu = {
    .lanes = 4,
    .area_bytes = AREA_BYTES,
    .staging_bytes = 256 * KIB,
    .direct_bytes = 64 * KIB,
    .rail_bytes = 32 * KIB,
    .lane_bytes = 128 * KIB,
};

const struct network_tuning network_tuning_gpu = {
    .lanes = 8,
    .area_bytes = AREA_BYTES,
    .staging_bytes = 512 * KIB,
    .direct_bytes = 64 * KIB,
    .rail_bytes = 32 * KIB,
    .lane_bytes = 64 * KIB,
};

/* Cuts keep 16-byte accesses aligned, and large ones keep cache lines whole. */
static uint64_t cut_down(uint64_t bytes)
{
    return bytes & ~(uint64_t)(bytes < KIB ? 15 : 127);
}

static void layout_init(struct network_planner *network)
{
    const struct network_tuning *tuning = &network->tuning;
    struct network_layout *layout = &network->layout;

    *layout = (struct network_layout){
        .lanes = tuning->lanes,
        .area_bytes = tuning->area_bytes,
        .staging_bytes = tuning->staging_bytes,
    };
    network->arena_bytes = network_lane_mailbox(tuning->lanes);
    network->pool_bytes = network_area(layout, tuning->lanes, 0);
    p2p_layout_init(&layout->p2p, network->topology.ranks, &network->arena_bytes, &network->pool_bytes);
}

/* A CPU takes lanes by turns to keep the network busy, which would gain a transfer within the node nothing.
 */
void network_planner_init(struct network_planner *network, struct planner *planner,
                          const struct tuning *tuning, const struct network_tuning *network_tuning,
                          const struct rank_map *rank_map, uint32_t rank)
{
    struct tuning local = *tuning;

    network->tuning = *network_tuning;
    network->rank_map = rank_map;
    topology_init(&network->topology, rank_map, rank);
    while (network->tuning.area_bytes < LEAST_BLOCK * (3 * network->topology.nodes + 1))
        network->tuning.area_bytes *= 2; /* an area has three blocks for each node */
    layout_init(network);

    local.lanes = network_tuning->lanes;
    local.slot_bytes = local.pair_slot_bytes = network_tuning->staging_bytes;
    planner_init(planner, &local, topology_node_size(&network->topology, network->topology.node));
    planner->layout.pair.lanes = (uint32_t)least(planner->layout.pair.lanes, tuning->lanes);
}

void network_address(const struct network_planner *network, struct work *work)
{
    if (work_family(work) == FAMILY_COLLECTIVE)
        return;

    struct rank_location seat = network->rank_map->locations[work->signature.root];
    work->is_remote = seat.node != network->topology.node;
    if (!work->is_remote)
        work->signature.root = seat.member;
}

static uint32_t share_count(uint64_t bytes, uint32_t each, uint32_t most)
{
    uint32_t shares = (uint32_t)least(bytes / each, most);
    return shares > 1 ? shares : 1;
}

/* Two nodes exchange as much directly as in slices, and in one round. */
static void route_choose(const struct network_planner *network, struct work *work)
{
    const struct topology *topology = &network->topology;
    struct rank_location root = network->rank_map->locations[work->signature.root];
    uint32_t rails = topology->rails;

    if (!work_is_by_rank(work))
        rails = share_count(work->stride, network->tuning.rail_bytes, rails);
    bool small = work->stride / rails <= network->tuning.direct_bytes / topology->nodes &&
                 (topology->nodes <= MAX_LOCAL_RANKS || !work_reduces(work) || work->stride == 0);
    work->route = (struct route_choice){.root_node = root.node,
                                        .root_member = (uint8_t)root.member,
                                        .rails = (uint8_t)rails,
                                        .sliced = !work_is_by_rank(work) && topology->nodes > 2 && !small};
}

static void route_cut(const struct network_planner *network, struct work *work)
{
    const struct network_tuning *tuning = &network->tuning;
    uint64_t on_rail =
        work_is_by_rank(work) ? work->stride * network->topology.nodes : work->stride / work->route.rails;
    uint32_t most = (uint32_t)least(tuning->lanes, share_count(work->stride, LEAST_BLOCK, MAX_LANES));

    if (work->max_channels && work->max_channels < most)
        most = work->max_channels;
    work->lanes = (uint8_t)share_count(on_rail, tuning->lane_bytes, most);
    uint64_t span = (work->stride + work->lanes - 1) / work->lanes;
    work->span = cut_down(span + (span < KIB ? 15 : 127));
    work->chunk = (uint32_t)cut_down(least(tuning->area_bytes / work_area_blocks(work, &network->topology),
                                           tuning->staging_bytes / work->route.rails));
    work->direct_chunk = work->chunk;
}

/* Whether a rail other than its own reads this rank's input, block by block. */
static bool route_lends(const struct network_planner *network, const struct work *work, uint32_t members)
{
    uint32_t rank = network->topology.rank, member = network->rank_map->locations[rank].member;

    if (work->stride == 0 || work_packs(work, &network->topology, members))
        return false;
    if (work->signature.kind == OPERATION_ALL_GATHER)
        return member >= work->route.rails;
    return (work_reduces(work) || rank == work->signature.root) && (member != 0 || work->route.rails > 1);
}

/* A route has no steps, and borrows a plan only to say whether it publishes its input. */
static void route_plan(const struct network_planner *network, uint32_t members, struct work *work)
{
    const struct signature *signature = &work->signature;
    bool has_data = signature->kind <= OPERATION_BROADCAST;

    work->stride = has_data ? signature->count * element_bytes((enum element_type)signature->type) : 0;
    route_choose(network, work);
    route_cut(network, work);
    work->plan = (uint8_t)PLAN_INDEX(
        route_lends(network, work, members) ? ALGORITHM_REDUCE_SCATTER : ALGORITHM_LOCAL_COPY, false);
}

void network_plan(const struct network_planner *network, const struct planner *planner, struct work *work)
{
    if (work_family(work) == FAMILY_COLLECTIVE)
        route_plan(network, planner->layout.ranks, work);
    else if (!work->is_remote)
        planner_plan(planner, network->rank_map->locations[network->topology.rank].member, work);
    else
        work->may_differ = planner->tuning.sizes_may_differ;
}
