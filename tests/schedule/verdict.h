/* What the checker makes of a run. It stops at the first fault. */
#pragma once

#include <setjmp.h>

enum fault {
    FAULT_NONE,
    FAULT_DEADLOCK,
    FAULT_RACE,
    FAULT_BOUNDS, /* or alignment */
    FAULT_RESULT,
    FAULT_STALE_FLAG,
    FAULT_UNNOTICED, /* a rank did not compare its call with its peers', or drew the wrong conclusion */
};

struct verdict {
    enum fault fault;
    char reason[400];
    jmp_buf escape;
};

__attribute__((noreturn, format(printf, 3, 4))) void verdict_reject(struct verdict *verdict, enum fault fault,
                                                                    const char *format, ...);
