/* What each client has the daemon hold. Every resource is charged here before it is granted. */
#pragma once

#include <stddef.h>
#include <sys/types.h>

enum resource {
    RESOURCE_RANKS,
    RESOURCE_QUEUES,
    RESOURCE_REGIONS,
    RESOURCE_SEGMENTS,
    RESOURCE_SEGMENT_USES,
    RESOURCE_UNREAD_BYTES,
    RESOURCE_DESCRIPTORS,       /* of connections and exchanges */
    RESOURCE_CACHE_DESCRIPTORS, /* of segments, which leave room for the others */
    RESOURCE_COUNT,
};

struct account {
    uid_t uid;
    size_t used[RESOURCE_COUNT];
};

/* Raises the soft limit on descriptors to the hard one. */
void accounts_start(void);
size_t accounts_descriptor_limit(void);

/* Returns NULL, or charges nothing and names the limit in a text that lasts until the next call. */
const char *account_charge(struct account *account, enum resource resource, size_t amount);
void account_refund(struct account *account, enum resource resource, size_t amount);

/* The text for descriptors that the daemon had no room to receive. It lasts as account_charge()'s does. */
const char *accounts_out_of_descriptors(void);
