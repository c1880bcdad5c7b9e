/* How the client reports a failure: once, where its cause is found. */
#pragma once

#include "nccl.h"

enum { ERROR_BYTES = 1024 };

/* Keeps the text for ncclGetLastError(), logs it as a warning, and returns `code`. */
__attribute__((format(printf, 2, 3))) ncclResult_t error_set(ncclResult_t code, const char *format, ...);

/* As error_set(ncclSystemError, ...), adding errno's text and, if a resource limit was hit, its name and
 * value. */
__attribute__((format(printf, 1, 2))) ncclResult_t error_from_errno(const char *format, ...);

/* The text of this thread's latest failure. */
const char *error_text(void);

/* As error_set(), without logging: for a failure that was reported earlier, or on another thread. */
ncclResult_t error_repeat(ncclResult_t code, const char *text);

/* Returns early with a failure that has been reported. Only for functions that have nothing to clean up. */
#define TRY(call)                                                                                            \
    do {                                                                                                     \
        ncclResult_t tried = (call);                                                                         \
        if (tried != ncclSuccess)                                                                            \
            return tried;                                                                                    \
    } while (0)

/* Returns early with "CALL: ARGUMENT is NULL". */
#define REQUIRE_NOT_NULL(call, argument)                                                                     \
    do {                                                                                                     \
        if (!(argument))                                                                                     \
            return error_set(ncclInvalidArgument, "%s: " #argument " is NULL", call);                        \
    } while (0)
