/* What the files of this folder share. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "ipc/status_page.h"
#include "libclient/reg/registry.h"

struct registry {
    struct registry_setup setup;
    struct registry *next; /* of the process */
    bool watches_captures;
    bool has_co_rank; /* another rank of the communicator is in this process */

    /* Belongs to the thread that may use the engine: the regions that the launch in the making names. */
    struct region *bound;
    bool lends; /* one of them to the network */

    /* The network may touch a buffer until so many operations have completed. */
    _Atomic uint64_t lent_until;

    /* Guards the rest, and the regions. The service thread takes it, so no driver call is made under it. */
    pthread_mutex_t lock;
    pthread_cond_t answered; /* a peer has answered the offer of a window */

    struct region_row *rows;
    uint32_t row_count, row_capacity, rows_taken;
    uint32_t first_free_row; /* plus one */

    struct interval *findable, *findable_windows;
    _Atomic size_t findable_count; /* read without the lock */
    uint64_t regions_made;
    _Atomic uint32_t keys_made;
    struct region *retired; /* nothing holds them, but operations that name them may be in flight */
    struct graph_regions *captures;
    struct region *revoked; /* graphs have let go of them, but a replay may still be running */

    void *handles; /* trees of tsearch() */
    void *imports;
    bool claiming;          /* a window is being made, and may yet claim an import that has been dropped */
    struct import *dropped; /* meanwhile */
    bool closing;
    struct device_window *records; /* of the windows that it had then */
};

/* Has the service thread look at retired regions and finished graphs. It neither blocks nor locks. */
void registries_tend(void);

/* After a failure, an operation that has ended on one rank may still be running on another. */
static inline bool registry_has_failed(const struct registry *registry)
{
    return __atomic_load_n(&registry->setup.status->error, __ATOMIC_ACQUIRE) != 0;
}
