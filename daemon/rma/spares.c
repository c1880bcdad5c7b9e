/*
 * Deals a node's idle NICs to its ranks, and pins their memory there. stripe.c sends over them.
 *
 * A rank gets only NICs that are as near to its GPU and as fast as its own. A farther one would add nothing,
 * since the GPU's PCIe link is the limit, and it may belong to another network. Only its backup may be that.
 */
#include <sys/resource.h>
#include <unistd.h>

#include "daemon/rma/queue.h"
#include "ipc/log.h"

enum { MAX_EQUALS = 64 };

/* Fills in rma->rank_nics, in order of rank. Returns the endpoint's place there. */
static uint32_t rank_nics_find(const struct rma_endpoint *endpoint, struct nic_request request)
{
    struct rma_comm *rma = endpoint->rma;
    uint32_t own = request.local_rank;
    const struct local_rank *local_rank;
    COMM_EACH_LOCAL_RANK (rma->comm, local_rank) {
        request.bus_id = local_rank->bus_id;
        request.local_rank = 0;
        for (uint32_t i = 0; i < rma->comm->local_size; i++)
            request.local_rank += rma->comm->slots[i].rank < global_rank(local_rank);
        if (rma->rank_nics[request.local_rank] || global_rank(local_rank) == endpoint->rank)
            continue;
        struct nic_ref *nic_ref = nic_ref_open(rma->kind, &request, (char[LIMIT_REASON_BYTES]){0});
        rma->rank_nics[request.local_rank] = nic_ref ? nic_ref->traffic : NULL;
        nic_ref_put(nic_ref);
    }
    rma->rank_nics[own] = endpoint->nic_ref->traffic;
    return own;
}

static uint32_t equal_find(struct nic_ref *const *equals, uint32_t count, const struct nic_traffic *traffic)
{
    uint32_t shift = 0;
    while (shift < count && equals[shift]->traffic != traffic)
        shift++;
    return shift;
}

/* Opens the NICs that suit the rank as well as its own, by their shift. Returns how many, with its own. */
static uint32_t equals_open(const struct rma_endpoint *endpoint, struct nic_request request,
                            struct nic_ref **equals)
{
    equals[0] = endpoint->nic_ref;
    for (request.shift = 1; request.shift < MAX_EQUALS; request.shift++) {
        struct nic_ref *nic_ref = nic_ref_open(endpoint->rma->kind, &request, (char[LIMIT_REASON_BYTES]){0});
        if (!nic_ref || equal_find(equals, request.shift, nic_ref->traffic) < request.shift) {
            nic_ref_put(nic_ref);
            break;
        }
        equals[request.shift] = nic_ref;
    }
    return request.shift;
}

/* Returns whether it has taken over the reference. */
static bool spare_add(struct rma_endpoint *endpoint, struct nic_ref *nic_ref, uint32_t shift)
{
    struct rma_comm *rma = endpoint->rma;
    if (nic_ref->traffic->ranks || rma->nic_count + rma->comm->local_size >= LIMIT_COMM_NICS ||
        nic_ref->iface->nic.reaches_gpu != endpoint->nic_ref->iface->nic.reaches_gpu)
        return false;
    rma_lock(rma);
    struct rma_nic *nic = nic_add_spare(endpoint->nic, nic_ref, (char[LIMIT_REASON_BYTES]){0});
    if (nic)
        endpoint->spares[endpoint->spare_count++] = (struct spare_nic){nic_ref, nic, shift};
    rma_unlock(rma);
    if (nic)
        log_info(LOG_NET, "rank %u also uses the idle NIC %s", endpoint->rank, nic_ref->iface->nic.name);
    return nic;
}

/*
 * The ranks whose own NICs are among the equals take the others in turn, counting from the first such rank's.
 * So they agree whichever opens first, and so do nodes of the same build.
 */
void spares_open(struct rma_endpoint *endpoint, struct nic_request request)
{
    static struct nic listed[LIMIT_LOCAL_RANKS + 1];
    const struct rma_comm *rma = endpoint->rma;
    uint32_t ranks = rma->comm->local_size;
    uint32_t max = (uint32_t)nic_request_number(&request, SETTING_FERRY_NICS_PER_RANK) - 1;
    if (!max || !transport_has_paths(rma->transport) || !rma->transport->nics ||
        rma->transport->nics(listed, ranks + 1) <= ranks)
        return;
    struct nic_ref *equals[MAX_EQUALS];
    uint32_t count = equals_open(endpoint, request, equals);
    if (count == 1)
        return;

    uint32_t own = rank_nics_find(endpoint, request), takers = 0, place = 0, start = 0;
    bool owned[MAX_EQUALS] = {true};
    for (uint32_t rank = 0; rank < ranks; rank++) {
        uint32_t shift = equal_find(equals, count, rma->rank_nics[rank]);
        if (shift == count)
            continue;
        owned[shift] = true;
        start = takers ? start : shift;
        place = rank == own ? takers : place;
        takers++;
    }
    for (uint32_t step = 0, turn = 0; step < count; step++) {
        uint32_t shift = (start + step) % count;
        bool wanted = !owned[shift] && turn == place && endpoint->spare_count < max;
        if (!owned[shift] && ++turn == takers)
            turn = 0;
        if (shift && !(wanted && spare_add(endpoint, equals[shift], shift)))
            nic_ref_put(equals[shift]);
    }
}

