/* What surrounds every call: loading AMD's runtime, injected failures and the last error. */
#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/hip_shim/state.h"

enum { MAX_CALL_NAMES = 256 };

struct settings settings;
struct hip_shim_counts counts;
pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void *runtime;
static _Thread_local hipError_t last_error;

static struct tally {
    char *name;
    uint64_t count;
} tallies[MAX_CALL_NAMES];

static struct injection {
    bool armed;
    const char *call, *failed;
    unsigned skipped;
} injection;

void hip_shim_abort(const char *format, ...)
{
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    dprintf(STDERR_FILENO, "HIP shim, process %d: %s\n", getpid(), text);
    abort();
}

void *allocate(size_t size)
{
    void *memory = calloc(1, size);
    if (!memory)
        hip_shim_abort("out of memory");
    return memory;
}

static const char *variable_text(const char *name, const char *otherwise)
{
    const char *text = getenv(name);
    return text && *text ? text : otherwise;
}

static int version_read(void)
{
    char *end;
    long major = strtol(variable_text("HIP_SHIM_VERSION", "7.14"), &end, 10);
    long minor = *end == '.' ? strtol(end + 1, &end, 10) : -1;
    if (*end || major < 6 || major > 7 || minor < 0 || minor > 99)
        hip_shim_abort("HIP_SHIM_VERSION must be a version of HIP 6 or 7, such as 6.3, 7.1 or 7.14");
    return (int)HIP_VERSION_OF(major, minor);
}

/* libruntime.so is the emulator, linked to AMD's HIP. RTLD_DEEPBIND puts it ahead of libc for those
 * libraries. */
static void runtime_load(void)
{
    char own[PATH_MAX], path[PATH_MAX];
    Dl_info library;

    settings = (struct settings){
        .version = version_read(),
        .arch = variable_text("HIP_SHIM_ARCH", "gfx942"),
        .broken = variable_text("HIP_SHIM_BROKEN", ""),
        .coarse = variable_text("HIP_SHIM_COARSE", ""),
    };
    setenv("HSA_ENABLE_SDMA", "0", 1);
    setenv("EMULATOR_GPUS", "2", 0);
    dladdr((void *)&runtime, &library);
    snprintf(own, sizeof(own), "%s", library.dli_fname);
    snprintf(path, sizeof(path), "%s/libruntime.so", dirname(own));
    if (!(runtime = dlopen(path, RTLD_NOW | RTLD_DEEPBIND)))
        hip_shim_abort("%s", dlerror());
}

static void runtime_require(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, runtime_load);
}

void *real_function(const char *name)
{
    runtime_require();
    void *function = dlsym(runtime, name);
    if (!function)
        hip_shim_abort("AMD's runtime has no %s", name);
    return function;
}

static bool call_undoes(const char *name)
{
    static const char *const verbs[] = {"Free",       "Release", "Destroy",  "Unmap",
                                        "Unregister", "Close",   "Exchange", "SetDevice"};
    for (size_t i = 0; i < sizeof(verbs) / sizeof(*verbs); i++)
        if (strstr(name, verbs[i]))
            return true;
    return strcmp(name, "hipGetDevice") == 0;
}

static bool call_must_fail(const char *name)
{
    if (!injection.armed || (injection.call ? strcmp(injection.call, name) != 0 : call_undoes(name)))
        return strcmp(settings.broken, name) == 0;
    if (injection.skipped-- > 0)
        return false;
    injection = (struct injection){.failed = name};
    return true;
}

/* The row of that name, or else the first free one. */
static struct tally *tally_find(const char *name)
{
    struct tally *tally = tallies;
    while (tally->name && strcmp(tally->name, name) != 0)
        if (++tally == tallies + MAX_CALL_NAMES)
            hip_shim_abort("more than %d calls and kernels are in use", MAX_CALL_NAMES);
    return tally;
}

void tally_add(const char *name)
{
    pthread_mutex_lock(&lock);
    struct tally *tally = tally_find(name);
    if (!tally->name)
        tally->name = strdup(name);
    tally->count++;
    pthread_mutex_unlock(&lock);
}

void count_add(int *count, int change)
{
    pthread_mutex_lock(&lock);
    *count += change;
    pthread_mutex_unlock(&lock);
}

hipError_t call_begin(const char *name)
{
    runtime_require();
    tally_add(name);
    pthread_mutex_lock(&lock);
    bool fails = call_must_fail(name);
    pthread_mutex_unlock(&lock);
    return fails ? hipErrorUnknown : hipSuccess;
}

/* Before HIP 7, a call that succeeds clears the last error. */
hipError_t call_end(hipError_t code)
{
    if (settings.version < HIP_VERSION_OF(7, 0) || (code != hipSuccess && code != hipErrorNotReady))
        last_error = code;
    return code;
}

hipError_t hipPeekAtLastError(void)
{
    return last_error;
}

hipError_t hipGetLastError(void)
{
    hipError_t code = last_error;
    last_error = hipSuccess;
    return code;
}

const char *hipGetErrorName(hipError_t hip_error)
{
    return REAL(hipGetErrorName)(hip_error);
}

const char *hipGetErrorString(hipError_t hipError)
{
    return REAL(hipGetErrorString)(hipError);
}

struct hip_shim_counts hip_shim_count(void)
{
    pthread_mutex_lock(&lock);
    struct hip_shim_counts now = counts;
    pthread_mutex_unlock(&lock);
    return now;
}

uint64_t hip_shim_calls(const char *call)
{
    pthread_mutex_lock(&lock);
    uint64_t count = tally_find(call)->count;
    pthread_mutex_unlock(&lock);
    return count;
}

void hip_shim_fail(const char *call, unsigned skipped)
{
    pthread_mutex_lock(&lock);
    injection = (struct injection){.armed = true, .call = call, .skipped = skipped};
    pthread_mutex_unlock(&lock);
}

const char *hip_shim_fail_end(void)
{
    pthread_mutex_lock(&lock);
    const char *failed = injection.failed;
    injection = (struct injection){0};
    pthread_mutex_unlock(&lock);
    return failed;
}
