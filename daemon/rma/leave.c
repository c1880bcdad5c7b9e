/*
 * Closes a departing rank's endpoint, and the links after the node's last rank.
 *
 * An operation can complete before its last message has landed. So a rank's queues outlive it until they are
 * empty, whether it destroyed its communicator, aborted or exited. Only then are other nodes' ranks told that
 * it is gone. Likewise, the links outlive the last rank until the other ends have received everything. Nobody
 * on this node waits for either.
 *
 * The rank's buffered sends, and with them the links, stay for as long as buffered.c holds them. That does
 * not delay the news that it is gone.
 */
#include "daemon/base/lifetime.h"
#include "daemon/cluster/data_sockets.h"
#include "daemon/rma/queue.h"
#include "daemon/rma/rma.h"

enum {
    CHECK_MS = 2,
    HOLDING_CHECK_MS = 100,
    /* For a process that died within an operation, which must be reported within a second. */
    INTERRUPTED_MS = 500,
};

static void on_check(int fd, short what, void *argument);

static void checks_start(struct rma_comm *rma)
{
    if (!rma->leave_timer) {
        rma->leave_timer = must_event(-1, EV_PERSIST, on_check, rma);
        lifetime_hold_delivery(true);
    }
    event_arm(rma->leave_timer, rma->holding && !rma->delivering ? HOLDING_CHECK_MS : CHECK_MS);
}

static void checks_stop(struct rma_comm *rma)
{
    if (!rma->leave_timer)
        return;
    event_free(rma->leave_timer);
    rma->leave_timer = NULL;
    lifetime_hold_delivery(false);
}

static void keys_drop(struct rma_endpoint *endpoint, uint32_t first)
{
    struct rma_memory *memory;
    TABLE_EACH (&endpoint->keys, memory)
        if (memory->key >= first && memory->key != KEY_BUFFERED)
            memory_put(table_remove(&endpoint->keys, memory->key));
    if (!endpoint->keys.count)
        table_free(&endpoint->keys);
}

/* Returns whether any queue is still draining. A live process gets its own memory back at once. */
static bool endpoint_close(struct rma_endpoint *endpoint, struct client *client, bool alive)
{
    struct account *account = &client->account;
    struct rma_queue *queue;
    struct rma_memory *memory;
    TAILQ_FOREACH (queue, &endpoint->rma->queues, entry) {
        if (queue->endpoint == endpoint && queue->page) {
            account_refund(account, RESOURCE_QUEUES, 1);
            queue_orphan(queue, alive);
        }
    }
    bool delivers = queues_are_open(endpoint);
    TABLE_EACH (&endpoint->keys, memory)
        key_refund(account, memory);
    if (alive || !delivers)
        keys_drop(endpoint, delivers ? KEY_FIRST_FREE : 0);
    bounce_clear_endpoint(endpoint);
    worker_watch(endpoint->nic->net.worker, &endpoint->doorbell, 0);
    blocking_queue_close_socket(client->blocking_queue, endpoint->doorbell.fd);
    account_refund(account, RESOURCE_DESCRIPTORS, 1);
    endpoint->status = NULL;
    return delivers;
}

void rma_leave(struct rma_comm *rma, struct local_rank *local_rank, enum failure_cause cause)
{
    uint32_t rank = global_rank(local_rank);
    if (rma->gone[rank])
        return;
    struct rma_endpoint *endpoint = endpoint_find(rma, rank);
    rma->gone[rank] = gone_of(cause);
    for (uint32_t i = 0; i < rma->nodes; i++)
        if (rma->links[i])
            link_send_gone(rma->links[i], rank);
    if (endpoint && cause == FAILURE_ABORTED)
        revoke_on_abort(endpoint);
    if (!endpoint)
        return;
    endpoint->holding = table_find(&endpoint->keys, KEY_BUFFERED);
    rma->holding += endpoint->holding;
    if (!endpoint_close(endpoint, local_rank->client, cause != FAILURE_DIED)) {
        if (endpoint->holding && !buffered_try_release(endpoint))
            checks_start(rma);
        return;
    }
    endpoint->delivering = true;
    if (cause == FAILURE_DIED && __atomic_load_n(&local_rank->status->completed, __ATOMIC_RELAXED) <
                                     __atomic_load_n(&local_rank->status->enqueued, __ATOMIC_RELAXED))
        endpoint->deliver_until = monotonic_ms() + INTERRUPTED_MS;
    rma->delivering++;
    checks_start(rma);
}

bool rma_is_delivering(const struct comm *comm, uint32_t rank)
{
    const struct rma_comm *rma = rma_comm_find(comm);
    const struct rma_endpoint *endpoint = rma ? table_find(&rma->endpoints, rank) : NULL;
    return endpoint && endpoint->delivering;
}

bool rma_serves(const struct comm *comm)
{
    const struct rma_comm *rma = rma_comm_find(comm);
    return comm->present || (rma && (rma->delivering || rma->holding));
}

static bool delivery_try_end(struct rma_endpoint *endpoint)
{
    struct rma_comm *rma = endpoint->rma;
    struct rma_queue *queue;
    bool late = endpoint->deliver_until && monotonic_ms() >= endpoint->deliver_until;
    rma_lock(rma);
    TAILQ_FOREACH (queue, &rma->queues, entry)
        if (late && queue->endpoint == endpoint)
            queue_close(queue);
    endpoint->delivering = queues_are_open(endpoint);
    if (!endpoint->delivering) {
        keys_drop(endpoint, 0);
        rma->delivering--;
    }
    rma_unlock(rma);
    return !endpoint->delivering;
}

/* For an rma_comm with no rank and nothing to deliver. Ends it now, or at a later check. */
static void rma_comm_try_end(struct rma_comm *rma)
{
    bool flushed = true;
    struct comm *comm = rma->comm;
    if (rma->holding) {
        checks_start(rma);
        return;
    }
    rma_comm_detach(rma);
    if (comm)
        cluster_note_idle(comm);
    rma_lock(rma);
    for (uint32_t i = 0; flushed && i < rma->nodes; i++)
        flushed = !rma->links[i] || link_is_flushed(rma->links[i]);
    rma_unlock(rma);
    if (!flushed && stopwatch_read(&rma->flushing) < rma->timeout_ms) {
        checks_start(rma);
        return;
    }
    checks_stop(rma);
    rma_comm_end(rma);
}

static void on_check(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct rma_comm *rma = argument;
    struct comm *comm = rma->comm;
    struct rma_endpoint *endpoint;
    TABLE_EACH (&rma->endpoints, endpoint) {
        if (endpoint->delivering && delivery_try_end(endpoint))
            cluster_note_delivered(comm, endpoint->rank);
        if (endpoint->holding && !endpoint->delivering) {
            rma_lock(rma);
            buffered_try_release(endpoint);
            rma_unlock(rma);
        }
    }
    if (!comm || !rma_serves(comm))
        rma_comm_try_end(rma);
    else if (rma->delivering || rma->holding)
        checks_start(rma);
    else
        checks_stop(rma);
}

void rma_forget(struct local_rank *local_rank, enum failure_cause cause)
{
    struct comm *comm = local_rank->comm;
    struct rma_comm *rma = rma_comm_find(comm);
    if (!rma)
        return;
    rma_lock(rma);
    rma_leave(rma, local_rank, cause);
    rma_unlock(rma);
    if (comm->present == 1 && !rma->delivering)
        rma_comm_try_end(rma);
}
