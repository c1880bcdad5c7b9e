/* Runs a block's sends and receives between nodes. */
#pragma once

#include "kernels/gpu/net_block.cuh"

/* For the first thread. */
PORTABLE uint32_t p2p_progress(NetBlock &net)
{
    struct p2p_engine &engine = net.shared.p2p;

    if (net.block.shared.failure) {
        notice_of_status(&net.shared.notice, &net.port, net.block.shared.failure);
    } else if (engine.misses >= NETWORK_PATIENCE) {
        engine.misses = 1;
        p2p_engine_show_wait(&engine, &net.port, &net.block.shared.wait, wall_clock());
        if (p2p_engine_is_lost(&engine, &net.port, &net.shared.notice))
            net_block_fail(net);
    }
    if (net.block.shared.failure) {
        p2p_engine_give_up(&engine, &net.port, &net.shared.notice);
        return NEED_NOTHING;
    }

    enum need need = p2p_engine_advance(&engine, &net.port, wall_clock());
    if (engine.misses == 0)
        wait_hide(net);
    engine.misses += need == NEED_TIME ? engine.count : 0;
    return need;
}

/* Takes the block's engine as far as it goes. Returns whether it has more to do. */
PORTABLE bool p2p_visit(NetBlock &net)
{
    const struct operand *operand = &net.shared.p2p.operand;

    for (;;) {
        uint32_t need = block_vote(net.block, thread_index() == 0 ? p2p_progress(net) : 0);
        if (need != NEED_MOVE)
            return need == NEED_TIME;
        operands_move(net.block, operand, 1, operand->flags, ROUTINE_COPY, 1, false,
                      [] { return reduction{}; });
        block_sync();
    }
}
