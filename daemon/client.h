/* A connection from a process on this node, and what the daemon has to tell it. */
#pragma once

#include <sys/queue.h>

#include "daemon/aside.h"
#include "daemon/daemon.h"
#include "ipc/frame.h"
#include "ipc/protocol.h"
#include "ipc/table.h"

/*
 * Something that a client is due to hear. It is part of the object that it tells of and becomes a frame only
 * when the socket has room, so a client that does not read costs nothing for objects that come and go.
 */
struct notice {
    TAILQ_ENTRY(notice) link;
    struct client *client; /* while queued */
    /* Returns false, to be called again, as soon as client_send() does. */
    bool (*send)(struct client *client, struct notice *notice);
};

struct client {
    LIST_ENTRY(client) link;
    struct account account;
    int pid;
    uint64_t started; /* see process_started() */
    uint64_t process;
    bool greeted; /* it has said hello */

    struct table members;  /* by the client's numbers */
    struct table segments; /* by serial */
    char *segment_refusal; /* why the latest that was refused is not cached */
    struct survey *survey;
    LIST_HEAD(, comm) ids; /* that it made, and that have not formed */
    bool exiting;          /* it has said that it is ending with status 0 */

    struct aside *aside;
    unsigned awaited; /* tasks aside, until whose end it is not read */

    int socket, pidfd;
    struct event *readable, *writable, *ended;
    TAILQ_HEAD(, notice) notices;
    size_t unreceipted; /* descriptors */
    bool blocked;       /* waits for `writable` */
    bool overflowed;
    int lingered_ms; /* since its connection ended */
};

LIST_HEAD(client_list, client);
extern struct client_list clients;

/* Takes over an accepted, non-blocking socket. */
void client_open(int socket);

/* Whether `viewer` may see what belongs to `owner`. */
bool client_sees(const struct client *viewer, const struct client *owner);

/* Like aside_run(), and takes no request from the client until `done`, whose owner is the client or NULL. */
void client_await(struct client *client, void (*work)(void *argument),
                  void (*done)(struct client *client, void *argument), void *argument);

/* Closes, aside, the descriptors that were not taken. Returns whether that is done. */
bool client_close_fds(struct client *client, struct frame_fds *fds);

/* Queues the notice behind all others. If it was queued already, it loses its place. */
void notice_post(struct notice *notice, struct client *client,
                 bool (*send)(struct client *client, struct notice *notice));
void notice_cancel(struct notice *notice);

/* For a notice's `send`. */
bool client_send(struct client *client, const Ferry__Notice *message, const int *fds, size_t fd_count);

/* Queues a copy of a message that the client asked for. One that lets too many pile up is disconnected. */
void client_reply(struct client *client, const Ferry__Notice *message);

/* The same without a limit, for a message that only undoes what the client was sent before. */
void client_tell(struct client *client, const Ferry__Notice *message);

void client_refuse(struct client *client, uint64_t member, Ferry__Refusal__Kind kind, const char *text);
