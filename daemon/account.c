/* Counts resources against the limits of one client and of the whole daemon. */
#include "daemon/account.h"

#include <stdio.h>
#include <sys/param.h>
#include <sys/resource.h>

#include "ipc/limits.h"

/* For the daemon's own files, and for the frame that it is reading. */
enum { SPARE_DESCRIPTORS = 24 };

static const struct {
    size_t most;
    const char *what;
} limits[RESOURCE_COUNT] = {
    [RESOURCE_RANKS] = {LIMIT_CLIENT_RANKS, "ranks"},
    [RESOURCE_QUEUES] = {LIMIT_CLIENT_QUEUES, "network queues"},
    [RESOURCE_REGIONS] = {LIMIT_CLIENT_REGIONS, "registrations"},
    [RESOURCE_SEGMENTS] = {LIMIT_CLIENT_SEGMENTS, "registered segments"},
    [RESOURCE_SEGMENT_USES] = {LIMIT_CLIENT_SEGMENT_USES, "segments over all its registrations"},
    [RESOURCE_UNREAD_BYTES] = {LIMIT_CLIENT_UNREAD_BYTES, "bytes of unread replies"},
};

static size_t descriptors, descriptor_limit;
static char refusal[LIMIT_REASON_BYTES];

void accounts_start(void)
{
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    if (setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max}) == 0)
        limit.rlim_cur = limit.rlim_max;
    descriptor_limit = limit.rlim_cur;
}

size_t accounts_descriptor_limit(void)
{
    return descriptor_limit;
}

const char *accounts_out_of_descriptors(void)
{
    snprintf(refusal, sizeof refusal,
             "the daemon is out of descriptors (its RLIMIT_NOFILE is %zu; `ulimit -Hn` raises it)",
             descriptor_limit);
    return refusal;
}

const char *account_charge(struct account *account, enum resource resource, size_t amount)
{
    if (resource >= RESOURCE_DESCRIPTORS) {
        size_t kept = resource == RESOURCE_CACHE_DESCRIPTORS ? MIN(descriptor_limit / 8, 2048) : 0;
        if (amount && descriptors + amount + kept + SPARE_DESCRIPTORS > descriptor_limit)
            return accounts_out_of_descriptors();
        descriptors += amount;
    } else if (account->used[resource] + amount > limits[resource].most) {
        snprintf(refusal, sizeof refusal, "a process may have at most %zu %s", limits[resource].most,
                 limits[resource].what);
        return refusal;
    }
    account->used[resource] += amount;
    return NULL;
}

void account_refund(struct account *account, enum resource resource, size_t amount)
{
    account->used[resource] -= amount;
    if (resource >= RESOURCE_DESCRIPTORS)
        descriptors -= amount;
}
