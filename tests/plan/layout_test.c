/* Checks that the parts of an arena are apart, aligned and within its budget. */
#include <criterion/criterion.h>

#include "kernels/leg.h"
#include "tests/plan/call.h"
#include "tests/plan/tunings.h"
#include "tests/support/check.h"

enum { ARENA_BUDGET = 48 << 20 };

TestSuite(layout, .timeout = 120);

struct walk {
    const struct arena_layout *layout;
    uint64_t end;
};

/* The parts are visited in the order of their offsets. */
static void walk_to(struct walk *walk, const char *part, uint32_t offset, uint32_t bytes, uint32_t alignment)
{
    CHECKF(offset >= walk->end && offset % alignment == 0, "%u ranks, %u lanes: %s at %u follows %llu bytes",
           walk->layout->ranks, walk->layout->collective.lanes, part, offset, (unsigned long long)walk->end);
    walk->end = (uint64_t)offset + bytes;
}

static void walk_mailboxes(struct walk *walk, uint32_t family)
{
    const struct arena_layout *layout = walk->layout;

    for (uint32_t lane = 0; lane < arena_shape(layout, family)->lanes; lane++)
        for (uint32_t index = 0; index < 2 * layout->ranks; index++)
            walk_to(walk, "a mailbox", arena_mailbox(layout, family, lane, index / 2, index % 2),
                    MAILBOX_BYTES, MAILBOX_BYTES);
}

static void walk_shape(struct walk *walk, uint32_t family, uint32_t readers)
{
    const struct arena_layout *layout = walk->layout;
    const struct channel_shape *shape = arena_shape(layout, family);

    for (uint32_t lane = 0; lane < shape->lanes; lane++)
        for (uint32_t index = 0; index < 2 * layout->ranks; index++)
            walk_to(walk, "an inbox", arena_inbox(layout, family, lane, index / 2, index % 2),
                    shape->inbox_bytes, 16);
    for (uint32_t reader = 0; reader < readers; reader++)
        for (uint32_t index = 0; index < 2 * shape->lanes; index++)
            walk_to(walk, "a slot", arena_slot(layout, family, index / 2, reader, index % 2),
                    shape->slot_bytes, 16);
}

static void layout_check(struct tuning tuning, uint32_t ranks)
{
    static struct planner planner;
    struct walk walk = {&planner.layout, ARENA_MAILBOXES};

    planner_init(&planner, &tuning, ranks);
    for (uint32_t family = 0; family < FAMILY_COUNT; family++)
        walk_mailboxes(&walk, family);
    walk_shape(&walk, FAMILY_COLLECTIVE, 1);
    if (ranks > 1)
        walk_shape(&walk, FAMILY_SEND, ranks - 1);
    CHECK(walk.end <= planner.layout.bytes);
    CHECKF(planner.layout.bytes <= ARENA_BUDGET, "%u ranks, %u lanes: the arena has %u bytes", ranks,
           tuning.lanes, planner.layout.bytes);
    CHECK(planner.layout.collective.slot_bytes >= 16 * ranks);
}

Test(layout, parts_are_apart_and_within_48_mib)
{
    for (uint32_t ranks = 1; ranks <= MAX_LOCAL_RANKS; ranks++) {
        layout_check(tuning_cpu, ranks);
        for (uint32_t lanes = 1; lanes <= MAX_LANES; lanes++) {
            struct tuning greedy = tuning_with_lanes(lanes);
            layout_check(greedy, ranks);
            greedy.inbox_bytes = greedy.slot_bytes = greedy.pair_slot_bytes = UINT32_MAX;
            layout_check(greedy, ranks);
        }
    }
}

Test(layout, signatures_give_the_sizes_of_buffers)
{
    struct random random = random_open(0);

    for (uint32_t round = 0; round < 1000; round++) {
        uint32_t ranks = (uint32_t)random_size(&random, 2, MAX_LOCAL_RANKS);
        struct call call =
            call_draw(&random, ranks, call_kinds[round % CALL_KINDS], random_size(&random, 0, 1ull << 40));
        call.sender = (call.signature.root + 1) % ranks;
        for (uint32_t rank = 0; rank < ranks; rank++) {
            if (!call_involves(&call, rank))
                continue;
            struct signature signature = call_signature(&call, rank);
            struct footprint footprint = call_footprint(&call, ranks, rank);
            CHECK_EQ(signature_input_bytes(&signature, ranks, rank), footprint.bytes[SIDE_IN]);
            CHECK_EQ(signature_output_bytes(&signature, ranks, rank), footprint.bytes[SIDE_OUT]);
        }
    }
}
