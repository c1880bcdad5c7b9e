/*
 * A rank's side of the network, as one thread of its executor works it: posting descriptors, hearing signals
 * and recording failures. Moving data and meeting the node's other ranks are left to the executor.
 *
 * A descriptor may name a rank that has done its part and left. The daemon drops a put or a signal to such a
 * rank, and serves gets of its buffered sends.
 */
#pragma once

#include "ipc/queue.h"
#include "kernels/failure.h"
#include "kernels/net/layout.h"

#ifdef __cplusplus
#include "kernels/gpu/platform.cuh"
#else
#include "kernels/cpu/platform.h"
#endif

/* What the caller must do before it calls again. */
enum need { NEED_NOTHING, NEED_TIME, NEED_MOVE };

/* Whether the queue has room for that many tickets, and for two more entries from every block. */
PORTABLE bool port_holds(const struct port *port, uint64_t tickets)
{
    struct port_counters *counters = port->counters;

    tickets += 2 * MAX_NETWORK_CHANNELS;
    if (tickets <= word_load(&counters->completed) + QUEUE_SLOTS)
        return true;
    uint64_t completed = poll_load(&port->queue->completed);
    poll_acquire();
    word_store(&counters->completed, completed);
    return tickets <= completed + QUEUE_SLOTS;
}

/* If so, the block may call port_put() twice. */
PORTABLE bool port_has_room(const struct port *port)
{
    return port_holds(port, word_load(&port->counters->tickets));
}

/* Takes `count` tickets from *first on, unless the queue is too full. */
PORTABLE bool port_reserve(const struct port *port, uint32_t count, uint64_t *first)
{
    for (uint64_t seen = word_load(&port->counters->tickets); port_holds(port, seen + count);) {
        *first = seen;
        seen = device_swap_if(&port->counters->tickets, *first, *first + count);
        if (seen == *first)
            return true;
    }
    return false;
}

PORTABLE bool port_has_completed(const struct port *port, uint64_t until)
{
    if (poll_load(&port->queue->completed) < until)
        return false;
    poll_acquire();
    return true;
}

struct put {
    uint32_t peer;
    uint32_t from_key, to_key;
    uint64_t from, to, bytes;
    uint64_t signal; /* its offset in the peer's arena */
    uint64_t value;  /* to which the signal word is set, or 0 for no signal */
};

/* Releases all that the block did before its last barrier. For a get too, `from` is this rank's side. */
PORTABLE void port_write(const struct port *port, const struct put *put, enum wqe_op op, uint32_t flags,
                         uint32_t signal_key, uint64_t ticket)
{
    static_assert(offsetof(struct wqe, local_key) == 40 && offsetof(struct wqe, signal_key) == 48 &&
                      offsetof(struct wqe, op) == 56 && offsetof(struct wqe, stamp) == 60,
                  "it is written in words");
    uint64_t *words = (uint64_t *)&port->queue->slots[ticket % QUEUE_SLOTS];

    word_store(words, put->from);
    word_store(words + 1, put->to);
    word_store(words + 2, put->bytes);
    word_store(words + 3, put->signal);
    word_store(words + 4, put->value);
    word_store(words + 5, (uint64_t)put->to_key << 32 | put->from_key);
    word_store(words + 6, (uint64_t)put->peer << 32 | signal_key);
    system_fence();
    word_store(words + 7, (uint64_t)QUEUE_STAMP(ticket) << 32 | (WQE_SET_SIGNAL | flags) << 8 | op);
}

/* The same with a ticket of its own. Returns the queue's `completed` once it has landed. */
PORTABLE uint64_t port_post(const struct port *port, const struct put *put, enum wqe_op op,
                            uint32_t signal_key)
{
    uint64_t ticket = device_add(&port->counters->tickets, 1);

    port_write(port, put, op, 0, signal_key, ticket);
    return ticket + 1;
}

PORTABLE uint64_t port_put(const struct port *port, const struct put *put)
{
    return port_post(port, put, WQE_PUT, put->value ? KEY_ARENA : 0);
}

PORTABLE void port_signal(const struct port *port, uint32_t peer, uint64_t signal, uint64_t value)
{
    struct put put = {peer, KEY_ARENA, KEY_ARENA, 0, 0, 0, signal, value};
    port_put(port, &put);
}

