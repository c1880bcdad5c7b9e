/* Maps segments and pins them for NICs, each once however many keys name it. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

#include "daemon/cache.h"
#include "daemon/gin/engine.h"
#include "daemon/gin/mesh.h"

/* A quarter of the kernel's default vm.max_map_count. Further slots are served by their owners. */
enum { MOST_SLOT_MAPPINGS = 1 << 14 };

static size_t slot_mappings;

/* Of a segment, or of one slot of it. It may outlive its segment, and its client. */
struct mapping {
    size_t references;
    char *address; /* NULL for a dma-buf, and for a segment that has slots */
    size_t size;
    uint64_t start;        /* in the segment */
    struct mapping *whole; /* which a slot's holds */
    struct table slots;    /* the mappings of those in use, by their start plus one */
    struct aside *aside;   /* whose account pays */
    LIST_HEAD(, pin) pins;
};

struct pin {
    LIST_ENTRY(pin) link;
    size_t references;
    struct berth *berth;
    uint64_t start, end; /* in the mapping */
    struct mapping *mapping;
    struct region_request request;
    struct net_region *region; /* NULL until memory_pin() */
};

#define FAULT(...) (snprintf(fault, LIMIT_REASON_BYTES, __VA_ARGS__), false)

struct berth *berth_open(enum transport_kind kind, const struct port_request *request, char *fault)
{
    struct port *port = transports[kind]->port_open(request, fault);
    if (!port)
        return NULL;
    struct berth *berth = must_alloc(sizeof *berth);
    *berth = (struct berth){transports[kind], port, traffic_get(port->nic.name), 1};
    return berth;
}

void berth_put(struct berth *berth)
{
    if (!berth || --berth->references)
        return;
    berth->transport->port_close(berth->port);
    free(berth);
}

/* Pins of one segment share its pages, so its size bounds what they all lock. */
static const char *host_charge(struct account *account, size_t size)
{
    const char *refusal = account_charge(account, RESOURCE_MAPPINGS, 1);
    if (!refusal && (refusal = account_charge(account, RESOURCE_PINNED_BYTES, size)))
        account_refund(account, RESOURCE_MAPPINGS, 1);
    return refusal;
}

static void host_refund(struct account *account, size_t size)
{
    account_refund(account, RESOURCE_MAPPINGS, 1);
    account_refund(account, RESOURCE_PINNED_BYTES, size);
}

/* In steps, since other threads cannot map anything during one. */
static void mapping_unmap(void *argument)
{
    const struct mapping *mapping = argument;
    for (size_t at = 0; mapping->address && at < mapping->size; at += ASIDE_QUICK_BYTES)
        munmap(mapping->address + at, MIN(mapping->size - at, (size_t)ASIDE_QUICK_BYTES));
}

static void mapping_free(void *owner, void *argument)
{
    (void)owner;
    struct mapping *mapping = argument;
    if (mapping->address)
        host_refund(aside_account(mapping->aside), mapping->size);
    aside_put(mapping->aside);
    slot_mappings -= mapping->whole != NULL;
    mapping_put(mapping->whole);
    table_free(&mapping->slots);
    free(mapping);
}

void mapping_put(struct mapping *mapping)
{
    if (!mapping || --mapping->references)
        return;
    if (mapping->whole)
        table_remove(&mapping->whole->slots, mapping->start + 1);
    if (mapping->address && mapping->size > ASIDE_QUICK_BYTES) {
        aside_run(mapping->aside, mapping_unmap, mapping_free, mapping);
    } else {
        mapping_unmap(mapping);
        mapping_free(NULL, mapping);
    }
}

static bool host_map(const struct segment *segment, uint64_t start, size_t size, char **address, char *fault)
{
    struct account *account = aside_account(segment->client->aside);
    const char *refusal = host_charge(account, size);
    if (refusal)
        return FAULT("%s", refusal);
    if ((*address = sealed_map_at(segment->fd, segment->offset + start, size, true)))
        return true;
    host_refund(account, size);
    return errno == EINVAL ? FAULT("a segment is not whole pages of a memfd that is sealed against "
                                   "shrinking and has no huge pages")
                           : FAULT("the daemon cannot map a segment: %m");
}

