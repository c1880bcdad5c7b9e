/*
 * Holds a departed rank's buffered sends until each has been received, or its receiver has left or cannot be
 * reached. Receivers read and acknowledge them through the links, so this only watches.
 */
#include "daemon/rma/exports.h"
#include "ipc/buffered_sends.h"

/* The link to the rank that may still fetch the extent, or NULL. A new daemon has yet to open it. The extent
 * is untrusted. */
static struct rma_link *extent_link(struct rma_comm *rma, const struct buffered_extent *extent)
{
    uint64_t receiver = __atomic_load_n(&extent->receiver, __ATOMIC_RELAXED);
    uint32_t rank = BUFFERED_RANK(receiver);
    if (rank >= rma->ranks || rma->gone[rank] ||
        __atomic_load_n(&extent->acknowledged, __ATOMIC_RELAXED) == receiver)
        return NULL;
    struct rma_link *link = link_get(rma, rma->node_of[rank], true);
    bool lasts = link->state == LINK_OPEN || (link->epoch.next && link->state < LINK_REPORTED);
    return lasts && !link_is_local(link) ? link : NULL;
}

bool buffered_try_release(struct rma_endpoint *endpoint)
{
    struct rma_memory *memory = table_find(&endpoint->keys, KEY_BUFFERED);
    const struct buffered_sends *sends =
        memory->address % 8 ? NULL : memory_address(memory, 0, sizeof *sends);
    for (; sends && endpoint->held_extent < BUFFERED_PAGES; endpoint->held_extent++) {
        struct rma_link *link = extent_link(endpoint->rma, &sends->extents[endpoint->held_extent]);
        if (link) {
            link_probe(link, &endpoint->held_silence);
            return false;
        }
        endpoint->held_silence = (struct stopwatch){0};
    }
    exports_invalidate(endpoint->rma, memory);
    memory_put(memory);
    table_free(&endpoint->keys);
    endpoint->holding = false;
    endpoint->rma->holding--;
    return true;
}
