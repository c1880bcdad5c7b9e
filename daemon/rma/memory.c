/* Maps segments and pins them for NICs, each once however many keys name it. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

#include "daemon/regcache/segments.h"
#include "daemon/rma/comm.h"
#include "daemon/rma/rma.h"

/* A quarter of the kernel's default vm.max_map_count. Further slots are bounced. */
enum { MAX_SLOT_MAPPINGS = 1 << 14 };

static size_t slot_mappings;

/* The mapping of a segment, or of one slot of it. It may outlive its segment and its client. */
struct segment_mapping {
    size_t references;
    char *address; /* NULL for a dma-buf, and for a segment that has slots */
    size_t size;
    uint64_t start;                        /* in the segment */
    struct segment_mapping *whole;         /* for a slot: its segment's mapping, referenced */
    struct table slots;                    /* the mappings of those in use, by their start plus one */
    struct blocking_queue *blocking_queue; /* whose account pays */
    LIST_HEAD(, pin) pins;
};

struct pin {
    LIST_ENTRY(pin) entry;
    size_t references;
    struct nic_ref *nic_ref;
    uint64_t start, end; /* in the mapping */
    struct segment_mapping *mapping;
    struct region_request request;
    struct net_region *region; /* NULL until memory_pin() */
};

#define FAIL(...) (snprintf(reason, LIMIT_REASON_BYTES, __VA_ARGS__), false)

struct nic_ref *nic_ref_open(enum transport_kind kind, const struct nic_request *request, char *reason)
{
    struct net_iface *iface = transports[kind]->iface_open(request, reason);
    if (!iface)
        return NULL;
    struct nic_ref *nic_ref = must_alloc(sizeof *nic_ref);
    *nic_ref = (struct nic_ref){transports[kind], iface, traffic_get(iface->nic.name), 1};
    return nic_ref;
}

void nic_ref_put(struct nic_ref *nic_ref)
{
    if (!nic_ref || --nic_ref->references)
        return;
    nic_ref->transport->iface_close(nic_ref->iface);
    free(nic_ref);
}

static void host_refund(struct account *account, size_t size)
{
    account_refund(account, RESOURCE_MAPPINGS, 1);
    account_refund(account, RESOURCE_PINNED_BYTES, size);
}

/* Unmaps in steps, since each munmap() blocks other threads' mmap(). */
static void mapping_unmap(void *argument)
{
    const struct segment_mapping *mapping = argument;
    for (size_t at = 0; mapping->address && at < mapping->size; at += BLOCKING_QUEUE_QUICK_BYTES)
        munmap(mapping->address + at, MIN(mapping->size - at, (size_t)BLOCKING_QUEUE_QUICK_BYTES));
}

static void mapping_free(void *owner, void *argument)
{
    (void)owner;
    struct segment_mapping *mapping = argument;
    if (mapping->address)
        host_refund(blocking_queue_account(mapping->blocking_queue), mapping->size);
    blocking_queue_put(mapping->blocking_queue);
    slot_mappings -= mapping->whole != NULL;
    mapping_put(mapping->whole);
    table_free(&mapping->slots);
    free(mapping);
}

void mapping_put(struct segment_mapping *mapping)
{
    if (!mapping || --mapping->references)
        return;
    if (mapping->whole)
        table_remove(&mapping->whole->slots, mapping->start + 1);
    if (mapping->address && mapping->size > BLOCKING_QUEUE_QUICK_BYTES) {
        blocking_queue_run(mapping->blocking_queue, mapping_unmap, mapping_free, mapping);
    } else {
        mapping_unmap(mapping);
        mapping_free(NULL, mapping);
    }
}

static bool host_map(const struct cached_segment *segment, uint64_t start, size_t size, char **address,
                     char *reason)
{
    struct account *account = blocking_queue_account(segment->client->blocking_queue);
    /* Pins of one segment share its pages, so its size bounds what they all lock. */
    const char *refusal = account_charge(account, RESOURCE_MAPPINGS, 1);
    if (!refusal && (refusal = account_charge(account, RESOURCE_PINNED_BYTES, size)))
        account_refund(account, RESOURCE_MAPPINGS, 1);
    if (refusal)
        return FAIL("%s", refusal);
    if ((*address = sealed_map_at(segment->fd, segment->offset + start, size, true)))
        return true;
    host_refund(account, size);
    return errno == EINVAL ? FAIL("a segment is not whole pages of a memfd that is sealed against "
                                  "shrinking and has no huge pages")
                           : FAIL("the daemon cannot map a segment: %m");
}

static struct segment_mapping *mapping_new(const struct cached_segment *segment, uint64_t start, size_t size,
                                           bool on_host, char *reason)
{
    char *address = NULL;
    if (on_host && !host_map(segment, start, size, &address, reason))
        return NULL;
    struct segment_mapping *mapping = must_alloc(sizeof *mapping);
    *mapping =
        (struct segment_mapping){.references = 1,
                                 .address = address,
                                 .size = size,
                                 .start = start,
                                 .blocking_queue = blocking_queue_get(segment->client->blocking_queue)};
    return mapping;
}

