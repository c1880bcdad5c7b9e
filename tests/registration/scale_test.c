/* Many registrations, one after the other and at once. */
#include "tests/registration/registration.h"

#include "ipc/records.h"
#include "tests/support/brief.h"
#include "tests/support/clock.h"
#include "tests/support/ferryctl.h"
#include "tests/support/process.h"

#include <sys/resource.h>
#include <unistd.h>

TestSuite(scale, .timeout = TEST_SECONDS, .init = packets_shrink);

enum { BYTES = 4096, ROOM = 2 * BYTES, COUNT = 10000 };

/* A leak of 64 bytes a cycle, and of one descriptor or mapping in 1,000, is beyond these. */
enum { SPARE_DESCRIPTORS = 2, SPARE_MAPPINGS = 8, SPARE_BYTES = 512 * 1024 };

static void buffer_use(struct context *context, const struct buffer *buffer)
{
    struct test_case test = case_between(ALL_GATHER, BYTES, buffer, NULL);

    case_check(context, &test);
}

/* Mostly the buffer is used at once, and now and then only when it has surely been mapped. */
static void cycles_run(struct context *context, int count)
{
    for (int cycle = 0; cycle < count; cycle++) {
        bool segments = cycle % 4 == 3 && segments_are_shared();
        struct buffer buffer = buffer_new(segments ? MEMORY_SEGMENTS : MEMORY_LIBRARY, ROOM);
        if (cycle % 8 < 6) {
            void *handle = buffer_register(context, &buffer);
            buffer_use(context, &buffer);
            CHECK_NCCL(ncclCommDeregister(context->comm, handle));
        } else {
            ncclWindow_t window = buffer_window(context, &buffer);
            buffer_use(context, &buffer);
            CHECK_NCCL(ncclCommWindowDeregister(context->comm, window));
        }
        buffer_free(&buffer);
    }
    listings_await(NULL, 0);
    rank_barrier(context->rank);
}

/* AddressSanitizer keeps freed memory aside and maps more, and finds leaks by itself. */
static bool usage_is_flat(struct process_usage before, struct process_usage now)
{
    size_t for_driver = device_backend() == DEVICE_HOST ? 0 : 4 * MIB;

#ifdef __SANITIZE_ADDRESS__
    now.resident_bytes = 0;
    now.mappings -= 64;
#endif
    return now.descriptors <= before.descriptors + SPARE_DESCRIPTORS &&
           now.mappings <= before.mappings + SPARE_MAPPINGS &&
           now.resident_bytes <= before.resident_bytes + SPARE_BYTES + for_driver;
}

static void usage_check_flat(const char *name, pid_t pid, struct process_usage before)
{
    double deadline = clock_now() + 10;

    for (struct process_usage now; !usage_is_flat(before, now = process_usage(pid)); clock_sleep(0.01))
        CHECKF(clock_now() < deadline, "%s went from %d to %d descriptors, %d to %d mappings, %zu to %zu KiB",
               name, before.descriptors, now.descriptors, before.mappings, now.mappings,
               before.resident_bytes / KIB, now.resident_bytes / KIB);
}

static void cycles(struct context *context)
{
    pid_t daemon = ferryctl_daemon_pid();
    size_t free_before, free_now;

    cycles_run(context, 500);
    struct process_usage rank_before = process_usage(getpid()), daemon_before = process_usage(daemon);
    CHECK_DEVICE(device_free_memory(&free_before));
    rank_barrier(context->rank);
    cycles_run(context, rounds_of(COUNT));
    CHECK(counter_total("zero_copy") >= rounds_of(COUNT) / 4);
    usage_check_flat("the rank", getpid(), rank_before);
    /* As each rank's ring of records fills, the daemon reads it, and copies it for the history. */
    daemon_before.resident_bytes += 2 * (size_t)context->count * RECORD_SLOTS * sizeof(struct record);
    usage_check_flat("the daemon", daemon, daemon_before);
    if (device_backend() != DEVICE_HOST)
        CHECK_EVENTUALLY(device_free_memory(&free_now) && free_now + 64 * MIB > free_before, 10);
    rank_barrier(context->rank);
}

Test(scale, ten_thousand_cycles_leave_nothing_behind)
{
    segments_are_shared();
    neighbours_run(2, cycles);
}

/* On a GPU, ncclMemAlloc() takes 2 MiB at least, so it makes just more segments than there are descriptors.
 */
static void live(struct context *context)
{
    struct buffer *buffers = calloc(COUNT, sizeof(*buffers));
    void **handles = (void **)calloc(COUNT, sizeof(void *));
    struct random random = random_open(0);

    CHECK(buffers && handles);
    for (int i = 0; i < COUNT; i++) {
        buffers[i] =
            buffer_new(device_backend() == DEVICE_HOST || i < 1100 ? MEMORY_LIBRARY : MEMORY_PLAIN, ROOM);
        handles[i] = buffer_register(context, &buffers[i]);
    }
    listings_await("ready", COUNT);
    for (int use = 0; use < 200; use++)
        buffer_use(context, &buffers[random_below(&random, COUNT)]);
    CHECK_EQ(counter_total("zero_copy"), 200);

    for (int i = 0; i < COUNT; i++)
        CHECK_NCCL(ncclCommDeregister(context->comm, handles[i]));
    listings_await(NULL, 0);
    for (int i = 0; i < COUNT; i++)
        buffer_free(&buffers[i]);
    free((void *)handles);
    free(buffers);
}

Test(scale, ten_thousand_live_under_a_limit_of_1024_descriptors)
{
    struct rlimit limit;

    CHECK_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
    limit.rlim_cur = 1024;
    CHECK_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
    neighbours_run(2, live);
}

static void full_table(struct context *context)
{
    enum { SHARED_ROWS = 32512, ALL_ROWS = 32768 };
    struct buffer filler = buffer_new(MEMORY_LIBRARY, ROOM), buffer = buffer_new(MEMORY_LIBRARY, ROOM);
    static void *handles[ALL_ROWS + 10];
    int count = context->index == 0 ? ALL_ROWS + 10 : 0;

    for (int i = 0; i < count; i++)
        handles[i] = buffer_register(context, i < SHARED_ROWS ? &filler : &buffer);
    if (count)
        CHECK_CONTAINS(listing_await(buffer.base, "staged").reason, "full");
    buffer_use(context, &buffer);
    CHECK_EQ(counter_total("zero_copy"), 0);

    for (int i = 0; i < count; i++)
        CHECK_NCCL(ncclCommDeregister(context->comm, handles[i]));
    buffer_window(context, &buffer);
    buffer_use(context, &buffer);
    CHECK_EQ(counter_total("zero_copy"), 1);
    buffer_free(&buffer);
    buffer_free(&filler);
}

Test(scale, beyond_a_full_table_buffers_are_staged)
{
    neighbours_run(2, full_table);
}
