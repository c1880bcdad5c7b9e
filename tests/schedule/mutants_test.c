/* Breaks schedules on purpose, to show that the checker rejects them, and for the right reason. */
#include <criterion/criterion.h>

#include "kernels/reduction.h"
#include "tests/schedule/layouts.h"
#include "tests/schedule/model.h"
#include "tests/schedule/runs.h"
#include "tests/support/check.h"

enum { RANKS = 4, CHANNELS = 2, SMALL = 60, LARGE = 1000, VICTIM = 1, TRIES = 60 };

typedef void mutation(struct work *work, struct schedule *schedule, uint32_t rank);

static struct rank_map rank_map;

static void mutants_close(void)
{
    runs_close();
    rank_map_clear(&rank_map);
}

TestSuite(mutants, .init = runs_open, .fini = mutants_close, .timeout = 120);

static struct move *moves_of(struct schedule *schedule)
{
    return (struct move *)schedule_moves(schedule);
}

static struct schedule_operand *operands_of(struct schedule *schedule)
{
    return (struct schedule_operand *)schedule_operands(schedule);
}

static struct message *messages_of(struct schedule *schedule)
{
    return (struct message *)schedule_messages(schedule);
}

static struct call call_of(const struct algorithm *algorithm, bool ll)
{
    struct call call = call_plain(algorithm->kind, ll ? SMALL : LARGE, VICTIM);

    call.choice = (struct choice){algorithm, .ll = ll};
    return call;
}

static struct call registered(struct call call)
{
    call.registered[SIDE_IN] = call.registered[SIDE_OUT] = ALL_RANKS;
    return call;
}

static void node_break(mutation *mutate)
{
    node_use(tuning_shrunken(RANKS, CHANNELS), RANKS);
    setup.mutate = mutate;
}

static enum fault fault_of(struct call call)
{
    runs_close();
    return run((struct call[]){call, call, call}, 3).fault;
}

/* For a fault that shows only if the right ranks are late. */
static enum fault fault_in_time(const struct call *calls, uint32_t count)
{
    enum fault fault = FAULT_NONE;

    for (int tries = 0; tries < TRIES && !fault; tries++)
        fault = run(calls, count).fault;
    return fault;
}

/* Which operand of which rank to break, and how. That returns false where it does not apply. */
static struct {
    bool (*mutate)(struct schedule_operand *operand, const struct schedule *schedule, struct move *move);
    uint32_t rank, index;
    bool exists, applied;
} site;

static void site_mutate(struct work *work, struct schedule *schedule, uint32_t rank)
{
    struct move *move = moves_of(schedule);

    (void)work;
    if (rank != site.rank || site.index >= schedule->operand_count)
        return;
    while (move->first + move->count <= site.index)
        move++;
    site.exists = true;
    site.applied = operands_of(schedule)[site.index].when != WHEN_INPUT_ZERO_COPY &&
                   site.mutate(operands_of(schedule) + site.index, schedule, move);
}

/* Breaks each operand of two ranks in turn. Returns how many there were. */
static int call_mutate(struct call call)
{
    int mutants = 0;

    for (site.rank = 0; site.rank <= VICTIM; site.rank++) {
        site.exists = true;
        for (site.index = 0; site.exists; site.index++) {
            site.exists = site.applied = false;
            enum fault fault = fault_of(call);
            CHECKF((fault != FAULT_NONE) == site.applied, "operand %u of rank %u gives fault %u in %s",
                   site.index, site.rank, fault, call_describe(&call));
            mutants += site.applied;
        }
    }
    return mutants;
}

static void each_operand_mutate(int least_mutants)
{
    int mutants = 0;

    node_break(site_mutate);
    setup.tuning.send_ahead_bytes = setup.tuning.root_ahead_bytes = 0;
    for (const struct algorithm *const *row = algorithms; *row; row++)
        for (int ll = 0; ll <= (*row)->has_ll; ll++)
            mutants += call_mutate(call_of(*row, ll));
    mutants += call_mutate(call_of(&send_receive, false));
    CHECKF(mutants >= least_mutants, "only %d mutants", mutants);
}

static bool operand_drop(struct schedule_operand *operand, const struct schedule *schedule, struct move *move)
{
    (void)schedule, (void)move;
    operand->cells = 0;
    return true;
}

Test(mutants, any_operand_dropped)
{
    site.mutate = operand_drop;
    each_operand_mutate(250);
}

/* A copy within a rank may run at any lag. */
static bool move_hasten(struct schedule_operand *operand, const struct schedule *schedule, struct move *move)
{
    if (operand->source.member == site.rank || schedule->is_ll)
        return false;
    move->lag--;
    for (uint32_t index = 0; index < move->count; index++)
        ((struct schedule_operand *)schedule_operands(schedule))[move->first + index].lag--;
    return true;
}

