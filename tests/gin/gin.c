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

struct gin_rank gin_rank_open(struct rank *rank, int contexts)
{
    struct gin_rank self = {.rank = rank, .index = rank->index, .count = rank->count, .contexts = contexts};
    char handles[MOST_RANKS][NCCL_GIN_HANDLE_MAXSIZE];
    void *pointers[MOST_RANKS], *listener;
    ncclNetDeviceHandle_v11_t *device_handle = NULL;

    rank_note(rank, "connecting");
    context_choose_device(rank->index);
    CHECK_NCCL(GIN->init(&self.instance, 1, NULL));
    CHECK_NCCL(GIN->listen(self.instance, 0, handles[rank->index], &listener));
    for (int root = 0; root < rank->count; root++) {
        rank_broadcast(rank, root, handles[root], sizeof *handles);
        pointers[root] = handles[root];
    }
    CHECK_NCCL(GIN->connect(self.instance, pointers, rank->count, rank->index, listener, &self.group));
    CHECK_NCCL(GIN->closeListen(listener));
    CHECK_NCCL(GIN->createContext(self.group,
                                  &(ncclGinConfig_v13_t){.nContexts = contexts, .trafficClass = -1},
                                  &self.gin, &device_handle));
    CHECK(device_handle->netDeviceType == NCCL_NET_DEVICE_GIN_PROXY && !device_handle->needsProxyProgress);
    rank_note(rank, "has connected");
    return self;
}

void gin_rank_close(struct gin_rank *self)
{
    CHECK_NCCL(GIN->destroyContext(self->gin));
    CHECK_NCCL(GIN->closeColl(self->group));
    CHECK_NCCL(GIN->finalize(self->instance));
}

struct gin_rank_script {
    void (*body)(struct gin_rank *self);
    int contexts;
};

static void gin_rank_main(struct rank *rank)
{
    const struct gin_rank_script *script = rank->argument;
    struct gin_rank self = gin_rank_open(rank, script->contexts);
    bool failed = true;

    script->body(&self);
    CHECK_NCCL(GIN->ginProgress(self.gin));
    CHECK_NCCL(GIN->queryLastError(self.gin, &failed));
    CHECKF(!failed, "%s", ncclGetLastError(NULL));
    rank_barrier(rank);
    gin_rank_close(&self);
}

void gin_rank_run(int nodes, int contexts, void (*body)(struct gin_rank *self))
{
    job_finish(placed_start(nodes, RANKS, gin_rank_main, &(struct gin_rank_script){body, contexts}));
}

struct area gin_rank_area(struct gin_rank *self, enum memory_kind kind, size_t size, uint64_t key)
{
    struct area area = area_new(kind, size, key);
    int type = area_is_on_host(&area) ? NCCL_PTR_HOST : NCCL_PTR_CUDA;
    void *for_kernels;

    rank_note(self->rank, "registering %zu bytes of kind %d", size, kind);
    CHECK_NCCL(GIN->regMrSym(self->group, area.base, size, type, 0, &area.handle, &for_kernels));
    return area;
}

void gin_rank_retire(struct gin_rank *self, struct area *area)
{
    rank_barrier(self->rank);
    area_check(area);
    CHECK_NCCL(GIN->deregMrSym(self->group, area->handle));
    area_free(area);
}

ncclResult_t gin_rank_outcome(struct gin_rank *self, void *request)
{
    for (int done = 0;; sched_yield()) {
        ncclResult_t result = GIN->test(self->group, request, &done);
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
