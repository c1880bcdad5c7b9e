/*
 * What the files of the engine share. All that hangs from a mesh is guarded by its worker's lock.
 *
 *   mesh       a communicator on this node
 *   endpoint   one of its ranks here, with its queues and the memory under its keys
 *   link       the way to one node, this one included, with the memory lent to it and borrowed from it
 */
#pragma once

#include "daemon/comm.h"
#include "daemon/net/transport.h"
#include "ipc/errand.h"
#include "ipc/monotonic.h"
#include "proto/network.pb-c.h"

/* Memory. */

/* A port and its transport. Only the control thread counts references. */
struct berth {
    const struct transport *transport;
    struct port *port;
    struct traffic *traffic;
    size_t references;
};

/* The part of a key that lies in one segment. */
struct piece {
    uint64_t start, size; /* as descriptors count */
    char *host;
    struct net_region *region;
    uint64_t address; /* as the region counts */
    struct mapping *mapping;
    struct pin *pin;
};

struct memory {
    size_t references; /* its key, the links that borrowed it, and what is in flight */
    size_t reached;    /* transfers of peers that a transport is in the middle of */
    uint32_t rank, key;
    uint64_t loan; /* never reused in the mesh */
    uint64_t size;
    uint32_t skew; /* the owner's address, modulo 8 */
    enum memory_kind kind;
    uint32_t charged_uses, piece_count;
    struct piece pieces[];
};

struct remote_piece {
    uint64_t start, size, address;
    uint8_t token[TOKEN_BYTES];
};

/* What is known of a peer's key. */
struct remote {
    size_t references; /* the link's table, and what is in flight */
    struct link *link;
    uint32_t rank, key;
    enum { REMOTE_ASKED, REMOTE_EARLY, REMOTE_MISSING, REMOTE_LENT } state;
    int64_t answered;
    uint64_t loan, size;
    uint32_t skew;
    enum memory_kind kind;
    uint32_t piece_count;
    struct remote_piece *pieces;
};

/* Links. */

struct wire {
    struct watch watch;
    struct link *link; /* NULL while it has no socket */
    struct evbuffer *input;
};

struct link {
    struct net_link net;
    struct mesh *mesh;
    const struct transport *transport;
    /* A broken one waits a moment for news that explains it, and is then judged. */
    enum { LINK_OPEN, LINK_FAILING, LINK_BROKEN, LINK_JUDGED } state;
    int64_t broke;
    char *why;
    uint64_t blame; /* an error word */

    /* Both ends may dial at once. Each writes to its first wire, and reads both. */
    struct wire wires[2];
    struct evbuffer *output;
    LIST_ENTRY(link) due; /* while it needs a turn */
    bool is_due;

    struct table lent;     /* memory, by loan */
    struct table borrowed; /* remotes, by rank and key */
    struct table errands;  /* that the other end runs here, by id */
};

/* Endpoints. */

struct endpoint {
    struct mesh *mesh;
    uint32_t rank;
    struct berth *berth;
    struct status_page *status; /* NULL once it is closed */
    bool resuming;
    bool delivering;       /* it is closed, and its queues are not */
    int64_t deliver_until; /* or 0 */
    uint64_t fence;        /* 0, or the error word with which the rank took its buffers back */
    char *details;         /* NULL, or what it said of that error */
    struct table keys;
    struct watch line;
    struct errand *slots[BOUNCE_SLOTS];
    TAILQ_HEAD(, errand) waiting[2]; /* for a slot: others' errands, and its own */
};

struct mesh {
    struct net_mesh net;
    struct duty duty;
    size_t references; /* its communicator, and chores for the control thread; atomic */
    struct comm *comm; /* the control thread's; NULL once nothing is left but to close the links */
    bool resumed;
    int timeout_ms;  /* FERRY_PEER_TIMEOUT */
    int64_t checked; /* for silence */

    uint32_t ranks;
    uint32_t *node_of;
    uint8_t *gone; /* by rank: 0, or the FAILURE_PEER_ cause */
    uint64_t serials;

    enum transport_kind kind;
    const struct transport *transport; /* NULL until a rank opens */
    struct link **links;               /* by node, made on first use */
    LIST_HEAD(, link) due;
    struct table endpoints; /* by rank; closed ones stay */
    TAILQ_HEAD(, queue) queues;
    SLIST_HEAD(, early_stream) early; /* that came before any rank opened */
    uint8_t *streams; /* by node: how many have been charged for, which is until the mesh ends */
    char *refusal;    /* of one that came early */

    /* leave.c's, on the control thread. */
    uint32_t delivering; /* endpoints */
    struct event *leave_timer;
    struct stopwatch flushing;
};

static inline struct mesh *mesh_of(struct net_mesh *net)
{
    return CONTAINER_OF(net, struct mesh, net);
}

/* mesh.c */

/* For the control thread: the communicator's, made if need be. */
struct mesh *mesh_get(struct comm *comm);
struct mesh *mesh_find(const struct comm *comm);

/* For the control thread. Returns NULL, or why the transport cannot start. */
const char *mesh_start(struct mesh *mesh, enum transport_kind kind, struct berth *berth, unsigned user);

/* For the control thread, without the lock. A mesh parts from its communicator first, and may end later. */
void mesh_detach(struct mesh *mesh);
void mesh_end(struct mesh *mesh);

/* The value for `gone` of a rank that left its own node with that cause. */
uint8_t gone_of(enum failure_cause cause);

void mesh_lock(struct mesh *mesh);
void mesh_unlock(struct mesh *mesh);

/* Has the control thread call peers_dial(). */
void mesh_dial(struct mesh *mesh, uint32_t node, uint32_t tag);

