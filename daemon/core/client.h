/* A connection from a process on this node, and the queue of notifications for it. */
#pragma once

#include <sys/queue.h>

#include "daemon/base/blocking_queue.h"
#include "daemon/base/daemon.h"
#include "ipc/frame.h"
#include "ipc/protocol.h"
#include "ipc/table.h"

/* A pending message to a client. It is embedded in the object that it describes and is packed only when the
 * socket has room, so a client that does not read costs no memory for short-lived objects. */
struct notification {
    TAILQ_ENTRY(notification) link;
    struct client *client; /* while queued */
    /* Returns false as soon as client_send() does, and is then called again later. */
    bool (*send)(struct client *client, struct notification *notification);
};

/* What the server does with a client. */
struct client_handlers {
    /* Returns NULL, or a protocol error that ends the connection. It may take descriptors out of `fds`. */
    const char *(*serve)(struct client *client, const Ferry__Request *request, struct frame_fds *fds);
    /* Frees all that the client's requests created, which cancels the notifications embedded in it. */
    void (*closed)(struct client *client);
};

struct client {
    LIST_ENTRY(client) link;
    const struct client_handlers *handlers;
    struct account account;
    int pid;
    uint64_t started; /* see process_started() */
    uint64_t process;
    bool said_hello;

    struct table local_ranks; /* by id */
    struct table guests;   /* its ranks that have moved to another daemon, by id (bootstrap/shared_node.h) */
    struct table segments; /* by serial */
    char *segment_refusal; /* why the last refused segment was not cached */
    struct remote_query *query;
    bool long_waits;       /* some rank of it has `waits_long` */
    LIST_HEAD(, comm) ids; /* unique ids that it created, whose communicators have not formed */
    bool exiting;          /* it has announced an exit with status 0 */

    struct blocking_queue *blocking_queue;
    unsigned blocking_calls; /* client_run_blocking() calls in progress; reading is paused meanwhile */

    int socket, pidfd;
    struct event *readable, *writable, *ended;
    TAILQ_HEAD(, notification) notifications;
    size_t unacked_fds; /* sent and not yet acknowledged */
    bool blocked;       /* waits for `writable` */
    bool overflowed;
    int lingered_ms; /* time spent waiting for blocking work after the process exited */
};

LIST_HEAD(client_list, client);
extern struct client_list clients;

/* Takes over an accepted, non-blocking socket. */
void client_open(int socket, const struct client_handlers *handlers);

/* Whether `viewer` may see what belongs to `owner`. */
bool client_may_see(const struct client *viewer, const struct client *owner);

/* Like blocking_queue_run(), but reads no requests until `done`, which gets NULL if the client has closed. */
void client_run_blocking(struct client *client, void (*work)(void *argument),
                         void (*done)(struct client *client, void *argument), void *argument);

/* Closes the descriptors left in `fds` through the blocking queue. Returns whether all are closed already. */
bool client_close_fds(struct client *client, struct frame_fds *fds);

/* Appends the notification to the client's queue, moving it if it was queued already. */
void notification_post(struct notification *notification, struct client *client,
                       bool (*send)(struct client *client, struct notification *notification));
void notification_cancel(struct notification *notification);

/* Sends one frame. Only for a notification's `send`. */
bool client_send(struct client *client, const Ferry__Notification *message, const int *fds, size_t fd_count);

/* Queues a copy of a reply. A client that leaves too many unread is disconnected. */
void client_reply(struct client *client, const Ferry__Notification *message);

/* Like client_reply() without the limit, for messages that only undo an earlier one. */
void client_notify(struct client *client, const Ferry__Notification *message);

void client_refuse(struct client *client, uint64_t member_id, Ferry__Refusal__Kind kind, const char *text);