static struct mapping *mapping_new(const struct segment *segment, uint64_t start, size_t size, bool on_host,
                                   char *fault)
{
    char *address = NULL;
    if (on_host && !host_map(segment, start, size, &address, fault))
        return NULL;
    struct mapping *mapping = must_alloc(sizeof *mapping);
    *mapping = (struct mapping){.references = 1,
                                .address = address,
                                .size = size,
                                .start = start,
                                .aside = aside_get(segment->client->aside)};
    return mapping;
}

/* Gives a piece that lies `skip` bytes into the segment the mapping of its slot. */
static bool piece_map_slot(struct piece *piece, const struct segment *segment, uint64_t skip, char *fault)
{
    struct mapping *whole = segment->mapping;
    uint64_t size = segment->slot_size, start = skip - skip % size;
    if (size > segment->size - start || piece->size > size - (skip - start))
        return FAULT("the range does not lie in one slot of its segment");
    if ((piece->mapping = table_find(&whole->slots, start + 1))) {
        piece->mapping->references++;
        return true;
    }
    if (slot_mappings == MOST_SLOT_MAPPINGS)
        return FAULT("the daemon has mapped %d small buffers already", MOST_SLOT_MAPPINGS);
    if (!(piece->mapping = mapping_new(segment, start, size, true, fault)))
        return false;
    piece->mapping->whole = whole;
    whole->references++;
    slot_mappings++;
    must(table_add(&whole->slots, start + 1, piece->mapping));
    return true;
}

static bool piece_map(struct piece *piece, struct segment *segment, uint64_t skip, enum memory_kind kind,
                      char *fault)
{
    bool on_host = kind == MEMORY_HOST, by_slot = on_host && segment->slot_size;
    if (!segment->mapping &&
        !(segment->mapping = mapping_new(segment, 0, segment->size, on_host && !by_slot, fault)))
        return false;
    if (by_slot)
        return piece_map_slot(piece, segment, skip, fault);
    if (!segment->mapping->address != (kind == MEMORY_DMABUF))
        return FAULT("a segment was added before as another kind of memory");
    piece->mapping = segment->mapping;
    piece->mapping->references++;
    return true;
}

/* Host memory is pinned only where a key covers it, and a GPU's segment is resident anyway. */
static struct pin *pin_get(const struct segment *segment, struct mapping *mapping, struct berth *berth,
                           uint64_t start, uint64_t end, char *fault)
{
    struct pin *pin;
    LIST_FOREACH (pin, &mapping->pins, link) {
        if (pin->berth->port->domain == berth->port->domain && pin->start <= start && end <= pin->end) {
            pin->references++;
            return pin;
        }
    }
    const char *refusal = account_charge(aside_account(mapping->aside), RESOURCE_NIC_REGIONS, 1);
    if (refusal) {
        snprintf(fault, LIMIT_REASON_BYTES, "%s", refusal);
        return NULL;
    }
    uint64_t page = (uint64_t)getpagesize();
    start = mapping->address ? start / page * page : 0;
    end = mapping->address ? roundup(end, page) : segment->size;
    struct region_request request = {.address = mapping->address ? mapping->address + start : NULL,
                                     .fd = mapping->address ? -1 : segment->fd,
                                     .offset = segment->offset + mapping->start + start,
                                     .size = end - start};
    pin = must_alloc(sizeof *pin);
    *pin = (struct pin){
        .references = 1, .berth = berth, .start = start, .end = end, .mapping = mapping, .request = request};
    berth->references++;
    mapping->references++;
    LIST_INSERT_HEAD(&mapping->pins, pin, link);
    return pin;
}

static void pin_close(void *argument)
{
    const struct pin *pin = argument;
    if (pin->region)
        pin->berth->transport->region_close(pin->region);
}

static void pin_free(void *owner, void *argument)
{
    (void)owner;
    struct pin *pin = argument;
    account_refund(aside_account(pin->mapping->aside), RESOURCE_NIC_REGIONS, 1);
    berth_put(pin->berth);
    mapping_put(pin->mapping);
    free(pin);
}

static void pin_put(struct pin *pin)
{
    if (!pin || --pin->references)
        return;
    LIST_REMOVE(pin, link);
    aside_run(pin->mapping->aside, pin_close, pin_free, pin);
}

/* `piece` has its start and size, and lies `skip` bytes into the segment. */
static bool piece_fill(struct piece *piece, struct segment *segment, uint64_t skip, enum memory_kind kind,
                       struct berth *berth, char *fault)
{
    if (!piece_map(piece, segment, skip, kind, fault))
        return false;
    skip -= piece->mapping->start;
    piece->host = piece->mapping->address ? piece->mapping->address + skip : NULL;
    if (!berth->transport->region_open)
        return piece->host || FAULT("the %s transport cannot reach a dma-buf", berth->transport->name);
    if (!(piece->pin = pin_get(segment, piece->mapping, berth, skip, skip + piece->size, fault)))
        return false;
    piece->address = skip - piece->pin->start; /* until the region is there */
    return true;
}

