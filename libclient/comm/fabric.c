/* Makes and maps the arenas, in device memory if every rank can reach every other's, and else in host memory.
 */
#include "libclient/comm/fabric.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ipc/log.h"
#include "libclient/comm/report.h"
#include "libclient/comm/span.h"
#include "libclient/error.h"
#include "libclient/gin/gin.h"
#include "libclient/memory/mapping.h"
#include "libclient/memory/shared_alloc.h"
#include "libclient/reg/pages.h"
#include "libclient/reg/registry.h"

struct fabric {
    _Atomic uint32_t retained;
    struct device *device;
    struct planner planner;
    struct pages status, regions;
    int regions_fd;
    struct registry *registry;
    struct gin *gin;
    struct span *span; /* NULL on one node */

    struct arenas arenas;
    char no_peer_access[2 * LIMIT_REASON_BYTES]; /* why the arenas of a GPU are in host memory, or empty */
};

/* What a rank tells the others of its arena, beside the descriptor. */
struct arena_offer {
    bool exported;
    uint64_t base;
    unsigned char uuid[DEVICE_UUID_BYTES];
    struct shared_segment segment;
};

/* What a rank found when it exported its arena and mapped the others. */
struct probe {
    char failure[LIMIT_REASON_BYTES + 64];
};

ncclResult_t fabric_new(struct ncclComm *comm)
{
    struct fabric *fabric = calloc(1, sizeof *fabric);
    if (!fabric)
        return error_from_errno("cannot allocate a communicator");

    comm->fabric = fabric;
    comm->status = member_take_status(comm->member);
    fabric->status = (struct pages){.address = comm->status, .size = STATUS_PAGE_BYTES};
    fabric->regions_fd = -1;
    return ncclSuccess;
}

static void arenas_drop(struct fabric *fabric)
{
    for (uint32_t rank = 0; rank < fabric->planner.layout.ranks; rank++) {
        mapping_close(fabric->arenas.mappings[rank]);
        fabric->arenas.mappings[rank] = NULL;
    }
    shared_alloc_free(fabric->arenas.own);
    fabric->arenas.own = NULL;
}

void fabric_close(struct fabric *fabric)
{
    if (fabric)
        span_close(fabric->span);
}

struct arenas *fabric_arenas(struct fabric *fabric)
{
    return &fabric->arenas;
}

const struct span *fabric_span(const struct fabric *fabric)
{
    return fabric->span;
}

bool fabric_has_peer_access(const struct fabric *fabric)
{
    return !fabric->no_peer_access[0];
}

void *fabric_device_status(const struct fabric *fabric)
{
    return fabric->status.device_address;
}

struct fabric *fabric_retain(struct fabric *fabric)
{
    fabric->retained++;
    return fabric;
}

void fabric_free(void *opaque)
{
    struct fabric *fabric = opaque;
    if (!fabric || fabric->retained-- > 0)
        return;

    registry_free(fabric->registry);
    gin_free(fabric->gin);
    arenas_drop(fabric);
    free(fabric->arenas.saved_head);
    span_free(fabric->span);
    pages_drop(fabric->device, &fabric->status);
    pages_drop(fabric->device, &fabric->regions);
    if (fabric->regions_fd >= 0)
        close(fabric->regions_fd);
    free(fabric);
}

/* A failure to export, or to get coherent memory, is left in `probe`, as host memory may still work. */
static ncclResult_t arena_make(struct ncclComm *comm, enum shared_alloc_place place,
                               struct arena_offer *offer, struct probe *probe)
{
    struct fabric *fabric = comm->fabric;

    ncclResult_t result =
        shared_alloc_new(comm->device, fabric->planner.layout.bytes, place, &fabric->arenas.own);
    if (result != ncclSuccess && place == SHARED_ON_DEVICE && comm->device->incoherent) {
        snprintf(probe->failure, sizeof probe->failure, "%.256s", error_text());
        return ncclSuccess;
    }
    TRY(result);
    fabric->arenas.addresses[comm->local_rank] = shared_alloc_address(fabric->arenas.own);
    if (comm->local_ranks == 1)
        return ncclSuccess;

