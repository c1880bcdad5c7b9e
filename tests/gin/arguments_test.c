/* Calls that are refused, and touch nothing; and the table's own description. */
#include "tests/gin/gin.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include "tests/support/sandbox.h"

TestSuite(arguments, .timeout = TEST_SECONDS);

#define BAD(call, text) CHECK_REFUSED(call, ncclInvalidArgument, text)

Test(arguments, every_form_of_the_library_has_the_table)
{
    static const char *const forms[] = {"lib/libferry.so", "lib/ferry/libnccl.so.2",
                                        "lib/ferry/librccl.so.1"};

    cr_expect(sizeof(ncclGin_v13_t) == 21 * sizeof(void *) && sizeof(ncclNetProperties_v12_t) == 128 &&
              sizeof(ncclGinConfig_v13_t) == 20 && sizeof(ncclNetDeviceHandle_v11_t) == 32);
    for (size_t form = 0; form < COUNT(forms); form++) {
        void *library = dlopen(build_path(forms[form]).text, RTLD_NOW | RTLD_LOCAL);
        cr_assert(library, "%s", dlerror());
        void *const *entries = dlsym(library, "ncclGinPlugin_v13");
        cr_assert(entries, "%s", forms[form]);
        for (size_t entry = 0; entry < sizeof(ncclGin_v13_t) / sizeof(void *); entry++)
            cr_expect(entries[entry], "%s lacks entry %zu", forms[form], entry);
    }
}

static void set_up(struct gin_rank *self)
{
    ncclNetProperties_v12_t properties;
    char handle[NCCL_GIN_HANDLE_MAXSIZE];
    void *made = NULL;
    int devices = 0;

    CHECK_NCCL(GIN->devices(&devices));
    CHECK_EQ(devices, 1);
    CHECK_NCCL(GIN->getProperties(0, &properties));
    CHECK(properties.netDeviceType == NCCL_NET_DEVICE_GIN_PROXY && properties.ptrSupport & NCCL_PTR_HOST);
    CHECK_EQ(!(properties.ptrSupport & NCCL_PTR_CUDA), device_backend() == DEVICE_HOST);
    BAD(GIN->getProperties(1, &properties), "dev is 1");
    BAD(GIN->listen(self->instance, -1, handle, &made), "dev is -1");
    BAD(GIN->connect(self->instance, (void *[]){handle}, 1, 1, handle, &made), "rank is 1");
    BAD(GIN->connect(self->instance, (void *[]){(char[sizeof handle]){0}}, 1, 0, handle, &made),
        "not made by Ferry");
    BAD(GIN->createContext(self->group, &(ncclGinConfig_v13_t){0}, &made, NULL), "nContexts is 0");
    CHECK_REFUSED(GIN->createContext(self->group, &(ncclGinConfig_v13_t){.nContexts = 128}, &made, NULL),
                  ncclInvalidUsage, "at most 128");
    CHECK(!made);
    CHECK_NCCL(GIN->createContext(self->group, &(ncclGinConfig_v13_t){.nContexts = 127}, &made, NULL));
    CHECK_NCCL(GIN->destroyContext(made));
}

Test(arguments, setting_up)
{
    gin_rank_run(1, 1, set_up);
}

/* One rank's bad argument fails every rank's registration, and the next one works. */
static void registration(struct gin_rank *self)
{
    char *hole = mmap(NULL, 64 * KIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), bytes[64];
    bool odd = self->index == 1;
    void *handle = NULL;

    BAD(GIN->regMrSym(self->group, odd ? NULL : bytes, 64, NCCL_PTR_HOST, 0, &handle, NULL), "data is NULL");
    BAD(GIN->regMrSym(self->group, bytes, odd ? 0 : 64, NCCL_PTR_HOST, 0, &handle, NULL), "size is 0");
    BAD(GIN->regMrSym(self->group, bytes, 64, odd ? 9 : NCCL_PTR_HOST, 0, &handle, NULL), "type is 9");
    CHECK(munmap(hole + 32 * KIB, 16 * KIB) == 0);
    BAD(GIN->regMrSym(self->group, hole, (odd ? 64 : 32) * KIB, NCCL_PTR_HOST, 0, &handle, NULL),
        "not all mapped");
    CHECK(!handle);
    CHECK_NCCL(GIN->regMrSym(self->group, bytes, 64, NCCL_PTR_HOST, 0, &handle, NULL));
    CHECK_NCCL(GIN->deregMrSym(self->group, handle));
    CHECK_REFUSED(GIN->deregMrSym(self->group, handle), ncclInvalidUsage, "not registered");
    CHECK_NCCL(GIN->deregMrSym(self->group, NULL));
}

