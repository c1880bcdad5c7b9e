/*
 * The libfabric transport's state and wire format. It assumes neither ordering nor atomics.
 *
 *   iface       a rank's domain and reliable datagram endpoint on one NIC. Ranks share none, because a
 *               provider may bind each region to one endpoint, and only closing that stops its transfers.
 *   connection  from a local iface to a remote rank's (the requester), or the reverse (the responder)
 *
 * Data moves by RMA. Signals, values and small writes are records in numbered messages, which the responder's
 * daemon applies in order and acknowledges.
 */
#pragma once

#include <pthread.h>
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>

#include "daemon/net/transport.h"
#include "ipc/table.h"

enum {
    FABRIC_ADDRESS_BYTES = 128,
    FABRIC_MESSAGE_BYTES = 4096, /* within the 8 KiB of an EFA packet */
    FABRIC_WINDOW = 16,          /* unacknowledged messages of a connection */
    FABRIC_RECEIVES = 64,
    FABRIC_TRANSMITS = 192,
};

/* Anyone on the fabric can send to an endpoint, so a message must have a connection's random token. */
struct fabric_header {
    uint64_t token;
    uint64_t number; /* of this message, from 0. To a requester: how many have been applied. */
};

enum record_kind { RECORD_WRITE, RECORD_VALUE };

/* `size` bytes follow, padded to a multiple of 8. They are written before the signal is applied. */
struct fabric_record {
    uint8_t kind;      /* enum record_kind */
    uint8_t signal_op; /* enum signal_op */
    uint16_t reserved;
    uint32_t size;
    uint64_t export_id, offset;
    uint64_t signal_export_id, signal_offset, signal_value;
    uint64_t mark_offset, mark_value;
};

/* The contents of a region's packed_rkey. */
struct fabric_rkey {
    uint64_t key;
    uint64_t shift; /* added to an address of the region, gives the provider's */
    uint8_t on_gpu, needs_flush, relaxed;
    uint8_t reserved[5];
};

static_assert(sizeof(struct fabric_record) == 64, "the layout is shared between releases");
static_assert(sizeof(struct fabric_rkey) <= PACKED_RKEY_BYTES, "it must fit");
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "messages and keys are little-endian");

/* An operation that the provider may hold. It can outlive its connection, so it names that by token. */
struct fabric_op {
    struct fi_context2 context; /* the provider's */
    SLIST_ENTRY(fabric_op) entry;
    bool receives;
    uint64_t token;
    struct net_transfer *transfer; /* NULL for a message */
    char *buffer;                  /* FABRIC_MESSAGE_BYTES of registered memory */
};

struct fabric_region {
    struct net_region net;
    LIST_ENTRY(fabric_region) entry;
    struct fabric_iface *iface;
    struct fid_mr *mr; /* NULL once it has been closed with its endpoint */
    void *descriptor;
    struct region_request request; /* to register it again, if it is host memory */
    uint64_t access, key;
};

struct fabric_iface {
    struct net_iface net;
    uint32_t id;
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    char address[FABRIC_ADDRESS_BYTES];
    size_t address_size;
    fi_addr_t self; /* only if it reaches GPUs */

    /* The worker changes `endpoint` under the lock, and reads it without. */
    pthread_mutex_t lock;
    struct fid_ep *endpoint; /* NULL once it is closed */
    LIST_HEAD(, fabric_region) regions;

    char *buffers;
    struct fabric_region *buffer_region;
    struct fabric_op ops[FABRIC_RECEIVES + FABRIC_TRANSMITS];
    SLIST_HEAD(, fabric_op) spare, unposted; /* for transmitting; receives */

    /* From its first connection on. */
    struct net_comm *comm;
    SLIST_ENTRY(fabric_iface) of_comm;
    struct watch watch; /* its fd is -1 if the provider has none to wait on */
    struct table connections;
    TAILQ_HEAD(, fabric_connection) active;
};

struct fabric_link {
    struct table requesters; /* by their iface's id and their rank */
    LIST_HEAD(, fabric_connection) connections;
    uint32_t responders;
    size_t held_bytes;
    bool failed;
    bool closing, sent_close, received_close;
};

