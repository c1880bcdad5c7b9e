/*
 * Delays a wavefront's stores and write-backs. A delayed store is in the workgroup's cache at once, so the
 * workgroup sees it and stores to one address stay in order. Completing it sends it on to memory.
 */
#include <sys/param.h>

#include "tests/emulator/gpu/wave.h"

enum {
    /* Long enough for a reader to see the flag that overtook, pass a barrier and load the data. */
    DELAY_TURNS = 12,
    DELAYED_FLAGS = 16, /* one in this many stores with sc1 is delayed too */
    STALL_NANOSECONDS = 200 * 1000 * 1000,
};

struct pending {
    uint64_t instruction, turn;
    char *line; /* NULL for a write-back */
    byte_mask bytes;
    enum scope scope;
};

static void pending_add(struct store_queue *queue, struct pending entry)
{
    entry.instruction = queue->issued;
    entry.turn = queue->turn;
    if (queue->first == queue->count)
        queue->first = queue->count = 0;
    if (queue->count == queue->capacity) {
        queue->capacity = 2 * queue->capacity + 64;
        queue->entries = reallocate(queue->entries, queue->capacity, sizeof entry);
    }
    queue->entries[queue->count++] = entry;
}

void store_issue(struct wave *wave, const struct access *access, const char *from)
{
    struct store_queue *queue = &wave->stores;
    bool flag = access->scope != SCOPE_WORKGROUP;
    uint32_t stalls = flag ? settings_get()->stalls : 0;
    bool stalled = stalls && random_below(stalls) == 0;
    bool overtakes = flag && !stalled && random_below(DELAYED_FLAGS) != 0;

    wave->worked = true;
    if (stalled)
        queue->late_until = nanoseconds_now() + STALL_NANOSECONDS;
    cache_store(&wave->group->vector_cache, access, from, overtakes);
    if (overtakes)
        queue->overtaken = queue->issued - 1;
    if (overtakes || (!flag && access->span->cached))
        return;
    for (size_t done = 0, part; done < access->size; done += part) {
        size_t offset = (uintptr_t)(access->host + done) % LINE_BYTES;
        part = MIN(access->size - done, LINE_BYTES - offset);
        pending_add(queue,
                    (struct pending){.line = access->host + done - offset, .bytes = mask_of(offset, part)});
    }
}

void write_back_issue(struct wave *wave, enum scope scope)
{
    pending_add(&wave->stores, (struct pending){.scope = scope});
}

static bool queue_is_stalled(struct store_queue *queue)
{
    if (queue->late_until && nanoseconds_now() >= queue->late_until)
        queue->late_until = 0;
    return queue->late_until;
}

static bool oldest_is_due(const struct store_queue *queue)
{
    return queue->turn - queue->entries[queue->first].turn >= DELAY_TURNS;
}

static void oldest_complete(struct wave *wave)
{
    const struct pending *entry = &wave->stores.entries[wave->stores.first++];
    struct workgroup *group = wave->group;

    if (entry->line)
        cache_flush(&group->vector_cache, entry->line, entry->bytes);
    else
        cache_write_back(&group->vector_cache, group->gpu, entry->scope);
}

bool stores_await(struct wave *wave, unsigned left)
{
    struct store_queue *queue = &wave->stores;

    while (queue->first < queue->count && queue->entries[queue->first].instruction + left <= queue->issued) {
        bool overtaken = queue->entries[queue->first].instruction <= queue->overtaken;
        if (queue_is_stalled(queue) || (overtaken && !oldest_is_due(queue)))
            return false;
        oldest_complete(wave);
    }
    return true;
}

void stores_age(struct wave *wave)
{
    struct store_queue *queue = &wave->stores;

    queue->turn++;
    while (queue->first < queue->count && oldest_is_due(queue) && !queue_is_stalled(queue))
        oldest_complete(wave);
}
