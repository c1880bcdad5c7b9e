/* A peer's slab on `host`: addresses for all of it, and pages only in the registered slots. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct slot_map;

/* False and NULL leave a cause in cause.h. */

/* `base` is `size` reserved bytes, which stay the caller's to unmap. */
struct slot_map *slot_map_new(char *base, size_t size, size_t slot_size);

/* Takes NULL. */
void slot_map_free(struct slot_map *map);

/* Maps the slot that holds `offset` from the slab's memfd, or counts one more use of it. */
bool slot_map_add(struct slot_map *map, uint64_t offset, int fd);

void slot_map_remove(struct slot_map *map, uint64_t offset);
