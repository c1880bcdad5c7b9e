/* Shared blocks between processes and threads, and pinned pages. */
#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "libclient/memory/deferred_free.h"
#include "tests/memory/pair.h"
#include "tests/support/clock.h"
#include "tests/support/process.h"

TestSuite(shared_alloc, .timeout = 90);

enum { BYTES = 3 * MIB + 100 };

/* Both ranks offer a block. Each mapping must outlive the block that it maps. */
static void blocks_swap(struct rank *rank, struct device *device, enum shared_alloc_place place, size_t size)
{
    unsigned own = 1 + (unsigned)rank->index, other = 3 - own;
    struct shared_alloc *block;
    char *address;
    OK(shared_alloc_new(device, size, place, &block));
    pattern_check(shared_alloc_address(block), size, 0);
    segment_list_send(rank, segment_list_of_block(block));
    struct segment_list list = segment_list_receive(rank);
    struct mapping *mapping = segment_list_map(device, &list, &address);
    segment_list_close(&list);

    pattern_write(address, size, own);
    rank_barrier(rank);
    pattern_check(shared_alloc_address(block), size, other);
    shared_alloc_free(block);
    rank_barrier(rank);
    pattern_check(address, size, own);
    mapping_close(mapping);
}

static void both_places(struct rank *rank, struct device *device)
{
    rank_note(rank, "on the device");
    blocks_swap(rank, device, SHARED_ON_DEVICE, BYTES);
    rank_note(rank, "in host memory");
    blocks_swap(rank, device, SHARED_ON_HOST, BYTES);
    CHECK_EVENTUALLY(deferred_free_bytes() == 0 && mapping_count().live == 0, 10);
}

Test(shared_alloc, is_shared_between_processes)
{
    pair_run(both_places, false);
}

Test(shared_alloc, is_shared_between_threads)
{
    pair_run(both_places, true);
}

Test(shared_alloc, is_shared_without_vmm)
{
    needs_gpu();
    setenv("NCCL_CUMEM_ENABLE", "0", 1);
    pair_run(both_places, false);
    pair_run(both_places, true);
}

static void cycles_run(struct rank *rank, struct device *device, int count)
{
    for (int i = 0; i < count; i++)
        blocks_swap(rank, device, i % 2 ? SHARED_ON_HOST : SHARED_ON_DEVICE, 4096);
    CHECK_EVENTUALLY(deferred_free_bytes() == 0 && mapping_count().live == 0, 10);
}

static void cycles(struct rank *rank, struct device *device)
{
    cycles_run(rank, device, 10);
    struct process_usage before = process_usage(getpid());
    cycles_run(rank, device, 100);
    struct process_usage after = process_usage(getpid());
    CHECK_EQ(after.descriptors, before.descriptors);
    CHECKF(after.mappings < before.mappings + 20, "%d mappings became %d", before.mappings, after.mappings);
}

Test(shared_alloc, cycles_leave_nothing)
{
    pair_run(cycles, false);
}

static void no_descriptor(struct rank *rank, struct device *device)
{
    struct shared_alloc *blocks[8];
    int before = 0;
    (void)rank;
    for (int i = 0; i < 8; i++) {
        OK(shared_alloc_new(device, 4096, SHARED_ON_HOST, &blocks[i]));
        struct segment_list list = segment_list_of_block(blocks[i]);
        segment_list_close(&list);
        if (i == 0)
            before = process_usage(getpid()).descriptors;
    }
    CHECK_EQ(process_usage(getpid()).descriptors, before);
    for (int i = 0; i < 8; i++)
        shared_alloc_free(blocks[i]);
}

Test(shared_alloc, holds_no_descriptor_once_exported)
{
    solo_run(no_descriptor);
}

static void freed_first(struct rank *rank, struct device *device)
{
    char failure[LIMIT_REASON_BYTES];
    struct shared_alloc *block;
    void *address;
    (void)rank;
    OK(shared_alloc_new(device, 4096, SHARED_ON_DEVICE, &block));
    struct segment_list list = segment_list_of_block(block);
    shared_alloc_free(block);
    CHECK(!mapping_open(device, list.base, list.segments, 1, &address, failure));
    CHECK_CONTAINS(failure, "freed");
    segment_list_close(&list);
}

Test(shared_alloc, of_this_process_is_refused_once_freed)
{
    solo_run(freed_first);
}

static void pages(struct rank *rank, struct device *device)
{
    int fd = memfd_create("pages", 0);
    void *address;
    (void)rank;
    CHECK(fd >= 0 && ftruncate(fd, 65536) == 0);
    char *mapped = mmap(NULL, 65536, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(mapped != MAP_FAILED && close(fd) == 0);
    OK(pages_pin(device, mapped, 65536, &address));
    DEVICE_OK(device_memset(address, 7, 65536));
    CHECK(mapped[0] == 7 && mapped[65535] == 7);

    pages_release(device, mapped, 65536);
    CHECK_EVENTUALLY(deferred_free_bytes() == 0, 10);
    char *maps = file_read("/proc/self/maps");
    CHECK(!strstr(maps, "/memfd:pages"));
    free(maps);
}

Test(shared_alloc, pages_are_pinned_and_then_unmapped)
{
    solo_run(pages);
}

static void private_memory(struct rank *rank, struct device *device)
{
    (void)rank;
    for (size_t size = 100; size < 20 * MIB; size *= 50)
        for (int round = 0; round < 2; round++) {
            void *memory;
            OK(private_alloc(device, size, &memory));
            pattern_check(memory, size, 0);
            pattern_write(memory, size, 5);
            private_free(device, memory, size);
        }
}

Test(shared_alloc, private_memory_is_zeroed_when_reused)
{
    needs_gpu();
    solo_run(private_memory);
}
