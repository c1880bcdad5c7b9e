/* Stands in for the machine. suite.mk wraps each function that has a FAKE() here. */
#include "tests/fuzz/fakes.h"

#include <errno.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "daemon/base/daemon.h"
#include "daemon/base/thread.h"
#include "daemon/net/transport.h"
#include "daemon/peer/listener.h"
#include "tests/fuzz/world.h"

struct fakes fakes = {.pidfd = -1};

/* Time and chance. */

FAKE(int, clock_gettime, clockid_t clock, struct timespec *time)
{
    if (clock != CLOCK_MONOTONIC && clock != CLOCK_MONOTONIC_COARSE)
        return __real_clock_gettime(clock, time);
    *time = (struct timespec){fakes.now_ns / 1000000000, fakes.now_ns % 1000000000};
    return 0;
}

FAKE(ssize_t, getrandom, void *bytes, size_t size, unsigned flags)
{
    (void)flags;
    memset(bytes, FAKE_RANDOM_BYTE, size);
    return (ssize_t)size;
}

/* Threads. One that never ends holds no lock and nothing on its stack when it yields, so it can start anew.
 */

static struct threads {
    struct thread {
        void *(*run)(void *argument);
        void *argument;
    } list[64];
    size_t count;
} started, lasting;
static jmp_buf yielded;
static bool may_sleep;

FAKE(bool, thread_start, void *(*run)(void *argument), void *argument)
{
    errno = EAGAIN;
    if (started.count == COUNT(started.list))
        return false;
    started.list[started.count++] = (struct thread){run, argument};
    return true;
}

FAKE(int, pthread_setname_np, pthread_t thread, const char *name)
{
    (void)thread, (void)name;
    return 0;
}

FAKE(bool, poll_budget_is_spent, const struct poll_budget *budget, int64_t now, bool woken)
{
    (void)budget, (void)now, (void)woken;
    bool sleeps = may_sleep;
    may_sleep = false;
    return sleeps;
}

FAKE(void, poll_budget_yield, struct poll_budget *budget)
{
    (void)budget;
    longjmp(yielded, 1);
}

FAKE(int, epoll_wait, int poll, struct epoll_event *events, int most, int timeout)
{
    return timeout ? 1 : __real_epoll_wait(poll, events, most, 0);
}

FAKE(int, poll, struct pollfd *fds, nfds_t count, int timeout)
{
    (void)timeout;
    return __real_poll(fds, count, 0);
}

/* Returns whether it ended. */
static bool thread_run(const struct thread *thread, bool sleeps)
{
    may_sleep = sleeps;
    if (setjmp(yielded)) /* NOLINT(cert-err52-cpp) */
        return false;
    thread->run(thread->argument);
    return true;
}

/* The first that lasts is the progress thread, which the others may have left work for. */
void threads_run(void)
{
    for (size_t at = 0; at < lasting.count; at++)
        thread_run(&lasting.list[at], at < 2);
    if (lasting.count > 1)
        thread_run(&lasting.list[0], false);
    for (size_t at = 0; at < started.count; at++) {
        if (!thread_run(&started.list[at], false)) {
            CHECK(lasting.count < COUNT(lasting.list));
            lasting.list[lasting.count++] = started.list[at];
            fakes.fixtures++;
        }
    }
    started.count = 0;
}

bool threads_are_new(void)
{
    return started.count;
}

/* Processes. */

FAKE(int, getsockopt, int socket, int level, int name, void *value, socklen_t *size)
{
    if (level != SOL_SOCKET || name != SO_PEERCRED)
        return __real_getsockopt(socket, level, name, value, size);
    *(struct ucred *)value = fakes.caller;
    return 0;
}

FAKE(long, syscall, long number, ...)
{
    va_list list;
    long words[5]; /* as many as are passed in registers */
    va_start(list, number);
    for (size_t at = 0; at < COUNT(words); at++)
        words[at] = va_arg(list, long);
    va_end(list);
    if (number != SYS_pidfd_open)
        return __real_syscall(number, words[0], words[1], words[2], words[3], words[4], 0L);
    fakes.pidfd = eventfd(0, 0);
    return dup(fakes.pidfd);
}

FAKE(uint64_t, process_started, int pid)
{
    return pid % 2 ? 1 : 0;
}

FAKE(void *, mmap, void *address, size_t size, int protection, int flags, int fd, off_t offset)
{
    void *memory = __real_mmap(address, size, protection, flags, fd, offset);
    fakes.mapped_bytes += memory == MAP_FAILED ? 0 : size;
    return memory;
}

FAKE(int, munmap, void *address, size_t size)
{
    fakes.mapped_bytes -= size;
    return __real_munmap(address, size);
}

/* The network. What the daemon takes for a new socket is none until it connects. */

FAKE(int, socket, int domain, int type, int protocol)
{
    (void)domain, (void)type, (void)protocol;
    return eventfd(0, EFD_NONBLOCK);
}

FAKE(int, connect, int socket, const struct sockaddr *name, socklen_t size)
{
    (void)name, (void)size;
    int pair[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair) == 0 && dup2(pair[0], socket) == socket);
    close(pair[0]);
    return (errno = fakes.dialled(pair[1])) ? -1 : 0;
}

/* A system daemon's doors last as long as the process, so few ports can be had. */
FAKE(int, bind, int socket, const struct sockaddr *name, socklen_t size)
{
    (void)socket, (void)size;
    unsigned port = ntohs(((const struct sockaddr_in *)name)->sin_port);
    errno = port == 1 ? EADDRINUSE : EACCES;
    return port == 0 || port == 2 || port == SYSTEM_PORT ? 0 : -1;
}

FAKE(int, listen, int socket, int backlog)
{
    (void)socket, (void)backlog;
    fakes.fixtures += node.system;
    return 0;
}

FAKE(int, getsockname, int socket, struct sockaddr *name, socklen_t *size)
{
    (void)socket, (void)size;
    in_port_t *port = &((struct sockaddr_in *)name)->sin_port;
    *port = *port ? *port : htons(SYSTEM_PORT);
    return 0;
}

FAKE(int, getifaddrs, struct ifaddrs **all)
{
    static struct sockaddr_in four = {.sin_family = AF_INET};
    static struct sockaddr_in6 six = {.sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    static struct ifaddrs list[] = {
        {.ifa_next = &list[1], .ifa_name = "lo", .ifa_flags = IFF_RUNNING, .ifa_addr = (void *)&four},
        {.ifa_next = &list[2], .ifa_name = "lo", .ifa_flags = IFF_RUNNING, .ifa_addr = (void *)&six},
        {.ifa_name = "down"},
    };
    four.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    *all = list;
    return 0;
}

FAKE(void, freeifaddrs, struct ifaddrs *all)
{
    (void)all;
}

/* In place of verbs, which needs a NIC: TCP, but with memory pinned as for one. */

struct transport __wrap_transport_verbs;

static struct net_region *region_open(struct net_iface *port, const struct region_request *request,
                                      char *fault)
{
    (void)port;
    if (request->address)
        return must_alloc(sizeof(struct net_region));
    snprintf(fault, LIMIT_REASON_BYTES, "this NIC cannot reach a dma-buf");
    return NULL;
}

static void region_close(struct net_region *region)
{
    free(region);
}

__attribute__((constructor)) static void verbs_replace(void)
{
    __wrap_transport_verbs = transport_tcp;
    __wrap_transport_verbs.region_open = region_open;
    __wrap_transport_verbs.region_close = region_close;
}
