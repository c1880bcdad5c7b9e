/* The part of the CPU executor that runs sends and receives between nodes. */
#pragma once

#include "kernels/cpu/executor.h"
#include "kernels/net/p2p.h"

/* After CPU_FAILED the error word is set, and the caller gives up. */
enum cpu_progress cpu_p2p_step(struct p2p_engine *engine, const struct port *port);

/* The extents of buffered sends that their receivers have yet to fetch. Each send has one or more. */
size_t cpu_p2p_outstanding(const struct port *port);
