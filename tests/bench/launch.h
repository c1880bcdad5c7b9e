/* Gets the ranks started and linked. */
#pragma once

/* Returns in each rank, with `team` set and started. A process that forks the ranks does not return: it
 * exits with their status. */
void launch(void);
