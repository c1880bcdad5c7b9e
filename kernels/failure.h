/* How a task finds and records that it cannot go on. */
#pragma once

#include "kernels/header.h"
#include "kernels/wait_status.h"

/* The error word for a wait that needs `rank`, which has left the communicator. */
PORTABLE uint64_t failure_of_departure(const volatile struct status_page *status, uint32_t rank)
{
    uint32_t cause = status->departures[rank];
    return FAILURE_WORD(cause == FAILURE_NONE ? (uint32_t)FAILURE_LEFT : cause, rank);
}

/*
 * Why a wait for `peers` cannot end well, as an error word, or 0 if it still may. `departed` was read from
 * the status page before the view's mailboxes. Sets *culprit to the member that disagrees, or else to one
 * that has not answered.
 *
 * A member that gave up spoils even a complete wait, as its buffers may have changed while they were read.
 * But if it gave up over a mismatch while a header is still to come, that one may say more.
 */
PORTABLE uint64_t failure_find(const struct task_view *view, uint64_t peers,
                               const volatile struct status_page *status, uint64_t departed,
                               uint32_t *culprit)
{
    const struct task *task = view->task;
    uint64_t failure = 0, mismatch = 0;
    bool header_to_come = false;

    for (uint32_t member = 0; member < task->size; member++) {
        uint64_t theirs = view->mailboxes[member * MAILBOX_WORDS + WORD_FAILURE];
        uint32_t rank = task_rank_of(task, member);
        if (!(peers >> member & 1))
            continue;
        if (mailbox_disagrees(view, member)) {
            *culprit = member;
            return FAILURE_WORD(FAILURE_MISMATCH, task->rank);
        }
        if (FAILURE_CAUSE(theirs) == FAILURE_MISMATCH)
            mismatch = theirs;
        else if (!failure)
            failure = theirs;
        if (theirs || failure || !(mailbox_check(view, member, MAILBOX_WORDS) & POLL_MISSING))
            continue;
        *culprit = member;
        header_to_come |= (mailbox_check(view, member, WORD_CALL + 1) & POLL_MISSING) != 0;
        if (departed >> rank & 1)
            failure = failure_of_departure(status, rank);
    }
    return mismatch && !header_to_come ? mismatch : failure;
}

/* Leaves what the error message needs. The caller then sets the error word, after a fence. */
PORTABLE void failure_describe_mismatch(const struct task_view *view, uint32_t culprit,
                                        volatile struct status_page *status)
{
    const struct task *task = view->task;
    struct signature own = header_signature(view->mailboxes + (size_t)task->me * MAILBOX_WORDS);
    struct signature theirs = header_signature(view->mailboxes + (size_t)culprit * MAILBOX_WORDS);

    if (task->family != FAMILY_COLLECTIVE)
        own.kind = task->work.signature.kind;
    signature_store(&status->mismatch_own, &own);
    signature_store(&status->mismatch_peer, &theirs);
    status->mismatch_peer_rank = task_rank_of(task, culprit);
}
