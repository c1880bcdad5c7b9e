/* Lays out the arena, and fits calls to it. */
#include "libclient/algo/planner.h"

#include "kernels/reduction.h"
#include "kernels/task.h"

enum {
    KIB = 1024,
    MIB = 1024 * KIB,

    /* The parts of an arena. With the mailboxes, which take under 1 MiB, they add up to 48 MiB at most. */
    COLLECTIVE_INBOX_BUDGET = 8 * MIB,
    COLLECTIVE_SLOT_BUDGET = 19 * MIB,
    PAIR_INBOX_BUDGET = 4 * MIB,
    PAIR_SLOT_BUDGET = 16 * MIB,
    PAIR_LEAST_SLOT = 64 * KIB,

    /* Beyond this, the three stages of a GPU's AllReduce push each other out of its cache. */
    PUSHING_CHUNK = 64 * KIB,
    LARGEST_CHUNK = 1024 * MIB,
};

const struct tuning tuning_cpu = {
    .lanes = 1,
    .inbox_bytes = 64 * KIB,
    .slot_bytes = 256 * KIB,
    .pair_slot_bytes = 256 * KIB,
    .packet_bytes = 64,
    .direct_bytes = 16 * KIB,
    .pair_direct_bytes = 128 * KIB,
    .lane_packet_bytes = 1,
    .lane_bytes = 1,
};

const struct tuning tuning_gpu = {
    .lanes = MAX_LANES,
    .inbox_bytes = 8 * KIB,
    .slot_bytes = 256 * KIB,
    .pair_slot_bytes = 256 * KIB,
    .packet_bytes = 128 * KIB,
    .direct_bytes = 1 * MIB,
    .pair_direct_bytes = 1 * MIB,
    .pushes = 1,
    .lane_packet_bytes = 2 * KIB,
    .lane_bytes = 8 * KIB,
};

static uint64_t divide_up(uint64_t value, uint64_t divisor)
{
    return (value + divisor - 1) / divisor;
}

/* Cuts keep 16-byte accesses aligned, and large ones keep cache lines whole. */
static uint64_t cut_mask(uint64_t bytes)
{
    return bytes < KIB ? 15 : 127;
}

static uint64_t cut_down(uint64_t bytes)
{
    return bytes & ~cut_mask(bytes);
}

static uint64_t cut_up(uint64_t bytes)
{
    return (bytes + cut_mask(bytes)) & ~cut_mask(bytes);
}

static uint32_t clamp_lanes(uint64_t wanted, uint32_t most)
{
    return wanted == 0 ? 1 : (uint32_t)least(wanted, most);
}

/* Appends to the arena an inbox per lane and rank, and a slot per lane and reader, each twice. */
static void shape_place(struct channel_shape *shape, struct arena_layout *layout, const struct tuning *tuning,
                        uint32_t readers, uint32_t inbox_budget, uint32_t slot_budget)
{
    uint32_t inboxes = shape->lanes * layout->ranks * 2;
    uint32_t slots = shape->lanes * readers * 2;
    uint32_t slot_bytes = shape == &layout->pair ? tuning->pair_slot_bytes : tuning->slot_bytes;

    shape->inbox_bytes = (uint32_t)cut_down(least(tuning->inbox_bytes, inbox_budget / inboxes));
    shape->slot_bytes = (uint32_t)cut_down(least(slot_bytes, slot_budget / slots));
    shape->inboxes = layout->bytes;
    shape->slots = shape->inboxes + inboxes * shape->inbox_bytes;
    layout->bytes = shape->slots + slots * shape->slot_bytes;
}

