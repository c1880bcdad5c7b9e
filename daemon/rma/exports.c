/*
 * Exports memory to other nodes and imports theirs. A node looks a key up when a WQE first names it, and
 * checks later WQEs against the import. A removed key stays mapped until every importer has released it.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/rma/exports.h"
#include "ipc/ledger.h"

enum {
    RETRY_NS = 500000,   /* before looking up again a key that is not added yet */
    STALE_NS = 50000000, /* before a MISSING answer that no queue has used expires */
};

static Ferry__KeyName name_make(uint32_t rank, uint32_t key)
{
    Ferry__KeyName name = FERRY__KEY_NAME__INIT;
    name.rank = rank;
    name.key = key;
    return name;
}

/* Over the limit, the charge is still made. The link fails, and then refunds everything. */
static void exports_charge(struct rma_link *link, size_t segments)
{
    const char *refusal = account_charge(&link->rma->account, RESOURCE_EXPORTS, segments);
    if (!refusal)
        return;
    link_refuse(link, refusal);
    account_force_charge(&link->rma->account, RESOURCE_EXPORTS, segments);
}

/* The importer. A key is charged as one segment until its export says otherwise. */

static void import_request(struct rma_import *import)
{
    Ferry__KeyName name = name_make(import->rank, import->key);
    import->state = IMPORT_REQUESTED;
    link_send(import->link, LINK_MESSAGE(KEY_LOOKUP, key_lookup, &name));
}

struct rma_import *import_get(struct rma_nic *nic, struct rma_link *link, uint32_t rank, uint32_t key)
{
    struct rma_import *import = import_find(nic, rank, key);
    if (import && import->link == link)
        return import;
    import_put(table_remove(&nic->imports, key_name(rank, key))); /* of a link that this one has replaced */
    if (!(import = table_find(&link->imports, key_name(rank, key)))) {
        import = must_alloc(sizeof *import);
        *import = (struct rma_import){.references = 1, .link = link, .rank = rank, .key = key};
        must(table_add(&link->imports, key_name(rank, key), import));
        exports_charge(link, 1);
        import_request(import);
    } else if ((import->state == IMPORT_EARLY || import->state == IMPORT_MISSING) &&
               worker_now(nic->net.worker) - import->answered >
                   (import->state == IMPORT_EARLY ? RETRY_NS : STALE_NS)) {
        import_request(import);
    }
    if (import->state != IMPORT_READY)
        return import;
    struct rma_import *copy = must_alloc(sizeof *copy);
    *copy = *import;
    copy->references = 1;
    copy->original = import;
    import->references++;
    must(table_add(&nic->imports, key_name(rank, key), copy));
    return copy;
}

void import_free(struct rma_import *import)
{
    struct rma_comm *rma = import->link->rma;
    links_lock(rma);
    if (import->original) {
        import_put(import->original);
    } else {
        if (import->state == IMPORT_READY && !import->shift)
            link_send(import->link, LINK_MESSAGE(RELEASED, released, import->export_id));
        account_refund(&rma->account, RESOURCE_EXPORTS, MAX(import->extent_count, 1u));
        free(import->extents);
        import_put(import->next_spare);
    }
    links_unlock(rma);
    free(import);
}

void import_forget(struct rma_import *import)
{
    if (import->state == IMPORT_READY)
        nics_notify(import->link->rma, NEWS_KEYS);
    import_put(table_remove(&import->link->imports, key_name(import->rank, import->key)));
}

uint64_t import_locate(const struct rma_import *import, uint64_t offset, struct remote_ref *ref)
{
    const struct import_extent *extent = import->extents;
    for (uint32_t count = import->extent_count; count > 1; count -= count / 2)
        if (extent[count / 2].start <= offset)
            extent += count / 2;
    *ref = (struct remote_ref){import->export_id, offset, extent->address + (offset - extent->start),
                               extent->packed_rkey};
    return extent->size - (offset - extent->start);
}

static bool extent_read(struct import_extent *extent, const Ferry__ExportExtent *sent, uint64_t start)
{
    *extent = (struct import_extent){.start = start, .size = sent->size, .address = sent->address};
    if (!sent->size || sent->packed_rkey.len > PACKED_RKEY_BYTES)
        return false;
    if (sent->packed_rkey.len)
        memcpy(extent->packed_rkey, sent->packed_rkey.data, sent->packed_rkey.len);
    return true;
}

