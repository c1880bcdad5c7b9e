/* Reads and writes a client's socket without ever waiting, and notices when the client is gone. */
#include "daemon/client.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "daemon/listener.h"
#include "daemon/requests.h"
#include "daemon/service.h"

enum {
    FRAMES_PER_TURN = 64, /* before other clients are served */
    RETRY_MS = 5,
    LINGER_MS = 300,
    CLIENT_DESCRIPTORS = 2,
};

struct client_list clients;

struct packed_notice {
    struct notice notice;
    size_t size, charged;
    uint8_t data[];
};

bool client_sees(const struct client *viewer, const struct client *owner)
{
    return viewer->account.uid == 0 || viewer->account.uid == owner->account.uid;
}

static void client_wake(struct client *client)
{
    if (!client->blocked)
        event_active(client->writable, EV_WRITE, 0);
}

void notice_cancel(struct notice *notice)
{
    if (notice->client)
        TAILQ_REMOVE(&notice->client->notices, notice, link);
    notice->client = NULL;
}

void notice_post(struct notice *notice, struct client *client,
                 bool (*send)(struct client *client, struct notice *notice))
{
    notice_cancel(notice);
    notice->client = client;
    notice->send = send;
    TAILQ_INSERT_TAIL(&client->notices, notice, link);
    client_wake(client);
}

static void on_writable(int socket, short what, void *argument);

/* A full socket says when it has room again. The kernel's other shortages do not, so those are polled. */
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

bool client_send(struct client *client, const Ferry__Notice *message, const int *fds, size_t fd_count)
{
    if (fd_count && client->unreceipted >= PROTOCOL_DESCRIPTOR_WINDOW)
        return false;
    if (!send_finish(client, frame_send(client->socket, &message->base, fds, fd_count)))
        return false;
    client->unreceipted += fd_count;
    return true;
}

static void packed_free(struct client *client, struct packed_notice *packed)
{
    account_refund(&client->account, RESOURCE_UNREAD_BYTES, packed->charged);
    free(packed);
}

static bool packed_send(struct client *client, struct notice *notice)
{
    struct packed_notice *packed = CONTAINER_OF(notice, struct packed_notice, notice);
    if (!send_finish(client, frame_send_packed(client->socket, packed->data, packed->size, NULL, 0)))
        return false;
    packed_free(client, packed);
    return true;
}

static void packed_post(struct client *client, const Ferry__Notice *message, bool limited)
{
    size_t size = ferry__notice__get_packed_size(message);
    size_t charge = limited ? sizeof(struct packed_notice) + size : 0;
    if (account_charge(&client->account, RESOURCE_UNREAD_BYTES, charge)) {
        client->overflowed = true;
        event_active(client->readable, EV_READ, 0);
        return;
    }
    struct packed_notice *packed = must_alloc(sizeof *packed + size);
    packed->size = ferry__notice__pack(message, packed->data);
    packed->charged = charge;
    notice_post(&packed->notice, client, packed_send);
}

void client_reply(struct client *client, const Ferry__Notice *message)
{
    packed_post(client, message, true);
}

void client_tell(struct client *client, const Ferry__Notice *message)
{
    packed_post(client, message, false);
}

static Ferry__Refusal refusal_of(uint64_t member, Ferry__Refusal__Kind kind, const char *text)
{
    Ferry__Refusal refusal = FERRY__REFUSAL__INIT;
    refusal.member = member;
    refusal.kind = kind;
    refusal.text = (char *)text;
    return refusal;
}

void client_refuse(struct client *client, uint64_t member, Ferry__Refusal__Kind kind, const char *text)
{
    Ferry__Refusal refusal = refusal_of(member, kind, text);
    client_reply(client, NOTICE(REFUSAL, refusal, &refusal));
}

