/* A comm's completion queues, and the events by which they wake its worker. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "daemon/base/daemon.h"
#include "daemon/net/verbs/verbs.h"

enum { COMPLETIONS_PER_POLL = 64 };

static void on_cq_event(struct watch *watch, uint32_t events)
{
    struct verbs_cq *cq = CONTAINER_OF(watch, struct verbs_cq, watch);
    (void)events;
    for (struct ibv_cq *fired; ibv.get_cq_event(cq->ibv->channel, &fired, &(void *){0}) == 0;
         cq->armed = false)
        ibv.ack_cq_events(fired, 1);
}

struct verbs_cq *cq_get(struct net_comm *comm, const struct verbs_device *device)
{
    struct verbs_comm *state = comm->state;
    struct verbs_cq *cq;
    SLIST_FOREACH (cq, &state->cqs, entry) {
        if (cq->ibv->context == device->context) {
            __atomic_fetch_add(&cq->references, 1, __ATOMIC_RELAXED);
            return cq;
        }
    }
    struct ibv_comp_channel *channel = ibv.create_comp_channel(device->context);
    struct ibv_cq *made = channel ? ibv.create_cq(device->context, CQ_DEPTH, NULL, channel, 0) : NULL;
    if (!made) {
        int error = errno;
        if (channel)
            ibv.destroy_comp_channel(channel);
        errno = error;
        return NULL;
    }
    fcntl(channel->fd, F_SETFL, O_NONBLOCK);
    cq = must_alloc(sizeof *cq);
    *cq = (struct verbs_cq){.watch = {.ready = on_cq_event, .fd = channel->fd}, .ibv = made, .references = 1};
    SLIST_INSERT_HEAD(&state->cqs, cq, entry);
    worker_watch(comm->worker, &cq->watch, EPOLLIN);
    return cq;
}

void cq_put(struct verbs_cq *cq)
{
    if (!cq || __atomic_fetch_sub(&cq->references, 1, __ATOMIC_ACQ_REL))
        return;
    struct ibv_comp_channel *channel = cq->ibv->channel;
    ibv.destroy_cq(cq->ibv);
    ibv.destroy_comp_channel(channel);
    free(cq);
}

void cqs_close(struct net_comm *comm)
{
    struct verbs_comm *state = comm->state;
    for (struct verbs_cq *cq; (cq = SLIST_FIRST(&state->cqs)); cq_put(cq)) {
        SLIST_REMOVE_HEAD(&state->cqs, entry);
        worker_watch(comm->worker, &cq->watch, 0);
    }
}

static void connections_fail(struct verbs_comm *comm)
{
    struct verbs_connection *connection;
    LIST_FOREACH (connection, &comm->active, of_comm)
        if (connection->in_flight && connection->state == CONNECTION_READY)
            connection_report_error(connection, "a completion queue cannot be read");
}

bool cqs_poll(struct verbs_comm *comm)
{
    bool any = false;
    struct verbs_cq *cq;
    SLIST_FOREACH (cq, &comm->cqs, entry) {
        struct ibv_wc completions[COMPLETIONS_PER_POLL];
        int count = ibv_poll_cq(cq->ibv, COMPLETIONS_PER_POLL, completions);
        if (count < 0)
            connections_fail(comm);
        for (int i = 0; i < count; i++)
            transfer_on_completion(&completions[i]);
        any |= count > 0;
    }
    return any;
}

void cqs_arm(struct verbs_comm *comm)
{
    struct verbs_cq *cq;
    SLIST_FOREACH (cq, &comm->cqs, entry)
        if (!cq->armed)
            cq->armed = ibv_req_notify_cq(cq->ibv, 0) == 0;
}
