/*
 * What the daemon gets in place of the machine, through the linker's --wrap: a clock that moves when told to,
 * threads that run when told to, and a network that is socket pairs. No address is ever used.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

enum { FAKE_RANDOM_BYTE = 0x5a };

extern struct fakes {
    int64_t now_ns;
    struct ucred caller; /* of the next client */
    int pidfd;           /* of the latest client: a copy of an eventfd, which a write ends; or -1 */
    /* Is given the other end of each connection that the daemon makes. Returns 0, or an errno value. */
    int (*dialled)(int socket);

    unsigned fixtures; /* threads and doors, whose descriptors stay open */
    size_t mapped_bytes;
} fakes;

/* Runs each of the daemon's threads until it has nothing to do. */
void threads_run(void);

/* Whether any has yet to run at all. */
bool threads_are_new(void);
