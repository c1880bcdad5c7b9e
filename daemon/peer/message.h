/* Messages between daemons. Parsing keeps no state and touches no socket, so a fuzzer can call it. */
#pragma once

#include <stdbool.h>

#include "ipc/address.h"
#include "ipc/limits.h"
#include "ipc/protocol.h"
#include "proto/peer.pb-c.h"

enum {
    PEER_VERSION = 2,
    PEER_HEADER_BYTES = 4,
    PEER_HANDSHAKE_BYTES = 256, /* limit during the handshake; afterwards it is LIMIT_FRAME_BYTES */
    PEER_PIECE_BYTES = LIMIT_FRAME_BYTES - 1024, /* of the items in one piece of a long list */
};

/* A message with one body, which lasts to the end of the block. */
#define PEER_MSG(which, field, value)                                                                        \
    (&(Ferry__PeerMsg){.base = PROTOBUF_C_MESSAGE_INIT(&ferry__peer_msg__descriptor),                        \
                       .body_case = FERRY__PEER_MSG__BODY_##which,                                           \
                       .field = (value)})

/* The size of the message that follows a header. */
size_t peer_msg_size(const uint8_t header[static PEER_HEADER_BYTES]);

/* Writes header and message, for which there must be room, and returns their size. */
size_t peer_msg_pack(const ProtobufCMessage *message, uint8_t *frame);

/* Parses a PeerHello, Challenge, Auth or PeerMsg, for peer_msg_free(). Returns NULL unless every field is
 * within the limits that hold for all communicators. */
void *peer_msg_parse(const ProtobufCMessageDescriptor *type, const uint8_t *data, size_t size);
void peer_msg_free(void *message);

/* Whether each node's description is within the limits, as peer_msg_parse() checks. */
bool nodes_are_valid(Ferry__NodeInfo *const *nodes, size_t count);

/* Whether each rank is listed once, ascending within a node, and the nodes are sorted by first rank. */
bool nodes_are_complete(Ferry__NodeInfo *const *nodes, size_t count, uint32_t ranks);

/* How many of the nodes fit in one frame; at least one. */
size_t nodes_per_piece(Ferry__NodeInfo *const *nodes, size_t count);

/* Returns a zero address for invalid data. */
struct address address_read(ProtobufCBinaryData data);

struct alternates alternates_read(ProtobufCBinaryData data);
uint32_t alternates_count(const struct alternates *alternates);

/* The message then points to `alternates`. */
void alternates_describe(struct alternates *alternates, Ferry__NodeInfo *node_info);
