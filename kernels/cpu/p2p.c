#include "kernels/cpu/p2p.h"

#include "ipc/monotonic.h"
#include "kernels/cpu/move.h"

enum cpu_progress cpu_p2p_step(struct p2p_engine *engine, const struct port *port)
{
    struct notice notice;
    enum need need;

    if (!engine->count)
        return CPU_DONE;
    while ((need = p2p_engine_advance(engine, port, (uint64_t)monotonic_ns())) == NEED_MOVE)
        cpu_copy(&engine->operand);
    if (need == NEED_NOTHING)
        return CPU_DONE;
    if (engine->misses == 0) {
        engine->misses = 1;
        return CPU_MOVED;
    }
    if (!p2p_engine_is_lost(engine, port, &notice))
        return CPU_STUCK;
    notice_record(&notice, port);
    return CPU_FAILED;
}

size_t cpu_p2p_outstanding(const struct port *port)
{
    const uint64_t *starts = port->p2p.counters->extent_starts;
    size_t count = 0;

    for (uint32_t page = 0; (page = bitmap_find(starts, page, true)) < BUFFERED_PAGES; page++) {
        const struct buffered_extent *extent = &port->p2p.buffer->extents[page];
        count += word_load(&extent->acknowledged) != word_load(&extent->receiver);
    }
    return count;
}
