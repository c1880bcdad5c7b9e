/* One channel of one work on the CPU, as a state machine. */
#pragma once

#include "kernels/cpu/cma.h"
#include "kernels/cpu/executor.h"
#include "kernels/run_ahead.h"
#include "kernels/wait_status.h"

/* Before a move this long, a rank first does what its peers may be waiting for, such as waking them. */
enum { LONG_MOVE_BYTES = 8192 };

/* What the tasks of a rank share. */
struct cpu_rank {
    struct cpu_environment environment; /* its port is complete */
    struct channel_counters *counters;
    struct send_buffer_part *send_buffer; /* one for each channel of a pair */
    char *scratch;                        /* for unpacking LL words */
    uint64_t departed;                    /* read before each look at the mailboxes */
    uint64_t to_wake;        /* ranks that may be asleep over something that has now been written */
    uint32_t wake_within_ns; /* lowered by each task that will run ahead once a time is up */
    struct cma cma;
};

struct cpu_task {
    struct task task;
    struct progress progress;
    struct task_view view;
    struct channel_counters *counters; /* the rank's own for this channel */
    uint64_t *mailboxes;               /* MAILBOX_WORDS for each member */
    uint64_t until;                    /* see messages_until() */
    uint32_t waiting_for;              /* a rank, as the status page holds it */
    uint32_t move;                     /* the next one, if its sources have held it up */
    struct cma_cursor cursor;
    bool offers_cma; /* set by the caller of cpu_task_open(); cleared if the input takes another way */
};

/* Makes `task` a new one. It reads `work` only now. The caller has set `mailboxes`. */
void cpu_task_open(struct cpu_rank *rank, struct cpu_task *task, const struct work *work, uint32_t channel);

/*
 * Takes one step: admission, an iteration's moves and its signal, its messages, or its wait. After CPU_FAILED
 * the error word is set, and the caller gives up.
 */
enum cpu_progress cpu_task_step(struct cpu_rank *rank, struct cpu_task *task);

/* Tells the task's peers what the error word says. */
void cpu_task_give_up(struct cpu_rank *rank, struct cpu_task *task);

void cpu_rank_wake_peers(struct cpu_rank *rank);

/* 1 while the arena's owner sleeps, or is about to. */
static inline uint32_t *doorbell_of(const struct cpu_rank *rank, uint32_t owner)
{
    return (uint32_t *)rank->environment.arenas[owner];
}

void doorbell_ring(uint32_t *doorbell);
