/* Starts a kernel's workgroups and takes their wavefronts in turn. Registers, LDS and scratch start as
 * rubbish. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "tests/emulator/gpu/instruction.h"

enum { MAX_RESIDENT = 64, TURN_INSTRUCTIONS = 2000, RUBBISH = 0xa5, PRELOAD_HEADER_BYTES = 256 };

/* "Kernel Descriptor" in AMDGPUUsage. */
struct descriptor {
    uint32_t lds_bytes, scratch_bytes, kernarg_bytes, reserved;
    int64_t entry_offset;
    uint32_t reserved_too[5];
    uint32_t resources_3, resources_1, resources_2;
    uint16_t properties;
    uint16_t preload_length : 7, preload_offset : 9;
};

enum { PROPERTY_SEGMENT_BUFFER = 1 << 0, PROPERTY_FIRST_POINTER = 1 << 1, PROPERTY_SEGMENT_SIZE = 1 << 6 };
enum { RESOURCES_2_FIRST_GROUP_ID = 1 << 7 };

struct dispatch {
    struct dispatch_source source;
    hsa_kernel_dispatch_packet_t packet;
    struct descriptor kernel;
    uint32_t group_size[3], grid_size[3], group_counts[3];
    uint64_t started, total;
    uint32_t resident;
    struct workgroup *groups[MAX_RESIDENT];
    struct cache ended; /* what ended workgroups have written, which nobody sees yet */
};

/* A new wavefront's memory would cost page faults. */
static struct wave *spares[MAX_RESIDENT * MAX_WAVES];
static size_t spare_count;

struct dispatch *dispatch_new(const struct dispatch_source *source)
{
    const hsa_kernel_dispatch_packet_t *packet = source->packet;
    struct dispatch *dispatch = allocate(sizeof *dispatch);

    *dispatch = (struct dispatch){
        .source = *source,
        .packet = *packet,
        .kernel = *(struct descriptor *)memory_reach(source->gpu, packet->kernel_object, "a kernel"),
        .group_size = {packet->workgroup_size_x, MAX(packet->workgroup_size_y, 1),
                       MAX(packet->workgroup_size_z, 1)},
        .grid_size = {packet->grid_size_x, MAX(packet->grid_size_y, 1), MAX(packet->grid_size_z, 1)},
        .total = 1,
    };
    for (int axis = 0; axis < 3; axis++) {
        dispatch->group_counts[axis] = howmany(dispatch->grid_size[axis], dispatch->group_size[axis]);
        dispatch->total *= dispatch->group_counts[axis];
    }
    return dispatch;
}

/* "Initial Kernel Execution State" in AMDGPUUsage. */
static void scalars_set(struct wave *wave, const struct dispatch *dispatch, const uint32_t group_id[3])
{
    const struct dispatch_source *source = &dispatch->source;
    const struct descriptor *kernel = &dispatch->kernel;
    uint64_t kernarg = (uint64_t)dispatch->packet.kernarg_address;
    uint64_t pointers[] = {source->packet_address, source->queue_address, kernarg, source->id, 0};
    int next = kernel->properties & PROPERTY_SEGMENT_BUFFER ? 4 : 0;

    for (size_t index = 0; index < LENGTH(pointers); index++) {
        if (kernel->properties & PROPERTY_FIRST_POINTER << index) {
            pair_write(wave, next, pointers[index]);
            next += 2;
        }
    }
    if (kernel->properties & PROPERTY_SEGMENT_SIZE)
        wave->s[next++] = kernel->scratch_bytes;
    wave->pc = dispatch->packet.kernel_object + (uint64_t)kernel->entry_offset;
    if (kernel->preload_length) {
        const uint32_t *arguments = memory_reach(source->gpu, kernarg, "a kernel's arguments");
        memcpy(&wave->s[next], arguments + kernel->preload_offset,
               kernel->preload_length * sizeof *arguments);
        wave->pc += PRELOAD_HEADER_BYTES;
    }
    next = (int)(kernel->resources_2 >> 1 & 31);
    for (int axis = 0; axis < 3; axis++)
        if (kernel->resources_2 & RESOURCES_2_FIRST_GROUP_ID << axis)
            wave->s[next++] = group_id[axis];
}

static char *rubbish_new(size_t size)
{
    return memset(reallocate(NULL, size + 1, 1), RUBBISH, size);
}

static struct wave *wave_new(struct workgroup *group, const struct descriptor *kernel)
{
    struct wave *wave =
        spare_count ? spares[--spare_count] : aligned_alloc(_Alignof(struct wave), sizeof *wave);
    size_t vectors = ((size_t)(kernel->resources_1 & 63) + 1) * 8;

    if (!wave)
        fatal("out of memory");
    memset(wave, 0, offsetof(struct wave, s));
    memset(wave->s, RUBBISH, sizeof wave->s);
    memset(wave->v, RUBBISH, vectors * sizeof *wave->v);
    wave->group = group;
    wave->scratch = rubbish_new((size_t)group->scratch_bytes * LANES);
    return wave;
}

static struct workgroup *group_new(const struct dispatch *dispatch, uint64_t number)
{
    struct workgroup *group = allocate(sizeof *group);
    uint32_t id[3], size[3], threads = 1;

