/* Serves ranks' requests to open NICs and queues, and to add and remove keys. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "daemon/cluster/data_sockets.h"
#include "daemon/regcache/segments.h"
#include "daemon/rma/queue.h"
#include "daemon/rma/rma.h"

/* One request and its reply. */
struct rma_request {
    struct local_rank *local_rank;
    struct account *account;
    struct rma_comm *rma;
    struct rma_endpoint *endpoint; /* which only this thread opens and closes */
    struct frame_fds *fds;
    Ferry__NetworkReply reply;
    Ferry__NicReport nic;
    char reason[LIMIT_REASON_BYTES];
    struct rma_memory *memory; /* of a key that is being added */
    bool deferred;             /* a copy of the call will reply */
};

/* The functions that serve a call return NULL, or why it is refused. */

static const char *options_check(const Ferry__NicOptions *options)
{
    for (size_t i = 0; i < options->n_settings; i++)
        if (i == LIMIT_NIC_SETTINGS || strlen(options->settings[i]) >= LIMIT_SETTING_BYTES)
            return "a rank may pass at most 64 settings, of 999 bytes each";
    return NULL;
}

static struct nic_request nic_request_for(const struct rma_request *call, const Ferry__NicOptions *options,
                                          bool demanded)
{
    const struct local_rank *local_rank = call->local_rank;
    struct comm_layout layout = cluster_layout(local_rank->comm);
    struct nic_request request = {.job = (uint64_t)call->account->uid << 32 | (uint32_t)layout.job,
                                  .bus_id = local_rank->bus_id,
                                  .interface = layout.interface,
                                  .timeout_ms = layout.timeout_ms,
                                  .traffic_class = options->traffic_class,
                                  .demanded = demanded,
                                  .settings = options->settings,
                                  .setting_count = options->n_settings};
    for (uint32_t rank = 0; rank < global_rank(local_rank); rank++)
        request.local_rank += call->rma->node_of[rank] == layout.node;
    return request;
}

/*
 * If no RDMA NIC can be used, the reply says why. A device that is unusable outranks one that is absent, and
 * of two that are unusable, the better transport's does.
 */
static const char *probe_serve(struct rma_request *call, const Ferry__NicOptions *options)
{
    if (options_check(options))
        return options_check(options);
    struct nic_request request = nic_request_for(call, options, options->has_demand);
    bool has_rdma = false;
    call->reply.has_transports = true;
    for (enum transport_kind kind = 0; kind < TRANSPORT_COUNT; kind++) {
        if (options->has_demand && options->demand != kind)
            continue;
        char reason[LIMIT_REASON_BYTES];
        struct nic_ref *nic_ref = nic_ref_open(kind, &request, reason);
        call->reply.transports |= (uint32_t)(nic_ref != NULL) << kind;
        has_rdma |= nic_ref && transport_infos[kind].capabilities & TRANSPORT_CAP_RDMA;
        if (!nic_ref && (!call->reply.lack || errno != ENODEV)) {
            call->reply.lack = (uint32_t)errno;
            memcpy(call->reason, reason, sizeof reason);
        }
        nic_ref_put(nic_ref);
    }
    call->reply.has_lack = !has_rdma;
    call->reply.remark = has_rdma ? NULL : call->reason;
    return NULL;
}

static bool socket_is_doorbell(int fd)
{
    int domain = 0, type = 0;
    getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &(socklen_t){sizeof domain});
    getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type});
    return domain == AF_UNIX && type == SOCK_SEQPACKET &&
           getpeername(fd, &(struct sockaddr){0}, &(socklen_t){sizeof(struct sockaddr)}) == 0;
}

static const char *open_serve(struct rma_request *call, const Ferry__NetworkOpen *open)
{
    struct rma_comm *rma = call->rma;
    uint32_t rank = global_rank(call->local_rank);
    int kind = transport_choose(rma->nodes > 1, open->transports);
    if (call->endpoint || rma->gone[rank])
        return "the rank has opened its network before";
    if (rma->nodes == 1 && rma->ranks > call->local_rank->comm->local_size)
        return "the communicator's other nodes were lost with an earlier daemon";
    if (kind < 0)
        return "the ranks have no transport in common";
    if (call->fds->count != 1 || !socket_is_doorbell(call->fds->list[0]))
        return "its doorbell is not a connected SOCK_SEQPACKET socket";
    if (options_check(open->options))
        return options_check(open->options);
    struct nic_request request = nic_request_for(call, open->options, true);
    struct nic_ref *nic_ref = nic_ref_open(kind, &request, call->reason);
    struct rma_nic *nic;
    const char *refusal = nic_ref ? account_charge(call->account, RESOURCE_DESCRIPTORS, 1) : call->reason;
    if (!refusal && (refusal = rma_comm_start(rma, kind, nic_ref, call->account->uid, &nic)))
        account_refund(call->account, RESOURCE_DESCRIPTORS, 1);
    if (refusal) {
        nic_ref_put(nic_ref);
        return refusal;
    }
    rma_lock(rma);
    call->endpoint =
        endpoint_open(rma, rank, nic_ref, nic, call->local_rank->status, frame_take(call->fds, 0));
    call->endpoint->resuming = open->resuming;
    rma_unlock(rma);
    spares_open(call->endpoint, request);
    backups_open(call->endpoint, request, open);
    call->nic = nic_describe(&nic_ref->iface->nic, kind);
    call->nic.megabits *= 1 + call->endpoint->spare_count;
    call->reply.nic = &call->nic;
    return NULL;
}

