/* Exchanges between ranks, and the thread that turns any rank's failure into every rank's exit. */
#include "tests/bench/team.h"

#include "tests/bench/options.h"
#include "tests/support/clock.h"
#include "tests/support/device.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { WATCH_MS = 100, HANDLER_SECONDS = 4 };

struct team team;

static struct pollfd peers[MAX_RANKS]; /* by rank; -1 where there is no link */
static atomic_bool failed, finishing;
static atomic_int stop_signal;
static _Atomic double last_progress;
static void (*_Atomic failure_handler)(void);
static pthread_mutex_t step_lock = PTHREAD_MUTEX_INITIALIZER;
static char step[256] = "starting";

void team_step(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    pthread_mutex_lock(&step_lock);
    vsnprintf(step, sizeof(step), format, arguments);
    pthread_mutex_unlock(&step_lock);
    va_end(arguments);
}

void team_on_failure(void (*handler)(void))
{
    failure_handler = handler;
}

__attribute__((noreturn)) static void halt(void)
{
    for (;;)
        pause();
}

void team_halt_if_failed(void)
{
    if (atomic_load_explicit(&failed, memory_order_relaxed))
        halt();
}

static void alarm_exit(__attribute__((unused)) int number)
{
    _exit(1);
}

/* The links close first, so that all ranks run their handlers at the same time. */
__attribute__((noreturn)) static void leave(const char *message)
{
    if (atomic_exchange(&failed, true))
        halt();
    pthread_mutex_lock(&step_lock);
    if (message)
        fprintf(stderr, "ferry-bench: rank %d, %s: %s\n", team.rank, step, message);
    pthread_mutex_unlock(&step_lock);
    signal(SIGALRM, alarm_exit);
    alarm(HANDLER_SECONDS);
    for (int rank = 0; rank < team.size; rank++)
        if (peers[rank].events)
            shutdown(peers[rank].fd, SHUT_RDWR);
    if (failure_handler)
        failure_handler();
    _exit(1);
}

void team_fail(const char *format, ...)
{
    char message[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof(message), format, arguments);
    va_end(arguments);
    leave(message);
}

void device_require(bool succeeded)
{
    if (!succeeded)
        team_fail("%s", device_error());
}

/* Only rank 0 can tell which rank went first. */
__attribute__((noreturn)) static void peer_lost(int rank)
{
    if (team.rank)
        leave(NULL);
    team_fail("rank %d has ended", rank);
}

static void signal_note(int number)
{
    stop_signal = number;
}

static void *watch(__attribute__((unused)) void *argument)
{
    for (;;) {
        int ready = poll(peers, finishing ? 0 : (nfds_t)team.size, WATCH_MS);
        if (stop_signal)
            team_fail("stopped by SIG%s", sigabbrev_np(stop_signal));
        for (int rank = 0; ready > 0 && !finishing && rank < team.size; rank++)
            if (peers[rank].revents)
                peer_lost(rank);
        if (clock_now() - last_progress > options.timeout_s)
            team_fail("no progress for %d s (-T)", options.timeout_s);
    }
    return NULL;
}

void team_start(const int *links)
{
    for (int rank = 0; rank < team.size; rank++) {
        bool linked = (rank == 0) != (team.rank == 0);
        peers[rank] = linked ? (struct pollfd){links[rank], POLLRDHUP, 0} : (struct pollfd){.fd = -1};
    }
    last_progress = clock_now();
    signal(SIGINT, signal_note);
    signal(SIGTERM, signal_note);
    signal(SIGPIPE, signal_note);
    pthread_t thread;
    int code = pthread_create(&thread, NULL, watch, NULL);
    if (code)
        team_fail("cannot start a thread: %s", strerror(code));
    pthread_detach(thread);
}

void team_finish(void)
{
    finishing = true;
    team_barrier();
}

bool link_send(int link, const void *data, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = send(link, (const char *)data + done, size - done, MSG_NOSIGNAL);
        if (count < 0 && errno != EINTR)
            return false;
        done += count > 0 ? (size_t)count : 0;
    }
    return true;
}

bool link_receive(int link, void *data, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = recv(link, (char *)data + done, size - done, 0);
        if (count == 0 || (count < 0 && errno != EINTR))
            return false;
        done += count > 0 ? (size_t)count : 0;
    }
    return true;
}

void team_broadcast(void *data, size_t size)
{
    if (team.rank && !link_receive(peers[0].fd, data, size))
        peer_lost(0);
    for (int rank = 1; !team.rank && rank < team.size; rank++)
        if (!link_send(peers[rank].fd, data, size))
            peer_lost(rank);
    last_progress = clock_now();
}

void team_gather(const void *mine, size_t size, void *all)
{
    memcpy(all, mine, size);
    if (team.rank && !link_send(peers[0].fd, mine, size))
        peer_lost(0);
    for (int rank = 1; !team.rank && rank < team.size; rank++)
        if (!link_receive(peers[rank].fd, (char *)all + (size_t)rank * size, size))
            peer_lost(rank);
    team_broadcast(all, (size_t)team.size * size);
}

double team_sum(double mine)
{
    double all[MAX_RANKS], sum = 0;
    team_gather(&mine, sizeof(mine), all);
    for (int rank = 0; rank < team.size; rank++)
        sum += all[rank];
    return sum;
}

void team_barrier(void)
{
    team_sum(0);
}

double team_combine(double mine)
{
    if (options.average == AVERAGE_MEAN)
        return team_sum(mine) / team.size;
    double all[MAX_RANKS];
    team_gather(&mine, sizeof(mine), all);
    double result = all[0];
    for (int rank = 1; options.average != AVERAGE_RANK_0 && rank < team.size; rank++)
        result = options.average == AVERAGE_FASTEST ? fmin(result, all[rank]) : fmax(result, all[rank]);
    return result;
}

static int double_compare(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

double median(double *values, int count)
{
    qsort(values, (size_t)count, sizeof(*values), double_compare);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}
