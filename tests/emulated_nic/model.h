/*
 * The timing of emulated NICs, in nanoseconds. Each direction of a NIC carries one transfer at a time. A
 * transfer's first byte arrives one latency after it was sent, and its last when both ends have had time for
 * all of it. The switch between them loses nothing and is never the limit.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/param.h>

enum { EMULATED_MAX_NICS = 16 };

struct wire {
    double ns_per_byte;
    _Atomic int64_t free_at;
};

struct emulated_nic {
    _Alignas(64) struct wire out;
    int64_t latency;
    _Alignas(64) struct wire in;
};

/* In a memfd, since other daemons reserve time on the wires. */
struct emulated_nics {
    uint32_t count;
    struct emulated_nic list[EMULATED_MAX_NICS];
};

static inline int64_t wire_duration(const struct wire *wire, uint32_t size)
{
    return (int64_t)(wire->ns_per_byte * size + 0.5);
}

/* Returns when the transfer starts on the wire. */
static inline int64_t wire_reserve(struct wire *wire, int64_t earliest, uint32_t size)
{
    int64_t free_at = wire->free_at;
    while (!atomic_compare_exchange_weak(&wire->free_at, &free_at,
                                         MAX(free_at, earliest) + wire_duration(wire, size)))
        ;
    return MAX(free_at, earliest);
}

/* Returns when its first byte arrives. */
static inline int64_t model_send(struct emulated_nic *from, int64_t now, uint32_t size)
{
    return wire_reserve(&from->out, now, size) + from->latency;
}

/* Returns when it has landed. Call this once it has arrived, so that senders take turns in that order. */
static inline int64_t model_receive(const struct emulated_nic *from, struct emulated_nic *to, int64_t arrival,
                                    uint32_t size)
{
    int64_t received = wire_reserve(&to->in, arrival, size) + wire_duration(&to->in, size);
    return MAX(received, arrival + wire_duration(&from->out, size));
}

/* Parses EMULATED_NICS, as device.h describes it, into zeroed `nics`. */
static inline bool model_parse(const char *text, struct emulated_nics *nics)
{
    for (char *at = (char *)text; nics->count < EMULATED_MAX_NICS; at++) {
        double out = strtod(at, &at), in = *at == '/' ? strtod(at + 1, &at) : out;
        double microseconds = *at == '@' ? strtod(at + 1, &at) : 3;
        if (!(out >= 0.001 && out <= 1e6 && in >= 0.001 && in <= 1e6 && microseconds >= 0 &&
              microseconds <= 1e6))
            return false;
        struct emulated_nic *nic = &nics->list[nics->count++];
        nic->out.ns_per_byte = 8 / out;
        nic->in.ns_per_byte = 8 / in;
        nic->latency = (int64_t)(microseconds * 1000);
        if (*at != ',')
            return !*at;
    }
    return false;
}