TEST_PLACED(arguments, registration, gin_rank_run, 1, registration)

/* Rank r's area has 4 KiB more than rank r - 1's, so each bound belongs to one rank. */
static size_t size_on(int rank)
{
    return (size_t)(rank + 1) * 4 * KIB;
}

static void operations(struct gin_rank *self)
{
    enum { INC = NCCL_GIN_SIGNAL_OP_INC };
    size_t own = size_on(self->index);
    struct area area = gin_rank_area(self, MEMORY_LIBRARY, own, (uint64_t)self->index);
    struct area gone = gin_rank_area(self, MEMORY_MALLOC, 64, 0);
    void *gin = self->gin, *mr = area.handle, *stale = gone.handle, *odd, *request = NULL;
    int done;

    CHECK_NCCL(GIN->regMrSym(self->group, area.base + 4, 64, NCCL_PTR_CUDA, 0, &odd, NULL));
    gin_rank_retire(self, &gone);
    for (uint32_t peer = 0; peer < (uint32_t)self->count; peer++) {
        size_t theirs = size_on((int)peer);
        BAD(GIN->iputSignal(gin, 0, 0, mr, 8, 64, mr, peer, 0, mr, 1, 0, &request), "signalOp is 0");
        BAD(GIN->iputSignal(gin, 0, 0, mr, 8, 64, mr, peer, 0, mr, 1, 3, &request), "signalOp is 3");
        BAD(GIN->iputSignal(gin, 0, 0, mr, 8, 64, mr, peer, 4, mr, 1, INC, &request), "aligned");
        BAD(GIN->iputSignal(gin, 0, 0, mr, 8, 64, mr, peer, 8, odd, 1, INC, &request), "aligned");
        BAD(GIN->iputSignal(gin, 0, 0, mr, 8, 64, mr, peer, theirs, mr, 1, INC, &request),
            "outside signalMhandle");
        BAD(GIN->iputSignal(gin, 0, 0, mr, 8, 64, mr, peer, 0, NULL, 1, INC, &request), "signalMhandle");
        BAD(GIN->iputSignal(gin, 0, 0, mr, 8, theirs - 7, mr, peer, 0, mr, 1, INC, &request),
            "outside dstMhandle");
        BAD(GIN->iput(gin, 0, own - 7, mr, 8, 0, mr, peer, &request), "outside srcMhandle");
        BAD(GIN->iput(gin, 0, 0, mr, 8, UINT64_MAX - 3, mr, peer, &request), "outside dstMhandle");
        BAD(GIN->iput(gin, 0, 8, mr, SIZE_MAX - 3, 8, mr, peer, &request), "outside");
        BAD(GIN->iput(gin, 0, 0, mr, 8, 0, stale, peer, &request), "not registered");
        BAD(GIN->iput(gin, 0, 0, mr, 8, 64, mr, peer, NULL), "request is NULL");
        BAD(GIN->iget(gin, 0, theirs - 7, mr, 8, 0, mr, peer, &request), "outside remoteMhandle");
        BAD(GIN->iget(gin, 0, 0, mr, 8, own - 7, mr, peer, &request), "outside localMhandle");
        BAD(GIN->iput(gin, 2, 0, mr, 8, 64, mr, peer, &request), "context is 2");
        BAD(GIN->iget(gin, -1, 0, mr, 8, 64, mr, peer, &request), "context is -1");
        BAD(GIN->iflush(gin, 2, mr, peer, &request), "context is 2");
    }
    BAD(GIN->iput(gin, 0, 0, mr, 8, 64, mr, 3, &request), "rank is 3");
    BAD(GIN->iget(gin, 0, 0, mr, 8, 64, mr, UINT32_MAX, &request), "rank is");
    BAD(GIN->iputSignal(gin, 0, 0, mr, 0, 0, mr, 3, 0, mr, 1, INC, &request), "rank is 3");
    BAD(GIN->iflush(gin, 0, mr, 3, &request), "rank is 3");
    BAD(GIN->iput(NULL, 0, 0, mr, 8, 64, mr, 0, &request), "ginCtx is NULL");
    BAD(GIN->test(self->group, &done, &done), "no request");
    CHECK(!request);

    /* The last bytes of the last rank are within reach. */
    CHECK_NCCL(GIN->iget(gin, 0, size_on(2) - 8, mr, 8, 0, mr, 2, &request));
    gin_rank_wait(self, request);
    area_expect(&area, 0, 2, size_on(2) - 8, 8);
    gin_rank_retire(self, &area);
}

