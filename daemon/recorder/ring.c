/* Copies records while their writer goes on. */
#include <string.h>
#include <sys/param.h>

#include "daemon/recorder/recorder.h"

/* The writer may be in the slot after its last. */
static uint64_t ring_oldest(uint64_t end)
{
    return end < RECORD_SLOTS ? 0 : end - RECORD_SLOTS + 1;
}

void ring_read(const struct status_page *status, enum record_ring ring, uint64_t from, struct ring_copy *copy)
{
    const uint64_t *counter = ring == RING_EAGER ? &status->launches : &status->replays;
    uint64_t end = __atomic_load_n(counter, __ATOMIC_ACQUIRE);

    copy->first = MIN(MAX(from, ring_oldest(end)), end);
    copy->count = (uint32_t)(end - copy->first);
    for (uint32_t at = 0; at < copy->count; at++)
        copy->records[at] = *RECORD_AT(status, ring, copy->first + at);

    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    uint64_t intact = MIN(ring_oldest(__atomic_load_n(counter, __ATOMIC_RELAXED)), end);
    if (intact <= copy->first)
        return;
    copy->count = (uint32_t)(end - intact);
    memmove(copy->records, copy->records + (intact - copy->first), copy->count * sizeof *copy->records);
    copy->first = intact;
}
