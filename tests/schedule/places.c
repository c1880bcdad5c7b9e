/* Checks that each access lies within something that its task may touch at that time. */
#include <inttypes.h>

#include "tests/schedule/layouts.h"
#include "tests/schedule/model.h"

enum { CUT_ALIGNMENT = 16 };

__attribute__((noreturn)) static void place_reject(const char *what, uint64_t address, uint64_t bytes)
{
    REJECT(FAULT_BOUNDS, "%" PRIu64 " bytes at %#" PRIx64 " are no aligned part of %s", bytes, address, what);
}

/* Whether the bytes lie within one of the `count` areas of `size` bytes that start at `first`. */
static bool areas_hold(uint64_t first, uint64_t count, uint64_t size, uint64_t address, uint64_t bytes)
{
    uint64_t offset = address - first;
    return offset < count * size && offset % size + bytes <= size && address % CUT_ALIGNMENT == 0;
}

static uint64_t arena_of(const struct rank *rank)
{
    return (uintptr_t)running->shared + rank->index * running->spacing;
}

static uint64_t buffer_address(const struct job *job, const char *pointer)
{
    return (uint64_t)pointer - job->rank->member * VIEW_BYTES;
}

static bool part_holds(const struct part *part, int side, uint64_t address, uint64_t bytes)
{
    uint64_t offset = address - part->base - part->footprint.offsets[side];

    return offset < part->footprint.bytes[side] && bytes <= part->footprint.bytes[side] - offset &&
           offset % block_bytes(&part->work.signature) % CUT_ALIGNMENT == 0;
}

/* The peer's task for the same call and channel, or NULL. */
static struct job *job_beside(const struct job *job, const struct rank *peer)
{
    const struct part *part = &job->part->team[peer->index];
    uint32_t channel = job->cpu.task.channel;

    return part->call && work_has_channel(&part->work, channel)
               ? part->jobs + (channel - part->work.first_channel)
               : NULL;
}

/* A peer's buffer can be used once its task is known to have begun. job_check_end() checks the other end. */
static bool job_borrow(const struct job *job, const struct rank *peer, int side, uint64_t address,
                       uint64_t bytes)
{
    struct job *owner = job_beside(job, peer);
    const uint32_t *clock = job->channel->data;

    if (!owner || !(owner->cpu.progress.zero_copy & BUFFER_BIT(BUFFER_IN + side)) ||
        !part_holds(owner->part, side, address, bytes))
        return false;
    running->current->is_spoilt |= owner->state == JOB_FAILED;
    if (owner->state == JOB_DONE || owner->began > clock[peer->member])
        REJECT(FAULT_RACE, "it touches a buffer that rank %u's caller may be using", peer->index);
    owner->borrowed[job->rank->member] = clock[job->rank->member] + 1;
    return true;
}

struct place place_in_ll(const struct job *job, struct rank *owner, const char *pointer, uint64_t bytes)
{
    const struct arena_layout *layout = &job->cpu.task.layout;
    const struct channel_shape *shape = arena_shape(layout, job->cpu.task.family);
    uint64_t first = arena_of(owner) + shape->ll, address = (uint64_t)pointer;

    if (!areas_hold(first, (uint64_t)shape->channels * layout->ranks * 2, shape->ll_bytes, address,
                    (bytes + 3) / 4 * 4 * LL_EXPANSION))
        place_reject("an LL buffer", address, bytes);
    return (struct place){&owner->arena, address - (address - first) % shape->ll_bytes / LL_EXPANSION,
                          PLACE_LL};
}

struct place place_in_pool(const struct job *job, struct rank *owner, uint64_t offset, uint64_t bytes)
{
    const struct network_layout *layout = &owner->network.layout;
    uint64_t first = network_buffer(layout, job->cpu.task.channel, 0);
    uint64_t within = (offset - first) % layout->buffer_bytes;

    if (bytes ? !areas_hold(first, 2, layout->buffer_bytes, offset, bytes) ||
                    within + bytes > region_end(&owner->network, within)
              : offset > owner->network.pool_bytes)
        place_reject("a region of its network buffers", offset, bytes);
    return (struct place){&owner->pool, POOL_ADDRESS(owner->index) + offset, PLACE_POOL};
}

