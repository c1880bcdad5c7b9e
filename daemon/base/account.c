/* Counts resources against the limits of one client, of its user, and of the whole daemon. */
#include "daemon/base/account.h"

#include <stdio.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <unistd.h>

#include "daemon/base/daemon.h"
#include "daemon/base/systemd.h"
#include "ipc/monotonic.h"
#include "ipc/settings_table.h"
#include "ipc/table.h"

enum {
    SPARE_DESCRIPTORS = 24, /* for the daemon's own files, and for the frame that it is reading */
    QUIET_MS = 10000,       /* between two log lines about one limit of one user */
    USER_LIMIT_FACTOR = 8,  /* a user's limit, in process limits, where no setting gives one */
    FIXED = SETTING_COUNT,
};

static const struct {
    const char *name, *what;
    size_t process_max; /* 0 for no limit */
    int user_setting;
} kinds[RESOURCE_CACHE_DESCRIPTORS] = {
    [RESOURCE_CONNECTIONS] = {"connections", "connections", 0, SETTING_FERRY_USER_CONNECTIONS},
    [RESOURCE_RANKS] = {"ranks", "ranks", LIMIT_CLIENT_RANKS, SETTING_FERRY_USER_RANKS},
    [RESOURCE_QUEUES] = {"queues", "network queues", LIMIT_CLIENT_QUEUES, SETTING_FERRY_USER_QUEUES},
    [RESOURCE_REGIONS] = {"registrations", "registrations", LIMIT_CLIENT_REGIONS,
                          SETTING_FERRY_USER_REGISTRATIONS},
    [RESOURCE_SEGMENTS] = {"segments", "registered segments", LIMIT_CLIENT_SEGMENTS, FIXED},
    [RESOURCE_SEGMENT_USES] = {"segment_uses", "segments over all its registrations",
                               LIMIT_CLIENT_SEGMENT_USES, FIXED},
    [RESOURCE_UNREAD_BYTES] = {"unread_bytes", "bytes of unread replies", LIMIT_CLIENT_UNREAD_BYTES, FIXED},
    [RESOURCE_MAPPINGS] = {"mappings", "segments mapped for the network", LIMIT_CLIENT_MAPPINGS,
                           SETTING_FERRY_USER_MAPPINGS},
    [RESOURCE_PINNED_BYTES] = {"pinned_bytes", "bytes pinned for the network", LIMIT_CLIENT_MAPPED_BYTES,
                               SETTING_FERRY_USER_PINNED_BYTES},
    [RESOURCE_NIC_REGIONS] = {"nic_regions", "memory regions on NICs", 0, SETTING_FERRY_USER_NIC_REGIONS},
    [RESOURCE_QUEUE_PAIRS] = {"queue_pairs", "RDMA queue pairs", 0, SETTING_FERRY_USER_QUEUE_PAIRS},
    [RESOURCE_EXPORTS] = {"loans", "segments exported and imported for the network", LIMIT_COMM_EXPORTS,
                          FIXED},
    [RESOURCE_DESCRIPTORS] = {"descriptors", "descriptors", 0, SETTING_FERRY_USER_DESCRIPTORS},
};

struct user_list users = STAILQ_HEAD_INITIALIZER(users);

static struct table by_uid;
static size_t user_max[RESOURCE_CACHE_DESCRIPTORS];
static _Atomic size_t descriptors; /* progress threads refund those of fallback paths */
static size_t descriptor_limit;
static _Thread_local char refusal[LIMIT_REASON_BYTES];

static size_t user_max_choose(enum resource resource)
{
    int setting = kinds[resource].user_setting;
    if (setting == FIXED)
        return USER_LIMIT_FACTOR * kinds[resource].process_max;
    if (resource == RESOURCE_DESCRIPTORS && !setting_is_set(setting))
        return descriptor_limit / 2;
    if (resource == RESOURCE_PINNED_BYTES && !setting_is_set(setting))
        return (size_t)sysconf(_SC_PHYS_PAGES) / 2 * (size_t)getpagesize();
    return (size_t)setting_int(setting);
}

void accounts_start(void)
{
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    if (setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max}) == 0)
        limit.rlim_cur = limit.rlim_max;
    descriptor_limit = limit.rlim_cur;
    for (enum resource resource = 0; resource < RESOURCE_CACHE_DESCRIPTORS; resource++)
        user_max[resource] = user_max_choose(resource);
}

