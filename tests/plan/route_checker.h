/*
 * Executes the routes of a whole job symbolically, through the same route.h and route_leg.h as the executors.
 *
 * It shows that every output is complete, made of the right inputs with the right weights, and combined in
 * the same order on all ranks; that nothing waits for ever; and that no two accesses race. Within a node only
 * barriers order accesses, and along a rail only the messages, by vector clocks. A message reads and writes
 * at any time from its sending to its receipt. So one schedule stands for all.
 */
#pragma once

#include "libclient/algo/network.h"
#include "tests/plan/call.h"

/* Changes an act before it is taken, to show that the checker notices. */
struct act;
typedef void act_mutation(struct act *act);

struct route_trial {
    const struct rank_map *rank_map;
    struct network_tuning tuning;
    /* Collectives with data, in whole blocks of 16 bytes. Bit i of a mask stands for each rank i modulo 64.
     */
    const struct call *calls;
    uint32_t call_count;
    act_mutation *mutate; /* may be NULL */
};

struct route_outcome {
    char fault[400];                   /* empty if there is none */
    uint64_t most_sent, most_messages; /* by one rank */
};

struct route_outcome routes_check(const struct route_trial *trial);
