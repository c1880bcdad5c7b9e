/* Reads and writes a client's socket without blocking, and detects the client's exit. */
#include "daemon/core/client.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "daemon/base/lifetime.h"
#include "daemon/base/systemd.h"

enum {
    FRAMES_PER_TURN = 64, /* before other clients are served */
    RETRY_MS = 5,
    LINGER_MS = 300,
    CLIENT_DESCRIPTORS = 2,
};

struct client_list clients;

struct packed_notification {
    struct notification notification;
    size_t size, charged;
    uint8_t data[];
};

bool client_may_see(const struct client *viewer, const struct client *owner)
{
    return viewer->account.uid == 0 || viewer->account.uid == owner->account.uid;
}

static void client_wake(struct client *client)
{
    if (!client->blocked)
        event_active(client->writable, EV_WRITE, 0);
}

void notification_cancel(struct notification *notification)
{
    if (notification->client)
        TAILQ_REMOVE(&notification->client->notifications, notification, link);
    notification->client = NULL;
}

void notification_post(struct notification *notification, struct client *client,
                       bool (*send)(struct client *client, struct notification *notification))
{
    notification_cancel(notification);
    notification->client = client;
    notification->send = send;
    TAILQ_INSERT_TAIL(&client->notifications, notification, link);
    client_wake(client);
}

static void on_writable(int socket, short what, void *argument);

/* A full socket signals when it has room. Other kernel shortages do not, so they are retried on a timer. */
static bool send_finish(struct client *client, int result)
{
    if (result == 0)
        return true;
    client->blocked = true;
    event_del(client->writable);
    event_assign(client->writable, node.events, client->socket, result == -EAGAIN ? EV_WRITE : 0, on_writable,
                 client);
    if (result == -EAGAIN)
        must(event_add(client->writable, NULL) == 0);
    else if (result != -EPIPE)
        event_arm(client->writable, RETRY_MS);
    return false;
}

bool client_send(struct client *client, const Ferry__Notification *message, const int *fds, size_t fd_count)
{
    if (fd_count && client->unacked_fds >= PROTOCOL_DESCRIPTOR_WINDOW)
        return false;
    if (!send_finish(client, frame_send(client->socket, &message->base, fds, fd_count)))
        return false;
    client->unacked_fds += fd_count;
    return true;
}

static void packed_free(struct client *client, struct packed_notification *packed)
{
    account_refund(&client->account, RESOURCE_UNREAD_BYTES, packed->charged);
    free(packed);
}

static bool packed_send(struct client *client, struct notification *notification)
{
    struct packed_notification *packed = CONTAINER_OF(notification, struct packed_notification, notification);
    if (!send_finish(client, frame_send_packed(client->socket, packed->data, packed->size, NULL, 0)))
        return false;
    packed_free(client, packed);
    return true;
}

static void packed_post(struct client *client, const Ferry__Notification *message, bool limited)
{
    size_t size = ferry__notification__get_packed_size(message);
    size_t charge = limited ? sizeof(struct packed_notification) + size : 0;
    if (account_charge(&client->account, RESOURCE_UNREAD_BYTES, charge)) {
        client->overflowed = true;
        event_active(client->readable, EV_READ, 0);
        return;
    }
    struct packed_notification *packed = must_alloc(sizeof *packed + size);
    packed->size = ferry__notification__pack(message, packed->data);
    packed->charged = charge;
    notification_post(&packed->notification, client, packed_send);
}

void client_reply(struct client *client, const Ferry__Notification *message)
{
    packed_post(client, message, true);
}

void client_notify(struct client *client, const Ferry__Notification *message)
{
    packed_post(client, message, false);
}

static Ferry__Refusal refusal_of(uint64_t member_id, Ferry__Refusal__Kind kind, const char *text)
{
    Ferry__Refusal refusal = FERRY__REFUSAL__INIT;
    refusal.member_id = member_id;
    refusal.kind = kind;
    refusal.text = (char *)text;
    return refusal;
}

void client_refuse(struct client *client, uint64_t member_id, Ferry__Refusal__Kind kind, const char *text)
{
    Ferry__Refusal refusal = refusal_of(member_id, kind, text);
    client_reply(client, NOTIFICATION(REFUSAL, refusal, &refusal));
}

