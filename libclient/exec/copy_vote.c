/* A ballot's `state` has the number of the latest vote that any rank has begun, and how that stands. */
#include "libclient/exec/copy_vote.h"

#include "ipc/monotonic.h"

#define STATE(number, closed, ayes) ((number) << 8 | (uint64_t)(closed) << 7 | (ayes))
#define STATE_NUMBER(state) ((state) >> 8)
#define STATE_IS_CLOSED(state) ((state) >> 7 & 1)
#define STATE_AYES(state) ((state) & 127)

static bool state_replace(struct copy_ballot *ballot, uint64_t state, uint64_t next)
{
    return __atomic_compare_exchange_n(&ballot->state, &state, next, false, __ATOMIC_ACQ_REL,
                                       __ATOMIC_RELAXED);
}

void vote_cast(struct copy_ballot *ballot, struct copy_voter *voter, bool agrees, uint32_t wait_us)
{
    voter->number++;
    voter->deadline = agrees ? monotonic_ns() + 1000LL * wait_us : 0;
    for (;;) {
        uint64_t state = __atomic_load_n(&ballot->state, __ATOMIC_ACQUIRE);
        uint64_t open = STATE_NUMBER(state) < voter->number ? STATE(voter->number, false, 0) : state;
        if (STATE_NUMBER(open) > voter->number || STATE_IS_CLOSED(open) ||
            state_replace(ballot, state, open + STATE(0ull, !agrees, agrees)))
            return;
    }
}

/* A rank that sees the agreement records it before it begins the next vote, for those that have yet to look.
 * No later one can replace that record without them. */
enum vote vote_count(struct copy_ballot *ballot, struct copy_voter *voter, uint32_t voters)
{
    uint64_t state = __atomic_load_n(&ballot->state, __ATOMIC_ACQUIRE);

    if (state == STATE(voter->number, false, voters))
        __atomic_store_n(&ballot->agreed, voter->number, __ATOMIC_RELEASE);
    if (__atomic_load_n(&ballot->agreed, __ATOMIC_ACQUIRE) == voter->number) {
        voter->agreements++;
        return VOTE_ZERO_COPY;
    }
    if (STATE_NUMBER(state) > voter->number || STATE_IS_CLOSED(state) ||
        (monotonic_ns() > voter->deadline && state_replace(ballot, state, state | STATE(0ull, true, 0))))
        return VOTE_STAGED;
    return VOTE_OPEN;
}
