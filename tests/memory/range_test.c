/* Describing the application's memory, and mapping it in a peer. */
#include <criterion/criterion.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ipc/region_table.h"
#include "libclient/memory/deferred_free.h"
#include "tests/memory/pair.h"
#include "tests/support/clock.h"
#include "tests/support/process.h"

TestSuite(range, .timeout = 90);

/* Before 7.12, HIP's VMM is not used. */
static bool shares_segments(const struct device *device)
{
    return !device->is_gpu || device->vmm;
}

/* The peer reads what the owner wrote, and the owner what the peer wrote. The peer passes no memory. */
static void view_share(struct rank *rank, struct device *device, char *view, size_t size, size_t segments)
{
    if (rank->index == OWNER) {
        pattern_write(view, size, 1);
        struct segment_list list = segment_list_of_range(device, view, size);
        CHECK_EQ(list.count, segments);
        segment_list_send(rank, list);
        rank_barrier(rank);
        pattern_check(view, size, 2);
        return;
    }
    struct segment_list list = segment_list_receive(rank);
    struct mapping *mapping = segment_list_map(device, &list, &view);
    segment_list_close(&list);
    CHECK_EQ(((uintptr_t)view - list.offset - list.base) % REGION_PEER_ALIGNMENT, 0);
    pattern_check(view, size, 1);
    pattern_write(view, size, 2);
    mapping_close(mapping);
    rank_barrier(rank);
}

static void segments_share(struct rank *rank, struct device *device, unsigned host_mask)
{
    struct device_range range = segments_create(4, host_mask);
    struct memory_range described;
    size_t size = range.sizes[0];
    OK(memory_describe(device, range.base, range.size, &described));
    CHECKF(!described.unshareable, "%s", described.unshareable);
    CHECK_EQ(described.host_segments, device->is_gpu ? __builtin_popcount(host_mask) : 0);
    CHECK_CONTAINS(described.kind, !device->is_gpu ? "memfd" : host_mask ? "elastic" : "vmm");
    CHECK(memory_unchanged(&described, range.base, range.size));
    memory_range_clear(&described);
    view_share(rank, device, (char *)range.base + size + 5, 2 * size, 3);
    device_range_free(&range);
}

static void every_kind(struct rank *rank, struct device *device)
{
    char *memory;
    for (size_t size = 1000; size < 30 * MIB; size *= 150) {
        rank_note(rank, "%zu bytes from ncclMemAlloc", size);
        OK(ncclMemAlloc((void **)&memory, size));
        view_share(rank, device, memory + size - 900, 900, 1);
        OK(ncclMemFree(memory));
    }
    for (size_t size = 1000; size < 30 * MIB && device->is_gpu; size *= 150) {
        void *neighbour;
        rank_note(rank, "%zu bytes of legacy memory", size);
        DEVICE_OK(device_alloc(size, &neighbour) && device_alloc(size, (void **)&memory));
        view_share(rank, device, memory + size - 900, 900, 1);
        device_free(memory);
        device_free(neighbour);
    }
    for (unsigned host_mask = 0; host_mask <= 4 && shares_segments(device); host_mask += 4) {
        rank_note(rank, "segments, with the mask %#x in host memory", host_mask);
        segments_share(rank, device, host_mask);
    }
    CHECK_EVENTUALLY(mapping_count().live == 0, 10);
}

Test(range, every_kind_is_shared_between_processes)
{
    pair_run(every_kind, false);
}

static void every_kind_of_thread(struct rank *rank, struct device *device)
{
    every_kind(rank, device);
    CHECK(shares_segments(device) || mapping_count().imports == 0);
}

Test(range, every_kind_is_shared_between_threads)
{
    pair_run(every_kind_of_thread, true);
}

/* A rank whose operation has failed may free its buffer while a peer is still copying. That reads zeros. */
static void freed_under_peer(struct rank *rank, struct device *device)
{
    char *memory;
    if (rank->index == OWNER) {
        OK(ncclMemAlloc((void **)&memory, 20 * MIB));
        pattern_write(memory, 4096, 5);
        segment_list_send(rank, segment_list_of_range(device, memory, 4096));
        rank_barrier(rank);
        OK(ncclMemFree(memory));
        rank_barrier(rank);
        return;
    }
    struct segment_list list = segment_list_receive(rank);
    struct mapping *mapping = segment_list_map(device, &list, &memory);
    segment_list_close(&list);
    rank_barrier(rank);
    rank_barrier(rank);
    pattern_check(memory, 4096, 0);
    mapping_close(mapping);
}

Test(range, host_memory_stays_readable_for_a_thread_that_has_mapped_it)
{
    needs_host();
    pair_run(freed_under_peer, true);
}

static void one_import_peer(struct rank *rank, struct device *device, size_t count)
{
    struct segment_list whole = segment_list_receive(rank), part = segment_list_receive(rank);
    struct mapping *mappings[100];
    char *first, *again;
    mappings[0] = segment_list_map(device, &whole, &first);
    int descriptors = process_usage(getpid()).descriptors;
    for (int i = 1; i < 100; i++) {
        mappings[i] = segment_list_map(device, &part, &again);
        CHECK_EQ(again - first, part.base + part.offset - whole.base - whole.offset);
    }
    CHECK_EQ(mapping_count().imports, count);
    CHECK_EQ(process_usage(getpid()).descriptors, descriptors);
    segment_list_close(&whole);
    segment_list_close(&part);
    for (int i = 0; i < 99; i++)
        mapping_close(mappings[i]);
    pattern_check(again, 100, 3);
    mapping_close(mappings[99]);
    CHECK_EVENTUALLY(mapping_count().live == 0, 10);
}

