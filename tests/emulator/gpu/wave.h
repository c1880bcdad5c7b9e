/* The state of a running kernel. Names follow AMD's manual, "AMD Instinct MI300 Instruction Set
 * Architecture". */
#pragma once

#include "tests/emulator/gpu/cache.h"

enum { LANES = 64, MAX_WAVES = 16 };

/* Scalar registers, by their encoding. */
enum { VCC = 106, M0 = 124, EXEC = 126, SCALAR_REGISTERS = 128 };
/* The accumulation registers follow the vector registers. */
enum { FIRST_AGPR = 256, VECTOR_REGISTERS = 512 };

enum wave_state {
    WAVE_RUNNING,
    WAVE_YIELDING, /* it has polled memory or has to wait, so its turn ends */
    WAVE_AT_BARRIER,
    WAVE_ENDED,
    WAVE_TRAPPED,
};

struct wave {
    struct workgroup *group;
    enum wave_state state;
    uint64_t pc; /* of the next instruction */
    uint64_t wake_time;
    bool scc;

    /* A wavefront that stores nothing, and polls only where it has just polled, is waiting. */
    bool worked;
    uint64_t recent_polls[8];
    int lanes_polled; /* in this turn */

    struct store_queue stores;
    char *scratch; /* lane after lane */
    uint32_t s[SCALAR_REGISTERS];
    _Alignas(32) uint32_t v[VECTOR_REGISTERS][LANES];
};

struct workgroup {
    int gpu;
    struct cache vector_cache, scalar_cache;
    char *lds;
    uint32_t lds_bytes, scratch_bytes;
    uint32_t wave_count;
    struct wave *waves[MAX_WAVES];
};

static inline uint64_t pair_read(const struct wave *wave, int index)
{
    return wave->s[index] | (uint64_t)wave->s[index + 1] << 32;
}

static inline void pair_write(struct wave *wave, int index, uint64_t value)
{
    wave->s[index] = (uint32_t)value;
    wave->s[index + 1] = (uint32_t)(value >> 32);
}

static inline int lowest_lane(uint64_t lanes)
{
    return lanes ? __builtin_ctzll(lanes) : 0;
}

#define LANE_EACH(lane, wave)                                                                                \
    for (uint64_t lanes_ = pair_read(wave, EXEC), lane; (lane) = (uint64_t)lowest_lane(lanes_), lanes_;      \
         lanes_ &= lanes_ - 1)

/* May end the turn of a wavefront that has loaded a flag. */
void wave_poll(struct wave *wave);