    for (int axis = 0; axis < 3; axis++) {
        id[axis] = (uint32_t)(number % dispatch->group_counts[axis]);
        number /= dispatch->group_counts[axis];
        size[axis] = MIN(dispatch->group_size[axis],
                         dispatch->grid_size[axis] - id[axis] * dispatch->group_size[axis]);
        threads *= size[axis];
    }
    group->gpu = dispatch->source.gpu;
    group->lds_bytes = dispatch->packet.group_segment_size;
    group->lds = rubbish_new(group->lds_bytes);
    group->scratch_bytes = dispatch->packet.private_segment_size;
    for (uint32_t first = 0; first < threads; first += LANES) {
        struct wave *wave = group->waves[group->wave_count++] = wave_new(group, &dispatch->kernel);
        scalars_set(wave, dispatch, id);
        pair_write(wave, EXEC, UINT64_MAX >> (LANES - MIN(threads - first, LANES)));
        for (uint32_t lane = 0, thread = first; lane < LANES; lane++, thread++)
            wave->v[0][lane] =
                thread % size[0] | thread / size[0] % size[1] << 10 | thread / size[0] / size[1] << 20;
    }
    return group;
}

static void group_free(struct workgroup *group)
{
    for (uint32_t index = 0; index < group->wave_count; index++) {
        free(group->waves[index]->stores.entries);
        free(group->waves[index]->scratch);
        if (spare_count < LENGTH(spares))
            spares[spare_count++] = group->waves[index];
        else
            free(group->waves[index]);
    }
    cache_clear(&group->vector_cache);
    cache_clear(&group->scalar_cache);
    free(group->lds);
    free(group);
}

void wave_poll(struct wave *wave)
{
    bool again = false;
    for (size_t index = 0; index < LENGTH(wave->recent_polls); index++)
        again |= wave->recent_polls[index] == wave->pc;
    if (!again) {
        memmove(wave->recent_polls + 1, wave->recent_polls, sizeof wave->recent_polls - sizeof wave->pc);
        wave->recent_polls[0] = wave->pc;
        wave->worked = true;
    }
    /* Kernels count their polls to tell a long wait, so a turn has as many as cost little. */
    wave->lanes_polled += __builtin_popcountll(pair_read(wave, EXEC));
    if (!again || wave->lanes_polled >= LANES)
        wave->state = WAVE_YIELDING;
}

/* Returns whether it did more than wait. */
static bool wave_turn(struct wave *wave)
{
    struct instruction *instruction = NULL;

    stores_age(wave);
    if (wave->state == WAVE_YIELDING)
        wave->state = WAVE_RUNNING;
    if (wave->state != WAVE_RUNNING)
        return false;
    wave->worked = false;
    wave->lanes_polled = 0;
    for (int count = 0; count < TURN_INSTRUCTIONS && wave->state == WAVE_RUNNING; count++) {
        instruction = instruction_next(wave, instruction);
        wave->pc += instruction->size;
        instruction->run(wave, instruction);
    }
    return wave->worked || (wave->state != WAVE_YIELDING && !wave->lanes_polled);
}

static enum progress group_step(struct workgroup *group)
{
    uint32_t first = random_below(group->wave_count), counts[WAVE_TRAPPED + 1] = {0};
    bool worked = false;

    for (uint32_t index = 0; index < group->wave_count; index++) {
        struct wave *wave = group->waves[(first + index) % group->wave_count];
        worked |= wave_turn(wave);
        counts[wave->state]++;
    }
    if (counts[WAVE_TRAPPED])
        return PROGRESS_TRAPPED;
    if (counts[WAVE_ENDED] == group->wave_count)
        return PROGRESS_DONE;
    if (counts[WAVE_ENDED] + counts[WAVE_AT_BARRIER] == group->wave_count)
        for (uint32_t index = 0; index < group->wave_count; index++)
            if (group->waves[index]->state == WAVE_AT_BARRIER)
                group->waves[index]->state = WAVE_RUNNING;
    return worked ? PROGRESS_WORKING : PROGRESS_WAITING;
}

enum progress dispatch_step(struct dispatch *dispatch)
{
    enum progress result = PROGRESS_WAITING;
    int gpu = dispatch->source.gpu;

    while (dispatch->started < dispatch->total && dispatch->resident < MAX_RESIDENT)
        dispatch->groups[dispatch->resident++] = group_new(dispatch, dispatch->started++);
    for (uint32_t index = dispatch->resident; index-- > 0;) {
        struct workgroup *group = dispatch->groups[index];
        enum progress progress = group_step(group);
        if (progress == PROGRESS_TRAPPED)
            return progress;
        if (progress != PROGRESS_WAITING)
            result = PROGRESS_WORKING;
        if (progress == PROGRESS_DONE) {
            cache_merge(&group->vector_cache, gpu, &dispatch->ended);
            group_free(group);
            dispatch->groups[index] = dispatch->groups[--dispatch->resident];
        }
    }
    if (dispatch->resident || dispatch->started < dispatch->total)
        return result;
    cache_write_back(&dispatch->ended, gpu, SCOPE_AGENT);
    return PROGRESS_DONE;
}

void dispatch_free(struct dispatch *dispatch)
{
    if (!dispatch)
        return;
    while (dispatch->resident)
        group_free(dispatch->groups[--dispatch->resident]);
    cache_clear(&dispatch->ended);
    free(dispatch);
}
