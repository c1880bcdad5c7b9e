/* More of the bare protocol than tests/daemon/wire.h speaks. Calls are made for member 1 unless they say. */
#pragma once

#include "libclient/rpc/network_state.h"
#include "tests/daemon/wire.h"

/* Returns once the daemon has served all earlier requests, none of which may have had a reply. */
void requests_settle(int socket);

/* Sends `count` copies of a descriptor with some bytes, whatever the limits. */
void packet_send(int socket, const void *bytes, size_t size, int fd, size_t count);

/* For loopback, at this port or with 0 at any. */
Ferry__NetOptions options_of(unsigned port);

/* Makes an id whose secret is zeros. The answer lasts as wire_expect()'s does. */
const Ferry__IdCreated *invite_ask(int socket, uint64_t comm, unsigned port);

/* `fd` may be -1. */
void segment_send(int socket, uint64_t serial, uint64_t size, int fd);

/* Returns the refusal, or "". */
const char *call_ask(int socket, Ferry__NetworkCall *call, int fd);

/* Returns the rank's end of its line. */
int line_ask(int socket, uint64_t member);

/* A key over `count` repeats of one segment. */
Ferry__KeyAdd key_of(uint32_t key, uint64_t serial, uint64_t segment_size, size_t count);

/* A memfd that is fit to be a queue. */
int queue_memfd(void);
const char *queue_ask(int socket, uint64_t member, uint32_t number, int fd);
