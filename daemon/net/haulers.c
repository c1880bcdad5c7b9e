/* Runs a sending and a receiving thread for each stripe, shared by all links. */
#include "daemon/net/haulers.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/daemon.h"
#include "daemon/gin/patience.h"

enum { BYTES_PER_TURN = 1 << 20, MOST_POLLED = 256 };

struct hauler {
    pthread_mutex_t lock; /* of the list, and held while a socket is used */
    unsigned wanted;
    LIST_HEAD(, lane) lanes;
    int bell;
    bool dozing;
};

static bool lane_has_work(const struct lane *lane)
{
    return !lane->error && __atomic_load_n(&lane->posted, __ATOMIC_SEQ_CST) != lane->finished;
}

static bool lane_turn(struct lane *lane)
{
    struct haul *haul = &lane->hauls[lane->finished % LANE_HAULS];
    size_t most = MIN(haul->left, BYTES_PER_TURN);
    /* NOLINTBEGIN(clang-analyzer-unix.BlockInCriticalSection): it does not wait. */
    ssize_t size = !most         ? 0
                   : lane->sends ? send(lane->socket, haul->at, most, MSG_DONTWAIT | MSG_NOSIGNAL)
                                 : recv(lane->socket, haul->at, most, MSG_DONTWAIT);
    /* NOLINTEND(clang-analyzer-unix.BlockInCriticalSection) */
    if (size < 0 && errno == EAGAIN)
        return false;
    if (most && size <= 0) {
        __atomic_store_n(&lane->error, size ? errno : ECONNRESET, __ATOMIC_SEQ_CST);
    } else {
        haul->at += size;
        if ((haul->left -= (size_t)size))
            return true;
        __atomic_store_n(&lane->finished, lane->finished + 1, __ATOMIC_SEQ_CST);
    }
    worker_wake(lane->worker);
    return true;
}

/* Entered with the lock, which it releases. */
static void hauler_doze(struct hauler *hauler)
{
    struct pollfd polled[MOST_POLLED] = {{.fd = hauler->bell, .events = POLLIN}};
    nfds_t count = 1;
    struct lane *lane;
    __atomic_store_n(&hauler->dozing, true, __ATOMIC_SEQ_CST);
    LIST_FOREACH (lane, &hauler->lanes, link)
        if (lane_has_work(lane) && count < MOST_POLLED)
            polled[count++] = (struct pollfd){.fd = lane->socket, .events = lane->sends ? POLLOUT : POLLIN};
    pthread_mutex_unlock(&hauler->lock);
    poll(polled, count, count < MOST_POLLED ? -1 : 1);
    __atomic_store_n(&hauler->dozing, false, __ATOMIC_SEQ_CST);
    if (polled[0].revents)
        eventfd_read(hauler->bell, &(eventfd_t){0});
}

static void *hauler_run(void *argument)
{
    struct hauler *hauler = argument;
    struct patience patience = {0};
    pthread_setname_np(pthread_self(), "ferryd-stripe");
    for (;;) {
        bool busy = false;
        struct lane *lane;
        pthread_mutex_lock(&hauler->lock);
        LIST_FOREACH (lane, &hauler->lanes, link)
            busy |= lane_has_work(lane) && lane_turn(lane);
        if (busy)
            patience_renew(&patience, monotonic_ns());
        if (!busy && patience_is_spent(&patience, monotonic_ns(), true)) {
            hauler_doze(hauler);
            continue;
        }
        pthread_mutex_unlock(&hauler->lock);
        if (!busy)
            patience_yield(&patience);
        while (__atomic_load_n(&hauler->wanted, __ATOMIC_RELAXED))
            sched_yield();
    }
    return NULL;
}

static struct hauler *hauler_start(void)
{
    struct hauler *hauler = must_alloc(sizeof *hauler);
    pthread_mutex_init(&hauler->lock, NULL);
    if ((hauler->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) >= 0 && thread_start(hauler_run, hauler))
        return hauler;
    if (hauler->bell >= 0)
        close(hauler->bell);
    free(hauler);
    return NULL;
}

static void hauler_wake(struct hauler *hauler)
{
    if (__atomic_exchange_n(&hauler->dozing, false, __ATOMIC_SEQ_CST))
        eventfd_write(hauler->bell, 1);
}

static void hauler_lock(struct hauler *hauler)
{
    __atomic_fetch_add(&hauler->wanted, 1, __ATOMIC_RELAXED);
    pthread_mutex_lock(&hauler->lock);
    __atomic_fetch_sub(&hauler->wanted, 1, __ATOMIC_RELAXED);
}

bool lane_attach(struct lane *lane, uint32_t stripe, bool sends, int socket, struct worker *worker)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct hauler *haulers[MOST_STRIPES][2];
    pthread_mutex_lock(&lock);
    if (!haulers[stripe][sends])
        haulers[stripe][sends] = hauler_start();
    struct hauler *hauler = lane->hauler = haulers[stripe][sends];
    pthread_mutex_unlock(&lock);
    if (!hauler)
        return false;
    lane->worker = worker;
    lane->socket = socket;
    lane->sends = sends;
    hauler_lock(hauler);
    LIST_INSERT_HEAD(&hauler->lanes, lane, link);
    pthread_mutex_unlock(&hauler->lock);
    return true;
}

/* A poll() under way would keep the socket open. */
void lane_detach(struct lane *lane)
{
    if (!lane->hauler)
        return;
    hauler_lock(lane->hauler);
    LIST_REMOVE(lane, link);
    pthread_mutex_unlock(&lane->hauler->lock);
    hauler_wake(lane->hauler);
    lane->hauler = NULL;
}

void lane_post(struct lane *lane, char *at, size_t size)
{
    lane->hauls[lane->posted % LANE_HAULS] = (struct haul){at, size};
    __atomic_store_n(&lane->posted, lane->posted + 1, __ATOMIC_SEQ_CST);
    hauler_wake(lane->hauler);
}
