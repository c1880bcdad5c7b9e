/* What surrounds every call: the machine's description, the lock, injected failures and the last error. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/standin/state.h"

enum { MAX_CALL_NAMES = 128 };

struct machine machine;
struct standin_counts counts;
_Thread_local struct thread self = {.initialised = true};
pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static struct {
    const char *name;
    uint64_t count;
} tallies[MAX_CALL_NAMES];

static struct injection {
    bool armed;
    const char *call, *failed;
    unsigned skipped;
} injection;

void standin_abort(const char *format, ...)
{
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    dprintf(STDERR_FILENO, "HIP stand-in, process %d: %s\n", getpid(), text);
    abort();
}

void *allocate(size_t size)
{
    void *memory = calloc(1, size);
    if (!memory)
        standin_abort("out of memory");
    return memory;
}

bool set_has(const struct set *set, const void *item)
{
    for (size_t i = set->count; i-- > 0;)
        if (set->items[i] == item)
            return true;
    return false;
}

bool set_add(struct set *set, void *item)
{
    if (set_has(set, item))
        return false;
    set->items = (void **)reallocarray((void *)set->items, set->count + 1, sizeof(void *));
    if (!set->items)
        standin_abort("out of memory");
    set->items[set->count++] = item;
    return true;
}

bool set_remove(struct set *set, const void *item)
{
    for (size_t i = 0; i < set->count; i++) {
        if (set->items[i] == item) {
            set->items[i] = set->items[--set->count];
            return true;
        }
    }
    return false;
}

void set_clear(struct set *set)
{
    free((void *)set->items);
    *set = (struct set){0};
}

static const char *variable_text(const char *name, const char *otherwise)
{
    const char *text = getenv(name);
    return text && *text ? text : otherwise;
}

static int variable_number(const char *name, const char *otherwise, int most)
{
    char *end;
    long number = strtol(variable_text(name, otherwise), &end, 10);
    if (*end || number < 0 || number > most)
        standin_abort("%s must be a number from 0 to %d", name, most);
    return (int)number;
}

static int version_read(void)
{
    char *end;
    long major = strtol(variable_text("STANDIN_VERSION", "7.12"), &end, 10);
    long minor = *end == '.' ? strtol(end + 1, &end, 10) : -1;
    if (*end || major < 6 || major > 7 || minor < 0 || minor > 99)
        standin_abort("STANDIN_VERSION must be a version of HIP 6 or 7, such as 6.3, 7.1 or 7.12");
    return (int)HIP_VERSION_OF(major, minor);
}

/* The list of visible devices ends at the first that does not exist. */
static void devices_choose(int present)
{
    const char *list = variable_text("HIP_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15");
    for (char *end; machine.device_count < present; list = end + (*end == ',')) {
        long physical = strtol(list, &end, 10);
        if (end == list || physical < 0 || physical >= present)
            return;
        machine.physical[machine.device_count++] = (int)physical;
    }
}

static void machine_read(void)
{
    machine = (struct machine){
        .version = version_read(),
        .multiprocessors = variable_number("STANDIN_MULTIPROCESSORS", "4", 304),
        .peers = variable_number("STANDIN_PEERS", "1", 1),
        .arch = variable_text("STANDIN_ARCH", "gfx90a"),
        .broken = variable_text("STANDIN_BROKEN", ""),
        .seed = (uint64_t)variable_number("STANDIN_SEED", "1", INT32_MAX),
        .late_signals = (uint32_t)variable_number("STANDIN_LATE_SIGNALS", "0", INT32_MAX),
    };
    devices_choose(variable_number("STANDIN_DEVICES", "2", MAX_DEVICES));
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
        return strcmp(machine.broken, name) == 0;
    if (injection.skipped-- > 0)
        return false;
    injection = (struct injection){.failed = name};
    return true;
}

void tally_add(const char *name)
{
    size_t row = 0;
    while (tallies[row].name && tallies[row].name != name)
        row++;
    tallies[row].name = name;
    tallies[row].count++;
}

hipError_t call_begin(const char *name)
{
    pthread_mutex_lock(&lock);
    if (!machine.version)
        machine_read();
    tally_add(name);
    if (!machine.device_count)
        return hipErrorNoDevice;
    return call_must_fail(name) ? hipErrorUnknown : hipSuccess;
}

/* Before HIP 7, a call that succeeds clears the last error. */
hipError_t call_end(hipError_t code)
{
    pthread_mutex_unlock(&lock);
    if (machine.version < HIP_VERSION_OF(7, 0) || (code != hipSuccess && code != hipErrorNotReady))
        self.last_error = code;
    return code;
}

hipError_t hipPeekAtLastError(void)
{
    return self.last_error;
}

hipError_t hipGetLastError(void)
{
    hipError_t code = self.last_error;
    self.last_error = hipSuccess;
    return code;
}

const char *hipGetErrorName(hipError_t hip_error)
{
#define NAMED(code)                                                                                          \
    case code:                                                                                               \
        return #code
    switch (hip_error) {
        NAMED(hipSuccess);
        NAMED(hipErrorHostMemoryAlreadyRegistered);
        NAMED(hipErrorHostMemoryNotRegistered);
        NAMED(hipErrorCapturedEvent);
        NAMED(hipErrorIllegalState);
        NAMED(hipErrorInvalidContext);
        NAMED(hipErrorInvalidDevice);
        NAMED(hipErrorInvalidDevicePointer);
        NAMED(hipErrorInvalidHandle);
        NAMED(hipErrorInvalidImage);
        NAMED(hipErrorInvalidValue);
        NAMED(hipErrorLaunchFailure);
        NAMED(hipErrorNoDevice);
        NAMED(hipErrorNotFound);
        NAMED(hipErrorNotReady);
        NAMED(hipErrorNotSupported);
        NAMED(hipErrorOutOfMemory);
        NAMED(hipErrorPeerAccessAlreadyEnabled);
        NAMED(hipErrorStreamCaptureInvalidated);
        NAMED(hipErrorStreamCaptureIsolation);
        NAMED(hipErrorStreamCaptureMerge);
        NAMED(hipErrorStreamCaptureUnjoined);
        NAMED(hipErrorStreamCaptureUnmatched);
        NAMED(hipErrorStreamCaptureUnsupported);
    default:
        return "hipErrorUnknown";
    }
}

const char *hipGetErrorString(hipError_t hipError)
{
    return hipError == hipErrorUnknown ? "injected by the stand-in" : hipGetErrorName(hipError);
}

struct standin_counts standin_count(void)
{
    pthread_mutex_lock(&lock);
    struct standin_counts now = counts;
    pthread_mutex_unlock(&lock);
    return now;
}

uint64_t standin_calls(const char *call)
{
    uint64_t count = 0;
    pthread_mutex_lock(&lock);
    for (size_t row = 0; tallies[row].name; row++)
        if (strcmp(tallies[row].name, call) == 0)
            count = tallies[row].count;
    pthread_mutex_unlock(&lock);
    return count;
}

void standin_fail(const char *call, unsigned skipped)
{
    pthread_mutex_lock(&lock);
    injection = (struct injection){.armed = true, .call = call, .skipped = skipped};
    pthread_mutex_unlock(&lock);
}

const char *standin_fail_end(void)
{
    pthread_mutex_lock(&lock);
    const char *failed = injection.failed;
    injection = (struct injection){0};
    pthread_mutex_unlock(&lock);
    return failed;
}