/* Pinning everything twice must not cost a healthy job its own NIC. */
static bool locked_memory_is_unlimited(void)
{
    struct rlimit limit;
    return geteuid() == 0 || (getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur == RLIM_INFINITY);
}

/* The usual limit would rule out the backup on most machines, where each GPU shares a switch with one NIC. */
static void backup_add(struct rma_endpoint *endpoint, struct nic_request request,
                       const Ferry__NicOptions *options)
{
    struct rma_comm *rma = endpoint->rma;
    char reason[LIMIT_REASON_BYTES];
    request.backup = true;
    struct nic_ref *nic_ref = nic_ref_open(rma->kind, &request, reason);
    rma_lock(rma);
    struct rma_nic *nic = nic_ref && nic_ref->traffic != endpoint->nic_ref->traffic &&
                                  rma->nic_count + rma->comm->local_size < LIMIT_COMM_NICS
                              ? nic_add_spare(endpoint->nic, nic_ref, reason)
                              : NULL;
    if (nic)
        endpoint->spares[BACKUP] = (struct spare_nic){nic_ref, nic, BACKUP_SHIFT};
    rma_unlock(rma);
    if (!nic) {
        nic_ref_put(nic_ref);
        return;
    }
    const struct nic *backup = &nic_ref->iface->nic;
    endpoint->backup_reaches_gpu =
        backup->reaches_gpu &&
        backup->gpu_path <= (options->has_gdr_level ? options->gdr_level : PATH_LEVEL_PHB);
    log_info(LOG_NET, "rank %u has %s as its backup", endpoint->rank, backup->name);
}

/* The node's first rank decides for the communicator. */
void backups_open(struct rma_endpoint *endpoint, struct nic_request request, const Ferry__NetworkOpen *open)
{
    struct rma_comm *rma = endpoint->rma;
    if (!transport_has_paths(rma->transport) || !rma->transport->marks)
        return;
    if (rma->endpoints.count == 1) {
        int kind = transport_choose(true, open->transports & ~transports_with(TRANSPORT_CAP_RDMA));
        struct nic_ref *fallback =
            kind < 0 ? NULL : nic_ref_open(kind, &request, (char[LIMIT_REASON_BYTES]){0});
        rma_lock(rma);
        rma->failover_ms = nic_request_number(&request, SETTING_FERRY_FAILOVER_TIME);
        rma->fallback = fallback;
        rma_unlock(rma);
    }
    if (rma->failover_ms && locked_memory_is_unlimited())
        backup_add(endpoint, request, open->options);
}

const struct spare_nic *endpoint_spare(const struct rma_endpoint *endpoint, const struct rma_nic *nic)
{
    for (int i = 0; i <= BACKUP; i++)
        if (endpoint->spares[i].nic == nic)
            return &endpoint->spares[i];
    return NULL;
}

/* Memory. */

void spare_memory_new(struct rma_memory *memory, const struct rma_endpoint *endpoint, struct client *client,
                      const Ferry__KeyAdd *add)
{
    bool has_backup =
        memory->kind == MEMORY_HOST ? endpoint->spares[BACKUP].nic != NULL : endpoint->backup_reaches_gpu;
    bool is_striped = memory->size >= STRIPE_BYTES && add->key != KEY_BOUNCE && add->key != KEY_ARENA &&
                      add->key != KEY_LEDGER;
    for (uint32_t i = 0; i <= BACKUP && memory->extent_count; i++) {
        Ferry__KeyAdd own = *add;
        own.ordered &= i != BACKUP; /* which holds only for the NIC that the rank knows of */
        if (i == BACKUP ? has_backup : is_striped && i < endpoint->spare_count)
            memory->spares[i] =
                memory_new(client, endpoint->spares[i].nic_ref, &own, (char[LIMIT_REASON_BYTES]){0});
    }
}

bool spare_memory_lacks_pins(const struct rma_memory *memory)
{
    for (int i = 0; i <= BACKUP; i++)
        if (memory->spares[i] && memory_lacks_pins(memory->spares[i]))
            return true;
    return false;
}

void spare_memory_pin(struct rma_memory *memory)
{
    for (int i = 0; i <= BACKUP; i++)
        if (memory->spares[i])
            memory_pin(memory->spares[i], (char[LIMIT_REASON_BYTES]){0});
}

void spare_memory_finish(struct rma_memory *memory, bool wanted)
{
    for (int i = 0; i <= BACKUP; i++) {
        struct rma_memory *spare = memory->spares[i];
        if (spare &&
            !(wanted && spare->extent_count && !memory_lacks_pins(spare) && memory_finish(spare, ""))) {
            memory_put(spare);
            memory->spares[i] = NULL;
        }
    }
}