static void on_writable(int socket, short what, void *argument)
{
    (void)socket, (void)what;
    struct client *client = argument;
    client->blocked = false;
    for (int turn = 0; !TAILQ_EMPTY(&client->notices); turn++) {
        if (turn == FRAMES_PER_TURN) {
            send_finish(client, -EAGAIN);
            return;
        }
        struct notice *notice = TAILQ_FIRST(&client->notices);
        notice_cancel(notice);
        if (!notice->send(client, notice)) {
            notice->client = client;
            TAILQ_INSERT_HEAD(&client->notices, notice, link);
            return;
        }
    }
}

/* Says why the connection ends, if the socket has room. */
static void socket_refuse(int socket, uid_t uid, int pid, const char *why)
{
    Ferry__Refusal refusal = refusal_of(0, FERRY__REFUSAL__KIND__SYSTEM, why);
    frame_send(socket, &NOTICE(REFUSAL, refusal, &refusal)->base, NULL, 0);
    if (!node.system || account_may_log(uid))
        service_warn("disconnect", uid, pid, "disconnecting pid %d: %s", pid, why);
}

static void client_close(struct client *client)
{
    requests_forget(client);
    for (struct notice *notice = TAILQ_FIRST(&client->notices), *next; notice; notice = next) {
        next = TAILQ_NEXT(notice, link);
        packed_free(client, CONTAINER_OF(notice, struct packed_notice, notice));
    }
    event_free(client->readable);
    event_free(client->writable);
    if (client->ended) {
        event_free(client->ended);
        close(client->pidfd);
    }
    aside_hang_up(client->aside, client->socket);
    aside_abandon(client->aside);
    account_refund(&client->account, RESOURCE_DESCRIPTORS, CLIENT_DESCRIPTORS);
    LIST_REMOVE(client, link);
    free(client);
    listener_note_clients(!LIST_EMPTY(&clients));
}

static void readable_assign(struct client *client, short what, event_callback_fn callback)
{
    event_del(client->readable);
    event_assign(client->readable, node.events, what ? client->socket : -1, what, callback, client);
    if (what)
        must(event_add(client->readable, NULL) == 0);
}

static void client_linger(struct client *client, event_callback_fn then)
{
    if (client->ended)
        event_del(client->ended);
    readable_assign(client, 0, then);
    event_arm(client->readable, RETRY_MS);
    client->lingered_ms += RETRY_MS;
}

struct wait {
    void (*work)(void *argument);
    void (*done)(struct client *client, void *argument);
    void *argument;
};

static void on_readable(int socket, short what, void *argument);
static void on_ended(int pidfd, short what, void *argument);

static void wait_work(void *argument)
{
    const struct wait *wait = argument;
    if (wait->work)
        wait->work(wait->argument);
}

static void wait_end(void *owner, void *argument)
{
    struct client *client = owner;
    struct wait *wait = argument;
    if (client && !--client->awaited && !client->lingered_ms)
        readable_assign(client, EV_READ | EV_PERSIST, on_readable);
    if (wait->done)
        wait->done(client, wait->argument);
    free(wait);
}

void client_await(struct client *client, void (*work)(void *argument),
                  void (*done)(struct client *client, void *argument), void *argument)
{
    struct wait *wait = must_alloc(sizeof *wait);
    *wait = (struct wait){work, done, argument};
    client->awaited++;
    readable_assign(client, EV_CLOSED, on_ended);
    aside_run(client->aside, wait_work, wait_end, wait);
}

bool client_close_fds(struct client *client, struct frame_fds *fds)
{
    bool closed = true;
    for (size_t i = 0; i < fds->count; i++)
        closed &= aside_close(client->aside, fds->list[i]);
    fds->count = 0;
    return closed;
}

static const char *receipt_take(struct client *client, uint32_t count)
{
    if (count > client->unreceipted)
        return "a receipt for descriptors that were not sent";
    client->unreceipted -= count;
    client_wake(client);
    return NULL;
}

static void skip_work(void *socket)
{
    frame_skip((int)(intptr_t)socket);
}

