/* The frames between daemons. What parses them keeps no state and touches no socket, so a fuzzer can call it.
 */
#pragma once

#include <stdbool.h>

#include "ipc/address.h"
#include "ipc/limits.h"
#include "ipc/protocol.h"
#include "proto/peer.pb-c.h"

enum {
    PEER_VERSION = 2,
    WIRE_HEADER_BYTES = 4,
    WIRE_HANDSHAKE_BYTES = 256, /* of a message before both proofs; later ones have LIMIT_FRAME_BYTES */
    WIRE_PIECE_BYTES = LIMIT_FRAME_BYTES - 1024, /* of the items in one piece of a long list */
};

/* A message with one body, which lasts to the end of the block. */
#define DISPATCH(which, field, value)                                                                        \
    (&(Ferry__Dispatch){.base = PROTOBUF_C_MESSAGE_INIT(&ferry__dispatch__descriptor),                       \
                        .body_case = FERRY__DISPATCH__BODY_##which,                                          \
                        .field = (value)})

/* The size of the message that follows a header. */
size_t wire_size(const uint8_t header[static WIRE_HEADER_BYTES]);

/* Writes header and message, for which there must be room, and returns their size. */
size_t wire_pack(const ProtobufCMessage *message, uint8_t *frame);

/*
 * Parses a Greeting, Challenge, Proof or Dispatch. Returns NULL unless every field is within the bounds that
 * hold for all communicators. The caller frees it with wire_free().
 */
void *wire_parse(const ProtobufCMessageDescriptor *type, const uint8_t *data, size_t size);
void wire_free(void *message);

/* Whether the sites hold each of `ranks` ranks once, ascending within each, and are in order of their first.
 */
bool sites_are_whole(Ferry__Site *const *sites, size_t count, uint32_t ranks);

/* How many of the sites, and at least one, go into one piece. */
size_t sites_fitting(Ferry__Site *const *sites, size_t count);

/* Anything but a valid address gives none. */
struct address address_read(ProtobufCBinaryData data);
