/* A rank's keys, and the orders that its service thread serves for those that the daemon cannot reach. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "ipc/bounce.h"
#include "ipc/hash.h"
#include "ipc/log.h"
#include "ipc/settings.h"
#include "libclient/rpc/network_state.h"
#include "libclient/runtime/error.h"

static bool served_copy(void *context, void *to, const void *from, size_t size)
{
    (void)context;
    memcpy(to, from, size);
    return true;
}

static bool served_add(void *context, uint64_t *word, uint64_t value)
{
    (void)context;
    __atomic_fetch_add(word, value, __ATOMIC_RELEASE);
    return true;
}

const struct bounce_ops bounce_ops_cpu = {served_copy, served_add, NULL};

/* Keys. */

static void key_free(struct net_key *key)
{
    segments_release(key->serials, key->message.n_serials);
    free(key);
}

/* A dma-buf is a second export of its segment, so it has a serial of its own, in a range that no other has.
 */
static uint64_t serial_of(enum memory_kind kind, uint64_t serial)
{
    return kind == MEMORY_DMABUF ? hash_word(0, serial) | 3ull << 62 : serial;
}

/* The NIC has refused a dma-buf, so the daemon has added the key as MEMORY_BOUNCED. */
static ncclResult_t refusal_judge(struct member *member, const struct net_key_params *offer, const char *why)
{
    static bool warned;
    if (setting_int(SETTING_FERRY_REQUIRE) & REQUIRE_GDR) {
        network_send(member, NETWORK_CALL(KEY_REMOVE, key_remove, offer->key), -1);
        return error_set(ncclSystemError, "FERRY_REQUIRE asks for gdr, but the NIC cannot reach %p: %s",
                         offer->address, why);
    }
    (warned ? log_warn : log_always)(
        "the NIC cannot reach %p, so its bytes go through host memory: %s. Check that the GPU's driver "
        "allows peer-to-peer dma-bufs.",
        offer->address, why);
    warned = true;
    return ncclSuccess;
}

static ncclResult_t key_ask(struct member *member, struct net_key *key, const struct net_key_params *offer)
{
    struct segment_info segments[LIMIT_REGION_SEGMENTS];
    struct region_offer shared = {.segments = segments,
                                  .segment_count =
                                      key->message.kind == MEMORY_BOUNCED ? 0 : offer->segment_count,
                                  .export_segment = offer->export_segment,
                                  .context = offer->context};
    for (size_t i = 0; i < shared.segment_count; i++)
        segments[i] =
            (struct segment_info){serial_of(offer->kind, offer->segments[i].serial), offer->segments[i].size};
    TRY(segments_hold(&shared, key->serials, &key->message.n_serials));
    struct reply reply = {0};
    while (!reply.arrived) {
        TRY(segments_export(member, &shared, member->network->info.transport == TRANSPORT_LOCAL));
        TRY(network_wait_ready(member, false));
        TRY(network_request(member, NETWORK_CALL(KEY_ADD, key_add, &key->message), -1,
                            "register memory for the network", &reply));
    }
    if (*reply.text)
        TRY(refusal_judge(member, offer, reply.text));
    key->granted = true;
    return ncclSuccess;
}

/* The key is listed first, since orders for it can come before the reply. */
static ncclResult_t key_enlist(struct member *member, const struct net_key_params *offer)
{
    TRY(network_wait_ready(member, false));
    struct network *network = member->network;
    if (table_find(&network->keys, offer->key))
        return error_set(ncclInternalError, "key %u of rank %u is in use", offer->key, member->rank);
    size_t count = offer->kind == MEMORY_BOUNCED ? 0 : offer->segment_count;
    struct net_key *key = calloc(1, sizeof *key + count * sizeof *key->serials);
    if (!key || !table_add(&network->keys, offer->key, key)) {
        free(key);
        return error_from_errno("cannot allocate a registration");
    }
    ferry__key_add__init(&key->message);
    key->message.key = offer->key;
    key->message.kind =
        offer->kind == MEMORY_DMABUF && !network->info.reaches_gpu ? MEMORY_BOUNCED : offer->kind;
    key->message.address = (uintptr_t)offer->address;
    key->message.size = offer->size;
    key->message.start = offer->base;
    key->message.serials = key->serials;
    key->address = offer->address;
    network->has_windows |= KEY_IS_WINDOW(offer->key);
    key->server = offer->kind == MEMORY_HOST ? bounce_ops_cpu : offer->server;
    ncclResult_t result = key_ask(member, key, offer);
    if (result != ncclSuccess)
        key_free(table_remove(&network->keys, offer->key));
    return result;
}

