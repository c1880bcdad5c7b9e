/*
 * Creates and destroys device communicators. The library cannot see the kernels that use one, so deferred
 * frees are paused while any exists, and its own memory is freed through a deferred free. A destroyed one
 * stays listed until the daemon has drained its queues.
 */
#include "libclient/devcomm/devcomm.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "ipc/log.h"
#include "ipc/settings.h"
#include "libclient/comm/failure.h"
#include "libclient/comm/resources.h"
#include "libclient/memory/deferred_free.h"
#include "libclient/memory/shared_alloc.h"
#include "libclient/reg/pages.h"
#include "libclient/rma/rma.h"
#include "libclient/rma/window_register.h"
#include "libclient/rpc/network.h"
#include "libclient/runtime/gpu.h"

#define STATUS_WORD(field) (offsetof(struct status_page, field) / sizeof(uint64_t))

static_assert(offsetof(struct status_page, error_seen) == FERRY_STATUS_ERROR_SEEN * 8 + 4 &&
                  STATUS_WORD(held) == FERRY_STATUS_HELD && STATUS_WORD(error) == FERRY_STATUS_ERROR &&
                  STATUS_WORD(departed) == FERRY_STATUS_DEPARTED &&
                  STATUS_WORD(departures) == FERRY_STATUS_DEPARTURES &&
                  STATUS_REMOTE_OFFSET / 8 == FERRY_STATUS_REMOTE_DEPARTURES &&
                  (int)FAILURE_LEFT == FERRY_FAILURE_LEFT && (int)REMOTE_LEFT == FERRY_REMOTE_LEFT &&
                  FAILURE_LEFT + REMOTE_ABORTED == FAILURE_PEER_ABORTED &&
                  FAILURE_LEFT + REMOTE_DIED == FAILURE_PEER_DIED &&
                  FAILURE_LEFT + REMOTE_LEFT == FAILURE_PEER_LEFT &&
                  (int)LIMIT_LOCAL_RANKS == FERRY_NODE_RANKS,
              "ferry_layout.h restates ipc/status_page.h");
static_assert(sizeof(struct ncclDevComm) == 128 && sizeof(struct ncclWindow_vidmem) == 536 &&
                  sizeof(struct ferry_device_state) == 648,
              "these layouts are compiled into applications");

struct devcomm {
    struct deferred_free_job job; /* first, so that a job is its device communicator */
    struct devcomm *next;
    struct device *device;
    bool alive;
    struct comm_resources *resources; /* a reference, if the communicator was destroyed first */

    struct shared_alloc *buffers;
    ncclWindow_t window; /* over `buffers` */
    void *state;
    size_t state_bytes;

    uint32_t key;
    struct pages words;
    uint32_t context_count;
    struct {
        struct pages pages;
        struct net_queue *queue;
    } contexts[FERRY_GIN_CONTEXTS];
};

/* Destroying. */

static void devcomm_free(struct deferred_free_job *job)
{
    struct devcomm *devcomm = (struct devcomm *)job;
    struct device *device = devcomm->device;

    if (devcomm->buffers)
        device_wait_for_kernels(device);
    for (uint32_t index = 0; index < devcomm->context_count; index++)
        pages_drop(device, &devcomm->contexts[index].pages);
    pages_drop(device, &devcomm->words);
    private_free(device, devcomm->state, devcomm->state_bytes);
    shared_alloc_free(devcomm->buffers);
    if (devcomm->resources)
        devcomm->resources->release(devcomm->resources);
    free(devcomm);
}

/* A peer in this process may still write to the barriers, but its own device communicator pauses the free. */
static void devcomm_retire(struct ncclComm *comm, struct devcomm *devcomm)
{
    for (uint32_t index = 0; index < devcomm->context_count; index++)
        queue_close(devcomm->contexts[index].queue);
    if (devcomm->words.address)
        net_key_remove(comm->member, devcomm->key);
    if (devcomm->window)
        (void)window_deregister(comm, "ncclDevCommDestroy", devcomm->window);
    deferred_free_add(&devcomm->job);
}

