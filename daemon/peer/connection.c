/* Sends and receives frames through libevent's buffers, and detects a silent peer. */
#include "daemon/peer/connection.h"

#include <errno.h>
#include <event2/bufferevent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "daemon/base/daemon.h"
#include "daemon/base/lifetime.h"
#include "daemon/base/tcp_options.h"
#include "daemon/base/timeout.h"

enum {
    CLOSE_LINGER_MS = 10000,
    BEATS_PER_WARNING = 4,
    MIN_BEAT_MS = 25,
    STALL_CHECKS = 4,
    TURN_BYTES = 256 << 10
};

struct peer_conn {
    const struct conn_handlers *handlers; /* NULL once it is closed */
    void *owner;
    struct handshake *handshake;
    struct bufferevent *stream; /* after the handshake */
    struct evbuffer *early;     /* output queued during the handshake */
    struct account account;
    int timeout_ms;
    size_t max_unread;
    struct event *heartbeat, *stall, *end;
    int stall_checks; /* in a row, that found no acknowledgement */
    char *failure;    /* the error that the `end` event will report */
    struct timeout *silence, *warning;
    const struct conn_watchers *watchers; /* or NULL */
    bool holds_daemon, is_silent, was_reset, was_closed, was_refused, heard;
};

static void daemon_hold(struct peer_conn *conn, bool held)
{
    if (conn->holds_daemon != held)
        lifetime_hold(held);
    conn->holds_daemon = held;
}

static bool conn_is_flushed(const struct peer_conn *conn)
{
    return !conn->stream || (!evbuffer_get_length(bufferevent_get_output(conn->stream)) &&
                             socket_is_flushed(bufferevent_getfd(conn->stream)));
}

static void conn_free(struct peer_conn *conn)
{
    handshake_cancel(conn->handshake);
    if (conn->stream)
        bufferevent_free(conn->stream);
    peer_socket_refund(&conn->account);
    evbuffer_free(conn->early);
    event_free(conn->heartbeat);
    event_free(conn->stall);
    event_free(conn->end);
    timeout_free(conn->silence);
    timeout_free(conn->warning);
    daemon_hold(conn, false);
    free(conn->failure);
    free(conn);
}

static void conn_lose(struct peer_conn *conn, const char *why, bool silent)
{
    const struct conn_handlers *handlers = conn->handlers;
    void *owner = conn->owner;
    struct conn_loss loss = {
        why,        silent, conn_is_connected(conn), conn->was_reset, conn->was_closed, conn->was_refused,
        conn->heard};
    conn_free(conn);
    if (handlers)
        handlers->lost(owner, &loss);
}

/* A closed connection lingers while an outage delays its last messages, until the silence timeout. */
static void on_end(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct peer_conn *conn = argument;
    char *why = conn->failure;
    if (!why && conn->holds_daemon && !conn_is_flushed(conn)) {
        event_arm(conn->end, CLOSE_LINGER_MS);
        return;
    }
    conn->failure = NULL;
    conn_lose(conn, why, false);
    free(why);
}

static void conn_fail_later(struct peer_conn *conn, const char *why)
{
    if (!conn->failure)
        conn->failure = must_copy(why, LIMIT_REASON_BYTES);
    event_arm(conn->end, 0);
}

/* Sending. */

static struct evbuffer *conn_output(const struct peer_conn *conn)
{
    return conn->stream ? bufferevent_get_output(conn->stream) : conn->early;
}

static size_t frame_append(struct evbuffer *buffer, const Ferry__PeerMsg *message)
{
    struct evbuffer_iovec room;
    size_t size = PEER_HEADER_BYTES + ferry__peer_msg__get_packed_size(message);
    must(evbuffer_reserve_space(buffer, (ssize_t)size, &room, 1) == 1);
    room.iov_len = peer_msg_pack(&message->base, room.iov_base);
    must(evbuffer_commit_space(buffer, &room, 1) == 0);
    return size;
}

static void stall_watch(struct peer_conn *conn)
{
    if (conn->watchers && conn->stream && !evtimer_pending(conn->stall, NULL))
        event_arm(conn->stall, CONN_STALL_MS / STALL_CHECKS);
}

static void on_stall_check(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct peer_conn *conn = argument;
    bool waits = conn->handlers && !conn_is_flushed(conn);
    if (waits)
        stall_watch(conn);
    if (!waits || socket_idle_ms(bufferevent_getfd(conn->stream)) < CONN_STALL_MS / STALL_CHECKS / 2)
        conn->stall_checks = 0;
    else if (++conn->stall_checks % STALL_CHECKS == 0)
        conn->watchers->stalled(conn->owner);
}

