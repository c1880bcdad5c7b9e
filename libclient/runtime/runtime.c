/* Chooses the back end, and keeps its devices. */
#include "libclient/runtime/runtime.h"

#include <errno.h>
#include <linux/futex.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "ipc/limits.h"
#include "ipc/log.h"
#include "ipc/settings.h"
#include "libclient/runtime/calls.h"
#include "libclient/runtime/error.h"
#include "libclient/runtime/exit_guard.h"
#include "libclient/runtime/library.h"

/* In the order in which `auto` tries them. */
static const struct binding {
    enum backend_choice choice;
    const char *name;
    const struct gpu_library *library;
    const struct gpu_calls *calls; /* NULL if it was not built */
} bindings[] = {
    {BACKEND_HIP, "hip", &library_hip, HIP_CALLS},
    {BACKEND_CUDA, "cuda", &library_cuda, CUDA_CALLS},
};

enum { BINDING_COUNT = sizeof bindings / sizeof *bindings };

const struct gpu_calls *gpu_calls;

static struct device devices[GPU_MAX_DEVICES];
static int device_count;
static ncclResult_t open_result;
static char open_failure[ERROR_BYTES];
static atomic_bool chosen, host_requested;

/* On `host`: the runtimes that are known to have no device, and whether the process has loaded another. */
static bool lacks_devices[BINDING_COUNT];
static atomic_bool beside_gpu_runtime;

static bool binding_open(const struct gpu_calls *calls)
{
    int count = 0;
    if (!calls)
        return cause_set(ncclSystemError, "this library was built without that back end");
    if (!calls->open(&count))
        return false;
    if (count < 1 || count > GPU_MAX_DEVICES)
        return cause_set(ncclSystemError, "the runtime has %d devices, and Ferry takes 1 to %d", count,
                         GPU_MAX_DEVICES);
    for (int i = 0; i < count; i++) {
        devices[i] = (struct device){.is_gpu = true, .backend = calls->name, .ordinal = i};
        if (!calls->describe(&devices[i]))
            return false;
        devices[i].vmm &= setting_is_set(SETTING_NCCL_CUMEM_ENABLE)
                              ? setting_int(SETTING_NCCL_CUMEM_ENABLE) != 0
                              : calls->vmm_by_default;
    }
    device_count = count;
    gpu_calls = calls;
    exit_guard_install();
    return true;
}

/* Call it after binding_open() has failed. If the runtime has or may have a GPU, the failure is an error:
 * this saves its message and returns true. */
static bool failure_matters(size_t index)
{
    const struct binding *binding = &bindings[index];
    char cause[2 * LIMIT_REASON_BYTES];
    int detail = 0;

    snprintf(cause, sizeof cause, "%s", cause_text());
    log_info(LOG_INIT, "not using the %s back end: %s", binding->name, cause);
    enum gpu_presence presence = library_find_gpus(binding->library, &detail);
    lacks_devices[index] = presence == GPU_NO_DEVICE;
    if (presence == GPU_NO_RUNTIME || presence == GPU_NO_DEVICE)
        return false;
    snprintf(open_failure, sizeof open_failure,
             presence == GPU_PRESENT ? "%s has %d GPU(s), but Ferry cannot use its %s back end: %s. %s"
                                     : "%s fails with error %d, and Ferry cannot use its %s back end: %s. %s",
             binding->library->stem, detail, binding->name, cause,
             binding->calls ? "If all buffers are host memory, set FERRY_BACKEND=host"
                            : "Build it (`make backends` says what is missing), or if all buffers are host "
                              "memory, set FERRY_BACKEND=host");
    return true;
}

/* The application's buffers come from the runtime that it has loaded, so try that one first, and never fall
 * back from it to another. Use `host` only if there is no GPU, since it would crash on device memory. */
static ncclResult_t backend_find(void)
{
    bool loaded[BINDING_COUNT];

    for (size_t i = 0; i < BINDING_COUNT; i++)
        loaded[i] = library_is_loaded(bindings[i].library);
    for (int pass = 0; pass < 2; pass++) {
        bool failed = false;
        for (size_t i = 0; i < BINDING_COUNT; i++) {
            if (loaded[i] != (pass == 0))
                continue;
            if (binding_open(bindings[i].calls))
                return ncclSuccess;
            failed |= failure_matters(i);
        }
        if (failed)
            return ncclSystemError;
    }
    return ncclSuccess;
}

