/* Opens, rings and closes the queues through which a rank posts WQEs to the daemon. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "ipc/hash.h"
#include "ipc/names.h"
#include "ipc/status_detail.h"
#include "libclient/rpc/network_state.h"
#include "libclient/runtime/error.h"

static void queue_free(struct net_queue *queue)
{
    if (queue->own_page)
        munmap(queue->page, QUEUE_BYTES);
    if (queue->fd >= 0)
        close(queue->fd);
    free(queue);
}

static Ferry__QueueOpen open_of(const struct net_queue *queue)
{
    Ferry__QueueOpen open = FERRY__QUEUE_OPEN__INIT;
    open.number = queue->number;
    open.polled = queue->polled;
    return open;
}

static ncclResult_t queue_request(struct net_queue *queue)
{
    Ferry__QueueOpen open = open_of(queue);
    for (struct reply reply = {0}; !reply.arrived;) {
        TRY(network_wait_ready(queue->member, false));
        TRY(network_request(queue->member, NETWORK_CALL(QUEUE_OPEN, queue_open, &open), queue->fd,
                            "open a queue", &reply));
    }
    queue->granted = true;
    return ncclSuccess;
}

static ncclResult_t queue_add(struct net_queue *queue)
{
    TRY(network_wait_ready(queue->member, false));
    struct network *network = queue->member->network;
    while (queue->number < LIMIT_RANK_QUEUES && network->queues[queue->number])
        queue->number++;
    if (queue->number == LIMIT_RANK_QUEUES)
        return error_set(ncclInvalidUsage, "a rank may have at most %d queues", LIMIT_RANK_QUEUES);
    queue->doorbell = network->doorbell;
    network->queues[queue->number] = queue;
    ncclResult_t result = queue_request(queue);
    if (result != ncclSuccess)
        network->queues[queue->number] = NULL;
    return result;
}

ncclResult_t queue_open(struct member *member, int fd, struct queue_page *page, bool polled,
                        struct net_queue **queue)
{
    TRY(member_check_own(member));
    struct net_queue *made = malloc(sizeof *made);
    if (!made)
        return error_from_errno("cannot allocate a queue");
    *made = (struct net_queue){.member = member, .page = page, .polled = polled};
    if (page)
        made->fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    else
        made->own_page = (made->page = shared_page_new("ferry-queue", QUEUE_BYTES, &made->fd));

    ncclResult_t result;
    if (made->fd < 0 || !made->page) {
        result = error_from_errno("cannot make a queue");
    } else {
        made->page->version = QUEUE_VERSION;
        pthread_mutex_lock(&session.lock);
        made->page->origin = hash_word(session.process, ++session.calls) >> 2;
        result = queue_add(made);
        pthread_mutex_unlock(&session.lock);
    }
    if (result == ncclSuccess)
        *queue = made;
    else
        queue_free(made);
    return result;
}

struct queue_page *queue_page(const struct net_queue *queue)
{
    return queue->page;
}

/* Sequential consistency: either this sees that the daemon is asleep, or the daemon sees the new WQEs. */
void queue_ring(struct net_queue *queue)
{
    if (__atomic_exchange_n(&queue->page->armed, 0, __ATOMIC_SEQ_CST))
        send(queue->doorbell, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

void queue_close(struct net_queue *queue)
{
    if (!queue || queue->member->forks != session.forks)
        return;
    struct member *member = queue->member;
    pthread_mutex_lock(&session.lock);
    member->network->queues[queue->number] = NULL;
    if (!member->network->lost)
        network_send(member, NETWORK_CALL(QUEUE_CLOSE, queue_close, queue->number), -1);
    pthread_mutex_unlock(&session.lock);
    queue_free(queue);
}

ncclResult_t queue_report(const struct net_queue *queue)
{
    uint32_t failure = __atomic_load_n(&queue->page->failure, __ATOMIC_ACQUIRE);
    if (!failure)
        return ncclSuccess;
    uint64_t cause = queue->page->error_cause;
    if (FAILURE_CAUSE(cause) == FAILURE_DESCRIPTOR)
        return error_set(ncclInvalidArgument, "a one-sided operation of rank %u failed: %s",
                         queue->member->rank, queue_failure_text(failure));
    int rank = (int)((FAILURE_RANK(cause) & ~RANK_OF_JOB) % queue->member->ranks);
    const struct member_peer *peer = member_peer(queue->member, rank);
    const char *detail =
        FAILURE_CAUSE(cause) == FAILURE_UNREACHABLE ? status_detail(queue->member->status) : "";
    return error_set(ncclRemoteError, "rank %d (host %s, pid %d) %s%s%.255s", rank, peer->host, peer->pid,
                     failure_cause_text(FAILURE_CAUSE(cause)), *detail ? ": " : "", detail);
}

bool queues_announce(const struct member *member)
{
    for (int number = 0; number < LIMIT_RANK_QUEUES; number++) {
        const struct net_queue *queue = member->network->queues[number];
        if (!queue || !queue->granted)
            continue;
        Ferry__QueueOpen open = open_of(queue);
        if (!network_send(member, NETWORK_CALL(QUEUE_OPEN, queue_open, &open), queue->fd))
            return false;
    }
    return true;
}

void queues_fail(struct network *network, uint64_t word)
{
    for (int number = 0; number < LIMIT_RANK_QUEUES; number++) {
        struct queue_page *page = network->queues[number] ? network->queues[number]->page : NULL;
        if (page && !__atomic_load_n(&page->failure, __ATOMIC_RELAXED)) {
            __atomic_store_n(&page->error_cause, word, __ATOMIC_RELAXED);
            __atomic_store_n(&page->failure, ECONNRESET, __ATOMIC_RELEASE);
        }
    }
}

bool queues_are_drained(struct network *network)
{
    bool drained = true;
    for (int number = 0; number < LIMIT_RANK_QUEUES; number++) {
        struct net_queue *queue = network->queues[number];
        if (!queue || __atomic_load_n(&queue->page->failure, __ATOMIC_RELAXED))
            continue;
        uint64_t next = __atomic_load_n(&queue->page->completed, __ATOMIC_ACQUIRE);
        uint32_t stamp = __atomic_load_n(&queue->page->slots[next % QUEUE_SLOTS].stamp, __ATOMIC_RELAXED);
        if (stamp == QUEUE_STAMP(next)) {
            queue_ring(queue);
            drained = false;
        }
    }
    return drained;
}

void queues_free(struct network *network)
{
    for (int number = 0; number < LIMIT_RANK_QUEUES; number++)
        if (network->queues[number])
            queue_free(network->queues[number]);
}
