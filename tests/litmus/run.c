/* Sets each GPU up with the library's own runtime layer, so that its memory is of the kinds that the library
 * gets. */
#include "tests/litmus/run.h"

#include <stdio.h>
#include <sys/mman.h>

#include "kernels/gpu/launch.h"
#include "libclient/runtime/calls.h"
#include "tests/litmus/kernels.h"
#include "tests/support/check.h"
#include "tests/support/clock.h"
#include "tests/support/gpu.h"

#define OK(call) CHECKF((call) == ncclSuccess, "%s: %s", #call, ncclGetLastError(NULL))
#define DONE(call) CHECKF(call, "%s: %s", #call, cause_text())

enum { WAIT_LIMIT_SECONDS = 10 };
enum kernel { WRITE, READ, PRODUCE, SIGNAL, PACKETS_WRITE, PACKETS_READ, DESCRIBE, KERNELS };

struct area {
    struct litmus_flags ready, taken;
    struct litmus_result result;
    _Alignas(128) uint64_t words[LITMUS_MAX_BLOCKS * LITMUS_BLOCK_WORDS];
};

static struct gpu {
    struct device *device;
    struct area *ordinary, *coherent;
    struct area *pinned; /* its address for `pinned` below */
    void *writing, *reading;
    struct gpu_kernel kernels[KERNELS];
} gpus[GPU_MAX_DEVICES];

static struct area *pinned;
static uint64_t latest_round;

static void gpu_open(struct gpu *gpu, int ordinal)
{
    static const char *const names[] = {"litmus_write",   "litmus_read",          "litmus_produce",
                                        "litmus_signal",  "litmus_packets_write", "litmus_packets_read",
                                        "litmus_describe"};
    struct device_scope scope;

    OK(runtime_device(ordinal, &gpu->device));
    OK(device_enter(gpu->device, &scope));
    for (enum kernel kernel = 0; kernel < KERNELS; kernel++)
        OK(gpu_kernel_find(gpu->device, names[kernel], 0, &gpu->kernels[kernel]));
    DONE(gpu_calls->legacy_alloc(sizeof(struct area), false, (void **)&gpu->ordinary));
    DONE(gpu_calls->legacy_alloc(sizeof(struct area), true, (void **)&gpu->coherent));
    OK(gpu_fill(gpu->device, gpu->ordinary, 0, sizeof(struct area)));
    OK(gpu_fill(gpu->device, gpu->coherent, 0, sizeof(struct area)));
    DONE(ordinal > 0 || gpu_calls->host_pin(pinned, sizeof *pinned));
    DONE(gpu_calls->host_address(pinned, (void **)&gpu->pinned));
    OK(gpu_stream_new(gpu->device, &gpu->writing));
    OK(gpu_stream_new(gpu->device, &gpu->reading));
    device_leave(&scope);
}

static bool can_reach(const struct gpu *gpu, const struct gpu *peer)
{
    return device_may_reach(gpu->device, peer->device->uuid);
}

