/* An authenticated connection that carries Dispatch messages, and heartbeats while there are none. */
#pragma once

#include <event2/buffer.h>

#include "daemon/peers/handshake.h"

struct channel;

struct loss {
    const char *why;
    bool silent;    /* the time ran out */
    bool connected; /* the handshake had ended */
};

struct channel_handlers {
    /* May take parts out of the message. Returns NULL, or what is wrong with it, which loses the channel. */
    const char *(*heard)(void *owner, Ferry__Dispatch *message);
    /* The channel is gone. */
    void (*lost)(void *owner, const struct loss *loss);
};

/* No handler runs from within any of these calls. What is sent before the handshake has ended waits for it.
 */

struct channel *channel_dial(const struct summons *summons, const struct channel_handlers *handlers,
                             void *owner);

/* Takes over an admitted socket. Without handlers, it is for sending a few messages and closing. */
struct channel *channel_adopt(int socket, const Ferry__Greeting *greeting, const struct reach *reach,
                              const struct channel_handlers *handlers, void *owner);

bool channel_is_connected(const struct channel *channel);
void channel_send(struct channel *channel, const Ferry__Dispatch *message);

/* Calls `warn` each time that the other end has been silent for silence_warning_ms(). */
void channel_warn_of_silence(struct channel *channel, void (*warn)(void *owner));

/* Gives a silent connection the time to recover from an outage that has ended. */
void channel_extend_timeout(struct channel *channel);

/* Keeps the daemon from exiting until what has been sent has arrived, or the channel is lost. */
void channel_deliver(struct channel *channel);

/* Gives the channel up. What was sent is still delivered, unless `abruptly`. Takes NULL. */
void channel_close(struct channel *channel, bool abruptly);

/* Messages that are packed once, and sent on any number of channels without a copy. */
struct bundle {
    struct evbuffer *frames;
    size_t count;
};

void bundle_add(struct bundle *bundle, const Ferry__Dispatch *message);
void bundle_free(struct bundle *bundle);
void channel_send_bundle(struct channel *channel, const struct bundle *bundle);
