/* Connections with the daemon that either side opened, and their handshakes. */
#include <arpa/inet.h>
#include <errno.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "daemon/base/daemon.h"
#include "daemon/peer/handshake.h"
#include "tests/fuzz/fakes.h"
#include "tests/fuzz/nodes.h"

enum { MOST_PEERS = 32, TIMEOUT_MS = 1000 };

struct nodes nodes;

static struct peer peers[MOST_PEERS];
static const uint8_t nonce[PROTOCOL_SECRET_BYTES];
static uint8_t key[PROTOCOL_SECRET_BYTES];
static uint64_t alias;

uint32_t node_pick(void)
{
    return (nodes.own + 1 + script_below(nodes.count - 1)) % nodes.count;
}

struct peer *peer_find(Ferry__PeerHello__Purpose purpose, uint32_t index, uint32_t tag)
{
    for (size_t at = MOST_PEERS; at-- > 0;) {
        struct peer *peer = &peers[at];
        if (peer->end.open && peer->stage == PEER_PROVEN && peer->purpose == purpose && peer->node == index &&
            peer->tag == tag)
            return peer;
    }
    return NULL;
}

/* Sending and receiving. */

void peer_write(struct peer *peer, const void *bytes, size_t size)
{
    if (!peer)
        return;
    evbuffer_add(peer->output, bytes, size);
    evbuffer_write(peer->output, peer->end.fd);
}

/* The sizes on a data link are little-endian. */
static uint32_t size_swap(const struct peer *peer, uint32_t size)
{
    return peer->stage == PEER_PROVEN && peer->purpose == FERRY__PEER_HELLO__PURPOSE__DATA ? size
                                                                                           : htonl(size);
}

static void transcript_add(struct peer *peer, uint32_t header, ProtobufCBinaryData message)
{
    if (peer->stage >= PEER_PROOF || message.len > PEER_HANDSHAKE_BYTES)
        return;
    memcpy(peer->transcript + peer->transcribed, &header, sizeof header);
    memcpy(peer->transcript + peer->transcribed + sizeof header, message.data, message.len);
    peer->transcribed += sizeof header + message.len;
}

/* A connection is for what its hello says, whichever end sent that and however it was changed. */
static bool hello_note(struct peer *peer, ProtobufCBinaryData message)
{
    Ferry__PeerHello *hello = peer_msg_parse(&ferry__peer_hello__descriptor, message.data, message.len);
    if (!hello)
        return false;
    peer->purpose = hello->purpose;
    peer->node = peer->calls ? peer->node : (uint32_t)hello->target - 2;
    peer->tag = hello->tag;
    peer_msg_free(hello);
    return true;
}

void peer_send(struct peer *peer, ProtobufCMessage *message)
{
    ProtobufCBinaryData packed = script_pack(message);
    uint32_t size = script_byte() < 0xf8 ? (uint32_t)packed.len : (uint32_t)script_number();
    if (!peer)
        return;
    uint32_t header = size_swap(peer, size);
    if (message->descriptor == &ferry__peer_hello__descriptor)
        hello_note(peer, packed);
    transcript_add(peer, header, packed);
    evbuffer_add(peer->output, &header, sizeof header);
    peer_write(peer, packed.data, packed.len);
}

bool peer_receive(struct peer *peer, ProtobufCBinaryData *message)
{
    uint32_t header;
    if (evbuffer_copyout(peer->input, &header, sizeof header) != sizeof header)
        return false;
    size_t size = size_swap(peer, header);
    if (evbuffer_get_length(peer->input) < sizeof header + size)
        return false;
    *message = (ProtobufCBinaryData){size, script_alloc(size)};
    evbuffer_drain(peer->input, sizeof header);
    evbuffer_remove(peer->input, message->data, size);
    transcript_add(peer, header, *message);
    return true;
}

/* Handshakes. */

static void proof_send(struct peer *peer)
{
    uint8_t digest[PROTOCOL_SECRET_BYTES];
    bool forming = peer->purpose == FERRY__PEER_HELLO__PURPOSE__JOIN ||
                   peer->purpose == FERRY__PEER_HELLO__PURPOSE__ROOT_QUERY;
    secret_hmac(forming ? fake_rank_secret : key, peer->calls ? LABEL_CONNECTOR : LABEL_ACCEPTOR,
                peer->transcript, peer->transcribed, digest);
    peer_send(peer, &MESSAGE(Auth, auth, .digest = BYTES(digest))->base);
}

static void hello_hear(struct peer *peer, ProtobufCBinaryData message)
{
    CHECK(hello_note(peer, message));
    peer_send(peer, &MESSAGE(Challenge, challenge, .version = PEER_VERSION, .nonce = BYTES(nonce),
                             .timeout_ms = TIMEOUT_MS)
                         ->base);
}

