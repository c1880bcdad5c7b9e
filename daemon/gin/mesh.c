/* The lives of meshes and endpoints, and what passes between them and the control thread. */
#include "daemon/gin/mesh.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/param.h>
#include <unistd.h>

#include "daemon/gin/engine.h"
#include "daemon/gin/queue.h"
#include "daemon/peers/silence.h"
#include "daemon/peers/streams.h"

struct early_stream {
    SLIST_ENTRY(early_stream) link;
    uint32_t node, tag;
    int socket;
};

/* By their communicators' addresses. */
static struct table meshes;

struct mesh *mesh_find(const struct comm *comm)
{
    return table_find(&meshes, (uintptr_t)comm);
}

uint8_t gone_of(enum failure_cause cause)
{
    return cause == FAILURE_NONE      ? FAILURE_PEER_LEFT
           : cause == FAILURE_ABORTED ? FAILURE_PEER_ABORTED
                                      : FAILURE_PEER_DIED;
}

static struct account account_for(const struct comm *comm)
{
    const struct member *member;
    COMM_EACH_MEMBER (comm, member)
        return account_open(member->client->account.uid);
    return (struct account){0};
}

struct mesh *mesh_get(struct comm *comm)
{
    struct mesh *mesh = mesh_find(comm);
    if (mesh)
        return mesh;
    struct layout layout = peers_layout(comm);
    mesh = must_alloc(sizeof *mesh);
    *mesh = (struct mesh){.net = {.node = layout.node, .nodes = layout.nodes, .account = account_for(comm)},
                          .references = 1,
                          .comm = comm,
                          .resumed = comm->resumed,
                          .timeout_ms = layout.timeout_ms,
                          .ranks = layout.ranks,
                          .node_of = must_alloc(layout.ranks * sizeof *mesh->node_of),
                          .gone = must_alloc(layout.ranks),
                          .streams = must_alloc(layout.nodes),
                          .links = must_alloc(layout.nodes * sizeof(struct link *))};
    if (layout.node_of)
        memcpy(mesh->node_of, layout.node_of, layout.ranks * sizeof *mesh->node_of);
    for (const struct seat *seat = comm->seats; seat < comm->seats + comm->size; seat++)
        if (seat->state == FERRY__RANK_REPORT__STATE__GONE)
            mesh->gone[seat->rank] = gone_of(seat->departure);
    TAILQ_INIT(&mesh->queues);
    must(table_add(&meshes, (uintptr_t)comm, mesh));
    return mesh;
}

static void mesh_put(struct mesh *mesh)
{
    if (!__atomic_sub_fetch(&mesh->references, 1, __ATOMIC_ACQ_REL))
        free(mesh);
}

void mesh_lock(struct mesh *mesh)
{
    if (mesh->net.worker)
        worker_lock(mesh->net.worker);
}

void mesh_unlock(struct mesh *mesh)
{
    if (mesh->net.worker)
        worker_unlock(mesh->net.worker);
}

/* The worker's turns. What the queues post or say is sent in the same turn. */

static enum pace mesh_turn(struct duty *duty)
{
    struct mesh *mesh = CONTAINER_OF(duty, struct mesh, duty);
    enum pace queues = queues_turn(mesh);
    bool moved = mesh->transport->progress(&mesh->net);
    silence_check(mesh);
    enum pace links = links_turn(mesh);
    return moved ? PACE_BUSY : MAX(queues, links);
}

static enum pace mesh_doze(struct duty *duty, bool dozing)
{
    struct mesh *mesh = CONTAINER_OF(duty, struct mesh, duty);
    enum pace pace = queues_doze(mesh, dozing);
    if (dozing && mesh->transport->doze && !mesh->transport->doze(&mesh->net))
        return PACE_BUSY;
    return LIST_EMPTY(&mesh->due) ? pace : MAX(pace, PACE_WAITING);
}

/* Streams. */

struct peers_call {
    struct mesh *mesh;
    enum { PEERS_DIAL, PEERS_WARN, PEERS_FAIL } kind;
    uint32_t node, tag;
    uint64_t failure; /* an error word */
};

