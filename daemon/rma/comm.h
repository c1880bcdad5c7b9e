/*
 * The RMA layer's state.
 *
 *   rma_comm   a communicator on this node
 *   endpoint   one of its local ranks, with its queues and the memory under its keys
 *   nic        one of its NICs, with a worker that runs the queues of the ranks that use it
 *   link       the connection to one node, which may be this one, with its exports and imports (link.h)
 *   path       the part of a link between one NIC here and one there, which the transport runs
 *
 * A NIC, with its queues and paths, is protected by its worker's lock. The control thread takes all of a
 * communicator's at once (rma_lock), so a worker may read what only that thread changes, such as endpoints
 * and their keys. The rest is protected by links_lock(), which a worker takes inside its own lock. Puts do
 * without that, since each NIC caches the imports and exports that it uses.
 */
#pragma once

#include <pthread.h>

#include "daemon/cluster/data_sockets.h"
#include "daemon/core/comm.h"
#include "daemon/rma/memory.h"
#include "ipc/bounce.h"
#include "ipc/monotonic.h"
#include "proto/network.pb-c.h"

struct rma_link;

/* NICs. */

/* What other threads have left for a NIC's worker. */
enum nic_news {
    NEWS_ANY = 1,     /* only that it should poll again */
    NEWS_MESSAGE = 2, /* in its inbox */
    NEWS_KEYS = 4,    /* its caches may hold keys that have been dropped */
    NEWS_FAILURE = 8, /* a link has failed */
};

struct rma_nic {
    struct net_comm net;
    struct net_comm fallback; /* for TCP, once a path needs it */
    struct poller poller;
    struct rma_comm *rma;
    uint32_t index;
    bool is_spare;                 /* then it has no queues, and is polled with its rank's NIC */
    bool is_cut_off;               /* for failover.c: no probe from it or its backup has got through lately */
    struct rma_nic *next_spare;    /* the list of those */
    struct nic_traffic *traffic;   /* which identifies the NIC */
    uint64_t put_bytes, get_bytes; /* not yet added to that */
    _Atomic unsigned news;
    STAILQ_HEAD(path_messages, path_message) inbox; /* under links_lock() */
    TAILQ_HEAD(, rma_queue) queues;
    struct table paths;            /* by node and remote NIC */
    struct table imports, exports; /* caches, which hold references */
    int64_t checked;               /* when timeouts were last checked */
};

/* Endpoints. */

struct spare_nic {
    struct nic_ref *nic_ref;
    struct rma_nic *nic;
    uint32_t shift; /* as in nic_request. Spares with the same shift are paired, so as to stay on a rail. */
};

struct rma_endpoint {
    struct rma_comm *rma;
    uint32_t rank;
    struct nic_ref *nic_ref;
    struct rma_nic *nic;
    struct spare_nic spares[BACKUP + 1];
    uint32_t spare_count; /* not counting the backup */
    bool backup_reaches_gpu;
    struct status_page *status; /* NULL once it is closed */
    bool resuming;
    bool delivering;               /* it is closed, but its queues are still draining */
    int64_t deliver_until;         /* or 0 */
    bool holding;                  /* it is closed, but keeps KEY_BUFFERED */
    uint32_t held_extent;          /* no receiver wants an earlier one */
    struct stopwatch held_silence; /* of the link to that extent's receiver */
    uint64_t revoked;              /* 0, or the error word with which the rank revoked its buffers */
    char *details;                 /* NULL, or the rank's description of that error */
    struct table keys;
    struct watch doorbell;
    struct bounce_job *slots[BOUNCE_SLOTS];
    TAILQ_HEAD(, bounce_job) waiting[2]; /* for a slot: peers' jobs, and its own */
};

enum adds_mode { ADDS_BY_NIC, ADDS_PAUSED, ADDS_BY_CPU };

struct rma_comm {
    uint32_t node, nodes;
    struct account account; /* of its first rank's user */
    pthread_mutex_t links_lock;
    size_t references; /* its communicator, and deferred calls; atomic */
    struct comm *comm; /* control thread only; NULL once only the links remain to be closed */
    bool resumed;
    int timeout_ms; /* FERRY_PEER_TIMEOUT */

