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