/* A kernel may end before its last signals have been sent, and peers are waiting for those. */
static bool devcomm_is_sending(const struct devcomm *devcomm)
{
    for (uint32_t index = 0; index < devcomm->context_count; index++) {
        const struct queue_page *page = devcomm->contexts[index].pages.address;
        uint64_t ticket = __atomic_load_n(&page->completed, __ATOMIC_ACQUIRE);
        if (__atomic_load_n(&page->slots[ticket % QUEUE_SLOTS].stamp, __ATOMIC_ACQUIRE) ==
                QUEUE_STAMP(ticket) &&
            !__atomic_load_n(&page->failure, __ATOMIC_RELAXED))
            return true;
    }
    return false;
}

static struct devcomm *devcomms_take_finished(struct ncclComm *comm)
{
    struct devcomm **link = &comm->devcomms;

    pthread_mutex_lock(&comm->lock);
    while (*link && ((*link)->alive || devcomm_is_sending(*link)))
        link = &(*link)->next;
    struct devcomm *finished = *link;
    if (finished)
        *link = finished->next;
    pthread_mutex_unlock(&comm->lock);
    return finished;
}

static void devcomms_sweep(struct ncclComm *comm)
{
    for (struct devcomm *finished; (finished = devcomms_take_finished(comm));)
        devcomm_retire(comm, finished);
}

ncclResult_t devcomm_destroy(struct ncclComm *comm, const struct ncclDevComm *view)
{
    pthread_mutex_lock(&comm->lock);
    struct devcomm *devcomm = comm->devcomms;
    while (devcomm && !(devcomm->alive && devcomm->window == view->resourceWindow))
        devcomm = devcomm->next;
    if (devcomm)
        devcomm->alive = false;
    pthread_mutex_unlock(&comm->lock);
    if (!devcomm)
        return error_set(
            ncclInvalidUsage,
            "ncclDevCommDestroy: devComm was not made on this communicator, or has been destroyed");
    devcomms_sweep(comm);
    deferred_free_count(DEFERRED_FREE_DEVICE_COMMS, -1);
    return ncclSuccess;
}

size_t devcomms_device_bytes(struct ncclComm *comm)
{
    size_t bytes = 0;

    pthread_mutex_lock(&comm->lock);
    for (const struct devcomm *devcomm = comm->devcomms; devcomm; devcomm = devcomm->next)
        bytes +=
            shared_alloc_device_bytes(devcomm->buffers) + private_bytes(devcomm->state, devcomm->state_bytes);
    pthread_mutex_unlock(&comm->lock);
    return bytes;
}

void devcomms_close(struct ncclComm *comm)
{
    for (struct devcomm *devcomm; (devcomm = comm->devcomms);) {
        bool alive = devcomm->alive;
        comm->devcomms = devcomm->next;
        if (alive) {
            devcomm->resources = comm->resources;
            devcomm->resources->refs++;
        }
        deferred_free_add(&devcomm->job);
        if (alive)
            deferred_free_count(DEFERRED_FREE_DEVICE_COMMS, -1);
    }
}

/* Creating. */

static size_t sizes_buffer_bytes(const struct devcomm_sizes *sizes)
{
    return sizes->resource_bytes ? sizes->resource_bytes : FERRY_RESOURCE_UNIT;
}

static ncclResult_t contexts_open(struct ncclComm *comm, const struct devcomm_sizes *sizes,
                                  struct devcomm *devcomm)
{
    size_t words = sizes->contexts * FERRY_CONTEXT_WORDS(sizes->signals, sizes->counters);

    TRY(rma_enable_device_api(comm->rma));
    TRY(pages_open_key(comm->member, comm->device, devcomm->key, "ferry-signals", words * sizeof(uint64_t),
                       &devcomm->words));
    for (uint32_t index = 0; index < sizes->contexts; index++) {
        TRY(pages_open_queue(comm->member, comm->device, &devcomm->contexts[index].pages,
                             &devcomm->contexts[index].queue));
        devcomm->context_count++;
    }
    return ncclSuccess;
}

static ncclResult_t devcomm_prepare(struct ncclComm *comm, const struct devcomm_sizes *sizes,
                                    struct devcomm *devcomm)
{
    struct ferry_device_state state = {0};

    TRY(shared_alloc_new(comm->device, sizes_buffer_bytes(sizes), SHARED_ON_DEVICE, &devcomm->buffers));
    if (sizes->contexts)
        TRY(contexts_open(comm, sizes, devcomm));

