/* The bounds on what a client or another daemon may ask. They may grow between releases, and never shrink. */
#pragma once

#include <stdint.h>

enum {
    LIMIT_FRAME_BYTES = 65536,
    LIMIT_FRAME_FDS = 8,
    LIMIT_LOCAL_RANKS = 64, /* of one communicator: each has a bit in a status page's `departed` */
    LIMIT_RANKS = 1 << 17,  /* of one communicator: each has three bits in a status page */
    LIMIT_NODES = 1 << 14,
    LIMIT_ALLGATHER_ITEM_BYTES = 16384,
    LIMIT_ALLGATHER_BYTES = 16 << 20,       /* all ranks' items, when they cross nodes */
    LIMIT_ALLGATHER_SMALL_ITEM_BYTES = 512, /* but each may have this much */
    LIMIT_NAME_BYTES = 128,                 /* of a host, back end, device, communicator or kind of memory */
    LIMIT_REASON_BYTES = 256,               /* why a region is staged or an import failed */
    LIMIT_REFUSAL_BYTES = 2048,             /* another daemon's reason why an init will never succeed */
    LIMIT_HANDLE_BYTES = 256,
    LIMIT_REGION_SEGMENTS = 512, /* an importer holds all their descriptors at once */
    LIMIT_RANK_QUEUES = 128,
    LIMIT_RANK_BUSY_QUEUES = 256, /* with those that are closed and still have work in flight */
    LIMIT_STALL_CHAIN = 8,        /* communicators through which a wait is followed */
    LIMIT_NIC_SETTINGS = 64,
    LIMIT_SETTING_BYTES = 1000,

    /* Of one client. */
    LIMIT_PROCESS_CONNECTIONS = 256,
    LIMIT_PROCESS_DAEMONS = 64, /* its own job's, and those of jobs with which it shares a communicator */
    LIMIT_CLIENT_RANKS = 4096,
    LIMIT_CLIENT_QUEUES = 4096,
    LIMIT_CLIENT_REGIONS = 1 << 18, /* and network keys */
    LIMIT_CLIENT_SEGMENTS = 1 << 17,
    LIMIT_CLIENT_SEGMENT_USES = 1 << 22, /* the segments of all its regions, added up */
    LIMIT_CLIENT_UNREAD_BYTES = 8 << 20, /* of replies that it has not read */
    LIMIT_CLIENT_MAPPINGS = 1 << 15,     /* half of the kernel's default vm.max_map_count */

    /* Of one communicator on one node, and of its dealings with one other node. */
    LIMIT_COMM_NICS = LIMIT_LOCAL_RANKS,
    LIMIT_COMM_EXPORTS = 1 << 21, /* segments of keys, lent and borrowed */
    LIMIT_LINK_STREAMS = 19,      /* a wire from each end, and TCP's stream with its stripes */
    LIMIT_LINK_EPOCHS = 1 << 30,
    LIMIT_LINK_READS = 1024, /* unanswered */
    LIMIT_LINK_BOUNCES = 4 * LIMIT_LOCAL_RANKS * LIMIT_RANK_QUEUES,
    LIMIT_LINK_UNREAD_BYTES = 32 << 20,
    LIMIT_LINK_CONNECTIONS = 32 * 32, /* over RDMA: from each of one node's NICs to each of another's */
    LIMIT_CONNECTION_PAIRS = 128,     /* as in NCCL */
    LIMIT_PEER_UNREAD_BYTES = 3 * LIMIT_ALLGATHER_BYTES, /* or three allgathers of small items, if more */
    LIMIT_NODE_INFO_BYTES = 512, /* of a node's description, and for each of its ranks: */
    LIMIT_RANK_INFO_BYTES = 64,

    /* Of one user. */
    LIMIT_IDLE_COMMS = 1024, /* without a rank on this node */

    /* Of the daemon. */
    LIMIT_ADDRESSES = 64,             /* at which it listens */
    LIMIT_PENDING_CONNECTIONS = 2048, /* callers that have yet to prove themselves */
};

/* An eighth of the daemon's address space. */
#define LIMIT_CLIENT_MAPPED_BYTES (1ull << 44)

/* The largest item of an allgather that crosses nodes. */
static inline uint32_t limit_allgather_item_bytes(uint32_t ranks)
{
    uint32_t share = LIMIT_ALLGATHER_BYTES / ranks;
    return share > LIMIT_ALLGATHER_ITEM_BYTES         ? (uint32_t)LIMIT_ALLGATHER_ITEM_BYTES
           : share < LIMIT_ALLGATHER_SMALL_ITEM_BYTES ? (uint32_t)LIMIT_ALLGATHER_SMALL_ITEM_BYTES
                                                      : share;
}
