/* Choosing the back end, entering devices, and living beside the application's graph capture. */
#include <criterion/criterion.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "libclient/runtime/gpu.h"
#include "tests/memory/pair.h"
#include "tests/support/clock.h"
#include "tests/support/gpu.h"

TestSuite(runtime, .timeout = 90);

static void choice(struct rank *rank)
{
    const char *name = rank->argument;
    struct device *device = NULL;
    setenv("FERRY_BACKEND", name, 1);
    setenv("CUDA_VISIBLE_DEVICES", "-1", 1);
    setenv("HIP_VISIBLE_DEVICES", "-1", 1);
    if (strcmp(name, "auto") == 0) {
        OK(runtime_device(3, &device));
        CHECK(!runtime_is_gpu() && strcmp(device->backend, "host") == 0);
        return;
    }
    for (int i = 0; i < 2; i++) {
        CHECK_EQ(runtime_current_device(&device),
                 strcmp(name, "abacus") == 0 ? ncclInvalidArgument : ncclSystemError);
        CHECK_CONTAINS(ncclGetLastError(NULL), "FERRY_BACKEND");
        CHECK_CONTAINS(ncclGetLastError(NULL), name);
    }
}

Test(runtime, without_a_gpu_auto_is_host_and_a_named_back_end_fails)
{
    static const char *const names[] = {"auto", "cuda", "hip", "abacus"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        job_run(1, choice, names[i]);
}

static void facts(struct rank *rank, struct device *device)
{
    struct device *other;
    (void)rank;
    CHECK_CONTAINS(device->backend, device_backend_name(device_backend()));
    CHECK_EQ(runtime_device_count(), device_count());
    CHECK(device_may_reach(device, device->uuid));
    CHECK_EQ(runtime_device(-1, &other), ncclInvalidArgument);
    if (!device->is_gpu)
        return;
    CHECK_EQ(runtime_device(device_count(), &other), ncclInvalidArgument);
    CHECKF(device->bus_id[0] && device->arch[0] && device->multiprocessors > 0 && device->warp_size >= 32 &&
               device->shared_bytes >= 49152 && device->wall_clock_khz > 0,
           "bus id '%s', arch '%s', %d multiprocessors, warps of %d, %d shared bytes, %d kHz", device->bus_id,
           device->arch, device->multiprocessors, device->warp_size, device->shared_bytes,
           device->wall_clock_khz);

    struct gpu_kernel kernel;
    CHECK(gpu_kernel_find(device, "no_such_kernel", 0, &kernel) != ncclSuccess);
    CHECK_CONTAINS(ncclGetLastError(NULL), "ModuleGetFunction");
}

Test(runtime, a_device_has_its_facts)
{
    solo_run(facts);
}

static void no_device(struct rank *rank, struct device *device)
{
    struct device *current, *last;
    struct device_scope outer, inner;
    struct shared_alloc *block;
    (void)rank;
    DEVICE_OK(device_clear());
    int before = device_get();
    OK(runtime_current_device(&current));
    CHECK(current == device);

    OK(runtime_device(runtime_device_count() - 1, &last));
    OK(device_enter(last, &outer));
    OK(device_enter_relaxed(device, &inner));
    CHECK_EQ(device_get(), device->ordinal);
    device_leave(&inner);
    CHECK_EQ(device_get(), last->ordinal);
    device_leave(&outer);
    CHECK_EQ(device_get(), before);

    OK(shared_alloc_new(last, MIB, SHARED_ON_DEVICE, &block));
    shared_alloc_free(block);
    CHECK_EQ(device_get(), before);
}

Test(runtime, a_thread_is_left_with_the_device_that_it_had)
{
    needs_gpu();
    solo_run(no_device);
}

static void graph_gone(void *context)
{
    atomic_fetch_add((atomic_int *)context, 1);
}

static void memory_use(struct device *device, void *memory)
{
    struct shared_alloc *block;
    void *small;
    OK(shared_alloc_new(device, MIB, SHARED_ON_DEVICE, &block));
    shared_alloc_free(block);
    OK(private_alloc(device, 100, &small));
    private_free(device, small, 100);
    struct segment_list list = segment_list_of_range(device, memory, 8);
    segment_list_close(&list);
}

/* Enough to keep the GPU busy for a moment. */
static size_t fill_bytes(void)
{
    return gpu_is_emulated() ? MIB : 256 * MIB;
}

/* The graph waits for the event, fills the buffer twice, and records the event. */
static void fill_capture(struct device *device, void *graph, void *stream, void *memory, void *event)
{
    struct gpu_graph_order order;
    OK(gpu_graph_order_init(&order, device, graph, event));
    for (int byte = 3; byte >= 2; byte--) {
        OK(gpu_capture_wait(&order, stream));
        DEVICE_OK(device_memset_async(memory, byte, fill_bytes(), stream));
        OK(gpu_capture_record(&order, stream));
    }
}

static void capture(struct rank *rank, struct device *device)
{
    static atomic_int gone;
    struct gpu_capture info;
    struct device_graph *graph;
    void *stream, *other, *event, *memory;
    unsigned char byte = 0;
    (void)rank;
    DEVICE_OK(device_stream_create(&stream) && device_alloc(fill_bytes(), &memory));
    OK(gpu_stream_new(device, &other));
    OK(gpu_event_new(device, &event));
    OK(gpu_capture_query(NULL, &info));
    CHECK(!info.active);

    DEVICE_OK(device_capture_begin(stream));
    OK(gpu_capture_query(stream, &info));
    CHECK(info.active && info.graph);
    memory_use(device, memory);
    CHECK(gpu_event_done(device, event));
    fill_capture(device, info.graph, stream, memory, event);
    OK(gpu_graph_watch(info.graph, graph_gone, &gone));
    DEVICE_OK(device_capture_end(stream, &graph));

    for (int i = 0; i < 20; i++)
        DEVICE_OK(device_memset_async(memory, 1, fill_bytes(), other));
    OK(gpu_event_record(event, other));
    DEVICE_OK(device_graph_launch(graph, stream));
    CHECK_EVENTUALLY(gpu_event_done(device, event), 10);
    OK(gpu_copy(device, &byte, (char *)memory + fill_bytes() - 1, 1));
    CHECK_EQ(byte, 2);
    CHECK_EQ(gone, 0);
    device_graph_free(graph);
    CHECK_EVENTUALLY(gone == 1, 10);
    gpu_event_free(device, event);
    gpu_stream_free(device, other);
}

Test(runtime, a_capture_survives_and_its_end_is_reported)
{
    needs_gpu();
    solo_run(capture);
}