int litmus_open(void)
{
    OK(runtime_open());
    int count = runtime_device_count();
    struct device *first = device_by_ordinal(0);
    printf("%d GPU%s: %s, on the %s back end\n", count, count == 1 ? "" : "s", first->arch, first->backend);
    fflush(stdout);
    pinned = mmap(NULL, sizeof *pinned, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(pinned != MAP_FAILED);
    for (int ordinal = 0; ordinal < count; ordinal++)
        gpu_open(&gpus[ordinal], ordinal);
    for (struct gpu *gpu = gpus; gpu < gpus + count; gpu++) {
        struct device_scope scope;
        OK(device_enter(gpu->device, &scope));
        for (int peer = 0; peer < count; peer++)
            DONE(&gpus[peer] == gpu || !can_reach(gpu, &gpus[peer]) || gpu_calls->peer_enable(peer));
        device_leave(&scope);
    }
    return count;
}

static void launch(const struct gpu *gpu, const struct gpu_kernel *kernel, unsigned blocks,
                   const void *argument, void *stream)
{
    struct device_scope scope;
    OK(device_enter(gpu->device, &scope));
    OK(gpu_launch(kernel, blocks, GPU_THREADS, argument, stream, NULL));
    device_leave(&scope);
}

static void stream_wait(const struct gpu *gpu, void *stream)
{
    struct device_scope scope;
    OK(device_enter(gpu->device, &scope));
    DONE(gpu_calls->stream_wait(stream));
    device_leave(&scope);
}

bool kernel_end_is_relied_on(void)
{
    launch(gpus, &gpus->kernels[DESCRIBE], 1, &(struct litmus){.words = gpus->pinned->words}, gpus->writing);
    stream_wait(gpus, gpus->writing);
    return pinned->words[0];
}

static void writer_launch(const struct gpu *gpu, struct litmus test, enum handover handover)
{
    struct gpu_kernel signal = gpu->kernels[SIGNAL];

    signal.starts_early = handover == BY_EARLY_LAUNCH;
    test.fences = handover == BY_LATER_FENCE;
    if (handover == BY_FENCE || handover == BY_TAG_IN_THE_DATA) {
        launch(gpu, &gpu->kernels[handover == BY_FENCE ? WRITE : PACKETS_WRITE], test.blocks, &test,
               gpu->writing);
        return;
    }
    for (; test.first <= test.last; test.first++) {
        launch(gpu, &gpu->kernels[PRODUCE], test.blocks, &test, gpu->writing);
        launch(gpu, &signal, 1, &test, gpu->writing);
    }
}

static bool cpu_await(const uint64_t *flag, uint64_t round)
{
    for (double deadline = clock_now() + WAIT_LIMIT_SECONDS;
         __atomic_load_n(flag, __ATOMIC_ACQUIRE) < round;) {
        if (clock_now() > deadline)
            return false;
        if (gpu_is_emulated())
            clock_sleep(0.001);
    }
    return true;
}

/* The CPU's part, as the daemon plays it in a queue. */
static enum outcome cpu_run(const struct litmus *test, bool writes)
{
    struct litmus_flags *awaited = writes ? &pinned->taken : &pinned->ready;
    struct litmus_flags *signalled = writes ? &pinned->ready : &pinned->taken;
    enum outcome outcome = HELD;

    for (uint64_t round = test->first; round <= test->last; round++) {
        for (uint32_t block = 0; block < test->blocks; block++) {
            uint64_t *words = pinned->words + (size_t)block * LITMUS_BLOCK_WORDS;
            if (!cpu_await(&awaited->blocks[block].round, round - writes))
                return TIMED_OUT;
            for (uint32_t index = LITMUS_BLOCK_WORDS; index-- > 0;) {
                if (writes)
                    words[index] = litmus_word(round, index);
                else if (words[index] != litmus_word(round, index))
                    outcome = STALE;
            }
            __atomic_store_n(&signalled->blocks[block].round, round, __ATOMIC_RELEASE);
        }
    }
    return outcome;
}

/* As `user` addresses it. Each side counts its results in its own GPU's memory. */
static struct litmus test_for(const struct gpu *user, const struct gpu *writer, const struct gpu *reader,
                              enum memory memory)
{
    bool on_host = memory == HOST_PINNED;
    struct area *areas[] = {writer->ordinary, writer->coherent, reader->ordinary, reader->coherent,
                            user->pinned};

    return (struct litmus){
        .words = areas[memory]->words,
        .ready = on_host ? &user->pinned->ready : &reader->coherent->ready,
        .taken = on_host ? &user->pinned->taken : &writer->coherent->taken,
        .result = &user->coherent->result,
        .first = latest_round + 1,
        .last = latest_round + (gpu_is_emulated() ? 3 : 500),
        .wait_limit = (uint64_t)user->device->wall_clock_khz * 1000 * WAIT_LIMIT_SECONDS,
        .blocks = gpu_is_emulated() ? 1 : LITMUS_MAX_BLOCKS,
    };
}

static enum outcome result_take(const struct gpu *gpu, void *stream, enum outcome so_far)
{
    struct litmus_result result;

    stream_wait(gpu, stream);
    OK(gpu_copy(gpu->device, &result, &gpu->coherent->result, sizeof result));
    if (result.stale || result.timeouts)
        OK(gpu_fill(gpu->device, &gpu->coherent->result, 0, sizeof result));
    return result.timeouts ? TIMED_OUT : so_far == HELD && result.stale ? STALE : so_far;
}

enum outcome litmus_run(int writer, int reader, enum memory memory, enum handover handover)
{
    const struct gpu *from = &gpus[writer == CPU ? reader : writer],
                     *to = &gpus[reader == CPU ? writer : reader];
    struct litmus writing = test_for(from, from, to, memory), reading = test_for(to, from, to, memory);
    struct litmus_flags start;
    enum outcome outcome = HELD;

    if ((memory != HOST_PINNED && !(can_reach(from, to) && can_reach(to, from))) ||
        (handover == BY_EARLY_LAUNCH && !from->kernels[SIGNAL].can_start_early))
        return NOT_APPLICABLE;
    for (int block = 0; block < LITMUS_MAX_BLOCKS; block++)
        start.blocks[block].round = latest_round;
    OK(gpu_copy(from->device, writing.taken, &start, sizeof start));
    latest_round = writing.last;

    if (reader != CPU)
        launch(to, &to->kernels[handover == BY_TAG_IN_THE_DATA ? PACKETS_READ : READ], reading.blocks,
               &reading, to->reading);
    if (writer != CPU)
        writer_launch(from, writing, handover);
    if (writer == CPU || reader == CPU)
        outcome = cpu_run(&writing, writer == CPU);
    stream_wait(to, to->reading);
    return result_take(to, to->reading, result_take(from, from->writing, outcome));
}
