/* Starts jobs and draws cases. */
#include "tests/conformance/conformance.h"

#include "tests/support/clock.h"
#include "tests/support/reference.h"

void processes_run(int ranks, void (*body)(struct rank *rank))
{
    job_finish(job_start(&(struct job_options){.ranks = ranks, .body = body, .seconds = JOB_SECONDS}));
}

void nodes_run(int nodes, int ranks, void (*body)(struct rank *rank))
{
    job_finish(job_start(
        &(struct job_options){.ranks = ranks, .body = body, .seconds = JOB_SECONDS, .nodes = nodes}));
}

struct test_case case_draw(struct random *random, int ranks, enum collective collective, unsigned type,
                           unsigned op, size_t bytes)
{
    size_t element = element_format(type)->bytes;
    struct test_case test = {collective, type, op, .count = (bytes + element - 1) / element};
    test.root = (int)random_below(random, ranks);
    test.peer = (int)random_below(random, ranks);
    /* Where in place leaves the contents undefined, it checks little. */
    test.in_place = random_below(random, collective < ALL_TO_ALL ? 2 : 8) == 0;
    test.alignment = random_below(random, ALIGNMENTS);
    test.data = case_reduces(&test) ? DATA_ORDINARY : DATA_ANY_BITS;
    return test;
}

struct test_case case_draw_any(struct random *random, int ranks, size_t bytes)
{
    enum collective collective = random_below(random, COLLECTIVES);
    unsigned type = random_below(random, ncclNumTypes);
    unsigned op = random_below(random, OPERATORS);
    return case_draw(random, ranks, collective, type, op, random_size(random, 1, bytes));
}

void context_exercise(struct context *context)
{
    case_check(context, &(struct test_case){ALL_REDUCE, ncclFloat32, .count = 7});
    case_check(context, &(struct test_case){ALL_REDUCE, ncclInt32, .count = 150001});
    case_check(context, &(struct test_case){SHIFT, ncclUint8, .count = 1001, .root = 1 % context->count});
}

void context_abort(struct context *context)
{
    CHECK_NCCL(ncclCommAbort(context->comm));
    context->comm = NULL;
    context_close(context);
}

char *registered_buffer(const struct context *context, size_t bytes)
{
    void *buffer, *handle;
    CHECK_NCCL(ncclMemAlloc(&buffer, bytes));
    CHECK_NCCL(ncclCommRegister(context->comm, buffer, bytes, &handle));
    return buffer;
}

void buffer_expect(const char *buffer, size_t bytes, int byte)
{
    for (size_t at = 0; at < bytes; at++)
        CHECKF(buffer[at] == byte, "byte %zu is %d, not %d", at, buffer[at], byte);
}

ncclResult_t element_sum(struct context *context, ncclDataType_t type)
{
    void *element = context_take(context, 8);
    ncclResult_t result = ncclAllReduce(element, element, 1, type, ncclSum, context->comm, context->stream);
    context_give(context, element);
    return result;
}

/* The memory goes back while it is still being copied, so trials that follow must be smaller. */
void stream_delay(struct context *context, void *stream)
{
    if (!on_gpu())
        return;
    char *memory = context_take(context, 256 * MIB);
    for (int i = 0; i < 8; i++)
        CHECK_DEVICE(device_copy_async(memory, memory + 128 * MIB, 128 * MIB, stream));
    context_give(context, memory);
}

ncclResult_t outcome_await(struct context *context, ncclResult_t result)
{
    for (double deadline = clock_now() + 30; on_gpu() && !result && clock_now() < deadline;
         clock_sleep(0.001))
        CHECK_NCCL(ncclCommGetAsyncError(context->comm, &result));
    return result;
}
