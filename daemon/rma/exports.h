/* Peers' memory as a link has imported it, and this node's as it is exported. */
#pragma once

#include "daemon/rma/link.h"

/* A peer's key, as imported over a link. Once it is ready, each NIC works with a copy of its own. */
struct rma_import {
    size_t references; /* the link's table, and copies; of a copy, the NIC's cache and operations in flight */
    struct rma_import *original; /* of a copy */
    struct rma_path *path;       /* of a copy, once it has been used */
    struct rma_link *link;
    uint32_t rank, key;
    uint32_t nic;                  /* the index of its rank's, on that node */
    uint32_t shift;                /* of a spare NIC's import; see struct spare_nic */
    struct rma_import *next_spare; /* the list of those, which the original owns */
    enum { IMPORT_REQUESTED, IMPORT_EARLY, IMPORT_MISSING, IMPORT_READY } state;
    int64_t answered;
    uint64_t export_id, size;
    uint32_t misalignment;
    enum memory_kind kind;
    uint32_t extent_count;
    struct import_extent *extents;
    struct import_extent ledger; /* of its rank; its size is 0 if there is none */
};

static inline uint64_t key_name(uint32_t rank, uint32_t key)
{
    return (uint64_t)rank << 32 | key;
}

/* Returns a ready import from the NIC's cache, or NULL. Take a reference to keep it past this poll. */
static inline struct rma_import *import_find(const struct rma_nic *nic, uint32_t rank, uint32_t key)
{
    return table_find(&nic->imports, key_name(rank, key));
}

/* The same memory as its rank's backup NIC reaches it, or NULL. */
static inline const struct rma_import *import_backup(const struct rma_import *import)
{
    while (import && import->shift != BACKUP_SHIFT)
        import = import->next_spare;
    return import;
}

void import_free(struct rma_import *import);

static inline void import_put(struct rma_import *import)
{
    if (import && !--import->references)
        import_free(import);
}

/* Returns how many bytes from there on are contiguous. */
uint64_t import_locate(const struct rma_import *import, uint64_t offset, struct remote_ref *ref);

void key_caches_clear(struct rma_nic *nic);

/* access(), release() and mark() of struct transport_events. */
void *export_access(struct net_link *link, uint64_t export_id, uint64_t offset, uint64_t size, void **hold);
void export_access_end(void *hold);
uint64_t *export_mark(struct net_link *link, uint64_t export_id, uint64_t offset);

/* The rest need links_lock(). */

/* Returns the import in any state, requesting it if need be. If it is ready, that is the NIC's copy. */
struct rma_import *import_get(struct rma_nic *nic, struct rma_link *link, uint32_t rank, uint32_t key);
void import_forget(struct rma_import *import);

const char *exports_on_lookup(struct rma_link *link, const Ferry__KeyName *name);
const char *imports_on_export(struct rma_link *link, const Ferry__KeyExport *exported);
void imports_on_invalidate(struct rma_link *link, const Ferry__KeyName *name);
void exports_on_released(struct rma_link *link, uint64_t export_id);
void imports_forget_rank(struct rma_link *link, uint32_t rank);
void exports_invalidate(struct rma_comm *rma, const struct rma_memory *memory);
void link_clear_keys(struct rma_link *link);
