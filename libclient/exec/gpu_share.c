/* Keeps track of the blocks that each communicator has in flight, or in the graph that is being captured. */
#include "libclient/exec/gpu_share.h"

#include <pthread.h>
#include <sys/param.h>

/* CUDA has 8 by default and HIP 4, and the application needs some. */
enum { MOST_WAITING_STREAMS = 3 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct gpu_share *shares;

uint32_t gpu_share_blocks(uint32_t vacant, uint32_t asked)
{
    uint32_t blocks = MAX(vacant / 2, MIN(asked, vacant));
    return blocks ? blocks : 1;
}

void gpu_share_add(struct gpu_share *share)
{
    pthread_mutex_lock(&lock);
    share->next = shares;
    shares = share;
    pthread_mutex_unlock(&lock);
}

void gpu_share_remove(struct gpu_share *share)
{
    pthread_mutex_lock(&lock);
    struct gpu_share **link = &shares;
    while (*link != share)
        link = &(*link)->next;
    *link = share->next;
    pthread_mutex_unlock(&lock);
}

/* The blocks of `share` that may run concurrently with a launch in that capture, or with an eager one. */
static uint32_t share_in_use(struct gpu_share *share, uint64_t capture_id)
{
    if (share->blocks && !share->capture_id && !__atomic_load_n(&share->launching, __ATOMIC_ACQUIRE) &&
        __atomic_load_n(&share->status->completed, __ATOMIC_RELAXED) ==
            __atomic_load_n(&share->status->enqueued, __ATOMIC_RELAXED))
        share->blocks = 0;
    return share->capture_id == capture_id ? share->blocks : 0;
}

uint32_t gpu_share_claim(struct gpu_share *share, uint32_t wanted, void *stream,
                         const struct gpu_capture *capture)
{
    uint64_t capture_id = capture->active ? capture->id + 1 : 0;
    uint32_t taken = 0;

    pthread_mutex_lock(&lock);
    for (struct gpu_share *other = shares; other; other = other->next)
        if (other->device == share->device && other->team != share->team && other->stream != stream)
            taken += share_in_use(other, capture_id);
    uint32_t most = gpu_share_blocks(share->room - MIN(taken, share->room), share->min_blocks);
    uint32_t blocks = wanted < most ? wanted : most, earlier = share_in_use(share, capture_id);
    share->blocks = blocks > earlier ? blocks : earlier;
    share->capture_id = capture_id;
    share->stream = stream;
    __atomic_store_n(&share->launching, true, __ATOMIC_RELAXED);
    pthread_mutex_unlock(&lock);
    return blocks;
}

void gpu_share_launched(struct gpu_share *share)
{
    __atomic_store_n(&share->launching, false, __ATOMIC_RELEASE);
}

bool gpu_share_claim_queue(struct gpu_share *share)
{
    uint32_t waiting = 0;

    pthread_mutex_lock(&lock);
    for (const struct gpu_share *other = shares; other; other = other->next)
        waiting += other->device == share->device && other->stream != share->stream &&
                   __atomic_load_n(&other->status->completed, __ATOMIC_RELAXED) < other->waits_until;
    if (waiting < MOST_WAITING_STREAMS)
        share->waits_until = share->status->enqueued;
    pthread_mutex_unlock(&lock);
    return waiting < MOST_WAITING_STREAMS;
}
