/* Registers a rank's network keys with the daemon, and copies for those that the daemon cannot reach. */
#include "libclient/reg/net_key.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

#include "ipc/bounce.h"
#include "ipc/hash.h"
#include "ipc/ledger.h"
#include "ipc/log.h"
#include "ipc/settings.h"
#include "libclient/rpc/network_state.h"
#include "libclient/runtime/error.h"

struct net_key {
    Ferry__KeyAdd message;
    char *address;
    struct bounce_ops bounce;
    bool accepted;                  /* by a daemon, so the next is told of it */
    struct segment_info segments[]; /* `message.n_serials` of them, followed by `message.serials` */
};

static bool bounce_copy_cpu(void *context, void *to, const void *from, size_t size)
{
    (void)context;
    memcpy(to, from, size);
    return true;
}

static bool bounce_add_cpu(void *context, uint64_t *word, uint64_t value)
{
    (void)context;
    __atomic_fetch_add(word, value, __ATOMIC_RELEASE);
    return true;
}

const struct bounce_ops bounce_ops_cpu = {bounce_copy_cpu, bounce_add_cpu, NULL};

static void key_free(struct net_key *key)
{
    exports_unref(key->segments, key->message.n_serials);
    free(key);
}

/* The network's handlers. */

static bool key_announce(const struct member *member, struct net_key *key)
{
    return !key || !key->accepted ||
           (exports_announce(member, key->segments, key->message.n_serials) &&
            network_send(member, NETWORK_CALL(KEY_ADD, key_add, &key->message), -1));
}

static bool keys_announce(const struct member *member)
{
    struct net_key *key, *ledger = table_find(&member->network->keys, KEY_LEDGER),
                         *bounce = table_find(&member->network->keys, KEY_BOUNCE);
    bool sent = key_announce(member, ledger) && key_announce(member, bounce);
    TABLE_EACH (&member->network->keys, key)
        sent = sent && (key == ledger || key == bounce || key_announce(member, key));
    return sent;
}

static bool key_bounce(struct network *network, const struct bounce_cmd *request)
{
    const struct net_key *key = table_find(&network->keys, request->key),
                         *bounce = table_find(&network->keys, KEY_BOUNCE);
    uint64_t size = request->op == BOUNCE_ADD ? 8 : request->amount;
    if (!key || !bounce || request->slot >= BOUNCE_SLOTS || size > BOUNCE_SLOT_BYTES ||
        size > key->message.size || request->offset > key->message.size - size || request->mark_offset % 8 ||
        request->mark_offset >= network->ledger_bytes)
        return false;
    struct bounce_ops ops = key->bounce;
    char *own = key->address + request->offset,
         *slot = bounce->address + (size_t)request->slot * BOUNCE_SLOT_BYTES;
    network->bouncing_key = request->key;
    network->bouncing_thread = pthread_self();
    pthread_mutex_unlock(&session.lock);
    bool done = request->op == BOUNCE_FETCH ? ops.copy(ops.context, slot, own, size)
                : request->op == BOUNCE_STORE
                    ? ops.copy(ops.context, own, slot, size)
                    : (uintptr_t)own % 8 == 0 && ops.add(ops.context, (uint64_t *)own, request->amount);
    pthread_mutex_lock(&session.lock);
    /* No daemon reads the mark before this thread has answered, or announced the keys. */
    if (done && request->mark_value)
        __atomic_store_n(network->ledger + request->mark_offset / 8, request->mark_value, __ATOMIC_RELEASE);
    network->bouncing_key = 0;
    pthread_cond_broadcast(&session.changed);
    return done;
}

static void keys_close(struct network *network)
{
    struct net_key *key;
    while (network->bouncing_key)
        pthread_cond_wait(&session.changed, &session.lock);
    TABLE_EACH (&network->keys, key)
        key_free(key);
    table_free(&network->keys);
    munmap(network->ledger, network->ledger_bytes);
}

static const struct network_handlers handlers = {
    .announce = keys_announce, .bounce = key_bounce, .close = keys_close};

/* Adding and removing. */

/* A serial from a range that no allocation's is in. */
static uint64_t serial_derive(uint64_t seed, uint64_t number)
{
    return hash_word(seed, number) | 3ull << 62;
}

ncclResult_t memfd_export(void *context, size_t index, struct segment_export *out)
{
    (void)index;
    out->fd = fcntl(*(const int *)context, F_DUPFD_CLOEXEC, 0);
    return out->fd < 0 ? error_from_errno("cannot share memory with the daemon") : ncclSuccess;
}

/* Returns NULL if memory has run out. */
static struct net_key *key_new(const struct network *network, const struct net_key_params *params)
{
    enum memory_kind kind =
        params->kind == MEMORY_DMABUF && !network->info.reaches_gpu ? MEMORY_BOUNCED : params->kind;
    size_t count = kind == MEMORY_BOUNCED ? 0 : params->segment_count;
    struct net_key *key = calloc(1, sizeof *key + count * (sizeof *key->segments + sizeof(uint64_t)));
    if (!key)
        return NULL;
    ferry__key_add__init(&key->message);
    key->message.key = params->key;
    key->message.kind = kind;
    key->message.has_ordered = key->message.ordered = params->ordered;
    key->message.address = (uintptr_t)params->address;
    key->message.size = params->size;
    key->message.start = params->base;
    key->message.n_serials = count;
    key->message.serials = (uint64_t *)(key->segments + count);
    key->address = params->address;
    key->bounce = kind == MEMORY_HOST ? bounce_ops_cpu : params->bounce;
    for (size_t i = 0; i < count; i++) {
        key->segments[i] = params->segments[i];
        /* A dma-buf is a second export of its segment. */
        if (kind == MEMORY_DMABUF)
            key->segments[i].serial = serial_derive(0, key->segments[i].serial);
        key->message.serials[i] = key->segments[i].serial;
    }
    if (exports_ref(key->segments, count) == ncclSuccess)
        return key;
    free(key);
    return NULL;
}

