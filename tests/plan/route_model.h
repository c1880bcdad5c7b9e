/* The state of the route checker, shared by its scheduling (route_checker.c) and its memory. */
#pragma once

#include <obstack.h>

#include "kernels/net/route_leg.h"
#include "tests/plan/route_checker.h"
#include "tests/plan/verdict.h"

#define GRAIN 16

enum space { SPACE_IN = 1, SPACE_OUT, SPACE_BIAS, SPACE_ARENA, SPACE_POOL };

#define MODEL_ADDRESS(space, rank) ((char *)((uint64_t)(space) << 52 | (uint64_t)(rank) << 36))

/* A grain's value. With no `terms` it is garbage. */
struct term {
    uint64_t inputs;   /* the sum of a hash of each rank that is in it */
    uint32_t order;    /* a hash of how they were combined */
    uint32_t position; /* in their inputs, in grains */
    uint32_t terms;
};

/* In a pool, times are the owner's. Elsewhere they count the node's barriers, plus one. */
struct grain {
    struct term value;
    uint16_t written, read;
    uint8_t writer, reader; /* members, or one of these two */
};

enum { BY_MANY = 254, BY_NETWORK = 255 };

struct message {
    struct message *next_unlanded;
    uint32_t from, to, bytes;
    uint32_t receiver; /* a node */
    uint16_t received; /* on its clock, or 0 */
    uint16_t *clock;   /* the sender's, until then */
};

/* One rank's share of one call. */
struct share {
    struct work work;
    struct footprint footprint;
    struct grain *input; /* only in place */
    uint8_t *delivered;  /* a bit for each grain of output */
    uint32_t lent;
};

/* One rank, on the lane that is being checked. */
struct model_rank {
    struct network_planner network;
    struct planner planner;
    struct task task;
    struct route route;
    struct route_view view;
    struct share *shares;
    uint32_t call;
    bool running, signalled;
    uint16_t *clock; /* by node, along its rail */
    struct grain *pool, *slots;
    struct message *inbox[2][2][MAX_ROUNDS], *unlanded;
    char *arenas[MAX_LOCAL_RANKS];
    uint64_t *mailboxes;
    uint64_t sent, messages;
};

struct job_model {
    const struct route_trial *trial;
    struct model_rank *states, *current;
    uint32_t **orders; /* by call and grain: how its output was combined, once a rank has it */
    uint64_t all_inputs;
    struct obstack pool;
    struct verdict verdict;
};

static inline uint64_t rank_hash(uint32_t rank)
{
    return random_mix(rank + 1);
}

/* These are for the current rank. */
void model_move(struct job_model *model, const struct act *act);
void model_send(struct job_model *model, struct model_rank *receiver, struct message *message);
void model_receive(struct job_model *model, struct message *message);
