/*
 * One rank's registrations in one communicator: its own regions, and its imports of its local peers' regions.
 *
 *   owner                          daemon                    each other rank of the node
 *   region_register()  region.c    keeps the segments  --->  import_receive()  import.c: maps them
 *   region_on_reply()  region.c    forwards the reply  <---  replies with the mapping's offset
 *   registry_lookup()  lookup.c: operations now use the buffer in place
 *   region_unref()     region.c    releases them       --->  import_drop()     import.c: unmaps them
 *
 * No step waits for a peer. A peer's service thread does its part, whatever its application is doing, and
 * until then operations stage the buffer. Mappings survive a restart of the daemon. A peer that had not
 * mapped a region by then replies with a failure.
 *
 * Locks are taken in this order: the list of registries, a registry's lock, the session's lock.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "ipc/table.h"
#include "kernels/work.h"
#include "libclient/rpc/member.h"

struct device;
struct engine;
struct net_reg_context;

/* What it points to must last until registry_close(), and `device` until registry_free(). */
struct registry_setup {
    struct member *member; /* has joined */
    struct device *device;
    int rank;
    uint32_t local_ranks;
    const int *local_to_rank; /* by local rank */
    uint64_t *table;          /* the region table (ipc/region_table.h), zeroed */
    int table_fd;             /* its memfd, sealed against shrinking */
    struct status_page *status;
    const uint64_t *spoiled;             /* this rank's word in the flag page, or NULL */
    const char *no_peer_access;          /* NULL, or why some local ranks cannot map each other's memory */
    uint64_t without_peer_access;        /* a bit for each that has no peer access with this one */
    struct net_reg_context *net_context; /* NULL on one node */

    /* For graphs, on a GPU only. *engine is set before the first launch. */
    struct engine *const *engine;
    ncclResult_t (*copy_peer_offsets)(struct engine *engine, uint32_t row, const uint64_t *offsets);
    bool (*engine_is_idle)(struct engine *engine);
};

/* Whether some local peer can map this rank's buffers. */
static inline bool registry_setup_has_readers(const struct registry_setup *setup)
{
    return (uint32_t)__builtin_popcountll(setup->without_peer_access) + 1 < setup->local_ranks;
}

struct registry {
    struct registry_setup setup;
    struct registry *next;
    bool registers_in_graphs;   /* a captured buffer can gain from being registered */
    bool has_same_process_rank; /* another rank of the communicator is in this process */

    /* Only for the thread that is launching. */
    struct region *in_launch; /* the regions that the launch uses */
    /* The network may touch a buffer until this many operations have completed. UINT64_MAX during a launch
     * that uses a network key. */
    _Atomic uint64_t net_until;
    _Atomic bool graphs_have_keys; /* or at any time, once a captured call has had a key */

    /* Only for the service thread: the segments of the import request that is arriving. */
    struct shared_segment *received;
    size_t received_count;
    bool received_lost_fds;

    /* Guards the rest, and the regions. The service thread takes it, so no driver call is made under it. */
    pthread_mutex_t lock;
    pthread_cond_t replied; /* a peer or the daemon has replied about a region */
    bool closing;

    /* The regions, by row. Changes also take the session's lock, so either lock is enough to read. */
    struct region_row *rows;
    uint32_t row_count, row_capacity, rows_taken;
    uint32_t first_free_row; /* plus one */

    struct interval *index, *window_index; /* the regions that operations may use, by address */
    _Atomic size_t index_count;            /* read without the lock */
    uint64_t regions_indexed;
    _Atomic uint32_t keys_made;
    struct region *retired; /* have no references, but operations that use them may be in flight */
    struct graph_regions *graphs;
    struct region *revoked;               /* taken from graphs, but a replay may still be running */
    struct table handles;                 /* by value */
    struct device_window *closed_windows; /* kernels may read them until registry_free() */

    struct table imports;   /* by owner and region id */
    struct import *dropped; /* imports whose unmapping is put off */
    bool drops_paused;
};

/* Peers' earlier regions are imported from now on. Waits for no peer. */
ncclResult_t registry_open(const struct registry_setup *setup, struct registry **registry);

/* Ends all use of the member, the table and the status page, and invalidates every handle. Takes NULL. */
void registry_close(struct registry *registry);

/* Unmaps peers' memory, once no operation of this rank can read it. Never waits, and takes NULL. */
void registry_free(struct registry *registry);

/* Has the service thread free retired regions and those of destroyed graphs. Takes no registry's lock. */
void registries_wake_sweep(void);

/* Changes when a new daemon is reached, which lacks the segments of the regions shared before. */
uint64_t registry_daemon_epoch(const struct registry *registry);

/* After a failure, an operation that has ended on one rank may still be running on another. */
static inline bool registry_has_failed(const struct registry *registry)
{
    return __atomic_load_n(&registry->setup.status->error, __ATOMIC_ACQUIRE) != 0;
}

/*
 * Sets `work->regions` to the regions that hold its input and output, and keeps them until
 * registry_launched(). A length may be 0. A transfer with another node also gets its buffer's network
 * key, if it has one. Whatever goes wrong, the buffer is merely staged.
 *
 * If `stream` is being captured, only windows and ncclMemAlloc()'s memory count. They are kept for the graph,
 * and the latter is registered if need be.
 *
 * Only the thread that is launching calls it, with the device current on a GPU.
 */
void registry_lookup(struct registry *registry, struct work *work, uint64_t in_bytes, uint64_t out_bytes,
                     void *stream);

/* Follows that, for a planned collective. Keeps those of `work->direct` that have a network key, and sets
 * their addresses. */
void registry_lookup_network(struct registry *registry, struct work *work, uint64_t in_bytes,
                             uint64_t out_bytes, void *stream);

/* Whether the network can use all of [begin, end) in place. Any thread may ask. */
bool registry_has_net_key(struct registry *registry, uint64_t begin, uint64_t end);

/* Follows the last registry_lookup() of a launch, once the status page counts its works or it has failed. */
void registry_launched(struct registry *registry);

/* Whether the network may read or write the buffer of an operation that has not completed. Takes NULL. */
bool registry_net_is_using_buffers(const struct registry *registry);
