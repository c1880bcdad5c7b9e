/* Times and checks every combination of the options' lists. */
#pragma once

#include <stddef.h>

/* Returns the number of wrong elements, the same on all ranks. */
size_t sweep_run(void *stream);
