/* Sends and receives frames through libevent's buffers, and notices an end that has gone silent. */
#include "daemon/peers/channel.h"

#include <errno.h>
#include <event2/bufferevent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "daemon/base/tcp_options.h"
#include "daemon/daemon.h"
#include "daemon/listener.h"
#include "daemon/peers/silence.h"
#include "daemon/timeout.h"

enum { FAREWELL_MS = 10000, BEATS_PER_WARNING = 4, LEAST_BEAT_MS = 25, TURN_BYTES = 256 << 10 };

struct channel {
    const struct channel_handlers *handlers; /* NULL once it is closed */
    void *owner;
    struct handshake *handshake;
    struct bufferevent *stream; /* after the handshake */
    struct evbuffer *early;     /* what was sent before that */
    struct account account;
    int patience_ms;
    struct event *heartbeat, *end;
    char *failure; /* for `end` */
    struct timeout *silence, *warning;
    void (*warn)(void *owner);
    bool holds_daemon;
};

static void daemon_hold(struct channel *channel, bool held)
{
    if (channel->holds_daemon != held)
        listener_hold(held);
    channel->holds_daemon = held;
}

static bool channel_is_flushed(const struct channel *channel)
{
    return !channel->stream || (!evbuffer_get_length(bufferevent_get_output(channel->stream)) &&
                                socket_is_flushed(bufferevent_getfd(channel->stream)));
}

static void channel_free(struct channel *channel)
{
    handshake_cancel(channel->handshake);
    if (channel->stream)
        bufferevent_free(channel->stream);
    traffic_refund(&channel->account);
    evbuffer_free(channel->early);
    event_free(channel->heartbeat);
    event_free(channel->end);
    timeout_free(channel->silence);
    timeout_free(channel->warning);
    daemon_hold(channel, false);
    free(channel->failure);
    free(channel);
}

static void channel_lose(struct channel *channel, const char *why, bool silent)
{
    const struct channel_handlers *handlers = channel->handlers;
    void *owner = channel->owner;
    struct loss loss = {why, silent, channel_is_connected(channel)};
    channel_free(channel);
    if (handlers)
        handlers->lost(owner, &loss);
}

/* A closed channel stays while an outage holds up its last messages, until `silence` runs out. */
static void on_end(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct channel *channel = argument;
    char *why = channel->failure;
    if (!why && channel->holds_daemon && !channel_is_flushed(channel)) {
        event_arm(channel->end, FAREWELL_MS);
        return;
    }
    channel->failure = NULL;
    channel_lose(channel, why, false);
    free(why);
}

static void channel_doom(struct channel *channel, const char *why)
{
    if (!channel->failure)
        channel->failure = must_copy(why, LIMIT_REASON_BYTES);
    event_arm(channel->end, 0);
}

/* Sending. */

static struct evbuffer *channel_output(const struct channel *channel)
{
    return channel->stream ? bufferevent_get_output(channel->stream) : channel->early;
}

static size_t frame_append(struct evbuffer *buffer, const Ferry__Dispatch *message)
{
    struct evbuffer_iovec room;
    size_t size = WIRE_HEADER_BYTES + ferry__dispatch__get_packed_size(message);
    must(evbuffer_reserve_space(buffer, (ssize_t)size, &room, 1) == 1);
    room.iov_len = wire_pack(&message->base, room.iov_base);
    must(evbuffer_commit_space(buffer, &room, 1) == 0);
    return size;
}

static void backlog_judge(struct channel *channel)
{
    if (evbuffer_get_length(channel_output(channel)) > LIMIT_CHANNEL_UNREAD_BYTES)
        channel_doom(channel, "it has left more than 48 MiB of messages unread");
}

void channel_send(struct channel *channel, const Ferry__Dispatch *message)
{
    traffic.sent++;
    traffic.sent_bytes += frame_append(channel_output(channel), message);
    backlog_judge(channel);
}

void bundle_add(struct bundle *bundle, const Ferry__Dispatch *message)
{
    if (!bundle->frames)
        must((bundle->frames = evbuffer_new()));
    frame_append(bundle->frames, message);
    bundle->count++;
}

void bundle_free(struct bundle *bundle)
{
    if (bundle->frames)
        evbuffer_free(bundle->frames);
}

void channel_send_bundle(struct channel *channel, const struct bundle *bundle)
{
    traffic.sent += bundle->count;
    traffic.sent_bytes += evbuffer_get_length(bundle->frames);
    must(evbuffer_add_buffer_reference(channel_output(channel), bundle->frames) == 0);
    backlog_judge(channel);
}

static void on_heartbeat(int fd, short what, void *argument)
{
    (void)fd, (void)what;
    if (channel_is_flushed(argument))
        daemon_hold(argument, false);
    if (!evbuffer_get_length(channel_output(argument)))
        frame_append(channel_output(argument), &(Ferry__Dispatch)FERRY__DISPATCH__INIT);
}

/* Closing with input unread would reset the connection, and could lose what was sent. So the other end does.
 */
static void on_written(struct bufferevent *stream, void *argument)
{
    const struct channel *channel = argument;
    if (!channel->handlers && !evbuffer_get_length(bufferevent_get_output(stream)))
        shutdown(bufferevent_getfd(stream), SHUT_WR);
}

void channel_deliver(struct channel *channel)
{
    daemon_hold(channel, channel->stream);
}

void channel_close(struct channel *channel, bool abruptly)
{
    if (!channel)
        return;
    channel->handlers = NULL;
    event_del(channel->heartbeat);
    daemon_hold(channel, channel->stream && !abruptly);
    event_arm(channel->end, abruptly || channel->failure ? 0 : FAREWELL_MS);
    if (channel->stream)
        on_written(channel->stream, channel);
}

