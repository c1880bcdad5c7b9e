/* Where a daemon listens for other daemons, as unique ids and messages hold it. */
#pragma once

#include <assert.h>
#include <stdint.h>

struct address {
    uint8_t family; /* 4 or 6, or 0 for no address */
    uint8_t reserved;
    uint16_t port; /* in network order */
    uint8_t ip[16];
};

static_assert(sizeof(struct address) == 20, "the layout is shared between releases");

enum { ADDRESS_ALTERNATES = 3 };

/* A daemon's addresses on other interfaces, best first. They end at one with no family. */
struct alternates {
    struct address list[ADDRESS_ALTERNATES];
};

/* The daemon of a rank's own job, which may not be the one that serves its communicator. */
struct rank_home {
    uint64_t identity;
    struct address address;
    uint32_t reserved;
};
