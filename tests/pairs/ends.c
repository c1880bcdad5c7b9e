/* Stands in for the rest of the daemon. */
#include "tests/pairs/ends.h"

#include <event2/event.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "daemon/base/daemon.h"
#include "tests/support/random.h"
#include "tests/support/sandbox.h"
#include "tests/support/sysfs.h"

enum { MAX_ITEMS = 16 };

struct message {
    STAILQ_ENTRY(message) entry;
    struct link_end *to;
    size_t size;
    uint64_t words[];
};

size_t qp_quota = SIZE_MAX;
sem_t woken;

static sem_t deferred;
static void (*deferred_call)(void *argument), *deferred_argument;
static STAILQ_HEAD(, message) messages = STAILQ_HEAD_INITIALIZER(messages);
static struct mock_nic *nics[MAX_ITEMS];
static struct test_node nodes[MAX_ITEMS];
static struct link_end ends[MAX_ITEMS];
static size_t nic_count, node_count, end_count;
static struct random choices;
static struct event_base *base;

/* The daemon's base. */

void *must_alloc(size_t size)
{
    return calloc(1, size);
}

void must(bool condition)
{
    CHECK(condition);
}

struct event *must_event(int fd, short what, event_callback_fn callback, void *argument)
{
    return event_new(base, fd, what, callback, argument);
}

void control_defer(void (*run)(void *argument), void *argument)
{
    deferred_call = run;
    deferred_argument = argument;
    sem_post(&deferred);
}

void deferred_run(void)
{
    sem_wait(&deferred);
    deferred_call(deferred_argument);
}

const char *account_charge(struct account *account, enum resource resource, size_t amount)
{
    if (account->used[resource] + amount > qp_quota)
        return "over the quota";
    account->used[resource] += amount;
    return NULL;
}

void account_refund(struct account *account, enum resource resource, size_t amount)
{
    account->used[resource] -= amount;
}

void worker_wake(struct worker *worker)
{
    (void)worker;
    sem_post(&woken);
}

void worker_watch(struct worker *worker, struct watch *watch, uint32_t events)
{
    (void)worker;
    watch->events = events;
}

int64_t worker_now(const struct worker *worker)
{
    (void)worker;
    return 0;
}

/* The RMA layer. */

static void on_done(struct net_transfer *transfer)
{
    ((struct test_transfer *)transfer)->done = true;
}

__attribute__((format(printf, 2, 3))) static void on_fail(struct net_link *link, const char *format, ...)
{
    struct link_end *end = (struct link_end *)link;
    va_list arguments;
    va_start(arguments, format);
    if (!*end->failure)
        vsnprintf(end->failure, sizeof end->failure, format, arguments);
    va_end(arguments);
}

static void on_refuse(struct net_link *link, const char *refusal)
{
    on_fail(link, "%s", refusal);
    ((struct link_end *)link)->refused = true;
}

static void on_lose(struct net_link *link, const char *cause)
{
    on_fail(link, "%s", cause);
    ((struct link_end *)link)->lost = true;
}

static void on_send(struct net_link *link, const void *bytes, size_t size)
{
    struct message *message = must_alloc(sizeof *message + size);
    CHECK(size <= TRANSPORT_MESSAGE_BYTES);
    *message = (struct message){.to = ((struct link_end *)link)->peer, .size = size};
    memcpy(message->words, bytes, size);
    STAILQ_INSERT_TAIL(&messages, message, entry);
}

static void *on_access(struct net_link *link, uint64_t export_id, uint64_t offset, uint64_t size, void **hold)
{
    CHECK(!hold);
    const struct test_node *own = ((struct link_end *)link)->node;
    return export_id <= EXPORT_DATA && offset <= MEMORY_BYTES - size
               ? (export_id == EXPORT_DATA ? own->data : own->signals).bytes + offset
               : NULL;
}

static uint64_t *on_mark(struct net_link *link, uint64_t export_id, uint64_t offset)
{
    return on_access(link, export_id, offset, 8, NULL);
}

static struct net_iface *on_rank_iface(struct net_link *link, uint32_t rank)
{
    return rank == link->comm->node ? ((struct link_end *)link)->node->iface : NULL;
}

void nic_add(struct mock_nic *nic, const char *place)
{
    static char gids[MAX_ITEMS][32];
    char link[128], folder[256];
    if (!nic_count) {
        sandbox_open();
        CHECK(!sem_init(&woken, 0, 0) && !sem_init(&deferred, 0, 0) && (base = event_base_new()));
        choices = random_open(0);
    }
    if (!nic->gids[0] && !nic->gids[1]) {
        nic->lid = (uint16_t)(nic_count + 1);
        snprintf(gids[nic_count], sizeof *gids, "fe80::%x", nic->lid);
        nic->gids[0] = gids[nic_count];
    }
    if (place) {
        snprintf(link, sizeof link, "class/infiniband/%s/device", nic->name);
        snprintf(folder, sizeof folder, "devices/pci%s", place);
        sysfs_add_pci(place, 0);
        sysfs_link(link, folder);
    }
    mock_nic_add(nics[nic_count++] = nic, sandbox_dir());
}

static struct test_memory memory_open(struct net_iface *iface, struct region_request request, bool on_gpu)
{
    char reason[LIMIT_REASON_BYTES];
    request.fd = memfd_create("memory", MFD_CLOEXEC);
    request.size = MEMORY_BYTES;
    CHECK(!ftruncate(request.fd, MEMORY_BYTES));
    struct test_memory memory = {
        .bytes = mmap(NULL, MEMORY_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, request.fd, 0),
        .on_gpu = on_gpu};
    request.address = on_gpu ? NULL : memory.bytes;
    CHECKF((memory.region = transport_verbs.region_open(iface, &request, reason)), "%s", reason);
    close(request.fd);
    return memory;
}

