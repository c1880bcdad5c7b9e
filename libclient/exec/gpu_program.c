/* Chooses the kernel and how a group runs, deals the queues' channels to blocks, and packs the program. */
#include "libclient/exec/gpu_program.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "ipc/hash.h"
#include "kernels/gpu/placement.h"
#include "kernels/run_ahead.h"
#include "libclient/runtime/error.h"

enum {
    GROUP_UNITS_ALIGNMENT = 32, /* keeps a warp within one work */

    /* Collectives that are larger on average fill the GPU one at a time, and gain nothing side by side. */
    SPREAD_MAX_BYTES = 4 << 20,
    SPREAD_MAX_WORKS = 1024,
};

struct placement {
    uint64_t serial;
    uint32_t offset;
};

void gpu_program_clear(struct gpu_program *program)
{
    struct placement *placement;

    TABLE_EACH (&program->placements, placement)
        free(placement);
    table_free(&program->placements);
    free(program->bytes);
}

static ncclResult_t program_append(struct gpu_program *program, const void *data, size_t bytes)
{
    size_t size = program->size + bytes;

    if (size > LAUNCH_MAX_BYTES)
        return error_set(ncclInvalidUsage,
                         "a group's operations on one communicator take over %zu KiB to describe",
                         LAUNCH_MAX_BYTES / 1024);
    if (size > program->capacity) {
        char *larger = realloc(program->bytes, 2 * size);
        if (!larger)
            return error_from_errno("cannot allocate a launch");
        program->bytes = larger;
        program->capacity = 2 * size;
    }
    memcpy(program->bytes + program->size, data, bytes);
    program->size = size;
    return ncclSuccess;
}

static struct work *program_works(const struct gpu_program *program)
{
    return (struct work *)program->bytes;
}

/* Appends the schedule of a work, unless an earlier work has the same, and makes the work name it there. */
static ncclResult_t schedule_place(struct gpu_program *program, uint32_t index)
{
    const struct schedule *schedule = program_works(program)[index].schedule;
    struct placement *placement = table_find(&program->placements, (uintptr_t)schedule);

    if (!placement) {
        placement = calloc(1, sizeof *placement);
        if (!placement || !table_add(&program->placements, (uintptr_t)schedule, placement)) {
            free(placement);
            return error_from_errno("cannot allocate a launch");
        }
    }
    if (placement->serial != program->serial) {
        *placement = (struct placement){program->serial, (uint32_t)program->size};
        TRY(program_append(program, schedule, schedule->bytes));
    }
    program_works(program)[index].placed.offset = placement->offset;
    program_works(program)[index].placed.bytes = schedule->bytes;
    return ncclSuccess;
}

/* Whether it suits the code that takes whole words, and sums only the common floats. */
static bool work_is_plain(const struct planner *planner, const struct work *work)
{
    return !planner->network && !work->is_ordered && planner->layout.ranks <= LL_MAX_MEMBERS &&
           ((uintptr_t)work->in | (uintptr_t)work->out | work->stride | work->total) % 4 == 0 &&
           (!signature_reduces(&work->signature) ||
            reduction_sums_common_floats(work->signature.type, work->signature.op));
}

static bool work_has_two_shots(const struct work *work)
{
    return work->signature.kind <= OPERATION_ALL_REDUCE_NORM && work->schedule->depth == 2;
}

/* Whether the small-message kernel can take it. */
static bool work_is_small(const struct planner *planner, const struct work *work)
{
    return work->schedule->is_ll && work_is_plain(planner, work) &&
           (work->schedule->depth == 1 || (work_has_two_shots(work) && work->total % LL_UNIT_BYTES == 0));
}

