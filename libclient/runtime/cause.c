/* Keeps the cause of each thread's latest failure until a caller reports it or passes it on. */
#include "libclient/runtime/cause.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "ipc/limits.h"
#include "libclient/runtime/error.h"

static _Thread_local struct {
    ncclResult_t code;
    const char *system_call; /* or NULL */
    int system_error;
    char text[LIMIT_REASON_BYTES];
} saved;

bool cause_set(ncclResult_t code, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(saved.text, sizeof saved.text, format, arguments);
    va_end(arguments);
    saved.code = code;
    saved.system_call = NULL;
    return false;
}

bool cause_from_errno(const char *call)
{
    int error = errno;
    char cause[128];
    cause_set(ncclSystemError, "%s: %s", call, strerror_r(error, cause, sizeof cause));
    saved.system_call = call;
    saved.system_error = error;
    return false;
}

const char *cause_text(void)
{
    return saved.text;
}

ncclResult_t cause_report(const char *action, ...)
{
    char text[256];
    va_list arguments;
    va_start(arguments, action);
    vsnprintf(text, sizeof text, action, arguments);
    va_end(arguments);

    if (!saved.system_call)
        return error_set(saved.code, "cannot %s: %s", text, saved.text);
    errno = saved.system_error;
    return error_from_errno("cannot %s: %s", text, saved.system_call);
}
