/* Two guests of tests/vm/run that run one test program in step, so that a job's ranks can span them.
 * Anywhere else there is one machine. */
#pragma once

#include <stddef.h>

int machine_count(void);
int machine_index(void);

/* Zeroed memory, shared with children, for munmap(). The same call of the same test on the other machine
 * gets the same memory. A futex in it wakes only this machine's waiters. */
void *machine_share(size_t size);

/* For the test, not its ranks: returns once the test has come as far on every machine. */
void machine_barrier(void);
