/* Serves what ranks ask of the engine: ports, queues and keys. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "daemon/cache.h"
#include "daemon/gin/engine.h"
#include "daemon/gin/queue.h"
#include "daemon/peers/streams.h"

/* One request and its reply. */
struct call {
    struct member *member;
    struct account *account;
    struct mesh *mesh;
    struct endpoint *endpoint; /* which only this thread opens and closes */
    struct frame_fds *fds;
    Ferry__NetworkReply reply;
    Ferry__NicReport nic;
    char fault[LIMIT_REASON_BYTES];
    struct memory *memory; /* of a key that is being added */
    bool put_off;          /* a copy of the call will reply */
};

/* The functions that serve a call return NULL, or why it is refused. */

static const char *wish_judge(const Ferry__PortWish *wish)
{
    for (size_t i = 0; i < wish->n_settings; i++)
        if (i == LIMIT_PORT_SETTINGS || strlen(wish->settings[i]) >= LIMIT_SETTING_BYTES)
            return "a rank may pass at most 64 settings, of 999 bytes each";
    return NULL;
}

static struct berth *berth_for(struct call *call, enum transport_kind kind, const Ferry__PortWish *wish)
{
    const struct member *member = call->member;
    struct layout layout = peers_layout(member->comm);
    struct port_request request = {.job = (uint64_t)call->account->uid << 32 | (uint32_t)layout.job,
                                   .bus_id = member->bus_id,
                                   .interface = layout.interface,
                                   .timeout_ms = layout.timeout_ms,
                                   .traffic_class = wish->traffic_class,
                                   .settings = wish->settings,
                                   .setting_count = wish->n_settings};
    for (uint32_t rank = 0; rank < peers_rank(member); rank++)
        request.local_rank += call->mesh->node_of[rank] == layout.node;
    return berth_open(kind, &request, call->fault);
}

/* The reply's `remark` says why the best transport cannot be had. */
static const char *probe_serve(struct call *call, const Ferry__PortWish *wish)
{
    if (wish_judge(wish))
        return wish_judge(wish);
    call->reply.has_transports = true;
    for (enum transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        struct berth *berth = transports[kind] ? berth_for(call, kind, wish) : NULL;
        call->reply.transports |= (uint32_t)(berth != NULL) << kind;
        call->reply.has_lack = !berth;
        call->reply.lack = (uint32_t)errno;
        berth_put(berth);
    }
    call->reply.remark = call->fault;
    return NULL;
}

static bool socket_is_line(int fd)
{
    int domain = 0, type = 0;
    getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &(socklen_t){sizeof domain});
    getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type});
    return domain == AF_UNIX && type == SOCK_SEQPACKET &&
           getpeername(fd, &(struct sockaddr){0}, &(socklen_t){sizeof(struct sockaddr)}) == 0;
}

static enum transport_kind transport_choose(const struct mesh *mesh, uint32_t offered)
{
    enum transport_kind kind = mesh->net.nodes > 1 ? TRANSPORT_COUNT - 1 : TRANSPORT_LOCAL;
    while (kind != TRANSPORT_LOCAL && !(transports[kind] && offered >> kind & 1))
        kind--;
    return kind;
}

static const char *open_serve(struct call *call, const Ferry__NetworkOpen *open)
{
    struct mesh *mesh = call->mesh;
    uint32_t rank = peers_rank(call->member);
    enum transport_kind kind = transport_choose(mesh, open->transports);
    if (call->endpoint || mesh->gone[rank])
        return "the rank has opened its network before";
    if (mesh->net.nodes == 1 && mesh->ranks > call->member->comm->size)
        return "the communicator's other nodes were lost with an earlier daemon";
    if (kind == TRANSPORT_LOCAL && mesh->net.nodes > 1)
        return "the ranks have no transport in common";
    if (call->fds->count != 1 || !socket_is_line(call->fds->list[0]))
        return "its line is not a connected SOCK_SEQPACKET socket";
    if (wish_judge(open->wish))
        return wish_judge(open->wish);
    struct berth *berth = berth_for(call, kind, open->wish);
    const char *refusal = berth ? account_charge(call->account, RESOURCE_DESCRIPTORS, 1) : call->fault;
    if (!refusal && (refusal = mesh_start(mesh, kind, berth, call->account->uid)))
        account_refund(call->account, RESOURCE_DESCRIPTORS, 1);
    if (refusal) {
        berth_put(berth);
        return refusal;
    }
    mesh_lock(mesh);
    endpoint_open(mesh, rank, berth, call->member->status, frame_take(call->fds, 0))->resuming =
        open->resuming;
    mesh_unlock(mesh);
    call->nic = nic_describe(&berth->port->nic, kind);
    call->reply.nic = &call->nic;
    return NULL;
}

