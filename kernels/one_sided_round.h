/* All of a round but its copies: one thread's work, which never blocks. */
#pragma once

#include "kernels/net/port.h"
#include "kernels/one_sided.h"

PORTABLE bool rma_peer_is_gone(const struct rma_op *op, uint64_t departed)
{
    return op->local_peer != RMA_REMOTE && (departed >> op->local_peer & 1);
}

/* Releases all that this thread has written or seen. */
PORTABLE void rma_signal(const struct rma_round *round, const struct rma_op *op)
{
    uint64_t *sent = &round->tallies[op->peer].sent, count = word_load(sent) + 1;

    word_store(sent, count);
    system_fence();
    word_store(op->signal, count);
}

PORTABLE bool rma_has_heard(const struct rma_round *round, const struct rma_op *op)
{
    return poll_load(op->signal) - word_load(&round->tallies[op->peer].heard) >= op->amount;
}

/* The signal carries the count so far. A relayed put has none, and rma_signal() counts it. */
PORTABLE bool rma_post(const struct rma_round *round, const struct rma_op *op, struct rma_cursor *cursor)
{
    uint64_t *sent = &round->tallies[op->peer].sent, count = word_load(sent) + (op->kind == RMA_POST);
    struct ferry_descriptor descriptor = {
        op->from,   op->to,
        op->amount, round->rank * sizeof(struct set_signal),
        count,      op->from_key,
        op->to_key, op->kind == RMA_POST ? (uint32_t)KEY_SIGNALS : 0,
        op->peer,   (uint32_t)FERRY_PUT | FERRY_SET_SIGNAL,
    };

    if (!cursor->waits_for_room)
        cursor->landing = ferry_queue_take(&round->writer) + 1;
    cursor->waits_for_room = !ferry_queue_has_room(&round->writer, cursor->landing - 1);
    if (cursor->waits_for_room)
        return false;
    word_store(sent, count);
    ferry_queue_write(&round->writer, cursor->landing - 1, &descriptor);
    return true;
}

/* Goes as far as it can, once the copies are done. Returns whether the round has ended. */
PORTABLE bool rma_advance(const struct rma_round *round, struct rma_cursor *cursor)
{
    for (; cursor->started < round->count; cursor->started++) {
        const struct rma_op *op = &round->ops[cursor->started];
        if (op->kind == RMA_COPY)
            rma_signal(round, op);
        else if ((op->kind == RMA_POST || (op->kind == RMA_RELAY && op->amount)) &&
                 !rma_post(round, op, cursor))
            return false;
    }
    if (cursor->landing && !ferry_queue_has_completed(&round->writer, cursor->landing))
        return false;
    cursor->landing = 0;

    for (; cursor->ended < round->count; cursor->ended++) {
        const struct rma_op *op = &round->ops[cursor->ended];
        if (op->kind == RMA_RELAY)
            rma_signal(round, op);
        if (op->kind != RMA_WAIT)
            continue;
        if (!rma_has_heard(round, op))
            return false;
        poll_acquire();
        word_store(&round->tallies[op->peer].heard, word_load(&round->tallies[op->peer].heard) + op->amount);
    }
    return true;
}

/* A put to a rank that destroyed its communicator has no effect. The daemon judges those to other nodes. */
PORTABLE uint64_t rma_op_failure(const struct rma_round *round, const struct rma_op *op,
                                 const struct status_page *status, uint64_t departed)
{
    uint64_t failure = 0;

    if (rma_peer_is_gone(op, departed)) {
        system_fence();
        failure = failure_of_departure(status, op->local_peer);
    } else if (op->local_peer == RMA_REMOTE && op->kind == RMA_WAIT) {
        failure = remote_departure(status, op->peer);
    }
    if (op->kind == RMA_WAIT)
        return failure && !rma_has_heard(round, op) ? failure : 0;
    return FAILURE_CAUSE(failure) == FAILURE_LEFT ? 0 : failure;
}

/* Why the ops from `first` to `end` cannot end well, as an error word, or 0. Sets *departed as it found it.
 */
PORTABLE uint64_t rma_failure(const struct rma_round *round, uint32_t first, uint32_t end,
                              const struct status_page *status, uint64_t *departed)
{
    uint64_t failure = word_load(&status->error);

    *departed = word_load(&status->departed);
    for (uint32_t index = first; index < end && !failure; index++)
        failure = rma_op_failure(round, &round->ops[index], status, *departed);
    return failure;
}

/* After rma_advance() has failed to end the round. Puts wait for the daemon and not for a rank. */
PORTABLE void rma_show_wait(const struct rma_round *round, const struct rma_cursor *cursor,
                            struct wait_status *wait, struct status_page *status, uint64_t now)
{
    const struct rma_op *op = &round->ops[cursor->ended];

    if (op->kind == RMA_WAIT)
        wait_status_show(wait, status, WAIT_OTHER, WAIT_WHAT(WAIT_FOR_SIGNAL, false, RANK_OF_JOB | op->peer),
                         now);
}

/* How many of a round's ops are puts. */
PORTABLE uint32_t rma_put_count(const struct rma_round *round)
{
    uint32_t count = 0;

    while (count < round->count && round->ops[count].kind != RMA_WAIT)
        count++;
    return count;
}