static void peers_call_run(void *argument)
{
    struct peers_call *call = argument;
    if (call->mesh->comm && call->kind == PEERS_FAIL)
        peers_note_breach(call->mesh->comm, call->failure);
    else if (call->mesh->comm && call->kind == PEERS_WARN)
        silence_warn(call->mesh->comm, call->node);
    else if (call->mesh->comm)
        peers_dial(call->mesh->comm, call->node, call->tag);
    mesh_put(call->mesh);
    free(call);
}

static void peers_defer(struct peers_call asked)
{
    struct peers_call *call = must_alloc(sizeof *call);
    *call = asked;
    __atomic_fetch_add(&call->mesh->references, 1, __ATOMIC_RELAXED);
    control_defer(peers_call_run, call);
}

void mesh_dial(struct mesh *mesh, uint32_t node_index, uint32_t tag)
{
    peers_defer((struct peers_call){mesh, PEERS_DIAL, node_index, tag, 0});
}

void mesh_warn(struct mesh *mesh, uint32_t node_index)
{
    peers_defer((struct peers_call){.mesh = mesh, .kind = PEERS_WARN, .node = node_index});
}

static bool node_is_other(const struct mesh *mesh, uint32_t node_index)
{
    return node_index < mesh->net.nodes && node_index != mesh->net.node;
}

void engine_refused(struct comm *comm, uint32_t node_index, const char *refusal)
{
    struct mesh *mesh = mesh_get(comm);
    if (!mesh->transport) {
        mesh->refusal = mesh->refusal ? mesh->refusal : must_copy(refusal, LIMIT_REASON_BYTES);
        return;
    }
    mesh_lock(mesh);
    link_refuse(&link_get(mesh, node_index, false)->net, refusal);
    mesh_unlock(mesh);
}

static bool stream_charge(struct mesh *mesh, uint32_t node_index)
{
    const char *refusal = mesh->streams[node_index] < LIMIT_LINK_STREAMS
                              ? account_charge(&mesh->net.account, RESOURCE_DESCRIPTORS, 1)
                              : "a link may have at most 19 connections";
    if (refusal)
        engine_refused(mesh->comm, node_index, refusal);
    mesh->streams[node_index] += !refusal;
    return !refusal;
}

void engine_connected(struct comm *comm, uint32_t node_index, uint32_t tag, int socket)
{
    struct mesh *mesh = engine_serves(comm) ? mesh_get(comm) : NULL;
    if (!mesh || !node_is_other(mesh, node_index) || tag >= TAG_END || !stream_charge(mesh, node_index)) {
        close(socket);
    } else if (!mesh->transport) {
        struct early_stream *early = must_alloc(sizeof *early);
        *early = (struct early_stream){.node = node_index, .tag = tag, .socket = socket};
        SLIST_INSERT_HEAD(&mesh->early, early, link);
    } else {
        mesh_lock(mesh);
        link_adopt(link_get(mesh, node_index, false), tag, socket);
        mesh_unlock(mesh);
    }
}

/* Hands them to their links, or closes them. A node dials at most one wire, so their order does not matter.
 */
static void early_streams_clear(struct mesh *mesh)
{
    for (struct early_stream *early; (early = SLIST_FIRST(&mesh->early)); free(early)) {
        SLIST_REMOVE_HEAD(&mesh->early, link);
        if (mesh->transport)
            link_adopt(link_get(mesh, early->node, false), early->tag, early->socket);
        else
            close(early->socket);
    }
}

void engine_unreachable(struct comm *comm, uint32_t node_index, const char *why)
{
    struct mesh *mesh = mesh_find(comm);
    if (!mesh || !mesh->transport || !node_is_other(mesh, node_index))
        return;
    mesh_lock(mesh);
    link_fail(&link_get(mesh, node_index, false)->net, "%s", why);
    mesh_unlock(mesh);
}

