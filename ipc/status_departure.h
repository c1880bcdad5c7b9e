/* Marks and interprets departures in status pages. A rank has *departed* once it has died, aborted or
 * destroyed its communicator. The daemon and the client's monitor thread both use this. */
#pragma once

#include <stdbool.h>

#include "ipc/status_page.h"

/* Sets the error word, unless it is set already. */
static inline void status_set_error(struct status_page *page, uint64_t word)
{
    __atomic_compare_exchange_n(&page->error, &(uint64_t){0}, word, false, __ATOMIC_RELEASE,
                                __ATOMIC_RELAXED);
}

/* The FAILURE_PEER_ cause that corresponds to a local rank's departure. */
static inline enum failure_cause failure_cause_remote(enum failure_cause cause)
{
    return cause == FAILURE_ABORTED ? FAILURE_PEER_ABORTED
           : cause == FAILURE_DIED  ? FAILURE_PEER_DIED
                                    : FAILURE_PEER_LEFT;
}

/* A reader that sees the bit must see the cause. */
static inline void status_mark_departed(struct status_page *page, uint32_t local_rank,
                                        enum failure_cause cause)
{
    __atomic_store_n(&page->departures[local_rank], (uint8_t)cause, __ATOMIC_RELAXED);
    __atomic_fetch_or(&page->departed, (uint64_t)1 << local_rank, __ATOMIC_RELEASE);
}

/* The last collective that a departed rank can have finished. It is never too low for a rank that completed
 * all its operations. If any were still in flight, it is 0, since none of its data can be relied on. */
static inline uint64_t status_last_finished(const struct status_page *page)
{
    uint64_t enqueued = __atomic_load_n(&page->enqueued, __ATOMIC_ACQUIRE);
    uint64_t collectives = __atomic_load_n(&page->collectives, __ATOMIC_ACQUIRE);
    if (__atomic_load_n(&page->completed, __ATOMIC_ACQUIRE) < enqueued)
        return 0;
    return (collectives && collectives - 1 < enqueued ? collectives - 1 : enqueued) +
           __atomic_load_n(&page->replayed, __ATOMIC_ACQUIRE);
}

/* Whether a set-up call failed, and the rank has enqueued nothing since. That sets no error word, since the
 * cause may lie outside the communicator, and the call may have succeeded on other ranks. */
static inline bool status_stopped_at_setup(const struct status_page *page)
{
    return __atomic_load_n(&page->setup_failed, __ATOMIC_ACQUIRE) ==
           __atomic_load_n(&page->enqueued, __ATOMIC_ACQUIRE) + 1;
}

/* Whether the executor has waited `ms` for one peer to send, receive or signal. Sets *rank to that peer, in
 * the status page's encoding. */
static inline bool status_waits_for_peer(const struct status_page *page, uint32_t ms, uint32_t *rank)
{
    uint64_t failed_wait = __atomic_load_n(&page->failed_wait, __ATOMIC_ACQUIRE);
    uint64_t word = failed_wait ? failed_wait : __atomic_load_n(&page->waits[WAIT_OTHER], __ATOMIC_ACQUIRE);
    uint8_t kind = WAIT_KIND(word);

    *rank = WAIT_RANK(word);
    return (kind == OPERATION_SEND || kind == OPERATION_RECV || kind == WAIT_FOR_SIGNAL) &&
           WAIT_TICKS(word) >= (uint64_t)__atomic_load_n(&page->clock_khz, __ATOMIC_RELAXED) * ms;
}

/* Whether the executor is in a long wait in a collective later than `last`. */
static inline bool status_waits_after(const struct status_page *page, uint64_t last)
{
    return __atomic_load_n(&page->collective, __ATOMIC_ACQUIRE) > last &&
           __atomic_load_n(&page->waits[WAIT_NUMBERED], __ATOMIC_ACQUIRE);
}
