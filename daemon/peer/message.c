/* Frames, parses and checks the messages between daemons. */
#include "daemon/peer/message.h"

#include <arpa/inet.h>
#include <string.h>
#include <sys/param.h>

#include "ipc/status_page.h"

size_t peer_msg_size(const uint8_t header[static PEER_HEADER_BYTES])
{
    uint32_t size;
    memcpy(&size, header, sizeof size);
    return ntohl(size);
}

size_t peer_msg_pack(const ProtobufCMessage *message, uint8_t *frame)
{
    size_t size = protobuf_c_message_pack(message, frame + PEER_HEADER_BYTES);
    memcpy(frame, &(uint32_t){htonl((uint32_t)size)}, PEER_HEADER_BYTES);
    return PEER_HEADER_BYTES + size;
}

struct address address_read(ProtobufCBinaryData data)
{
    struct address address = {0};
    if (data.len == sizeof address && (data.data[0] == 4 || data.data[0] == 6))
        memcpy(&address, data.data, sizeof address);
    return address;
}

struct alternates alternates_read(ProtobufCBinaryData data)
{
    struct alternates alternates = {0};
    for (size_t at = 0; at < MIN(data.len / sizeof(struct address), (size_t)ADDRESS_ALTERNATES); at++)
        alternates.list[at] = address_read(
            (ProtobufCBinaryData){sizeof(struct address), data.data + at * sizeof(struct address)});
    return alternates;
}

uint32_t alternates_count(const struct alternates *alternates)
{
    uint32_t count = 0;
    while (count < ADDRESS_ALTERNATES && alternates->list[count].family)
        count++;
    return count;
}

void alternates_describe(struct alternates *alternates, Ferry__NodeInfo *node_info)
{
    node_info->alternates =
        (ProtobufCBinaryData){alternates_count(alternates) * sizeof(struct address), (uint8_t *)alternates};
    node_info->has_alternates = node_info->alternates.len != 0;
}

static bool name_is_valid(const char *name)
{
    return !name || strlen(name) < LIMIT_NAME_BYTES;
}

/* The packed size is limited too, because a NodeInfo is kept with any unknown fields. */
static bool node_info_is_valid(const Ferry__NodeInfo *node_info, size_t max)
{
    for (size_t i = 0; i < node_info->n_ranks; i++)
        if (node_info->ranks[i]->rank >= LIMIT_RANKS)
            return false;
    return node_info->n_ranks && node_info->n_ranks <= max && name_is_valid(node_info->host) &&
           node_info->address.len == sizeof(struct address) &&
           ferry__node_info__get_packed_size(node_info) <=
               LIMIT_NODE_INFO_BYTES + node_info->n_ranks * LIMIT_RANK_INFO_BYTES;
}

bool nodes_are_valid(Ferry__NodeInfo *const *nodes, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!node_info_is_valid(nodes[i], LIMIT_LOCAL_RANKS))
            return false;
    return true;
}

