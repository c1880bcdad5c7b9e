/* TCP options that let a connection survive an outage, and the kernel's statistics on a connection. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Makes the kernel retransmit soon after an outage ends, and go on doing so for longer than `timeout_ms`. */
void socket_limit_backoff(int socket, int timeout_ms);

/* For a socket that is about to connect and then wait for answers, until socket_end_probes(). */
void socket_start_probes(int socket, int timeout_ms);
void socket_end_probes(int socket);

/* The time since data or an acknowledgement was last received. */
uint32_t socket_idle_ms(int socket);

/* Whether the kernel retransmits or probes in vain. A peer that is merely stopped still acknowledges. */
bool socket_is_stalled(int socket);

/* Whether the other end's kernel has acknowledged all that was written. */
bool socket_is_flushed(int socket);
