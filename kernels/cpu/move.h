/* The moves of a schedule, on the CPU. No other part of the executor touches data. */
#pragma once

#include "kernels/operand.h"

void cpu_copy(const struct operand *operand);

/*
 * Makes a move of the current iteration. Returns false, having changed nothing, if LL words from the member
 * *missing have yet to come. It follows cma_read(). `scratch` holds half an LL buffer per member.
 */
bool cpu_move(const struct task_view *view, const struct progress *progress, const struct move *move,
              char *scratch, uint32_t *missing);

/* Clears an LL buffer. */
void cpu_wipe(char *buffer, uint32_t bytes);
