/* The process's session with its daemon, and the inside of struct member. Only for rpc/ and reg/. */
#pragma once

#include <pthread.h>

#include "ipc/address.h"
#include "ipc/frame.h"
#include "ipc/location.h"
#include "ipc/protocol.h"
#include "ipc/table.h"
#include "libclient/rpc/connection.h"
#include "libclient/rpc/member.h"
#include "libclient/rpc/service.h"

#define NEVER INT64_MAX

/* What an ncclUniqueId holds. Numbers are little-endian. With NCCL_COMM_ID it has only an address. */
struct unique_id {
    char magic[7];
    uint8_t version;
    uint64_t node; /* the root daemon's identity */
    uint64_t comm;
    uint8_t secret[PROTOCOL_SECRET_BYTES];
    struct address address; /* the root daemon's, if it has one */
    union {
        int32_t creator_pid;
        uint32_t scope; /* of NCCL_COMM_ID's IPv6 address */
    };
    uint64_t ancestor; /* for a child: the `comm` of the communicator that it ultimately descends from */
    uint64_t creator_started;
    char creator_host[32]; /* cut short if need be */
};

/* See member_warning_start(). */
struct wait_warning {
    const char *call;
    int64_t due; /* 0 once it has been printed, or if it is off */
    bool asked;  /* the daemon was asked who is missing, and has until `due` to reply */
};

/* A rank of this node. */
struct local_peer {
    uint32_t rank;
    uint64_t started;
    bool departed;
    uint8_t departure;

    /* For liveness.c. */
    const struct status_page *status; /* its status page, or NULL */
    int departed_polls;               /* since its departure was detected; saturates */
    enum failure_cause cause;
};

/* A node of the communicator. */
struct member_node {
    uint64_t identity;
    struct address address;
    char host[LIMIT_NAME_BYTES];
};

/* Packed pieces of a ClusterState. Each fits a frame, and follows its size as a uint32_t. */
struct packed_state {
    uint8_t *data;
    size_t size;
    bool is_short; /* memory ran out */
};

/* How this layer calls up to a rank's registry. All run on the service thread, and must wait for no peer. */
struct member_handlers {
    /* For a notification about regions. It runs without the lock, and may take the descriptors. */
    void (*notify)(void *context, const Ferry__Notification *notification, struct frame_fds *fds);

    /* These run with the lock. The second follows the rank's rejoining, and tells a new daemon its state. */
    void (*disconnected)(void *context);
    void (*announce)(void *context);
};

struct member {
    unsigned forks;  /* session.forks when it was made */
    uint64_t number; /* 0 until it joins */
    /* A member stays in MEMBER_LEFT until a daemon acknowledges that, so that it can tell a restarted one. */
    enum { MEMBER_NEW, MEMBER_JOINING, MEMBER_JOINED, MEMBER_FAILED, MEMBER_LEFT } state;
    bool cancelled, aborted;
    struct connection *connection; /* the home, until the rank moves */
    struct status_page *status;
    int status_fd;
    bool status_taken;

    struct unique_id id;
    struct unique_id spare_ids[PROTOCOL_SPARE_IDS];
    size_t spare_id_count;
    struct id_server *id_server; /* of rank 0 under NCCL_COMM_ID, while it joins */
    bool id_is_fetched; /* the id came from that server with a secret, and is not yet sent to a daemon */
    int leader;         /* of a child */
    struct wait_warning warning;
    uint32_t rank, ranks;
    int device;
    char name[LIMIT_NAME_BYTES], backend[LIMIT_NAME_BYTES], bus_id[LIMIT_NAME_BYTES];
    char comm_id[17];
    uint8_t key[PROTOCOL_SECRET_BYTES], salt[PROTOCOL_SECRET_BYTES];

    ncclResult_t (*check)(void *context); /* see member_watch(); NULL once the join is over */
    void *check_context;