/* Lays the works' units in one row. Returns how many blocks that takes, or 0 if it cannot be done. */
static uint32_t group_units_place(const struct planner *planner, struct work *works, uint32_t count)
{
    uint64_t units = 0;

    for (struct work *work = works; work < works + count; work++) {
        if (!work_is_small(planner, work) || work->schedule->depth > 1 ||
            work->signature.op == REDUCE_PREMUL_SUM)
            return 0;
        work->first_unit = (uint32_t)roundup(units, GROUP_UNITS_ALIGNMENT);
        units = work->first_unit + divide_up(work->stride, LL_UNIT_BYTES);
    }
    if (units * LL_UNIT_BYTES * LL_EXPANSION > planner->layout.group_ll_bytes)
        return 0;
    return (uint32_t)divide_up(units, GPU_THREADS);
}

/* One shot has each rank read all of an AllReduce from every peer. Among more than two, that is worth it only
 * for so few `bytes` that latency counts, and then the table chooses LL. */
static bool one_shot_is_cheap(const struct planner *planner, uint64_t bytes)
{
    const struct signature whole = {.count = bytes, .kind = OPERATION_ALL_REDUCE, .type = TYPE_U8};
    return !bytes || planner->layout.ranks == 2 || select_choice(planner, &whole).ll;
}

/*
 * Cuts a group into pieces for one exchange through the staging buffers, and sets how many `blocks` take
 * them. Returns false unless they fit, and their works were to be pulled, at about the same cost.
 */
static bool group_pieces_cut(const struct planner *planner, struct work *works, uint32_t most_blocks,
                             struct launch *launch, uint32_t *blocks)
{
    uint64_t pieces = 0, in_two_shots = 0;
    uint32_t cells = 1;

    for (struct work *work = works; work < works + launch->work_count; work++) {
        const struct schedule *schedule = work->schedule;
        if (!work_is_plain(planner, work) || (schedule->depth != 1 && !work_has_two_shots(work)) ||
            (schedule->staged & BUFFER_BIT(BUFFER_TEMP)) || work->signature.op == REDUCE_PREMUL_SUM)
            return false;
        work->first_unit = (uint32_t)pieces;
        pieces += divide_up(work->total, GROUP_PIECE_BYTES);
        in_two_shots += schedule->depth == 1 ? 0 : work->total;
        cells = kind_sends_blocks(work->signature.kind) ? planner->layout.ranks : cells;
    }
    uint64_t each = divide_up(pieces, most_blocks);
    if (!each || each * cells > GROUP_MAX_BLOCK_PIECES ||
        each * cells * GROUP_PIECE_BYTES > planner->layout.collective.staging_bytes ||
        !one_shot_is_cheap(planner, in_two_shots))
        return false;
    launch->pieces = (uint16_t)pieces;
    launch->block_pieces = (uint8_t)each;
    launch->piece_cells = (uint8_t)cells;
    *blocks = (uint32_t)divide_up(pieces, each);
    return true;
}

/* An offer waits for every rank, so a group in which some rank could run ahead throughout makes none. */
static bool group_may_be_offered(const struct planner *planner, const struct work *works, uint32_t count)
{
    bool waits_for_all = false;

    if (count < 2 || planner->network || planner->layout.ranks == 1 || works->queue_end != count ||
        work_family(works) != FAMILY_COLLECTIVE || works->is_ordered)
        return false;
    for (const struct work *work = works; work < works + count; work++) {
        enum operation_kind kind = (enum operation_kind)work->signature.kind;
        bool has_root =
            kind == OPERATION_REDUCE || (kind >= OPERATION_BROADCAST && kind <= OPERATION_SCATTER);
        waits_for_all |= !has_root || work->total > planner->tuning.root_ahead_bytes;
    }
    return waits_for_all;
}

/* `shape` is what else the ranks must agree on. */
static uint64_t group_digest(const struct work *works, uint32_t count, uint32_t shape)
{
    uint64_t digest = shape + 1;

    for (const struct work *work = works; work < works + count; work++)
        digest = hash_word(hash_word(digest, signature_compared_count(&work->signature)), header_call(work));
    return HEADER_VALUE(digest) | 1;
}

