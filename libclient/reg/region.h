/*
 * A region is a registered range of this rank's memory. Handles, graphs and the current launch hold
 * references to it. After the last it is retired, and it is removed once the operations that use it have
 * ended.
 */
#pragma once

#include "ipc/protocol.h"
#include "libclient/memory/range.h"
#include "libclient/reg/interval_tree.h"
#include "libclient/reg/registry.h"

enum region_purpose { REGION_BUFFER, REGION_WINDOW, REGION_GRAPH };

struct region {
    /* These do not change once region_share() has returned. */
    struct interval interval;
    struct interval window_interval; /* the same range, in the registry's index of windows */
    struct memory_range range;
    enum region_purpose purpose;
    struct region_id id;              /* zero if the table had no free row */
    bool listed;                      /* the daemon knows of it; set under the session's lock */
    bool exported;                    /* and has its segments; likewise */
    bool shared;                      /* and there are local peers to map them */
    struct net_registration *net_reg; /* or NULL */
    uint32_t key;                     /* for transfers with other nodes; 0 if staging is faster */

    uint32_t references;
    bool indexed;
    bool used;         /* by an operation, ever */
    uint64_t last_use; /* the status page's `enqueued` after the last launch that used it */
    uint64_t capture;  /* the id, plus one, of the last capture that took a reference */
    struct reg_handle *handle;
    bool graphs_need_handle; /* a graph uses it only because it is a window */
    bool revoked;            /* its peer offsets are cleared for good */
    struct region *next_revoked;

    uint64_t replies; /* a bit for each local rank that has replied */
    bool failed;      /* some peer will never map it */
    char *failure;    /* why; see region_failure() */

    bool in_launch;
    struct region *next; /* in the registry's `in_launch` or `retired` */
};

/* A replay looks in the region's row to see whether the key has been revoked. */
static inline bool region_has_key_for_graphs(const struct region *region)
{
    return region->key && region->id.generation;
}

/* These are called without the registry's lock. */

/* region_new(), and region_share() as far as the settings allow. For a buffer or a graph's operand. */
ncclResult_t region_register(struct registry *registry, const void *address, size_t size,
                             enum region_purpose purpose, struct region **region);

/* Finds the segments under a range that is not empty. The caller has the one reference. */
ncclResult_t region_new(struct registry *registry, const void *address, size_t size,
                        enum region_purpose purpose, struct region **region);

/*
 * Sends the region to the daemon, for peers to map. It awaits no reply, and waits only if the daemon is
 * restarting or far behind. If `why_staged` gives a reason, or sharing fails, the daemon only lists the
 * region.
 */
void region_share(struct registry *registry, struct region *region, const char *why_staged);

/* A peer has mapped the region, cannot, or has left. Its leaving or a new daemon brings another reply. */
void region_on_reply(struct registry *registry, const Ferry__ImportResult *reply);

/* The daemon will share the region with nobody, for instance because of a quota. */
void region_on_refusal(struct registry *registry, const Ferry__ImportResult *refusal);

/* Tells a new daemon of every region. Needs the session's lock. */
bool regions_announce(const struct registry *registry);

/* The rest need the registry's lock. */

const char *region_failure(const struct region *region);

/* A region, or a window's region, in which operations may use all of [begin, end); or NULL. */
struct region *region_find(const struct registry *registry, uint64_t begin, uint64_t end);
struct region *region_find_window(const struct registry *registry, uint64_t begin, uint64_t end);

/* NULL if its row has passed on. */
struct region *region_by_id(const struct registry *registry, struct region_id id);

/* The words of its row that hold each local rank's offset. */
uint64_t *region_peer_offsets(const struct registry *registry, const struct region *region);

/* Keeps later operations from finding it. */
void region_unindex(struct registry *registry, struct region *region);

void region_unref(struct registry *registry, struct region *region);

/* Removes the retired regions that are idle, or all when closing. Returns whether to call again. */
bool regions_remove_retired(struct registry *registry);
