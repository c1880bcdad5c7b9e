/* Runs schedules on CPU memory, as a step function that never waits, so that one thread can drive many ranks.
 */
#pragma once

#include "kernels/operand.h"

/* Everything here must outlive the executor. */
struct cpu_environment {
    const struct arena_layout *layout;
    char *const *arenas;
    struct status_page *status;
    uint64_t *regions; /* the region table */
    uint32_t rank;
    /* NULL on one node. The executor copies it, and supplies the status page, the counters and the transfers.
     */
    const struct port *port;
};

enum cpu_progress { CPU_DONE, CPU_MOVED, CPU_STUCK, CPU_FAILED };

struct cpu_executor;

/* NULL if memory ran out. */
struct cpu_executor *cpu_executor_new(const struct cpu_environment *environment);
void cpu_executor_free(struct cpu_executor *executor);

/* Before its first work. See cma.h. */
void cpu_executor_enable_cma(struct cpu_executor *executor);

/* `works` is sorted into queues, and is the executor's until a step says CPU_DONE or CPU_FAILED. */
void cpu_executor_start(struct cpu_executor *executor, struct work *works, uint32_t count);

/* Advances every queue that can go on. After CPU_FAILED, the status page has the error word. */
enum cpu_progress cpu_executor_step(struct cpu_executor *executor);

/* As a step, but if that is stuck, sleeps until a peer has news, a send may run ahead, or the time is up. */
enum cpu_progress cpu_executor_doze(struct cpu_executor *executor, long nanoseconds);

/* Ends a doze from another thread. */
void cpu_executor_wake(struct cpu_executor *executor);

/* As many as arena_counter_count() says. */
const struct channel_counters *cpu_executor_counters(const struct cpu_executor *executor);

/* Between batches. Within the node, it counts a send until a later one to that peer has seen it received. */
size_t cpu_executor_outstanding_sends(const struct cpu_executor *executor);
