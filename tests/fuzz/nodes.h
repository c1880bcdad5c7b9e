/* The other nodes of the fake ranks' communicator. Node n has ranks 2n and 2n + 1. */
#pragma once

#include <event2/buffer.h>

#include "daemon/base/secret.h"
#include "daemon/peer/message.h"
#include "tests/fuzz/ranks.h"

enum { MOST_NODES = 4, NODE_RANKS = 2, NODES_COMM = 1 };

extern struct nodes {
    uint32_t count, own; /* the daemon is node `own` */
    enum mood mood;
    bool refusing; /* its calls */
} nodes;

/* A connection between the daemon and another node. */
struct peer {
    struct end end;
    struct evbuffer *input, *output;
    enum { PEER_HELLO, PEER_CHALLENGE, PEER_PROOF, PEER_PROVEN } stage; /* what it waits for */
    bool calls;
    Ferry__PeerHello__Purpose purpose;
    uint32_t node, tag;
    uint8_t transcript[HMAC_MAX_BYTES];
    size_t transcribed;

    /* Of a data link. */
    uint64_t landed, told;      /* the daemon's writes, and how many have had an ack */
    uint64_t skip;              /* bytes of the latest frame that are still to come */
    uint64_t export_id, bounce; /* the latest that were heard of */
};

static inline uint64_t identity_of(uint32_t index)
{
    return index == nodes.own ? 1 : 2 + index;
}

/* peers.c */

void peers_start(void);
void peers_end(void);

/* Another node than the daemon's. */
uint32_t node_pick(void);

/* The latest that has been proven, or NULL. */
struct peer *peer_find(Ferry__PeerHello__Purpose purpose, uint32_t index, uint32_t tag);
void peer_call(Ferry__PeerHello__Purpose purpose, uint32_t index, uint32_t tag);

/* These take NULL. The script may change the message, and its size. */
void peer_write(struct peer *peer, const void *bytes, size_t size);
void peer_send(struct peer *peer, ProtobufCMessage *message);

/* Takes a message from the input, if all of it is there. It lasts as long as the script. */
bool peer_receive(struct peer *peer, ProtobufCBinaryData *message);

void nodes_turn(void), nodes_refuse(void), node_call(void), node_hang_up(void), node_babble(void);

/* peer_messages.c */

void peer_msgs_hear(struct peer *peer);
void remote_query_serve(struct peer *peer);

/* With nothing from the script. */
void nodes_form(void);

void node_arrive(void), node_rank_table(void), node_fail(void), node_share(void), node_depart(void);
void node_table_source(void), node_table_fetch(void);

/* links.c */

void link_bytes_hear(struct peer *peer);

/* With nothing from the script. */
void node_link(uint32_t index);

void node_connect(void), node_lookup(void), node_export(void), node_invalidate(void), node_release(void),
    node_gone(void);
void node_bounce_request(void), node_bounce_result(void), node_hello(void), node_frame(void),
    node_error_cause(void);
