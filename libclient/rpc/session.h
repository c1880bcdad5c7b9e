/* What the files of the session layer share. Outside this folder, only libclient/reg includes it. */
#pragma once

#include <pthread.h>

#include "ipc/address.h"
#include "ipc/frame.h"
#include "ipc/location.h"
#include "ipc/protocol.h"
#include "ipc/table.h"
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
        int32_t maker_pid;
        uint32_t scope; /* of NCCL_COMM_ID's IPv6 address */
    };
    uint64_t ancestor; /* of a child: the `comm` of its first ancestor */
    uint64_t maker_started;
    char maker_host[32]; /* cut short if need be */
};

/* See member_warning_start(). */
struct wait_warning {
    const char *call;
    int64_t due; /* 0 if there is nothing more to say */
    bool asked;  /* the daemon, which has until `due` to answer */
};

/* A rank of this node. */
struct local_peer {
    uint32_t rank;
    uint64_t started;
    bool gone;
    uint8_t departure;

    /* For liveness.c. */
    const struct status_page *status; /* the rank's own, or NULL */
    int departed_polls;               /* since it was found gone, up to a limit */
    enum failure_cause cause;
};

/* A node. */
struct member_node {
    uint64_t identity;
    struct address address;
    char host[LIMIT_NAME_BYTES];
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
    /* One that has LEFT stays until a daemon confirms that, so that it can tell the next. */
    enum { MEMBER_NEW, MEMBER_JOINING, MEMBER_JOINED, MEMBER_FAILED, MEMBER_LEFT } state;
    bool cancelled, aborted;
    struct status_page *status;
    int status_fd;
    bool status_taken;

    struct unique_id id;
    struct unique_id spare_ids[PROTOCOL_SPARE_IDS];
    size_t spare_id_count;
    struct id_server *id_server; /* of rank 0 under NCCL_COMM_ID, while it joins */
    bool id_is_fetched;          /* from that with a secret, and no daemon has been sent it yet */
    int leader;                  /* of a child */
    struct wait_warning warning;
    uint32_t rank, ranks;
    int device;
    char name[LIMIT_NAME_BYTES], backend[LIMIT_NAME_BYTES], bus_id[LIMIT_NAME_BYTES];
    char comm_id[17];
    uint8_t key[PROTOCOL_SECRET_BYTES];

    ncclResult_t (*check)(void *context); /* see member_watch(); NULL once the join is over */
    void *check_context;

    bool multi_node; /* other daemons take part in its join */
    struct member_peer *peers;
    struct member_node *node_table;
    uint32_t nodes;
    struct local_peer local_peers[LIMIT_LOCAL_RANKS];
    uint32_t local_rank, local_ranks;
    int wait_polls, setup_polls; /* for liveness.c: how long it has waited while a neighbour was gone */

    /* How the join or exchange under way ended. */
    bool answered;
    ncclResult_t call_result;
    char refusal[2 * LIMIT_REASON_BYTES];

    uint64_t exchanges;
    const struct exchange_item *item; /* while in an exchange */
    bool exchange_is_local;
    struct exchange *result;
    bool abandoned_exchange; /* it gave up an exchange */

    const struct member_handlers *handlers; /* or NULL */
    void *context;
    bool notifying; /* the service thread is in `handlers->notify` */

    struct network *network; /* while it is open */
    int traffic_class;       /* plus 1; 0 for none */
    char probe_reason[LIMIT_REASON_BYTES];
    int probe_error;
};

/* The lock guards this and every member. It is never held while waiting, or around a handler or a task. */
extern struct session {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    unsigned forks;
    uint64_t process; /* 0 until the service thread runs */
    int wake_fd;
    struct service_task *tasks;

    bool connected; /* and greeted */
    uint64_t epoch; /* counts greetings */
    uint64_t node;
    struct table own_nodes;       /* the identities that this process's daemons have had */
    bool wanted;                  /* a call waits for a daemon */
    bool made_id;                 /* an id has been made */
    struct address fixed_address; /* of NCCL_COMM_ID, if an init has used one */

    struct table id_requests; /* that await the daemon's answer, by the id's `comm` */
    struct table members;     /* by number */
    uint64_t numbers;

    int doorbells;         /* an epoll set of the networks' lines, or -1 */
    struct reply *replies; /* that their calls await */
    uint64_t calls;
} session;

/* service.c */

/* Has forked children start afresh. Call it before the first use of `session`. */
void session_prepare(void);

/* Starts a thread that takes no signal. Returns 0 or an errno. */
int session_thread_start(pthread_t *thread, void *(*run)(void *argument), void *argument);

/* These need the lock. */
ncclResult_t session_start(void);
void session_wake(void);

/* connection.c */

/* These need the lock. */

