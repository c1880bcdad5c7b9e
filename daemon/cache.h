/* The registration cache: each client's segments, held once however many regions name them. */
#pragma once

#include "daemon/client.h"

struct segment {
    struct client *client;
    size_t references; /* one for each use in a region, and one until the client releases it */
    uint64_t serial, size;
    int fd;                          /* or -1 */
    uint64_t offset;                 /* in its file */
    uint64_t slot_size;              /* 0, or that of its separate allocations */
    struct segment_mapping *mapping; /* once the network has used it */
    size_t handle_size;
    uint8_t handle[];
};

/* A segment that is refused is left out, and so the regions that name it are refused. */
const char *cache_serve_segment(struct client *client, const Ferry__Segment *message, struct frame_fds *fds);
const char *cache_serve_release(struct client *client, uint64_t serial);

/* Returns a new reference, or NULL. */
struct segment *segment_get(struct client *client, uint64_t serial);
void segment_put(struct segment *segment);

/* Call it once the client has no regions. */
void cache_forget(struct client *client);