    offer->base = (uintptr_t)shared_alloc_address(fabric->arenas.own);
    memcpy(offer->uuid, comm->device->uuid, sizeof offer->uuid);
    offer->exported = shared_alloc_export(fabric->arenas.own, &offer->segment) == ncclSuccess;
    if (!offer->exported)
        snprintf(probe->failure, sizeof probe->failure, "cannot share its memory: %.256s", error_text());
    return ncclSuccess;
}

static void arena_map(struct ncclComm *comm, enum shared_alloc_place place, uint32_t peer,
                      const struct share *share, struct probe *probe)
{
    struct fabric *fabric = comm->fabric;
    const struct arena_offer *offer = share->data;
    struct shared_segment segment = offer->segment;
    char failure[LIMIT_REASON_BYTES] = "their GPUs have no peer access";
    void *address = NULL;

    if (!offer->exported)
        return;
    segment.exported.fd = share->fd_count ? share->fds[0] : -1;
    if (place == SHARED_ON_HOST || device_may_reach(comm->device, offer->uuid))
        fabric->arenas.mappings[peer] =
            mapping_open(comm->device, offer->base, &segment, 1, &address, failure);
    fabric->arenas.addresses[peer] = address;
    if (!fabric->arenas.mappings[peer])
        snprintf(probe->failure, sizeof probe->failure, "cannot map the memory of rank %d: %s",
                 comm->job_ranks[peer], failure);
}

static ncclResult_t arenas_probe(struct ncclComm *comm, enum shared_alloc_place place, struct probe *probe)
{
    struct arena_offer offer;
    struct exchange *all;

    memset(&offer, 0, sizeof offer);
    ncclResult_t result = arena_make(comm, place, &offer, probe);
    struct share own = {&offer, sizeof offer, &offer.segment.exported.fd,
                        offer.exported && offer.segment.exported.fd >= 0};
    result = comm_agree_locally(comm, result, &own, &all);
    if (own.fd_count)
        close(offer.segment.exported.fd);
    TRY(result);

    for (uint32_t peer = 0; peer < comm->local_ranks && !probe->failure[0]; peer++)
        if (peer != comm->local_rank)
            arena_map(comm, place, peer, exchange_share(all, (int)peer), probe);
    exchange_free(all);
    return ncclSuccess;
}

/* Tries to put all arenas in `place`. If some rank cannot use them there, every rank gets the same
 * `obstacle`. */
static ncclResult_t arenas_place(struct ncclComm *comm, enum shared_alloc_place place, char *obstacle,
                                 size_t size)
{
    struct probe probe = {""};
    struct exchange *all;

    TRY(arenas_probe(comm, place, &probe));
    TRY(comm_agree_locally(comm, ncclSuccess, &(struct share){.data = &probe, .size = sizeof probe}, &all));
    for (uint32_t peer = 0; peer < comm->local_ranks && !obstacle[0]; peer++) {
        const struct probe *theirs = exchange_share(all, (int)peer)->data;
        if (theirs->failure[0])
            snprintf(obstacle, size, "%s %s", rank_label(comm, comm->job_ranks[peer]).text, theirs->failure);
    }
    exchange_free(all);
    return ncclSuccess;
}

static ncclResult_t arenas_place_on_host(struct ncclComm *comm)
{
    char obstacle[2 * LIMIT_REASON_BYTES] = "";

    TRY(arenas_place(comm, SHARED_ON_HOST, obstacle, sizeof obstacle));
    return obstacle[0] ? error_set(ncclSystemError, "%s", obstacle) : ncclSuccess;
}