static void on_writable(int socket, short what, void *argument)
{
    (void)socket, (void)what;
    struct client *client = argument;
    client->blocked = false;
    for (int turn = 0; !TAILQ_EMPTY(&client->notifications); turn++) {
        if (turn == FRAMES_PER_TURN) {
            send_finish(client, -EAGAIN);
            return;
        }
        struct notification *notification = TAILQ_FIRST(&client->notifications);
        notification_cancel(notification);
        if (!notification->send(client, notification)) {
            notification->client = client;
            TAILQ_INSERT_HEAD(&client->notifications, notification, link);
            return;
        }
    }
}

/* Tells the client why it is being disconnected, if the socket has room. */
static void socket_refuse(int socket, uid_t uid, int pid, const char *why)
{
    Ferry__Refusal refusal = refusal_of(0, FERRY__REFUSAL__KIND__SYSTEM, why);
    frame_send(socket, &NOTIFICATION(REFUSAL, refusal, &refusal)->base, NULL, 0);
    if (!node.system || account_may_log(uid))
        client_log_warning("disconnect", uid, pid, "disconnecting pid %d: %s", pid, why);
}

static void client_close(struct client *client)
{
    client->handlers->closed(client);
    for (struct notification *notification = TAILQ_FIRST(&client->notifications), *next; notification;
         notification = next) {
        next = TAILQ_NEXT(notification, link);
        packed_free(client, CONTAINER_OF(notification, struct packed_notification, notification));
    }
    event_free(client->readable);
    event_free(client->writable);
    if (client->ended) {
        event_free(client->ended);
        close(client->pidfd);
    }
    blocking_queue_close_socket(client->blocking_queue, client->socket);
    blocking_queue_abandon(client->blocking_queue);
    account_refund(&client->account, RESOURCE_DESCRIPTORS, CLIENT_DESCRIPTORS);
    LIST_REMOVE(client, link);
    free(client);
    lifetime_hold(false);
}

static void readable_assign(struct client *client, short what, event_callback_fn callback)
{
    event_del(client->readable);
    event_assign(client->readable, node.events, what ? client->socket : -1, what, callback, client);
    if (what)
        must(event_add(client->readable, NULL) == 0);
}

struct blocking_call {
    void (*work)(void *argument);
    void (*done)(struct client *client, void *argument);
    void *argument;
};

static void on_readable(int socket, short what, void *argument);
static void on_ended(int pidfd, short what, void *argument);

static void blocking_run(void *argument)
{
    const struct blocking_call *call = argument;
    if (call->work)
        call->work(call->argument);
}

static void blocking_done(void *owner, void *argument)
{
    struct client *client = owner;
    struct blocking_call *call = argument;
    if (client && !--client->blocking_calls && !client->lingered_ms)
        readable_assign(client, EV_READ | EV_PERSIST, on_readable);
    if (call->done)
        call->done(client, call->argument);
    free(call);
}

void client_run_blocking(struct client *client, void (*work)(void *argument),
                         void (*done)(struct client *client, void *argument), void *argument)
{
    struct blocking_call *call = must_alloc(sizeof *call);
    *call = (struct blocking_call){work, done, argument};
    client->blocking_calls++;
    readable_assign(client, EV_CLOSED, on_ended);
    blocking_queue_run(client->blocking_queue, blocking_run, blocking_done, call);
}

bool client_close_fds(struct client *client, struct frame_fds *fds)
{
    bool closed = true;
    for (size_t i = 0; i < fds->count; i++)
        closed &= blocking_queue_close_fd(client->blocking_queue, fds->list[i]);
    fds->count = 0;
    return closed;
}

static void skip_work(void *socket)
{
    frame_skip((int)(intptr_t)socket);
}

/* The kernel closes the descriptors that did not fit when the frame is consumed, which may block. */
static const char *frame_serve(struct client *client, const Ferry__Request *request, struct frame_fds *fds)
{
    if (fds->lost && fds->count == LIMIT_FRAME_FDS)
        return "a frame with more than 8 descriptors";
    if (fds->lost)
        client_run_blocking(client, skip_work, NULL, (void *)(intptr_t)client->socket);
    else
        frame_skip(client->socket);
    if (request->body_case != FERRY__REQUEST__BODY_FD_ACK)
        return client->handlers->serve(client, request, fds);
    if (request->fd_ack > client->unacked_fds)
        return "an acknowledgement of descriptors that were not sent";
    client->unacked_fds -= request->fd_ack;
    client_wake(client);
    return NULL;
}

