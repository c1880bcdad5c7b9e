/*
 * Splits a group into phases. A call goes into a later phase than any earlier call on another communicator
 * whose buffers it conflicts with, unless both are transfers (sends or receives). Collectives and one-sided
 * calls keep their call order. Calls that wait for each other must share a phase: one collective on all ranks
 * that this thread drives, and all transfers of one communicator. An AllReduceRmsNorm shares its phase with
 * no other call of its rank.
 */
#include "libclient/enqueue/phases.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "ipc/status_departure.h"
#include "kernels/task.h"
#include "libclient/enqueue/footprint.h"
#include "libclient/rma/rma.h"
#include "libclient/runtime/error.h"

/* A pass is repeated if it moves a call that it has already visited. With a cycle, that never ends. */
enum { MAX_PASSES = 16 };

/* Calls that share a phase. */
struct phase_slot {
    uint32_t phase; /* from 1 */
    uint32_t pass;  /* the last that visited it */
};

struct phased_call {
    struct group_ops *ops; /* either `ops` and `entry` are set, or `one_sided` is */
    struct group_op *entry;
    struct rma_call *one_sided;
    struct phase_slot *slot;
    const struct phase_slot *after; /* must have an earlier phase, or NULL */
    uint32_t communicator;          /* the same for all its ranks */
    bool is_transfer;
};

struct phasing {
    const struct group_calls *group;
    size_t count;
    struct phased_call *calls; /* in call order, as are the footprints */
    struct footprint *footprints;
    struct phase_slot *slots;
    struct footprint_index *index;
};

static ncclResult_t calls_run(const struct group_calls *calls)
{
    if (calls->one_sided_count)
        TRY(rma_run(calls->one_sided, calls->one_sided_count));
    return calls->comm_count ? launch_group(calls->comm_ops, calls->comm_count) : ncclSuccess;
}

static bool ops_share_communicator(const struct group_ops *a, const struct group_ops *b)
{
    return strcmp(member_comm_id(a->comm->member), member_comm_id(b->comm->member)) == 0;
}

/* The index of the first element of `comm_ops` that is for any rank of the same communicator. */
static size_t communicator_of(const struct group_calls *group, size_t ops)
{
    size_t first = 0;
    while (!ops_share_communicator(&group->comm_ops[first], &group->comm_ops[ops]))
        first++;
    return first;
}

/* Slot 0 is for the communicator's transfers, and slot i for its i-th collective. Returns the slots used. */
static size_t ops_list(struct phasing *phasing, struct group_ops *ops, size_t communicator,
                       struct phase_slot *slots)
{
    size_t collectives = 0;

    for (struct group_op *entry = ops->entries; entry < ops->entries + ops->count; entry++) {
        bool is_collective = work_family(&entry->work) == FAMILY_COLLECTIVE;
        bool is_transfer = !is_collective && !entry->work.is_part;
        collectives += is_collective;
        phasing->calls[entry->position] =
            (struct phased_call){.ops = ops,
                                 .entry = entry,
                                 .slot = slots + (is_transfer ? 0 : collectives),
                                 .communicator = (uint32_t)communicator,
                                 .is_transfer = is_transfer};
        if (is_collective && collectives > 1 && (entry->norm.rows || entry[-1].norm.rows))
            phasing->calls[entry->position].after = slots + collectives - 1;
        phasing->footprints[entry->position] = entry->norm.rows
                                                   ? footprint_of_norm(&entry->work, &entry->norm)
                                                   : footprint_of_work(ops->comm, &entry->work);
    }
    return 1 + collectives;
}

static void calls_list(struct phasing *phasing)
{
    const struct group_calls *group = phasing->group;
    struct phase_slot *slots = phasing->slots;

    for (size_t first = 0; first < group->comm_count; first++) {
        size_t used = 0;
        if (communicator_of(group, first) != first)
            continue;
        for (struct group_ops *ops = group->comm_ops + first; ops < group->comm_ops + group->comm_count;
             ops++) {
            if (ops_share_communicator(ops, &group->comm_ops[first])) {
                size_t needed = ops_list(phasing, ops, first, slots);
                used = MAX(used, needed);
            }
        }
        slots += used;
    }
    for (struct rma_call *call = group->one_sided; call < group->one_sided + group->one_sided_count; call++) {
        phasing->calls[call->serial] = (struct phased_call){
            .one_sided = call, .slot = slots++, .communicator = (uint32_t)group->comm_count};
        phasing->footprints[call->serial].ranges[FOOTPRINT_INPUT].begin = (uintptr_t)call->source;
        phasing->footprints[call->serial].ranges[FOOTPRINT_INPUT].end =
            (uintptr_t)call->source + (call->source ? call->op.amount : 0);
    }
}

