/* Runs one-sided calls on the calling thread, alternating between communicators if there are several. */
#include <stdlib.h>
#include <string.h>

#include "ipc/monotonic.h"
#include "kernels/one_sided_round.h"
#include "libclient/exec/record.h"
#include "libclient/rma/backoff.h"
#include "libclient/rma/state.h"
#include "libclient/runtime/error.h"

enum { SLICE_BYTES = 1 << 20 }; /* copied between checks of the status page */

struct runner {
    struct rma_round round; /* with no ops, if none is under way */
    struct rma_cursor cursor;
    struct wait_status wait;
    bool ended;
};

/* Returns an error word, or 0. */
static uint64_t round_copy(const struct rma_round *round, const struct status_page *status)
{
    for (uint32_t index = 0, puts = rma_put_count(round); index < puts; index++) {
        const struct rma_op *op = &round->ops[index];
        for (uint64_t at = 0, departed;; at += SLICE_BYTES) {
            uint64_t failure = rma_failure(round, index, index + 1, status, &departed);
            if (failure)
                return failure;
            if (op->kind != RMA_COPY || at >= op->amount || rma_peer_is_gone(op, departed))
                break;
            memmove((char *)op->to + at, (const char *)op->from + at,
                    op->amount - at < SLICE_BYTES ? op->amount - at : SLICE_BYTES);
        }
    }
    return 0;
}

/* Returns whether a round completed. */
static bool runner_step(struct runner *runner, struct rma_batch *batch)
{
    struct status_page *status = batch->rma->comm->status;
    struct rma_round *round = &runner->round;
    uint32_t started = runner->cursor.started;
    uint64_t failure = 0, departed;

    if (!round->count) {
        round_take(round, batch);
        struct launch_record record = round_summarise(round);
        record_begin(status, &record, true);
        __atomic_fetch_add(&status->enqueued, round->count, __ATOMIC_RELEASE);
        __atomic_store_n(&status->copies_until, UINT64_MAX, __ATOMIC_RELAXED);
        system_fence();
        failure = round_copy(round, status);
        __atomic_store_n(&status->copies_until, 0, __ATOMIC_RELEASE);
    }
    bool done = !failure && rma_advance(round, &runner->cursor);
    if (runner->cursor.landing && runner->cursor.started != started)
        queue_ring(batch->rma->queue);
    if (done) {
        record_end(status, false);
        __atomic_fetch_add(&status->completed, round->count, __ATOMIC_RELEASE);
        round->count = 0;
        runner->cursor = (struct rma_cursor){0};
        runner->ended = batch->next == batch->end;
    } else if (failure ||
               (failure = rma_failure(round, runner->cursor.ended, round->count, status, &departed))) {
        device_swap_if(&status->error, 0, failure);
        runner->ended = batch->failed = true;
    }
    if (done || failure)
        wait_status_end(&runner->wait, status);
    else
        rma_show_wait(round, &runner->cursor, &runner->wait, status, (uint64_t)monotonic_ns());
    return done;
}

static void runners_run(struct runner *runners, struct rma_batch *batches, size_t count)
{
    unsigned rounds = 0;

    for (size_t left = count; left > 0;) {
        bool moved = false;
        for (size_t index = 0; index < count; index++) {
            if (runners[index].ended)
                continue;
            moved |= runner_step(&runners[index], &batches[index]);
            left -= runners[index].ended;
        }
        if (moved)
            rounds = 0;
        else
            backoff_pause(&rounds);
    }
}

ncclResult_t batches_run_on_host(struct rma_batch *batches, size_t count)
{
    struct runner only = {.ended = false}, *runners = count == 1 ? &only : calloc(count, sizeof *runners);

    if (!runners)
        return error_from_errno("cannot allocate a group of one-sided operations");
    runners_run(runners, batches, count);
    if (runners != &only)
        free(runners);
    return ncclSuccess;
}
