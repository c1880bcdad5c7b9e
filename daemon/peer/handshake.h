/* Opens TCP connections on which both daemons prove that they know a secret, without sending it. */
#pragma once

#include "daemon/base/account.h"
#include "daemon/peer/listener.h"
#include "daemon/peer/message.h"

/* How long an address may take to accept a connection, if there are others to try. */
enum { PATIENCE_MS = 1200 /* for one retransmitted SYN */, ALTERNATE_PATIENCE_MS = 400 };

/* Which daemon to connect to, and for what. */
struct connect_request {
    Ferry__PeerHello__Purpose purpose;
    struct address address;
    /* Tried in turn with `address` while that does not answer. Path 0 is `address`, and 1 the first of these.
     */
    struct alternates alternates;
    uint32_t first_path;
    int patience_ms; /* for `address` to accept the connection; 0 for the usual */
    int delay_ms;    /* before the first attempt */
    uint64_t target, alias;
    uint8_t secret[PROTOCOL_SECRET_BYTES];
    uint32_t node, tag, epoch;
    struct peer_config config;
    int timeout_ms;
    enum {
        RETRY_NEVER,         /* fail if the port is closed, or the daemon does not know the communicator */
        RETRY_FOR_RESTART,   /* retry in those cases, for config.restart_ms */
        RETRY_UNTIL_TIMEOUT, /* or for longer */
        RETRY_FOREVER,       /* and wait without limit for the daemon to learn of the communicator */
    } retry;
};

/* The result of handshake_connect(). Valid only during the callback. */
struct connect_result {
    int socket;       /* non-blocking, and owned by the callback; or -1 */
    int timeout_ms;   /* the peer's */
    uint64_t started; /* the peer's, which tells one daemon of a node from the next */
    uint32_t path;
    const char *why;
    bool silent;  /* it timed out */
    bool refused; /* by one of this daemon's limits */
};

/* What this layer asks of those above. server/events.c fills it in. */
extern struct peer_events {
    /* Returns the secret that the peer must prove, and sets this end's timeout. Otherwise NULL, with *reject.
     */
    const uint8_t *(*find_secret)(const Ferry__PeerHello *hello, int *timeout_ms,
                                  Ferry__Challenge__Reject *reject);
    /* Takes over an authenticated socket. */
    void (*accept)(const Ferry__PeerHello *hello, int socket);
    void (*wrong_version)(const Ferry__PeerHello *hello);
    bool (*address_in_use)(uid_t uid, struct address address);
} peer_events;

struct handshake;

/* Calls `done` once, from the event loop, and then frees the handshake. */
struct handshake *handshake_connect(const struct connect_request *request,
                                    void (*done)(void *context, const struct connect_result *result),
                                    void *context);

/* Takes NULL. */
void handshake_cancel(struct handshake *handshake);

/* Takes over an accepted socket, and passes it to peer_events.accept once it has authenticated. */
void handshake_accept(int socket);

/* Retries the incoming connections that are parked waiting for this communicator. */
void handshakes_resume(uint64_t alias);

/* Why incoming connections were dropped. */
enum drop { DROP_SILENT, DROP_CUT_SHORT, DROP_MALFORMED, DROP_UNKNOWN, DROP_UNAUTHENTICATED, DROP_COUNT };

extern struct peer_stats {
    uint64_t connects, accepts, dropped[DROP_COUNT]; /* connections */
    uint64_t open;                                   /* excluding data sockets */
    uint64_t sent, sent_bytes;                       /* excluding handshakes and heartbeats */
} peer_stats;

/* Charges an account for its socket, at most once. Returns NULL, or the limit's message. */
const char *peer_socket_charge(struct account *account);
void peer_socket_refund(struct account *account);