struct place place_of_key(const struct job *job, uint32_t key, uint64_t offset, uint64_t bytes)
{
    const struct part *part = job->part;
    int side = key == part_key(part, SIDE_IN) ? SIDE_IN : SIDE_OUT;
    uint64_t address = part->base + part->footprint.offsets[side] + offset - KEY_OFFSET;

    if (key == KEY_POOL)
        return place_in_pool(job, job->rank, offset, bytes);
    if (key != part_key(part, side) || !(part->work.direct & BUFFER_BIT(BUFFER_IN + side)) ||
        !part_holds(part, side, address, bytes))
        place_reject("a buffer that the network may use", offset, bytes);
    return (struct place){part->memory, address, PLACE_BUFFER};
}

static struct place place_in_region(const struct job *job, struct block_ref at, const char *pointer,
                                    uint64_t bytes)
{
    const struct network_planner *network = &job->rank->network;
    uint64_t offset = (uint64_t)pointer - POOL_ADDRESS(job->rank->index);

    if (offset % network->layout.buffer_bytes >= region_end(network, (uint64_t)at.block * NET_REGION_UNIT))
        place_reject("the region that it names", offset, bytes);
    return place_in_pool(job, job->rank, offset, bytes);
}

static bool staging_holds(const struct job *job, const struct schedule_operand *entry, struct block_ref at,
                          uint64_t address, uint64_t bytes)
{
    const struct task *task = &job->cpu.task;
    const struct channel_shape *shape = arena_shape(&task->layout, task->family);
    uint64_t readers = task->family == FAMILY_COLLECTIVE ? 1 : task->layout.ranks - 1;
    uint64_t first = arena_of(job_peer(job, at.holder)) + shape->staging;

    return areas_hold(first, readers * shape->channels * 2, shape->staging_bytes, address, bytes) &&
           (entry->is_run || bytes <= task->work.chunk) &&
           (address - first) % shape->staging_bytes + bytes <=
               (uint64_t)task->work.schedule->cells * task->work.chunk;
}

/* Finds the pages of the send buffer that the bytes touch, if they lie within those that `writer` has taken.
 */
static bool pages_find(const struct job *writer, uint64_t address, uint64_t bytes, uint32_t *first,
                       uint32_t *last)
{
    const struct arena_layout *layout = &writer->cpu.task.layout;
    uint64_t start = writer->cpu.progress.buffered, offset = address - arena_of(writer->rank);

    if (!start || offset < start || offset + bytes > layout->bytes || address % CUT_ALIGNMENT)
        return false;
    *first = (uint32_t)(offset - layout->send_buffer) / layout->page_bytes;
    *last = (uint32_t)(offset + bytes - 1 - layout->send_buffer) / layout->page_bytes;
    return true;
}

static bool send_buffer_read(const struct job *job, const struct rank *owner, uint64_t address,
                             uint64_t bytes)
{
    const struct job *writer = job_beside(job, owner);
    uint32_t first, last;

    if (!writer || !pages_find(writer, address, bytes, &first, &last))
        return false;
    for (uint32_t page = first; page <= last; page++)
        if (owner->pages[page] != writer || job->has_finished_reading)
            REJECT(FAULT_RACE, "it reads a page that rank %u may have used again", owner->index);
    return true;
}

/* Pages pass from channel to channel, so the clocks cannot say when one is free. */
static void page_take(const struct job *job, uint32_t page)
{
    const struct arena_layout *layout = &job->cpu.task.layout;
    const struct job *last = job->rank->pages[page];

    if (last == job)
        return;
    for (uint32_t member = 0; last && member < last->cpu.task.size; member++)
        if ((last->cpu.task.work.schedule->readers >> member & 1) &&
            job_hearing(last, member)->finished <= last->ordinal)
            REJECT(FAULT_RACE, "it writes a page that rank %u may yet read", job_peer(last, member)->index);
    job->rank->pages[page] = job;
    memory_fill(&job->rank->arena, arena_of(job->rank) + arena_send_page(layout, 0, page), layout->page_bytes,
                (struct value){0});
}