static const char *queue_admit(struct call *call, const Ferry__QueueOpen *open, struct queue_page *page)
{
    if (queue_find(call->endpoint, open->number))
        return "the queue's number is in use";
    if (queues_count(call->endpoint) >= LIMIT_RANK_BUSY_QUEUES)
        return "a rank may have at most 256 queues, counting closed ones that still have work in flight";
    const char *refusal = account_charge(call->account, RESOURCE_QUEUES, 1);
    if (!refusal)
        queue_new(call->endpoint, open->number, page, open->polled);
    return refusal;
}

static const char *queue_open_serve(struct call *call, const Ferry__QueueOpen *open)
{
    if (open->number >= LIMIT_RANK_QUEUES)
        return "a rank may have at most 128 queues";
    struct queue_page *page =
        call->fds->count == 1 ? sealed_map(call->fds->list[0], QUEUE_BYTES, true) : NULL;
    if (!page)
        return "the daemon cannot map the queue, which must be a memfd of 128 KiB sealed against shrinking";
    const char *refusal = call->fault;
    uint32_t version = __atomic_load_n(&page->version, __ATOMIC_RELAXED);
    mesh_lock(call->mesh);
    if (version == QUEUE_VERSION)
        refusal = queue_admit(call, open, page);
    else
        snprintf(call->fault, sizeof call->fault,
                 "the queue's layout has version %u, and the daemon (Ferry %s) reads %d; upgrade the daemon",
                 version, FERRY_VERSION, QUEUE_VERSION);
    mesh_unlock(call->mesh);
    if (refusal)
        munmap(page, QUEUE_BYTES);
    return refusal;
}

static void queue_close_serve(struct call *call, uint32_t number)
{
    struct queue *queue = queue_find(call->endpoint, number);
    if (queue) {
        queue_close(queue);
        account_refund(call->account, RESOURCE_QUEUES, 1);
    }
}

static const char *key_judge(const struct endpoint *endpoint, const Ferry__KeyAdd *add)
{
    if (!add->key || table_find(&endpoint->keys, add->key))
        return "the key is 0 or in use";
    if (add->kind > MEMORY_SERVED || !add->size || add->n_serials > LIMIT_REGION_SEGMENTS)
        return "the memory is empty, of an unknown kind, or in more than 512 segments";
    if (add->key == KEY_BOUNCE && (add->kind != MEMORY_HOST || add->size < BOUNCE_BYTES || add->address % 8))
        return "the bounce buffers are not at least 4 MiB of aligned host memory";
    if (add->kind != MEMORY_HOST && !table_find(&endpoint->keys, KEY_BOUNCE))
        return "the rank has added no bounce buffers";
    return NULL;
}

void key_refund(struct account *account, const struct memory *memory)
{
    account_refund(account, RESOURCE_REGIONS, 1);
    account_refund(account, RESOURCE_SEGMENT_USES, memory->charged_uses);
}

static const char *key_charge(struct account *account, size_t segments)
{
    const char *refusal = account_charge(account, RESOURCE_REGIONS, 1);
    if (!refusal && (refusal = account_charge(account, RESOURCE_SEGMENT_USES, segments)))
        account_refund(account, RESOURCE_REGIONS, 1);
    return refusal;
}

static const char *key_enter(struct call *call)
{
    struct memory *memory = call->memory;
    if (!memory_finish(memory, call->fault))
        return call->fault;
    const char *refusal = key_charge(call->account, memory->charged_uses);
    if (refusal) {
        memory_put(memory);
        return refusal;
    }
    call->reply.remark = call->fault;
    mesh_lock(call->mesh);
    memory->loan = ++call->mesh->serials;
    must(table_add(&call->endpoint->keys, memory->key, memory));
    mesh_unlock(call->mesh);
    return NULL;
}

static void call_answer(struct client *client, struct call *call, const char *refusal)
{
    call->reply.failure = (char *)refusal;
    if (call->reply.call || refusal)
        client_reply(client, NOTICE(NETWORK, network, &call->reply));
}

static void pinning_run(void *argument)
{
    struct call *call = argument;
    memory_pin(call->memory, call->fault);
}

/* Only a client's own requests end its ranks and keys, and none has been read meanwhile. */
static void pinning_end(struct client *client, void *argument)
{
    struct call *call = argument;
    if (client)
        call_answer(client, call, key_enter(call));
    else
        memory_put(call->memory);
    free(call);
}

