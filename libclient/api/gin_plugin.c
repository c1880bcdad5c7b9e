/* NCCL's GIN plugin interface, ncclGinPlugin_v13: connections, contexts and memory registration. */
#include "libclient/api/gin_plugin.h"

#include <stdlib.h>
#include <string.h>

#include "ipc/log.h"
#include "libclient/comm/failure.h"
#include "libclient/init/create.h"
#include "libclient/init/fallback.h"
#include "libclient/init/transport_choice.h"
#include "libclient/memory/deferred_free.h"
#include "libclient/rma/gin_settings.h"

static_assert(sizeof(ncclUniqueId) <= NCCL_GIN_HANDLE_MAXSIZE, "a handle holds an id");

/* Values of mhandle look like aligned pointers, and none is given out twice. */
enum { HANDLE_STEP = 256 };

/* A ctx and a listenComm have no state, so all of them point here. */
static char placeholder;

static ncclResult_t gin_init(void **ctx, uint64_t commId, ncclDebugLogger_t logFunction)
{
    (void)commId;
    (void)logFunction;
    REQUIRE_NOT_NULL("init", ctx);
    TRY(settings_verify());
    if (gin_disabled_reason())
        return error_set(ncclInvalidUsage, "GIN is off: %s", gin_disabled_reason());
    TRY(runtime_open());
    *ctx = &placeholder;
    return ncclSuccess;
}

/* The daemon gives each rank its NIC, so there is nothing to choose from. */
static ncclResult_t gin_devices(int *ndev)
{
    REQUIRE_NOT_NULL("devices", ndev);
    *ndev = gin_disabled_reason() ? 0 : 1;
    return ncclSuccess;
}

static ncclResult_t device_check(const char *call, int dev)
{
    if (gin_disabled_reason())
        return error_set(ncclInvalidUsage, "%s: GIN is off: %s", call, gin_disabled_reason());
    return dev == 0 ? ncclSuccess
                    : error_set(ncclInvalidArgument, "%s: dev is %d, and the only one is 0", call, dev);
}

static ncclResult_t gin_properties(int dev, ncclNetProperties_v12_t *props)
{
    static char name[] = "ferry";

    REQUIRE_NOT_NULL("getProperties", props);
    TRY(device_check("getProperties", dev));
    TRY(runtime_open());
    *props = (ncclNetProperties_v12_t){
        .name = name,
        .ptrSupport = NCCL_PTR_HOST | (runtime_is_gpu() ? NCCL_PTR_CUDA | NCCL_PTR_DMABUF : 0),
        .maxComms = LIMIT_CLIENT_RANKS,
        .maxRecvs = 1,
        .netDeviceType = NCCL_NET_DEVICE_GIN_PROXY,
        .vProps = {.ndevs = 1},
        .maxP2pBytes = SIZE_MAX / 2,
        .maxCollBytes = SIZE_MAX / 2,
        .maxMultiRequestSize = 1,
        .railId = -1,
        .planeId = -1,
    };
    return ncclSuccess;
}

static ncclResult_t gin_listen(void *ctx, int dev, void *handle, void **listenComm)
{
    (void)ctx;
    REQUIRE_NOT_NULL("listen", handle);
    REQUIRE_NOT_NULL("listen", listenComm);
    TRY(device_check("listen", dev));
    TRY(settings_verify());
    TRY(unique_id_make(handle));
    *listenComm = &placeholder;
    return ncclSuccess;
}

static ncclResult_t gin_close_placeholder(void *object)
{
    (void)object;
    return ncclSuccess;
}

/* Connections. */

static void region_free(struct gin_region *region)
{
    if (region)
        net_deregister(region->net_reg);
    free(region);
}