static void backend_choose(void)
{
    enum backend_choice choice =
        host_requested ? BACKEND_HOST : (enum backend_choice)setting_int(SETTING_FERRY_BACKEND);

    chosen = true;
    if (choice == BACKEND_AUTO)
        open_result = backend_find();
    for (const struct binding *binding = bindings; binding < bindings + BINDING_COUNT; binding++) {
        if (choice == binding->choice && !binding_open(binding->calls)) {
            snprintf(open_failure, sizeof open_failure, "cannot use FERRY_BACKEND=%s: %s", binding->name,
                     cause_text());
            open_result = ncclSystemError;
        }
    }
    if (open_result != ncclSuccess)
        return;
    if (!gpu_calls) {
        devices[0] = (struct device){.backend = "host", .arch = "cpu"};
        device_count = 1;
    }
    log_info(LOG_INIT, "using the %s back end, with %d device(s)", devices[0].backend, device_count);
}

ncclResult_t runtime_open(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    char message[ERROR_BYTES];

    if (!chosen && settings_check(message, sizeof message) != 0)
        return error_set(ncclInvalidArgument, "%s", message);
    pthread_once(&once, backend_choose);
    return open_result == ncclSuccess ? ncclSuccess : error_set(open_result, "%s", open_failure);
}

ncclResult_t runtime_open_host(void)
{
    host_requested = true;
    return runtime_open();
}

void runtime_note_libraries(void)
{
    for (size_t i = 0; !gpu_calls && !beside_gpu_runtime && i < BINDING_COUNT; i++)
        if (!lacks_devices[i] && library_is_loaded(bindings[i].library))
            beside_gpu_runtime = true;
}

/* A futex requeue of no waiters only reads the word, and gives EFAULT where the CPU would fault. */
bool runtime_cannot_reach(const void *buffer)
{
    static uint32_t other;

    return atomic_load_explicit(&beside_gpu_runtime, memory_order_relaxed) &&
           syscall(SYS_futex, (uintptr_t)buffer & ~(uintptr_t)3, FUTEX_CMP_REQUEUE_PRIVATE, 0, 0L, &other,
                   0) < 0 &&
           errno == EFAULT;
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
        return cause_report("find the current device");
    return runtime_device(ordinal, device);
}

bool device_may_reach(const struct device *device, const unsigned char uuid[DEVICE_UUID_BYTES])
{
    const struct device *peer = device_by_uuid(uuid);
    int reachable = 0;
    if (!peer || memcmp(device->uuid, uuid, DEVICE_UUID_BYTES) == 0)
        return true;
    if (!exit_guard_enter())
        return false;
    bool answered = gpu_calls->peer_query(device->ordinal, peer->ordinal, &reachable);
    exit_guard_leave();
    return answered && reachable;
}

ncclResult_t device_enter(const struct device *device, struct device_scope *scope)
{
    *scope = (struct device_scope){0};
    if (!device->is_gpu)
        return ncclSuccess;
    scope->guarded = exit_guard_enter();
    if (scope->guarded && gpu_calls->enter(device->ordinal, scope))
        return ncclSuccess;
    device_leave(scope);
    return cause_report("use device %d", device->ordinal);
}

/* The mode is relaxed first, since entering a device for the first time makes its context. */
bool device_visit(const struct device *device, struct device_scope *scope)
{
    *scope = (struct device_scope){.capture_mode = GPU_CAPTURE_RELAXED};
    if (!device->is_gpu)
        return true;
    if (!(scope->guarded = exit_guard_enter()))
        return false;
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
    return device_visit(device, scope) ? ncclSuccess : cause_report("use device %d", device->ordinal);
}

void device_leave(const struct device_scope *scope)
{
    int mode = scope->capture_mode;
    if (scope->relaxed)
        gpu_calls->capture_mode_swap(&mode);
    if (scope->switched)
        gpu_calls->restore(scope->previous);
    if (scope->guarded)
        exit_guard_leave();
}