/* Serves one frame. Returns 0, -EAGAIN if there is none, or another errno if the connection must end. */
static int client_read(struct client *client)
{
    static uint8_t buffer[LIMIT_FRAME_BYTES];
    ProtobufCMessage *message;
    struct frame_fds fds;
    const char *errmsg = NULL;
    if (client->blocking_calls)
        return -EAGAIN;
    int result = frame_peek(client->socket, &ferry__request__descriptor, buffer, &message, &fds);
    if (result == 0) {
        errmsg = frame_serve(client, (const Ferry__Request *)message, &fds);
        protobuf_c_message_free_unpacked(message, NULL);
    }
    /* Leftover descriptors passed no limit, so stop reading from the client until they are closed. */
    if (!client_close_fds(client, &fds))
        client_run_blocking(client, NULL, NULL, NULL);
    if (result == -EMSGSIZE)
        errmsg = "a frame of more than 65536 bytes";
    else if (result == -EBADMSG)
        errmsg = "a frame that is not a request";
    else if (client->overflowed)
        errmsg = "more than 8 MiB of replies left unread, or 64 MiB by its user";
    if (errmsg)
        socket_refuse(client->socket, client->account.uid, client->pid, errmsg);
    return errmsg ? -EPROTO : result;
}

static void on_readable(int socket, short what, void *argument)
{
    (void)socket, (void)what;
    int result = 0;
    for (int turn = 0; turn < FRAMES_PER_TURN && result == 0; turn++)
        result = client_read(argument);
    if (result && result != -EAGAIN)
        client_close(argument);
}

/* The process has exited, but a forked child may hold its socket. Serve what it sent, then close. */
static void on_ended(int pidfd, short what, void *argument)
{
    (void)pidfd, (void)what;
    struct client *client = argument;
    shutdown(client->socket, SHUT_RD);
    int result;
    while ((result = client_read(client)) == 0)
        ;
    if (result != -EAGAIN || client->lingered_ms >= LINGER_MS) {
        client_close(client);
        return;
    }
    if (client->ended)
        event_del(client->ended);
    readable_assign(client, 0, on_ended);
    event_arm(client->readable, RETRY_MS);
    client->lingered_ms += RETRY_MS;
}

/* Processes that the daemon cannot see all have pid 0. */
static const char *process_check(int pid)
{
    size_t connections = 0;
    const struct client *client;
    LIST_FOREACH (client, &clients, link)
        connections += pid && client->pid == pid;
    return connections < LIMIT_PROCESS_CONNECTIONS ? NULL : "a process may have at most 256 connections";
}

/* A connection is charged to its user until all of the client's descriptors have been closed. */
void client_open(int socket, const struct client_handlers *handlers)
{
    struct ucred peer = {.uid = (uid_t)-1};
    getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    struct account account = account_open(peer.uid), connection = account;
    const char *refusal = process_check(peer.pid);
    if (refusal || (refusal = account_charge(&connection, RESOURCE_CONNECTIONS, 1)) ||
        (refusal = account_charge(&account, RESOURCE_DESCRIPTORS, CLIENT_DESCRIPTORS))) {
        struct blocking_queue *blocking_queue = blocking_queue_open(NULL, connection);
        socket_refuse(socket, peer.uid, peer.pid, refusal);
        blocking_queue_close_socket(blocking_queue, socket);
        blocking_queue_abandon(blocking_queue);
        return;
    }
    struct client *client = must_alloc(sizeof *client);
    *client = (struct client){.handlers = handlers,
                              .account = account,
                              .pid = peer.pid,
                              .started = process_started(peer.pid),
                              .socket = socket};
    client->blocking_queue = blocking_queue_open(client, connection);
    TAILQ_INIT(&client->notifications);
    LIST_INSERT_HEAD(&clients, client, link);
    client->readable = must_event(client->socket, EV_READ | EV_PERSIST, on_readable, client);
    client->writable = must_event(client->socket, EV_WRITE, on_writable, client);
    must(event_add(client->readable, NULL) == 0);
    /* A process outside the daemon's PID namespace has no pidfd, so only its socket shows its exit. */
    client->pidfd = (int)syscall(SYS_pidfd_open, client->pid, 0);
    if (client->pidfd >= 0) {
        client->ended = must_event(client->pidfd, EV_READ, on_ended, client);
        must(event_add(client->ended, NULL) == 0);
    }
    lifetime_hold(true);
}
