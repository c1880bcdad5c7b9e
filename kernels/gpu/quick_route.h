/*
 * A *quick route*: one collective across nodes, of one lane and one pass, by a rank that is alone on its
 * node. The host has worked out its acts and addresses, which would take a GPU about as long as the network.
 * The messages are a lane's, so each rank may run either, and a lane takes over whenever a wait goes badly.
 */
#pragma once

#include "kernels/gpu/launch.h"
#include "kernels/net/route.h"

#define GPU_QUICK_ROUTE_KERNEL "ferry_quick_route"
#define QUICK_ROUTE_CUES 12
#define QUICK_ROUTE_LEGS 16

/* An act, and where the route stands before it. That of a move has its longest leg's length as `bytes`. */
struct cue {
    struct act act;
    uint32_t heard;
    uint8_t step, index;
    uint8_t first_leg, legs;
};

/* Fields mean what they do in `struct launch`. Addresses and offsets in the pool are those of turn 0. */
struct quick_route {
    uint64_t completed;
    uint32_t work_count;
    uint16_t queue_count, blocks;
    uint32_t cue_count, leg_count;
    struct launch_context context;
    struct work work;
    struct port port;
    struct cue cues[QUICK_ROUTE_CUES];
    struct leg legs[QUICK_ROUTE_LEGS];
};

static_assert(sizeof(struct quick_route) <= 3840, "arguments are limited to 4 KiB");