void planner_init(struct planner *planner, const struct tuning *tuning, uint32_t ranks)
{
    struct arena_layout *layout = &planner->layout;

    planner->tuning = *tuning;
    plan_library_build(&planner->library);

    *layout =
        (struct arena_layout){.ranks = ranks, .collective.lanes = tuning->lanes, .pair.lanes = tuning->lanes};
    layout->bytes = ARENA_MAILBOXES + arena_channel_count(layout) * 2 * MAILBOX_BYTES;
    if (ranks == 1) {
        shape_place(&layout->collective, layout, tuning, 1, 0, MIB);
        return;
    }
    /* With half the lanes each, a send and a receive need not share blocks. */
    layout->pair.lanes =
        clamp_lanes(PAIR_SLOT_BUDGET / ((ranks - 1) * 2 * PAIR_LEAST_SLOT), (tuning->lanes + 1) / 2);
    shape_place(&layout->collective, layout, tuning, 1, COLLECTIVE_INBOX_BUDGET, COLLECTIVE_SLOT_BUDGET);
    shape_place(&layout->pair, layout, tuning, ranks - 1, PAIR_INBOX_BUDGET, PAIR_SLOT_BUDGET);
}

static uint64_t signature_bytes(const struct signature *signature)
{
    return signature->count * element_bytes((enum element_type)signature->type);
}

uint64_t signature_input_bytes(const struct signature *signature, uint32_t ranks, uint32_t rank)
{
    switch (signature->kind) {
    case OPERATION_REDUCE_SCATTER:
    case OPERATION_ALL_TO_ALL:
        return signature_bytes(signature) * ranks;
    case OPERATION_SCATTER:
        return rank == signature->root ? signature_bytes(signature) * ranks : 0;
    case OPERATION_BROADCAST:
        return rank == signature->root ? signature_bytes(signature) : 0;
    case OPERATION_RECV:
        return 0;
    default:
        return signature_bytes(signature);
    }
}

uint64_t signature_output_bytes(const struct signature *signature, uint32_t ranks, uint32_t rank)
{
    switch (signature->kind) {
    case OPERATION_ALL_GATHER:
    case OPERATION_ALL_TO_ALL:
        return signature_bytes(signature) * ranks;
    case OPERATION_GATHER:
        return rank == signature->root ? signature_bytes(signature) * ranks : 0;
    case OPERATION_REDUCE:
        return rank == signature->root ? signature_bytes(signature) : 0;
    case OPERATION_SEND:
        return 0;
    default:
        return signature_bytes(signature);
    }
}

static enum algorithm algorithm_choose(const struct planner *planner, uint32_t rank,
                                       const struct signature *signature)
{
    uint32_t ranks = planner->layout.ranks;
    uint64_t bytes = signature_bytes(signature);
    bool direct = ranks == 2 || bytes * (ranks - 1) <= planner->tuning.direct_bytes;

    if (signature->kind == OPERATION_SEND || signature->kind == OPERATION_RECV)
        return signature->root == rank ? ALGORITHM_LOCAL_COPY : ALGORITHM_TRANSFER;
    if (signature->kind == OPERATION_ALL_REDUCE_BIAS)
        return ALGORITHM_ALL_REDUCE_BIAS;
    if (ranks == 1)
        return signature->op == REDUCE_PREMUL_SUM ? ALGORITHM_LOCAL_REDUCE : ALGORITHM_LOCAL_COPY;

    switch (signature->kind) {
    case OPERATION_ALL_REDUCE:
        if (ranks == 2)
            direct = bytes <= planner->tuning.pair_direct_bytes;
        if (direct)
            return ALGORITHM_ALL_REDUCE_DIRECT;
        return planner->tuning.pushes ? ALGORITHM_ALL_REDUCE_PUSHED : ALGORITHM_ALL_REDUCE_SLICED;
    case OPERATION_REDUCE:
        return direct ? ALGORITHM_REDUCE_DIRECT : ALGORITHM_REDUCE_SLICED;
    case OPERATION_BROADCAST:
        return direct ? ALGORITHM_BROADCAST_DIRECT : ALGORITHM_BROADCAST_SLICED;
    case OPERATION_REDUCE_SCATTER:
        return ALGORITHM_REDUCE_SCATTER;
    case OPERATION_ALL_GATHER:
        return ALGORITHM_ALL_GATHER;
    case OPERATION_GATHER:
        return ALGORITHM_GATHER;
    case OPERATION_SCATTER:
        return ALGORITHM_SCATTER;
    default:
        return ALGORITHM_ALL_TO_ALL;
    }
}

