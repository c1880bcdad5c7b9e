/*
 * What a block keeps for its work across nodes. Its first thread advances a lane and a p2p engine, and posts
 * to the daemon. All threads join in for their moves and barriers.
 */
#pragma once

#include "kernels/gpu/network.h"
#include "kernels/gpu/run_task.cuh"
#include "kernels/net/lane.h"
#include "kernels/net/p2p.h"

/* Looks at a signal, which is in host memory, between inspections. */
constexpr uint32_t NETWORK_PATIENCE = 256;

struct NetworkShared {
    struct lane lane;
    struct p2p_engine p2p;
    struct notice notice;
};

/* Each thread has its own, with the same values. */
struct NetBlock {
    Block &block;
    NetworkShared &shared;
    const struct port &port;
    uint32_t work; /* the lane's */
    bool running;
};

/* These two are for the first thread. */

PORTABLE void wait_hide(NetBlock &net)
{
    vigil_end(&net.block.shared.vigil, net.port.status);
}

PORTABLE void net_block_fail(NetBlock &net)
{
    notice_record(&net.shared.notice, &net.port);
    net.block.shared.failure = net.shared.notice.failure;
}
