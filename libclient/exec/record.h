/* Writes the host's part of a launch's record: see ipc/records.h. The caller holds the launch lock. */
#pragma once

#include <sys/param.h>

#include "ipc/buffered_sends.h"
#include "ipc/monotonic.h"
#include "kernels/gpu/launch.h"
#include "kernels/one_sided.h"
#include "kernels/task.h"

static inline struct launch_record works_summarise(const struct work *works, uint32_t count)
{
    struct launch_record record = {0};
    const struct work *first = works;

    for (const struct work *work = works; work < works + count; work++) {
        record.summary.bytes +=
            work->signature.count * element_bytes((enum element_type)work->signature.type);
        record.summary.involves_others |= work->wait_us || work->is_ordered ||
                                          (work->is_remote && work->signature.kind == OPERATION_SEND &&
                                           work->signature.count <= BUFFERED_MAX_BYTES);
        if (work_family(work) == FAMILY_COLLECTIVE && record.collectives++ == 0)
            first = work;
    }
    record.summary.peer = first->signature.root | (first->is_remote ? RANK_OF_JOB : 0);
    record.summary.operations = (uint16_t)MIN(count, (uint32_t)UINT16_MAX);
    record.summary.kind = first->signature.kind;
    record.summary.type = first->signature.type & 0x7f;
    return record;
}

static inline struct launch_record round_summarise(const struct rma_round *round)
{
    struct launch_summary summary = {.peer = round->ops[0].peer | RANK_OF_JOB,
                                     .operations = (uint16_t)round->count,
                                     .kind = RECORD_ONE_SIDED,
                                     .type = TYPE_U8};

    for (const struct rma_op *op = round->ops; op < round->ops + round->count; op++)
        summary.bytes += op->kind == RMA_WAIT ? 0 : op->amount;
    return (struct launch_record){.summary = summary};
}

/* Sets launch->slot. A launch that runs on this thread has been entered too. */
static inline void record_begin(struct status_page *status, struct launch_record *launch, bool entered)
{
    uint64_t number = status->launches, now = (uint64_t)monotonic_ns();
    uint64_t collectives = RECORD_AT(status, RING_EAGER, number - 1)->collectives + launch->collectives;

    launch->slot = number % RECORD_SLOTS;
    *RECORD_AT(status, RING_EAGER, number) = (struct record){.summary = launch->summary,
                                                             .entered = entered ? now : 0,
                                                             .collectives = collectives,
                                                             .enqueued = now};
    __atomic_store_n(&status->launches, number + 1, __ATOMIC_RELEASE);
}

static inline void record_begin_untimed(struct status_page *status, struct launch_record *launch)
{
    record_begin(status, launch, false);

    struct record *record = RECORD_AT(status, RING_EAGER, launch->slot);
    __atomic_store_n(&record->ended, RECORD_UNTIMED, __ATOMIC_RELAXED);
    __atomic_store_n(&record->entered, RECORD_UNTIMED, __ATOMIC_RELEASE);
}

/* For the latest launch, if it could not be enqueued. */
static inline void record_cancel(struct status_page *status)
{
    __atomic_store_n(&status->launches, status->launches - 1, __ATOMIC_RELEASE);
}

/* For the latest launch, if it ran on this thread. One that ends `at_once` has only just read the clock. */
static inline void record_end(struct status_page *status, bool at_once)
{
    struct record *record = RECORD_AT(status, RING_EAGER, status->launches - 1);
    __atomic_store_n(&record->ended, at_once ? record->entered + 1 : (uint64_t)monotonic_ns(),
                     __ATOMIC_RELAXED);
}