/* Has the service thread find or start a daemon, unless there is one. Sets *mark, for session_wait(). */
ncclResult_t session_connect(uint64_t *failures);

/* Sleeps until something changes. Fails if since *mark a daemon could not be had, or `member` is cancelled.
 */
ncclResult_t session_wait(const struct member *member, uint64_t failures);
ncclResult_t session_wait_until(const struct member *member, uint64_t failures, int64_t until);

/*
 * Sends or queues a request, without waiting. With no daemon it does nothing, as the next will be told how
 * things stand. The caller keeps its descriptors. Returns false, with errno set, if there is no room to
 * queue.
 */
bool session_send(const Ferry__Request *request, const int *fds, size_t fd_count);

/* Whether so much is queued that a caller who may wait should. */
bool session_is_backlogged(void);

/* For the service thread: connects and flushes, perhaps releasing the lock meanwhile. Returns when to call it
 * again, and says what to poll. */
struct pollfd;
int64_t connection_progress(struct pollfd *watch);

/* For the service thread, without the lock. */
void connection_receive(void);

/* For a forked child. */
void connection_reset_in_child(void);

/* launch.c */

/* Copies the environment for spawn_daemon(), since the application may change it while that runs. */
void spawn_save_environment(void);

/* Returns 0 once some daemon holds the place, or a negative errno with a `fault` of LOCATION_ERROR_BYTES. */
int spawn_daemon(const struct location *location, char *fault);

/* unique_id.c */

ncclResult_t unique_id_read(const ncclUniqueId *id, struct unique_id *fields);
bool unique_id_is_readable(const struct unique_id *fields);
bool unique_id_is_fixed(const struct unique_id *fields);

/* Each gives the member an id whose secret takes FERRY_COMM_SECRET, if set, to derive from the public one. */
ncclResult_t unique_id_make_public(struct member *member, struct unique_id *public);
ncclResult_t unique_id_adopt_public(struct member *member, const struct unique_id *public);

/* These need the lock. The messages point into `session` and into the id. */
void unique_id_on_reply(const Ferry__IdCreated *invited);
Ferry__NetOptions wishes_read(void);
Ferry__IdCreator maker_of(struct unique_id *fields);

/* fixed_id.c */

/* Sets the id's address from the value of NCCL_COMM_ID. */
ncclResult_t fixed_id_parse(const char *setting, struct unique_id *id);

/* Replaces the member's fixed id by an ordinary one. After the join, call fixed_id_close(). */
ncclResult_t fixed_id_resolve(struct member *member);
void fixed_id_close(struct member *member);

/* warning.c. These need the lock. */

/* session_wait() for a join or an exchange, with the member's warning when that is due. */
ncclResult_t member_wait(struct member *member, uint64_t failures);
void warning_on_missing(const Ferry__Missing *missing);
void warning_print_if_due(struct member *member, const char *awaited);

/* directory.c. These need the lock. */

void directory_on_nodes(const Ferry__NodeTable *directory);

/* Completes a member's knowledge of its peers, or refuses it and returns false. */
bool directory_finish(struct member *member, const Ferry__LocalGroup *roster);

/* member.c and exchange.c. The service thread calls these with the lock held. */

void members_announce(void);
void members_on_disconnect(void);

/* Ends the join or exchange under way. */
void member_fail_call(struct member *member, ncclResult_t call_result, const char *text);
void member_on_joined(const Ferry__Joined *joined);
void member_on_refusal(const Ferry__Refusal *refusal);
void member_on_left(uint64_t number);

void exchange_announce(const struct member *member);
void exchange_on_gathered(const Ferry__AllgatherGlobal *gathered);
void exchange_on_shared(const Ferry__AllgatherLocal *shared, struct frame_fds *fds);
void exchange_on_finished(uint64_t number);
void exchange_discard_partial(void);

/* Needs the lock. */
void member_set_handlers(struct member *member, const struct member_handlers *handlers, void *context);

/* These take the lock themselves. The first waits for a running handler, and must precede member_free(). */
void member_clear_handlers(struct member *member);
void member_notify(uint64_t number, const Ferry__Notification *notification, struct frame_fds *fds);

/* Fails for a member of the process that this one was forked from. */
ncclResult_t member_check_own(const struct member *member);

/* liveness.c. These need the lock. */

/* Whether the member is in a collective set-up call, a neighbour is gone, and the daemon has not answered. */
bool liveness_ends_setup(const struct member *member);

/* Fails if so, naming the neighbour. */
ncclResult_t liveness_check_setup(const struct member *member);

/* Shows the neighbours that a joined member has left, and stops monitoring them. */
void liveness_leave(struct member *member);

/* network.c, for the service thread. Only the last takes the lock itself. */

void network_on_reply(const Ferry__NetworkReply *message);
void networks_on_disconnect(void);
void network_announce(struct member *member);
void networks_serve(void);