static struct place place_in_send_buffer(const struct job *job, uint64_t address, uint64_t bytes)
{
    const struct task *task = &job->cpu.task;
    const struct send_buffer_part *part = &job->rank->cpu.send_buffer[send_buffer_part_of(task)];
    uint32_t start = (job->cpu.progress.buffered - task->layout.send_buffer) / task->layout.page_bytes;
    uint32_t first, last, taken = (uint8_t)part->records[start % SEND_BUFFER_PAGES];

    if (!pages_find(job, address, bytes, &first, &last) || last >= start + taken ||
        last / SEND_BUFFER_PAGES != send_buffer_part_of(task))
        place_reject("its pages of the send buffer", address, bytes);
    for (uint32_t page = first; page <= last; page++)
        page_take(job, page);
    if ((uint32_t)__builtin_popcountll(part->used) > running->outcome.most_pages)
        running->outcome.most_pages = (uint32_t)__builtin_popcountll(part->used);
    return (struct place){&job->rank->arena, address, PLACE_SEND_BUFFER};
}

struct place place_of_source(const struct job *job, const struct schedule_operand *entry,
                             const struct operand *operand)
{
    uint64_t address = buffer_address(job, operand->source), bytes = operand->bytes;
    struct rank *owner = job_peer(job, entry->source.member);

    if (entry->source.buffer == BUFFER_NET && !location_is_direct(&job->cpu.view, entry->source))
        return place_in_region(job, entry->source, operand->source, bytes);
    if (operand->flags & OPERAND_FROM_LL)
        return place_in_ll(job, job->rank, operand->source, bytes);
    for (int side = 0; side < SIDE_COUNT; side++)
        if (part_holds(job->part, side, address, bytes))
            return (struct place){job->part->memory, address, PLACE_BUFFER};
    for (int side = SIDE_IN; side <= SIDE_OUT && (uint64_t)operand->source >= BUFFERS_ADDRESS; side++)
        if (job_borrow(job, owner, side, address, bytes))
            return (struct place){job->part->team[owner->index].memory, address, PLACE_BUFFER};

    address = (uint64_t)operand->source;
    if (staging_holds(job, entry, entry->source, address, bytes))
        return (struct place){&job_peer(job, entry->source.holder)->arena, address, PLACE_STAGING};
    if (!send_buffer_read(job, owner, address, bytes))
        place_reject("anything that it may read", address, bytes);
    return (struct place){&owner->arena, address, PLACE_SEND_BUFFER};
}

struct place place_of_target(const struct job *job, const struct schedule_operand *entry,
                             const struct operand *operand, uint64_t bytes)
{
    uint64_t address = buffer_address(job, operand->target);

    if (entry->target.buffer == BUFFER_NET && !location_is_direct(&job->cpu.view, entry->target))
        return place_in_region(job, entry->target, operand->target, bytes);
    if (!part_holds(job->part, SIDE_OUT, address, bytes))
        place_reject("the output", address, bytes);
    return (struct place){job->part->memory, address, PLACE_BUFFER};
}

struct place place_of_staged(const struct job *job, const struct schedule_operand *entry,
                             const struct operand *operand, uint64_t bytes)
{
    struct rank *reader = job_peer(job, entry->staged.member);
    uint64_t address = (uint64_t)operand->staged;

    if (job->cpu.progress.buffered)
        return place_in_send_buffer(job, address, bytes);
    if (operand->flags & OPERAND_TO_LL) {
        running->outcome.ll_bytes += bytes;
        return place_in_ll(job, reader, operand->staged, bytes);
    }
    if (staging_holds(job, entry, entry->staged, address, bytes)) {
        running->outcome.staged_bytes += bytes;
        return (struct place){&job_peer(job, entry->staged.holder)->arena, address, PLACE_STAGING};
    }
    address = buffer_address(job, operand->staged);
    if (!running->setup.tuning.pushes || !job_borrow(job, reader, SIDE_OUT, address, bytes))
        place_reject("a cell, or an output that it may write", (uint64_t)operand->staged, bytes);
    running->outcome.pushed_bytes += bytes;
    return (struct place){job->part->team[reader->index].memory, address, PLACE_BUFFER};
}
