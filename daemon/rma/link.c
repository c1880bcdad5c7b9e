/* Opens and closes links, and serves their messages. */
#include <event2/buffer.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>
#include <unistd.h>

#include "daemon/base/thread.h"
#include "daemon/rma/failover.h"
#include "ipc/log.h"
#include "ipc/status_detail.h"

/* A node's sockets can close before the message that its ranks have left arrives. */
enum { GRACE_MS = 300 };

void link_schedule(struct rma_link *link)
{
    struct rma_comm *rma = link->rma;
    links_lock(rma);
    if (!link->is_pending) {
        LIST_INSERT_HEAD(&rma->pending, link, pending);
        rma->pending_count++;
    }
    link->is_pending = true;
    nic_notify(rma->nics[0], NEWS_ANY);
    links_unlock(rma);
}

void link_fail(struct rma_link *link, const char *format, ...)
{
    links_lock(link->rma);
    if (link->state == LINK_OPEN) {
        va_list arguments;
        va_start(arguments, format);
        must(vasprintf(&link->why, format, arguments) >= 0);
        va_end(arguments);
        link->state = LINK_FAILING;
        link_schedule(link);
        nics_notify(link->rma, NEWS_FAILURE);
    }
    links_unlock(link->rma);
}

static void ranks_set_detail(const struct rma_comm *rma, const char *remark)
{
    struct rma_endpoint *endpoint;
    TABLE_EACH (&rma->endpoints, endpoint)
        if (endpoint->status)
            status_detail_write(endpoint->status, remark);
}

void link_refuse(struct rma_link *link, const char *refusal)
{
    links_lock(link->rma);
    ranks_set_detail(link->rma, refusal);
    link_fail(link, "%s", refusal);
    links_unlock(link->rma);
}

void link_send_gone(struct rma_link *link, uint32_t rank)
{
    Ferry__RankGone gone = FERRY__RANK_GONE__INIT;
    gone.rank = rank;
    gone.cause = link->rma->gone[rank];
    link_send(link, LINK_MESSAGE(GONE, gone, &gone));
}

/* Receiving. */

static const char *gone_receive(struct rma_link *link, const Ferry__RankGone *gone)
{
    struct rma_comm *rma = link->rma;
    if (gone->rank >= rma->ranks || rma->node_of[gone->rank] != link->node)
        return "a departure of a rank of another node";
    bool known = gone->cause == FAILURE_PEER_LEFT || gone->cause == FAILURE_PEER_ABORTED;
    if (!rma->gone[gone->rank])
        rma->gone[gone->rank] = known ? (uint8_t)gone->cause : FAILURE_PEER_DIED;
    imports_forget_rank(link, gone->rank);
    nics_notify(rma, NEWS_ANY);
    return NULL;
}

static const char *error_cause_receive(struct rma_link *link, uint64_t word, const char *details)
{
    if (!error_cause_is_valid(link->rma, word))
        return "a bad error word";
    if (details && FAILURE_CAUSE(word) == FAILURE_MISMATCH)
        ranks_set_detail(link->rma, details);
    link->error_cause = link->error_cause ? link->error_cause : word;
    link_fail(link, "an operation of one of its ranks has failed");
    return NULL;
}

/* Unknown messages are ignored. An empty one is a probe: the other end waits, perhaps for a stalled socket.
 */
const char *link_serve(struct rma_link *link, const Ferry__LinkMessage *message)
{
    switch (message->body_case) {
    case FERRY__LINK_MESSAGE__BODY_KEY_LOOKUP:
        return exports_on_lookup(link, message->key_lookup);
    case FERRY__LINK_MESSAGE__BODY_KEY_EXPORT:
        return imports_on_export(link, message->key_export);
    case FERRY__LINK_MESSAGE__BODY_KEY_INVALIDATE:
        imports_on_invalidate(link, message->key_invalidate);
        return NULL;
    case FERRY__LINK_MESSAGE__BODY_RELEASED:
        exports_on_released(link, message->released);
        return NULL;
    case FERRY__LINK_MESSAGE__BODY_GONE:
        return gone_receive(link, message->gone);
    case FERRY__LINK_MESSAGE__BODY_ERROR_CAUSE:
        return error_cause_receive(link, message->error_cause, message->details);
    case FERRY__LINK_MESSAGE__BODY_BOUNCE_REQUEST:
        return bounce_on_request(link, message->bounce_request);
    case FERRY__LINK_MESSAGE__BODY_BOUNCE_RESULT:
        return bounce_on_result(link, message->bounce_result);
    case FERRY__LINK_MESSAGE__BODY_TRANSPORT:
        return paths_on_message(link, message);
    case FERRY__LINK_MESSAGE__BODY_MARK_QUERY:
        return replay_on_query(link, message->mark_query);
    case FERRY__LINK_MESSAGE__BODY_MARK_REPLY:
        replay_on_reply(link, message->mark_reply);
        return NULL;
    case FERRY__LINK_MESSAGE__BODY_PING:
        link_send(link, LINK_MESSAGE(PONG, pong, message->ping));
        return NULL;
    case FERRY__LINK_MESSAGE__BODY_PONG:
        link->pong = message->pong;
        return NULL;
    case FERRY__LINK_MESSAGE__BODY_REROUTE:
        return detour_on_message(link, message->reroute);
    case FERRY__LINK_MESSAGE__BODY_DRAINED:
        link->drain.received = true;
        return NULL;
    case FERRY__LINK_MESSAGE__BODY_ADDS:
        adds_on_message(link, message->adds);
        return NULL;
    case FERRY__LINK_MESSAGE__BODY__NOT_SET:
        link_check_sockets(link, link->rma->worker);
        return NULL;
    default:
        return NULL;
    }
}

/* Opening. */

