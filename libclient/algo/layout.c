#include "libclient/algo/layout.h"

#include <sys/param.h>

#include "kernels/flag_page.h"

/* With the collectives' staging and the send buffer, these add up to 56 MiB at most. */
enum {
    MAILBOX_BUDGET = 5 << 20,
    COLLECTIVE_LL_BUDGET = 4 << 20,
    PAIR_LL_BUDGET = 2 << 20,
    GROUP_LL_BUDGET = 2 << 20,
    PAIR_STAGING_BUDGET = 10 << 20,
    PAIR_LEAST_STAGING = 40 << 10,
    SMALL_SLOT_BYTES = 64 << 10,
};

/* Appends `count` parts of `most` bytes each, or smaller ones if the budget says so. Returns their size. */
static uint32_t parts_append(struct arena_layout *layout, uint32_t *offset, uint32_t count, uint32_t most,
                             uint32_t budget)
{
    uint32_t bytes = (uint32_t)cut_down(MIN(most, budget / count));

    *offset = layout->bytes;
    layout->bytes += count * bytes;
    return bytes;
}

static void mailboxes_place(struct arena_layout *layout, uint32_t ring)
{
    uint32_t count = arena_channel_index(layout, FAMILY_COUNT, 0, 0);

    while (ring > 2 && (layout->ranks == 1 || count * ring * MAILBOX_BYTES > MAILBOX_BUDGET))
        ring /= 2;
    layout->ring = ring;
    layout->bytes = ARENA_MAILBOXES + count * ring * MAILBOX_BYTES;
}

static struct arena_layout kernel_parts_place(const struct tuning *tuning, uint32_t ranks,
                                              uint32_t pair_channels, uint32_t staging_bytes)
{
    struct arena_layout layout = {.ranks = ranks, .collective.channels = tuning->channels};
    struct channel_shape *collective = &layout.collective, *pair = &layout.pair;
    uint32_t peers = ranks - 1;

    /* With half the channels each, a send and a receive need not share blocks. */
    pair->channels =
        !peers ? tuning->channels
               : MIN((tuning->channels + 1) / 2, PAIR_STAGING_BUDGET / (peers * 2 * PAIR_LEAST_STAGING));
    pair->channels = MIN(pair->channels, pair_channels);
    mailboxes_place(&layout, tuning->ring);

    collective->ll_bytes = parts_append(&layout, &collective->ll, collective->channels * ranks * 2,
                                        tuning->ll_bytes, peers ? COLLECTIVE_LL_BUDGET : 0);
    if (peers) {
        pair->ll_bytes =
            parts_append(&layout, &pair->ll, pair->channels * ranks * 2,
                         MIN(tuning->ll_bytes, LL_EXPANSION * tuning->ll_span_bytes), PAIR_LL_BUDGET);
        layout.group_ll_bytes =
            parts_append(&layout, &layout.group_ll, ranks * 2, tuning->group_ll_bytes, GROUP_LL_BUDGET);
    }
    collective->staging_bytes =
        parts_append(&layout, &collective->staging, collective->channels * 2, tuning->staging_bytes,
                     peers ? staging_bytes : LONE_STAGING_BYTES);
    if (!peers)
        return layout;
    pair->staging_bytes = parts_append(&layout, &pair->staging, pair->channels * peers * 2,
                                       tuning->pair_staging_bytes, PAIR_STAGING_BUDGET);

    /* Rounded up, so that pages of any number of channels hold what is promised. */
    uint32_t pages = pair->channels * SEND_BUFFER_PAGES;
    layout.page_bytes = parts_append(&layout, &layout.send_buffer, pages,
                                     (uint32_t)cut_into(tuning->send_buffer_bytes, pages), UINT32_MAX);
    return layout;
}

uint32_t copy_layout_slot(const struct copy_layout *layout, uint32_t reader, uint32_t slot)
{
    uint32_t small = MIN(slot, COPY_SMALL_SLOTS);
    return layout->slots + (reader * COPY_SMALL_SLOTS + small) * layout->small_slot_bytes +
           (reader * COPY_LARGE_SLOTS + slot - small) * layout->large_slot_bytes;
}

/* The large slots for each of 7 peers hold a send that runs ahead. Fewer peers get larger ones, in which
 * fewer copies move a message. */
static struct copy_layout copy_parts_place(const struct tuning *tuning, uint32_t ranks, uint32_t start)
{
    uint32_t staging = ranks > 1 ? tuning->copy_staging_bytes : 0;
    uint32_t share = tuning->copy_staging_bytes && tuning_copies_transfers(tuning)
                         ? 7 * tuning->send_ahead_bytes / (MAX(ranks, 2) - 1)
                         : 0;
    uint32_t large = MIN(share / COPY_LARGE_SLOTS, tuning->send_ahead_bytes);

    return (struct copy_layout){
        .collective = {.channels = 1, .staging = start, .staging_bytes = staging / 2},
        .slots = start + staging,
        .small_slot_bytes = (uint32_t)cut_down(MIN(large / COPY_SMALL_SLOTS, SMALL_SLOT_BYTES)),
        .large_slot_bytes = (uint32_t)cut_down(large),
    };
}

static uint32_t copy_parts_bytes(const struct tuning *tuning, uint32_t ranks)
{
    const struct copy_layout layout = copy_parts_place(tuning, ranks, 0);
    return copy_layout_slot(&layout, ranks - 1, 0);
}

struct arena_layout arena_layout_make(const struct tuning *tuning, uint32_t ranks, uint32_t pair_channels,
                                      uint32_t staging_bytes)
{
    struct arena_layout layout = kernel_parts_place(tuning, ranks, pair_channels, staging_bytes);

    layout.bytes += copy_parts_bytes(tuning, ranks);
    return layout;
}

struct copy_layout copy_layout_make(const struct planner *planner)
{
    uint32_t ranks = planner->layout.ranks;
    return copy_parts_place(&planner->tuning, ranks,
                            planner->layout.bytes - copy_parts_bytes(&planner->tuning, ranks));
}
