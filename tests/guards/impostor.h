/* Plays node 0 of a communicator, with its secret, to a daemon whose one rank the test plays too. */
#pragma once

#include "tests/cluster/fake_peer.h"
#include "tests/guards/requests.h"

/* The tags of a link's connections. A transport numbers its own from the second. */
enum { TAG_CONTROL, TAG_TRANSPORT };

#define LINK_MESSAGE(which, field, value)                                                                    \
    (&(Ferry__LinkMessage){.base = PROTOBUF_C_MESSAGE_INIT(&ferry__link_message__descriptor),                \
                           .body_case = FERRY__LINK_MESSAGE__BODY_##which,                                   \
                           .field = (value)})

struct impostor {
    int client;   /* whose member 1 is rank 1 */
    int listener; /* where the daemon calls this node */
    struct status_page *status;
    struct unique_id id;
    uint8_t key[PROTOCOL_SECRET_BYTES];
};

/* Has the daemon make an id, and connects to it. */
void impostor_meet(struct impostor *impostor, struct fake_peer *fake_peer, uint64_t comm);

/* Forms the communicator, with rank 1 on the daemon and all others here. */
void impostor_form(struct impostor *impostor, uint32_t ranks);

/* An authenticated connection. */
struct fake_peer impostor_call(const struct impostor *impostor, Ferry__PeerHello__Purpose purpose,
                               uint32_t tag);

/* Accepts the daemon's next call for `purpose`, and reads its hello. Other calls stay unanswered. */
int impostor_accept(const struct impostor *impostor, Ferry__PeerHello__Purpose purpose);

/* Sends a message on a link's control socket. Returns false once the daemon has closed that. */
bool link_message_send(int control, const Ferry__LinkMessage *message);

/* The next message, which lasts until the next call. */
const Ferry__LinkMessage *link_message_receive(int control);
