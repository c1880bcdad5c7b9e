/* Opens TCP connections on which both daemons have proven that they know a secret, without sending it. */
#pragma once

#include "daemon/account.h"
#include "daemon/peers/door.h"
#include "daemon/peers/wire.h"

/* Whom to call, and about what. */
struct summons {
    Ferry__Greeting__Purpose purpose;
    struct address address;
    uint64_t callee, alias;
    uint8_t secret[PROTOCOL_SECRET_BYTES];
    uint32_t node, tag;
    struct reach reach;
    int timeout_ms;
    enum {
        INSIST_NEVER,   /* a closed port, or a daemon that does not know the communicator, is the answer */
        INSIST_A_WHILE, /* those are tried again until the timeout */
        INSIST_ALWAYS,  /* and a daemon that does not know it yet may take any time to learn */
    } insist;
};

/* How a call ended. It lasts only for the callback. */
struct outcome {
    int socket;      /* the callback's, non-blocking and read up to the end of the handshake; or -1 */
    int patience_ms; /* the other end's */
    const char *why;
    bool silent;  /* the time ran out */
    bool refused; /* by a limit of this daemon's */
};

struct handshake;

/* Calls back once, and not from within this function. The handshake is then gone. */
struct handshake *handshake_dial(const struct summons *summons,
                                 void (*done)(void *context, const struct outcome *outcome), void *context);

/* Takes NULL. */
void handshake_cancel(struct handshake *handshake);

/* Takes over an accepted socket, and hands it to gate_admit() if all goes well. */
void handshake_answer(int socket);

/* Callers wait a moment for a communicator that is not ready for them. Says that one may now be. */
void handshakes_resume(uint64_t alias);

/* Why callers were dropped. */
enum drop { DROP_SILENT, DROP_CUT_SHORT, DROP_MALFORMED, DROP_UNKNOWN, DROP_UNPROVEN, DROP_COUNT };

extern struct traffic {
    uint64_t dialled, admitted, dropped[DROP_COUNT]; /* connections */
    uint64_t open;                                   /* of those, but for the GIN engine's */
    uint64_t sent, sent_bytes;                       /* messages, but for handshakes */
} traffic;

/* Charges an account for its one connection, unless that has been done. Returns NULL, or why it cannot. */
const char *traffic_charge(struct account *account);
void traffic_refund(struct account *account);
