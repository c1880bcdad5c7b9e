/* Plays another daemon, by hand, towards the daemon that made an id. */
#pragma once

#include "daemon/peer/message.h"
#include "libclient/rpc/session.h"
#include "tests/cluster/nodes.h"

struct fake_peer {
    int socket;
    Ferry__PeerHello hello;
    uint8_t nonce[PROTOCOL_SECRET_BYTES], transcript[1024];
    size_t transcribed;
};

struct unique_id id_fields(const ncclUniqueId *id);
void digest_make(const uint8_t *secret, uint8_t label, const void *data, size_t size, uint8_t *digest);

/* Connects to the id's daemon, and prepares a hello. */
void fake_peer_connect(struct fake_peer *fake_peer, const struct unique_id *id,
                       Ferry__PeerHello__Purpose purpose);

/* Sends the hello. Returns the reason for the reject, or -1 for a challenge. */
int fake_peer_hello(struct fake_peer *fake_peer);

/* Returns whether the daemon answered with a proof, which is then checked. */
bool fake_peer_prove(struct fake_peer *fake_peer, const uint8_t *secret);

void fake_peer_send(const struct fake_peer *fake_peer, const ProtobufCMessage *message);

/* The next message other than a heartbeat, for peer_msg_free(), or NULL at the end of the connection. */
Ferry__PeerMsg *fake_peer_receive(const struct fake_peer *fake_peer);

/* Announces a rank of node `index`, which is said to listen at `address`. */
void fake_peer_arrive(const struct fake_peer *fake_peer, struct address address, uint32_t index,
                      uint32_t rank, uint32_t ranks);
