/* The TCP addresses at which the daemon listens for other daemons. */
#pragma once

#include <netinet/in.h>

#include "daemon/core/comm.h"

enum { SYSTEM_PORT = 28470, MAX_PEER_LISTENERS = LIMIT_ADDRESSES };

/* Listens at the address that a client's options select, preferring `previous`. Returns NULL and a reference
 * in *listener, or a message for the caller to free, with *bad_settings set if the options caused the error.
 */
char *peer_listen(const Ferry__NetOptions *options, uid_t uid, struct address previous,
                  struct peer_config *config, struct peer_listener **listener, bool *bad_settings);

/* Keeps those of a client's addresses that an interface has, even one that is down. */
struct alternates alternates_of_host(struct alternates claimed);

/* For a communicator that spans nodes. Listens at the config's alternates, and drops those where it cannot.
 */
void peer_listen_alternates(struct peer_config *config,
                            struct peer_listener *held[static ADDRESS_ALTERNATES]);

/* Returns one more reference, or NULL for NULL. */
struct peer_listener *peer_listener_hold(struct peer_listener *listener);

/* Drops a reference, or does nothing for NULL. A private daemon stops listening with the last one. */
void peer_listener_release(struct peer_listener *listener);

/* Reserves the system daemon's port on every address, without listening. If `may_move` and the port is taken,
 * sets node.port to the next free one. Returns false with errno on failure. */
bool port_reserve_system(bool may_move);

/* Clamps a client's timeout to the supported range. */
int timeout_clamp(uint32_t milliseconds);

/* Such as "10.0.0.1 port 28470". */
struct address_text {
    char text[INET6_ADDRSTRLEN + sizeof " port 65535"];
};
struct address_text address_text(struct address address);

/* Lists the oldest first. Returns how many are open. */
size_t peer_listeners_list(struct address_text texts[static MAX_PEER_LISTENERS]);

/* Has no family if the socket is not connected. */
struct address address_of_peer(int socket);

/* A link-local address is taken to be on `interface`. Returns the size of *name. */
socklen_t address_to_sockaddr(struct address address, const char *interface, struct sockaddr_storage *name);
