/*
 * How an executor divides the works of a communicator that spans nodes. They are sorted: first the queues of
 * transfers within the node, then the collectives, then the queues of transfers with other nodes.
 */
#pragma once

#include "kernels/task.h"

struct crossing {
    uint32_t routed, remote; /* where the second and the third part begin */
    uint32_t lanes;          /* the most that a collective has */
    uint32_t couriers;
    uint32_t firsts[MAX_LANES]; /* by courier: the first work of its first queue, plus one */
};

#ifndef __cplusplus
/* Deals the remote queues to at most `couriers`, and chains those of each. */
static inline void crossing_divide(struct work *works, uint32_t count, uint32_t couriers,
                                   struct crossing *crossing)
{
    uint32_t index = 0, queues = 0, *links[MAX_LANES];

    while (index < count && !works[index].is_remote && work_family(&works[index]) != FAMILY_COLLECTIVE)
        index = works[index].queue_end;
    crossing->routed = index;
    for (crossing->lanes = 0; index < count && !works[index].is_remote; index++)
        if (works[index].lanes > crossing->lanes)
            crossing->lanes = works[index].lanes;
    crossing->remote = index;

    for (; index < count; index = works[index].queue_end, queues++) {
        uint32_t courier = queues % couriers;
        *(queues < couriers ? &crossing->firsts[courier] : links[courier]) = index + 1;
        links[courier] = &works[index].remote.next;
        works[index].remote.next = 0;
    }
    crossing->couriers = (uint32_t)least(queues, couriers);
}
#endif
