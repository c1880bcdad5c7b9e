/*
 * Gives a rank its buffers back when it aborts, or an operation that had lent them has failed. A transfer
 * cannot be skipped, so a link that touches them is closed, and the ranks at both ends get the rank's error.
 * Where the daemon moves the bytes itself, that can wait until a transfer names them. A NIC asks nobody, so
 * there a link that merely may touch them is closed at once.
 */
#include "daemon/gin/queue.h"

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

static bool link_exposes(const struct link *link, uint32_t rank, bool granted)
{
    const struct memory *memory;
    TABLE_EACH (&link->lent, memory) {
        bool may_be_named = granted || KEY_IS_WINDOW(memory->key);
        if (memory->rank == rank && memory_is_exposed(memory) &&
            (link->transport->bypasses_daemon ? may_be_named : memory->reached))
            return true;
    }
    return queues_expose(link, rank);
}

/* Peers name a registered buffer only while a receive has `granted` it, and a window at any time. */
static void links_close(const struct endpoint *endpoint, bool granted)
{
    const struct mesh *mesh = endpoint->mesh;
    for (uint32_t node_index = 0; node_index < mesh->net.nodes; node_index++) {
        struct link *link = mesh->links[node_index];
        if (link && link->state < LINK_BROKEN && link_exposes(link, endpoint->rank, granted) &&
            fence_bars(link, endpoint, NULL))
            link_break(link);
    }
}

void fence_raise(struct endpoint *endpoint, uint64_t word, const char *details)
{
    endpoint->fence = word;
    if (details && !endpoint->details)
        endpoint->details = must_copy(details, LIMIT_REASON_BYTES);
    links_close(endpoint, true);
}

/* A rank that had a transfer under way on a registered buffer has raised its fence before. */
void fence_abort(struct endpoint *endpoint)
{
    if (!endpoint->fence)
        endpoint->fence = FAILURE_WORD(FAILURE_PEER_ABORTED, endpoint->rank);
    links_close(endpoint, false);
}
