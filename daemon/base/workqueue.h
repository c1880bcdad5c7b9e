/*
 * A per-client queue for work that may block: closing a client's descriptor, pinning its memory, unmapping
 * it. Items run in order on a thread that exists only while there is work. Call these from the control
 * thread.
 */
#pragma once

#include "daemon/base/account.h"

/* Freeing up to this much memory takes about as long as handing it to a thread under load. */
#define WORKQUEUE_QUICK_BYTES (64 << 20)

struct workqueue;

/* Takes over the account's charges, and keeps them until all work has ended. */
struct workqueue *workqueue_open(void *owner, struct account account);

/* Drops the owner's reference. Interruptible waits in the remaining work are then ended by a signal. */
void workqueue_abandon(struct workqueue *queue);

/* The account for resources that may outlive the owner. */
struct account *workqueue_account(struct workqueue *queue);

struct workqueue *workqueue_get(struct workqueue *queue);
void workqueue_put(struct workqueue *queue);

/* Runs `work` on the queue's thread, then `done` on the control thread. Either may be NULL, as is `owner`
 * once abandoned. */
void workqueue_run(struct workqueue *queue, void (*work)(void *argument),
                   void (*done)(void *owner, void *argument), void *argument);

/* Closes a client's descriptor (or -1), charging for it until then. Returns whether it is closed already. */
bool workqueue_close_fd(struct workqueue *queue, int fd);

/* The same for a connected Unix socket, in which the client's descriptors may still be queued. */
void workqueue_close_socket(struct workqueue *queue, int socket);
