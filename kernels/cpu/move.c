/* Copies and reduces the legs of a step, packing and unpacking them where they travel as packets. */
#include "kernels/cpu/move.h"

#include <string.h>

static void packets_write(char *inbox, const char *data, uint32_t bytes, uint32_t tag)
{
    uint64_t *packet = (uint64_t *)inbox;
    uint32_t word = 0, done = 0;

    for (; done + sizeof(word) <= bytes; done += sizeof(word)) {
        memcpy(&word, data + done, sizeof(word));
        __atomic_store_n(packet++, (uint64_t)tag << 32 | word, __ATOMIC_RELAXED);
    }
    if (done < bytes) {
        memcpy(&word, data + done, bytes - done);
        __atomic_store_n(packet, (uint64_t)tag << 32 | word, __ATOMIC_RELAXED);
    }
}

/* Writes whole words, so `data` needs room for the last one. */
static bool packets_read(const char *inbox, uint32_t bytes, uint32_t tag, char *data)
{
    const uint64_t *packet = (const uint64_t *)inbox;

    for (uint32_t done = 0; done < bytes; done += sizeof(uint32_t)) {
        uint64_t tagged = __atomic_load_n(packet++, __ATOMIC_RELAXED);
        uint32_t word = (uint32_t)tagged;
        if (tagged >> 32 != tag)
            return false;
        memcpy(data + done, &word, sizeof(word));
    }
    return true;
}

void cpu_copy(const struct leg *leg)
{
    if (leg->published)
        memcpy(leg->published, leg->source, leg->bytes);
    if (leg->target)
        memmove(leg->target, leg->source, leg->bytes);
}

static void legs_copy(const struct task *task, struct leg *legs, uint32_t count)
{
    for (struct leg *leg = legs; leg < legs + count; leg++) {
        if (leg->bytes == 0)
            continue;
        if (leg->published && task->plan.packets) {
            packets_write(leg->published, leg->source, leg->bytes, packet_tag(task));
            leg->published = NULL;
        }
        cpu_copy(leg);
    }
}

void cpu_reduce(struct reduce_job job, const struct leg *legs, char *slot)
{
    const void *sources[MAX_LOCAL_RANKS];
    uint64_t scalars[MAX_LOCAL_RANKS];

    for (uint32_t index = 0; index < job.source_count; index++) {
        sources[index] = legs[index].source;
        scalars[index] = legs[index].scalar;
    }
    job.count = legs->bytes / element_bytes(job.type);
    job.sources = sources;
    job.scalars = scalars;
    job.destination = legs->target ? legs->target : slot;
    job.second_destination = legs->target ? slot : NULL;
    reduce_run(&job);
}

static void legs_reduce(const struct task *task, enum reduce_op op, const struct leg *legs, uint32_t count)
{
    enum element_type type = (enum element_type)task->work.signature.type;

    if (legs->bytes == 0)
        return;
    cpu_reduce((struct reduce_job){.type = type, .op = op, .source_count = count}, legs,
               task->plan.packets ? NULL : legs->published);
    for (uint32_t index = 0; task->plan.packets && index < count; index++)
        if (legs[index].published)
            packets_write(legs[index].published, legs->target, legs->bytes, packet_tag(task));
}

bool cpu_move(const struct task *task, const struct cursor *cursor, const struct team_view *view,
              const struct step *step, char *scratch, uint32_t *missing)
{
    struct leg legs[MAX_LOCAL_RANKS];
    uint32_t count = step_legs(task, step);

    for (uint32_t move = 0; count > 0 && move < step_moves(task, step); move++) {
        for (uint32_t index = 0; index < count; index++) {
            struct leg *leg = &legs[index];
            *leg = leg_resolve(task, cursor, view, step, move, index);
            if (!leg->from_packets)
                continue;
            char *unpacked = scratch + (size_t)index * cursor->chunk;
            if (!packets_read(leg->source, leg->bytes, packet_tag(task), unpacked)) {
                *missing = leg_owner(task, step, index);
                return false;
            }
            leg->source = unpacked;
        }
        if (step->kind == STEP_COPY)
            legs_copy(task, legs, count);
        else
            legs_reduce(task, (enum reduce_op)step_op(task, step), legs, count);
    }
    return true;
}
