/* The command processor: one thread that runs the AQL packets of all queues, each queue's one at a time. */
#include <errno.h>
#include <hsa/amd_hsa_queue.h>
#include <hsa/amd_hsa_signal.h>
#include <hsa/hsa_ext_amd.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#include "tests/emulator/driver/driver.h"
#include "tests/emulator/gpu/gpu.h"

enum { MAX_QUEUES = 256, VENDOR_FORMAT_PM4 = 1, EXCEPTION_WAVE_TRAP = 1 << 1 };

union packet {
    uint16_t header;
    hsa_kernel_dispatch_packet_t dispatch;
    hsa_barrier_and_packet_t barrier;
    hsa_amd_barrier_value_packet_t value;
};

/* The start of a queue's context save area, where ROCr says how it wants to learn of exceptions. */
struct save_area {
    uint32_t unused[6];
    uint64_t error_address;
    uint32_t error_event;
};

static struct queue {
    union packet *ring; /* NULL in a free slot */
    uint64_t ring_address, slots;
    uint64_t address; /* of ROCr's amd_queue_t */
    uint64_t *read_index;
    const struct save_area *save_area;
    int gpu;
    bool stopped;
    struct dispatch *dispatch;
} queues[MAX_QUEUES];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_int pausers;

void processor_pause(void)
{
    pausers++;
    pthread_mutex_lock(&lock);
    pausers--;
}

void processor_resume(void)
{
    pthread_mutex_unlock(&lock);
}

static int64_t signal_load(const struct queue *queue, hsa_signal_t handle)
{
    amd_signal_t *signal = memory_reach(queue->gpu, handle.handle, "a signal");
    return __atomic_load_n(&signal->value, __ATOMIC_ACQUIRE);
}

/* The signal may be reused as soon as it changes, so the rest is read first. */
static void signal_complete(const struct queue *queue, hsa_signal_t handle)
{
    amd_signal_t *signal = memory_reach(queue->gpu, handle.handle, "a completion signal");
    uint32_t event = signal->event_mailbox_ptr ? signal->event_id : 0;

    signal->start_ts = signal->end_ts = nanoseconds_now() / WALL_CLOCK_NANOSECONDS;
    __atomic_fetch_sub(&signal->value, 1, __ATOMIC_SEQ_CST);
    if (event)
        event_set(event, true);
}

static bool barrier_passes(const struct queue *queue, const hsa_barrier_and_packet_t *packet, bool needs_all)
{
    int met = 0, unmet = 0;
    for (size_t index = 0; index < LENGTH(packet->dep_signal); index++)
        if (packet->dep_signal[index].handle)
            ++*(signal_load(queue, packet->dep_signal[index]) == 0 ? &met : &unmet);
    return !unmet || (met && !needs_all);
}

static bool value_passes(const struct queue *queue, const hsa_amd_barrier_value_packet_t *packet)
{
    if (!packet->signal.handle)
        return true;
    int64_t value = signal_load(queue, packet->signal) & packet->mask;
    switch (packet->cond) {
    case HSA_SIGNAL_CONDITION_EQ:
        return value == packet->value;
    case HSA_SIGNAL_CONDITION_NE:
        return value != packet->value;
    case HSA_SIGNAL_CONDITION_LT:
        return value < packet->value;
    default:
        return value >= packet->value;
    }
}

static void trap_report(struct queue *queue)
{
    queue->stopped = true;
    __atomic_store_n((uint64_t *)queue->save_area->error_address, EXCEPTION_WAVE_TRAP, __ATOMIC_RELEASE);
    event_set(queue->save_area->error_event, true);
}

static enum progress kernel_step(struct queue *queue, const union packet *packet)
{
    if (!queue->dispatch)
        queue->dispatch = dispatch_new(&(struct dispatch_source){
            .gpu = queue->gpu,
            .packet = &packet->dispatch,
            .packet_address = queue->ring_address + (uint64_t)(packet - queue->ring) * sizeof *packet,
            .queue_address = queue->address,
            .id = *queue->read_index,
        });
    enum progress progress = dispatch_step(queue->dispatch);
    if (progress == PROGRESS_TRAPPED)
        trap_report(queue);
    if (progress == PROGRESS_DONE) {
        dispatch_free(queue->dispatch);
        queue->dispatch = NULL;
    }
    return progress;
}

static enum progress packet_step(struct queue *queue, const union packet *packet, uint16_t header)
{
    unsigned type = header & 0xff, format = packet->value.header.AmdFormat;