static const char *queue_open_serve(struct rma_request *call, const Ferry__QueueOpen *open)
{
    if (open->number >= LIMIT_RANK_QUEUES)
        return "a rank may have at most 128 queues";
    struct queue_page *page =
        call->fds->count == 1 ? sealed_map(call->fds->list[0], QUEUE_BYTES, true) : NULL;
    if (!page)
        return "the daemon cannot map the queue, which must be a memfd of 128 KiB sealed against shrinking";
    const char *refusal = call->reason;
    uint32_t version = __atomic_load_n(&page->version, __ATOMIC_RELAXED);
    rma_lock(call->rma);
    if (version != QUEUE_VERSION)
        snprintf(call->reason, sizeof call->reason,
                 "the queue's layout has version %u, and the daemon (Ferry %s) reads %d; upgrade the daemon",
                 version, FERRY_VERSION, QUEUE_VERSION);
    else if (queue_find(call->endpoint, open->number))
        refusal = "the queue's number is in use";
    else if (queues_count(call->endpoint) >= LIMIT_RANK_BUSY_QUEUES)
        refusal = "a rank may have at most 256 queues, counting closed ones that still have work in flight";
    else if (!(refusal = account_charge(call->account, RESOURCE_QUEUES, 1)))
        queue_new(call->endpoint, open->number, page, open->polled);
    rma_unlock(call->rma);
    if (refusal)
        munmap(page, QUEUE_BYTES);
    return refusal;
}

static void queue_close_serve(struct rma_request *call, uint32_t number)
{
    struct rma_queue *queue = queue_find(call->endpoint, number);
    if (queue) {
        queue_close(queue);
        account_refund(call->account, RESOURCE_QUEUES, 1);
    }
}

static const char *key_check(const struct rma_endpoint *endpoint, const Ferry__KeyAdd *add)
{
    if (!add->key || table_find(&endpoint->keys, add->key))
        return "the key is 0 or in use";
    if (add->kind > MEMORY_BOUNCED || !add->size || add->n_serials > LIMIT_REGION_SEGMENTS)
        return "the memory is empty, of an unknown kind, or in more than 512 segments";
    if (add->key == KEY_BOUNCE && (add->kind != MEMORY_HOST || add->size < BOUNCE_BYTES || add->address % 8))
        return "the bounce buffers are not at least 4 MiB of aligned host memory";
    if (add->key == KEY_LEDGER && (endpoint->keys.count || add->kind != MEMORY_HOST || add->n_serials != 1 ||
                                   add->size < ledger_bytes(endpoint->rma->ranks) || add->address % 8))
        return "the ledger is not the rank's first key, or not one segment of aligned host memory with 1 KiB "
               "for each rank";
    if (add->kind != MEMORY_HOST && !table_find(&endpoint->keys, KEY_BOUNCE))
        return "the rank has added no bounce buffers";
    return NULL;
}

void key_refund(struct account *account, const struct rma_memory *memory)
{
    account_refund(account, RESOURCE_REGIONS, 1);
    account_refund(account, RESOURCE_SEGMENT_USES, memory->charged_uses);
}

static const char *key_enter(struct rma_request *call)
{
    struct rma_memory *memory = call->memory;
    spare_memory_finish(memory, !*call->reason);
    if (!memory_finish(memory, call->reason))
        return call->reason;
    const char *refusal = account_charge(call->account, RESOURCE_REGIONS, 1);
    if (!refusal && (refusal = account_charge(call->account, RESOURCE_SEGMENT_USES, memory->charged_uses)))
        account_refund(call->account, RESOURCE_REGIONS, 1);
    if (refusal) {
        memory_put(memory);
        return refusal;
    }
    call->reply.remark = call->reason;
    rma_lock(call->rma);
    memory->export_id = ++call->rma->serials;
    if ((memory->ledger = table_find(&call->endpoint->keys, KEY_LEDGER)))
        memory->ledger->references++;
    must(table_add(&call->endpoint->keys, memory->key, memory));
    rma_unlock(call->rma);
    return NULL;
}

