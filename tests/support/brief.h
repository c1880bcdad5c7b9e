/* With TEST_BRIEF set, long tests repeat less. That is for runs that are many times slower than the plain
 * one: under a sanitizer, or in a guest. */
#pragma once

#include <stdbool.h>
#include <stdlib.h>

static inline bool is_brief(void)
{
    return getenv("TEST_BRIEF") != NULL;
}

static inline int rounds_of(int full)
{
    return is_brief() ? (full + 9) / 10 : full;
}
