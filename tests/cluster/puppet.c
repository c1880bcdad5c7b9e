/* The caller's side of the handshake, written from proto/peer.proto. */
#include "tests/cluster/puppet.h"

#include "daemon/peers/proof.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/hmac.h>

struct unique_id id_fields(const ncclUniqueId *id)
{
    struct unique_id fields;
    CHECK_OK(unique_id_read(id, &fields));
    return fields;
}

void digest_make(const uint8_t *secret, uint8_t label, const void *data, size_t size, uint8_t *digest)
{
    uint8_t text[1 + PROOF_MOST_BYTES] = {label};
    memcpy(text + 1, data, size);
    CHECK(HMAC(EVP_sha256(), secret, PROTOCOL_SECRET_BYTES, text, 1 + size, digest, NULL));
}

void puppet_connect(struct puppet *puppet, const struct unique_id *id, Ferry__Greeting__Purpose purpose)
{
    struct sockaddr_in name = {AF_INET, id->address.port, {htonl(INADDR_LOOPBACK)}, {0}};
    *puppet =
        (struct puppet){socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), FERRY__GREETING__INIT, {7}, {0}, 0};
    CHECK(puppet->socket >= 0);
    CHECK(id->address.family == 4 && memcmp(id->address.ip, &name.sin_addr, 4) == 0);
    CHECKF(!connect(puppet->socket, (struct sockaddr *)&name, sizeof(name)), "cannot connect: %m");
    CHECK(!setsockopt(puppet->socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));

    uint8_t alias[PROTOCOL_SECRET_BYTES];
    Ferry__Greeting *greeting = &puppet->greeting;
    digest_make(id->secret, LABEL_ALIAS, &id->comm, sizeof(id->comm), alias);
    memcpy(&greeting->alias, alias, sizeof(greeting->alias));
    greeting->version = greeting->oldest = PEER_VERSION;
    greeting->purpose = purpose;
    greeting->callee = id->node;
    greeting->nonce = (ProtobufCBinaryData){sizeof(puppet->nonce), puppet->nonce};
    greeting->patience = 10000;
}

void puppet_send(const struct puppet *puppet, const ProtobufCMessage *message)
{
    static _Thread_local uint8_t frame[WIRE_HEADER_BYTES + LIMIT_FRAME_BYTES];
    size_t size = wire_pack(message, frame);
    CHECK_EQ(send(puppet->socket, frame, size, MSG_NOSIGNAL), size);
}

/* Returns NULL at the end of the connection. The frame is left in `frame`. */
static void *message_read(const struct puppet *puppet, const ProtobufCMessageDescriptor *type, uint8_t *frame)
{
    if (recv(puppet->socket, frame, WIRE_HEADER_BYTES, MSG_WAITALL) <= 0)
        return NULL;
    size_t size = wire_size(frame);
    CHECK(size <= (type == &ferry__dispatch__descriptor ? LIMIT_FRAME_BYTES : WIRE_HANDSHAKE_BYTES));
    if (size)
        CHECK_EQ(recv(puppet->socket, frame + WIRE_HEADER_BYTES, size, MSG_WAITALL), size);
    void *message = wire_parse(type, frame + WIRE_HEADER_BYTES, size);
    CHECK(message);
    return message;
}

int puppet_greet(struct puppet *puppet)
{
    puppet_send(puppet, &puppet->greeting.base);
    uint8_t *frame = puppet->transcript + wire_pack(&puppet->greeting.base, puppet->transcript);
    Ferry__Challenge *challenge = message_read(puppet, &ferry__challenge__descriptor, frame);
    CHECK(challenge);
    puppet->transcribed = (size_t)(frame - puppet->transcript) + WIRE_HEADER_BYTES + wire_size(frame);
    int rebuff = challenge->has_rebuff ? (int)challenge->rebuff : -1;
    wire_free(challenge);
    return rebuff;
}

bool puppet_prove(struct puppet *puppet, const uint8_t *secret)
{
    uint8_t digest[PROTOCOL_SECRET_BYTES], frame[WIRE_HEADER_BYTES + WIRE_HANDSHAKE_BYTES];
    Ferry__Proof own = FERRY__PROOF__INIT;
    digest_make(secret, LABEL_CALLER, puppet->transcript, puppet->transcribed, digest);
    own.digest = (ProtobufCBinaryData){sizeof(digest), digest};
    puppet_send(puppet, &own.base);
    Ferry__Proof *theirs = message_read(puppet, &ferry__proof__descriptor, frame);
    if (!theirs)
        return false;
    digest_make(secret, LABEL_ANSWERER, puppet->transcript, puppet->transcribed, digest);
    CHECK(memcmp(digest, theirs->digest.data, sizeof(digest)) == 0);
    CHECK(!memmem(puppet->transcript, puppet->transcribed, secret, PROTOCOL_SECRET_BYTES));
    wire_free(theirs);
    return true;
}

Ferry__Dispatch *puppet_receive(const struct puppet *puppet)
{
    static _Thread_local uint8_t frame[WIRE_HEADER_BYTES + LIMIT_FRAME_BYTES];
    Ferry__Dispatch *message;
    while ((message = message_read(puppet, &ferry__dispatch__descriptor, frame)) && !message->body_case)
        wire_free(message);
    return message;
}

void puppet_arrive(const struct puppet *puppet, struct address address, uint32_t index, uint32_t rank,
                   uint32_t ranks)
{
    char host[32];
    snprintf(host, sizeof(host), "puppet%04u", index);
    Ferry__Seat seat = FERRY__SEAT__INIT, *seats = &seat;
    seat.rank = rank;
    seat.pid = 100000 + (int)rank;
    Ferry__Site site = FERRY__SITE__INIT;
    site.identity = index;
    site.host = host;
    site.address = (ProtobufCBinaryData){sizeof(address), (uint8_t *)&address};
    site.n_seats = 1;
    site.seats = &seats;
    Ferry__Arrival arrival = FERRY__ARRIVAL__INIT;
    arrival.ranks = ranks;
    arrival.site = &site;
    puppet_send(puppet, &DISPATCH(ARRIVAL, arrival, &arrival)->base);
}