const char *mesh_start(struct mesh *mesh, enum transport_kind kind, struct berth *berth, unsigned user)
{
    static char fault[LIMIT_REASON_BYTES];
    if (mesh->refusal)
        return mesh->refusal;
    if (mesh->transport)
        return mesh->kind == kind ? NULL : "another rank of this node chose another transport";
    struct worker *worker = mesh->net.worker = worker_choose();
    if (!worker) {
        snprintf(fault, sizeof fault, "the daemon cannot start a progress thread: %m");
        return fault;
    }
    worker_lock(worker);
    if (!transports[kind]->mesh_open || transports[kind]->mesh_open(&mesh->net, berth->port, fault)) {
        mesh->kind = kind;
        mesh->transport = transports[kind];
        mesh->duty = (struct duty){.user = user, .turn = mesh_turn, .doze = mesh_doze};
        worker_add(worker, &mesh->duty);
        early_streams_clear(mesh);
    }
    worker_unlock(worker);
    return mesh->transport ? NULL : fault;
}

/* Endpoints. */

struct endpoint *endpoint_find(const struct mesh *mesh, uint32_t rank)
{
    struct endpoint *endpoint = table_find(&mesh->endpoints, rank);
    return endpoint && endpoint->status ? endpoint : NULL;
}

struct port *mesh_port(struct net_mesh *net, uint32_t rank)
{
    const struct endpoint *endpoint = table_find(&mesh_of(net)->endpoints, rank);
    return endpoint ? endpoint->berth->port : NULL;
}

struct endpoint *endpoint_open(struct mesh *mesh, uint32_t rank, struct berth *berth,
                               struct status_page *status, int line)
{
    struct endpoint *endpoint = must_alloc(sizeof *endpoint);
    *endpoint = (struct endpoint){.mesh = mesh,
                                  .rank = rank,
                                  .berth = berth,
                                  .status = status,
                                  .line = {.ready = errands_on_line, .fd = line}};
    TAILQ_INIT(&endpoint->waiting[0]);
    TAILQ_INIT(&endpoint->waiting[1]);
    must(table_add(&mesh->endpoints, rank, endpoint));
    worker_watch(mesh->net.worker, &endpoint->line, EPOLLIN);
    return endpoint;
}

/* The rank has lost its link or its queue, and so cannot itself tell the ranks that are waiting for it. */
void endpoint_raise(struct endpoint *endpoint, uint64_t word)
{
    if (!endpoint->status || !word)
        return;
    __atomic_compare_exchange_n(&endpoint->status->error, &(uint64_t){0}, word, false, __ATOMIC_RELEASE,
                                __ATOMIC_RELAXED);
    peers_defer((struct peers_call){.mesh = endpoint->mesh, .kind = PEERS_FAIL, .failure = word});
}

void engine_note_departure(struct comm *comm, uint32_t rank, enum failure_cause cause)
{
    struct mesh *mesh = engine_serves(comm) ? mesh_get(comm) : NULL;
    if (!mesh || rank >= mesh->ranks)
        return;
    mesh_lock(mesh);
    if (!mesh->gone[rank])
        mesh->gone[rank] = gone_of(cause);
    mesh_unlock(mesh);
}

void mesh_detach(struct mesh *mesh)
{
    if (mesh->comm)
        table_remove(&meshes, (uintptr_t)mesh->comm);
    mesh->comm = NULL;
}

static void mesh_stop(struct mesh *mesh)
{
    for (uint32_t i = 0; i < mesh->net.nodes; i++)
        if (mesh->links[i])
            link_break(mesh->links[i]);
    while (!TAILQ_EMPTY(&mesh->queues))
        queue_free(TAILQ_FIRST(&mesh->queues));
    for (uint32_t i = 0; i < mesh->net.nodes; i++)
        link_free(mesh->links[i]);
    if (mesh->transport->mesh_close)
        mesh->transport->mesh_close(&mesh->net);
    worker_remove(mesh->net.worker, &mesh->duty);
}

void mesh_end(struct mesh *mesh)
{
    struct endpoint *endpoint;
    mesh_lock(mesh);
    if (mesh->transport)
        mesh_stop(mesh);
    mesh_unlock(mesh);
    early_streams_clear(mesh);
    TABLE_EACH (&mesh->endpoints, endpoint) {
        berth_put(endpoint->berth);
        free(endpoint->details);
        free(endpoint);
    }
    table_free(&mesh->endpoints);
    free(mesh->node_of);
    free(mesh->gone);
    free(mesh->streams);
    free(mesh->refusal);
    account_close(&mesh->net.account);
    free(mesh->links);
    mesh_put(mesh);
}
