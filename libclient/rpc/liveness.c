/*
 * Detects that a rank of this node has exited or left when the daemon cannot report it, because the daemon is
 * stopped or dead or this process has lost its socket. This needs no descriptor, file or pid.
 *
 * Each process has a shared *process page* with a robust futex that its monitor thread owns. The kernel sets
 * FUTEX_OWNER_DIED in it when the process exits or calls exec, but not when it is stopped. Forked children do
 * not inherit it. Local ranks map each other's process pages and status pages, and the monitor polls them.
 *
 * The daemon also knows which messages are in flight and what failed on other nodes, so the monitor waits a
 * few polls for it to report first. The monitor has its own thread because the service thread can block in
 * the GPU driver or while starting a daemon.
 */
#include <errno.h>
#include <linux/futex.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "ipc/status_departure.h"
#include "libclient/rpc/session.h"
#include "libclient/runtime/error.h"

/* Delays are counted in polls, so time during which this process was stopped does not count. */
enum {
    POLL_US = 100000,
    DEPARTURE_POLLS = 4,    /* from detecting a departure to marking it in the status page */
    COLLECTIVE_POLLS = 6,   /* from detecting it to failing collectives that need that rank */
    WAIT_POLLS = 2,         /* how long such a collective must have waited */
    SETUP_POLLS = 4,        /* how long a set-up call must have waited after a departure */
    TRANSFER_WAIT_MS = 400, /* how long a send or receive must have waited for a failed peer */
};

struct process_page {
    uint32_t futex;
};

/* The mapping of one process's page, shared by all ranks of this process. */
struct process {
    const struct process_page *page;
    size_t references;
};

static struct monitor {
    int fd;                    /* of `page` */
    struct process_page *page; /* NULL until the thread has been started */
    bool owns_futex;
    pthread_cond_t changed;
    struct table processes; /* by member_peer.process */
} monitor = {.changed = PTHREAD_COND_INITIALIZER};

static void monitor_restart_in_child(void)
{
    __attribute__((used, unused)) static struct table inherited;
    if (!monitor.page)
        return;
    inherited = monitor.processes;
    close(monitor.fd);
    munmap(monitor.page, sizeof *monitor.page);
    monitor = (struct monitor){.changed = PTHREAD_COND_INITIALIZER};
}

/* Polling. */

/* A child communicator can use the process pages that its parent mapped before it has exchanged its own. */
static bool local_peer_has_departed(const struct member *member, uint32_t local_rank,
                                    enum failure_cause *cause)
{
    const struct local_peer *local_peer = &member->local_peers[local_rank];
    if (__atomic_load_n(&member->status->departed, __ATOMIC_ACQUIRE) >> local_rank & 1) {
        *cause = __atomic_load_n(&member->status->departures[local_rank], __ATOMIC_RELAXED);
        return true;
    }
    /* Read the futex before `left`, so that a rank that left and then exited is not reported as dead. */
    const struct process *process = table_find(&monitor.processes, member->peers[local_peer->rank].process);
    bool exited = process && (__atomic_load_n(&process->page->futex, __ATOMIC_ACQUIRE) & FUTEX_OWNER_DIED);
    uint32_t left = local_peer->status ? __atomic_load_n(&local_peer->status->left, __ATOMIC_ACQUIRE) : 0;
    *cause = left ? (enum failure_cause)(left - 1) : FAILURE_DIED;
    return left || exited;
}

/* Picks the departed rank to name in the error: died outranks aborted, which outranks left. May be NULL. */
static const struct local_peer *local_peer_to_report(const struct member *member)
{
    const struct local_peer *culprit = NULL;
    for (uint32_t at = 0; at < member->local_ranks; at++) {
        const struct local_peer *local_peer = &member->local_peers[at];
        if (local_peer->departed_polls && (!culprit || local_peer->cause > culprit->cause))
            culprit = local_peer;
    }
    return culprit;
}

static bool member_is_setting_up(const struct member *member, const struct local_peer *culprit)
{
    /* Outside an all-gather, a rank that left cleanly may just have finished the call sooner. */
    return member->item ||
           (culprit->cause != FAILURE_NONE && __atomic_load_n(&member->status->setup, __ATOMIC_RELAXED));
}

/* A rank with an error word, which includes a revoked one, runs no more operations. */
static bool local_peer_has_failed(const struct local_peer *local_peer)
{
    return local_peer->status && __atomic_load_n(&local_peer->status->error, __ATOMIC_ACQUIRE);
}

static bool local_peer_has_stopped(const struct local_peer *local_peer)
{
    return local_peer_has_failed(local_peer) ||
           (local_peer->status && status_stopped_at_setup(local_peer->status));
}

static bool member_waits_for_failed(const struct member *member)
{
    uint32_t rank;
    return status_waits_for_peer(member->status, TRANSFER_WAIT_MS, &rank) && rank < member->local_ranks &&
           local_peer_has_stopped(&member->local_peers[rank]);
}

