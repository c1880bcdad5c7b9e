/*
 * What happens when a rank leaves, and when the node's last has.
 *
 * An operation can end before its last message has landed. So a rank's queues outlive it until they are
 * empty, whether it destroyed its communicator, aborted or exited, and only then do other nodes' ranks hear
 * that it is gone. Likewise the links outlive the last rank until the other ends have all that was written to
 * them. Nobody on this node waits for either.
 */
#include "daemon/gin/engine.h"
#include "daemon/gin/queue.h"
#include "daemon/listener.h"
#include "daemon/peers/streams.h"

enum {
    CHECK_MS = 2,
    /* For a process that died within an operation, which must be reported within a second. */
    INTERRUPTED_MS = 500,
};

static void on_check(int fd, short what, void *argument);

static void checks_start(struct mesh *mesh)
{
    if (mesh->leave_timer)
        return;
    mesh->leave_timer = must_event(-1, EV_PERSIST, on_check, mesh);
    event_arm(mesh->leave_timer, CHECK_MS);
    listener_hold(true);
}

static void checks_stop(struct mesh *mesh)
{
    if (!mesh->leave_timer)
        return;
    event_free(mesh->leave_timer);
    mesh->leave_timer = NULL;
    listener_hold(false);
}

static void keys_drop(struct endpoint *endpoint, uint32_t first)
{
    struct memory *memory;
    TABLE_EACH (&endpoint->keys, memory)
        if (memory->key >= first)
            memory_put(table_remove(&endpoint->keys, memory->key));
    if (!endpoint->keys.count)
        table_free(&endpoint->keys);
}

/* Returns whether any of its queues goes on. A process that lives has its own memory back. */
static bool endpoint_close(struct endpoint *endpoint, struct client *client, bool lives)
{
    struct account *account = &client->account;
    struct queue *queue;
    struct memory *memory;
    TAILQ_FOREACH (queue, &endpoint->mesh->queues, entry) {
        if (queue->endpoint == endpoint && queue->page) {
            account_refund(account, RESOURCE_QUEUES, 1);
            queue_orphan(queue, lives);
        }
    }
    bool delivers = queues_are_open(endpoint);
    TABLE_EACH (&endpoint->keys, memory)
        key_refund(account, memory);
    if (lives || !delivers)
        keys_drop(endpoint, delivers ? KEY_FIRST_FREE : 0);
    errands_clear_endpoint(endpoint);
    worker_watch(endpoint->mesh->net.worker, &endpoint->line, 0);
    aside_hang_up(client->aside, endpoint->line.fd);
    account_refund(account, RESOURCE_DESCRIPTORS, 1);
    endpoint->status = NULL;
    return delivers;
}

static bool rank_was_busy(const struct status_page *status)
{
    return __atomic_load_n(&status->completed, __ATOMIC_RELAXED) <
           __atomic_load_n(&status->enqueued, __ATOMIC_RELAXED);
}

void mesh_leave(struct mesh *mesh, struct member *member, enum failure_cause cause)
{
    uint32_t rank = peers_rank(member);
    if (mesh->gone[rank])
        return;
    struct endpoint *endpoint = endpoint_find(mesh, rank);
    mesh->gone[rank] = gone_of(cause);
    for (uint32_t i = 0; i < mesh->net.nodes; i++)
        if (mesh->links[i])
            link_tell_gone(mesh->links[i], rank);
    if (endpoint && cause == FAILURE_ABORTED)
        fence_abort(endpoint);
    if (!endpoint || !endpoint_close(endpoint, member->client, cause != FAILURE_DIED))
        return;
    endpoint->delivering = true;
    if (cause == FAILURE_DIED && rank_was_busy(member->status))
        endpoint->deliver_until = monotonic_ms() + INTERRUPTED_MS;
    mesh->delivering++;
    checks_start(mesh);
}

bool engine_is_delivering(const struct comm *comm, uint32_t rank)
{
    const struct mesh *mesh = mesh_find(comm);
    const struct endpoint *endpoint = mesh ? table_find(&mesh->endpoints, rank) : NULL;
    return endpoint && endpoint->delivering;
}

bool engine_serves(const struct comm *comm)
{
    const struct mesh *mesh = mesh_find(comm);
    return comm->present || (mesh && mesh->delivering);
}

static bool delivery_try_end(struct endpoint *endpoint)
{
    struct mesh *mesh = endpoint->mesh;
    struct queue *queue;
    bool late = endpoint->deliver_until && monotonic_ms() >= endpoint->deliver_until;
    mesh_lock(mesh);
    TAILQ_FOREACH (queue, &mesh->queues, entry)
        if (late && queue->endpoint == endpoint)
            queue_close(queue);
    endpoint->delivering = queues_are_open(endpoint);
    if (!endpoint->delivering) {
        keys_drop(endpoint, 0);
        mesh->delivering--;
    }
    mesh_unlock(mesh);
    return !endpoint->delivering;
}

/* For a mesh that has no rank, and nothing to deliver. It ends now, or at a later check. */
static void mesh_try_end(struct mesh *mesh)
{
    bool flushed = true;
    mesh_detach(mesh);
    mesh_lock(mesh);
    for (uint32_t i = 0; flushed && i < mesh->net.nodes; i++)
        flushed = !mesh->links[i] || link_is_flushed(mesh->links[i]);
    mesh_unlock(mesh);
    if (!flushed && stopwatch_read(&mesh->flushing) < mesh->timeout_ms) {
        checks_start(mesh);
        return;
    }
    checks_stop(mesh);
    mesh_end(mesh);
}

static void on_check(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct mesh *mesh = argument;
    struct comm *comm = mesh->comm;
    struct endpoint *endpoint;
    TABLE_EACH (&mesh->endpoints, endpoint)
        if (endpoint->delivering && delivery_try_end(endpoint))
            peers_note_delivered(comm, endpoint->rank);
    if (!comm || !engine_serves(comm))
        mesh_try_end(mesh);
    else if (!mesh->delivering)
        checks_stop(mesh);
}

void engine_forget(struct member *member, enum failure_cause cause)
{
    struct comm *comm = member->comm;
    struct mesh *mesh = mesh_find(comm);
    if (!mesh)
        return;
    mesh_lock(mesh);
    mesh_leave(mesh, member, cause);
    mesh_unlock(mesh);
    if (comm->present == 1 && !mesh->delivering)
        mesh_try_end(mesh);
}
