/* Times and checks every combination of the options' lists. */
#pragma once

#include "tests/bench/report.h"

/* Returns the number of wrong elements, the same on all ranks. */
size_t sweep_run(void *stream);

/* A pair of buffers for each library, on its communicator. Closing takes NULL. */
struct sweep *sweep_open(void *stream, enum memory memory);
void sweep_close(struct sweep *sweep);

/* Times and checks one call. */
struct cell sweep_cell(struct sweep *sweep, const struct shape *shape, int library, enum place place);
