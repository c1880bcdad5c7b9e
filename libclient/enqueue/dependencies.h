/*
 * Finds the calls of a group on one communicator that must run in call order: a collective and any other
 * call, if one writes memory that the other uses. kernels/dependency.h has the executors' side.
 */
#pragma once

#include "libclient/enqueue/launch.h"

/* If there are any, marks all works as ordered. Their `after` and `before` then count collectives from 1. */
ncclResult_t dependencies_find(const struct group_ops *ops);

/* After sorting and planning: turns `after` and `before` into indices of `works`, and sets `unfinished`. */
void dependencies_count(struct work *works, uint32_t count);
