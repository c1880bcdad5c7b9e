/*
 * Divides a GPU among the communicators that use it at once. Kernels wait for their peers' kernels, so all
 * must be resident together. By default a launch takes at most half of the multiprocessors that the others
 * have left, and a launch with fewer blocks than lanes serves the lanes in turn.
 */
#pragma once

#include "ipc/status_page.h"
#include "libclient/runtime/gpu.h"

struct gpu_share {
    const struct device *device;
    const struct status_page *status;
    const void *team; /* equal for the ranks of one communicator, which each have a `room` of their own */
    uint32_t room;    /* multiprocessors */
    uint32_t min_blocks;

    /* Of its latest launches. */
    uint32_t blocks;
    uint64_t capture_id; /* or 0 */
    void *stream;
    bool launching; /* its status page does not count the launch yet */
    struct gpu_share *next;
};

/* Half of the vacant multiprocessors, or as many of them as the application asked for: one at least. */
uint32_t gpu_share_blocks(uint32_t vacant, uint32_t asked);

void gpu_share_add(struct gpu_share *share);
void gpu_share_remove(struct gpu_share *share);

/* How many of `wanted` blocks a launch may have: one at least. gpu_share_launched() must follow. */
uint32_t gpu_share_claim(struct gpu_share *share, uint32_t wanted, void *stream,
                         const struct gpu_capture *capture);
void gpu_share_launched(struct gpu_share *share);
