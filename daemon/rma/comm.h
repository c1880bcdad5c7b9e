/*
 * The RMA layer's state.
 *
 *   rma_comm   a communicator on this node
 *   endpoint   one of its local ranks, with its queues and the memory under its keys
 *   nic        one of its NICs, with a worker that runs the queues of the ranks that use it
 *   link       the connection to one node, which may be this one, with its exported and imported memory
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
#include "daemon/net/transport.h"
#include "ipc/bounce.h"
#include "ipc/monotonic.h"
#include "proto/network.pb-c.h"

/*
 * Besides its own, a rank may stripe over this many spare NICs, which no other rank needs. One more spare is
 * its backup, which may be any other NIC, and is used only after a failure (failover.h).
 */
enum { MAX_SPARES = 7, BACKUP = MAX_SPARES, BACKUP_SHIFT = 1000 };

/* Memory. */

/* A counted reference to an iface. Only the control thread changes the count. */
struct nic_ref {
    const struct transport *transport;
    struct net_iface *iface;
    struct nic_traffic *traffic;
    size_t references;
};

/* The part of a key that lies in one segment. */
struct memory_extent {
    uint64_t start, size; /* as offsets in the key */
    char *host;
    struct net_region *region;
    uint64_t address; /* in the region's address space */
    struct segment_mapping *mapping;
    struct pin *pin;
};

struct rma_memory {
    _Atomic size_t references; /* its key, links that it is exported on, caches, and one for all `uses` */
    _Atomic size_t accesses;   /* peers' transfers that a transport is in the middle of */
    size_t uses;               /* its rank's operations in flight, which one worker counts */
    uint32_t rank, key;
    uint64_t export_id; /* never reused in the communicator */
    uint64_t size;
    uint64_t address; /* the owner's */
    enum memory_kind kind;
    struct rma_memory *spares[BACKUP + 1]; /* the same bytes as pinned for each spare NIC, or NULL */
    struct rma_memory *ledger;             /* its rank's, referenced; or NULL */
    uint32_t charged_uses, extent_count;
    struct memory_extent extents[];
};

struct import_extent {
    uint64_t start, size, address;
    uint8_t packed_rkey[PACKED_RKEY_BYTES];
};

/* A peer's key, as imported over a link. Once it is ready, each NIC works with a copy of its own. */
struct rma_import {
    size_t references; /* the link's table, and copies; of a copy, the NIC's cache and operations in flight */
    struct rma_import *original; /* of a copy */
    struct rma_path *path;       /* of a copy, once it has been used */
    struct rma_link *link;
    uint32_t rank, key;
    uint32_t nic;                  /* the index of its rank's, on that node */
    uint32_t shift;                /* of a spare NIC's import; see struct spare_nic */
    struct rma_import *next_spare; /* the list of those, which the original owns */
    enum { IMPORT_REQUESTED, IMPORT_EARLY, IMPORT_MISSING, IMPORT_READY } state;
    int64_t answered;
    uint64_t export_id, size;
    uint32_t misalignment;
    enum memory_kind kind;
    uint32_t extent_count;
    struct import_extent *extents;
    struct import_extent ledger; /* of its rank; its size is 0 if there is none */
};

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

/* Links. */

/* What a path has carried, as in a LinkSample. Its worker writes these, and the control thread reads them. */
struct path_totals {
    uint64_t bytes, busy, busy_bytes, timed, delay;
};

struct path_traffic {
    struct path_totals totals;
    uint32_t rank, peer;
    uint32_t posted, large; /* transfers so far, and large ones in flight */
    int64_t opened, busy_since;
    struct path_samples *samples; /* the control thread's; NULL at first */
};

enum path_kind {
    PATH_MAIN,
    PATH_FALLBACK, /* over TCP, in place of RDMA */
    PATH_PROBE,    /* which this end has opened to test the two NICs */
    PATH_PROBED,   /* the other end's */
};

struct rma_path {
    struct net_link net;
    const struct transport *transport;
    struct rma_link *link;
    struct rma_nic *nic;
    uint32_t remote; /* the index of the NIC at its other end */
    enum path_kind kind;
    bool closed;
    struct path_traffic traffic;
    uint32_t charged; /* sockets of a fallback */
    SLIST_ENTRY(rma_path) entry;

    uint64_t completions;
    char *fault; /* why it will complete nothing more, or NULL */
    struct {
        int64_t checked, ms;
        uint64_t completions;
    } stall; /* for timeout.c */

