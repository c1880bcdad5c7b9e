/* Keeps the cause of each thread's latest failure until a caller reports it or passes it on. */
#include "libclient/runtime/fault.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "ipc/limits.h"
#include "libclient/error.h"

static _Thread_local struct {
    ncclResult_t code;
    const char *system_call; /* or NULL */
    int system_error;
    char text[LIMIT_REASON_BYTES];
} fault;

bool fault_set(ncclResult_t code, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fault.text, sizeof fault.text, format, arguments);
    va_end(arguments);
    fault.code = code;
    fault.system_call = NULL;
    return false;
}

bool fault_from_errno(const char *call)
{
    int error = errno;
    char cause[128];
    fault_set(ncclSystemError, "%s: %s", call, strerror_r(error, cause, sizeof cause));
    fault.system_call = call;
    fault.system_error = error;
    return false;
}

const char *fault_text(void)
{
    return fault.text;
}

ncclResult_t fault_report(const char *action, ...)
{
    char text[256];
    va_list arguments;
    va_start(arguments, action);
    vsnprintf(text, sizeof text, action, arguments);
    va_end(arguments);

    if (!fault.system_call)
        return error_set(fault.code, "cannot %s: %s", text, fault.text);
    errno = fault.system_error;
    return error_from_errno("cannot %s: %s", text, fault.system_call);
}