static uint64_t group_bytes(const struct work *works, uint32_t count)
{
    uint64_t bytes = 0;

    for (const struct work *work = works; work < works + count; work++)
        bytes += MIN(work->total, UINT32_MAX);
    return bytes;
}

/* Appends the works again, each planned for a share of the channels that suits its size. The executor is
 * quicker without LL. */
static ncclResult_t group_spread(struct gpu_program *program, struct planner *planner,
                                 const struct work *works, uint32_t count, struct launch *launch)
{
    uint32_t channels = planner->layout.collective.channels, next = 0;
    uint64_t bytes = MAX(group_bytes(works, count), 1);

    launch->group_skipped = -1;
    for (uint32_t index = 0; index < count; index++) {
        struct work work = works[index];
        work.avoids_ll = true;
        if (!planner_plan(planner, &work, (uint32_t)MAX(channels * MIN(work.total, UINT32_MAX) / bytes, 1)))
            return error_from_errno("cannot allocate a schedule");
        work.first_channel = (uint8_t)(next + work.channels <= channels ? next : 0);
        next = work.first_channel + work.channels;
        work.queue_end = count;
        launch->group_skipped = (int16_t)(launch->group_skipped + (work.first_channel != 0));
        TRY(program_append(program, &work, sizeof work));
    }
    return ncclSuccess;
}

/* The first work's header goes out with the offer and perhaps again after it, so it must not change. */
static ncclResult_t group_offer(struct gpu_program *program, struct planner *planner,
                                const struct work *works, uint32_t most_blocks, struct launch *launch,
                                uint32_t *blocks)
{
    uint32_t count = launch->work_count;
    uint32_t small_blocks = group_units_place(planner, program_works(program), count);
    bool is_small = small_blocks && small_blocks <= most_blocks;

    *blocks = is_small ? small_blocks : 0;
    launch->group_skipped = (int16_t)(count - 1);
    if (!is_small && !group_pieces_cut(planner, program_works(program), most_blocks, launch, blocks)) {
        if (count > SPREAD_MAX_WORKS || group_bytes(works, count) / count > SPREAD_MAX_BYTES ||
            planner->layout.collective.channels == 1)
            return ncclSuccess;
        TRY(group_spread(program, planner, works, count, launch));
    }
    struct work *first = program_works(program);
    first->regions[0] = first->regions[1] = (struct region_id){0};
    first->wait_us = 0;
    launch->group = group_digest(works, count, *blocks << 8 | launch->block_pieces);
    program->kernel = is_small ? KERNEL_LL : KERNEL_RUN;
    return ncclSuccess;
}

/*
 * Gives each queue blocks of its own as far as they go, so that all peers are served at once. With more
 * channels than blocks, a block takes several channels of its queue one after the other.
 */
static void queues_make(const struct work *works, uint32_t count, uint32_t most_blocks,
                        struct launch_queue *queues, struct launch *launch)
{
    uint32_t channels = 0, assigned = 0;

    for (uint32_t first = 0; first < count; first = works[first].queue_end)
        channels += queue_channels(works, first);
    uint32_t rounds = MAX((channels + most_blocks / 2) / most_blocks, 1);

    launch->queue_count = 0;
    for (uint32_t first = 0; first < count; first = works[first].queue_end) {
        uint32_t blocks = (uint32_t)MIN(divide_up(queue_channels(works, first), rounds), most_blocks);
        queues[launch->queue_count++] =
            (struct launch_queue){(uint16_t)first, (uint16_t)works[first].queue_end,
                                  (uint8_t)(assigned % most_blocks), (uint8_t)blocks, 0};
        assigned += blocks;
    }
    launch->shares_blocks = assigned > most_blocks;
    launch->blocks = (uint16_t)MIN(assigned, most_blocks);
}