/* Receiving. */

/* Returns NULL, and sets *more if it took a frame. */
static const char *frame_take(struct channel *channel, struct evbuffer *input, bool *more)
{
    uint8_t header[WIRE_HEADER_BYTES];
    *more = false;
    if (evbuffer_copyout(input, header, sizeof header) < (ssize_t)sizeof header)
        return NULL;
    size_t size = wire_size(header);
    if (size > LIMIT_FRAME_BYTES)
        return "it sent a frame of more than 65536 bytes";
    if (evbuffer_get_length(input) < sizeof header + size)
        return NULL;
    const uint8_t *frame = evbuffer_pullup(input, (ssize_t)(sizeof header + size));
    must(frame);
    Ferry__Dispatch *message = wire_parse(&ferry__dispatch__descriptor, frame + sizeof header, size);
    evbuffer_drain(input, sizeof header + size);
    if (!message)
        return "it sent a malformed message";
    const char *fault = message->body_case ? channel->handlers->heard(channel->owner, message) : NULL;
    wire_free(message);
    *more = true;
    return fault;
}

static void silence_restart(struct channel *channel)
{
    timeout_start(channel->silence, channel->patience_ms);
    if (channel->warn)
        timeout_start(channel->warning, silence_warning_ms(channel->patience_ms));
}

static void on_warning(void *argument)
{
    const struct channel *channel = argument;
    if (channel->handlers)
        channel->warn(channel->owner);
}

void channel_warn_of_silence(struct channel *channel, void (*warn)(void *owner))
{
    channel->warn = warn;
    timeout_start(channel->warning, silence_warning_ms(channel->patience_ms));
}

void channel_extend_timeout(struct channel *channel)
{
    timeout_extend(channel->silence, SILENCE_RECOVERY_PERCENT);
}

static void on_silence(void *argument)
{
    struct channel *channel = argument;
    char why[LIMIT_REASON_BYTES];
    snprintf(why, sizeof why, "it was silent for %g s (FERRY_PEER_TIMEOUT)", channel->patience_ms / 1e3);
    channel_lose(channel, why, true);
}

static void on_readable(struct bufferevent *stream, void *argument)
{
    struct channel *channel = argument;
    struct evbuffer *input = bufferevent_get_input(stream);
    if (channel->handlers)
        silence_restart(channel);
    for (bool more = true; more && channel->handlers;) {
        const char *fault = frame_take(channel, input, &more);
        if (fault) {
            traffic.dropped[DROP_MALFORMED]++;
            channel_lose(channel, fault, false);
            return;
        }
    }
    if (!channel->handlers)
        evbuffer_drain(input, evbuffer_get_length(input));
}

/* After a failed write, what the other end sent last is still to be read, and reading will fail in turn. */
static void on_trouble(struct bufferevent *stream, short what, void *argument)
{
    (void)stream;
    bool closed = what & BEV_EVENT_EOF;
    if (!(what & BEV_EVENT_WRITING))
        channel_lose(argument, closed ? "it closed the connection" : strerror(errno),
                     !closed && errno != ECONNRESET && errno != EPIPE);
}

/* Opening. */

static struct channel *channel_new(const struct reach *reach, const struct channel_handlers *handlers,
                                   void *owner)
{
    struct channel *channel = must_alloc(sizeof *channel);
    *channel = (struct channel){.handlers = handlers,
                                .owner = owner,
                                .early = evbuffer_new(),
                                .account = account_open(reach->uid),
                                .patience_ms = reach->peer_ms,
                                .heartbeat = must_event(-1, EV_PERSIST, on_heartbeat, channel),
                                .end = must_event(-1, 0, on_end, channel),
                                .silence = timeout_new(on_silence, channel),
                                .warning = timeout_new(on_warning, channel)};
    must(channel->early);
    return channel;
}

static void channel_start(struct channel *channel, int socket, uint32_t their_patience_ms)
{
    int beat_ms = silence_warning_ms((int)MIN(their_patience_ms, (uint32_t)INT32_MAX)) / BEATS_PER_WARNING;
    struct bufferevent *stream = bufferevent_socket_new(node.events, socket, BEV_OPT_CLOSE_ON_FREE);
    must((channel->stream = stream));
    bufferevent_setcb(stream, on_readable, on_written, on_trouble, channel);
    bufferevent_set_max_single_write(stream, TURN_BYTES);
    must(bufferevent_enable(stream, EV_READ | EV_WRITE) == 0);
    must(bufferevent_write_buffer(stream, channel->early) == 0);
    silence_restart(channel);
    if (channel->handlers)
        event_arm(channel->heartbeat, MAX(beat_ms, LEAST_BEAT_MS));
    const char *refusal = traffic_charge(&channel->account);
    if (refusal)
        channel_doom(channel, refusal);
}

static void on_dialled(void *context, const struct outcome *outcome)
{
    struct channel *channel = context;
    channel->handshake = NULL;
    if (outcome->socket < 0)
        channel_lose(channel, outcome->why, outcome->silent);
    else
        channel_start(channel, outcome->socket, (uint32_t)outcome->patience_ms);
}

struct channel *channel_dial(const struct summons *summons, const struct channel_handlers *handlers,
                             void *owner)
{
    struct channel *channel = channel_new(&summons->reach, handlers, owner);
    channel->handshake = handshake_dial(summons, on_dialled, channel);
    return channel;
}

struct channel *channel_adopt(int socket, const Ferry__Greeting *greeting, const struct reach *reach,
                              const struct channel_handlers *handlers, void *owner)
{
    struct channel *channel = channel_new(reach, handlers, owner);
    channel_start(channel, socket, greeting->patience);
    return channel;
}

bool channel_is_connected(const struct channel *channel)
{
    return channel->stream;
}
