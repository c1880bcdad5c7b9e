/*
 * A forked child has none of its parent's other threads, so a global lock that one of them held would stay
 * locked, and what it guards may be half changed. Locks are not taken before a fork: some are held while
 * waiting for the daemon or the GPU driver, and fork() must not wait for those.
 */
#pragma once

#include <stddef.h>

struct fork_reset {
    void *address;
    void *inherited; /* keeps the old value, so that a leak checker still reaches what that points to */
    size_t size;
};

/* Zeroes a static variable in a forked child. A zeroed mutex is unlocked. */
#define FORK_RESET(variable)                                                                                 \
    static __typeof__(variable) variable##_inherited;                                                        \
    __attribute__((used, section("ferry_fork_resets"),                                                       \
                   aligned(sizeof(void *)))) static struct fork_reset variable##_fork_reset = {              \
        (void *)&(variable), (void *)&variable##_inherited, sizeof(__typeof__(variable))}

/* Activates FORK_RESET, since the library runs nothing at load time. Call it before the first lock. */
void fork_resets_install(void);
