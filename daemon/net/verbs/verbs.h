/*
 * The verbs transport's state.
 *
 *   device      an open RDMA device, kept until the daemon exits
 *   hca_port    one of its physical ports
 *   verbs_nic   the ports that a rank uses: one, or several of one card
 *   domain      a job's protection domains on a verbs_nic, one for each port
 *   connection  the QPs between a local domain and one of the link's remote node, for both directions. QP k
 *               uses port k of each, modulo their number.
 */
#pragma once

#include <pthread.h>
#include <string.h>

#include "daemon/net/transport.h"
#include "daemon/net/verbs/library.h"
#include "daemon/net/verbs/select.h"
#include "proto/verbs.pb-c.h"

enum {
    MAX_PORTS = 4,
    MAX_QPS = LIMIT_CONNECTION_PAIRS,
    SEND_DEPTH = 256, /* work requests in flight on all QPs of a connection together */
    CQ_DEPTH = 4096,  /* the same for a comm. If a QP fails, each of them gives a completion. */
};

struct verbs_device {
    struct ibv_context *context;
    struct ibv_device_attr limits;
    const struct provider *provider;
    const char *name;
    char sysfs[IBV_SYSFS_PATH_MAX]; /* where libibverbs found that mounted */
    char card[CARD_NAME_BYTES];
    struct event *events;
    bool takes_dmabuf;
    bool dead; /* atomic */
};

struct hca_port {
    TAILQ_ENTRY(hca_port) entry;
    struct verbs_device *device;
    uint8_t number;
    char name[LIMIT_NAME_BYTES];
    int64_t down_since; /* 0 while it is up; atomic */
};

/* Kept until the daemon exits. */
struct verbs_nic {
    SLIST_ENTRY(verbs_nic) entry;
    uint32_t port_count;
    struct hca_port *ports[MAX_PORTS];
    LIST_HEAD(, verbs_domain) domains;
};

struct verbs_domain {
    LIST_ENTRY(verbs_domain) entry;
    size_t references;
    struct verbs_nic *nic;
    uint32_t id; /* in this daemon */
    uint64_t job;
    bool atomics; /* whether its words are added to by the NIC, or else by the CPU */
    struct ibv_pd *pds[MAX_PORTS];
    uint64_t *sink; /* receives the results of atomics and flush reads, which are ignored */
    struct ibv_mr *sink_mrs[MAX_PORTS];
};

/* A snapshot of an hca_port's attributes and chosen GID. */
struct hca_port_state {
    struct ibv_port_attr attributes;
    uint32_t megabits;
    struct ibv_gid_entry gid;
};

struct verbs_iface {
    struct net_iface net;
    struct verbs_domain *domain;
    struct gid_preference gid;
    struct hca_port_state states[MAX_PORTS]; /* when it was opened */
    uint8_t traffic_class, service_level, timeout, retries;
    uint32_t qp_count; /* for each port */
    int route_seconds; /* how long connecting retries to resolve the next hop */
    uint16_t pkey_index;
    bool flushes_host, relaxes, negotiates_ece;
    unsigned references; /* not counting its owner's; atomic */
};

struct verbs_region {
    struct net_region net;
    struct ibv_mr *mrs[MAX_PORTS];
};

/* The contents of a region's packed_rkey. */
struct verbs_rkey {
    uint32_t keys[MAX_PORTS];
    uint32_t domain_id;
    uint8_t needs_flush, takes_atomics, relaxed, reserved;
};

static_assert(sizeof(struct verbs_rkey) <= PACKED_RKEY_BYTES, "it is packed by a copy");
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "rkeys and values are little-endian");

static inline struct verbs_rkey rkey_unpack(const uint8_t *bytes)
{
    struct verbs_rkey rkey;
    memcpy(&rkey, bytes, sizeof rkey);
    return rkey;
}

/* verbs.c. Any thread may take a reference to an open iface. Only the control thread may drop the last. */

void verbs_iface_hold(const struct verbs_iface *iface);
void verbs_iface_put(const struct verbs_iface *iface);

/* device.c. The first two are for the control thread only. */

size_t verbs_nics_describe(struct nic *nics, size_t max);

/* Fills in the iface's `nic`, `gid` and `states`. On failure returns NULL, and errno as for iface_open(). */
struct verbs_nic *verbs_nic_choose(const struct nic_request *request, struct verbs_iface *iface,
                                   char *reason);

/* Reads a port's LID and GID again. Returns false, and leaves `state`, if the port is unusable for now. */
bool hca_port_refresh(const struct hca_port *port, struct gid_preference gid, struct hca_port_state *state);

/* Writes that `action` failed with errno, and names the limit that may be the cause. Returns false. */
bool verbs_error(char *reason, const struct hca_port *port, const char *action);

/* cq.c */

/* A comm's completion queue on one device, for all its connections. */
struct verbs_cq {
    SLIST_ENTRY(verbs_cq) entry;
    struct watch watch;
    struct ibv_cq *ibv;
    bool armed;
    unsigned references; /* not counting its comm's; atomic */
};

struct verbs_comm {
    LIST_HEAD(, verbs_connection) active;
    SLIST_HEAD(, verbs_cq) cqs;
    uint32_t in_flight; /* work requests */
};