    memcpy(state.nodeRanks, comm->local_to_rank, sizeof state.nodeRanks);
    for (uint32_t index = 0; index < devcomm->context_count; index++)
        state.queues[index].page = devcomm->contexts[index].pages.device_address;
    devcomm->state_bytes = sizeof state + sizes->contexts * sizes->signals * sizeof(uint64_t);
    TRY(private_alloc(comm->device, devcomm->state_bytes, &devcomm->state));
    return gpu_copy(comm->device, devcomm->state, &state, sizeof state);
}

#define SIZES_FORMAT                                                                                         \
    "%" PRIu64 " bytes of barriers and buffers, %" PRIu64 " signals, %" PRIu64 " counters and %" PRIu64      \
    " contexts"
#define SIZES_ARGUMENTS(sizes) (sizes)->resource_bytes, (sizes)->signals, (sizes)->counters, (sizes)->contexts

static ncclResult_t sizes_compare(struct ncclComm *comm, ncclResult_t result, const struct devcomm_sizes *own)
{
    struct allgather *all;

    comm->status->setup = SETUP_DEVICE_COMM;
    result =
        bootstrap_allgather(comm, result, &(struct allgather_item){.data = own, .size = sizeof *own}, &all);
    comm->status->setup = SETUP_OTHER;
    TRY(result);
    const struct devcomm_sizes *first = allgather_item(all, 0)->data;
    for (int rank = 1; rank < comm->ranks && result == ncclSuccess; rank++) {
        const struct devcomm_sizes *theirs = allgather_item(all, rank)->data;
        if (memcmp(first, theirs, sizeof *first) != 0)
            result = error_set(ncclInvalidUsage,
                               "ncclDevCommCreate: ranks disagree on the requirements: %s needs " SIZES_FORMAT
                               ", and %s needs " SIZES_FORMAT,
                               rank_label(comm, 0).text, SIZES_ARGUMENTS(first), rank_label(comm, rank).text,
                               SIZES_ARGUMENTS(theirs));
    }
    allgather_free(all);
    return result;
}

static void view_complete(const struct ncclComm *comm, const struct devcomm_sizes *sizes,
                          const struct devcomm *devcomm, struct ncclDevComm *view)
{
    view->magic = FERRY_DEVICE_MAGIC;
    view->version = NCCL_VERSION_CODE;
    view->resourceWindow = devcomm->window;
    view->ginSignalCount = (int)sizes->signals;
    view->ginCounterCount = (int)sizes->counters;
    view->ginContextCount = devcomm->context_count;
    view->ferryKey = devcomm->key;
    view->ferryWords = devcomm->words.device_address;
    view->ferryState = devcomm->state;
    view->ferryStatus = comm->resources->status.device_address;
    view->ferryGrace =
        (uint64_t)setting_int(SETTING_FERRY_ERROR_GRACE) * (uint64_t)comm->device->wall_clock_khz;
}

ncclResult_t devcomm_create(struct ncclComm *comm, const struct devcomm_sizes *sizes,
                            struct ncclDevComm *view)
{
    uint32_t key = rma_next_key(comm->rma);
    struct devcomm *devcomm = malloc(sizeof *devcomm);

    if (!devcomm)
        return bootstrap_allgather(comm, error_from_errno("cannot allocate a device communicator"), NULL,
                                   NULL);
    *devcomm = (struct devcomm){.job.run = devcomm_free, .device = comm->device, .key = key};
    devcomms_sweep(comm);
    deferred_free_run_after_sync();

    ncclResult_t result = sizes_compare(comm, devcomm_prepare(comm, sizes, devcomm), sizes);
    if (result == ncclSuccess)
        result = window_register(comm, shared_alloc_address(devcomm->buffers), sizes_buffer_bytes(sizes), 0,
                                 &devcomm->window);
    if (result != ncclSuccess) {
        devcomm_retire(comm, devcomm);
        return result;
    }
    view_complete(comm, sizes, devcomm, view);
    deferred_free_count(DEFERRED_FREE_DEVICE_COMMS, 1);
    pthread_mutex_lock(&comm->lock);
    devcomm->alive = true;
    devcomm->next = comm->devcomms;
    comm->devcomms = devcomm;
    pthread_mutex_unlock(&comm->lock);

    log_info(LOG_INIT, "comm %p rank %d has a device communicator with an LSA team of %d, " SIZES_FORMAT,
             (void *)comm, comm->rank, comm->lsa_size, SIZES_ARGUMENTS(sizes));
    return ncclSuccess;
}