static ncclResult_t arenas_fall_back(struct ncclComm *comm, const struct access_policy *policy)
{
    static atomic_bool warned;
    const char *reason = comm->fabric->no_peer_access;
    const char *remedy = policy->forbidden_by >= 0
                             ? "Unset it for full speed"
                             : "For full speed, let every rank see all the node's GPUs, and in containers "
                               "share the PID and IPC namespaces";

    if (policy->required)
        return error_set(ncclSystemError, "FERRY_REQUIRE asks for p2p, but %s", reason);
    if (comm->local_rank == 0 && !atomic_exchange(&warned, true))
        log_always("data between GPUs goes through host memory, because %s. %s.", reason, remedy);
    arenas_drop(comm->fabric);
    return arenas_place_on_host(comm);
}

ncclResult_t fabric_connect(struct ncclComm *comm, const struct tuning *tuning,
                            const struct access_policy *policy)
{
    struct fabric *fabric = comm->fabric;

    fabric->device = comm->device;
    if (member_nodes(comm->member) == 1)
        planner_init(&fabric->planner, tuning, comm->local_ranks);
    else
        TRY(comm_agree_locally(comm, span_new(comm, tuning, &fabric->planner, &fabric->span), NULL, NULL));
    comm->planner = &fabric->planner;
    if (!comm->device->is_gpu)
        return arenas_place_on_host(comm);

    if (policy->forbidden_by >= 0 && comm->local_ranks > 1)
        snprintf(fabric->no_peer_access, sizeof fabric->no_peer_access,
                 "NCCL_P2P_DISABLE is set on rank %d, or NCCL_P2P_LEVEL is LOC", policy->forbidden_by);
    else
        TRY(arenas_place(comm, SHARED_ON_DEVICE, fabric->no_peer_access, sizeof fabric->no_peer_access));
    return fabric->no_peer_access[0] ? arenas_fall_back(comm, policy) : ncclSuccess;
}

ncclResult_t fabric_start(struct ncclComm *comm, const struct access_policy *policy)
{
    struct fabric *fabric = comm->fabric;

    TRY(pages_make(&fabric->regions, "ferry-regions", REGION_TABLE_BYTES(comm->local_ranks),
                   &fabric->regions_fd));
    TRY(pages_share(comm->device, &fabric->status));
    TRY(pages_share(comm->device, &fabric->regions));

    struct engine_setup engine = {
        .device = comm->device,
        .planner = &fabric->planner,
        .rank = comm->local_rank,
        .arenas = fabric->arenas.addresses,
        .status = comm->status,
        .regions = fabric->regions.address,
        .device_status = fabric->status.device_address,
        .device_regions = fabric->regions.device_address,
    };
    if (fabric->span)
        TRY(span_connect(fabric->span, comm, policy->transports, &engine));

    struct gin_setup gin = {
        .arenas = fabric->arenas.addresses,
        .device_status = fabric->status.device_address,
        .peer_access = !fabric->no_peer_access[0],
        .reaches_gpu = fabric->span && span_info(fabric->span)->reaches_gpu,
        .off_by = policy->gin_off_by,
    };
    TRY(gin_open(comm, &gin, &fabric->gin));
    comm->gin = fabric->gin;
    if (fabric->span)
        TRY(span_open_pool(fabric->span, gin_net_reg_context(fabric->gin)));

    struct registry_setup registry = {
        .member = comm->member,
        .device = comm->device,
        .job_rank = comm->rank,
        .ranks = comm->local_ranks,
        .job_ranks = comm->job_ranks,
        .table = fabric->regions.address,
        .table_fd = fabric->regions_fd,
        .status = comm->status,
        .no_peer_access = fabric->no_peer_access[0] ? fabric->no_peer_access : NULL,
        .net_context = fabric->span ? gin_net_reg_context(fabric->gin) : NULL,
        .engine = &comm->engine,
    };
    TRY(registry_open(&registry, &fabric->registry));
    comm->registry = fabric->registry;

    comm->engines = comm->device->is_gpu ? &engine_gpu : &engine_host;
    return comm->engines->open(&engine, &comm->engine);
}
