/* Shows an operator what a long wait is for, and how long it has lasted. */
#pragma once

#include "kernels/task.h"

/* One stretch without progress, of a thread or a block. */
struct wait_status {
    uint64_t since;
    uint32_t shown; /* a bit for each of the status page's `waits` that it has written; 0 while all moves */
};

PORTABLE void signature_store(volatile struct signature *to, const struct signature *from)
{
    to->count = from->count;
    to->root = from->root;
    to->type = from->type;
    to->op = from->op;
    to->kind = from->kind;
}

/* `rank` is as a status page holds it. */
PORTABLE bool status_rank_has_failed(const volatile struct status_page *status, uint32_t rank)
{
    const volatile uint8_t *bits = STATUS_FAILED_RANKS(status);
    uint32_t index = rank & ~RANK_OF_JOB;

    return rank & RANK_OF_JOB ? (RELAXED_LOAD(&bits[index / 8]) >> index % 8 & 1) != 0
                              : (RELAXED_LOAD(&status->failed) >> index & 1) != 0;
}

/* `what` is a WAIT_WHAT(), and `now` is on the clock of the page's `clock_khz`. */
PORTABLE void wait_status_show(struct wait_status *wait, volatile struct status_page *status,
                               enum wait_slot slot, uint64_t what, uint64_t now)
{
    if (!wait->shown)
        wait->since = now;
    wait->shown |= 1u << slot;
    uint64_t word = WAIT_WORD(what, now > wait->since ? now - wait->since : 0);
    RELAXED_STORE(&status->waits[slot], word);
    if (WAIT_KIND(what) >= OPERATION_SEND && status_rank_has_failed(status, WAIT_RANK(what)))
        RELAXED_STORE(&status->failed_wait, word);
}

PORTABLE void status_show_call(volatile struct status_page *status, const struct signature *signature,
                               uint32_t rank)
{
    status->waiting_for = rank;
    signature_store(&status->waiting, signature);
}

/* Only channel 0 counts every collective, so only its count is the collective's number. */
PORTABLE void wait_status_show_task(struct wait_status *wait, volatile struct status_page *status,
                                    const struct task *task, uint32_t rank, uint64_t now)
{
    const struct signature *signature = &task->work.signature;
    bool numbered = task->channel == 0 && task->family == FAMILY_COLLECTIVE;

    if (task->channel == task->work.first_channel)
        status_show_call(status, signature, rank);
    if (numbered)
        RELAXED_STORE(&status->collective, task->counters.operations + task->counters.skipped + 1);
    wait_status_show(wait, status, numbered ? WAIT_NUMBERED : WAIT_OTHER,
                     WAIT_WHAT(signature->kind, signature->grouped, rank), now);
}

/* Writes nothing unless something was shown. Another block that still waits shows that again in a moment. */
PORTABLE void wait_status_end(struct wait_status *wait, volatile struct status_page *status)
{
    if (!wait->shown)
        return;
    status->waiting.kind = OPERATION_NONE;
    if (wait->shown >> WAIT_NUMBERED & 1)
        RELAXED_STORE(&status->waits[WAIT_NUMBERED], 0);
    if (wait->shown >> WAIT_OTHER & 1)
        RELAXED_STORE(&status->waits[WAIT_OTHER], 0);
    RELAXED_STORE(&status->failed_wait, 0);
    wait->shown = 0;
}
