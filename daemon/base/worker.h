/* Progress threads. Each serves a NIC, or a few, under one lock that the control thread may also take. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

struct worker;

/* A file descriptor that wakes a worker. Its owner sets `ready`, which runs under the worker's lock. */
struct watch {
    void (*ready)(struct watch *watch, uint32_t events);
    int fd;
    uint32_t events; /* as epoll has them now; 0 if it is not watched */
};

/*
 * Sets the epoll events of a watch, which are level-triggered, under the worker's lock. With 0 it ends the
 * watch, which may then be freed at once, even by another's `ready`.
 */
void worker_watch(struct worker *worker, struct watch *watch, uint32_t events);

/* Wakes the worker, with no system call if it is awake. Any thread may call this without the lock. */
void worker_wake(struct worker *worker);

/* The monotonic clock at the start of this poll, in nanoseconds. */
int64_t worker_now(const struct worker *worker);

/* Pollers: the work that a worker runs in its loop. */

enum poll_result {
    POLLER_IDLE,     /* only a watch or a wake can bring work */
    POLLER_SPINNING, /* work may appear unannounced */
    POLLER_WAITING,  /* something is in flight */
    POLLER_BUSY,     /* work was done, or is there */
};

struct poller {
    TAILQ_ENTRY(poller) entry;
    unsigned user;
    enum poll_result (*poll)(struct poller *poller);
    /* Arms notifications before the worker sleeps, or disarms them. Returns the poller's state after that. */
    enum poll_result (*arm)(struct poller *poller, bool armed);
};

/*
 * For the control thread: a worker for the NIC of that name, started if need be, on the NUMA node of `device`
 * (see cpus_near()). A NIC whose data the CPU `copies` may get several, and then this is the least loaded.
 * NULL, with errno, if there is none.
 */
struct worker *worker_choose(const char *nic, const char *device, bool copies);

/* A set of workers has a bit for each. */
uint64_t worker_bit(const struct worker *worker);

/* For the control thread, which alone may hold several workers' locks. Unlocking makes them poll again. */
void workers_lock(uint64_t set);
void workers_unlock(uint64_t set);

/* Before the daemon exits: stops every worker for good between two polls, so that no signal is cut short. */
void workers_stop(void);

/* Under the lock. */
void worker_add(struct worker *worker, struct poller *poller);
void worker_remove(struct worker *worker, struct poller *poller);

/* For the control thread, before any control_defer(). Returns false with errno. */
bool control_defer_start(void);

/* Has the control thread call `run` soon, in the order asked. Any thread may ask. */
void control_defer(void (*run)(void *argument), void *argument);
