/* The moves of a plan, on the CPU. */
#pragma once

#include "kernels/leg.h"

/*
 * Takes a copy, reduce or add step. Returns false, having changed nothing, if packets from *missing have yet
 * to come. `scratch` holds half an inbox per member.
 */
bool cpu_move(const struct task *task, const struct cursor *cursor, const struct team_view *view,
              const struct step *step, char *scratch, uint32_t *missing);
