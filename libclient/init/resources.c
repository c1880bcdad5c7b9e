/* Makes and maps the arenas, in device memory if every rank can reach every other's, and else in host memory.
 */
#include "libclient/init/resources.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ipc/log.h"
#include "libclient/comm/failure.h"
#include "libclient/exec/gpu.h"
#include "libclient/init/net_resources.h"
#include "libclient/memory/mapping.h"
#include "libclient/memory/shared_alloc.h"
#include "libclient/reg/pages.h"
#include "libclient/reg/registry.h"
#include "libclient/rma/rma.h"
#include "libclient/runtime/error.h"

struct comm_resources {
    _Atomic uint32_t retained;
    struct device *device;
    struct planner planner;
    struct pages status, regions;
    int regions_fd;
    struct registry *registry;
    struct rma *rma;
    struct net_resources *net; /* NULL on one node */

    struct arenas arenas;
    char no_peer_access[2 * LIMIT_REASON_BYTES]; /* why the arenas of a GPU are in host memory, or empty */
};

/* What a rank tells the others of its arena, beside the descriptor. */
struct arena_export {
    bool exported;
    uint64_t base;
    unsigned char uuid[DEVICE_UUID_BYTES];
    struct shared_segment segment;
};

/* What a rank found when it exported its arena and mapped the others. */
struct arena_outcome {
    char failure[LIMIT_REASON_BYTES + 64];
};

ncclResult_t resources_new(struct ncclComm *comm)
{
    struct comm_resources *resources = calloc(1, sizeof *resources);
    if (!resources)
        return error_from_errno("cannot allocate a communicator");

    comm->resources = resources;
    comm->status = member_take_status(comm->member);
    resources->status = (struct pages){.address = comm->status, .size = STATUS_PAGE_BYTES};
    resources->regions_fd = -1;
    return ncclSuccess;
}

static void arenas_drop(struct comm_resources *resources)
{
    for (uint32_t rank = 0; rank < resources->planner.layout.ranks; rank++) {
        mapping_close(resources->arenas.mappings[rank]);
        resources->arenas.mappings[rank] = NULL;
    }
    shared_alloc_free(resources->arenas.own);
    resources->arenas.own = NULL;
}

void resources_close(struct comm_resources *resources)
{
    if (resources)
        net_resources_close(resources->net);
}

struct arenas *fabric_arenas(struct comm_resources *resources)
{
    return &resources->arenas;
}

const struct net_resources *fabric_span(const struct comm_resources *resources)
{
    return resources->net;
}

bool fabric_has_peer_access(const struct comm_resources *resources)
{
    return !resources->no_peer_access[0];
}

void *fabric_device_status(const struct comm_resources *resources)
{
    return resources->status.device_address;
}

struct comm_resources *resources_retain(struct comm_resources *resources)
{
    resources->retained++;
    return resources;
}

void resources_release(void *opaque)
{
    struct comm_resources *resources = opaque;
    if (!resources || resources->retained-- > 0)
        return;

    registry_free(resources->registry);
    rma_free(resources->rma);
    arenas_drop(resources);
    free(resources->arenas.saved_head);
    net_resources_free(resources->net);
    pages_drop(resources->device, &resources->status);
    pages_drop(resources->device, &resources->regions);
    if (resources->regions_fd >= 0)
        close(resources->regions_fd);
    free(resources);
}

/* A failure to export, or to get coherent memory, is left in `outcome`, as host memory may still work. */
static ncclResult_t arena_make(struct ncclComm *comm, enum shared_alloc_place place,
                               struct arena_export *offer, struct arena_outcome *outcome)
{
    struct comm_resources *resources = comm->resources;

    ncclResult_t result =
        shared_alloc_new(comm->device, resources->planner.layout.bytes, place, &resources->arenas.own);
    if (result != ncclSuccess && place == SHARED_ON_DEVICE && comm->device->incoherent) {
        snprintf(outcome->failure, sizeof outcome->failure, "%.256s", error_text());
        return ncclSuccess;
    }
    TRY(result);
    resources->arenas.addresses[comm->local_rank] = shared_alloc_address(resources->arenas.own);
    if (comm->local_ranks == 1)
        return ncclSuccess;

