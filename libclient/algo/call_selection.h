/*
 * The `algSelection` of one call, in NCCL's syntax. A *choice* has a name such as RING_SIMPLE or ONESHOT_LL,
 * and a word stands for all whose names start with it. `^` before a word negates it, `+` is "and", and `,` is
 * "or".
 */
#pragma once

#include "libclient/algo/planner.h"

/*
 * Sets the work's `selected` if `text` excludes the table's choice. Its signature and `max_channels` are set.
 * Returns false, with the cause in `failure` and the work unchanged, if `text` is not valid or allows
 * nothing.
 */
bool call_selection_apply(const struct planner *planner, const char *text, struct work *work, char *failure,
                          size_t size);
