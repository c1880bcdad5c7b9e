/* The registration cache: each client's segments, stored once however many regions refer to them. */
#pragma once

#include "daemon/core/client.h"

struct cached_segment {
    struct client *client;
    size_t references; /* one for each use in a region, and one until the client releases it */
    uint64_t serial, size;
    int fd;                          /* or -1 */
    uint64_t offset;                 /* within the file */
    uint64_t slot_size;              /* if it is an array of separate allocations, the size of each; else 0 */
    struct segment_mapping *mapping; /* set once the network has used it */
    size_t handle_size;
    uint8_t handle[];
};

/* Drops a segment's reference to its mapping, which may be NULL. server/events.c sets it. */
extern void (*segment_mapping_release)(struct segment_mapping *mapping);

/* If a limit refuses the segment, it is not cached, and regions that refer to it are refused. */
const char *segments_serve_add(struct client *client, const Ferry__Segment *message, struct frame_fds *fds);
const char *segments_serve_release(struct client *client, uint64_t serial);

/* Returns a new reference, or NULL. */
struct cached_segment *segment_get(struct client *client, uint64_t serial);
void segment_put(struct cached_segment *segment);

/* Call it once the client has no regions. */
void segments_forget(struct client *client);
