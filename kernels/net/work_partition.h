/*
 * How an executor divides the works of a communicator that spans nodes. They are sorted: first the queues of
 * transfers within the node, then the collectives, then the queues of transfers with other nodes.
 */
#pragma once

#include "kernels/task.h"

struct work_partition {
    uint32_t remote; /* where the third part begins */
    uint32_t p2p_engines;
    uint32_t firsts[MAX_NETWORK_CHANNELS]; /* by engine: the first work of its first queue, plus one */
};

#ifndef __cplusplus
/* Deals the remote queues to at most `p2p_engines`, and chains those of each. */
static inline void work_partition_init(struct work *works, uint32_t count, uint32_t p2p_engines,
                                       struct work_partition *partition)
{
    uint32_t index = 0, queues = 0, *links[MAX_NETWORK_CHANNELS];

    while (index < count && !works[index].is_remote)
        index = works[index].queue_end;
    partition->remote = index;

    for (; index < count; index = works[index].queue_end, queues++) {
        uint32_t engine = queues % p2p_engines;
        *(queues < p2p_engines ? &partition->firsts[engine] : links[engine]) = index + 1;
        links[engine] = &works[index].remote.next;
        works[index].remote.next = 0;
    }
    partition->p2p_engines = (uint32_t)least(queues, p2p_engines);
}
#endif
