/*
 * A libibverbs whose NICs are all in the test's process, and work only when it calls mock_step(). They take
 * every liberty with order that PCIe and InfiniBand allow, and lose packets that are addressed wrongly.
 */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

enum { MOCK_GIDS = 4 };

/* A device with one port. The test may change it whenever no thread is connecting it. */
struct mock_nic {
    const char *name;
    bool ethernet, lacks_atomics;
    bool gpu_orders; /* writes to a dma-buf land before later ones to host memory */
    bool congested;  /* writes land only when something pushes them */
    bool down;       /* its cable is cut, which only the peers' retries show */
    uint16_t lid;
    uint32_t speed_ex;
    uint32_t ece_options;        /* 0 if it has no ECE */
    const char *gids[MOCK_GIDS]; /* as IPv6 addresses, or NULL for gaps */
    int (*find_route)(void);     /* optional; gives the errno value of each transition to RTR */

    /* What it has been asked to do. */
    int qps, cqs, mrs, relaxed_mrs;
    uint64_t bytes_written, reads, atomics, fences;
    uint16_t pkey_index; /* of the latest QP */
    uint32_t ece_agreed; /* of the latest QP to become ready */
};

#pragma GCC visibility push(default)

void mock_nic_add(struct mock_nic *nic, const char *sysfs);

/* Does one of the things that the NICs could do next. Returns false if there is none. */
bool mock_step(uint64_t random);

#pragma GCC visibility pop