static const char *import_fill(struct rma_import *import, const Ferry__KeyExport *exported)
{
    if (!exported->n_extents || exported->n_extents > LIMIT_REGION_SEGMENTS ||
        exported->kind > MEMORY_BOUNCED || exported->nic >= LIMIT_COMM_NICS)
        return "an export that is malformed, or has more than 512 segments";
    import->extents = must_alloc(exported->n_extents * sizeof *import->extents);
    for (size_t i = 0; i < exported->n_extents; i++)
        if (!extent_read(&import->extents[i], exported->extents[i], import->size) ||
            __builtin_add_overflow(import->size, exported->extents[i]->size, &import->size))
            return "an export with a bad extent";
    if (exported->ledger && (!extent_read(&import->ledger, exported->ledger, 0) ||
                             import->ledger.size < ledger_bytes(import->link->rma->ranks)))
        return "an export with a bad ledger";
    if (import->next_spare && import->next_spare->size != import->size)
        return "exports of one key that differ in size";
    import->extent_count = (uint32_t)exported->n_extents;
    exports_charge(import->link, import->extent_count - 1);
    import->export_id = exported->export_id;
    import->nic = exported->nic;
    bool is_reached =
        exported->kind != MEMORY_DMABUF || link_reaches_gpu(import->link, import_backup(import));
    import->kind = is_reached ? exported->kind : MEMORY_BOUNCED;
    import->misalignment = exported->misalignment % 16;
    import->state = IMPORT_READY;
    return NULL;
}

/* The exports for spare NICs precede the key's own. */
static const char *spare_import_add(struct rma_import *import, const Ferry__KeyExport *exported)
{
    int count = 0;
    for (const struct rma_import *spare = import->next_spare; spare; spare = spare->next_spare)
        count++;
    if (count > MAX_SPARES)
        return "more than 9 exports of one key";
    struct rma_import *spare = must_alloc(sizeof *spare);
    *spare = (struct rma_import){
        .references = 1, .link = import->link, .shift = exported->shift, .next_spare = import->next_spare};
    import->next_spare = spare;
    exports_charge(import->link, 1);
    return import_fill(spare, exported);
}

const char *imports_on_export(struct rma_link *link, const Ferry__KeyExport *exported)
{
    struct rma_import *import =
        table_find(&link->imports, key_name(exported->name->rank, exported->name->key));
    if (!import)
        return NULL;
    if (import->state != IMPORT_REQUESTED || import->extents)
        return "an export that was not requested";
    if (exported->shift)
        return spare_import_add(import, exported);
    nics_notify(link->rma, NEWS_ANY);
    if (exported->state == FERRY__KEY_EXPORT__STATE__EXPORTED)
        return import_fill(import, exported);
    import->state = exported->state == FERRY__KEY_EXPORT__STATE__EARLY ? IMPORT_EARLY : IMPORT_MISSING;
    import->answered = worker_now(link->rma->worker);
    return NULL;
}

void imports_on_invalidate(struct rma_link *link, const Ferry__KeyName *name)
{
    struct rma_import *import = table_find(&link->imports, key_name(name->rank, name->key));
    if (import)
        import_forget(import);
}

/* Its buffered sends stay until its daemon invalidates them. */
void imports_forget_rank(struct rma_link *link, uint32_t rank)
{
    struct rma_import *import;
    TABLE_EACH (&link->imports, import)
        if (import->rank == rank && import->key != KEY_BUFFERED)
            import_forget(import);
}

/* The exporter. */

static Ferry__ExportExtent *extent_describe(Ferry__ExportExtent *sent, const struct memory_extent *extent)
{
    ferry__export_extent__init(sent);
    sent->size = extent->size;
    sent->address = extent->address;
    if (extent->region)
        sent->packed_rkey = (ProtobufCBinaryData){PACKED_RKEY_BYTES, extent->region->packed_rkey};
    return sent;
}

static void export_send(struct rma_link *link, Ferry__KeyExport reply, const struct rma_memory *memory,
                        const struct rma_memory *marks)
{
    Ferry__ExportExtent extents[LIMIT_REGION_SEGMENTS], *list[LIMIT_REGION_SEGMENTS], ledger;
    for (uint32_t i = 0; i < memory->extent_count; i++)
        list[i] = extent_describe(&extents[i], &memory->extents[i]);
    reply.ledger = marks ? extent_describe(&ledger, marks->extents) : NULL;
    reply.state = FERRY__KEY_EXPORT__STATE__EXPORTED;
    reply.kind = link_reaches(link, memory) ? memory->kind : MEMORY_BOUNCED;
    reply.misalignment = memory->address % 16;
    reply.n_extents = memory->extent_count;
    reply.extents = list;
    link_send(link, LINK_MESSAGE(KEY_EXPORT, key_export, &reply));
}

