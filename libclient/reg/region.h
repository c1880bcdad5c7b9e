/*
 * A region is a range of this rank's memory that the daemon knows of. Handles, graphs and the launch in the
 * making *hold* it. When the last lets go it retires, and it is withdrawn from the peers once the operations
 * that name it have ended.
 */
#pragma once

#include "libclient/memory/range.h"
#include "libclient/reg/interval_tree.h"
#include "libclient/reg/state.h"

struct region {
    /* These do not change once region_offer() has returned. */
    struct interval interval;
    struct interval window_interval; /* the same, to be found among the windows */
    struct memory_range range;
    enum region_purpose purpose;
    struct region_id id;              /* zero if there was no row to list it in */
    bool offered;                     /* to the ranks of the node */
    struct net_registration *net_reg; /* once the daemon's network side has it */
    uint32_t key; /* for transfers to name; 0 if staging is faster than the way that the daemon has */

    uint32_t holds;
    bool findable;
    bool named;        /* by a work, ever */
    uint64_t last_use; /* the status page's `enqueued` after the last launch that named it */
    uint64_t capture;  /* the id, plus one, of the last to hold it */
    struct reg_handle *handle;
    bool graphs_need_handle; /* a graph names it only because it is a window */
    bool revoked;            /* its links are cleared for good */
    struct region *next_revoked;

    uint64_t answers; /* a bit for each local rank that has answered the offer */
    bool failed;      /* not all peers have it mapped, or will */
    char *failure;    /* why; see region_failure() */

    bool bound;
    struct region *next; /* among the bound, or the retired */
};

/* These two are called without the lock. */

/* Describes a range that is not empty. The caller holds the result. */
ncclResult_t region_new(struct registry *registry, const void *address, size_t size,
                        enum region_purpose purpose, struct region **region);

/* Offers the region to the peers, or lists it as staged if `staged` or anything else gives a reason to. */
void region_offer(struct registry *registry, struct region *region, const char *staged);

/* The handlers of the same names in struct region_handlers. */
void region_linked(void *context, struct region_id id, int peer, uint64_t value, const char *failure);
void region_refused(void *context, struct region_id id, const char *reason);

/* The rest need the lock. */

const char *region_failure(const struct region *region);

/* A region in which operations may use all of [begin, end), or NULL. */
struct region *region_find(const struct registry *registry, uint64_t begin, uint64_t end);

/* The same among the windows. */
struct region *region_find_window(const struct registry *registry, uint64_t begin, uint64_t end);

/* Its row of the table. */
uint64_t *region_row(const struct registry *registry, const struct region *region);

/* Keeps later operations from finding it. */
void region_hide(struct registry *registry, struct region *region);

void region_release(struct registry *registry, struct region *region);

/* Withdraws the retired regions that can be. Tells whether it is worth calling again. */
bool region_withdraw_retired(struct registry *registry);

/* For closing, once nothing holds any region. */
void region_free_all(struct registry *registry);
