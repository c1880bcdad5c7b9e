/* A daemon within this process, the sockets through which a script talks to it, and what must hold. */
#pragma once

#include "tests/fuzz/script.h"

#define CHECK(condition) ((condition) ? (void)0 : world_fail(__FILE__, __LINE__, #condition))
__attribute__((noreturn)) void world_fail(const char *file, int line, const char *condition);

/* Defines what the other objects call in place of a function. */
#define FAKE(type, name, ...)                                                                                \
    __typeof__(name) __real_##name, __wrap_##name;                                                           \
    type __wrap_##name(__VA_ARGS__)

/* How a client or another node takes what the daemon sends it. A fickle one's answers are the script's. */
enum mood { MOOD_HONEST, MOOD_FICKLE, MOOD_SILENT, MOOD_DEAF, MOOD_COUNT };

/* This side of a connection. All zeros is a closed one. */
struct end {
    bool open;
    int fd;
    const enum mood *mood;
    void (*ready)(struct end *end);
};

void end_open(struct end *end, int fd, const enum mood *mood, void (*ready)(struct end *end));
void end_close(struct end *end);

/* Bits for the kinds of message that the daemon has sent since the process began, and a count. */
extern struct reached {
    uint64_t notifications, peer_msgs, link_messages, frames, orders;
    uint64_t descriptors; /* completed */
} reached;

void world_start(const uint8_t *data, size_t size);

/* Lets the daemon and the ends answer each other, with the clock standing still. */
void world_settle(void);

/* Takes steps until the script is over. Some follow the one before at once, so the daemon sees both. */
void world_play(void (*const steps[])(void), size_t count);

/* A step. */
void time_pass(void);

/* Once all ends are closed, checks that the daemon lets go of everything. */
void world_end(void);