static bool peer_msg_is_valid(const Ferry__PeerMsg *message)
{
    bool valid = true;
    switch (message->body_case) {
    case FERRY__PEER_MSG__BODY_RANK_JOINED: {
        const Ferry__RankJoined *joined = message->rank_joined;
        return node_info_is_valid(joined->node, 1) && joined->node->ranks[0]->rank < joined->ranks &&
               joined->ranks <= LIMIT_RANKS && name_is_valid(joined->daemon);
    }
    case FERRY__PEER_MSG__BODY_RANK_TABLE:
        return nodes_are_valid(message->rank_table->nodes, message->rank_table->n_nodes) &&
               (!message->rank_table->has_salt || message->rank_table->salt.len == PROTOCOL_SECRET_BYTES);
    case FERRY__PEER_MSG__BODY_TABLE_SOURCE:
        return node_info_is_valid(message->table_source->parent, LIMIT_LOCAL_RANKS) &&
               message->table_source->salt.len == PROTOCOL_SECRET_BYTES;
    case FERRY__PEER_MSG__BODY_REFUSAL:
        return strlen(message->refusal->text) < LIMIT_REFUSAL_BYTES;
    case FERRY__PEER_MSG__BODY_PARTS:
        for (size_t i = 0; i < message->parts->n_parts; i++)
            valid &= message->parts->parts[i]->rank < LIMIT_RANKS &&
                     message->parts->parts[i]->data.len <= LIMIT_ALLGATHER_ITEM_BYTES;
        return valid;
    case FERRY__PEER_MSG__BODY_FAILURE_UPDATE: {
        const Ferry__FailureUpdate *update = message->failure_update;
        valid = update->n_ranks == update->n_causes;
        for (size_t i = 0; valid && i < update->n_ranks; i++)
            valid = update->ranks[i] < LIMIT_RANKS && update->causes[i] >= FAILURE_PEER_ABORTED &&
                    update->causes[i] <= FAILURE_DAEMON_LOST;
        return valid;
    }
    case FERRY__PEER_MSG__BODY_REPORT:
        for (size_t i = 0; i < message->report->n_ranks; i++) {
            const Ferry__RankReport *rank = message->report->ranks[i];
            valid &= rank->has_rank && rank->rank < LIMIT_RANKS && name_is_valid(rank->backend) &&
                     name_is_valid(rank->bus_id);
        }
        return valid && message->report->n_ranks <= LIMIT_LOCAL_RANKS;
    case FERRY__PEER_MSG__BODY_MISSING:
        return !message->missing->result || strlen(message->missing->result) < LIMIT_REASON_BYTES;
    default:
        return true;
    }
}

static bool message_is_valid(const ProtobufCMessage *message)
{
    if (message->descriptor == &ferry__peer_hello__descriptor)
        return ((const Ferry__PeerHello *)message)->nonce.len == PROTOCOL_SECRET_BYTES;
    if (message->descriptor == &ferry__challenge__descriptor)
        return ((const Ferry__Challenge *)message)->nonce.len == PROTOCOL_SECRET_BYTES;
    if (message->descriptor == &ferry__auth__descriptor)
        return ((const Ferry__Auth *)message)->digest.len == PROTOCOL_SECRET_BYTES;
    return peer_msg_is_valid((const Ferry__PeerMsg *)message);
}

void peer_msg_free(void *message)
{
    protobuf_c_message_free_unpacked(message, NULL);
}

void *peer_msg_parse(const ProtobufCMessageDescriptor *type, const uint8_t *data, size_t size)
{
    ProtobufCMessage *message = protobuf_c_message_unpack(type, NULL, size, data);
    if (!message || message_is_valid(message))
        return message;
    peer_msg_free(message);
    return NULL;
}

bool nodes_are_complete(Ferry__NodeInfo *const *nodes, size_t count, uint32_t ranks)
{
    uint8_t seen[LIMIT_RANKS / 8] = {0};
    size_t total = 0;
    for (size_t i = 0; i < count; i++) {
        Ferry__RankInfo *const *listed = nodes[i]->ranks;
        if (i && listed[0]->rank < nodes[i - 1]->ranks[0]->rank)
            return false;
        for (size_t at = 0; at < nodes[i]->n_ranks; at++, total++) {
            uint32_t rank = listed[at]->rank;
            if (rank >= ranks || isset(seen, rank) || (at && rank < listed[at - 1]->rank))
                return false;
            setbit(seen, rank);
        }
    }
    return total == ranks;
}

size_t nodes_per_piece(Ferry__NodeInfo *const *nodes, size_t count)
{
    size_t fitting = 0, bytes = 0;
    while (fitting < count &&
           (bytes += 4 + ferry__node_info__get_packed_size(nodes[fitting])) <= PEER_PIECE_BYTES)
        fitting++;
    return fitting ? fitting : 1;
}