TEST_PLACED(arguments, operations_of_the_table, gin_rank_run, 2, operations)

static void refused_puts(struct context *context, const struct area *area, int peer)
{
    ncclComm_t comm = context->comm;
    void *stream = context->stream, *base = area->base, *window = area->handle;
    size_t theirs = size_on(peer);

    BAD(ncclPutSignal(base, 2, ncclFloat, peer, window, theirs - 7, 0, 0, 0, comm, stream),
        "outside peerWin");
    BAD(ncclPutSignal(base, 2, ncclFloat, peer, window, SIZE_MAX - 3, 0, 0, 0, comm, stream),
        "outside peerWin");
    BAD(window_put(context, area, area->size - 7, 8, peer, area, 0), "localbuff");
    BAD(ncclPutSignal(&theirs, 1, ncclUint8, peer, window, 0, 0, 0, 0, comm, stream), "localbuff");
    BAD(ncclPutSignal(NULL, 1, ncclUint8, peer, window, 0, 0, 0, 0, comm, stream), "localbuff is NULL");
    BAD(ncclPutSignal(base, 1, ncclUint8, peer, NULL, 0, 0, 0, 0, comm, stream), "peerWin is NULL");
    BAD(ncclPutSignal(base, SIZE_MAX, ncclFloat, peer, window, 0, 0, 0, 0, comm, stream), "count");
    BAD(ncclPutSignal(base, 1, ncclNumTypes, peer, window, 0, 0, 0, 0, comm, stream), "datatype");
    BAD(ncclPutSignal(base, 1, ncclUint8, peer, window, 9, 1, 0, 0, comm, stream), "sigIdx is 1");
    BAD(ncclPutSignal(base, 1, ncclUint8, peer, window, 9, 0, 1, 0, comm, stream), "ctx is 1");
    BAD(ncclPutSignal(base, 1, ncclUint8, peer, window, 9, 0, 0, 1, comm, stream), "flags");
    BAD(ncclSignal(peer, 1, 0, 0, comm, stream), "sigIdx is 1");
    BAD(ncclSignal(peer, 0, -1, 0, comm, stream), "ctx is -1");
    BAD(ncclSignal(peer, 0, 0, 2, comm, stream), "flags");

    CHECK_NCCL(ncclGroupStart());
    CHECK_NCCL(window_put(context, area, 0, 64, peer, area, 100));
    BAD(signal_send(context, context->count), "peer is 3");
    BAD(ncclGroupEnd(), "peer is 3");
}

/* Had a refused call signalled or consumed a signal, the last wait would end early or never. */
static void window_calls(struct context *context)
{
    struct area area =
        window_area(context, MEMORY_LIBRARY, size_on(context->index), (uint64_t)context->index);
    struct area gone = window_area(context, MEMORY_LIBRARY, 64, 0);
    void *stale = gone.handle, *stream = context->stream;
    int next = (context->index + 1) % context->count, last = (context->index + 2) % context->count;

    window_retire(context, &gone);
    for (int peer = 0; peer < context->count; peer++)
        refused_puts(context, &area, peer);
    CHECK_REFUSED(ncclPutSignal(area.base, 1, ncclUint8, 0, stale, 0, 0, 0, 0, context->comm, stream),
                  ncclInvalidUsage, "deregistered");
    BAD(window_put(context, &area, 0, 1, -1, &area, 0), "peer is -1");
    BAD(ncclSignal(0, 0, 0, 0, NULL, stream), "comm is NULL");
    BAD(signals_await(context, 0, 0), "opCnt is 0");
    BAD(signals_await(context, 3, 1), "peer is 3");
    BAD(ncclWaitSignal(1, NULL, context->comm, stream), "signalDescs is NULL");
    BAD(ncclWaitSignal(0, &(ncclWaitSignalDesc_t){.opCnt = 1}, context->comm, stream), "nDesc is 0");
    BAD(ncclWaitSignal(2, (ncclWaitSignalDesc_t[]){{1, last, 0, 0}, {1, 0, 0, 1}}, context->comm, stream),
        "ctx is 1");

    area_expect(&area, area.size - 8, (uint64_t)last, 0, 8);
    for (int turn = 0; turn < context->count; turn++) {
        if (turn == context->index)
            CHECK_NCCL(window_put(context, &area, 0, 8, next, &area, size_on(next) - 8));
        if (turn == last) {
            CHECK_NCCL(signals_await(context, last, 1));
            context_wait(context);
            area_check(&area);
        }
    }
    window_retire(context, &area);
}

TEST_PLACED(arguments, calls_on_windows, comm_run, window_calls)
