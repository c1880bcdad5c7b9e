/* What collectives and transfers on the copy engines have in common: their tags, offers and votes. */
#include "kernels/header.h"
#include "libclient/exec/copy.h"

static struct copy_ballot *ballot_of(const struct copy_executor *copier, const struct work *work)
{
    uint32_t me = copier->planner.rank, peer = work->signature.root;

    if (work_family(work) == FAMILY_COLLECTIVE)
        return &copier->flags->collective_ballot;
    return work_family(work) == FAMILY_SEND ? &copier->flags[me].send_ballots[peer]
                                            : &copier->flags[peer].send_ballots[me];
}

static uint64_t *offer_of(const struct copy_executor *copier, const struct work *work, uint64_t agreements,
                          uint32_t owner, uint32_t reader)
{
    return copier->flags[owner].offers[work_family(work) != FAMILY_COLLECTIVE][agreements % 2][reader];
}

/* Returns whether every reader has mapped the buffers. */
static bool offer_make(const struct copy_executor *copier, const struct copy_queue *queue, uint32_t shared)
{
    const struct work *work = queue->work;
    uint32_t me = copier->planner.rank, ranks = copier->planner.layout.ranks;

    for (uint32_t buffer = 0; buffer < 2; buffer++) {
        const struct region_id region = work->regions[buffer];
        for (uint32_t reader = 0; reader < ranks && (shared & BUFFER_BIT(BUFFER_IN + buffer)); reader++) {
            if (reader == me || (work_family(work) == FAMILY_SEND && reader != work->signature.root))
                continue;
            uint64_t word =
                __atomic_load_n(&copier->regions[region_row(region, ranks) + 1 + reader], __ATOMIC_ACQUIRE);
            if (!region.generation || !region_owns(region, word))
                return false;
            offer_of(copier, work, queue->voter.agreements, me, reader)[buffer] =
                header_address(work, WORD_IN + buffer, word);
        }
    }
    return true;
}

/* A replay could not tell that a buffer has been deregistered, so graphs stage. */
void copy_work_begin(struct copy_executor *copier, struct copy_queue *queue, bool may_share, uint32_t shared)
{
    const struct tuning *tuning = &copier->planner.tuning;
    const struct signature *signature = &queue->work->signature;
    uint64_t bytes = signature_bytes(signature);

    queue->has_begun = true;
    queue->done = 0;
    queue->tag = COPY_TAG(signature->kind, signature->root, queue->operations++, bytes);
    queue->vote = may_share && !copier->is_captured ? VOTE_OPEN : VOTE_STAGED;
    if (queue->vote == VOTE_OPEN)
        vote_cast(ballot_of(copier, queue->work), &queue->voter, offer_make(copier, queue, shared),
                  tuning->registered_wait_us +
                      (uint32_t)(least(bytes, UINT32_MAX) / tuning->wait_bytes_per_us));
}

static void zero_copy_count(const struct copy_executor *copier, const struct work *work, uint32_t shared)
{
    __atomic_fetch_add(&copier->status->zero_copy_enqueued, shared != 0, __ATOMIC_RELAXED);
    for (uint32_t buffer = 0; buffer < 2; buffer++) {
        uint64_t *uses = &copier->regions[region_row(work->regions[buffer], copier->planner.layout.ranks)];
        if (shared & BUFFER_BIT(BUFFER_IN + buffer))
            RELAXED_STORE(uses, region_used(work->regions[buffer], RELAXED_LOAD(uses)));
    }
}

bool copy_work_is_settled(struct copy_executor *copier, struct copy_queue *queue, uint32_t shared)
{
    const struct work *work = queue->work;

    if (queue->vote != VOTE_OPEN)
        return true;
    queue->vote = vote_count(ballot_of(copier, work), &queue->voter,
                             work_family(work) == FAMILY_COLLECTIVE ? copier->planner.layout.ranks : 2);
    if (queue->vote == VOTE_ZERO_COPY)
        zero_copy_count(copier, work, shared);
    return queue->vote != VOTE_OPEN;
}

uint64_t copy_work_address(const struct copy_executor *copier, const struct copy_queue *queue, uint32_t peer,
                           uint32_t buffer)
{
    return offer_of(copier, queue->work, queue->voter.agreements - 1, peer, copier->planner.rank)[buffer];
}

void copy_position_set(struct copy_executor *copier, uint32_t branch, uint64_t position)
{
    stream_write(&copier->branches[branch], &copier->device_flags[copier->planner.rank].positions[branch],
                 position);
}