/* Maps the slot of an extent that lies `skip` bytes into the segment. */
static bool extent_map_slot(struct memory_extent *extent, const struct cached_segment *segment, uint64_t skip,
                            char *reason)
{
    struct segment_mapping *whole = segment->mapping;
    uint64_t size = segment->slot_size, start = skip - skip % size;
    if (size > segment->size - start || extent->size > size - (skip - start))
        return FAIL("the range does not lie in one slot of its segment");
    if ((extent->mapping = table_find(&whole->slots, start + 1))) {
        extent->mapping->references++;
        return true;
    }
    if (slot_mappings == MAX_SLOT_MAPPINGS)
        return FAIL("the daemon has mapped %d small buffers already", MAX_SLOT_MAPPINGS);
    if (!(extent->mapping = mapping_new(segment, start, size, true, reason)))
        return false;
    extent->mapping->whole = whole;
    whole->references++;
    slot_mappings++;
    must(table_add(&whole->slots, start + 1, extent->mapping));
    return true;
}

static bool extent_map(struct memory_extent *extent, struct cached_segment *segment, uint64_t skip,
                       enum memory_kind kind, char *reason)
{
    bool on_host = kind == MEMORY_HOST, by_slot = on_host && segment->slot_size;
    if (!segment->mapping &&
        !(segment->mapping = mapping_new(segment, 0, segment->size, on_host && !by_slot, reason)))
        return false;
    if (by_slot)
        return extent_map_slot(extent, segment, skip, reason);
    if (!segment->mapping->address != (kind == MEMORY_DMABUF))
        return FAIL("a segment was added before as another kind of memory");
    extent->mapping = segment->mapping;
    extent->mapping->references++;
    return true;
}

/* Host memory is pinned only where a key covers it, and a GPU's segment is resident anyway. */
static struct pin *pin_get(const struct cached_segment *segment, struct segment_mapping *mapping,
                           struct nic_ref *nic_ref, const Ferry__KeyAdd *add, uint64_t start, uint64_t end,
                           char *reason)
{
    bool relaxed = KEY_IS_RELAXED(add->key);
    struct pin *pin;
    LIST_FOREACH (pin, &mapping->pins, entry) {
        if (pin->nic_ref->iface->domain == nic_ref->iface->domain && pin->request.relaxed == relaxed &&
            pin->start <= start && end <= pin->end) {
            pin->references++;
            return pin;
        }
    }
    const char *refusal =
        account_charge(blocking_queue_account(mapping->blocking_queue), RESOURCE_NIC_REGIONS, 1);
    if (refusal) {
        snprintf(reason, LIMIT_REASON_BYTES, "%s", refusal);
        return NULL;
    }
    uint64_t page = (uint64_t)getpagesize();
    start = mapping->address ? start / page * page : 0;
    end = mapping->address ? roundup(end, page) : segment->size;
    pin = must_alloc(sizeof *pin);
    *pin = (struct pin){.references = 1, .nic_ref = nic_ref, .start = start, .end = end, .mapping = mapping};
    pin->request = (struct region_request){.address = mapping->address ? mapping->address + start : NULL,
                                           .fd = mapping->address ? -1 : segment->fd,
                                           .offset = segment->offset + mapping->start + start,
                                           .size = end - start,
                                           .relaxed = relaxed,
                                           .ordered = add->ordered};
    nic_ref->references++;
    mapping->references++;
    LIST_INSERT_HEAD(&mapping->pins, pin, entry);
    return pin;
}

static void pin_close(void *argument)
{
    const struct pin *pin = argument;
    if (pin->region)
        pin->nic_ref->transport->region_close(pin->region);
}

static void pin_free(void *owner, void *argument)
{
    (void)owner;
    struct pin *pin = argument;
    account_refund(blocking_queue_account(pin->mapping->blocking_queue), RESOURCE_NIC_REGIONS, 1);
    nic_ref_put(pin->nic_ref);
    mapping_put(pin->mapping);
    free(pin);
}

static void pin_put(struct pin *pin)
{
    if (!pin || --pin->references)
        return;
    LIST_REMOVE(pin, entry);
    blocking_queue_run(pin->mapping->blocking_queue, pin_close, pin_free, pin);
}

