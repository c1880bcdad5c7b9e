/* Maps the regions that peers offer, and unmaps them when that is safe. */
#include "libclient/reg/import.h"

#include <search.h>
#include <stdio.h>
#include <stdlib.h>

#include "libclient/memory/mapping.h"

static uint64_t import_key(const struct import *import)
{
    return (uint64_t)import->owner << 56 | (uint64_t)import->id.row << 32 | import->id.generation;
}

static int import_compare(const void *a, const void *b)
{
    return (import_key(a) > import_key(b)) - (import_key(a) < import_key(b));
}

static void import_free(void *opaque)
{
    struct import *import = opaque;

    if (import->has_slot)
        mapping_remove_slot(import->mapping, import->offset);
    mapping_close(import->mapping);
    free(import);
}

static bool import_map(struct registry *registry, struct import *import, const struct region_import *region,
                       char failure[LIMIT_REASON_BYTES])
{
    void *address;

    import->mapping = mapping_open(registry->setup.device, region->base, region->segments,
                                   region->segment_count, &address, failure);
    import->offset = region->address - region->base;
    import->has_slot =
        import->mapping && mapping_add_slot(import->mapping, region->segments, import->offset, failure);
    if (!import->has_slot)
        return false;
    import->shift = (int64_t)((uintptr_t)address - region->base);
    if (REGION_PEER_OFFSET(REGION_PEER_WORD(0, import->shift)) != import->shift) {
        snprintf(failure, LIMIT_REASON_BYTES, "its mapping at %p is misaligned, or too far from the original",
                 address);
        return false;
    }

    pthread_mutex_lock(&registry->lock);
    struct import **listed = tsearch(import, &registry->imports, import_compare);
    bool is_new = listed && *listed == import;
    pthread_mutex_unlock(&registry->lock);
    if (!is_new)
        snprintf(failure, LIMIT_REASON_BYTES, "%s", listed ? "it was offered twice" : "out of memory");
    return is_new;
}

void import_open(void *context, const struct region_import *region, struct import_answer *answer)
{
    struct import *import = malloc(sizeof(*import));

    if (!import) {
        snprintf(answer->failure, sizeof(answer->failure), "out of memory");
        return;
    }
    *import = (struct import){.owner = region->owner, .id = region->id, .holds = 1};
    if (!import_map(context, import, region, answer->failure)) {
        import_free(import);
        return;
    }
    answer->value = (uint64_t)import->shift;
    answer->mapping = import;
}

/* Only a live owner vouches that no operation reads the region any more. Otherwise it stays until the end. */
void import_drop(void *context, int owner, struct region_id id, void *mapping)
{
    struct registry *registry = context;
    struct import *import = mapping;

    (void)id;
    if (__atomic_load_n(&registry->setup.status->departed, __ATOMIC_ACQUIRE) >> owner & 1)
        return;

    pthread_mutex_lock(&registry->lock);
    bool now = !registry->closing && !registry->claiming;
    if (!now) {
        import->next = registry->dropped;
        registry->dropped = import;
    }
    pthread_mutex_unlock(&registry->lock);
    if (now)
        import_release(registry, import);
}

void imports_begin_claims(struct registry *registry)
{
    pthread_mutex_lock(&registry->lock);
    registry->claiming = true;
    pthread_mutex_unlock(&registry->lock);
}

void imports_end_claims(struct registry *registry)
{
    pthread_mutex_lock(&registry->lock);
    struct import *dropped = registry->dropped;
    registry->dropped = NULL;
    registry->claiming = false;
    pthread_mutex_unlock(&registry->lock);

    for (struct import *next; dropped; dropped = next) {
        next = dropped->next;
        import_release(registry, dropped);
    }
}

struct import *import_claim(struct registry *registry, int owner, struct region_id id)
{
    struct import key = {.owner = owner, .id = id};

    pthread_mutex_lock(&registry->lock);
    struct import **listed = tfind(&key, &registry->imports, import_compare);
    struct import *import = listed ? *listed : NULL;
    if (import)
        import->holds++;
    pthread_mutex_unlock(&registry->lock);
    return import;
}

void import_release(struct registry *registry, struct import *import)
{
    if (!import)
        return;
    pthread_mutex_lock(&registry->lock);
    bool last = --import->holds == 0;
    if (last)
        tdelete(import, &registry->imports, import_compare);
    pthread_mutex_unlock(&registry->lock);
    if (last)
        import_free(import);
}

void imports_free(struct registry *registry)
{
    tdestroy(registry->imports, import_free);
}
