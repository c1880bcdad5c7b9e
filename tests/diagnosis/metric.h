/* Reads the output of `ferryctl metrics`. */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/check.h"

/* The first value of a metric that has labels. */
static inline double metric_read(const char *text, const char *name)
{
    char start[128];
    snprintf(start, sizeof start, "\n%s{", name);
    const char *line = strstr(text, start);
    CHECKF(line, "there is no %s in %s", name, text);
    return strtod(strstr(line, "} ") + 2, NULL);
}
