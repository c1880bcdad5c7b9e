/* What a block keeps for its sends and receives across nodes. Its first thread advances a p2p engine, and all
 * threads join in for the copies. */
#pragma once

#include "kernels/gpu/move.cuh"
#include "kernels/gpu/network.h"
#include "kernels/net/p2p.h"

/* Looks at a signal, which is in host memory, between inspections. */
constexpr uint32_t NETWORK_PATIENCE = 256;

struct NetworkShared {
    struct p2p_engine p2p;
    struct notice notice;
};

/* Each thread has its own, with the same values. */
struct NetBlock {
    Block &block;
    NetworkShared &shared;
    const struct port &port;
};

/*
 * Follows program_fetch(). Makes works of the block's copy stage the buffers whose keys have been revoked. A
 * block decides once, so none of its tasks changes its way midway, and channels need not agree.
 */
PORTABLE void revoked_keys_drop(Block &block)
{
    const struct launch_context &context = block.context;

    if (thread_index() < block.launch.work_count) {
        struct work *work = (struct work *)block.shared.program + thread_index();
        uint32_t revoked = 0;
#pragma unroll
        for (uint32_t side = 0; side < 2; side++) {
            const struct region_id region = work->regions[side];
            const uint64_t *own =
                context.regions + region_row(region, context.layout.ranks) + 1 + context.rank;
            if (region.generation && !region_owns(region, word_load(own)))
                revoked |= BUFFER_BIT(BUFFER_IN + side);
        }
        work->direct &= ~revoked;
        if (work->is_remote && revoked)
            work->remote.key = 0;
    }
    block_sync();
}

/* These two are for the first thread. */

PORTABLE void wait_hide(NetBlock &net)
{
    wait_status_end(&net.block.shared.wait, net.port.status);
}

PORTABLE void net_block_fail(NetBlock &net)
{
    notice_record(&net.shared.notice, &net.port);
    net.block.shared.failure = net.shared.notice.failure;
}
