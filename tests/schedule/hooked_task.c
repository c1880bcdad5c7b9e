/* A second copy of the CPU executor's state machine, whose shared words, clock and moves are the checker's.
 */
#include "ipc/monotonic.h"
#include "kernels/cpu/platform.h"

uint64_t hook_poll_to_reclaim(const uint64_t *from);

#define cpu_task_open hooked_task_open
#define cpu_task_step hooked_task_step
#define cpu_task_give_up hooked_task_give_up
#define cpu_rank_wake_peers hooked_rank_wake_peers
#define doorbell_ring hooked_doorbell_ring
#define cpu_move hook_move
#define cpu_wipe hook_wipe
#define monotonic_ns() (running->now)

/* The send buffer looks at the mailboxes of other channels, and no wait comes of that. */
#define poll_load hook_poll_to_reclaim
#include "kernels/run_ahead.h"
#undef poll_load

#define poll_load hook_poll
#define word_store hook_store
#include "tests/schedule/model.h"

#include "kernels/cpu/task.c" /* NOLINT(bugprone-suspicious-include) */
