/* Chooses the back end, and keeps its devices. */
#include "libclient/runtime/runtime.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "ipc/limits.h"
#include "ipc/log.h"
#include "ipc/settings.h"
#include "libclient/error.h"
#include "libclient/runtime/calls.h"

/* In the order in which `auto` tries them. */
static const struct binding {
    enum backend_choice choice;
    const char *name;
    const struct gpu_calls *calls; /* NULL if it was not built */
} bindings[] = {
    {BACKEND_HIP, "hip", HIP_CALLS},
    {BACKEND_CUDA, "cuda", CUDA_CALLS},
};

const struct gpu_calls *gpu_calls;

static struct device devices[GPU_MAX_DEVICES];
static int device_count;
static ncclResult_t open_result;
static char open_failure[2 * LIMIT_REASON_BYTES];

static bool binding_open(const struct gpu_calls *calls)
{
    int count = 0;
    if (!calls)
        return fault_set(ncclSystemError, "this library was built without that back end");
    if (!calls->open(&count))
        return false;
    if (count < 1 || count > GPU_MAX_DEVICES)
        return fault_set(ncclSystemError, "the runtime has %d devices, and Ferry takes 1 to %d", count,
                         GPU_MAX_DEVICES);
    for (int i = 0; i < count; i++) {
        devices[i] = (struct device){.is_gpu = true, .backend = calls->name, .ordinal = i};
        if (!calls->describe(&devices[i]))
            return false;
        devices[i].vmm = devices[i].vmm && setting_int(SETTING_NCCL_CUMEM_ENABLE);
    }
    device_count = count;
    gpu_calls = calls;
    return true;
}

static void backend_choose(void)
{
    if (settings_check(open_failure, sizeof open_failure) != 0) {
        open_result = ncclInvalidArgument;
        return;
    }
    enum backend_choice choice = (enum backend_choice)setting_int(SETTING_FERRY_BACKEND);
    for (size_t i = 0; i < sizeof bindings / sizeof *bindings && !gpu_calls; i++) {
        const struct binding *binding = &bindings[i];
        if ((choice != BACKEND_AUTO && choice != binding->choice) || binding_open(binding->calls))
            continue;
        if (choice != BACKEND_AUTO) {
            snprintf(open_failure, sizeof open_failure, "cannot use FERRY_BACKEND=%s: %s", binding->name,
                     fault_text());
            open_result = ncclSystemError;
            return;
        }
        log_info(LOG_INIT, "not using the %s back end: %s", binding->name, fault_text());
    }
    if (!gpu_calls) {
        devices[0] = (struct device){.backend = "host", .arch = "cpu"};
        device_count = 1;
    }
    log_info(LOG_INIT, "using the %s back end, with %d device(s)", devices[0].backend, device_count);
}

ncclResult_t runtime_open(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, backend_choose);
    return open_result == ncclSuccess ? ncclSuccess : error_set(open_result, "%s", open_failure);
}

bool runtime_is_gpu(void)
{
    return gpu_calls != NULL;
}

int runtime_device_count(void)
{
    return device_count;
}

struct device *device_by_ordinal(int ordinal)
{
    return ordinal >= 0 && ordinal < device_count ? &devices[ordinal] : NULL;
}

struct device *device_by_uuid(const unsigned char uuid[DEVICE_UUID_BYTES])
{
    for (int i = 0; i < device_count; i++)
        if (memcmp(devices[i].uuid, uuid, DEVICE_UUID_BYTES) == 0)
            return &devices[i];
    return NULL;
}

ncclResult_t runtime_device(int ordinal, struct device **device)
{
    TRY(runtime_open());
    struct device *found = device_by_ordinal(!gpu_calls && ordinal > 0 ? 0 : ordinal);
    if (!found)
        return error_set(ncclInvalidArgument, "there is no device %d: the %s back end has %d", ordinal,
                         devices[0].backend, device_count);
    *device = found;
    return ncclSuccess;
}

ncclResult_t runtime_current_device(struct device **device)
{
    int ordinal = 0;
    TRY(runtime_open());
    if (gpu_calls && !gpu_calls->current(&ordinal))
        return fault_report("find the current device");
    return runtime_device(ordinal, device);
}

bool device_may_reach(const struct device *device, const unsigned char uuid[DEVICE_UUID_BYTES])
{
    const struct device *peer = device_by_uuid(uuid);
    int reachable = 0;
    if (!peer || memcmp(device->uuid, uuid, DEVICE_UUID_BYTES) == 0)
        return true;
    return gpu_calls->peer_query(device->ordinal, peer->ordinal, &reachable) && reachable;
}

ncclResult_t device_enter(const struct device *device, struct device_scope *scope)
{
    *scope = (struct device_scope){0};
    if (device->is_gpu && !gpu_calls->enter(device->ordinal, scope))
        return fault_report("use device %d", device->ordinal);
    return ncclSuccess;
}

/* The mode is relaxed first, since entering a device for the first time makes its context. */
bool device_visit(const struct device *device, struct device_scope *scope)
{
    *scope = (struct device_scope){.capture_mode = GPU_CAPTURE_RELAXED};
    if (!device->is_gpu)
        return true;
    scope->relaxed = gpu_calls->capture_mode_swap(&scope->capture_mode);
    if (!gpu_calls->enter(device->ordinal, scope)) {
        device_leave(scope);
        return false;
    }
    /* A driver may refuse a thread that has no context, and such a thread is capturing nothing itself. */
    if (!scope->relaxed)
        scope->relaxed = gpu_calls->capture_mode_swap(&scope->capture_mode);
    return true;
}

ncclResult_t device_enter_relaxed(const struct device *device, struct device_scope *scope)
{
    return device_visit(device, scope) ? ncclSuccess : fault_report("use device %d", device->ordinal);
}

void device_leave(const struct device_scope *scope)
{
    int mode = scope->capture_mode;
    if (scope->relaxed)
        gpu_calls->capture_mode_swap(&mode);
    if (scope->switched)
        gpu_calls->restore(scope->previous);
}
