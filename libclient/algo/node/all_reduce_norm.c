/*
 * AllReduce with a residual and RMSNorm, in the kernel of kernels/gpu/norm_staged.cuh. A channel takes whole
 * rows, and each rank sums a slice of each.
 *
 *   1. Push each slice of the input to its owner.
 *   2. Sum this rank's slices in rank order, and stage that.
 *   3. Pull the sums, add the residual, normalise, and write both results.
 *
 * Two ranks push all to each other, and leave out step 2. Nothing is pipelined, so a channel's rows must fit
 * a staging buffer; in a larger call a second launch costs little. One that takes LL has too few rows to keep
 * the channels busy, so it keeps the plain AllReduce's plan: see kernels/gpu/norm_ll.cuh.
 */
#include "libclient/algo/norm.h"

#include "kernels/gpu/norm.h"

/* They have no moves, and only tell the kernel its number of shots. */
static const struct schedule schedules[] = {{.bytes = sizeof(struct schedule), .depth = 1},
                                            {.bytes = sizeof(struct schedule), .depth = 2}};

bool all_reduce_norm_plan(const struct planner *planner, const struct norm *norm, struct work *work)
{
    const struct channel_shape *shape = &planner->layout.collective;
    uint32_t ranks = planner->layout.ranks, shots = ranks == 2 ? 1 : 2;
    uint64_t row_bytes = norm_row_bytes(norm), rows = divide_up(norm->rows, shape->channels);
    uint64_t slice = rows * divide_up(row_bytes, NORM_STRIP_BYTES) * norm_slice_bytes(ranks, shots);
    struct work plain = *work;

    if (row_bytes > NORM_PART_BYTES || slice * (shots == 2 ? ranks : 1) > shape->staging_bytes ||
        planner_cut(planner, &plain, MAX_CHANNELS).ll)
        return false;
    work->schedule = &schedules[shots - 1];
    work->channels = (uint8_t)divide_up(norm->rows, rows);
    work->stride = work->total = norm->rows * row_bytes;
    work->span = rows * row_bytes;
    return true;
}