static bool blocks_have_one_task(const struct work *works, const struct launch *launch)
{
    uint32_t channels = 0;

    for (const struct work *work = works; work < works + launch->work_count; work++)
        channels += work->channels;
    return launch->work_count == launch->queue_count && channels == launch->blocks;
}

/* Without a group, the small-message kernel needs a block for each channel of each work. */
static bool works_are_small(const struct planner *planner, const struct work *works,
                            const struct launch *launch)
{
    for (const struct work *work = works; work < works + launch->work_count; work++)
        if (work->is_remote || !work_is_small(planner, work) || work->span > GPU_THREADS * LL_UNIT_BYTES)
            return false;
    return blocks_have_one_task(works, launch);
}

/* Plans a lone small work, or two between pairs of ranks. Returns the size of their teams, or 0. */
static uint8_t ll_plans_place(const struct gpu_program *program, const struct work *works,
                              struct launch *launch)
{
    struct ll_plan plans[LL_HOST_PLANS] = {0};
    uint32_t count = launch->work_count;

    if (count > LL_HOST_PLANS || launch->group || program->size > LL_PLANS_OFFSET)
        return 0;
    for (uint32_t index = 0; index < count; index++) {
        plans[index] =
            ll_plan_make(&launch->context, works + index, works[index].schedule, works[index].scalar);
        if (works[index].scalar_is_address || (count > 1 && plans[index].size != 2))
            return 0;
    }
    memcpy((char *)launch->program + LL_PLANS_OFFSET, plans, count * sizeof *plans);
    return (uint8_t)plans->size;
}

static size_t lone_bytes(const struct schedule *schedule)
{
    return schedule->bytes + sizeof(struct placed_task) + schedule->move_count * sizeof(struct placed_move) +
           schedule->operand_count * sizeof(struct placed_operand);
}

/* The view's task has the number before the first, whose tags are 0. */
static struct placed_task lone_task_place(const struct task_view *view)
{
    const struct task *task = view->task;
    bool ahead = task_fits_staging(view);
    struct placed_task placed = {
        .first = {.ahead = ahead, .zero_copy = ahead ? 0 : (uint8_t)header_shareable(view)},
        .outbox = arena_mailbox(&task->layout, family_of_peer(task->family), 0, task->rank, 0),
        .inbox = arena_mailbox(&task->layout, task->family, 0, 0, 0),
        .own_mailbox = mailbox_from(task, task->me, 0),
        .counters = work_counters(&task->work, &task->layout, 0),
        .first_rank = task_rank_of(task, !task->me) - !task->me,
        .awaits_readers = task->work.wait_us && !ahead,
    };

    progress_start(&placed.first, task);
    placed.stages = (view->schedule->staged & ~placed.first.zero_copy) != 0;
    placed.shares = !placed.stages && (placed.first.zero_copy || task->work.regions[1].generation);
    for (uint32_t index = 0; index < MAILBOX_WORDS; index++)
        placed.header[index] = task_header_word(view, &placed.first, index, 0);
    return placed;
}

/* Appends the schedule of a work, and all that can be worked out from it here. */
static ncclResult_t lone_place(struct gpu_program *program, uint32_t index, const struct launch *launch)
{
    struct task task = {.work = program_works(program)[index],
                        .layout = launch->context.layout,
                        .counters.operations = UINT64_MAX,
                        .scalar = program_works(program)[index].scalar};
    const struct schedule *schedule = task.work.schedule;
    const struct task_view view = {.task = &task, .schedule = schedule, .arenas = launch->ll_arenas};

    program_works(program)[index].placed.offset = (uint32_t)program->size;
    program_works(program)[index].placed.bytes = (uint32_t)lone_bytes(schedule);
    task_place(&task, &task.work, task.layout.ranks, launch->context.rank, 0);
    const struct placed_task placed = lone_task_place(&view);
    TRY(program_append(program, schedule, schedule->bytes));
    TRY(program_append(program, &placed, sizeof placed));
    for (uint32_t at = 0; at < schedule->move_count; at++) {
        const struct placed_move move = move_place(&view, schedule_moves(schedule) + at);
        TRY(program_append(program, &move, sizeof move));
    }
    task.length = task.work.stride;
    for (uint32_t at = 0; at < schedule->operand_count; at++) {
        const struct placed_operand operand =
            operand_place(&view, schedule_operands(schedule) + at, (struct position){0});
        TRY(program_append(program, &operand, sizeof operand));
    }
    return ncclSuccess;
}

