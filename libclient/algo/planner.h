/*
 * Fits a call to its algorithm: cuts it into blocks, channels and chunks, and finds its schedule. The result
 * is a pure function of the call's signature, the tuning and the topology.
 */
#pragma once

#include "ipc/settings.h"
#include "ipc/table.h"
#include "kernels/arena.h"
#include "kernels/work.h"
#include "libclient/algo/select.h"

/* What suits an executor. The ranks of a communicator must all use the same. */
struct tuning {
    uint32_t channels;
    uint32_t room;               /* the multiprocessors of its GPU that a rank has to itself */
    uint32_t min_blocks;         /* how many of them the application wants it to take */
    uint32_t ll_bytes;           /* at most, of the LL buffer for one peer and channel, */
    uint32_t group_ll_bytes;     /* of that for one peer and a group, */
    uint32_t staging_bytes;      /* of the staging buffer for one channel of a collective, */
    uint32_t pair_staging_bytes; /* and for one of a transfer */
    uint32_t split_chunk_bytes;  /* if not 0, the largest chunk of one exchange that needs several anyway */
    uint32_t send_buffer_bytes;
    uint32_t ring;                 /* at most */
    uint32_t ll_span_bytes;        /* the most that a channel takes of a block as LL words */
    uint32_t ll_message_bytes;     /* the most that a rank sends to one peer as LL words */
    uint32_t rows_choose_protocol; /* 1 unless that limit replaces the selection table's protocols */
    uint32_t pushes; /* 1 for an executor that no signal can stop between a check and a write to a peer */
    uint32_t
        channel_ll_bytes;   /* a further channel is worth it for each this many bytes of a block with LL, */
    uint32_t channel_bytes; /* or with Simple */
    uint32_t sizes_may_differ; /* 1 if a send and its receive may */
    uint32_t partial_sums;     /* enum partial_sums */

    uint32_t run_at_once;        /* 0 if the ranks' kernels take turns on a GPU */
    uint32_t streams_may_wait;   /* 1 unless a waiting stream would hold up others */
    uint32_t zero_ctas;          /* 1 if all that can runs on the copy engines */
    uint32_t copy_staging_bytes; /* of both staging buffers of the copy engines; 0 if they cannot be used */

    /* The largest send that runs ahead of its receiver, and the largest block of a rooted collective. */
    uint32_t send_ahead_bytes, root_ahead_bytes;
    /* It first waits this long, a microsecond more for each so many bytes, and longer still if registered. */
    uint32_t wait_us, wait_bytes_per_us, registered_wait_us;
};

extern const struct tuning tuning_cpu, tuning_gpu;

/* tuning_gpu, fitted to an architecture such as "gfx942". */
struct tuning tuning_for_gpu(const char *arch);

struct planner {
    struct tuning tuning;
    struct arena_layout layout;
    struct selection selection;            /* at first the default one for `memory` links */
    uint32_t rank;                         /* within the node */
    uint8_t ring[MAX_LOCAL_RANKS];         /* the order for ring algorithms; at first that of the ranks */
    const struct network_planner *network; /* NULL on one node */
    struct table schedules;                /* that have been emitted */
};

void planner_init(struct planner *planner, const struct tuning *tuning, uint32_t ranks, uint32_t rank);

/* For the collectives that `kernels` leaves to the copy engines. */
struct copy_layout;
void planner_init_for_copies(struct planner *planner, const struct planner *kernels,
                             const struct copy_layout *copies);

/* Whether the copy engines take a work that has not been planned. */
bool planner_chooses_copies(const struct planner *planner, const struct work *work);

/* Frees the schedules. It also takes a planner that is all zeros. */
void planner_clear(struct planner *planner);

/* How a work runs, but for its chunks. */
struct plan {
    const struct algorithm *algorithm;
    struct team team;
    bool ll;
};

/* Sets the work's blocks and channels, of which it takes at most `channels`. Any thread may call it. */
struct plan planner_cut(const struct planner *planner, struct work *work, uint32_t channels);

/*
 * Completes a work whose signature, buffers and regions are set, and which has been addressed if there is a
 * network. A send to the rank itself is planned as a copy, and carries the output of its receive. Returns
 * false if memory ran out.
 */
bool planner_plan(struct planner *planner, struct work *work, uint32_t channels);

uint64_t signature_bytes(const struct signature *signature);

/* The bytes that `rank` reads from the input, and writes to the output, of a call with this signature. */
uint64_t signature_input_bytes(const struct signature *signature, uint32_t ranks, uint32_t rank);
uint64_t signature_output_bytes(const struct signature *signature, uint32_t ranks, uint32_t rank);

static inline uint64_t divide_up(uint64_t value, uint64_t divisor)
{
    return (value + divisor - 1) / divisor;
}

static inline uint64_t cut_down(uint64_t bytes)
{
    return bytes & ~cut_mask(bytes);
}
