/*
 * A captured graph keeps references to its regions until it is destroyed, or until they are revoked because
 * their memory is freed. A replay runs no host code, so revoking clears the region's words in the
 * table, and kernels then stage.
 */
#pragma once

#include "libclient/reg/region.h"

/* These are called without the registry's lock. */

/* Sets *graph to the graph that `stream` is capturing, or to NULL. Returns false if it cannot be tracked. */
bool graph_of_stream(struct registry *registry, void *stream, struct graph_regions **graph);

/* Follows graphs_revoke(). On return, later replays stage these regions. */
void revoked_finish(struct registry *registry, struct region *revoked);

/* Drops the references to revoked regions once no replay is running. Returns whether to call again. */
bool revoked_sweep(struct registry *registry);

/* The rest need the lock. */

/* Returns false if memory has run out. */
bool graph_add_region(struct graph_regions *graph, struct region *region);

/* Moves `region`, and all that overlap [begin, end), from every graph to the list `revoked`. */
void graphs_revoke(struct registry *registry, const struct region *region, uint64_t begin, uint64_t end,
                   struct region **revoked);

/* Drops the references of destroyed graphs. If the registry is closing it drops all, the revoked too. */
void graphs_sweep(struct registry *registry);
