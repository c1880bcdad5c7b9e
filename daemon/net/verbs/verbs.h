/*
 * The verbs transport's state.
 *
 *   device      an open RDMA device, kept until the daemon exits
 *   hca_port    one of its physical ports, which users call a NIC
 *   domain      a job's protection domain on an hca_port
 *   connection  the QPs from one local domain to one hca_port of the link's remote node. Each direction has
 *               its own, so two ends that connect at once need no agreement.
 */
#pragma once

#include <pthread.h>

#include "daemon/net/transport.h"
#include "daemon/net/verbs/select.h"
#include "proto/verbs.pb-c.h"

enum {
    MAX_QPS = LIMIT_CONNECTION_PAIRS,
    SEND_DEPTH = 256, /* work requests in flight on all QPs of a connection together */
};

struct verbs_device {
    struct ibv_context *context;
    struct ibv_device_attr limits;
    const struct provider *provider;
    const char *name;
    struct event *events;
    bool takes_dmabuf;
    bool dead; /* atomic */
};

struct hca_port {
    TAILQ_ENTRY(hca_port) entry;
    struct verbs_device *device;
    uint32_t id; /* in this daemon */
    uint8_t number;
    char name[LIMIT_NAME_BYTES];
    int64_t down_since; /* 0 while it is up; atomic */
    LIST_HEAD(, verbs_domain) domains;
};

struct verbs_domain {
    LIST_ENTRY(verbs_domain) entry;
    size_t references;
    struct hca_port *port;
    uint64_t job;
    struct ibv_pd *pd;
    struct ibv_cq *unused_cq; /* for responder QPs, and as every QP's receive CQ */
    uint64_t *sink;           /* receives the results of atomics and flush reads, which are ignored */
    struct ibv_mr *sink_mr;
};

/* A snapshot of an hca_port's attributes and chosen GID. */
struct hca_port_state {
    struct ibv_port_attr attributes;
    struct ibv_gid_entry gid;
};

struct verbs_iface {
    struct net_iface net;
    struct verbs_domain *domain;
    struct hca_port_state state;
    uint8_t traffic_class, service_level, timeout, retries;
    uint32_t qp_count;
    int route_seconds; /* how long connecting retries to resolve the next hop */
    uint16_t pkey_index;
    bool flushes_host;
    unsigned references; /* not counting its owner's; atomic */
};

struct verbs_region {
    struct net_region net;
    struct ibv_mr *mr;
};

/* The contents of a region's packed_rkey, little-endian. */
struct verbs_rkey {
    uint32_t key, hca_port_id;
    uint32_t on_gpu;
};

/* verbs.c. Any thread may take a reference to an open iface. Only the control thread may drop the last. */

void verbs_iface_hold(const struct verbs_iface *iface);
void verbs_iface_put(const struct verbs_iface *iface);

/* device.c. All but verbs_error() are for the control thread only. */

size_t hca_ports_describe(struct nic *nics, size_t max);

/* On failure returns NULL with a `reason`, and errno as for iface_open(). */
struct hca_port *hca_port_choose(const struct nic_request *request, struct hca_port_state *state,
                                 char *reason);
void hca_port_describe(const struct hca_port *port, const struct hca_port_state *state, struct nic *nic);

/* Writes that `action` failed with errno, and names the limit that may be the cause. Returns false. */
bool verbs_error(char *reason, const struct hca_port *port, const char *action);

/* qp.c */

/* The QPs at one end of a connection. */
struct qp_set {
    const struct verbs_iface *iface;
    uint32_t count;
    struct ibv_qp **list;
    struct ibv_qp *flush_qp; /* connected to itself, or NULL */

    /* The transition to RTR may wait for ARP, so a thread connects the QPs. */
    Ferry__VerbsMessage *remote;
    struct worker *worker;
    pthread_t thread;
    bool connecting;
    bool cancelled, ended; /* atomic; see qp_set_abandon() */
    void (*abandoned)(void *qps);
    int error;
};

/* Without a `cq`, they are responders only. Call qp_set_close() even on failure. */
bool qp_set_open(struct qp_set *qps, const struct verbs_iface *iface, uint32_t count, struct ibv_cq *cq,
                 char *reason);
void qp_set_close(struct qp_set *qps);

/* Calls `then` to close the QPs: now, or on the control thread once the connecting thread has ended. */
void qp_set_abandon(struct qp_set *qps, void (*then)(void *qps));

/* Adds the QP numbers and the local address to `message`, and sends it. */
void qp_set_send_info(const struct qp_set *qps, struct net_link *link, Ferry__VerbsMessage *message);

/* Takes over the other end's message and starts connecting. The thread wakes the worker when it ends. */
bool qp_set_connect(struct qp_set *qps, Ferry__VerbsMessage *remote, struct worker *worker, char *reason);
bool qp_set_connect_ended(const struct qp_set *qps);
bool qp_set_connect_finish(struct qp_set *qps, char *reason);

/* connection.c */

struct verbs_connection {
    LIST_ENTRY(verbs_connection) of_link;
    LIST_ENTRY(verbs_connection) of_comm; /* while `active` */
    struct net_link *link;
    const struct verbs_iface *iface;
    uint32_t id;             /* chosen by the requester */
    uint32_t remote_port_id; /* of a requester */
    bool responds, active;
    enum {
        CONNECTION_NEW,
        CONNECTION_OFFERED,
        CONNECTION_CONNECTING,
        CONNECTION_READY,
        CONNECTION_FAILED
    } state;
    struct qp_set qps;
    uint32_t charged; /* QPs charged to the account */
    struct ibv_cq *cq;
    struct comp_channel *channel; /* of `cq`; holds a reference */
    bool armed;

    /* Transfers in the order posted. Each cursor is the next transfer for its stage, or NULL. */
    struct net_transfer *first, *last, *to_stripe, *to_send;
    uint32_t in_flight; /* work requests */
    uint32_t next_qp;
    bool flush_unfenced, signal_unfenced;
};

bool verbs_comm_open(struct net_comm *comm, struct net_iface *iface, char *reason);
void verbs_comm_close(struct net_comm *comm);
bool verbs_progress(struct net_comm *comm);
bool verbs_arm(struct net_comm *comm);
void verbs_link_open(struct net_link *link);
void verbs_link_close(struct net_link *link);
void verbs_post(struct net_link *link, struct net_transfer *transfer);
void verbs_on_message(struct net_link *link, const void *data, size_t size);
void connection_fail(struct verbs_connection *connection, const char *reason);

static inline bool link_loops_back(const struct net_link *link)
{
    return link->node == link->comm->node;
}

/* transfer.c */

struct verbs_rkey rkey_unpack(const uint8_t *bytes);
void transfers_add(struct verbs_connection *connection, struct net_transfer *transfer);

/* Returns whether it did work. */
bool transfers_advance(struct verbs_connection *connection);