/* Returns whether it moved a call that this pass had visited. Sets *last to the last phase. */
static bool phases_raise(const struct phasing *phasing, uint32_t pass, uint32_t *last)
{
    uint32_t current = 1;
    bool again = false;

    footprint_index_clear(phasing->index);
    for (size_t at = 0; at < phasing->count; at++) {
        const struct phased_call *call = &phasing->calls[at];
        const struct footprint *footprint = &phasing->footprints[at];
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): calls_list() gives every call a slot. */
        bool visited = call->slot->pass == pass;

        struct mark found = footprint_index_find(phasing->index, SET_OF_COLLECTIVES, footprint);
        if (call->entry && !call->is_transfer)
            found = mark_higher(found, footprint_index_find(phasing->index, SET_OF_TRANSFERS, footprint));
        uint32_t phase = MAX(found.level + (found.owner != call->communicator), visited ? 1 : current);
        phase = MAX(phase, call->after ? call->after->phase + 1 : 0);
        again |= visited && phase > call->slot->phase;
        phase = MAX(phase, call->slot->phase);
        *call->slot = (struct phase_slot){phase, pass};

        if (call->entry)
            footprint_index_add(phasing->index, call->is_transfer ? SET_OF_TRANSFERS : SET_OF_COLLECTIVES,
                                footprint, (struct mark){phase, call->communicator});
        current = call->is_transfer ? current : MAX(current, phase);
        *last = MAX(*last, phase);
    }
    return again;
}

/* Sorts by phase, then by rank with one-sided calls first, then in call order. */
static int call_compare(const void *left, const void *right)
{
    const struct phased_call *a = left, *b = right;
    size_t a_position = a->entry ? a->entry->position : a->one_sided->serial;
    size_t b_position = b->entry ? b->entry->position : b->one_sided->serial;

    if (a->slot->phase != b->slot->phase)
        return a->slot->phase < b->slot->phase ? -1 : 1;
    if (a->ops != b->ops)
        return (uintptr_t)a->ops < (uintptr_t)b->ops ? -1 : 1;
    return (a_position > b_position) - (a_position < b_position);
}

static struct ncclComm *call_comm(const struct phased_call *call)
{
    return call->entry ? call->ops->comm : call->one_sided->comm;
}

/* After a failure, the calls from `first` on would run on incomplete data, so they are skipped. Peers that
 * split their group differently may already be waiting in them, so fail those calls' communicators too. */
static void calls_skip(const struct phasing *phasing, size_t first)
{
    bool failed = false;

    for (size_t at = 0; at < first; at++)
        failed |= __atomic_load_n(&call_comm(&phasing->calls[at])->status->error, __ATOMIC_ACQUIRE) != 0;
    for (size_t at = first; at < phasing->count && failed; at++) {
        const struct ncclComm *comm = call_comm(&phasing->calls[at]);
        status_set_error(comm->status, FAILURE_WORD(FAILURE_SKIPPED, comm->rank));
    }
}

/* Synchronizes `ops` with every stream that the group uses on its device. This orders the phases on a GPU. */
static bool streams_join(const struct phasing *phasing, struct group_ops *ops)
{
    void **streams = (void **)calloc(phasing->count, sizeof *streams);
    struct batch batch = {0};

    for (const struct phased_call *call = phasing->calls; streams && call < phasing->calls + phasing->count;
         call++)
        if (call_comm(call)->device == ops->comm->device)
            batch_add_stream(&batch, streams, call->entry ? call->entry->stream : call->one_sided->stream);
    ops->other_streams = streams;
    ops->other_stream_count = batch.stream_count;
    return streams;
}