const char *exports_on_lookup(struct rma_link *link, const Ferry__KeyName *name)
{
    const struct rma_comm *rma = link->rma;
    if (name->rank >= rma->ranks || rma->node_of[name->rank] != rma->node)
        return "a key lookup for a rank of another node";
    const struct rma_endpoint *endpoint =
        name->key == KEY_BUFFERED ? table_find(&rma->endpoints, name->rank) : endpoint_find(rma, name->rank);
    struct rma_memory *memory = endpoint ? table_find(&endpoint->keys, name->key) : NULL;
    Ferry__KeyName echo = name_make(name->rank, name->key);
    Ferry__KeyExport exported = FERRY__KEY_EXPORT__INIT;
    exported.name = &echo;
    if (!memory) {
        /* If the rank is gone, the peer has been told so before this answer. */
        bool early = name->key == KEY_ARENA ||
                     (endpoint ? endpoint->resuming : rma->resumed && !rma->gone[name->rank]);
        exported.state = early ? FERRY__KEY_EXPORT__STATE__EARLY : FERRY__KEY_EXPORT__STATE__MISSING;
        link_send(link, LINK_MESSAGE(KEY_EXPORT, key_export, &exported));
        return NULL;
    }
    if (revoke_fails_link(link, endpoint, memory))
        return NULL;
    if (!table_find(&link->exports, memory->export_id)) {
        must(table_add(&link->exports, memory->export_id, memory));
        memory->references++;
        exports_charge(link, memory->extent_count);
    }
    exported.export_id = memory->export_id;
    exported.has_nic = exported.has_shift = true;
    for (uint32_t i = 0; i <= BACKUP && !link_is_local(link); i++) {
        const struct rma_memory *marks = memory->ledger ? memory->ledger->spares[i] : NULL;
        if (!memory->spares[i] || (i == BACKUP && memory->ledger && !marks))
            continue;
        exported.nic = endpoint->spares[i].nic->index;
        exported.shift = endpoint->spares[i].shift;
        export_send(link, exported, memory->spares[i], marks);
    }
    exported.nic = endpoint->nic->index;
    exported.shift = 0;
    export_send(link, exported, memory, memory->ledger);
    return NULL;
}

static void export_end(struct rma_link *link, struct rma_memory *memory)
{
    if (memory)
        account_refund(&link->rma->account, RESOURCE_EXPORTS, memory->extent_count);
    memory_put(memory);
}

void exports_on_released(struct rma_link *link, uint64_t export_id)
{
    export_end(link, table_remove(&link->exports, export_id));
    nics_notify(link->rma, NEWS_KEYS);
}

void exports_invalidate(struct rma_comm *rma, const struct rma_memory *memory)
{
    Ferry__KeyName name = name_make(memory->rank, memory->key);
    for (uint32_t node_index = 0; memory->references > 1 && node_index < rma->nodes; node_index++) {
        struct rma_link *link = rma->links[node_index];
        if (link && table_find(&link->exports, memory->export_id))
            link_send(link, LINK_MESSAGE(KEY_INVALIDATE, key_invalidate, &name));
    }
}

void link_clear_keys(struct rma_link *link)
{
    struct rma_memory *memory;
    struct rma_import *import;
    TABLE_EACH (&link->exports, memory)
        export_end(link, memory);
    TABLE_EACH (&link->imports, import)
        import_put(import);
    table_free(&link->exports);
    table_free(&link->imports);
    nics_notify(link->rma, NEWS_KEYS);
}

void key_caches_clear(struct rma_nic *nic)
{
    struct rma_memory *memory;
    struct rma_import *import;
    TABLE_EACH (&nic->exports, memory)
        memory_put(memory);
    TABLE_EACH (&nic->imports, import)
        import_put(import);
    table_free(&nic->exports);
    table_free(&nic->imports);
}

/* The cache keeps the memory mapped until the next poll, even if another thread ends the export. */
static struct rma_memory *export_find(struct rma_nic *nic, struct rma_link *link, uint64_t export_id)
{
    uint64_t key = export_id * link->rma->nodes + link->node;
    struct rma_memory *cached = table_find(&nic->exports, key);
    if (cached && cached->export_id == export_id && !(nic->news & NEWS_KEYS))
        return cached;
    links_lock(link->rma);
    struct rma_memory *memory = table_find(&link->exports, export_id);
    if (memory && !cached) {
        must(table_add(&nic->exports, key, memory));
        memory->references++;
    }
    links_unlock(link->rma);
    return memory;
}

void *export_access(struct net_link *net, uint64_t export_id, uint64_t offset, uint64_t size, void **hold)
{
    const struct rma_path *path = CONTAINER_OF(net, struct rma_path, net);
    struct rma_link *link = path->link;
    struct rma_memory *memory = export_find(path->nic, link, export_id);
    if (memory && memory_is_exposed(memory) &&
        revoke_fails_link(link, table_find(&link->rma->endpoints, memory->rank), memory))
        return NULL;
    void *address = memory ? memory_address(memory, offset, size) : NULL;
    if (address && hold) {
        memory->references++;
        memory->accesses++;
        *hold = memory;
    }
    return address;
}

void export_access_end(void *hold)
{
    struct rma_memory *memory = hold;
    if (memory)
        memory->accesses--;
    memory_put(memory);
}

uint64_t *export_mark(struct net_link *net, uint64_t export_id, uint64_t offset)
{
    const struct rma_path *path = CONTAINER_OF(net, struct rma_path, net);
    const struct rma_memory *memory = export_find(path->nic, path->link, export_id);
    return memory ? ledger_word(memory->ledger, offset) : NULL;
}
