/* What can be shared, what is staged and why, and the switches and log lines that go with it. */
#include "tests/registration/registration.h"

#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

TestSuite(memory, .timeout = TEST_SECONDS, .init = log_keep);

/* Registers a buffer, uses it, and checks that ferryctl, the counters and the log agree on its state. */
static struct listing buffer_check(struct context *context, const struct buffer *buffer, bool shared)
{
    int offered = log_count("IPC register buffer", NULL), reused = log_count("IPC reuse buffer", NULL);
    int failed = log_count("failed to IPC register", NULL);
    void *handle = buffer_register(context, buffer);

    CHECK_EQ(log_count("IPC register buffer", NULL) - offered, shared);
    struct listing listing = listing_await(buffer->base, shared ? "ready" : "staged");
    CHECK_EQ(listing.size, buffer->size);
    CHECK_EQ(*listing.reason != '\0', !shared);
    CHECK_EQ(log_count("IPC reuse buffer", NULL), reused);

    CHECK_EQ(halves_lend(context, buffer), shared);
    CHECK_EQ(log_count("IPC reuse buffer", NULL) - reused, 2 * shared);
    CHECK_EQ(log_count("failed to IPC register", NULL) - failed, !shared);
    CHECK(shared || log_count("failed to IPC register", listing.reason) > 0);
    CHECK_NCCL(ncclCommDeregister(context->comm, handle));
    listings_await(NULL, 0);
    return listing;
}

static struct listing kind_check(struct context *context, enum memory_kind kind, bool shared)
{
    struct buffer buffer = buffer_new(kind, 2 * large_room(context));
    struct listing listing = buffer_check(context, &buffer, shared);

    buffer_free(&buffer);
    return listing;
}

static void every_kind(struct context *context)
{
    CHECK_EQ(kind_check(context, MEMORY_LIBRARY, true).segments, 1);
    kind_check(context, MEMORY_SEGMENTS, segments_are_shared());
    kind_check(context, MEMORY_PLAIN, device_backend() != DEVICE_HOST);
    CHECK_EQ(log_count("NET register", NULL) + log_count("NET reuse", NULL), 0);
    CHECK_EQ(device_take_last_error(), 0);
}

Test(memory, every_kind)
{
    segments_are_shared();
    neighbours_run(3, every_kind);
}

static void mapping_check(struct context *context, unsigned memfd_flags, int map_flags, bool stays_open)
{
    struct buffer model = buffer_new(MEMORY_PLAIN, 2 * large_room(context)), buffer = model;
    int fd = memfd_create("test", MFD_CLOEXEC | memfd_flags);

    CHECK(fd >= 0 && ftruncate(fd, (off_t)buffer.size) == 0);
    buffer.base = mmap(NULL, buffer.size, PROT_READ | PROT_WRITE, map_flags, fd, 0);
    CHECK(buffer.base != MAP_FAILED);
    if (!stays_open)
        close(fd);
    buffer_check(context, &buffer, memfd_flags && map_flags == MAP_SHARED && stays_open);
    munmap(buffer.base, buffer.size);
    if (stays_open)
        close(fd);
    buffer_free(&model);
}

static void memfds(struct context *context)
{
    mapping_check(context, MFD_ALLOW_SEALING, MAP_SHARED, true);
    mapping_check(context, MFD_ALLOW_SEALING, MAP_SHARED, false);
    mapping_check(context, MFD_ALLOW_SEALING, MAP_PRIVATE, true);
    mapping_check(context, 0, MAP_SHARED, true);
}

Test(memory, a_memfd_must_be_shared_sealable_and_open)
{
    setenv("FERRY_BACKEND", "host", 1);
    ranks_run(2, memfds);
}

/* The AllReduce runs over `bytes` in the middle of each half. */
static void segments_check(struct context *context, int count, size_t segment_size, size_t bytes, int spanned)
{
    struct buffer buffer = buffer_of_segments(count, segment_size, 0);
    size_t half = buffer.size / 2, skip = (half - bytes) / 2;
    struct buffer in = buffer_view(&buffer, skip, bytes), out = buffer_view(&buffer, half + skip, bytes);
    struct test_case test = case_between(ALL_REDUCE, bytes, &in, &out);
    void *handle = buffer_register(context, &buffer);
    char phrase[32];

    in.allocator.exact = out.allocator.exact = true;
    snprintf(phrase, sizeof(phrase), "numSegments %d", count);
    CHECK_EQ(log_count("IPC register buffer", phrase), 1);
    CHECK_EQ(listing_await(buffer.base, "ready").segments, count);
    CHECK(case_lends(context, &test));
    snprintf(phrase, sizeof(phrase), "numSegments %d", spanned);
    CHECK_EQ(log_count("IPC reuse buffer", phrase), 2);
    CHECK_NCCL(ncclCommDeregister(context->comm, handle));
    buffer_free(&buffer);
}

