/* The moves of a plan, on the CPU. */
#pragma once

#include "kernels/cpu/reduce.h"
#include "kernels/leg.h"

void cpu_copy(const struct leg *leg);

/* `job` has the type, the operator and the numbers of sources. The result also goes to `slot`, unless NULL.
 */
void cpu_reduce(struct reduce_job job, const struct leg *legs, char *slot);

/*
 * Takes a copy, reduce or add step. Returns false, having changed nothing, if packets from *missing have yet
 * to come. `scratch` holds half an inbox per member.
 */
bool cpu_move(const struct task *task, const struct cursor *cursor, const struct team_view *view,
              const struct step *step, char *scratch, uint32_t *missing);