    uint32_t ranks;
    uint32_t *node_of;
    /* Each node's ranks as an ascending list, which ends at `ranks`. By node, and by rank. */
    uint32_t *first_rank, *next_rank;
    _Atomic uint8_t *gone; /* by rank: 0, or the FAILURE_PEER_ cause */
    uint64_t serials;

    enum transport_kind kind;
    const struct transport *transport; /* NULL until a rank opens */
    struct rma_nic *nics[LIMIT_COMM_NICS];
    uint32_t nic_count;
    const struct nic_traffic
        *rank_nics[LIMIT_LOCAL_RANKS]; /* for spares.c: what each local rank will choose */
    uint64_t workers;                  /* the set of theirs */
    struct worker *worker;             /* the first NIC's, which also serves the links' control sockets */
    struct rma_link *_Atomic *links;   /* by node, made on first use */
    SLIST_HEAD(replaced_links, rma_link) replaced; /* until nothing refers to them */
    LIST_HEAD(, rma_link) pending;
    _Atomic size_t pending_count;
    struct table endpoints; /* by rank; closed ones stay */
    TAILQ_HEAD(, rma_queue) queues;
    SLIST_HEAD(, early_stream) early; /* sockets that arrived before any rank opened */
    uint8_t *streams;                 /* by node: sockets charged for, until its link is replaced */
    char *refusal;                    /* why an early socket was refused */

    /* See failover.h. */
    int failover_ms;          /* FERRY_FAILOVER_TIME, or 0 if there is no failover */
    struct nic_ref *fallback; /* TCP, if RDMA traffic may move there */
    LIST_HEAD(, failover) failovers;
    _Atomic uint64_t failover_count;
    enum adds_mode adds; /* to this node's ranks */
    struct event *failover_timer;
    int64_t failover_ticked;
    int failover_tick_ms;

    /* For leave.c, on the control thread. */
    uint32_t delivering, holding; /* endpoints */
    struct event *leave_timer;
    struct stopwatch flushing;
};

/* comm.c */

/* For the control thread. rma_comm_get() creates it if need be. */
struct rma_comm *rma_comm_get(struct comm *comm);
struct rma_comm *rma_comm_find(const struct comm *comm);

/* For the control thread. Finds or starts a rank's NIC. Returns NULL, or why the transport cannot start. */
const char *rma_comm_start(struct rma_comm *rma, enum transport_kind kind, struct nic_ref *nic_ref,
                           unsigned user, struct rma_nic **nic);

/* For the control thread, without the lock. Detach from the communicator first; the end may be later. */
void rma_comm_detach(struct rma_comm *rma);
void rma_comm_end(struct rma_comm *rma);

/* Translates a rank's own cause of departure into the value for `gone`. */
uint8_t gone_of(enum failure_cause cause);

void rma_lock(struct rma_comm *rma);
void rma_unlock(struct rma_comm *rma);

/* It is recursive. The control thread has no need of it under rma_lock(). */
static inline void links_lock(struct rma_comm *rma)
{
    pthread_mutex_lock(&rma->links_lock);
}

static inline void links_unlock(struct rma_comm *rma)
{
    pthread_mutex_unlock(&rma->links_lock);
}

/* Asks the control thread to dial the link's node. */
void rma_dial(const struct rma_link *link, uint32_t tag);

/* Ask the control thread for data_route_search(), or failover_run(). */
void rma_reroute(struct rma_comm *rma, uint32_t node);
void rma_failover_wake(struct rma_comm *rma);

/* Ask the control thread to warn that the node is silent, or that a connection to it has been replaced. */
void rma_warn_silent(struct rma_comm *rma, uint32_t node);
void rma_warn_reset(struct rma_comm *rma, uint32_t node);

/* The cluster dials only for a node that has a rank, or what one has left behind. */
bool rma_can_dial(const struct rma_comm *rma);

/* Returns NULL if the rank has not opened, or has closed. */
struct rma_endpoint *endpoint_find(const struct rma_comm *rma, uint32_t rank);
struct rma_endpoint *endpoint_open(struct rma_comm *rma, uint32_t rank, struct nic_ref *nic_ref,
                                   struct rma_nic *nic, struct status_page *status, int doorbell);
void endpoint_set_error(struct rma_endpoint *endpoint, uint64_t word);

/* nic.c */

