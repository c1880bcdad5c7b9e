/* The part of the CPU executor that crosses nodes. */
#pragma once

#include "kernels/cpu/executor.h"

struct cpu_network;

/* NULL if memory ran out. */
struct cpu_network *cpu_network_new(const struct cpu_environment *environment);
void cpu_network_free(struct cpu_network *network);

/* Takes the collectives and the remote transfers. Returns how many works come before them. */
uint32_t cpu_network_start(struct cpu_executor *executor, struct work *works, uint32_t count);

/* After CPU_FAILED the error word is set, and the caller gives up. */
enum cpu_progress cpu_network_step(struct cpu_executor *executor);

/* Tells the peers of all unfinished works what the error word says. */
void cpu_network_give_up(struct cpu_executor *executor);

void cpu_network_show_wait(struct cpu_executor *executor, uint64_t now);
