/* Takes descriptors from queues, in order, and finds what they name. */
#include "daemon/gin/queue.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "daemon/gin/descriptor.h"

/* One queue's share of a turn. */
enum { STEPS_PER_TURN = 256, BYTES_PER_TURN = 1 << 20 };

/* A queue that an earlier daemon served goes on where that one stopped, if it stopped between descriptors. */
void queue_new(struct endpoint *endpoint, uint32_t number, struct queue_page *page, bool polled)
{
    struct queue *queue = must_alloc(sizeof *queue);
    queue->endpoint = endpoint;
    queue->page = page;
    queue->number = number;
    queue->polled = polled;
    queue->taken = queue->completed = __atomic_load_n(&page->completed, __ATOMIC_RELAXED);
    queue->failure = (int)__atomic_load_n(&page->failure, __ATOMIC_RELAXED);
    queue->stopped = queue->failure;
    if (__atomic_load_n(&page->taken, __ATOMIC_RELAXED) != queue->taken)
        queue_fail(queue, ECONNRESET, FAILURE_WORD(FAILURE_DAEMON_LOST, endpoint->rank));
    TAILQ_INSERT_TAIL(&endpoint->mesh->queues, queue, entry);
}

struct queue *queue_find(const struct endpoint *endpoint, uint32_t number)
{
    struct queue *queue;
    TAILQ_FOREACH (queue, &endpoint->mesh->queues, entry)
        if (queue->endpoint == endpoint && queue->page && queue->number == number)
            break;
    return queue;
}

size_t queues_count(const struct endpoint *endpoint)
{
    size_t count = 0;
    const struct queue *queue;
    TAILQ_FOREACH (queue, &endpoint->mesh->queues, entry)
        count += queue->endpoint == endpoint;
    return count;
}

void queue_close(struct queue *queue)
{
    if (queue->page && queue->orphaned)
        account_refund(&queue->endpoint->mesh->net.account, RESOURCE_QUEUES, 1);
    if (queue->page)
        munmap(queue->page, QUEUE_BYTES);
    queue->page = NULL;
    queue->stopped = true;
    queue_fail(queue, ECANCELED, 0);
}

static void descriptor_release(struct queue *queue)
{
    if (queue->phase == QUEUE_DETOURING)
        detour_clear(&queue->detour);
    operands_drop(&queue->named);
    queue->phase = QUEUE_EMPTY;
}

void queue_free(struct queue *queue)
{
    queue_close(queue);
    flights_retire(queue);
    descriptor_release(queue);
    TAILQ_REMOVE(&queue->endpoint->mesh->queues, queue, entry);
    free(queue);
}

void queue_fail(struct queue *queue, int error, uint64_t blame)
{
    if (queue->failure)
        return;
    queue->failure = error;
    queue->blame = blame;
}

static bool descriptor_refuse(struct queue *queue, int error)
{
    queue_fail(queue, error, FAILURE_WORD(FAILURE_DESCRIPTOR, queue->endpoint->rank));
    return false;
}

enum fate peer_fate(struct queue *queue, const struct link *link, uint32_t rank, bool reads, bool expendable)
{
    enum failure_cause gone = link->mesh->gone[rank];
    if (gone && !reads && (gone == FAILURE_PEER_LEFT || expendable))
        return FATE_DROP;
    if (!gone && link->state != LINK_JUDGED)
        return link->state == LINK_OPEN ? FATE_GO : FATE_WAIT;
    queue_fail(queue, gone ? ESRCH : EHOSTUNREACH, gone ? FAILURE_WORD(gone, rank) : link->blame);
    return FATE_FAIL;
}

static bool descriptor_is_written(const struct queue *queue)
{
    return __atomic_load_n(&queue->page->slots[queue->taken % QUEUE_SLOTS].stamp, __ATOMIC_ACQUIRE) ==
           QUEUE_STAMP(queue->taken);
}

/* The rank can change the slot at any time, so each word is read once, into the copy that is checked. */
static bool descriptor_take(struct queue *queue)
{
    if (!descriptor_is_written(queue))
        return false;
    if (queue->orphaned && queue->taken >= queue->last)
        return descriptor_refuse(queue, ECANCELED);
    struct mesh *mesh = queue->endpoint->mesh;
    queue->descriptor = *(const volatile struct descriptor *)&queue->page->slots[queue->taken % QUEUE_SLOTS];
    if (!descriptor_normalize(&queue->descriptor, queue->endpoint->rank, mesh->ranks))
        return descriptor_refuse(queue, EINVAL);
    __atomic_store_n(&queue->page->taken, ++queue->taken, __ATOMIC_RELAXED);
    queue->link = link_get(mesh, mesh->node_of[queue->descriptor.peer], true);
    queue->phase = QUEUE_RESOLVING;
    return true;
}

