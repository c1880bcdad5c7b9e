/*
 * Where a communicator's ranks meet. Each daemon tells the root of its ranks as they join, and the root sends
 * each the roll once all have. The connections then close: the root need have no rank, and has no more to do.
 */
#pragma once

#include "daemon/comm.h"
#include "daemon/peers/channel.h"

/* The root's side, in meeting.c. */

/* A rank of the root's own node has joined, saying that there are `ranks`. The communicator may form or fail
 * from within. */
void meeting_attend(struct member *member, uint32_t ranks);

/* Takes over a caller's socket. */
void meeting_admit(struct comm *comm, const Ferry__Greeting *greeting, int socket);

/* Tells the other nodes of the communicator's `failure`, if any, and ends the meeting. */
void meeting_end(struct comm *comm);

/* The other nodes that have ranks waiting, one a call from a NULL cursor. */
const Ferry__Site *meeting_next_site(const struct comm *comm, const void **cursor);

bool meeting_has_rank(const struct comm *comm, uint32_t rank);

/* The side of another node, in petition.c. */

/* Calls the root, unless that has been done. */
void petition_open(struct comm *comm, const Ferry__Join *join);
void petition_add(const struct member *member);

/* How to ask the root who else has joined. */
struct summons petition_census(const struct comm *comm);

/* Asks the root who has not joined, for missing_deliver(). Returns false if the root has not been reached. */
bool petition_ask_missing(const struct comm *comm);

/* Such as "host a, pid 4711", for the caller to free. NULL for NULL. */
char *maker_describe(const Ferry__Maker *maker);

/* Why a call to a root did not get through, for the caller to free. `maker` may be NULL. */
char *root_describe_unreached(const struct summons *summons, const char *maker, const struct loss *loss);

/* As meeting_end(). */
void petition_end(struct comm *comm);

/* For both. */

/* A member as the root is told of it. It points into itself, and into the communicator. */
struct arrival {
    Ferry__Arrival message;
    Ferry__Site site;
    Ferry__Seat seat, *seats;
};
void arrival_describe(const struct member *member, struct arrival *arrival);

/* Sends the communicator's `failure`, if any, and closes. */
void channel_dismiss(struct channel *channel, const struct comm *comm);
