/*
 * The HIP shim is a layer over AMD's HIP 6.3 on emulated GPUs, for what that cannot show by itself: it fails
 * chosen calls, counts what a process holds, and acts as other versions and GPUs. docs/internals/amd.md lists
 * the variables that configure it, which it reads at its first call.
 */
#pragma once

#include <stdint.h>

#define HIP_SHIM_API __attribute__((visibility("default")))

/* What the process holds now. */
struct hip_shim_counts {
    int allocations; /* physical ones, imported too */
    int mappings;    /* pinned ranges too */
    int reservations;
    int streams, events, graphs, user_objects;
};

HIP_SHIM_API struct hip_shim_counts hip_shim_count(void);

/* How often the process has made a call, or launched a kernel of that name. */
HIP_SHIM_API uint64_t hip_shim_calls(const char *call);

/*
 * Has one call fail with hipErrorUnknown: the next of that name, or of any name for NULL, after `skipped`
 * have passed. Without a name it spares calls that only give something back or concern a thread's state.
 */
HIP_SHIM_API void hip_shim_fail(const char *call, unsigned skipped);

/* Withdraws that order. Returns the name of the call that has failed, or NULL if none has. */
HIP_SHIM_API const char *hip_shim_fail_end(void);
