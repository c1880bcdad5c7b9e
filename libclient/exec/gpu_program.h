/* Turns a batch into what a GPU kernel runs: see `struct launch`. */
#pragma once

#include "ipc/table.h"
#include "kernels/gpu/launch.h"
#include "libclient/algo/planner.h"
#include "nccl.h"

enum program_kernel { KERNEL_RUN, KERNEL_LONE, KERNEL_LL };

/* It keeps its memory from one launch to the next. All zeros is an empty one. */
struct gpu_program {
    char *bytes;
    size_t size, capacity;
    enum program_kernel kernel;
    bool parks;              /* set by the caller: it is launched in rounds, of the general kernel */
    uint64_t serial;         /* of the launch */
    struct table placements; /* by the address of a schedule */
};

/*
 * Builds the program for `count` works, of which the first `local` are not remote transfers, and fills in
 * what `launch` says of it. The grid has at most `most_blocks`.
 */
ncclResult_t gpu_program_build(struct gpu_program *program, struct planner *planner, const struct work *works,
                               uint32_t count, uint32_t local, uint32_t most_blocks, struct launch *launch);

void gpu_program_clear(struct gpu_program *program);
