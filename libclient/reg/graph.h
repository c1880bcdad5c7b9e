/*
 * The regions that a graph names, which it holds until it is destroyed or they are *revoked*. A replay calls
 * no host code, so its kernels learn of that only from the region's links, and then stage the buffer.
 */
#pragma once

#include "libclient/reg/region.h"

struct graph_regions;

/* The capture that `stream` is in, if any. False if that cannot be followed. Called without the lock. */
bool capture_of_stream(struct registry *registry, void *stream, struct graph_regions **capture);

/* Follows captures_revoke(), without the lock. On return, later replays stage these regions. */
void revoked_finish(struct registry *registry, struct region *revoked);

/* Releases revoked regions once no replay is running. Tells whether to call again. Called without the lock.
 */
bool revoked_sweep(struct registry *registry);

/* The rest need the lock. */

/* Takes `region`, and all that overlap [begin, end), from every graph, and adds them to the list `revoked`.
 */
void captures_revoke(struct registry *registry, const struct region *region, uint64_t begin, uint64_t end,
                     struct region **revoked);

/* False if memory has run out. */
bool capture_hold(struct graph_regions *capture, struct region *region);

/* Releases the regions of graphs that are gone; once the registry is closing, all, and the revoked. */
void captures_sweep(struct registry *registry);