static void coll_free(struct gin_comm *coll)
{
    struct gin_region *region;

    network_close(coll->comm->member, coll->comm->aborted);
    TABLE_EACH (&coll->regions, region)
        region_free(region);
    table_free(&coll->regions);
    if (coll->net_context.device && coll->net_context.device->is_gpu) {
        deferred_free_count(DEFERRED_FREE_DEVICE_COMMS, -1);
        deferred_free_count(DEFERRED_FREE_BOUNCED_MEMORY, -1);
    }
    net_reg_context_clear(&coll->net_context);
    comm_release_handle(coll->comm);
    pthread_mutex_destroy(&coll->lock);
    free(coll);
}

/* The transports that every rank has. */
static ncclResult_t transports_negotiate(struct ncclComm *comm, uint32_t *transports)
{
    struct transport_offer own = {0};
    struct allgather *all;

    ncclResult_t result = transport_offer_make(comm, &own);
    TRY(bootstrap_allgather(comm, result, &(struct allgather_item){.data = &own, .size = sizeof own}, &all));
    result = transport_offers_reconcile(comm, all, 0, transports);
    allgather_free(all);
    return result;
}

static ncclResult_t coll_connect(struct gin_comm *coll, const ncclUniqueId *id)
{
    struct ncclComm *comm = coll->comm;
    struct network_info info = {0};
    uint32_t transports = 0;

    TRY(comm_join(comm, id, runtime_current_device(&comm->device)));
    TRY(transports_negotiate(comm, &transports));
    ncclResult_t result = network_open(comm->member, transports, &info);
    if (result == ncclSuccess && info.between_nodes)
        result = fallback_check(comm, &info);
    TRY(bootstrap_allgather(comm, result, NULL, NULL));
    coll->net_context = (struct net_reg_context){comm->member, comm->device, info.reaches_gpu, {0}};
    /* The application's kernels may wait for the service thread's bounce copies, so that thread must not make
     * driver calls that wait for kernels. */
    if (comm->device->is_gpu) {
        deferred_free_count(DEFERRED_FREE_BOUNCED_MEMORY, 1);
        deferred_free_count(DEFERRED_FREE_DEVICE_COMMS, 1);
    }
    log_info(LOG_INIT | LOG_NET, "GIN: rank %d of %d is connected, commId %s", comm->rank, comm->ranks,
             member_comm_id(comm->member));
    return ncclSuccess;
}

static ncclResult_t gin_connect(void *ctx, void *handles[], int nranks, int rank, void *listenComm,
                                void **collComm)
{
    struct comm_config config;
    struct ncclComm *comm;

    (void)ctx;
    REQUIRE_NOT_NULL("connect", collComm);
    REQUIRE_NOT_NULL("connect", listenComm);
    REQUIRE_NOT_NULL("connect", handles);
    if (rank < 0 || rank >= nranks)
        return error_set(ncclInvalidArgument, "connect: rank is %d, and nranks is %d", rank, nranks);
    REQUIRE_NOT_NULL("connect", handles[0]);
    TRY(config_read(NULL, "connect", &config));
    strcpy(config.name, "gin");
    TRY(comm_new(&config, &comm));
    /* Every rank has made an id, and only rank 0's is used to join. */
    for (int other = rank; other < rank + 2 && other < nranks; other++)
        if (other && handles[other])
            member_add_spare_id(comm->member, handles[other]);
    comm->rank = rank;
    comm->ranks = nranks;

    struct gin_comm *coll = calloc(1, sizeof *coll);
    if (!coll) {
        comm_release_handle(comm);
        return error_set(ncclSystemError, "connect: out of memory");
    }
    coll->comm = comm;
    pthread_mutex_init(&coll->lock, NULL);
    ncclResult_t result = coll_connect(coll, handles[0]);
    comm->aborted = result != ncclSuccess;
    if (result == ncclSuccess)
        *collComm = coll;
    else
        coll_free(coll);
    return result;
}

static ncclResult_t gin_close_coll(void *collComm)
{
    if (collComm)
        coll_free(collComm);
    return ncclSuccess;
}

/* Contexts. */