/* Descriptors that the daemon has no room for are closed by whichever thread takes their frame. */
static const char *frame_serve(struct client *client, const Ferry__Request *request, struct frame_fds *fds)
{
    if (fds->lost && fds->count == LIMIT_FRAME_FDS)
        return "a frame with more than 8 descriptors";
    if (fds->lost)
        client_await(client, skip_work, NULL, (void *)(intptr_t)client->socket);
    else
        frame_skip(client->socket);
    return request->body_case == FERRY__REQUEST__BODY_RECEIPT ? receipt_take(client, request->receipt)
                                                              : request_serve(client, request, fds);
}

/* Serves one frame. Returns 0, -EAGAIN if there is none, or another errno if the connection must end. */
static int client_read(struct client *client)
{
    static uint8_t buffer[LIMIT_FRAME_BYTES];
    ProtobufCMessage *message;
    struct frame_fds fds;
    const char *fault = NULL;
    if (client->awaited)
        return -EAGAIN;
    int result = frame_peek(client->socket, &ferry__request__descriptor, buffer, &message, &fds);
    if (result == 0) {
        fault = frame_serve(client, (const Ferry__Request *)message, &fds);
        protobuf_c_message_free_unpacked(message, NULL);
    }
    /* No limit has counted these, so the client may send no more until they are closed. */
    if (!client_close_fds(client, &fds))
        client_await(client, NULL, NULL, NULL);
    if (result == -EMSGSIZE)
        fault = "a frame of more than 65536 bytes";
    else if (result == -EBADMSG)
        fault = "a frame that is not a request";
    else if (client->overflowed)
        fault = "more than 8 MiB of replies left unread, or 64 MiB by its user";
    if (fault)
        socket_refuse(client->socket, client->account.uid, client->pid, fault);
    return fault ? -EPROTO : result;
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

/* A forked child may still hold the socket. What the process sent before it ended counts. */
static void on_ended(int pidfd, short what, void *argument)
{
    (void)pidfd, (void)what;
    struct client *client = argument;
    shutdown(client->socket, SHUT_RD);
    int result;
    while ((result = client_read(client)) == 0)
        ;
    if (result == -EAGAIN && client->lingered_ms < LINGER_MS)
        client_linger(client, on_ended);
    else
        client_close(client);
}

/* A process that is outside the daemon's PID namespace has no pidfd here, and ends when its socket does. */
static void client_watch(struct client *client)
{
    client->readable = must_event(client->socket, EV_READ | EV_PERSIST, on_readable, client);
    client->writable = must_event(client->socket, EV_WRITE, on_writable, client);
    must(event_add(client->readable, NULL) == 0);
    client->pidfd = (int)syscall(SYS_pidfd_open, client->pid, 0);
    if (client->pidfd >= 0) {
        client->ended = must_event(client->pidfd, EV_READ, on_ended, client);
        must(event_add(client->ended, NULL) == 0);
    }
}

/* Processes that the daemon cannot see all have pid 0. */
static const char *process_judge(int pid)
{
    size_t connections = 0;
    const struct client *client;
    LIST_FOREACH (client, &clients, link)
        connections += pid && client->pid == pid;
    return connections < LIMIT_PROCESS_CONNECTIONS ? NULL : "a process may have at most 256 connections";
}

/* A connection counts against its user until all that the client left has been closed. */
void client_open(int socket)
{
    struct ucred peer = {.uid = (uid_t)-1};
    getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    struct account account = account_open(peer.uid), connection = account;
    const char *refusal = process_judge(peer.pid);
    if (refusal || (refusal = account_charge(&connection, RESOURCE_CONNECTIONS, 1)) ||
        (refusal = account_charge(&account, RESOURCE_DESCRIPTORS, CLIENT_DESCRIPTORS))) {
        struct aside *aside = aside_open(NULL, connection);
        socket_refuse(socket, peer.uid, peer.pid, refusal);
        aside_hang_up(aside, socket);
        aside_abandon(aside);
        return;
    }
    struct client *client = must_alloc(sizeof *client);
    *client = (struct client){
        .account = account, .pid = peer.pid, .started = process_started(peer.pid), .socket = socket};
    client->aside = aside_open(client, connection);
    TAILQ_INIT(&client->notices);
    LIST_INSERT_HEAD(&clients, client, link);
    client_watch(client);
    listener_note_clients(true);
}