Test(mutants, any_move_too_early)
{
    site.mutate = move_hasten;
    each_operand_mutate(80);
}

/* LL words are the right ones whatever their reader calls them, so it must look for those of another rank. */
static bool source_shift(struct schedule_operand *operand, const struct schedule *schedule, struct move *move)
{
    (void)move;
    if (operand->source.member == site.rank && operand->source.buffer != BUFFER_TEMP)
        operand->source.block++;
    else if (schedule->is_ll)
        operand->source.member = (operand->source.member + 2) % RANKS;
    else
        operand->source.cell++;
    return true;
}

Test(mutants, any_source_wrong)
{
    site.mutate = source_shift;
    each_operand_mutate(250);
}

static bool target_shift(struct schedule_operand *operand, const struct schedule *schedule, struct move *move)
{
    (void)schedule, (void)move;
    operand->target.block ^= 1;
    return operand->target.buffer;
}

Test(mutants, any_target_wrong)
{
    site.mutate = target_shift;
    each_operand_mutate(150);
}

#define MUTATION(name, ...)                                                                                  \
    static void name(struct work *work, struct schedule *schedule, uint32_t rank)                            \
    {                                                                                                        \
        (void)work, (void)schedule, (void)rank;                                                              \
        __VA_ARGS__;                                                                                         \
    }

static void operands_swap(struct schedule_operand *pair)
{
    struct schedule_operand first = pair[0];

    pair[0] = pair[1];
    pair[1] = first;
}

MUTATION(last_rank_forget, moves_of(schedule)[1].count--)
MUTATION(order_swap, operands_swap(operands_of(schedule) + moves_of(schedule)[1].first + 1))
MUTATION(second_sum_skip, moves_of(schedule)[2].kind = MOVE_COPY, moves_of(schedule)[2].count = 1)
MUTATION(scalar_change, operands_of(schedule)[moves_of(schedule)[1].first].weight = 1)

Test(mutants, a_sum_with_other_terms_or_another_order_is_wrong)
{
    struct call call = call_of(&reduce_scatter_oneshot, false);

    node_break(last_rank_forget);
    CHECK_EQ(fault_of(call), FAULT_RESULT);
    node_break(order_swap);
    CHECK_EQ(fault_of(call), FAULT_RESULT);
    node_break(second_sum_skip);
    CHECK_EQ(fault_of(call_of(&all_reduce_ring, false)), FAULT_RESULT);
    node_break(scalar_change);
    call.signature.op = REDUCE_PREMUL_SUM;
    CHECK_EQ(fault_of(call), FAULT_RESULT);
}

MUTATION(staging_skip, moves_of(schedule)[0].count = 0)

Test(mutants, data_that_nobody_stages_are_garbage_or_a_deadlock)
{
    node_break(staging_skip);
    CHECK_EQ(fault_of(call_of(&all_reduce_oneshot, false)), FAULT_RESULT);
    CHECK_EQ(fault_of(call_of(&all_reduce_oneshot, true)), FAULT_DEADLOCK);
}

MUTATION(second_barrier_skip, schedule->barrier_lags = 1)
MUTATION(neighbours_forget, schedule->neighbours = 0)
MUTATION(release_skip, moves_of(schedule)[0].stages = false)

Test(mutants, missing_barriers_and_releases)
{
    node_break(second_barrier_skip);
    CHECK_EQ(fault_of(call_of(&all_reduce_push, false)), FAULT_RESULT);
    node_break(release_skip);
    CHECK_EQ(fault_of(call_of(&all_gather_oneshot, false)), FAULT_RACE);
    node_break(neighbours_forget);
    CHECK_EQ(fault_of(call_of(&all_gather_ring, false)), FAULT_RACE);
}

MUTATION(ending_early, schedule->depth -= rank == VICTIM)
MUTATION(input_share, work->regions[0] = (struct region_id){ROW_MAPPED, GENERATION})

Test(mutants, a_zero_copy_buffer_must_be_left_alone_while_peers_read_it)
{
    struct call call = registered(call_of(&all_to_all_oneshot, false));

    node_break(input_share);
    CHECK_EQ(fault_of(call), FAULT_NONE);
    call.in_place = ALL_RANKS;
    CHECK_EQ(fault_of(call), FAULT_RACE);
    node_break(ending_early);
    CHECK(fault_of(registered(call_of(&broadcast_oneshot, false))) != FAULT_NONE);
}

MUTATION(output_overrun, work->out += 16)
MUTATION(cells_overrun, work->chunk += 16)
MUTATION(pointer_borrow, work->in += VIEW_BYTES)
MUTATION(pages_overrun, schedule->input_blocks = 1)

static void staging_misalign(struct arena_layout *layout)
{
    layout->collective.staging += 8;
}

