/*
 * Runs sends and receives on the copy engines. For each chunk:
 *
 *   1. The sender waits until its next slot is empty, copies the chunk there, and marks the slot.
 *   2. The receiver waits for that mark, copies the chunk to its output, and clears the mark.
 *
 * So a sender runs ahead as far as its slots go. A zero-copy send is one chunk that stays in the sender's
 * buffer, and ends when its mark has been cleared.
 */
#include "libclient/exec/copy.h"
#include "libclient/runtime/error.h"

static bool queue_sends(const struct copy_queue *queue)
{
    return queue->work->signature.kind == OPERATION_SEND;
}

/* A send that may run ahead stays staged, since a receive that has been enqueued may still be far off. */
static bool transfer_is_settled(struct copy_executor *copier, struct copy_queue *queue)
{
    const struct signature *signature = &queue->work->signature;
    uint32_t shared = queue_sends(queue) ? BUFFER_BIT(BUFFER_IN) : 0;

    if (!queue->has_begun)
        copy_work_begin(copier, queue,
                        signature->root != copier->planner.rank &&
                            signature->count > copier->planner.tuning.send_ahead_bytes,
                        shared);
    return copy_work_is_settled(copier, queue, shared);
}

static char *slot_address(const struct copy_executor *copier, uint32_t sender, uint32_t receiver,
                          uint32_t slot)
{
    return copier->arenas[sender] + copy_layout_slot(&copier->layout, receiver - (receiver > sender), slot);
}

static void wait_enqueue(struct copy_executor *copier, const struct copy_queue *queue, uint64_t position,
                         uint64_t *word, uint64_t value)
{
    copy_position_set(copier, queue->branch, position);
    stream_await(&copier->branches[queue->branch], word, value);
    copy_position_set(copier, queue->branch, 0);
}

static void chunk_send(struct copy_executor *copier, struct copy_queue *queue, uint32_t slot, uint64_t bytes)
{
    struct stream_writer *stream = &copier->branches[queue->branch];
    uint32_t me = copier->planner.rank, peer = queue->work->signature.root;
    uint64_t *mark = &copier->device_flags[peer].slots[me][slot];

    wait_enqueue(copier, queue, COPY_POSITION(queue->tag, slot), mark, 0);
    if (COPY_POSITION_INDEX(queue->unread) == slot)
        queue->unread = 0;
    if (queue->vote == VOTE_ZERO_COPY)
        queue->unread = COPY_POSITION(queue->tag, slot);
    else
        stream_copy(stream, slot_address(copier, me, peer, slot), queue->work->in + queue->done, bytes);
    stream_write(stream, mark, COPY_SLOT_TAG(queue->tag));
}

static void chunk_receive(struct copy_executor *copier, const struct copy_queue *queue, uint32_t slot,
                          uint64_t bytes)
{
    struct stream_writer *stream = &copier->branches[queue->branch];
    uint32_t me = copier->planner.rank, peer = queue->work->signature.root;
    uint64_t *mark = &copier->device_flags[me].slots[peer][slot];
    const char *source = queue->vote == VOTE_ZERO_COPY
                             ? (const char *)copy_work_address(copier, queue, peer, 0)
                             : slot_address(copier, peer, me, slot);

    wait_enqueue(copier, queue, COPY_POSITION(queue->tag, slot), mark, COPY_SLOT_TAG(queue->tag));
    stream_copy(stream, queue->work->out + queue->done, source, bytes);
    stream_write(stream, mark, 0);
}

static void chunk_enqueue(struct copy_executor *copier, struct copy_queue *queue)
{
    const struct work *work = queue->work;
    uint64_t bytes = work->signature.count - queue->done;

    if (work->signature.root == copier->planner.rank) {
        stream_copy(&copier->branches[queue->branch], work->out, work->in, bytes);
    } else {
        uint32_t slot = work->signature.count <= copier->layout.small_slot_bytes
                            ? queue->small_chunks++ % COPY_SMALL_SLOTS
                            : COPY_SMALL_SLOTS + queue->large_chunks++ % COPY_LARGE_SLOTS;
        if (queue->vote == VOTE_STAGED)
            bytes = least(bytes, copier->layout.large_slot_bytes);
        if (queue_sends(queue))
            chunk_send(copier, queue, slot, bytes);
        else
            chunk_receive(copier, queue, slot, bytes);
    }
    queue->done += bytes;
    queue->has_begun = queue->done < work->signature.count;
    queue->work += !queue->has_begun;
}

/*
 * Queues that share a stream go in step, sends first, as their peers do. Chunks are submitted in that order
 * too, in case streams share a hardware queue.
 */
ncclResult_t copy_transfers_advance(struct copy_executor *copier)
{
    struct copy_queue **queues = copier->active, **end = queues + copier->active_count;
    bool are_settled = true;

    for (struct copy_queue **queue = queues; queue < end; queue++)
        are_settled &= (*queue)->work == (*queue)->end || transfer_is_settled(copier, *queue);
    for (struct copy_queue **queue = queues; are_settled && queue < end; queue++) {
        if ((*queue)->work == (*queue)->end)
            continue;
        chunk_enqueue(copier, *queue);
        if (copier->forked)
            TRY(stream_flush(&copier->branches[(*queue)->branch], NULL));
    }
    return copier->branches->result;
}

void copy_transfers_end(struct copy_executor *copier)
{
    uint32_t me = copier->planner.rank;

    for (struct copy_queue **queue = copier->active; queue < copier->active + copier->active_count; queue++) {
        uint64_t unread = (*queue)->unread;
        if (unread)
            wait_enqueue(copier, *queue, unread,
                         &copier->device_flags[COPY_ROOT(unread)].slots[me][COPY_POSITION_INDEX(unread)], 0);
        (*queue)->unread = 0;
    }
}
