/* Creates and ends rma_comms and endpoints, and passes events between workers and the control thread. */
#include "daemon/rma/comm.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "daemon/rma/failover.h"
#include "daemon/rma/rma.h"
#include "ipc/status_departure.h"

struct early_stream {
    SLIST_ENTRY(early_stream) entry;
    struct data_socket socket;
};

/* By their communicators' addresses. */
static struct table rma_comms;

struct rma_comm *rma_comm_find(const struct comm *comm)
{
    return table_find(&rma_comms, (uintptr_t)comm);
}

uint8_t gone_of(enum failure_cause cause)
{
    return cause == FAILURE_NONE      ? FAILURE_PEER_LEFT
           : cause == FAILURE_ABORTED ? FAILURE_PEER_ABORTED
                                      : FAILURE_PEER_DIED;
}

static struct account account_for(const struct comm *comm)
{
    const struct local_rank *local_rank;
    COMM_EACH_LOCAL_RANK (comm, local_rank)
        return account_open(local_rank->client->account.uid);
    return (struct account){0};
}

static void node_ranks_index(struct rma_comm *rma)
{
    rma->first_rank = must_alloc(rma->nodes * sizeof *rma->first_rank);
    rma->next_rank = must_alloc(rma->ranks * sizeof *rma->next_rank);
    for (uint32_t i = 0; i < rma->nodes; i++)
        rma->first_rank[i] = rma->ranks;
    for (uint32_t rank = rma->ranks; rank-- > 0;) {
        rma->next_rank[rank] = rma->first_rank[rma->node_of[rank]];
        rma->first_rank[rma->node_of[rank]] = rank;
    }
}

struct rma_comm *rma_comm_get(struct comm *comm)
{
    struct rma_comm *rma = rma_comm_find(comm);
    if (rma)
        return rma;
    struct comm_layout layout = cluster_layout(comm);
    rma = must_alloc(sizeof *rma);
    *rma = (struct rma_comm){.node = layout.node,
                             .nodes = layout.nodes,
                             .account = account_for(comm),
                             .links_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP,
                             .references = 1,
                             .comm = comm,
                             .resumed = comm->resumed,
                             .timeout_ms = layout.timeout_ms,
                             .ranks = layout.ranks,
                             .node_of = must_alloc(layout.ranks * sizeof *rma->node_of),
                             .gone = must_alloc(layout.ranks),
                             .streams = must_alloc(layout.nodes),
                             .links = must_alloc(layout.nodes * sizeof *rma->links)};
    if (layout.node_of)
        memcpy(rma->node_of, layout.node_of, layout.ranks * sizeof *rma->node_of);
    node_ranks_index(rma);
    for (const struct rank_slot *slot = comm->slots; slot < comm->slots + comm->local_size; slot++)
        if (slot->state == FERRY__RANK_REPORT__STATE__GONE)
            rma->gone[slot->rank] = gone_of(slot->departure);
    for (uint32_t rank = 0; layout.gone && rank < rma->ranks; rank++)
        if (layout.gone[rank] && layout.gone[rank] < FAILURE_UNREACHABLE)
            rma->gone[rank] = layout.gone[rank];
    TAILQ_INIT(&rma->queues);
    must(table_add(&rma_comms, (uintptr_t)comm, rma));
    return rma;
}

static void rma_comm_put(struct rma_comm *rma)
{
    if (!__atomic_sub_fetch(&rma->references, 1, __ATOMIC_ACQ_REL))
        free(rma);
}

void rma_lock(struct rma_comm *rma)
{
    workers_lock(rma->workers);
}

void rma_unlock(struct rma_comm *rma)
{
    workers_unlock(rma->workers);
}

/* Calls from workers to the cluster, which run on the control thread. */

struct cluster_call {
    struct rma_comm *rma;
    enum { CALL_DIAL, CALL_WARN, CALL_WARN_RESET, CALL_REROUTE, CALL_FAILOVER, CALL_FAIL } kind;
    uint32_t node, tag, epoch;
    uint64_t failure; /* an error word */
};

static void cluster_call_run(void *argument)
{
    struct cluster_call *call = argument;
    if (call->rma->comm && call->kind == CALL_FAIL)
        cluster_note_link_error(call->rma->comm, call->failure);
    else if (call->rma->comm && call->kind == CALL_WARN)
        silence_warn(call->rma->comm, call->node);
    else if (call->rma->comm && call->kind == CALL_WARN_RESET)
        reconnect_warn(call->rma->comm, call->node, "had its data connection reset", 0);
    else if (call->rma->comm && call->kind == CALL_REROUTE)
        data_route_search(call->rma->comm, call->node);
    else if (call->rma->comm && call->kind == CALL_FAILOVER)
        failover_run(call->rma);
    else if (call->rma->comm)
        data_socket_connect(call->rma->comm, call->node, call->tag, call->epoch);
    rma_comm_put(call->rma);
    free(call);
}

static void cluster_call_defer(struct cluster_call wanted)
{
    struct cluster_call *call = must_alloc(sizeof *call);
    *call = wanted;
    __atomic_fetch_add(&call->rma->references, 1, __ATOMIC_RELAXED);
    control_defer(cluster_call_run, call);
}