    offer->base = (uintptr_t)shared_alloc_address(resources->arenas.own);
    memcpy(offer->uuid, comm->device->uuid, sizeof offer->uuid);
    offer->exported = shared_alloc_export(resources->arenas.own, &offer->segment) == ncclSuccess;
    if (!offer->exported)
        snprintf(outcome->failure, sizeof outcome->failure, "cannot share its memory: %.256s", error_text());
    return ncclSuccess;
}

static void arena_map(struct ncclComm *comm, enum shared_alloc_place place, uint32_t peer,
                      const struct exchange_item *item, struct arena_outcome *outcome)
{
    struct comm_resources *resources = comm->resources;
    const struct arena_export *offer = item->data;
    struct shared_segment segment = offer->segment;
    char failure[LIMIT_REASON_BYTES] = "their GPUs have no peer access";
    void *address = NULL;

    if (!offer->exported)
        return;
    segment.exported.fd = item->fd_count ? item->fds[0] : -1;
    if (place == SHARED_ON_HOST || device_may_reach(comm->device, offer->uuid))
        resources->arenas.mappings[peer] =
            mapping_open(comm->device, offer->base, &segment, 1, &address, failure);
    resources->arenas.addresses[peer] = address;
    if (!resources->arenas.mappings[peer])
        snprintf(outcome->failure, sizeof outcome->failure, "cannot map the memory of rank %d: %s",
                 comm->local_to_rank[peer], failure);
}

static ncclResult_t arenas_share(struct ncclComm *comm, enum shared_alloc_place place,
                                 struct arena_outcome *outcome)
{
    struct arena_export offer;
    struct exchange *all;

    memset(&offer, 0, sizeof offer);
    ncclResult_t result = arena_make(comm, place, &offer, outcome);
    struct exchange_item own = {&offer, sizeof offer, &offer.segment.exported.fd,
                                offer.exported && offer.segment.exported.fd >= 0};
    result = comm_exchange_local(comm, result, &own, &all);
    if (own.fd_count)
        close(offer.segment.exported.fd);
    TRY(result);

    for (uint32_t peer = 0; peer < comm->local_ranks && !outcome->failure[0]; peer++)
        if (peer != comm->local_rank)
            arena_map(comm, place, peer, exchange_item(all, (int)peer), outcome);
    exchange_free(all);
    return ncclSuccess;
}

/* Tries to put all arenas in `place`. If some rank cannot use them there, every rank gets the same
 * `failure`. */
static ncclResult_t arenas_place(struct ncclComm *comm, enum shared_alloc_place place, char *failure,
                                 size_t size)
{
    struct arena_outcome outcome = {""};
    struct exchange *all;

    TRY(arenas_share(comm, place, &outcome));
    TRY(comm_exchange_local(comm, ncclSuccess,
                            &(struct exchange_item){.data = &outcome, .size = sizeof outcome}, &all));
    for (uint32_t peer = 0; peer < comm->local_ranks && !failure[0]; peer++) {
        const struct arena_outcome *theirs = exchange_item(all, (int)peer)->data;
        if (theirs->failure[0])
            snprintf(failure, size, "%s %s", rank_label(comm, comm->local_to_rank[peer]).text,
                     theirs->failure);
    }
    exchange_free(all);
    return ncclSuccess;
}

static ncclResult_t arenas_place_on_host(struct ncclComm *comm)
{
    char failure[2 * LIMIT_REASON_BYTES] = "";

    TRY(arenas_place(comm, SHARED_ON_HOST, failure, sizeof failure));
    return failure[0] ? error_set(ncclSystemError, "%s", failure) : ncclSuccess;
}

