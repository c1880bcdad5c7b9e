/*
 * The interface between the RMA layer (daemon/rma) and a transport, which moves bytes between nodes.
 *
 * The RMA layer validates WQEs, resolves the memory on both sides, and cuts each WQE into transfers that are
 * contiguous on both sides. It imports a peer's memory from the peer's daemon, which keeps the region open
 * until every importer has released it or lost its link. So a transport needs no table of keys.
 *
 *   iface    a rank's NIC, with its job's protection domain there (as in UCX)
 *   region   a memory region (MR): memory that is registered with an iface. Its rkey packs into 32 bytes.
 *   comm     one communicator on this node. With TRANSPORT_CAP_RDMA, each of its NICs has a comm of its own.
 *   link     a comm's connection to one comm, which within the node is itself. It comes with an authenticated
 *            control socket for the transport's own messages. It opens at both ends when either first needs
 *            it; with TRANSPORT_CAP_RDMA, the other end opens at the first of those messages.
 *
 * Threads: NIC and iface calls come from the control thread, which is the daemon's main event loop. Region
 * calls come from a thread for each client, and may be slow. Each comm belongs to one worker (a progress
 * thread). Its comm and link calls, and their watches, run one at a time under that worker's lock, and must
 * not block. The comms of one NIC may have different workers.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "daemon/base/account.h"
#include "daemon/base/worker.h"
#include "ipc/limits.h"
#include "ipc/queue.h"
#include "ipc/settings.h"
#include "ipc/transports.h"

enum {
    PACKED_RKEY_BYTES = 32,
    TRANSFER_MAX_BYTES = 4 << 20,
    TRANSPORT_MESSAGE_BYTES = 4096,
    TRANSPORT_STREAMS = 64,
    TRANSPORT_STREAM_END = 1 << 16,
};

/* A row of `ferryctl nics`. */
struct nic {
    char name[LIMIT_NAME_BYTES]; /* such as "eth0" or "mlx5_0:1" */
    char provider[LIMIT_NAME_BYTES];
    char address[LIMIT_NAME_BYTES];
    uint32_t megabits; /* per second, or 0 if unknown */
    bool up;
    bool reaches_gpu;
    enum path_level gpu_path; /* of an iface: the distance to its rank's GPU, or 0 if unknown */
};

/* A rank's request for a NIC. It is untrusted, and valid only during the call. */
struct nic_request {
    uint64_t job;          /* equal for a communicator and its splits, and never for two users */
    const char *bus_id;    /* of its GPU, or empty */
    uint32_t local_rank;   /* to spread ranks over equally near NICs */
    uint32_t shift;        /* asks for the NIC this many places further round those, in place of the best */
    bool backup;           /* asks for the best NIC but the best, if there is one */
    const char *interface; /* the network interface of the communicator's sockets */
    int traffic_class;     /* from its ncclConfig_t, or negative */
    int timeout_ms;        /* FERRY_PEER_TIMEOUT: an outage that is shorter must not fail a link */
    bool demanded;         /* NCCL_NET names this transport, or the ranks have agreed on it */
    /* NAME=VALUE for each setting of any transport that the rank has set. */
    char *const *settings;
    size_t setting_count;
};

/* Returns the value of one of those settings, or NULL. */
const char *nic_request_text(const struct nic_request *request, const char *name);

/* Returns the value as a number. If it is unset, returns the default, or -1 if there is none. */
int nic_request_number(const struct nic_request *request, enum setting setting);

/* The first member of a transport's own iface struct. */
struct net_iface {
    struct nic nic;
    const void *domain;            /* ifaces with the same domain share regions */
    char device[LIMIT_NAME_BYTES]; /* its folder in sysfs, near which its worker runs; or empty */
};

/* Whole pages of host memory or of a dma-buf, to be registered. */
struct region_request {
    void *address; /* or NULL for a dma-buf */
    int fd;        /* of the dma-buf, for this call only */
    uint64_t offset, size;
    bool relaxed; /* writes to it may pass each other, but no signal may pass them */
    bool ordered; /* of a dma-buf: the GPU sees writes before a later signal, with no flush */
};

/* The first member of a transport's own region struct. */
struct net_region {
    uint64_t base;                          /* the address of its first byte in transfers */
    uint8_t packed_rkey[PACKED_RKEY_BYTES]; /* what a peer needs to access it */
};

