/* The regions that a graph names, which it holds until it is destroyed. */
#pragma once

#include "libclient/registry/region.h"

struct capture;

/* The capture that `stream` is in, if any. False if that cannot be followed. Called without the lock. */
bool capture_of_stream(struct registry *registry, void *stream, struct capture **capture);

/* The rest need the lock. */

/* False if memory has run out. */
bool capture_hold(struct capture *capture, struct region *region);

/* Releases the regions of graphs that are gone; once the registry is closing, those of all graphs. */
void captures_sweep(struct registry *registry);
