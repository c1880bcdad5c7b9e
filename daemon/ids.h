/* The ids that this daemon is the root of: who made each, and for how long other daemons must be able to
 * call. */
#pragma once

#include "daemon/client.h"

struct comm;

struct id_state {
    struct client *maker;  /* while it is connected */
    LIST_ENTRY(comm) link; /* in the maker's `ids` */
    int pid;
    uint64_t started;
    bool exited;    /* the maker has, with status 0 */
    bool withdrawn; /* no rank is going to use it */
    uint32_t joins; /* on this node, refused ones too */
    int timeout_ms; /* FERRY_CONNECT_TIMEOUT */
    bool other_version_called;
    uint32_t other_version;
    struct door *door;
    struct timeout *timer;
};

const char *ids_serve_invite(struct client *client, const Ferry__Invite *invite);

/* Fails the communicators whose ids the client made and that have not formed, unless it exited normally. */
void ids_forget(struct client *client);

/* A rank of this node asks to join a communicator that has not formed. */
void id_note_join(struct comm *comm, const Ferry__Join *join);

/* Has the communicator keep a door open, in place of any other. Takes over the hold. */
void id_keep_door(struct comm *comm, struct door *door);

/* Closes the door, now or later, if the communicator's state allows. Call it whenever that has changed. */
void id_review(struct comm *comm);

/* The id was passed to ncclCommInitRankScalable, whose ranks have met under another. */
void id_withdraw(struct comm *comm);

/* A daemon that speaks another version has called to bring ranks. It cannot prove that, so this only limits
 * how long the ranks may take. */
void id_note_other_version(struct comm *comm, uint32_t version);

void id_free(struct comm *comm);