/* A location in a peer's memory, as exported by the peer's daemon. */
struct remote_ref {
    uint64_t export_id, offset; /* for access through the peer's CPU */
    uint64_t address;           /* relative to the same origin as the region's `base` */
    const uint8_t *packed_rkey;
};

enum signal_op { SIGNAL_NONE, SIGNAL_ADD, SIGNAL_SET };

static inline uint32_t signal_bytes(enum signal_op op)
{
    return op == SIGNAL_SET ? sizeof(struct set_signal) : sizeof(uint64_t);
}

/*
 * Transfers from one queue to one rank must take effect in the order posted, and a signal after its own data.
 * Only writes to a `relaxed` region are exempt. The RMA layer itself keeps a write from passing a read.
 * Transfers may complete in any order.
 */
struct net_transfer {
    enum { TRANSFER_WRITE, TRANSFER_VALUE, TRANSFER_READ } kind;
    uint32_t queue, rank;
    struct net_iface *iface; /* of the rank that posts it */
    uint32_t size;           /* at most TRANSFER_MAX_BYTES; 0 only for a write that signals, or a probe */

    /* This node's side, unless `size` is 0 or it is TRANSFER_VALUE. */
    void *local; /* NULL in a dma-buf */
    struct net_region *region;
    uint64_t local_address; /* relative to the same origin as the region's `base` */
    uint64_t value;         /* for TRANSFER_VALUE: 4 or 8 aligned bytes, written atomically */
    struct remote_ref remote;
    bool flushes;    /* a signal may follow on another NIC, so a write is done only once it is in memory */
    bool relaxed;    /* it is a write to a `relaxed` region */
    bool from_pool;  /* its source is no memory of the application, so it may be read after a failure */
    bool delays_ack; /* nobody waits for it to be done */

    /* An add to a 64-bit word of the peer's host memory, or a set_signal there. Reads never have one. */
    enum signal_op signal_op;
    struct remote_ref signal;
    uint64_t signal_value;
    bool adds_by_cpu; /* the peer's CPU adds to its words, so no NIC may */

    /*
     * SIGNAL_SET writes this with its value, all or nothing. Otherwise, unless 0, it is for a word of the
     * peer's ledger (ipc/ledger.h), and encloses the add, or else the value. The export id of `mark` is that
     * one's, and its offset is in the ledger.
     */
    uint64_t mark_value;
    struct remote_ref mark;

    /* For the transport's use, from post() until the transfer is done. */
    struct net_transfer *next;
    uint64_t scratch[3];
};

/* The part of an rma_nic that transports see. */
struct net_comm {
    struct worker *worker;
    uint32_t node, nodes;
    struct account account; /* of its first rank's user */
    void *state;            /* the transport's */
    bool needs_polling;     /* set by arm(): work may come without a watch firing */
};

struct net_link;

/* How a transport reports to the RMA layer. Call these under the worker's lock. None calls back into it. */
struct transport_events {
    /* A write has landed with its signal, or a read is visible to the CPU and the GPU. */
    void (*done)(struct net_transfer *transfer);

    /* The link is closed after this poll, and the work that needed it fails. */
    __attribute__((format(printf, 2, 3))) void (*fail)(struct net_link *link, const char *format, ...);

    /* A NIC or the network has failed transfers, which are then never done. Another way may be found. */
    void (*lose)(struct net_link *link, const char *cause);

    /* As fail(), when a limit of this daemon is the cause. The local ranks' errors then name the limit. */
    void (*refuse)(struct net_link *link, const char *refusal);

    /* Warns the job that the link has lost a connection, and goes on over a new one. */
    void (*recover)(struct net_link *link);

    /* Sends at most TRANSPORT_MESSAGE_BYTES to the other end's on_message(), over an authenticated socket. */
    void (*send)(struct net_link *link, const void *message, size_t size);

    /*
     * Without TRANSPORT_CAP_RDMA: opens another authenticated socket, which the caller numbers. From
     * TRANSPORT_STREAMS to TRANSPORT_STREAM_END it is not charged, so both ends must close it unless it
     * replaces a lost one.
     */
    void (*dial)(struct net_link *link, uint32_t stream);