/* Signals are at the same offset in every arena but for the peer's rank, so this names the receiver's too. */
PORTABLE uint64_t port_offset(const struct port *port, const void *address)
{
    return (uint64_t)((const char *)address - port->arena);
}

/* Frees a signal word that has been heard, and makes visible what came before it. */
PORTABLE void port_consume(uint64_t *signal)
{
    poll_acquire();
    word_store(signal, 0);
}

/* The error word for a wait that needs `rank` of the job, or 0 if it is still there. Look again afterwards.
 */
PORTABLE uint64_t remote_departure(const struct status_page *status, uint32_t rank)
{
    uint32_t how = word_load(STATUS_REMOTE_DEPARTURES(status) + rank / 32) >> rank % 32 * 2 & 3;

    system_fence();
    return how ? FAILURE_WORD(FAILURE_PEER_ABORTED + how - REMOTE_ABORTED, rank) : 0;
}

PORTABLE uint64_t port_departure(const struct port *port, uint32_t rank)
{
    return remote_departure(port->status, rank);
}

/* For telling others of a failure, which is not worth waiting long for: the queue may have failed too. */
PORTABLE bool port_can_tell(const struct port *port, uint32_t rank)
{
    for (uint32_t tries = 0; tries < 1024 && !port_departure(port, rank); tries++)
        if (port_has_room(port))
            return true;
    return false;
}

PORTABLE uint32_t port_job_rank(const struct port *port, uint32_t rank)
{
    if (rank & RANK_OF_JOB)
        return rank;
    return RANK_OF_JOB | topology_member(&port->topology, port->topology.node, rank);
}

PORTABLE void notice_of_failure(struct notice *notice, const struct port *port, uint64_t failure)
{
    bool is_local = FAILURE_CAUSE(failure) < FAILURE_PEER_ABORTED;

    notice->failure =
        is_local ? FAILURE_WORD(FAILURE_CAUSE(failure), port_job_rank(port, FAILURE_RANK(failure))) : failure;
    notice->own.kind = OPERATION_NONE;
}

/* The caller sets the two signatures. */
PORTABLE void notice_of_mismatch(struct notice *notice, const struct port *port, uint32_t peer_rank)
{
    notice->failure = FAILURE_WORD(FAILURE_MISMATCH, RANK_OF_JOB | port->topology.rank);
    notice->peer_rank = port_job_rank(port, peer_rank);
}

PORTABLE void signature_copy(volatile struct signature *to, const volatile struct signature *from)
{
    to->count = from->count;
    to->root = from->root;
    to->kind = from->kind;
    to->type = from->type;
    to->op = from->op;
}

PORTABLE void notice_copy(volatile struct notice *to, const volatile struct notice *from)
{
    to->operation = from->operation;
    to->failure = from->failure;
    to->peer_rank = from->peer_rank;
    signature_copy(&to->own, &from->own);
    signature_copy(&to->peer, &from->peer);
}

/* Makes a notice of `failure`, with what the status page says of it. */
PORTABLE void notice_of_status(struct notice *notice, const struct port *port, uint64_t failure)
{
    const volatile struct status_page *status = port->status;

    notice_of_failure(notice, port, failure);
    if (FAILURE_CAUSE(failure) != FAILURE_MISMATCH || word_load(&port->status->error) != failure)
        return;
    system_fence();
    bool own = port_job_rank(port, FAILURE_RANK(failure)) == (RANK_OF_JOB | port->topology.rank);
    if (own || (status->mismatch_peer_rank & RANK_OF_JOB)) {
        signature_copy(&notice->own, &status->mismatch_own);
        signature_copy(&notice->peer, &status->mismatch_peer);
        notice->peer_rank = port_job_rank(port, status->mismatch_peer_rank);
    }
}

/* Sets the error word, unless another block or the host has. */
PORTABLE void notice_record(const struct notice *notice, const struct port *port)
{
    struct status_page *status = port->status;

    if (device_swap_if(port->first_failure, 0, notice->failure) || word_load(&status->error))
        return;
    if (notice->own.kind != OPERATION_NONE) {
        signature_store(&status->mismatch_own, &notice->own);
        signature_store(&status->mismatch_peer, &notice->peer);
        status->mismatch_peer_rank = (uint32_t)notice->peer_rank;
    }
    system_fence();
    word_store(&status->error, notice->failure);
}
