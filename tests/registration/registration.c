/* Starts jobs, and makes buffers and cases. */
#include "tests/registration/registration.h"

#include <string.h>

struct script {
    void (*body)(struct context *context);
};

static void rank_main(struct rank *rank)
{
    struct context context = context_open(rank);

    ((const struct script *)rank->argument)->body(&context);
    if (context.comm)
        rank_barrier(rank); /* a rank that left early would show in the others' listings */
    context_close(&context);
}

/* The tests ask which buffers were read in place, and on a busy machine any rank may be late. */
__attribute__((constructor)) static void late_readers_allow(void)
{
    setenv("FERRY_ZERO_COPY_WAIT", "20", 0);
}

static void script_run(int ranks, void (*body)(struct context *context), bool threads)
{
    struct script script = {body};

    /* The defaults for GPUs on PCIe never read a peer's buffers. */
    setenv("NCCL_ALGO", "^push,ring", 0);
    job_finish(job_start(&(struct job_options){
        .ranks = ranks, .body = rank_main, .argument = &script, .seconds = RUN_SECONDS, .threads = threads}));
}

void ranks_run(int ranks, void (*body)(struct context *context))
{
    script_run(ranks, body, false);
}

void neighbours_run(int ranks, void (*body)(struct context *context))
{
    unsetenv("TEST_NODES");
    ranks_run(ranks, body);
}

void threads_run(int ranks, void (*body)(struct context *context))
{
    script_run(ranks, body, true);
}

static void vmm_probe(struct rank *rank)
{
    struct context context = context_open(rank);
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, 1);

    buffer_register(&context, &buffer);
    job_post(rank->job, strcmp(listing_await(buffer.base, "ready").kind, "vmm") == 0);
    buffer_free(&buffer);
    context_close(&context);
}

bool segments_are_shared(void)
{
    static int shared = -1;

    if (shared < 0 && device_probe() == DEVICE_HIP) {
        struct job *job = job_start(&(struct job_options){.ranks = 1, .body = vmm_probe});
        job_wait(job);
        shared = (int)job_posted(job, true);
        job_free(job);
    } else if (shared < 0) {
        shared = true;
    }
    return shared;
}

void packets_shrink(void)
{
    setenv("FERRY_PACKET_BYTES", "64", 1);
}

static void *buffer_take(const struct allocator *allocator, struct context *context, size_t bytes)
{
    const struct buffer *buffer = (const struct buffer *)allocator;

    (void)context;
    CHECKF(bytes <= buffer->size, "a case wants %zu bytes of a buffer of %zu", bytes, buffer->size);
    return buffer->base;
}

static struct buffer buffer_at(void *base, size_t size, enum memory_kind kind)
{
    return (struct buffer){.allocator.take = buffer_take, .base = base, .size = size, .kind = kind};
}

struct buffer buffer_of_segments(int count, size_t segment_size, uint64_t on_host)
{
    struct device_segment segments[DEVICE_RANGE_MAX_SEGMENTS];
    struct device_range range;
    size_t grain;

    CHECK_DEVICE(device_segment_granularity(&grain));
    for (int i = 0; i < count; i++)
        segments[i] = (struct device_segment){(segment_size + grain - 1) / grain * grain, on_host >> i & 1};
    CHECK_DEVICE(device_range_create(segments, count, &range));

    struct buffer buffer = buffer_at(range.base, range.size, MEMORY_SEGMENTS);
    buffer.range = range;
    return buffer;
}

struct buffer buffer_new(enum memory_kind kind, size_t size)
{
    void *base = NULL;

    if (kind == MEMORY_SEGMENTS)
        return buffer_of_segments(1, size, 0);
    if (kind == MEMORY_LIBRARY)
        CHECK_NCCL(ncclMemAlloc(&base, size));
    else
        CHECK_DEVICE(device_alloc(size, &base));
    return buffer_at(base, size, kind);
}

struct buffer buffer_view(const struct buffer *buffer, size_t offset, size_t size)
{
    CHECK(offset + size <= buffer->size);
    return buffer_at(buffer->base + offset, size, buffer->kind);
}

struct buffer buffer_half(const struct buffer *buffer, int which)
{
    size_t half = buffer->size / 2 & ~(size_t)255;

    return buffer_view(buffer, (size_t)which * half, half);
}

void buffer_free(struct buffer *buffer)
{
    if (buffer->kind == MEMORY_LIBRARY)
        CHECK_NCCL(ncclMemFree(buffer->base));
    else if (buffer->kind == MEMORY_PLAIN)
        device_free(buffer->base);
    else
        device_range_free(&buffer->range);
}

void *buffer_register(struct context *context, const struct buffer *buffer)
{
    void *handle = NULL;

    CHECK_NCCL(ncclCommRegister(context->comm, buffer->base, buffer->size, &handle));
    CHECK(handle);
    return handle;
}

ncclWindow_t buffer_window(struct context *context, const struct buffer *buffer)
{
    ncclWindow_t window = NULL;

    rank_note(context->rank, "making a window of %zu bytes", buffer->size);
    CHECK_NCCL(
        ncclCommWindowRegister(context->comm, buffer->base, buffer->size, &window, NCCL_WIN_COLL_SYMMETRIC));
    CHECK(window);
    return window;
}

size_t large_bytes(void)
{
    return (device_backend() == DEVICE_HOST ? 300 * KIB : 2100 * KIB) + 24;
}

size_t large_room(const struct context *context)
{
    return (size_t)context->count * (large_bytes() / KIB + 4) * KIB;
}

struct test_case case_between(enum collective collective, size_t bytes, const struct buffer *in,
                              const struct buffer *out)
{
    return (struct test_case){collective, ncclFloat32, ncclSum, .count = bytes / sizeof(float),
                              .allocators = {in ? &in->allocator : NULL, out ? &out->allocator : NULL}};
}

bool case_lends(struct context *context, const struct test_case *test)
{
    long long before = counter_total("zero_copy");

    case_check(context, test);
    return counter_total("zero_copy") > before;
}

bool halves_lend(struct context *context, const struct buffer *buffer)
{
    struct buffer in = buffer_half(buffer, 0), out = buffer_half(buffer, 1);
    struct test_case test = case_between(ALL_REDUCE, large_bytes(), &in, &out);

    return case_lends(context, &test);
}

struct device_graph *trial_capture(struct context *context, struct trial *trial)
{
    struct device_graph *graph = NULL;

    CHECK_DEVICE(device_capture_begin(context->stream));
    trial_enqueue(trial);
    CHECK_DEVICE(device_capture_end(context->stream, &graph));
    return graph;
}