    /*
     * Resolves a peer's remote_ref for the CPU. Returns NULL unless it is `size` bytes of host memory that is
     * exported on this link and not revoked. The memory stays mapped until release(*hold), which ignores
     * NULL. Pass no `hold` for an access that ends before the transport returns.
     */
    void *(*access)(struct net_link *link, uint64_t export_id, uint64_t offset, uint64_t size, void **hold);
    void (*release)(void *hold);

    /* Resolves a transfer's `mark` for the CPU, until the transport returns. NULL if there is no such word.
     */
    uint64_t *(*mark)(struct net_link *link, uint64_t export_id, uint64_t offset);

    /* Returns the iface of a rank of this comm, or within the node of any, or NULL. It lasts as long as the
     * comm. */
    struct net_iface *(*rank_iface)(struct net_link *link, uint32_t rank);
};

struct net_link {
    const struct transport_events *events;
    struct net_comm *comm;
    uint32_t node;
    /*
     * With TRANSPORT_CAP_RDMA: it tests the way to the other end, and accesses no memory. Its one transfer
     * has no data and no signal, though `signal` names memory there. That is done once it has been
     * acknowledged.
     */
    bool is_probe;
    void *state; /* the transport's */
};

/* A `reason` holds LIMIT_REASON_BYTES, and is filled in on failure. Optional entries may be NULL. */
struct transport {
    const struct transport_info *info;
    bool marks; /* it writes transfers' marks, without which no queue can resume one that it has lost */

    /* Optional. Returns how many it put in `nics`. */
    size_t (*nics)(struct nic *nics, size_t max);

    /*
     * A probe also opens an iface, and closes it at once. An iface outlives its regions and comms. A failure
     * sets errno: ENODEV if no NIC is present or wanted, ENXIO if the rank's filter matches none.
     */
    struct net_iface *(*iface_open)(const struct nic_request *request, char *reason);
    void (*iface_close)(struct net_iface *iface);

    /* Optional. Without them, the transport can access all host memory, and no GPU memory. */
    struct net_region *(*region_open)(struct net_iface *iface, const struct region_request *request,
                                      char *reason);
    void (*region_close)(struct net_region *region);

    /* Optional. `iface` is that of the first rank to open. Links are closed before their comm. */
    bool (*comm_open)(struct net_comm *comm, struct net_iface *iface, char *reason);
    void (*comm_close)(struct net_comm *comm);

    /* Optional. Runs on every poll, after that poll's posts. Returns whether it did work. */
    bool (*progress)(struct net_comm *comm);

    /* Optional. Makes a watch fire on new work, before the worker sleeps. Returns false if work is ready. */
    bool (*arm)(struct net_comm *comm);

    /* Optional. Closing drops unfinished transfers, and the link must access no memory afterwards. */
    void (*link_open)(struct net_link *link);
    void (*link_close)(struct net_link *link);

    /* Must accept any number, even before the link is ready. Each queue has at most 256 in flight. */
    void (*post)(struct net_link *link, struct net_transfer *transfer);

    /* Optional. The time since anything was received. Without it, only completions count as activity. */
    uint32_t (*idle_ms)(struct net_link *link);

    /* Optional, for a transport that dials. Whether one of its sockets is stalled, and to replace them all.
     */
    bool (*is_stalled)(struct net_link *link);
    void (*redial)(struct net_link *link);

    /* Optional. Whether every transfer that has landed here has been acknowledged to its sender. Once the
     * last rank has left, this is called until it holds, and then the link closes (daemon/rma/leave.c). */
    bool (*acks_are_sent)(struct net_link *link);

    /* Optional. Receives the other end's control messages: in order, aligned to 8, and untrusted. */
    void (*on_message)(struct net_link *link, const void *message, size_t size);

    /* Optional. Takes over a non-blocking socket that either end has dialled. */
    void (*on_connect)(struct net_link *link, uint32_t stream, int socket);
};

#define TRANSPORT(id, name, ...) extern const struct transport transport_##name;
#include "daemon/net/transports.def"

/* By enum transport_kind. */
extern const struct transport *const transports[TRANSPORT_COUNT];

/* Returns the best transport between nodes among the `offered` bits, or the one within a node. -1 if none. */
int transport_choose(bool between_nodes, uint32_t offered);
