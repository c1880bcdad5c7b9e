/* Turns a rank's report into what a diagnosis needs. */
#include "daemon/ctl/sighting.h"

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

static enum wait_sort sort_of(unsigned kind)
{
    if (kind == OPERATION_SEND || kind == OPERATION_RECV)
        return kind == OPERATION_SEND ? SORT_SEND : SORT_RECV;
    return kind == WAIT_FOR_SIGNAL ? SORT_SIGNAL : SORT_COLLECTIVE;
}

static struct wait executor_wait_read(const Ferry__CommReport *comm, const struct status_page *page)
{
    bool numbered = page->waits[WAIT_NUMBERED] != 0;
    uint64_t word = page->waits[numbered ? WAIT_NUMBERED : WAIT_OTHER];
    if (!word || !page->clock_khz)
        return (struct wait){.peer = NO_RANK};
    return (struct wait){.sort = sort_of(WAIT_KIND(word)),
                         .kind = WAIT_KIND(word),
                         .number = numbered ? page->collective & INT64_MAX : 0,
                         .peer = rank_resolve(comm, WAIT_RANK(word)),
                         .grouped = WAIT_GROUPED(word),
                         .ms = (int64_t)(WAIT_TICKS(word) / page->clock_khz)};
}

static struct wait setup_wait_read(const Ferry__CommReport *comm, const Ferry__RankReport *rank,
                                   const struct status_page *page)
{
    int64_t ms = (int64_t)(rank->waited & INT64_MAX);
    if (!comm->formed && rank->state == FERRY__RANK_REPORT__STATE__PRESENT)
        return (struct wait){.sort = SORT_JOIN, .peer = NO_RANK, .ms = ms};
    if (page->mapping)
        return (struct wait){.sort = SORT_SETUP,
                             .kind = SETUP_WINDOW,
                             .peer = rank_resolve(comm, WAIT_RANK(page->mapping)),
                             .ms = (int64_t)(WAIT_TICKS(page->mapping) / 1000000)};
    return (struct wait){.sort = rank->exchanging ? SORT_SETUP : SORT_NONE,
                         .kind = page->setup,
                         .peer = rank->has_awaits ? rank_resolve(comm, rank->awaits) : NO_RANK,
                         .ms = ms};
}

/* A rank's thread may be in a set-up call while its kernel waits too. The longer wait says more. */
static struct wait wait_read(const Ferry__CommReport *comm, const Ferry__RankReport *rank,
                             const struct status_page *page)
{
    struct wait running = executor_wait_read(comm, page), setting_up = setup_wait_read(comm, rank, page);
    return setting_up.sort == SORT_NONE || running.ms > setting_up.ms ? running : setting_up;
}

/* Only the rank that found a mismatch has its details, unless they came over the network. */
static struct failure failure_read(const Ferry__CommReport *comm, const Ferry__RankReport *rank,
                                   const struct status_page *page)
{
    if (rank->state == FERRY__RANK_REPORT__STATE__GONE)
        return (struct failure){.cause =
                                    rank->departure == FAILURE_PEER_LEFT ? FAILURE_NONE : rank->departure,
                                .rank = rank->rank,
                                .peer = NO_RANK};
    struct failure failure = {FAILURE_CAUSE(page->error), error_rank(comm, page->error), NO_RANK,
                              page->mismatch_own, page->mismatch_peer};
    if (failure.cause == FAILURE_MISMATCH && failure.own.kind != OPERATION_NONE &&
        (failure.rank == rank->rank || (page->mismatch_peer_rank & RANK_OF_JOB)))
        failure.peer = rank_resolve(comm, page->mismatch_peer_rank);
    return failure;
}

struct sighting sighting_read(const Ferry__CommReport *comm, const Ferry__RankReport *rank, const char *host)
{
    struct status_page page;
    bool has_page = page_read(rank, &page);
    return (struct sighting){
        .presence = presence_read(comm, rank),
        .host = rank->pid || has_page ? host : NULL,
        .pid = rank->pid,
        .stopped = rank->stopped,
        .on_gpu = rank->backend && strcmp(rank->backend, "host") != 0,
        .untimed = page.waiting.kind != OPERATION_NONE && !page.clock_khz,
        .backlog = page.enqueued > page.completed ? page.enqueued - page.completed : 0,
        .wait = wait_read(comm, rank, &page),
        .failure = failure_read(comm, rank, &page),
    };
}
