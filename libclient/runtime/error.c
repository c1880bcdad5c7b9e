/* Keeps the message of the latest failure, and implements ncclGetLastError and ncclGetErrorString. */
#include "libclient/runtime/error.h"

#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

#include "ipc/fork.h"
#include "ipc/log.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
FORK_RESET(lock);
static char last_error[ERROR_BYTES];
static _Thread_local char own_error[ERROR_BYTES];

ncclResult_t error_repeat(ncclResult_t code, const char *text)
{
    size_t length = strnlen(text, ERROR_BYTES - 1);
    memmove(own_error, text, length);
    own_error[length] = '\0';

    fork_resets_install();
    pthread_mutex_lock(&lock);
    memcpy(last_error, own_error, length + 1);
    pthread_mutex_unlock(&lock);
    return code;
}

const char *error_text(void)
{
    return own_error;
}

ncclResult_t error_set(ncclResult_t code, const char *format, ...)
{
    int saved_errno = errno;
    char text[ERROR_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);

    error_repeat(code, text);
    log_warn("%s", text);
    errno = saved_errno;
    return code;
}

/* The resource limits that can lie behind each errno. */
static const struct limit {
    int error;
    int resource;
    const char *name;
    const char *command;
} limits[] = {
    {EMFILE, RLIMIT_NOFILE, "RLIMIT_NOFILE", "ulimit -n"},
    {ETOOMANYREFS, RLIMIT_NOFILE, "RLIMIT_NOFILE", "ulimit -n"},
    {ENOMEM, RLIMIT_AS, "RLIMIT_AS", "ulimit -v"},
    {ENOMEM, RLIMIT_DATA, "RLIMIT_DATA", "ulimit -d"},
    {EFBIG, RLIMIT_FSIZE, "RLIMIT_FSIZE", "ulimit -f"},
    {EAGAIN, RLIMIT_NPROC, "RLIMIT_NPROC", "ulimit -u"},
};

static void limit_describe(int error, char *text, size_t size)
{
    for (size_t i = 0; i < sizeof limits / sizeof *limits; i++) {
        struct rlimit value;
        if (limits[i].error == error && getrlimit(limits[i].resource, &value) == 0 &&
            value.rlim_cur != RLIM_INFINITY) {
            snprintf(text, size, " (%s is %llu; `%s` raises it)", limits[i].name,
                     (unsigned long long)value.rlim_cur, limits[i].command);
            return;
        }
    }
}

ncclResult_t error_from_errno(const char *format, ...)
{
    int error = errno;
    char action[ERROR_BYTES - 256], cause[128], limit[96] = "";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(action, sizeof action, format, arguments);
    va_end(arguments);

    limit_describe(error, limit, sizeof limit);
    return error_set(ncclSystemError, "%s: %s%s", action, strerror_r(error, cause, sizeof cause), limit);
}

/* The caller gets its thread's own copy, which another thread's failure cannot rewrite under it. */
const char *ncclGetLastError(ncclComm_t comm)
{
    static _Thread_local char copy[ERROR_BYTES];
    (void)comm;
    fork_resets_install();
    pthread_mutex_lock(&lock);
    memcpy(copy, last_error, sizeof copy);
    pthread_mutex_unlock(&lock);
    return copy;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    static const char *const phrases[ncclNumResults] = {
        [ncclSuccess] = "no error",
        [ncclUnhandledCudaError] = "the GPU runtime failed (NCCL_DEBUG=WARN prints the cause)",
        [ncclSystemError] = "system error (NCCL_DEBUG=WARN prints the cause)",
        [ncclInternalError] = "internal error in Ferry (please report it, with a log from NCCL_DEBUG=INFO)",
        [ncclInvalidArgument] = "invalid argument (NCCL_DEBUG=WARN prints which)",
        [ncclInvalidUsage] = "invalid usage (NCCL_DEBUG=WARN prints the cause)",
        [ncclRemoteError] = "another rank ended or cannot be reached",
        [ncclInProgress] = "still in progress",
        [ncclTimeout] = "timed out",
    };
    return (unsigned)result < ncclNumResults ? phrases[result] : "unknown result code";
}
