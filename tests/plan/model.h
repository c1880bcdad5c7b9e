/* The checker's state, shared by its scheduling (checker.c), its signalling and its moves. */
#pragma once

#include "kernels/leg.h"
#include "tests/plan/checker.h"
#include "tests/plan/memory.h"

/* Each rank sees all memory at addresses of its own, so that using another rank's pointer is caught. */
#define VIEW_SHIFT 41
#define VIEW_ADDRESS(rank, address) ((uint64_t)(rank) << VIEW_SHIFT | (address))
#define ARENA_SPACING (1ull << 32)
#define ARENA_ADDRESS(rank) (((rank) + 1) * ARENA_SPACING)

/* A rank's vector clocks on one channel. */
struct clocks {
    uint32_t data[MAX_LOCAL_RANKS];   /* advanced by signals */
    uint32_t polled[MAX_LOCAL_RANKS]; /* and by headers */
};

struct channel {
    struct channel_state state;
    struct clocks clocks;
};

/* One rank's share of a call. */
struct part {
    const struct call *call;
    struct part *team; /* by rank */
    struct work work;
    struct footprint footprint;
    uint64_t base;
    struct job *lanes;
};

enum job_state { JOB_QUEUED, JOB_RUNNING, JOB_DONE, JOB_FAILED };

/* A task, and what the checker knows of it. */
struct job {
    struct part *part;
    struct job *next; /* in its thread block */
    enum job_state state;
    struct task task;
    struct cursor cursor;
    struct team_view view;
    uint64_t *mailboxes;
    struct channel *channel;
    uint32_t strand;
    uint32_t began;                     /* on its own clock */
    uint32_t borrowed[MAX_LOCAL_RANKS]; /* when each peer last read its buffers, on the peer's clock */
};

struct checker {
    const struct planner *planner;
    uint32_t ranks;
    struct random random;
    struct obstack pool;
    struct verdict verdict;
    struct outcome outcome;
    struct memory memory;
    uint64_t next_address;
    uint64_t skipped;
    uint32_t moves;
    const struct job *current;
    char **arenas;              /* by viewer and owner */
    struct channel **channels;  /* by rank and index, made on first use */
    struct mailbox **mailboxes; /* the same */
};

/* signalling.c */
void job_begin(struct checker *checker, struct job *job);
void job_signal(struct checker *checker, struct job *job);
bool job_wait(struct checker *checker, struct job *job); /* false if it must wait on */
void job_end(struct checker *checker, struct job *job);

/* moves.c */
bool job_move(struct checker *checker, struct job *job,
              const struct step *step); /* false if packets are due */
void job_wipe(struct checker *checker, struct job *job);
void part_fill(struct checker *checker, const struct part *part);
void part_check_output(struct checker *checker, const struct part *part, uint32_t rank);
