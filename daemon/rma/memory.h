/* The memory under a rank's keys, as this daemon has mapped it and pinned it for NICs. */
#pragma once

#include "daemon/core/client.h"
#include "daemon/net/transport.h"
#include "proto/network.pb-c.h"

/*
 * Besides its own, a rank may stripe over this many spare NICs, which no other rank needs. One more spare is
 * its backup, which may be any other NIC, and is used only after a failure (failover.h).
 */
enum { MAX_SPARES = 7, BACKUP = MAX_SPARES, BACKUP_SHIFT = 1000 };

/* A counted reference to an iface. Only the control thread changes the count. */
struct nic_ref {
    const struct transport *transport;
    struct net_iface *iface;
    struct nic_traffic *traffic;
    size_t references;
};

/* The part of a key that lies in one segment. */
struct memory_extent {
    uint64_t start, size; /* as offsets in the key */
    char *host;
    struct net_region *region;
    uint64_t address; /* in the region's address space */
    struct segment_mapping *mapping;
    struct pin *pin;
};

struct rma_memory {
    _Atomic size_t references; /* its key, links that it is exported on, caches, and one for all `uses` */
    _Atomic size_t accesses;   /* peers' transfers that a transport is in the middle of */
    size_t uses;               /* its rank's operations in flight, which one worker counts */
    uint32_t rank, key;
    uint64_t export_id; /* never reused in the communicator */
    uint64_t size;
    uint64_t address; /* the owner's */
    enum memory_kind kind;
    struct rma_memory *spares[BACKUP + 1]; /* the same bytes as pinned for each spare NIC, or NULL */
    struct rma_memory *ledger;             /* its rank's, referenced; or NULL */
    uint32_t charged_uses, extent_count;
    struct memory_extent extents[];
};

struct import_extent {
    uint64_t start, size, address;
    uint8_t packed_rkey[PACKED_RKEY_BYTES];
};

/* memory.c. All but the last three are for the control thread. */

struct nic_ref *nic_ref_open(enum transport_kind kind, const struct nic_request *request, char *reason);
void nic_ref_put(struct nic_ref *nic_ref);

/*
 * Memory is created in three steps, which share a `reason` that starts empty. memory_pin() is slow, so it
 * runs on the client's own thread. memory_finish() either frees the memory and returns false, or succeeds and
 * may leave in `reason` why a dma-buf has become MEMORY_BOUNCED.
 */
struct rma_memory *memory_new(struct client *client, struct nic_ref *nic_ref, const Ferry__KeyAdd *add,
                              char *reason);
bool memory_lacks_pins(const struct rma_memory *memory);
void memory_pin(struct rma_memory *memory, char *reason);
bool memory_finish(struct rma_memory *memory, const char *reason);

void memory_put(struct rma_memory *memory);
const struct memory_extent *memory_extent(const struct rma_memory *memory, uint64_t offset);

/* Returns NULL unless the range is host memory within one extent. */
void *memory_address(const struct rma_memory *memory, uint64_t offset, uint64_t size);

/* Returns NULL unless that is an aligned word of the ledger, which may be NULL. */
static inline uint64_t *ledger_word(const struct rma_memory *ledger, uint64_t offset)
{
    return ledger && offset % 8 == 0 ? memory_address(ledger, offset, 8) : NULL;
}

/* Whether it is the application's memory, and a transport can access it without the rank's help. */
static inline bool memory_is_exposed(const struct rma_memory *memory)
{
    return memory->key >= KEY_FIRST_FREE && memory->kind != MEMORY_BOUNCED;
}