static void work_cut_blocks(struct work *work, const struct plan *plan, uint32_t ranks)
{
    uint64_t bytes = signature_bytes(&work->signature);

    if (plan->blocks == BLOCKS_OF_COUNT) {
        work->stride = bytes;
        work->total = bytes * ranks;
    } else {
        work->stride = cut_up(divide_up(bytes, plan->blocks == BLOCKS_SLICES ? ranks : ranks - 1));
        work->total = bytes;
    }
}

static void work_cut_lanes(struct work *work, uint32_t lane_bytes, uint32_t most)
{
    if (work->max_channels && work->max_channels < most)
        most = work->max_channels;
    work->lanes = (uint8_t)clamp_lanes(divide_up(work->stride, lane_bytes), most);
    work->span = cut_up(divide_up(work->stride, work->lanes));
}

/* Packets need each exchange to fit in the inbox, and a second one to go from every rank to every other. */
static bool work_fit_packets(struct work *work, const struct planner *planner, enum algorithm algorithm,
                             const struct channel_shape *shape)
{
    uint32_t exchanges = planner->library.plans[PLAN_INDEX(algorithm, false)].depth;

    if (exchanges != 1 && algorithm != ALGORITHM_ALL_REDUCE_SLICED)
        return false;
    if (work->stride * exchanges > planner->tuning.packet_bytes)
        return false;
    work_cut_lanes(work, planner->tuning.lane_packet_bytes, shape->lanes);
    work->chunk = work->direct_chunk = (uint32_t)work->span;
    return work->span * exchanges * PACKET_EXPANSION <= shape->inbox_bytes;
}

/* A plan of two exchanges keeps its small chunks even without staging, so that the second one reads from
 * cache. */
static void work_fit_slots(struct work *work, const struct planner *planner, const struct plan *plan,
                           const struct channel_shape *shape)
{
    uint32_t room = (uint32_t)cut_down(shape->slot_bytes / (plan->stages_blocks ? planner->layout.ranks : 1));

    if (plan->pushes && room > PUSHING_CHUNK)
        room = PUSHING_CHUNK;
    work_cut_lanes(work, planner->tuning.lane_bytes, shape->lanes);
    if (work->may_differ)
        work->lanes = (uint8_t)shape->lanes;
    work->chunk = plan->depth == 0 ? LARGEST_CHUNK : room;
    work->direct_chunk = plan->depth - plan->pushes <= 1 ? LARGEST_CHUNK : room;
}

static bool work_buffers_overlap(const struct work *work, uint32_t ranks, uint32_t rank)
{
    uintptr_t in = (uintptr_t)work->in, out = (uintptr_t)work->out;
    return in < out + signature_output_bytes(&work->signature, ranks, rank) &&
           out < in + signature_input_bytes(&work->signature, ranks, rank);
}

void planner_plan(const struct planner *planner, uint32_t rank, struct work *work)
{
    enum algorithm algorithm = algorithm_choose(planner, rank, &work->signature);
    const struct plan *plan = &planner->library.plans[PLAN_INDEX(algorithm, false)];
    const struct channel_shape *shape = arena_shape(&planner->layout, work_family(work));

    /* If the other end may have another size, neither the protocol nor the number of lanes can depend on it.
     */
    work->may_differ = algorithm == ALGORITHM_TRANSFER && planner->tuning.sizes_may_differ;
    work_cut_blocks(work, plan, planner->layout.ranks);
    bool packets = !work->may_differ && work_fit_packets(work, planner, algorithm, shape);
    if (!packets)
        work_fit_slots(work, planner, plan, shape);
    work->plan = (uint8_t)PLAN_INDEX(algorithm, packets);

    if (plan->clobbers_input && work_buffers_overlap(work, planner->layout.ranks, rank))
        work->regions[0] = (struct region_id){0};
}