    if (type == HSA_PACKET_TYPE_INVALID)
        return PROGRESS_WAITING;
    if (type == HSA_PACKET_TYPE_KERNEL_DISPATCH)
        return kernel_step(queue, packet);
    if (type == HSA_PACKET_TYPE_BARRIER_AND || type == HSA_PACKET_TYPE_BARRIER_OR)
        return barrier_passes(queue, &packet->barrier, type == HSA_PACKET_TYPE_BARRIER_AND)
                   ? PROGRESS_DONE
                   : PROGRESS_WAITING;
    if (type == HSA_PACKET_TYPE_VENDOR_SPECIFIC && format == HSA_AMD_PACKET_TYPE_BARRIER_VALUE)
        return value_passes(queue, &packet->value) ? PROGRESS_DONE : PROGRESS_WAITING;
    if (type != HSA_PACKET_TYPE_VENDOR_SPECIFIC || format != VENDOR_FORMAT_PM4)
        fatal("unknown AQL packet: header %#x, format %u", header, format);
    /* ROCr uses PM4 to invalidate the instruction caches after it has loaded code. */
    instructions_forget();
    return PROGRESS_DONE;
}

/* Returns whether it did more than wait. */
static bool queue_step(struct queue *queue)
{
    union packet *packet = &queue->ring[*queue->read_index % queue->slots];
    uint16_t header = __atomic_load_n(&packet->header, __ATOMIC_ACQUIRE);
    enum progress progress = packet_step(queue, packet, header);
    if (progress != PROGRESS_DONE)
        return progress == PROGRESS_WORKING;

    if ((header >> HSA_PACKET_HEADER_SCRELEASE_FENCE_SCOPE & 3) == HSA_FENCE_SCOPE_SYSTEM)
        gpu_write_back(queue->gpu);
    hsa_signal_t completion = packet->barrier.completion_signal;
    __atomic_store_n(&packet->header, HSA_PACKET_TYPE_INVALID, __ATOMIC_RELEASE);
    __atomic_fetch_add(queue->read_index, 1, __ATOMIC_RELEASE);
    if (completion.handle)
        signal_complete(queue, completion);
    return true;
}

/* Many ranks share few cores, so the thread sleeps while its kernels only wait. */
static void *processor_run(void *argument)
{
    enum { SPINS = 2, SHORT_SLEEPS = 20, SHORT_MICROSECONDS = 150, LONG_MICROSECONDS = 1000 };

    (void)argument;
    pthread_setname_np(pthread_self(), "emulated-gpu");
    for (uint64_t idle_rounds = 0;; idle_rounds++) {
        pthread_mutex_lock(&lock);
        for (struct queue *queue = queues; queue < queues + MAX_QUEUES; queue++)
            if (queue->ring && !queue->stopped && queue_step(queue))
                idle_rounds = 0;
        pthread_mutex_unlock(&lock);
        if (idle_rounds > SPINS || pausers)
            usleep(idle_rounds > SHORT_SLEEPS ? LONG_MICROSECONDS : SHORT_MICROSECONDS);
    }
    return NULL;
}

static void processor_start(void)
{
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&thread, NULL, processor_run, NULL) != 0)
        fatal("cannot start the command processor");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

int queue_create(struct kfd_ioctl_create_queue_args *args)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    int gpu = (int)args->gpu_id - FIRST_GPU_ID;
    uint32_t id = 0;

    if (args->queue_type != KFD_IOC_QUEUE_TYPE_COMPUTE_AQL)
        fatal("queues of type %u are not emulated; set HSA_ENABLE_SDMA=0", args->queue_type);
    processor_pause();
    while (id < MAX_QUEUES && queues[id].ring)
        id++;
    if (id < MAX_QUEUES)
        queues[id] = (struct queue){
            .ring = memory_reach(gpu, args->ring_base_address, "a ring"),
            .ring_address = args->ring_base_address,
            .slots = args->ring_size / sizeof(union packet),
            .address = args->read_pointer_address - offsetof(amd_queue_t, read_dispatch_id),
            .read_index = memory_reach(gpu, args->read_pointer_address, "a read index"),
            .save_area = (const struct save_area *)args->ctx_save_restore_address,
            .gpu = gpu,
        };
    processor_resume();
    pthread_once(&once, processor_start);
    args->queue_id = id;
    args->doorbell_offset = (uint64_t)3 << 62 | (uint64_t)args->gpu_id << 46 | id * sizeof(uint64_t);
    return id < MAX_QUEUES ? 0 : ENOMEM;
}

int queue_update(struct kfd_ioctl_update_queue_args *args)
{
    processor_pause();
    queues[args->queue_id].stopped = args->queue_percentage == 0;
    processor_resume();
    return 0;
}

int queue_destroy(uint32_t id)
{
    processor_pause();
    dispatch_free(queues[id].dispatch);
    queues[id] = (struct queue){0};
    processor_resume();
    return 0;
}