static ncclResult_t context_open(struct gin_comm *coll, struct gin_context **opened)
{
    struct net_queue *queue;

    TRY(queue_open(coll->comm->member, -1, NULL, false, &queue));
    pthread_mutex_lock(&coll->lock);
    struct gin_context *context = coll->contexts;
    while (context->queue) /* a member has at most as many queues as there are slots */
        context++;
    *context = (struct gin_context){
        .queue = queue,
        .writer = {(uint64_t *)queue_page(queue), &context->tickets, &coll->comm->status->error},
    };
    pthread_mutex_unlock(&coll->lock);
    *opened = context;
    return ncclSuccess;
}

static ncclResult_t gin_destroy_contexts(void *ginCtx)
{
    struct gin_contexts *set = ginCtx;

    for (int index = 0; set && index < set->count; index++) {
        struct net_queue *queue = set->contexts[index]->queue;
        pthread_mutex_lock(&set->coll->lock);
        set->contexts[index]->queue = NULL;
        pthread_mutex_unlock(&set->coll->lock);
        queue_close(queue);
    }
    free(set);
    return ncclSuccess;
}

static ncclResult_t gin_create_contexts(void *collComm, ncclGinConfig_v13_t *config, void **ginCtx,
                                        ncclNetDeviceHandle_v11_t **devHandle)
{
    REQUIRE_NOT_NULL("createContext", collComm);
    REQUIRE_NOT_NULL("createContext", config);
    REQUIRE_NOT_NULL("createContext", ginCtx);
    if (config->nContexts < 1 || config->nContexts > LIMIT_RANK_QUEUES)
        return error_set(ncclInvalidArgument, "createContext: nContexts is %d, outside 1 to %d",
                         config->nContexts, LIMIT_RANK_QUEUES);

    struct gin_contexts *set = calloc(1, sizeof *set + config->nContexts * sizeof(struct gin_context *));
    if (!set)
        return error_from_errno("createContext: cannot allocate the contexts");
    set->coll = collComm;
    set->device_handle.netDeviceType = NCCL_NET_DEVICE_GIN_PROXY;
    for (; set->count < config->nContexts; set->count++) {
        ncclResult_t result = context_open(collComm, &set->contexts[set->count]);
        if (result != ncclSuccess) {
            gin_destroy_contexts(set);
            return result;
        }
    }
    *ginCtx = set;
    if (devHandle)
        *devHandle = &set->device_handle;
    return ncclSuccess;
}

/* Regions. */

struct registration {
    const char *call;
    void *data;
    size_t size;
    int type;
    struct user_dmabuf dmabuf;
    void **mhandle;
};

static ncclResult_t registration_check(const struct registration *args)
{
    const void *data = args->data, *mhandle = args->mhandle;

    REQUIRE_NOT_NULL(args->call, mhandle);
    REQUIRE_NOT_NULL(args->call, data);
    if (args->size == 0)
        return error_set(ncclInvalidArgument, "%s: size is 0", args->call);
    if (args->type != NCCL_PTR_HOST && args->type != NCCL_PTR_CUDA)
        return error_set(ncclInvalidArgument, "%s: type is %d, neither NCCL_PTR_HOST nor NCCL_PTR_CUDA",
                         args->call, args->type);
    return ncclSuccess;
}

/* Returns whether there was one. */
static bool region_drop(struct gin_comm *coll, uintptr_t handle)
{
    pthread_mutex_lock(&coll->lock);
    struct gin_region *region = table_remove(&coll->regions, handle);
    pthread_mutex_unlock(&coll->lock);
    bool found = region;
    region_free(region);
    return found;
}

/* NULL if memory is short. */
static struct gin_region *region_new(struct gin_comm *coll, uintptr_t handle, uint32_t key)
{
    struct gin_region *region =
        calloc(1, sizeof *region + (size_t)coll->comm->ranks * sizeof *region->extents);

    if (!region)
        return NULL;
    region->key = key;
    pthread_mutex_lock(&coll->lock);
    bool listed = table_add(&coll->regions, handle, region);
    pthread_mutex_unlock(&coll->lock);
    if (listed)
        return region;
    free(region);
    return NULL;
}