Test(mutants, stray_accesses_are_out_of_bounds)
{
    struct call scatter = call_of(&scatter_oneshot, false);

    node_break(output_overrun);
    CHECK_EQ(fault_of(call_of(&reduce_scatter_oneshot, false)), FAULT_BOUNDS);
    node_break(cells_overrun);
    CHECK_EQ(fault_of(call_of(&reduce_scatter_oneshot, false)), FAULT_BOUNDS);
    node_break(pointer_borrow);
    CHECK_EQ(fault_of(call_of(&all_gather_oneshot, false)), FAULT_BOUNDS);
    node_break(pages_overrun);
    scatter.signature.count = 128;
    CHECK_EQ(fault_in_time(&scatter, 1), FAULT_BOUNDS);
    node_break(NULL);
    setup.mutate_layout = staging_misalign;
    CHECK_EQ(fault_of(call_of(&all_gather_oneshot, false)), FAULT_BOUNDS);
}

static void staging_share(struct arena_layout *layout)
{
    layout->pair.staging = layout->collective.staging;
}

static void ring_shorten(struct arena_layout *layout)
{
    layout->ring = 1;
}

Test(mutants, memory_that_is_shared_or_used_again_too_soon_races)
{
    struct call calls[] = {call_of(&all_gather_oneshot, false), call_of(&send_receive, false)};

    node_break(NULL);
    setup.mutate_layout = staging_share;
    CHECK_EQ(run(calls, LENGTH(calls)).fault, FAULT_RACE);
    setup.mutate_layout = ring_shorten;
    CHECK_EQ(fault_of(calls[0]), FAULT_RACE);
}

MUTATION(sizes_ignore, work->may_differ = true)

Test(mutants, a_mismatch_that_passes_is_noticed)
{
    struct call call = call_of(&send_receive, false);

    node_break(sizes_ignore);
    call.other_signature = call_plain(OPERATION_SEND, LARGE + 1, VICTIM).signature;
    call.mismatched_ranks = 1;
    CHECK_EQ(run(&call, 1).fault, FAULT_UNNOTICED);
}

static void each_message(struct schedule *schedule, void (*change)(struct message *message))
{
    for (uint32_t index = 0; index < schedule->message_count; index++)
        change(messages_of(schedule) + index);
}

static void message_shorten(struct message *message)
{
    message->cells -= message->phase == NET_DOWN;
}

static void message_lengthen(struct message *message)
{
    message->cells += 256;
}

static void message_delay(struct message *message)
{
    message->lag += message->phase == NET_DOWN;
}

static void weights_forget(struct schedule *schedule)
{
    for (uint32_t index = 0; index < schedule->move_count; index++)
        moves_of(schedule)[index].population = 0;
}

MUTATION(barriers_skip, schedule->barrier_lags = 0)
MUTATION(message_drop, schedule->message_count -= rank == 0 && work->total > 16)
MUTATION(messages_shorten, each_message(schedule, message_shorten))
MUTATION(messages_lengthen, each_message(schedule, message_lengthen))
MUTATION(messages_delay, each_message(schedule, message_delay))
MUTATION(parities_freeze, schedule->exchanges = 0)
MUTATION(means_unweigh, weights_forget(schedule))
MUTATION(nodes_swap,
         if (work->total > 16) operands_swap(operands_of(schedule) + moves_of(schedule)[2].first + 1))

Test(mutants, broken_schedules_across_nodes)
{
    static const struct {
        mutation *mutate;
        enum fault fault;
    } mutants[] = {
        {NULL, FAULT_NONE},
        {barriers_skip, FAULT_RESULT},
        {message_drop, FAULT_DEADLOCK},
        {messages_shorten, FAULT_RESULT},
        {messages_lengthen, FAULT_BOUNDS},
        {messages_delay, FAULT_RACE},
        {parities_freeze, FAULT_RACE},
        {means_unweigh, FAULT_RESULT},
        {nodes_swap, FAULT_RESULT},
    };
    struct call call = {.signature = {320, 0, OPERATION_ALL_REDUCE, TYPE_F32, REDUCE_AVG, 0}};
    struct call small = call_plain(OPERATION_ALL_REDUCE, 16, 0);

    rank_map_draw(&chance, 5, 2, 2, false, &rank_map);
    for (size_t index = 0; index < LENGTH(mutants); index++) {
        nodes_use(&rank_map, tuning_shrunken(2, 1), network_tuning_shrunken(&rank_map, 1, 8));
        setup.mutate = mutants[index].mutate;
        struct outcome outcome = run((struct call[]){small, small, call}, 3);
        CHECKF(outcome.fault == mutants[index].fault, "mutant %zu gave: %s", index, outcome.reason);
    }
}