/* Returns whether the answer is there. */
static bool remote_is_lent(struct queue *queue, struct remote *remote)
{
    if (remote && remote->state == REMOTE_EARLY && queue->orphaned)
        return descriptor_refuse(queue, ENOENT);
    if (!remote || remote->state != REMOTE_MISSING)
        return !remote || remote->state == REMOTE_LENT;
    remote_forget(remote);
    return descriptor_refuse(queue, ENOENT);
}

static bool operands_fit(const struct operands *named, const struct descriptor *descriptor)
{
    const struct remote *far = named->far, *signal = named->signal;
    return (!named->near || range_fits(descriptor->local_offset, descriptor->size, named->near->size)) &&
           (!far || range_fits(descriptor->remote_offset, descriptor->size, far->size)) &&
           (!far || descriptor->op != DESCRIPTOR_PUT_VALUE ||
            word_fits(descriptor->remote_offset, descriptor->size, far->size, far->skew)) &&
           (!signal || word_fits(descriptor->signal_offset, 8, signal->size, signal->skew));
}

static bool operands_are_direct(const struct queue *queue)
{
    const struct operands *named = &queue->named;
    return (!named->near || link_reaches(queue->link, named->near)) &&
           (!named->far || named->far->kind != MEMORY_SERVED) &&
           (!named->signal || (named->signal->kind == MEMORY_HOST && queue->descriptor.op != DESCRIPTOR_GET));
}

static bool descriptor_resolve(struct queue *queue)
{
    const struct descriptor *descriptor = &queue->descriptor;
    struct operands named = {0};
    if (descriptor->local_key && !(named.near = table_find(&queue->endpoint->keys, descriptor->local_key)))
        return descriptor_refuse(queue, ENOENT);
    if (named.near && fence_bars(queue->link, queue->endpoint, named.near))
        return false;
    if (descriptor->remote_key)
        named.far = remote_find(queue->link, descriptor->peer, descriptor->remote_key);
    if (descriptor->signal_key)
        named.signal = remote_find(queue->link, descriptor->peer, descriptor->signal_key);
    if (!remote_is_lent(queue, named.far) || !remote_is_lent(queue, named.signal))
        return false;
    if (!operands_fit(&named, descriptor))
        return descriptor_refuse(queue, ERANGE);
    operands_hold(&named);
    queue->named = named;
    queue->move =
        (struct move){named, descriptor->local_offset, descriptor->remote_offset, descriptor->size, true};
    queue->phase = operands_are_direct(queue) ? QUEUE_MOVING : QUEUE_DETOURING;
    return true;
}

/* Ends a descriptor that has nothing more to move. */
static bool descriptor_finish(struct queue *queue)
{
    if ((queue->phase == QUEUE_DETOURING && !queue_is_grounded(queue)) || !flight_mark(queue))
        return false;
    descriptor_release(queue);
    return true;
}

/* A flush holds up nothing behind it: its signal is given when its turn comes to complete. */
static bool flush_mark(struct queue *queue)
{
    const struct descriptor *descriptor = &queue->descriptor;
    struct memory *memory = table_find(&queue->endpoint->keys, descriptor->signal_key);
    uint64_t *word = memory ? memory_reach(memory, descriptor->signal_offset, 8) : NULL;
    if (!word || (uintptr_t)word % 8)
        return descriptor_refuse(queue, ENOENT);
    struct flight *flight = flight_mark(queue);
    if (!flight)
        return false;
    flight->word = word;
    flight->transfer.signal_add = descriptor->signal_add;
    flight->named.near = memory;
    operands_hold(&flight->named);
    descriptor_release(queue);
    return true;
}