static void handshake_advance(struct peer *peer, ProtobufCBinaryData message)
{
    int stage = peer->stage;
    if (stage == PEER_HELLO)
        hello_hear(peer, message);
    peer->stage = PEER_PROOF;
    if (stage == (peer->calls ? PEER_CHALLENGE : PEER_PROOF))
        proof_send(peer);
    if (stage != PEER_PROOF)
        return;
    peer->stage = PEER_PROVEN;
    if (peer->purpose >= FERRY__PEER_HELLO__PURPOSE__QUERY &&
        peer->purpose != FERRY__PEER_HELLO__PURPOSE__TABLE && !peer->calls)
        remote_query_serve(peer);
}

static void peer_close(struct peer *peer)
{
    if (!peer->end.open)
        return;
    end_close(&peer->end);
    evbuffer_free(peer->input);
    evbuffer_free(peer->output);
}

static void on_bytes(struct end *end)
{
    static char bytes[1 << 18];
    struct peer *peer = CONTAINER_OF(end, struct peer, end);
    ssize_t size = read(end->fd, bytes, sizeof bytes);
    if (size <= 0) {
        peer_close(peer);
        return;
    }
    evbuffer_add(peer->input, bytes, (size_t)size);
    for (ProtobufCBinaryData message;
         nodes.mood != MOOD_SILENT && peer->stage != PEER_PROVEN && peer_receive(peer, &message);)
        handshake_advance(peer, message);
    if (peer->stage == PEER_PROVEN && peer->purpose == FERRY__PEER_HELLO__PURPOSE__DATA)
        link_bytes_hear(peer);
    else if (peer->stage == PEER_PROVEN)
        peer_msgs_hear(peer);
}

/* Returns NULL, having closed the socket, if there are too many. */
static struct peer *peer_open(int socket)
{
    for (struct peer *peer = peers; peer < peers + MOST_PEERS; peer++) {
        if (!peer->end.open) {
            *peer = (struct peer){.input = evbuffer_new(), .output = evbuffer_new()};
            end_open(&peer->end, socket, &nodes.mood, on_bytes);
            return peer;
        }
    }
    close(socket);
    return NULL;
}

static int on_dialled(int socket)
{
    if (nodes.refusing)
        close(socket);
    return !nodes.refusing && peer_open(socket) ? 0 : ECONNREFUSED;
}

void peer_call(Ferry__PeerHello__Purpose purpose, uint32_t index, uint32_t tag)
{
    int pair[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair) == 0);
    handshake_accept(pair[0]);
    struct peer *peer = peer_open(pair[1]);
    if (!peer)
        return;
    peer->calls = true;
    peer->stage = PEER_CHALLENGE;
    peer->node = index;
    peer_send(peer, &MESSAGE(PeerHello, peer_hello, .version = PEER_VERSION, .oldest = PEER_VERSION,
                             .purpose = purpose, .target = node.identity, .alias = alias,
                             .nonce = BYTES(nonce), .node = index, .tag = tag, .timeout_ms = TIMEOUT_MS)
                         ->base);
}

void peers_start(void)
{
    nodes = (struct nodes){.count = 2};
    fakes.dialled = on_dialled;
    if (alias)
        return;
    uint8_t salt[PROTOCOL_SECRET_BYTES];
    secret_random(salt);
    secret_hmac(fake_rank_secret, LABEL_KEY, salt, sizeof salt, key);
    alias = comm_alias(NODES_COMM, fake_rank_secret);
}

void peers_end(void)
{
    nodes.refusing = true;
    for (size_t at = 0; at < MOST_PEERS; at++)
        peer_close(&peers[at]);
}

/* Steps. */

void nodes_turn(void)
{
    nodes.mood = script_below(MOOD_COUNT);
}

void nodes_refuse(void)
{
    nodes.refusing = !nodes.refusing;
}

void node_call(void)
{
    Ferry__PeerHello__Purpose purpose = script_below(5);
    uint32_t index = node_pick();
    peer_call(purpose, index, purpose == FERRY__PEER_HELLO__PURPOSE__DATA ? script_below(20) : 0);
}

void node_hang_up(void)
{
    peer_close(&peers[script_below(MOST_PEERS)]);
}

/* Bytes as they stand in the script, on any connection at any stage. */
void node_babble(void)
{
    struct peer *peer = &peers[script_below(MOST_PEERS)];
    uint8_t bytes[128];
    size_t size = script_below(sizeof bytes);
    for (size_t at = 0; at < size; at++)
        bytes[at] = script_byte();
    peer_write(peer->end.open ? peer : NULL, bytes, size);
}
