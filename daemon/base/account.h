/* Resource accounting per client and per user. Every resource is charged here before it is granted. */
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
    RESOURCE_QUEUE_PAIRS, /* progress threads charge this and the next, under the account's lock */
    RESOURCE_EXPORTS,
    RESOURCE_DESCRIPTORS,       /* for connections and allgathers */
    RESOURCE_CACHE_DESCRIPTORS, /* for cached segments; refused earlier, to leave room for the others */
    RESOURCE_COUNT,
};

/* One user's totals; never freed. Cache descriptors are counted under RESOURCE_DESCRIPTORS. */
struct user {
    STAILQ_ENTRY(user) link;
    uid_t uid;
    int64_t lines_since; /* start of the current second of log rate limiting */
    unsigned lines;
    struct resource_usage {
        _Atomic size_t used;
        _Atomic uint64_t refusals;
        _Atomic int64_t logged;
    } usage[RESOURCE_CACHE_DESCRIPTORS];
};

extern STAILQ_HEAD(user_list, user) users;

/* A zeroed account belongs to the daemon itself. */
struct account {
    uid_t uid;
    struct user *user;
    size_t used[RESOURCE_COUNT];
};

/* Raises the soft limit on descriptors to the hard one, and reads the limits of users. */
void accounts_start(void);
size_t accounts_descriptor_limit(void);

/* `resource` must index user.usage. The limit is SIZE_MAX for root, and under a private daemon. */
size_t user_limit(const struct user *user, enum resource resource);
const char *resource_name(enum resource resource);

struct account account_open(uid_t uid);

/* Rate-limits the log per user, since journald drops all of a service's lines once there are too many. */
bool account_may_log(uid_t uid);

/* Refunds all that is still charged. */
void account_close(struct account *account);

/* Returns NULL on success. Otherwise charges nothing and returns a thread-local message naming the limit. */
const char *account_charge(struct account *account, enum resource resource, size_t amount);

/* Charges for something that the daemon already holds, even past a limit. */
void account_force_charge(struct account *account, enum resource resource, size_t amount);
void account_refund(struct account *account, enum resource resource, size_t amount);

/* The message for descriptors that could not be received. It shares account_charge()'s buffer. */
const char *accounts_out_of_descriptors(void);
