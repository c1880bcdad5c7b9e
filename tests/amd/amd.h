/* What the AMD tests share. Those on the HIP shim show emulation, not hardware. */
#pragma once

#include "tests/hip_shim/hip_shim.h"
#include "tests/registration/registration.h"

#define LENGTH(array) (sizeof(array) / sizeof *(array))

/* Of the HIP shim, once hip_shim_use() has loaded it. */
extern struct hip_shim {
    __typeof__(hip_shim_count) *count;
    __typeof__(hip_shim_calls) *calls;
    __typeof__(hip_shim_fail) *fail;
    __typeof__(hip_shim_fail_end) *fail_end;
} hip_shim;

/* Skips the test if the library was built without the hip back end. */
void hip_require(void);

/* Has the jobs that follow run on that version of the HIP shim, or skips the test. */
void hip_shim_use(const char *version);
/* The same on a version whose VMM the library can use, with that turned on. */
void hip_shim_use_vmm(void);

/* Waits until the process holds exactly that of the runtime's. `after` is for the message. */
void counts_await(struct hip_shim_counts expected, const char *after);

/* A small and a staged AllReduce, each eager and in a graph, and a send to the next rank. */
void context_exercise(struct context *context);