struct rma_link *link_new(struct rma_comm *rma, uint32_t node_index, uint32_t epoch, bool dial)
{
    struct rma_link *link = must_alloc(sizeof *link);
    *link = (struct rma_link){
        .rma = rma, .node = node_index, .epoch = {.number = epoch, .opened_ms = monotonic_ms()}};
    must((link->control.output = evbuffer_new()));
    link->transport = rma->transport;
    if (link_is_local(link) && !(rma->transport->info->capabilities & TRANSPORT_CAP_NIC_ATOMICS))
        link->transport = transports[transport_choose(false, 0)];
    detours_copy(link);
    adds_announce(link);
    if (dial && !link_is_local(link))
        rma_dial(link, TAG_CONTROL);
    for (uint32_t rank = rma->first_rank[rma->node]; rank < rma->ranks; rank = rma->next_rank[rank])
        if (rma->gone[rank])
            link_send_gone(link, rank);
    if (!transport_has_paths(rma->transport))
        path_get(rma->nics[0], link, 0);
    return link;
}

struct rma_link *link_open_first(struct rma_comm *rma, uint32_t node_index, bool dial)
{
    links_lock(rma);
    if (!rma->links[node_index])
        rma->links[node_index] = link_new(rma, node_index, 0, dial);
    links_unlock(rma);
    return rma->links[node_index];
}

void link_adopt(struct rma_link *link, uint32_t tag, int socket)
{
    bool is_control = tag_is_control(tag);
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    if (link->state != LINK_OPEN)
        close(socket);
    else if (is_control)
        control_adopt(link, socket, tag == TAG_CONTROL_AGAIN);
    else
        paths_adopt(link, tag, socket);
}

/* Closing. */

/* Closing a socket with unread input resets it, which drops its unsent data. */
bool link_is_flushed(struct rma_link *link)
{
    if (link->state != LINK_OPEN || !link->control.writer)
        return true;
    struct rma_path *path;
    SLIST_FOREACH (path, &link->paths, entry)
        if (path->kind < PATH_PROBE && path->transport->acks_are_sent &&
            !path->transport->acks_are_sent(&path->net))
            return false;
    return control_is_flushed(link);
}

/* Goes as far as it can with the lock of one worker, or with NULL of all. */
static void link_close(struct rma_link *link, const struct worker *worker)
{
    if (link->state < LINK_CLOSING) {
        link->state = LINK_CLOSING;
        control_flush(link);
        control_close(link);
    }
    if (link->state != LINK_CLOSING || !paths_close(link, worker))
        return;
    link->state = LINK_BROKEN;
    link->broken_at = worker_now(link->rma->worker);
    bounce_clear_link(link);
    link_clear_keys(link);
    link_schedule(link);
}

void link_break(struct rma_link *link)
{
    link_close(link, NULL);
}

void link_free(struct rma_link *link)
{
    if (!link)
        return;
    for (struct rma_path *path; (path = SLIST_FIRST(&link->paths));) {
        SLIST_REMOVE_HEAD(&link->paths, entry);
        path_free(path);
    }
    free(link->detours);
    evbuffer_free(link->control.output);
    free(link->why);
    free(link);
}

/* Determines the cause of the failure. If the other node still has ranks, fails all local ranks with it. */
static void link_report(struct rma_link *link)
{
    struct rma_comm *rma = link->rma;
    uint32_t survivor = rma->ranks;
    for (uint32_t rank = rma->first_rank[link->node]; rank < rma->ranks; rank = rma->next_rank[rank]) {
        if (!rma->gone[rank])
            survivor = MIN(survivor, rank);
        else if (rma->gone[rank] == FAILURE_PEER_ABORTED && !link->error_cause)
            link->error_cause = FAILURE_WORD(FAILURE_PEER_ABORTED, rank);
    }
    /* Wait briefly for a cause. For a mismatch, ranks that detect it themselves give a better message. */
    if (survivor < rma->ranks &&
        (!link->error_cause || FAILURE_CAUSE(link->error_cause) == FAILURE_MISMATCH) &&
        worker_now(rma->worker) - link->broken_at < GRACE_MS * NS_PER_MS)
        return;
    if (survivor < rma->ranks && !link->error_cause) {
        link->error_cause = FAILURE_WORD(FAILURE_UNREACHABLE, survivor);
        log_warn("the link to the node of rank %u failed: %s", survivor, link->why);
    }
    link->state = LINK_REPORTED;
    struct rma_endpoint *endpoint;
    TABLE_EACH (&rma->endpoints, endpoint)
        if (survivor < rma->ranks)
            endpoint_set_error(endpoint, link->error_cause);
    nics_notify(rma, NEWS_ANY);
}

static enum poll_result link_poll(struct rma_link *link)
{
    enum poll_result result = link->state >= LINK_CLOSING ? POLLER_WAITING : POLLER_BUSY;
    if (link->state == LINK_OPEN)
        control_flush(link);
    if (link->state != LINK_OPEN)
        link_close(link, link->rma->worker);
    if (link->state == LINK_BROKEN && !link_try_replace(link, true))
        link_report(link);
    if (link->state == LINK_OPEN || link->state >= LINK_REPORTED) {
        LIST_REMOVE(link, pending);
        link->rma->pending_count--;
        link->is_pending = false;
        result = POLLER_BUSY;
    }
    return result;
}

enum poll_result links_poll(struct rma_comm *rma)
{
    enum poll_result result = POLLER_IDLE;
    links_lock(rma);
    for (struct rma_link *link = LIST_FIRST(&rma->pending), *next; link; link = next) {
        next = LIST_NEXT(link, pending);
        enum poll_result own = link_poll(link);
        result = MAX(result, own);
    }
    links_unlock(rma);
    return result;
}