    struct {
        uint64_t serial;
        struct net_transfer transfer;
        struct import_extent target;
    } probe;
};

/* What carries the traffic between two NICs, the best first. Only a pair of spares can do without. */
enum way { WAY_OWN, WAY_BACKUPS, WAY_OWN_BACKUP, WAY_PEERS_BACKUP, WAY_TCP, WAY_NONE };

struct detour {
    uint32_t nic, remote;
    enum way way;
};

enum adds_mode { ADDS_BY_NIC, ADDS_PAUSED, ADDS_BY_CPU };

struct link_socket {
    struct watch watch;
    struct rma_link *link; /* NULL while it has no socket */
    struct evbuffer *input;
    uint64_t position; /* of its next message */
    bool was_read, was_written, write_failed;
};

/* Positions count the bytes of all messages that one end has sent, over any socket. */
struct link_control {
    struct link_socket sockets[2];
    struct link_socket *writer; /* or NULL */
    struct evbuffer *output;    /* all that has not been acknowledged */
    uint64_t start;             /* the position of that */
    size_t written;             /* how much of it the writer has had */
    uint64_t received, ack_sent;
    unsigned redials;
    bool was_reset;
};

/* A link is closing until each worker has closed its paths. Once broken, it waits briefly for a message that
 * explains the failure, and then reports it. Or else it is replaced by a new one. */
enum link_state { LINK_OPEN, LINK_FAILING, LINK_CLOSING, LINK_BROKEN, LINK_REPORTED, LINK_REPLACED };

/* What resume.c needs to pair a link with the one at its other end, and to replace it. */
struct link_epoch {
    uint32_t number;
    uint32_t next;     /* once it fails: the number of the link that is to replace it, or 0 for none */
    uint64_t started;  /* of the daemon at the other end, once a socket has told; else 0 */
    int64_t opened_ms; /* on the monotonic clock */
    uint32_t futile;   /* the links just before it that ended at once, having received nothing */
    bool has_streams;  /* those that the communicator counts for the node are its own */
    bool is_asked_for; /* the other end has the next link already */
    SLIST_ENTRY(rma_link) entry; /* once it has been replaced */
};

struct rma_link {
    struct rma_comm *rma;
    uint32_t node;
    const struct transport *transport;
    SLIST_HEAD(, rma_path) paths; /* closed ones stay */
    _Atomic enum link_state state;
    int64_t broken_at;
    char *why;
    uint64_t error_cause; /* an error word */

    /* See failover.h. If one detour is TCP, all the link's traffic takes that. */
    struct detour *detours;
    uint32_t detour_count;
    bool over_tcp;
    _Atomic bool draining;
    struct link_drain {
        int left_ms;
        bool sent, received;
    } drain;
    uint64_t pong;
    struct {
        _Atomic enum adds_mode mode; /* of this end's */
        _Atomic bool asked;
        bool has_paused, peer_has_paused;
    } adds;

    struct link_epoch epoch;
    struct link_control control;
    LIST_ENTRY(rma_link) pending; /* while it needs polling */
    bool is_pending;

