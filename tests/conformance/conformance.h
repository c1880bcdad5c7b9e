/* What the conformance tests share. A process pays about a second for a GPU context, so one test runs many
 * checks in one job, and a failure names its case. */
#pragma once

#include "tests/support/random.h"
#include "tests/support/trial.h"

#include <criterion/criterion.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define KIB ((size_t)1024)
#define MIB (1024 * KIB)

#define SKIP_IF(condition, reason)                                                                           \
    do {                                                                                                     \
        if (condition)                                                                                       \
            cr_skip_test(reason);                                                                            \
    } while (0)
#define SKIP_ON_HOST(reason) SKIP_IF(device_probe() == DEVICE_HOST, reason)
#define SKIP_ON_GPU(reason) SKIP_IF(device_probe() != DEVICE_HOST, reason)
#define SKIP_STOPS_ON_GPU() SKIP_ON_GPU("stopping a process does not stop its kernels")

/* Generous, for ranks that take turns on one GPU. The job's deadline comes first, as it can say more. */
enum { JOB_SECONDS = 240, TEST_SECONDS = JOB_SECONDS + 10 };

static inline bool on_gpu(void)
{
    return device_backend() != DEVICE_HOST;
}

void processes_run(int ranks, void (*body)(struct rank *rank));
void nodes_run(int nodes, int ranks, void (*body)(struct rank *rank));

/* A case of about `bytes` a block, and at least one element. Placement, root and data are drawn. */
struct test_case case_draw(struct random *random, int ranks, enum collective collective, unsigned type,
                           unsigned op, size_t bytes);
/* The same with the collective, type and operator drawn too, and up to `bytes`. */
struct test_case case_draw_any(struct random *random, int ranks, size_t bytes);

/* A small and a large AllReduce, and a send to the next rank. */
void context_exercise(struct context *context);

/* Aborts the communicator, and closes the context. */
void context_abort(struct context *context);

/* From ncclMemAlloc. Checking that it holds only `byte` needs the host back end. */
char *registered_buffer(const struct context *context, size_t bytes);
void buffer_expect(const char *buffer, size_t bytes, int byte);

/* Calls an AllReduce of one element, whose result is of no interest. */
ncclResult_t element_sum(struct context *context, ncclDataType_t type);

/* On a GPU, keeps the stream busy for a moment, so that work which should wait for it would overtake it. */
void stream_delay(struct context *context, void *stream);

/* A call fails by itself on host. On a GPU it may succeed, and then its communicator fails. */
ncclResult_t outcome_await(struct context *context, ncclResult_t result);
