#include "libclient/algo/planner.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "kernels/gpu/launch.h"
#include "kernels/task.h"
#include "libclient/algo/layout.h"
#include "libclient/algo/network.h"

enum {
    KIB = 1024,
    MIB = 1024 * KIB,

    /* Beyond this, the three stages of a GPU's AllReduce push each other out of its cache. */
    PUSHING_CHUNK = 64 * KIB,
    LARGEST_CHUNK = 1024 * MIB,
};

#define TUNING_OF_ALL                                                                                        \
    .staging_bytes = 256 * KIB, .pair_staging_bytes = 256 * KIB, .send_buffer_bytes = 16 * MIB,              \
    .ring = MAX_MAILBOX_RING, .partial_sums = PARTIAL_SUMS_AUTO, .send_ahead_bytes = 8 * MIB,                \
    .root_ahead_bytes = MIB, .rows_choose_protocol = 1, .run_at_once = 1

const struct tuning tuning_cpu = {
    TUNING_OF_ALL,
    .channels = 1,
    .split_chunk_bytes = 128 * KIB,
    .ll_bytes = 64 * KIB,
    .ll_span_bytes = 32 * KIB,
    .ll_message_bytes = 64,
    .channel_ll_bytes = 1,
    .channel_bytes = 1,
    .wait_us = 50,
    .wait_bytes_per_us = 16 * KIB,
    .registered_wait_us = 2000,
};

const struct tuning tuning_gpu = {
    TUNING_OF_ALL,
    .channels = 32,
    .ll_bytes = 16 * KIB,
    .ll_span_bytes = GPU_THREADS * LL_UNIT_BYTES,
    .group_ll_bytes = 256 * KIB,
    .ll_message_bytes = 128 * KIB,
    .pushes = 1,
    .channel_ll_bytes = 2 * KIB,
    .channel_bytes = 8 * KIB,
    .wait_us = 50,
    .wait_bytes_per_us = 256 * KIB,
    .registered_wait_us = 200,
};

/* AMD's Instinct GPUs have over 100 compute units. Their staging buffers are uncached, so each block moves
 * less, and it takes more of them to fill seven xGMI links. */
struct tuning tuning_for_gpu(const char *arch)
{
    struct tuning tuning = tuning_gpu;

    if (strncmp(arch, "gfx9", strlen("gfx9")) == 0)
        tuning.channels = MAX_CHANNELS;
    return tuning;
}

void planner_init(struct planner *planner, const struct tuning *tuning, uint32_t ranks, uint32_t rank)
{
    uint32_t staging_bytes = tuning->run_at_once ? COLLECTIVE_STAGING_BYTES : TURN_STAGING_BYTES;

    *planner = (struct planner){*tuning, arena_layout_make(tuning, ranks, MAX_CHANNELS, staging_bytes),
                                .rank = rank};
    for (uint32_t place = 0; place < ranks; place++)
        planner->ring[place] = (uint8_t)place;
    selection_default(tuning->pushes, ranks, &planner->selection);
}

void planner_init_for_copies(struct planner *planner, const struct planner *kernels,
                             const struct copy_layout *copies)
{
    *planner = (struct planner){kernels->tuning, kernels->layout, .rank = kernels->rank};
    planner->tuning.pushes = planner->tuning.copy_staging_bytes = 0;
    planner->layout.collective = copies->collective;
    selection_default(true, planner->layout.ranks, &planner->selection);
}

bool planner_chooses_copies(const struct planner *planner, const struct work *work)
{
    if (!planner->tuning.copy_staging_bytes || work->selected)
        return false;
    if (work_family(work) != FAMILY_COLLECTIVE)
        return tuning_copies_transfers(&planner->tuning);
    return collective_only_copies(work->signature.kind) &&
           (work->on_copy_engines ||
            (planner->layout.ranks > 1 && select_choice(planner, &work->signature).copies));
}

void planner_clear(struct planner *planner)
{
    void *schedule;

    TABLE_EACH (&planner->schedules, schedule)
        free(schedule);
    table_free(&planner->schedules);
}

uint64_t signature_bytes(const struct signature *signature)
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

static struct team team_of(const struct planner *planner, const struct work *work)
{
    struct task task;

