/* The cause of this thread's latest failure in the runtime and memory layers, kept like errno. It is not
 * reported at once, because only the caller knows whether the failure is an error or has a fallback. */
#pragma once

#include <stdbool.h>

#include "nccl.h"

/* These save a cause, and return false. */
__attribute__((format(printf, 2, 3))) bool cause_set(ncclResult_t code, const char *format, ...);
bool cause_from_errno(const char *call);

const char *cause_text(void);

/* Reports "cannot ACTION: CAUSE" through error.h, and returns the cause's code. */
__attribute__((format(printf, 1, 2))) ncclResult_t cause_report(const char *action, ...);
