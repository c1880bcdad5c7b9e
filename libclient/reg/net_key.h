/* Network keys, by which work queue entries name this rank's memory. No call waits for a peer. */
#pragma once

#include "libclient/reg/export.h"
#include "libclient/rpc/network.h"

/*
 * How the service thread reaches memory that the daemon cannot. One side of a copy lies in KEY_BOUNCE. These
 * run with no lock held, must wait for no peer, have taken effect on return, and return false on failure.
 */
struct bounce_ops {
    bool (*copy)(void *context, void *to, const void *from, size_t size);
    bool (*add)(void *context, uint64_t *word, uint64_t value);
    void *context;
};

/* For memory that the CPU can address. */
extern const struct bounce_ops bounce_ops_cpu;

struct net_key_params {
    uint32_t key; /* not 0, and not one that this member has had, unless 2^31 others came in between */
    enum memory_kind kind;
    void *address; /* where offsets count from; aligned to 8 if it holds signals */
    uint64_t size;
    bool ordered; /* of a dma-buf: see struct gpu_direct */

    /*
     * Unless MEMORY_BOUNCED: the segments that follow each other from `base`, as memory_describe() gives
     * them. The export sets `fd` and `offset`, of a memfd sealed against shrinking or of a dma-buf.
     */
    uint64_t base;
    const struct segment_info *segments;
    size_t segment_count;
    segment_exporter *export_segment;
    void *context;

    /*
     * Unless MEMORY_HOST. A dma-buf is bounced too: within the node, for signals, and where the NIC refuses
     * it. The context must last until net_key_remove().
     */
    struct bounce_ops bounce;
};

/* The `export_segment` of a key that is one whole memfd. Its context points to the descriptor. */
ncclResult_t memfd_export(void *context, size_t index, struct segment_export *out);

/*
 * Peers may use the key once this returns. A queue entry with an unknown key fails, except that it waits for
 * a peer's KEY_ARENA to be added.
 *
 * Before any memory other than MEMORY_HOST, add at least BOUNCE_BYTES of MEMORY_HOST, best pinned, as
 * KEY_BOUNCE. That and KEY_ARENA stay until network_close().
 */
ncclResult_t net_key_add(struct member *member, const struct net_key_params *params);

/*
 * Needs no daemon, and waits only for a bounce copy of this key that another thread is making. The daemon
 * keeps its own mapping until nothing in flight uses it.
 */
void net_key_remove(struct member *member, uint32_t key);