/* Has it call silence_warn(). */
void mesh_warn(struct mesh *mesh, uint32_t node);

/* Returns NULL if the rank has not opened, or has closed. */
struct endpoint *endpoint_find(const struct mesh *mesh, uint32_t rank);
struct endpoint *endpoint_open(struct mesh *mesh, uint32_t rank, struct berth *berth,
                               struct status_page *status, int line);
void endpoint_raise(struct endpoint *endpoint, uint64_t word);

/* leave.c */

/* For the control thread, with the lock: closes the member's endpoint, if any, and tells peers. */
void mesh_leave(struct mesh *mesh, struct member *member, enum failure_cause cause);

/* calls.c */

void key_refund(struct account *account, const struct memory *memory);

/* memory.c. All but the last three are for the control thread. */

struct berth *berth_open(enum transport_kind kind, const struct port_request *request, char *fault);
void berth_put(struct berth *berth);

/*
 * Memory is made in three steps, which share a `fault` that starts empty. Pinning is slow, so it is done
 * aside while the client waits. The last step frees the memory and returns false, or leaves in `fault` why a
 * dma-buf has become MEMORY_SERVED.
 */
struct memory *memory_new(struct client *client, struct berth *berth, const Ferry__KeyAdd *add, char *fault);
bool memory_lacks_pins(const struct memory *memory);
void memory_pin(struct memory *memory, char *fault);
bool memory_finish(struct memory *memory, const char *fault);

void memory_put(struct memory *memory);
const struct piece *memory_piece(const struct memory *memory, uint64_t offset);

/* NULL unless the range is host memory in one piece. */
void *memory_reach(const struct memory *memory, uint64_t offset, uint64_t size);

/* Whether it is the application's, and a transport may touch it without the rank's help. */
static inline bool memory_is_exposed(const struct memory *memory)
{
    return memory->key >= KEY_FIRST_FREE && memory->kind != MEMORY_SERVED;
}

/* link.c */

enum { TAG_WIRE = 0, TAG_TRANSPORT = 1, TAG_END = TAG_TRANSPORT + 64 };

#define LINK_MESSAGE(which, field, value)                                                                    \
    (&(Ferry__LinkMessage){.base = PROTOBUF_C_MESSAGE_INIT(&ferry__link_message__descriptor),                \
                           .body_case = FERRY__LINK_MESSAGE__BODY_##which,                                   \
                           .field = (value)})

/* Opens it if need be, which with `dial` starts a connection. */
struct link *link_get(struct mesh *mesh, uint32_t node, bool dial);
void link_adopt(struct link *link, uint32_t tag, int socket);
void link_send(struct link *link, const Ferry__LinkMessage *message);

/* Takes one message, which is untrusted. Returns NULL, or how it breaks the protocol. */
const char *link_hear(struct link *link, const uint8_t *data, size_t size);

/* Tells the other end that a rank of this node is gone. */
void link_tell_gone(struct link *link, uint32_t rank);

/* Whether closing it would lose nothing that the other end is still to read. */
bool link_is_flushed(struct link *link);

/* Closes it now. It must not be called from its transport. */
void link_break(struct link *link);
void link_free(struct link *link);
enum pace links_turn(struct mesh *mesh);

static inline bool link_is_local(const struct link *link)
{
    return link->net.node == link->mesh->net.node;
}

/* Whether the link's transport can move the memory's bytes, with no help from its owner. */
static inline bool link_reaches(const struct link *link, const struct memory *memory)
{
    return memory->kind == MEMORY_HOST || (memory->kind == MEMORY_DMABUF && !link_is_local(link));
}

/* loans.c */

/* The key, in any state: a peer is asked if need be. It lasts for this turn, unless a reference is taken. */
struct remote *remote_find(struct link *link, uint32_t rank, uint32_t key);
void remote_put(struct remote *remote);
void remote_forget(struct remote *remote);
struct far remote_locate(const struct remote *remote, uint64_t offset, uint64_t *room);

const char *loans_hear_ask(struct link *link, const Ferry__KeyName *name);
const char *loans_hear_loan(struct link *link, const Ferry__Loan *loan);
void loans_hear_revoke(struct link *link, const Ferry__KeyName *name);
void loans_hear_released(struct link *link, uint64_t loan);
void loans_note_gone(struct link *link, uint32_t rank);
void loans_revoke(struct mesh *mesh, const struct memory *memory);
void loans_clear(struct link *link);

/* fence.c */

/* Whether an error word from a rank or a peer is one that the ranks of any node can read. */
bool blame_is_sound(const struct mesh *mesh, uint64_t word);

/* These must not be called from a transport. */
void fence_raise(struct endpoint *endpoint, uint64_t word, const char *details);
void fence_abort(struct endpoint *endpoint);

/* Fails the link, if the endpoint's fence keeps it from that memory of the endpoint's, or with NULL from any.
 */
bool fence_bars(struct link *link, const struct endpoint *endpoint, const struct memory *memory);

/* silence.c */

/* For every turn. */
void silence_check(struct mesh *mesh);

/* errands.c */

const char *errands_hear(struct link *link, const Ferry__Errand *message);
void errands_on_line(struct watch *watch, uint32_t events);
void errands_clear_link(struct link *link);
void errands_clear_endpoint(struct endpoint *endpoint);

/* traffic.c */

/* Bytes that went through one NIC. Workers add to them atomically, and they are never freed. */
struct traffic {
    struct traffic *next;
    char *nic;
    uint64_t put_bytes, get_bytes;
};

struct traffic *traffic_get(const char *nic);
Ferry__NicReport nic_describe(struct nic *nic, enum transport_kind kind);
