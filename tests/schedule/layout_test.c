/* Checks that the parts of an arena are apart, aligned and within its budget. */
#include <criterion/criterion.h>

#include "libclient/algo/layout.h"
#include "tests/schedule/call.h"
#include "tests/schedule/tunings.h"
#include "tests/support/check.h"

enum { ARENA_BUDGET = 56 * MIB };

TestSuite(layout, .timeout = 120);

struct walk {
    const struct arena_layout *layout;
    uint64_t end;
};

/* The parts are visited in the order of their offsets. */
static void walk_to(struct walk *walk, const char *part, uint32_t offset, uint32_t bytes, uint32_t alignment)
{
    CHECKF(offset >= walk->end && offset % alignment == 0,
           "%u ranks, %u channels: %s at %u follows %llu bytes", walk->layout->ranks,
           walk->layout->collective.channels, part, offset, (unsigned long long)walk->end);
    walk->end = (uint64_t)offset + bytes;
}

/* Only the ends of each ring, which is one run. */
static void walk_mailboxes(struct walk *walk, uint32_t family)
{
    const struct arena_layout *layout = walk->layout;

    CHECK(layout->ring >= 2 && layout->ring <= MAX_MAILBOX_RING && (layout->ring & (layout->ring - 1)) == 0);
    for (uint32_t channel = 0; channel < arena_shape(layout, family)->channels; channel++)
        for (uint32_t index = 0; index < 2 * layout->ranks; index++)
            walk_to(walk, "a mailbox",
                    arena_mailbox(layout, family, channel, index / 2, 0 - (uint64_t)(index % 2)),
                    MAILBOX_BYTES, MAILBOX_BYTES);
}

static void walk_ll(struct walk *walk, uint32_t family)
{
    const struct arena_layout *layout = walk->layout;
    const struct channel_shape *shape = arena_shape(layout, family);

    for (uint32_t channel = 0; channel < shape->channels; channel++)
        for (uint32_t index = 0; index < 2 * layout->ranks; index++)
            walk_to(walk, "an LL buffer", arena_ll(layout, family, channel, index / 2, index % 2),
                    shape->ll_bytes, 16);
}

static void walk_staging(struct walk *walk, uint32_t family, uint32_t readers)
{
    const struct channel_shape *shape = arena_shape(walk->layout, family);

    for (uint32_t reader = 0; reader < readers; reader++)
        for (uint32_t index = 0; index < 2 * shape->channels; index++)
            walk_to(walk, "a staging buffer",
                    arena_staging(walk->layout, family, index / 2, reader, index % 2), shape->staging_bytes,
                    16);
}

static void layout_check(struct tuning tuning, uint32_t ranks)
{
    const struct arena_layout layout =
        arena_layout_make(&tuning, ranks, MAX_CHANNELS, COLLECTIVE_STAGING_BYTES);
    struct walk walk = {&layout, arena_signal(MAX_LOCAL_RANKS)};

    for (uint32_t family = 0; family < FAMILY_COUNT; family++)
        walk_mailboxes(&walk, family);
    walk_ll(&walk, FAMILY_COLLECTIVE);
    if (ranks > 1) {
        walk_ll(&walk, FAMILY_SEND);
        for (uint32_t index = 0; index < 2 * ranks; index++)
            walk_to(&walk, "a group LL buffer", arena_group_ll(&layout, index / 2, index % 2),
                    layout.group_ll_bytes, 16);
    }
    walk_staging(&walk, FAMILY_COLLECTIVE, 1);
    if (ranks > 1) {
        walk_staging(&walk, FAMILY_SEND, ranks - 1);
        for (uint32_t page = 0; page < layout.pair.channels * SEND_BUFFER_PAGES; page++)
            walk_to(&walk, "a page",
                    arena_send_page(&layout, page / SEND_BUFFER_PAGES, page % SEND_BUFFER_PAGES),
                    layout.page_bytes, 16);
        CHECK(walk.end - layout.send_buffer >= tuning.send_buffer_bytes);
    }
    CHECK(walk.end <= layout.bytes);
    CHECKF(layout.bytes <= ARENA_BUDGET, "%u ranks, %u channels: the arena has %u bytes", ranks,
           tuning.channels, layout.bytes);
    CHECK(layout.collective.staging_bytes >= 16 * 2 * ranks);
}

Test(layout, parts_are_apart_and_within_56_mib)
{
    for (uint32_t ranks = 1; ranks <= MAX_LOCAL_RANKS; ranks++) {
        layout_check(tuning_cpu, ranks);
        for (uint32_t channels = 1; channels <= MAX_CHANNELS; channels++) {
            struct tuning greedy = tuning_with_channels(channels);
            layout_check(greedy, ranks);
            greedy.ll_bytes = greedy.group_ll_bytes = greedy.staging_bytes = greedy.pair_staging_bytes =
                UINT32_MAX;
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