    bool multi_node; /* other nodes' daemons take part in its join */
    struct member_peer *peers;
    struct member_node *node_table;
    struct rank_home *homes; /* by rank; NULL unless some node has ranks of several jobs */
    uint32_t nodes;
    struct local_peer local_peers[LIMIT_LOCAL_RANKS];
    uint32_t local_rank, local_ranks;
    int wait_polls, setup_polls; /* for liveness.c: how long it has waited since a local peer departed */

    /* For resume.c, if there are several nodes. */
    struct packed_state kept_nodes, kept_result, kept_departures;
    uint64_t crossings;  /* all-gathers across nodes whose results it has had */
    bool daemon_is_lost; /* for good, so that its network has failed */

    /* The result of the current join or all-gather. */
    bool answered;
    ncclResult_t call_result;
    char refusal[2 * LIMIT_REASON_BYTES];

    uint64_t allgathers;
    const struct allgather_item *item; /* while in an all-gather */
    bool allgather_is_local;
    struct allgather *result;
    bool abandoned_allgather; /* so its later all-gathers would not match its peers' */

    const struct member_handlers *handlers; /* or NULL */
    void *context;
    bool notifying; /* the service thread is in `handlers->notify` */

    struct network *network; /* while it is open */
    int traffic_class;       /* plus 1; 0 for none */
    char probe_reason[LIMIT_REASON_BYTES];
    int probe_error;
};

/* `lock` guards this and every member. It is never held while waiting, or around a handler or a task. */
extern struct session {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    unsigned forks;
    uint64_t process; /* 0 until the service thread runs */
    int wake_fd;
    struct service_task *tasks;

    uint64_t epochs, failures;    /* how often any connection has been made, and given up */
    struct table own_nodes;       /* the identities that this process's home has had */
    bool made_id;                 /* so stay connected even without members */
    struct address fixed_address; /* of NCCL_COMM_ID, if an init has used one */

    struct table id_requests; /* waiting for the daemon's reply, by the id's `comm` */
    struct table members;     /* by number */
    uint64_t numbers;

    int doorbells;         /* an epoll set of the networks' doorbell sockets, or -1 */
    struct reply *replies; /* that network requests are waiting for */
    uint64_t calls;
} session;

/* service.c */

/* Installs the fork handlers. Call it before the first use of `session`. */
void session_prepare(void);

/* These need the lock. */
ncclResult_t session_start(void);
void session_wake(void);

/* connection.c */

/* These need the lock. */

/* Asks the service thread to find or start the member's daemon, or for NULL the home, unless connected. Sets
 * *failures, for session_wait(). */
ncclResult_t session_connect(const struct member *member, uint64_t *failures);

/* Waits for `changed`. Fails if `member` is cancelled, or connecting has failed since session_connect(). */
ncclResult_t session_wait(const struct member *member, uint64_t failures);
ncclResult_t session_wait_until(const struct member *member, uint64_t failures, int64_t until);

/* process.c. These need the lock. */

/* Reads the environment, so it must run on an application's thread. */
void process_prepare(void);
Ferry__Hello process_hello(void);

/* spawn.c */

/* Copies the environment for spawn_daemon(), since the application may change it while that runs. */
void spawn_save_environment(void);

/* Returns 0 once some daemon serves the location, or a negative errno with a `reason`. */
int spawn_daemon(const struct location *location, char *reason);

/* unique_id.c */

ncclResult_t unique_id_read(const ncclUniqueId *id, struct unique_id *fields);
bool unique_id_is_readable(const struct unique_id *fields);
bool unique_id_is_fixed(const struct unique_id *fields);

/* For NCCL_COMM_ID. Both set the member's id. With FERRY_COMM_SECRET, its secret is derived from that setting
 * and from the secret of `public`, the id that rank 0 sends in the clear. */
ncclResult_t unique_id_make_public(struct member *member, struct unique_id *public);
ncclResult_t unique_id_adopt_public(struct member *member, const struct unique_id *public);

/* These need the lock. The messages point into `session` and into the id. */
void unique_id_on_reply(const Ferry__IdCreated *reply);
Ferry__NetOptions net_options_read(void);
Ferry__IdCreator id_creator_of(struct unique_id *fields);

/* fixed_id.c */

