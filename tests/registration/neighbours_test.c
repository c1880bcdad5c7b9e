/* Small ncclMemAlloc() buffers on `host` share a memfd, of which other processes map only what is registered.
 */
#include "tests/registration/registration.h"

#include "tests/support/clock.h"
#include "tests/support/ferryctl.h"
#include "tests/support/process.h"

#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static void host_choose(void)
{
    setenv("FERRY_BACKEND", "host", 1);
}

TestSuite(neighbours, .timeout = TEST_SECONDS, .init = host_choose);

enum { BYTES = 64 << 10 };

/* The sum of a field of smaps, in bytes, over a process's mappings of slabs, with or without access. */
static size_t slabs_total(pid_t pid, const char *field)
{
    char path[64], *rest = NULL;
    size_t total = 0;
    bool in_slab = false;

    snprintf(path, sizeof path, "/proc/%d/smaps", pid);
    char *text = file_read(path);
    CHECK(text);
    for (char *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        if (line[strcspn(line, "-:")] == '-')
            in_slab = strstr(line, "ferry-heap");
        else if (in_slab && strncmp(line, field, strlen(field)) == 0)
            total += strtoull(line + strlen(field), NULL, 10) * KIB;
    }
    free(text);
    return total;
}

/* Ranks 0 and 1 share a node. Only rank 0 allocates, but for the window's sake. */
static void slots_mapped(struct rank *rank)
{
    struct context context = context_open(rank);
    pid_t daemon = ferryctl_daemon_pid(), peer = job_pid(rank->job, 1);
    size_t by_daemon = job_spans_nodes(rank->job) ? BYTES : 0;

    if (rank->index == 0) {
        struct buffer before = buffer_new(MEMORY_LIBRARY, BYTES), shared = buffer_new(MEMORY_LIBRARY, BYTES);
        struct buffer after = buffer_new(MEMORY_LIBRARY, BYTES), both = shared;
        void *first = buffer_register(&context, &shared), *second = buffer_register(&context, &shared);
        listings_await("ready", 2);
        CHECK_NCCL(ncclCommDeregister(context.comm, first));
        both.size = 2 * (size_t)BYTES;
        buffer_register(&context, &both);
        CHECK_CONTAINS(listing_await(both.base, "staged").reason, "past the end");
        CHECK_EQ(slabs_total(peer, "Size:"), BYTES);
        CHECK_EQ(slabs_total(daemon, "Size:"), by_daemon);

        buffer_register(&context, &after);
        listing_await(after.base, "ready");
        CHECK_NCCL(ncclCommDeregister(context.comm, second));
        CHECK_EVENTUALLY(slabs_total(peer, "Size:") == BYTES && slabs_total(daemon, "Size:") == by_daemon,
                         SETTLE_SECONDS);
        buffer_free(&before);
        buffer_free(&shared);
        buffer_free(&after);
        CHECK_EVENTUALLY(slabs_total(peer, "Size:") + slabs_total(daemon, "Size:") == 0, SETTLE_SECONDS);
    }
    rank_barrier(rank);
    context_close(&context);
}

Test(neighbours, are_mapped_neither_by_a_peer_nor_by_the_daemon)
{
    job_run_on(1, 2, slots_mapped, NULL);
    job_run_on(2, 4, slots_mapped, NULL);
}

static void freed_window(struct rank *rank)
{
    static const size_t sizes[] = {MIB, 20 * MIB};
    struct context context = context_open(rank);
    struct buffer neighbour = buffer_new(MEMORY_LIBRARY, MIB);

    for (int which = 0; which < 2; which++) {
        struct buffer buffer = buffer_new(MEMORY_LIBRARY, sizes[which]);
        buffer_window(&context, &buffer);
        CHECK(halves_lend(&context, &buffer));
        CHECK(slabs_total(getpid(), "Rss:") > 2 * large_bytes());
        rank_barrier(rank);
        buffer_free(&buffer);
        rank_barrier(rank);
        CHECK_EQ(slabs_total(getpid(), "Rss:"), 0);
        if (which == 0) {
            struct buffer next = buffer_new(MEMORY_LIBRARY, MIB);
            CHECKF(next.base != buffer.base, "a new buffer is in a slot that the peer still maps");
            buffer_free(&next);
        }
        rank_barrier(rank);
    }
    context_close(&context);
    buffer_free(&neighbour);
}

Test(neighbours, a_freed_window_has_no_pages_and_its_slot_is_not_reused)
{
    job_run_on(1, 2, freed_window, NULL);
}

static void thousands(struct rank *rank)
{
    enum { COUNT = 9000, ROOM = 8192 };
    static struct buffer buffers[COUNT];
    struct context context = context_open(rank);

    for (int i = 0; i < COUNT; i++) {
        buffers[i] = buffer_new(MEMORY_LIBRARY, ROOM);
        buffer_register(&context, &buffers[i]);
    }
    listings_await("ready", COUNT);
    rank_barrier(rank);
    CHECK(process_usage(getpid()).mappings < 2000);
    for (int i = 0; i < COUNT; i += COUNT / 10) {
        struct test_case test = case_between(SHIFT, ROOM / 2, &buffers[i], &buffers[i + 1]);
        test.root = 1;
        case_check(&context, &test);
    }
    rank_barrier(rank);
    context_close(&context);
}

/* Each daemon is offered more buffers than it maps. */
Test(neighbours, thousands_take_few_mappings_and_descriptors_across_nodes)
{
    CHECK_EQ(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, 1024}), 0);
    packets_shrink();
    job_finish(
        job_start(&(struct job_options){.ranks = 4, .nodes = 2, .body = thousands, .seconds = RUN_SECONDS}));
}
