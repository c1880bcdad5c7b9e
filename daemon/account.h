/* What each client and each user has the daemon hold. Every resource is charged here before it is granted. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/queue.h>
#include <sys/types.h>

enum resource {
    RESOURCE_CONNECTIONS,
    RESOURCE_RANKS,
    RESOURCE_QUEUES,
    RESOURCE_REGIONS,
    RESOURCE_SEGMENTS,
    RESOURCE_SEGMENT_USES,
    RESOURCE_UNREAD_BYTES,
    RESOURCE_MAPPINGS,
    RESOURCE_PINNED_BYTES, /* of host memory that is mapped for the network, whatever the transport */
    RESOURCE_NIC_REGIONS,
    RESOURCE_QUEUE_PAIRS, /* progress threads charge for these two, each under the lock that guards its
                             account */
    RESOURCE_EXPORTS,
    RESOURCE_DESCRIPTORS,       /* of connections and exchanges */
    RESOURCE_CACHE_DESCRIPTORS, /* of segments, which leave room for the others */
    RESOURCE_COUNT,
};

/* It lasts as long as the daemon. Both kinds of descriptor count as the first. */
struct user {
    STAILQ_ENTRY(user) link;
    uid_t uid;
    int64_t lines_since; /* of the log, about its clients */
    unsigned lines;
    struct usage {
        _Atomic size_t used;
        _Atomic uint64_t refusals;
        _Atomic int64_t logged;
    } usage[RESOURCE_CACHE_DESCRIPTORS];
};

extern STAILQ_HEAD(user_list, user) users;

/* All zeros is an account of the daemon's own. */
struct account {
    uid_t uid;
    struct user *user;
    size_t used[RESOURCE_COUNT];
};

/* Raises the soft limit on descriptors to the hard one, and reads the limits of users. */
void accounts_start(void);
size_t accounts_descriptor_limit(void);

/* These take a resource that a user has a `usage` of. Root, and any user of a private daemon, gets SIZE_MAX.
 */
size_t user_limit(const struct user *user, enum resource resource);
const char *resource_name(enum resource resource);

struct account account_open(uid_t uid);

/* Rations the lines that a user causes, since the journal drops all of a service's once there are too many.
 */
bool account_may_log(uid_t uid);

/* Refunds all that is still charged. */
void account_close(struct account *account);

/* Returns NULL, or charges nothing and names the limit in a text that lasts until the thread's next call. */
const char *account_charge(struct account *account, enum resource resource, size_t amount);

/* Charges for what the daemon holds already, even past a limit. */
void account_impose(struct account *account, enum resource resource, size_t amount);
void account_refund(struct account *account, enum resource resource, size_t amount);

/* The text for descriptors that the daemon had no room to receive. It lasts as account_charge()'s does. */
const char *accounts_out_of_descriptors(void);