/* Sets the id's address from the value of NCCL_COMM_ID. */
ncclResult_t fixed_id_parse(const char *setting, struct unique_id *id);

/* Replaces the member's fixed id by an ordinary one. After the join, call fixed_id_close(). */
ncclResult_t fixed_id_resolve(struct member *member);
void fixed_id_close(struct member *member);

/* wait_warning.c. These need the lock. */

/* session_wait() for a join or an all-gather, with the member's warning when that is due. */
ncclResult_t member_wait(struct member *member, uint64_t failures);
void warning_on_missing(const Ferry__Missing *missing);
void warning_print_if_due(struct member *member, const char *awaited);

/* rank_table.c. These need the lock. */

void rank_table_on_nodes(const Ferry__NodeTable *table);

/* Completes a member's table of peers. On failure it fails the join, and returns false. */
bool rank_table_finish(struct member *member, const Ferry__LocalGroup *group);

/* resume.c. These need the lock. */

void state_append(struct packed_state *state, const Ferry__ClusterState *piece);
void state_replace(struct packed_state *state, const struct packed_state *from);
void state_clear(struct packed_state *state);

/* Copies the departures on other nodes from the status page, which a member that leaves does not keep. */
void state_keep_departures(struct member *member);

/* Returns a memfd with the state that a new daemon needs, and completes the join. -1 if there is none. */
int state_offer(struct member *member, Ferry__Join *join);

/* Fails a member of several nodes, and its network. */
void member_lose_daemon(struct member *member);

/*
 * Waits while a member of several nodes has no daemon, but may yet get one. A rank that leaves needs one to
 * hold its buffered sends, and to tell other nodes that it was not lost.
 */
void member_await_daemon(uint64_t number);

/* Call it often while the connection is down. Gives up the members that other nodes no longer wait for. */
void members_await_daemon(struct connection *connection);

/* Warns of a new daemon, if it has resumed a communicator of several nodes. */
void members_warn_resumed(const struct connection *connection);

/* member.c and allgather.c. The service thread calls these with the lock held. */

void members_announce(const struct connection *connection);
void members_on_disconnect(const struct connection *connection);

/* Fails the current join or all-gather. */
void member_fail_call(struct member *member, ncclResult_t call_result, const char *text);
void member_on_joined(const Ferry__Joined *joined);
void member_on_moved(const Ferry__Moved *moved);
void member_on_refusal(const Ferry__Refusal *refusal);
void member_on_left(uint64_t number);

void allgather_announce(const struct member *member);
void allgather_on_global(struct connection *connection, const Ferry__AllgatherGlobal *global);
void allgather_on_local(struct connection *connection, const Ferry__AllgatherLocal *local,
                        struct frame_fds *fds);
void allgather_on_done(uint64_t number);
void allgather_discard_partial(struct connection *connection);

/* Needs the lock. */
void member_set_handlers(struct member *member, const struct member_handlers *handlers, void *context);

/* These take the lock themselves. The first waits for a running handler, and must precede member_free(). */
void member_clear_handlers(struct member *member);
void member_notify(uint64_t number, const Ferry__Notification *notification, struct frame_fds *fds);

/* Maps a new sealed memfd, or returns NULL. The caller closes *fd unless it is -1, even after a failure. */
void *shared_page_new(const char *name, size_t size, int *fd);

/* Fails for a member of the process that this one was forked from. */
ncclResult_t member_check_own(const struct member *member);

/* liveness.c. These need the lock. */

/* Whether a set-up call should fail: a local peer has departed, and the daemon has not reported it. */
bool liveness_ends_setup(const struct member *member);

/* Fails if so, naming the peer. */
ncclResult_t liveness_check_setup(const struct member *member);

/* Tells local peers that a joined member has left, and stops monitoring them. */
void liveness_leave(struct member *member);

/* network.c, for the service thread. Only the last takes the lock itself. */

void network_on_reply(const Ferry__NetworkReply *message);
void networks_on_disconnect(const struct connection *connection);
void network_fail(struct member *member);
void network_announce(struct member *member);
void networks_serve(void);
