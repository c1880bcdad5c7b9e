/* What the files behind network.h share. The session's lock guards all of it. */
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
    bool granted; /* by a daemon, so the next is told of it */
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
    bool lost;        /* with its daemon, as only one within a node can be resumed */
    int64_t lost_at;  /* or 0 */
    bool fenced;      /* the daemon has confirmed that */
    bool drained;     /* a fence or an abort has given the queues their moment */
    bool has_windows; /* or has had: keys that peers may name at any time */
    int doorbell;
    struct net_queue *queues[LIMIT_RANK_QUEUES];

    /* These belong to the handlers, which the first key sets. */
    const struct network_handlers *handlers;
    struct table keys;
    uint32_t bouncing_key; /* or 0 */
    pthread_t bouncing_thread;
};

/* The daemon's answer to a call. */
struct reply {
    struct reply *next;
    uint64_t call;
    bool arrived, refused;
    char text[LIMIT_REASON_BYTES]; /* the refusal, or a remark */
    uint32_t transports;
    int lack;
    struct network_info info;
};

/* These need the lock. */

/* Sends a call that wants no reply. `fd` may be -1. */
bool network_send(const struct member *member, Ferry__NetworkCall *call, int fd);

/*
 * Waits for a daemon that is ready for the member's calls. Fails unless the network is open, or if `opening`
 * about to be.
 */
ncclResult_t network_wait_ready(const struct member *member, bool opening);

/*
 * Sends a call and awaits the reply, which has not `arrived` if the daemon was lost first. A refusal is
 * reported as "cannot <deed>".
 */
ncclResult_t network_request(struct member *member, Ferry__NetworkCall *call, int fd, const char *action,
                             struct reply *reply);

/* network_queues.c */

bool queues_announce(const struct member *member);
void queues_fail(struct network *network, uint64_t word);
bool queues_are_drained(struct network *network);
void queues_free(struct network *network);
