/* How a task records that it cannot go on. */
#pragma once

#include "kernels/header.h"
#include "kernels/vigil.h"

/* The error word for a wait that needs `rank`, which has left the communicator. */
PORTABLE uint64_t failure_of_departure(const volatile struct status_page *status, uint32_t rank)
{
    uint32_t cause = status->departures[rank];
    return FAILURE_WORD(cause == FAILURE_NONE ? (uint32_t)FAILURE_LEFT : cause, rank);
}

/*
 * Why a wait cannot end well, as an error word, or 0 if it still may. `mailboxes` is what the wait has just
 * read, and `departed` was read from the status page before that. Sets *culprit to the member that disagrees,
 * or else to one that has not answered.
 *
 * A member that gave up spoils even a complete wait, as its buffers may have changed while they were read.
 * But if it gave up over a mismatch before this rank has all headers, this rank will find that too, and can
 * say more.
 */
PORTABLE uint64_t failure_find(const struct task *task, const struct cursor *cursor,
                               const uint64_t *mailboxes, const volatile struct status_page *status,
                               uint64_t departed, uint32_t *culprit)
{
    uint64_t failure = 0;
    for (uint32_t member = 0; member < task->size; member++) {
        const uint64_t *mailbox = mailboxes + (size_t)member * MAILBOX_WORDS;
        uint32_t rank = task_rank_of(task, member);
        if (member == task->me)
            continue;
        if (header_disagrees(task, mailbox)) {
            *culprit = member;
            return FAILURE_WORD(FAILURE_MISMATCH, task->rank);
        }
        if (!failure && (cursor->news || FAILURE_CAUSE(mailbox[WORD_FAILURE]) != FAILURE_MISMATCH))
            failure = mailbox[WORD_FAILURE];
        if (!failure && (header_judge_all(task, cursor->signals, mailbox) & NEWS_MISSING)) {
            *culprit = member;
            if (departed >> rank & 1)
                failure = failure_of_departure(status, rank);
        }
    }
    return failure;
}

/* Leaves what the error message needs. The caller then sets the error word, after a fence. */
PORTABLE void failure_describe(const struct task *task, const uint64_t *mailboxes, uint32_t culprit,
                               volatile struct status_page *status)
{
    struct signature theirs = header_signature(mailboxes + (size_t)culprit * MAILBOX_WORDS);

    signature_store(&status->mismatch_own, &task->work.signature);
    signature_store(&status->mismatch_peer, &theirs);
    status->mismatch_peer_rank = task_rank_of(task, culprit);
}
