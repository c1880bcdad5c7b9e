/* The part of an exchange that crosses nodes. Shares go to node 0, which sends all of them to every node. */
#pragma once

#include "daemon/peers/cluster.h"

struct gather *gather_new(void);
void gather_free(struct gather *gather);

/* The most that one rank may share. */
size_t gather_share_limit(const struct comm *comm);

/* Takes this node's shares, by seat. Does nothing if it has them for this round. */
void gather_contribute(struct cluster *cluster, const ProtobufCBinaryData *shares);

/* Returns NULL, or what is wrong with the message. */
const char *gather_hear(struct cluster *cluster, const Ferry__Parts *parts);

/* Whether all ranks' shares are here. They stay until gather_release(). */
bool gather_is_complete(const struct cluster *cluster);
void gather_release(struct cluster *cluster);

/* As many of the complete shares as fit into a frame, from rank `first` on. It lasts until the next call. */
struct piece {
    Ferry__Part **parts;
    size_t count;
    uint32_t end;
};
struct piece gather_piece(const struct cluster *cluster, uint32_t first);
