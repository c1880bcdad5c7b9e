/* Forms a communicator by hand, and frames a link's messages. */
#include "tests/guards/impostor.h"

#include "daemon/base/secret.h"

#include <netinet/in.h>
#include <sys/mman.h>

void impostor_meet(struct impostor *impostor, struct fake_peer *fake_peer, uint64_t comm)
{
    *impostor = (struct impostor){.id.comm = comm};
    impostor->client = wire_hello(&impostor->id.node);
    impostor->id.address = address_read(invite_ask(impostor->client, comm, 0)->address);
    fake_peer_connect(fake_peer, &impostor->id, FERRY__PEER_HELLO__PURPOSE__JOIN);
    CHECK(fake_peer_hello(fake_peer) == -1 && fake_peer_prove(fake_peer, impostor->id.secret));
}

/* The daemon calls its coordinator there, and waits for an answer for longer than any test runs. */
static struct address silent_address(struct impostor *impostor)
{
    struct address loopback = impostor->id.address;
    int port;
    CHECK(!listen(impostor->listener = port_reserve(&port), 8));
    loopback.port = htons((uint16_t)port);
    return loopback;
}

void impostor_form(struct impostor *impostor, uint32_t ranks)
{
    struct fake_peer fake_peer;
    Ferry__Join join = wire_join(0);
    Ferry__NetOptions options = options_of(0);
    impostor_meet(impostor, &fake_peer, join.comm);
    int page = memfd_marked(STATUS_PAGE_BYTES, 0);
    impostor->status = mmap(NULL, STATUS_PAGE_BYTES, PROT_READ, MAP_SHARED, page, 0);
    join.node = impostor->id.node;
    join.rank = 1;
    join.ranks = ranks;
    join.options = &options;
    join.has_root = true;
    join.root = (ProtobufCBinaryData){sizeof impostor->id.address, (uint8_t *)&impostor->id.address};
    wire_send(impostor->client, REQUEST(JOIN, join, &join), page);
    CHECK_EQ(wire_expect(impostor->client, FERRY__NOTIFICATION__BODY_NODE_TABLE)->node_table->n_nodes, 0);

    struct address address = silent_address(impostor);
    for (uint32_t rank = 0, count = 0; rank < ranks; rank += 1 + !rank, count++) {
        if (count && count % LIMIT_LOCAL_RANKS == 0) {
            fake_peer_connect(&fake_peer, &impostor->id, FERRY__PEER_HELLO__PURPOSE__JOIN);
            CHECK(fake_peer_hello(&fake_peer) == -1 && fake_peer_prove(&fake_peer, impostor->id.secret));
        }
        fake_peer_arrive(&fake_peer, address, count / LIMIT_LOCAL_RANKS, rank, ranks);
    }
    for (size_t rank_infos = 0; rank_infos < ranks;) {
        const Ferry__NodeTable *directory =
            wire_expect(impostor->client, FERRY__NOTIFICATION__BODY_NODE_TABLE)->node_table;
        for (size_t at = 0; at < directory->n_nodes; at++)
            rank_infos += directory->nodes[at]->n_ranks;
    }
    const Ferry__LocalGroup *local_group =
        wire_expect(impostor->client, FERRY__NOTIFICATION__BODY_JOINED)->joined->local_group;
    memcpy(impostor->key, local_group->key.data, sizeof impostor->key);
}

struct fake_peer impostor_call(const struct impostor *impostor, Ferry__PeerHello__Purpose purpose,
                               uint32_t tag)
{
    struct fake_peer fake_peer;
    fake_peer_connect(&fake_peer, &impostor->id, purpose);
    fake_peer.hello.tag = tag;
    CHECK(fake_peer_hello(&fake_peer) == -1 && fake_peer_prove(&fake_peer, impostor->key));
    CHECK(!setsockopt(fake_peer.socket, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){SOON, 0},
                      sizeof(struct timeval)));
    return fake_peer;
}

int impostor_accept(const struct impostor *impostor, Ferry__PeerHello__Purpose purpose)
{
    for (;;) {
        uint8_t frame[PEER_HANDSHAKE_BYTES];
        int socket = accept(impostor->listener, NULL, NULL);
        CHECK(socket >= 0);
        CHECK_EQ(recv(socket, frame, PEER_HEADER_BYTES, MSG_WAITALL), PEER_HEADER_BYTES);
        size_t size = peer_msg_size(frame);
        CHECK(size <= sizeof frame && recv(socket, frame, size, MSG_WAITALL) == (ssize_t)size);
        Ferry__PeerHello *hello = peer_msg_parse(&ferry__peer_hello__descriptor, frame, size);
        bool wanted = hello && hello->purpose == purpose;
        peer_msg_free(hello);
        if (wanted)
            return socket;
    }
}

bool link_message_send(int control, const Ferry__LinkMessage *message)
{
    static uint8_t bytes[LIMIT_FRAME_BYTES];
    uint32_t size = (uint32_t)ferry__link_message__pack(message, bytes + sizeof size);
    memcpy(bytes, &size, sizeof size);
    return send(control, bytes, sizeof size + size, MSG_NOSIGNAL) > 0;
}

const Ferry__LinkMessage *link_message_receive(int control)
{
    static uint8_t bytes[LIMIT_FRAME_BYTES];
    static Ferry__LinkMessage *message;
    uint32_t size;
    CHECK_EQ(recv(control, &size, sizeof size, MSG_WAITALL), sizeof size);
    CHECK(size <= sizeof bytes && recv(control, bytes, size, MSG_WAITALL) == size);
    ferry__link_message__free_unpacked(message, NULL);
    CHECK((message = ferry__link_message__unpack(NULL, size, bytes)));
    return message;
}