/* No peer imports the library's network memory, so its mapping is enough. Each rank has several such keys. */
static void segment_close_file(struct client *client, const Ferry__KeyAdd *add)
{
    struct segment *segment = add->n_serials == 1 ? table_find(&client->segments, add->serials[0]) : NULL;
    if (!segment || segment->size != add->size || segment->references > 1)
        return;
    account_refund(&client->account, RESOURCE_CACHE_DESCRIPTORS, 1);
    aside_close(client->aside, segment->fd);
    segment->fd = -1;
}

/* Only this thread changes the table of keys, so it may read it without the lock. */
static const char *key_add_serve(struct call *call, const Ferry__KeyAdd *add)
{
    struct client *client = call->member->client;
    const char *refusal = key_judge(call->endpoint, add);
    if (refusal)
        return refusal;
    call->memory = memory_new(client, call->endpoint->berth, add, call->fault);
    call->memory->rank = call->endpoint->rank;
    call->memory->charged_uses = (uint32_t)add->n_serials;
    if (add->key < KEY_FIRST_FREE && add->kind == MEMORY_HOST && !*call->fault)
        segment_close_file(client, add);
    if (!memory_lacks_pins(call->memory))
        return key_enter(call);
    struct call *copy = must_alloc(sizeof *copy);
    *copy = *call;
    call->put_off = true;
    client_await(client, pinning_run, pinning_end, copy);
    return NULL;
}

static void key_remove_serve(struct call *call, uint32_t key)
{
    struct memory *memory = key == KEY_BOUNCE ? NULL : table_remove(&call->endpoint->keys, key);
    if (!memory)
        return;
    key_refund(call->account, memory);
    loans_revoke(call->mesh, memory);
    memory_put(memory);
}

static const char *change_serve(struct call *call, const Ferry__NetworkCall *message)
{
    const char *refusal = NULL;
    mesh_lock(call->mesh);
    if (message->body_case == FERRY__NETWORK_CALL__BODY_RESUMED)
        call->endpoint->resuming = false;
    else if (message->body_case == FERRY__NETWORK_CALL__BODY_CLOSE)
        mesh_leave(call->mesh, call->member, message->close ? FAILURE_ABORTED : FAILURE_NONE);
    else if (message->body_case == FERRY__NETWORK_CALL__BODY_QUEUE_CLOSE)
        queue_close_serve(call, message->queue_close);
    else if (message->body_case == FERRY__NETWORK_CALL__BODY_KEY_REMOVE)
        key_remove_serve(call, message->key_remove);
    else if (message->body_case != FERRY__NETWORK_CALL__BODY_FENCE)
        refusal = "the daemon does not know this call";
    else if (blame_is_sound(call->mesh, message->fence))
        fence_raise(call->endpoint, message->fence, message->details);
    else
        refusal = "the error word has a bad cause or rank";
    mesh_unlock(call->mesh);
    return refusal;
}

static const char *call_serve(struct call *call, const Ferry__NetworkCall *message)
{
    if (!call->member || !call->member->comm->formed)
        return "the daemon does not know this rank";
    if (call->fds->lost)
        return accounts_out_of_descriptors();
    call->mesh = mesh_get(call->member->comm);
    call->endpoint = endpoint_find(call->mesh, peers_rank(call->member));
    if (message->body_case == FERRY__NETWORK_CALL__BODY_PROBE)
        return probe_serve(call, message->probe);
    if (message->body_case == FERRY__NETWORK_CALL__BODY_OPEN)
        return open_serve(call, message->open);
    if (!call->endpoint)
        return "the rank's network is not open";
    if (message->body_case == FERRY__NETWORK_CALL__BODY_QUEUE_OPEN)
        return queue_open_serve(call, message->queue_open);
    if (message->body_case == FERRY__NETWORK_CALL__BODY_KEY_ADD)
        return key_add_serve(call, message->key_add);
    return change_serve(call, message);
}

const char *engine_serve(struct client *client, const Ferry__NetworkCall *message, struct frame_fds *fds)
{
    struct call call = {.member = table_find(&client->members, message->member),
                        .account = &client->account,
                        .fds = fds,
                        .reply = FERRY__NETWORK_REPLY__INIT};
    call.reply.member = message->member;
    call.reply.call = message->call;
    const char *refusal = call_serve(&call, message);
    if (!call.put_off)
        call_answer(client, &call, refusal);
    return NULL;
}
