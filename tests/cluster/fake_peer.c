/* The caller's side of the handshake, written from proto/peer.proto. */
#include "tests/cluster/fake_peer.h"

#include "daemon/base/secret.h"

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
    uint8_t text[1 + HMAC_MAX_BYTES] = {label};
    memcpy(text + 1, data, size);
    CHECK(HMAC(EVP_sha256(), secret, PROTOCOL_SECRET_BYTES, text, 1 + size, digest, NULL));
}

void fake_peer_connect(struct fake_peer *fake_peer, const struct unique_id *id,
                       Ferry__PeerHello__Purpose purpose)
{
    struct sockaddr_in name = {AF_INET, id->address.port, {htonl(INADDR_LOOPBACK)}, {0}};
    *fake_peer = (struct fake_peer){
        socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), FERRY__PEER_HELLO__INIT, {7}, {0}, 0};
    CHECK(fake_peer->socket >= 0);
    CHECK(id->address.family == 4 && memcmp(id->address.ip, &name.sin_addr, 4) == 0);
    /* From another loopback address, so that thousands of these leave ports for other tests' listeners. */
    struct sockaddr_in source = {AF_INET, 0, {htonl(INADDR_LOOPBACK + 1)}, {0}};
    CHECK(!setsockopt(fake_peer->socket, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, &(int){1}, sizeof(int)));
    CHECK(!bind(fake_peer->socket, (struct sockaddr *)&source, sizeof(source)));
    CHECKF(!connect(fake_peer->socket, (struct sockaddr *)&name, sizeof(name)), "cannot connect: %m");
    CHECK(!setsockopt(fake_peer->socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));

    uint8_t alias[PROTOCOL_SECRET_BYTES];
    Ferry__PeerHello *hello = &fake_peer->hello;
    digest_make(id->secret, LABEL_ALIAS, &id->comm, sizeof(id->comm), alias);
    memcpy(&hello->alias, alias, sizeof(hello->alias));
    hello->version = hello->oldest = PEER_VERSION;
    hello->purpose = purpose;
    hello->target = id->node;
    hello->nonce = (ProtobufCBinaryData){sizeof(fake_peer->nonce), fake_peer->nonce};
    hello->timeout_ms = 10000;
}

void fake_peer_send(const struct fake_peer *fake_peer, const ProtobufCMessage *message)
{
    static _Thread_local uint8_t frame[PEER_HEADER_BYTES + LIMIT_FRAME_BYTES];
    size_t size = peer_msg_pack(message, frame);
    CHECK_EQ(send(fake_peer->socket, frame, size, MSG_NOSIGNAL), size);
}

/* Returns NULL at the end of the connection. The frame is left in `frame`. */
static void *message_read(const struct fake_peer *fake_peer, const ProtobufCMessageDescriptor *type,
                          uint8_t *frame)
{
    if (recv(fake_peer->socket, frame, PEER_HEADER_BYTES, MSG_WAITALL) <= 0)
        return NULL;
    size_t size = peer_msg_size(frame);
    CHECK(size <= (type == &ferry__peer_msg__descriptor ? LIMIT_FRAME_BYTES : PEER_HANDSHAKE_BYTES));
    if (size)
        CHECK_EQ(recv(fake_peer->socket, frame + PEER_HEADER_BYTES, size, MSG_WAITALL), size);
    void *message = peer_msg_parse(type, frame + PEER_HEADER_BYTES, size);
    CHECK(message);
    return message;
}

int fake_peer_hello(struct fake_peer *fake_peer)
{
    fake_peer_send(fake_peer, &fake_peer->hello.base);
    uint8_t *frame = fake_peer->transcript + peer_msg_pack(&fake_peer->hello.base, fake_peer->transcript);
    Ferry__Challenge *challenge = message_read(fake_peer, &ferry__challenge__descriptor, frame);
    CHECK(challenge);
    fake_peer->transcribed =
        (size_t)(frame - fake_peer->transcript) + PEER_HEADER_BYTES + peer_msg_size(frame);
    int reject = challenge->has_reject ? (int)challenge->reject : -1;
    peer_msg_free(challenge);
    return reject;
}

bool fake_peer_prove(struct fake_peer *fake_peer, const uint8_t *secret)
{
    uint8_t digest[PROTOCOL_SECRET_BYTES], frame[PEER_HEADER_BYTES + PEER_HANDSHAKE_BYTES];
    Ferry__Auth own = FERRY__AUTH__INIT;
    digest_make(secret, LABEL_CONNECTOR, fake_peer->transcript, fake_peer->transcribed, digest);
    own.digest = (ProtobufCBinaryData){sizeof(digest), digest};
    fake_peer_send(fake_peer, &own.base);
    Ferry__Auth *theirs = message_read(fake_peer, &ferry__auth__descriptor, frame);
    if (!theirs)
        return false;
    digest_make(secret, LABEL_ACCEPTOR, fake_peer->transcript, fake_peer->transcribed, digest);
    CHECK(memcmp(digest, theirs->digest.data, sizeof(digest)) == 0);
    CHECK(!memmem(fake_peer->transcript, fake_peer->transcribed, secret, PROTOCOL_SECRET_BYTES));
    peer_msg_free(theirs);
    return true;
}

Ferry__PeerMsg *fake_peer_receive(const struct fake_peer *fake_peer)
{
    static _Thread_local uint8_t frame[PEER_HEADER_BYTES + LIMIT_FRAME_BYTES];
    Ferry__PeerMsg *message;
    while ((message = message_read(fake_peer, &ferry__peer_msg__descriptor, frame)) && !message->body_case)
        peer_msg_free(message);
    return message;
}

void fake_peer_arrive(const struct fake_peer *fake_peer, struct address address, uint32_t index,
                      uint32_t rank, uint32_t ranks)
{
    char host[32];
    snprintf(host, sizeof(host), "remote%04u", index);
    Ferry__RankInfo rank_info = FERRY__RANK_INFO__INIT, *rank_infos = &rank_info;
    rank_info.rank = rank;
    rank_info.pid = 100000 + (int)rank;
    Ferry__NodeInfo node_info = FERRY__NODE_INFO__INIT;
    node_info.identity = index;
    node_info.host = host;
    node_info.address = (ProtobufCBinaryData){sizeof(address), (uint8_t *)&address};
    node_info.n_ranks = 1;
    node_info.ranks = &rank_infos;
    Ferry__RankJoined arrival = FERRY__RANK_JOINED__INIT;
    arrival.ranks = ranks;
    arrival.node = &node_info;
    fake_peer_send(fake_peer, &PEER_MSG(RANK_JOINED, rank_joined, &arrival)->base);
}
