/* The warning that a job gets of a node that has gone silent, well before that fails it. */
#pragma once

#include <stdint.h>

struct comm;

/* How long a node is silent before the warning, given FERRY_PEER_TIMEOUT. */
static inline int silence_warning_ms(int timeout_ms)
{
    return timeout_ms < 20000 ? timeout_ms / 2 : 10000;
}

/* Has the process of each rank here print it, unless it just has for another communicator or connection. */
void silence_warn(const struct comm *comm, uint32_t silent_node);