static void several_segments(struct context *context)
{
    segments_check(context, 8, 32 * MIB, 128 * MIB, 4);
    segments_check(context, 4, 128 * MIB, 8 * MIB, 2);
}

Test(memory, ranges_of_several_segments)
{
    SKIP_WITHOUT_SEGMENTS();
    ranks_run(2, several_segments);
}

static void multi_segment_off(struct context *context)
{
    struct buffer buffer = buffer_of_segments(4, large_room(context), 0);

    CHECK_CONTAINS(buffer_check(context, &buffer, false).reason, "NCCL_MULTI_SEGMENT_REGISTER");
    kind_check(context, MEMORY_SEGMENTS, true);
    buffer_free(&buffer);
}

Test(memory, multi_segment_register_off)
{
    SKIP_WITHOUT_SEGMENTS();
    setenv("NCCL_MULTI_SEGMENT_REGISTER", "0", 1);
    ranks_run(2, multi_segment_off);
}

static void local_off(struct context *context)
{
    struct test_case captured = case_between(ALL_REDUCE, large_bytes(), NULL, NULL);

    CHECK_CONTAINS(kind_check(context, MEMORY_LIBRARY, false).reason, "NCCL_LOCAL_REGISTER");
    captured.replays = 3;
    CHECK(!case_lends(context, &captured));
    CHECK_EQ(log_count("IPC register buffer", NULL), 0);
}

Test(memory, local_register_off)
{
    setenv("NCCL_LOCAL_REGISTER", "0", 1);
    ranks_run(2, local_off);
}

static void without_peer_access(struct context *context)
{
    struct buffer buffer = buffer_new(MEMORY_LIBRARY, 2 * large_room(context));

    buffer_check(context, &buffer, false);
    ncclWindow_t window = buffer_window(context, &buffer);
    CHECK(!halves_lend(context, &buffer));
    CHECK_NCCL(ncclCommWindowDeregister(context->comm, window));
    buffer_free(&buffer);
}

Test(memory, without_peer_access)
{
    SKIP_ON_HOST("ranks on the host back end always reach each other's memory");
    setenv("NCCL_P2P_DISABLE", "1", 1);
    neighbours_run(2, without_peer_access);
}

/* Each round has new data, so old pages would show. Returns how often the address was the one before. */
static int addresses_reuse(struct context *context, enum memory_kind kind, bool deregisters)
{
    enum { ROUNDS = 5 };
    void *handles[ROUNDS] = {0};
    const void *last = NULL;
    int repeats = 0;

    for (int round = 0; round < ROUNDS; round++) {
        struct buffer buffer = buffer_new(kind, 2 * large_room(context));
        repeats += buffer.base == last;
        last = buffer.base;

        CHECKF(!halves_lend(context, &buffer), "round %d lent unregistered memory of kind %d", round, kind);
        void *handle = buffer_register(context, &buffer);
        listing_await(buffer.base, "ready");
        listings_await("pending", 0);
        rank_barrier(context->rank); /* a peer cannot close an old IPC handle while its kernel waits */
        CHECK(halves_lend(context, &buffer));
        if (deregisters)
            CHECK_NCCL(ncclCommDeregister(context->comm, handle));
        else
            handles[round] = handle;
        buffer_free(&buffer);
    }
    for (int round = 0; round < ROUNDS; round++)
        CHECK_NCCL(ncclCommDeregister(context->comm, handles[round]));
    listings_await(NULL, 0);
    return repeats;
}

static void reallocation(struct context *context)
{
    bool on_gpu = device_backend() != DEVICE_HOST;
    int repeats[2] = {0};

    for (enum memory_kind kind = 0; kind < (segments_are_shared() ? MEMORY_KINDS : MEMORY_SEGMENTS); kind++) {
        for (int deregisters = 0; deregisters < 2 && (on_gpu || kind != MEMORY_PLAIN); deregisters++)
            repeats[deregisters] += addresses_reuse(context, kind, deregisters);
    }
    CHECKF(repeats[false] && repeats[true], "no address came again, so nothing was tested");
}

Test(memory, an_address_that_comes_again_shows_new_data)
{
    segments_are_shared();
    ranks_run(2, reallocation);
}
