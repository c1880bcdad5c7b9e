/* Speaks the protocol by hand, to the test's own daemon. */
#pragma once

#include "ipc/frame.h"
#include "ipc/protocol.h"
#include "tests/daemon/fixture.h"

/* A blocking socket on which nothing has been said. */
int wire_open(void);

/* One that has exchanged hellos. `node` may be NULL. */
int wire_hello(uint64_t *node);

/* `fd` is a descriptor to send along, or -1. */
void wire_send(int socket, const Ferry__Request *request, int fd);

/* The next notification, which for the second must be of this kind. It lasts until the next call. */
const Ferry__Notification *wire_next(int socket);
const Ferry__Notification *wire_expect(int socket, Ferry__Notification__BodyCase kind);

/* Expects a refusal that contains `text`, and then the end of the connection, which it closes. */
void wire_expect_end(int socket, const char *text);

/* A well-formed join of member 1 to a new communicator of one rank. */
Ferry__Join wire_join(uint64_t node);

/* A socket, past its hello, whose member 1 has joined alone. */
int wire_joined(void);