static ncclResult_t arenas_fall_back(struct ncclComm *comm, const struct access_policy *policy)
{
    static atomic_bool warned;
    const char *reason = comm->resources->no_peer_access;
    const char *remedy = policy->forbidden_by >= 0
                             ? "Unset it for full speed"
                             : "For full speed, let every rank see all the node's GPUs, and in containers "
                               "share the PID and IPC namespaces";

    if (policy->required)
        return error_set(ncclSystemError, "FERRY_REQUIRE asks for p2p, but %s", reason);
    if (comm->local_rank == 0 && !atomic_exchange(&warned, true))
        log_always("data between GPUs goes through host memory, because %s. %s.", reason, remedy);
    arenas_drop(comm->resources);
    return arenas_place_on_host(comm);
}

ncclResult_t resources_connect(struct ncclComm *comm, const struct tuning *tuning,
                               const struct access_policy *policy)
{
    struct comm_resources *resources = comm->resources;

    resources->device = comm->device;
    if (member_nodes(comm->member) == 1)
        planner_init(&resources->planner, tuning, comm->local_ranks);
    else
        TRY(comm_exchange_local(comm, net_resources_new(comm, tuning, &resources->planner, &resources->net),
                                NULL, NULL));
    comm->planner = &resources->planner;
    if (!comm->device->is_gpu)
        return arenas_place_on_host(comm);

    if (policy->forbidden_by >= 0 && comm->local_ranks > 1)
        snprintf(resources->no_peer_access, sizeof resources->no_peer_access,
                 "NCCL_P2P_DISABLE is set on rank %d, or NCCL_P2P_LEVEL is LOC", policy->forbidden_by);
    else
        TRY(arenas_place(comm, SHARED_ON_DEVICE, resources->no_peer_access,
                         sizeof resources->no_peer_access));
    return resources->no_peer_access[0] ? arenas_fall_back(comm, policy) : ncclSuccess;
}

ncclResult_t resources_start(struct ncclComm *comm, const struct access_policy *policy)
{
    struct comm_resources *resources = comm->resources;

    TRY(pages_make(&resources->regions, "ferry-regions", REGION_TABLE_BYTES(comm->local_ranks),
                   &resources->regions_fd));
    TRY(pages_share(comm->device, &resources->status));
    TRY(pages_share(comm->device, &resources->regions));

    struct engine_setup engine = {
        .device = comm->device,
        .planner = &resources->planner,
        .rank = comm->local_rank,
        .arenas = resources->arenas.addresses,
        .status = comm->status,
        .regions = resources->regions.address,
        .device_status = resources->status.device_address,
        .device_regions = resources->regions.device_address,
    };
    if (resources->net)
        TRY(net_resources_connect(resources->net, comm, policy->transports, &engine));

    struct rma_setup rma = {
        .arenas = resources->arenas.addresses,
        .device_status = resources->status.device_address,
        .peer_access = !resources->no_peer_access[0],
        .reaches_gpu = resources->net && span_info(resources->net)->reaches_gpu,
        .off_by = policy->gin_off_by,
    };
    TRY(rma_open(comm, &rma, &resources->rma));
    comm->rma = resources->rma;
    if (resources->net)
        TRY(net_resources_open_pool(resources->net, gin_net_reg_context(resources->rma)));

    struct registry_setup registry = {
        .member = comm->member,
        .device = comm->device,
        .rank = comm->rank,
        .local_ranks = comm->local_ranks,
        .local_to_rank = comm->local_to_rank,
        .table = resources->regions.address,
        .table_fd = resources->regions_fd,
        .status = comm->status,
        .no_peer_access = resources->no_peer_access[0] ? resources->no_peer_access : NULL,
        .net_context = resources->net ? gin_net_reg_context(resources->rma) : NULL,
        .engine = &comm->engine,
        .copy_peer_offsets = gpu_engine_copy_peer_offsets,
        .engine_is_idle = engine_gpu.idle,
    };
    TRY(registry_open(&registry, &resources->registry));
    comm->registry = resources->registry;

    comm->engines = comm->device->is_gpu ? &engine_gpu : &engine_host;
    return comm->engines->open(&engine, &comm->engine);
}