/* Returns a reference, or NULL with errno. It may outlast the comm. */
struct verbs_cq *cq_get(struct net_comm *comm, const struct verbs_device *device);
void cq_put(struct verbs_cq *cq);

/* Takes some completions from each. Returns whether there were any. */
bool cqs_poll(struct verbs_comm *comm);
void cqs_arm(struct verbs_comm *comm);
void cqs_close(struct net_comm *comm);

/* qp.c */

/* The QPs at one end of a connection. */
struct qp_set {
    const struct verbs_iface *iface;
    struct hca_port_state states[MAX_PORTS];
    struct verbs_cq *cqs[MAX_PORTS];
    uint32_t count;
    struct ibv_qp **list;
    struct ibv_qp *flush_qps[MAX_PORTS]; /* each connected to itself, or NULL */
    bool negotiates_ece;

    /* The transition to RTR may wait for ARP, so a thread connects the QPs. */
    Ferry__VerbsMessage *remote;
    struct worker *worker;
    pthread_t thread;
    bool connecting;
    bool cancelled, ended; /* atomic; see qp_set_abandon() */
    void (*abandoned)(void *qps);
    int error;
};

/* Call qp_set_close() even on failure. It leaves an empty set. */
bool qp_set_open(struct qp_set *qps, const struct verbs_iface *iface, struct net_comm *comm, uint32_t count,
                 char *reason);
void qp_set_close(struct qp_set *qps);
bool qp_set_add_flush_qp(struct qp_set *qps, uint32_t port, char *reason);

/* Calls `then` to close the QPs: now, or on the control thread once the connecting thread has ended. */
void qp_set_abandon(struct qp_set *qps, void (*then)(void *qps));

/* Sends `message` with the QP numbers and the local addresses. */
void qp_set_send_info(const struct qp_set *qps, struct net_link *link, Ferry__VerbsMessage message);

/* Takes over the other end's message and starts connecting. The thread wakes the worker when it ends. */
bool qp_set_connect(struct qp_set *qps, Ferry__VerbsMessage *remote, struct worker *worker, char *reason);
bool qp_set_connect_ended(const struct qp_set *qps);
bool qp_set_connect_finish(struct qp_set *qps, char *reason);

/* connection.c */

/* Covers some remote addresses, and all between them. It is empty if `end` is 0. */
struct address_span {
    uint64_t start, end;
};

struct verbs_connection {
    LIST_ENTRY(verbs_connection) of_link;
    LIST_ENTRY(verbs_connection) of_comm; /* while `active` */
    struct net_link *link;
    struct verbs_comm *comm;
    const struct verbs_iface *iface;
    uint32_t remote_domain_id;
    bool active;
    enum {
        CONNECTION_NEW,
        CONNECTION_INVITED,
        CONNECTION_OFFERED,
        CONNECTION_CONNECTING,
        CONNECTION_ANSWERED,
        CONNECTION_READY,
        CONNECTION_FAILED
    } state;
    struct qp_set qps;
    uint32_t charged; /* QPs charged to the account */

    /* Transfers in the order posted. Each cursor is the next transfer for its stage, or NULL. */
    struct net_transfer *first, *last, *to_stripe, *to_send;
    uint32_t in_flight;      /* work requests */
    uint32_t adds_in_flight; /* as messages */
    uint32_t next_qp;
    bool flush_unfenced, signal_unfenced;
    struct address_span adds; /* of the unfinished transfers */

    /* With several remote ports: what the first QP has written since its last flush. */
    struct address_span unflushed_data, unflushed_signals;
};

bool verbs_comm_open(struct net_comm *comm, struct net_iface *iface, char *reason);
void verbs_comm_close(struct net_comm *comm);
bool verbs_progress(struct net_comm *comm);
bool verbs_arm(struct net_comm *comm);
void verbs_link_open(struct net_link *link);
void verbs_link_close(struct net_link *link);
void verbs_post(struct net_link *link, struct net_transfer *transfer);
void verbs_on_message(struct net_link *link, const void *data, size_t size);
void verbs_send(struct net_link *link, const Ferry__VerbsMessage *message);
void connection_fail(struct verbs_connection *connection, const char *reason);

/* For a connection that has been established: reports it as lost. */
void connection_report_error(struct verbs_connection *connection, const char *cause);

/* Makes a port's flush QP if it has none. Returns false if that has failed the connection. */
bool connection_need_flush_qp(struct verbs_connection *connection, uint32_t port);

/* Has the other daemon's CPU add a transfer's signal. */
void connection_send_add(struct verbs_connection *connection, const struct net_transfer *transfer);

static inline bool link_loops_back(const struct net_link *link)
{
    return link->node == link->comm->node;
}

static inline bool adds_by_loopback(const struct verbs_iface *iface, const struct net_transfer *transfer)
{
    return transfer->signal_op == SIGNAL_ADD && iface->domain->atomics && !transfer->adds_by_cpu;
}

/* transfer.c */

void transfers_add(struct verbs_connection *connection, struct net_transfer *transfer);

/* Returns whether it did work. */
bool transfers_advance(struct verbs_connection *connection);
void transfer_on_completion(const struct ibv_wc *completion);

/* The oldest add that was sent as a message has been applied. Returns false if there is none. */
bool transfers_on_added(struct verbs_connection *connection);
