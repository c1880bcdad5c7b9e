/* A frame is one protobuf message and its descriptors, as one packet of a SOCK_SEQPACKET Unix socket. */
#pragma once

#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "ipc/limits.h"

struct frame_fds {
    int list[LIMIT_FRAME_FDS]; /* -1 once taken */
    size_t count;
    bool lost; /* more were sent: too many, or this process is at its limit */
};

/* These return 0 or a negative errno, and raise no signal. They wait only if the socket does. */

int frame_send(int socket, const ProtobufCMessage *message, const int *fds, size_t fd_count);
int frame_send_packed(int socket, const void *data, size_t size, const int *fds, size_t fd_count);

/*
 * `buffer` is LIMIT_FRAME_BYTES of scratch. Gives -EPIPE at the end of the input, -EMSGSIZE for a frame over
 * the limit and -EBADMSG for one that does not parse. After a success, call frame_free().
 */
int frame_receive(int socket, const ProtobufCMessageDescriptor *type, uint8_t *buffer,
                  ProtobufCMessage **message, struct frame_fds *fds);

/*
 * The same for a peer that is not trusted: it closes no descriptor, not even after a failure, and the frame
 * stays in the socket until frame_skip(). That closes those that were `lost`.
 */
int frame_peek(int socket, const ProtobufCMessageDescriptor *type, uint8_t *buffer,
               ProtobufCMessage **message, struct frame_fds *fds);
void frame_skip(int socket);

/* Takes ownership of a descriptor. Returns -1 if there is none at `index`. */
int frame_take(struct frame_fds *fds, size_t index);

/* Closes the descriptors that were not taken. */
void frame_fds_close(struct frame_fds *fds);
void frame_free(ProtobufCMessage *message, struct frame_fds *fds);