static void member_poll(struct member *member)
{
    struct status_page *status = member->status;
    uint64_t last = UINT64_MAX;
    for (uint32_t at = 0; at < member->local_ranks; at++) {
        struct local_peer *local_peer = &member->local_peers[at];
        if (local_peer_has_failed(local_peer))
            __atomic_fetch_or(&status->failed, (uint64_t)1 << at, __ATOMIC_RELAXED);
        if (at == member->local_rank || !local_peer_has_departed(member, at, &local_peer->cause))
            continue;
        local_peer->departed_polls = MIN(local_peer->departed_polls + 1, (int)COLLECTIVE_POLLS);
        if (local_peer->departed_polls == DEPARTURE_POLLS)
            status_mark_departed(status, at, local_peer->cause);
        if (local_peer->departed_polls == COLLECTIVE_POLLS && local_peer->status)
            last = MIN(last, status_last_finished(local_peer->status));
    }
    const struct local_peer *culprit = local_peer_to_report(member);
    if (!culprit)
        return;

    /* An executor checks only the ranks that its current step needs, which may be slow but alive. */
    bool cannot_finish = status_waits_after(status, last) ||
                         (culprit->cause != FAILURE_NONE && member_waits_for_failed(member));
    member->wait_polls = cannot_finish ? MIN(member->wait_polls + 1, (int)WAIT_POLLS) : 0;
    if (member->wait_polls == WAIT_POLLS)
        status_set_error(status, FAILURE_WORD(failure_cause_remote(culprit->cause), culprit->rank));

    if (member->setup_polls == SETUP_POLLS)
        return;
    member->setup_polls = member_is_setting_up(member, culprit) ? member->setup_polls + 1 : 0;
    if (member->setup_polls == SETUP_POLLS)
        pthread_cond_broadcast(&session.changed);
}

bool liveness_ends_setup(const struct member *member)
{
    return member->setup_polls == SETUP_POLLS && member_is_setting_up(member, local_peer_to_report(member));
}

ncclResult_t liveness_check_setup(const struct member *member)
{
    if (!liveness_ends_setup(member))
        return ncclSuccess;
    const struct local_peer *culprit = local_peer_to_report(member);
    const struct member_peer *peer = &member->peers[culprit->rank];
    return error_set(ncclRemoteError, "rank %u (host %s, pid %d) %s", culprit->rank, peer->host, peer->pid,
                     culprit->cause == FAILURE_DIED      ? "died"
                     : culprit->cause == FAILURE_ABORTED ? "aborted"
                                                         : "left");
}

/* This replaces glibc's robust list for the thread, which is safe since the thread locks no robust mutex. */
static void futex_own(struct process_page *page)
{
    static struct robust_list entry;
    static struct robust_list_head head;
    entry.next = &head.list;
    head = (struct robust_list_head){.list = {&entry},
                                     .futex_offset = (long)((uintptr_t)&page->futex - (uintptr_t)&entry)};
    page->futex = (uint32_t)gettid();
    syscall(SYS_set_robust_list, &head, sizeof head);
}

/* This thread must never end, or peers would take the process for dead. */
static void *monitor_run(void *page)
{
    pthread_setname_np(pthread_self(), "ferry-monitor");
    futex_own(page);
    pthread_mutex_lock(&session.lock);
    monitor.owns_futex = true;
    pthread_cond_broadcast(&monitor.changed);
    for (;;) {
        while (!monitor.processes.count)
            pthread_cond_wait(&monitor.changed, &session.lock);
        struct member *member;
        TABLE_EACH (&session.members, member)
            if (member->state == MEMBER_JOINED)
                member_poll(member);
        pthread_mutex_unlock(&session.lock);
        usleep(POLL_US);
        pthread_mutex_lock(&session.lock);
    }
    return NULL;
}

/* Setting up. */

static ncclResult_t monitor_start(void)
{
    static bool handles_forks;
    if (!handles_forks)
        handles_forks = pthread_atfork(NULL, NULL, monitor_restart_in_child) == 0;
    int fd;
    pthread_t thread;
    void *page = shared_page_new("ferry-process", sizeof *monitor.page, &fd);
    if (page && (errno = background_thread_start(&thread, monitor_run, page)) == 0) {
        pthread_detach(thread);
        monitor.fd = fd;
        monitor.page = page;
        return ncclSuccess;
    }
    ncclResult_t result = error_from_errno("cannot start the thread that monitors this node's ranks");
    if (page)
        munmap(page, sizeof *monitor.page);
    if (fd >= 0)
        close(fd);
    return result;
}

