/*
 * The stand-in is a layer over AMD's HIP 6.3 on emulated GPUs, for what that cannot show by itself: it fails
 * chosen calls, counts what a process holds, and acts as other versions and GPUs. docs/internals/amd.md lists
 * the variables that configure it, which it reads at its first call.
 */
#pragma once

#include <stdint.h>

#define STANDIN_API __attribute__((visibility("default")))

/* What the process holds now. */
struct standin_counts {
    int allocations; /* physical ones, imported too */
    int mappings;    /* pinned ranges too */
    int reservations;
    int streams, events, graphs, user_objects;
};

STANDIN_API struct standin_counts standin_count(void);

/* How often the process has made a call, or launched a kernel of that name. */
STANDIN_API uint64_t standin_calls(const char *call);

/*
 * Has one call fail with hipErrorUnknown: the next of that name, or of any name for NULL, after `skipped`
 * have passed. Without a name it spares calls that only give something back or concern a thread's state.
 */
STANDIN_API void standin_fail(const char *call, unsigned skipped);

/* Withdraws that order. Returns the name of the call that has failed, or NULL if none has. */
STANDIN_API const char *standin_fail_end(void);
