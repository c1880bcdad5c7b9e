/*
 * The table behind which a transport moves bytes between nodes, and what the engine offers it in return.
 *
 * The engine checks descriptors, finds both sides' memory, and cuts them into *transfers*, each contiguous on
 * both sides. It learns of a peer's memory by asking the peer's daemon, which closes no region until every
 * node that asked has let go of it or lost its link. So a transport needs no table of keys.
 *
 *   port     a rank's way to the network: its NIC, and its job's protection domain there
 *   region   memory that a port can reach
 *   mesh     one communicator on this node
 *   link     a mesh's connection to one other node; it opens at both ends when either first needs it
 *
 * Calls on NICs and ports come from the control thread, while progress threads run. Calls on regions come
 * from a thread for each client, and may take long. Calls on a mesh and its links, and their watches, come
 * one at a time under its worker's lock, and must not wait.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "daemon/account.h"
#include "daemon/gin/worker.h"
#include "ipc/limits.h"
#include "ipc/queue.h"
#include "ipc/settings.h"

enum {
    TOKEN_BYTES = 32,
    TRANSFER_MOST_BYTES = 4 << 20,
    TRANSPORT_MESSAGE_BYTES = 4096,
};

/* A row of `ferryctl nics`. */
struct nic {
    char name[LIMIT_NAME_BYTES]; /* such as "eth0" or "mlx5_0:1" */
    char provider[LIMIT_NAME_BYTES];
    char address[LIMIT_NAME_BYTES];
    uint32_t megabits; /* per second, or 0 if unknown */
    bool up;
    bool reaches_gpu;
};

/* What a rank asks for. None of it is trusted, and it lasts only for the call. */
struct port_request {
    uint64_t job;          /* equal for a communicator and its splits, and never for two users */
    const char *bus_id;    /* of its GPU, or empty */
    uint32_t local_rank;   /* to spread ranks over equally near NICs */
    const char *interface; /* through which the communicator's streams go */
    int traffic_class;     /* of its config, or negative */
    int timeout_ms;        /* FERRY_PEER_TIMEOUT: an outage that is shorter must not fail a link */
    /* NAME=VALUE for each NCCL_IB_*, FERRY_IB_* and FERRY_TCP_* setting that the rank has set. */
    char *const *settings;
    size_t setting_count;
};

/* The value of one of those, or NULL. */
const char *port_setting(const struct port_request *request, const char *name);

/* The same as a number: its default if it is not there, or else -1. */
int port_number(const struct port_request *request, enum setting setting);

/* A transport's own port starts with this. */
struct port {
    struct nic nic;
    const void *domain; /* ports with the same one share regions; it lasts while any of them does */
};

/* Whole pages of a mapping or of a dma-buf. */
struct region_request {
    void *address; /* or NULL for a dma-buf */
    int fd;        /* of the dma-buf, for this call only */
    uint64_t offset, size;
};

/* A transport's own region starts with this. */
struct net_region {
    uint64_t base;              /* what transfers call its first byte */
    uint8_t token[TOKEN_BYTES]; /* what another node needs to reach it, such as a NIC and a remote key */
};

/* A place in a peer's memory. All of it comes from the peer's daemon. */
struct far {
    uint64_t loan, offset; /* for link_reach() at that end */
    uint64_t address;      /* counted as the region's `base` is */
    const uint8_t *token;
};

/*
 * Transfers of one lane to one rank take effect in the order posted, and a signal after its own data. The
 * engine itself keeps a write from passing a read. They may be reported done in any order.
 */
struct transfer {
    enum { TRANSFER_WRITE, TRANSFER_VALUE, TRANSFER_READ } kind;
    uint32_t lane, rank;
    struct port *port; /* of the rank that posts it */
    uint32_t size;     /* at most TRANSFER_MOST_BYTES; 0 only for a write that signals */

    /* This node's side, unless `size` is 0 or it is TRANSFER_VALUE. */
    void *near; /* NULL in a dma-buf */
    struct net_region *region;
    uint64_t near_address; /* counted as the region's `base` is */
    uint64_t value;        /* for TRANSFER_VALUE, whose 4 or 8 aligned bytes must land whole */
    struct far far;

    /* Never with a read. The word is in host memory. */
    bool signals;
    struct far signal;
    uint64_t signal_add;

    /* The transport's, from post() until transfer_done(). */
    struct transfer *next;
    uint64_t scratch[2];
};