static void call_reply(struct client *client, struct rma_request *call, const char *refusal)
{
    call->reply.failure = (char *)refusal;
    if (call->reply.call || refusal)
        client_reply(client, NOTIFICATION(NETWORK, network, &call->reply));
}

static void pinning_run(void *argument)
{
    struct rma_request *call = argument;
    memory_pin(call->memory, call->reason);
    spare_memory_pin(call->memory);
}

/* The rank and its endpoint still exist: only the client's requests end them, and those were paused. */
static void pinning_end(struct client *client, void *argument)
{
    struct rma_request *call = argument;
    if (client)
        call_reply(client, call, key_enter(call));
    else
        memory_put(call->memory);
    free(call);
}

/* No peer imports the library's network memory, so its fd can be closed once it is mapped. */
static void segment_close_file(struct client *client, const Ferry__KeyAdd *add)
{
    struct cached_segment *segment =
        add->n_serials == 1 ? table_find(&client->segments, add->serials[0]) : NULL;
    if (!segment || segment->size != add->size || segment->references > 1)
        return;
    account_refund(&client->account, RESOURCE_CACHE_DESCRIPTORS, 1);
    blocking_queue_close_fd(client->blocking_queue, segment->fd);
    segment->fd = -1;
}

/* Only this thread changes the table of keys, so it may read it without the lock. */
static const char *key_add_serve(struct rma_request *call, const Ferry__KeyAdd *add)
{
    struct client *client = call->local_rank->client;
    const char *refusal = key_check(call->endpoint, add);
    if (refusal)
        return refusal;
    call->memory = memory_new(client, call->endpoint->nic_ref, add, call->reason);
    call->memory->rank = call->endpoint->rank;
    call->memory->charged_uses = (uint32_t)add->n_serials;
    spare_memory_new(call->memory, call->endpoint, client, add);
    if (add->key < KEY_FIRST_FREE && add->kind == MEMORY_HOST && !*call->reason)
        segment_close_file(client, add);
    if (!memory_lacks_pins(call->memory) && !spare_memory_lacks_pins(call->memory))
        return key_enter(call);
    struct rma_request *copy = must_alloc(sizeof *copy);
    *copy = *call;
    call->deferred = true;
    client_run_blocking(client, pinning_run, pinning_end, copy);
    return NULL;
}

static void key_remove_serve(struct rma_request *call, uint32_t key)
{
    struct rma_memory *memory =
        key == KEY_BOUNCE || key == KEY_LEDGER ? NULL : table_remove(&call->endpoint->keys, key);
    if (!memory)
        return;
    key_refund(call->account, memory);
    exports_invalidate(call->rma, memory);
    memory_put(memory);
}

static const char *change_serve(struct rma_request *call, const Ferry__NetworkCall *message)
{
    const char *refusal = NULL;
    rma_lock(call->rma);
    if (message->body_case == FERRY__NETWORK_CALL__BODY_RESUMED)
        call->endpoint->resuming = false;
    else if (message->body_case == FERRY__NETWORK_CALL__BODY_CLOSE)
        rma_leave(call->rma, call->local_rank, message->close ? FAILURE_ABORTED : FAILURE_NONE);
    else if (message->body_case == FERRY__NETWORK_CALL__BODY_QUEUE_CLOSE)
        queue_close_serve(call, message->queue_close);
    else if (message->body_case == FERRY__NETWORK_CALL__BODY_KEY_REMOVE)
        key_remove_serve(call, message->key_remove);
    else if (message->body_case != FERRY__NETWORK_CALL__BODY_REVOKE)
        refusal = "the daemon does not know this call";
    else if (error_cause_is_valid(call->rma, message->revoke))
        revoke_buffers(call->endpoint, message->revoke, message->details);
    else
        refusal = "the error word has a bad cause or rank";
    rma_unlock(call->rma);
    return refusal;
}

static const char *call_serve(struct rma_request *call, const Ferry__NetworkCall *message)
{
    if (!call->local_rank || !call->local_rank->comm->formed)
        return "the daemon does not know this rank";
    if (call->fds->lost)
        return accounts_out_of_descriptors();
    call->rma = rma_comm_get(call->local_rank->comm);
    call->endpoint = endpoint_find(call->rma, global_rank(call->local_rank));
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

const char *rma_serve(struct client *client, const Ferry__NetworkCall *message, struct frame_fds *fds)
{
    struct rma_request call = {.local_rank = table_find(&client->local_ranks, message->member_id),
                               .account = &client->account,
                               .fds = fds,
                               .reply = FERRY__NETWORK_REPLY__INIT};
    call.reply.member_id = message->member_id;
    call.reply.call = message->call;
    const char *refusal = call_serve(&call, message);
    if (!call.deferred)
        call_reply(client, &call, refusal);
    return NULL;
}
