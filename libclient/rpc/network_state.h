/* The state behind network.h. session.lock guards all of it. */
#pragma once

#include "ipc/bounce.h"
#include "libclient/rpc/network.h"
#include "libclient/rpc/session.h"

#define NETWORK_CALL(which, field, value)                                                                    \
    (&(Ferry__NetworkCall){.base = PROTOBUF_C_MESSAGE_INIT(&ferry__network_call__descriptor),                \
                           .body_case = FERRY__NETWORK_CALL__BODY_##which,                                   \
                           .field = (value)})

struct net_queue {
    struct member *member;
    struct queue_page *page;
    int fd, doorbell;
    uint32_t number;
    bool polled, own_page;
    bool granted; /* a daemon has accepted it, so it is announced again after a restart */
};

/* How the network calls up to the module that adds its keys. Each is called with the lock. */
struct network_handlers {
    bool (*announce)(const struct member *member); /* to a new daemon; false with errno set on failure */
    bool (*bounce)(struct network *network,
                   const struct bounce_cmd *request); /* releases the lock meanwhile */
    void (*close)(struct network *network);           /* likewise */
};

struct network {
    struct network_info info;
    bool lost;            /* its daemon was lost, and no other has resumed it */
    int64_t lost_at;      /* when a daemon last was, or 0 */
    uint64_t revoked;     /* the word of the first network_revoke_access(), for the next daemon; or 0 */
    bool access_revoked;  /* the daemon has confirmed network_revoke_access() */
    bool drained;         /* drain_briefly() has run */
    bool drain_timed_out; /* so the next drain does not wait again */
    bool has_windows;     /* it has ever had keys that peers may access at any time */
    int doorbell;
    struct net_queue *queues[LIMIT_RANK_QUEUES];

    /* These belong to the handlers, which the first key sets. */
    const struct network_handlers *handlers;
    struct table keys;
    uint64_t *ledger; /* the memory under KEY_LEDGER */
    size_t ledger_bytes;
    uint32_t bouncing_key; /* or 0 */
    pthread_t bouncing_thread;
};

/* The daemon's reply to a request. */
struct reply {
    struct reply *next;
    uint64_t call;
    bool arrived, refused;
    char text[LIMIT_REASON_BYTES]; /* why it was refused, or why a probe left out RDMA */
    uint32_t transports;
    int lack;
    struct network_info info;
};

/* These need the lock. */

/* Sends a request that has no reply. `fd` may be -1. */
bool network_send(const struct member *member, Ferry__NetworkCall *call, int fd);

/* Waits until the daemon is connected. Fails unless the network is open or, with `opening`, not yet open. */
ncclResult_t network_wait_ready(const struct member *member, bool opening);

/* Sends a request and waits for the reply. `arrived` stays false if the daemon is lost first. A refusal is
 * reported as "cannot <action>". */
ncclResult_t network_request(struct member *member, Ferry__NetworkCall *call, int fd, const char *action,
                             struct reply *reply);

/* network_queues.c */

bool queues_announce(const struct member *member);
void queues_fail(struct network *network, uint64_t word);
bool queues_are_drained(struct network *network);
void queues_free(struct network *network);
