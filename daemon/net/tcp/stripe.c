/* Runs a sending and a receiving thread for each stripe, shared by all links. */
#include "daemon/net/tcp/stripe.h"

#include <errno.h>
#include <fcntl.h>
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

enum { BYTES_PER_POLL = 1 << 20, PIPE_BYTES = 512 << 10, MAX_POLLED = 256 };

struct stripe_thread {
    pthread_mutex_t lock; /* protects the list, and is held while a socket is used */
    unsigned lock_waiters;
    LIST_HEAD(, stripe_stream) streams;
    int wakeup;
    bool sleeping;
    bool has_pipe; /* for sending in place */
    int pipe[2], null;
};

static bool stream_has_work(const struct stripe_stream *stream)
{
    return !stream->error && __atomic_load_n(&stream->posted, __ATOMIC_SEQ_CST) != stream->finished;
}

/* Without a pipe, the thread copies what it sends. */
static void pipe_open(struct stripe_thread *thread)
{
    if ((thread->null = open("/dev/null", O_WRONLY | O_CLOEXEC)) < 0)
        return;
    if ((thread->has_pipe = pipe2(thread->pipe, O_CLOEXEC) == 0))
        fcntl(thread->pipe[1], F_SETPIPE_SZ, PIPE_BYTES);
    else
        close(thread->null);
}

/*
 * As send(), but the socket takes references to the pages in place of a copy. All streams share the pipe, so
 * what the socket has no room for is dropped from it.
 */
static ssize_t send_in_place(struct stripe_stream *stream, char *at, size_t size)
{
    const struct stripe_thread *thread = stream->thread;
    if (stream->was_full && poll(&(struct pollfd){stream->socket, POLLOUT, 0}, 1, 0) == 0) {
        errno = EAGAIN;
        return -1;
    }
    ssize_t piped = vmsplice(thread->pipe[1], &(struct iovec){at, size}, 1, SPLICE_F_NONBLOCK);
    if (piped <= 0) /* as under some containers' seccomp filters */
        return send(stream->socket, at, size, MSG_DONTWAIT | MSG_NOSIGNAL);
    ssize_t sent = splice(thread->pipe[0], NULL, stream->socket, NULL, (size_t)piped, SPLICE_F_NONBLOCK);
    ssize_t left = piped - MAX(sent, 0);
    int error = errno;
    stream->was_full = left;
    for (ssize_t dropped; left; left -= dropped)
        must((dropped = splice(thread->pipe[0], NULL, thread->null, NULL, (size_t)left, 0)) > 0);
    errno = error;
    return sent;
}

static bool stream_progress(struct stripe_stream *stream)
{
    struct stripe_io *io = &stream->ios[stream->finished % STRIPE_RING_SIZE];
    size_t max = MIN(io->left, BYTES_PER_POLL);
    /* NOLINTBEGIN(clang-analyzer-unix.BlockInCriticalSection): it does not wait. */
    ssize_t size = !stream->sends ? recv(stream->socket, io->at, max, MSG_DONTWAIT)
                   : io->in_place && stream->thread->has_pipe
                       ? send_in_place(stream, io->at, max)
                       : send(stream->socket, io->at, max, MSG_DONTWAIT | MSG_NOSIGNAL);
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
    if (sends && !thread->has_pipe)
        pipe_open(thread);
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

bool stripe_stream_sleeps(const struct stripe_stream *stream)
{
    return __atomic_load_n(&stream->thread->sleeping, __ATOMIC_RELAXED);
}

void stripe_stream_post(struct stripe_stream *stream, struct stripe_io io)
{
    stream->ios[stream->posted % STRIPE_RING_SIZE] = io;
    __atomic_store_n(&stream->posted, stream->posted + 1, __ATOMIC_SEQ_CST);
    stripe_thread_wake(stream->thread);
}