static void output_check(struct peer_conn *conn)
{
    stall_watch(conn);
    if (evbuffer_get_length(conn_output(conn)) <= conn->max_unread)
        return;
    char why[LIMIT_REASON_BYTES];
    snprintf(why, sizeof why, "it has left more than %zu MiB of messages unread", conn->max_unread >> 20);
    conn_fail_later(conn, why);
}

void conn_allow_unread(struct peer_conn *conn, size_t bytes)
{
    conn->max_unread = MAX(conn->max_unread, bytes);
}

void conn_send(struct peer_conn *conn, const Ferry__PeerMsg *message)
{
    peer_stats.sent++;
    peer_stats.sent_bytes += frame_append(conn_output(conn), message);
    output_check(conn);
}

void batch_add(struct msg_batch *batch, const Ferry__PeerMsg *message)
{
    if (!batch->frames)
        must((batch->frames = evbuffer_new()));
    frame_append(batch->frames, message);
    batch->count++;
}

void batch_free(struct msg_batch *batch)
{
    if (batch->frames)
        evbuffer_free(batch->frames);
    *batch = (struct msg_batch){0};
}

void conn_send_batch(struct peer_conn *conn, const struct msg_batch *batch)
{
    if (!batch->count)
        return;
    peer_stats.sent += batch->count;
    peer_stats.sent_bytes += evbuffer_get_length(batch->frames);
    must(evbuffer_add_buffer_reference(conn_output(conn), batch->frames) == 0);
    output_check(conn);
}

static void on_heartbeat(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    if (conn_is_flushed(argument))
        daemon_hold(argument, false);
    if (!evbuffer_get_length(conn_output(argument)))
        frame_append(conn_output(argument), &(Ferry__PeerMsg)FERRY__PEER_MSG__INIT);
    stall_watch(argument);
}

/* Closing with unread input would reset the connection and could lose sent data, so let the peer close it. */
static void on_written(struct bufferevent *stream, void *argument)
{
    const struct peer_conn *conn = argument;
    if (!conn->handlers && !evbuffer_get_length(bufferevent_get_output(stream)))
        shutdown(bufferevent_getfd(stream), SHUT_WR);
}

void conn_flush_before_exit(struct peer_conn *conn)
{
    daemon_hold(conn, conn->stream);
}

void conn_close(struct peer_conn *conn, bool abruptly)
{
    if (!conn)
        return;
    conn->handlers = NULL;
    event_del(conn->heartbeat);
    daemon_hold(conn, conn->stream && !abruptly);
    event_arm(conn->end, abruptly || conn->failure ? 0 : CLOSE_LINGER_MS);
    if (conn->stream)
        on_written(conn->stream, conn);
}

/* Receiving. */

/* Handles one frame, if complete, and then sets *more. Returns NULL, or the protocol error. */
static const char *frame_handle(struct peer_conn *conn, struct evbuffer *input, bool *more)
{
    uint8_t header[PEER_HEADER_BYTES];
    *more = false;
    if (evbuffer_copyout(input, header, sizeof header) < (ssize_t)sizeof header)
        return NULL;
    size_t size = peer_msg_size(header);
    if (size > LIMIT_FRAME_BYTES)
        return "it sent a frame of more than 65536 bytes";
    if (evbuffer_get_length(input) < sizeof header + size)
        return NULL;
    const uint8_t *frame = evbuffer_pullup(input, (ssize_t)(sizeof header + size));
    must(frame);
    Ferry__PeerMsg *message = peer_msg_parse(&ferry__peer_msg__descriptor, frame + sizeof header, size);
    evbuffer_drain(input, sizeof header + size);
    if (!message)
        return "it sent a malformed message";
    const char *errmsg = message->body_case ? conn->handlers->received(conn->owner, message) : NULL;
    peer_msg_free(message);
    *more = true;
    return errmsg;
}

static void silence_restart(struct peer_conn *conn)
{
    conn->is_silent = false;
    timeout_start(conn->silence, conn->timeout_ms);
    if (conn->watchers)
        timeout_start(conn->warning, silence_warning_ms(conn->timeout_ms));
}

static void on_warning(void *argument)
{
    struct peer_conn *conn = argument;
    conn->is_silent = conn_is_connected(conn);
    if (conn->handlers)
        conn->watchers->silent(conn->owner);
}

void conn_watch(struct peer_conn *conn, const struct conn_watchers *watchers)
{
    conn->watchers = watchers;
    timeout_start(conn->warning, silence_warning_ms(conn->timeout_ms));
}

bool conn_is_silent(const struct peer_conn *conn)
{
    return conn->is_silent;
}

void conn_extend_timeout(struct peer_conn *conn)
{
    timeout_extend(conn->silence, SILENCE_RECOVERY_PERCENT);
}

static void on_silence(void *argument)
{
    struct peer_conn *conn = argument;
    char why[LIMIT_REASON_BYTES];
    snprintf(why, sizeof why, "it was silent for %g s (FERRY_PEER_TIMEOUT)", conn->timeout_ms / 1e3);
    conn_lose(conn, why, true);
}

