/* The network addresses at which the daemon listens for other daemons. */
#pragma once

#include <net/if.h>
#include <netinet/in.h>
#include <stdbool.h>

#include "ipc/address.h"
#include "ipc/limits.h"
#include "ipc/protocol.h"

enum { SYSTEM_PORT = 28470, MOST_DOORS = LIMIT_ADDRESSES };

/* A communicator's way to other nodes. */
struct reach {
    uid_t uid;              /* who is charged for its connections */
    struct address address; /* none, if the daemon could not listen */
    char interface[IF_NAMESIZE];
    int connect_ms, peer_ms; /* FERRY_CONNECT_TIMEOUT and FERRY_PEER_TIMEOUT */
};

struct door;

/*
 * Listens on the one address that a client's settings choose, and at `former` if they allow it. Returns NULL
 * and a hold on *door, or a text for the caller to free, with whether the settings are to blame.
 */
char *door_open(const Ferry__Wishes *wishes, uid_t uid, struct address former, struct reach *reach,
                struct door **door, bool *misused);

/* A private daemon stops listening there with the last hold. Takes NULL. */
void door_release(struct door *door);

/*
 * Keeps other programs off the system daemon's port, on every address, without listening. If `may_move` and
 * the port is taken, it sets node.port to the next free one. Returns false, with errno set, if it has none.
 */
bool port_reserve_system(bool may_move);

/* A client's timeout, within bounds. */
int timeout_read(uint32_t milliseconds);

/* Such as "10.0.0.1 port 28470". */
struct address_text {
    char text[INET6_ADDRSTRLEN + sizeof " port 65535"];
};
struct address_text address_text(struct address address);

/* Returns how many are open. */
size_t doors_list(struct address_text texts[static MOST_DOORS]);

/* A link-local address is taken to be on `interface`. Returns the size of *name. */
socklen_t address_name(struct address address, const char *interface, struct sockaddr_storage *name);
