/* Starts jobs, and gives their ranks a GIN group or a communicator. */
#include "tests/gin/gin.h"

#include <sched.h>

enum { RANKS = 3, MOST_RANKS = 8 };

const size_t test_sizes[3] = {4 * KIB, 64 * KIB, MIB};

struct job *placed_start(int nodes, int ranks, void (*body)(struct rank *rank), const void *argument)
{
    static int node_of[MOST_RANKS];

    for (int rank = 0; rank < ranks; rank++)
        node_of[rank] = rank % nodes;
    return job_start(&(struct job_options){.ranks = ranks,
                                           .body = body,
                                           .argument = argument,
                                           .seconds = RUN_SECONDS,
                                           .node_of = nodes > 1 ? node_of : NULL});
}

struct party party_open(struct rank *rank, int contexts)
{
    struct party party = {.rank = rank, .index = rank->index, .count = rank->count, .contexts = contexts};
    char handles[MOST_RANKS][NCCL_GIN_HANDLE_MAXSIZE];
    void *pointers[MOST_RANKS], *listener;
    ncclNetDeviceHandle_v11_t *device_handle = NULL;

    rank_note(rank, "connecting");
    context_choose_device(rank->index);
    CHECK_NCCL(GIN->init(&party.instance, 1, NULL));
    CHECK_NCCL(GIN->listen(party.instance, 0, handles[rank->index], &listener));
    for (int root = 0; root < rank->count; root++) {
        rank_broadcast(rank, root, handles[root], sizeof *handles);
        pointers[root] = handles[root];
    }
    CHECK_NCCL(GIN->connect(party.instance, pointers, rank->count, rank->index, listener, &party.group));
    CHECK_NCCL(GIN->closeListen(listener));
    CHECK_NCCL(GIN->createContext(party.group,
                                  &(ncclGinConfig_v13_t){.nContexts = contexts, .trafficClass = -1},
                                  &party.gin, &device_handle));
    CHECK(device_handle->netDeviceType == NCCL_NET_DEVICE_GIN_PROXY && !device_handle->needsProxyProgress);
    rank_note(rank, "has connected");
    return party;
}

void party_close(struct party *party)
{
    CHECK_NCCL(GIN->destroyContext(party->gin));
    CHECK_NCCL(GIN->closeColl(party->group));
    CHECK_NCCL(GIN->finalize(party->instance));
}

struct party_script {
    void (*body)(struct party *party);
    int contexts;
};

static void party_main(struct rank *rank)
{
    const struct party_script *script = rank->argument;
    struct party party = party_open(rank, script->contexts);
    bool failed = true;

    script->body(&party);
    CHECK_NCCL(GIN->ginProgress(party.gin));
    CHECK_NCCL(GIN->queryLastError(party.gin, &failed));
    CHECKF(!failed, "%s", ncclGetLastError(NULL));
    rank_barrier(rank);
    party_close(&party);
}

void party_run(int nodes, int contexts, void (*body)(struct party *party))
{
    job_finish(placed_start(nodes, RANKS, party_main, &(struct party_script){body, contexts}));
}

struct area party_area(struct party *party, enum memory_kind kind, size_t size, uint64_t key)
{
    struct area area = area_new(kind, size, key);
    int type = area_is_on_host(&area) ? NCCL_PTR_HOST : NCCL_PTR_CUDA;
    void *for_kernels;

    rank_note(party->rank, "registering %zu bytes of kind %d", size, kind);
    CHECK_NCCL(GIN->regMrSym(party->group, area.base, size, type, 0, &area.handle, &for_kernels));
    return area;
}

void party_retire(struct party *party, struct area *area)
{
    rank_barrier(party->rank);
    area_check(area);
    CHECK_NCCL(GIN->deregMrSym(party->group, area->handle));
    area_free(area);
}

ncclResult_t party_outcome(struct party *party, void *request)
{
    for (int done = 0;; sched_yield()) {
        ncclResult_t result = GIN->test(party->group, request, &done);
        if (done || result != ncclSuccess)
            return result;
    }
}

struct comm_script {
    void (*body)(struct context *context);
};

static void comm_main(struct rank *rank)
{
    struct context context = context_open(rank);

    ((const struct comm_script *)rank->argument)->body(&context);
    context_close(&context);
}

void comm_run(int nodes, void (*body)(struct context *context))
{
    job_finish(placed_start(nodes, RANKS, comm_main, &(struct comm_script){body}));
}

struct area window_area(struct context *context, enum memory_kind kind, size_t size, uint64_t key)
{
    struct area area = area_new(kind, size, key);
    ncclWindow_t window;

    rank_note(context->rank, "making a window of %zu bytes of kind %d", size, kind);
    CHECK_NCCL(ncclCommWindowRegister(context->comm, area.base, size, &window, NCCL_WIN_COLL_SYMMETRIC));
    area.handle = window;
    return area;
}

void window_retire(struct context *context, struct area *area)
{
    context_wait(context);
    rank_barrier(context->rank);
    area_check(area);
    CHECK_NCCL(ncclCommWindowDeregister(context->comm, area->handle));
    area_free(area);
}

ncclResult_t window_put(struct context *context, const struct area *source, size_t from, size_t size,
                        int peer, const struct area *target, size_t to)
{
    rank_note(context->rank, "putting %zu bytes from %zu to %zu of rank %d", size, from, to, peer);
    return ncclPutSignal(source->base + from, size, ncclUint8, peer, target->handle, to, 0, 0, 0,
                         context->comm, context->stream);
}

ncclResult_t signal_send(struct context *context, int peer)
{
    return ncclSignal(peer, 0, 0, 0, context->comm, context->stream);
}

ncclResult_t signals_await(struct context *context, int peer, int count)
{
    rank_note(context->rank, "waiting for %d signals from rank %d", count, peer);
    return ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = count, .peer = peer}, context->comm,
                          context->stream);
}