/* `extent` has its start and size set, and lies `skip` bytes into the segment. */
static bool extent_fill(struct memory_extent *extent, struct cached_segment *segment, uint64_t skip,
                        const Ferry__KeyAdd *add, struct nic_ref *nic_ref, char *reason)
{
    if (!extent_map(extent, segment, skip, add->kind, reason))
        return false;
    skip -= extent->mapping->start;
    extent->host = extent->mapping->address ? extent->mapping->address + skip : NULL;
    if (!nic_ref->transport->region_open)
        return extent->host ||
               FAIL("the %s transport cannot reach a dma-buf", nic_ref->transport->info->name);
    if (!(extent->pin = pin_get(segment, extent->mapping, nic_ref, add, skip, skip + extent->size, reason)))
        return false;
    extent->address = skip - extent->pin->start; /* the region's base is added once it is pinned */
    return true;
}

static bool extents_fill(struct rma_memory *memory, struct client *client, struct nic_ref *nic_ref,
                         const Ferry__KeyAdd *add, char *reason)
{
    uint64_t skip = add->address - add->start, filled = 0;
    for (size_t i = 0; i < add->n_serials && filled < memory->size; i++) {
        struct cached_segment *segment = table_find(&client->segments, add->serials[i]);
        if (!segment || segment->fd < 0)
            return FAIL("%s", !segment && client->segment_refusal ? client->segment_refusal
                                                                  : "the daemon lacks one of its segments");
        if (add->start % 8 || segment->size % 8)
            return FAIL("a segment is not aligned");
        if (skip >= segment->size) {
            skip -= segment->size;
            continue;
        }
        struct memory_extent *extent = &memory->extents[memory->extent_count++];
        *extent =
            (struct memory_extent){.start = filled, .size = MIN(segment->size - skip, memory->size - filled)};
        if (!extent_fill(extent, segment, skip, add, nic_ref, reason))
            return false;
        filled += extent->size;
        skip = 0;
    }
    return filled == memory->size || FAIL("its segments do not cover the range");
}

static void extents_clear(struct rma_memory *memory)
{
    for (uint32_t i = 0; i < memory->extent_count; i++) {
        pin_put(memory->extents[i].pin);
        mapping_put(memory->extents[i].mapping);
    }
    memory->extent_count = 0;
}

struct rma_memory *memory_new(struct client *client, struct nic_ref *nic_ref, const Ferry__KeyAdd *add,
                              char *reason)
{
    struct rma_memory *memory = must_alloc(sizeof *memory + (add->n_serials + 1) * sizeof *memory->extents);
    *memory = (struct rma_memory){
        .references = 1, .key = add->key, .size = add->size, .address = add->address, .kind = add->kind};
    if (memory->kind != MEMORY_BOUNCED && !extents_fill(memory, client, nic_ref, add, reason))
        extents_clear(memory);
    return memory;
}

bool memory_lacks_pins(const struct rma_memory *memory)
{
    for (uint32_t i = 0; i < memory->extent_count; i++)
        if (memory->extents[i].pin && !memory->extents[i].pin->region)
            return true;
    return false;
}

void memory_pin(struct rma_memory *memory, char *reason)
{
    for (uint32_t i = 0; i < memory->extent_count; i++) {
        struct pin *pin = memory->extents[i].pin;
        if (!pin->region &&
            !(pin->region = pin->nic_ref->transport->region_open(pin->nic_ref->iface, &pin->request, reason)))
            return;
    }
}

bool memory_finish(struct rma_memory *memory, const char *reason)
{
    if (memory->kind != MEMORY_BOUNCED && !*reason) {
        for (struct memory_extent *extent = memory->extents; extent < memory->extents + memory->extent_count;
             extent++) {
            extent->region = extent->pin ? extent->pin->region : NULL;
            extent->address += extent->region ? extent->region->base : 0;
        }
        return true;
    }
    extents_clear(memory);
    if (memory->kind == MEMORY_HOST) {
        free(memory);
        return false;
    }
    memory->kind = MEMORY_BOUNCED;
    memory->extents[memory->extent_count++] = (struct memory_extent){.size = memory->size};
    return true;
}

static void memory_free(void *argument)
{
    struct rma_memory *memory = argument;
    for (int i = 0; i <= BACKUP; i++)
        memory_put(memory->spares[i]);
    memory_put(memory->ledger);
    extents_clear(memory);
    free(memory);
}

void memory_put(struct rma_memory *memory)
{
    if (memory && !--memory->references)
        control_defer(memory_free, memory);
}

const struct memory_extent *memory_extent(const struct rma_memory *memory, uint64_t offset)
{
    const struct memory_extent *extent = memory->extents;
    for (uint32_t count = memory->extent_count; count > 1; count -= count / 2)
        if (extent[count / 2].start <= offset)
            extent += count / 2;
    return extent;
}

void *memory_address(const struct rma_memory *memory, uint64_t offset, uint64_t size)
{
    if (memory->kind != MEMORY_HOST || offset >= memory->size)
        return NULL;
    const struct memory_extent *extent = memory_extent(memory, offset);
    return size <= extent->size - (offset - extent->start) ? extent->host + (offset - extent->start) : NULL;
}
