#include "libclient/algo/layout.h"

#include <sys/param.h>

/* With the collectives' staging and the send buffer, these add up to 56 MiB at most. */
enum {
    MAILBOX_BUDGET = 5 << 20,
    COLLECTIVE_LL_BUDGET = 4 << 20,
    PAIR_LL_BUDGET = 2 << 20,
    GROUP_LL_BUDGET = 2 << 20,
    PAIR_STAGING_BUDGET = 10 << 20,
    PAIR_LEAST_STAGING = 40 << 10,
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

struct arena_layout arena_layout_make(const struct tuning *tuning, uint32_t ranks, uint32_t pair_channels,
                                      uint32_t staging_bytes)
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
