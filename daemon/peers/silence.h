/*
 * What happens when a node has gone silent, well before that fails the job: the job is warned, and the daemon
 * starts to call the node. TCP doubles the time between retransmissions, so once a call gets through, the old
 * connections may need as long again as they have been silent. They are given that time.
 */
#pragma once

#include <stdint.h>

struct comm;

enum { SILENCE_RECOVERY_PERCENT = 125 }; /* the kernel's long timers are late by up to an eighth */

/* How long a node is silent before the warning, given FERRY_PEER_TIMEOUT. */
static inline int silence_warning_ms(int timeout_ms)
{
    return timeout_ms < 20000 ? timeout_ms / 2 : 10000;
}

/* Has the process of each rank here print it, unless it just has for another communicator or connection. */
void silence_warn(struct comm *comm, uint32_t silent_node);