ncclResult_t net_key_add(struct member *member, const struct net_key_params *offer)
{
    TRY(member_check_own(member));
    if (offer->kind != MEMORY_BOUNCED && offer->segment_count > LIMIT_REGION_SEGMENTS)
        return error_set(ncclInvalidArgument,
                         "the range spans %zu segments, and a shared one may span 1 to %d",
                         offer->segment_count, LIMIT_REGION_SEGMENTS);
    if (offer->kind != MEMORY_HOST && (!offer->server.copy || !offer->server.add))
        return error_set(ncclInternalError, "key %u of rank %u has nothing to serve it", offer->key,
                         member->rank);
    pthread_mutex_lock(&session.lock);
    ncclResult_t result = key_enlist(member, offer);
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
        while (network->serving == key && !pthread_equal(network->server, pthread_self()))
            pthread_cond_wait(&session.changed, &session.lock);
    }
    pthread_mutex_unlock(&session.lock);
}

static bool key_announce(const struct member *member, struct net_key *key)
{
    return !key || !key->granted ||
           (segments_announce(key->serials, key->message.n_serials) &&
            network_send(member, NETWORK_CALL(KEY_ADD, key_add, &key->message), -1));
}

bool keys_announce(const struct member *member)
{
    struct net_key *key, *bounce = table_find(&member->network->keys, KEY_BOUNCE);
    bool sent = key_announce(member, bounce);
    TABLE_EACH (&member->network->keys, key)
        sent = sent && (key == bounce || key_announce(member, key));
    return sent;
}

void keys_free(struct network *network)
{
    struct net_key *key;
    TABLE_EACH (&network->keys, key)
        key_free(key);
    table_free(&network->keys);
}

/* Lines. */

static void doorbell_unwatch(const struct network *network)
{
    epoll_ctl(session.doorbells, EPOLL_CTL_DEL, network->doorbell, NULL);
}

/* Ringers use the descriptor without the lock, so its number never changes. */
int doorbell_open(const struct member *member, struct network *network)
{
    int pair[2];
    if (session.doorbells < 0 && (session.doorbells = epoll_create1(EPOLL_CLOEXEC)) >= 0)
        session_wake();
    if (session.doorbells < 0 || socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair) != 0)
        return -1;
    if (network->doorbell < 0) {
        network->doorbell = pair[0];
    } else {
        doorbell_unwatch(network);
        dup3(pair[0], network->doorbell, O_CLOEXEC);
        close(pair[0]);
    }
    if (epoll_ctl(session.doorbells, EPOLL_CTL_ADD, network->doorbell,
                  &(struct epoll_event){EPOLLIN | EPOLLET, {.u64 = member->number}}) == 0)
        return pair[1];
    close(pair[1]);
    return -1;
}

void doorbell_close(struct network *network)
{
    if (network->doorbell < 0)
        return;
    doorbell_unwatch(network);
    close(network->doorbell);
}

/* Releases the lock meanwhile. */
static bool order_run(struct network *network, const struct bounce_cmd *order)
{
    const struct net_key *key = table_find(&network->keys, order->key),
                         *bounce = table_find(&network->keys, KEY_BOUNCE);
    uint64_t size = order->op == BOUNCE_ADD ? 8 : order->amount;
    if (!key || !bounce || order->slot >= BOUNCE_SLOTS || size > BOUNCE_SLOT_BYTES ||
        size > key->message.size || order->offset > key->message.size - size)
        return false;
    struct bounce_ops server = key->server;
    char *own = key->address + order->offset,
         *slot = bounce->address + (size_t)order->slot * BOUNCE_SLOT_BYTES;
    network->serving = order->key;
    network->server = pthread_self();
    pthread_mutex_unlock(&session.lock);
    bool done = order->op == BOUNCE_FETCH ? server.copy(server.context, slot, own, size)
                : order->op == BOUNCE_STORE
                    ? server.copy(server.context, own, slot, size)
                    : (uintptr_t)own % 8 == 0 && server.add(server.context, (uint64_t *)own, order->amount);
    pthread_mutex_lock(&session.lock);
    network->serving = 0;
    pthread_cond_broadcast(&session.changed);
    return done;
}

/* Events are edges, so that a line whose daemon has gone is quiet. One that had an order is armed again. */
static void doorbell_serve(uint64_t number)
{
    const struct member *member = table_find(&session.members, number);
    struct network *network = member ? member->network : NULL;
    struct bounce_cmd order;
    /* NOLINTNEXTLINE(clang-analyzer-unix.BlockInCriticalSection): it does not wait. */
    if (!network || recv(network->doorbell, &order, sizeof order, MSG_DONTWAIT) != sizeof order)
        return;
    order.done = order_run(network, &order);
    send(network->doorbell, &order, sizeof order, MSG_DONTWAIT | MSG_NOSIGNAL);
    epoll_ctl(session.doorbells, EPOLL_CTL_MOD, network->doorbell,
              &(struct epoll_event){EPOLLIN | EPOLLET, {.u64 = number}});
}

void networks_serve(void)
{
    struct epoll_event events[16];
    pthread_mutex_lock(&session.lock);
    int count = epoll_wait(session.doorbells, events, 16, 0);
    for (int i = 0; i < count; i++)
        doorbell_serve(events[i].data.u64);
    pthread_mutex_unlock(&session.lock);
}
