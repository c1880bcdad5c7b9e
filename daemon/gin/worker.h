/* Progress threads. Each serves some communicators, under one lock that the control thread may also take. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

struct worker;

/* A descriptor whose readiness wakes a worker. Its owner sets `ready`, which runs under the worker's lock. */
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

/* Ends a doze. Any thread may call it, without the lock, and it makes no system call otherwise. */
void worker_wake(struct worker *worker);

/* The monotonic clock at the start of this turn, in nanoseconds. */
int64_t worker_now(const struct worker *worker);

/* The rest is for the engine. */

enum pace {
    PACE_ASLEEP,  /* only a watch or a wake can bring work */
    PACE_POLLED,  /* work may appear unannounced */
    PACE_WAITING, /* something is in flight */
    PACE_BUSY,    /* work was done, or is there */
};

struct duty {
    TAILQ_ENTRY(duty) link;
    unsigned user;
    enum pace (*turn)(struct duty *duty);
    /* Announces a doze, or with false its end. Returns how the duty stands after that. */
    enum pace (*doze)(struct duty *duty, bool dozing);
};

/* For the control thread: the least loaded worker, started if need be. NULL, with errno, if there is none. */
struct worker *worker_choose(void);

/* For the control thread. Unlocking has the worker take a turn. */
void worker_lock(struct worker *worker);
void worker_unlock(struct worker *worker);

/* Under the lock. */
void worker_add(struct worker *worker, struct duty *duty);
void worker_remove(struct worker *worker, struct duty *duty);

/* For the control thread, before any control_defer(). Returns false with errno. */
bool chores_start(void);

/* Has the control thread call `run` soon, in the order asked. Any thread may ask. */
void control_defer(void (*run)(void *argument), void *argument);
