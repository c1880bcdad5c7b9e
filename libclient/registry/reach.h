/* A region's key, under which the daemon sends from it and receives into it. */
#pragma once

#include "libclient/registry/region.h"

/* Sets `key`, or logs why not: because of `staged`, unless that is NULL. Called without the lock. */
void reach_open(struct registry *registry, struct region *region, const char *staged);

/* For a region that no operation names any more. */
void reach_close(struct registry *registry, struct region *region);

/* Whether transfers gain by naming keys. */
bool reach_is_direct(const struct registry *registry);
