/* Frames, parses and checks the messages between daemons. */
#include "daemon/peers/wire.h"

#include <arpa/inet.h>
#include <string.h>

#include "ipc/status_page.h"

size_t wire_size(const uint8_t header[static WIRE_HEADER_BYTES])
{
    uint32_t size;
    memcpy(&size, header, sizeof size);
    return ntohl(size);
}

size_t wire_pack(const ProtobufCMessage *message, uint8_t *frame)
{
    size_t size = protobuf_c_message_pack(message, frame + WIRE_HEADER_BYTES);
    memcpy(frame, &(uint32_t){htonl((uint32_t)size)}, WIRE_HEADER_BYTES);
    return WIRE_HEADER_BYTES + size;
}

struct address address_read(ProtobufCBinaryData data)
{
    struct address address = {0};
    if (data.len == sizeof address && (data.data[0] == 4 || data.data[0] == 6))
        memcpy(&address, data.data, sizeof address);
    return address;
}

static bool name_is_sound(const char *name)
{
    return !name || strlen(name) < LIMIT_NAME_BYTES;
}

/* A site is kept as it came, with any fields that this release does not know. */
static bool site_is_sound(const Ferry__Site *site, size_t most)
{
    for (size_t i = 0; i < site->n_seats; i++)
        if (site->seats[i]->rank >= LIMIT_RANKS)
            return false;
    return site->n_seats && site->n_seats <= most && name_is_sound(site->host) &&
           site->address.len == sizeof(struct address) &&
           ferry__site__get_packed_size(site) <= LIMIT_SITE_BYTES + site->n_seats * LIMIT_SEAT_BYTES;
}

static bool arrival_is_sound(const Ferry__Arrival *arrival)
{
    return site_is_sound(arrival->site, 1) && arrival->site->seats[0]->rank < arrival->ranks &&
           arrival->ranks <= LIMIT_RANKS;
}

static bool roll_is_sound(const Ferry__Roll *roll)
{
    for (size_t i = 0; i < roll->n_sites; i++)
        if (!site_is_sound(roll->sites[i], LIMIT_LOCAL_RANKS))
            return false;
    return !roll->has_salt || roll->salt.len == PROTOCOL_SECRET_BYTES;
}

static bool parts_are_sound(const Ferry__Parts *parts)
{
    for (size_t i = 0; i < parts->n_parts; i++)
        if (parts->parts[i]->rank >= LIMIT_RANKS || parts->parts[i]->data.len > LIMIT_SHARE_BYTES)
            return false;
    return true;
}

static bool departures_are_sound(const Ferry__Departures *departures)
{
    if (departures->n_ranks != departures->n_causes)
        return false;
    for (size_t i = 0; i < departures->n_ranks; i++)
        if (departures->ranks[i] >= LIMIT_RANKS || departures->causes[i] < FAILURE_PEER_ABORTED ||
            departures->causes[i] > FAILURE_DAEMON_LOST)
            return false;
    return true;
}

static bool report_is_sound(const Ferry__CommReport *report)
{
    for (size_t i = 0; i < report->n_ranks; i++) {
        const Ferry__RankReport *rank = report->ranks[i];
        if (!rank->has_rank || rank->rank >= LIMIT_RANKS || !name_is_sound(rank->backend) ||
            !name_is_sound(rank->bus_id))
            return false;
    }
    return report->n_ranks <= LIMIT_LOCAL_RANKS;
}

static bool dispatch_is_sound(const Ferry__Dispatch *dispatch)
{
    switch (dispatch->body_case) {
    case FERRY__DISPATCH__BODY_ARRIVAL:
        return arrival_is_sound(dispatch->arrival);
    case FERRY__DISPATCH__BODY_ROLL:
        return roll_is_sound(dispatch->roll);
    case FERRY__DISPATCH__BODY_REFUSAL:
        return strlen(dispatch->refusal->text) < LIMIT_REFUSAL_BYTES;
    case FERRY__DISPATCH__BODY_PARTS:
        return parts_are_sound(dispatch->parts);
    case FERRY__DISPATCH__BODY_DEPARTURES:
        return departures_are_sound(dispatch->departures);
    case FERRY__DISPATCH__BODY_REPORT:
        return report_is_sound(dispatch->report);
    case FERRY__DISPATCH__BODY_MISSING:
        return !dispatch->missing->result || strlen(dispatch->missing->result) < LIMIT_REASON_BYTES;
    default:
        return true;
    }
}

static bool message_is_sound(const ProtobufCMessage *message)
{
    if (message->descriptor == &ferry__greeting__descriptor)
        return ((const Ferry__Greeting *)message)->nonce.len == PROTOCOL_SECRET_BYTES;
    if (message->descriptor == &ferry__challenge__descriptor)
        return ((const Ferry__Challenge *)message)->nonce.len == PROTOCOL_SECRET_BYTES;
    if (message->descriptor == &ferry__proof__descriptor)
        return ((const Ferry__Proof *)message)->digest.len == PROTOCOL_SECRET_BYTES;
    return dispatch_is_sound((const Ferry__Dispatch *)message);
}

void wire_free(void *message)
{
    protobuf_c_message_free_unpacked(message, NULL);
}

void *wire_parse(const ProtobufCMessageDescriptor *type, const uint8_t *data, size_t size)
{
    ProtobufCMessage *message = protobuf_c_message_unpack(type, NULL, size, data);
    if (!message || message_is_sound(message))
        return message;
    wire_free(message);
    return NULL;
}

bool sites_are_whole(Ferry__Site *const *sites, size_t count, uint32_t ranks)
{
    bool seen[LIMIT_RANKS] = {0};
    size_t total = 0;
    for (size_t i = 0; i < count; i++) {
        Ferry__Seat *const *seats = sites[i]->seats;
        if (i && seats[0]->rank < sites[i - 1]->seats[0]->rank)
            return false;
        for (size_t at = 0; at < sites[i]->n_seats; at++, total++) {
            if (seats[at]->rank >= ranks || seen[seats[at]->rank] ||
                (at && seats[at]->rank < seats[at - 1]->rank))
                return false;
            seen[seats[at]->rank] = true;
        }
    }
    return total == ranks;
}

size_t sites_fitting(Ferry__Site *const *sites, size_t count)
{
    size_t fitting = 0, bytes = 0;
    while (fitting < count && (bytes += 4 + ferry__site__get_packed_size(sites[fitting])) <= WIRE_PIECE_BYTES)
        fitting++;
    return fitting ? fitting : 1;
}
