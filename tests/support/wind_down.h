/* Ends a rank without cutting a kernel short, which would leave NVIDIA's MPS refusing later clients. */
#pragma once

#include <stdbool.h>

/* Whether ranks may be clients of MPS. */
bool wind_down_needed(void);

/* Fails every communicator of this process, gives their kernels time to end, and exits with status 1. It is
 * fit to be a signal handler. */
__attribute__((noreturn)) void wind_down(int signal);

/* Visits the status page of each rank of this process. */
struct status_page;
void status_pages_visit(void (*visit)(volatile struct status_page *status));
