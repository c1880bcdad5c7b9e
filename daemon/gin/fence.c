/*
 * Gives a rank its buffers back when an operation that had lent them has failed. A NIC cannot be told to skip
 * a transfer, so a link that may touch them is closed, and the ranks at both ends get the rank's error.
 */
#include "daemon/gin/queue.h"

bool link_exposes(const struct link *link, uint32_t rank)
{
    return !link_is_local(link) && (loans_expose(link, rank) || queues_expose(link, rank));
}

bool blame_is_sound(const struct mesh *mesh, uint64_t word)
{
    uint32_t cause = FAILURE_CAUSE(word), rank = FAILURE_RANK(word);
    if (cause == FAILURE_MISMATCH)
        return (rank ^ RANK_OF_JOB) < mesh->ranks;
    return cause >= FAILURE_PEER_ABORTED && cause <= FAILURE_UNSERVED && rank < mesh->ranks;
}

bool fence_bars(struct link *link, const struct endpoint *endpoint, const struct memory *memory)
{
    if (!endpoint->fence || link_is_local(link) || (memory && !memory_is_exposed(memory)))
        return false;
    Ferry__LinkMessage *blame = LINK_MESSAGE(BLAME, blame, endpoint->fence);
    blame->details = endpoint->details;
    link_send(link, blame);
    link_fail(&link->net, "an operation of rank %u has failed", endpoint->rank);
    link->blame = link->blame ? link->blame : endpoint->fence;
    return true;
}

void fence_raise(struct endpoint *endpoint, uint64_t word, const char *details)
{
    struct mesh *mesh = endpoint->mesh;
    endpoint->fence = word;
    if (details && !endpoint->details)
        endpoint->details = must_copy(details, LIMIT_REASON_BYTES);
    for (uint32_t node_index = 0; node_index < mesh->net.nodes; node_index++) {
        struct link *link = mesh->links[node_index];
        if (link && link->state < LINK_BROKEN && link_exposes(link, endpoint->rank) &&
            fence_bars(link, endpoint, NULL))
            link_break(link);
    }
}
