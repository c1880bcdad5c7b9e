/* Converts a rank's report into the snapshot that a diagnosis needs. */
#include "daemon/diagnosis/diagnosis.h"

#include <string.h>
#include <sys/param.h>

bool page_read(const Ferry__RankReport *rank, struct status_page *page)
{
    *page = (struct status_page){0};
    if (!rank->has_status || !rank->status.len)
        return false;
    memcpy(page, rank->status.data, MIN(rank->status.len, sizeof *page));
    return true;
}

uint32_t rank_resolve(const Ferry__CommReport *comm, uint32_t rank)
{
    return rank < comm->n_ranks ? comm->ranks[rank]->rank : rank & ~RANK_OF_JOB;
}

uint32_t error_rank(const Ferry__CommReport *comm, uint64_t word)
{
    return rank_resolve(comm,
                        FAILURE_RANK(word) | (FAILURE_CAUSE(word) >= FAILURE_PEER_ABORTED ? RANK_OF_JOB : 0));
}

static enum presence presence_read(const Ferry__CommReport *comm, const Ferry__RankReport *rank)
{
    if (rank->state == FERRY__RANK_REPORT__STATE__AWAITED)
        return comm->rootless ? PRESENCE_UNKNOWN : PRESENCE_ABSENT;
    if (rank->state == FERRY__RANK_REPORT__STATE__GONE)
        return PRESENCE_GONE;
    return rank->state == FERRY__RANK_REPORT__STATE__UNHEARD ? PRESENCE_SILENT : PRESENCE_HERE;
}

static enum wait_type type_of(unsigned kind)
{
    if (kind == OPERATION_SEND || kind == OPERATION_RECV)
        return kind == OPERATION_SEND ? WAIT_TYPE_SEND : WAIT_TYPE_RECV;
    return kind == WAIT_FOR_SIGNAL ? WAIT_TYPE_SIGNAL : WAIT_TYPE_COLLECTIVE;
}

static struct rank_wait executor_wait_read(const Ferry__CommReport *comm, const struct status_page *page)
{
    bool numbered = page->waits[WAIT_NUMBERED] != 0;
    uint64_t word = page->waits[numbered ? WAIT_NUMBERED : WAIT_OTHER];
    if (!word || !page->clock_khz)
        return (struct rank_wait){.peer = NO_RANK};
    return (struct rank_wait){.type = type_of(WAIT_KIND(word)),
                              .kind = WAIT_KIND(word),
                              .number = numbered ? page->collective & INT64_MAX : 0,
                              .peer = rank_resolve(comm, WAIT_RANK(word)),
                              .grouped = WAIT_GROUPED(word),
                              .ms = (int64_t)(WAIT_TICKS(word) / page->clock_khz)};
}

static struct rank_wait setup_wait_read(const Ferry__CommReport *comm, const Ferry__RankReport *rank,
                                        const struct status_page *page)
{
    int64_t ms = (int64_t)(rank->waited & INT64_MAX);
    if (!comm->formed && rank->state == FERRY__RANK_REPORT__STATE__PRESENT)
        return (struct rank_wait){.type = WAIT_TYPE_JOIN, .peer = NO_RANK, .ms = ms};
    if (page->mapping)
        return (struct rank_wait){.type = WAIT_TYPE_SETUP,
                                  .kind = SETUP_WINDOW,
                                  .peer = rank_resolve(comm, WAIT_RANK(page->mapping)),
                                  .ms = (int64_t)(WAIT_TICKS(page->mapping) / 1000000)};
    return (struct rank_wait){.type = rank->in_allgather ? WAIT_TYPE_SETUP : WAIT_TYPE_NONE,
                              .kind = page->setup,
                              .peer = rank->has_awaits ? rank_resolve(comm, rank->awaits) : NO_RANK,
                              .ms = ms};
}

/* Only the rank that found a mismatch has its details, unless they came over the network. */
static struct rank_failure failure_read(const Ferry__CommReport *comm, const Ferry__RankReport *rank,
                                        const struct status_page *page)
{
    if (rank->state == FERRY__RANK_REPORT__STATE__GONE)
        return (struct rank_failure){.cause = rank->departure == FAILURE_PEER_LEFT ? FAILURE_NONE
                                                                                   : rank->departure,
                                     .rank = rank->rank,
                                     .peer = NO_RANK};
    struct rank_failure failure = {FAILURE_CAUSE(page->error), error_rank(comm, page->error), NO_RANK,
                                   page->mismatch_own, page->mismatch_peer};
    if (failure.cause == FAILURE_MISMATCH && failure.own.kind != OPERATION_NONE &&
        (failure.rank == rank->rank || (page->mismatch_peer_rank & RANK_OF_JOB)))
        failure.peer = rank_resolve(comm, page->mismatch_peer_rank);
    return failure;
}

struct rank_snapshot rank_snapshot_read(const Ferry__CommReport *comm, const Ferry__RankReport *rank,
                                        const char *host)
{
    struct status_page page;
    bool has_page = page_read(rank, &page);
    /* A rank's thread may be in a set-up call while its kernel waits too. Report the longer wait. */
    struct rank_wait running = executor_wait_read(comm, &page), setup = setup_wait_read(comm, rank, &page);
    struct rank_snapshot state = {
        .presence = presence_read(comm, rank),
        .host = rank->pid || has_page ? host : NULL,
        .pid = rank->pid,
        .stopped = rank->stopped,
        .on_gpu = rank->backend && strcmp(rank->backend, "host") != 0,
        .untimed = page.waiting.kind != OPERATION_NONE && !page.clock_khz,
        .backlog = page.enqueued > page.completed ? page.enqueued - page.completed : 0,
        .wait = setup.type == WAIT_TYPE_NONE || running.ms > setup.ms ? running : setup,
        .failure = failure_read(comm, rank, &page),
        .progress = rank->progress,
        .involves_others = rank->involves_others,
    };
    for (; state.chain_length < MIN(rank->n_chain, (size_t)LIMIT_STALL_CHAIN); state.chain_length++)
        state.chain[state.chain_length] = rank->chain[state.chain_length];
    return state;
}
