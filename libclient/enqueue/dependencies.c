/* Finds dependencies in two passes over the calls: forwards for the collective that each must follow, and
 * backwards for the one that it must precede. */
#include "libclient/enqueue/dependencies.h"

#include <stdlib.h>

#include "kernels/dependency.h"
#include "libclient/enqueue/footprint.h"
#include "libclient/runtime/error.h"

static bool is_collective(const struct work *work)
{
    return work_family(work) == FAMILY_COLLECTIVE;
}

/* Returns whether any call follows a collective. */
static bool afters_find(const struct group_ops *ops, const struct footprint *footprints,
                        struct footprint_index *index)
{
    uint32_t collectives = 0;
    bool any = false;

    for (uint32_t first = 0, end; first < ops->count; first = end) {
        struct work *work = &ops->entries[first].work;
        struct mark latest = {0};

        /* The parts of one collective may overlap each other, so all are looked up before any is added. */
        for (end = first; end == first || (end < ops->count && ops->entries[end].work.is_part); end++)
            latest = mark_higher(latest, footprint_index_find(index, SET_OF_COLLECTIVES, &footprints[end]));
        any |= latest.level != 0;
        work->after = is_collective(work) ? collectives++ : latest.level;
        for (uint32_t at = first; at < end && is_collective(work); at++) {
            footprint_index_add(index, SET_OF_COLLECTIVES, &footprints[at],
                                (struct mark){.level = collectives});
            ops->entries[at].work.before = collectives;
        }
    }
    return any;
}

/* Returns whether any transfer precedes a collective. Levels are negated, so the earliest is the highest. */
static bool befores_find(const struct group_ops *ops, const struct footprint *footprints,
                         struct footprint_index *index)
{
    bool any = false;

    footprint_index_clear(index);
    for (uint32_t at = ops->count; at-- > 0;) {
        struct work *work = &ops->entries[at].work;
        if (is_collective(work) || work->is_part) {
            footprint_index_add(index, SET_OF_COLLECTIVES, &footprints[at],
                                (struct mark){.level = -work->before});
        } else {
            work->before = -footprint_index_find(index, SET_OF_COLLECTIVES, &footprints[at]).level;
            any |= work->before != 0;
        }
    }
    return any;
}

ncclResult_t dependencies_find(const struct group_ops *ops)
{
    uint32_t collectives = 0, transfers = 0;

    for (uint32_t at = 0; at < ops->count; at++) {
        const struct work *work = &ops->entries[at].work;
        collectives += is_collective(work);
        transfers += !is_collective(work) && !work->is_part;
    }
    if (collectives == 0 || collectives + transfers == 1)
        return ncclSuccess;

    struct footprint *footprints = calloc(ops->count, sizeof *footprints);
    for (uint32_t at = 0; footprints && at < ops->count; at++)
        footprints[at] = footprint_of_work(ops->comm, &ops->entries[at].work);
    struct footprint_index *index = footprints ? footprint_index_new(footprints, ops->count) : NULL;
    if (!index) {
        free(footprints);
        return error_from_errno("cannot allocate a group of %u operations", ops->count);
    }

    bool ordered = afters_find(ops, footprints, index);
    if (transfers)
        ordered |= befores_find(ops, footprints, index);
    for (uint32_t at = 0; at < ops->count; at++)
        ops->entries[at].work.is_ordered = ordered;
    free(index);
    free(footprints);
    return ncclSuccess;
}

void dependencies_count(struct work *works, uint32_t count)
{
    uint32_t first_collective = 0;

    if (!works->is_ordered)
        return;
    while (!is_collective(&works[first_collective]))
        first_collective++;
    for (uint32_t at = 0; at < count; at++) {
        struct work *work = &works[at];
        work->after += work->after ? first_collective : 0;
        work->before += work->before ? first_collective : 0;

        uint32_t counter = work_counted_by(work, at);
        if (counter)
            works[counter - 1].unfinished += work_task_weight(work) * (work->is_remote ? 1 : work->channels);
    }
}
