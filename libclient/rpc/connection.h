/*
 * A process's connections to daemons. One goes to its own job's daemon, its home. A rank whose communicator
 * another job's daemon serves uses a connection to that one. Everything here needs the session's lock.
 */
#pragma once

#include <poll.h>

#include "ipc/limits.h"
#include "ipc/location.h"
#include "ipc/monotonic.h"
#include "ipc/protocol.h"
#include "ipc/table.h"

struct connection {
    struct connection *next; /* the list starts at `home_connection` */
    size_t guests;           /* members that have moved to it */

    bool connected;            /* and the daemon has answered the hello */
    uint64_t epoch;            /* differs each time that any connection is made */
    uint64_t node;             /* the daemon's identity */
    struct table segments;     /* that the daemon has been sent, by serial */
    struct allgather *partial; /* the result that is being received */

    /* The rest is for connection.c. */
    int socket;
    struct location location;
    bool wanted;                 /* a call waits for the daemon */
    struct stopwatch connecting; /* times the current attempt; zeros if there is none */
    struct stopwatch absence;    /* the time without a daemon; likewise */
    int64_t retry_at, respawn_at;
    char reason[LOCATION_ERROR_BYTES]; /* why the latest try failed */

    uint64_t failed_at; /* session.failures when an attempt was last given up */
    char failure[LOCATION_ERROR_BYTES];
    int failure_errno;

    struct queued_request *first, *last;
    size_t queued_count, queued_fds;
    uint32_t unacked_fds;
};

extern struct connection home_connection;

/* Counts one more guest at the named daemon of this machine. Returns NULL, with errno, if that cannot be. */
struct connection *connection_visit(const char *daemon);

/*
 * Sends or queues a request without blocking. While disconnected it does nothing, since all state is
 * announced on reconnecting. The caller keeps its descriptors. Returns false, with errno set, if it cannot
 * queue.
 */
bool connection_send(struct connection *connection, const Ferry__Request *request, const int *fds,
                     size_t fd_count);

/* Whether so many requests are queued that callers should wait before sending more, if they can. */
bool connection_is_backlogged(const struct connection *connection);

/* For the service thread: connects and flushes, and may release the lock. Fills in what to poll, in the order
 * of the list, and returns when to call it again. */
int64_t connections_progress(struct pollfd watched[static LIMIT_PROCESS_DAEMONS], size_t *count);

/* For the service thread, without the lock. Only that thread changes the list. */
void connections_receive(const struct pollfd *watched, size_t count);

/* For a forked child. */
void connections_reset_in_child(void);
