/*
 * A per-client queue for work that may block: closing a client's descriptor, pinning its memory, unmapping
 * it. Items run in order on a thread that exists only while there is work. Call these from the control
 * thread.
 */
#pragma once

#include "daemon/base/account.h"

/* Freeing up to this much memory takes about as long as handing it to a thread under load. */
#define BLOCKING_QUEUE_QUICK_BYTES (64 << 20)

struct blocking_queue;

/* Takes over the account's charges, and keeps them until all work has ended. */
struct blocking_queue *blocking_queue_open(void *owner, struct account account);

/* Drops the owner's reference. Interruptible waits in the remaining work are then ended by a signal. */
void blocking_queue_abandon(struct blocking_queue *queue);

/* The account for resources that may outlive the owner. */
struct account *blocking_queue_account(struct blocking_queue *queue);

struct blocking_queue *blocking_queue_get(struct blocking_queue *queue);
void blocking_queue_put(struct blocking_queue *queue);

/* Runs `work` on the queue's thread, then `done` on the control thread. Either may be NULL, as is `owner`
 * once abandoned. */
void blocking_queue_run(struct blocking_queue *queue, void (*work)(void *argument),
                        void (*done)(void *owner, void *argument), void *argument);

/* Closes a client's descriptor (or -1), charging for it until then. Returns whether it is closed already. */
bool blocking_queue_close_fd(struct blocking_queue *queue, int fd);

/* The same for a connected Unix socket, in which the client's descriptors may still be queued. */
void blocking_queue_close_socket(struct blocking_queue *queue, int socket);
