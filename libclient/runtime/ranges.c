/* Neither interface needs a library of ours: a profiler brings its own into the process. */
#include "libclient/runtime/ranges.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stddef.h>

#ifdef HAVE_NVTX
#include <nvtx3/nvToolsExt.h>

static nvtxDomainHandle_t domain;

/* NVTX loads the profiler that NVTX_INJECTION64_PATH names. The domain is NCCL's, since users filter by it.
 */
static bool nvtx_open(void)
{
    return (domain = nvtxDomainCreateA("NCCL")) != NULL;
}

static void nvtx_push(const char *name, uint64_t bytes)
{
    nvtxEventAttributes_t range = {.version = NVTX_VERSION,
                                   .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                   .payloadType =
                                       bytes ? NVTX_PAYLOAD_TYPE_UNSIGNED_INT64 : NVTX_PAYLOAD_UNKNOWN,
                                   .payload.ullValue = bytes,
                                   .messageType = NVTX_MESSAGE_TYPE_ASCII,
                                   .message.ascii = name};
    nvtxDomainRangePushEx(domain, &range);
}
#else
#define nvtx_open() false
#define nvtx_push(name, bytes) (void)(bytes)
#define nvtxDomainRangePop(domain) (void)0
#endif

bool ranges_are_off;

static bool has_nvtx, has_roctx;
static int (*roctx_push)(const char *name), (*roctx_pop)(void);

/* `rocprofv3 --marker-trace` preloads its ROCTX library. */
static void profilers_find(void)
{
    roctx_push = (int (*)(const char *))dlsym(RTLD_DEFAULT, "roctxRangePushA");
    roctx_pop = (int (*)(void))dlsym(RTLD_DEFAULT, "roctxRangePop");
    dlerror();
    has_roctx = roctx_push && roctx_pop;
    has_nvtx = nvtx_open();
    __atomic_store_n(&ranges_are_off, !has_nvtx && !has_roctx, __ATOMIC_RELAXED);
}

bool range_push(const char *name, uint64_t bytes)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, profilers_find);
    if (has_nvtx)
        nvtx_push(name, bytes);
    if (has_roctx)
        roctx_push(name);
    return has_nvtx || has_roctx;
}

void range_pop(void)
{
    if (has_roctx)
        roctx_pop();
    if (has_nvtx)
        nvtxDomainRangePop(domain);
}
