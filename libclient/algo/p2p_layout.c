#include "libclient/algo/p2p_layout.h"

#include "kernels/task.h"

enum {
    SLOT_BYTES = 128 << 10,
    MAX_EAGER_BYTES = (64 << 10) + 128, /* a caller may put a header of its own before a round size */
    EAGER_BUDGET = 2 << 20,             /* divided among the ranks */
    CHANNEL_MEGABITS = 100000,          /* about what one thread block moves through slots of that size */
};

void p2p_layout_init(struct p2p_layout *layout, uint32_t ranks, uint32_t megabits, uint32_t *arena_bytes,
                     uint32_t *pool_bytes)
{
    uint32_t eager_bytes = (uint32_t)least(MAX_EAGER_BYTES, EAGER_BUDGET / (4 * ranks));

    *layout = (struct p2p_layout){
        .slot_bytes = megabits > 2 * CHANNEL_MEGABITS ? 2 * SLOT_BYTES : SLOT_BYTES,
        .eager_bytes = eager_bytes & ~(eager_bytes < 1024 ? 15u : 127u),
        .channels = (uint32_t)least(1 + megabits / CHANNEL_MEGABITS, P2P_MAX_CHANNELS(ranks)),
        .controls = *arena_bytes,
        .slots = *pool_bytes,
    };
    layout->eager = p2p_control_offset(layout, layout->channels * ranks);
    *arena_bytes = p2p_eager_offset(layout, ranks, false, 0);
    *pool_bytes = p2p_slot_offset(layout, true, P2P_SLOTS);
}

void p2p_cut(const struct p2p_layout *layout, struct work *work)
{
    work->channels = (uint8_t)(work->signature.count > BUFFERED_MAX_BYTES ? layout->channels : 1);
    work->stride = cut_into(work->signature.count, work->channels);
}
