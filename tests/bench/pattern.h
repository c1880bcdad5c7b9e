/* The data that calls work on, and the check of what they made of it. */
#pragma once

#include "tests/bench/collective.h"

/* Stores this rank's factor for mulsum, as an element of the type. */
void pattern_scalar(ncclDataType_t type, void *element);

/* Poisons the call's output and fills its input, on its stream. All ranks use the same seed. */
void pattern_fill(const struct call *call, unsigned seed);

/* Counts this rank's wrong elements once the call has ended, and describes the first few on stderr. */
size_t pattern_check(const struct call *call, unsigned seed);
