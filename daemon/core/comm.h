/* Communicators and their ranks on this node, as data. bootstrap/membership.c creates and frees them. */
#pragma once

#include <net/if.h>

#include "daemon/core/client.h"
#include "ipc/address.h"
#include "ipc/monotonic.h"
#include "ipc/status_page.h"

/* A rank on this node whose process is connected. */
struct local_rank {
    TAILQ_ENTRY(local_rank) link;
    uint64_t serial; /* ascending along `local_ranks` */
    struct client *client;
    uint64_t id; /* chosen by the client; `member_id` in messages */
    struct comm *comm;
    uint32_t slot;              /* index in comm->slots */
    struct status_page *status; /* shared; the client may change it at any time */
    char *backend, *bus_id;
    int device;
    struct timeline *timeline; /* daemon/recorder; NULL at first */

    /* For server/stalls.c. */
    int64_t warning_ms, deadlock_ms; /* as in Join */
    bool waits_long;

    struct notification node_table; /* queued when a communicator of several nodes forms */
    uint32_t nodes_sent;

    struct contribution *contribution; /* set while it is in an allgather */
    int64_t since;                     /* when it joined, or entered its latest allgather */
    bool asks_missing;                 /* it has asked which ranks it is waiting for */

    struct table regions; /* by row */
    uint32_t row_end;     /* one past the highest row ever used */
    bool imports_enabled;
    const uint64_t *region_table;
};

struct rank_slot {
    uint32_t rank; /* in the communicator */
    Ferry__RankReport__State state;
    struct local_rank *local_rank; /* NULL unless PRESENT */
    enum failure_cause departure;
    uint64_t process, started;
    int pid;
};

/* A communicator's settings for connections to other daemons. */
struct peer_config {
    uid_t uid;              /* who is charged for its connections */
    struct address address; /* zero if the daemon could not listen */
    char interface[IF_NAMESIZE];
    struct alternates alternates; /* without ports until peer_listen_alternates() */
    uint16_t first_port, last_port;
    int connect_ms, peer_ms; /* FERRY_CONNECT_TIMEOUT and FERRY_PEER_TIMEOUT */
    int restart_ms;          /* FERRY_RESTART_TIMEOUT, but at most the last */
};

/* A unique id, at its root, and every node's listeners (bootstrap/unique_id.h). */
struct id_state {
    struct client *creator; /* while it is connected */
    LIST_ENTRY(comm) link;  /* in the creator's `ids` */
    int pid;
    uint64_t started;
    bool exited;    /* the creator exited with status 0 */
    bool withdrawn; /* no rank is going to use it */
    uint32_t joins; /* local join requests, including refused ones */
    int timeout_ms; /* FERRY_CONNECT_TIMEOUT */
    bool other_version_seen;
    uint32_t other_version;
    struct peer_listener *listener, *alternate_listeners[ADDRESS_ALTERNATES];
    struct timeout *timer;
};

/* Which operations can still complete after a rank is lost (cluster/fail_seq.h). */
struct fail_seq {
    uint64_t last; /* the last completable collective, numbered like the status page's `collective` */
    uint64_t word; /* the error word for later waits; 0 while no rank is lost */
    int64_t since;

    uint8_t *failed;      /* a bit for each rank that has failed; NULL while none has */
    int64_t failed_since; /* when the latest failure became known */
};

/* The latest diagnosis of a long wait (server/stalls.c). It goes when the wait ends, and stays after a
 * failure. */
struct stall {
    const char *verdict; /* NULL if there is none */
    char *sentence;
    uint32_t culprit; /* or UINT32_MAX */
    struct stall_watch *watch;
};

struct comm {
    TAILQ_ENTRY(comm) link;
    uint64_t serial;                       /* ascending along `comms` */
    uint64_t id, alias;                    /* see comm_alias() */
    uint64_t job;                          /* equal for a communicator and its splits */
    uint8_t secret[PROTOCOL_SECRET_BYTES]; /* from the unique id; authenticates joins */
    uint8_t key[PROTOCOL_SECRET_BYTES];    /* derived when it forms; authenticates all later connections */
    uint8_t salt[PROTOCOL_SECRET_BYTES];   /* from which, with `secret`, the key is derived */
    char *name;
    struct idle_comms *idle; /* the idle list of the user who created it */

    bool formed;
    char *failure; /* set if it can never form */
    Ferry__Refusal__Kind failure_kind;
    bool resumed;             /* it formed under an earlier daemon */
    struct stopwatch absence; /* time since it was resumed, for ranks that have not reconnected */

    bool is_root;
    struct id_state id_state;
    struct peer_config peer_config;
    struct bootstrap_root *bootstrap_root; /* while forming, on the root's node */
    struct root_client *root_client;       /* while forming, on any other node */
    struct cluster *cluster; /* once formed across several nodes, until this node is no longer needed */
    LIST_HEAD(, data_connect) data_connects;
    LIST_HEAD(, spare_id) spare_ids;
    struct missing_poll *missing_poll;
    struct rank_home *homes; /* by rank; NULL unless some node has ranks of several jobs */

    struct fail_seq fail_seq;
    struct stall stall;
    uint64_t inside_ns, stalls; /* of this node's ranks: time in operations, and long waits */

    uint64_t round; /* allgathers completed */
    uint32_t ranks; /* on all nodes; 0 until the first has joined */

    /* This node's ranks: in order of joining until it forms, then in rank order. */
    uint32_t local_size, present; /* slots, and those that are connected */
    struct rank_slot slots[LIMIT_LOCAL_RANKS];
};

/* The communicators with a connected rank, and those ranks. */
extern TAILQ_HEAD(comm_list, comm) comms;
extern TAILQ_HEAD(local_rank_list, local_rank) local_ranks;
extern struct table comms_by_alias; /* also the idle ones */

#define COMM_EACH_LOCAL_RANK(comm, each)                                                                     \
    for (uint32_t each##_rank = 0; each##_rank < (comm)->local_size; each##_rank++)                          \
        if (((each) = (comm)->slots[each##_rank].local_rank))

/* Also finds recently ended communicators, so that their ids cannot be used again. */
struct comm *comm_find(uint64_t alias);

/* Such as "rank 2 (host a, pid 4711) died". The caller frees it. */
char *slot_describe_departure(const struct comm *comm, uint32_t index);

/* A local rank's rank in the communicator. */
uint32_t global_rank(const struct local_rank *local_rank);

/* Converts a rank from a status page, which is a slot unless it has RANK_OF_JOB. */
uint32_t job_rank_of(const struct comm *comm, uint32_t rank);

/* Whether two ranks of a process are the only ones of their communicators on one device. Then one's waits are
 * taken to hold up the other. */
bool ranks_share_device(const struct local_rank *one, const struct local_rank *other);