static bool pieces_fill(struct memory *memory, struct client *client, struct berth *berth,
                        const Ferry__KeyAdd *add, char *fault)
{
    uint64_t skip = add->address - add->start, filled = 0;
    for (size_t i = 0; i < add->n_serials && filled < memory->size; i++) {
        struct segment *segment = table_find(&client->segments, add->serials[i]);
        if (!segment || segment->fd < 0)
            return FAULT("%s", !segment && client->segment_refusal ? client->segment_refusal
                                                                   : "the daemon lacks one of its segments");
        if (add->start % 8 || segment->size % 8)
            return FAULT("a segment is not aligned");
        if (skip >= segment->size) {
            skip -= segment->size;
            continue;
        }
        struct piece *piece = &memory->pieces[memory->piece_count++];
        *piece = (struct piece){.start = filled, .size = MIN(segment->size - skip, memory->size - filled)};
        if (!piece_fill(piece, segment, skip, memory->kind, berth, fault))
            return false;
        filled += piece->size;
        skip = 0;
    }
    return filled == memory->size || FAULT("its segments do not cover the range");
}

static void pieces_clear(struct memory *memory)
{
    for (uint32_t i = 0; i < memory->piece_count; i++) {
        pin_put(memory->pieces[i].pin);
        mapping_put(memory->pieces[i].mapping);
    }
    memory->piece_count = 0;
}

struct memory *memory_new(struct client *client, struct berth *berth, const Ferry__KeyAdd *add, char *fault)
{
    struct memory *memory = must_alloc(sizeof *memory + (add->n_serials + 1) * sizeof *memory->pieces);
    *memory = (struct memory){
        .references = 1, .key = add->key, .size = add->size, .skew = add->address % 8, .kind = add->kind};
    if (memory->kind != MEMORY_SERVED && !pieces_fill(memory, client, berth, add, fault))
        pieces_clear(memory);
    return memory;
}

bool memory_lacks_pins(const struct memory *memory)
{
    for (uint32_t i = 0; i < memory->piece_count; i++)
        if (memory->pieces[i].pin && !memory->pieces[i].pin->region)
            return true;
    return false;
}

void memory_pin(struct memory *memory, char *fault)
{
    for (uint32_t i = 0; i < memory->piece_count; i++) {
        struct pin *pin = memory->pieces[i].pin;
        if (!pin->region &&
            !(pin->region = pin->berth->transport->region_open(pin->berth->port, &pin->request, fault)))
            return;
    }
}

static void pieces_place(struct memory *memory)
{
    for (struct piece *piece = memory->pieces; piece < memory->pieces + memory->piece_count; piece++) {
        piece->region = piece->pin ? piece->pin->region : NULL;
        piece->address += piece->region ? piece->region->base : 0;
    }
}

bool memory_finish(struct memory *memory, const char *fault)
{
    if (memory->kind != MEMORY_SERVED && !*fault) {
        pieces_place(memory);
        return true;
    }
    pieces_clear(memory);
    if (memory->kind == MEMORY_HOST) {
        free(memory);
        return false;
    }
    memory->kind = MEMORY_SERVED;
    memory->pieces[memory->piece_count++] = (struct piece){.size = memory->size};
    return true;
}

static void memory_free(void *argument)
{
    pieces_clear(argument);
    free(argument);
}

void memory_put(struct memory *memory)
{
    if (memory && !--memory->references)
        control_defer(memory_free, memory);
}

const struct piece *memory_piece(const struct memory *memory, uint64_t offset)
{
    const struct piece *piece = memory->pieces;
    for (uint32_t count = memory->piece_count; count > 1; count -= count / 2)
        if (piece[count / 2].start <= offset)
            piece += count / 2;
    return piece;
}

void *memory_reach(const struct memory *memory, uint64_t offset, uint64_t size)
{
    if (memory->kind != MEMORY_HOST || offset >= memory->size)
        return NULL;
    const struct piece *piece = memory_piece(memory, offset);
    return size <= piece->size - (offset - piece->start) ? piece->host + (offset - piece->start) : NULL;
}
