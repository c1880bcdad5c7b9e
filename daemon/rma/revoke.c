/*
 * Revokes network access to a rank's buffers when it aborts, or when an operation that uses them fails.
 *
 * A transfer cannot be skipped, so a link that accesses the buffers is closed, and the ranks at both ends get
 * the rank's error. If the daemon moves the data itself, it closes the link only when a transfer names them.
 * An RDMA NIC does not ask the daemon, so there every link that could access them is closed at once.
 */
#include "daemon/rma/queue.h"

bool error_cause_is_valid(const struct rma_comm *rma, uint64_t word)
{
    uint32_t cause = FAILURE_CAUSE(word), rank = FAILURE_RANK(word);
    if (cause == FAILURE_MISMATCH)
        return (rank ^ RANK_OF_JOB) < rma->ranks;
    return cause >= FAILURE_PEER_ABORTED && cause < FAILURE_CAUSES && rank < rma->ranks;
}

bool revoke_fails_link(struct rma_link *link, const struct rma_endpoint *endpoint,
                       const struct rma_memory *memory)
{
    if (!endpoint->revoked || link_is_local(link) || (memory && !memory_is_exposed(memory)))
        return false;
    Ferry__LinkMessage *message = LINK_MESSAGE(ERROR_CAUSE, error_cause, endpoint->revoked);
    message->details = endpoint->details;
    links_lock(link->rma);
    link_send(link, message);
    link_fail(link, "an operation of rank %u has failed", endpoint->rank);
    link->error_cause = link->error_cause ? link->error_cause : endpoint->revoked;
    links_unlock(link->rma);
    return true;
}

static bool link_exposes(const struct rma_link *link, uint32_t rank, bool granted)
{
    const struct rma_memory *memory;
    TABLE_EACH (&link->exports, memory) {
        bool may_be_named = granted || KEY_IS_WINDOW(memory->key);
        if (memory->rank == rank && memory_is_exposed(memory) &&
            (link->transport->info->capabilities & TRANSPORT_CAP_RDMA ? may_be_named : memory->accesses))
            return true;
    }
    return queues_expose(link, rank);
}

/* Peers name a registered buffer only while a receive has `granted` it, and a window at any time. */
static void links_close(const struct rma_endpoint *endpoint, bool granted)
{
    const struct rma_comm *rma = endpoint->rma;
    for (uint32_t node_index = 0; node_index < rma->nodes; node_index++) {
        struct rma_link *link = rma->links[node_index];
        if (link && link->state < LINK_BROKEN && link_exposes(link, endpoint->rank, granted) &&
            revoke_fails_link(link, endpoint, NULL))
            link_break(link);
    }
}

void revoke_buffers(struct rma_endpoint *endpoint, uint64_t word, const char *details)
{
    endpoint->revoked = word;
    if (details && !endpoint->details)
        endpoint->details = must_copy(details, LIMIT_REASON_BYTES);
    links_close(endpoint, true);
}

/* A rank with a transfer under way on a registered buffer has already called revoke_buffers(). */
void revoke_on_abort(struct rma_endpoint *endpoint)
{
    if (!endpoint->revoked)
        endpoint->revoked = FAILURE_WORD(FAILURE_PEER_ABORTED, endpoint->rank);
    links_close(endpoint, false);
}
