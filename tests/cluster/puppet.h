/* Plays another daemon, by hand, towards the daemon that made an id. */
#pragma once

#include "daemon/peers/wire.h"
#include "libclient/session/session.h"
#include "tests/cluster/nodes.h"

struct puppet {
    int socket;
    Ferry__Greeting greeting;
    uint8_t nonce[PROTOCOL_SECRET_BYTES], transcript[1024];
    size_t transcribed;
};

struct unique_id id_fields(const ncclUniqueId *id);
void digest_make(const uint8_t *secret, uint8_t label, const void *data, size_t size, uint8_t *digest);

/* Connects to the id's daemon, and prepares a greeting. */
void puppet_connect(struct puppet *puppet, const struct unique_id *id, Ferry__Greeting__Purpose purpose);

/* Sends the greeting. Returns the rebuff, or -1 for a challenge. */
int puppet_greet(struct puppet *puppet);

/* Returns whether the daemon answered with a proof, which is then checked. */
bool puppet_prove(struct puppet *puppet, const uint8_t *secret);

void puppet_send(const struct puppet *puppet, const ProtobufCMessage *message);

/* The next message other than a heartbeat, for wire_free(), or NULL at the end of the connection. */
Ferry__Dispatch *puppet_receive(const struct puppet *puppet);

/* Announces a rank of node `index`, which is said to listen at `address`. */
void puppet_arrive(const struct puppet *puppet, struct address address, uint32_t index, uint32_t rank,
                   uint32_t ranks);
