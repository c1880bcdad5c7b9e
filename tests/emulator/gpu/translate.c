/* Remembers the latest translations of GPU addresses. */
#include <stdatomic.h>

#include "tests/emulator/gpu/gpu.h"

static struct translation {
    struct span span;
    uint64_t generation;
} translations[MAX_GPUS][32];

static _Atomic uint64_t generation;

void translations_forget(void)
{
    generation++;
}

const struct span *span_find(int gpu, uint64_t address)
{
    static size_t oldest;
    uint64_t now = generation;

    for (struct translation *known = translations[gpu]; known < translations[gpu] + LENGTH(*translations);
         known++)
        if (address - known->span.address < known->span.size && known->generation == now)
            return &known->span;
    struct span span;
    if (!memory_translate(gpu, address, &span))
        return NULL;
    struct translation *slot = &translations[gpu][oldest++ % LENGTH(translations[gpu])];
    *slot = (struct translation){span, now};
    return &slot->span;
}

void *memory_reach(int gpu, uint64_t address, const char *what)
{
    const struct span *span = span_find(gpu, address);
    if (!span)
        fatal("memory access fault on GPU %d at %#lx: %s", gpu, address, what);
    return span->host + (address - span->address);
}
