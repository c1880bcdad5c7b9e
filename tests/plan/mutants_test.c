/* Breaks plans on purpose, to show that the checker rejects them, and for the right reason. */
#include <criterion/criterion.h>
#include <string.h>

#include "kernels/reduction.h"
#include "tests/plan/checker.h"
#include "tests/plan/tunings.h"
#include "tests/support/check.h"

#define LENGTH(array) (sizeof(array) / sizeof *(array))

enum { RANKS = 4, LANES = 2, SMALL = 40, MEDIUM = 120, LARGE = 1000 };

static struct planner planner;

TestSuite(mutants, .timeout = 120);

/* Starts from a sound library, and returns the plan that the call will use. */
static struct plan *plan_for(uint8_t kind, uint64_t bytes)
{
    struct tuning tuning = tuning_shrunken(RANKS, LANES);
    struct work work = {.signature = {bytes, 1, kind, TYPE_U8, REDUCE_SUM, 0}};

    planner_init(&planner, &tuning, RANKS);
    planner_plan(&planner, 0, &work);
    return &planner.library.plans[work.plan];
}

static enum fault fault_of(uint8_t kind, uint64_t bytes, uint64_t registered, uint64_t in_place)
{
    struct call call = {.signature = {bytes, kind_has_root(kind), kind, TYPE_U8, REDUCE_SUM, 0},
                        .in_place = in_place,
                        .registered = {registered, registered}};
    struct checker *checker = checker_new(&planner, 0);
    enum fault fault = checker_run(checker, (struct call[]){call, call, call}, 3).fault;

    checker_free(checker);
    return fault;
}

static enum fault fault_when_staged(uint8_t kind, uint64_t bytes)
{
    return fault_of(kind, bytes, 0, 0);
}

static void step_drop(struct plan *plan, uint32_t index)
{
    memmove(plan->steps + index, plan->steps + index + 1, (--plan->step_count - index) * sizeof(struct step));
}

/* Applies `mutate` to each step of each plan in turn. It returns false where it does not apply. */
static void each_step_mutate(bool (*mutate)(struct plan *plan, uint32_t index), int least_mutants)
{
    static const uint64_t sizes[] = {SMALL, MEDIUM, LARGE};
    int mutants = 0;

    for (int which = 0; which < CALL_KINDS * (int)LENGTH(sizes); which++) {
        uint8_t kind = call_kinds[which % CALL_KINDS];
        uint64_t bytes = sizes[which / CALL_KINDS];
        uint32_t steps = plan_for(kind, bytes)->step_count;
        CHECK_EQ(fault_when_staged(kind, bytes), FAULT_NONE);
        for (uint32_t index = 0; index < steps; index++) {
            if (!mutate(plan_for(kind, bytes), index))
                continue;
            mutants++;
            CHECKF(fault_when_staged(kind, bytes) != FAULT_NONE, "kind %u of %u bytes survives at step %u",
                   kind, (unsigned)bytes, index);
        }
    }
    CHECKF(mutants >= least_mutants, "only %d mutants", mutants);
}

static bool mutate_drop(struct plan *plan, uint32_t index)
{
    step_drop(plan, index);
    return true;
}

Test(mutants, any_step_dropped)
{
    each_step_mutate(mutate_drop, 100);
}

/* A copy within a rank may run at any lag. */
static bool mutate_lag(struct plan *plan, uint32_t index)
{
    struct step *step = &plan->steps[index];

    if (step->lag == 0 || step->source_owner == RANK_ME)
        return false;
    step->lag--;
    return true;
}

Test(mutants, any_step_too_early)
{
    each_step_mutate(mutate_lag, 20);
}

/* Packets from the root hold the right block whatever their reader calls it. */
static bool mutate_source_block(struct plan *plan, uint32_t index)
{
    struct step *step = &plan->steps[index];

    if (step->source_block == RANK_NONE || (plan->packets && step->source_owner == RANK_ROOT))
        return false;
    step->source_block = step->source_block == RANK_ROOT ? RANK_ME : RANK_ROOT;
    return true;
}

