/* Chooses a plan for a call and cuts it into lanes and chunks: a pure function of its signature and the
 * topology. */
#pragma once

#include "kernels/arena.h"
#include "kernels/work.h"
#include "libclient/algo/algorithms.h"

/* What suits an executor. The ranks of a communicator must all use the same. */
struct tuning {
    uint32_t lanes;
    uint32_t room;              /* the multiprocessors of its GPU that a rank has to itself */
    uint32_t min_blocks;        /* how many of them the application wants it to take */
    uint32_t inbox_bytes;       /* at most, for one peer and lane */
    uint32_t slot_bytes;        /* at most, for one lane of a collective, */
    uint32_t pair_slot_bytes;   /* and of a transfer */
    uint32_t packet_bytes;      /* the most that a rank sends to one peer as packets */
    uint32_t direct_bytes;      /* the most that a rank reads from its peers to spare a second exchange */
    uint32_t pair_direct_bytes; /* the same for an AllReduce of two ranks, where it costs no extra traffic */
    uint32_t pushes; /* 1 for an executor that no signal can stop between a check and a write to a peer */
    uint32_t lane_packet_bytes; /* a further lane is worth it for each this many bytes of packets, */
    uint32_t lane_bytes;        /* or of a block */
    uint32_t sizes_may_differ;  /* 1 if a send and its receive may */
};

extern const struct tuning tuning_cpu, tuning_gpu;

struct planner {
    struct tuning tuning;
    struct arena_layout layout;
    struct plan_library library;
};

void planner_init(struct planner *planner, const struct tuning *tuning, uint32_t ranks);

/*
 * Completes a work whose signature, buffers and regions are set. A send to `rank` itself is planned as a
 * copy, and carries the output of its receive.
 */
void planner_plan(const struct planner *planner, uint32_t rank, struct work *work);

/* The bytes that `rank` reads from the input, and writes to the output, of a call with this signature. */
uint64_t signature_input_bytes(const struct signature *signature, uint32_t ranks, uint32_t rank);
uint64_t signature_output_bytes(const struct signature *signature, uint32_t ranks, uint32_t rank);
