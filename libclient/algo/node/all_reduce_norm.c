/*
 * AllReduce with a residual and RMSNorm, in the kernel of kernels/gpu/norm.cuh. A channel takes whole rows,
 * and each rank sums some lanes of them.
 *
 *   1. Push each lane of the input to its owner.
 *   2. Sum this rank's lanes in rank order. Push the sums to all ranks as LL words, or else stage them.
 *   3. Take the sums, add the residual, normalise, and write both results.
 *
 * Two ranks push all lanes to each other, and leave out step 2. A channel's chunks do not overlap,
 * so a call of many is better left to the plain AllReduce, beside which a second launch costs little.
 */
#include "libclient/algo/norm.h"

#include "kernels/reduction.h"

enum { MAX_CHUNKS = 2 };

/* They have no moves, and only tell the kernel its protocol and its number of shots. */
static const struct schedule schedules[2][2] = {
    {{.bytes = sizeof(struct schedule), .depth = 1}, {.bytes = sizeof(struct schedule), .depth = 2}},
    {{.bytes = sizeof(struct schedule), .depth = 1, .is_ll = true},
     {.bytes = sizeof(struct schedule), .depth = 2, .is_ll = true}},
};

bool all_reduce_norm_plan(const struct planner *planner, const struct norm *norm, struct work *work)
{
    const struct channel_shape *shape = &planner->layout.collective;
    uint32_t ranks = planner->layout.ranks, shots = ranks == 2 ? 1 : 2;
    uint64_t row_bytes = norm->hidden * element_bytes((enum element_type)norm->type);
    uint64_t row_slice =
        divide_up(row_bytes, NORM_STRIP_BYTES) * norm_slice_lanes(ranks, shots) * NORM_VECTOR_BYTES;
    uint64_t rows = divide_up(norm->rows, shape->channels), slice = rows * row_slice;
    uint64_t staged_rows = shape->staging_bytes / (row_slice * (shots == 2 ? ranks : 1));

    if (row_bytes > NORM_TILE_BYTES || rows > MAX_CHUNKS * staged_rows)
        return false;

    /* With LL, a thread holds all its words at once: a tile, and one vector of each rank's slice. */
    bool ll = select_choice(planner, &work->signature).ll && ranks <= NORM_LL_MAX_RANKS &&
              rows << norm_row_shift(row_bytes) <= NORM_TILE_STRIPS &&
              (shots == 1 || slice <= NORM_STRIP_BYTES) && slice * shots * LL_EXPANSION <= shape->ll_bytes;

    work->schedule = &schedules[ll][shots - 1];
    work->channels = (uint8_t)divide_up(norm->rows, rows);
    work->stride = work->total = norm->rows * row_bytes;
    work->span = rows * row_bytes;
    work->chunk = (uint32_t)((ll ? rows : least(rows, staged_rows)) * row_bytes);
    return true;
}
