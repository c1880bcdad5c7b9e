/* An authenticated connection to another daemon. It carries PeerMsg messages, and heartbeats when idle. */
#pragma once

#include <event2/buffer.h>

#include "daemon/peer/handshake.h"

struct peer_conn;

struct conn_loss {
    const char *why;
    bool silent;    /* it timed out */
    bool connected; /* the handshake had completed */
    bool reset;     /* by the network or by either kernel, so the peer may be alive */
    bool closed;    /* by the peer's daemon or its exit; or it was reset, if a write has seen that */
    bool refused;   /* by one of this daemon's limits */
    bool heard;     /* something had arrived since the handshake */
};

struct conn_handlers {
    /*
     * May take ownership of parts of the message. Returns NULL, or a protocol error that ends the connection.
     */
    const char *(*received)(void *owner, Ferry__PeerMsg *message);
    /* The connection has failed, and has been freed. */
    void (*lost)(void *owner, const struct conn_loss *loss);
};

/* These functions never call a handler directly. Messages sent during the handshake are queued. */

struct peer_conn *conn_connect(const struct connect_request *request, const struct conn_handlers *handlers,
                               void *owner);

/* Takes over an authenticated socket. With NULL handlers, the caller can only send and close. */
struct peer_conn *conn_accept(int socket, const Ferry__PeerHello *hello, const struct peer_config *config,
                              const struct conn_handlers *handlers, void *owner);

/* Gives an open connection a new owner. */
void conn_set_handlers(struct peer_conn *conn, const struct conn_handlers *handlers, void *owner);

bool conn_is_connected(const struct peer_conn *conn);
void conn_send(struct peer_conn *conn, const Ferry__PeerMsg *message);

/* Raises the limit on messages that the peer has not read, from LIMIT_PEER_UNREAD_BYTES. */
void conn_allow_unread(struct peer_conn *conn, size_t bytes);

/* For an owner that replaces a connection before it fails. */
struct conn_watchers {
    /* An outgoing connection's handshake has completed. The socket stays the connection's. */
    void (*connected)(void *owner, const struct connect_result *result);
    /* The peer's kernel has acknowledged nothing for another CONN_STALL_MS. A stopped daemon's still does. */
    void (*stalled)(void *owner);
    /* The peer has been silent for silence_warning_ms(). */
    void (*silent)(void *owner);
};

enum { CONN_STALL_MS = 1000 };

void conn_watch(struct peer_conn *conn, const struct conn_watchers *watchers);

/* Whether the handshake has completed, and nothing has arrived for silence_warning_ms(). */
bool conn_is_silent(const struct peer_conn *conn);

/* Gives a silent connection the time to recover from an outage that has ended. */
void conn_extend_timeout(struct peer_conn *conn);

/* Keeps the daemon running until all sent data is acknowledged, or the connection fails. */
void conn_flush_before_exit(struct peer_conn *conn);

/* Closes the connection, which may be NULL. Queued messages are still delivered, unless `abruptly`. */
void conn_close(struct peer_conn *conn, bool abruptly);

/* Messages that are packed once, and sent on any number of connections without a copy. */
struct msg_batch {
    struct evbuffer *frames;
    size_t count;
};

void batch_add(struct msg_batch *batch, const Ferry__PeerMsg *message);
/* Leaves the batch empty. */
void batch_free(struct msg_batch *batch);
void conn_send_batch(struct peer_conn *conn, const struct msg_batch *batch);
