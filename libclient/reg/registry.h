/*
 * What a communicator needs of its registry, which keeps one rank's registered buffers and windows, and its
 * mappings of its local peers'.
 *
 *   init      registry_open()
 *   a launch  registry_bind() and planner_plan() for each work, the engine's run(), registry_launched()
 *   the end   registry_close(), member_free(), and registry_free() once the engine has released everything
 */
#pragma once

#include "kernels/work.h"
#include "libclient/rpc/member.h"

struct device;
struct engine;
struct net_reg_context;
struct registry;

/* What it points to must last until registry_close(), and `device` until registry_free(). */
struct registry_setup {
    struct member *member; /* joined */
    struct device *device;
    int job_rank;
    uint32_t ranks;           /* within the node */
    const int *local_to_rank; /* of those; valid until the registry is closed */
    uint64_t *table;          /* REGION_TABLE_BYTES(ranks), zeroed */
    int table_fd;             /* stays the caller's */
    struct status_page *status;
    const char *no_peer_access;          /* NULL, or why local ranks cannot map each other's device memory */
    struct net_reg_context *net_context; /* NULL on one node */
    struct engine *const *engine;        /* set before the first launch */
};

/* Waits for no peer. */
ncclResult_t registry_open(const struct registry_setup *setup, struct registry **registry);

/*
 * Sets `work->regions` to those that hold its input and output, of which a length may be 0, and keeps them
 * until registry_launched(). If `stream` is being captured, only windows and ncclMemAlloc()'s memory count.
 * They are kept for the graph, and the latter is registered if need be. Whatever goes wrong, the buffer is
 * merely staged. An eager transfer with another node also gets its buffer's key, if the daemon reaches that.
 *
 * Only the thread that may use the engine calls it, with the device current on a GPU. It returns at once if
 * nothing is registered and nothing can be captured.
 */
void registry_bind(struct registry *registry, struct work *work, uint64_t in_bytes, uint64_t out_bytes,
                   void *stream);

/* Follows the last registry_bind() of a launch, once the status page counts its works or it has failed. */
void registry_launched(struct registry *registry);

/* Whether an operation that has not completed may have the network read or write its buffer. Takes NULL. */
bool registry_is_lending(const struct registry *registry);

/* Ends all use of the member, the table and the status page, and makes every handle stale. Takes NULL. */
void registry_close(struct registry *registry);

/*
 * Lets go of peers' memory, which no operation of this rank may read any more. It follows registry_close(),
 * on any thread, and waits for nothing. Takes NULL.
 */
void registry_free(struct registry *registry);