/* Only RDMA NICs are told apart. Other transports have one NIC in a communicator, and one path in a link. */
static inline bool transport_has_paths(const struct transport *transport)
{
    return transport->info->capabilities & TRANSPORT_CAP_RDMA;
}

/* For the control thread, without the lock. Returns NULL with a `reason`. */
struct rma_nic *nic_get(struct rma_comm *rma, struct nic_ref *nic_ref, unsigned user, char *reason);

/* With the lock. Adds a NIC that the worker of `owner` serves. Returns NULL with a `reason`. */
struct rma_nic *nic_add_spare(struct rma_nic *owner, struct nic_ref *nic_ref, char *reason);

/* For the end of the rma_comm, once its links are broken and its queues freed. */
void nic_free(struct rma_nic *nic);

/* Any thread may call these. */
void nic_notify(struct rma_nic *nic, enum nic_news news);
void nics_notify(struct rma_comm *rma, enum nic_news news);

/* spares.c, for the control thread. None of this can fail: a rank does without what it cannot have. */

/* `request` is the one that gave the endpoint its own NIC. */
void spares_open(struct rma_endpoint *endpoint, struct nic_request request);

/* Prepares for failover, with a backup NIC, and with TCP if the ranks offer that. */
void backups_open(struct rma_endpoint *endpoint, struct nic_request request, const Ferry__NetworkOpen *open);

/* Any worker may call this. NULL unless the NIC is one of the rank's spares. */
const struct spare_nic *endpoint_spare(const struct rma_endpoint *endpoint, const struct rma_nic *nic);

/* The first three follow their namesakes in memory.c, and the last precedes memory_finish(). */
void spare_memory_new(struct rma_memory *memory, const struct rma_endpoint *endpoint, struct client *client,
                      const Ferry__KeyAdd *add);
bool spare_memory_lacks_pins(const struct rma_memory *memory);
void spare_memory_pin(struct rma_memory *memory);
void spare_memory_finish(struct rma_memory *memory, bool wanted);

/* leave.c */

/* For the control thread, with the lock: closes the rank's endpoint, if any, and tells peers. */
void rma_leave(struct rma_comm *rma, struct local_rank *local_rank, enum failure_cause cause);

/* buffered.c */

/*
 * For the control thread, with the lock, several times a second once a `holding` endpoint has delivered its
 * queues. Drops its buffered sends and returns true if no receiver can want them.
 */
bool buffered_try_release(struct rma_endpoint *endpoint);

/* requests.c */

void key_refund(struct account *account, const struct rma_memory *memory);

/* revoke.c */

/* Whether an untrusted error word has a cause and a rank that are valid on every node. */
bool error_cause_is_valid(const struct rma_comm *rma, uint64_t word);

/* For the control thread. */
void revoke_buffers(struct rma_endpoint *endpoint, uint64_t word, const char *details);
void revoke_on_abort(struct rma_endpoint *endpoint);

/* Fails the link and returns true if the endpoint has revoked that memory. NULL stands for any memory. */
bool revoke_fails_link(struct rma_link *link, const struct rma_endpoint *endpoint,
                       const struct rma_memory *memory);

/* bounce_target.c. All but bounce_on_doorbell() need links_lock(). */

const char *bounce_on_request(struct rma_link *link, const Ferry__BounceRequest *message);
void bounce_on_doorbell(struct watch *watch, uint32_t events);
void bounce_clear_link(struct rma_link *link);
void bounce_clear_endpoint(struct rma_endpoint *endpoint);

/* Whether the rank has yet to finish a command that nobody waits for any more. */
bool bounce_has_cancelled(const struct rma_endpoint *endpoint);

/* stats.c */

/* Bytes that went through one NIC. Workers add to them atomically, and they are never freed. */
struct nic_traffic {
    struct nic_traffic *next;
    char *nic;
    uint64_t put_bytes, get_bytes;
    _Atomic uint64_t failovers;
    _Atomic size_t ranks; /* endpoints whose own NIC it is */
    struct {
        pthread_mutex_t lock;
        int64_t ns, updated;
        int paths;
    } share; /* see traffic.c */
};

struct nic_traffic *traffic_get(const char *nic);
Ferry__NicReport nic_describe(struct nic *nic, enum transport_kind kind);
