/* The library's machine code needs its fences: on the emulator, results go wrong without any one kind. */
#include "tests/amd/amd.h"

TestSuite(fences, .timeout = TEST_SECONDS);

enum { EVENT_WRONG = 0, ROUNDS = 2 };

/*
 * Sums from the buffer's first half into the second, and at once back. Returns whether the result is right.
 * In a graph, HIP itself releases nothing to other GPUs between the calls.
 */
static bool sum_is_right(struct context *context, const struct buffer *buffer, uint32_t round)
{
    size_t count = buffer->size / 2 / sizeof(uint32_t), wrong = 0;
    uint32_t *values = malloc(buffer->size / 2), *in = (uint32_t *)buffer->base, *out = in + count;
    struct device_graph *graph;

    for (size_t index = 0; index < count; index++)
        values[index] = (uint32_t)index * round + (uint32_t)context->index;
    context_upload(context, in, values, buffer->size / 2);
    CHECK_DEVICE(device_capture_begin(context->stream));
    CHECK_NCCL(ncclAllReduce(in, out, count, ncclUint32, ncclSum, context->comm, context->stream));
    /* In halves, so that a rank reads what its peer has summed. */
    for (size_t first = 0; first < count; first += count / 2)
        CHECK_NCCL(ncclAllReduce(out + first, in + first, count / 2, ncclUint32, ncclSum, context->comm,
                                 context->stream));
    CHECK_DEVICE(device_capture_end(context->stream, &graph) && device_graph_launch(graph, context->stream));
    bool ended = context_settle(context, context->stream) == ncclSuccess;
    context_download(context, values, in, buffer->size / 2);
    for (size_t index = 0; index < count; index++)
        wrong += values[index] != 4 * (uint32_t)index * round + 2;
    device_graph_free(graph);
    free(values);
    return ended && !wrong;
}

/* Staging buffers are used several times in one call, and then the buffer is read in place. */
static void sums_run(struct context *context)
{
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, 4 * MIB);
    struct job *job = context->rank->job;

    for (uint32_t round = 1; round <= ROUNDS && !job_posted(job, EVENT_WRONG); round++) {
        if (round == 2) {
            buffer_register(context, &buffer);
            listing_await(buffer.base, "ready");
        }
        rank_barrier(context->rank);
        if (!sum_is_right(context, &buffer, round))
            job_post(job, EVENT_WRONG);
        rank_barrier(context->rank);
    }
    CHECK_EQ(job_posted(job, EVENT_WRONG) > 0, getenv("EMULATOR_DROP") != NULL);
    buffer_free(&buffer);
}

/* Ranks that are threads share one command processor, which makes their kernels run in step. */
static void sums_check(const char *dropped)
{
    hip_shim_use("6.3");
    setenv("NCCL_MAX_CTAS", "1", 1);
    setenv("NCCL_GRAPH_REGISTER", "0", 1);
    if (dropped)
        setenv("EMULATOR_DROP", dropped, 1);
    threads_run(2, sums_run);
}

Test(fences, with_all_of_them_results_are_right)
{
    sums_check(NULL);
}

Test(fences, without_write_backs_results_are_wrong)
{
    sums_check("buffer_wbl2");
}

Test(fences, without_invalidations_results_are_wrong)
{
    sums_check("buffer_inv");
}