Test(mutants, any_source_block_wrong)
{
    each_step_mutate(mutate_source_block, 30);
}

static bool mutate_target_block(struct plan *plan, uint32_t index)
{
    struct step *step = &plan->steps[index];

    if (step->target == BUFFER_NONE)
        return false;
    step->target_block = step->target_block == RANK_NONE ? RANK_ME : RANK_NONE;
    return true;
}

Test(mutants, any_target_block_wrong)
{
    each_step_mutate(mutate_target_block, 30);
}

Test(mutants, a_wait_before_its_signal_is_a_race)
{
    struct plan *plan = plan_for(OPERATION_ALL_GATHER, LARGE);

    plan->steps[plan->step_count - 2].kind = STEP_WAIT;
    plan->steps[plan->step_count - 1].kind = STEP_SIGNAL;
    CHECK_EQ(fault_when_staged(OPERATION_ALL_GATHER, LARGE), FAULT_RACE);
}

Test(mutants, packets_that_nobody_sends_are_a_deadlock)
{
    plan_for(OPERATION_ALL_REDUCE, SMALL)->steps[0].runs_on = SET_NON_ROOTS;
    CHECK_EQ(fault_when_staged(OPERATION_ALL_REDUCE, SMALL), FAULT_DEADLOCK);
}

Test(mutants, a_sum_that_lacks_a_rank_is_wrong)
{
    plan_for(OPERATION_REDUCE_SCATTER, LARGE)->steps[1].over = SET_OTHERS;
    CHECK_EQ(fault_when_staged(OPERATION_REDUCE_SCATTER, LARGE), FAULT_RESULT);
}

Test(mutants, lent_buffers_need_the_last_barrier)
{
    struct plan *plan = plan_for(OPERATION_ALL_GATHER, LARGE);

    plan->steps[plan->step_count - 2].when = plan->steps[plan->step_count - 1].when = WHEN_ALWAYS;
    CHECK_EQ(fault_of(OPERATION_ALL_GATHER, LARGE, ALL_RANKS, 0), FAULT_RACE);
}

Test(mutants, an_input_that_is_clobbered_cannot_be_lent)
{
    plan_for(OPERATION_ALL_TO_ALL, LARGE)->clobbers_input = false;
    CHECK_EQ(fault_of(OPERATION_ALL_TO_ALL, LARGE, ALL_RANKS, 0), FAULT_NONE);
    CHECK_EQ(fault_of(OPERATION_ALL_TO_ALL, LARGE, ALL_RANKS, ALL_RANKS), FAULT_RACE);
}

Test(mutants, a_write_past_the_output_is_out_of_bounds)
{
    plan_for(OPERATION_REDUCE_SCATTER, LARGE)->steps[1].target_block = RANK_ME;
    CHECK_EQ(fault_when_staged(OPERATION_REDUCE_SCATTER, LARGE), FAULT_BOUNDS);
}

Test(mutants, channels_that_share_slots_race)
{
    plan_for(OPERATION_ALL_GATHER, LARGE);
    planner.layout.pair.slots = planner.layout.collective.slots;

    struct call calls[] = {{.signature = {LARGE, 0, OPERATION_ALL_GATHER, TYPE_U8, 0, 0}},
                           {.signature = {LARGE, 1, OPERATION_SEND, TYPE_U8, 0, 0}}};
    struct checker *checker = checker_new(&planner, 0);
    CHECK_EQ(checker_run(checker, calls, LENGTH(calls)).fault, FAULT_RACE);
    checker_free(checker);
}

Test(mutants, a_misaligned_cut_is_out_of_bounds)
{
    plan_for(OPERATION_ALL_GATHER, LARGE);
    planner.layout.collective.slots += 8;
    CHECK_EQ(fault_when_staged(OPERATION_ALL_GATHER, LARGE), FAULT_BOUNDS);
}
