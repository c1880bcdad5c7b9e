#include "libclient/algo/p2p_layout.h"

#include "kernels/task.h"

enum {
    SLOT_BYTES = 128 << 10,
    MAX_EAGER_BYTES = 64 << 10,
    EAGER_BUDGET = 2 << 20, /* divided among the ranks */
};

void p2p_layout_init(struct p2p_layout *layout, uint32_t ranks, uint32_t *arena_bytes, uint32_t *pool_bytes)
{
    uint32_t eager_bytes = (uint32_t)least(MAX_EAGER_BYTES, EAGER_BUDGET / (4 * ranks));

    *layout = (struct p2p_layout){
        .slot_bytes = SLOT_BYTES,
        .eager_bytes = eager_bytes & ~(eager_bytes < 1024 ? 15u : 127u),
        .controls = *arena_bytes,
        .slots = *pool_bytes,
    };
    layout->eager = p2p_control_offset(layout, ranks);
    *arena_bytes = p2p_eager_offset(layout, ranks, false, 0);
    *pool_bytes = p2p_slot_offset(layout, true, P2P_SLOTS);
}
