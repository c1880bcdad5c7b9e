/* Runs the built ferry-bench on the host back end, in the test's sandbox. */
#pragma once

#include "tests/support/command.h"

#include <jansson.h>

/* Keeps a run short where only its results matter. */
#define QUICK " -n 1 -w 0 --repeats 1 --floor 0 "

/* Runs a line of the shell in which $BENCH is the program and $FAULTY the faulty library, and fails unless it
 * ends with `status`. The result lasts until the next call. */
const struct command *shell(int status, const char *line);

/* The same, for a line that prints JSON. The result lasts until the next call. */
const json_t *shell_json(int status, const char *line);

/* A number in a row, or with `place` in that part of it. Fails if there is none. */
double row_number(const json_t *row, const char *place, const char *key);

/* Fails unless there are `count` rows, each with a time and no wrong element. */
void rows_check_right(const json_t *rows, size_t count);

/* A port that was free on loopback a moment ago, which the shell then knows as $PORT. */
void port_choose(void);