size_t accounts_descriptor_limit(void)
{
    return descriptor_limit;
}

const char *accounts_out_of_descriptors(void)
{
    snprintf(refusal, sizeof refusal,
             "the daemon is out of descriptors (its RLIMIT_NOFILE is %zu; %s raises it)", descriptor_limit,
             node.system ? "LimitNOFILE= in its unit" : "`ulimit -Hn`");
    return refusal;
}

struct account account_open(uid_t uid)
{
    struct user *user = table_find(&by_uid, uid);
    if (!user) {
        user = must_alloc(sizeof *user);
        user->uid = uid;
        must(table_add(&by_uid, uid, user));
        STAILQ_INSERT_TAIL(&users, user, link);
    }
    return (struct account){.uid = uid, .user = user};
}

const char *resource_name(enum resource resource)
{
    return kinds[resource].name;
}

size_t user_limit(const struct user *user, enum resource resource)
{
    return node.system && user->uid != 0 ? user_max[resource] : SIZE_MAX;
}

bool account_may_log(uid_t uid)
{
    enum { LINES_A_SECOND = 10 };
    struct user *user = account_open(uid).user;

    if (monotonic_ms() - user->lines_since >= 1000) {
        user->lines_since = monotonic_ms();
        user->lines = 0;
    }
    return ++user->lines <= LINES_A_SECOND;
}

static const char *user_refuse(struct user *user, enum resource resource)
{
    int setting = kinds[resource].user_setting;
    snprintf(refusal, sizeof refusal, "user %u may have at most %zu %s on host %.64s (%s%s)", user->uid,
             user_max[resource], kinds[resource].what, node.host,
             setting == FIXED ? "a fixed limit" : "the daemon's ",
             setting == FIXED ? "" : setting_rows[setting].name);
    struct resource_usage *usage = &user->usage[resource];
    if (!usage->refusals++ || monotonic_ms() - usage->logged >= QUIET_MS) {
        usage->logged = monotonic_ms();
        client_log_warning("quota", user->uid, 0, "%s", refusal);
    }
    return refusal;
}

/* Of `limit` descriptors, how many may be in use after this charge. */
static size_t room_for(enum resource resource, size_t limit)
{
    return resource == RESOURCE_CACHE_DESCRIPTORS ? limit - MIN(limit / 8, 2048) : limit;
}

static enum resource kind_of(enum resource resource)
{
    return MIN(resource, RESOURCE_DESCRIPTORS);
}

const char *account_charge(struct account *account, enum resource resource, size_t amount)
{
    enum resource kind = kind_of(resource);
    struct user *user = account->user;
    size_t max = kinds[kind].process_max;
    if (!amount)
        return NULL;
    if (max && (amount > max || account->used[resource] + amount > max)) {
        snprintf(refusal, sizeof refusal, "a %s may have at most %zu %s",
                 kind == RESOURCE_EXPORTS ? "communicator's node" : "process", max, kinds[kind].what);
        return refusal;
    }
    size_t total;
    if (user && (__builtin_add_overflow(user->usage[kind].used, amount, &total) ||
                 total > room_for(resource, user_limit(user, kind))))
        return user_refuse(user, kind);
    if (kind == RESOURCE_DESCRIPTORS &&
        descriptors + amount + SPARE_DESCRIPTORS > room_for(resource, descriptor_limit))
        return accounts_out_of_descriptors();
    account_force_charge(account, resource, amount);
    return NULL;
}

void account_force_charge(struct account *account, enum resource resource, size_t amount)
{
    account->used[resource] += amount;
    if (account->user)
        account->user->usage[kind_of(resource)].used += amount;
    if (kind_of(resource) == RESOURCE_DESCRIPTORS)
        descriptors += amount;
}

void account_refund(struct account *account, enum resource resource, size_t amount)
{
    account->used[resource] -= amount;
    if (account->user)
        account->user->usage[kind_of(resource)].used -= amount;
    if (kind_of(resource) == RESOURCE_DESCRIPTORS)
        descriptors -= amount;
}

void account_close(struct account *account)
{
    for (enum resource resource = 0; resource < RESOURCE_COUNT; resource++)
        account_refund(account, resource, account->used[resource]);
}
