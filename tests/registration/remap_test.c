/* Registered memory whose pages the application replaces without deregistering it. */
#include "tests/registration/registration.h"

#include <sys/mman.h>
#include <unistd.h>

TestSuite(remap, .timeout = TEST_SECONDS, .init = log_keep);

static void both_layouts_run(void (*body)(struct rank *rank))
{
    job_run_on(1, 2, body, NULL);
    job_run_on(2, 2, body, NULL);
}

/* The AllReduce shows a stale input within a node, and the transfer a stale input or output across nodes. */
static void halves_check(struct context *context, const struct buffer *buffer)
{
    struct buffer in = buffer_half(buffer, 0), out = buffer_half(buffer, 1);

    for (int which = 0; which < 2; which++) {
        struct test_case test = case_between(which ? ALL_REDUCE : SHIFT, in.size - 16 * KIB, &in, &out);
        test.root = 1;
        case_check(context, &test);
    }
}

/* Returns once the peers use it. */
static void *buffer_share(struct context *context, const struct buffer *buffer, bool as_window)
{
    void *handle = as_window ? (void *)buffer_window(context, buffer) : buffer_register(context, buffer);

    listing_await(buffer->base, "ready");
    rank_barrier(context->rank);
    halves_check(context, buffer);
    return handle;
}

static void buffer_unshare(struct context *context, void *handle, bool as_window)
{
    CHECK_NCCL(as_window ? ncclCommWindowDeregister(context->comm, handle)
                         : ncclCommDeregister(context->comm, handle));
    listings_await(NULL, 0);
}

static void one_segment(struct rank *rank)
{
    enum { SEGMENTS = 4 };
    struct context context = context_open(rank);
    struct buffer buffer = buffer_of_segments(SEGMENTS, MIB, 0);

    for (int round = 0; round < 2 * SEGMENTS; round++) {
        void *handle = buffer_share(&context, &buffer, round >= SEGMENTS);
        CHECK_DEVICE(device_range_replace(&buffer.range, round % SEGMENTS));
        halves_check(&context, &buffer);
        CHECK_EQ(log_count("drops the registration", NULL), round + 1);
        buffer_unshare(&context, handle, round >= SEGMENTS);
    }
    context_close(&context);
    buffer_free(&buffer);
}

Test(remap, eager_calls_notice_a_change_of_any_segment)
{
    SKIP_WITHOUT_SEGMENTS();
    both_layouts_run(one_segment);
}

enum change { NONE, OTHER_FILE, OTHER_OFFSET, PRIVATE_COPY, ANONYMOUS, CHANGES };

static int file_new(size_t size)
{
    int fd = memfd_create("test", MFD_CLOEXEC | MFD_ALLOW_SEALING);

    CHECK(fd >= 0 && ftruncate(fd, (off_t)size) == 0);
    return fd;
}

static char *file_map(char *address, size_t size, int flags, int fd, size_t offset)
{
    char *mapped =
        mmap(address, size, PROT_READ | PROT_WRITE, flags | (address ? MAP_FIXED : 0), fd, (off_t)offset);

    CHECK(mapped != MAP_FAILED);
    return mapped;
}

/* The buffer maps the first half of `fd`. NONE only splits the kernel's record of that. */
static void pages_change(enum change change, char *base, size_t offset, size_t size, int fd)
{
    int other = file_new(2 * MIB);

    if (change == NONE)
        CHECK(madvise(base + offset, size, MADV_DONTDUMP) == 0);
    else if (change == ANONYMOUS)
        file_map(base + offset, size, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    else
        file_map(base + offset, size, change == PRIVATE_COPY ? MAP_PRIVATE : MAP_SHARED,
                 change == OTHER_FILE ? other : fd, offset + (change == OTHER_OFFSET ? MIB : 0));
    close(other);
}

static void memfds(struct rank *rank)
{
    const size_t page = (size_t)getpagesize();
    const size_t parts[][2] = {{0, MIB}, {MIB / 4, page}, {3 * MIB / 4, page}};
    struct context context = context_open(rank);
    struct buffer model = buffer_new(MEMORY_PLAIN, MIB), buffer = model;

    for (int round = 0; round < CHANGES * 3; round++) {
        int fd = file_new(2 * MIB), drops = log_count("drops the registration", NULL);
        buffer.base = file_map(NULL, MIB, MAP_SHARED, fd, 0);
        void *handle = buffer_share(&context, &buffer, round % 2);
        pages_change((enum change)(round / 3), buffer.base, parts[round % 3][0], parts[round % 3][1], fd);
        halves_check(&context, &buffer);
        CHECK_EQ(log_count("drops the registration", NULL) - drops, round / 3 != NONE);
        buffer_unshare(&context, handle, round % 2);
        munmap(buffer.base, MIB);
        close(fd);
    }
    context_close(&context);
    buffer_free(&model);
}

Test(remap, eager_calls_notice_any_change_of_a_memfds_mapping)
{
    setenv("FERRY_BACKEND", "host", 1);
    both_layouts_run(memfds);
}

static void put_from_replaced(struct rank *rank)
{
    struct context context = context_open(rank);
    struct buffer source = buffer_new(MEMORY_SEGMENTS, MIB), target = buffer_new(MEMORY_LIBRARY, MIB);
    ncclWindow_t window = buffer_window(&context, &target);
    int peer = 1 - rank->index;

    for (int round = 0; round < 2; round++) {
        buffer_window(&context, &source);
        CHECK_DEVICE(device_range_replace(&source.range, 0));
        if (round == 0)
            CHECK_REFUSED(
                ncclPutSignal(source.base, 1, ncclInt8, peer, window, 0, 0, 0, 0, context.comm, NULL),
                ncclInvalidArgument, "replaced");
    }
    buffer_window(&context, &source);
    *source.base = 42;
    CHECK_NCCL(ncclPutSignal(source.base, 1, ncclInt8, peer, window, 0, 0, 0, 0, context.comm, NULL));
    CHECK_NCCL(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = 1, .peer = peer}, context.comm, NULL));
    CHECK_EQ(*target.base, 42);
    rank_barrier(rank);
    context_close(&context);
    buffer_free(&source);
    buffer_free(&target);
}

Test(remap, a_put_never_sends_a_windows_old_pages)
{
    setenv("FERRY_BACKEND", "host", 1);
    job_run_on(2, 2, put_from_replaced, NULL);
}