struct fabric_connection {
    LIST_ENTRY(fabric_connection) of_link;
    TAILQ_ENTRY(fabric_connection) of_iface; /* while `active` */
    struct net_link *link;
    struct fabric_iface *iface;
    uint64_t token, remote_token;
    fi_addr_t address;
    bool responds, ready, active;
    bool lost;                  /* it does nothing more */
    bool stopped, peer_stopped; /* the endpoint at that end has been closed */

    /* A requester's transfers in the order posted. Each cursor is the next for its stage, or NULL. */
    struct net_transfer *first, *last, *to_move, *to_flush, *to_send;
    uint32_t moved;     /* bytes of `to_move` */
    uint32_t in_flight; /* RMA operations */

    /* Counts of messages. */
    uint64_t sent, applied, acked;
    struct held_message *held[FABRIC_WINDOW]; /* a responder's, which came before their turn */
};

/* library.c, for the control thread. */

extern struct libfabric {
    __typeof__(fi_getinfo) *getinfo;
    __typeof__(fi_dupinfo) *dupinfo;
    __typeof__(fi_freeinfo) *freeinfo;
    __typeof__(fi_fabric) *fabric;
    __typeof__(fi_strerror) *strerror;
    uint32_t version; /* of the API in use */
} libfabric;

bool libfabric_load(char *reason);

/* A setting of this transport, or NULL. In a system daemon, or without a request, it is the daemon's. */
const char *fabric_setting(const struct nic_request *request, enum setting setting);

/* nics.c, for the control thread. */

size_t fabric_nics(struct nic *nics, size_t max);

/* Describes the NIC in `net`. The caller frees the result. On failure, `reason` and errno are as for
 * iface_open(). */
struct fi_info *fabric_nic_choose(const struct nic_request *request, struct net_iface *net, char *reason);

/* iface.c */

/* Afterwards the provider accesses no memory, neither for this node nor for a peer. */
void fabric_endpoint_close(struct fabric_iface *iface);

/* Tries to open a new endpoint, with a new address. Regions keep their keys. */
void fabric_endpoint_reopen(struct fabric_iface *iface);

/* progress.c */

bool fabric_comm_open(struct net_comm *comm, struct net_iface *iface, char *reason);
void fabric_comm_close(struct net_comm *comm);
bool fabric_progress(struct net_comm *comm);
bool fabric_arm(struct net_comm *comm);

/* Has the comm poll the iface from now on. */
void fabric_attach(struct net_comm *comm, struct fabric_iface *iface);

/* Closes an attached iface's endpoint. Its connections are lost, and their other ends are told. */
void fabric_stop(struct fabric_iface *iface);

void fabric_activate(struct fabric_connection *connection, bool active);

/* Takes the first spare op if `result` says that the provider has accepted it. An error loses the connection.
 */
bool fabric_op_posted(struct fabric_connection *connection, struct net_transfer *transfer, ssize_t result);

/* Sends the first spare op's buffer, after filling in its header. Returns whether it was accepted. */
bool fabric_message_send(struct fabric_connection *connection, uint64_t number, size_t size);

/* link.c */

void fabric_link_open(struct net_link *link);
void fabric_link_close(struct net_link *link);
void fabric_post(struct net_link *link, struct net_transfer *transfer);
void fabric_on_message(struct net_link *link, const void *data, size_t size);
bool fabric_link_finish(struct net_link *link);

/* Tells the other end, if the link is closing and nothing of this end is in flight any more. */
void fabric_link_check_closing(struct net_link *link);

void fabric_fail(struct net_link *link, const char *what, const char *detail);
void fabric_lose(struct fabric_connection *connection, const char *what, const char *detail);
void fabric_note_stopped(struct fabric_connection *connection);

static inline struct fabric_link *fabric_link_of(const struct fabric_connection *connection)
{
    return connection->link->state;
}

/* requester.c and responder.c. receive() takes untrusted input, and returns NULL or the protocol error. */

void requester_add(struct fabric_connection *connection, struct net_transfer *transfer);
void requester_complete(struct fabric_connection *connection, struct net_transfer *transfer);
const char *requester_receive(struct fabric_connection *connection, uint64_t number, size_t size);
const char *responder_receive(struct fabric_connection *connection, uint64_t number, const char *records,
                              size_t size);

/* These return whether they did work. */
bool requester_advance(struct fabric_connection *connection);
bool responder_advance(struct fabric_connection *connection);
