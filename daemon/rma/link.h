/* A communicator's links to nodes, with their control sockets and their paths. comm.h says who locks them. */
#pragma once

#include "daemon/rma/comm.h"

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

struct rma_link *link_open_first(struct rma_comm *rma, uint32_t node, bool dial);

/* Opens the link if need be, and then connects it if `dial` is set. */
static inline struct rma_link *link_get(struct rma_comm *rma, uint32_t node_index, bool dial)
{
    struct rma_link *link = rma->links[node_index];
    return link ? link : link_open_first(rma, node_index, dial);
}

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

/* timeout.c */

/* Call on every poll. */
void link_timeouts_check(struct rma_nic *nic);

/* Under links_lock(). Starts the search for another route if a socket that the worker serves is stalled. */
void link_check_sockets(struct rma_link *link, const struct worker *worker);

/* For a link that nothing waits on. Fails it once repeated calls have found it silent for the timeout. */
void link_probe(struct rma_link *link, struct stopwatch *silence);