    task_place(&task, work, planner->layout.ranks, planner->rank, work->first_channel);
    return (struct team){.size = task.size,
                         .me = task.me,
                         .root = task.family == FAMILY_COLLECTIVE ? work->signature.root : 0,
                         .ring = planner->ring,
                         .may_push = planner->tuning.pushes};
}

static void channels_cut(struct work *work, uint32_t channel_bytes, uint32_t most)
{
    work->channels = (uint8_t)MAX(MIN(divide_up(work->stride, channel_bytes), most), 1);
    work->span = cut_into(work->stride, work->channels);
}

static struct choice choice_make(const struct planner *planner, const struct work *work,
                                 const struct team *team)
{
    if (work->selected)
        return select_for_call(work->signature.kind, work->selected);
    if (team->size > 1 || work->signature.kind == OPERATION_ALL_REDUCE_BIAS)
        return select_choice(planner, &work->signature);
    return (struct choice){.algorithm = work->signature.op == REDUCE_PREMUL_SUM ? &alone_scale : &alone_copy};
}

/* A channel of a sliced algorithm moves a span of every slice, so its spans may be shorter. */
static uint32_t channel_bytes_of(const struct tuning *tuning, const struct plan *plan)
{
    if (plan->algorithm->cut == BLOCKS_OF_COUNT)
        return tuning->channel_bytes;
    return (uint32_t)MAX(divide_up(2ull * tuning->channel_bytes, MAX(plan->team.size, 2)),
                         tuning->channel_ll_bytes);
}

/* If the other end may have another size, neither the protocol nor the number of channels can depend on it.
 */
static struct plan node_cut(const struct planner *planner, struct work *work, uint32_t most)
{
    const struct channel_shape *shape = arena_shape(&planner->layout, work_family(work));
    struct plan plan = {.team = team_of(planner, work)};
    struct choice choice = choice_make(planner, work, &plan.team);
    uint32_t slices = plan.team.size - (choice.algorithm->cut == BLOCKS_NON_ROOT_SLICES);
    uint64_t bytes = signature_bytes(&work->signature);

    plan.algorithm = choice.algorithm;
    work->may_differ = plan.algorithm == &send_receive && planner->tuning.sizes_may_differ;
    work->stride = plan.algorithm->cut == BLOCKS_OF_COUNT ? bytes : cut_into(bytes, slices);
    work->total = bytes;
    most = MIN(MIN(most, shape->channels), choice.max_channels ? choice.max_channels : most);
    if (work->may_differ) {
        work->channels = (uint8_t)shape->channels;
        work->span = cut_into(bytes, work->channels);
        return plan;
    }

    /* Among many ranks the LL buffers are short. Simple's spans shrink with them, so that a call which
     * outgrows LL keeps its channels. */
    uint32_t room = shape->ll_bytes / (LL_EXPANSION * (plan.algorithm->cut == BLOCKS_OF_COUNT ? 1 : 2));
    room = MIN(room, planner->tuning.ll_span_bytes);
    if (choice.ll && !work->avoids_ll && plan.algorithm->has_ll && room) {
        channels_cut(work, MIN(planner->tuning.channel_ll_bytes, room), most);
        plan.ll = work->span <= room;
    }
    if (!plan.ll)
        channels_cut(work, MIN(channel_bytes_of(&planner->tuning, &plan), room ? 4 * room : UINT32_MAX),
                     most);
    return plan;
}

struct plan planner_cut(const struct planner *planner, struct work *work, uint32_t channels)
{
    uint32_t most = work->max_channels ? MIN(work->max_channels, channels) : channels;

    if (planner->network && work_family(work) == FAMILY_COLLECTIVE)
        return network_cut(planner->network, team_of(planner, work), work, most);
    return node_cut(planner, work, most);
}

/* An algorithm with two exchanges keeps its small chunks even without staging, so that the second one reads
 * from cache. */