/* The part of the engine's mesh that transports see. */
struct net_mesh {
    struct worker *worker;
    uint32_t node, nodes;
    struct account account; /* of its first rank's user */
    void *state;            /* the transport's */
};

struct net_link {
    struct net_mesh *mesh;
    uint32_t node;
    void *state; /* the transport's */
};

/* A `fault` has LIMIT_REASON_BYTES, and is filled in on failure. Entries marked optional may be NULL. */
struct transport {
    const char *name;

    /* Its adds are not atomic with the CPU's, so it also serves the link of a node to itself. */
    bool adds_within_node;

    /* Peers' transfers land without a call of link_reach(). */
    bool bypasses_daemon;

    /* Optional. Returns how many it put in `nics`. */
    size_t (*nics)(struct nic *nics, size_t most);

    /*
     * Also called, and undone, to probe. A port outlives the regions opened on it, and its meshes. A failure
     * sets errno: ENODEV if no NIC is there or wanted, ENXIO if the rank's filter matches none.
     */
    struct port *(*port_open)(const struct port_request *request, char *fault);
    void (*port_close)(struct port *port);

    /* Optional: without them, it reaches all host memory and no other. */
    struct net_region *(*region_open)(struct port *port, const struct region_request *request, char *fault);
    void (*region_close)(struct net_region *region);

    /* Optional. `port` is the first rank's, and mesh_port() gives the others. Links are closed first. */
    bool (*mesh_open)(struct net_mesh *mesh, struct port *port, char *fault);
    void (*mesh_close)(struct net_mesh *mesh);

    /* Called on every turn, after that turn's posts: starts what was put off. Returns whether it did work. */
    bool (*progress)(struct net_mesh *mesh);

    /* Optional. Sees to it that a watch fires when there is work. Returns false if there is some already. */
    bool (*doze)(struct net_mesh *mesh);

    /* Optional. Closing drops the link's unfinished transfers, and no memory is touched through it after. */
    void (*link_open)(struct net_link *link);
    void (*link_close)(struct net_link *link);

    /* Takes any number, also before the link is ready. A queue has at most 256 in flight. */
    void (*post)(struct net_link *link, struct transfer *transfer);

    /* Optional. Since anything came from the other end. Without it, only a finished transfer counts. */
    uint32_t (*idle_ms)(struct net_link *link);

    /* Optional. Whether the other end has been told of all that has landed here. */
    bool (*is_flushed)(struct net_link *link);

    /* Optional. What the other end passed to link_tell(): in order, aligned to 8, and untrusted. */
    void (*heard)(struct net_link *link, const void *message, size_t size);

    /* Optional. Takes over a non-blocking socket, for which either end called link_dial(). */
    void (*connected)(struct net_link *link, uint32_t stream, int socket);
};

extern const struct transport transport_local, transport_tcp, transport_verbs;

/* By enum transport_kind. */
extern const struct transport *const transports[TRANSPORT_COUNT];

/* What a transport may call, under the worker's lock. None of these calls back into it. */

/* A write has landed and its signal too, or a read is visible to the CPU and the GPU. */
void transfer_done(struct transfer *transfer);

/* The engine closes the link after this turn, and fails what needed it. */
__attribute__((format(printf, 2, 3))) void link_fail(struct net_link *link, const char *format, ...);

/* The same for a limit of this daemon's, which the errors of this node's ranks then name. */
void link_refuse(struct net_link *link, const char *refusal);

/* Sends at most TRANSPORT_MESSAGE_BYTES to the other end's heard(), over an authenticated stream. */
void link_tell(struct net_link *link, const void *message, size_t size);

/* Opens one more authenticated stream, numbered from 0 to 63 by the caller. */
void link_dial(struct net_link *link, uint32_t stream);

/*
 * Checks a peer's `struct far` against what was lent to it. Returns NULL unless it is `size` bytes of host
 * memory that their rank has not taken back. They stay mapped until link_unreach(), which takes `*hold`; pass
 * NULL for use within this call.
 */
struct memory;
void *link_reach(struct net_link *link, uint64_t loan, uint64_t offset, uint64_t size, struct memory **hold);
void link_unreach(struct memory *hold);

/* The port of a rank of this node, or NULL. It lasts as long as the mesh. */
struct port *mesh_port(struct net_mesh *mesh, uint32_t rank);
