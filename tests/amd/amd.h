/* What the AMD tests share. Those on the stand-in for HIP's runtime show emulation, not hardware. */
#pragma once

#include "tests/registration/registration.h"
#include "tests/standin/standin.h"

#define LENGTH(array) (sizeof(array) / sizeof *(array))

/* Of the stand-in, once standin_use() has loaded it. */
extern struct standin {
    __typeof__(standin_count) *count;
    __typeof__(standin_calls) *calls;
    __typeof__(standin_fail) *fail;
    __typeof__(standin_fail_end) *fail_end;
} standin;

/* Skips the test if the library was built without the hip back end. */
void hip_require(void);

/* Has the jobs that follow run on that version of the stand-in, or skips the test. */
void standin_use(const char *version);
/* The same on a version whose VMM the library can use, with that turned on. */
void standin_use_vmm(void);

/* Waits until the process holds exactly that of the runtime's. `after` is for the message. */
void counts_await(struct standin_counts expected, const char *after);

/* A small and a staged AllReduce, each eager and in a graph, and a send to the next rank. */
void context_exercise(struct context *context);
