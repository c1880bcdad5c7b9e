/* The bounds on what a client may ask of the daemon. They may grow between releases, and never shrink. */
#pragma once

enum {
    LIMIT_FRAME_BYTES = 65536,
    LIMIT_FRAME_FDS = 8,
    LIMIT_LOCAL_RANKS = 64, /* of one communicator: each has a bit in a status page's `departed` */
    LIMIT_RANKS = 8192,     /* of one communicator: each has two bits in a status page */
    LIMIT_SHARE_BYTES = 16384,
    LIMIT_EXCHANGE_BYTES = 16 << 20, /* all ranks' shares, when they cross nodes */
    LIMIT_NAME_BYTES = 128,          /* of a host, back end, device, communicator or kind of memory */
    LIMIT_REASON_BYTES = 256,        /* why a region is staged or an import failed */
    LIMIT_HANDLE_BYTES = 256,
    LIMIT_REGION_SEGMENTS = 512, /* an importer holds all their descriptors at once */
    LIMIT_RANK_QUEUES = 128,

    /* Of one client. */
    LIMIT_PROCESS_CONNECTIONS = 256,
    LIMIT_CLIENT_RANKS = 4096,
    LIMIT_CLIENT_QUEUES = 4096,
    LIMIT_CLIENT_REGIONS = 1 << 18, /* and network keys */
    LIMIT_CLIENT_SEGMENTS = 1 << 17,
    LIMIT_CLIENT_SEGMENT_USES = 1 << 22, /* the segments of all its regions, added up */
    LIMIT_CLIENT_UNREAD_BYTES = 8 << 20, /* of replies that it has not read */
};