static void chunks_cut(const struct planner *planner, struct work *work)
{
    const struct schedule *schedule = work->schedule;
    uint32_t staging_bytes = arena_shape(&planner->layout, work_family(work))->staging_bytes;
    uint32_t room = (uint32_t)cut_down(staging_bytes / schedule->cells);

    if (schedule->is_ll) {
        work->chunk = work->direct_chunk = (uint32_t)work->span;
        return;
    }
    if (schedule->pushes && planner->tuning.run_at_once)
        room = MIN(room, PUSHING_CHUNK);
    /* Nothing overlaps the staging of the first chunk, or the reading of the last. */
    if (planner->tuning.split_chunk_bytes && schedule->depth == 1 && !work->may_differ && work->span > room)
        room = MIN(room, planner->tuning.split_chunk_bytes);
    work->chunk = schedule->depth == 0 ? LARGEST_CHUNK : room;
    work->direct_chunk = schedule->depth - schedule->pushes <= 1 ? LARGEST_CHUNK : room;
}

/* A rank may run ahead if it reads nothing of its peers, and stages nothing but its input. */
static uint32_t wait_before_running_ahead(const struct planner *planner, const struct work *work, uint32_t me)
{
    const struct tuning *tuning = &planner->tuning;
    const struct schedule *schedule = work->schedule;
    uint32_t most = work_family(work) == FAMILY_SEND ? tuning->send_ahead_bytes : tuning->root_ahead_bytes;

    if (schedule->staged != BUFFER_BIT(BUFFER_IN) || (schedule->sources & ~(1ull << me)) ||
        work->total > most)
        return 0;
    if (!tuning->run_at_once)
        return 1; /* no reader can come meanwhile */
    return tuning->wait_us + (uint32_t)work->total / tuning->wait_bytes_per_us +
           (work->regions[0].generation && !schedule->is_ll ? tuning->registered_wait_us : 0);
}

static const struct schedule *schedule_emit(struct planner *planner, const struct plan *plan, uint64_t key)
{
    struct builder *builder = malloc(sizeof *builder);

    if (!builder)
        return NULL;
    builder_start(builder, plan->team.size, plan->team.me, plan->ll);
    plan->algorithm->emit(builder, &plan->team);
    struct schedule *schedule = builder_finish(builder, plan->algorithm->cut != BLOCKS_OF_COUNT);
    free(builder);
    if (schedule && table_add(&planner->schedules, key, schedule))
        return schedule;
    free(schedule);
    return NULL;
}

/* The library is far smaller than 4 GiB, so the low half of an algorithm's address names it. */
static const struct schedule *schedule_find(struct planner *planner, const struct plan *plan)
{
    const struct team *team = &plan->team;
    uint32_t variant = team->root << 12 | team->ahead << 11 | team->direct << 10 | team->rails << 5 |
                       team->scattered << 2 | (team->me != 0) << 1 | plan->ll;
    uint64_t key = (uint64_t)(uintptr_t)plan->algorithm << 32 | variant;
    const struct schedule *schedule = table_find(&planner->schedules, key);

    return schedule ? schedule : schedule_emit(planner, plan, key);
}

static bool work_buffers_overlap(const struct planner *planner, const struct work *work)
{
    uint32_t ranks = planner->network ? planner->network->topology.ranks : planner->layout.ranks;
    uint32_t rank = planner->network ? planner->network->topology.rank : planner->rank;
    uintptr_t in = (uintptr_t)work->in, out = (uintptr_t)work->out;
    return in < out + signature_output_bytes(&work->signature, ranks, rank) &&
           out < in + signature_input_bytes(&work->signature, ranks, rank);
}

bool planner_plan(struct planner *planner, struct work *work, uint32_t channels)
{
    work->on_copy_engines = planner_chooses_copies(planner, work);
    if (work->is_remote) {
        work->may_differ = planner->tuning.sizes_may_differ;
        return true;
    }
    struct plan plan = planner_cut(planner, work, channels);
    work->schedule = schedule_find(planner, &plan);
    if (!work->schedule)
        return false;
    if (plan.algorithm->clobbers_input && work_buffers_overlap(planner, work)) {
        work->regions[0] = (struct region_id){0};
        work->direct = 0;
    }
    if (plan.team.network)
        return true;

    chunks_cut(planner, work);
    work->wait_us = wait_before_running_ahead(planner, work, plan.team.me);
    return true;
}