/* `phase` and `entries` have room for the whole group. */
static ncclResult_t phases_run_in_order(const struct phasing *phasing, struct group_calls phase,
                                        struct group_op *entries)
{
    for (size_t at = 0; at < phasing->count; at++) {
        const struct phased_call *call = &phasing->calls[at];
        if (call->one_sided) {
            phase.one_sided[phase.one_sided_count++] = *call->one_sided;
        } else {
            if (phase.comm_count == 0 || call->ops != call[-1].ops) {
                phase.comm_ops[phase.comm_count] = *call->ops;
                phase.comm_ops[phase.comm_count].entries = entries + at;
                phase.comm_ops[phase.comm_count++].count = 0;
            }
            entries[at] = *call->entry;
            phase.comm_ops[phase.comm_count - 1].count++;
        }
        if (at + 1 == phasing->count || call[1].slot->phase != call->slot->phase) {
            ncclResult_t result = calls_run(&phase);
            if (result != ncclSuccess) {
                calls_skip(phasing, at + 1);
                return result;
            }
            phase.comm_count = phase.one_sided_count = 0;
        }
    }
    return ncclSuccess;
}

static ncclResult_t phases_cut(const struct phasing *phasing)
{
    const struct group_calls *group = phasing->group;
    struct group_calls phase = {.comm_ops = calloc(group->comm_count, sizeof *phase.comm_ops),
                                .one_sided = calloc(group->one_sided_count + 1, sizeof *phase.one_sided)};
    struct group_op *entries = calloc(phasing->count, sizeof *entries);
    bool allocated = phase.comm_ops && phase.one_sided && entries;

    for (size_t at = 0; at < group->comm_count && allocated; at++)
        allocated = streams_join(phasing, &group->comm_ops[at]);
    qsort(phasing->calls, phasing->count, sizeof *phasing->calls, call_compare);
    ncclResult_t result = allocated
                              ? phases_run_in_order(phasing, phase, entries)
                              : error_from_errno("cannot allocate a group of %zu operations", phasing->count);
    for (size_t at = 0; at < group->comm_count; at++)
        free((void *)group->comm_ops[at].other_streams);
    free(entries);
    free(phase.one_sided);
    free(phase.comm_ops);
    return result;
}

static ncclResult_t phases_assign_and_run(struct phasing *phasing)
{
    uint32_t last = 1;

    if (phasing->calls && phasing->footprints && phasing->slots) {
        calls_list(phasing);
        phasing->index = footprint_index_new(phasing->footprints, phasing->count);
    }
    if (!phasing->index)
        return error_from_errno("cannot allocate a group of %zu operations", phasing->count);
    for (uint32_t pass = 1; phases_raise(phasing, pass, &last); pass++)
        if (pass == MAX_PASSES)
            return error_set(
                ncclInvalidUsage,
                "a collective of the group shares memory with calls on another communicator that "
                "run together, such as its sends and receives, and must come after some of those and "
                "before others; end the group between them");
    return last == 1 ? calls_run(phasing->group) : phases_cut(phasing);
}

/* Sets *mixed if an AllReduceRmsNorm is not alone. Cutting a group at one could part a send from its receive.
 */
static ncclResult_t norms_check(const struct group_ops *ops, bool *mixed)
{
    bool has_norm = false, has_transfer = false;

    for (const struct group_op *entry = ops->entries; entry < ops->entries + ops->count; entry++) {
        has_norm |= entry->norm.rows != 0;
        has_transfer |= work_family(&entry->work) != FAMILY_COLLECTIVE && !entry->work.is_part;
    }
    if (has_norm && has_transfer)
        return error_set(
            ncclInvalidUsage,
            "ferryAllReduceRmsNorm cannot share a group with sends or receives of its communicator");
    *mixed |= has_norm && ops->count > 1;
    return ncclSuccess;
}

ncclResult_t phases_run(const struct group_calls *group)
{
    struct phasing phasing = {.group = group, .count = group->one_sided_count};
    bool mixed = group->one_sided_count && group->comm_count;

    for (const struct group_ops *ops = group->comm_ops; ops < group->comm_ops + group->comm_count; ops++) {
        phasing.count += ops->count;
        TRY(norms_check(ops, &mixed));
        mixed |= ops != group->comm_ops && !ops_share_communicator(ops, group->comm_ops);
    }
    if (!mixed)
        return calls_run(group);

    phasing.calls = calloc(phasing.count, sizeof *phasing.calls);
    phasing.footprints = calloc(phasing.count, sizeof *phasing.footprints);
    phasing.slots = calloc(phasing.count + group->comm_count, sizeof *phasing.slots);
    ncclResult_t result = phases_assign_and_run(&phasing);
    free(phasing.index);
    free(phasing.slots);
    free(phasing.footprints);
    free(phasing.calls);
    return result;
}