struct test_node *node_open(uint32_t index, const char *settings, struct region_request data, bool on_gpu)
{
    struct test_node *own = &nodes[node_count++];
    char reason[LIMIT_REASON_BYTES], *list[MAX_ITEMS], *rest = strdupa(settings);
    struct nic_request request = {.bus_id = "", .traffic_class = -1, .settings = list};
    while ((list[request.setting_count] = strsep(&rest, " ")))
        request.setting_count++;
    CHECKF((own->iface = transport_verbs.iface_open(&request, reason)), "%s", reason);
    own->comm.node = index;
    CHECK(transport_verbs.comm_open(&own->comm, own->iface, reason));
    own->data = memory_open(own->iface, data, on_gpu);
    own->signals = memory_open(own->iface, (struct region_request){0}, false);
    return own;
}

struct test_node *node_open_plain(uint32_t index, const char *settings)
{
    return node_open(index, settings, (struct region_request){0}, false);
}

static struct link_end *link_end_open(struct test_node *own, const struct test_node *other)
{
    static const struct transport_events events = {.done = on_done,
                                                   .fail = on_fail,
                                                   .lose = on_lose,
                                                   .mark = on_mark,
                                                   .refuse = on_refuse,
                                                   .send = on_send,
                                                   .access = on_access,
                                                   .rank_iface = on_rank_iface};
    struct link_end *end = &ends[end_count++];
    *end = (struct link_end){.net = {.events = &events, .comm = &own->comm, .node = other->comm.node},
                             .node = own};
    transport_verbs.link_open(&end->net);
    return end;
}

struct link_end *link_between(struct test_node *own, struct test_node *other)
{
    struct link_end *end = link_end_open(own, other);
    end->peer = own == other ? end : link_end_open(other, own);
    end->peer->peer = end;
    return end;
}

void link_end_close(struct link_end *end)
{
    if (end->net.state)
        transport_verbs.link_close(&end->net);
}

static void message_deliver(void)
{
    struct message *message = STAILQ_FIRST(&messages);
    STAILQ_REMOVE_HEAD(&messages, entry);
    if (message->to->net.state && !*message->to->failure)
        transport_verbs.on_message(&message->to->net, message->words, message->size);
    free(message);
}

void nodes_close(void)
{
    while (end_count)
        link_end_close(&ends[--end_count]);
    while (!STAILQ_EMPTY(&messages))
        message_deliver();
    for (; node_count; nodes[node_count] = (struct test_node){0}) {
        struct test_node *own = &nodes[--node_count];
        CHECK_EQ(own->comm.account.used[RESOURCE_QUEUE_PAIRS], 0);
        CHECK_EQ(((struct verbs_comm *)own->comm.state)->in_flight, 0);
        transport_verbs.comm_close(&own->comm);
        transport_verbs.region_close(own->data.region);
        transport_verbs.region_close(own->signals.region);
        transport_verbs.iface_close(own->iface);
        munmap(own->data.bytes, MEMORY_BYTES);
        munmap(own->signals.bytes, MEMORY_BYTES);
    }
    for (size_t i = 0; i < nic_count; i++)
        CHECK(!nics[i]->qps && !nics[i]->cqs && !nics[i]->mrs);
}

/* Transfers. */

static struct remote_ref ref_of(const struct test_memory *memory, uint64_t offset)
{
    return (struct remote_ref){0, offset, memory->region->base + offset, memory->region->packed_rkey};
}

struct test_transfer write_of(const struct link_end *end, uint32_t offset, uint32_t size)
{
    const struct test_memory *own = &end->node->data;
    return (struct test_transfer){.net = {.kind = TRANSFER_WRITE,
                                          .rank = end->net.node,
                                          .iface = end->node->iface,
                                          .size = size,
                                          .local = own->on_gpu ? NULL : own->bytes + offset,
                                          .region = own->region,
                                          .local_address = own->region->base + offset,
                                          .remote = ref_of(&end->peer->node->data, offset)}};
}

void transfer_signal(const struct link_end *end, struct test_transfer *transfer, enum signal_op op,
                     uint64_t value)
{
    transfer->net.signal_op = op;
    transfer->net.signal = ref_of(&end->peer->node->signals, 0);
    transfer->net.signal_value = value;
}

void fabric_step(void)
{
    bool moved = mock_step(random_next(&choices));
    if (!STAILQ_EMPTY(&messages) && !random_below(&choices, 8))
        message_deliver();
    for (size_t i = 0; i < node_count; i++)
        moved |= random_below(&choices, 2) && transport_verbs.progress(&nodes[i].comm);
    if (!moved)
        sched_yield();
}

const char *transfer_await(struct link_end *end, const struct test_transfer *transfer)
{
    while (!transfer->done && !*end->failure)
        fabric_step();
    return end->failure;
}

void write_check(struct link_end *end, uint32_t size)
{
    struct test_transfer write = write_of(end, 0, size);
    const struct test_node *peer = end->peer->node;
    random_fill(&choices, end->node->data.bytes, size);
    transfer_signal(end, &write, SIGNAL_SET, random_next(&choices));
    transport_verbs.post(&end->net, &write.net);
    CHECKF(!*transfer_await(end, &write), "%s", end->failure);
    while (*(const uint64_t *)peer->signals.bytes != write.net.signal_value)
        fabric_step();
    CHECK(memcmp(peer->data.bytes, end->node->data.bytes, size) == 0);
}