void rma_dial(const struct rma_link *link, uint32_t tag)
{
    cluster_call_defer((struct cluster_call){
        .rma = link->rma, .kind = CALL_DIAL, .node = link->node, .tag = tag, .epoch = link->epoch.number});
}

bool rma_can_dial(const struct rma_comm *rma)
{
    const struct rma_endpoint *endpoint;
    TABLE_EACH (&rma->endpoints, endpoint)
        if (endpoint->status || endpoint->delivering || endpoint->holding)
            return true;
    return false;
}

void rma_reroute(struct rma_comm *rma, uint32_t node_index)
{
    cluster_call_defer((struct cluster_call){.rma = rma, .kind = CALL_REROUTE, .node = node_index});
}

void rma_failover_wake(struct rma_comm *rma)
{
    cluster_call_defer((struct cluster_call){.rma = rma, .kind = CALL_FAILOVER});
}

void rma_warn_silent(struct rma_comm *rma, uint32_t node_index)
{
    cluster_call_defer((struct cluster_call){.rma = rma, .kind = CALL_WARN, .node = node_index});
}

void rma_warn_reset(struct rma_comm *rma, uint32_t node_index)
{
    cluster_call_defer((struct cluster_call){.rma = rma, .kind = CALL_WARN_RESET, .node = node_index});
}

/* Sockets. */

static bool node_is_other(const struct rma_comm *rma, uint32_t node_index)
{
    return node_index < rma->nodes && node_index != rma->node;
}

void rma_refused(struct comm *comm, uint32_t node_index, const char *refusal)
{
    struct rma_comm *rma = rma_comm_get(comm);
    if (!rma->transport) {
        rma->refusal = rma->refusal ? rma->refusal : must_copy(refusal, LIMIT_REASON_BYTES);
        return;
    }
    rma_lock(rma);
    link_refuse(link_get(rma, node_index, false), refusal);
    rma_unlock(rma);
}

static const char *stream_charge(struct rma_comm *rma, uint32_t node_index)
{
    const char *refusal = rma->streams[node_index] < LIMIT_LINK_STREAMS
                              ? account_charge(&rma->account, RESOURCE_DESCRIPTORS, 1)
                              : "a link may have at most 19 connections";
    rma->streams[node_index] += !refusal;
    return refusal;
}

static void streams_refund(struct rma_comm *rma, uint32_t node_index)
{
    account_refund(&rma->account, RESOURCE_DESCRIPTORS, rma->streams[node_index]);
    rma->streams[node_index] = 0;
}

/* With the lock. A socket that replaces another keeps its charge. */
static void socket_adopt(struct rma_comm *rma, const struct data_socket *socket)
{
    struct rma_link *link = link_for_socket(rma, socket);
    if (!link)
        return;
    uint32_t tag = socket->tag == TAG_CONTROL_AGAIN && !link->epoch.has_streams ? TAG_CONTROL : socket->tag;
    if (!link->epoch.has_streams)
        streams_refund(rma, link->node);
    link->epoch.has_streams = true;
    const char *refusal = tag < TAG_END ? stream_charge(rma, link->node) : NULL;
    if (refusal)
        link_refuse(link, refusal);
    link_adopt(link, tag, socket->fd);
}

static void early_stream_keep(struct rma_comm *rma, const struct data_socket *socket)
{
    const char *refusal = stream_charge(rma, socket->node);
    if (refusal) {
        rma_refused(rma->comm, socket->node, refusal);
        close(socket->fd);
        return;
    }
    struct early_stream *early = must_alloc(sizeof *early);
    early->socket = *socket;
    SLIST_INSERT_HEAD(&rma->early, early, entry);
}

void rma_connected(struct comm *comm, const struct data_socket *socket)
{
    struct rma_comm *rma = rma_serves(comm) ? rma_comm_get(comm) : NULL;
    bool opens_link = socket->tag < TAG_END || socket->tag == TAG_CONTROL_AGAIN;
    if (!rma || !node_is_other(rma, socket->node) || (!opens_link && !rma->links[socket->node])) {
        close(socket->fd);
    } else if (!rma->transport) {
        early_stream_keep(rma, socket);
    } else {
        rma_lock(rma);
        socket_adopt(rma, socket);
        rma_unlock(rma);
    }
}

/* Hands early sockets to their links, or closes them. Order is free, as a node dials one control socket. */
static void early_streams_clear(struct rma_comm *rma)
{
    for (struct early_stream *early; (early = SLIST_FIRST(&rma->early)); free(early)) {
        SLIST_REMOVE_HEAD(&rma->early, entry);
        if (rma->transport)
            socket_adopt(rma, &early->socket);
        else
            close(early->socket.fd);
    }
}

void rma_unreachable(struct comm *comm, uint32_t node_index, const char *why)
{
    struct rma_comm *rma = rma_comm_find(comm);
    if (!rma || !rma->transport || !node_is_other(rma, node_index))
        return;
    rma_lock(rma);
    struct rma_link *link = link_get(rma, node_index, false);
    link_fail(link, "%s", why);
    link->epoch.next = 0;
    rma_unlock(rma);
}