static void one_import(struct rank *rank, struct device *device)
{
    struct device_range range = {.size = MIB};
    if (shares_segments(device))
        range = segments_create(4, 0);
    else
        DEVICE_OK(device_alloc(range.size, &range.base));
    char *view = (char *)range.base + range.size / 2 + 8;
    if (rank->index == OWNER) {
        pattern_write(view, 100, 3);
        segment_list_send(rank, segment_list_of_range(device, range.base, range.size));
        segment_list_send(rank, segment_list_of_range(device, view, 100));
    } else {
        one_import_peer(rank, device, shares_segments(device) ? 4 : 1);
    }
}

Test(range, many_views_cost_one_import)
{
    pair_run(one_import, false);
}

/* The peer still has the old memory mapped, or its unmapping is deferred, when it meets the new. */
static void reallocated(struct rank *rank, struct device *device)
{
    uint64_t previous = 0;
    for (int round = 0; round < 20; round++) {
        char *memory;
        rank_note(rank, "round %d", round);
        OK(ncclMemAlloc((void **)&memory, 20 * MIB));
        uint64_t serial = serial_at(device, memory);
        CHECK(serial != previous && serial == serial_at(device, memory + 19 * MIB));
        previous = serial;
        view_share(rank, device, memory, 4096, 1);

        struct memory_range range;
        struct segment_export exported;
        OK(memory_describe(device, memory, 4096, &range));
        CHECK(memory_unchanged(&range, memory, 4096));
        OK(ncclMemFree(memory));
        OK(ncclMemAlloc((void **)&memory, 20 * MIB));
        CHECK(!device->is_gpu || !memory_unchanged(&range, (void *)range.base, 4096));
        CHECK(memory_export(&range, 0, &exported) != ncclSuccess);
        memory_range_clear(&range);
        OK(ncclMemFree(memory));
    }
}

Test(range, reallocated_memory_is_a_new_segment)
{
    pair_run(reallocated, false);
}

Test(range, reallocated_legacy_memory_is_a_new_segment)
{
    needs_gpu();
    setenv("NCCL_CUMEM_ENABLE", "0", 1);
    pair_run(reallocated, false);
}

static void legacy_close_waits(struct rank *rank, struct device *device)
{
    void *memory;
    char *address;
    DEVICE_OK(device_alloc(4 * MIB, &memory));
    pattern_write(memory, 100, 4);
    segment_list_send(rank, segment_list_of_range(device, memory, 100));
    struct segment_list list = segment_list_receive(rank);
    deferred_free_graph_add();
    for (int i = 0; i < 3; i++) {
        struct mapping *mapping = segment_list_map(device, &list, &address);
        pattern_check(address, 100, 4);
        mapping_close(mapping);
    }
    CHECK_EQ(mapping_count().imports, 1);
    CHECK_EQ(deferred_free_bytes(), list.segments[0].segment.size);

    struct mapping *revived = segment_list_map(device, &list, &address);
    deferred_free_graph_remove();
    CHECK_EVENTUALLY(deferred_free_bytes() == 0, 10);
    pattern_check(address, 100, 4);
    mapping_close(revived);
    CHECK_EVENTUALLY(mapping_count().live == 0, 10);
}

Test(range, a_legacy_mapping_is_reused_while_its_free_is_deferred)
{
    needs_gpu();
    pair_run(legacy_close_waits, false);
}

static void unshareable(struct rank *rank, struct device *device)
{
    void *memory = calloc(1, MIB);
    (void)rank;
    unshareable_check(device, memory, MIB, "private", device->is_gpu ? "knows no memory" : "ncclMemAlloc");
    unshareable_check(device, (void *)4096, 8, "private",
                      device->is_gpu ? "knows no memory" : "nothing is mapped");
    unshareable_check(device, memory, SIZE_MAX, "private", "no range");
    free(memory);
    if (device->is_gpu) {
        DEVICE_OK(device_pinned_alloc(MIB, &memory));
        unshareable_check(device, memory, MIB, "pinned", "pinned host memory");
        device_pinned_free(memory);
    }
}

Test(range, memory_that_cannot_be_shared_says_why)
{
    solo_run(unshareable);
}

static void bad_segment_lists(struct rank *rank, struct device *device)
{
    char failure[LIMIT_REASON_BYTES];
    struct shared_alloc *block;
    void *address;
    OK(shared_alloc_new(device, 4096, SHARED_ON_HOST, &block));
    segment_list_send(rank, segment_list_of_block(block));
    struct segment_list list = segment_list_receive(rank);
    struct shared_segment longer = list.segments[0], cut = longer, unsealed = longer;
    longer.segment.size += MIB;
    cut.exported.handle_size = 8;
    unsealed.exported.fd = memfd_create("unsealed", 0);
    CHECK(ftruncate(unsealed.exported.fd, MIB) == 0);

    CHECK(!mapping_open(device, 0, &longer, 1, &address, failure));
    CHECK_CONTAINS(failure, "beyond the end");
    CHECK(!mapping_open(device, 0, &cut, 1, &address, failure));
    CHECK_CONTAINS(failure, "cannot read");
    CHECK(!mapping_open(device, 0, &unsealed, 1, &address, failure));
    CHECK_CONTAINS(failure, "sealed");
    CHECK(!mapping_open(device, 0, list.segments, 0, &address, failure));
    CHECK_CONTAINS(failure, "not 0");
    CHECK_EQ(mapping_count().live, 0);
    CHECK_EQ(ncclGetLastError(NULL)[0], 0);
    shared_alloc_free(block);
}

Test(range, a_bad_export_is_refused_with_its_reason)
{
    pair_run(bad_segment_lists, false);
}