/* Whether each block has one task that lone.cuh can run, and the arguments have room for what that needs. */
static bool works_are_lone(const struct gpu_program *program, const struct planner *planner,
                           const struct work *works, const struct launch *launch)
{
    size_t size = program->size;

    if (planner->network || planner->layout.ranks > LL_MAX_MEMBERS || !blocks_have_one_task(works, launch))
        return false;
    for (const struct work *work = works; work < works + launch->work_count; work++) {
        const struct schedule *schedule = work->schedule;
        if (schedule->is_ll || !schedule->operand_count || !schedule->depth ||
            schedule->barrier_lags != (1ull << schedule->depth) - 1 || ~schedule->neighbours ||
            work->may_differ || work->is_ordered || work->scalar_is_address)
            return false;
        size += lone_bytes(schedule);
    }
    return size <= sizeof launch->program;
}

ncclResult_t gpu_program_build(struct gpu_program *program, struct planner *planner, const struct work *works,
                               uint32_t count, uint32_t local, uint32_t most_blocks, struct launch *launch)
{
    struct launch_queue queues[MAX_QUEUES];
    uint32_t group_blocks = 0;

    program->size = 0;
    program->serial++;
    launch->work_count = count;
    launch->group = launch->pieces = launch->block_pieces = 0;
    TRY(program_append(program, works, count * sizeof *works));
    queues_make(works, local, most_blocks, queues, launch);
    program->kernel = !program->parks && works_are_small(planner, works, launch) ? KERNEL_LL : KERNEL_RUN;
    if (!program->parks && group_may_be_offered(planner, works, count))
        TRY(group_offer(program, planner, works, most_blocks, launch, &group_blocks));

    uint32_t placed = (uint32_t)(program->size / sizeof *works), queue_count = launch->queue_count;
    if (placed > count) {
        group_blocks = MIN(queue_channels(program_works(program) + count, 0), most_blocks);
        queues[queue_count++] =
            (struct launch_queue){(uint16_t)count, (uint16_t)placed, 0, (uint8_t)group_blocks, 0};
    }
    if (program->kernel == KERNEL_LL && launch->group)
        queues[0].blocks = (uint8_t)MIN(queues[0].blocks, launch->blocks = (uint16_t)group_blocks);
    launch->blocks = (uint16_t)MAX(launch->blocks, group_blocks);
    launch->queues = (uint32_t)program->size;
    TRY(program_append(program, queues, queue_count * sizeof *queues));
    if (program->kernel == KERNEL_RUN && !launch->group && !program->parks &&
        works_are_lone(program, planner, works, launch))
        program->kernel = KERNEL_LONE;
    for (uint32_t index = 0; index < placed; index++) {
        if (program->kernel == KERNEL_LONE)
            TRY(lone_place(program, index, launch));
        else if (!program_works(program)[index].is_remote)
            TRY(schedule_place(program, index));
    }

    launch->is_preloaded = program->size > sizeof launch->program || works->is_ordered;
    launch->has_one_task_each =
        !launch->is_preloaded && !launch->group && !program->parks && blocks_have_one_task(works, launch);
    if (!launch->is_preloaded)
        memcpy(launch->program, program->bytes, program->size);
    launch->planned_members = program->kernel == KERNEL_LL ? ll_plans_place(program, works, launch) : 0;
    return ncclSuccess;
}
