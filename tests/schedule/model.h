/* The checker's state, and what its files do for each other. */
#pragma once

#include "ipc/queue.h"
#include "kernels/cpu/task.h"
#include "tests/schedule/checker.h"
#include "tests/schedule/memory.h"

/*
 * Arenas are real, for the sake of their mailboxes. Pools and the callers' buffers are only addresses. Each
 * rank of a node sees the buffers at addresses of its own, so that using another rank's pointer is caught.
 */
#define POOL_ADDRESS(rank) (1ull << 50 | (uint64_t)(rank) << 32)
#define BUFFERS_ADDRESS (1ull << 52)
#define VIEW_BYTES (1ull << 41)

/* Of each rank's region table. */
enum { ROW_MAPPED, ROW_UNMAPPED, ROW_COUNT };
#define GENERATION 3

/* Where each registered buffer lies within its network key. */
#define KEY_OFFSET (5ull << 32)

/* A rank's vector clocks on one channel. They hold the latest times that are known to be past. */
struct channel {
    uint32_t *data;   /* by rank of the node: advanced by signals, */
    uint32_t *polled; /* and by headers too */
    uint32_t *rail;   /* by node: advanced by messages */
    uint64_t begun;   /* operations, without those that were skipped */
};

/* What a rank has learnt from the mailboxes of one peer and channel. These count operations too. */
struct hearing {
    const struct event *latest;
    uint64_t headers;
    uint64_t finished; /* in which the peer will read nothing more */
    uint64_t checked;  /* whose headers the peer will not read again */
};

/* A signal word in a network arena. */
struct landing {
    const struct flight *flight; /* that has set it */
    uint32_t cleared;            /* on its owner's clock */
};

struct rank {
    uint32_t index, node, member;
    struct planner planner;
    struct cpu_rank cpu;
    struct channel **channels;   /* as its counters, and made on first use */
    struct hearing *hearings;    /* by arena_channel_index() */
    const struct event **events; /* by mailbox: the last that was written to it */
    const struct job **pages;    /* of the send buffer: whose input each holds */
    struct memory arena, pool;
    uint32_t width; /* thread blocks for each queue */
    bool is_late;

    struct network_planner network;
    struct port port;
    struct port_counters port_counters;
    uint64_t first_failure;
    struct landing *landings; /* by word */
    struct flight *flights;   /* that the daemon has yet to deliver, oldest first */
    uint64_t tickets;         /* that have become flights */
    uint64_t sent, messages;
};

/* One rank's share of a call. */
struct part {
    const struct call *call;
    struct part *team; /* by rank */
    struct rank *rank;
    struct work work;
    struct footprint footprint;
    uint64_t base;
    struct memory *memory; /* of its buffers */
    bool reorders, must_fail;
    bool may_finish;  /* although it must fail: across nodes, some rank of its call runs ahead */
    struct job *jobs; /* from the first channel on */
};

enum job_state { JOB_QUEUED, JOB_RUNNING, JOB_DONE, JOB_FAILED };

/* A task, and what the checker knows of it. */
struct job {
    struct part *part;
    struct rank *rank;
    struct job *next; /* in its thread block */
    enum job_state state;
    struct cpu_task cpu;
    struct channel *channel;
    uint32_t strand;
    uint64_t ordinal;          /* among the operations of its channel */
    uint32_t iterations;       /* in which it has made moves */
    const struct event *event; /* its last header or signal */
    const uint64_t *awaited;   /* a word that its last step found wanting, */
    uint64_t found;            /* and what that held */
    bool has_finished_reading;
    bool is_spoilt;     /* it has touched a buffer of a task that had given up */
    uint32_t began;     /* on its own clock */
    uint32_t *borrowed; /* when each rank of the node last touched its buffers, on that rank's clock */
};

struct checker {
    struct setup setup;
    uint32_t nodes;
    struct rank *ranks;
    char *shared; /* real memory: `spacing` bytes for each rank, which begin with its arena */
    size_t spacing;
    struct random random;
    struct obstack pool;
    struct verdict verdict;
    struct outcome outcome;
    uint64_t next_address;
    uint32_t moves;
    int64_t now;
    struct job *current;
    bool cut_short; /* a call has not ended everywhere, because of a later one that ranks made differently */
};

