/* What the registration tests share. They use the public API alone, and run on any back end. */
#pragma once

#include "tests/registration/observe.h"
#include "tests/support/random.h"
#include "tests/support/trial.h"

#include <criterion/criterion.h>
#include <stdlib.h>

#define KIB ((size_t)1024)
#define MIB (1024 * KIB)

#define SKIP_ON_HOST(reason)                                                                                 \
    do {                                                                                                     \
        if (device_probe() == DEVICE_HOST)                                                                   \
            cr_skip_test(reason);                                                                            \
    } while (0)

enum { RUN_SECONDS = 240, TEST_SECONDS = RUN_SECONDS + 10 };

/* Runs `body` in that many processes, each with its rank of one communicator. */
void ranks_run(int ranks, void (*body)(struct context *context));
/* The same whatever TEST_NODES says, for a test that counts on every rank mapping every other's buffers. */
void neighbours_run(int ranks, void (*body)(struct context *context));
void threads_run(int ranks, void (*body)(struct context *context));

/* False where the library does not trust the runtime's VMM. A test asks first, and its ranks may then too. */
bool segments_are_shared(void);

#define SKIP_WITHOUT_SEGMENTS()                                                                              \
    do {                                                                                                     \
        if (!segments_are_shared())                                                                          \
            cr_skip_test("the library shares no VMM memory under this release of HIP");                      \
    } while (0)

/* Before a job: messages of a few KiB then take the path of large ones, on which buffers can be lent. */
void packets_shrink(void);

enum memory_kind {
    MEMORY_LIBRARY,  /* ncclMemAlloc() */
    MEMORY_PLAIN,    /* cudaMalloc(), hipMalloc() or malloc() */
    MEMORY_SEGMENTS, /* VMM, or memfds */
    MEMORY_KINDS,
};

/* Memory, or a view of some. As a case's allocator it gives the case its start. */
struct buffer {
    struct allocator allocator;
    char *base;
    size_t size;
    enum memory_kind kind;
    struct device_range range;
};

struct buffer buffer_new(enum memory_kind kind, size_t size);
/* Bit i of `on_host` locates segment i in host memory. */
struct buffer buffer_of_segments(int count, size_t segment_size, uint64_t on_host);
struct buffer buffer_view(const struct buffer *buffer, size_t offset, size_t size);
struct buffer buffer_half(const struct buffer *buffer, int which);
void buffer_free(struct buffer *buffer);

void *buffer_register(struct context *context, const struct buffer *buffer);
ncclWindow_t buffer_window(struct context *context, const struct buffer *buffer);

/* Bytes of a block that no back end sends as packets, even in slices, and a buffer that holds any such case.
 */
size_t large_bytes(void);
size_t large_room(const struct context *context);

/* A float sum of `bytes` a block between these buffers, of which NULL stands for plain memory. */
struct test_case case_between(enum collective collective, size_t bytes, const struct buffer *in,
                              const struct buffer *out);

/* Checks a case, and tells whether peers read any buffer of this process in place. */
bool case_lends(struct context *context, const struct test_case *test);

/* The same for a large AllReduce from the first half of `buffer` into the second. */
bool halves_lend(struct context *context, const struct buffer *buffer);

/* A graph of the trial's call. */
struct device_graph *trial_capture(struct context *context, struct trial *trial);