/* The arguments are checked before the all-gather, so that a bad one fails the peers too. */
static ncclResult_t region_share(struct gin_comm *coll, struct gin_region *region,
                                 const struct registration *args)
{
    struct gin_extent own = {args->size, (uintptr_t)args->data % sizeof(uint64_t) == 0};
    struct allgather *all;

    ncclResult_t result = registration_check(args);
    if (result == ncclSuccess)
        result = net_register(&coll->net_context, region->key, args->data, args->size,
                              args->dmabuf.fd >= 0 ? &args->dmabuf : NULL, &region->net_reg);
    TRY(bootstrap_allgather(coll->comm, result, &(struct allgather_item){.data = &own, .size = sizeof own},
                            &all));
    for (int rank = 0; rank < coll->comm->ranks; rank++)
        memcpy(&region->extents[rank], allgather_item(all, rank)->data, sizeof own);
    allgather_free(all);
    return ncclSuccess;
}

static ncclResult_t region_register(struct gin_comm *collComm, const struct registration *args,
                                    void **ginHandle)
{
    static _Atomic uintptr_t handles_made;
    uintptr_t handle = ++handles_made * HANDLE_STEP;

    REQUIRE_NOT_NULL(args->call, collComm);
    struct gin_region *region = region_new(collComm, handle, KEY_ONE_SIDED(++collComm->registrations));
    if (!region)
        return bootstrap_allgather(collComm->comm,
                                   error_set(ncclSystemError, "%s: out of memory", args->call), NULL, NULL);
    ncclResult_t result = region_share(collComm, region, args);
    if (result != ncclSuccess) {
        region_drop(collComm, handle);
        return result;
    }
    *args->mhandle = (void *)handle;
    if (ginHandle)
        *ginHandle = (void *)handle;
    return ncclSuccess;
}

static ncclResult_t gin_register(void *collComm, void *data, size_t size, int type, uint64_t mrFlags,
                                 void **mhandle, void **ginHandle)
{
    (void)mrFlags;
    return region_register(collComm, &(struct registration){"regMrSym", data, size, type, {-1, 0}, mhandle},
                           ginHandle);
}

static ncclResult_t gin_register_dmabuf(void *collComm, void *data, size_t size, int type, uint64_t offset,
                                        int fd, uint64_t mrFlags, void **mhandle, void **ginHandle)
{
    (void)mrFlags;
    return region_register(collComm,
                           &(struct registration){"regMrSymDmaBuf", data, size, type, {fd, offset}, mhandle},
                           ginHandle);
}

static ncclResult_t gin_deregister(void *collComm, void *mhandle)
{
    REQUIRE_NOT_NULL("deregMrSym", collComm);
    if (mhandle && !region_drop(collComm, (uintptr_t)mhandle))
        return error_set(ncclInvalidUsage, "deregMrSym: %p is not registered with this collComm", mhandle);
    return ncclSuccess;
}

/* The daemon drives progress, so there is nothing to do. */
static ncclResult_t gin_progress(void *ginCtx)
{
    REQUIRE_NOT_NULL("ginProgress", ginCtx);
    return ncclSuccess;
}

const ncclGin_v13_t ncclGinPlugin_v13 = {
    .name = "Ferry",
    .init = gin_init,
    .devices = gin_devices,
    .getProperties = gin_properties,
    .listen = gin_listen,
    .connect = gin_connect,
    .createContext = gin_create_contexts,
    .regMrSym = gin_register,
    .regMrSymDmaBuf = gin_register_dmabuf,
    .deregMrSym = gin_deregister,
    .destroyContext = gin_destroy_contexts,
    .closeColl = gin_close_coll,
    .closeListen = gin_close_placeholder,
    .iput = gin_put,
    .iputSignal = gin_put_signal,
    .iget = gin_get,
    .iflush = gin_flush,
    .test = gin_test,
    .ginProgress = gin_progress,
    .queryLastError = gin_query_error,
    .finalize = gin_close_placeholder,
};
