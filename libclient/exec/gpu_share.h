/*
 * Divides a GPU among the communicators that use it at once. Kernels wait for their peers' kernels, so all
 * must be resident together. By default a launch takes at most half of the multiprocessors that the others
 * have left. If that is fewer blocks than it has lanes (channels), each block runs several lanes.
 */
#pragma once

#include "ipc/status_page.h"
#include "libclient/runtime/gpu.h"

struct gpu_share {
    const struct device *device;
    const struct status_page *status;
    const void *team; /* identifies the communicator; each of its ranks has its own `room` */
    uint32_t room;    /* multiprocessors */
    uint32_t min_blocks;

    /* Its latest launches. */
    uint32_t blocks;
    uint64_t capture_id; /* or 0 */
    void *stream;
    bool launching;       /* its status page does not count the launch yet */
    uint64_t waits_until; /* its stream may wait while the page's `completed` is less */
    struct gpu_share *next;
};

/* Half of the vacant multiprocessors, or more if the application asked for more, and at least one. */
uint32_t gpu_share_blocks(uint32_t vacant, uint32_t asked);

void gpu_share_add(struct gpu_share *share);
void gpu_share_remove(struct gpu_share *share);

/* How many of `wanted` blocks a launch may have: one at least. gpu_share_launched() must follow. */
uint32_t gpu_share_claim(struct gpu_share *share, uint32_t wanted, void *stream,
                         const struct gpu_capture *capture);
void gpu_share_launched(struct gpu_share *share);

/* A waiting stream holds a hardware queue, of which there are few. Returns whether the eager launch that the
 * status page has just counted may. */
bool gpu_share_claim_queue(struct gpu_share *share);