static void on_readable(struct bufferevent *stream, void *argument)
{
    struct peer_conn *conn = argument;
    struct evbuffer *input = bufferevent_get_input(stream);
    conn->heard = true;
    if (conn->handlers)
        silence_restart(conn);
    for (bool more = true; more && conn->handlers;) {
        const char *errmsg = frame_handle(conn, input, &more);
        if (errmsg) {
            peer_stats.dropped[DROP_MALFORMED]++;
            conn_lose(conn, errmsg, false);
            return;
        }
    }
    if (!conn->handlers)
        evbuffer_drain(input, evbuffer_get_length(input));
}

/*
 * After a write error the peer's last messages can still be read. Then the read fails too, but as at a close,
 * since the kernel reports a reset only once. For the same reason, a close that comes first thing may be a
 * reset that the handshake's last write has seen.
 */
static void on_error(struct bufferevent *stream, short what, void *argument)
{
    (void)stream;
    struct peer_conn *conn = argument;
    bool closed = what & BEV_EVENT_EOF;
    conn->was_reset |= closed || errno == EPIPE || errno == ENOTCONN
                           ? !conn->heard
                           : errno == ECONNRESET || errno == ECONNABORTED;
    conn->was_closed |= closed || errno == EPIPE;
    if (!(what & BEV_EVENT_WRITING))
        conn_lose(conn, closed ? "it closed the connection" : strerror(errno),
                  !closed && !conn->was_reset && errno != EPIPE);
}

/* Opening. */

static struct peer_conn *conn_new(const struct peer_config *config, const struct conn_handlers *handlers,
                                  void *owner)
{
    struct peer_conn *conn = must_alloc(sizeof *conn);
    *conn = (struct peer_conn){.handlers = handlers,
                               .owner = owner,
                               .early = evbuffer_new(),
                               .account = account_open(config->uid),
                               .timeout_ms = config->peer_ms,
                               .max_unread = LIMIT_PEER_UNREAD_BYTES,
                               .heartbeat = must_event(-1, EV_PERSIST, on_heartbeat, conn),
                               .stall = must_event(-1, 0, on_stall_check, conn),
                               .end = must_event(-1, 0, on_end, conn),
                               .silence = timeout_new(on_silence, conn),
                               .warning = timeout_new(on_warning, conn)};
    must(conn->early);
    return conn;
}

static void conn_start(struct peer_conn *conn, int socket, uint32_t remote_timeout_ms)
{
    int heartbeat_ms =
        silence_warning_ms((int)MIN(remote_timeout_ms, (uint32_t)INT32_MAX)) / BEATS_PER_WARNING;
    struct bufferevent *stream = bufferevent_socket_new(node.events, socket, BEV_OPT_CLOSE_ON_FREE);
    must((conn->stream = stream));
    bufferevent_setcb(stream, on_readable, on_written, on_error, conn);
    bufferevent_set_max_single_write(stream, TURN_BYTES);
    must(bufferevent_enable(stream, EV_READ | EV_WRITE) == 0);
    must(bufferevent_write_buffer(stream, conn->early) == 0);
    silence_restart(conn);
    stall_watch(conn);
    if (conn->handlers)
        event_arm(conn->heartbeat, MAX(heartbeat_ms, MIN_BEAT_MS));
    const char *refusal = peer_socket_charge(&conn->account);
    conn->was_refused = refusal;
    if (refusal)
        conn_fail_later(conn, refusal);
}

static void on_connected(void *context, const struct connect_result *result)
{
    struct peer_conn *conn = context;
    conn->handshake = NULL;
    if (result->socket < 0) {
        conn->was_refused = result->refused;
        conn_lose(conn, result->why, result->silent);
        return;
    }
    conn_start(conn, result->socket, (uint32_t)result->timeout_ms);
    if (conn->handlers && conn->watchers)
        conn->watchers->connected(conn->owner, result);
}

struct peer_conn *conn_connect(const struct connect_request *request, const struct conn_handlers *handlers,
                               void *owner)
{
    struct peer_conn *conn = conn_new(&request->config, handlers, owner);
    conn->handshake = handshake_connect(request, on_connected, conn);
    return conn;
}

struct peer_conn *conn_accept(int socket, const Ferry__PeerHello *hello, const struct peer_config *config,
                              const struct conn_handlers *handlers, void *owner)
{
    struct peer_conn *conn = conn_new(config, handlers, owner);
    conn_start(conn, socket, hello->timeout_ms);
    return conn;
}

void conn_set_handlers(struct peer_conn *conn, const struct conn_handlers *handlers, void *owner)
{
    conn->handlers = handlers;
    conn->owner = owner;
}

bool conn_is_connected(const struct peer_conn *conn)
{
    return conn->stream;
}