static bool descriptor_advance(struct queue *queue)
{
    const struct descriptor *descriptor = &queue->descriptor;
    if (!descriptor->size && !descriptor->signal_key)
        return descriptor_finish(queue);
    bool reads = descriptor->op == DESCRIPTOR_GET && !detour_has_moved(&queue->detour), finished = false;
    enum fate fate =
        peer_fate(queue, queue->link, descriptor->peer, reads, descriptor_is_expendable(descriptor));
    if (fate != FATE_GO)
        return fate == FATE_DROP && descriptor_finish(queue);
    if (queue->phase == QUEUE_RESOLVING)
        return descriptor_resolve(queue);
    if (queue->phase == QUEUE_DETOURING && queue->orphaned)
        return descriptor_refuse(queue, ECANCELED);
    if (queue->phase == QUEUE_DETOURING)
        return detour_advance(queue, &finished) && (!finished || descriptor_finish(queue));
    if (descriptor->op == DESCRIPTOR_FLUSH)
        return flush_mark(queue);
    if (!move_advance(queue))
        return false;
    if (move_is_posted(&queue->move))
        descriptor_release(queue);
    return true;
}

/* Whoever sees the failure finds the error word set. */
static void failure_show(struct queue *queue)
{
    endpoint_raise(queue->endpoint, queue->blame);
    __atomic_store_n(&queue->page->blame, queue->blame, __ATOMIC_RELAXED);
    __atomic_store_n(&queue->page->failure, (uint32_t)queue->failure, __ATOMIC_RELEASE);
    queue->stopped = true;
}

static bool queue_turn(struct queue *queue)
{
    int steps = flights_retire(queue);
    queue->allowance = BYTES_PER_TURN;
    while (!queue->failure && steps < STEPS_PER_TURN &&
           (queue->phase == QUEUE_EMPTY ? descriptor_take(queue) : descriptor_advance(queue)))
        steps++;
    steps += flights_retire(queue);
    if (queue->failure && queue_is_grounded(queue)) {
        descriptor_release(queue);
        if (!queue->stopped)
            failure_show(queue);
    }
    return steps;
}

static enum pace queue_pace(const struct queue *queue)
{
    if (queue->phase != QUEUE_EMPTY || !queue_is_grounded(queue))
        return PACE_WAITING;
    return queue->polled && !queue->failure ? PACE_POLLED : PACE_ASLEEP;
}

static bool queue_has_work(const struct queue *queue)
{
    return !queue_is_grounded(queue) ||
           (!queue->failure && (queue->phase != QUEUE_EMPTY || descriptor_is_written(queue)));
}

void queue_orphan(struct queue *queue, bool lives)
{
    struct mesh *mesh = queue->endpoint->mesh;
    if (lives && queue->named.near && queue->named.near->key >= KEY_FIRST_FREE)
        queue_fail(queue, ECANCELED, 0);
    if (mesh->net.nodes == 1 || !queue_has_work(queue)) {
        queue_close(queue);
        return;
    }
    queue->orphaned = true;
    queue->last = queue->completed + QUEUE_SLOTS;
    account_impose(&mesh->net.account, RESOURCE_QUEUES, 1);
}

bool queues_are_open(const struct endpoint *endpoint)
{
    const struct queue *queue;
    TAILQ_FOREACH (queue, &endpoint->mesh->queues, entry)
        if (queue->endpoint == endpoint && queue->page)
            return true;
    return false;
}

enum pace queues_turn(struct mesh *mesh)
{
    enum pace pace = PACE_ASLEEP;
    for (struct queue *queue = TAILQ_FIRST(&mesh->queues), *next; queue; queue = next) {
        next = TAILQ_NEXT(queue, entry);
        enum pace own = queue_turn(queue) ? PACE_BUSY : queue_pace(queue);
        pace = MAX(pace, own);
        if (queue->orphaned && !queue_has_work(queue))
            queue_close(queue);
        if (!queue->page && queue_is_grounded(queue))
            queue_free(queue);
    }
    return pace;
}

/* The exchange pairs with that of queue_ring(): either the rank sees the doze, or this sees its descriptor.
 */
enum pace queues_doze(struct mesh *mesh, bool dozing)
{
    enum pace pace = PACE_ASLEEP;
    struct queue *queue;
    TAILQ_FOREACH (queue, &mesh->queues, entry) {
        enum pace own = queue_pace(queue);
        if (!queue->failure) {
            __atomic_exchange_n(&queue->page->dozing, dozing, __ATOMIC_SEQ_CST);
            if (queue->phase == QUEUE_EMPTY && descriptor_is_written(queue))
                own = PACE_BUSY;
        }
        pace = MAX(pace, own);
    }
    return pace;
}
