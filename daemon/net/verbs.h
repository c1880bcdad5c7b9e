/*
 * What the files of the verbs transport share.
 *
 *   device      an open RDMA device, kept for the daemon's life
 *   jack        one of its physical ports, which users call a NIC
 *   domain      a job's protection domain on a jack
 *   connection  the queue pairs on which one domain here reaches one jack of a link's other node. Each
 *               direction has its own, so two ends that open at once need not agree on anything.
 */
#pragma once

#include <pthread.h>

#include "daemon/net/transport.h"
#include "daemon/net/verbs_choice.h"
#include "proto/verbs.pb-c.h"

enum {
    MOST_PAIRS = LIMIT_CONNECTION_PAIRS,
    SEND_DEPTH = 256, /* work requests in flight on all of them together */
};

struct device {
    struct ibv_context *context;
    struct ibv_device_attr limits;
    const struct provider *provider;
    const char *name;
    struct event *events;
    bool takes_dmabuf;
    bool dead; /* atomic */
};

struct jack {
    TAILQ_ENTRY(jack) link;
    struct device *device;
    uint32_t id; /* in this daemon */
    uint8_t number;
    char name[LIMIT_NAME_BYTES];
    int64_t down_since; /* 0 while it is up; atomic */
    LIST_HEAD(, domain) domains;
};

struct domain {
    LIST_ENTRY(domain) link;
    size_t references;
    struct jack *jack;
    uint64_t job;
    struct ibv_pd *pd;
    struct ibv_cq *idle; /* for queue pairs that only respond */
    uint64_t *sink;      /* takes what atomics and flushes fetch; nobody reads it */
    struct ibv_mr *sink_region;
};

/* A jack's state at one moment. */
struct jack_state {
    struct ibv_port_attr attributes;
    struct ibv_gid_entry gid;
};

struct verbs_port {
    struct port port;
    struct domain *domain;
    struct jack_state state;
    uint8_t traffic_class, service_level, timeout, retries;
    uint32_t pairs;
    int route_seconds; /* for which a connection looks for the next hop */
    uint16_t pkey_index;
    bool flushes_host;
    unsigned holds; /* beside its owner's; atomic */
};

struct verbs_region {
    struct net_region net;
    struct ibv_mr *mr;
};

/* What a region's token holds. Its numbers are little-endian. */
struct token {
    uint32_t key, jack;
    uint32_t on_gpu;
};

/* verbs.c. Any thread may hold a port that is open, but only the control thread may be the last to let go. */

void port_hold(const struct verbs_port *port);
void port_put(const struct verbs_port *port);

/* verbs_nics.c, for the control thread but for the last. */

size_t jacks_describe(struct nic *nics, size_t most);

/* Returns NULL with a `fault`, and errno as port_open() gives it. */
struct jack *jack_choose(const struct port_request *request, struct jack_state *state, char *fault);
void jack_describe(const struct jack *jack, const struct jack_state *state, struct nic *nic);

/* Says that `deed` failed with errno, and names the limit that may be behind it. Returns false. */
bool verbs_fault(char *fault, const struct jack *jack, const char *deed);

/* verbs_pairs.c */

/* One end of a connection. */
struct pairs {
    const struct verbs_port *port;
    uint32_t count;
    struct ibv_qp **list;
    struct ibv_qp *loop; /* connected to itself, or NULL */

    /* Joining them to the other end's may wait for ARP, so a thread does it. */
    Ferry__VerbsMessage *far;
    struct worker *worker;
    pthread_t thread;
    bool joining;
    bool cancelled, ended; /* atomic; see pairs_abandon() */
    void (*abandoned)(void *pairs);
    int error;
};

/* Without a `cq` they only respond. On failure, call pairs_close(). */
bool pairs_open(struct pairs *pairs, const struct verbs_port *port, uint32_t count, struct ibv_cq *cq,
                char *fault);
void pairs_close(struct pairs *pairs);

/* Calls `then` to close them: now, or if their thread is still at work, later on the control thread. */
void pairs_abandon(struct pairs *pairs, void (*then)(void *pairs));

/* Sends their numbers and address, in a message that has its other fields set. */
void pairs_tell(const struct pairs *pairs, struct net_link *link, Ferry__VerbsMessage *message);

/* Takes over the other end's message, and wakes the worker when it has ended. */
bool pairs_join(struct pairs *pairs, Ferry__VerbsMessage *far, struct worker *worker, char *fault);
bool pairs_have_joined(const struct pairs *pairs);
bool pairs_finish(struct pairs *pairs, char *fault);

/* verbs_links.c */

struct connection {
    LIST_ENTRY(connection) of_link;
    LIST_ENTRY(connection) of_mesh; /* while `active` */
    struct net_link *link;
    const struct verbs_port *port;
    uint32_t id;       /* chosen by the end that sends */
    uint32_t far_jack; /* of one that sends */
    bool responds, active;
    enum {
        CONNECTION_NEW,
        CONNECTION_OFFERED,
        CONNECTION_JOINING,
        CONNECTION_READY,
        CONNECTION_FAILED
    } state;
    struct pairs pairs;
    uint32_t charged; /* queue pairs */
    struct ibv_cq *cq;
    struct bell *bell; /* of `cq`, and held */
    bool armed;

    /* Transfers in the order posted. The cursors are the first that each stage has yet to take, or NULL. */
    struct transfer *first, *last, *to_stripe, *to_send;
    uint32_t in_flight; /* work requests */
    uint32_t next_pair;
    bool flush_unfenced, signal_unfenced;
};

bool verbs_mesh_open(struct net_mesh *mesh, struct port *port, char *fault);
void verbs_mesh_close(struct net_mesh *mesh);
bool verbs_progress(struct net_mesh *mesh);
bool verbs_doze(struct net_mesh *mesh);
void verbs_link_open(struct net_link *link);
void verbs_link_close(struct net_link *link);
void verbs_post(struct net_link *link, struct transfer *transfer);
void verbs_heard(struct net_link *link, const void *data, size_t size);
void connection_fail(struct connection *connection, const char *fault);

static inline bool link_loops_back(const struct net_link *link)
{
    return link->node == link->mesh->node;
}

/* verbs_transfers.c */

struct token token_read(const uint8_t *bytes);
void transfers_add(struct connection *connection, struct transfer *transfer);

/* Returns whether it did work. */
bool transfers_advance(struct connection *connection);