ncclResult_t member_liveness_fds(const struct member *member, int fds[LIVENESS_FDS], size_t *count)
{
    if (member->local_ranks == 1)
        return ncclSuccess;
    pthread_mutex_lock(&session.lock);
    ncclResult_t result = monitor.page ? ncclSuccess : monitor_start();
    while (result == ncclSuccess && !monitor.owns_futex)
        pthread_cond_wait(&monitor.changed, &session.lock);
    if (result == ncclSuccess) {
        fds[0] = monitor.fd;
        fds[1] = member->status_fd;
        *count = LIVENESS_FDS;
    }
    pthread_mutex_unlock(&session.lock);
    return result;
}

static void *page_map(int fd, size_t size)
{
    void *page = mmap(NULL, size, PROT_READ, MAP_SHARED, fd, 0);
    if (page == MAP_FAILED)
        return NULL;
    madvise(page, size, MADV_DONTFORK);
    return page;
}

static bool process_retain(uint64_t id, int fd)
{
    struct process *process = table_find(&monitor.processes, id);
    if (!process) {
        struct process_page *page = page_map(fd, sizeof *page);
        if (!page)
            return false;
        if (!(process = calloc(1, sizeof *process)) || !table_add(&monitor.processes, id, process)) {
            munmap(page, sizeof *page);
            free(process);
            return false;
        }
        process->page = page;
    }
    process->references++;
    return true;
}

static ncclResult_t local_peer_map(const struct member *member, struct local_peer *local_peer,
                                   const struct allgather_item *item)
{
    if (item->fd_count != LIVENESS_FDS)
        return error_set(ncclInternalError, "rank %u shared no status page", local_peer->rank);
    struct status_page *status = page_map(item->fds[1], STATUS_PAGE_BYTES);
    if (status && process_retain(member->peers[local_peer->rank].process, item->fds[0])) {
        local_peer->status = status;
        return ncclSuccess;
    }
    ncclResult_t result = error_from_errno("cannot map the status page of rank %u", local_peer->rank);
    if (status)
        munmap(status, STATUS_PAGE_BYTES);
    return result;
}

ncclResult_t member_monitor_local_peers(struct member *member, const struct allgather *all)
{
    ncclResult_t result = ncclSuccess;
    pthread_mutex_lock(&session.lock);
    for (uint32_t at = 0; at < member->local_ranks && result == ncclSuccess; at++) {
        struct local_peer *local_peer = &member->local_peers[at];
        if (at != member->local_rank)
            result = local_peer_map(member, local_peer, allgather_item(all, (int)local_peer->rank));
    }
    pthread_cond_broadcast(&monitor.changed);
    pthread_mutex_unlock(&session.lock);
    return result;
}

void member_finish(struct member *member)
{
    __atomic_store_n(&member->status->left, 1 + FAILURE_NONE, __ATOMIC_RELEASE);
}

static uint64_t local_peer_process(const struct member *member, uint32_t local_rank)
{
    return member->peers[member->local_peers[local_rank].rank].process;
}

static bool local_peer_has_finished(const struct member *member, uint32_t local_rank)
{
    enum failure_cause cause;
    return local_peer_has_stopped(&member->local_peers[local_rank]) ||
           local_peer_has_departed(member, local_rank, &cause);
}

/* One thread may finalize a process's ranks one by one, so any finished rank counts for its process. */
static bool process_has_finished_rank(const struct member *member, uint64_t process)
{
    for (uint32_t at = 0; at < member->local_ranks; at++)
        if (local_peer_process(member, at) == process && local_peer_has_finished(member, at))
            return true;
    return false;
}

bool member_local_peers_finished(const struct member *member)
{
    bool finished = true, has_rank_in_process = false;
    pthread_mutex_lock(&session.lock);
    for (uint32_t at = 0; at < member->local_ranks; at++)
        has_rank_in_process |= at != member->local_rank && local_peer_process(member, at) == session.process;
    for (uint32_t at = 0; at < member->local_ranks && finished; at++) {
        uint64_t process = local_peer_process(member, at);
        finished =
            process == session.process || (has_rank_in_process ? process_has_finished_rank(member, process)
                                                               : local_peer_has_finished(member, at));
    }
    pthread_mutex_unlock(&session.lock);
    return finished;
}

void liveness_leave(struct member *member)
{
    __atomic_store_n(&member->status->left, 1 + (member->aborted ? FAILURE_ABORTED : FAILURE_NONE),
                     __ATOMIC_RELEASE);
    for (uint32_t at = 0; at < member->local_ranks; at++) {
        struct local_peer *local_peer = &member->local_peers[at];
        if (!local_peer->status)
            continue;
        munmap((void *)local_peer->status, STATUS_PAGE_BYTES);
        local_peer->status = NULL;
        uint64_t id = member->peers[local_peer->rank].process;
        struct process *process = table_find(&monitor.processes, id);
        if (--process->references)
            continue;
        munmap((void *)process->page, sizeof *process->page);
        free(table_remove(&monitor.processes, id));
    }
}
