/*
 * A member's side of the daemon's registration cache: offering its regions to local peers, and mapping
 * theirs.
 *
 *   owner                    daemon                      each other rank of the node
 *   regions_add()     --->   keeps the segments   --->   import()
 *   linked()          <---   notes the answer     <---   its value, or why it failed
 *   regions_remove()  --->   releases them        --->   drop()
 *
 * No step waits for a peer. This layer counts which segments the daemon holds, so that each is exported once
 * however many regions and communicators name it, and announces everything again to a restarted daemon.
 * Mappings survive a restart; a peer that had not mapped a region by then reports a failure for it.
 */
#pragma once

#include "ipc/region_table.h"
#include "libclient/rpc/member.h"

/* One physical allocation. */
struct segment_info {
    uint64_t serial; /* chosen by the owner's process, which never uses it for other memory */
    uint64_t size;
};

/* How a peer gets at a segment: a descriptor, bytes that mean nothing to this layer, or both. */
struct segment_export {
    int fd;          /* or -1 */
    uint64_t offset; /* of the segment in a memfd or a dma-buf, for the daemon's network side */
    uint64_t
        slot_size; /* 0, or that of its separate allocations, of which the daemon maps only those in use */
    size_t handle_size;
    _Alignas(8) unsigned char handle[LIMIT_HANDLE_BYTES];
};

enum region_purpose { REGION_BUFFER, REGION_WINDOW, REGION_GRAPH };

struct region_offer {
    struct region_id id; /* a row of the table that no other region of this member has now */
    enum region_purpose purpose;
    uint64_t address, size;
    const char *kind;   /* of memory, a word for ferryctl */
    const char *staged; /* NULL, or why it cannot be shared: then it is only listed, and the rest is unused */

    uint64_t base; /* the owner's address of the first segment; the others follow without gaps */
    const struct segment_info *segments;
    size_t segment_count; /* 1 to LIMIT_REGION_SEGMENTS */

    /*
     * Called inside regions_add(), with no lock held, for each segment that the daemon lacks. `out` arrives
     * with no descriptor and no handle. This layer closes the descriptor.
     */
    ncclResult_t (*export_segment)(void *context, size_t index, struct segment_export *out);
    void *context;
};

struct shared_segment {
    struct segment_info segment;
    struct segment_export exported;
};

/* A peer's region. All of it, descriptors included, lasts only until import() returns. */
struct region_import {
    int owner; /* its local rank */
    uint64_t
        process; /* the owner's, as in member_peer: with a serial, it names a segment on the whole node */
    bool same_process; /* the owner is a rank of this process */
    struct region_id id;
    enum region_purpose purpose;
    uint64_t address, size, base;
    const char *kind;
    const struct shared_segment *segments; /* always with their exports, so that they can be mapped anew */
    size_t segment_count;
};

struct import_answer {
    uint64_t value;                   /* for the owner's linked() */
    void *mapping;                    /* for this rank's drop() */
    char failure[LIMIT_REASON_BYTES]; /* left empty on success */
};

/*
 * These run on the service thread, one at a time, with no lock held. They may call regions_remove() and
 * service_wake(). They must wait for no peer, and for no lock that is held around regions_add(),
 * regions_close() or a member_*() call.
 */
struct region_handlers {
    /* Maps a peer's region, and fills in `answer`, which arrives zeroed. */
    void (*import)(void *context, const struct region_import *region, struct import_answer *answer);

    /*
     * Undoes a successful import(), exactly once: the owner removed the region or is gone, or this member is
     * closing. In the last two cases an operation of this rank may still be using the mapping.
     */
    void (*drop)(void *context, int owner, struct region_id id, void *mapping);

    /*
     * Rank `peer` has mapped this member's region and answered `value`; or, if `failure` is not NULL, has
     * not, or is gone. Every other rank is reported for every shared region once it has opened its regions or
     * left; and again when it leaves later, or the daemon restarts. A call can race with regions_remove(), so
     * check the generation.
     */
    void (*linked)(void *context, struct region_id id, int peer, uint64_t value, const char *failure);

    /* The daemon will offer the region to nobody, for instance over a quota. It must still be removed. */
    void (*refused)(void *context, struct region_id id, const char *reason);
};

/*
 * Starts a joined member's part, once. Regions that peers added earlier are imported now. `table_fd` stays
 * the caller's: it is a memfd of REGION_TABLE_BYTES() sealed with F_SEAL_SHRINK, in which the daemon reads
 * the use counters. `handlers` must last until regions_close().
 */
ncclResult_t regions_open(struct member *member, int table_fd, const struct region_handlers *handlers,
                          void *context);

/*
 * Offers a region and awaits no reply; it waits only if the daemon is restarting or far behind. After a
 * failure, such as export_segment()'s, nothing has been added: offer the region again with `staged` set,
 * which needs no daemon.
 */
ncclResult_t regions_add(struct member *member, const struct region_offer *offer);

/* Changes when a new daemon has been reached, which lacks the segments of the offers made before. */
uint64_t regions_epoch(void);

/* Withdraws a region that no operation names any more. Never waits, needs no daemon, and ignores a stale id.
 */
void regions_remove(struct member *member, struct region_id id);

/*
 * Waits for a handler of this member that is running, and calls drop() on this thread for each import that is
 * left. No handler runs afterwards. Peers keep this member's regions until member_free(), which also closes.
 */
void regions_close(struct member *member);
