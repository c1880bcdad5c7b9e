/* Runs a sending and a receiving thread for each stripe, shared by all links. */
#include "daemon/net/tcp/stripe.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/base/daemon.h"
#include "daemon/base/thread.h"

enum { BYTES_PER_POLL = 1 << 20, MAX_POLLED = 256 };

struct stripe_thread {
    pthread_mutex_t lock; /* protects the list, and is held while a socket is used */
    unsigned lock_waiters;
    LIST_HEAD(, stripe_stream) streams;
    int wakeup;
    bool sleeping;
};

static bool stream_has_work(const struct stripe_stream *stream)
{
    return !stream->error && __atomic_load_n(&stream->posted, __ATOMIC_SEQ_CST) != stream->finished;
}

static bool stream_progress(struct stripe_stream *stream)
{
    struct stripe_io *io = &stream->ios[stream->finished % STRIPE_RING_SIZE];
    size_t max = MIN(io->left, BYTES_PER_POLL);
    /* NOLINTBEGIN(clang-analyzer-unix.BlockInCriticalSection): it does not wait. */
    ssize_t size = stream->sends ? send(stream->socket, io->at, max, MSG_DONTWAIT | MSG_NOSIGNAL)
                                 : recv(stream->socket, io->at, max, MSG_DONTWAIT);
    /* NOLINTEND(clang-analyzer-unix.BlockInCriticalSection) */
    if (size < 0 && errno == EAGAIN)
        return false;
    if (size <= 0) {
        __atomic_store_n(&stream->error, size ? errno : ECONNRESET, __ATOMIC_SEQ_CST);
    } else {
        io->at += size;
        if ((io->left -= (size_t)size))
            return true;
        __atomic_fetch_sub(io->unfinished, 1, __ATOMIC_SEQ_CST);
        __atomic_store_n(&stream->finished, stream->finished + 1, __ATOMIC_SEQ_CST);
    }
    worker_wake(stream->worker);
    return true;
}

/* Called with the lock held, and releases it. */
static void stripe_thread_sleep(struct stripe_thread *thread)
{
    struct pollfd polled[MAX_POLLED] = {{.fd = thread->wakeup, .events = POLLIN}};
    nfds_t count = 1;
    struct stripe_stream *stream;
    __atomic_store_n(&thread->sleeping, true, __ATOMIC_SEQ_CST);
    LIST_FOREACH (stream, &thread->streams, entry)
        if (stream_has_work(stream) && count < MAX_POLLED)
            polled[count++] =
                (struct pollfd){.fd = stream->socket, .events = stream->sends ? POLLOUT : POLLIN};
    pthread_mutex_unlock(&thread->lock);
    poll(polled, count, count < MAX_POLLED ? -1 : 1);
    __atomic_store_n(&thread->sleeping, false, __ATOMIC_SEQ_CST);
    if (polled[0].revents)
        eventfd_read(thread->wakeup, &(eventfd_t){0});
}

static void *stripe_thread_run(void *argument)
{
    struct stripe_thread *thread = argument;
    struct poll_budget budget = {0};
    pthread_setname_np(pthread_self(), "ferryd-stripe");
    for (;;) {
        bool busy = false;
        struct stripe_stream *stream;
        pthread_mutex_lock(&thread->lock);
        LIST_FOREACH (stream, &thread->streams, entry)
            busy |= stream_has_work(stream) && stream_progress(stream);
        if (busy)
            poll_budget_renew(&budget, monotonic_ns());
        if (!busy && poll_budget_is_spent(&budget, monotonic_ns(), true)) {
            stripe_thread_sleep(thread);
            continue;
        }
        pthread_mutex_unlock(&thread->lock);
        if (!busy)
            poll_budget_yield(&budget);
        while (__atomic_load_n(&thread->lock_waiters, __ATOMIC_RELAXED))
            sched_yield();
    }
    return NULL;
}

static struct stripe_thread *stripe_thread_start(void)
{
    struct stripe_thread *thread = must_alloc(sizeof *thread);
    pthread_mutex_init(&thread->lock, NULL);
    if ((thread->wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) >= 0 &&
        thread_start(stripe_thread_run, thread))
        return thread;
    if (thread->wakeup >= 0)
        close(thread->wakeup);
    free(thread);
    return NULL;
}

static void stripe_thread_wake(struct stripe_thread *thread)
{
    if (__atomic_exchange_n(&thread->sleeping, false, __ATOMIC_SEQ_CST))
        eventfd_write(thread->wakeup, 1);
}

static void stripe_thread_lock(struct stripe_thread *thread)
{
    __atomic_fetch_add(&thread->lock_waiters, 1, __ATOMIC_RELAXED);
    pthread_mutex_lock(&thread->lock);
    __atomic_fetch_sub(&thread->lock_waiters, 1, __ATOMIC_RELAXED);
}

bool stripe_stream_attach(struct stripe_stream *stream, uint32_t stripe, bool sends, int socket,
                          struct worker *worker)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct stripe_thread *threads[MAX_STRIPES][2];
    pthread_mutex_lock(&lock);
    if (!threads[stripe][sends])
        threads[stripe][sends] = stripe_thread_start();
    struct stripe_thread *thread = stream->thread = threads[stripe][sends];
    pthread_mutex_unlock(&lock);
    if (!thread)
        return false;
    stream->worker = worker;
    stream->socket = socket;
    stream->sends = sends;
    stripe_thread_lock(thread);
    LIST_INSERT_HEAD(&thread->streams, stream, entry);
    pthread_mutex_unlock(&thread->lock);
    return true;
}

/* Wakes the thread, because its poll() would keep the socket open. */
void stripe_stream_detach(struct stripe_stream *stream)
{
    if (!stream->thread)
        return;
    stripe_thread_lock(stream->thread);
    LIST_REMOVE(stream, entry);
    pthread_mutex_unlock(&stream->thread->lock);
    stripe_thread_wake(stream->thread);
    stream->thread = NULL;
}

void stripe_stream_post(struct stripe_stream *stream, struct stripe_io io)
{
    stream->ios[stream->posted % STRIPE_RING_SIZE] = io;
    __atomic_store_n(&stream->posted, stream->posted + 1, __ATOMIC_SEQ_CST);
    stripe_thread_wake(stream->thread);
}