    struct table exports;     /* rma_memory, by export id */
    struct table imports;     /* rma_import, by rank and key */
    struct table bounce_jobs; /* requested by the other end, by id */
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

/* path.c */

/* For the NIC's worker. Opens the path if need be, or returns NULL if the link has failed. */
struct rma_path *path_open(struct rma_nic *nic, struct rma_link *link, uint32_t remote, enum path_kind kind);

static inline struct rma_path *path_get(struct rma_nic *nic, struct rma_link *link, uint32_t remote)
{
    return path_open(nic, link, remote, PATH_MAIN);
}

/* Some memory of a rank, as one of its NICs reaches it. It may have been removed since. */
struct probe_target {
    bool is_known;
    uint32_t rank, nic;
    struct import_extent extent;
};

/* For the control thread. Opens a new path, and posts one empty transfer. */
struct rma_path *path_probe(const struct spare_nic *from, struct rma_link *link,
                            const struct probe_target *target);
void path_close(struct rma_path *path);
void path_free(struct rma_path *path);

/* For the control thread. Takes over a socket that a transport has dialled. */
void paths_adopt(struct rma_link *link, uint32_t tag, int socket);

/* Under links_lock(). Closes those of one worker, or with NULL all. Returns whether none is left open. */
bool paths_close(struct rma_link *link, const struct worker *worker);

/* Under links_lock(). Passes a message to the transport, on the thread of the NIC that it is for. */
const char *paths_on_message(struct rma_link *link, const Ferry__LinkMessage *message);
void paths_take_messages(struct rma_nic *nic);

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

/* memory.c. All but the last three are for the control thread. */

struct nic_ref *nic_ref_open(enum transport_kind kind, const struct nic_request *request, char *reason);
void nic_ref_put(struct nic_ref *nic_ref);

/*
 * Memory is created in three steps, which share a `reason` that starts empty. memory_pin() is slow, so it
 * runs on the client's own thread. memory_finish() either frees the memory and returns false, or succeeds and
 * may leave in `reason` why a dma-buf has become MEMORY_BOUNCED.
 */
struct rma_memory *memory_new(struct client *client, struct nic_ref *nic_ref, const Ferry__KeyAdd *add,
                              char *reason);
bool memory_lacks_pins(const struct rma_memory *memory);
void memory_pin(struct rma_memory *memory, char *reason);
bool memory_finish(struct rma_memory *memory, const char *reason);

void memory_put(struct rma_memory *memory);
const struct memory_extent *memory_extent(const struct rma_memory *memory, uint64_t offset);

/* Returns NULL unless the range is host memory within one extent. */
void *memory_address(const struct rma_memory *memory, uint64_t offset, uint64_t size);

/* Returns NULL unless that is an aligned word of the ledger, which may be NULL. */
static inline uint64_t *ledger_word(const struct rma_memory *ledger, uint64_t offset)
{
    return ledger && offset % 8 == 0 ? memory_address(ledger, offset, 8) : NULL;
}

/* Whether it is the application's memory, and a transport can access it without the rank's help. */
static inline bool memory_is_exposed(const struct rma_memory *memory)
{
    return memory->key >= KEY_FIRST_FREE && memory->kind != MEMORY_BOUNCED;
}

/* link.c. Those that a worker may call take links_lock() themselves. */

enum { TAG_CONTROL = 0, TAG_TRANSPORT = 1, TAG_END = TAG_TRANSPORT + TRANSPORT_STREAMS };

/* Tags from TAG_END on are for sockets that replace lost ones: a transport's, or this. */
#define TAG_CONTROL_AGAIN (UINT32_MAX - 1)

static inline bool tag_is_control(uint32_t tag)
{
    return tag == TAG_CONTROL || tag == TAG_CONTROL_AGAIN;
}

#define LINK_MESSAGE(which, field, value)                                                                    \
    (&(Ferry__LinkMessage){.base = PROTOBUF_C_MESSAGE_INIT(&ferry__link_message__descriptor),                \
                           .body_case = FERRY__LINK_MESSAGE__BODY_##which,                                   \
                           .field = (value)})

/* Opens the link if need be, and then connects it if `dial` is set. */
struct rma_link *link_get(struct rma_comm *rma, uint32_t node, bool dial);

/* Under links_lock(). The caller enters it in rma->links. */
struct rma_link *link_new(struct rma_comm *rma, uint32_t node, uint32_t epoch, bool dial);
void link_adopt(struct rma_link *link, uint32_t tag, int socket);

/* Returns NULL, or the protocol error. */
const char *link_serve(struct rma_link *link, const Ferry__LinkMessage *message);

/* Has the link polled soon. */
void link_schedule(struct rma_link *link);

/* As in struct transport_events. */
__attribute__((format(printf, 2, 3))) void link_fail(struct rma_link *link, const char *format, ...);
void link_refuse(struct rma_link *link, const char *refusal);

/* Tells the other end that a rank of this node is gone. */
void link_send_gone(struct rma_link *link, uint32_t rank);

/* Whether the link can be closed without losing data that the other end has yet to read. */
bool link_is_flushed(struct rma_link *link);

/* For the control thread. Closes the link now. */
void link_break(struct rma_link *link);
void link_free(struct rma_link *link);
enum poll_result links_poll(struct rma_comm *rma);

static inline bool link_is_local(const struct rma_link *link)
{
    return link->node == link->rma->node;
}

static inline bool link_reaches_gpu(const struct rma_link *link, bool has_backup)
{
    return !link_is_local(link) && !link->over_tcp && (has_backup || !link->detour_count);
}

/* Whether the link's transport can move the memory's bytes, with no help from its owner. */
static inline bool link_reaches(const struct rma_link *link, const struct rma_memory *memory)
{
    return memory->kind == MEMORY_HOST ||
           (memory->kind == MEMORY_DMABUF && link_reaches_gpu(link, memory->spares[BACKUP]));
}

/* resume.c */

/*
 * Like link_fail(), for a fault that may pass. Once the link has closed, a new one replaces it, and queues
 * repeat what they have lost. If that cannot be, the link fails with `why`.
 */
void link_resume(struct rma_link *link, const char *why);

/* Under links_lock(). The other end has a link of that epoch. */
void link_on_epoch(struct rma_link *link, uint32_t epoch);

/* Under links_lock(), for a broken link. Returns whether it has been replaced. */
bool link_try_replace(struct rma_link *link, bool dial);

/*
 * For the control thread, with the lock. Returns the link that a socket is for, which may replace the node's
 * present one. Otherwise closes the socket, and returns NULL.
 */
struct rma_link *link_for_socket(struct rma_comm *rma, const struct data_socket *socket);

/* For the control thread, with the lock. Frees the replaced links that it can. Returns whether any is left.
 */
bool links_sweep(struct rma_comm *rma);

/* control.c. Any thread may send. The rest are for the communicator's first worker, under links_lock(). */

void link_send(struct rma_link *link, const Ferry__LinkMessage *message);
void control_adopt(struct rma_link *link, int fd, bool replaces);

/* For a socket that is about to be closed, since it was dialled for a link before that epoch. */
void control_tell_epoch(int fd, uint32_t epoch);
void control_flush(struct rma_link *link);

/* The link must have a writer. */
bool control_is_flushed(const struct rma_link *link);
void control_close(struct rma_link *link);

/* exports.c */

static inline uint64_t key_name(uint32_t rank, uint32_t key)
{
    return (uint64_t)rank << 32 | key;
}

/* Returns a ready import from the NIC's cache, or NULL. Take a reference to keep it past this poll. */
static inline struct rma_import *import_find(const struct rma_nic *nic, uint32_t rank, uint32_t key)
{
    return table_find(&nic->imports, key_name(rank, key));
}

/* The same memory as its rank's backup NIC reaches it, or NULL. */
static inline const struct rma_import *import_backup(const struct rma_import *import)
{
    while (import && import->shift != BACKUP_SHIFT)
        import = import->next_spare;
    return import;
}

void import_free(struct rma_import *import);

static inline void import_put(struct rma_import *import)
{
    if (import && !--import->references)
        import_free(import);
}

/* Returns how many bytes from there on are contiguous. */
uint64_t import_locate(const struct rma_import *import, uint64_t offset, struct remote_ref *ref);

void key_caches_clear(struct rma_nic *nic);

/* access(), release() and mark() of struct transport_events. */
void *export_access(struct net_link *link, uint64_t export_id, uint64_t offset, uint64_t size, void **hold);
void export_access_end(void *hold);
uint64_t *export_mark(struct net_link *link, uint64_t export_id, uint64_t offset);

/* The rest need links_lock(). */

/* Returns the import in any state, requesting it if need be. If it is ready, that is the NIC's copy. */
struct rma_import *import_get(struct rma_nic *nic, struct rma_link *link, uint32_t rank, uint32_t key);
void import_forget(struct rma_import *import);

const char *exports_on_lookup(struct rma_link *link, const Ferry__KeyName *name);
const char *imports_on_export(struct rma_link *link, const Ferry__KeyExport *exported);
void imports_on_invalidate(struct rma_link *link, const Ferry__KeyName *name);
void exports_on_released(struct rma_link *link, uint64_t export_id);
void imports_forget_rank(struct rma_link *link, uint32_t rank);
void exports_invalidate(struct rma_comm *rma, const struct rma_memory *memory);
void link_clear_keys(struct rma_link *link);

/* revoke.c */

/* Whether an untrusted error word has a cause and a rank that are valid on every node. */
bool error_cause_is_valid(const struct rma_comm *rma, uint64_t word);

/* For the control thread. */
void revoke_buffers(struct rma_endpoint *endpoint, uint64_t word, const char *details);
void revoke_on_abort(struct rma_endpoint *endpoint);

/* Fails the link and returns true if the endpoint has revoked that memory. NULL stands for any memory. */
bool revoke_fails_link(struct rma_link *link, const struct rma_endpoint *endpoint,
                       const struct rma_memory *memory);

/* timeout.c */

/* Call on every poll. */
void link_timeouts_check(struct rma_nic *nic);

/* Under links_lock(). Starts the search for another route if a socket that the worker serves is stalled. */
void link_check_sockets(struct rma_link *link, const struct worker *worker);

/* For a link that nothing waits on. Fails it once repeated calls have found it silent for the timeout. */
void link_probe(struct rma_link *link, struct stopwatch *silence);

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