/* A reply with a text means that the NIC refused a dma-buf, so the daemon will bounce the key. */
static ncclResult_t key_send(struct member *member, struct net_key *key, const struct net_key_params *params)
{
    static bool warned;
    struct reply reply = {0};

    while (!reply.arrived) {
        TRY(exports_send(member, key->segments, key->message.n_serials, params->export_segment,
                         params->context, true));
        TRY(network_wait_ready(member, false));
        TRY(network_request(member, NETWORK_CALL(KEY_ADD, key_add, &key->message), -1,
                            "register memory for the network", &reply));
    }
    if (*reply.text && (setting_int(SETTING_FERRY_REQUIRE) & REQUIRE_GDR)) {
        network_send(member, NETWORK_CALL(KEY_REMOVE, key_remove, params->key), -1);
        return error_set(ncclSystemError, "FERRY_REQUIRE asks for gdr, but the NIC cannot reach %p: %s",
                         params->address, reply.text);
    }
    if (*reply.text) {
        (warned ? log_warn : log_always)(
            "the NIC cannot reach %p, so its bytes go through host memory: %s. Check that the GPU's driver "
            "allows peer-to-peer dma-bufs.",
            params->address, reply.text);
        warned = true;
    }
    key->accepted = true;
    return ncclSuccess;
}

/* The key enters the table first, since bounce requests for it can come before the daemon's reply. */
static ncclResult_t key_add_locked(struct member *member, const struct net_key_params *params)
{
    struct network *network = member->network;
    if (table_find(&network->keys, params->key))
        return error_set(ncclInternalError, "key %u of rank %u is in use", params->key, member->rank);
    struct net_key *key = key_new(network, params);
    if (!key)
        return error_set(ncclSystemError, "cannot allocate a registration: out of memory");
    network->has_windows |= KEY_IS_WINDOW(params->key);
    ncclResult_t result = table_add(&network->keys, params->key, key)
                              ? key_send(member, key, params)
                              : error_from_errno("cannot allocate a registration");
    if (result != ncclSuccess) {
        table_remove(&network->keys, params->key);
        key_free(key);
    }
    return result;
}

/* Adds the ledger, unless that has been done. Other threads wait meanwhile, since it must come first. */
static ncclResult_t ledger_add(struct member *member)
{
    TRY(network_wait_ready(member, false));
    struct network *network = member->network;
    const struct net_key *key;
    while ((key = table_find(&network->keys, KEY_LEDGER)) && !key->accepted)
        pthread_cond_wait(&session.changed, &session.lock);
    if (key)
        return ncclSuccess;
    int fd;
    size_t size = roundup(ledger_bytes(member->ranks), (size_t)getpagesize());
    void *ledger = shared_page_new("ferry-ledger", size, &fd);
    struct net_key_params params = {
        .key = KEY_LEDGER,
        .kind = MEMORY_HOST,
        .address = ledger,
        .size = size,
        .base = (uintptr_t)ledger,
        .segments = &(struct segment_info){serial_derive(session.process, member->number), size},
        .segment_count = 1,
        .export_segment = memfd_export,
        .context = &fd,
    };
    ncclResult_t result = ledger ? key_add_locked(member, &params) : error_from_errno("cannot make a ledger");
    if (fd >= 0)
        close(fd);
    pthread_cond_broadcast(&session.changed);
    if (result == ncclSuccess) {
        network->handlers = &handlers;
        network->ledger = ledger;
        network->ledger_bytes = size;
    } else if (ledger) {
        munmap(ledger, size);
    }
    return result;
}

ncclResult_t net_key_add(struct member *member, const struct net_key_params *params)
{
    TRY(member_check_own(member));
    if (params->kind != MEMORY_HOST && (!params->bounce.copy || !params->bounce.add))
        return error_set(ncclInternalError, "key %u of rank %u has no way to be bounced", params->key,
                         member->rank);
    pthread_mutex_lock(&session.lock);
    ncclResult_t result = ledger_add(member);
    if (result == ncclSuccess)
        result = key_add_locked(member, params);
    pthread_mutex_unlock(&session.lock);
    return result;
}

void net_key_remove(struct member *member, uint32_t key)
{
    if (member->forks != session.forks)
        return;
    pthread_mutex_lock(&session.lock);
    struct network *network = member->network;
    struct net_key *removed = network && key > KEY_BOUNCE ? table_remove(&network->keys, key) : NULL;
    if (removed) {
        if (!network->lost)
            network_send(member, NETWORK_CALL(KEY_REMOVE, key_remove, key), -1);
        key_free(removed);
        while (network->bouncing_key == key && !pthread_equal(network->bouncing_thread, pthread_self()))
            pthread_cond_wait(&session.changed, &session.lock);
    }
    pthread_mutex_unlock(&session.lock);
}
