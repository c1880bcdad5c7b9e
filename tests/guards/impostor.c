/* Forms a communicator by hand, and frames a link's messages. */
#include "tests/guards/impostor.h"

#include "daemon/peers/proof.h"

#include <netinet/in.h>
#include <sys/mman.h>

void impostor_meet(struct impostor *impostor, struct puppet *puppet, uint64_t comm)
{
    *impostor = (struct impostor){.id.comm = comm};
    impostor->client = wire_greet(&impostor->id.node);
    impostor->id.address = address_read(invite_ask(impostor->client, comm, 0)->address);
    puppet_connect(puppet, &impostor->id, FERRY__GREETING__PURPOSE__MEET);
    CHECK(puppet_greet(puppet) == -1 && puppet_prove(puppet, impostor->id.secret));
}

/* The daemon calls its hub there, and waits for an answer for longer than any test runs. */
static struct address silent_address(struct address loopback)
{
    int port;
    CHECK(!listen(port_reserve(&port), 8));
    loopback.port = htons((uint16_t)port);
    return loopback;
}

void impostor_form(struct impostor *impostor, uint32_t ranks)
{
    struct puppet puppet;
    Ferry__Join join = wire_join(0);
    Ferry__Wishes wishes = wishes_of(0);
    impostor_meet(impostor, &puppet, join.comm);
    int page = memfd_marked(STATUS_PAGE_BYTES, 0);
    impostor->status = mmap(NULL, STATUS_PAGE_BYTES, PROT_READ, MAP_SHARED, page, 0);
    join.node = impostor->id.node;
    join.rank = 1;
    join.ranks = ranks;
    join.wishes = &wishes;
    join.has_root = true;
    join.root = (ProtobufCBinaryData){sizeof impostor->id.address, (uint8_t *)&impostor->id.address};
    wire_send(impostor->client, REQUEST(JOIN, join, &join), page);
    CHECK_EQ(wire_expect(impostor->client, FERRY__NOTICE__BODY_DIRECTORY)->directory->n_sites, 0);

    struct address address = silent_address(impostor->id.address);
    for (uint32_t rank = 0, count = 0; rank < ranks; rank += 1 + !rank, count++) {
        if (count && count % LIMIT_LOCAL_RANKS == 0) {
            puppet_connect(&puppet, &impostor->id, FERRY__GREETING__PURPOSE__MEET);
            CHECK(puppet_greet(&puppet) == -1 && puppet_prove(&puppet, impostor->id.secret));
        }
        puppet_arrive(&puppet, address, count / LIMIT_LOCAL_RANKS, rank, ranks);
    }
    for (size_t seats = 0; seats < ranks;) {
        const Ferry__Directory *directory =
            wire_expect(impostor->client, FERRY__NOTICE__BODY_DIRECTORY)->directory;
        for (size_t at = 0; at < directory->n_sites; at++)
            seats += directory->sites[at]->n_seats;
    }
    const Ferry__Roster *roster = wire_expect(impostor->client, FERRY__NOTICE__BODY_JOINED)->joined->roster;
    memcpy(impostor->key, roster->key.data, sizeof impostor->key);
}

struct puppet impostor_call(const struct impostor *impostor, Ferry__Greeting__Purpose purpose, uint32_t tag)
{
    struct puppet puppet;
    puppet_connect(&puppet, &impostor->id, purpose);
    puppet.greeting.tag = tag;
    CHECK(puppet_greet(&puppet) == -1 && puppet_prove(&puppet, impostor->key));
    CHECK(!setsockopt(puppet.socket, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){SOON, 0},
                      sizeof(struct timeval)));
    return puppet;
}

bool link_message_send(int wire, const Ferry__LinkMessage *message)
{
    static uint8_t bytes[LIMIT_FRAME_BYTES];
    uint32_t size = (uint32_t)ferry__link_message__pack(message, bytes + sizeof size);
    memcpy(bytes, &size, sizeof size);
    return send(wire, bytes, sizeof size + size, MSG_NOSIGNAL) > 0;
}

const Ferry__LinkMessage *link_message_receive(int wire)
{
    static uint8_t bytes[LIMIT_FRAME_BYTES];
    static Ferry__LinkMessage *message;
    uint32_t size;
    CHECK_EQ(recv(wire, &size, sizeof size, MSG_WAITALL), sizeof size);
    CHECK(size <= sizeof bytes && recv(wire, bytes, size, MSG_WAITALL) == size);
    ferry__link_message__free_unpacked(message, NULL);
    CHECK((message = ferry__link_message__unpack(NULL, size, bytes)));
    return message;
}
