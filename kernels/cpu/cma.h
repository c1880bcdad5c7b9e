/*
 * Cross-memory attach (CMA): a peer copies an input that is not registered straight from its owner's process,
 * with process_vm_readv(), in place of the two copies of staging. The schedule sees a zero-copy buffer.
 *
 * The kernel may refuse any read: for Yama, seccomp, another user or pid namespace, or pages that it cannot
 * pin. So nothing is probed. The owner waits for its readers anyway, and a reader that is refused asks it to
 * copy the data to a bounce buffer. From then on the owner stages.
 */
#pragma once

#include "kernels/operand.h"

/* Marks an address, in a header or an operand, that is valid only in its owner's process. */
#define CMA_ADDRESS WORK_MAX_BYTES

/* One for each rank. */
struct cma {
    uint64_t token;                    /* random; 0 if the rank neither offers inputs nor reads them itself */
    const struct cma_cursor *bouncing; /* that has the rank's bounce buffer, or NULL */
};

/* How far a task has come with the reads of a move. */
struct cma_cursor {
    uint32_t operand, done;
};

/* Makes the token, and tells the peers where to find it. `arena` is the rank's own. */
void cma_enable(struct cma *cma, char *arena);

/* Whether a new task should offer its input. `works` is its batch. */
bool cma_suits(const struct cma *cma, const struct task_view *view, const struct work *works, uint32_t count);

/*
 * Fills the targets of those operands of a move whose sources are marked. Returns false if it must wait for
 * the member *owner, which then needs waking. `cursor` starts as zeros.
 */
bool cma_read(struct cma *cma, const struct task_view *view, const struct progress *progress,
              const struct move *move, struct cma_cursor *cursor, uint32_t *owner);

/* For a task that has offered its input. Fills the bounce buffers of the readers that ask, if there are any.
 */
bool cma_serve(const struct task_view *view);
