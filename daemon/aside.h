/*
 * Work for one client that may take any time, and so is kept off the control thread: closing a descriptor
 * that the client chose, pinning its memory, and unmapping it. Each client's runs in order on a thread of its
 * own, which exists only while there is some. All of these functions are for the control thread.
 */
#pragma once

#include "daemon/account.h"

/* Memory up to this size is given back in about the time that handing it to a thread takes under load. */
#define ASIDE_QUICK_BYTES (64 << 20)

struct aside;

/* Takes over the account's charges, and keeps them until all work has ended. */
struct aside *aside_open(void *owner, struct account account);

/* Drops the owner's reference. From then on, waits that a signal can end are cut short. */
void aside_abandon(struct aside *aside);

/* For what may outlive the owner. */
struct account *aside_account(struct aside *aside);

struct aside *aside_get(struct aside *aside);
void aside_put(struct aside *aside);

/* Calls `work` aside, and then `done` here, with NULL if the owner has gone. Either may be NULL. */
void aside_run(struct aside *aside, void (*work)(void *argument), void (*done)(void *owner, void *argument),
               void *argument);

/* Closes a descriptor from the client, or -1, and charges for it meanwhile. Returns whether that is done. */
bool aside_close(struct aside *aside, int fd);

/* The same for a connected Unix socket, in which the client's descriptors may still be queued. */
void aside_hang_up(struct aside *aside, int socket);