/* The one that is running, for the hooks. */
extern struct checker *running;

#define REJECT(fault, ...) verdict_reject(&running->verdict, fault, __VA_ARGS__)

static inline void *checker_allocate(size_t bytes)
{
    return pool_allocate(&running->pool, bytes);
}

/* The rank that is `member` of the node of `rank`. */
static inline struct rank *rank_beside(const struct rank *rank, uint32_t member)
{
    bool spans_nodes = running->setup.rank_map;
    return running->ranks +
           (spans_nodes ? topology_member(&rank->network.topology, rank->node, member) : member);
}

static inline struct rank *job_peer(const struct job *job, uint32_t member)
{
    return rank_beside(job->rank, task_rank_of(&job->cpu.task, member));
}

/* Each buffer of each call has its own, so that a stale grant is caught. */
static inline uint32_t part_key(const struct part *part, int side)
{
    return KEY_OF_REGION | (uint32_t)(random_mix(part->base + (uint64_t)side) % KEY_OF_REGION);
}

/* What the job has done so far is now in the past. */
static inline uint32_t job_tick(const struct job *job)
{
    const struct channel *channel = job->channel;
    uint32_t time = ++channel->data[job->rank->member];

    return channel->rail[job->rank->node] = channel->polled[job->rank->member] = time;
}

static inline void clock_join(uint32_t *restrict clock, const uint32_t *restrict other, uint32_t count)
{
    for (uint32_t index = 0; index < count; index++)
        clock[index] = clock[index] > other[index] ? clock[index] : other[index];
}

/* hooked_task.c: as the functions of kernels/cpu/task.h */
void hooked_task_open(struct cpu_rank *rank, struct cpu_task *task, const struct work *work,
                      uint32_t channel);
enum cpu_progress hooked_task_step(struct cpu_rank *rank, struct cpu_task *task);
void hooked_task_give_up(struct cpu_rank *rank, struct cpu_task *task);

/* signalling.c */
void hook_store(uint64_t *to, uint64_t word);
uint64_t hook_poll(const uint64_t *from);
uint64_t hook_poll_to_reclaim(const uint64_t *from);
const struct hearing *job_hearing(const struct job *job, uint32_t member);
void job_check_end(const struct job *job);

/* puts.c */
void job_take_puts(const struct job *job);
bool daemon_deliver(struct rank *rank); /* false if it has nothing to do */
void job_receive(const struct job *job, const uint64_t *signal);

/* moves.c: as those of kernels/cpu/move.h */
bool hook_move(const struct task_view *view, const struct progress *progress, const struct move *move,
               char *scratch, uint32_t *missing);
void hook_wipe(char *buffer, uint32_t bytes);

/* places.c: these check where an access goes. */
enum place_kind { PLACE_BUFFER, PLACE_STAGING, PLACE_LL, PLACE_SEND_BUFFER, PLACE_POOL };

/* An LL buffer is kept without its flags, in the first half of its addresses. */
struct place {
    struct memory *memory;
    uint64_t address;
    enum place_kind kind;
};

struct place place_of_source(const struct job *job, const struct schedule_operand *entry,
                             const struct operand *operand);
struct place place_of_target(const struct job *job, const struct schedule_operand *entry,
                             const struct operand *operand, uint64_t bytes);
struct place place_of_staged(const struct job *job, const struct schedule_operand *entry,
                             const struct operand *operand, uint64_t bytes);
struct place place_in_ll(const struct job *job, struct rank *owner, const char *pointer, uint64_t bytes);
struct place place_in_pool(const struct job *job, struct rank *owner, uint64_t offset, uint64_t bytes);
struct place place_of_key(const struct job *job, uint32_t key, uint64_t offset, uint64_t bytes);

/* results.c */
struct value value_reduce(struct reduction reduction, const struct value *sources, const uint64_t *scalars);
void part_fill(const struct part *part);
void team_check(const struct part *team);