const char *rma_comm_start(struct rma_comm *rma, enum transport_kind kind, struct nic_ref *nic_ref,
                           unsigned user, struct rma_nic **nic)
{
    static char reason[LIMIT_REASON_BYTES];
    if (rma->refusal)
        return rma->refusal;
    if (rma->transport && rma->kind != kind)
        return "another rank of this node chose another transport";
    if (!(*nic = nic_get(rma, nic_ref, user, reason)))
        return reason;
    rma_lock(rma);
    rma->kind = kind;
    early_streams_clear(rma);
    rma_unlock(rma);
    return NULL;
}

/* Endpoints. */

struct rma_endpoint *endpoint_find(const struct rma_comm *rma, uint32_t rank)
{
    struct rma_endpoint *endpoint = table_find(&rma->endpoints, rank);
    return endpoint && endpoint->status ? endpoint : NULL;
}

struct rma_endpoint *endpoint_open(struct rma_comm *rma, uint32_t rank, struct nic_ref *nic_ref,
                                   struct rma_nic *nic, struct status_page *status, int doorbell)
{
    struct rma_endpoint *endpoint = must_alloc(sizeof *endpoint);
    *endpoint = (struct rma_endpoint){.rma = rma,
                                      .rank = rank,
                                      .nic_ref = nic_ref,
                                      .nic = nic,
                                      .status = status,
                                      .doorbell = {.ready = bounce_on_doorbell, .fd = doorbell}};
    TAILQ_INIT(&endpoint->waiting[0]);
    TAILQ_INIT(&endpoint->waiting[1]);
    must(table_add(&rma->endpoints, rank, endpoint));
    nic_ref->traffic->ranks++;
    worker_watch(nic->net.worker, &endpoint->doorbell, EPOLLIN);
    return endpoint;
}

/* Also tells the cluster, since a rank without its link or queue cannot tell those that wait for it. */
void endpoint_set_error(struct rma_endpoint *endpoint, uint64_t word)
{
    if (!endpoint->status || !word)
        return;
    status_set_error(endpoint->status, word);
    cluster_call_defer((struct cluster_call){.rma = endpoint->rma, .kind = CALL_FAIL, .failure = word});
}

void rma_note_departure(struct comm *comm, uint32_t rank, enum failure_cause cause)
{
    struct rma_comm *rma = rma_serves(comm) ? rma_comm_get(comm) : NULL;
    if (!rma || rank >= rma->ranks)
        return;
    rma_lock(rma);
    if (!rma->gone[rank])
        rma->gone[rank] = gone_of(cause);
    /* It is local if it did not come back to this daemon. Its keys must not go missing before the news. */
    for (uint32_t i = 0; rma->node_of[rank] == rma->node && i < rma->nodes; i++)
        if (rma->links[i])
            link_send_gone(rma->links[i], rank);
    rma_unlock(rma);
}

void rma_comm_detach(struct rma_comm *rma)
{
    if (rma->comm)
        table_remove(&rma_comms, (uintptr_t)rma->comm);
    rma->comm = NULL;
    failover_stop(rma);
}

void rma_comm_end(struct rma_comm *rma)
{
    struct rma_endpoint *endpoint;
    rma_lock(rma);
    if (rma->transport) {
        for (uint32_t i = 0; i < rma->nodes; i++)
            if (rma->links[i])
                link_break(rma->links[i]);
        for (uint32_t i = 0; i < rma->nic_count; i++)
            paths_take_messages(rma->nics[i]);
        failover_end(rma);
        while (!TAILQ_EMPTY(&rma->queues))
            queue_free(TAILQ_FIRST(&rma->queues));
        for (uint32_t i = 0; i < rma->nic_count; i++)
            key_caches_clear(rma->nics[i]);
        for (uint32_t i = 0; i < rma->nodes; i++)
            link_free(rma->links[i]);
        for (struct rma_link *link; (link = SLIST_FIRST(&rma->replaced)); link_free(link))
            SLIST_REMOVE_HEAD(&rma->replaced, epoch.entry);
        for (uint32_t i = 0; i < rma->nic_count; i++)
            nic_free(rma->nics[i]);
    }
    rma_unlock(rma);
    early_streams_clear(rma);
    TABLE_EACH (&rma->endpoints, endpoint) {
        endpoint->nic_ref->traffic->ranks--;
        nic_ref_put(endpoint->nic_ref);
        for (uint32_t i = 0; i <= BACKUP; i++)
            nic_ref_put(endpoint->spares[i].nic_ref);
        free(endpoint->details);
        free(endpoint);
    }
    nic_ref_put(rma->fallback);
    table_free(&rma->endpoints);
    free(rma->node_of);
    free(rma->first_rank);
    free(rma->next_rank);
    free((void *)rma->gone);
    free(rma->streams);
    free(rma->refusal);
    account_close(&rma->account);
    free((void *)rma->links);
    rma_comm_put(rma);
}
